"""Keeps compiled modules on disk, so that a second process has only to load them.

An entry is named after a hash of all that shapes it: the module with its constants, the options, the CPU, and the
compiler's own source. It holds only the constants that compiling made; the others come from the module again. It starts
with hashes of its content and appears by an atomic rename, so a damaged entry is a miss, and processes need no lock.
The least recently used entries go when the folder outgrows its limit. No failure of the file system is an error.
`native/cache_folder.py` decides whether there is a cache, and which entries can be trusted.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import pickle
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from supple import dtypes
from supple.errors import SuppleError
from supple.ir.expr import Call
from supple.ir.module import Module
from supple.ir.walk import all_bindings
from supple.native.cache_folder import private_folder, reading, source_digest, trim, writing
from supple.native.workers import Workers
from supple.runtime.constants import ConstantMemory
from supple.runtime.cpus import usable_cpus
from supple.runtime.explanation import Explanation
from supple.runtime.origin import bytes_of
from supple.runtime.program import Program
from supple.script.printer import to_script

MAX_BYTES = 4 << 30
"""Of all entries together. A module whose constants take more than a quarter of it is not cached."""
_WORTH_THREADS = 16 << 20  # bytes to hash
_HEADER = struct.Struct("<Q32s32s")  # the size of the pickle that follows, its hash, and that of the arrays after it


@dataclass(frozen=True)
class Artifact:
    """What compiling gives, before it is loaded."""

    program: Program
    objects: list[bytes]
    constants: list[object]
    kernels: int
    unrunnable: str | None
    needs: tuple[str, ...]
    explanation: Explanation


# Taken as the compiler is imported, since its files may change under a running process.
_COMPILER = source_digest()


class Entry:
    """The place of one compilation in the cache."""

    def __init__(self, path: Path, arrays: Sequence[NDArray[Any]]) -> None:
        self._path, self._arrays = path, arrays

    @staticmethod
    def of(module: Module, *options: object) -> Entry | None:
        """The entry for a module, with options that `repr` describes in full; or None if it cannot have one."""
        if (folder := private_folder("programs")) is None:
            return None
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
        return Entry(folder / digest.hexdigest(), arrays)

    def load(self) -> Artifact | None:
        with contextlib.suppress(OSError, EOFError, struct.error), reading(self._path) as file:
            size, of_pickle, of_arrays = _HEADER.unpack(file.read(_HEADER.size))
            pickled = file.read(min(size, os.fstat(file.fileno()).st_size))
            if self._digest(pickled) != of_pickle:
                return None
            reader = _Reader(pickled, self._arrays, file)
            artifact: Artifact = reader.load()
            if self._digest(_digest_of(reader.made)) != of_arrays:
                return None
            with contextlib.suppress(OSError):
                os.utime(self._path)
            return artifact
        return None

    def store(self, artifact: Artifact) -> None:
        stream = io.BytesIO()
        writer = _Writer(stream, self._arrays)
        writer.dump(artifact)
        pickled = stream.getvalue()
        with contextlib.suppress(OSError):
            with writing(self._path) as file:
                file.write(_HEADER.pack(len(pickled), self._digest(pickled), self._digest(_digest_of(writer.made))))
                file.writelines([pickled, *map(bytes_of, writer.made)])
            trim(self._path.parent, MAX_BYTES)

    def _digest(self, data: bytes) -> bytes:
        return hashlib.sha256(self._path.name.encode() + data).digest()


def _digest_of(arrays: Sequence[NDArray[Any]]) -> bytes:
    def one(array: NDArray[Any]) -> bytes:
        return hashlib.sha256(bytes_of(array)).digest()

    if sum(array.nbytes for array in arrays) < _WORTH_THREADS:
        return b"".join(map(one, arrays))
    with Workers(usable_cpus()) as workers:
        return b"".join(job.result() for job in [workers.submit(one, array) for array in arrays])


class _Writer(pickle.Pickler):
    """Writes each of the module's own arrays as its number. The others are described, and listed in `made`."""

    def __init__(self, file: IO[bytes], arrays: Sequence[NDArray[Any]]) -> None:
        super().__init__(file, protocol=5)
        self._numbers = {id(array): number for number, array in enumerate(arrays)}
        self.made: list[NDArray[Any]] = []

    def persistent_id(self, value: object) -> object:
        if not isinstance(value, np.ndarray) or id(value) in self._numbers:
            return self._numbers.get(id(value))
        self.made.append(value)
        return value.shape, value.dtype.name


class _Reader(pickle.Unpickler):
    """Reads the arrays that compiling made from `file`, straight into their final memory."""

    def __init__(self, pickled: bytes, arrays: Sequence[NDArray[Any]], file: io.BufferedReader) -> None:
        super().__init__(io.BytesIO(pickled))
        self._arrays, self._file = arrays, file
        self._memory = ConstantMemory(os.fstat(file.fileno()).st_size - file.tell())
        self.made: list[NDArray[Any]] = []

    def persistent_load(self, key: int | tuple[tuple[int, ...], str]) -> NDArray[Any]:
        if isinstance(key, int):
            return self._arrays[key]
        array = self._memory.allocate(key[0], dtypes.to_numpy(key[1]))
        if self._file.readinto(bytes_of(array)) != array.nbytes:
            raise EOFError
        array.flags.writeable = False
        self.made.append(array)
        return array
