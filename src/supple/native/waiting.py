"""Waiting for a word to change: spinning, and sleep on a signal, so that idle threads use no CPU.

A signal has one sleeper. It raises its flag before it checks the word for the last time, and a waker changes the word
before it reads the flag. Both are sequentially consistent, so no wake-up is lost, and waking nobody costs one load. The
waker lowers the flag, so a sleeper that is slow to get a core is woken only once.
"""

from __future__ import annotations

import platform
import time
from enum import IntEnum

from supple.native.builder import I1, I32, I64, NULL, PTR, VOID, Operand, Value, constant
from supple.native.routines import Body, routine

MICROSECOND, MILLISECOND, _SECOND = 10**3, 10**6, 10**9
FOR_EVER = 10**6 * _SECOND  # or near enough
# A few hundred microseconds: longer than most tasks, far shorter than a time slice.
SPINS = 8_000


class Signal(IntEnum):
    ASLEEP = 0
    MUTEX = 1
    CONDITION = 9
    WORDS = 17


def now(f: Body, clock: Operand = time.CLOCK_MONOTONIC) -> Value:
    """Nanoseconds on one of POSIX's clocks, or -1 if there is no such clock."""
    return _read_clock(f, clock)


@routine(I64, I32, rare=True)
def _read_clock(f: Body, clock: Value) -> None:
    reading = f.alloca(I64, 2)
    f.ret_if(f.differ(f.call("clock_gettime", I32, clock, reading), 0), -1)
    f.ret(f.add(f.mul(f.word(reading, 0), _SECOND), f.word(reading, 1)))


@routine(VOID, PTR)
def reset_signal(f: Body, signal: Value) -> None:
    f.set(signal, Signal.ASLEEP, 0)
    f.call("pthread_mutex_init", I32, f.field(signal, Signal.MUTEX), NULL)
    f.call("pthread_cond_init", I32, f.field(signal, Signal.CONDITION), NULL)


@routine(I1, PTR, I64, I64)
def spin_while(f: Body, word: Value, value: Value, spins: Value) -> None:
    """Gives whether the word has changed."""
    with f.each(spins):
        f.ret_if(f.differ(f.load(I64, word, ordering="monotonic"), value), 1)
        _pause(f)
    f.ret(0)


@routine(VOID, PTR, I64, PTR, I64, rare=True)
def sleep_while(f: Body, word: Value, value: Value, signal: Value, longest: Value) -> None:
    """Sleeps until a wake-up or for `longest`, unless the word is no longer `value`. It may return sooner."""
    mutex, end = f.field(signal, Signal.MUTEX), f.add(now(f, time.CLOCK_REALTIME), longest)
    deadline = f.alloca(I64, 2)
    f.fill(deadline, {0: f.binary("udiv", end, _SECOND), 1: f.binary("urem", end, _SECOND)})
    f.call("pthread_mutex_lock", I32, mutex)
    f.set(signal, Signal.ASLEEP, 1, "seq_cst")
    with f.if_(f.equal(f.load(I64, word, ordering="seq_cst"), value)):
        f.call("pthread_cond_timedwait", I32, f.field(signal, Signal.CONDITION), mutex, deadline)
    f.set(signal, Signal.ASLEEP, 0, "seq_cst")
    f.call("pthread_mutex_unlock", I32, mutex)


@routine(I1, PTR)
def wake(f: Body, signal: Value) -> None:
    """Gives whether there was a sleeper."""
    f.ret_if(f.equal(f.word(signal, Signal.ASLEEP, "seq_cst"), 0), 0)
    f.ret_if(f.equal(f.atomic("xchg", f.field(signal, Signal.ASLEEP), 0), 0), 0)
    # Passing through the lock is enough: whoever had raised the flag is asleep by then.
    f.call("pthread_mutex_lock", I32, f.field(signal, Signal.MUTEX))
    f.call("pthread_mutex_unlock", I32, f.field(signal, Signal.MUTEX))
    f.call("pthread_cond_signal", I32, f.field(signal, Signal.CONDITION))
    f.ret(1)


def _pause(f: Body) -> None:
    match f.module.architecture or platform.machine():
        case "x86_64":
            f.call("llvm.x86.sse2.pause", VOID)
        case "aarch64" | "arm64":  # `yield` does nothing on most cores, while `isb` takes about as long as `pause`
            f.call("llvm.aarch64.isb", VOID, constant(I32, 15))
