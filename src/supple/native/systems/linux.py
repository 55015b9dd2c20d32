"""Linux, on x86-64 and AArch64."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
from pathlib import Path

from supple.native.abi import WORD
from supple.native.builder import I32, I64, NULL, Operand, Value, constant
from supple.native.routines import Body, Global
from supple.native.state import CPU_SET_WORDS
from supple.native.systems.base import Pages
from supple.native.systems.posix import Posix, read_clock, timespec

_REAL_TIME, _MADV_HUGEPAGE = 0, 14
_HWCAP, _HWCAP2 = 16, 26
_ARM_FEATURES = {"lse": (_HWCAP, 8), "dotprod": (_HWCAP, 20), "i8mm": (_HWCAP2, 13), "bf16": (_HWCAP2, 14)}

_stack_key = Global("supple_stack_key", 1)


class Linux(Posix):
    monotonic_clock, anonymous_mapping = 1, 0x20

    def confine(self, f: Body, thread: Value, cpus: Value) -> None:
        f.call("pthread_setaffinity_np", I32, thread, WORD * CPU_SET_WORDS, cpus)

    def initialize(self, f: Body) -> None:
        f.call("pthread_key_create", I32, _stack_key(f), NULL)

    def stack_end(self, f: Body) -> Value:
        """It is kept for each thread, since asking can take a millisecond."""
        key, attributes = f.load(I32, _stack_key(f)), f.alloca(I64, 16)
        end = f.variable(f.call("pthread_getspecific", I64, key))
        with f.if_(f.equal(end.get(), 0)):
            with f.if_(f.equal(f.call("pthread_getattr_np", I32, self.thread(f), attributes), 0)):
                f.call("pthread_attr_getstack", I32, attributes, end.address, f.alloca(I64))
                f.call("pthread_attr_destroy", I32, attributes)
                f.call("pthread_setspecific", I32, key, end.get())
        return end.get()

    def wait(self, f: Body, condition: Value, lock: Value, nanoseconds: Value) -> None:
        end = f.add(read_clock(f, constant(I32, _REAL_TIME)), nanoseconds)
        f.call("pthread_cond_timedwait", I32, condition, lock, timespec(f, end))

    def prefer_huge_pages(self, f: Body, start: Value, size: Operand) -> None:
        f.call("madvise", I32, start, size, constant(I32, _MADV_HUGEPAGE))

    def reserve(self, kind: type[Pages], size: int, huge_pages: bool) -> Pages:
        pages = super().reserve(kind, size, huge_pages)
        with contextlib.suppress(OSError):  # a kernel without huge pages refuses the advice
            pages.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
        return pages

    def discard(self, pages: mmap.mmap, start: int, size: int) -> None:
        pages.madvise(mmap.MADV_DONTNEED, start, size)

    def trim_heap(self) -> None:
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc's
            trim(0)

    def cpus(self) -> set[int]:
        return os.sched_getaffinity(0)

    def cores(self, cpus: set[int], root: Path) -> int:
        try:
            return len({(root / f"sys/devices/system/cpu/cpu{x}/topology/thread_siblings").read_text() for x in cpus})
        except OSError:
            return len(cpus)

    def cache_bytes(self) -> dict[int, int]:
        sizes = {}
        for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
            with contextlib.suppress(OSError, ValueError):
                kind, level, size = ((folder / name).read_text().strip() for name in ("type", "level", "size"))
                if kind != "Instruction":
                    sizes[int(level)] = int(size.removesuffix("K")) << 10
        return sizes

    def arm_features(self) -> dict[str, bool]:
        ask = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
        return {name: bool(ask(key) >> bit & 1) for name, (key, bit) in _ARM_FEATURES.items()}
