"""Rows that reach every schedule rule, at sizes that leave ragged tiles, and the tensor cores played by a warp."""

import math
from dataclasses import replace
from functools import reduce

import torch
import torch.nn.functional as F

from supple import ops, pipeline
from supple.kernel.expr import Buffer
from supple.kernel.scalar import cast, indices
from supple.kernel.stmt import Allocate, Barrier, For, Store, TileProduct
from supple.kernel.walk import with_bodies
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


def _played(product, thread, names):
    """`mma.m16n8k16` by the formulas of the PTX manual, under "Matrix Fragments for mma.m16n8k16"."""
    warp, lane = thread // 32, thread % 32
    group, in_group = lane // 4, lane % 4
    a = Buffer(f"a_{len(names)}", (thread.extent // 32, 16, 16), "float32", "shared")
    b = Buffer(f"b_{len(names)}", (thread.extent // 32, 16, 8), "float32", "shared")
    names.append(a.name)
    yield from (Allocate(a), Allocate(b))
    for i, element in enumerate(product.left):
        at = group if i < 2 or 4 <= i < 6 else group + 8, in_group * 2 + (i & 1) + (0 if i < 4 else 8)
        yield Store(a, indices((warp, *at)), cast(element, "float32"))
    for i, element in enumerate(product.right):
        at = in_group * 2 + (i & 1) + (0 if i < 2 else 8), group
        yield Store(b, indices((warp, *at)), cast(element, "float32"))
    yield Barrier()
    for i in range(4):
        line, column, sum_ = group if i < 2 else group + 8, in_group * 2 + (i & 1), product.buffer[product.offset + i]
        terms = (a[warp, line, k] * b[warp, k, column] for k in range(16))
        yield Store(product.buffer, sum_.indices, reduce(lambda x, y: x + y, terms, sum_))
    yield Barrier()


def with_played_tensor_cores(module):
    """The module as scheduled for tensor cores, which any GPU can then run."""
    names = []

    def play(body, thread=None):
        for stmt in body:
            if isinstance(stmt, TileProduct):
                yield from _played(stmt, thread, names)
            else:
                inner = stmt.index if isinstance(stmt, For) and stmt.kind == "thread" else thread
                yield with_bodies(stmt, lambda block, inner=inner: tuple(play(block, inner)))

    module = pipeline.Sequential(pipeline.legalize_passes("cuda -arch=sm_80"))(module)
    module = module.with_functions({name: replace(k, body=tuple(play(k.body))) for name, k in module.kernels.items()})
    assert names, "no tensor cores were used"
    return module


def on_tensor_cores(rows):
    return Table(rows, SIZES) if GPU == "cuda" else Table(rows, SIZES, prepare=with_played_tensor_cores)


HALVES = [*products("float16"), convolution("bfloat16"), attentions("float16", 24)[0], attentions("bfloat16", 72)[1]]

TABLES = {
    "tiled": Table([*TILED, *FALLBACKS], SIZES),
    "lines": Table([*REDUCTIONS, *LINES], LONG),
    "tensor-cores": on_tensor_cores(HALVES),
}
FURTHER_TABLES = {
    "small-blocks": Table([*TILED, *REDUCTIONS, *LINES], SIZES[:2], f"{GPU} -max-threads=32 -shared-bytes=16384"),
    "halves": Table(HALVES, SIZES),
    "large": Table(LARGE[:1], SIZES),
    "large-tensor-cores": on_tensor_cores(LARGE[1:]),
}
