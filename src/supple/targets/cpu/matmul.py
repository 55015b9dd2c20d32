"""The schedule of contractions, in three layers: tasks for threads, blocks for caches, and tiles for registers.

A task is a block of rows by a few panels, a panel being the columns of one tile. It takes the sum a slice at a time:
the slice of one panel stays in the first-level cache while the rows stream past it from the second. The sums wait in
scratch memory, and the epilogue (whatever the stage does with them) runs over the finished block.

Constant weights are packed at compile time in the order in which tasks read them, and each tile prefetches a share of
the next panel. Any other right operand is packed as it is needed. Weights of a narrower type, scaled or not, stay so in
memory: a few rows widen them in registers, and more rows once for each panel. The order of the sum does not depend on
the number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.kernel.axes import merge_axes, merge_contiguous, split_axes, stride
from supple.kernel.evaluate import Array
from supple.kernel.expr import Buffer, Expr, Index, Load, Storage
from supple.kernel.loops import Loops
from supple.kernel.patterns import Contraction, operand_load
from supple.kernel.reduction import store
from supple.kernel.scalar import apply, as_expr, cast, const, select
from supple.kernel.stmt import Prefetch, Stage
from supple.kernel.walk import loads, replace_nodes, split_offset, substitute, symbols_in
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.packing import Packing, is_packable
from supple.targets.cpu.tile import LINE_BYTES, RowTiles, Tile, guess, multiply, prefetch_next_panel, task_index
from supple.targets.cpu.transpose import transpose


def _load(factor: Expr) -> Load:
    load = operand_load(factor)
    assert load is not None
    return load


def choose_form(stage: Stage, constants: Collection[Storage], cpu: CPU) -> tuple[Stage, bool] | None:
    """The stage with its axes split, and whether its factors should change sides; None if tiles would not pay."""
    stage = split_axes(stage)

    def time(swapped: bool) -> float:
        """About the cycles that the whole product takes."""
        form = Contraction.match(stage, swapped, scaled=True)
        if form is None or not form.columns:
            return math.inf
        rows, columns, depth = (guess(arith.product(x.extent for x in axes)) for axes in _groups(form)[1:])
        right, last = _load(form.right), form.columns[-1]
        is_packed = is_packable(form.right, form, constants)
        if form.scale is not None and not (is_packed and is_packable(form.scale, form, constants)):
            return math.inf
        if not is_packed and rows <= 2 and all(isinstance(axis.extent, int) for axis in form.rows):
            return math.inf
        packing = 0 if is_packed else 1 / cpu.lanes if stride(right.buffer, right.indices, last) == 1 else 0.5
        writing = 0 if stride(stage.buffer, stage.indices, last) == 1 else 0.5
        width = Tile.choose(cpu, form.product.dtype, rows, columns).width
        padded = -(-columns // width) * width
        return rows * padded * depth / (2 * cpu.lanes) + columns * depth * packing + rows * columns * writing

    swapped = min((False, True), key=time)
    return None if time(swapped) == math.inf else (stage, swapped)


def _groups(form: Contraction) -> list[tuple[Symbol, ...]]:
    return [form.batch, form.rows, form.columns, form.product.axes]


@dataclass(frozen=True)
class Blocking:
    """How a product is cut up. The first axis of the sum is cut into slices."""

    tile: Tile
    slice_depth: int
    panels: int  # in a task
    tiles: int  # of rows in a task, at most

    @staticmethod
    def choose(
        cpu: CPU, dtype: str, batch: Dim, rows: Dim, columns: Dim, depth: Sequence[Dim], is_packed: bool
    ) -> Blocking:
        tile, itemsize = Tile.choose(cpu, dtype, rows, columns), dtypes.itemsize(dtype)
        inner = guess(arith.product(depth[1:]))
        deepest = max(max(cpu.l1_bytes * 3 // 4 // (tile.width * itemsize), 256) // inner, 1)
        slices = -(-guess(depth[0]) // deepest)
        slice_depth = -(-guess(depth[0]) // slices) if isinstance(depth[0], int) else deepest
        if len(depth) == 1 and slices > 1:
            slice_depth = -(-slice_depth // tile.unroll) * tile.unroll
        most_tiles = max(cpu.l2_bytes // 2 // (slice_depth * inner * itemsize * tile.height), 1)
        most_tiles = min(most_tiles, 256 // tile.height)
        all_tiles, all_panels = -(-guess(rows) // tile.height), -(-guess(columns) // tile.width)

        def time(choice: tuple[int, int]) -> float:
            """In tiles, counting padding, operands fetched from afar, and cores that wait for the last task."""
            panels, tiles = choice
            row_blocks = -(-all_tiles // tiles)
            tasks, tiles = guess(batch) * row_blocks * -(-all_panels // panels), -(-all_tiles // row_blocks)
            fetching = (0.3 if is_packed else 1.5) * panels + (0.15 if slices > 1 or not is_packed else 0.01) * tiles
            return (panels * tiles + fetching) * (-(-tasks // cpu.cores) + 0.25 * (cpu.cores > 1))

        choices = [
            (panels, -(-most_tiles // parts)) for panels in (1, 2, 3, 4, 6, 8) for parts in (1, 2, 3, 4, 8, 16, 32)
        ]
        return Blocking(tile, slice_depth, *min(choices, key=time))


def schedule_contraction(
    loops: Loops, stage: Stage, swapped: bool, constants: Collection[Storage], cpu: CPU
) -> list[Packing]:
    """Writes the loops, and gives the packed constants that they read."""
    form = Contraction.match(stage, swapped, scaled=True)
    assert form is not None
    is_packed = is_packable(form.right, form, constants)
    left = _load(form.left)

    def distance(axis: Symbol) -> int:
        return abs(guess(stride(left.buffer, left.indices, axis) or 0, 1 << 30))

    # The sum walks the left operand in the order of its memory.
    ordered = replace(form.product, axes=tuple(sorted(form.product.axes, key=distance, reverse=True)))
    stage, axes = replace(stage, value=replace_nodes(stage.value, {form.product: ordered})), []
    for group, name in zip(_groups(form), ("batch", "m", "n"), strict=False):
        stage, axis = merge_axes(stage, group, name)
        axes.append(axis)
    stage = replace(stage, value=merge_contiguous(replace(stage, axes=())).value)
    form = Contraction.match(stage, swapped, scaled=True)
    assert form is not None
    schedule = _Schedule(loops, stage, form, axes, is_packed, cpu)
    schedule.write()
    return schedule.packings


class _Schedule:
    def __init__(
        self, loops: Loops, stage: Stage, form: Contraction, axes: list[Symbol], is_packed: bool, cpu: CPU
    ) -> None:
        self.loops, self.stage, self.form, self.cpu = loops, stage, form, cpu
        self.g, self.m, self.n = g, m, n = axes
        self.dtype = form.product.dtype
        self.depth = [axis.extent for axis in form.product.axes]
        self.blocking = blocking = Blocking.choose(cpu, self.dtype, g.extent, m.extent, n.extent, self.depth, is_packed)
        self.width, self.block_width = blocking.tile.width, blocking.tile.width * blocking.panels
        self.row_tiles = RowTiles(m.extent, blocking.tile)
        self.row_blocks = arith.ceildiv(self.row_tiles.count, blocking.tiles)
        self.column_blocks = arith.ceildiv(n.extent, self.block_width)
        self.slices = arith.maximum(arith.ceildiv(self.depth[0], blocking.slice_depth), 1)
        self.block_height = arith.minimum(blocking.tiles * blocking.tile.height, m.extent)
        self.panel_shape = (blocking.slice_depth, *self.depth[1:], self.width)
        self.factors = [form.right] if form.scale is None else [form.right, form.scale]
        self.packings = [self._packing(_load(factor)) for factor in self.factors] if is_packed else []

    def _packing(self, load: Load) -> Packing:
        first, *inner = self.form.product.axes
        # An inner axis that the load ignores, as a scale does within its group, is stored once.
        inner = [axis if axis in symbols_in(load) else Symbol(axis.name, 0, 1) for axis in inner]
        panel = (self.blocking.slice_depth, *(axis.extent for axis in inner), self.width)
        shape = (self.g.extent, self.column_blocks, self.slices, self.blocking.panels, *panel)
        packed = Buffer(self.loops.names.fresh(f"{load.buffer.name}_packed"), shape, load.dtype)
        return Packing(packed, load, (self.g, first, *inner, self.n), _arrange, partial(_locate, shape))

    def _packed(self, panel: Sequence[Dim], k: Sequence[Dim], column: Dim) -> list[Expr]:
        """The factors of the right operand, from their packed forms."""
        factors = []
        for buffer in (packing.buffer for packing in self.packings):
            step = (0 if size == 1 else at for at, size in zip(k, buffer.shape[len(panel) :], strict=False))
            factors.append(cast(buffer[*panel, *step, column], self.dtype))
        return factors

    def write(self) -> None:
        loops, counts = self.loops, (self.g.extent, self.row_blocks, self.column_blocks)
        sums = loops.allocate("sums", (self.block_height, self.block_width), self.dtype, "thread")
        with task_index(loops, counts) as (batch, row_block, column_block):
            first_tile, last_tile, first_row, last_row = self.row_tiles.block(loops, row_block, self.row_blocks)
            first_column = column_block * self.block_width
            columns = arith.minimum(self.block_width, self.n.extent - first_column)
            block = _Block(batch, first_tile, last_tile, first_row, last_row - first_row, column_block, columns, sums)
            with loops.loop("slice", self.slices) as at:
                self._slice(block, at)
            self._epilogue(block)

    def _slice(self, block: _Block, at: Dim) -> None:
        loops, form, width = self.loops, self.form, self.width
        first = at * self.blocking.slice_depth
        depth = [arith.minimum(self.blocking.slice_depth, self.depth[0] - first), *self.depth[1:]]

        def read(factor: Expr, k: Sequence[Dim], axis: Symbol, position: Dim) -> Expr:
            steps = dict(zip(form.product.axes, (first + k[0], *k[1:]), strict=True))
            return substitute(factor, {self.g: block.batch, axis: position, **steps})

        widened = None
        if self._copies_left():
            widened = loops.allocate("left", (self.block_height, *self.panel_shape[:-1]), self.dtype, "thread")
            with loops.grid("i", (block.rows, *depth[:-1])) as (row, *outer):
                with loops.loop("k", depth[-1], "vectorized") as k:
                    loops.store(widened, (row, *outer, k), read(form.left, (*outer, k), self.m, block.first_row + row))

        copies = None
        if not self.packings:
            copies = loops.allocate("right", (self.blocking.panels, *self.panel_shape), self.dtype, "thread")
            first_of_block = block.column_block * self.block_width
            self._pack(copies, depth, block.columns, lambda k, c: read(form.right, k, self.n, first_of_block + c))

        with loops.loop("panel", arith.ceildiv(block.columns, width)) as panel:
            first_column = block.column_block * self.block_width + panel * width
            place = (block.batch, block.column_block, at, panel)
            copy, slot, few = copies, panel, 0
            if self.packings and self.factors != [_load(form.right)]:
                slot, few = 0, self.blocking.tile.height // 2
                copy = loops.allocate("right", (1, *self.panel_shape), self.dtype, "thread")
                with loops.when(as_expr(block.rows) > few), loops.grid("k", depth) as ks:
                    with loops.loop("c", width, "vectorized") as column:
                        loops.store(copy, (0, *ks, column), reduce(Expr.__mul__, self._packed(place, ks, column)))

            def tile(number: Dim, first_row: Dim, shape: Tile) -> None:
                def left(row: Dim, k: Sequence[Dim]) -> Expr:
                    if widened is not None:
                        return widened[first_row - block.first_row + row, *k]
                    return read(form.left, k, self.m, first_row + row)

                is_direct = copy is None or shape.height <= few
                by_group = is_direct and form.scale is not None and form.product.axes[-1] not in symbols_in(form.scale)

                def right(k: Sequence[Dim], column: Dim) -> Expr:
                    if copy is not None and not is_direct:
                        return copy[slot, *k, column]
                    return reduce(Expr.__mul__, self._packed(place, k, column)[: 1 if by_group else None])

                def scale(group: Sequence[Dim], column: Dim) -> Expr:
                    return self._packed(place, (*group, 0), column)[1]

                def write(row: Dim, column: Dim, total: Expr) -> None:
                    where = (first_row - block.first_row + row, panel * width + column)
                    loops.store(block.sums, where, select(as_expr(at) > 0, block.sums[where] + total, total))

                with loops.when(as_expr(at) >= self.slices - 1):
                    self._prefetch_epilogue(block.batch, first_row, shape, first_column)
                if self.packings:
                    tiles, mine = self._sharing(block, number, shape)
                    lookahead = partial(prefetch_next_panel, loops, self.packings[0].buffer, place, tiles, mine)
                else:
                    lookahead = partial(self._prefetch_rows, lambda row, k: left(shape.height + row, k), depth)
                multiply(loops, shape, depth, left, right, write, lookahead, scale if by_group else None)

            self.row_tiles.each(loops, block.first_tile, block.last_tile, tile)

    def _copies_left(self) -> bool:
        """Whether to copy the left operand's block: to convert it only once, or because its rows lie so far apart
        that they all fall into the same sets of the caches."""
        if not isinstance(self.form.left, Load):
            return True
        step = stride(self.form.left.buffer, self.form.left.indices, self.m)
        is_aliased = isinstance(step, int) and step * dtypes.itemsize(self.dtype) % 4096 == 0 and step != 0
        return is_aliased and self.blocking.panels >= 6 and not self.packings

    def _sharing(self, block: _Block, number: Dim, shape: Tile) -> tuple[Dim, Dim]:
        """How many tiles share the prefetching of a panel, and which of them this is."""
        if isinstance(self.row_tiles.count, int) and isinstance(self.row_blocks, int):
            return self.row_tiles.count // self.row_blocks, number - block.first_tile
        if shape.height <= self.blocking.tile.height // 2:  # so short a tile is all but alone
            return 1, 0
        return block.last_tile - block.first_tile, number - block.first_tile

    def _prefetch_rows(
        self, following: Callable[[Dim, Sequence[Dim]], Expr], depth: Sequence[Dim], step: Dim, steps: int
    ) -> None:
        """Fetches the left operand of the next tile: where nothing is packed ahead, that may be the weights."""
        load, rows = _load(self.form.left), 1 << (self.blocking.tile.height - 1).bit_length()
        per_line = LINE_BYTES // dtypes.itemsize(load.dtype)
        if (
            len(depth) == 1
            and not self._copies_left()
            and stride(load.buffer, load.indices, self.form.product.axes[0]) == 1
        ):
            count = max(rows * steps // per_line, 1)
            for number in (step // steps * count + extra for extra in range(count)):
                access = _load(following(number % rows, [number // rows * per_line]))
                assert isinstance(access.buffer, Buffer)
                self.loops.emit(Prefetch(access.buffer, Index(split_offset(access.buffer, access.indices)[0])))

    def _prefetch_epilogue(self, batch: Dim, first_row: Dim, tile: Tile, first_column: Dim) -> None:
        """Fetches what the epilogue will touch for one tile, while that tile is being summed."""
        stage = self.stage
        rest = replace_nodes(stage.value, {self.form.product: const(0, self.dtype)})
        for access in (Load(stage.buffer, stage.indices), *loads(rest)):
            buffer, (offset, by_data) = access.buffer, split_offset(access.buffer, access.indices)
            if by_data == Index(0) and arith.stride_in(offset, self.n) == 1 and self.m in arith.symbols(offset):
                assert isinstance(buffer, Buffer)
                with self.loops.loop("r", tile.height, "unrolled") as row:
                    first = arith.substitute(offset, {self.g: batch, self.m: first_row + row, self.n: first_column})
                    for line in range(0, tile.width, LINE_BYTES // dtypes.itemsize(buffer.dtype)):
                        self.loops.emit(Prefetch(buffer, Index(first + line)))

    def _pack(
        self, panels: Buffer, depth: Sequence[Dim], columns: Dim, read: Callable[[Sequence[Dim], Dim], Expr]
    ) -> None:
        """Copies `columns` of the right operand into `panels`, and zeroes the rest of the last one."""
        loops, right, width = self.loops, _load(self.form.right), self.width
        count = arith.ceildiv(columns, width)
        with loops.when(as_expr(columns % width) > 0), loops.grid("k", depth) as k:
            with loops.loop("c", width, "vectorized") as column:
                loops.store(panels, (count - 1, *k, column), 0)
        if stride(right.buffer, right.indices, self.form.product.axes[-1]) == 1:
            with loops.grid("k", (count, *depth[:-1])) as (panel, *outer):
                transpose(
                    loops,
                    self.cpu,
                    arith.minimum(width, columns - panel * width),
                    depth[-1],
                    lambda column, k: read((*outer, k), panel * width + column),
                    lambda column, k, value: loops.store(panels, (panel, *outer, k, column), value),
                )
            return
        with loops.grid("k", depth) as k:
            for first, whole, valid in (0, columns // width, width), (columns // width, 1, columns % width):
                with loops.loop("panel", whole) as step, loops.loop("c", valid, "vectorized") as column:
                    loops.store(panels, (first + step, *k, column), read(k, (first + step) * width + column))

    def _epilogue(self, block: _Block) -> None:
        loops, stage = self.loops, self.stage
        first_column = block.column_block * self.block_width

        def finish(row: Dim, column: Dim, total: Expr) -> None:
            at = {self.g: block.batch, self.m: block.first_row + row, self.n: first_column + column}
            result = loops.let("sum", total)
            store(loops, replace(stage, value=replace_nodes(stage.value, {self.form.product: result})), at)

        if stride(stage.buffer, stage.indices, self.n) not in (1, None) and self.m.extent != 1:
            transpose(loops, self.cpu, block.rows, block.columns, lambda *at: block.sums[at], finish)
            return
        with loops.loop("i", block.rows) as row, loops.loop("j", block.columns, "vectorized") as column:
            finish(row, column, block.sums[row, column])


def _arrange(values: Array, packed: Array) -> None:
    """From (batch, *sum, column) to (batch, column block, slice, panel, *sum within the slice, column)."""
    blocked = np.moveaxis(packed, (1, 3), (-3, -2))
    batch, _, steps, *inner, _, panels, width = blocked.shape

    def runs(extent: int, size: int) -> list[tuple[slice, slice, int]]:
        """The whole pieces, and the last if it is short: which they are, what they hold, and how many."""
        whole = extent // size
        last = [(slice(whole, None), slice(whole * size, None), 1)] * (extent % size > 0)
        return [(slice(whole), slice(whole * size), whole), *last]

    for slices, ks, depth in runs(values.shape[1], steps):
        for blocks, columns, count in runs(values.shape[-1], panels * width):
            part, shape = values[:, ks, ..., columns], (batch, depth * steps, *inner, count * panels * width)
            if part.shape != shape:
                part, short = np.zeros_like(part, shape=shape), part
                part[tuple(map(slice, short.shape))] = short
            blocked[:, slices, ..., blocks, :, :] = part.reshape(batch, depth, steps, *inner, count, panels, width)


def _locate(shape: Sequence[Dim], point: Sequence[Expr]) -> tuple[Expr, ...]:
    """Where `_arrange` puts one element."""
    (batch, step, *inner, column), (panels, steps), width = point, shape[3:5], shape[-1]
    panel, lane = apply("floordiv", column, width), apply("floormod", column, width)
    outer = apply("floordiv", panel, panels), apply("floordiv", step, steps), apply("floormod", panel, panels)
    return batch, *outer, apply("floormod", step, steps), *inner, lane


@dataclass(frozen=True)
class _Block:
    """The part of the result that one task computes."""

    batch: Dim
    first_tile: Dim
    last_tile: Dim
    first_row: Dim
    rows: Dim
    column_block: Dim
    columns: Dim
    sums: Buffer
