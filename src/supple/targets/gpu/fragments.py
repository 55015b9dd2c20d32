"""Operands of tensor cores: tiles in shared memory, and the fragments of them that the threads of a warp hold.

A tile is lines of chunks of 16 bytes. Each line is turned by some chunks, so that the eight chunks which a warp reads
together, one from each of eight lines, lie in different banks. A length that is no power of two is made odd instead.

Of a result, each group of 4 threads holds two rows, 8 apart. Its members take turns at pairs of neighbouring columns.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from supple import dtypes
from supple.arith import Dim, Symbol
from supple.kernel.expr import Buffer, Expr, Index
from supple.kernel.loops import Loops
from supple.kernel.scalar import if_then_else
from supple.kernel.stmt import TileLoad, TileProduct
from supple.targets.gpu.dialects import VECTOR_BYTES
from supple.targets.gpu.grid import below, in_turns, point, size_of
from supple.targets.gpu.machine import WARP
from supple.targets.gpu.tiles import Matrix

ROWS, COLUMNS = 16, 8
DEPTH_BYTES = 32
GROUP = 4
RESULTS = ROWS * COLUMNS // WARP
_BANK_CHUNKS = 8

Fragment = tuple[Expr, ...]


def result_place(thread: Dim, slot: Dim) -> tuple[Dim, Dim]:
    """The row and column of one of a thread's `RESULTS`. Two results side by side lie as a left operand does."""
    return thread % WARP // GROUP + slot // 2 * 8, thread % GROUP * 2 + slot % 2


def depth_of(dtype: str) -> int:
    """That of one product."""
    return DEPTH_BYTES // dtypes.itemsize(dtype)


def _layout(matrix: Matrix, across: int, depth: int, dtype: str) -> tuple[bool, int, int, int]:
    """Whether lines run along the depth, how many there are, and their chunks in use and in all."""
    is_depth_first = matrix.is_depth_first or not dtypes.is_half(dtype)  # only halves can be transposed on loading
    lines, length = (across, depth) if is_depth_first else (depth, across)
    chunks = length * dtypes.itemsize(dtype) // VECTOR_BYTES
    return is_depth_first, lines, chunks, chunks if chunks.bit_count() == 1 else chunks | 1


def staged_bytes(matrix: Matrix, across: int, depth: int, dtype: str) -> int:
    _, lines, _, chunks = _layout(matrix, across, depth, dtype)
    return lines * chunks * VECTOR_BYTES


@dataclass(frozen=True)
class Staged:
    """Some slots, each of which holds a tile of `matrix`."""

    loops: Loops
    thread: Dim
    matrix: Matrix
    buffer: Buffer
    is_depth_first: bool
    chunks: int

    @staticmethod
    def allocate(
        loops: Loops, name: str, thread: Dim, matrix: Matrix, shape: tuple[int, int, int], dtype: str
    ) -> Staged:
        """`shape` is the slots, and a tile's size across and its depth."""
        is_depth_first, lines, chunks, room = _layout(matrix, *shape[1:], dtype)
        buffer = loops.allocate(name, (shape[0], lines, room, VECTOR_BYTES // dtypes.itemsize(dtype)), dtype, "shared")
        return Staged(loops, thread, matrix, buffer, is_depth_first, chunks)

    def _turned(self, line: Dim, chunk: Dim) -> Dim:
        if self.chunks.bit_count() != 1:
            return chunk
        return (chunk + line % _BANK_CHUNKS // max(_BANK_CHUNKS // self.chunks, 1)) % self.chunks

    def fill(
        self, slot: Dim, at: dict[Symbol, Dim], start: tuple[Dim, Dim], threads: int,
        source_line: Callable[[Dim], Dim] = lambda line: line,
    ) -> None:  # fmt: skip
        """Copies the tile that begins at `start`, with zeros past the edges. `at` gives the other axes."""
        loops, matrix, order = self.loops, self.matrix, 1 if self.is_depth_first else -1
        (slow, fast), (first_line, first) = (matrix.across, matrix.depth)[::order], start[::order]
        _, lines, _, lanes = self.buffer.shape
        with in_turns(loops, lines * self.chunks, self.thread, threads, "unrolled") as item:
            line, chunk = item // self.chunks, item % self.chunks
            position, offset = first_line + source_line(line), first + chunk * lanes
            with loops.loop("lane", lanes, "vectorized") as lane:
                last = offset if size_of(fast) % lanes == 0 else offset + lane
                is_inside = below(position, size_of(slow)) & below(last, size_of(fast))
                element = matrix.element(at | point(slow, position) | point(fast, offset + lane), self.buffer.dtype)
                loops.store(
                    self.buffer, (slot, line, self._turned(line, chunk), lane), if_then_else(is_inside, element, 0)
                )

    def _load(self, slot: Dim, first: Dim, step: Dim, second_across: Dim, second_half: Dim) -> Fragment:
        """Four matrices of 8 by 8 halves. Eight threads name each, and the last two arguments say which that is."""
        across, half, row, lanes = (
            first + second_across * 8,
            step * 2 + second_half,
            self.thread % 8,
            self.buffer.shape[3],
        )
        line, chunk = (across + row, half) if self.is_depth_first else (half * 8 + row, across // 8)
        held = self.loops.allocate("fragment", (lanes,), self.buffer.dtype)
        source = self.buffer[slot, line, self._turned(line, chunk), 0]
        self.loops.emit(TileLoad(held, Index(0), source, not self.is_depth_first))
        return tuple(held[at] for at in range(VECTOR_BYTES // dtypes.itemsize(held.dtype)))

    def left(self, slot: Dim, top: Dim, step: Dim) -> Fragment:
        """`ROWS` rows, for product number `step` along the depth."""
        return self._load(slot, top, step, self.thread // 8 % 2, self.thread // 16 % 2)

    def right(self, slot: Dim, first: Dim, count: int, step: Dim) -> list[Fragment]:
        """An even `count` of fragments of `COLUMNS` columns."""
        pairs = (
            self._load(slot, first + at * COLUMNS, step, self.thread // 16 % 2, self.thread // 8 % 2)
            for at in range(0, count, 2)
        )
        return [half for pair in pairs for half in (pair[: len(pair) // 2], pair[len(pair) // 2 :])]


def multiply(loops: Loops, sums: Buffer, first: Dim, left: Fragment, rights: list[Fragment]) -> None:
    """Adds the products to the results from number `first` on."""
    for at, right in enumerate(rights):
        loops.emit(TileProduct(sums, Index((first + at) * RESULTS), left, right))
