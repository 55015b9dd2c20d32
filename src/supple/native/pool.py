"""Supple's own worker threads. Each sits in one crew for good, and a caller takes the first crew that is free.

A lone caller thus meets the same threads at every call. Crews and workers are made on demand. An idle worker spins,
offering its core to others as it does, and then sleeps.
"""

from __future__ import annotations

from supple.native.builder import I1, I64, NULL, PTR, VOID, Value
from supple.native.crew import (
    Crew,
    Seat,
    give_way,
    has_tasks,
    help_out,
    new_crew,
    prepare_seats,
    seat_of,
    sleep_in_seat,
    start_turn,
)
from supple.native.routines import Body, Global, routine
from supple.native.state import Region, Setting, settings
from supple.native.systems import system
from supple.native.team import run_long_kernels
from supple.native.waiting import spin_while

_SPINS_PER_YIELD, _YIELDS = 500, 64  # in all, about a millisecond

_crews = Global("supple_crews", 1)


@routine(VOID, PTR)
def run_on_workers(f: Body, team: Value) -> None:
    """If the system refuses memory or a thread, the team is smaller."""
    crew, wanted = _take_crew(f), f.word(team, Region.SIZE)
    with f.if_(f.equal(crew, 0)):
        f.set(team, Region.SIZE, 1)
        run_long_kernels(f, team)
        f.ret()
    prepare_seats(f, crew, wanted)

    def size() -> Value:
        return f.add(f.word(crew, Crew.WORKERS), 1)

    with f.while_(lambda: f.compare("ult", size(), wanted)) as refused:
        with f.if_(f.not_(_start_worker(f, seat_of(f, crew, size())))):
            f.branch(refused)
        f.set(crew, Crew.WORKERS, size())
    f.fill(team, {Region.CREW: crew, Region.SIZE: f.intrinsic("umin", size(), wanted)})
    run_long_kernels(f, team)
    f.set(crew, Crew.TAKEN, 0, "release")


@routine(PTR)
def _take_crew(f: Body) -> None:
    link, search = f.variable(_crews(f)), f.new_block("search")
    f.begin(search)
    with f.if_(f.equal(f.load(PTR, link.get(), ordering="acquire"), 0)):
        crew = f.require(new_crew(f))
        # If another caller has added a crew meanwhile, this one goes after it.
        f.set(crew, Crew.TAKEN, 1)
        with f.while_(lambda: f.not_(f.compare_exchange(link.get(), NULL, crew))):
            link.set(f.field(f.load(PTR, link.get(), ordering="acquire"), Crew.NEXT))
        f.ret(crew)
    crew = f.load(PTR, link.get(), ordering="acquire")
    f.ret_if(f.compare_exchange(f.field(crew, Crew.TAKEN), 0, 1), crew)
    link.set(f.field(crew, Crew.NEXT))
    f.branch(search)


@routine(I1, PTR, rare=True)
def _start_worker(f: Body, seat: Value) -> None:
    cpus = f.select(f.equal(f.word(settings(f), Setting.HAS_CPUS), 0), NULL, f.field(settings(f), Setting.CPUS))
    f.ret(system(f).start_thread(f, _serve.address(f.module), seat, cpus))


@routine(PTR, PTR)
def _serve(f: Body, seat: Value) -> None:
    system(f).enter_worker(f)
    start_turn(f, seat)
    forever = f.new_block("serve")
    f.begin(forever)
    share = help_out(f, seat)
    with f.if_(f.not_(has_tasks(f, share))):
        _idle(f, seat, share)
    f.branch(forever)


@routine(VOID, PTR, I64)
def _idle(f: Body, seat: Value, share: Value) -> None:
    with f.each(_YIELDS):
        f.ret_if(spin_while(f, f.field(seat, Seat.SHARE), share, _SPINS_PER_YIELD))
        give_way(f, seat)
    sleep_in_seat(f, seat, share)
    start_turn(f, seat)


def forget_workers(f: Body) -> None:
    f.set(_crews(f), 0, 0)
