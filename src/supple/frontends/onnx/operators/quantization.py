"""Linear quantisation, and the products of quantised operands, which accumulate in int32."""

from __future__ import annotations

from typing import Any

from supple import dtypes, ops
from supple.errors import SuppleTypeError
from supple.frontends.onnx.convert import Node, converts, extends
from supple.frontends.onnx.operators.convolution import convolution
from supple.frontends.onnx.operators.linear_algebra import product
from supple.frontends.onnx.tensors import dtype_for
from supple.ir.expr import Expr
from supple.ir.values import along, cast, dtype_of, rank_of, scalar, shape_of, size_of
from supple.ops import validate


def spread(parameter: Expr, x: Expr, axis: int, block_size: int = 0) -> Expr:
    """A scale or zero point for the whole tensor, each position on `axis` or each block, shaped to meet `x`."""
    if size_of(parameter) == 1 and not block_size:
        return scalar(parameter)
    at = validate.axis(axis, rank_of(x))
    if block_size:
        return ops.narrow(ops.repeat(parameter, block_size, at), at, 0, shape_of(x)[at])
    return along(parameter, at, rank_of(x)) if rank_of(parameter) == 1 else parameter


def centered(x: Expr, zero_point: Expr | None, axis: int, block_size: int = 0) -> Expr:
    wide = cast(x, "int32")
    return wide if zero_point is None else wide - spread(cast(zero_point, "int32"), x, axis, block_size)


def rounded(steps: Expr, zero_point: Expr | None, dtype: str) -> Expr:
    """The integers of `dtype` nearest to `steps` above the zero point."""
    if not dtypes.is_integer(dtype):
        raise SuppleTypeError(f"quantises to integers, not to {dtype}")
    whole = ops.round(cast(steps, dtypes.widened(dtype_of(steps))))
    shifted = whole if zero_point is None else whole + cast(zero_point, dtype_of(whole))
    return cast(ops.clip(shifted, *dtypes.limits(dtype)), dtype)


@converts("QuantizeLinear")
@extends("com.microsoft.QuantizeLinear")
def quantize(
    node: Node,
    x: Expr,
    scale: Expr,
    zero_point: Expr | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Expr:
    real = dtype_for(precision) if precision else dtype_of(scale) if dtypes.is_float(dtype_of(scale)) else "float64"
    steps = cast(x, real) / spread(cast(scale, real), x, axis, block_size)
    if zero_point is None:
        return rounded(steps, None, dtype_for(output_dtype) if output_dtype else "uint8")
    return rounded(steps, spread(zero_point, x, axis, block_size), dtype_of(zero_point))


@converts("DequantizeLinear")
@extends("com.microsoft.DequantizeLinear")
def dequantize(
    node: Node,
    x: Expr,
    scale: Expr,
    zero_point: Expr | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Expr:
    steps = cast(centered(x, zero_point, axis, block_size), "float32")
    values = steps * spread(cast(scale, "float32"), x, axis, block_size)
    return cast(values, dtype_for(output_dtype) if output_dtype else dtype_of(scale))


@converts("DynamicQuantizeLinear")
def quantize_dynamically(node: Node, x: Expr) -> list[Expr]:
    low, high = ops.minimum(ops.extreme(x, largest=False), 0), ops.maximum(ops.extreme(x), 0)
    scale = ops.where(ops.equal(high, low), 1, (high - low) / 255)
    zero_point = rounded(-low / scale, None, "uint8")
    return [rounded(x / scale, zero_point, "uint8"), scale, zero_point]


@converts("MatMulInteger")
def integer_matmul(node: Node, a: Expr, b: Expr, a_zero: Expr | None = None, b_zero: Expr | None = None) -> Expr:
    return product(node.scope, centered(a, a_zero, -2), centered(b, b_zero, -1))


@converts("QLinearMatMul")
def quantized_matmul(
    node: Node, a: Expr, a_scale: Expr, a_zero: Expr, b: Expr, b_scale: Expr, b_zero: Expr, scale: Expr, zero: Expr
) -> Expr:
    total = integer_matmul(node, a, b, a_zero, b_zero)
    factor = spread(a_scale, a, -2) * spread(b_scale, b, -1) / spread(scale, total, -2)
    return rounded(cast(total, "float32") * cast(factor, "float32"), spread(zero, total, -2), dtype_of(zero))


@converts("ConvInteger")
def integer_convolution(
    node: Node, x: Expr, weight: Expr, x_zero: Expr | None = None, weight_zero: Expr | None = None, **geometry: Any
) -> Expr:
    return convolution(node, centered(x, x_zero, 1), centered(weight, weight_zero, 0), **geometry)


@converts("QLinearConv")
def quantized_convolution(
    node: Node,
    x: Expr,
    x_scale: Expr,
    x_zero: Expr,
    weight: Expr,
    weight_scale: Expr,
    weight_zero: Expr,
    scale: Expr,
    zero: Expr,
    bias: Expr | None = None,
    **geometry: Any,
) -> Expr:
    total = convolution(node, centered(x, x_zero, 1), centered(weight, weight_zero, 0), bias, **geometry)
    factor = scalar(x_scale) * spread(weight_scale, total, 1) / scalar(scale)
    return rounded(cast(total, "float32") * cast(factor, "float32"), scalar(zero), dtype_of(zero))
