"""Families of models from `transformers`, on small random configurations."""

import pytest
import torch

import supple
from conformance.models import ENTRY_POINTS, FAMILIES, TOLERANCE, relative_error
from tests.frontends.torch.harness import assert_matches
from tests.support import quick


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("name", quick(FAMILIES, "BERT", "Llama", "ResNet"))
def test_family_matches_eager(name, entry_point):
    family = FAMILIES[name]
    assert relative_error(family, family.small(), entry_point) < TOLERANCE


@torch.no_grad()
def test_a_decoder_returns_a_cache_that_eager_can_go_on_with():
    model, tokens = FAMILIES["Llama"].small(), torch.randint(0, 90, (1, 6))
    cache = supple.compile(model, (tokens[:, 1:],))(tokens[:, :5]).past_key_values
    assert_matches(model(tokens[:, 5:], past_key_values=cache).logits, model(tokens).logits[:, 5:])
