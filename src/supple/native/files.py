"""Replaces a file in one step, so that readers, and whoever comes after a crash, find the old file or the new one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from supple.errors import SuppleFileError, SuppleTypeError, SuppleValueError
from supple.native.systems import host_system

PathLike = str | os.PathLike[str]


def as_path(path: object) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise SuppleTypeError(f"expected a path, got a value of type {type(path).__name__}")
    if "\0" in (text := os.fsdecode(path)):
        raise SuppleValueError(f"a path cannot hold a null character: {text!r}")
    return Path(text)


@contextlib.contextmanager
def file_errors(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SuppleFileError.of(error, f"cannot {action} {path}") from None


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = False, mode: int | None = None) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, and its permissions, if the block ends without an exception.

    A `durable` one is on the disk before it gets the name, so that a loss of power cannot leave it half written.
    `mode` gives it other permissions.
    """
    path = Path(os.path.realpath(path))  # a link stays a link
    if path.exists() and not path.is_file():
        raise OSError("it is not a regular file")
    partial = path.with_name(f".{path.name[:40]}.{os.urandom(6).hex()}.partial")
    if mode is None:
        with contextlib.suppress(OSError):
            mode = path.stat().st_mode & 0o777
    # Whoever opened the file while it had wider permissions could still read it later.
    initial = 0o666 if mode is None else mode
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, initial)) as file:
            if mode is not None:
                with contextlib.suppress(OSError):  # a file system without permissions
                    os.chmod(file.fileno() if os.chmod in os.supports_fd else partial, mode)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        host_system().replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
