"""Whole models: a published file, and exports that have to reach the kernels of their originals."""

from itertools import takewhile

import numpy as np
import onnx
import pytest
import torch
from huggingface_hub import hf_hub_download

import supple
from supple.ir.expr import Call, Global
from supple.kernel.patterns import Attention, Contraction
from supple.kernel.stmt import Stage
from supple.passes.base import pass_name
from tests.frontends.onnx.harness import assert_agrees


def kernel_kinds(module):
    """What each call of a kernel is, after fusion."""
    for step in takewhile(lambda x: pass_name(x) != "schedule_kernels", supple.pipeline.legalize_passes()):
        module = step(module)
    calls = [x.value.args[0] for x in module["main"].body.bindings if isinstance(x.value, Call) and x.value.args]
    kernels = [module[callee.name] for callee in calls if isinstance(callee, Global)]
    last = [[x for x in kernel.body if isinstance(x, Stage)][-1] for kernel in kernels if "reshape" not in kernel.attrs]
    return ["attention" if Attention.match(x) else "product" if Contraction.match(x) else "rows" for x in last]


def test_the_published_minilm():
    def tokens(batch, length):
        mask = (np.arange(length) < np.linspace(length, 0, batch)[:, None]).astype(np.int64)  # the last row is empty
        return np.random.default_rng(0).integers(1000, 30000, mask.shape), mask, np.zeros_like(mask)

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    executable = assert_agrees(path, tokens(1, 1), tokens(3, 37), tolerance=1e-4)
    assert executable.stats.kernels <= 12
    with pytest.raises(ValueError, match="sequence_length"):
        executable(*tokens(1, 513))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.projections = torch.nn.LayerNorm(32), torch.nn.Linear(32, 96)
        self.mlp = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 32))

    def forward(self, x, bias):
        heads = self.projections(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = torch.nn.functional.scaled_dot_product_attention(heads[0], heads[1], heads[2], bias)
        return x + self.mlp(mixed.transpose(1, 2).flatten(2))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("opset", "dynamo"), [(14, False), (18, True), (23, True)])
def test_an_exported_transformer_reaches_the_heavy_kernels_of_its_original(tmp_path, opset, dynamo):
    if opset > onnx.defs.onnx_opset_version():
        pytest.skip("the exporter needs a newer onnx")
    model, inputs, path = Block().eval(), (torch.randn(2, 10, 32), torch.randn(2, 1, 10, 10)), tmp_path / "block.onnx"
    torch.onnx.export(model, inputs, path, opset_version=opset, dynamo=dynamo, verbose=False)
    exported, original = kernel_kinds(supple.from_onnx(path)), kernel_kinds(supple.from_torch(model, inputs))
    assert [kind for kind in exported if kind != "rows"] == [kind for kind in original if kind != "rows"]
    assert len(exported) <= len(original) + 1  # for the rows that the mask hides entirely
    torch.testing.assert_close(supple.compile(path)(*inputs), model(*inputs))
