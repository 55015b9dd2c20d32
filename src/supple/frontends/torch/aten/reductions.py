"""Converters of reductions. For most of them PyTorch reads an empty list of axes as all axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from supple import dtypes, ops
from supple.frontends.torch.aten.common import as_wide, aten, named, prims
from supple.frontends.torch.convert import Context, Declined, Operand, converts, define
from supple.ir.expr import Expr
from supple.ir.values import cast, shape_of

Axes = int | Sequence[int] | None


def _axes(x: Expr, axes: Axes) -> Axes:
    return None if axes in (None, [], ()) or not shape_of(x) else axes


def _reduction(
    op: Callable[..., Expr],
    call: Context,
    x: Expr,
    axes: Axes = None,
    keepdim: bool = False,
    *,
    dtype: str | None = None,
) -> Expr:
    """The operand takes the dtype of the result first, which is how small integers sum in int64."""
    of_bools: dict[Callable[..., Expr], Callable[..., Expr]] = {ops.sum: ops.any, ops.prod: ops.all}
    return (of_bools.get(op, op) if call.dtype == "bool" else op)(cast(x, call.dtype), _axes(x, axes), keepdim)


define(aten.sum, partial(_reduction, ops.sum))
define(aten.prod, partial(_reduction, ops.prod))
define(aten.mean, partial(_reduction, ops.mean))
define(aten.logsumexp, partial(_reduction, ops.logsumexp))
define([aten.amax, aten.max.default], partial(_reduction, ops.max))
define([aten.amin, aten.min.default], partial(_reduction, ops.min))
define(aten.argmax, lambda call, x, axis, keepdim: ops.argmax(x, _axes(x, axis), keepdim))
define(aten.argmin, lambda call, x, axis, keepdim: ops.argmin(x, _axes(x, axis), keepdim))
define(aten.any, lambda call, x, axes=None, keepdim=False: ops.any(x, axes if shape_of(x) else None, keepdim))
define(aten.all, lambda call, x, axes=None, keepdim=False: ops.all(x, axes if shape_of(x) else None, keepdim))
define(prims.prod, lambda call, x, axes, output_dtype: ops.prod(cast(x, call.dtype), axes))
define(prims.amax, lambda call, x, axes, output_dtype: ops.max(x, axes))
define(prims.amin, lambda call, x, axes, output_dtype: ops.min(x, axes))


def _with_position(
    value: Callable[..., Expr], position: Callable[..., Expr], call: Context, x: Expr, axis: int, keepdim: bool
) -> tuple[Expr, Expr]:
    return value(x, _axes(x, axis), keepdim), position(x, _axes(x, axis), keepdim)


define(aten.max.dim, partial(_with_position, ops.max, ops.argmax))
define(aten.min.dim, partial(_with_position, ops.min, ops.argmin))


def _spread(
    op: Callable[..., Expr], call: Context, x: Expr, axes: Axes, *, correction: Operand | None, keepdim: bool
) -> Expr | tuple[Expr, Expr]:
    """The variance or the deviation, followed by the mean where the operator gives that too."""
    if not isinstance(correction, int | float | None):
        raise Declined("a correction that changes from call to call")
    spread = op(x, _axes(x, axes), keepdim, 1 if correction is None else correction)
    return spread if len(call.results) == 1 else (spread, ops.mean(cast(x, "float64"), _axes(x, axes), keepdim))


define([aten.var.correction, aten.var_mean.correction], partial(_spread, ops.variance))
define([aten.std.correction, aten.std_mean.correction], partial(_spread, ops.std))


@converts(*named("linalg_vector_norm"))
def vector_norm(call: Context, x: Expr, order: Operand, axes: Axes, keepdim: bool, *, dtype: str | None) -> Expr:
    if not isinstance(order, int | float):
        raise Declined("an order that changes from call to call")
    return norm(ops.abs(as_wide(cast(x, call.dtype))), order, _axes(x, axes), keepdim, dtypes.widened(call.dtype))


def norm(magnitudes: Expr, order: float, axes: Axes, keepdim: bool, dtype: str) -> Expr:
    if order == 0:
        return ops.sum(cast(ops.not_equal(magnitudes, 0), dtype), axes, keepdim)
    if abs(order) == float("inf"):
        return (ops.max if order > 0 else ops.min)(magnitudes, axes, keepdim)
    # `power` would square before it divides, which overflows sooner.
    powers = ops.square(1 / magnitudes) if order == -2 else ops.power(magnitudes, order)
    return ops.power(ops.sum(powers, axes, keepdim), 1 / order)


@converts(aten._weight_norm_interface)
def weight_norm(call: Context, direction: Expr, gain: Expr, axis: int) -> tuple[Expr, Expr]:
    """PyTorch's decomposition rounds the norm to a half type, where it may overflow. Eager does not."""
    wide, rank = as_wide(direction), len(shape_of(direction))
    norms = ops.sqrt(ops.sum(ops.square(wide), [at for at in range(rank) if at != axis % rank], keepdims=True))
    return wide * (as_wide(gain) / norms), norms
