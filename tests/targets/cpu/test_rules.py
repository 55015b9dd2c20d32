"""The net under every fast path: each program's rules, methods and workspace. Results are tested elsewhere.

The target is fixed, so the table is the same on every machine.
"""

import math

import numpy as np
import pytest

import supple
from supple.formats import format_named
from supple.ir.expr import Constant
from supple.lowering.explain import explain
from supple.lowering.functions import lower_module
from supple.native.abi import StorageKind
from supple.passes.quantize import quantize_weights
from supple.runtime.program import Allocate, walk
from supple.script import R
from tests.targets.cpu.support import module_of, random

TARGET = supple.Target("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell -num-cores=2")
PACKED = "packed weights"
sdpa = R.nn.scaled_dot_product_attention


def weights(*shape, dtype=np.float32):
    return Constant((20 * random(*shape)).astype(dtype))


def integers(*shape, dtype=np.int64):
    return np.zeros(shape, dtype)


def between_pointwise(middle, channels):
    """Convolutions on both sides, so that the one in the middle has its channels last."""
    outer = weights(channels, channels, 1, 1)
    return lambda x, *rest: R.nn.conv2d(middle(R.nn.conv2d(x, outer), *rest), outer)


def own_int4(x):
    packed = weights(256, 128, dtype=np.uint8)
    codes = R.reshape(R.stack([R.bitwise_and(packed, 15), R.right_shift(packed, 4)], -1), (256, 8, 32))
    return R.linear(x, R.reshape((R.astype(codes, "float32") - 8.0) * weights(256, 8, 1), (256, 256)))


def by_einsum(q, k, v):
    return R.einsum([R.nn.softmax(R.einsum([q, k], "hid,hjd->hij") / 8.0), v], "hij,hjd->hid")


def sliding(q, k, v):
    distance = R.expand_dims(R.arange(256), 1) - R.arange(256)
    return sdpa(q, k, v, R.logical_and(distance >= 0, distance < 32))


def paged(q, k, v, pages):
    return sdpa(q, *(R.reshape(R.take(x, pages, 1), (4, 256, 32)) for x in (k, v)))


def row_by_row(x):
    out = R.zeros_like(x)
    for row in range(24):
        out = R.slice_scatter(out, R.narrow(x, 0, 23 - row, 1), row, row + 1)
    return out


def scatters(x, places):
    out = R.exp(x)
    for at in range(3):
        out = R.index_put(out, [R.narrow(places, 0, at, 1)], R.narrow(x, 0, at, 1))
    return out


def pooled(x):
    statistics = [Constant(abs(random(256)) + shift) for shift in range(1, 5)]
    normed = R.nn.batch_norm(R.nn.conv2d(x, weights(256, 64, 1, 1)), *statistics, 1, training=False)[0]
    return R.mean(normed, (2, 3), True)


def tokens_as_pixels(x):
    image = R.reshape(R.permute_dims(x @ weights(16, 32), (0, 2, 1)), (1, 32, 12, 12))
    return R.nn.conv2d(R.nn.conv2d(image, weights(32, 1, 3, 3), padding=1, groups=32), weights(32, 32, 1, 1))


def tied(tokens):
    table = weights(300, 64)
    return R.linear(R.nn.embedding(table, tokens), table)


HEADS, IMAGE = [(4, 256, 32)] * 3, (1, 64, 24, 24)

# The program, its parameters, the rule of each kernel, some methods that they must use, and the most workspace.
TABLE = {
    "product": (lambda x: R.nn.relu(x @ weights(64, 96)), [(40, 64)], "product", {PACKED, "multiply-add"}, 0),
    "live weights": (lambda x, w: x @ w, [(40, 64), (64, 96)], "product", {"operands packed in the call"}, 0),
    "one row": (lambda x: x @ weights(64, 960), [(1, 64)], "product", {PACKED, "streams of weights"}, 0),
    "some rows": (lambda x: x @ weights(64, 960), [("n", 64)], "product", {"streams of weights"}, 0),
    "weights on the left": (lambda x: weights(96, 64) @ x, [(64, 1)], "product", {PACKED}, 0),
    "int8 times a scale": (
        lambda x: R.linear(x, weights(256, 1) * R.astype(weights(256, 256, dtype=np.int8), "float32")),
        [(1, 256)],
        "product",
        {PACKED, "decoded in place", "one scaling for a group"},
        0,
    ),
    "int8 over a scale": (
        lambda x: R.linear(x, R.astype(weights(256, 256, dtype=np.int8), "float32") / weights(256, 1)),
        [(1, 256)],
        "product",
        {PACKED, "decoded in place"},
        0,
    ),
    "nibbles": (own_int4, [(1, 256)], "product", {PACKED, "decoded in place", "one scaling for a group"}, 0),
    "live int8": (
        lambda x, w, scale: R.linear(x, R.astype(w, "float32") * scale),
        [(40, 256), integers(256, 256, dtype=np.int8), (256, 1)],
        "product",
        {"decoded in place"},
        0,
    ),
    "integers": (
        lambda x: R.matmul(x, Constant(np.full((64, 96), 127, np.int8)), "int32"),
        [integers(40, 64, dtype=np.uint8)],
        "product",
        {PACKED, "dot_s16"},
        0,
    ),
    "experts": (
        lambda x, chosen: x @ R.take(weights(8, 64, 96), chosen, 0),
        [(2, 1, 64), integers(2)],
        "product",
        {PACKED, "looked up in place"},
        0,
    ),
    "tied table": (tied, [integers(5)], "map product", {"table shared with a product"}, 2048),
    "page-long rows": (
        lambda x: x @ weights(64, 1024) @ weights(1024, 64),
        [(16, 64)],
        "product product",
        {"longer rows"},
        70000,
    ),
    "winograd": (
        between_pointwise(lambda x: R.nn.conv2d(x, weights(64, 64, 3, 3), padding=1), 64),
        [IMAGE],
        "product winograd product",
        {"written into padding"},
        330000,
    ),
    "gradient of a weight": (
        lambda x, y: R.permute_dims(x) @ y,
        [(300, 128), (300, 96)],
        "product",
        {"transposed operand copied"},
        0,
    ),
    "one tile": (lambda x: x @ weights(4096, 16), [(5, 4096)], "product", {"sum shared among threads", PACKED}, 0),
    "tokens as pixels": (
        tokens_as_pixels,
        [(1, 144, 16)],
        "product reduction product",
        {"written into padding"},
        50000,
    ),
    "constant bias": (lambda *x: sdpa(*x, weights(4, 49, 49)), [(4, 49, 32)] * 3, "attention", {"packed bias"}, 0),
    "depthwise": (
        between_pointwise(lambda x: R.nn.conv2d(x, weights(64, 1, 3, 3), groups=64), 64),
        [IMAGE],
        "product reduction product",
        {"neighbours share weights"},
        280000,
    ),
    "global pool": (pooled, [(1, 64, 7, 7)], "product reduction", {PACKED}, 60000),
    "transposed convolution": (
        lambda x: R.nn.conv2d_transpose(x, weights(64, 32, 3, 3), 2, 1, 1),
        [IMAGE],
        "map product product product product map",
        {PACKED, "transposed in registers"},
        500000,
    ),
    "short sum": (lambda x: R.nn.relu(x @ weights(24, 96)), [(200, 24)], "product", {"finished in registers"}, 0),
    "attention": (sdpa, HEADS, "attention", {"blocks of keys", "read in place"}, 0),
    "einsum attention": (by_einsum, HEADS, "attention", {"blocks of keys"}, 0),
    "transposed keys": (
        lambda q, k, v: R.nn.softmax(q @ k) @ v,
        [HEADS[0], (4, 32, 256), HEADS[0]],
        "attention",
        {"transposed in registers"},
        0,
    ),
    "causal": (lambda *x: sdpa(*x, causal=True), HEADS, "attention", {"hidden keys skipped"}, 0),
    "mask in a buffer": (sdpa, [*HEADS, integers(256, 256, dtype=bool)], "attention", {"hidden keys skipped"}, 0),
    "sliding window": (sliding, HEADS, "attention", {"hidden keys skipped"}, 0),
    "decoding": (sdpa, [(4, 1, 32), *HEADS[1:]], "attention", {"keys in parts"}, 0),
    "pages": (
        paged,
        [(4, 1, 32), (4, 20, 16, 32), (4, 20, 16, 32), integers(16)],
        "attention",
        {"looked up in place"},
        0,
    ),
    "slots": (
        lambda q, k, v, slots: sdpa(q, *(R.astype(R.take(x, slots, 1), "float32") for x in (k, v))),
        [(8, 1, 32), *[integers(4, 500, 32, dtype=np.float16)] * 2, integers(200)],
        "attention",
        {"looked up in place", "repeated keys read once"},
        0,
    ),
    "eight rows of halves": (
        lambda x: R.linear(x, weights(256, 128, dtype=np.float16), None, "float32"),
        [(8, 128)],
        "product",
        {PACKED, "rows in passes"},
        0,
    ),
    "norm": (lambda x, y: R.nn.layer_norm(x + y, None, None, -1), [(40, 300), (40, 300)], "rows", set(), 0),
    "long sum": (R.sum, [(1 << 18,)], "reduction", {"terms shared among threads"}, 0),
    "long rows": (lambda x: R.sum(x, 1), [(64, 1 << 14)], "reduction", {"streams of terms"}, 0),
    "transposition": (R.permute_dims, [(300, 200)], "map", {"transposed in registers"}, 0),
    "two pieces": (lambda *xs: R.concat(xs, 1), [(300, 37), (300, 70)], "map", {"cut into pieces"}, 0),
    "many pieces": (lambda *xs: R.concat(xs) + 1.0, [(3, 40)] * 20, "map", {"branches to its pieces"}, 0),
    "row by row": (row_by_row, [(24, 100)], "map", {"branches to its pieces"}, 0),
    "scatters": (scatters, [(24, 100), integers(3)], "map map map loops map map map map", {"in place"}, 1024),
    "sort": (R.sort, [(8, 300)], "library", {"sorted as keys"}, 0),
    "scan": (lambda x: R.cumsum(x, 0), [(8, 300)], "library", {"lines side by side"}, 0),
    "sampling": (
        R.multinomial_from_uniform,
        [(2, 3000), (2, 1), integers(2, 1)],
        "library",
        {"blocks of choices"},
        0,
    ),
}


def finalized(body, *params):
    return supple.pipeline.get_default_pipeline(TARGET)(module_of(body, *params))


@pytest.mark.parametrize("name", TABLE)
def test_rules_methods_and_workspace(name):
    body, params, rules, methods, most = TABLE[name]
    module = finalized(body, *params)
    kernels = explain(module).kernels
    assert " ".join(kernel.rule for kernel in kernels) == rules
    assert methods <= {method for kernel in kernels for method in kernel.methods}
    assert not any(kernel.missed for kernel in kernels)
    instructions = walk(lower_module(module, TARGET).program.functions[0].body)
    assert (
        math.fsum(x.size for x in instructions if isinstance(x, Allocate) and x.kind == StorageKind.WORKSPACE) <= most
    )


@pytest.mark.parametrize(
    ("name", "method"), [("int8", "one scaling for a group"), ("w8a8", "dot_halves by 4"), ("w4a8", "dot_halves by 1")]
)
def test_rounded_experts_are_packed_and_read_in_place(name, method):
    stack = R.permute_dims(weights(6, 32, 64), (0, 2, 1))
    module = module_of(lambda x, chosen: R.matmul(x, R.take(stack, chosen, 0)), (5, 1, 64), integers(5))
    rounded = quantize_weights(module, format_named(name))
    kernels = explain(supple.pipeline.get_default_pipeline(TARGET)(rounded)).kernels
    (product,) = (kernel for kernel in kernels if kernel.rule == "product")
    assert {PACKED, "looked up in place", method} <= set(product.methods)


MISSES = {
    "winograd: its weights have so few significant bits": (
        between_pointwise(lambda x: R.nn.conv2d(x, Constant(np.ones((64, 64, 3, 3), np.float32))), 64), [IMAGE],
    ),
    "product: its terms are no product of two arrays": (
        lambda x, y: R.sum(R.abs(R.expand_dims(x, 1) - y), -1), [(40, 64), (50, 64)],
    ),
}  # fmt: skip


@pytest.mark.parametrize("reason", MISSES)
def test_a_missed_rule_is_explained(reason):
    body, params = MISSES[reason]
    assert f"missed {reason}" in str(explain(finalized(body, *params)))
