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
    return (_by_rows if rank_of(y) == 3 else _by_terms)(x, y, _groups(call, ends), call.dtype)


@converts("transformers::grouped_mm_fallback_backward")
def grouped_matmul_backward(call: Context, x: Expr, weights: Expr, ends: Expr, gradient: Expr) -> tuple[Expr, Expr]:
    groups = _groups(call, ends)
    return _by_rows(gradient, swapped(weights), groups, call.dtype), _by_terms(swapped(x), gradient, groups, call.dtype)
