"""Attention with its projections, masks and caches, and rotary position embeddings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from supple import arith, ops
from supple.arith import Dim
from supple.errors import SuppleValueError, UnsupportedError
from supple.frontends.onnx.convert import Node, extends
from supple.frontends.onnx.microsoft.fused import total
from supple.frontends.onnx.operators.attention import by_head, heads_joined, visible
from supple.frontends.onnx.operators.slicing import pieces
from supple.frontends.onnx.scope import Scope, stretched
from supple.ir.expr import Expr
from supple.ir.values import along, cast, dtype_of, moved, rank_of, shape_of, size_of

_FILTER = -10000.0  # what a mask adds to a logit, by default


def _refuse(**features: object) -> None:
    if present := [name for name, value in features.items() if isinstance(value, Expr) or value]:
        raise UnsupportedError(f"Supple does not support this attention with {present[0]}")


def _kept_keys(mask: Expr, batch: Dim, keys: Dim) -> Expr:
    """A mask has a flag for each key, or for each query and key, or the ends of the sequences and then any starts."""
    match shape_of(mask):
        case (count,):
            bounds = ops.nn.pad(cast(mask, "int64"), [0, 2 * batch - count])
            ends, starts = (along(ops.narrow(bounds, 0, first, batch), 0, 4) for first in (0, batch))
            return ops.logical_and(ops.arange(keys) >= starts, ops.arange(keys) < ends)
        case (_, _):
            return ops.expand_dims(mask > 0, [1, 2])
        case (_, _, _):
            return ops.expand_dims(mask > 0, 1)
    raise UnsupportedError(f"Supple does not support an attention mask of {rank_of(mask)} axes")


def _masked(conditions: Sequence[Expr], terms: Sequence[Expr | None], logits: Sequence[Dim]) -> Expr | None:
    """The sum of `terms` where all conditions hold, as the mask of an attention."""
    allowed = reduce(ops.logical_and, (stretched(x, logits) for x in conditions)) if conditions else None
    if not (given := [stretched(x, logits) for x in terms if x is not None]):
        return allowed
    return reduce(ops.add, given) if allowed is None else ops.where(allowed, reduce(ops.add, given), -math.inf)


def _attended(
    query: Expr,
    key: Expr,
    value: Expr,
    mask: Expr | None,
    bias: Expr | None,
    *,
    mask_filter_value: float = _FILTER,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Expr:
    (batch, heads, queries, _), keys = shape_of(query), shape_of(key)[2]
    filtered = None
    if mask is not None:
        filtered = ops.where(_kept_keys(mask, batch, keys), 0, ops.full((), mask_filter_value, dtype_of(query)))
    is_square = bool(unidirectional) and queries == keys
    conditions = visible(queries, keys, keys - queries, -1, 0) if unidirectional and not is_square else []
    added = _masked(conditions, [filtered, bias], (batch, heads, queries, keys))
    return heads_joined(ops.nn.scaled_dot_product_attention(query, key, value, added, scale or None, is_square))


def self_attention(
    scope: Scope,
    projected: Expr,
    mask: Expr | None,
    past: Expr | None,
    bias: Expr | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **options: Any,
) -> list[Expr]:
    """`projected` has the queries, keys and values side by side. A cache has the keys and values on its first axis."""
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    parts = pieces(scope, projected, qkv_hidden_sizes or [shape_of(projected)[2] // 3] * 3, 2)
    query, key, value = (by_head(x, num_heads, "num_heads") for x in parts)
    if past is not None:
        key, value = (ops.concat([ops.take(past, at, 0), x], 2) for at, x in enumerate((key, value)))
    present = [ops.stack([key, value])] if shape_of(key) == shape_of(value) else []
    return [_attended(query, key, value, mask, bias, **options), *present]


@extends("com.microsoft.Attention")
def attention(
    node: Node,
    x: Expr,
    weight: Expr,
    bias: Expr | None = None,
    mask: Expr | None = None,
    past: Expr | None = None,
    attention_bias: Expr | None = None,
    past_length: Expr | None = None,
    **options: Any,
) -> list[Expr]:
    return self_attention(node.scope, total(node.scope, x @ weight, bias), mask, past, attention_bias, **options)


@extends("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    node: Node,
    query: Expr,
    key: Expr | None = None,
    value: Expr | None = None,
    bias: Expr | None = None,
    mask: Expr | None = None,
    attention_bias: Expr | None = None,
    past_key: Expr | None = None,
    past_value: Expr | None = None,
    past_length: Expr | None = None,
    indirection: Expr | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> list[Expr]:
    """Keys and values of 4 axes are already split into heads, and have their bias."""
    _refuse(past_sequence_length=past_length, cache_indirection=indirection, qk=node.uses(3))
    if key is None or value is None:
        raise UnsupportedError("Supple does not support MultiHeadAttention on packed operands")
    parts = [query, key, value]
    if bias is not None:
        width = shape_of(query)[2]
        biases = pieces(node.scope, bias, [width, width, size_of(bias) - 2 * width], 0)
        parts = [x + own if rank_of(x) == 3 else x for x, own in zip(parts, biases, strict=True)]
    query, key, value = (by_head(x, num_heads, "num_heads") for x in parts)
    if past_key is not None and past_value is not None:
        key, value = ops.concat([past_key, key], 2), ops.concat([past_value, value], 2)
    return [_attended(query, key, value, mask, attention_bias, **options), key, value]


def _rotated(x: Expr, positions: Expr, cosines: Expr, sines: Expr, interleaved: int, width: Dim = 0) -> Expr:
    """Turns pairs among the first `width` features of each head, by the angles of `positions[batch, token]`."""
    *leading, features = shape_of(x)
    half = (width or 2 * shape_of(cosines)[1]) // 2
    cosine, sine = (
        stretched(ops.expand_dims(ops.nn.embedding(ops.narrow(table, 1, 0, half), positions), 1), (*leading, half))
        for table in (cosines, sines)
    )
    first, second = (
        ops.narrow(x, 3, at, half, 2) if interleaved else ops.narrow(x, 3, at * half, half) for at in (0, 1)
    )
    pairs = ops.stack([first * cosine - second * sine, second * cosine + first * sine], -1 if interleaved else -2)
    turned = ops.reshape(pairs, (*leading, 2 * half))
    return turned if features == 2 * half else ops.concat([turned, ops.narrow(x, 3, 2 * half, features - 2 * half)], 3)


@extends("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    node: Node,
    x: Expr,
    positions: Expr,
    cosines: Expr,
    sines: Expr,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Expr:
    """`positions` has one for each token, or is that of the first."""
    heads = by_head(x, num_heads or shape_of(x)[-1] // (2 * shape_of(cosines)[1]), "num_heads")
    if rank_of(positions) < 2:
        positions = ops.expand_dims(ops.arange(shape_of(heads)[2]) + ops.reshape(positions, ()), 0)
    turned = _rotated(heads, positions, cosines, sines, interleaved, rotary_embedding_dim)
    return heads_joined(turned) if rank_of(x) == 3 else turned


def _appended(past: Expr | None, new: Expr, starts: Expr, capacity: Dim) -> Expr:
    """A cache of `capacity` rows: each sequence's past up to its start, then its new rows, then zeros."""
    batch, heads, count, features = shape_of(new)
    offsets = along(ops.arange(capacity), 2, 4) - along(starts, 0, 4)
    rows = ops.broadcast_to(ops.clip(offsets, 0, count - 1), (batch, heads, capacity, features))
    cache = ops.where(ops.logical_and(offsets >= 0, offsets < count), ops.gather_elements(new, rows, 2, wrap=False), 0)
    if past is None:
        return cache
    return ops.where(offsets < 0, ops.nn.pad(past, [0, 0, 0, 0, 0, capacity - shape_of(past)[2], 0, 0]), cache)


def _spelled_out(
    query: Expr, key: Expr, value: Expr, mask: Expr, scale: float, softcap: float, sinks: Expr | None
) -> Expr:
    """Attention whose logits are capped, or where each head has one more logit, of a key without a value."""
    heads, dtype = shape_of(query)[1], dtype_of(query)
    key, value = (ops.repeat(x, heads // shape_of(x)[1], 1) for x in (key, value))
    logits = query @ moved(key, 2, 3) * scale
    logits = ops.tanh(logits / softcap) * softcap if softcap else logits
    logits = ops.where(mask, logits, -math.inf) if dtype_of(mask) == "bool" else logits + mask
    spread = ops.logsumexp(logits, -1, True)
    spread = spread if sinks is None else ops.log_add_exp(spread, along(cast(sinks, dtype), 1, 4))
    return ops.matmul(ops.exp(logits - spread), value)


@extends("com.microsoft.GroupQueryAttention")
def group_query_attention(
    node: Node,
    query: Expr,
    key: Expr | None,
    value: Expr | None,
    past_key: Expr | None,
    past_value: Expr | None,
    last_positions: Expr,
    longest: Expr,
    cosines: Expr | None = None,
    sines: Expr | None = None,
    positions: Expr | None = None,
    bias: Expr | None = None,
    sinks: Expr | None = None,
    *others: Expr | None,
    kv_num_heads: int,
    num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> list[Expr]:
    """Sequences are padded on the right. If the `longest` is just the new tokens, they are a prompt, with no past."""
    _refuse(further_inputs=any(x is not None for x in others))
    scope, (batch, count, width) = node.scope, shape_of(query)
    if key is None or value is None:
        features = width // (num_heads + 2 * kv_num_heads)
        query, key, value = pieces(scope, query, [features * n for n in (num_heads, kv_num_heads, kv_num_heads)], 2)
    query, key, value = (
        by_head(x, n, "the heads") for x, n in ((query, num_heads), (key, kv_num_heads), (value, kv_num_heads))
    )
    keys, ends = scope.size(longest), cast(ops.reshape(last_positions, (batch,)), "int64") + 1
    starts = scope.bind(ops.multiply(ops.subtract(ends, count), arith.minimum(arith.maximum(keys - count, 0), 1)))
    held = 0 if past_key is None else shape_of(past_key)[2]
    is_inside = ops.logical_and(ops.logical_and(starts >= 0, starts <= held), ends <= keys)
    scope.assume(is_inside, "GroupQueryAttention: the lengths of the sequences do not fit the cache")
    scope.check(count, "<=", keys, "GroupQueryAttention: the total length is less than that of the new tokens")
    if do_rotary:
        if cosines is None or sines is None:
            raise SuppleValueError("do_rotary needs the cosines and sines")
        positions = along(starts, 0, 2) + ops.arange(count) if positions is None else positions
        query, key = (_rotated(x, positions, cosines, sines, rotary_interleaved) for x in (query, key))
    capacity = keys if held == 0 else scope.named(arith.maximum(keys, held))
    caches = [scope.bind(_appended(*pair, starts, capacity)) for pair in ((past_key, key), (past_value, value))]
    key, value = (ops.narrow(x, 2, 0, keys) for x in caches)
    conditions = visible(count, keys, along(starts, 0, 4), local_window_size - 1, 0)
    mask = _masked(conditions, [bias], (batch, num_heads, count, keys))
    assert mask is not None
    sinks = ops.zeros((1,)) if sinks is None and smooth_softmax == 1 else sinks
    if softcap or sinks is not None:
        factor = scale or 1 / math.sqrt(arith.evaluate(shape_of(query)[3], {}))
        return [heads_joined(_spelled_out(query, key, value, mask, factor, softcap, sinks)), *caches]
    return [heads_joined(ops.nn.scaled_dot_product_attention(query, key, value, mask, scale or None)), *caches]
