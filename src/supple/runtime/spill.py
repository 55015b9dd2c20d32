"""Keeps bytes that are seldom read out of memory, in an unlinked file that nothing else can change."""

from __future__ import annotations

import contextlib
import mmap
import tempfile
from collections.abc import Callable
from typing import IO

from supple.native.cache_folder import cache_directory

_SMALLEST_SPILL = 1 << 20  # less is not worth a file descriptor


def spill(size: int, fill: Callable[[IO[bytes]], None]) -> mmap.mmap | None:
    """A read-only mapping of the `size` bytes that `fill` writes. None if they are few, or no file can take them."""
    if size >= _SMALLEST_SPILL:
        # The cache comes first because the temporary folder is often in memory.
        for folder in dict.fromkeys((cache_directory(), None)):
            with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
                fill(file)
                file.flush()
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return None
