"""`Attention`, which stays one operator wherever its logits and weights need not exist."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from supple import dtypes, ops
from supple.arith import Dim
from supple.errors import SuppleValueError
from supple.frontends.onnx.branches import Outcome
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.scope import stretched
from supple.frontends.onnx.tensors import dtype_for
from supple.ir.expr import Expr
from supple.ir.values import along, cast, dtype_of, moved, rank_of, shape_of
from supple.ops import validate


def by_head(x: Expr, heads: Dim, name: str) -> Expr:
    if rank_of(x) != 3:
        return x
    batch, length, features = shape_of(x)
    return moved(ops.reshape(x, (batch, length, validate.integer(heads, name, 1), features // heads)), 2, 1)


def heads_joined(x: Expr) -> Expr:
    batch, heads, length, features = shape_of(x)
    return ops.reshape(moved(x, 1, 2), (batch, length, heads * features))


def visible(queries: Dim, keys: Dim, offset: Expr | Dim, before: int, after: int) -> list[Expr]:
    """The bounds on a key's distance from query `i`, which stands at `offset + i`. A negative bound is none."""
    distance = ops.arange(keys) - ops.add(along(ops.arange(queries), 0, 2), offset)
    return [distance >= -before] * (before >= 0) + [distance <= after] * (after >= 0)


def _mask(node: Node, given: Expr | None, conditions: list[Expr], logits: Sequence[Dim], dtype: str) -> Expr | None:
    if given is not None:
        is_bool = dtype_of(given) == "bool"
        if node.version >= 24:  # a mask may be shorter than the keys, and then hides the rest
            node.scope.check(shape_of(given)[-1], "<=", logits[-1], "Attention: the mask is longer than the keys")
            widths = [*[0] * (2 * rank_of(given) - 1), logits[-1] - shape_of(given)[-1]]
            if widths[-1] != 0:
                given = ops.nn.pad(
                    given if is_bool else cast(given, dtype), widths, pad_value=0 if is_bool else -math.inf
                )
        given = stretched(given, logits)
        if not is_bool:
            return reduce(lambda bias, holds: ops.where(holds, bias, -math.inf), conditions, cast(given, dtype))
        conditions = [given, *conditions]
    return reduce(ops.logical_and, conditions) if conditions else None


@converts("Attention")
def attention(
    node: Node,
    query: Expr,
    key: Expr,
    value: Expr,
    mask: Expr | None = None,
    past_key: Expr | None = None,
    past_value: Expr | None = None,
    lengths: Expr | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> Outcome:
    dtype, is_flat = dtype_of(query), rank_of(query) == 3
    precision = dtype_for(softmax_precision) if softmax_precision else dtype
    if softcap or node.uses(3) or dtype_of(value) != dtype or precision not in (dtype, dtypes.widened(dtype)):
        return node.expand()
    if (past_key is None) != (past_value is None) or (past_key and lengths):
        raise SuppleValueError("Attention takes past keys and values together, and neither with nonpad_kv_seqlen")
    query = by_head(query, q_num_heads, "q_num_heads")
    key, value = (by_head(x, kv_num_heads, "kv_num_heads") for x in (key, value))
    offset: Expr | Dim = 0
    if past_key and past_value:
        key, value, offset = ops.concat([past_key, key], 2), ops.concat([past_value, value], 2), shape_of(past_key)[2]
    (batch, heads, queries, _), keys = shape_of(query), shape_of(key)[2]
    conditions = []
    if lengths:
        conditions, offset = [ops.arange(keys) < along(lengths, 0, 4)], ops.subtract(along(lengths, 0, 4), queries)
    causal = bool(is_causal) and offset == 0
    after = (-1 if causal else 0) if is_causal else right_window_size
    conditions += visible(queries, keys, offset, left_window_size, after)
    mask = _mask(node, mask, conditions, (batch, heads, queries, keys), dtype)
    result = ops.nn.scaled_dot_product_attention(query, key, value, mask, scale, causal)
    return [heads_joined(result) if is_flat else result, key, value]
