"""Matrix products."""

from __future__ import annotations

from supple import dtypes, ops
from supple.errors import SuppleValueError
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.scope import Scope, stretched
from supple.frontends.onnx.values import moved
from supple.ir.expr import Expr
from supple.ir.values import cast, dtype_of, rank_of, shape_of


def product(scope: Scope, a: Expr, b: Expr) -> Expr:
    batch = scope.broadcast_shape(shape_of(a)[:-2], shape_of(b)[:-2])
    return ops.matmul(*(stretched(x, (*batch, *shape_of(x)[-2:])) for x in (a, b)))


@converts("MatMul")
def matmul(node: Node, a: Expr, b: Expr) -> Expr:
    return product(node.scope, a, b)


def _scaled(x: Expr, factor: float) -> Expr:
    if factor == 1:
        return x
    return ops.multiply(x if dtypes.is_float(dtype_of(x)) or factor.is_integer() else cast(x, "float64"), factor)


@converts("Gemm")
def gemm(
    node: Node,
    a: Expr,
    b: Expr,
    c: Expr | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Expr:
    if rank_of(b) != 2:
        raise SuppleValueError(f"Gemm: B must be a matrix, not {b.type}")
    dtype, rank = dtype_of(a), rank_of(a)
    a, weight = moved(a, rank - 2, rank - 1) if transA and rank > 1 else a, b if transB else ops.permute_dims(b)
    bias = None if c is None or beta == 0 else stretched(c, (*shape_of(a)[:-1], shape_of(weight)[0]))
    if alpha == 1 and (bias is None or beta == 1):
        return ops.linear(a, weight, bias)
    wide = dtypes.widened(dtype)
    total = _scaled(ops.linear(a, weight, out_dtype=wide), alpha)
    if bias is None:
        return cast(total, dtype)
    terms = total, _scaled(cast(bias, wide), beta)
    return cast(ops.add(*(x if dtype_of(terms[0]) == dtype_of(terms[1]) else cast(x, "float64") for x in terms)), dtype)


@converts("Einsum")
def einsum(node: Node, *operands: Expr, equation: str) -> Expr:
    return ops.einsum(operands, equation)
