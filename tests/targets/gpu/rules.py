"""Rows that reach every schedule rule, at sizes that leave ragged tiles."""

import math

import numpy as np
import torch
import torch.nn.functional as F

import supple
from supple import ops
from supple.ir.expr import Constant
from tests.ops.table import SPECIAL, Input, bools, integers, normal, positive, row
from tests.targets.gpu.support import GPU, Table

SIZES = ({"n": 70, "m": 37}, {"n": 1, "m": 1}, {"n": 0, "m": 3})
LONG = ({"n": 3, "m": 4500}, {"n": 2, "m": 200}, {"n": 1, "m": 1})


def whole(*shape, dtype="float32"):
    """Small whole numbers, whose sums are exact in any order."""
    return integers(-3, 4, *shape, dtype=dtype)


def special(*shape):
    return Input(shape, "float32", lambda sizes: torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), sizes)])


def exactly(function):
    """The function in float64, rounded once."""

    def oracle(*args):
        return function(*(x.double() if x.is_floating_point() else x for x in args)).to(args[0].dtype)

    return oracle


def attend(query, key, value, seen=None, causal=False):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    logits = query @ key.mT / math.sqrt(query.shape[-1])
    seen = torch.ones(logits.shape[-2:], dtype=torch.bool).tril() if causal else seen
    return (logits if seen is None else logits.where(seen, -math.inf)).softmax(-1).nan_to_num(0) @ value


def products(dtype):
    return [
        row("matmul", ops.matmul, exactly(torch.matmul), whole("n", "m", dtype=dtype), whole("m", 72, dtype=dtype)),
        row(
            "linear-relu",
            lambda *x: ops.nn.relu(ops.linear(*x)),
            exactly(lambda *x: F.linear(*x).relu()),
            *(whole("n", 40, dtype=dtype), whole(19, 40, dtype=dtype), whole(19, dtype=dtype)),
        ),
    ]


def attentions(dtype, features):
    attention = ops.nn.scaled_dot_product_attention
    query, key, value = (normal(1, *shape, features, dtype=dtype) for shape in ((2, "n"), (1, "m"), (1, "m")))
    grouped, longer = (normal(1, heads, "n", features, dtype=dtype) for heads in (2, 1))
    return [
        row("attention-masked", attention, exactly(attend), query, key, value, bools("n", "m")),
        row(
            "attention-causal",
            lambda *x: attention(*x, causal=True),
            exactly(lambda *x: attend(*x, causal=True)),
            *(grouped, longer, longer),
        ),
    ]


def convolution(dtype):
    return row(
        "convolution",
        lambda x, w: ops.nn.conv2d(x, w, strides=2, padding=1),
        exactly(lambda x, w: F.conv2d(x, w, stride=2, padding=1)),
        *(whole(2, 3, 9, "m", dtype=dtype), whole(10, 3, 3, 3, dtype=dtype)),
    )


TILED = [
    *products("float32"),
    convolution("float32"),
    *attentions("float32", 12),
    row("batched-integers", ops.matmul, torch.matmul, whole(2, 9, "m", dtype="int64"), whole(2, "m", 7, dtype="int64")),
]

REDUCTIONS = [
    row("matrix-vector", ops.matmul, torch.matmul, whole(9, "m"), whole("m")),
    row("vector-matrix", ops.matmul, torch.matmul, whole("m"), whole("m", 37)),
    row("sum-in-parts", ops.sum, torch.sum, whole("n", "m")),
    row("max-of-columns", lambda x: ops.max(x, 0), lambda x: x.amax(0), special("m", 3)),
    row("argmax-ties", lambda x: ops.argmax(x, 1), lambda x: x.argmax(1), whole("n", "m")),
    row("argmin-nan", lambda x: ops.argmin(x, 1), lambda x: x.argmin(1), special("n", "m")),
    row("softmax-in-global-memory", ops.nn.softmax, lambda x: x.softmax(-1), normal("n", "m")),
    row(
        "layer-norm-in-shared-memory",
        lambda *x: ops.nn.layer_norm(*x, axes=[-1]),
        lambda x, w, b: F.layer_norm(x, (70,), w, b),
        *(normal("n", 3, 70), normal(70), normal(70)),
    ),
]


def _sampled(prob, uniform, rows):
    return (prob.double().cumsum(1).float()[rows[:, 0]] <= uniform).sum(1, keepdim=True).clamp(max=prob.shape[1] - 1)


def _top(x):
    return tuple(part[:, :1] for part in x.sort(descending=True, stable=True))


LINES = [
    row("sort", ops.sort, lambda x: x.sort().values, special(1, "m")),
    row(
        "argsort-short",
        lambda x: ops.argsort(x, 0, dtype="int64"),
        lambda x: x.argsort(dim=0, stable=True),
        whole(5, 9),
    ),
    row("topk", lambda x: ops.topk(x, 1, dtype="int64"), _top, whole("n", "m", dtype="int32")),
    row(
        "topk-of-several-tiles",
        lambda x: ops.topk(x, 40, ret_type="indices", largest=False, dtype="int64"),
        lambda x: x.argsort(stable=True)[:, :40],
        whole(2, 700, dtype="float16"),
    ),
    row("cumsum", lambda x: ops.cumsum(x, 1), lambda x: x.cumsum(1), whole("n", "m")),
    row("cumsum-in-parts", lambda x: ops.cumsum(x, 0, exclusive=True), lambda x: x.cumsum(0) - x, whole("m")),
    row("cumprod-short", lambda x: ops.cumprod(x, 0), lambda x: x.cumprod(0), positive(7, "n")),
    row(
        "sampling",
        ops.multinomial_from_uniform,
        _sampled,
        Input((2, "m"), "float32", lambda sizes: torch.randn(sizes).softmax(-1)),
        *(positive(9, 1), integers(0, 2, 9, 1)),
    ),
]

FALLBACKS = [
    row("map", lambda x, y: ops.permute_dims(x) * y, lambda x, y: x.T * y, normal("n", "m"), normal("n")),
    row(
        "scatter-repeated-rows",
        lambda x, at, y: ops.index_put(x, [at], y, accumulate=True),
        lambda x, at, y: x.index_put((at,), y, accumulate=True),
        *(whole(4, "m"), integers(0, 4, "n"), whole("n", "m")),
    ),
    row("nonzero", lambda x: ops.nonzero_static(x, 5), lambda x: x.nonzero_static(size=5), bools("m")),
]

LARGE = [
    row(dtype, ops.linear, exactly(F.linear), whole(2050, 8, dtype=dtype), whole(2050, 8, dtype=dtype))
    for dtype in ("float32", "float16")
]


def with_weights(op, shape, dtype, **options):
    weights = whole(*shape, dtype=dtype).at({})
    constant = Constant(np.asarray(supple.from_dlpack(weights)))
    return lambda x: op(x, constant, **options), weights


def packed_convolution():
    """Between two others, so that its channels are last."""
    (outer, first), (inner, second) = (
        with_weights(ops.nn.conv2d, (32, 32, size, size), "float16", padding=size // 2) for size in (1, 3)
    )

    def oracle(x):
        return F.conv2d(F.conv2d(x, first.double()).clamp(-2, 2), second.double(), padding=1).clamp(-2, 2)

    return row(
        "packed-convolution",
        lambda x: outer(ops.clip(inner(ops.clip(outer(x), -2, 2)), -2, 2)),
        exactly(lambda x: F.conv2d(oracle(x), first.double())),
        whole(2, 32, 5, "m", dtype="float16"),
    )


def of_bytes(left, transposed):
    right = integers(-128, 128, *((40, 224) if transposed else (224, 40)), dtype="int8")
    return row(
        f"bytes-{left}",
        lambda x, y: ops.matmul(x, ops.permute_dims(y) if transposed else y, "int32"),
        lambda x, y: x.int() @ (y.T if transposed else y).int(),
        *(integers(*((0, 256) if left == "uint8" else (-128, 128)), "n", 224, dtype=left), right),
    )


def halves(name, function, oracle, *shapes):
    return row(name, function, exactly(oracle), *(whole(*shape, dtype="float16") for shape in shapes))


def paged_attention():
    def attention(query, keys, values, slots):
        return ops.nn.scaled_dot_product_attention(
            query, *(ops.astype(ops.take(x, slots, 2), "float32") for x in (keys, values))
        )

    return row(
        "paged-attention",
        attention,
        exactly(lambda query, keys, values, slots: attend(query, keys[:, :, slots], values[:, :, slots])),
        *(normal(1, 4, 1, 48), *[normal(1, 2, 50, 48, dtype="float16")] * 2, integers(0, 50, "m")),
    )


HALVES = [*products("float16"), convolution("bfloat16"), attentions("float16", 24)[0], attentions("bfloat16", 72)[1]]
TENSOR_CORES = [
    halves("many-steps", ops.linear, F.linear, ("n", 712), (72, 712)),
    halves("sum-in-parts", ops.linear, F.linear, (20, 2048), (40, 2048), (40,)),
    halves(
        "transposed-left", lambda x, y: ops.matmul(ops.permute_dims(x), y), lambda x, y: x.T @ y, ("m", 48), ("m", 24)
    ),
    packed_convolution(),
    of_bytes("uint8", transposed=True),
    of_bytes("int8", transposed=False),
]

TABLES = {
    "tiled": Table([*TILED, *FALLBACKS], SIZES),
    "lines": Table([*REDUCTIONS, *LINES], LONG),
}
FURTHER_TABLES = {
    "small-blocks": Table([*TILED, *REDUCTIONS, *LINES], SIZES[:2], f"{GPU} -max-threads=32 -shared-bytes=16384"),
    "tensor-cores": Table([*HALVES, *TENSOR_CORES], SIZES),
    "few-queries": Table([paged_attention(), attentions("float32", 64)[0]], LONG),
    "large": Table(LARGE, SIZES),
}
