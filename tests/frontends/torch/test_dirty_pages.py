"""A watch sees every write to its stretch of memory, and no other."""

import mmap
import os

import numpy as np
import pytest

from supple.frontends.torch import dirty_pages
from supple.frontends.torch.dirty_pages import Watch

pytestmark = pytest.mark.skipif(not dirty_pages._process.open(), reason="this system keeps no record of written pages")

START, STOP = 100, 20 * mmap.PAGESIZE + 100
MIDDLE = STOP // 2


@pytest.fixture(params=["heap", "untouched", "file"])
def memory(request, tmp_path):
    size = STOP + 100
    if request.param == "heap":
        return np.zeros(size, np.uint8)
    if request.param == "untouched":
        return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
    (tmp_path / "weights").write_bytes(bytes(size))
    return np.memmap(tmp_path / "weights", mode="c")


def watching(memory, start=START, stop=STOP):
    watch = Watch([range(memory.ctypes.data + start, memory.ctypes.data + stop)])
    assert watch.covered == [True] and not watch.saw_a_write()
    return watch


@pytest.mark.parametrize("at", [START - 1, START, MIDDLE, STOP - 1, STOP])
def test_one_byte(memory, at):
    watch = watching(memory)
    assert not memory.any() and not watch.saw_a_write()
    memory[at] = 1
    assert watch.saw_a_write() == (START <= at < STOP)


def test_a_write_by_the_kernel(memory, tmp_path):
    watch = watching(memory)
    (tmp_path / "update").write_bytes(b"new")
    with open(tmp_path / "update", "rb", buffering=0) as file:
        assert file.readinto(memory[MIDDLE:]) == 3
    assert watch.saw_a_write()


def test_watches_of_the_same_pages_do_not_hide_a_write_from_each_other(memory):
    early, elsewhere = watching(memory), watching(memory, stop=MIDDLE - mmap.PAGESIZE)
    memory[MIDDLE] = 1
    late = watching(memory)
    assert early.saw_a_write() and not elsewhere.saw_a_write()
    del early, elsewhere
    np.ones(1 << 23)  # page faults, after which the kernel is asked again
    assert not late.saw_a_write()
    memory[MIDDLE] = 2
    assert late.saw_a_write()


def test_a_forked_child_goes_on_watching_its_own_memory(memory):
    stale = watching(memory)
    memory[MIDDLE] = 1
    fresh = watching(memory)
    if (child := os.fork()) == 0:
        seen = [stale.saw_a_write(), fresh.saw_a_write()]
        memory[MIDDLE] = 2
        os._exit([*seen, fresh.saw_a_write()] != [True, False, True])
    assert os.waitpid(child, 0)[1] == 0
    assert not fresh.saw_a_write()
    memory[MIDDLE] = 3
    assert fresh.saw_a_write()
