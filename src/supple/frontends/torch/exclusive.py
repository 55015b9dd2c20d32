"""Lets threads take turns at tracing, which changes settings of the whole process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from unittest.mock import patch

import torch
from torch._dynamo.convert_frame import compile_lock


@contextmanager
def tracing_alone() -> Iterator[None]:
    """Holds Dynamo's own lock, which may be held already.

    While FX traces, a compiled function that any thread calls raises an error, unless the process is marked as
    compiling.
    """
    with compile_lock, patch.object(torch.compiler, "_is_compiling_flag", True):
        yield


_PLAIN = ContextVar("plain", default=False)


def wants_plain() -> bool:
    return _PLAIN.get()


@contextmanager
def running_plain() -> Iterator[None]:
    """Within this block, a module that has been accelerated runs its own code."""
    token = _PLAIN.set(True)
    try:
        yield
    finally:
        _PLAIN.reset(token)
