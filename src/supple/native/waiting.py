"""Waiting for a word to change: spinning, and sleep on a signal, so that idle threads use no CPU.

A signal has one sleeper. It raises its flag before it checks the word for the last time, and a waker changes the word
before it reads the flag. Both are sequentially consistent, so no wake-up is lost, and waking nobody costs one load. The
waker lowers the flag, so a sleeper that is slow to get a core is woken only once.
"""

from __future__ import annotations

from enum import IntEnum

from supple.native.builder import I1, I32, I64, PTR, VOID, Value, constant
from supple.native.routines import Body, routine
from supple.native.systems import architecture_of, system
from supple.native.systems.base import LOCK_WORDS, SECOND

MICROSECOND, MILLISECOND = 10**3, 10**6
FOR_EVER = 10**6 * SECOND  # or near enough
# A few hundred microseconds: longer than most tasks, far shorter than a time slice.
SPINS = 8_000


class Signal(IntEnum):
    ASLEEP = 0
    MUTEX = 1
    CONDITION = 1 + LOCK_WORDS
    WORDS = 1 + 2 * LOCK_WORDS


@routine(I64, rare=True)
def now(f: Body) -> None:
    """In nanoseconds."""
    f.ret(system(f).now(f))


@routine(VOID, PTR)
def reset_signal(f: Body, signal: Value) -> None:
    f.set(signal, Signal.ASLEEP, 0)
    system(f).reset_lock(f, f.field(signal, Signal.MUTEX))
    system(f).reset_condition(f, f.field(signal, Signal.CONDITION))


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
    mutex = f.field(signal, Signal.MUTEX)
    system(f).lock(f, mutex)
    f.set(signal, Signal.ASLEEP, 1, "seq_cst")
    with f.if_(f.equal(f.load(I64, word, ordering="seq_cst"), value)):
        system(f).wait(f, f.field(signal, Signal.CONDITION), mutex, longest)
    f.set(signal, Signal.ASLEEP, 0, "seq_cst")
    system(f).unlock(f, mutex)


@routine(I1, PTR)
def wake(f: Body, signal: Value) -> None:
    """Gives whether there was a sleeper."""
    f.ret_if(f.equal(f.word(signal, Signal.ASLEEP, "seq_cst"), 0), 0)
    f.ret_if(f.equal(f.atomic("xchg", f.field(signal, Signal.ASLEEP), 0), 0), 0)
    # Passing through the lock is enough: whoever had raised the flag is asleep by then.
    system(f).lock(f, f.field(signal, Signal.MUTEX))
    system(f).unlock(f, f.field(signal, Signal.MUTEX))
    system(f).notify(f, f.field(signal, Signal.CONDITION))
    f.ret(1)


def _pause(f: Body) -> None:
    match architecture_of(f.module.triple):
        case "x86_64":
            f.call("llvm.x86.sse2.pause", VOID)
        case "aarch64":  # `yield` does nothing on most cores, while `isb` takes about as long as `pause`
            f.call("llvm.aarch64.isb", VOID, constant(I32, 15))
