"""Launches a run of kernels: sizes the team, gives it scratch memory, and finds it threads.

Each caller's team is at most the thread budget divided by the number of callers. Its threads are borrowed from PyTorch
while those are spinning (`openmp`), and are otherwise Supple's own (`pool`).
"""

from __future__ import annotations

from supple.native import memory
from supple.native.abi import ALIGNMENT, WORD, Storage, StorageKind, Team
from supple.native.builder import I32, I64, PTR, VOID, Value, constant
from supple.native.openmp import run_on_openmp
from supple.native.pool import forget_workers, run_on_workers
from supple.native.routines import Body, Global, routine
from supple.native.state import Region, Setting, count_work, has_failed, settings
from supple.native.systems import system
from supple.native.team import open_team, run_kernels, run_long_kernels

_WORK_PER_THREAD = 40_000  # cycles; less than this does not pay for sharing the loops
_STACK_SCRATCH_BYTES = 2048

_callers = Global("supple_callers", 1)


@routine(I32, PTR, PTR, I64, I64, I64, I64)
def launch(f: Body, context: Value, table: Value, count: Value, work: Value, private: Value, shared: Value) -> None:
    count_work(f, context, work)
    team = open_team(f, context, table, count)
    is_tiny = f.compare("ult", work, 2 * _WORK_PER_THREAD)
    fits = (f.compare("ule", size, _STACK_SCRATCH_BYTES) for size in (private, shared))
    with f.if_else(f.all(is_tiny, *fits)) as branches:
        with branches.then:
            for field in (Team.PRIVATE, Team.SHARED):
                f.set(team, field, f.alloca(I64, _STACK_SCRATCH_BYTES // WORD, ALIGNMENT))
            run_kernels(f, team, 0)
        with branches.otherwise:
            callers = f.intrinsic("smax", f.add(f.atomic("add", _callers(f), 1), 1), 1)
            _run_team(f, team, callers, work, private, shared)
            f.atomic("sub", _callers(f), 1)
    f.ret(f.cast("zext", has_failed(f, context), I32))


@routine(VOID, PTR, I64, I64, I64, I64, rare=True)
def _run_team(f: Body, team: Value, callers: Value, work: Value, private: Value, shared: Value) -> None:
    context, budget = f.pointer(team, Region.CONTEXT), thread_budget(f)
    size = f.intrinsic("umin", f.binary("udiv", work, _WORK_PER_THREAD), f.binary("udiv", budget, callers))
    size = f.intrinsic("umax", size, 1)
    # Capping a saturated size keeps the total from wrapping, and it is still too large to allocate.
    private, shared = (f.round_up(f.intrinsic("umin", part, 1 << 53), ALIGNMENT) for part in (private, shared))
    scratch = memory.allocate(f, context, f.add(shared, f.mul(size, private)), StorageKind.WORKSPACE)
    f.ret_if(f.equal(scratch, 0))
    data = f.pointer(scratch, Storage.DATA)
    f.fill(team, {Team.SHARED: data, Team.PRIVATE: f.gep(data, shared), Region.PRIVATE_BYTES: private})
    f.set(team, Region.SIZE, size)
    _find_threads(f, team, callers, budget)
    memory.release(f, context, scratch)


@routine(VOID, PTR, I64, I64)
def _find_threads(f: Body, team: Value, callers: Value, budget: Value) -> None:
    with f.if_(f.equal(f.word(team, Region.SIZE), 1)):
        run_long_kernels(f, team)
        f.ret()
    f.set(team, Region.CALLER, system(f).thread(f))
    with f.if_(f.equal(callers, 1)):
        f.ret_if(run_on_openmp(f, team, budget))
    run_on_workers(f, team)


@routine(I64, exported=True)
def thread_budget(f: Body) -> None:
    ceiling, ask_torch = f.word(settings(f), Setting.CEILING), f.pointer(settings(f), Setting.TORCH_THREADS)
    f.ret_if(f.or_(f.equal(ceiling, 0), f.equal(ask_torch, 0)), f.word(settings(f), Setting.THREADS))
    count = f.variable(constant(I32, 1))
    f.call(ask_torch, I32, count.address)
    f.ret(f.intrinsic("umin", f.cast("zext", count.get(), I64), ceiling))


@routine(VOID)
def reset_threads(f: Body) -> None:
    """At the start, and in a forked child, where the workers are gone and the parent's OpenMP runtime would hang."""
    forget_workers(f)
    f.set(_callers(f), 0, 0)
    f.set(settings(f), Setting.OPENMP_PARALLEL, 0)
