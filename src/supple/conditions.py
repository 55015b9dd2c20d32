"""Keeps Python from settling a condition that only a running program can.

The compiler compares sizes and graph values as nodes: to it, `size == 1` asks how a size is written. Users hold the
same objects, in `value.type.shape` for one, but to them `size == 1` asks what it will be. So `==` and `bool` on those
two kinds of node ask who is calling. The values of an element rule need no such test: see `kernel.proxies`.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

BUILDING = ContextVar("building", default=False)
"""Whether a builder has a function open. Outside one, as in a pass, users too compare sizes as they are written."""


TRACER: ContextVar[Any] = ContextVar("tracer", default=None)
"""The `ir.tracing.Tracer` of the plain Python function that is running, if one is."""


@contextmanager
def building(tracer: Any = None) -> Iterator[None]:
    tokens = BUILDING.set(True), TRACER.set(tracer)
    try:
        yield
    finally:
        BUILDING.reset(tokens[0])
        TRACER.reset(tokens[1])


def called_by_user() -> bool:
    """Whether the function that asks was called from outside this package."""
    return str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0] != __package__
