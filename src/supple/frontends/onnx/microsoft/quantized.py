"""Operators on 8-bit tensors. Products accumulate in int32, and the others work on the numbers that the codes mean."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from supple import ops
from supple.frontends.onnx.convert import Node, extends
from supple.frontends.onnx.microsoft.attention import self_attention
from supple.frontends.onnx.microsoft.fused import embedded, total
from supple.frontends.onnx.operators import elementwise, pooling, reductions
from supple.frontends.onnx.operators.quantization import (
    dequantize,
    integer_matmul,
    quantize_dynamically,
    quantized_convolution,
    rounded,
    spread,
)
from supple.frontends.onnx.operators.recurrent import lstm
from supple.ir.expr import Expr
from supple.ir.values import cast, dtype_of, moved, rank_of, scalar, shape_of


def _quantized(x: Expr, scale: Expr, zero: Expr | None, like: Expr) -> Expr:
    return rounded(x / scalar(scale), None if zero is None else scalar(zero), dtype_of(like))


def _channels_first(rule: Callable[[Expr], Expr], x: Expr, channels_last: int) -> Expr:
    last = rank_of(x) - 1
    return moved(rule(moved(x, last, 1)), 1, last) if channels_last else rule(x)


def _unary(rule: Callable[..., Expr]) -> Callable[..., Expr]:
    def convert(
        node: Node, x: Expr, x_scale: Expr, x_zero: Expr | None, scale: Expr, zero: Expr | None = None, *,
        channels_last: int = 0, **options: Any,
    ) -> Expr:  # fmt: skip
        real = dequantize(node, x, x_scale, x_zero)
        return _quantized(_channels_first(lambda y: rule(node, y, **options), real, channels_last), scale, zero, x)

    return convert


def _binary(op: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    def convert(
        node: Node, a: Expr, a_scale: Expr, a_zero: Expr | None, b: Expr, b_scale: Expr, b_zero: Expr | None,
        scale: Expr, zero: Expr | None = None,
    ) -> Expr:  # fmt: skip
        operands = node.scope.broadcast(dequantize(node, a, a_scale, a_zero), dequantize(node, b, b_scale, b_zero))
        return _quantized(op(*operands), scale, zero, a)

    return convert


def _softmax(node: Node, x: Expr, *, opset: int, axis: int = -1) -> Expr:
    return reductions.softmax(replace(node, version=opset), x, axis=axis)


extends("com.microsoft.QLinearAdd")(_binary(ops.add))
extends("com.microsoft.QLinearMul")(_binary(ops.multiply))
extends("com.microsoft.QLinearSigmoid")(_unary(lambda node, x: ops.sigmoid(x)))
extends("com.microsoft.QLinearLeakyRelu")(_unary(elementwise.leaky_relu))
extends("com.microsoft.QLinearSoftmax")(_unary(_softmax))
extends("com.microsoft.QLinearAveragePool")(_unary(pooling.average_pool))
extends("com.microsoft.QLinearGlobalAveragePool")(_unary(pooling.global_average_pool))


@extends("com.microsoft.QLinearConcat")
def concat(node: Node, scale: Expr, zero: Expr, *triples: Expr, axis: int) -> Expr:
    parts = [dequantize(node, *triples[at : at + 3]) for at in range(0, len(triples), 3)]
    return _quantized(ops.concat(parts, axis), scale, zero, zero)


@extends("com.microsoft.QLinearWhere")
def where(node: Node, condition: Expr, *operands: Expr) -> Expr:
    then, otherwise, (scale, zero) = dequantize(node, *operands[:3]), dequantize(node, *operands[3:6]), operands[6:]
    return _quantized(elementwise.where(node, condition, then, otherwise), scale, zero, zero)


@extends("com.microsoft.QLinearConv")
def convolution(node: Node, x: Expr, *operands: Any, channels_last: int = 0, **geometry: Any) -> Expr:
    return _channels_first(lambda y: quantized_convolution(node, y, *operands, **geometry), x, channels_last)


@extends("com.microsoft.NhwcMaxPool")
def max_pool(node: Node, x: Expr, **geometry: Any) -> Expr:
    return _channels_first(lambda y: pooling.max_pool(node, y, **geometry)[0], x, channels_last=1)


@extends("com.microsoft.MatMulIntegerToFloat")
def scaled_matmul(
    node: Node,
    a: Expr,
    b: Expr,
    a_scale: Expr,
    b_scale: Expr,
    a_zero: Expr | None = None,
    b_zero: Expr | None = None,
    bias: Expr | None = None,
) -> Expr:
    sums = cast(integer_matmul(node, a, b, a_zero, b_zero), "float32")
    return total(node.scope, ops.multiply(*node.scope.broadcast(sums, a_scale * b_scale)), bias)


@extends("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    node: Node, a: Expr, b: Expr, scale: Expr, zero: Expr | None = None, bias: Expr | None = None
) -> Expr:
    codes, a_scale, a_zero = quantize_dynamically(node, a)
    return scaled_matmul(node, codes, b, a_scale, scale, a_zero, zero, bias)


@extends("com.microsoft.QGemm")
def gemm(
    node: Node,
    a: Expr,
    a_scale: Expr,
    a_zero: Expr,
    b: Expr,
    b_scale: Expr,
    b_zero: Expr,
    bias: Expr | None = None,
    scale: Expr | None = None,
    zero: Expr | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Expr:
    a, b = (ops.permute_dims(x) if transposed else x for x, transposed in ((a, transA), (b, transB)))
    sums = total(node.scope, integer_matmul(node, a, b, a_zero, b_zero), bias)
    real = cast(sums, "float32") * (scalar(a_scale) * spread(b_scale, b, 1) * alpha)
    return real if scale is None else _quantized(real, scale, zero, a if zero is None else zero)


@extends("com.microsoft.QAttention")
def attention(
    node: Node,
    x: Expr,
    weight: Expr,
    bias: Expr,
    x_scale: Expr,
    weight_scale: Expr,
    mask: Expr | None = None,
    x_zero: Expr | None = None,
    weight_zero: Expr | None = None,
    past: Expr | None = None,
    **options: Any,
) -> list[Expr]:
    projected = scaled_matmul(node, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return self_attention(node.scope, projected, mask, past, None, **options)


@extends("com.microsoft.QEmbedLayerNormalization")
def embed_layer_norm(
    node: Node, ids: Expr, segment_ids: Expr | None, *operands: Any, epsilon: float = 1e-12
) -> list[Expr]:
    """`operands` are three tables, the gain and the shift; the mask; then the scales and zero points of the five."""
    codes, mask, scales, zeros = list(operands[:5]), operands[5], operands[6:11], operands[11:]
    for at, rows in enumerate((ids, ops.arange(shape_of(ids)[1]), segment_ids)):
        codes[at] = None if rows is None else ops.nn.embedding(codes[at], rows)
    *terms, gain, shift = (
        None if x is None else dequantize(node, x, *rest) for x, *rest in zip(codes, scales, zeros, strict=True)
    )
    assert gain is not None and shift is not None
    return embedded(node, terms, gain, shift, mask, epsilon)


@extends("com.microsoft.DynamicQuantizeLSTM")
def dynamic_lstm(node: Node, x: Expr, w: Expr, r: Expr, *operands: Any, **options: Any) -> list[Expr]:
    """ONNX Runtime also rounds the inputs and each state to 8 bits, which the definition does not ask for."""

    def restored(codes: Expr, parameters: Sequence[Expr]) -> Expr:
        scale, zero = (ops.reshape(x, (shape_of(codes)[0], 1, -1)) for x in parameters)
        return moved((cast(codes, "float32") - cast(zero, "float32")) * scale, 1, 2)

    return lstm(node, x, restored(w, operands[5:7]), restored(r, operands[7:9]), *operands[:5], **options)
