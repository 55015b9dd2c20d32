"""The schedules that make any kernel runnable.

A stage gets a thread for each element. Loops as written get a thread for each point of those loops whose iterations are
independent, and run the others in order inside it. Where no loop is independent, one thread does it all.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from supple import arith, dtypes
from supple.arith import Symbol
from supple.kernel.axes import strides, with_axes
from supple.kernel.cost import on_stack
from supple.kernel.expr import Buffer, Expr, Index
from supple.kernel.loops import Loops
from supple.kernel.pieces import each_piece, has_many_pieces
from supple.kernel.reduction import lower_stages, store
from supple.kernel.stmt import Allocate, Body, For, Kernel, Let, Stage, Stmt, Store
from supple.kernel.walk import (
    expressions,
    free_symbols,
    loads,
    reductions,
    statements,
    substitute_body,
    written_buffers,
)
from supple.targets.gpu.dialects import VECTOR_BYTES
from supple.targets.gpu.grid import launch, point, size_of, thread_for_each
from supple.targets.gpu.machine import GPU

_MANY = 1 << 16  # elements, which leave threads enough


def schedule_elements(loops: Loops, stage: Stage, gpu: GPU) -> None:
    lanes = _lanes(stage) if gpu.has_warps else 1
    with (
        thread_for_each(loops, size_of(stage.axes) // lanes, gpu) as item,
        loops.loop("lane", lanes, "vectorized") as lane,
    ):
        element = with_axes(stage, (), point(stage.axes, item * lanes + lane))
        each_piece(loops, element.value, lambda piece, *_: store(loops, replace(element, value=piece), {}))


def _lanes(stage: Stage) -> int:
    """The elements of one thread: a vector, if there are many and all that it reads lies in order."""
    if not stage.axes or reductions(stage.value) or has_many_pieces(stage.value):
        return 1
    lanes = VECTOR_BYTES // max(map(dtypes.itemsize, (stage.buffer.dtype, *(x.dtype for x in loads(stage.value)))))
    is_in_order = stage.axes[-1].extent % lanes == 0 and set(strides(stage.value, stage.axes[-1])) <= {1}
    return lanes if is_in_order and not arith.prove_lt(size_of(stage.axes), _MANY) else 1


def schedule_in_order(loops: Loops, body: Body) -> None:
    with launch(loops, [1], 1):
        loops.emit(*lower_stages(Kernel((), body)).body)


def schedule_loops(loops: Loops, stmt: Stmt, gpu: GPU) -> None:
    """For a statement that needs nothing from those around it but global buffers."""
    (stmt,) = lower_stages(Kernel((), (stmt,))).body
    allocated = [inner.buffer for inner in statements((stmt,)) if isinstance(inner, Allocate)]
    has_own_memory = all(map(on_stack, allocated)) and all(x.scope != "thread" for x in written_buffers((stmt,)))
    indices = list(_independent(stmt)) if has_own_memory else []
    if not indices:
        schedule_in_order(loops, (stmt,))
        return
    with thread_for_each(loops, size_of(indices), gpu) as item:
        values = {index: (index.start or 0) + step for index, step in point(indices, item).items()}
        loops.emit(*substitute_body(_without_loops((stmt,), indices), values))


def _nest(stmt: Stmt) -> Iterator[For]:
    """The loops from `stmt` inwards, as long as nothing but named values stands between them."""
    while isinstance(stmt, For):
        yield stmt
        if not stmt.body or not all(isinstance(inner, Let) for inner in stmt.body[:-1]):
            return
        stmt = stmt.body[-1]


def _independent(stmt: Stmt) -> Iterator[Symbol]:
    """The loops of the nest that can be moved outside all others, and shared among threads."""
    outside = set(free_symbols((stmt,)))
    written = [buffer for buffer in written_buffers((stmt,)) if buffer.scope == "global"]
    accesses = [_accesses(stmt, buffer) for buffer in written]
    is_promised = True  # by the author, which counts only while every loop around is parallel too
    for loop in _nest(stmt):
        index = loop.index
        is_fixed = outside.issuperset(arith.symbols_of(index.operands))
        is_promised = is_promised and is_fixed and loop.kind == "parallel"
        has_own_elements = all(_separates(index, indices) for indices in accesses)
        if is_fixed and arith.prove_le(0, index.extent) and (is_promised or has_own_elements):
            yield index


def _accesses(stmt: Stmt, buffer: Buffer) -> list[tuple[Expr, ...]]:
    inner = list(statements((stmt,)))
    found = [x.indices for x in inner if isinstance(x, Store) and x.buffer == buffer]
    return found + [x.indices for x in loads(*(root for x in inner for root in expressions(x))) if x.buffer == buffer]


def _separates(index: Symbol, accesses: Sequence[tuple[Expr, ...]]) -> bool:
    """Whether `index` is the position on one axis of all accesses, so that no two of its values meet."""
    if len({len(access) for access in accesses}) > 1:
        return False
    return any(all(position == Index(index) for position in axis) for axis in zip(*accesses, strict=True))


def _without_loops(body: Body, indices: Sequence[Symbol]) -> Body:
    match body:
        case (*before, For(index, inner, kind)) if indices:
            if index == indices[0]:
                return (*before, *_without_loops(inner, indices[1:]))
            return (*before, For(index, _without_loops(inner, indices), kind))
    return body
