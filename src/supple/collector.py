"""Holds off Python's collector while compiling, since each of its passes over all of PyTorch takes tenths of a second.

All that compiling made is then still young at the end, so one cheap pass frees the cycles that hold copies of weights.
"""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from supple.runtime.constants import trim_heap

_held = threading.Lock()


def _release() -> None:
    if _held.locked():
        gc.enable()
        _held.release()


# A forked child may lack the thread that would have released it.
os.register_at_fork(after_in_child=_release)


@contextmanager
def collecting_once() -> Iterator[None]:
    """A block inside another leaves all to that one, and a collector that the user has turned off stays off."""
    if not gc.isenabled() or not _held.acquire(blocking=False):
        yield
        return
    try:
        gc.disable()
        try:
            yield
        finally:
            gc.collect(0)
    finally:
        _release()
    trim_heap()
