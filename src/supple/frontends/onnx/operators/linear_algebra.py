"""Matrix products and determinants."""

from __future__ import annotations

from collections.abc import Sequence

from supple import dtypes, ops
from supple.errors import SuppleValueError
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.loops import TRUE, Iteration, iterate
from supple.frontends.onnx.scope import Scope, stretched
from supple.ir.expr import Expr
from supple.ir.values import along, cast, dtype_of, moved, rank_of, shape_of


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


@converts("Det")
def determinant(node: Node, x: Expr) -> Expr:
    """Gaussian elimination, with the largest element of each column as its pivot."""
    *batch, rows, size = shape_of(x)
    node.scope.check(rows, "==", size, "Det: the matrices must be square")
    lines = along(ops.arange(size), 0, 2)

    def step(_: Scope, at: Expr, state: Sequence[Expr]) -> Iteration:
        matrix, total = state
        column = ops.expand_dims(ops.take(matrix, at, -1), -1)
        best = ops.argmax(ops.where(lines >= at, ops.abs(column), -1), -2, True)
        chosen = ops.gather_elements(matrix, ops.broadcast_to(best, (*batch, 1, size)), -2)
        # The row at `at` moves to the pivot's place. The pivot's own row is not needed again.
        swapped = ops.where(ops.equal(lines, best), ops.expand_dims(ops.take(matrix, at, -2), -2), matrix)
        pivot, below = (ops.expand_dims(ops.take(part, at, -1), -1) for part in (chosen, swapped))
        rest = swapped - ops.where(ops.equal(pivot, 0), 0, below / pivot) * chosen
        return Iteration(TRUE, [rest, total * ops.reshape(ops.where(ops.equal(best, at), pivot, -pivot), batch)], [])

    initial = [cast(x, "float64"), ops.ones(batch, "float64")]
    return cast(iterate(node.scope, ops.full((), size, "int64"), TRUE, initial, step)[1], dtype_of(x))
