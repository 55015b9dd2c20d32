"""The schedule of maps and reductions.

Stages that agree on their leading axes run row by row, so what one hands to the next stays in a thread's own cache:
that is what makes softmax and the norms single passes over memory. Otherwise each stage gets its own parallel nest.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.kernel.axes import is_in_order, merge_contiguous, split_axes, stride, strides, with_axes
from supple.kernel.constants import Constants
from supple.kernel.cost import on_stack
from supple.kernel.expr import Apply, Buffer, Expr, Index, Load, Reduce
from supple.kernel.loops import Loops
from supple.kernel.operands import dot_operands
from supple.kernel.patterns import is_heavy, shared_prefix
from supple.kernel.pieces import boundaries, each_piece, has_many_pieces, pieces
from supple.kernel.predicate import predicate
from supple.kernel.reduction import FLOAT32_TERMS, prefers_across, reduce_across, store
from supple.kernel.scalar import as_expr, cast, constant_value
from supple.kernel.stmt import LoopKind, Stage
from supple.kernel.walk import index_dims, loads, reductions, replace_nodes, rewrite, substitute, symbols_in
from supple.nodes import post_order
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.nests import guess, named, parallel_grid
from supple.targets.cpu.transpose import transpose

_MAP_BLOCK = 4096  # elements of the innermost axis in one task
_TRANSPOSE_BLOCK = 64  # the side of a square whose cache lines stay until all of them is used
_LONG_REDUCTION = 1 << 16  # terms from which a reduction with few results is shared among threads
_PARTS = 64
_STREAMS = 4
_WIDEST_STRIP = 1024


def row_axes(stages: Sequence[Stage], cpu: CPU) -> int:
    """How many leading axes make a row of all `stages`, or 0 if they should not run row by row."""
    if len(stages) < 2 or not all(map(is_in_order, stages)) or any(map(is_heavy, stages)):
        return 0
    producers = {stage.buffer: stage for stage in stages}
    count = stages[0].buffer.ndim
    for stage in stages:
        count = min(count, shared_prefix(stages[0], stage, []))
        for load in loads(stage.value):
            if load.buffer in producers:
                count = min(count, shared_prefix(producers[load.buffer], stage, [load]))
    is_scalar = all(size == 1 for stage in stages for size in stage.buffer.shape[count:])
    if is_scalar and all(not reductions(stage.value) or prefers_across(stage) for stage in stages):
        longer = (axis for axis, size in enumerate(stages[0].buffer.shape[:count]) if size != 1)
        count = max(longer, default=0)  # leave an axis for the vectors
    if count == 1 and not isinstance(stages[0].buffer.shape[0], int) and any(map(_has_large_images, stages)):
        return 0  # a batch is often one image
    rows, size = arith.product(stages[0].buffer.shape[:count]), max((x.buffer.size for x in stages), key=_known_size)
    return 0 if arith.prove_lt(rows, cpu.cores) and _known_size(size) > _LONG_REDUCTION else count


def _has_large_images(stage: Stage) -> bool:
    return stage.buffer.ndim > 2 and math.prod(map(guess, stage.buffer.shape[1:])) > _LONG_REDUCTION


def _known_size(size: Dim) -> int:
    return size if isinstance(size, int) else 0


def schedule_rows(loops: Loops, stages: Sequence[Stage], count: int, temporaries: Sequence[Buffer], cpu: CPU) -> None:
    """Runs `stages` for one row of `count` axes at a time. Of `temporaries`, only that row exists."""
    shape = stages[0].buffer.shape[:count]
    work = arith.total(arith.product(stage.buffer.shape[count:]) * _terms(stage) for stage in stages)
    with parallel_grid(loops, "row", shape, work) as index:
        own = {whole: _row_of(loops, whole, count) for whole in temporaries}

        def in_row(node: Expr) -> Expr:
            return (
                Load(own[node.buffer], node.indices[count:]) if isinstance(node, Load) and node.buffer in own else node
            )

        for stage in stages:
            leading = (position.value for position in stage.indices if isinstance(position, Index))
            outer = {axis: at for axis, at in zip(leading, index, strict=False) if isinstance(axis, Symbol)}
            stage = replace(stage, value=rewrite(stage.value, in_row))
            if stage.buffer in own:
                stage = replace(stage, buffer=own[stage.buffer], indices=stage.indices[count:])
            _nest(loops, with_axes(stage, [axis for axis in stage.axes if axis not in outer], outer), cpu, "serial")


def _terms(stage: Stage) -> Dim:
    """The operations for one of its elements, roughly."""
    return 1 + arith.total(arith.product(axis.extent for axis in node.axes) for node in reductions(stage.value))


def _row_of(loops: Loops, whole: Buffer, count: int) -> Buffer:
    row = Buffer(whole.name, whole.shape[count:], whole.dtype, "local")
    return loops.allocate(row.name, row.shape, row.dtype, "local" if on_stack(row) else "thread")


def schedule_map(loops: Loops, stage: Stage, _: Constants, cpu: CPU) -> bool:
    _nest(loops, stage, cpu, "parallel")
    return True


def schedule_reduction(loops: Loops, stage: Stage, _: Constants, cpu: CPU) -> bool:
    if not reductions(stage.value):
        return False
    stage = merge_contiguous(_terms_in_order(split_axes(stage)))
    match reductions(stage.value):
        case [Reduce("sum" | "prod" | "max" | "min", (_, *_)) as node] if _is_worth_sharing(stage, node, cpu):
            stage = _reduce_parts(loops, stage, node, cpu)
    _nest(loops, stage, cpu, "parallel")
    return True


def _terms_in_order(stage: Stage) -> Stage:
    """Puts last the reduced axis that is consecutive in memory, as the channels of a whole image may be."""

    def ordered(node: Expr) -> Expr:
        match node:
            case Reduce("sum" | "prod" | "max" | "min", (*outer, last) as axes, (term,)) if 1 not in strides(
                term, last
            ):
                inner = next((axis for axis in outer if set(strides(term, axis)) == {1}), None)
                if inner is not None and all(axis.reach.isdisjoint({*axes} - {axis}) for axis in axes):
                    return replace(node, axes=(*(axis for axis in axes if axis != inner), inner))
        return node

    return replace(stage, value=rewrite(stage.value, ordered))


def _is_worth_sharing(stage: Stage, node: Reduce, cpu: CPU) -> bool:
    results = arith.product(axis.extent for axis in stage.axes)
    terms = arith.product(axis.extent for axis in node.axes)
    is_long = not arith.prove_lt(terms * results, _LONG_REDUCTION) and not arith.prove_lt(node.axes[0].extent, _PARTS)
    return is_long and arith.prove_le(results, 4 * cpu.lanes if prefers_across(stage) else 1)


def _reduce_parts(loops: Loops, stage: Stage, node: Reduce, cpu: CPU) -> Stage:
    """Reduces a fixed number of parts in parallel, and gives the stage that combines them."""
    loops.note("terms shared among threads")
    first, *others = node.axes
    extents = [axis.extent for axis in stage.axes]
    dtype = "float64" if node.op == "sum" and dtypes.is_float(node.dtype) else node.dtype
    parts = loops.allocate("parts", (_PARTS, *extents), dtype, "global")
    part = Symbol(loops.names.fresh("part"), 0, _PARTS)
    share = arith.ceildiv(first.extent, _PARTS)
    within = Symbol(first.name, 0, arith.minimum(share, first.extent - part * share))
    partial = Reduce(node.op, (within, *others), (substitute(node.args[0], {first: part * share + within}),))
    element = parts[part, *stage.axes]
    _nest(loops, Stage(parts, (part, *stage.axes), element.indices, cast(partial, dtype)), cpu, "parallel")
    combined = cast(Reduce(node.op, (part,), (element,)), node.dtype)
    return replace(stage, value=replace_nodes(stage.value, {node: combined}))


def _nest(loops: Loops, stage: Stage, cpu: CPU, kind: LoopKind) -> None:
    stage = merge_contiguous(_terms_in_order(split_axes(stage)))
    if reductions(stage.value):
        _whole_nest(loops, _in_streams(loops, stage, cpu), cpu, kind)
    elif stage.axes and has_many_pieces(stage.value):
        _branching_nest(loops, stage, kind)
    elif _is_worth_cutting(stage, kind):
        loops.note("cut into pieces")
        for piece in pieces(stage):
            _whole_nest(loops, merge_contiguous(piece), cpu, kind)
    else:
        _whole_nest(loops, stage, cpu, kind)


def _branching_nest(loops: Loops, stage: Stage, kind: LoopKind) -> None:
    loops.note("branches to its pieces")
    *outer, inner = stage.axes
    with _points(loops, stage, outer, [(inner, _MAP_BLOCK)], kind) as (at, [(start, count)]):
        row = with_axes(stage, [inner], {axis: named(loops, "at", x, axis.extent) for axis, x in at.items()})

        def write(piece: Expr, first: Dim, last: Dim) -> None:
            with loops.loop(inner.name, last - first, "vectorized") as step:
                store(loops, replace(row, value=piece), {inner: first + step})

        each_piece(loops, row.value, write, inner, start, start + count)


def _is_worth_cutting(stage: Stage, kind: LoopKind) -> bool:
    """A choice by position is cheap, unless it makes masks of vectors or keeps a load from being transposed. Each
    parallel piece costs a barrier."""
    if not (found := boundaries(stage)) or (kind == "parallel" and arith.prove_lt(stage.buffer.size, _MAP_BLOCK * 4)):
        return False
    return found[-1][0] == stage.axes[-1] or any(step != 1 for step in strides(stage.value, stage.axes[-1]))


def _in_streams(loops: Loops, stage: Stage, cpu: CPU) -> Stage:
    """Makes each term of a long sum from one of each quarter. Memory serves four streams faster than one, and only
    a quarter of the additions are then in float64."""
    match reductions(stage.value):
        case [Reduce("sum", (axis,), (term,)) as node] if node.dtype == "float32" and isinstance(axis.extent, int):
            is_long = axis.extent > FLOAT32_TERMS * (1 if prefers_across(stage) else 4 * cpu.lanes)
            if is_long and axis.extent % _STREAMS == 0 and axis.start == 0:
                loops.note("streams of terms")
                step = Symbol(axis.name, 0, axis.extent // _STREAMS)
                terms = [substitute(term, {axis: step + stream * step.extent}) for stream in range(_STREAMS)]
                shorter = Reduce("sum", (step,), (reduce(Expr.__add__, terms),))
                return replace(stage, value=replace_nodes(stage.value, {node: shorter}))
    return stage


def _whole_nest(loops: Loops, stage: Stage, cpu: CPU, kind: LoopKind) -> None:
    is_reduction = bool(reductions(stage.value))
    if not stage.axes or (is_reduction and not prefers_across(stage)):
        with _points(loops, stage, stage.axes, [], kind) as (at, _):
            store(loops, stage, at, cpu.lanes)
        return

    *outer, inner = stage.axes
    if is_reduction:
        copies = _neighbours(stage)
        has_neighbours = as_expr(outer[-1].extent) >= copies if copies > 1 else as_expr(False)
        if constant_value(has_neighbours) is not False:
            with loops.when(has_neighbours):
                _with_neighbours(loops, stage, copies, cpu, kind)
        if constant_value(has_neighbours) is not True:
            slots = cpu.lanes if copies > 1 else _slots(stage, cpu) if kind == "parallel" else 4 * cpu.lanes
            with loops.when(~has_neighbours), _points(loops, stage, outer, [(inner, slots)], kind) as (at, [block]):
                reduce_across(loops, with_axes(stage, [inner], at), *block, slots)
        return

    if found := _transposed_read(stage):
        loops.note("transposed in registers")
        load, across = found
        outer.remove(across)
        square = [(inner, _TRANSPOSE_BLOCK), (across, _TRANSPOSE_BLOCK)]
        with _points(loops, stage, outer, square, kind) as (
            at,
            blocks,
        ):
            (first_row, rows), (first_column, columns) = blocks

            def point(row: Dim, column: Dim) -> dict[Symbol, Dim]:
                return {**at, inner: first_row + row, across: first_column + column}

            def write(row: Dim, column: Dim, element: Expr) -> None:
                value = replace_nodes(stage.value, {load: loops.let("element", element)})
                store(loops, replace(stage, value=value), point(row, column))

            transpose(loops, cpu, rows, columns, lambda *index: substitute(load, point(*index)), write)
        return

    with _points(loops, stage, outer, [(inner, _MAP_BLOCK)] if kind == "parallel" else [], kind) as (at, blocks):
        start, count = blocks[0] if blocks else (0, inner.extent)
        with loops.loop(inner.name, count, "vectorized") as step:
            store(loops, stage, {**at, inner: start + step})


def _with_neighbours(loops: Loops, stage: Stage, copies: int, cpu: CPU, kind: LoopKind) -> None:
    loops.note("neighbours share weights")
    (*outer, beside, inner), copy = stage.axes, Symbol(loops.names.fresh("copy"), 0, copies)
    slots = cpu.lanes * (cpu.registers // 16)
    with _points(loops, stage, outer, [(beside, copies), (inner, slots)], kind) as (at, [(first, _), (start, count)]):
        if arith.prove_le(slots, inner.extent) and not isinstance(count, int):
            start, count = named(loops, "start", arith.minimum(start, inner.extent - slots)), slots
        # The last block steps back over the one before, and writes some of the same results again.
        at[beside] = named(loops, "first", arith.minimum(first, beside.extent - copies)) + copy
        reduce_across(loops, with_axes(stage, [copy, inner], at), start, count, slots)


def _slots(stage: Stage, cpu: CPU) -> int:
    """How many results to sum side by side. A few stay in registers, but a long sum down the columns of a large
    array needs strips that are wide enough for memory to stream."""
    few, results = 4 * cpu.lanes, guess(arith.product(axis.extent for axis in stage.axes), 1024)
    terms = max(guess(arith.product(axis.extent for axis in node.axes)) for node in reductions(stage.value))
    width = min(results // (2 * cpu.cores), guess(stage.axes[-1].extent, 1024), _WIDEST_STRIP)
    return max(width // few, 1) * few if terms >= 64 and terms * results * 4 > cpu.l2_bytes else few


def _neighbours(stage: Stage) -> int:
    """How many results along the last axis but one to sum together, so that they share weights, as in a depthwise
    convolution. Sixteen registers hold seven sums and the window of inputs that they read."""
    if len(stage.axes) < 2:
        return 1
    beside = stage.axes[-2]
    size = guess(beside.extent, 48)
    match reductions(stage.value):
        case [node] if any(beside in axis.reach for axis in node.axes):
            return 1  # they would take different numbers of steps
        case [node] if any(beside not in operand.symbols for operand in dot_operands(node) or ()):
            return min(range(min(size, 7), 0, -1), key=lambda copies: -(-size // copies) * (copies + 2), default=1)
    return 1


def _transposed_read(stage: Stage) -> tuple[Expr, Symbol] | None:
    """A load, or a lazy choice among loads, that is consecutive along an outer axis and not along the innermost, with
    that outer axis."""
    *outer, inner = stage.axes

    def is_read(node: Expr) -> bool:
        return isinstance(node, Load) or (isinstance(node, Apply) and node.op == "if_then_else")

    for read in filter(is_read, post_order([stage.value], lambda node: () if is_read(node) else node.operands)):
        found = loads(predicate(read))
        if found and all(index_dims(x.indices) and stride(x.buffer, x.indices, inner) not in (0, 1) for x in found):
            masked = symbols_in(*(x.mask for x in found if x.mask is not None))
            for axis in outer:
                if (
                    axis not in masked
                    and strides(read, axis) == [1] * len(loads(read))
                    and not arith.prove_lt(axis.extent, 4)
                ):
                    return read, axis
    return None


@contextmanager
def _points(
    loops: Loops, stage: Stage, axes: Sequence[Symbol], blocked: Sequence[tuple[Symbol, int]], kind: LoopKind
) -> Iterator[tuple[dict[Symbol, Dim], list[tuple[Dim, Dim]]]]:
    """Loops over `axes`, and over blocks of the `blocked` ones. Gives indices, and each block's start and length."""
    counts = [axis.extent for axis in axes] + [arith.ceildiv(axis.extent, size) for axis, size in blocked]
    work = _terms(stage) * math.prod(min(guess(axis.extent, size), size) for axis, size in blocked)
    with parallel_grid(loops, "task", counts, work) if kind == "parallel" else loops.grid("i", counts) as index:
        blocks = [
            (block * size, arith.minimum(size, axis.extent - block * size))
            for (axis, size), block in zip(blocked, index[len(axes) :], strict=True)
        ]
        yield dict(zip(axes, index, strict=False)), blocks
