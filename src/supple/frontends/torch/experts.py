"""Converters for mixtures of experts, in which the data decides how many rows each expert multiplies."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from supple import arith, dtypes, ops
from supple.arith import Dim
from supple.frontends.torch.aten.common import swapped
from supple.frontends.torch.convert import Context, Declined, Scalar, converts
from supple.ir.expr import Expr
from supple.ir.values import cast, dtype_of, rank_of, shape_of

aten = torch.ops.aten

_TALLEST_BLOCK = 24


@converts(aten.histc.default)
def histogram(call: Context, x: Expr, bins: int, low: Scalar, high: Scalar) -> Expr:
    """Counts as PyTorch does: bins of equal width, of which the last holds `high` too."""
    if not isinstance(low, int | float) or not isinstance(high, int | float) or low == high:
        raise Declined("a range that is known only at run time")
    if dtypes.widened(dtype_of(x)) != dtype_of(x):  # eager rounds each step, which moves values to other bins
        raise Declined("half types")
    values = ops.reshape(x, (arith.product(shape_of(x)),))
    position = ops.minimum(cast((values - low) * bins / (high - low), "int64"), bins - 1)
    places = ops.where(ops.logical_and(values >= low, values <= high), position, bins)  # one more bin takes the rest
    counts = ops.index_put(ops.zeros((bins + 1,), "int64"), [places], ops.ones((), "int64"), accumulate=True)
    return ops.narrow(counts, 0, 0, bins)


def _groups(call: Context, ends: Expr) -> list[tuple[Dim, Dim]]:
    """The start and the size of each group."""
    (count,) = shape_of(ends)
    if not isinstance(count, int):
        raise Declined("a dynamic number of groups")
    start: Dim = 0
    groups: list[tuple[Dim, Dim]] = []
    for group in range(count):
        size = call.bind_size(cast(ops.take(ends, group, 0), "int64") - start)
        groups.append((start, size))
        start += size
    return groups


def _by_rows(x: Expr, weights: Expr, groups: Sequence[tuple[Dim, Dim]], dtype: str) -> Expr:
    """The rows of each group times that group's matrix. Rows past the last group give zeros."""
    products = [ops.matmul(ops.narrow(x, 0, *rows), ops.take(weights, at, 0), dtype) for at, rows in enumerate(groups)]
    rest = shape_of(x)[0] - sum(size for _, size in groups)
    result: Expr = ops.concat([*products, ops.zeros((rest, shape_of(weights)[2]), dtype)])
    return result


def _by_blocks(x: Expr, weights: Expr, ends: Expr, dtype: str) -> Expr:
    """The same as one product, whose batch is blocks of rows that each look up their matrix. That suits weights that
    are packed ahead, and only the chosen ones are read.

    A group's last block is filled up with rows whose results nobody reads. Blocks are short beside the mean group, so
    there are few of those, and none in decoding.
    """
    (rows, _), (count,), ends = shape_of(x), shape_of(ends), cast(ends, "int64")
    height = arith.minimum(arith.maximum(rows // (2 * count), 1), _TALLEST_BLOCK)
    blocks = (rows + arith.minimum(rows, count) * (height - 1)) // height

    def group_of(positions: Expr, limits: Expr) -> Expr:
        passed = ops.sum(cast(ops.expand_dims(positions, 1) >= limits, "int64"), 1)
        return ops.minimum(passed, count - 1)

    starts = ops.concat([ops.zeros((1,), "int64"), ops.narrow(ends, 0, 0, count - 1)])
    sizes = ops.floor_divide(ends - starts + (height - 1), height)
    block_ends = ops.cumsum(sizes, 0)
    shifts = (block_ends - sizes) * height - starts  # from a group's rows to their places in the blocks
    chosen, numbers = group_of(ops.arange(blocks, dtype="int64"), block_ends), ops.arange(rows, dtype="int64")
    places = ops.reshape(ops.arange(blocks * height, dtype="int64"), (blocks, height))
    taken = ops.take(x, places - ops.expand_dims(ops.take(shifts, chosen, 0), 1), 0, "clip")
    products = ops.reshape(
        ops.matmul(taken, ops.take(weights, chosen, 0), dtype), (blocks * height, shape_of(weights)[2])
    )
    found = ops.take(products, numbers + ops.take(shifts, group_of(numbers, ends), 0), 0, "clip")
    result: Expr = ops.where(ops.expand_dims(numbers < ops.take(ends, count - 1, 0), 1), found, 0)
    return result


def _by_terms(x: Expr, y: Expr, groups: Sequence[tuple[Dim, Dim]], dtype: str) -> Expr:
    """For each group, its part of the sum in `x @ y`, which is the gradient of its matrix."""
    result: Expr = ops.stack([ops.matmul(ops.narrow(x, 1, *part), ops.narrow(y, 0, *part), dtype) for part in groups])
    return result


@converts(aten._grouped_mm.default, "transformers::grouped_mm_fallback")
def grouped_matmul(
    call: Context, x: Expr, y: Expr, ends: Expr | None, bias: Expr | None = None, dtype: str | None = None
) -> Expr:
    if ends is None or bias is not None or rank_of(x) != 2:
        raise Declined("a bias, or a stack of matrices on the left")
    if rank_of(y) == 3 and call.is_constant(y) and arith.prove_le(1, shape_of(y)[0]) and shape_of(x)[0] != 0:
        return _by_blocks(x, y, ends, call.dtype)
    return (_by_rows if rank_of(y) == 3 else _by_terms)(x, y, _groups(call, ends), call.dtype)


@converts("transformers::grouped_mm_fallback_backward")
def grouped_matmul_backward(call: Context, x: Expr, weights: Expr, ends: Expr, gradient: Expr) -> tuple[Expr, Expr]:
    groups = _groups(call, ends)
    return _by_rows(gradient, swapped(weights), groups, call.dtype), _by_terms(swapped(x), gradient, groups, call.dtype)
