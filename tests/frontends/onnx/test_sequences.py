"""Sequences whose length or positions only the running program knows."""

import numpy as np
import pytest

from tests.frontends.onnx.harness import assert_agrees, floats, ints, model_of

GROWING = """(int64 count, float[2, n, 3] x) => (float[] y, int64 length)
    <bool go = {1}, int64[1] zero = {0}, int64[1] one = {1}, int64 front = {0}> {
    none = SequenceEmpty()
    items = Loop(count, go, none) <body = b (int64 i, bool c, seq(float[]) old) => (bool more, seq(float[]) new) {
        end = Add(i, one)
        part = Slice(x, zero, end, one)
        new = SequenceInsert(old, part, front)
        more = Identity(c)
    }>
    y = ConcatFromSequence<axis = 1, new_axis = 0>(items)
    length = SequenceLength(items)
}"""


def test_a_loop_collects_items_of_different_sizes():
    assert_agrees(model_of(GROWING), *([ints(count), floats(2, 4, 3)] for count in (1, 3, 6)))


def test_only_items_of_one_shape_are_stacked():
    executable = assert_agrees(model_of(GROWING.replace("new_axis = 0", "new_axis = 1")), [ints(3), floats(2, 1, 3)])
    with pytest.raises(ValueError, match="differ on axis 1"):
        executable(ints(3), floats(2, 4, 3))
    with pytest.raises(ValueError, match="the sequence is empty"):
        executable(ints(0), floats(2, 4, 3))


def test_parts_and_positions_at_run_time():
    model = model_of("""(float[2, n] x, int64[k] widths, int64 at) => (float[] item, float[] rest, float[] column) {
        parts = SplitToSequence<axis = 1>(x, widths)
        item = SequenceAt(parts, at)
        fewer = SequenceErase(parts, at)
        rest = ConcatFromSequence<axis = -1>(fewer)
        columns = SplitToSequence<axis = 1, keepdims = 0>(x)
        column = SequenceAt(columns, at)
    }""")
    executable = assert_agrees(model, *([floats(2, 6), ints([1, 0, 3, 2]), ints(at)] for at in (0, 1, 2, -1)))
    with pytest.raises(ValueError, match="out of range"):
        executable(floats(2, 6), ints([1, 5]), ints(2))
    with pytest.raises(ValueError, match="do not add up"):
        executable(floats(2, 6), ints([1, 4]), ints(0))


def test_a_sequence_through_a_branch_and_a_map():
    model = model_of("""(bool c, float[n] x, float[m] z) => (float[] y) {
        one = SequenceConstruct(x)
        items = If(c) <then_branch = a () => (seq(float[]) p) { p = SequenceInsert(one, z) },
                       else_branch = b () => (seq(float[]) q) { q = Identity(one) }>
        mapped = SequenceMap(items) <body = each (float[] item) => (float[] out) { out = Neg(item) }>
        y = ConcatFromSequence<axis = 0>(mapped)
    }""")
    assert_agrees(model, *([np.array(c), floats(3), floats(2)] for c in (True, False)))


def test_parts_of_one_known_size_can_make_a_shape():
    """The form in which `torch.onnx` writes `repeat_interleave`."""
    model = model_of("""(int64[n] counts, int64 at) => (float[] y) {
        size = Shape(counts)
        ones = ConstantOfShape<value = int64[1] {1}>(size)
        parts = SplitToSequence(counts, ones)
        count = SequenceAt(parts, at)
        y = ConstantOfShape(count)
    }""")
    assert_agrees(model, [ints([2, 5, 1]), ints(1)])
