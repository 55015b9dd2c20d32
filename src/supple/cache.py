"""Keeps compiled modules on disk, so that a second process has only to load them.

An entry is named after a hash of all that shapes it: the module with its constants, the options, the CPU, and the
compiler's own source. It holds only the constants that compiling made; the others come from the module again. It ends
with a hash of its content and appears by an atomic rename, so a damaged entry is a miss, and processes need no lock.
The least recently used entries go when the folder outgrows its limit. No failure of the file system is an error.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import pickle
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import llvmlite
import numpy as np
from numpy.typing import NDArray

from supple.errors import SuppleError
from supple.ir.expr import Call
from supple.ir.module import Module
from supple.ir.walk import all_bindings
from supple.native.files import replacing
from supple.native.library import cache_directory
from supple.runtime.cpus import usable_cpus
from supple.runtime.origin import bytes_of
from supple.runtime.program import Program
from supple.script.printer import to_script

MAX_BYTES = 4 << 30
"""Of all entries together. A module whose constants take more than a quarter of it is not cached."""
_WORTH_THREADS = 16 << 20  # bytes to hash
_DIGEST_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Artifact:
    """What compiling gives, before it is loaded."""

    program: Program
    objects: list[bytes]
    constants: list[object]
    kernels: int
    unrunnable: str | None
    needs: tuple[str, ...]


def _fingerprint() -> bytes:
    digest = hashlib.sha256(f"{sys.version} {llvmlite.__version__} {np.__version__}".encode())
    root = Path(__file__).parent
    for path in sorted(root.rglob("*.py")):
        with contextlib.suppress(OSError):
            digest.update(f"{path.relative_to(root)} ".encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()


# Taken as the compiler is imported, since its files may change under a running process.
_COMPILER = _fingerprint()


class Entry:
    """The place of one compilation in the cache."""

    def __init__(self, digest: str, arrays: Sequence[NDArray[Any]]) -> None:
        self._path = cache_directory() / "programs" / digest
        self._arrays = arrays

    @staticmethod
    def of(module: Module, *options: object) -> Entry | None:
        """The entry for a module, with options that `repr` describes in full; or None if it cannot have one."""
        bindings = [binding for f in module.graph_functions.values() for binding in all_bindings(f.body)]
        ops = dict.fromkeys(binding.value.op for binding in bindings if isinstance(binding.value, Call))
        rules = [rule for op in ops for rule in (op.define, op.lower) if rule is not None]
        if not all(getattr(rule, "__module__", "").startswith("supple.") for rule in rules):
            return None  # a user's operator may mean something else next time
        try:
            text = to_script(module)
        except SuppleError:
            return None  # an attribute that has no text
        arrays = list(text.constants.values())
        if sum(array.nbytes for array in arrays) > MAX_BYTES // 4:
            return None
        places = [str(binding.location) for binding in bindings]  # checks report them
        names = [param.name for function in module.functions.values() for param in function.params]
        digest = hashlib.sha256(_COMPILER + ascii((options, str(text), places, names)).encode())
        digest.update(_digest_of(arrays))
        return Entry(digest.hexdigest(), arrays)

    def load(self) -> Artifact | None:
        try:
            stored = self._path.read_bytes()
        except OSError:
            return None
        digest = hashlib.sha256(self._path.name.encode())
        digest.update(memoryview(stored)[:-_DIGEST_BYTES])
        if digest.digest() != stored[-_DIGEST_BYTES:]:
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path)
        artifact: Artifact = _Reader(io.BytesIO(stored), self._arrays).load()
        return artifact

    def store(self, artifact: Artifact) -> None:
        folder = self._path.parent
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(self._path) as file:
                hashed = _Hashed(file, self._path.name)
                _Writer(hashed, self._arrays).dump(artifact)
                file.write(hashed.digest.digest())
            _trim(folder)


def _digest_of(arrays: Sequence[NDArray[Any]]) -> bytes:
    def one(array: NDArray[Any]) -> bytes:
        return hashlib.sha256(bytes_of(array)).digest()

    if sum(array.nbytes for array in arrays) < _WORTH_THREADS:
        return b"".join(map(one, arrays))
    with ThreadPoolExecutor(usable_cpus(), "supple-hash") as pool:
        return b"".join(pool.map(one, arrays))


class _Hashed:
    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self.digest = file, hashlib.sha256(name.encode())

    def write(self, data: bytes | pickle.PickleBuffer) -> None:
        self.digest.update(data)
        self._file.write(data)


class _Writer(pickle.Pickler):
    """Writes each of the module's own arrays as its number."""

    def __init__(self, file: _Hashed, arrays: Sequence[NDArray[Any]]) -> None:
        super().__init__(file, protocol=5)
        self._numbers = {id(array): number for number, array in enumerate(arrays)}

    def persistent_id(self, value: object) -> int | None:
        return self._numbers.get(id(value))


class _Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes], arrays: Sequence[NDArray[Any]]) -> None:
        super().__init__(file)
        self._arrays = arrays

    def persistent_load(self, number: int) -> NDArray[Any]:
        return self._arrays[number]


def _trim(folder: Path) -> None:
    files = []
    for file in os.scandir(folder):
        with contextlib.suppress(OSError):  # another process has removed it
            status = file.stat()
            files.append((status.st_mtime, status.st_size, file.path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > MAX_BYTES:
            Path(path).unlink(missing_ok=True)
