"""The schedule of contractions, in three layers: tasks for threads, blocks for caches, and tiles for registers.

A task is a block of rows by a few panels, a panel being the columns of one tile. It takes the sum a slice at a time:
the slice of one panel stays in the first-level cache while the rows stream past it from the second. The sums wait in
scratch memory, and the epilogue (whatever the stage does with them) runs over the finished block. A short sum is one
slice, and a cheap epilogue then takes it straight from the registers.

Each tile prefetches a share of the next slice of packed weights. Narrow weights are decoded once for each slice of a
panel, and a right operand that is no constant is packed as it is needed. The order of the sum does not depend on the
number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.kernel.axes import merge_axes, merge_contiguous, split_axes, stride, strides
from supple.kernel.constants import Constants
from supple.kernel.cost import is_cheap
from supple.kernel.expr import Buffer, Expr, Index, Load, Reduce, Var
from supple.kernel.loops import Loops
from supple.kernel.operands import Operand, in_memory_order
from supple.kernel.patterns import Contraction, Declined
from supple.kernel.scalar import apply, as_expr, const, select
from supple.kernel.stmt import Stage
from supple.kernel.walk import loads, reductions, replace_nodes, split_offset, substitute, symbols_in
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.nests import LINE_BYTES, guess, prefetch, prefetch_row, task_index
from supple.targets.cpu.products.long_sums import split_sum
from supple.targets.cpu.products.matvec import schedule_few_rows
from supple.targets.cpu.products.micro import multiply_add_of
from supple.targets.cpu.products.product import Product, is_packable
from supple.targets.cpu.products.tile import Lookahead, RowTiles, Tile, multiply
from supple.targets.cpu.rows import schedule_reduction
from supple.targets.cpu.transpose import transpose

_FEW_ROWS = 4  # with more, arithmetic takes longer than reading the weights
_MOST_PASSES = 4
_ROWS_AHEAD = 8
_CROWDING_STEP = 128  # elements
_LONGEST_WHOLE_SUM = 800  # steps. Up to here, reading a panel from the second-level cache costs less than slices do
_LEAST_REUSE = 16  # of each element, from which a sum that misses the tile is worth a word

_Places = Callable[[Sequence[Dim]], Sequence[Dim]]


def schedule_contraction(loops: Loops, stage: Stage, constants: Constants, cpu: CPU) -> bool | Declined:
    if not reductions(stage.value):
        return False
    stage = split_axes(stage)
    forms = {swapped: form for swapped in (False, True) if (form := Contraction.match(stage, swapped))}
    if not forms:
        return _reuses_its_terms(stage) and Declined(
            "its terms are no product of two arrays, each of which may be looked up by rows, decoded and scaled"
        )
    cycles = {swapped: _cycles(stage, form, constants, cpu) for swapped, form in forms.items()}
    if min(cycles.values()) == math.inf:
        return False  # each weight is used once or twice, so a plain sum reads memory as fast as it can be read
    swapped = min(cycles, key=cycles.__getitem__)
    split = split_sum(loops, stage, forms[swapped], is_packable(forms[swapped], constants), cpu)
    _write(Product(loops, split[0] if split else stage, swapped, constants, cpu), cpu)
    return not split or schedule_reduction(loops, split[1], constants, cpu)


def _write(product: Product, cpu: CPU) -> None:
    loops, rows = product.loops, product.m.extent
    few = min(product.tile.height, _FEW_ROWS) if product.packed and not product.has_many_rows else 0
    for count in range(1, few + 1):
        if not arith.prove_ne(rows, count):
            with loops.when(apply("eq", rows, count)):
                schedule_few_rows(product, count, cpu)
    if few == _FEW_ROWS and _is_widened(product.form.right, product.micro.right):
        if not arith.prove_le(rows, few) and not arith.prove_lt(_MOST_PASSES * few, rows):
            with loops.when((as_expr(rows) > few) & (as_expr(rows) <= _MOST_PASSES * few)):
                schedule_few_rows(product, few, cpu, arith.ceildiv(rows, few))
        few *= _MOST_PASSES
    if not arith.prove_le(rows, few):
        with loops.when(as_expr(rows) > few if few else as_expr(True)):
            _Schedule(product, few + 1, cpu).write()


def _reuses_its_terms(stage: Stage) -> bool:
    """Whether it is a sum that reads several arrays, and every element of each many times, as a product does."""
    match reductions(stage.value):
        case [Reduce("sum", axes, (term,))] if len(read := [x for x in loads(term) if symbols_in(x) >= set(axes)]) > 1:
            ignored = (arith.product(axis.extent for axis in stage.axes if axis not in symbols_in(x)) for x in read)
            return all(guess(count) >= _LEAST_REUSE for count in ignored)
    return False


def _cycles(stage: Stage, form: Contraction, constants: Constants, cpu: CPU) -> float:
    """About what the whole product takes with its operands on these sides, or infinity if tiles would not pay."""
    if not form.columns:
        return math.inf
    rows, columns, depth = (
        guess(arith.product(x.extent for x in axes)) for axes in (form.rows, form.columns, form.product.axes)
    )
    last, is_packed = form.columns[-1], is_packable(form, constants)
    if not is_packed and rows <= 2 and all(isinstance(axis.extent, int) for axis in form.rows):
        return math.inf
    merged, column = merge_axes(replace(stage, value=form.right.codes), form.columns, "n")
    turning = 3 if None in strides(merged.value, column) else 0.5  # a gather that divides for each lane is slow
    packing = 0 if is_packed else 1 / cpu.lanes if form.right.stride(last) == 1 else turning
    writing = 0 if stride(stage.buffer, stage.indices, last) == 1 else 0.5
    width = Tile.choose(cpu, multiply_add_of(cpu, form.product.dtype), rows, columns).width
    padded = -(-columns // width) * width
    return rows * padded * depth / (2 * cpu.lanes) + columns * depth * packing + rows * columns * writing


@dataclass(frozen=True)
class Blocking:
    """How a product is cut up. The first axis of the sum is cut into slices."""

    slice_depth: int
    panels: int  # in a task
    tiles: int  # of rows in a task, at most

    @staticmethod
    def choose(
        cpu: CPU, tile: Tile, batch: Dim, rows: Dim, columns: Dim, depth: Sequence[Dim], is_packed: bool
    ) -> Blocking:
        itemsize = dtypes.itemsize(tile.micro.sums)
        inner = guess(arith.product(depth[1:]))
        deepest = max(max(cpu.l1_bytes * 3 // 4 // (tile.width * itemsize), 256) // inner, 1)
        if is_packed and arith.prove_le(arith.product(depth), _LONGEST_WHOLE_SUM):
            deepest = guess(depth[0])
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
        return Blocking(slice_depth, *min(choices, key=time))


class _Schedule:
    def __init__(self, product: Product, fewest_rows: int, cpu: CPU) -> None:
        self.product, self.loops, self.form, self.cpu = product, product.loops, product.form, cpu
        g, m, n, depth, tile = product.g, product.m, product.n, product.depth, product.tile
        self.blocking = blocking = Blocking.choose(cpu, tile, g.extent, m.extent, n.extent, depth, bool(product.packed))
        self.width, self.block_width = tile.width, tile.width * blocking.panels
        self.row_tiles = RowTiles(m.extent, tile, fewest_rows, product.has_many_rows)
        self.row_blocks = arith.ceildiv(self.row_tiles.count, blocking.tiles)
        self.column_blocks = arith.ceildiv(n.extent, self.block_width)
        self.slices = arith.maximum(arith.ceildiv(depth[0], blocking.slice_depth), 1)
        tallest = blocking.tiles * tile.height
        self.block_height = tallest if product.has_many_rows else arith.minimum(tallest, m.extent)
        self.panel_shape = (blocking.slice_depth, *depth[1:], self.width)
        self.finishes_tiles = self._finishes_tiles()

    def _finishes_tiles(self) -> bool:
        """Whether a tile goes from registers to the result. After a short sum, a second pass would take as long."""
        product, stage = self.product, self.product.stage
        is_whole = self.slices == 1 and product.n.extent % self.width == 0 and not product.has_many_rows
        epilogue = replace_nodes(stage.value, {self.form.product: Var("sum", product.dtype)})
        is_plain = {stride(stage.buffer, stage.indices, product.n), *strides(epilogue, product.n)} == {1}
        return is_whole and is_plain and is_cheap(epilogue)

    def write(self) -> None:
        loops, product = self.loops, self.product
        sums = loops.allocate("sums", (self.block_height, self.block_width), product.dtype, "thread")
        with task_index(loops, (product.g.extent, self.row_blocks, self.column_blocks)) as (batch, down, across):
            first_tile, last_tile, first_row, last_row = self.row_tiles.block(loops, down, self.row_blocks)
            columns = arith.minimum(self.block_width, product.n.extent - across * self.block_width)
            block = _Block(
                batch,
                product.table(batch),
                first_tile,
                last_tile,
                first_row,
                last_row - first_row,
                across,
                columns,
                sums,
            )
            with loops.loop("slice", self.slices) as at:
                self._slice(block, at)
            if self.finishes_tiles:
                loops.note("finished in registers")
            else:
                self._epilogue(block)

    def _slice(self, block: _Block, at: Dim) -> None:
        loops, product, width, batch = self.loops, self.product, self.width, block.batch
        first = at * self.blocking.slice_depth
        depth = [arith.minimum(self.blocking.slice_depth, product.depth[0] - first), *product.depth[1:]]
        # Axes that only a decoding needs are one axis for the tile.
        is_one_run, is_copied = len(depth) > 1 and self._is_one_run(), self._copies_left()
        steps = [arith.product(depth)] if is_one_run or (is_copied and not product.packed) else depth

        def whole(k: Sequence[Dim]) -> tuple[Dim, ...]:
            return first + k[0], *k[1:]

        def parted(k: Sequence[Dim]) -> Sequence[Dim]:
            return k if len(k) == len(depth) else arith.unravel(k[0], [self.blocking.slice_depth, *depth[1:]])

        def read_left(row: Dim, k: Sequence[Dim]) -> Expr:
            return product.left(batch, self._inside(row), whole(parted(k)))

        if is_copied:
            read_left = self._copy_left(block, steps if is_one_run else depth, parted, whole)  # type: ignore[assignment]

        copies = None
        if not product.packed:
            copies = loops.allocate("right", (self.blocking.panels, *self.panel_shape), product.dtype, "thread")
            self._pack(copies, depth, block, whole)

        panels = arith.ceildiv(block.columns, width)
        with loops.loop("panel", panels) as panel:
            number = block.column_block * self.blocking.panels + panel

            def packed(k: Sequence[Dim], column: Dim) -> Expr:
                return product.from_panel((batch, block.table, number), whole(k), column)

            copy, slot = copies, panel
            if product.packed and not _is_as_stored(self.form.right, product.micro.right):
                copy, slot = loops.allocate("right", (1, *self.panel_shape), product.dtype, "thread"), 0
                for place in product.each_step(depth):
                    with loops.loop("c", width, "vectorized") as column:
                        loops.store(copy, (0, *place, column), packed(place, column))
            following = self._following(block.table, number, panel, panels, at) if product.packed else 0

            def tile(position: Dim, first_row: Dim, shape: Tile) -> None:
                def right(k: Sequence[Dim], column: Dim) -> Expr:
                    return packed(parted(k), column) if copy is None else copy[slot, *parted(k), column]

                def write(row: Dim, column: Dim, total: Expr) -> None:
                    where = (first_row - block.first_row + row, panel * width + column)
                    if self.finishes_tiles:
                        product.finish(batch, first_row + row, number * width + column, total)
                    else:
                        loops.store(block.sums, where, select(as_expr(at) > 0, block.sums[where] + total, total))

                with loops.when(as_expr(at) >= self.slices - 1):
                    self._prefetch_epilogue(batch, first_row, shape, number * width)
                if product.packed:
                    counts = (guess(arith.product(x)) for x in (self._packed_slice, self.panel_shape[:-1]))
                    ahead = Lookahead(product.codes, following, *counts)
                    lookahead = partial(ahead.fetch, loops, self._sharing(block), position - block.first_tile)
                else:
                    lookahead = partial(self._prefetch_rows, batch, first_row + shape.height, first)
                multiply(loops, shape, steps, lambda row, k: read_left(first_row + row, k), right, write, lookahead)

            self.row_tiles.each(loops, block.first_tile, block.last_tile, tile)

    def _copy_left(
        self, block: _Block, steps: Sequence[Dim], parted: _Places, whole: _Places
    ) -> Callable[[Dim, Sequence[Dim]], Expr]:
        """Copies a slice of the block's rows, in the order of their memory. Gives the way to read the copy."""
        loops, product, depth = self.loops, self.product, self.panel_shape[:-1]
        if self._has_rows_last():
            loops.note("transposed operand copied")
            copy = loops.allocate("left", (*depth, arith.round_up(self.block_height, 32) + 16), product.dtype, "thread")
            with loops.grid("k", steps) as k, loops.loop("i", block.rows, "vectorized") as row:
                loops.store(copy, (*parted(k), row), product.left(block.batch, block.first_row + row, whole(parted(k))))
            return lambda row, k: copy[*parted(k), row - block.first_row]
        copy = loops.allocate("left", (self.block_height, *depth), product.dtype, "thread")
        with loops.grid("i", (block.rows, *steps[:-1])) as (row, *outer):
            with loops.loop("k", steps[-1], "vectorized") as step:
                place = parted((*outer, step))
                loops.store(copy, (row, *place), product.left(block.batch, block.first_row + row, whole(place)))
        return lambda row, k: copy[row - block.first_row, *parted(k)]

    def _has_rows_last(self) -> bool:
        """Whether the left operand lies transposed, as it does in the gradient of a weight."""
        left = self.form.left
        return left.stride(self.product.m) == 1 and not left.lookups and left.stride(self.form.product.axes[-1]) != 1

    def _inside(self, row: Dim) -> Dim:
        return arith.minimum(row, self.product.m.extent - 1) if self.row_tiles.whole else row

    def _is_one_run(self) -> bool:
        """Whether the left operand's axes of the sum merge into one."""
        alone = Reduce("sum", self.form.product.axes, (self.form.left.value,))
        (merged,) = reductions(merge_contiguous(replace(self.product.stage, axes=(), value=alone)).value)
        return len(merged.axes) == 1

    @property
    def _packed_slice(self) -> tuple[Dim, ...]:
        return self.blocking.slice_depth, *self.product.codes.shape[3:]

    def _following(self, table: Dim, number: Dim, panel: Dim, panels: Dim, at: Dim) -> Dim:
        """Where the packed weights start that are read after slice `at` of a task's `panel`, the `number`th of all."""
        shape = self.product.codes.shape
        whole, part = arith.product(shape[2:]), arith.product(self._packed_slice)
        start = (table * shape[1] + number) * whole
        if self.slices == 1:
            return start + whole
        after_last = select(as_expr(at + 1) < self.slices, start - panel * whole + (at + 1) * part, start + whole)
        return self.loops.let_index(
            "following", select(as_expr(panel + 1) < panels, start + whole + at * part, after_last)
        )

    def _copies_left(self) -> bool:
        """Whether to copy the left operand's block: to convert it only once, or because its rows or steps lie so
        far apart that they all fall into the same sets of the caches."""
        left, micro = self.form.left, self.product.micro
        if not _is_as_stored(left, micro.left) or left.lookups:
            return True
        if micro.depth > 1 and left.stride(self.form.product.axes[-1]) != 1:
            return True
        if self._has_rows_last():
            return guess(left.stride(self.form.product.axes[-1]) or 1, 1) % _CROWDING_STEP == 0
        step = left.stride(self.product.m)
        is_aliased = isinstance(step, int) and step * dtypes.itemsize(micro.left) % 4096 == 0 and step != 0
        return is_aliased and self.blocking.panels >= 6 and not self.product.packed

    def _sharing(self, block: _Block) -> Dim:
        """How many tiles share the prefetching of a panel."""
        if isinstance(self.row_tiles.count, int) and isinstance(self.row_blocks, int):
            return self.row_tiles.count // self.row_blocks
        return block.last_tile - block.first_tile

    def _prefetch_rows(self, batch: Dim, first_row: Dim, first_step: Dim, step: Dim, steps: int) -> None:
        """Fetches the left operand of the next tile: where nothing is packed ahead, that may be the weights."""
        product, left, (k, *others) = self.product, self.form.left, self.form.product.axes
        rows, per_line = 1 << (product.tile.height - 1).bit_length(), LINE_BYTES // dtypes.itemsize(product.dtype)
        if not others and not self._copies_left() and left.stride(k) == 1:
            count = max(rows * steps // per_line, 1)
            for number in (step // steps * count + extra for extra in range(count)):
                term = (first_step + number // rows * per_line) * product.micro.depth
                prefetch(
                    self.loops,
                    substitute(left.codes, {product.g: batch, product.m: first_row + number % rows, k: term}),
                )

    def _prefetch_epilogue(self, batch: Dim, first_row: Dim, tile: Tile, first_column: Dim) -> None:
        """Fetches what the epilogue will touch for one tile, while that tile is being summed."""
        stage, g, m, n = self.product.stage, self.product.g, self.product.m, self.product.n
        rest, column = (
            replace_nodes(stage.value, {self.form.product: const(0, self.product.dtype)}),
            Symbol("column", 0, tile.width),
        )
        for access in (Load(stage.buffer, stage.indices), *loads(rest)):
            offset, by_data = split_offset(access.buffer, access.indices)
            if by_data == Index(0) and arith.stride_in(offset, n) == 1 and m in arith.symbols(offset):
                with self.loops.loop("r", tile.height, "unrolled") as row:
                    at = {g: batch, m: first_row + row, n: first_column + column}
                    prefetch_row(self.loops, access.buffer[arith.substitute(offset, at)], column)

    def _pack(self, panels: Buffer, depth: Sequence[Dim], block: _Block, whole: _Places) -> None:
        """Copies a block's columns of the right operand into `panels`, and zeroes the rest of the last one."""
        loops, product, right, width, columns = self.loops, self.product, self.form.right, self.width, block.columns
        first_column = block.column_block * self.block_width

        def read(k: Sequence[Dim], column: Dim) -> Expr:
            return product.right(block.batch, whole(k), first_column + column)

        count = arith.ceildiv(columns, width)
        with loops.when(as_expr(columns % width) > 0), loops.grid("k", depth) as k:
            with loops.loop("c", width, "vectorized") as column:
                loops.store(panels, (count - 1, *k, column), 0)
        is_turned = bool(turned := self._consecutive_axes(-1))  # as the taps of a transposed convolution are
        if run := turned or self._consecutive_axes(1):
            others, sizes = [at for at in range(len(depth)) if at not in run], [depth[at] for at in run]
            with loops.grid("k", (count, *(depth[at] for at in others))) as (panel, *outer):

                def point(offset: Dim) -> list[Dim]:
                    within = arith.unravel(arith.product(sizes) - 1 - offset if is_turned else offset, sizes)
                    places = zip((*others, *run), (*outer, *within), strict=True)
                    return [position for _, position in sorted(places)]

                transpose(
                    loops,
                    self.cpu,
                    arith.minimum(width, columns - panel * width),
                    arith.product(sizes),
                    lambda column, k: read(point(k), panel * width + column),
                    lambda column, k, value: loops.store(panels, (panel, *point(k), column), value),
                )
            return
        with loops.grid("k", depth) as k:
            if right.stride(product.n) == 1 and symbols_in(*right.lookups).isdisjoint(self.form.product.axes):
                # Rows this short do not make a stream.
                (*outer, inner), across = whole(k), Symbol("column", 0, columns)
                at = {product.g: block.batch, product.n: first_column + across}
                for term in range(product.micro.depth):
                    ahead = (*outer, (inner + _ROWS_AHEAD) * product.micro.depth + term)
                    row = substitute(right.codes, at | dict(zip(self.form.product.axes, ahead, strict=True)))
                    prefetch_row(loops, row, across)
            for first, full, valid in (0, columns // width, width), (columns // width, 1, columns % width):
                with loops.loop("panel", full) as step, loops.loop("c", valid, "vectorized") as column:
                    loops.store(panels, (first + step, *k, column), read(k, (first + step) * width + column))

    def _consecutive_axes(self, direction: int) -> list[int]:
        """The axes of the sum, by position and outermost first, that together walk a slice of the right operand."""
        right, axes = self.form.right, self.form.product.axes
        run: list[int] = []
        for axis in reversed(in_memory_order(right, axes)):
            span = arith.product(axes[at].extent for at in run)
            if right.stride(axis) != direction * span or (0 in run and self.slices != 1):
                break
            run.insert(0, axes.index(axis))
        return run

    def _epilogue(self, block: _Block) -> None:
        loops, product, stage = self.loops, self.product, self.product.stage

        def finish(row: Dim, column: Dim, total: Expr) -> None:
            product.finish(block.batch, block.first_row + row, block.column_block * self.block_width + column, total)

        if stride(stage.buffer, stage.indices, product.n) not in (1, None) and product.m.extent != 1:
            transpose(
                loops, self.cpu, block.rows, block.columns, lambda *at: block.sums[at], finish, write_in_order=True
            )
            return
        with loops.loop("i", block.rows) as row, loops.loop("j", block.columns, "vectorized") as column:
            finish(row, column, block.sums[row, column])


def _is_widened(operand: Operand, dtype: str) -> bool:
    return not operand.is_decoded and operand.codes.dtype != dtype


def _is_as_stored(operand: Operand, dtype: str) -> bool:
    return not operand.is_decoded and operand.codes.dtype == dtype


@dataclass(frozen=True)
class _Block:
    """The part of the result that one task computes."""

    batch: Dim
    table: Dim
    first_tile: Dim
    last_tile: Dim
    first_row: Dim
    rows: Dim
    column_block: Dim
    columns: Dim
    sums: Buffer
