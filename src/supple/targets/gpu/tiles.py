"""An operand of a product, seen as a matrix, and tiles of it in shared memory.

Several axes merge into each of the matrix's two, which is all that turns a convolution into a matrix product. A tile
is laid out as its source is, so that neighbouring threads copy neighbouring elements. Past the edges it holds zeros.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from supple import dtypes
from supple.arith import Dim, Symbol
from supple.kernel.expr import Buffer, Expr
from supple.kernel.loops import Loops
from supple.kernel.operands import Operand
from supple.kernel.scalar import cast, if_then_else
from supple.kernel.walk import substitute
from supple.targets.gpu.dialects import VECTOR_BYTES
from supple.targets.gpu.grid import below, in_turns, point, size_of


@dataclass(frozen=True)
class Matrix:
    """`operand` over two groups of axes. A product sums over the `depth`."""

    operand: Operand
    across: Sequence[Symbol]
    depth: Sequence[Symbol]

    @property
    def stored_dtype(self) -> str:
        return self.operand.value.dtype if self.operand.is_decoded else self.operand.codes.dtype

    @property
    def is_depth_first(self) -> bool:
        """Whether memory is read in order along the depth, rather than across."""
        return not self.across or self.operand.stride(self.across[-1]) != 1


def half_type(*operands: Matrix) -> str | None:
    """The half type that all operands are widened from, which makes their product one for tensor cores."""
    first = operands[0].stored_dtype
    is_uniform = all(x.stored_dtype == first and x.operand.value.dtype == "float32" for x in operands)
    return first if is_uniform and dtypes.is_half(first) else None


def tile_bytes(across: int, depth: int, dtype: str) -> int:
    """At most, whichever way the tile lies."""
    return (across * depth + max(across, depth) * _padding(dtype)) * dtypes.itemsize(dtype) + VECTOR_BYTES


def _padding(dtype: str) -> int:
    """Elements after each line, which spread a column over all banks. Lines of halves stay aligned for vectors."""
    return VECTOR_BYTES // 2 if dtypes.is_half(dtype) else 1


@dataclass(frozen=True)
class Tile:
    matrix: Matrix
    buffer: Buffer

    @staticmethod
    def allocate(loops: Loops, name: str, matrix: Matrix, across: int, depth: int, dtype: str) -> Tile:
        lines, length = (across, depth) if matrix.is_depth_first else (depth, across)
        return Tile(matrix, loops.allocate(name, (lines, length + _padding(dtype)), dtype, "shared"))

    def __getitem__(self, index: tuple[Dim, Dim]) -> Expr:
        """The element at a position across and a depth."""
        return self.buffer[index if self.matrix.is_depth_first else index[::-1]]

    def fill(self, loops: Loops, at: dict[Symbol, Dim], start: tuple[Dim, Dim], thread: Dim, threads: int) -> None:
        """Copies the part of the matrix that begins at `start`. `at` gives the axes that are not the matrix's."""
        matrix, dtype, order = self.matrix, self.buffer.dtype, 1 if self.matrix.is_depth_first else -1
        (slow, fast), (first_line, first) = (matrix.across, matrix.depth)[::order], start[::order]
        lines, length = self.buffer.shape[0], self.buffer.shape[1] - _padding(dtype)
        lanes = VECTOR_BYTES // 2
        if not (dtypes.is_half(dtype) and fast and fast[-1].extent % lanes == 0) or matrix.operand.lookups:
            lanes = 1
        source = matrix.operand.value if dtype == matrix.operand.value.dtype else matrix.operand.codes
        with in_turns(loops, lines * length // lanes, thread, threads, "unrolled") as item:
            line, offset = item // (length // lanes), item % (length // lanes) * lanes
            is_inside = below(first_line + line, size_of(slow)) & below(first + offset, size_of(fast))
            with loops.loop("lane", lanes, "vectorized") as lane:
                element = substitute(source, at | point(slow, first_line + line) | point(fast, first + offset + lane))
                loops.store(self.buffer, (line, offset + lane), if_then_else(is_inside, cast(element, dtype), 0))
