"""Converters of attention. Its gradient starts from the log of each row's sum, which the forward pass keeps."""

from __future__ import annotations

import math

from supple import arith, ops
from supple.frontends.torch.aten.common import as_wide, aten, swapped
from supple.frontends.torch.convert import Context, Declined, Operand, converts
from supple.ir.expr import Expr
from supple.ir.values import cast, dtype_of, rank_of, shape_of
from supple.ops.attention_gradients import QUERIES, attention_gradients, attention_totals


def _for_each_query_head(x: Expr, query: Expr) -> Expr:
    """Keys or values, with each head repeated for the query heads that share it."""
    if min(rank_of(x), rank_of(query)) < 3 or shape_of(x)[-3] in (1, shape_of(query)[-3]):
        return x
    repeated = ops.repeat(x, shape_of(query)[-3] // shape_of(x)[-3], -3)
    return ops.reshape(repeated, (*shape_of(x)[:-3], shape_of(query)[-3], *shape_of(x)[-2:]))


@converts(aten.scaled_dot_product_attention)
def attention(
    call: Context, query: Expr, key: Expr, value: Expr, mask: Expr | None, dropout: float, causal: bool,
    *, scale: float | None, enable_gqa: bool,
) -> Expr:  # fmt: skip
    if dropout != 0:
        raise Declined("dropout")
    query, key, value = call.promote(query, key, value)
    heads = [size for x in (query, key, value) for size in shape_of(x)[-3:-2]]
    if enable_gqa and arith.symbols_of(heads):  # the operator itself shares only a constant number of heads
        key, value = _for_each_query_head(key, query), _for_each_query_head(value, query)
    return ops.nn.scaled_dot_product_attention(query, key, value, mask, scale, causal)


def _result_alone(call: Context, result: Expr) -> tuple[Expr | None, ...]:
    """CUDA's forms give further results, which only their own backward operators understand."""
    return result, *(None for _ in call.used[1:])


@converts(aten._scaled_dot_product_flash_attention)
def cuda_flash_attention(
    call: Context, query: Expr, key: Expr, value: Expr, dropout: float, causal: bool, debug: bool,
    *, scale: float | None,
) -> tuple[Expr | None, ...]:  # fmt: skip
    if causal and shape_of(query)[-2] != shape_of(key)[-2]:
        raise Declined("a causal mask that ends in the bottom right corner")
    return _result_alone(call, attention(call, query, key, value, None, dropout, causal, scale=scale, enable_gqa=True))


@converts(aten._scaled_dot_product_efficient_attention, aten._scaled_dot_product_cudnn_attention)
def cuda_biased_attention(
    call: Context, query: Expr, key: Expr, value: Expr, bias: Expr | None, keeps_totals: bool, dropout: float,
    causal: bool, *debug: bool, scale: float | None,
) -> tuple[Expr | None, ...]:  # fmt: skip
    return _result_alone(call, attention(call, query, key, value, bias, dropout, causal, scale=scale, enable_gqa=True))


def _scale(query: Expr, scale: float | None) -> Operand:
    features = shape_of(query)[-1]
    if scale is not None:
        return scale
    return 1 / math.sqrt(features) if isinstance(features, int) else ops.rsqrt(ops.full((), features, dtype_of(query)))


def _logits(query: Expr, key: Expr, mask: Expr | None, causal: bool, scale: float | None) -> Expr:
    query = as_wide(query)
    logits = ops.multiply(ops.matmul(query, swapped(as_wide(_for_each_query_head(key, query)))), _scale(query, scale))
    if mask is not None:
        is_bool = dtype_of(mask) == "bool"
        logits = ops.where(mask, logits, -math.inf) if is_bool else ops.add(logits, cast(mask, dtype_of(logits)))
    return ops.where(ops.tril(ops.ones(shape_of(logits)[-2:], "bool")), logits, -math.inf) if causal else logits


@converts(aten._scaled_dot_product_flash_attention_for_cpu)
def flash_attention(
    call: Context, query: Expr, key: Expr, value: Expr, dropout: float, causal: bool,
    *, attn_mask: Expr | None, scale: float | None,
) -> tuple[Expr, Expr | None]:  # fmt: skip
    result = attention(call, query, key, value, attn_mask, dropout, causal, scale=scale, enable_gqa=True)
    if not call.used[1]:
        return result, None
    # PyTorch gives 0 for a row that sees no key, which makes its weights 0 in the backward pass.
    if _is_long(query, key):
        totals = attention_totals(*_operands(query, key, attn_mask, scale), causal)
    else:
        totals = ops.logsumexp(_logits(query, key, attn_mask, causal, scale), -1)
    return result, ops.where(ops.equal(totals, -math.inf), 0, totals)


def _is_long(query: Expr, key: Expr) -> bool:
    """Whether the scores may be too many to store. Fewer fuse better with what is around them."""
    return not arith.prove_le(shape_of(query)[-2], QUERIES) and rank_of(query) == rank_of(key) == 4


def _operands(query: Expr, key: Expr, mask: Expr | None, scale: float | None) -> tuple[Expr, Expr, Expr]:
    """The scaled queries, the keys of each, and what is added to their products."""
    query = as_wide(query)
    bias = ops.zeros((), dtype_of(query)) if mask is None else mask
    bias = ops.where(bias, ops.zeros((), dtype_of(query)), -math.inf) if dtype_of(bias) == "bool" else bias
    return query * _scale(query, scale), _spread(key, query), cast(bias, dtype_of(query))


def _spread(x: Expr, query: Expr) -> Expr:
    return ops.broadcast_to(as_wide(_for_each_query_head(x, query)), (*shape_of(query)[:-2], *shape_of(x)[-2:]))


def _for_each_own_head(gradient: Expr, x: Expr) -> Expr:
    """Sums the gradient of keys or values over the query heads that share a head."""
    (*batch, heads, length, features), spread = shape_of(x), shape_of(gradient)[-3]
    if spread == heads:
        return gradient
    return ops.sum(ops.reshape(gradient, (*batch, heads, spread // heads, length, features)), -3)


@converts(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def flash_attention_backward(
    call: Context, gradient: Expr, query: Expr, key: Expr, value: Expr, result: Expr, log_totals: Expr,
    dropout: float, causal: bool, *, attn_mask: Expr | None, scale: float | None,
) -> tuple[Expr, Expr, Expr]:  # fmt: skip
    if dropout != 0:
        raise Declined("dropout")
    gradient = as_wide(gradient)
    keys, values = (_spread(x, query) for x in (key, value))
    expected = ops.sum(gradient * as_wide(result), -1, keepdims=True)
    if _is_long(query, key):
        operands = *_operands(query, key, attn_mask, scale), values, gradient, log_totals, ops.squeeze(expected, -1)
        found = attention_gradients(*operands, causal)
        return found[0] * _scale(query, scale), _for_each_own_head(found[1], key), _for_each_own_head(found[2], value)
    weights = ops.exp(_logits(query, key, attn_mask, causal, scale) - ops.expand_dims(log_totals, -1))
    of_logits = weights * (ops.matmul(gradient, swapped(values)) - expected) * _scale(query, scale)
    of_keys, of_values = ops.matmul(swapped(of_logits), as_wide(query)), ops.matmul(swapped(weights), gradient)
    return ops.matmul(of_logits, keys), _for_each_own_head(of_keys, key), _for_each_own_head(of_values, value)
