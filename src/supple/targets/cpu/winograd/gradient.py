"""The gradient of a 3x3 convolution's weights, by the transpose of Winograd's algorithm.

Each square of inputs, and of the outputs' gradient, is evaluated at the points. A product for each point sums over the
squares, a slice of them at a time, and the taps are interpolated from those sums. Where that cancels most of their
size, or they are not finite, an input has reached taps that never read it, and a filter gets the direct sum.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from supple import arith
from supple.arith import Dim, Symbol
from supple.kernel.axes import split_axes, with_axes
from supple.kernel.constants import Constants
from supple.kernel.expr import Buffer, Expr, Reduce
from supple.kernel.loops import Loops
from supple.kernel.patterns import Contraction
from supple.kernel.reduction import reduce_across, reduce_along, store
from supple.kernel.scalar import apply, as_expr, select
from supple.kernel.stmt import Stage
from supple.kernel.walk import reductions, replace_nodes, substitute
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.nests import guess, named, task_index
from supple.targets.cpu.products.micro import multiply_add_of
from supple.targets.cpu.products.tile import RowTiles, Tile, multiply
from supple.targets.cpu.transpose import transpose
from supple.targets.cpu.winograd.transforms import (
    POINTS,
    TRANSFORM_CYCLES,
    by_matrix,
    evaluate_outputs,
    in_two_dimensions,
    matrices,
    transform_inputs,
)

_SLICE_BYTES = 4 << 20
_FEWEST_SQUARES = 192  # in a slice
_SUM_CYCLES = 1.0  # to write one sum and read it again
_MOST_CANCELLED = 2.0**10
_TILES_IN_A_TASK = 8


@dataclass(frozen=True)
class _Gradient:
    """A stage whose reduction is `sum(data[..., y + dy, x + dx, c] * gradient[..., y, x, k])`, over the pixels."""

    stage: Stage
    form: Contraction
    size: int

    @staticmethod
    def match(stage: Stage, form: Contraction, cpu: CPU) -> _Gradient | None:
        if form.batch or len(form.columns) != 1 or len(form.rows) != 3 or len(form.product.axes) < 2:
            return None
        (c, dy, dx), (k,), (*images, y, x) = form.rows, form.columns, form.product.axes
        for operand, channel in zip(form.operands, (c, k), strict=True):
            is_plain = operand.value == operand.codes and not operand.lookups and operand.codes.dtype == "float32"
            if not is_plain or operand.stride(channel) != 1 or not isinstance(channel.extent, int):
                return None
        for tap, at in ((dy, y), (dx, x)):
            if tap.extent != 3 or form.left.stride(tap) is None or form.left.stride(tap) != form.left.stride(at):
                return None
        count, pair = guess(arith.product(axis.extent for axis in images), 16), guess(c.extent * k.extent)

        def cycles_at(size: int) -> float:
            squares = count * -(-guess(y.extent) // size) * -(-guess(x.extent) // size)
            each = (pair / 2 + guess(c.extent + k.extent) * TRANSFORM_CYCLES) / cpu.lanes
            return (size + 2) ** 2 * (squares * each + pair * _SUM_CYCLES)

        size, direct = min(POINTS, key=cycles_at), 9 * count * guess(y.extent * x.extent) * pair / (2 * cpu.lanes)
        return _Gradient(stage, form, size) if cycles_at(size) < 0.85 * direct else None


def schedule_weight_gradient(loops: Loops, stage: Stage, _: Constants, cpu: CPU) -> bool:
    if sum(axis.extent == 3 for axis in stage.axes) != 2 or not reductions(stage.value):
        return False
    stage = split_axes(stage)
    forms = filter(None, (Contraction.match(stage, swapped) for swapped in (False, True)))
    if found := next(filter(None, (_Gradient.match(stage, form, cpu) for form in forms)), None):
        loops.note("gradient of weights")
        _interpolate(loops, found, _sums(loops, found, cpu), cpu)
    return found is not None


def _sums(loops: Loops, found: _Gradient, cpu: CPU) -> Buffer:
    """By filter, point and channel."""
    form, size, span = found.form, found.size, found.size + 2
    (c, dy, dx), (k,), (*images, y, x) = form.rows, form.columns, form.product.axes
    grid = (*(axis.extent for axis in images), arith.ceildiv(y.extent, size), arith.ceildiv(x.extent, size))
    squares, points = arith.product(grid), span * span
    tile = Tile.choose(cpu, multiply_add_of(cpu, "float32"), k.extent, c.extent)
    row_tiles, width = RowTiles(k.extent, tile), tile.width
    panels, blocks = arith.ceildiv(c.extent, width), arith.ceildiv(row_tiles.count, _TILES_IN_A_TASK)
    most = max(_SLICE_BYTES // (4 * points * guess(c.extent + k.extent)), _FEWEST_SQUARES)
    slices = arith.maximum(arith.ceildiv(squares, most), 1)
    depth = arith.ceildiv(squares, slices) if isinstance(squares, int) else most

    def rows(length: Dim) -> Dim:
        """An odd number of cache lines, or rows would compete for the same few sets."""
        return arith.round_up(length, 32) + 16

    inputs = loops.allocate("inputs", (points, rows(panels * depth * width)), "float32", "global")
    outputs = loops.allocate("outputs", (points, depth + 1 - depth % 2, rows(k.extent)), "float32", "global")
    sums = loops.allocate("sums", (k.extent, points, rows(panels * width)), "float32", "global")
    with loops.loop("slice", slices) as part:
        count = named(loops, "squares", arith.minimum(depth, squares - part * depth), depth + 1)
        with loops.loop("square", count, "parallel") as square:
            places = zip(arith.unravel(part * depth + square, grid), grid, strict=True)
            *image, top, left = (named(loops, "at", at, stop) for at, stop in places)

            def read(value: Expr, margin: int, i: Dim, j: Dim, at: dict[Symbol, Dim]) -> Expr:
                """Past the image it repeats the edge."""
                pixel = {y: top * size + i, x: left * size + j}
                inside = {axis: arith.minimum(place, axis.extent + margin - 1) for axis, place in pixel.items()}
                return substitute(value, dict(zip(images, image, strict=True)) | inside | at)

            def of_output(i: Dim, j: Dim, filter_: Dim) -> Expr:
                is_inside = (as_expr(top * size + i) < y.extent) & (as_expr(left * size + j) < x.extent)
                return select(is_inside, read(form.right.value, 0, i, j, {k: filter_}), 0)

            with loops.loop("panel", panels) as panel:
                start = (panel * depth + square) * width
                in_two_dimensions(
                    loops,
                    width,
                    span,
                    partial(transform_inputs, size),
                    lambda i, j, at: read(form.left.value, 2, i, j, {c: _within(panel * width + at, c), dy: 0, dx: 0}),
                    lambda i, j, at, value: loops.store(inputs, (i * span + j, start + at), value),
                    cpu.lanes,
                )
            in_two_dimensions(
                loops,
                k.extent,
                size,
                partial(evaluate_outputs, size),
                of_output,
                lambda i, j, at, value: loops.store(outputs, (i * span + j, square, at), value),
                cpu.lanes,
            )
        with task_index(loops, (points, panels, blocks)) as (point, panel, block):

            def product(_: Dim, first: Dim, shape: Tile) -> None:
                def write(row: Dim, column: Dim, total: Expr) -> None:
                    at = first + row, point, panel * width + column
                    loops.store(sums, at, select(as_expr(part) > 0, sums[at] + total, total))

                multiply(
                    loops,
                    shape,
                    [count],
                    lambda row, step: outputs[point, step[0], first + row],
                    lambda step, column: inputs[point, (panel * depth + step[0]) * width + column],
                    write,
                )

            row_tiles.each(loops, *row_tiles.block(loops, block, blocks)[:2], product)
    return sums


def _within(position: Dim, axis: Symbol) -> Dim:
    return arith.minimum(position, axis.extent - 1)


def _interpolate(loops: Loops, found: _Gradient, sums: Buffer, cpu: CPU) -> None:
    stage, (c, dy, dx), (k,), span = found.stage, found.form.rows, found.form.columns, found.size + 2
    taps = loops.allocate("taps", (9, c.extent), "float32", "thread")
    with loops.loop("filter", k.extent, "parallel") as filter_:
        in_two_dimensions(
            loops,
            c.extent,
            span,
            partial(by_matrix, matrices(found.size)[1].T),
            lambda i, j, channel: sums[filter_, i * span + j, channel],
            lambda i, j, channel, value: loops.store(taps, (i * 3 + j, channel), value),
            cpu.lanes,
        )

        def size_of(planes: int, read: Callable[[Symbol], Expr]) -> Expr:
            plane = Symbol(loops.names.fresh("plane"), 0, planes)
            return reduce_along(loops, Reduce("sum", (plane, c), (apply("abs", read(plane)),)), cpu.lanes, widen=False)

        given, left = size_of(span * span, lambda at: sums[filter_, at, c]), size_of(9, lambda at: taps[at, c])
        with loops.when(left * _MOST_CANCELLED - given + left * 0 >= 0):

            def finish(tap: Dim, channel: Dim, total: Expr) -> None:
                value = replace_nodes(stage.value, {found.form.product: total})
                store(loops, replace(stage, value=value), {k: filter_, c: channel, dy: tap // 3, dx: tap % 3})

            transpose(loops, cpu, 9, c.extent, lambda *at: taps[at], finish)
        slots = 4 * cpu.lanes
        with loops.otherwise(), loops.grid("again", (3, 3, arith.ceildiv(c.extent, slots))) as (i, j, part):
            row = with_axes(stage, [c], {k: filter_, dy: i, dx: j})
            reduce_across(loops, row, part * slots, arith.minimum(slots, c.extent - part * slots), slots)
