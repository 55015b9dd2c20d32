"""The register tile, the innermost part of every matrix product.

A tile of `height` rows and `width` columns lives in vector registers. Each step of the sum loads one row of the right
operand as vectors, and multiplies it by one element of the left operand for each row of the tile. So the right operand
must be consecutive along its columns, while the left may have any layout.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce

from supple import arith, dtypes
from supple.arith import Dim
from supple.kernel.expr import Buffer, Expr, Index, Load
from supple.kernel.loops import Loops
from supple.kernel.scalar import apply, as_expr, multiply_add
from supple.kernel.stmt import Prefetch
from supple.kernel.walk import split_offset
from supple.targets.cpu.machine import CPU

LINE_BYTES = 64
_TALLEST = 8  # the ways of a first-level cache: rows a power of two apart all fall into one set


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
def tile_elements(loops: Loops, height: int, width: int) -> Iterator[tuple[Dim, Dim]]:
    with loops.loop("r", height, "unrolled") as row, loops.loop("c", width, "vectorized") as column:
        yield row, column


@dataclass(frozen=True)
class Tile:
    dtype: str
    height: int
    width: int
    unroll: int  # steps of the sum in one turn of its loop
    chains: int = 1  # copies of the tile that take those steps in turn, so that a short tile does not wait on its sums

    @staticmethod
    def choose(cpu: CPU, dtype: str, rows: Dim, columns: Dim) -> Tile:
        """The tile that should take the least time, counting the columns that pad the last one."""
        lanes = min(cpu.lanes, cpu.lanes * 4 // dtypes.itemsize(dtype))

        def shaped(vectors: int) -> Tile:
            # Registers hold the tile, a row of the right operand, an element of the left, and without FMA the products.
            height = min((cpu.registers - vectors - (1 if cpu.has_fma else 6)) // vectors, _TALLEST)
            return Tile(dtype, height, vectors * lanes, 4 if height * vectors <= 12 else 2)

        def time(tile: Tile) -> float:
            height, vectors = min(tile.height, guess(rows)), tile.width // lanes
            # Two multiplications and two loads start in a cycle, and a sum is ready after four. Loads are not free.
            step = max(height * vectors / 2, (height + vectors) / 2, 4) + (height + vectors) / 16
            return step / height * -(-guess(columns, 192) // tile.width)

        return min(map(shaped, (2, 3, 4, 1) if cpu.registers > 16 else (2, 1)), key=time)


@dataclass(frozen=True)
class RowTiles:
    """Cuts `rows` into tiles whose heights differ by at most one, so that no short tile waits on its own sums."""

    rows: Dim
    tile: Tile
    fewest: int = 1  # rows, if there are any

    @property
    def count(self) -> Dim:
        return arith.ceildiv(self.rows, self.tile.height)

    def start(self, tile: Dim) -> Dim:
        return 0 if self.count == 0 else tile * self.rows // self.count

    def block(self, loops: Loops, number: Dim, blocks: Dim) -> tuple[Dim, Dim, Dim, Dim]:
        """Where one of `blocks` equal runs of tiles starts and ends, in tiles and then in rows."""
        first, last = (named(loops, "tile", self.count * (number + end) // arith.maximum(blocks, 1)) for end in (0, 1))
        return first, last, named(loops, "row", self.start(first)), named(loops, "row", self.start(last))

    def shapes(self) -> list[Tile]:
        """The tiles that may occur. Those of middling height, which are rare, are unrolled less."""
        shortest = min(self.fewest, (self.tile.height + 1) // 2)
        heights = [x for x in range(self.tile.height, shortest - 1, -1) if not arith.prove_lt(self.rows, x)]
        if isinstance(self.rows, int) and isinstance(self.count, int):
            heights = [height for height in heights if abs(height * self.count - self.rows) < self.count]
        tallest, unroll = self.tile.height, self.tile.unroll
        return [
            replace(self.tile, height=height, unroll=8, chains=4 // height)
            if height <= 2 and tallest >= 4
            else replace(self.tile, height=height, unroll=max(unroll >> rank, 1))
            for rank, height in enumerate(heights)
        ]

    def each(self, loops: Loops, first: Dim, last: Dim, body: Callable[[Dim, Dim, Tile], None]) -> None:
        """Calls `body(number, first row, tile)` inside a loop over the tiles from `first` up to `last`."""
        shapes = self.shapes()
        with loops.loop("tile", last - first) as step:
            row = named(loops, "row", self.start(first + step))
            height = as_expr(self.start(first + step + 1) - row)
            for shape in shapes:
                with loops.when(apply("eq", height, shape.height) if len(shapes) > 1 else as_expr(True)):
                    body(first + step, row, shape)


def prefetch(loops: Loops, load: Load) -> None:
    assert isinstance(load.buffer, Buffer)
    loops.emit(Prefetch(load.buffer, Index(split_offset(load.buffer, load.indices)[0])))


def prefetch_panel(
    loops: Loops, packed: Buffer, start: Dim, size: int, tiles: Dim, tile: Dim, step: Dim, steps: int
) -> None:
    """Between them, `tiles` fetch `size` elements of a packed constant from `start` on. This is one turn's share."""
    width, per_line = guess(packed.shape[-1]), LINE_BYTES // dtypes.itemsize(packed.dtype)
    if tiles == 1:  # memory is the limit, and it serves two streams faster than one
        for offset in range(0, -(-width * steps // 2), per_line):
            for half in (0, size // 2):
                loops.emit(Prefetch(packed, Index(start + half + step * (width // 2) + offset)))
        return
    per_step = named(loops, "share", arith.ceildiv(width, tiles))
    for offset in range(0, guess(per_step, width // 2) * steps, per_line):
        loops.emit(Prefetch(packed, Index(start + (tile * (size // width) + step) * per_step + offset)))


def multiply(
    loops: Loops,
    tile: Tile,
    depth: Sequence[Dim],
    left: Callable[[Dim, Sequence[Dim]], Expr],
    right: Callable[[Sequence[Dim], Dim], Expr],
    write: Callable[[Dim, Dim, Expr], None],
    each_turn: Callable[[Dim, int], None] | None = None,
) -> None:
    """Calls `write(row, column, total)` with the sum of `left(row, k) * right(k, column)` over the extents `depth`.

    `each_turn` is told the first step and the number of steps of each turn of the loop, and may prefetch.
    """
    sums = loops.allocate("tile", (tile.chains, tile.height, tile.width), tile.dtype)
    *outer_depth, inner = depth

    def step(k: Sequence[Dim], chain: Dim) -> None:
        factors = loops.allocate("factors", (tile.width,), tile.dtype)
        with loops.loop("c", tile.width, "vectorized") as column:
            loops.store(factors, column, right(k, column))
        with tile_elements(loops, tile.height, tile.width) as (row, column):
            at = chain, row, column
            loops.store(sums, at, multiply_add(left(row, k), factors[column], sums[at]))

    with loops.loop("chain", tile.chains, "unrolled") as chain, tile_elements(loops, tile.height, tile.width) as at:
        loops.store(sums, (chain, *at), 0)
    with loops.grid("k", outer_depth) as outer:
        group = inner if isinstance(inner, int) and 0 < inner < 2 * tile.unroll else tile.unroll
        with loops.loop("k", inner // group) as turn:
            if each_turn:
                each_turn(arith.ravel((*outer, turn * group), depth), group)
            with loops.loop("u", group, "unrolled") as within:
                step((*outer, turn * group + within), within % tile.chains)
        with loops.loop("k", inner % group) as rest:
            step((*outer, inner // group * group + rest), 0)
    with tile_elements(loops, tile.height, tile.width) as at:
        parts: list[Expr] = [sums[chain, *at] for chain in range(tile.chains)]
        write(*at, reduce(Expr.__add__, parts))
