"""What Supple needs of an operating system."""

from __future__ import annotations

import ctypes
import mmap
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from io import BufferedReader
from pathlib import Path
from types import MappingProxyType
from typing import ClassVar, TypeVar

from supple.native.builder import Operand, Value
from supple.native.routines import Body

Pages = TypeVar("Pages", bound=mmap.mmap)

SECOND = 10**9
LOCK_WORDS = 8  # which hold a lock or a condition of any system


class UntrustedError(PermissionError):
    """Another user could have written a file."""


class System(ABC):
    """Methods that take `f` emit calls into the native run time, for any machine. The others serve this process."""

    # Object code

    uses_jit_link: ClassVar[bool] = True
    code_options: ClassVar[Mapping[str, str]] = MappingProxyType({"reloc": "pic", "codemodel": "small"})

    def object_triple(self, triple: str) -> str:
        """It chooses the calling convention and the format of objects."""
        return triple

    # Threads

    @abstractmethod
    def thread(self, f: Body) -> Value:
        """This thread's number, which is the one that `threading.get_ident` gives."""

    @abstractmethod
    def start_thread(self, f: Body, function: Value, argument: Value, cpus: Value) -> Value:
        """Gives whether it started. `cpus` is null, or a set of CPUs for it."""

    def enter_worker(self, f: Body) -> None:  # noqa: B027
        """What a new worker does first."""

    @abstractmethod
    def yield_core(self, f: Body) -> None: ...

    def initialize(self, f: Body) -> None:  # noqa: B027
        """Runs once, before anything else."""

    @abstractmethod
    def stack_end(self, f: Body) -> Value:
        """The lowest address of this thread's stack, or 0."""

    # Waiting

    @abstractmethod
    def now(self, f: Body) -> Value:
        """Nanoseconds on a monotonic clock."""

    @abstractmethod
    def reset_lock(self, f: Body, lock: Value) -> None: ...

    @abstractmethod
    def lock(self, f: Body, lock: Value) -> None: ...

    @abstractmethod
    def unlock(self, f: Body, lock: Value) -> None: ...

    @abstractmethod
    def reset_condition(self, f: Body, condition: Value) -> None: ...

    @abstractmethod
    def wait(self, f: Body, condition: Value, lock: Value, nanoseconds: Value) -> None:
        """Gives up `lock` meanwhile. It may return sooner than it is woken."""

    @abstractmethod
    def notify(self, f: Body, condition: Value) -> None: ...

    # Pages

    @abstractmethod
    def map_pages(self, f: Body, size: Value) -> Value:
        """Or null."""

    @abstractmethod
    def unmap_pages(self, f: Body, start: Value, size: Value) -> None: ...

    def prefer_huge_pages(self, f: Body, start: Value, size: Operand) -> None:  # noqa: B027
        """Only where a program may ask for them without a privilege."""

    # This process's memory

    @abstractmethod
    def reserve(self, kind: type[Pages], size: int, huge_pages: bool) -> Pages:
        """Zeros that take no memory until they are touched."""

    @abstractmethod
    def discard(self, pages: mmap.mmap, start: int, size: int) -> None:
        """Gives whole pages back. What they hold is then unspecified."""

    def trim_heap(self) -> None:  # noqa: B027
        """Gives freed memory back, where the C library would keep it."""

    # This machine

    @abstractmethod
    def cpus(self) -> set[int]:
        """The numbers of those that this process may run on."""

    @abstractmethod
    def cores(self, cpus: set[int], root: Path) -> int:
        """How many of `cpus` are worth a thread. Those of one core count once: a thread fills its vector units."""

    @abstractmethod
    def memory_bytes(self) -> int: ...

    def cache_bytes(self) -> dict[int, int]:
        """A core's data caches by level, as far as they are known."""
        return {}

    def arm_features(self) -> dict[str, bool]:
        """The extensions of AArch64 that Supple uses, which LLVM does not detect, by LLVM's names."""
        return {}

    @abstractmethod
    def loaded_library(self, name: str) -> ctypes.CDLL:
        """A library that is loaded already. Torch's extension module stands for torch's own libraries."""

    # Files

    @abstractmethod
    def open_for_reading(self, path: Path) -> BufferedReader:
        """It does not wait for a pipe's writer, and lets others replace the file."""

    @abstractmethod
    def read_at(self, descriptor: int, buffer: memoryview, offset: int) -> int:
        """Threads may share the descriptor."""

    @abstractmethod
    def write_at(self, descriptor: int, data: memoryview, offset: int) -> int: ...

    @abstractmethod
    def replace(self, new: Path, old: Path) -> None:
        """Whoever has `old` open keeps its contents."""

    @abstractmethod
    def check_private(self, path: Path) -> None:
        """Raises an `UntrustedError` unless only this user and the system's administrators can write to it."""

    @abstractmethod
    def open_private(self, entry: Path) -> AbstractContextManager[BufferedReader]:
        """Opens a file for reading, with `check_private` of it and of the two folders above it."""
