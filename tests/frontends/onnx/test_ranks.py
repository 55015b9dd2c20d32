"""Ranks that depend on sizes or on data."""

import numpy as np
import pytest

import supple
from supple.ir.expr import If
from tests.frontends.onnx.harness import assert_agrees, floats, ints, model_of
from tests.support import check_every_pass

SQUEEZE_IF_ONE = """last = Shape<start = 2>(x)  single = Equal(last, one)
    s = If(single) <then_branch = a () => (float[] p) { p = Squeeze(x, two) },
                    else_branch = b () => (float[] q) { q = Identity(x) }>"""


def after_a_squeeze(nodes):
    constants = "int64[1] one = {1}, int64[1] two = {2}, int64[2] swap = {1, 0}"
    return model_of(f"(float[n, 4, t] x) => (float[] y) <{constants}> {{ {SQUEEZE_IF_ONE} {nodes} }}")


def branches_of(model):
    return str(supple.from_onnx(model)).count("else:")


def test_both_ranks_run():
    model = after_a_squeeze("""sizes = Shape(s)  rank = Size(sizes)  flat = Equal(rank, two)
        y = If(flat) <then_branch = c () => (float[] u) { u = Tanh(s) },
                      else_branch = d () => (float[] v) { v = Transpose(s) }>""")
    assert_agrees(model, [floats(2, 4, 1)], [floats(2, 4, 3)])
    check_every_pass(supple.from_onnx(model))


def test_a_side_that_cannot_run_becomes_a_check():
    model = after_a_squeeze("y = Transpose<perm = [1, 0]>(s)")
    assert not any(isinstance(x.value, If) for x in supple.from_onnx(model)["main"].body.bindings)
    with pytest.raises(ValueError, match=r"a case that cannot run: .* in Transpose"):
        assert_agrees(model, [floats(2, 4, 1)])(floats(2, 4, 3))


def test_a_graph_that_runs_in_no_case_is_refused():
    with pytest.raises(ValueError, match="in Transpose"):
        supple.from_onnx(after_a_squeeze("y = Transpose<perm = [3, 2, 1, 0]>(s)"))


def test_a_fork_inside_a_branch_goes_on_outside_it():
    model = model_of("""(bool c, float[n, 2] x) => (float[] y) {
        r = If(c) <then_branch = a () => (float[] p) { p = Squeeze(x) },
                   else_branch = b () => (float[] q) { q = Neg(x) }>
        y = Softmax<axis = 0>(r)
    }""")
    assert_agrees(model, *([np.array(c), floats(n, 2)] for c in (True, False) for n in (1, 3)))


def test_squeeze_asks_about_each_size_once():
    model = model_of("(float[n, 1, m] x) => (float[] y) { a = Squeeze(x)  b = Neg(x)  c = Squeeze(b)  y = Mul(a, c) }")
    assert branches_of(model) == 3
    assert_agrees(model, *([floats(n, 1, m)] for n in (0, 1, 3) for m in (1, 2)))


def test_the_copies_of_a_graph_are_limited():
    model = model_of("(float[a, b, c, d, e, f] x) => (float[] y) { y = Squeeze(x) }")
    executable = assert_agrees(model, [floats(2, 2, 2, 2, 2, 2)], [floats(1, 2, 1, 2, 2, 2)])
    with pytest.raises(ValueError, match="fix some of them"):
        executable(floats(1, 1, 1, 1, 1, 1))


def test_a_state_that_starts_as_a_scalar():
    model = model_of("""(int64 count, float[t, 4] x) => (float[] y, float[] rows) <bool go = {1}, float zero = {0}> {
        y, rows = Loop(count, go, zero) <
            body = b (int64 i, bool c, float[] old) => (bool on, float[] new, float[4] row) {
            row = Gather(x, i)
            new = Add(old, row)
            on = Identity(c)
        }>
    }""")
    assert_agrees(model, *([ints(count), floats(3, 4)] for count in (0, 1, 3)))
