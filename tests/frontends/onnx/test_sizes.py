"""Shape arithmetic, broadcasts of symbolic sizes, and shapes and axes that come at run time."""

import numpy as np
import pytest

import supple
from supple.errors import UnsupportedError
from supple.ir.expr import Call
from tests.frontends.onnx.harness import assert_agrees, floats, ints, model_of
from tests.support import check_every_pass

SHAPE_ARITHMETIC = """(float[batch, length, 12] x) => (float[?, ?, ?] y)
    <int64 zero = {0}, int64[1] first = {0}, int64[1] two = {2}, int64[1] rest = {-1}, int64[1] three = {3}> {
    shape = Shape(x)
    leading = Slice(shape, first, two)
    rows = ReduceProd(leading)
    last = Gather(shape, two)
    part = Div(last, three)
    narrow = Cast<to = 6>(part)
    wide = Cast<to = 7>(narrow)
    stated = Concat<axis = 0>(rows, wide, three)
    is_open = Equal(stated, rest)
    sizes = Where(is_open, two, stated)
    y = Reshape(x, sizes)
}"""


def test_shape_arithmetic_leaves_only_symbolic_sizes():
    main = supple.from_onnx(model_of(SHAPE_ARITHMETIC))["main"]
    assert [x.value.op.name for x in main.body.bindings if isinstance(x.value, Call)] == ["reshape"]
    assert str(main.result_type) == "float32[batch * length, 4, 3]"
    assert_agrees(model_of(SHAPE_ARITHMETIC), [floats(2, 5, 12)], [floats(1, 1, 12)])


def test_sizes_are_data_too():
    model = model_of("""(float[n, m] x) => (int64[2] shape, float[n, m] y, int64[?] steps, bool tall)
        <int64 zero = {0}, int64 one = {1}> {
        shape = Shape(x)
        n = Gather(shape, zero)
        m = Gather(shape, one)
        count = Cast<to = 1>(n)
        y = Div(x, count)
        steps = Range(n, m, one)
        tall = Greater(n, m)
    }""")
    assert_agrees(model, [floats(2, 5)], [floats(4, 3)])
    check_every_pass(supple.from_onnx(model))


def test_either_symbolic_size_may_be_one():
    model = model_of("(float[a, 3] x, float[b, c] y) => (float[?, 3] z) { s = Add(x, y)  z = Mul(s, x) }")
    sizes = [(4, 4, 3), (1, 4, 1), (4, 1, 3), (1, 1, 1), (0, 1, 3), (1, 0, 1)]
    executable = assert_agrees(model, *([floats(a, 3), floats(b, c)] for a, b, c in sizes))
    for a, b, c in [(2, 3, 3), (2, 2, 2), (0, 2, 3)]:
        with pytest.raises(ValueError, match="does not broadcast"):
            executable(floats(a, 3), floats(b, c))


def test_batches_of_a_product_and_expansions_broadcast():
    model = model_of("""(float[a, 2, 3] x, float[b, 3, 2] y, int64[3] shape) => (float[?, 2, 2] p, float[?, ?, ?] e) {
        p = MatMul(x, y)
        e = Expand(x, shape)
    }""")
    calls = [(1, 4, [5, 1, 3]), (4, 1, [1, 2, 1]), (2, 2, [2, 1, 1])]
    executable = assert_agrees(model, *([floats(a, 2, 3), floats(b, 3, 2), ints(shape)] for a, b, shape in calls))
    with pytest.raises(ValueError, match="does not broadcast"):
        executable(floats(2, 2, 3), floats(2, 3, 2), ints([2, 5, 3]))


def test_a_reshape_at_run_time():
    model = model_of("(float[n, 6] x, int64[3] shape) => (float[?, ?, ?] y) { r = Reshape(x, shape)  y = Neg(r) }")
    shapes = [[2, 3, 4], [0, -1, 2], [-1, 0, 1], [1, 1, -1]]
    executable = assert_agrees(model, *([floats(4, 6), ints(shape)] for shape in shapes))
    for shape in [5, 1, 1], [-1, -1, 24], [-2, 3, 4], [4, 6, 0], [-1, 5, 1], [1 << 62, 1 << 62, 24]:
        with pytest.raises(supple.SuppleError):
            executable(floats(4, 6), ints(shape))


def test_a_slice_at_run_time():
    model = model_of("""(float[n, 5] x, int64[1] start, int64[1] end, int64[1] axis, int64[1] step) => (float[?, ?] y) {
        y = Slice(x, start, end, axis, step)
    }""")
    low, high = np.iinfo(np.int64).min, np.iinfo(np.int64).max
    slices = [(1, 3, 0, 1), (0, high, -1, 2), (-1, low, 1, -1), (3, 1, 0, 1), (9, -9, 0, -3), (-9, -20, 1, -1)]
    executable = assert_agrees(model, *([floats(4, 5), *(ints([x]) for x in bounds)] for bounds in slices))
    with pytest.raises(ValueError, match="step cannot be 0"):
        executable(floats(4, 5), *(ints([x]) for x in (0, 1, 0, 0)))


def test_axes_at_run_time():
    model = model_of("(float[n, 3, 4] x, int64[2] axes) => (float[?] y) { y = ReduceSum<keepdims = 0>(x, axes) }")
    executable = assert_agrees(model, *([floats(2, 3, 4), ints(axes)] for axes in ([0, 1], [-1, 0], [2, 1])))
    with pytest.raises(ValueError, match="the axes must be one of"):
        executable(floats(2, 3, 4), ints([0, 3]))


def test_a_size_that_depends_on_data():
    model = model_of("""(float[n] x) => (float[?] y) <float zero = {0}, int64[1] axes = {0}> {
        positive = Greater(x, zero)
        found = NonZero(positive)
        positions = Squeeze(found, axes)
        chosen = Gather(x, positions)
        y = Sqrt(chosen)
    }""")
    assert_agrees(model, [floats(20)], [-np.ones(3, np.float32)])


def test_a_rank_that_depends_on_data_is_refused():
    with pytest.raises(UnsupportedError, match="fixed length"):
        supple.from_onnx(model_of("(float[6] x, int64[n] shape) => (float[] y) { y = Reshape(x, shape) }"))
