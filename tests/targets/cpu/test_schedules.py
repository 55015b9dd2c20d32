"""Each schedule, at sizes around its vectors, tiles and blocks, against PyTorch in float64."""

import math
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import supple
from supple.arith import Symbol
from supple.ir.expr import Constant
from supple.ir.types import TensorType
from supple.script import T
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.products.matmul import Blocking
from supple.targets.cpu.products.matvec import count_streams
from supple.targets.cpu.products.micro import multiply_add_of
from supple.targets.cpu.products.tile import Tile
from tests.targets.cpu.support import TARGETS, assert_close, build, exact, op, random


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("m, k, n", [(1, 70, 33), (7, 1, 17), (13, 5, 1), (49, 401, 97), (300, 1030, 50), (3, 0, 5)])
def test_linear_with_epilogue(m, k, n, constant, target):
    x, w, bias, residual = random(m, k), random(n, k), random(n), random(m, n)

    def body(x, weight, residual):
        product = op("matmul", x, op("permute_dims", Constant(w) if constant else weight))
        return op("nn.relu", product + Constant(bias)) + residual

    exe = build(body, x, w, residual, target=target)
    x64, w64, bias64, residual64 = exact(x, w, bias, residual)
    assert_close(exe(x, w, residual), F.linear(x64, w64, bias64).relu() + residual64)
    assert exe.stats.kernels == 1 or k == 0


@pytest.mark.parametrize("target", TARGETS)
def test_matmul_with_every_size_symbolic(target):
    exe = build(lambda a, b: a @ b, ("g", "m", "k"), ("g", "k", "n"), target=target)
    for g, m, k, n in [(1, 1, 1, 1), (2, 0, 3, 4), (2, 3, 0, 4), (3, 17, 9, 49), (1, 290, 530, 131), (0, 2, 2, 2)]:
        a, b = random(g, m, k), random(g, k, n)
        assert_close(exe(a, b), torch.matmul(*exact(a, b)))


@pytest.mark.parametrize("target", TARGETS)
def test_every_row_count_on_packed_weights(target):
    w = random(40, 70)
    exe = build(lambda x: x @ Constant(w), ("b", "l", 40), target=target)
    for b, length in [*((1, rows) for rows in range(27)), (3, 111)]:
        x = random(b, length, 40)
        assert_close(exe(x), torch.matmul(*exact(x, w)))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("rows", [1, 2])
def test_a_few_rows_read_streams_of_unequal_length(rows, target):
    x, w, bias = random(2, rows, 19), random(2, 19, 357), random(357)
    exe = build(lambda x: op("permute_dims", x @ Constant(w) + Constant(bias), (2, 0, 1)), x, target=target)
    x64, w64, bias64 = exact(x, w, bias)
    assert_close(exe(x), (x64 @ w64 + bias64).permute(2, 0, 1))


@pytest.mark.parametrize("cores", [1, 2, 3, 8, 24, 64])
@pytest.mark.parametrize("panels", [12, 36, 96, 3072])
def test_a_few_rows_keep_any_number_of_cores_busy(panels, cores):
    streams = count_streams(CPU.from_target(supple.Target(f"llvm -num-cores={cores}")), 1, panels, 6)
    tasks = math.ceil(panels / streams)
    assert math.ceil(panels / cores) >= 0.75 * math.ceil(tasks / cores) * streams
    assert streams >= 3 or panels < 6 * cores


def test_constant_on_the_left_and_a_transposed_result():
    w, x = random(37, 20), random(3, 20, 45)
    exe = build(lambda x: (Constant(w) @ x, op("permute_dims", Constant(w) @ x, (2, 0, 1))), x)
    expected = torch.matmul(*exact(w, x))
    plain, transposed = exe(x)
    assert_close(plain, expected)
    assert_close(transposed, expected.permute(2, 0, 1))


@pytest.mark.parametrize("dtype, tolerance", [("float64", 1e-14), ("float16", 1e-3), ("int32", 0), ("int8", 0)])
def test_matmul_in_other_dtypes(dtype, tolerance):
    x, w = (4 * random(19, 45)).astype(dtype), (4 * random(45, 23)).astype(dtype)
    expected = x @ w if "int" in dtype else x.astype(np.float64) @ w.astype(np.float64)
    for result in build(lambda x, live: (x @ Constant(w), x @ live), x, w)(x, w):
        assert result.dtype == dtype
        assert_close(result, expected, tolerance)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("causal", [False, True])
def test_attention(causal, target):
    def body(q, k, v, mask):
        return op("nn.scaled_dot_product_attention", q, k, v, mask, causal=causal)

    exe = build(body, ("b", 4, "i", 9), ("b", 2, "j", 9), ("b", 2, "j", 13), ("b", 1, "i", "j"), target=target)
    for b, i, j in [(1, 1, 1), (2, 17, 5), (1, 1, 40), (2, 2, 333), (1, 50, 700), (1, 400, 400), (1, 0, 3)]:
        q, k, v, mask = random(b, 4, i, 9), 3 * random(b, 2, j, 9), random(b, 2, j, 13), random(b, 1, i, j)
        mask[mask > 1] = -math.inf
        mask[:, :, i // 2 :: 7] = -math.inf
        full = np.where(np.tri(i, j, dtype=bool), mask, -math.inf) if causal else mask
        expected = F.scaled_dot_product_attention(*exact(q, k, v, full), enable_gqa=True)
        assert_close(exe(q, k, v, mask), expected, 1e-5)


@pytest.mark.parametrize("queries", [1, 2, 5, 40])
def test_attention_whose_grouped_heads_end_up_innermost(queries):
    def body(q, k, v):
        heads = op("nn.scaled_dot_product_attention", q, k, v, causal=True)
        return op("reshape", op("permute_dims", heads, (0, 2, 1, 3)), (2, queries, 6 * 32))

    q, k, v = random(2, 6, queries, 32), random(2, 2, 45, 32), 2 * random(2, 2, 45, 32)[..., ::-1].copy()
    expected = F.scaled_dot_product_attention(*exact(q, k, v), is_causal=True, enable_gqa=True)
    assert_close(build(body, q, k, v)(q, k, v), expected.transpose(1, 2).flatten(2), 1e-5)


@pytest.mark.parametrize("target", TARGETS)
def test_attention_over_slots_that_repeat(target):
    def body(q, k, v, slots, bias):
        return op("nn.scaled_dot_product_attention", q, op("take", k, slots, 1), op("take", v, slots, 1), bias)

    q, k, v = random(10, 1, 20), random(2, 300, 20), random(2, 300, 44)
    exe = build(body, q, k, v, np.zeros(200, np.int64), (1, 200), target=target)
    for slots in (np.arange(200).clip(150), np.arange(200) % 63, np.full(200, 7)):
        bias = random(1, 200)
        expected = F.scaled_dot_product_attention(*exact(q, k[:, slots], v[:, slots], bias), enable_gqa=True)
        assert_close(exe(q, k, v, slots, bias), expected, 1e-5)


def test_attention_spreads_nan_to_its_own_query_only():
    q, k, v = random(1, 20, 8), random(1, 30, 8), random(1, 30, 7)
    q[0, 3, 2] = np.nan
    result = build(lambda *x: op("nn.scaled_dot_product_attention", *x), q, k, v)(q, k, v)
    assert np.isnan(result).all(axis=-1).tolist() == [[row == 3 for row in range(20)]]


@pytest.mark.parametrize("target", TARGETS)
def test_row_kernels(target):
    exe = build(lambda x, y: op("nn.softmax", x + y), ("m", "n"), ("n",), target=target)
    assert exe.stats.kernels == 1
    for m, n in [(3, size) for size in (1, 7, 8, 9, 17, 33, 65, 131, 5000)] + [(0, 4), (1001, 3)]:
        x, y = random(m, n), random(n)
        assert_close(exe(x, y), sum(exact(x, y)).softmax(-1))


@pytest.mark.parametrize("name, reference", [("sum", torch.sum), ("max", torch.amax), ("min", torch.amin)])
@pytest.mark.parametrize("shape", [(3, 1, 37), (70, 33, 5), (2, 70001, 2), ("a", "b", "c")])
def test_reductions_over_any_axes(name, reference, shape):
    choices = [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)]
    x = random(*(67 if isinstance(size, str) else size for size in shape))
    results = build(lambda x: [op(name, x, axes) for axes in choices], shape)(x)
    for axes, result in zip(choices, results, strict=True):
        assert_close(result, reference(*exact(x), axes), 1e-5)


@pytest.mark.parametrize("shape", [(5001, 16), ("rows", 16)])
def test_a_long_sum_of_rows_that_share_their_weights(shape):
    x, w = random(5001, 16), random(16)
    x64, w64 = exact(x, w)
    assert_close(build(lambda x, w: op("sum", x * w, 0), shape, w)(x, w), (x64 * w64).sum(0))


def test_a_long_sum_keeps_its_precision():
    x = np.full((1 << 23, 2), 0.1, np.float32)
    whole, columns = build(lambda x: (op("sum", x), op("sum", x, 0)), x)(x)
    assert_close(whole, x.sum(dtype=np.float64), 2e-7)
    assert_close(columns, x.sum(0, dtype=np.float64), 2e-7)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "bool"])
def test_transposes(dtype, target):
    x = (9 * random(3, 37, 131)).astype(dtype)
    orders = [(0, 2, 1), (2, 1, 0), (1, 0, 2), (2, 0, 1)]
    results = build(lambda x: [op("permute_dims", x, order) for order in orders], x, target=target)(x)
    for order, result in zip(orders, results, strict=True):
        np.testing.assert_array_equal(result, x.transpose(order))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "shape, outputs, taps, stride, groups",
    [
        ((2, 35, 19, 22), 41, 3, 1, 1),  # Winograd's, with squares that hang over both edges
        ((1, 160, 5, 6), 96, 3, 1, 1),
        ((1, 3, 21, 20), 18, 7, 2, 1),
        ((2, 24, 9, 7), 40, 1, 2, 1),
        ((1, 36, 9, 11), 36, 3, 1, 36),
        ((1, 32, 8, 8), 48, 3, 2, 2),
    ],
)
def test_convolution_between_two_others(shape, outputs, taps, stride, groups, target):
    x, before, after = random(*shape), random(shape[1], shape[1], 1, 1), random(9, outputs, 1, 1)
    w = random(outputs, shape[1] // groups, taps, taps)

    def body(x):
        y = op("nn.relu", op("nn.conv2d", x, Constant(before)))
        y = op("nn.conv2d", y, Constant(w), strides=stride, padding=taps // 2, groups=groups)
        return op("nn.conv2d", op("nn.max_pool2d", y, 2), Constant(after))

    x64, before64, w64, after64 = exact(x, before, w, after)
    middle = F.conv2d(F.conv2d(x64, before64).relu(), w64, None, stride, taps // 2, 1, groups)
    assert_close(build(body, x, target=target)(x), F.conv2d(F.max_pool2d(middle, 2, 1), after64), 5e-6)


@pytest.mark.parametrize("channels, taps", [(96, 3), (48, 3), (21, 3), (80, 5)])
def test_convolution_with_weights_that_are_packed_in_the_call(channels, taps):
    x, before, w = random(2, 5, 9, 8), random(channels, 5, 1, 1), random(35, channels, taps, taps)

    def body(x, w):
        y = op("nn.conv2d", op("nn.conv2d", x, Constant(before)), w, padding=1)
        return op("nn.max_pool2d", y, 2)

    x64, before64, w64 = exact(x, before, w)
    expected = F.max_pool2d(F.conv2d(F.conv2d(x64, before64), w64, padding=1), 2, 1)
    assert_close(build(body, x, w)(x, w), expected, 5e-6)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_padding_that_hides_half_of_a_vector(dtype, target):
    arrays = [random(2, width, dtype=dtype) for width in (8, 16, 20)]
    results = build(lambda *xs: [op("nn.pad", x, [3, 3, 3, 3]) for x in xs], *arrays, target=target)(*arrays)
    for x, result in zip(arrays, results, strict=True):
        np.testing.assert_array_equal(result, np.pad(x, 3))


@pytest.mark.parametrize("cores", [1, 2, 3, 8, 24, 64])
@pytest.mark.parametrize("rows, depth, columns", [(128, 384, 384), (128, 3072, 768), (16, 768, 3072), (3136, 64, 64)])
def test_a_product_keeps_any_number_of_cores_busy(rows, depth, columns, cores):
    cpu = CPU.from_target(supple.Target(f"llvm -num-cores={cores}"))
    tile = Tile.choose(cpu, multiply_add_of(cpu, "float32"), rows, columns)
    blocking = Blocking.choose(cpu, tile, 1, rows, columns, [depth], is_packed=True)
    tiles, panels = math.ceil(rows / tile.height), math.ceil(columns / tile.width)
    row_blocks = math.ceil(tiles / blocking.tiles)
    tasks = row_blocks * math.ceil(panels / blocking.panels)
    longest = math.ceil(tasks / cores) * math.ceil(tiles / row_blocks) * blocking.panels
    assert tiles * panels / cores >= 0.65 * longest


@pytest.mark.parametrize("target", TARGETS)
def test_narrow_and_scaled_weights_at_every_row_count(target):
    halves = random(448, 37).astype(ml_dtypes.bfloat16)
    codes, scales = (40 * random(37, 14, 32)).clip(-127, 127).astype(np.int8), random(37, 14).astype(np.float16)

    def scaled(x, q, s):
        def term(m, n, g, k):
            return x[m, g * 32 + k] * T.float32(q[n, g, k]) * T.float32(s[n, g])

        return supple.te.compute((x.shape[0], 37), lambda m, n: supple.te.sum((14, 32), partial(term, m, n)))

    builder, x = supple.BlockBuilder(), supple.Var("x", TensorType((Symbol("m"), 448), "float32"))
    with builder.function("main", [x]):
        quantised = builder.emit_te(scaled, x, Constant(codes), Constant(scales))
        builder.emit_func_output((x @ op("astype", Constant(halves), "float32"), quantised))
    exe = supple.compile(builder.get(), target=target)
    assert sorted(str(constant.dtype) for constant in exe.constants) == ["bfloat16", "float16", "int8"]
    for rows in (*range(10), 31, 300):
        x = random(rows, 448)
        plain, quantised = exe(x)
        assert_close(plain, x @ halves.astype(np.float64))
        assert_close(quantised, x @ (codes * scales.astype(np.float64)[..., None]).reshape(37, 448).T)


@pytest.mark.parametrize("shape", [(5, 1), (5, 7), (5, 1000), ("a", "b")])
def test_the_first_extreme_wins_and_nan_is_the_extreme(shape):
    x = np.round(2 * random(*(77 if isinstance(size, str) else size for size in shape)))
    x[1], x[2, -1], x[3, x.shape[1] // 2 :] = -np.inf, np.inf, np.nan
    results = build(lambda x: [op(name, x, axis) for name in ("argmax", "argmin") for axis in (0, 1, None)], shape)(x)
    expected = [reference(x, axis) for reference in (np.argmax, np.argmin) for axis in (0, 1, None)]
    assert [result.tolist() for result in results] == [reference.tolist() for reference in expected]


@pytest.mark.parametrize("shapes", [[(300, 37), (300, 1), (300, 70)], [("m", "a"), ("m", "b"), ("m", "c")]])
def test_a_concatenation_along_the_vectors_is_cut_into_pieces(shapes):
    exe = build(lambda *xs: op("concat", xs, 1) * 2.0, *shapes)
    for widths in [(37, 1, 70), *[(0, 9, 0), (3, 0, 8)] * isinstance(shapes[0][0], str)]:
        arrays = [random(300, width) for width in widths]
        np.testing.assert_array_equal(exe(*arrays), 2 * np.concatenate(arrays, 1))


@pytest.mark.parametrize("shape", [(19, 33, 41), ("c", "h", "w")])
def test_a_padded_transposition_is_cut_into_pieces(shape):
    x = random(19, 33, 41)
    exe = build(lambda x: op("nn.pad", op("permute_dims", x, (1, 2, 0)), [1, 2, 3, 1, 0, 0], pad_value=7.0), shape)
    expected = np.pad(x.transpose(1, 2, 0), [(1, 2), (3, 1), (0, 0)], constant_values=7)
    np.testing.assert_array_equal(exe(x), expected)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("sizes", [[3, 1, 700, 0, 9, 5000, 8], ["a", 2, "b", "a", 1, "b"]])
def test_a_concatenation_of_many_pieces(sizes, axis):
    exe = build(lambda *xs: op("concat", xs, axis) * 2.0, *((size, 5)[:: 1 - 2 * axis] for size in sizes))
    for values in [{"a": 0, "b": 4100}, {"a": 7, "b": 1}]:
        arrays = [random(*(values.get(size, size), 5)[:: 1 - 2 * axis]) + at for at, size in enumerate(sizes)]
        np.testing.assert_array_equal(exe(*arrays), 2 * np.concatenate(arrays, axis))


@pytest.mark.parametrize(
    "kernel, stride, dilation", [(1, 3, 1), (2, 3, 2), (3, 2, 1), (5, 3, 2), (4, 4, 2), (7, 6, 4), (3, 1, 2)]
)
def test_a_transposed_convolution_by_phases(kernel, stride, dilation):
    w, options = (
        random(4, 9, kernel, 3),
        {"padding": (1, 0), "output_padding": (stride - 1, 1), "dilation": (dilation, 1)},
    )
    exe = build(lambda x: op("nn.conv2d_transpose", x, Constant(w), (stride, 2), groups=2, **options), (2, 4, "h", 5))
    x = random(2, 4, 6, 5)
    x[0, 1, 3, 2] = np.nan
    assert_close(exe(x), F.conv_transpose2d(*exact(x, w), stride=(stride, 2), groups=2, **options))
