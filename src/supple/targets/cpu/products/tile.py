"""The register tile, the innermost part of every matrix product.

A tile of `height` rows and `width` columns lives in vector registers. Each step of the sum loads one row of the right
operand as vectors, and multiplies it by one word of the left operand for each row of the tile. So the right operand
must be consecutive along its columns, while the left may have any layout.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from supple import arith, dtypes
from supple.arith import Dim
from supple.kernel.expr import Buffer, Expr, Index
from supple.kernel.loops import Loops
from supple.kernel.scalar import apply, as_expr
from supple.kernel.stmt import Prefetch
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.nests import LINE_BYTES, guess, named, tile_elements
from supple.targets.cpu.products.micro import MicroKernel

_TALLEST = 8  # the ways of a first-level cache: rows a power of two apart all fall into one set


@dataclass(frozen=True)
class Tile:
    micro: MicroKernel
    height: int
    width: int
    unroll: int  # steps of the sum in one turn of its loop
    chains: int = 1  # copies of the tile that take those steps in turn, so that a short tile does not wait on its sums

    @staticmethod
    def choose(cpu: CPU, micro: MicroKernel, rows: Dim, columns: Dim) -> Tile:
        """The tile that should take the least time, counting the columns that pad the last one."""
        lanes = min(cpu.lanes, cpu.lanes * 4 // dtypes.itemsize(micro.sums))

        def shaped(vectors: int) -> Tile:
            # Registers hold the tile, a row of the right operand and a word of the left.
            height = min((cpu.registers - vectors - 1 - micro.spare_registers) // vectors, _TALLEST)
            unroll = 1 if micro.spare_registers and micro.depth > 1 else 4 if height * vectors <= 12 else 2
            return Tile(micro, height, vectors * lanes, micro.run.steps if micro.run else unroll)

        def time(tile: Tile) -> float:
            height, vectors = min(tile.height, guess(rows)), tile.width // lanes
            # Two multiplications and two loads start in a cycle, and a sum is ready after four. Loads are not free.
            step = max(height * vectors / 2, (height + vectors) / 2, 4) + (height + vectors) / 16
            return step / height * -(-guess(columns, 192) // tile.width)

        # With 16 registers three vectors are no faster than two, unless they save padding a narrow result.
        has_three = isinstance(columns, int) and columns // lanes in (3, 9) and not micro.spare_registers
        return min(map(shaped, (2, 3, 4, 1) if cpu.registers > 16 else (2, 1, *[3] * has_three)), key=time)


@dataclass(frozen=True)
class RowTiles:
    """Cuts `rows` into tiles whose heights differ by at most one, so that no short tile waits on its own sums.

    Each height that may occur has its own code. So where the rows are many, all tiles are `whole`, and the last one
    reaches past the end.
    """

    rows: Dim
    tile: Tile
    fewest: int = 1  # rows, if there are any
    whole: bool = False

    @property
    def count(self) -> Dim:
        return arith.ceildiv(self.rows, self.tile.height)

    def start(self, tile: Dim) -> Dim:
        if self.whole:
            return arith.minimum(tile * self.tile.height, self.rows)
        return 0 if self.count == 0 else tile * self.rows // self.count

    def block(self, loops: Loops, number: Dim, blocks: Dim) -> tuple[Dim, Dim, Dim, Dim]:
        """Where one of `blocks` equal runs of tiles starts and ends, in tiles and then in rows."""
        first, last = (named(loops, "tile", self.count * (number + end) // arith.maximum(blocks, 1)) for end in (0, 1))
        return first, last, named(loops, "row", self.start(first)), named(loops, "row", self.start(last))

    def shapes(self) -> list[Tile]:
        """The tiles that may occur. Those of middling height, which are rare, are unrolled less."""
        if self.whole:
            return [self.tile]
        shortest = min(self.fewest, (self.tile.height + 1) // 2)
        heights = [x for x in range(self.tile.height, shortest - 1, -1) if not arith.prove_lt(self.rows, x)]
        if isinstance(self.rows, int) and isinstance(self.count, int):
            heights = [height for height in heights if abs(height * self.count - self.rows) < self.count]
        tallest, unroll = self.tile.height, self.tile.unroll
        if self.tile.micro.run:
            return [replace(self.tile, height=height) for height in heights]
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


@dataclass(frozen=True)
class Lookahead:
    """The `size` elements of a packed constant, from `start` on, that the next `steps` of a sum will read."""

    packed: Buffer
    start: Dim
    size: int
    steps: int

    def fetch(self, loops: Loops, tiles: Dim, tile: Dim, step: Dim, steps: int) -> None:
        """Between them, `tiles` fetch it all. This is one tile's share for `steps` steps, from `step` on."""
        row, per_line = -(-self.size // self.steps), LINE_BYTES // dtypes.itemsize(self.packed.dtype)
        if tiles == 1:  # memory is the limit, and it serves two streams faster than one
            for offset in range(0, -(-row * steps // 2), per_line):
                for half in (0, self.size // 2):
                    loops.emit(Prefetch(self.packed, Index(self.start + half + step * -(-row // 2) + offset)))
            return
        share = named(loops, "share", arith.ceildiv(row, tiles))
        for offset in range(0, guess(share, -(-row // 2)) * steps, per_line):
            loops.emit(Prefetch(self.packed, Index(self.start + (tile * self.steps + step) * share + offset)))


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
    micro, (*outer_depth, inner) = tile.micro, depth
    run = micro.run if micro.run and micro.run.steps > 1 else None
    # With runs, the registers hold the narrow sums.
    sums = loops.allocate("tile", (tile.chains, tile.height, tile.width), micro.sums, "thread" if run else "local")

    def clear(buffer: Buffer) -> Buffer:
        with loops.loop("chain", tile.chains, "unrolled") as chain, tile_elements(loops, tile.height, tile.width) as at:
            loops.store(buffer, (chain, *at), 0)
        return buffer

    def step(into: Buffer, k: Sequence[Dim], chain: Dim) -> None:
        factors = loops.allocate("factors", (tile.width,), micro.sums)
        with loops.loop("c", tile.width, "vectorized") as column:
            loops.store(factors, column, right(k, column))
        with tile_elements(loops, tile.height, tile.width) as (row, column):
            at = chain, row, column
            loops.store(into, at, (run or micro).step(left(row, k), factors[column], into[at]))

    clear(sums)
    with loops.grid("k", outer_depth) as outer:
        group = inner if isinstance(inner, int) and 0 < inner < 2 * tile.unroll else tile.unroll
        with loops.loop("k", inner // group) as turn:
            if each_turn:
                each_turn(arith.ravel((*outer, turn * group), depth), group)
            running = clear(loops.allocate("halves", sums.shape, micro.sums)) if run else sums
            with loops.loop("u", group, "unrolled") as within:
                step(running, (*outer, turn * group + within), within % tile.chains)
            if run:
                with tile_elements(loops, tile.height, tile.width) as at:
                    loops.store(sums, (0, *at), run.flush(running[0, *at], sums[0, *at]))
        with loops.loop("k", 0 if run else inner % group) as rest:  # runs divide the sum
            step(sums, (*outer, inner // group * group + rest), 0)
    with tile_elements(loops, tile.height, tile.width) as at:
        parts: list[Expr] = [sums[chain, *at] for chain in range(tile.chains)]
        write(*at, reduce(Expr.__add__, parts))
