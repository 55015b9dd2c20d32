"""Winograd's algorithm for 3x3 convolutions.

A square of `size` by `size` outputs needs `(size + 2)**2` products for each pair of channels rather than `9 * size**2`.
Inputs and weights are evaluated as polynomials at a few points, the values are multiplied (a matrix product over the
channels for each point), and the outputs are interpolated. The weights are transformed first, the inputs in one
parallel loop, and the outputs by the task that made them, together with the epilogue.

The error is relative to the largest input of a square, so two cases get the direct sum. One is weights so plain that
the direct sum may be exact, as in counting neighbours. The other is a square whose outputs are not finite, or differ by
orders of magnitude from pixel to pixel: then an input has reached outputs that should never have read it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial, reduce

from supple import arith
from supple.arith import Dim, Symbol
from supple.kernel.axes import split_axes
from supple.kernel.constants import Constants, Packing
from supple.kernel.expr import Buffer, Expr, Reduce
from supple.kernel.loops import Loops
from supple.kernel.patterns import Contraction, Declined
from supple.kernel.reduction import reduce_along, store
from supple.kernel.scalar import apply, as_expr, select
from supple.kernel.stmt import Stage
from supple.kernel.walk import reductions, replace_nodes, substitute
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.nests import guess, named, task_index
from supple.targets.cpu.products.micro import multiply_add_of
from supple.targets.cpu.products.tile import Lookahead, RowTiles, Tile, multiply
from supple.targets.cpu.winograd.transforms import (
    POINTS,
    TRANSFORM_CYCLES,
    in_two_dimensions,
    transform_inputs,
    transform_outputs,
)
from supple.targets.cpu.winograd.weights import are_plain, arrange, seem_plain, transform_in_call

_WEIGHT_CYCLES = 0.8  # to stream one weight from memory, on each core
_PACKING_CYCLES = 1.0  # to make one weight in the call
_WIDEST_RANGE = 2.0**14  # between the pixels of a square, in the sizes of their outputs


@dataclass(frozen=True)
class Winograd:
    """A stage whose reduction is `sum(data[..., y + dy, x + dx, c] * weights[n, c, dy, dx])`."""

    stage: Stage
    form: Contraction
    y: Symbol
    x: Symbol
    dy: Symbol
    dx: Symbol
    c: Symbol
    size: int
    is_constant: bool  # of the weights

    @staticmethod
    def match(stage: Stage, form: Contraction, constants: Constants, cpu: CPU) -> Winograd | None:
        """The stage as a convolution of `form.left`, if the algorithm applies and should save time."""
        if form.batch or len(form.columns) != 1 or len(form.rows) < 2 or len(form.product.axes) != 3:
            return None
        data, (n,), (y, x), (c, dy, dx) = form.left, form.columns, form.rows[-2:], form.product.axes
        if data.value != data.codes or data.lookups or data.codes.dtype != "float32" or data.stride(c) != 1:
            return None
        for tap, at in ((dy, y), (dx, x)):
            if tap.extent != 3 or data.stride(tap) is None or data.stride(tap) != data.stride(at):
                return None
        is_constant = constants.determine(form.right.value, (dy, dx, c, n))
        is_static = isinstance(c.extent * n.extent, int) and c.extent * n.extent != 0
        if form.right.lookups or not is_static:
            return None
        images, pair = guess(arith.product(axis.extent for axis in form.rows[:-2]), 1), guess(c.extent * n.extent)

        def cycles(products: int, rows: int, transformed: int) -> float:
            multiplying = max(rows / (2 * cpu.lanes), _WEIGHT_CYCLES) + 0.3 * min(
                rows / (2 * cpu.lanes), _WEIGHT_CYCLES
            )
            packing = 0 if is_constant else _PACKING_CYCLES
            return products * (pair * (multiplying + packing) + rows * transformed * TRANSFORM_CYCLES / cpu.lanes)

        def cycles_at(size: int) -> float:
            squares = images * -(-guess(y.extent) // size) * -(-guess(x.extent) // size)
            return cycles((size + 2) ** 2, squares, guess(c.extent + n.extent))

        size = min(POINTS, key=cycles_at)
        pays = cycles_at(size) < 0.85 * cycles(9, images * guess(y.extent) * guess(x.extent), 0)
        return Winograd(stage, form, y, x, dy, dx, c, size, is_constant) if pays else None


def schedule_winograd(loops: Loops, stage: Stage, constants: Constants, cpu: CPU) -> bool | Declined:
    if not any(len(node.axes) == 3 for node in reductions(stage.value)):
        return False
    stage = split_axes(stage)
    forms = filter(None, (Contraction.match(stage, swapped) for swapped in (False, True)))
    conv = next(filter(None, (Winograd.match(stage, form, constants, cpu) for form in forms)), None)
    if conv is None:
        return False
    weights, axes = conv.form.right, (conv.dy, conv.dx, conv.c, *conv.form.columns)
    if conv.is_constant and constants.ask(are_plain, weights.value, axes):
        return Declined("its weights have so few significant bits or values that the direct sum may be exact")
    _write(loops, conv, constants, cpu)
    return True


def _write(loops: Loops, conv: Winograd, constants: Constants, cpu: CPU) -> None:
    form, y, x, c, size, span = conv.form, conv.y, conv.x, conv.c, conv.size, conv.size + 2
    (n,), images = form.columns, form.rows[:-2]
    grid = (*(axis.extent for axis in images), arith.ceildiv(y.extent, size), arith.ceildiv(x.extent, size))
    squares, points = arith.product(grid), span * span
    tile = Tile.choose(cpu, multiply_add_of(cpu, "float32"), squares, n.extent)
    row_tiles, width = RowTiles(squares, tile), tile.width
    all_panels, all_tiles = -(-guess(n.extent) // width), -(-guess(squares) // tile.height)
    panels = 2 if all_panels % 2 == 0 and all_panels * -(-all_tiles // 4) >= 16 * cpu.cores else 1
    tiles = max(min(cpu.l2_bytes // 4 // (points * tile.height * panels * width * 4), all_tiles), 1)
    counts = (arith.ceildiv(row_tiles.count, tiles), all_panels // panels)

    sharing = all_tiles // -(-all_tiles // tiles)
    packed_shape = (all_panels // panels, points + 9, panels, guess(c.extent), width)
    axes, is_plain = (conv.dy, conv.dx, c, n), as_expr(False)
    if conv.is_constant:
        packed = Buffer(loops.names.fresh("weights"), packed_shape, "float32")
        constants.pack(Packing(packed, form.right.value, axes, partial(arrange, size)))
    else:
        loops.note("weights transformed in the call")
        packed = loops.allocate("weights", packed_shape, "float32", "global")
        is_plain = loops.let("plain", seem_plain(loops, form.right, axes))
        transform_in_call(loops, form.right, axes, size, packed, cpu)
    # Each plane is an odd number of cache lines long, or the planes would compete for the same few sets.
    inputs = loops.allocate("inputs", (points, arith.round_up(squares * c.extent, 32) + 16), "float32", "global")
    products = loops.allocate("products", (points, tiles * tile.height * panels * width + 16), "float32", "thread")

    def corner(square: Dim) -> tuple[dict[Symbol, Dim], Dim, Dim]:
        *image, row, column = (
            named(loops, "at", at, stop) for at, stop in zip(arith.unravel(square, grid), grid, strict=True)
        )
        return dict(zip(images, image, strict=True)), row * size, column * size

    def stepped_back(axis: Symbol, start: Dim) -> Dim:
        """The last square overlaps the one before. Outputs beyond the image would be 0, and look like a spoiled one."""
        return named(loops, "start", arith.minimum(start, arith.maximum(axis.extent - size, 0)), axis.extent)

    def pixel(image: dict[Symbol, Dim], top: Dim, left: Dim, i: Dim, j: Dim, channel: Dim) -> Expr:
        # A square that is larger than the image repeats its edge. Only outputs that are dropped depend on that.
        row, column = arith.minimum(top + i, y.extent + 1), arith.minimum(left + j, x.extent + 1)
        return substitute(form.left.value, {**image, y: row, x: column, conv.dy: 0, conv.dx: 0, c: channel})

    with loops.loop("square", squares, "parallel") as square:
        image, own_top, own_left = corner(square)
        read = partial(pixel, image, stepped_back(y, own_top), stepped_back(x, own_left))

        def write(i: Dim, j: Dim, channel: Dim, value: Expr) -> None:
            loops.store(inputs, (i * span + j, square * c.extent + channel), value)

        in_two_dimensions(loops, c.extent, span, partial(transform_inputs, size), read, write, cpu.lanes)

    with task_index(loops, counts) as (row_block, block):
        first_tile, last_tile, first, last = row_tiles.block(loops, row_block, counts[0])
        with loops.grid("point", (points, panels)) as (point, panel):
            panel_size = guess(c.extent) * width
            # After a block's last panel comes the next block's first.
            following = arith.ravel((block, point, panel), packed_shape[:3]) + 1
            following = named(
                loops, "following", following + (point * panels + panel + 1) // (points * panels) * 9 * panels
            )
            ahead = Lookahead(packed, following * panel_size, panel_size, guess(c.extent))

            def product(number: Dim, first_row: Dim, shape: Tile) -> None:
                def write(row: Dim, column: Dim, total: Expr) -> None:
                    loops.store(products, (point, ((first_row - first + row) * panels + panel) * width + column), total)

                multiply(
                    loops,
                    shape,
                    [c.extent],
                    lambda row, k: inputs[point, (first_row + row) * c.extent + k[0]],
                    lambda k, column: packed[block, point, panel, k[0], column],
                    write,
                    partial(ahead.fetch, loops, sharing, number - first_tile),
                )

            row_tiles.each(loops, first_tile, last_tile, product)

        first_column = block * panels * width
        columns = arith.minimum(panels * width, n.extent - first_column)
        outputs = loops.allocate("outputs", (size, size, panels * width), "float32")
        with loops.loop("square", last - first) as square:
            image, own_top, own_left = corner(first + square)
            top, left = stepped_back(y, own_top), stepped_back(x, own_left)
            in_two_dimensions(
                loops,
                panels * width,
                span,
                partial(transform_outputs, size),
                lambda i, j, column: products[i * span + j, square * panels * width + column],
                lambda i, j, column, value: loops.store(outputs, (i, j, column), value),
                cpu.lanes,
            )
            is_direct = is_plain | _is_spoiled(loops, outputs, cpu)
            with loops.when(is_direct), loops.grid("again", (size, panels)) as (i, panel):
                multiply(
                    loops,
                    replace(tile, height=size, unroll=1),
                    [3, 3, c.extent],
                    lambda j, k: pixel(image, top, left, i + k[0], j + k[1], k[2]),
                    lambda k, column: packed[block, points + k[0] * 3 + k[1], panel, k[2], column],
                    lambda j, column, total: loops.store(outputs, (i, j, panel * width + column), total),
                )
            finished = replace_nodes(conv.stage.value, {form.product: outputs[y - top, x - left, n - first_column]})
            own = arith.minimum(size, y.extent - own_top), arith.minimum(size, x.extent - own_left)
            with loops.grid("i", own) as (i, j):
                with loops.loop("column", columns, "vectorized") as column:
                    at = {**image, y: own_top + i, x: own_left + j, n: first_column + column}
                    store(loops, replace(conv.stage, value=finished), at)


def _is_spoiled(loops: Loops, outputs: Buffer, cpu: CPU) -> Expr:
    """Whether a square's outputs are not all finite, or some pixel's are tiny beside the others' in every column."""
    size, _, columns = outputs.shape
    least, total = (loops.allocate(name, (cpu.lanes,), "float32") for name in ("least", "total"))
    with loops.loop("lane", cpu.lanes, "vectorized") as lane:
        loops.store(least, lane, math.inf)
        loops.store(total, lane, 0)
    with loops.loop("i", size) as i, loops.loop("j", size, "unrolled") as j:
        with loops.loop("lane", cpu.lanes, "vectorized") as lane:
            sizes = (apply("abs", outputs[i, j, first + lane]) for first in range(0, guess(columns), cpu.lanes))
            own = loops.let("size", reduce(Expr.__add__, sizes))
            loops.store(least, lane, select(own < least[lane], own, least[lane]))
            loops.store(total, lane, total[lane] + own)
    lane = Symbol(loops.names.fresh("lane"), 0, cpu.lanes)
    margin = least[lane] * (_WIDEST_RANGE * guess(size) ** 2) - total[lane]
    return ~(reduce_along(loops, Reduce("sum", (lane,), (margin + total[lane] * 0,)), cpu.lanes) >= 0)
