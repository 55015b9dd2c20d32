"""The pieces of loop nests that all of the CPU's schedules use."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.kernel.expr import Apply, Buffer, Expr, Index, Load
from supple.kernel.loops import Loops
from supple.kernel.stmt import Prefetch
from supple.kernel.walk import loads, replace_nodes, split_offset, subexpressions, substitute, symbols_in

LINE_BYTES = 64
_WORK_FOR_A_DIVISION = 1 << 14  # operations on elements
_MOST_STEPS = 64


def guess(size: Dim, typical: int = 128) -> int:
    """A size to plan for: itself if it is known, but never 0."""
    return max(size, 1) if isinstance(size, int) else typical


def named(loops: Loops, name: str, value: Dim, stop: Dim | None = None) -> Dim:
    """A non-negative integer as a symbol, if it is hard to compute. That keeps the offsets made from it simple."""
    is_simple = not any(isinstance(atom, arith.Binary) for atom in arith.atoms(value))
    return value if is_simple else loops.let_index(name, value, 0, stop)


@contextmanager
def task_index(loops: Loops, counts: Sequence[Dim]) -> Iterator[list[Dim]]:
    """A parallel loop over a grid."""
    with loops.loop("task", arith.product(counts), "parallel") as task:
        yield [named(loops, "at", at, count) for at, count in zip(arith.unravel(task, counts), counts, strict=True)]


@contextmanager
def parallel_grid(loops: Loops, name: str, counts: Sequence[Dim], work: Dim) -> Iterator[Sequence[Dim]]:
    """A parallel loop over points that each take `work` operations.

    Finding a point divides by the counts, which is slow for a symbolic one. So a step then takes a run of points.
    """
    last = max((at for at, count in enumerate(counts) if not isinstance(count, int)), default=0)
    if all(count == 1 for count in counts[:last]) or not arith.prove_lt(work, _WORK_FOR_A_DIVISION):
        with loops.loop(name, arith.product(counts), "parallel") as step:
            yield arith.unravel(step, counts)
        return
    loops.note("runs of points")
    inner = counts[last + 1 :]
    run = min(-(-_WORK_FOR_A_DIVISION // guess(work * arith.product(inner))), _MOST_STEPS)
    with task_index(loops, (*counts[:last], arith.ceildiv(counts[last], run))) as (*outer, block):
        with loops.grid(name, (arith.minimum(run, counts[last] - block * run), *inner)) as (within, *rest):
            yield (*outer, block * run + within, *rest)


@contextmanager
def tile_elements(loops: Loops, height: int, width: int) -> Iterator[tuple[Dim, Dim]]:
    with loops.loop("r", height, "unrolled") as row, loops.loop("c", width, "vectorized") as column:
        yield row, column


def prefetch(loops: Loops, load: Expr) -> None:
    """The element may lie outside its buffer, but a lookup on the way to it is made and checked."""
    assert isinstance(load, Load) and isinstance(load.buffer, Buffer)
    offset, by_data = split_offset(load.buffer, load.indices)
    loops.emit(Prefetch(load.buffer, by_data + offset))


def prefetch_row(loops: Loops, load: Expr, axis: Symbol) -> None:
    """Fetches each cache line of a load that is consecutive along `axis`."""
    per_line = LINE_BYTES // dtypes.itemsize(load.dtype)
    lines = arith.ceildiv(axis.extent, per_line)
    with loops.loop("line", lines, "unrolled" if arith.prove_le(lines, 16) else "serial") as line:
        prefetch(loops, substitute(load, {axis: line * per_line}))


def with_lookups_made(loops: Loops, value: Expr, *axes: Symbol) -> Expr:
    """Makes and checks, once, those lookups of `value` that stay the same along `axes`."""
    lookups = (x for load in loads(value) for x in load.indices if not isinstance(x, Index))
    if any(isinstance(x, Apply) and x.op == "if_then_else" for x in subexpressions(value)):
        return value  # a lookup may be one that is never made
    return replace_nodes(
        value, {x: loops.let("found", x) for x in dict.fromkeys(lookups) if symbols_in(x).isdisjoint(axes)}
    )
