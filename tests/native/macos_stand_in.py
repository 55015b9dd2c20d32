"""Runs the run time that macOS gets on Linux. Each call that differs is checked, and passed on in Linux's form."""

import ctypes
import mmap
import threading
import time
from collections import Counter
from ctypes import c_int, c_int64, c_void_p

import numpy as np

import supple
from supple.native import jit, library
from supple.script import R

libc, seen, STACK = ctypes.CDLL(None), Counter(), 512 << 10
libc.mmap.restype = c_void_p


def clock_gettime(clock, reading):
    seen[f"clock {clock}"] += 1
    return libc.clock_gettime(time.CLOCK_MONOTONIC, c_void_p(reading))


def map_pages(start, size, protection, flags, descriptor, offset):
    seen[f"mmap {protection} {flags:#x} {descriptor}"] += 1
    return libc.mmap(None, c_int64(size), protection, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, c_int64(0))


def wait(condition, lock, duration):
    seen["wait"] += 1
    seconds, nanoseconds = (c_int64 * 2).from_address(duration)
    end = (c_int64 * 2)(*divmod(time.time_ns() + seconds * 10**9 + nanoseconds, 10**9))
    return libc.pthread_cond_timedwait(c_void_p(condition), c_void_p(lock), end)


def set_quality(quality, priority):
    seen[f"quality {quality:#x} {priority}"] += 1
    return 0


FUNCTIONS = {
    "clock_gettime": ctypes.CFUNCTYPE(c_int, c_int, c_void_p)(clock_gettime),
    "mmap": ctypes.CFUNCTYPE(c_void_p, c_void_p, c_int64, c_int, c_int, c_int, c_int64)(map_pages),
    "pthread_cond_timedwait_relative_np": ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)(wait),
    "pthread_set_qos_class_self_np": ctypes.CFUNCTYPE(c_int, c_int, c_int)(set_quality),
    "pthread_get_stackaddr_np": ctypes.CFUNCTYPE(c_int64, c_int64)(lambda thread: STACK),
    "pthread_get_stacksize_np": ctypes.CFUNCTYPE(c_int64, c_int64)(lambda thread: STACK),
}

if __name__ == "__main__":
    load, addresses = jit.load, {name: ctypes.cast(f, c_void_p).value for name, f in FUNCTIONS.items()}
    library.runtime_object = lambda: jit.compile_object(library.runtime_module("x86_64-apple-darwin"))
    jit.load = lambda objects, imports=None: load(objects, addresses | dict(imports or {}))
    supple.set_num_threads(3)
    x = np.random.default_rng(0).standard_normal((300, 300), np.float32)
    executable = supple.compile(supple.trace(lambda x: R.tanh(x @ x) @ x, R.Tensor(x.shape, "float32")))
    for _ in range(3):
        np.testing.assert_allclose(executable(x), np.tanh(x @ x) @ x, atol=2e-3)
        threading.Event().wait(0.3)  # the workers fall asleep
    assert set(seen) == {"clock 8", "mmap 3 0x1002 -1", "wait", "quality 0x19 0"}, seen
