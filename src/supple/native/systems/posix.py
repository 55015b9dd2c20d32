"""What Linux and macOS have in common."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import stat
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import ClassVar

from supple.native.builder import I32, I64, NULL, PTR, Operand, Value, constant
from supple.native.routines import Body
from supple.native.systems.base import SECOND, Pages, System, UntrustedError

_READ_AND_WRITE, _PRIVATE = 3, 2  # PROT_READ | PROT_WRITE, and MAP_PRIVATE


class Posix(System):
    # Python's constants are this machine's, and code may be for another.
    monotonic_clock: ClassVar[int]
    anonymous_mapping: ClassVar[int]

    def thread(self, f: Body) -> Value:
        return f.call("pthread_self", I64)

    def start_thread(self, f: Body, function: Value, argument: Value, cpus: Value) -> Value:
        thread = f.alloca(I64)
        has_started = f.equal(f.call("pthread_create", I32, thread, NULL, function, argument), 0)
        with f.if_(f.and_(has_started, f.differ(cpus, 0))):
            self.confine(f, f.load(I64, thread), cpus)
        return has_started

    def confine(self, f: Body, thread: Value, cpus: Value) -> None:
        """Where a thread can be bound to CPUs."""

    def yield_core(self, f: Body) -> None:
        f.call("sched_yield", I32)

    def now(self, f: Body) -> Value:
        return read_clock(f, constant(I32, self.monotonic_clock))

    def reset_lock(self, f: Body, lock: Value) -> None:
        f.call("pthread_mutex_init", I32, lock, NULL)

    def lock(self, f: Body, lock: Value) -> None:
        f.call("pthread_mutex_lock", I32, lock)

    def unlock(self, f: Body, lock: Value) -> None:
        f.call("pthread_mutex_unlock", I32, lock)

    def reset_condition(self, f: Body, condition: Value) -> None:
        f.call("pthread_cond_init", I32, condition, NULL)

    def notify(self, f: Body, condition: Value) -> None:
        f.call("pthread_cond_signal", I32, condition)

    def map_pages(self, f: Body, size: Value) -> Value:
        options = (constant(I32, x) for x in (_READ_AND_WRITE, _PRIVATE | self.anonymous_mapping, -1))
        start = f.call("mmap", PTR, NULL, size, *options, 0)
        return f.select(f.equal(start, -1), NULL, start)

    def unmap_pages(self, f: Body, start: Value, size: Value) -> None:
        f.call("munmap", I32, start, size)

    def reserve(self, kind: type[Pages], size: int, huge_pages: bool) -> Pages:
        return kind(-1, size, flags=mmap.MAP_PRIVATE)

    def memory_bytes(self) -> int:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def loaded_library(self, name: str) -> ctypes.CDLL:
        return ctypes.CDLL(name, os.RTLD_NOLOAD)  # a lookup goes on to what it depends on

    def open_for_reading(self, path: Path) -> BufferedReader:
        return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))

    def read_at(self, descriptor: int, buffer: memoryview, offset: int) -> int:
        return os.preadv(descriptor, [buffer], offset)

    def write_at(self, descriptor: int, data: memoryview, offset: int) -> int:
        return os.pwrite(descriptor, data, offset)

    def replace(self, new: Path, old: Path) -> None:
        new.replace(old)

    def check_private(self, path: Path) -> None:
        _check(path.stat(), path)

    @contextlib.contextmanager
    def open_private(self, entry: Path) -> Iterator[BufferedReader]:
        """Each is opened through the one before and judged by its descriptor, so none can be swapped meanwhile."""
        with contextlib.ExitStack() as descriptors:
            descriptor = None
            for path in (entry.parent.parent, entry.parent, entry):
                name = path if descriptor is None else path.name
                descriptor = os.open(name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=descriptor)
                descriptors.callback(os.close, descriptor)
                _check(os.fstat(descriptor), path)
            assert descriptor is not None
            with open(descriptor, "rb", closefd=False) as file:
                yield file


def read_clock(f: Body, clock: Value) -> Value:
    """Nanoseconds, or -1 if there is no such clock."""
    reading = f.alloca(I64, 2)
    has_failed = f.differ(f.call("clock_gettime", I32, clock, reading), 0)
    return f.select(has_failed, -1, f.add(f.mul(f.word(reading, 0), SECOND), f.word(reading, 1)))


def timespec(f: Body, nanoseconds: Operand) -> Value:
    result = f.alloca(I64, 2)
    f.fill(result, {0: f.binary("udiv", nanoseconds, SECOND), 1: f.binary("urem", nanoseconds, SECOND)})
    return result


def _check(status: os.stat_result, path: Path) -> None:
    if status.st_uid not in (os.geteuid(), 0):
        raise UntrustedError(f"{path} belongs to another user")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise UntrustedError(f"other users can write to {path} (chmod go-w stops that)")
