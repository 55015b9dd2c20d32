"""Borrows the threads of PyTorch's OpenMP runtime, for as long as they are spinning anyway.

After an operator those threads spin for milliseconds and never yield, so Supple's own workers would find no core. But
an OpenMP region ends only when all its threads have come, which takes a time slice if one has lost its core. So:

- A caller borrows them only if the first of them is running now, which that thread's CPU clock tells.
- A loan keeps them spinning, and so leads to the next. Once late threads have cost enough, loans pause until the
  threads have had time to fall asleep. From then on only PyTorch wakes them.

Each calling thread has OpenMP threads of its own, and learns their clock in its first loan. Only Linux
has both those clocks and GNU's OpenMP, so elsewhere there is no loan.
"""

from __future__ import annotations

from enum import IntEnum

from supple.native.builder import I1, I32, I64, NULL, PTR, VOID, Value, constant
from supple.native.crew import (
    Crew,
    Seat,
    Share,
    count_delay,
    has_tasks,
    help_out,
    new_crew,
    prepare_seats,
    seat_of,
    sleep_in_seat,
)
from supple.native.routines import Body, Global, routine
from supple.native.state import Region, Setting, settings
from supple.native.systems import system
from supple.native.systems.linux import Linux
from supple.native.systems.posix import read_clock
from supple.native.team import run_long_kernels
from supple.native.waiting import MILLISECOND, SPINS, now, spin_while, wake

_MOST_LOST = 10 * MILLISECOND
_PAUSE = 30 * MILLISECOND  # libgomp spins for 300,000 pauses, which is up to 15 ms of a core that may be shared
_DISMISSED = 1 << Share.UNFINISHED  # a share that is never dealt: it has an unfinished task and no seats


class Loan(IntEnum):
    """All but TAKEN and CLOCK_KEY belong to the one caller that has the loan."""

    TAKEN = 0
    CLOCK_KEY = 1  # of each calling thread's clock
    CREW = 2
    PAUSE_END = 3
    CLOCK = 4  # of the first borrowed thread
    WORK_END = 5


_loan = Global("supple_loan", len(Loan))


@routine(I1, PTR, I64)
def run_on_openmp(f: Body, team: Value, budget: Value) -> None:
    """Gives false, having run nothing, if a loan would not pay."""
    if not isinstance(system(f), Linux):
        f.ret(0)
        return
    parallel = f.pointer(settings(f), Setting.OPENMP_PARALLEL)
    f.ret_if(f.equal(parallel, 0), 0)
    # More threads than PyTorch has would have to be started, and would make a forked child of this process hang.
    threads = f.cast("trunc", budget, I32)
    f.ret_if(f.compare("sgt", threads, f.call(f.pointer(settings(f), Setting.OPENMP_LIMIT), I32)), 0)
    f.ret_if(f.not_(f.compare_exchange(f.field(_loan(f), Loan.TAKEN), 0, 1)), 0)
    pays = _would_pay(f)
    with f.if_(pays):
        _borrow(f, team, parallel, threads)
    f.set(_loan(f), Loan.TAKEN, 0, "release")
    f.ret(pays)


@routine(I1)
def _would_pay(f: Body) -> None:
    with f.if_(f.equal(f.pointer(_loan(f), Loan.CREW), 0)):
        f.set(_loan(f), Loan.CREW, f.require(new_crew(f)))
    f.ret_if(f.compare("slt", now(f), f.word(_loan(f), Loan.PAUSE_END)), 0)
    clock = f.cast("trunc", f.call("pthread_getspecific", I64, _clock_key(f)), I32)
    f.ret_if(f.equal(clock, 0), 1)
    before = read_clock(f, clock)
    is_gone = f.compare("slt", before, 0)  # the thread may have been replaced
    f.ret(f.or_(is_gone, f.differ(read_clock(f, clock), before)))


@routine(VOID, PTR, PTR, I32)
def _borrow(f: Body, team: Value, parallel: Value, threads: Value) -> None:
    loan, size = _loan(f), f.word(team, Region.SIZE)
    crew = f.pointer(loan, Loan.CREW)
    prepare_seats(f, crew, size)
    with f.each(size) as index:
        f.set(seat_of(f, crew, index), Seat.SHARE, 0, "monotonic")
    f.set(team, Region.CREW, crew)
    f.set(loan, Loan.CLOCK, 0)
    # libgomp ends and restarts threads whenever their number changes, so the whole budget is asked for.
    f.call(parallel, VOID, _take_seat.address(f.module), team, threads, constant(I32, 0))
    f.call("pthread_setspecific", I32, _clock_key(f), f.word(loan, Loan.CLOCK))
    time = now(f)
    count_delay(f, crew, f.sub(time, f.word(loan, Loan.WORK_END)))
    with f.if_(f.compare("sgt", f.word(crew, Crew.LOST), _MOST_LOST)):
        f.set(crew, Crew.LOST, 0)
        f.set(loan, Loan.PAUSE_END, f.add(time, _PAUSE))


@routine(VOID, PTR)
def _take_seat(f: Body, team: Value) -> None:
    """What each thread of the region runs. If OpenMP grants fewer than were asked for, some seats stay empty."""
    index = f.cast("sext", f.call(f.pointer(settings(f), Setting.OPENMP_INDEX), I32), I64)
    crew, size = f.pointer(team, Region.CREW), f.word(team, Region.SIZE)
    with f.if_(f.equal(index, 0)):
        run_long_kernels(f, team)
        _dismiss(f, crew, size)
        f.ret()
    with f.if_(f.equal(index, 1)):
        f.call("pthread_getcpuclockid", I32, system(f).thread(f), f.field(_loan(f), Loan.CLOCK))
    seat = seat_of(f, crew, index)
    with f.while_(lambda: f.compare("slt", index, size)):
        share = help_out(f, seat)
        f.ret_if(f.equal(share, _DISMISSED))
        # It does not yield, since the end of the region needs it.
        with f.if_(f.not_(has_tasks(f, share))), f.if_(f.not_(spin_while(f, f.field(seat, Seat.SHARE), share, SPINS))):
            sleep_in_seat(f, seat, share)


def _dismiss(f: Body, crew: Value, size: Value) -> None:
    f.set(_loan(f), Loan.WORK_END, now(f))
    with f.for_range(1, size) as loop:
        f.set(seat_of(f, crew, loop.index), Seat.SHARE, _DISMISSED, "monotonic")
    f.fence("seq_cst")
    with f.for_range(1, size) as loop:
        wake(f, f.field(seat_of(f, crew, loop.index), Seat.SIGNAL))


def _clock_key(f: Body) -> Value:
    return f.load(I32, f.field(_loan(f), Loan.CLOCK_KEY))


def initialize_loans(f: Body) -> None:
    if isinstance(system(f), Linux):
        f.call("pthread_key_create", I32, f.field(_loan(f), Loan.CLOCK_KEY), NULL)
