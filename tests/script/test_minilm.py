"""A real model's module verifies, prints and saves after every pass."""

import pytest
import torch
from transformers import AutoModel

import supple
from tests.support import check_every_pass


@pytest.mark.long
def test_minilm_with_symbolic_shapes():
    # The weights are saved after every pass, so most are left out. The other layers would share this one's kernels.
    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", num_hidden_layers=1).eval()
    model.resize_token_embeddings(100)
    ids = torch.zeros(2, 16, dtype=torch.int64)
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    lowered = check_every_pass(supple.from_torch(model, (ids, torch.ones_like(ids)), dynamic_shapes=(axes, axes)))
    assert lowered.kernels
