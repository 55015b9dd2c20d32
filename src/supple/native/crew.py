"""Shares the tasks of a parallel loop among a crew: a caller in seat 0, and helpers in the other seats.

The caller deals each seat a contiguous share, the same at every call, so that a thread finds its data in its cache. A
thread takes its own share from the front, and then its neighbours': from the back if the owner has begun, and else in
order, since a task prefetches for the next. The caller tries every share, and then waits for the tasks that others have
taken. So it waits for work and never for a thread: a helper that is late, asleep or without a core is not missed.

A share is one word, on a cache line of its own, and changes only atomically. Its value alone says whether a task may be
taken, so a helper can come back after any time. Only while it holds a task does it read the loop or the caller's
memory, and until it has finished that task the loop cannot end. Dealing a share releases what the caller wrote, and
finishing a task releases what the task wrote.
"""

from __future__ import annotations

from enum import IntEnum

from supple.native.abi import WORD, Team
from supple.native.builder import I1, I64, PTR, VOID, Operand, Value
from supple.native.routines import Body, routine
from supple.native.state import BRIEF_WORK, MAX_THREADS, Region, attend, count_work, has_failed
from supple.native.systems import system
from supple.native.waiting import (
    FOR_EVER,
    MICROSECOND,
    MILLISECOND,
    SPINS,
    Signal,
    now,
    reset_signal,
    sleep_while,
    spin_while,
    wake,
)

MAX_TASKS = (1 << 15) - 1
_ALIGNMENT = 128  # cores fetch cache lines in pairs
_PATIENCE = 4  # empty shares in a row, after which a helper stops looking
_WAKE_UPS = 2  # by each thread, so that a sleeping crew wakes in logarithmic time
_LONGEST_SLEEP = 50 * MILLISECOND  # of a caller, whose host may want to end the call
_SLOWEST_CYCLE = 2  # nanoseconds for each of a task's estimated cycles, if it waits for memory
_LATE = 200 * MICROSECOND  # more than it takes to wake a thread
_TURN = 500 * MICROSECOND  # less than a scheduler's time slice


class Share(IntEnum):
    """The first bit of each field of a share."""

    FRONT = 0  # the first task that is not taken
    BACK = 15  # the end of those
    UNFINISHED = 30  # how many, whether taken or not
    SEATS = 45  # how many take part in the loop
    HAS_BEGUN = 60  # whether the owner has taken a task


class Seat(IntEnum):
    SHARE = 0
    SIGNAL = 16
    CREW = 16 + Signal.WORDS
    INDEX = CREW + 1
    TURN_END = CREW + 2  # when a worker next offers its core to others; 0 for any other thread
    WORDS = 48


class Crew(IntEnum):
    TASK = 0  # these describe the current loop
    WORDS_OF_TASK = 1
    TEAM = 2
    EXTENT = 3
    TASKS = 4
    CYCLES_PER_TASK = 5
    TAKEN = 16  # by a caller
    READY = 17  # how many seats have been prepared
    WORKERS = 18  # how many have been started
    NEXT = 19
    LOST = 20  # nanoseconds that callers have waited for threads that were not running
    SEATS = 32
    WORDS = 32 + MAX_THREADS * Seat.WORDS


def seat_of(f: Body, crew: Value, index: Operand) -> Value:
    return f.field(crew, f.add(f.mul(index, Seat.WORDS), Crew.SEATS))


@routine(VOID, PTR, I64)
def prepare_seats(f: Body, crew: Value, count: Value) -> None:
    """Makes the first `count` seats ready, in a crew that began as zeros."""
    with f.for_range(f.word(crew, Crew.READY), count) as loop:
        seat = seat_of(f, crew, loop.index)
        f.fill(seat, {Seat.CREW: crew, Seat.INDEX: loop.index})
        reset_signal(f, f.field(seat, Seat.SIGNAL))
        f.set(crew, Crew.READY, f.add(loop.index, 1))


@routine(PTR)
def new_crew(f: Body) -> None:
    """Or null. It is never freed, since its helpers may look at it at any time."""
    f.ret(f.align(f.require(f.call("calloc", PTR, 1, WORD * Crew.WORDS + _ALIGNMENT)), _ALIGNMENT))


def _part(f: Body, share: Value, part: Share) -> Value:
    return f.and_(f.binary("lshr", share, part), MAX_TASKS)


def has_tasks(f: Body, share: Value) -> Value:
    return f.differ(_part(f, share, Share.FRONT), _part(f, share, Share.BACK))


def run_task(
    f: Body, task: Value, team: Value, words: Value, index: Operand, number: Value, tasks: Value, extent: Value
) -> None:
    """Runs task `number` of a loop in the scratch memory of seat `index`, unless the call has failed."""
    with f.if_(f.not_(has_failed(f, f.pointer(team, Region.CONTEXT)))):
        private = f.gep(f.pointer(team, Team.PRIVATE), f.mul(index, f.word(team, Region.PRIVATE_BYTES)))
        first, last = (f.binary("udiv", f.mul(f.add(number, end), extent), tasks) for end in (0, 1))
        f.call(task, VOID, team, words, private, first, last)


@routine(VOID, PTR, PTR, PTR, I64, I64, I64, rare=True)
def share_loop(f: Body, team: Value, task: Value, words: Value, extent: Value, tasks: Value, cycles: Value) -> None:
    """The caller's part: returns when all `tasks` are finished."""
    crew, seats = f.pointer(team, Region.CREW), f.intrinsic("umin", f.word(team, Region.SIZE), tasks)
    f.fill(crew, {Crew.TASK: task, Crew.WORDS_OF_TASK: words, Crew.TEAM: team, Crew.EXTENT: extent, Crew.TASKS: tasks})
    f.set(crew, Crew.CYCLES_PER_TASK, f.binary("udiv", cycles, tasks))
    f.fence("release")
    # The caller's own share comes last, so that no helper starts on it for want of its own.
    with f.for_range(0, seats, carried=[tasks]) as loop:
        index, (back,) = f.sub(f.sub(seats, 1), loop.index), loop.carried
        front = f.binary("udiv", f.add(f.mul(tasks, index), f.sub(seats, 1)), seats)
        share = front
        for part, value in ((Share.BACK, back), (Share.UNFINISHED, f.sub(back, front)), (Share.SEATS, seats)):
            share = f.or_(share, f.binary("shl", value, part))
        f.set(seat_of(f, crew, index), Seat.SHARE, share, "monotonic")
        loop.next = [front]
    f.fence("seq_cst")
    _wake_some(f, crew, 0, seats)
    take_tasks(f, crew, 0, seats)
    with f.each(seats) as index:
        word, seen = f.field(seat_of(f, crew, index), Seat.SHARE), f.variable(0)

        def is_unfinished() -> Value:
            seen.set(f.load(I64, word, ordering="acquire"))
            return f.differ(_part(f, seen.get(), Share.UNFINISHED), 0)

        with f.while_(is_unfinished):
            with f.if_(f.not_(spin_while(f, word, seen.get(), SPINS))):
                _sleep_on_task(f, crew, word, seen.get())
                attend(f, f.pointer(team, Region.CONTEXT))


@routine(VOID, PTR, PTR, I64, rare=True)
def _sleep_on_task(f: Body, crew: Value, word: Value, share: Value) -> None:
    start = now(f)
    sleep_while(f, word, share, f.field(seat_of(f, crew, 0), Seat.SIGNAL), _LONGEST_SLEEP)
    expected = f.mul(f.word(crew, Crew.CYCLES_PER_TASK), _SLOWEST_CYCLE)
    count_delay(f, crew, f.sub(f.sub(now(f), start), expected))


def count_delay(f: Body, crew: Value, delay: Value) -> None:
    """Adds to the caller's lost time, if only a thread without a core explains such a delay."""
    f.set(crew, Crew.LOST, f.add(f.word(crew, Crew.LOST), f.select(f.compare("sgt", delay, _LATE), delay, 0)))


@routine(VOID, PTR, I64, I64)
def _wake_some(f: Body, crew: Value, index: Value, seats: Value) -> None:
    woken = f.variable(0)
    with f.for_range(f.add(index, 1), seats) as loop:
        woken.set(f.add(woken.get(), f.cast("zext", wake(f, f.field(seat_of(f, crew, loop.index), Seat.SIGNAL)), I64)))
        f.ret_if(f.equal(woken.get(), _WAKE_UPS))


@routine(VOID, PTR, I64, I64, rare=True)
def take_tasks(f: Body, crew: Value, index: Value, patience: Value) -> None:
    """Runs tasks in seat `index`, until it has found `patience` shares in a row to be empty, or all."""
    seat, distance, misses = seat_of(f, crew, index), f.variable(0), f.variable(0)
    cycles = f.variable(0)
    with f.while_(lambda: f.compare("ult", misses.get(), patience)):
        own = f.word(seat, Seat.SHARE, "monotonic")
        seats = _part(f, own, Share.SEATS)
        distance.set(f.select(has_tasks(f, own), 0, distance.get()))  # the next loop may have begun
        f.ret_if(f.compare("uge", distance.get(), seats))
        ahead = f.add(index, distance.get())
        owner = f.select(f.compare("ult", ahead, seats), ahead, f.sub(ahead, seats))
        with f.if_else(_take_task(f, crew, index, owner, cycles.address)) as branches:
            with branches.then:
                misses.set(0)
            with branches.otherwise:
                misses.set(f.add(misses.get(), 1))
                distance.set(f.add(distance.get(), 1))
        with f.if_(f.compare("ugt", cycles.get(), BRIEF_WORK)):
            _between_tasks(f, crew, index, cycles.get())
            cycles.set(0)


@routine(I1, PTR, I64, I64, PTR)
def _take_task(f: Body, crew: Value, index: Value, owner: Value, cycles: Value) -> None:
    """Runs one task of the share of `owner` and adds to `cycles`, or gives false."""
    word, is_own = f.field(seat_of(f, crew, owner), Seat.SHARE), f.equal(owner, index)
    retry, taken = f.new_block("retry"), f.new_block("taken")
    f.begin(retry)
    share = f.load(I64, word, ordering="monotonic")
    # A helper of an earlier, larger team has no scratch memory in this one.
    f.ret_if(f.or_(f.not_(has_tasks(f, share)), f.compare("uge", index, _part(f, share, Share.SEATS))), 0)
    in_order = f.or_(is_own, f.equal(_part(f, share, Share.HAS_BEGUN), 0))
    less = f.add(share, f.select(in_order, 1 << Share.FRONT, -(1 << Share.BACK)))
    less = f.or_(less, f.select(is_own, 1 << Share.HAS_BEGUN, 0))
    f.branch_if(f.compare_exchange(word, share, less), taken, retry)
    f.begin(taken)
    number = f.select(in_order, _part(f, share, Share.FRONT), _part(f, less, Share.BACK))
    task, team, words = (f.pointer(crew, field) for field in (Crew.TASK, Crew.TEAM, Crew.WORDS_OF_TASK))
    run_task(f, task, team, words, index, number, f.word(crew, Crew.TASKS), f.word(crew, Crew.EXTENT))
    f.store(f.add(f.load(I64, cycles), f.word(crew, Crew.CYCLES_PER_TASK)), cycles)
    with f.if_(f.equal(_part(f, f.atomic("sub", word, 1 << Share.UNFINISHED), Share.UNFINISHED), 1)):
        wake(f, f.field(seat_of(f, crew, 0), Seat.SIGNAL))
    f.ret(1)


@routine(VOID, PTR, I64, I64)
def _between_tasks(f: Body, crew: Value, index: Value, cycles: Value) -> None:
    """The caller attends to its host. A worker yields before its time slice is over.

    If another thread wants the worker's core, it thus gets it now, and not in the middle of a task that all wait for.
    """
    with f.if_(f.equal(index, 0)):
        count_work(f, f.pointer(f.pointer(crew, Crew.TEAM), Region.CONTEXT), cycles)
        f.ret()
    seat = seat_of(f, crew, index)
    with f.if_(f.differ(f.word(seat, Seat.TURN_END), 0)), f.if_(f.compare("sgt", now(f), f.word(seat, Seat.TURN_END))):
        give_way(f, seat)


@routine(VOID, PTR)
def give_way(f: Body, seat: Value) -> None:
    """Offers a worker's core to any other thread, and starts a new turn."""
    system(f).yield_core(f)
    start_turn(f, seat)


def start_turn(f: Body, seat: Value) -> None:
    f.set(seat, Seat.TURN_END, f.add(now(f), _TURN))


def help_out(f: Body, seat: Value) -> Value:
    """Runs what tasks a helper can find. Gives its share afterwards, which has tasks if another loop has begun."""
    take_tasks(f, f.pointer(seat, Seat.CREW), f.word(seat, Seat.INDEX), _PATIENCE)
    return f.word(seat, Seat.SHARE, "monotonic")


def sleep_in_seat(f: Body, seat: Value, share: Value) -> None:
    """Sleeps while a helper's share is `share`, and then passes the wake-up on."""
    sleep_while(f, f.field(seat, Seat.SHARE), share, f.field(seat, Seat.SIGNAL), FOR_EVER)
    seats = _part(f, f.word(seat, Seat.SHARE, "monotonic"), Share.SEATS)
    _wake_some(f, f.pointer(seat, Seat.CREW), f.word(seat, Seat.INDEX), seats)
