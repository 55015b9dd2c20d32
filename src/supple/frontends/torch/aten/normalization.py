"""Converters of softmax and the norms.

A norm is one operator unless the graph also reads its statistics, as a backward pass does. Then it is spelled out, so
that they are computed once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from supple import arith, dtypes, ops
from supple.arith import Dim
from supple.frontends.torch.aten.common import along, as_wide, aten, with_axis, with_shape
from supple.frontends.torch.convert import Context, Declined, Result, converts, define
from supple.ir.expr import Expr
from supple.ir.values import cast, dtype_of, rank_of, shape_of


def _softmax(op: Callable[..., Expr], call: Context, x: Expr, axis: int, dtype_option: object) -> Expr:
    return with_shape(op(with_axis(cast(x, call.dtype)), axis), shape_of(x))


define([aten.softmax.int, aten._softmax], partial(_softmax, ops.nn.softmax))
define([aten.log_softmax.int, aten._log_softmax], partial(_softmax, ops.nn.log_softmax))


def _standardized(x: Expr, axes: Sequence[int], epsilon: float) -> tuple[Expr, Expr, Expr, Expr]:
    """`x` with mean 0 and variance 1 over `axes`; then its mean, its inverse deviation and its variance."""
    wide = as_wide(x)
    mean = ops.mean(wide, axes, keepdims=True)
    variance = ops.mean(ops.square(wide - mean), axes, keepdims=True)
    inverse = ops.rsqrt(variance + epsilon)
    return (wide - mean) * inverse, mean, inverse, variance  # subtracting twice is cheaper than storing


def _affine(x: Expr, weight: Expr | None, bias: Expr | None, axis: int = -1) -> Expr:
    """The parameters start at `axis` if they are vectors, and otherwise span the last axes."""
    for op, parameter in ((ops.multiply, weight), (ops.add, bias)):
        if parameter is not None:
            x = op(x, along(cast(parameter, dtype_of(x)), axis, rank_of(x)))
    return x


@converts(aten.layer_norm, aten.native_layer_norm)
def layer_norm(
    call: Context, x: Expr, sizes: Sequence[Dim], weight: Expr | None, bias: Expr | None, epsilon: float, *cudnn: bool
) -> Result:
    axes = tuple(range(-len(sizes), 0))
    if not any(call.used[1:]):
        return _first(call, ops.nn.layer_norm(cast(x, call.dtype), weight, bias, axes, epsilon))
    normal, mean, inverse, _ = _standardized(x, axes, epsilon)
    if 0 in sizes:  # PyTorch gives a mean of 0 here, not NaN
        mean = ops.zeros_like(mean)
    return _affine(normal, weight, bias), mean, inverse


def _first(call: Context, result: Expr) -> Result:
    return result if len(call.results) == 1 else (result, *[None] * (len(call.results) - 1))


@converts(aten.rms_norm, aten._fused_rms_norm)
def rms_norm(call: Context, x: Expr, sizes: Sequence[Dim], weight: Expr | None, epsilon: float | None) -> Result:
    axes = tuple(range(-len(sizes), 0))
    epsilon = float(np.finfo(dtypes.widened(dtype_of(x))).eps) if epsilon is None else epsilon
    if not any(call.used[1:]):
        return _first(call, ops.nn.rms_norm(x, weight, axes, epsilon))
    inverse = ops.rsqrt(ops.mean(ops.square(as_wide(x)), axes, keepdims=True) + epsilon)
    return _affine(as_wide(x) * inverse, weight, None), inverse


@converts(aten.group_norm)
def group_norm(
    call: Context, x: Expr, groups: int, weight: Expr | None, bias: Expr | None, epsilon: float, cudnn: bool
) -> Expr:
    return ops.nn.group_norm(cast(x, call.dtype), weight, bias, groups, 1, tuple(range(2, rank_of(x))), epsilon)


@converts(aten.native_group_norm)
def native_group_norm(
    call: Context, x: Expr, weight: Expr | None, bias: Expr | None, samples: Dim, channels: Dim, pixels: Dim,
    groups: int, epsilon: float,
) -> Result:  # fmt: skip
    if not any(call.used[1:]):
        return _first(call, group_norm(call, x, groups, weight, bias, epsilon, False))
    normal, mean, inverse, _ = _standardized(
        ops.reshape(x, (samples, groups, channels // groups, pixels)), (2, 3), epsilon
    )
    return (
        _affine(with_shape(normal, shape_of(x)), weight, bias, 1),
        ops.squeeze(mean, (2, 3)),
        ops.squeeze(inverse, (2, 3)),
    )


@converts(aten.instance_norm)
def instance_norm(
    call: Context, x: Expr, weight: Expr | None, bias: Expr | None, mean: Expr | None, variance: Expr | None,
    own_statistics: bool, momentum: float, epsilon: float, cudnn: bool,
) -> Expr:  # fmt: skip
    if not own_statistics:
        return ops.nn.normalize_channels(x, weight, bias, mean, variance, 1, epsilon)
    if mean is not None:
        raise Declined("running statistics that it updates")
    return ops.nn.instance_norm(x, weight, bias, 1, tuple(range(2, rank_of(x))), epsilon)


def _batch_norm(
    x: Expr, weight: Expr | None, bias: Expr | None, mean: Expr | None, variance: Expr | None,
    training: bool, momentum: float, epsilon: float,
) -> list[Expr | None]:  # fmt: skip
    """The result, the batch's mean and inverse deviation (empty outside training), and the running statistics."""
    if not training:
        nothing = ops.zeros((0,), dtype_of(x))
        return [
            ops.nn.normalize_channels(x, weight, bias, mean, variance, 1, epsilon),
            nothing,
            nothing,
            mean,
            variance,
        ]
    axes = (0, *range(2, rank_of(x)))
    normal, *statistics = _standardized(x, axes, epsilon)
    own_mean, inverse, own_variance = (ops.squeeze(statistic, axes) for statistic in statistics)
    count = ops.full((), arith.product(shape_of(x)[axis] for axis in axes), dtype_of(normal))

    def updated(old: Expr | None, new: Expr) -> Expr | None:
        return old and cast(old, dtype_of(new)) * (1 - momentum) + new * momentum

    running = updated(mean, own_mean), updated(variance, own_variance * (count / (count - 1)))
    return [_affine(normal, weight, bias, 1), own_mean, inverse, *running]


@converts(aten.batch_norm, aten.native_batch_norm, aten._native_batch_norm_legit_functional)
def batch_norm(
    call: Context, x: Expr, weight: Expr | None, bias: Expr | None, mean: Expr | None, variance: Expr | None,
    training: bool, momentum: float, epsilon: float, *cudnn: bool,
) -> Result:  # fmt: skip
    results = _batch_norm(x, weight, bias, mean, variance, training, momentum, epsilon)
    if training and mean is not None and len(call.results) < len(results):
        raise Declined("running statistics that it updates")
    return results[0] if len(call.results) == 1 else results[: len(call.results)]


define(
    aten._native_batch_norm_legit_no_training,
    lambda call, x, weight, bias, mean, variance, *rates: batch_norm(
        call, x, weight, bias, mean, variance, False, *rates
    ),
)
define(
    aten._native_batch_norm_legit.no_stats,
    lambda call, x, weight, bias, *options: batch_norm(call, x, weight, bias, None, None, *options),
)
