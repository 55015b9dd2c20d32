"""An operand of a product, seen as a matrix, and tiles of it in shared memory.

Several axes merge into each of the matrix's two, which is all that turns a convolution into a matrix product. A tile
is laid out as its source is, so that neighbouring threads copy neighbouring elements. Past the edges it holds zeros.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from supple import dtypes
from supple.arith import Dim, Symbol
from supple.kernel.expr import Buffer, Cast, Expr
from supple.kernel.loops import Loops
from supple.kernel.operands import Operand
from supple.kernel.scalar import cast, if_then_else
from supple.kernel.walk import substitute
from supple.targets.gpu.dialects import VECTOR_BYTES
from supple.targets.gpu.grid import below, in_turns, point, size_of
from supple.targets.gpu.machine import GPU


@dataclass(frozen=True)
class Matrix:
    """`operand` over two groups of axes. A product sums over the `depth`."""

    operand: Operand
    across: Sequence[Symbol]
    depth: Sequence[Symbol]

    @property
    def narrow(self) -> Expr:
        """Its value before that is widened."""
        value = self.operand.value
        return value.value if isinstance(value, Cast) and not value.bitwise else value

    def element(self, at: dict[Symbol, Dim], dtype: str) -> Expr:
        return substitute(self.narrow if dtype == self.narrow.dtype else self.operand.value, at)

    @property
    def is_depth_first(self) -> bool:
        """Whether memory is read in order along the depth, rather than across."""
        return not self.across or self.operand.stride(self.across[-1]) != 1


def core_types(gpu: GPU, *operands: Matrix) -> tuple[str, ...] | None:
    """The types that the operands are widened from, if tensor cores multiply those."""
    types, wide = tuple(x.narrow.dtype for x in operands), {x.operand.value.dtype for x in operands}
    are_halves = wide == {"float32"} and len(set(types)) == 1 and dtypes.is_half(types[0])
    are_bytes = wide == {"int32"} and all(map(dtypes.is_integer, types))
    return types if (are_halves or are_bytes) and set(types).issubset(gpu.cores.types) else None


def tile_bytes(across: int, depth: int, dtype: str) -> int:
    """At most, whichever way the tile lies."""
    return (across * depth + max(across, depth)) * dtypes.itemsize(dtype) + VECTOR_BYTES


@dataclass(frozen=True)
class Tile:
    """Each line has one more element, which spreads a column over all banks."""

    matrix: Matrix
    buffer: Buffer

    @staticmethod
    def allocate(loops: Loops, name: str, matrix: Matrix, across: int, depth: int, dtype: str) -> Tile:
        lines, length = (across, depth) if matrix.is_depth_first else (depth, across)
        return Tile(matrix, loops.allocate(name, (lines, length + 1), dtype, "shared"))

    def __getitem__(self, index: tuple[Dim, Dim]) -> Expr:
        """The element at a position across and a depth."""
        return self.buffer[index if self.matrix.is_depth_first else index[::-1]]

    def fill(self, loops: Loops, at: dict[Symbol, Dim], start: tuple[Dim, Dim], thread: Dim, threads: int) -> None:
        """Copies the part of the matrix that begins at `start`. `at` gives the axes that are not the matrix's."""
        matrix, dtype, order = self.matrix, self.buffer.dtype, 1 if self.matrix.is_depth_first else -1
        (slow, fast), (first_line, first) = (matrix.across, matrix.depth)[::order], start[::order]
        lines, length = self.buffer.shape[0], self.buffer.shape[1] - 1
        with in_turns(loops, lines * length, thread, threads, "unrolled") as item:
            line, offset = item // length, item % length
            is_inside = below(first_line + line, size_of(slow)) & below(first + offset, size_of(fast))
            element = matrix.element(at | point(slow, first_line + line) | point(fast, first + offset), dtype)
            loops.store(self.buffer, (line, offset), if_then_else(is_inside, cast(element, dtype), 0))
