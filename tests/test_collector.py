import gc
import weakref

import pytest

from supple.collector import collecting_once


class Cycle:
    def __init__(self):
        self.itself = self


def test_a_long_lived_cycle_is_freed_at_the_end_of_the_outermost_block():
    with collecting_once():
        with collecting_once():
            cycle = Cycle()
            survivors = [[] for _ in range(100_000)]  # enough for collections of every age
            watch = weakref.ref(cycle)
            del cycle, survivors
        assert watch() is not None
    assert watch() is None


def test_the_users_thresholds_come_back_after_an_error():
    before = gc.get_threshold()
    gc.set_threshold(1234, before[1] + 1)
    own = gc.get_threshold()
    try:
        with pytest.raises(KeyError), collecting_once():
            assert gc.get_threshold() != own
            raise KeyError
        assert gc.get_threshold() == own
    finally:
        gc.set_threshold(*before)
