"""`supple.load`: opens a saved executable or generator."""

from __future__ import annotations

from typing import Any

from supple.linking import naming, read_executable
from supple.native.files import PathLike, as_path


def load(path: PathLike, mmap: bool = False) -> Any:
    """The executable or generator that `save` wrote, in this release or an earlier one, on this CPU or another.

    The file holds native code, so it needs the same trust as a program. The result has its own copy of the weights.
    With `mmap` it shares the file's pages with other processes instead, and the file must then not be written.
    """
    executable, note = read_executable(path := as_path(path), mmap)
    if note is None:
        return executable
    from supple.llm import Generator
    from supple.llm.stored import Compiled

    with naming(path):
        return Generator(Compiled.of(executable, note))
