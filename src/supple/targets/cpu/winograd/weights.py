"""The transformed weights of a convolution: made at compile time from constants, and otherwise in each call.

They lie as (column block, plane, panel, channel, column). The planes are the points, and then the plain taps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from supple import arith
from supple.arith import Dim, Symbol
from supple.kernel.evaluate import Array
from supple.kernel.expr import Buffer, Expr, Reduce
from supple.kernel.loops import Loops
from supple.kernel.operands import Operand
from supple.kernel.reduction import reduce_along
from supple.kernel.scalar import apply, cast
from supple.kernel.walk import substitute
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.nests import guess, task_index
from supple.targets.cpu.transpose import transpose
from supple.targets.cpu.winograd.transforms import by_matrix, in_two_dimensions, matrices

_PLAIN_BITS = 12  # which leave half of a float32 to the inputs and the sum
_PLAIN_VALUES = 16
_SAMPLE = 4096  # weights
_CHANNELS_IN_A_TASK = 8


def _arrange_plain(weights: Array, packed: Array) -> None:
    """From (dy, dx, channel, column) to (column block, tap, panel, channel, column)."""
    blocks, taps, panels, channels, width = packed.shape
    if missing := blocks * panels * width - weights.shape[-1]:
        weights = np.pad(weights, [(0, 0)] * 3 + [(0, missing)])
    by_tap = packed.reshape(blocks, 3, taps // 3, panels, channels, width)
    by_tap[...] = weights.reshape(3, 3, channels, blocks, panels, width).transpose(3, 0, 1, 4, 2, 5)


def arrange(size: int, weights: Array, packed: Array) -> None:
    """In each column block, the transformed weights by point, and after them the plain ones by tap."""
    blocks, matrix = len(packed), matrices(size)[1]
    planes, points = packed.reshape(blocks, packed.shape[1], -1), len(matrix) ** 2
    _arrange_plain(weights, packed[:, points:])
    with np.errstate(all="ignore"):
        np.matmul(np.kron(matrix, matrix).astype(np.float32), planes[:, points:], out=planes[:, :points])


def are_plain(weights: Array) -> bool:
    """Whether they are small multiples of one power of two, or take only a few values. A sample tells."""
    channels, columns = (max(size // math.isqrt(_SAMPLE // 9), 1) for size in weights.shape[2:])
    sample = weights[:, :, ::channels, ::columns]
    with np.errstate(all="ignore"):
        steps = np.ldexp(sample, _PLAIN_BITS - np.frexp(np.abs(sample).max())[1])
    return bool((steps == np.rint(steps)).all() or len(np.unique(sample)) <= _PLAIN_VALUES)


def transform_in_call(
    loops: Loops, weights: Operand, axes: Sequence[Symbol], size: int, packed: Buffer, cpu: CPU
) -> None:
    """Fills `packed`. The `axes` are the two of the taps, the channels and the columns."""
    (dy, dx, c, n), (blocks, _, panels, _, width), span = axes, packed.shape, size + 2
    with task_index(loops, (blocks, panels, arith.ceildiv(c.extent, _CHANNELS_IN_A_TASK))) as (block, panel, part):
        first, start = part * _CHANNELS_IN_A_TASK, (block * panels + panel) * width
        channels, columns = arith.minimum(_CHANNELS_IN_A_TASK, c.extent - first), arith.minimum(width, n.extent - start)

        def read(column: Dim, at: Dim) -> Expr:
            return substitute(weights.value, {n: start + column, c: first + at // 9, dy: at // 3 % 3, dx: at % 3})

        def write(column: Dim, at: Dim, value: Expr | int) -> None:
            loops.store(packed, (block, span * span + at % 9, panel, first + at // 9, column), value)

        with loops.loop("tap", channels * 9) as at, loops.loop("c", width - columns, "vectorized") as column:
            write(columns + column, at, 0)
        if [weights.stride(axis) for axis in (c, dy, dx)] == [9, 3, 1]:
            transpose(loops, cpu, columns, channels * 9, read, write)
        else:
            with loops.loop("tap", channels * 9) as at, loops.loop("c", columns, "vectorized") as column:
                write(column, at, read(column, at))
        with loops.loop("channel", first + channels, start=first) as channel:
            in_two_dimensions(
                loops,
                width,
                3,
                partial(by_matrix, matrices(size)[1]),
                lambda i, j, column: packed[block, span * span + i * 3 + j, panel, channel, column],
                lambda i, j, column, value: loops.store(packed, (block, i * span + j, panel, channel, column), value),
                cpu.lanes,
            )


def seem_plain(loops: Loops, weights: Operand, axes: Sequence[Symbol]) -> Expr:
    """`are_plain`, in a call. Few values show in how often the largest recurs."""
    extents = [guess(axis.extent) for axis in axes]
    counts = [min(extent, 6) for extent in extents]
    sample = tuple(Symbol(loops.names.fresh("sample"), 0, count) for count in counts)
    places = zip(axes, sample, extents, counts, strict=True)
    size = apply("abs", substitute(weights.value, {axis: at * (whole // count) for axis, at, whole, count in places}))
    peak = loops.let("peak", reduce_along(loops, Reduce("max", sample, (size,)), 1))
    coarse = peak * 2.0 ** (23 - _PLAIN_BITS)  # adding it rounds to that many bits
    exact, largest = (
        reduce_along(loops, Reduce("sum", sample, (cast(apply("eq", *pair), "int32"),)), 1)
        for pair in ((size + coarse - coarse, size), (size, peak))
    )
    return apply("eq", exact, math.prod(counts)) | (largest * _PLAIN_VALUES >= math.prod(counts))
