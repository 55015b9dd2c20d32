"""The norms. Half types are normalised in float32, which is at least what any `stash_type` short of float64 asks."""

from __future__ import annotations

from supple import dtypes, ops
from supple.frontends.onnx.convert import Node, converts, extends
from supple.frontends.onnx.operators.pooling import p_norm
from supple.frontends.onnx.scope import stretched
from supple.frontends.onnx.tensors import dtype_for
from supple.ir.expr import Expr
from supple.ir.values import cast, dtype_of, rank_of, shape_of
from supple.ops import validate


def _axes_from(axis: int, x: Expr) -> list[int]:
    return list(range(validate.axis(axis, rank_of(x)), rank_of(x)))


def _stashed(x: Expr, stash_type: int) -> Expr:
    return cast(x, "float64") if dtype_for(stash_type) == "float64" else x


def _spans(parameter: Expr | None, x: Expr, axes: list[int]) -> bool:
    return parameter is None or shape_of(parameter) == shape_of(x)[axes[0] :]


@converts("LayerNormalization")
@extends("LayerNormalization")
def layer_norm(
    node: Node,
    x: Expr,
    scale: Expr,
    bias: Expr | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Expr]:
    axes, source = _axes_from(axis, x), _stashed(x, stash_type)
    if _spans(scale, x, axes) and _spans(bias, x, axes):
        result = cast(ops.nn.layer_norm(source, scale, bias, axes, epsilon), dtype_of(x))
    else:
        result = cast(ops.nn.layer_norm(source, None, None, axes, epsilon), dtype_of(x)) * stretched(scale, shape_of(x))
        result = result if bias is None else result + stretched(bias, shape_of(x))
    wide = cast(source, dtypes.widened(dtype_of(source)))
    statistics = ops.mean(wide, axes, True), ops.rsqrt(ops.variance(wide, axes, True) + epsilon)
    return [result, *(cast(statistic, dtype_for(stash_type)) for statistic in statistics)]


@converts("RMSNormalization")
@extends("SimplifiedLayerNormalization")
def rms_norm(node: Node, x: Expr, scale: Expr, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Expr:
    axes, source = _axes_from(axis, x), _stashed(x, stash_type)
    if _spans(scale, x, axes) and dtype_of(scale) == dtype_of(x):
        return cast(ops.nn.rms_norm(source, scale, axes, epsilon), dtype_of(scale))
    normal = cast(ops.nn.rms_norm(source, None, axes, epsilon), dtype_of(scale))
    return ops.multiply(normal, stretched(scale, shape_of(x)))


@converts("BatchNormalization")
def batch_norm(
    node: Node,
    x: Expr,
    scale: Expr,
    bias: Expr,
    mean: Expr,
    variance: Expr,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Expr]:
    if not spatial:  # there are statistics for each position
        return [(x - mean) * (scale / ops.sqrt(variance + epsilon)) + bias]
    if not training_mode:
        return [ops.nn.normalize_channels(x, scale, bias, mean, variance, min(1, rank_of(x) - 1), epsilon)]
    results = ops.nn.batch_norm(x, scale, bias, mean, variance, 1, epsilon, momentum=1 - momentum)
    return [results[at] for at in range(3)]


@converts("InstanceNormalization")
def instance_norm(node: Node, x: Expr, scale: Expr, bias: Expr, *, epsilon: float = 1e-5) -> Expr:
    return ops.nn.instance_norm(x, scale, bias, 1, list(range(2, rank_of(x))), epsilon)


# Opset 18 scales each group rather than each channel, which is left to its function body.
@converts("GroupNormalization", since=21)
def group_norm(
    node: Node, x: Expr, scale: Expr, bias: Expr, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Expr:
    axes = list(range(2, rank_of(x)))
    return cast(ops.nn.group_norm(_stashed(x, stash_type), scale, bias, num_groups, 1, axes, epsilon), dtype_of(x))


@converts("LpNormalization")
def unit_norm(node: Node, x: Expr, *, axis: int = -1, p: int = 2) -> Expr:
    wide = cast(x, dtypes.widened(dtype_of(x)))
    norm = p_norm(wide, p, lambda powers: ops.sum(powers, axis, True))
    return cast(ops.where(ops.equal(norm, 0), 0, wide / norm), dtype_of(x))


@converts("LRN")
def local_response_norm(
    node: Node, x: Expr, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Expr:
    wide = cast(x, dtypes.widened(dtype_of(x)))
    squares = ops.nn.pad(ops.square(wide), [0, 0, (size - 1) // 2, size // 2, *[0, 0] * (rank_of(x) - 2)])
    energy = ops.sum(ops.sliding_window(squares, 1, size), -1)
    return cast(wide / (energy * (alpha / size) + bias) ** beta, dtype_of(x))
