import math

import pytest
import torch
import torch.nn.functional as F

from supple import ops
from tests.ops.table import bools, integers, normal, row

QUERY, KEY, VALUE = normal(2, 4, "n", 8), normal(2, 2, "m", 8), normal(2, 2, "m", 5)
BY_LENGTH = normal(1, 3, 2, 8), normal(1, 7, 2, 8), normal(1, 7, 2, 8)


def einsum(equation, *inputs):
    return row(f"einsum-{equation}", lambda *x: ops.einsum(x, equation), lambda *x: torch.einsum(equation, *x), *inputs)


def written_out(query, key, value, bias=0, scale=None):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    logits = query @ key.mT * (scale or query.shape[-1] ** -0.5) + bias
    return logits.softmax(-1).nan_to_num(0) @ value


def hiding(seen):
    return torch.where(seen, 0, -math.inf)


def by_length(bias):
    return lambda *x: written_out(*(y.transpose(1, 2) for y in x), bias).transpose(1, 2)


ROWS = [
    row("matmul", ops.matmul, torch.matmul, normal("n", "m"), normal("m", 19)),
    row("matmul-empty-sum", ops.matmul, torch.matmul, normal(3, "n"), normal("n", "m")),
    row("matmul-broadcast", ops.matmul, torch.matmul, normal(2, 1, 3, "m"), normal("n", "m", 4)),
    row("matmul-vectors", lambda a, v: (a @ v, v @ v), lambda a, v: (a @ v, v @ v), normal("n", "m"), normal("m")),
    row(
        "matmul-int8",
        lambda a, b: ops.matmul(a, b, "int32"),
        lambda a, b: a.int() @ b.int(),
        *(integers(-128, 128, "n", 9, dtype="int8"), integers(-128, 128, 9, "m", dtype="int8")),
    ),
    row(
        "quantized_linear",
        ops.nn.quantized_linear,
        lambda x, weight, scale: F.linear(x, (weight * scale[..., None]).flatten(1)),
        *(normal(2, "n", 12), integers(-4, 5, "m", 3, 4, dtype="int8"), normal("m", 3)),
    ),
    row(
        "filled_attention",
        lambda q, k, v, keep, fill: ops.nn.filled_attention(q, k, v, None, keep, fill, 0.5),
        lambda q, k, v, keep, fill: torch.where(keep, q @ k.mT * 0.5, fill).softmax(-1) @ v,
        *(normal(2, 2, "n", 8), KEY, VALUE, bools("n", "m"), normal(1)),
    ),
    row("linear", ops.linear, F.linear, normal(2, "n", 7), normal("m", 7), normal("m")),
    row(
        "linear-half",
        ops.linear,
        lambda *x: F.linear(*(y.float() for y in x)).half(),
        *(normal("n", 300, dtype="float16"), normal(5, 300, dtype="float16"), normal(5, dtype="float16")),
    ),
    row("outer", ops.outer, torch.outer, normal("n"), normal("m")),
    einsum("bik,bjk->bji", normal("n", 3, "m"), normal("n", 4, "m")),
    einsum("...i,ij", normal(2, "n", 3), normal(3, "m")),
    einsum("ii", normal("m", "m")),
    einsum("ij->ji", normal("n", "m")),
    einsum("ij,jk,kl->li", normal("n", 3), normal(3, "m"), normal("m", 2)),
    row("attention-shared-heads", ops.nn.scaled_dot_product_attention, written_out, QUERY, KEY, VALUE),
    row(
        "attention-bool-mask",
        lambda *x: ops.nn.scaled_dot_product_attention(*x, scale=0.7),
        lambda q, k, v, seen: written_out(q, k, v, hiding(seen), 0.7),
        *(QUERY, KEY, VALUE, bools("n", "m")),
    ),
    row(
        "attention-causal",
        lambda *x: ops.nn.scaled_dot_product_attention(*x, causal=True),
        lambda q, k, v: written_out(q, k, v, hiding(torch.ones(q.shape[2], k.shape[2]).tril().bool())),
        *(QUERY, KEY, VALUE),
    ),
    row(
        "attention-by-length",
        ops.nn.attention,
        lambda q, k, v, bias: by_length(bias)(q, k, v),
        *BY_LENGTH,
        normal(3, 7),
    ),
    row(
        "attention-window",
        lambda *x: ops.nn.attention(*x, causal_mask="BottomRight", window_size=2),
        by_length(hiding(torch.ones(3, 7).tril(4).triu(3).bool())),
        *BY_LENGTH,
    ),
]


@pytest.mark.parametrize("row", ROWS)
def test_matches_pytorch(row):
    row.check()
