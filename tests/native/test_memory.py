"""The pool of arenas, seen through the addresses that workspace gets."""

from pathlib import Path

import numpy as np
import pytest

from supple.native.abi import StorageKind, Tag
from supple.native.memory import MAX_IDLE_BYTES
from supple.runtime import program as p
from supple.runtime.machine import poisoned_workspace
from tests.runtime.assembler import Assembler, build

MEGABYTE = 1 << 20


@pytest.fixture(scope="module")
def mark():
    """Writes `value` into the last word of a workspace of `size` bytes. Gives its address and the word before."""
    a = Assembler("main", "size", "value")
    size, value = map(a.integer, a.arguments)
    _, data = a.tensor("int64", a.get(p.Binary, "floordiv", size, 8), StorageKind.WORKSPACE)
    end = a.get(p.Binary, "add", data, size)
    before = a.get(p.Load, end, -8)
    a.do(p.Store(value, end, -8))
    return build([a.finish(a.record(Tag.SHAPE, 2, data, before))], "compiled")


def is_mapped(address, size):
    ranges = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
    return any(int(start, 16) <= address and address + size <= int(stop, 16) for start, stop in ranges)


def test_an_arena_is_reused_until_it_goes_stale(mark):
    address, _ = mark(100 * MEGABYTE, 7)
    assert mark(100 * MEGABYTE, 8) == (address, 7)
    assert mark(MEGABYTE, 0)[0] != address
    for _ in range(200):
        mark(8, 0)
    assert not is_mapped(address, 100 * MEGABYTE)


def test_a_huge_arena_is_not_kept(mark):
    address, _ = mark(2 * MAX_IDLE_BYTES, 1)
    assert not is_mapped(address, 2 * MAX_IDLE_BYTES)


@pytest.mark.parametrize("size", [8, MEGABYTE])
def test_poison(mark, size):
    with poisoned_workspace():
        assert [mark(size, 5)[1] for _ in range(2)] == [-1, -1]


def test_a_result_is_reused_only_once_it_is_dropped():
    a = Assembler("main", "size", "value")
    size, value = map(a.integer, a.arguments)
    tensor, data = a.tensor("int64", size, StorageKind.RESULT)
    a.do(p.Store(a.get(p.Load, data, 800), data, 808))
    a.do(p.Store(value, data, 800))
    exe, size = build([a.finish(tensor)], "compiled"), 5 * MEGABYTE  # the heap would map and unmap so much
    first, second = np.asarray(exe(size, 7)), np.asarray(exe(size, 8))
    assert (first[100], second[100]) == (7, 8)
    del first
    assert np.asarray(exe(size, 9))[101] == 7
    exe(size + 1, 0)
    assert np.asarray(exe(size, 9))[101] == 0


def test_a_result_in_workspace_is_copied_out():
    a = Assembler("main", "value")
    tensor, data = a.tensor("int64", MEGABYTE, StorageKind.WORKSPACE)
    a.do(p.Store(a.integer(a.arguments[0]), data))
    exe = build([a.finish(tensor)], "compiled")
    assert [np.asarray(result)[0] for result in (exe(1), exe(2))] == [1, 2]
