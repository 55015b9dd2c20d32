"""A published sentence encoder, through both entry points."""

import pytest
import torch
from torch.export import Dim
from transformers import AutoModel

import supple
from tests.frontends.torch.harness import compiled


@pytest.fixture(scope="module")
def model():
    return AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval().requires_grad_(False)


@pytest.fixture(scope="module")
def executable(model):
    sizes = {0: Dim("batch"), 1: Dim("length", max=512)}
    return supple.compile(model, padded_batch(2, 16), dynamic_shapes=(sizes, sizes))


def padded_batch(batch, length):
    """Token ids, and a mask under which each row is shorter than the one before."""
    lengths = torch.linspace(length, length // 3 + 1, batch).long()
    mask = (torch.arange(length) < lengths[:, None]).long()
    return torch.randint(1000, 30000, (batch, length)) * mask, mask


def assert_agrees(candidate, model, inputs):
    actual, expected = candidate(*inputs), model(*inputs)
    assert type(actual) is type(expected)
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert actual[name].shape == wanted.shape
        assert (actual[name] - wanted).abs().max() < 1e-4 * wanted.abs().max()


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.long
def test_torch_compile(model, freeze):
    candidate = compiled(model, freeze=freeze)
    for _ in range(2):
        assert_agrees(candidate, model, padded_batch(3, 20))


def test_fixed_shapes(model):
    example = torch.ones(2, 128, dtype=torch.int64)
    assert_agrees(supple.compile(model, (example, example)), model, padded_batch(2, 128))


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (3, 33), (8, 256)])
def test_one_executable_for_every_shape(model, executable, shape):
    assert_agrees(executable, model, padded_batch(*shape))


@pytest.mark.parametrize(
    ("spoil", "kind", "words"),
    [
        (lambda ids, mask: (ids.float(), mask), TypeError, "input_ids.*float32"),
        (lambda ids, mask: (ids[0], mask), ValueError, "input_ids"),
        (lambda ids, mask: (ids, mask[:, 1:]), ValueError, "attention_mask"),
        (lambda ids, mask: (ids.repeat(1, 60), mask.repeat(1, 60)), ValueError, "512"),
        (lambda ids, mask: (torch.full_like(ids, 30522), mask), IndexError, "30522"),
        (lambda ids, mask: (torch.full_like(ids, -1), mask), IndexError, "-1"),
    ],
    ids=["dtype", "rank", "size", "too long", "token id", "negative token id"],
)
def test_bad_input_is_named_and_the_next_call_works(model, executable, spoil, kind, words):
    inputs = padded_batch(2, 9)
    with pytest.raises(kind, match=words) as caught:
        executable(*spoil(*inputs))
    assert isinstance(caught.value, supple.SuppleError)
    assert_agrees(executable, model, inputs)
