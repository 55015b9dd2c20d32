"""What leaves a loop, and what must stay in it."""

import pytest

from supple.native.builder import F32, I64, PTR, Module, constant
from supple.targets.cpu.motion import KernelFunction


@pytest.fixture
def f():
    return KernelFunction(Module(), "f", [PTR, I64], [], written={"out"})


def loop(f, written=(), may_be_empty=False):
    return f.loop(constant(I64, 0), f.parameters[1], written, may_be_empty)


def test_arithmetic_is_placed_once_outside_the_loops_that_it_ignores(f):
    size = f.parameters[1]
    with loop(f) as i, loop(f) as j:
        fixed, row = f.mul(size, 3), f.mul(i, size)
        assert [f.depth(x) for x in (fixed, row, f.add(row, j))] == [0, 1, 2]
    assert f.mul(size, 3) == fixed
    assert str(f).index(f"{fixed.text} =") < str(f).index("phi")


def test_nothing_leaves_a_branch_or_outlives_it(f):
    size = f.parameters[1]
    with f.if_(f.compare("ne", size, 0)), f.region():
        inside = f.mul(size, 3)
        assert f.depth(inside) == 1
    assert f.mul(size, 3) != inside


def test_a_load_leaves_only_the_loops_that_do_not_write_its_buffer(f):
    with loop(f, {"out"}):
        with loop(f):
            first = f.read("out", F32, f.parameters[0])
            assert f.depth(first) == 1
            assert f.read("out", F32, f.parameters[0]) == first
        again = f.read("out", F32, f.parameters[0])
        assert len({first, again, f.read("out", F32, f.parameters[0])}) == 3


def test_a_load_stays_behind_the_test_of_a_loop_that_may_be_empty(f):
    with loop(f, may_be_empty=True):
        load = f.read("x", F32, f.parameters[0])
    assert str(f).index("br i1") < str(f).index(f"{load.text} =") < str(f).index("phi")


def test_a_load_stays_behind_a_check(f):
    with loop(f):
        with loop(f):
            f.mark_check()
        with loop(f):
            assert f.depth(f.read("x", F32, f.parameters[0])) == 1
