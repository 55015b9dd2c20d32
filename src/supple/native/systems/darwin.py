"""macOS on Apple silicon. Only its performance cores are counted, and workers ask to be put on them.

LLVM's linker maps code as writable, and then makes it executable instead. That needs no `MAP_JIT`.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from pathlib import Path

from supple.native.builder import I32, I64, Value, constant
from supple.native.routines import Body
from supple.native.systems.posix import Posix, timespec

_QOS_CLASS_USER_INITIATED = 0x19
_MADV_FREE = 5
_ARM_FEATURES = {"lse": "LSE", "dotprod": "DotProd", "i8mm": "I8MM", "bf16": "BF16"}


class Darwin(Posix):
    monotonic_clock, anonymous_mapping = 8, 0x1000  # CLOCK_UPTIME_RAW, since CLOCK_MONOTONIC counts microseconds

    def enter_worker(self, f: Body) -> None:
        f.call("pthread_set_qos_class_self_np", I32, constant(I32, _QOS_CLASS_USER_INITIATED), constant(I32, 0))

    def stack_end(self, f: Body) -> Value:
        top, size = (f.call(f"pthread_get_stack{part}_np", I64, self.thread(f)) for part in ("addr", "size"))
        return f.sub(top, size)

    def wait(self, f: Body, condition: Value, lock: Value, nanoseconds: Value) -> None:
        f.call("pthread_cond_timedwait_relative_np", I32, condition, lock, timespec(f, nanoseconds))

    def discard(self, pages: mmap.mmap, start: int, size: int) -> None:
        pages.madvise(_MADV_FREE, start, size)

    def cpus(self) -> set[int]:
        return set(range(os.cpu_count() or 1))

    def cores(self, cpus: set[int], root: Path) -> int:
        levels = (f"hw.perflevel{level}" for level in range(_number("hw.nperflevels")))
        fast = (level for level in levels if not sysctl(f"{level}.name").startswith(b"Efficiency"))
        return sum(_number(f"{level}.physicalcpu") for level in fast) or len(cpus)

    def cache_bytes(self) -> dict[int, int]:
        first, second, sharing = (_number(f"hw.perflevel0.{x}") for x in ("l1dcachesize", "l2cachesize", "cpusperl2"))
        return {1: first, 2: second // sharing} if sharing else {}

    def arm_features(self) -> dict[str, bool]:
        return {name: bool(_number(f"hw.optional.arm.FEAT_{feature}")) for name, feature in _ARM_FEATURES.items()}


def _number(name: str) -> int:
    return int.from_bytes(sysctl(name), "little")


def sysctl(name: str) -> bytes:
    """Its value and then zeros. If this version has none of that name, only zeros."""
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.raw
