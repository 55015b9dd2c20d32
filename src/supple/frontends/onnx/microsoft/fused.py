"""Operators that ONNX Runtime's optimiser has fused. They come apart again, and Supple fuses them in its own way."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

from supple import ops
from supple.frontends.onnx.convert import Node, extends
from supple.frontends.onnx.operators.activations import activation as named_activation
from supple.frontends.onnx.operators.convolution import convolution
from supple.frontends.onnx.operators.linear_algebra import gemm, product
from supple.frontends.onnx.operators.normalization import layer_norm, rms_norm
from supple.frontends.onnx.scope import Scope
from supple.ir.expr import Expr
from supple.ir.values import cast, moved, rank_of, shape_of


def total(scope: Scope, *terms: Expr | None) -> Expr:
    """The sum of the terms that are given."""
    return reduce(ops.add, scope.broadcast(*(x for x in terms if x is not None)))


@extends("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(node: Node, x: Expr, bias: Expr | None = None) -> Expr:
    return ops.nn.gelu(total(node.scope, x, bias))


@extends("com.microsoft.FastGelu")
def fast_gelu(node: Node, x: Expr, bias: Expr | None = None) -> Expr:
    return ops.nn.gelu_tanh(total(node.scope, x, bias))


@extends("com.microsoft.QuickGelu")
def quick_gelu(node: Node, x: Expr, *, alpha: float = 1.702) -> Expr:
    return ops.multiply(x, ops.sigmoid(x * alpha))


@extends("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    node: Node,
    x: Expr,
    skip: Expr,
    gain: Expr,
    shift: Expr | None = None,
    bias: Expr | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Expr]:
    summed = total(node.scope, x, skip, bias)
    return [*layer_norm(node, summed, gain, shift, epsilon=epsilon), summed]


@extends("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    node: Node, x: Expr, skip: Expr, gain: Expr, bias: Expr | None = None, *, epsilon: float = 1e-12
) -> list[Expr]:
    summed = total(node.scope, x, skip, bias)
    factor = ops.rsqrt(ops.mean(ops.square(summed), -1, True) + epsilon)
    return [rms_norm(node, summed, gain, epsilon=epsilon), ops.zeros_like(factor), factor, summed]


def embedded(
    node: Node, rows: Sequence[Expr | None], gain: Expr, shift: Expr, mask: Expr | None, epsilon: float
) -> list[Expr]:
    """The norm of the sum of `rows`, the number of tokens that the mask keeps in each sequence, and that sum."""
    summed = total(node.scope, *rows)
    kept = ops.zeros(shape_of(summed)[:1], "int32") if mask is None else ops.sum(cast(ops.equal(mask, 1), "int32"), 1)
    return [ops.nn.layer_norm(summed, gain, shift, [-1], epsilon), kept, summed]


@extends("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    node: Node,
    ids: Expr,
    segment_ids: Expr | None,
    words: Expr,
    positions: Expr,
    segments: Expr | None,
    gain: Expr,
    shift: Expr,
    mask: Expr | None = None,
    position_ids: Expr | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 0,
) -> list[Expr]:
    position_ids = ops.arange(shape_of(ids)[1]) if position_ids is None else position_ids
    lookups = (words, ids), (positions, position_ids), (segments, segment_ids)
    rows = [ops.nn.embedding(table, at) for table, at in lookups if table is not None and at is not None]
    return embedded(node, rows, gain, shift, mask, epsilon)


@extends("com.microsoft.FusedConv")
def fused_convolution(
    node: Node,
    x: Expr,
    weight: Expr,
    bias: Expr | None = None,
    addend: Expr | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Expr:
    result, parameters = (
        total(node.scope, convolution(node, x, weight, bias, **geometry), addend),
        iter(activation_params),
    )
    return named_activation(activation, parameters, parameters)(result) if activation else result


@extends("com.microsoft.FusedGemm")
def fused_gemm(
    node: Node,
    *operands: Any,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **options: Any,
) -> Expr:
    given = (
        [x for x in (activation_alpha,) if x is not None],
        [x for x in (activation_beta, activation_gamma) if x is not None],
    )
    return named_activation(activation, *map(iter, given))(gemm(node, *operands, **options))


@extends("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    node: Node,
    a: Expr,
    b: Expr,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Expr:
    def arranged(x: Expr, rows_lead: int, transposed: int) -> Expr:
        rank = rank_of(x)
        x = moved(x, 0, rank - 2) if rows_lead else x
        return moved(x, rank - 2, rank - 1) if transposed and rank > 1 else x

    result = product(node.scope, arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return result if alpha == 1 else ops.multiply(result, alpha)
