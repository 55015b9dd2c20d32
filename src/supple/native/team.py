"""What each member of a team does inside a parallel region: run the kernels, meet at barriers, and claim tasks.

The barrier is one counter of arrivals and one generation word, whose low bit carries the verdict on failure.

Each member has a cursor over its own share of a loop's tasks: the low half counts those taken from the front by the
member, and the high half those stolen from the back. One atomic add claims a task, and it is valid if the two counts
had not yet met. There are two cursors, used in turns, so that a member can clear the idle one before a barrier.
"""

from __future__ import annotations

from enum import IntEnum

from supple.native.abi import Context, Member
from supple.native.builder import I32, I64, PTR, VOID, Operand, Value
from supple.native.routines import Body, Global, routine
from supple.native.waiting import Signal, announce, wait_while

CURSOR_BYTES = 128  # for each member: a pair of cache lines to itself
_VICTIMS = 3


class Team(IntEnum):
    CONTEXT = 0
    TABLE = 1
    COUNT = 2
    SIZE = 3  # what the scratch memory was sized for; fewer may be granted
    CURSORS = 4
    SHARED = 5
    PRIVATE = 6
    PRIVATE_BYTES = 7
    ARRIVALS = 16
    GENERATION = 32
    WORDS = 48


class Seat(IntEnum):
    """The fields that follow a `Member`."""

    TEAM = len(Member)
    TURN = len(Member) + 1  # which cursor is in use; in a team of one, the next task
    HAS_CLAIMED = len(Member) + 2  # its one task, of a loop with no more tasks than members
    WORDS = len(Member) + 3


# Shared by all teams: sleeping at a barrier is rare, and a needless wake-up is harmless.
barrier_signal = Global("supple_barrier_signal", Signal.WORDS)


@routine(VOID, PTR, I64, I64)
def run_member(f: Body, team: Value, index: Value, size: Value) -> None:
    member = f.alloca(I64, Seat.WORDS)
    private = f.gep(f.pointer(team, Team.PRIVATE), f.mul(index, f.word(team, Team.PRIVATE_BYTES)))
    f.fill(member, {Member.INDEX: index, Member.TEAM_SIZE: size, Seat.TEAM: team, Seat.TURN: 0})
    f.set(member, Seat.HAS_CLAIMED, 0)
    f.fill(member, {Member.PRIVATE: private, Member.SHARED: f.pointer(team, Team.SHARED)})
    for field, service in ((Member.BARRIER, _barrier), (Member.CLAIM, _claim), (Member.FAIL, _fail)):
        f.set(member, field, service.address(f.module))
    with f.each(f.word(team, Team.COUNT)) as position:
        row = f.field(f.pointer(team, Team.TABLE), f.mul(position, 2))
        f.ret_if(f.differ(f.call(f.pointer(row, 0), I32, member, f.pointer(row, 1)), 0))
        f.ret_if(f.differ(_barrier(f, member), 0))


@routine(I32, PTR)
def _barrier(f: Body, member: Value) -> None:
    team, size = f.pointer(member, Seat.TEAM), f.word(member, Member.TEAM_SIZE)

    def failed() -> Value:
        return f.differ(f.word(f.pointer(team, Team.CONTEXT), Context.ERROR_KIND, "monotonic"), 0)

    with f.if_(f.equal(size, 1)):
        f.set(member, Seat.TURN, 0)
        f.ret(f.cast("zext", failed(), I32))
    f.set(member, Seat.TURN, f.binary("xor", f.word(member, Seat.TURN), 1))
    f.set(_cursor(f, member, f.word(member, Member.INDEX)), 0, 0, "monotonic")
    word, generation = f.field(team, Team.GENERATION), f.word(team, Team.GENERATION, "monotonic")
    with f.if_(f.equal(f.atomic("add", f.field(team, Team.ARRIVALS), 1), f.sub(size, 1))):
        f.set(team, Team.ARRIVALS, 0, "monotonic")
        verdict = f.cast("zext", failed(), I64)
        announce(f, word, f.or_(f.add(generation, 2), verdict), barrier_signal(f))
        f.ret(f.cast("trunc", verdict, I32))
    f.ret(f.cast("trunc", f.and_(wait_while(f, word, generation, barrier_signal(f)), 1), I32))


@routine(I64, PTR, I64)
def _claim(f: Body, member: Value, count: Value) -> None:
    index, size = f.word(member, Member.INDEX), f.word(member, Member.TEAM_SIZE)
    with f.if_(f.equal(size, 1)):
        task = f.word(member, Seat.TURN)
        f.set(member, Seat.TURN, f.add(task, 1))
        f.ret(f.select(f.compare("slt", task, count), task, -1))
    with f.if_(f.compare("sle", count, size)):  # nothing is left to steal, so no cache line needs to change hands
        is_done = f.or_(f.compare("sge", index, count), f.differ(f.word(member, Seat.HAS_CLAIMED), 0))
        f.set(member, Seat.HAS_CLAIMED, f.cast("zext", f.not_(is_done), I64))
        f.ret(f.select(is_done, -1, index))
    with f.each(f.intrinsic("smin", size, 1 + _VICTIMS)) as distance:
        owner = f.binary("urem", f.add(index, distance), size)
        start, stop = (f.binary("sdiv", f.mul(count, bound), size) for bound in (owner, f.add(owner, 1)))
        cursor, is_own = _cursor(f, member, owner), f.equal(distance, 0)

        def remaining(counts: Value) -> tuple[Value, Value]:
            return f.add(start, f.and_(counts, 0xFFFF_FFFF)), f.sub(stop, f.binary("lshr", counts, 32))

        # Reading first leaves the cache line of a finished share shared.
        with f.if_(f.compare("slt", *remaining(f.word(cursor, 0, "monotonic")))):
            first, end = remaining(f.atomic("add", cursor, f.select(is_own, 1, 1 << 32), "monotonic"))
            f.ret_if(f.compare("slt", first, end), f.select(is_own, first, f.sub(end, 1)))
    f.ret(-1)


def _cursor(f: Body, member: Value, owner: Operand) -> Value:
    cursors = f.gep(f.pointer(f.pointer(member, Seat.TEAM), Team.CURSORS), f.mul(owner, CURSOR_BYTES))
    return f.field(cursors, f.word(member, Seat.TURN))


@routine(VOID, PTR, I64, PTR, I64, I64)
def _fail(f: Body, member: Value, kind: Value, template: Value, first: Value, second: Value) -> None:
    context = f.pointer(f.pointer(member, Seat.TEAM), Team.CONTEXT)
    with f.if_(f.compare_exchange(f.field(context, Context.ERROR_KIND), 0, kind)):
        f.set(context, Context.ERROR_TEMPLATE, template)
        f.fill(context, {Context.ERROR_VALUES: first, Context.ERROR_VALUES + 1: second})
