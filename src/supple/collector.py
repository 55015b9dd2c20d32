"""Holds off Python's older collections while compiling, since a pass over all of PyTorch takes tenths of a second.

Nothing that compiling makes can then grow old, so one cheap pass at the end frees the cycles that hold copies of
weights. The youngest collections go on, or short-lived cycles would swell the heap for good.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from supple.arith.expr import forget_results
from supple.native.systems import at_fork, host_system

_NEVER = 1 << 30
_YOUNG = 20_000  # allocations between collections, of which most are freed by then
_held = threading.Lock()
_thresholds = list(gc.get_threshold())  # the user's


def _release() -> None:
    if _held.locked():
        gc.set_threshold(*_thresholds)
        _held.release()


# A forked child may lack the thread that would have released it.
at_fork(after_in_child=_release)


@contextmanager
def collecting_once() -> Iterator[None]:
    """A block inside another leaves all to that one."""
    if not _held.acquire(blocking=False):
        yield
        return
    try:
        _thresholds[:] = gc.get_threshold()
        gc.set_threshold(_thresholds[0] and max(_thresholds[0], _YOUNG), _NEVER, _NEVER)
        yield
        forget_results()  # they lie scattered over the heap, and would keep much of it from being returned
        gc.collect(1)
    finally:
        _release()
    host_system().trim_heap()
