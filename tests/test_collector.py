import gc
import weakref

import pytest

from supple.collector import collecting_once


class Cycle:
    def __init__(self):
        self.itself = self


def test_cycles_are_freed_at_the_end_of_the_outermost_block():
    with collecting_once():
        with collecting_once():
            cycle = weakref.ref(Cycle())
        assert cycle() is not None and not gc.isenabled()
    assert cycle() is None and gc.isenabled()


def test_an_error_leaves_the_collector_on():
    with pytest.raises(KeyError), collecting_once():
        raise KeyError
    assert gc.isenabled()


def test_a_collector_that_was_off_stays_off():
    gc.disable()
    try:
        with collecting_once():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()
