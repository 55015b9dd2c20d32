"""Winograd's algorithm for 3x3 convolutions with constant weights.

A square of `size` by `size` outputs needs `(size + 2)**2` products for each pair of channels rather than `9 * size**2`.
Inputs and weights are evaluated as polynomials at a few points, the values are multiplied (a matrix product over the
channels for each point), and the outputs are interpolated. The weights are transformed at compile time, the inputs in a
first parallel loop, and the outputs by the task that made them, together with the epilogue.

The points come in pairs of opposite sign, so the transforms share their even and odd halves. They lie near 1 in
magnitude, which keeps the error within about ten times that of the direct sum.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from supple import arith
from supple.arith import Dim, Symbol
from supple.kernel.axes import split_axes, stride
from supple.kernel.evaluate import Array
from supple.kernel.expr import Buffer, Expr, Load, Storage
from supple.kernel.loops import Loops
from supple.kernel.patterns import Contraction
from supple.kernel.reduction import store
from supple.kernel.scalar import fma
from supple.kernel.stmt import Stage
from supple.kernel.walk import replace_nodes, substitute
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.packing import Packing, is_packable
from supple.targets.cpu.tile import RowTiles, Tile, guess, multiply, named, prefetch_panel, task_index

_POINTS = {2: (1.0,), 4: (0.625, 1.5)}  # with their opposites, 0 and infinity
_WEIGHT_CYCLES = 0.8  # to stream one weight from memory, on each core
_TRANSFORM_CYCLES = 6  # for one vector of transformed values, on the way in or out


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

    @staticmethod
    def match(stage: Stage, constants: Collection[Storage], cpu: CPU) -> Winograd | None:
        """The stage as a convolution, if the algorithm applies and should save time."""
        stage = split_axes(stage)
        forms = (Contraction.match(stage, swapped) for swapped in (False, True))
        form = next((x for x in forms if x and is_packable(x.right, x, constants)), None)
        if form is None or form.batch or len(form.columns) != 1 or len(form.rows) < 2 or len(form.product.axes) != 3:
            return None
        data, (n,), (y, x), (c, dy, dx) = form.left, form.columns, form.rows[-2:], form.product.axes
        if not isinstance(data, Load) or not isinstance(form.right, Load) or data.dtype != "float32":
            return None
        step = partial(stride, data.buffer, data.indices)
        slides = all(
            tap.extent == 3 and step(tap) is not None and step(tap) == step(at) for tap, at in ((dy, y), (dx, x))
        )
        if not slides or step(c) != 1:
            return None
        images, pair = guess(arith.product(axis.extent for axis in form.rows[:-2]), 1), guess(c.extent * n.extent)

        def cycles(products: int, rows: int, transformed: int) -> float:
            multiplying = max(rows / (2 * cpu.lanes), _WEIGHT_CYCLES) + 0.3 * min(
                rows / (2 * cpu.lanes), _WEIGHT_CYCLES
            )
            return products * (pair * multiplying + rows * transformed * _TRANSFORM_CYCLES / cpu.lanes)

        def cycles_at(size: int) -> float:
            squares = images * -(-guess(y.extent) // size) * -(-guess(x.extent) // size)
            return cycles((size + 2) ** 2, squares, guess(c.extent + n.extent))

        size = min(_POINTS, key=cycles_at)
        pays = cycles_at(size) < 0.85 * cycles(9, images * guess(y.extent) * guess(x.extent), 0)
        return Winograd(stage, form, y, x, dy, dx, c, size) if pays else None


@cache
def _matrices(size: int) -> tuple[Array, Array]:
    """The transforms of the inputs and of the weights. Row 0 is for the point 0, and the last for infinity."""
    points = [0.0, *(sign * point for point in _POINTS[size] for sign in (1, -1))]
    others = [np.polynomial.polynomial.polyfromroots([q for q in points if q != p]) for p in points]
    inputs = np.array([*(np.append(row, 0) for row in others), np.polynomial.polynomial.polyfromroots(points)])
    weights = [
        p ** np.arange(3) / np.polynomial.polynomial.polyval(p, row) for p, row in zip(points, others, strict=True)
    ]
    return inputs.round(12), np.array([*weights, [0, 0, 1]])


def _combination(coefficients: Sequence[float], values: Sequence[Expr]) -> Expr:
    terms = sorted(((c, v) for c, v in zip(coefficients, values, strict=True) if c), key=lambda term: term[0] != 1)
    total = terms[0][1] * float(terms[0][0])
    for coefficient, value in terms[1:]:
        total = total + value if coefficient == 1 else fma(value, float(coefficient), total)
    return total


def _transform_inputs(size: int, values: Sequence[Expr]) -> list[Expr]:
    matrix = _matrices(size)[0]
    result = [_combination(matrix[0], values)]
    for row in matrix[1:-1:2]:  # the row for the opposite point differs in the signs of its odd entries
        even, odd = (_combination(row[parity::2], values[parity::2]) for parity in (0, 1))
        result += [even + odd, even - odd]
    return [*result, _combination(matrix[-1], values)]


def _transform_outputs(size: int, values: Sequence[Expr]) -> list[Expr]:
    pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
    return [
        _combination(
            [power == 0, *(point**power for point in _POINTS[size]), power == size - 1],
            [values[0], *(a - b if power % 2 else a + b for a, b in pairs), values[-1]],
        )
        for power in range(size)
    ]


def _in_two_dimensions(
    loops: Loops,
    count: Dim,
    span: int,
    transform: Callable[[Sequence[Expr]], list[Expr]],
    read: Callable[[Dim, Dim, Dim], Expr],
    write: Callable[[Dim, Dim, Dim, Expr], None],
    lanes: int,
) -> None:
    """Transforms the columns and then the rows of a square, for each of `count` channels."""
    results = len(transform([read(0, 0, 0)] * span))
    with loops.loop("vector", arith.ceildiv(count, lanes)) as vector:
        half, valid = (
            loops.allocate("half", (results, span, lanes), "float32"),
            arith.minimum(lanes, count - vector * lanes),
        )
        with loops.loop("j", span) as j, loops.loop("lane", valid, "vectorized") as lane:
            column = [loops.let("value", read(i, j, vector * lanes + lane)) for i in range(span)]
            for at, value in enumerate(transform(column)):
                loops.store(half, (at, j, lane), value)
        with loops.loop("i", results) as i, loops.loop("lane", valid, "vectorized") as lane:
            for at, value in enumerate(transform([loops.let("value", half[i, j, lane]) for j in range(span)])):
                write(i, at, vector * lanes + lane, value)


def _arrange(size: int, weights: Array, packed: Array) -> None:
    """From (dy, dx, channel, column) to (column block, point, panel, channel, column)."""
    blocks, points, panels, channels, width = packed.shape
    matrix = _matrices(size)[1]
    if missing := blocks * panels * width - weights.shape[-1]:
        weights = np.pad(weights, [(0, 0)] * 3 + [(0, missing)])
    taps = weights.reshape(3, 3, channels, blocks, panels, width).transpose(3, 0, 1, 4, 2, 5).reshape(blocks, 9, -1)
    with np.errstate(all="ignore"):
        np.matmul(np.kron(matrix, matrix).astype(np.float32), taps, out=packed.reshape(blocks, points, -1))


def schedule_winograd(loops: Loops, conv: Winograd, cpu: CPU) -> Packing:
    """Writes the loops, and gives the transformed weights that they read."""
    form, y, x, c, size, span = conv.form, conv.y, conv.x, conv.c, conv.size, conv.size + 2
    (n,), images = form.columns, form.rows[:-2]
    grid = (*(axis.extent for axis in images), arith.ceildiv(y.extent, size), arith.ceildiv(x.extent, size))
    squares, points = arith.product(grid), span * span
    tile = Tile.choose(cpu, "float32", squares, n.extent)
    row_tiles, width = RowTiles(squares, tile), tile.width
    all_panels, all_tiles = -(-guess(n.extent) // width), -(-guess(squares) // tile.height)
    panels = 2 if all_panels % 2 == 0 and all_panels * -(-all_tiles // 4) >= 16 * cpu.cores else 1
    tiles = max(min(cpu.l2_bytes // 4 // (points * tile.height * panels * width * 4), all_tiles), 1)
    counts = (arith.ceildiv(row_tiles.count, tiles), all_panels // panels)

    sharing = all_tiles // -(-all_tiles // tiles)
    packed_shape = (all_panels // panels, points, panels, guess(c.extent), width)
    packed = Buffer(loops.names.fresh("weights"), packed_shape, "float32")
    # Each plane is an odd number of cache lines long, or the planes would compete for the same few sets.
    inputs = loops.allocate("inputs", (points, arith.round_up(squares * c.extent, 32) + 16), "float32", "global")
    products = loops.allocate("products", (points, tiles * tile.height * panels * width + 16), "float32", "thread")

    def corner(square: Dim) -> tuple[dict[Symbol, Dim], Dim, Dim]:
        *image, row, column = (
            named(loops, "at", at, stop) for at, stop in zip(arith.unravel(square, grid), grid, strict=True)
        )
        return dict(zip(images, image, strict=True)), row * size, column * size

    with loops.loop("square", squares, "parallel") as square:
        image, top, left = corner(square)

        def read(i: Dim, j: Dim, channel: Dim) -> Expr:
            # A square that hangs over the edge repeats it. Only outputs that are dropped depend on that.
            row, column = arith.minimum(top + i, y.extent + 1), arith.minimum(left + j, x.extent + 1)
            return substitute(form.left, {**image, y: row, x: column, conv.dy: 0, conv.dx: 0, c: channel})

        def write(i: Dim, j: Dim, channel: Dim, value: Expr) -> None:
            loops.store(inputs, (i * span + j, square * c.extent + channel), value)

        _in_two_dimensions(loops, c.extent, span, partial(_transform_inputs, size), read, write, cpu.lanes)

    with task_index(loops, counts) as (row_block, block):
        first_tile, last_tile, first, last = row_tiles.block(loops, row_block, counts[0])
        with loops.grid("point", (points, panels)) as (point, panel):
            panel_size = guess(c.extent) * width
            following = (arith.ravel((block, point, panel), packed_shape[:3]) + 1) * panel_size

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
                    partial(prefetch_panel, loops, packed, following, panel_size, sharing, number - first_tile),
                )

            row_tiles.each(loops, first_tile, last_tile, product)

        first_column = block * panels * width
        columns = arith.minimum(panels * width, n.extent - first_column)
        outputs = loops.allocate("outputs", (size, size, panels * width), "float32")
        with loops.loop("square", last - first) as square:
            image, top, left = corner(first + square)
            _in_two_dimensions(
                loops,
                panels * width,
                span,
                partial(_transform_outputs, size),
                lambda i, j, column: products[i * span + j, square * panels * width + column],
                lambda i, j, column, value: loops.store(outputs, (i, j, column), value),
                cpu.lanes,
            )
            finished = replace_nodes(conv.stage.value, {form.product: outputs[y - top, x - left, n - first_column]})
            with loops.grid("i", (arith.minimum(size, y.extent - top), arith.minimum(size, x.extent - left))) as (i, j):
                with loops.loop("column", columns, "vectorized") as column:
                    at = {**image, y: top + i, x: left + j, n: first_column + column}
                    store(loops, replace(conv.stage, value=finished), at)

    assert isinstance(form.right, Load)
    return Packing(packed, form.right, (conv.dy, conv.dx, c, n), partial(_arrange, size))
