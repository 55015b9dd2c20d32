"""Spelled-out attention becomes one reduction, and gives what PyTorch's eager operators give."""

import math

import pytest
import torch

import supple
from tests.support import check_every_pass, rules_of

LOWEST = torch.finfo(torch.float32).min


def guarded(logits):
    weights = logits.softmax(-1)
    return torch.where(weights.isnan(), 0.0, weights)


def by_hand(logits):
    powers = (logits - logits.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


# The weights, from the dot products, a bool mask, and an additive one.
MATCHED = {
    "plain": lambda dots, keep, bias: (dots / 4).softmax(-1),
    "added": lambda dots, keep, bias: (bias + dots * 0.25).softmax(-1),
    "added lowest": lambda dots, keep, bias: (dots * 0.25 + torch.where(keep, 0.0, LOWEST)).softmax(-1),
    "filled": lambda dots, keep, bias: (dots / 4).masked_fill(~keep, -math.inf).softmax(-1),
    "filled, then scaled": lambda dots, keep, bias: (dots.masked_fill(~keep, -30.0) / 4).softmax(-1),
    "filled, then added": lambda dots, keep, bias: (torch.where(keep, dots, -1e4) + bias).softmax(-1),
    "a negative scale": lambda dots, keep, bias: ((dots + bias) * -1.0).softmax(-1),
    "a mask that adds an axis": lambda dots, keep, bias: (dots + bias.expand(3, 2, 2, 5, 7)).softmax(-1),
    "capped": lambda dots, keep, bias: ((dots / 30).tanh() * 30 + bias).softmax(-1),
    "by hand": lambda dots, keep, bias: by_hand(dots / 4 + bias),
    "flattened": lambda dots, keep, bias: (dots + bias).flatten(0, 2).softmax(1).view(2, 2, 5, 7),
    "guarded": lambda dots, keep, bias: guarded(dots / 4 + bias),
}
LEFT = {
    "another axis": lambda dots, keep, bias: dots.softmax(-2),
    "weights that are scaled": lambda dots, keep, bias: dots.softmax(-1) * 2,
}


def inputs(dtype=torch.float32):
    """Each mask hides all of one row, and the last key from every row."""
    generator = torch.Generator().manual_seed(0)
    query, key, value, bias = (
        torch.randn(shape, generator=generator).to(dtype)
        for shape in [(2, 2, 5, 16), (2, 2, 7, 16), (2, 2, 7, 8), (2, 1, 5, 7)]
    )
    keep = torch.rand(5, 7, generator=generator) > 0.3
    keep[1], keep[:, -1], bias[0, 0, 3], bias[..., -1] = False, False, -math.inf, -math.inf
    return query, key, value, keep, bias


def attention_with(weights):
    return lambda query, key, value, keep, bias: weights(query @ key.mT, keep, bias) @ value


@pytest.mark.parametrize("name", MATCHED)
def test_the_answer_stays_the_same(name):
    function, args = attention_with(MATCHED[name]), inputs()
    executable = supple.compile(function, args)
    assert "attention" in rules_of(executable) and not {"product", "rows"} & set(rules_of(executable))
    for poisoned in (None, args[1][0, 0, -1], args[0][1, 1, 0], args[2][1, 0, 2, :3]):  # a hidden key, a query, values
        if poisoned is not None:
            poisoned.fill_(math.nan)
        torch.testing.assert_close(executable(*args), function(*args), equal_nan=True)


SPELLINGS = {
    "einsum": lambda q, k, v: torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v),
    "heads inside": lambda q, k, v: torch.einsum(
        "bijh,bhjd->bihd", torch.einsum("bhid,bhjd->bijh", q, k).softmax(2), v
    ),
    "transposed": lambda q, k, v: v.mT @ (k @ q.mT).softmax(-2),
    "scaled operands": lambda q, k, v: ((q * 0.5) @ (k.mT * 0.5)).softmax(-1) @ v,
    "bmm": lambda q, k, v: torch.bmm(torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).softmax(-1), v.flatten(0, 1)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_any_spelling_is_one_kernel(name):
    args = inputs()[:3]
    executable = supple.compile(SPELLINGS[name], args)
    assert rules_of(executable) == ["attention"]
    torch.testing.assert_close(executable(*args), SPELLINGS[name](*args))


def test_the_fused_form_is_stored_and_printed():
    check_every_pass(supple.from_torch(attention_with(MATCHED["filled"]), inputs()))


@pytest.mark.parametrize("name", LEFT)
def test_other_forms_are_left(name):
    function, args = attention_with(LEFT[name]), inputs()
    executable = supple.compile(function, args)
    assert "attention" not in rules_of(executable)
    torch.testing.assert_close(executable(*args), function(*args), equal_nan=True)


def test_half_types_round_their_logits():
    """Rounded, the offset swallows the dot products, and all keys weigh the same."""
    function, args = attention_with(lambda dots, keep, bias: (dots + 1e5).softmax(-1)), inputs(torch.bfloat16)
    executable = supple.compile(function, args)
    assert rules_of(executable) == ["attention"]
    torch.testing.assert_close(executable(*args), function(*args), rtol=8e-3, atol=8e-3)


def test_weights_that_are_returned_are_left_and_the_user_is_told():
    def function(query, key, value, keep, bias):
        weights = (query @ key.mT).softmax(-1)
        return weights @ value, weights

    executable = supple.compile(function, inputs())
    torch.testing.assert_close(executable(*inputs()), function(*inputs()))
    (missing,) = [kernel for kernel in executable.explain().kernels if kernel.missed]
    assert missing.missed[0].startswith("attention: its logits or weights are used elsewhere")
    assert f"test_attention.py:{function.__code__.co_firstlineno + 2}" in missing.location


@pytest.mark.parametrize("queries", [1, 20])
def test_logits_that_all_overflow_give_nan_and_no_keys_give_zero(queries):
    function = SPELLINGS["einsum"]
    args = torch.full((1, 1, queries, 16), 1e20), torch.full((1, 1, 8, 16), -1e20), torch.ones(1, 1, 8, 16)
    keys = {2: torch.export.Dim("keys")}
    executable = supple.compile(function, args, dynamic_shapes=(None, keys, keys))
    assert function(*args).isnan().all() and executable(*args).isnan().all()
    assert not executable(args[0], args[1][:, :, :0], args[2][:, :, :0]).any()
