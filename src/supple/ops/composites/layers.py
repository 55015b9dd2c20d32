"""Losses, quantisation, and the small operators that Relax has beyond the primitives."""

from __future__ import annotations

import math

from supple import arith, dtypes, ops
from supple.arith import Dim
from supple.ir.expr import Expr
from supple.ir.values import along, cast, dtype_of, rank_of, scalar, shape_of, size_of
from supple.ops import validate
from supple.ops.composites.define import Place, as_tensor, composite


@composite()
def size(place: Place, expr: Expr) -> Expr:
    """The number of elements."""
    return ops.full((), size_of(expr), "int64")


@composite()
def hamming_window(place: Place, window_size: Dim, periodic: bool, alpha: float, beta: float, dtype: str) -> Expr:
    steps = arith.maximum(window_size - (not periodic), 1)
    values = alpha - ops.cos(ops.divide(ops.arange(window_size, dtype="float64") * (2 * math.pi), steps)) * beta
    return cast(ops.where(ops.equal(ops.full((), window_size, "int64"), 1), 1, values), dtypes.canonical(dtype))


def _by_channel(parameter: Expr, dtype: str, data: Expr, axis: int) -> Expr:
    values = as_tensor(parameter, dtype)
    return scalar(values) if size_of(values) == 1 else along(values, validate.axis(axis, rank_of(data)), rank_of(data))


@composite()
def quantize(place: Place, data: Expr, scale: Expr, zero_point: Expr, axis: int = -1, out_dtype: str = "int8") -> Expr:
    """`round(data / scale) + zero_point`, clipped to the integer `out_dtype`. Each parameter is one or a vector."""
    dtype = validate.INTEGER.check(dtypes.canonical(out_dtype), "results")
    step, zero = (_by_channel(x, "float32", data, axis) for x in (scale, zero_point))
    return cast(ops.clip(ops.round(cast(data, "float32") / step) + zero, *dtypes.limits(dtype)), dtype)


@composite()
def dequantize(
    place: Place, data: Expr, scale: Expr, zero_point: Expr, axis: int = -1, out_dtype: str = "float32"
) -> Expr:
    exact = "float32" if dtypes.is_float(dtype_of(data)) else "int32"
    steps = cast(cast(data, exact) - _by_channel(zero_point, exact, data, axis), "float32")
    return cast(steps * _by_channel(scale, "float32", data, axis), dtypes.canonical(out_dtype))


@composite("nn")
def dropout(place: Place, data: Expr, rate: float = 0.5) -> tuple[Expr, Expr]:
    """Dropout at inference: the data, and a mask of ones."""
    return ops.copy(data), ops.ones_like(data)


@composite("nn")
def batch_flatten(place: Place, data: Expr) -> Expr:
    first, *others = shape_of(data)
    return ops.reshape(data, (first, arith.product(others)))


@composite("nn")
def attention_bias(
    place: Place,
    query: Expr,
    key: Expr,
    value: Expr,
    bias: Expr | None = None,
    scale: float | None = None,
    causal_mask: str | None = None,
    window_size: int | None = None,
) -> Expr:
    """The name that Relax prints for `nn.attention` with a bias."""
    return ops.nn.attention(query, key, value, bias, scale, causal_mask, window_size)


@composite("nn")
def cross_entropy_with_logits(place: Place, predictions: Expr, labels: Expr) -> Expr:
    """`-sum(predictions * labels)` for each sample, averaged. The predictions are logarithms of probabilities."""
    return ops.divide(-ops.sum(predictions * labels), shape_of(predictions)[0] if rank_of(predictions) > 1 else 1)


@composite("nn")
def nll_loss(
    place: Place,
    predictions: Expr,
    targets: Expr,
    weights: Expr | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Expr:
    """The negative log-likelihood, with the classes on axis 1. "mean" divides by the weights of the targets."""
    validate.choice(reduction, ("none", "sum", "mean"), "reduction")
    axis, dtype, labels = int(rank_of(predictions) > 1), dtype_of(predictions), cast(targets, "int64")
    for own, wanted in zip(shape_of(labels), shape_of(predictions)[:axis] + shape_of(predictions)[2:], strict=False):
        place.check(own, "==", wanted, "nll_loss: there must be one target for each prediction")
    counts = ops.not_equal(labels, ignore_index)
    classes = ops.where(counts, labels, 0)
    chosen = ops.squeeze(ops.gather_elements(predictions, ops.expand_dims(classes, axis), axis, wrap=False), axis)
    shares = ops.where(counts, ops.ones((), dtype) if weights is None else ops.take(weights, classes), 0)
    losses = ops.where(counts, -chosen * shares, 0)
    if reduction == "none":
        return losses
    return ops.sum(losses) if reduction == "sum" else ops.sum(losses) / ops.sum(shares)
