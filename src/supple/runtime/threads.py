"""The thread budget, and what the run time needs of PyTorch to follow its count and to borrow its threads."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
from pathlib import Path
from typing import SupportsIndex

from supple.errors import SuppleTypeError, SuppleValueError
from supple.native.state import MAX_THREADS, Setting
from supple.native.systems import host_system
from supple.runtime.cpus import torch_extension
from supple.runtime.machine import machine

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_OPENMP_FUNCTIONS = {
    Setting.OPENMP_INDEX: "omp_get_thread_num",
    Setting.OPENMP_LIMIT: "omp_get_max_threads",
    Setting.OPENMP_PARALLEL: "GOMP_parallel",  # last, since it switches the others on
}


def set_num_threads(count: SupportsIndex) -> None:
    """Sets how many threads all calls in this process may use together, whatever PyTorch's count is."""
    try:
        count = operator.index(count)
    except TypeError:
        raise SuppleTypeError(f"set_num_threads: expected an integer, got {count!r}") from None
    if not 1 <= count <= MAX_THREADS:
        raise SuppleValueError(f"set_num_threads: expected 1 to {MAX_THREADS} threads, got {count}")
    machine().settings[Setting.THREADS], machine().settings[Setting.CEILING] = count, 0


def get_num_threads() -> int:
    share_threads_with_torch()
    return int(machine().thread_budget())


def share_threads_with_torch() -> None:
    """From now on, follows torch's thread count and borrows its threads while they spin, if torch is loaded."""
    if extension := torch_extension():
        _connect(extension)


@functools.cache
def _connect(extension: str) -> None:
    def learn(setting: Setting, name: str) -> None:
        function = getattr(host_system().loaded_library(extension), name)
        machine().settings[setting] = ctypes.cast(function, ctypes.c_void_p).value or 0

    with contextlib.suppress(OSError, AttributeError):
        learn(Setting.TORCH_THREADS, "torch_get_num_threads")
    with contextlib.suppress(OSError, AttributeError):
        # In a forked child, libgomp waits for ever for its parent's threads. The fork may have come before Supple was
        # imported, so the kernel is asked. Where it cannot be, Supple's own workers are the safe choice.
        if not int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC:
            for setting, name in _OPENMP_FUNCTIONS.items():
                learn(setting, name)
