"""The folder that holds every cache, and the rule for trusting what is in it.

An entry is machine code or a pickle, so whoever can write one can run code as this user. The folder, its part and the
entry must therefore each belong to this user or to an administrator, and be writable by nobody else.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import re
import sys
import warnings
from pathlib import Path
from typing import BinaryIO

import llvmlite
import numpy as np
import platformdirs

from supple.native.files import replacing
from supple.native.systems import host_system
from supple.native.systems.base import UntrustedError

# The folder that a user names may hold other files.
_OWN_NAME = re.compile(r"[0-9a-f]{64}|\.[0-9a-f.]+\.(partial|replaced)")


def cache_directory() -> Path | None:
    """None if caching is turned off."""
    if os.environ.get("SUPPLE_NO_CACHE", "") not in ("", "0"):
        return None
    return Path(os.environ.get("SUPPLE_CACHE_DIR") or platformdirs.user_cache_dir("supple"))


def private_folder(part: str) -> Path | None:
    """The folder for one kind of entry, made if need be. None if there can be none that is safe to use."""
    if (root := cache_directory()) is None:
        return None
    try:
        for folder in (root, root / part):
            if not folder.is_dir():
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            host_system().check_private(folder)
    except OSError as error:
        if isinstance(error, UntrustedError):
            warnings.warn(f"Supple's cache is not used: {error}", RuntimeWarning, stacklevel=1)
        return None
    return root / part


def reading(entry: Path) -> contextlib.AbstractContextManager[io.BufferedReader]:
    """Opens a file of a `private_folder`. Raises an OSError if it is missing or cannot be trusted."""
    return host_system().open_private(entry)


def writing(entry: Path) -> contextlib.AbstractContextManager[BinaryIO]:
    """Replaces a file of a `private_folder` by one that `reading` trusts, whatever the umask."""
    return replacing(entry, mode=0o600)


@functools.cache
def source_digest() -> bytes:
    """Of Supple's own code and what it runs on, which is part of each entry's key."""
    digest = hashlib.sha256(f"{sys.version} {llvmlite.__version__} {np.__version__}".encode())
    root = Path(__file__).parent.parent
    for path in sorted(root.rglob("*.py")):
        with contextlib.suppress(OSError):
            digest.update(f"{path.relative_to(root)} ".encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()


def trim(folder: Path, most_bytes: int) -> None:
    """Removes the entries that were used longest ago."""
    files = []
    for file in os.scandir(folder):
        if not _OWN_NAME.fullmatch(file.name):
            continue
        with contextlib.suppress(OSError):  # another process has removed it
            status = file.stat()
            files.append((status.st_mtime, status.st_size, file.path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > most_bytes:
            Path(path).unlink(missing_ok=True)
