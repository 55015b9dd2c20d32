"""Branches, loops and functions."""

import numpy as np
import pytest

import supple
from supple.ir.expr import If
from tests.frontends.onnx.harness import assert_agrees, floats, graph_of, ints, model_of
from tests.support import check_every_pass, methods_of

YES, NO = np.array(True), np.array(False)


def test_branches_of_different_shapes():
    model = model_of("""(bool c, float[n, 2] x) => (float[?, 2] y) {
        r = If(c) <
            then_branch = a () => (float[?, 2] twice) { twice = Concat<axis = 0>(x, x) },
            else_branch = b () => (float[?, 2] minus) { minus = Neg(x) }>
        y = Relu(r)
    }""")
    assert_agrees(model, [YES, floats(3, 2)], [NO, floats(3, 2)])


def test_a_branch_on_a_known_size_is_taken_at_import():
    model = model_of("""(float[n, 1] x) => (float[n] y) <int64[1] one = {1}> {
        last = Shape<start = 1>(x)
        c = Equal(last, one)
        r = If(c) <
            then_branch = a () => (float[n] flat) { flat = Squeeze(x, one) },
            else_branch = b () => (float[n, 1] same) { same = Identity(x) }>
        y = Neg(r)
    }""")
    assert not any(isinstance(x.value, If) for x in supple.from_onnx(model)["main"].body.bindings)
    assert_agrees(model, [floats(3, 1)])


COUNTING = """(int64 count, bool go, float limit, float[n] x) => (float[n] total, float[?] steps) {
    total, steps = Loop(count, go, x) <body = b (int64 i, bool c, float[n] old) => (bool more, float[n] new, float s) {
        s = Cast<to = 1>(i)
        new = Max(old, s)
        more = Less(s, limit)
    }>
}"""


def test_a_loop_ends_at_its_count_or_its_condition():
    calls = [(5, YES, 100), (100, YES, 6), (1, YES, 9), (0, YES, 9), (5, NO, 9), (-3, YES, 9), (1 << 62, YES, 20000)]
    model = model_of(COUNTING)
    assert_agrees(model, *([ints(n), go, np.array(limit, np.float32), floats(3)] for n, go, limit in calls))
    check_every_pass(supple.from_onnx(model))


def test_a_state_that_grows():
    model = model_of("""(int64 count, float[n, 2] x) => (float[?, 2] y) <bool go = {1}> {
        grown = Loop(count, go, x) <body = b (int64 i, bool c, float[?, 2] old) => (bool more, float[?, 2] new) {
            axes = Constant<value_ints = [0]>()
            row = ReduceMean(old, axes)
            new = Concat<axis = 0>(old, row, x)
            more = Identity(c)
        }>
        y = Neg(grown)
    }""")
    assert_agrees(model, *([ints(count), floats(2, 2)] for count in (0, 1, 7)))


def test_nested_loops_see_the_values_around_them():
    model = model_of("""(int64 count, int64 x) => (int64 y) <bool go = {1}> {
        y = Loop(count, go, x) <body = outer (int64 i, bool c, int64 a) => (bool more, int64 b) {
            b = Loop(i, go, a) <body = inner (int64 j, bool d, int64 p) => (bool again, int64 q) {
                ij = Mul(i, j)
                q = Add(p, ij)
                again = Identity(d)
            }>
            more = Identity(c)
        }>
    }""")
    assert_agrees(model, [ints(9), ints(1)])


def test_scan_along_any_axis_in_either_direction():
    model = model_of("""(float[2] first, float[2, n] x) => (float[2] last, float[2, n] sums) {
        last, sums = Scan(first, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[2] old, float[2] item) => (float[2] new, float[2] out) {
                new = Add(old, item)
                out = Neg(new)
            }>
    }""")
    assert str(supple.from_onnx(model)["main"].result_type) == "(float32[2], float32[2, n])"
    assert_agrees(model, [floats(2), floats(2, 5)], [floats(2), floats(2, 1)])


FUNCTIONS = """(float[n] x) => (float[n] y, float[n] z) {
    y = local.Twice<slope = 0.5>(x)
    z = local.Twice(x)
}
<domain: "local", opset_import: ["": 21, "local": 1]>
Twice <slope: float = 0.25> (a) => (c) { b = local.Leak<rate: float = @slope>(a)  c = Add(b, b) }
<domain: "local", opset_import: ["": 21]>
Leak <rate> (a) => (b) { b = LeakyRelu<alpha: float = @rate>(a) }
"""


def test_functions_pass_attributes_on():
    x = floats(9)
    y, z = supple.compile(model_of(FUNCTIONS))(x)
    np.testing.assert_array_equal(y, 2 * np.where(x > 0, x, x * 0.5))
    np.testing.assert_array_equal(z, 2 * np.where(x > 0, x, x * 0.25))


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(ValueError, match="calls itself"):
        supple.from_onnx(model_of(FUNCTIONS.replace("LeakyRelu<alpha", "local.Twice<slope")))


def test_scan_of_opset_8():
    text = """(int64[n] lengths, float[n, 2] first, float[n, t, 2] x) => (float[n, 2] last, float[n, t, 2] sums) {
        last, sums = Scan(lengths, first, x) <num_scan_inputs = 1, directions = [1],
            body = b (float[2] old, float[2] item) => (float[2] new, float[2] out) {
                new = Add(old, item)
                out = Neg(new)
            }>
    }"""
    assert_agrees(model_of(text, 8), [ints([3, 2]), floats(2, 2), floats(2, 3, 2)])


def test_weights_that_a_loop_only_hands_on_stay_constants():
    nodes = """y1, y2, y3 = Loop(count, go, w, x) <body = b (int64 i, bool c, float[40, 40] same, float[n, 40] old)
        => (bool c, float[40, 40] same, float[n, 40] new, float[n, 40] each) {
        each = MatMul(old, same) new = Tanh(each) }>"""
    model = graph_of("int64 count, float[n, 40] x", nodes, go=True, w=floats(40, 40) / 8)
    assert "packed weights" in methods_of(assert_agrees(model, [ints(3), floats(5, 40)], [ints(1), floats(1, 40)]))


def test_a_slice_of_weights_is_cut_before_a_loop():
    nodes = """part = Gather(w, at) y = Loop(count, go, x) <body = b (int64 i, bool c, float[n, 160] old)
        => (bool c, float[n, 160] new) { new = MatMul(old, part) }>"""
    model = graph_of("int64 count, float[n, 160] x", nodes, go=True, w=floats(2, 160, 160) / 16, at=ints(1))
    assert "packed weights" in methods_of(assert_agrees(model, [ints(3), floats(5, 160)]))
