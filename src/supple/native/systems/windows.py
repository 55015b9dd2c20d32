"""Windows on x86-64."""

from __future__ import annotations

import contextlib
import ctypes
import io
import mmap
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType

from supple.native.builder import I32, I64, NULL, PTR, VOID, Value, constant
from supple.native.routines import Body
from supple.native.systems import win32
from supple.native.systems.base import SECOND, Pages, System, UntrustedError

_MEM_COMMIT, _MEM_RESERVE, _MEM_RELEASE, _MEM_RESET, _PAGE_READWRITE = 0x1000, 0x2000, 0x8000, 0x80000, 4
_PAUSES = (0.01, 0.05, 0.2, 0.5)  # seconds in which a scanner of viruses or an indexer may let go of a file
_ASIDE = ".replaced"

_position = threading.Lock()  # of any file


class Windows(System):
    # llvmlite has only the older linker here. That takes ELF best, and may put sections any distance apart.
    uses_jit_link = False
    code_options = MappingProxyType({"reloc": "static", "codemodel": "large"})

    def object_triple(self, triple: str) -> str:
        return f"{triple.partition('-')[0]}-pc-windows-msvc-elf"

    def thread(self, f: Body) -> Value:
        return f.cast("zext", f.call("GetCurrentThreadId", I32), I64)

    def start_thread(self, f: Body, function: Value, argument: Value, cpus: Value) -> Value:
        handle = f.call("CreateThread", PTR, NULL, 0, function, argument, constant(I32, 0), NULL)
        with f.if_(f.differ(handle, 0)):
            f.call("CloseHandle", I32, handle)
        return f.differ(handle, 0)

    def yield_core(self, f: Body) -> None:
        f.call("SwitchToThread", I32)

    def stack_end(self, f: Body) -> Value:
        limits = f.alloca(I64, 2)
        f.call("GetCurrentThreadStackLimits", VOID, limits, f.field(limits, 1))
        return f.word(limits, 0)

    def now(self, f: Body) -> Value:
        reading = f.alloca(I64, 2)
        f.call("QueryPerformanceCounter", I32, reading)
        f.call("QueryPerformanceFrequency", I32, f.field(reading, 1))
        ticks, rate = f.word(reading, 0), f.word(reading, 1)
        rest = f.binary("udiv", f.mul(f.binary("urem", ticks, rate), SECOND), rate)
        return f.add(f.mul(f.binary("udiv", ticks, rate), SECOND), rest)

    def reset_lock(self, f: Body, lock: Value) -> None:
        f.call("InitializeSRWLock", VOID, lock)

    def lock(self, f: Body, lock: Value) -> None:
        f.call("AcquireSRWLockExclusive", VOID, lock)

    def unlock(self, f: Body, lock: Value) -> None:
        f.call("ReleaseSRWLockExclusive", VOID, lock)

    def reset_condition(self, f: Body, condition: Value) -> None:
        f.call("InitializeConditionVariable", VOID, condition)

    def wait(self, f: Body, condition: Value, lock: Value, nanoseconds: Value) -> None:
        milliseconds = f.cast("trunc", f.binary("udiv", nanoseconds, SECOND // 1000), I32)
        f.call("SleepConditionVariableSRW", I32, condition, lock, milliseconds, constant(I32, 0))

    def notify(self, f: Body, condition: Value) -> None:
        f.call("WakeConditionVariable", VOID, condition)

    def map_pages(self, f: Body, size: Value) -> Value:
        options = (constant(I32, x) for x in (_MEM_COMMIT | _MEM_RESERVE, _PAGE_READWRITE))
        return f.call("VirtualAlloc", PTR, NULL, size, *options)

    def unmap_pages(self, f: Body, start: Value, size: Value) -> None:
        f.call("VirtualFree", I32, start, 0, constant(I32, _MEM_RELEASE))

    def reserve(self, kind: type[Pages], size: int, huge_pages: bool) -> Pages:
        return kind(-1, size)

    def discard(self, pages: mmap.mmap, start: int, size: int) -> None:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(pages, start)))
        win32.library("kernel32").VirtualAlloc(address, ctypes.c_size_t(size), _MEM_RESET, _PAGE_READWRITE)

    def cpus(self) -> set[int]:
        import psutil

        return set(psutil.Process().cpu_affinity())

    def cores(self, cpus: set[int], root: Path) -> int:
        import psutil

        return min(len(cpus), psutil.cpu_count(logical=False) or len(cpus))

    def memory_bytes(self) -> int:
        import psutil

        return int(psutil.virtual_memory().total)

    def loaded_library(self, name: str) -> ctypes.CDLL:
        return ctypes.CDLL(str(Path(name).resolve(strict=True).parent / "lib" / "torch_cpu.dll"))

    def open_for_reading(self, path: Path) -> io.BufferedReader:
        return open(path, "rb", opener=lambda name, _: win32.open_shared(name))

    def read_at(self, descriptor: int, buffer: memoryview, offset: int) -> int:
        with _position, io.FileIO(descriptor, closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer) or 0

    def write_at(self, descriptor: int, data: memoryview, offset: int) -> int:
        with _position:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.write(descriptor, data)

    def replace(self, new: Path, old: Path) -> None:
        """A file that is open cannot be replaced, but one from `open_for_reading` can be moved aside. If it is also
        mapped it cannot be deleted yet, and a later replacement does that."""
        aside = new.with_suffix(_ASIDE)
        for pause in (*_PAUSES, None):
            try:
                self._exchange(new, old, aside)
                break
            except PermissionError:
                if pause is None:
                    raise
                time.sleep(pause)
        own = aside.name.rsplit(".", 2)[0]
        for path in old.parent.glob(f".*{_ASIDE}"):
            if path.name.rsplit(".", 2)[0] == own:
                with contextlib.suppress(OSError):
                    path.unlink()

    def _exchange(self, new: Path, old: Path, aside: Path) -> None:
        try:
            new.replace(old)
        except PermissionError:
            if not os.access(old, os.W_OK):
                raise
            old.rename(aside)
            try:
                new.rename(old)
            except BaseException:
                aside.rename(old)
                raise

    def check_private(self, path: Path) -> None:
        if not win32.writers_of(path) <= win32.trusted_accounts():
            raise UntrustedError(f"other users can write to {path}")

    @contextlib.contextmanager
    def open_private(self, entry: Path) -> Iterator[io.BufferedReader]:
        for folder in (entry.parent.parent, entry.parent):
            self.check_private(folder)
        with self.open_for_reading(entry) as file:
            # By its handle, so that it cannot be swapped between the check and the read.
            if not win32.writers_of(file.fileno()) <= win32.trusted_accounts():
                raise UntrustedError(f"other users can write to {entry}")
            yield file
