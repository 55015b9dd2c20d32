"""The experimental operators of the first opsets. The standard has dropped them, but old files still have them."""

from __future__ import annotations

from collections.abc import Sequence

from supple import ops
from supple.frontends.onnx.convert import Node, extends
from supple.frontends.onnx.operators.slicing import slice_
from supple.ir.expr import Constant, Expr
from supple.ir.values import along, dtype_of, rank_of, shape_of
from supple.ops.validate import require_count

extends("DynamicSlice")(slice_)


@extends("Affine")
def affine(node: Node, x: Expr, *, alpha: float = 1.0, beta: float = 0.0) -> Expr:
    return ops.add(x * alpha, beta)


@extends("Scale")
def scaled(node: Node, x: Expr, *, scale: float = 1.0) -> Expr:
    return ops.multiply(x, scale)


@extends("ImageScaler")
def scaled_image(node: Node, x: Expr, *, bias: Sequence[float], scale: float = 1.0) -> Expr:
    return ops.add(x * scale, along(Constant.snapshot(bias, dtype_of(x)), 1, rank_of(x)))


@extends("ScaledTanh")
def scaled_tanh(node: Node, x: Expr, *, alpha: float, beta: float) -> Expr:
    return ops.multiply(ops.tanh(x * beta), alpha)


@extends("ParametricSoftplus")
def parametric_softplus(node: Node, x: Expr, *, alpha: float, beta: float) -> Expr:
    return ops.multiply(ops.nn.softplus(x * beta), alpha)


@extends("ThresholdedRelu")
def thresholded_relu(node: Node, x: Expr, *, alpha: float = 1.0) -> Expr:
    return ops.where(x > alpha, x, 0)


@extends("MeanVarianceNormalization")
def standardized(node: Node, x: Expr, *, across_channels: int = 0, normalize_variance: int = 1) -> Expr:
    axes = [axis for axis in range(rank_of(x)) if axis != 1 or across_channels]
    centered: Expr = x - ops.mean(x, axes, True)
    return ops.divide(centered, ops.std(x, axes, True)) if normalize_variance else centered


@extends("Crop")
def crop(node: Node, x: Expr, *, border: Sequence[int], scale: Sequence[int] = ()) -> Expr:
    """`scale` is the height and width of the result, in place of the bottom and right borders."""
    require_count(border, 4, "border")
    (left, top, right, bottom), (_, _, height, width) = border, shape_of(x)
    rows, columns = scale or (height - top - bottom, width - left - right)
    return ops.narrow(ops.narrow(x, 2, top, rows), 3, left, columns)
