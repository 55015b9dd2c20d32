"""Holds off Python's collector while compiling, since each of its passes over all of PyTorch takes tenths of a second.

All that compiling made is then still young at the end, so one cheap pass frees the cycles that hold copies of weights.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from supple.runtime.constants import trim_heap

_is_held = False


def _release() -> None:
    global _is_held
    if _is_held:
        _is_held = False
        gc.enable()


# A forked child may lack the thread that would have released it.
os.register_at_fork(after_in_child=_release)


@contextmanager
def collecting_once() -> Iterator[None]:
    """A block inside another leaves all to that one, and a collector that the user has turned off stays off."""
    global _is_held
    if not gc.isenabled():
        yield
        return
    _is_held = True
    gc.disable()
    try:
        yield
    finally:
        gc.collect(0)
        _release()
        trim_heap()
