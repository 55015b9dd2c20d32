"""Converters of matrix products and distances. A product of half types is rounded once, after its bias."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from supple import dtypes, ops
from supple.frontends.torch.aten.common import as_value, aten, broadcast, named, widened
from supple.frontends.torch.aten.reductions import norm
from supple.frontends.torch.convert import Context, Operand, converts, define
from supple.ir.expr import Expr
from supple.ir.values import cast, shape_of

define(named("matmul mm bmm mv dot vdot linalg_matmul"), lambda call, x, y: ops.matmul(*call.promote(x, y)))
define(aten._int_mm, lambda call, x, y: ops.matmul(x, y, call.dtype))
define(aten.linear, lambda call, x, weight, bias: ops.linear(*call.promote(x, weight, bias)))
define(aten.outer, lambda call, x, y: ops.multiply(*call.promote(ops.expand_dims(x, 1), y)))


@converts(aten.einsum)
def einsum(call: Context, equation: str, operands: Sequence[Expr], *, path: Any) -> Expr:
    return ops.einsum(call.promote(*operands), equation)


@converts(aten.bilinear)
def bilinear(call: Context, x: Expr, y: Expr, weight: Expr, bias: Expr | None) -> Expr:
    x, y, weight, bias = widened(call, x, y, weight, bias)
    product = ops.einsum([x, weight, y], "...i,oij,...j->...o")
    return product if bias is None else ops.add(product, bias)


def _added(
    equation: str | None, call: Context, addend: Expr, x: Expr, y: Expr, *, beta: Operand, alpha: Operand
) -> Expr:
    """`beta * addend + alpha * (x @ y)`. A `beta` of 0 ignores the addend, and any NaN in it."""
    wide, factors = dtypes.widened(call.dtype), call.promote(x, y)

    def scaled(value: Expr, factor: Operand) -> Expr:
        return value if factor == 1 else ops.multiply(value, as_value(factor, wide))

    product = ops.einsum(call.promote(*factors, dtype=wide), equation) if equation else ops.matmul(*factors, wide)
    if beta == 0:
        return broadcast(scaled(product, alpha), call.shape)
    return ops.add(scaled(product, alpha), scaled(cast(cast(addend, call.dtype), wide), beta))


define([aten.addmm, aten.addmv, aten.baddbmm], partial(_added, None))
define(aten.addbmm, partial(_added, "bik,bkj->ij"))


def _distances(call: Context, x: Expr, y: Expr, order: float) -> Expr:
    wide = dtypes.widened(call.dtype)
    if shape_of(x)[-1] == 0:
        return ops.zeros(call.shape, wide)
    return norm(ops.abs(ops.subtract(cast(x, wide), cast(y, wide))), order, -1, False, wide)


@converts(aten._cdist_forward, aten.cdist)
def all_distances(call: Context, x: Expr, y: Expr, order: float, compute_mode: int | None) -> Expr:
    return _distances(call, ops.expand_dims(x, -2), ops.expand_dims(y, -3), order)


@converts(aten._pdist_forward, aten.pdist)
def pairwise_distances(call: Context, x: Expr, order: float) -> Expr:
    rows = shape_of(x)[0]
    pairs = ops.nonzero_static(ops.triu(ops.ones((rows, rows), "bool"), 1), call.shape[0])
    first, second = (ops.take(x, ops.take(pairs, side, 1), 0) for side in (0, 1))
    return _distances(call, first, second, order)
