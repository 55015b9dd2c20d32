"""Kernels that are written against the ABI, and show which threads run their loops."""

from pathlib import Path

import numpy as np

from supple.native.abi import ErrorKind, Tag, Team
from supple.native.builder import I32, I64, PTR, VOID, Module
from supple.native.routines import Body, routine
from supple.runtime import program as p
from tests.runtime.assembler import Assembler, build

ROOT = Path(__file__).parents[2]
LARGE = 10**7  # cycles that are worth a full team
HITS, THREAD, SCRATCH, ORDER, COLUMNS = range(5)


@routine(VOID, PTR, PTR, PTR, I64, I64)
def _task(f, team, words, scratch, first, end):
    """Each step fills in its row, and then waits until `company` steps have begun. The last row counts those."""
    rows, steps, company, culprit = f.pointer(words, 0), *(f.word(words, at) for at in (1, 2, 3))
    begun = f.field(rows, f.mul(steps, COLUMNS))
    with f.for_range(first, end) as loop:
        with f.if_(f.equal(loop.index, culprit)):
            f.call(f.pointer(team, Team.FAIL), VOID, team, ErrorKind.INDEX, f.module.string("step {int}"), culprit, 0)
            f.ret()
        row = f.field(rows, f.mul(loop.index, COLUMNS))
        f.atomic("add", f.field(row, HITS), 1)
        f.fill(row, {THREAD: f.call("pthread_self", I64), SCRATCH: scratch})
        f.set(row, ORDER, f.atomic("add", begun, 1))
        with f.while_(lambda: f.compare("slt", f.word(begun, 0, "monotonic"), company)):
            f.call("sched_yield", I32)


def build_loops(mode="compiled", count=1):
    """`main(rows, steps, company, culprit, work)` launches `count` kernels, each of which is one loop."""
    module = Module()
    f = Body(module, "loop", VOID, [PTR, PTR], "", ())
    team, words = f.parameters
    f.call(f.pointer(team, Team.PARALLEL), I32, team, _task.address(module), words, f.word(words, 1), LARGE)
    a = Assembler("main", "rows", "steps", "company", "culprit", "work", written=["rows"])
    rows, *integers, work = a.arguments
    a.do(p.Launch((p.KernelCall("loop", (a.data(rows), *map(a.integer, integers))),) * count, a.integer(work), 8))
    return build([a.finish(a.record(Tag.NONE))], mode, [module])


def run(exe, steps, company=0, work=LARGE):
    """The row of each step."""
    rows = np.zeros((steps + 1, COLUMNS), "int64")
    exe(rows, steps, company, -1, work)
    return rows[:-1]


def threads_of(exe, count):
    """Makes `count` threads meet, and so never returns unless the team has that many."""
    return run(exe, count, company=count)[:, THREAD].tolist()
