"""The services that kernels get, and the loop that runs the kernels of a launch on the calling thread."""

from __future__ import annotations

from supple.native.abi import Context, Team
from supple.native.builder import I32, I64, PTR, VOID, Value
from supple.native.crew import MAX_TASKS, run_task, share_loop
from supple.native.routines import Body, routine
from supple.native.state import BRIEF_WORK, Region, attend, count_work, has_failed
from supple.native.systems import system

SHORTEST_TASK = 4000  # cycles; enough to hide the cost of taking it
_LONGEST_TASK = 1 << 24  # where the loop has enough steps: an interruption waits for the tasks that are running
TASKS_PER_THREAD = 48


def open_team(f: Body, context: Value, table: Value, count: Value) -> Value:
    """A team of one with no scratch memory yet, on the stack of the function that `f` builds."""
    team = f.alloca(I64, Region.WORDS, 64)
    services = {Team.PARALLEL: _parallel, Team.POLL: _poll, Team.FAIL: _fail}
    f.fill(team, {field: service.address(f.module) for field, service in services.items()})
    f.fill(team, {Region.CONTEXT: context, Region.TABLE: table, Region.COUNT: count})
    f.fill(team, {Region.SIZE: 1, Region.PRIVATE_BYTES: 0})
    return team


@routine(VOID, PTR, I64)
def run_kernels(f: Body, team: Value, work_per_kernel: Value) -> None:
    context = f.pointer(team, Region.CONTEXT)
    with f.each(f.word(team, Region.COUNT)) as position:
        f.ret_if(has_failed(f, context))
        row = f.field(f.pointer(team, Region.TABLE), f.mul(position, 2))
        f.call(f.pointer(row, 0), VOID, team, f.pointer(row, 1))
        count_work(f, context, work_per_kernel)


def run_long_kernels(f: Body, team: Value) -> None:
    run_kernels(f, team, BRIEF_WORK // 4)


@routine(I32, PTR, PTR, PTR, I64, I64)
def _parallel(f: Body, team: Value, task: Value, words: Value, extent: Value, cycles: Value) -> None:
    f.ret_if(f.compare("sle", extent, 0), 0)
    context, size = f.pointer(team, Region.CONTEXT), f.word(team, Region.SIZE)
    balanced = f.intrinsic("smin", f.binary("sdiv", cycles, SHORTEST_TASK), f.mul(size, TASKS_PER_THREAD))
    wanted = f.intrinsic("smax", f.binary("sdiv", cycles, _LONGEST_TASK), f.select(f.equal(size, 1), 1, balanced))
    tasks = f.intrinsic("smin", f.intrinsic("smin", wanted, extent), MAX_TASKS)
    with f.if_(f.compare("sle", tasks, 1)):
        f.call(task, VOID, team, words, f.pointer(team, Team.PRIVATE), 0, extent)
        f.ret(_status(f, context))
    with f.if_else(f.equal(size, 1)) as branches:
        with branches.then, f.each(tasks) as number:
            run_task(f, task, team, words, 0, number, tasks, extent)
            attend(f, context)
        with branches.otherwise:
            share_loop(f, team, task, words, extent, tasks, cycles)
    f.ret(_status(f, context))


@routine(I32, PTR)
def _poll(f: Body, team: Value) -> None:
    context = f.pointer(team, Region.CONTEXT)
    is_caller = f.select(
        f.equal(f.word(team, Region.SIZE), 1), 1, f.equal(system(f).thread(f), f.word(team, Region.CALLER))
    )
    with f.if_(is_caller):
        attend(f, context)
    f.ret(_status(f, context))


def _status(f: Body, context: Value) -> Value:
    return f.cast("zext", has_failed(f, context), I32)


@routine(VOID, PTR, I64, PTR, I64, I64)
def _fail(f: Body, team: Value, kind: Value, template: Value, first: Value, second: Value) -> None:
    context = f.pointer(team, Region.CONTEXT)
    with f.if_(f.compare_exchange(f.field(context, Context.ERROR_KIND), 0, kind)):
        f.set(context, Context.ERROR_TEMPLATE, template)
        f.fill(context, {Context.ERROR_VALUES: first, Context.ERROR_VALUES + 1: second})
