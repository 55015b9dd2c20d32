"""Selection. Where the number of results depends on the data, they are counted first, and the count gets a symbol."""

from __future__ import annotations

from collections.abc import Sequence

from supple import arith, ops
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.loops import TRUE, Iteration, iterate
from supple.frontends.onnx.scope import Scope
from supple.frontends.onnx.values import moved, reshaped, scalar, size_of
from supple.ir.expr import Expr
from supple.ir.values import cast, rank_of, shape_of
from supple.ops import validate


def _coordinates(scope: Scope, x: Expr) -> Expr:
    """A row for each element that is not zero."""
    chosen = scope.bind(cast(x, "bool"))
    return ops.nonzero_static(chosen, scope.size(ops.sum(cast(chosen, "int64"))))


@converts("NonZero")
def nonzero(node: Node, x: Expr) -> Expr:
    return ops.permute_dims(_coordinates(node.scope, x))


@converts("Compress")
def compress(node: Node, x: Expr, condition: Expr, *, axis: int | None = None) -> Expr:
    return ops.take(x, ops.flatten(_coordinates(node.scope, ops.flatten(condition))), axis)


@converts("TopK")
def top_k(node: Node, x: Expr, k: Expr | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Expr]:
    found = ops.topk(x, node.scope.size(k), axis, largest=bool(largest), dtype="int64")
    return [found[0], found[1]]


def _sorted_rows(scope: Scope, rows: Expr) -> Expr:
    """The stable lexicographic order of the rows of a matrix: that of one stable sort for each column, last first."""
    count, width = shape_of(rows)

    def step(_: Scope, at: Expr, state: Sequence[Expr]) -> Iteration:
        column = ops.take(ops.take(rows, ops.subtract(width - 1, at), 1), state[0])
        return Iteration(TRUE, [ops.take(state[0], ops.argsort(column, dtype="int64"))], [])

    if width == 1:
        return ops.argsort(ops.flatten(rows), dtype="int64")
    return iterate(scope, ops.full((), width, "int64"), TRUE, [ops.arange(count)], step)[0]


@converts("Unique")
def unique(node: Node, x: Expr, *, axis: int | None = None, sorted: int = 1) -> list[Expr]:
    scope = node.scope
    x, at = (ops.flatten(x), 0) if axis is None else (x, validate.axis(axis, rank_of(x)))
    count, *others = shape_of(moved(x, at, 0))
    rows = scope.bind(reshaped(moved(x, at, 0), (count, arith.product(others))))
    order, ranks = _sorted_rows(scope, rows), ops.arange(count)
    current, previous = (ops.take(rows, ops.take(order, ranks - back), 0) for back in (0, 1))
    same = ops.logical_or(ops.equal(current, previous), ops.logical_and(ops.isnan(current), ops.isnan(previous)))
    is_first = ops.logical_or(ops.logical_not(ops.all(same, 1)), ops.equal(ranks, 0))
    starts = ops.flatten(_coordinates(scope, is_first))
    ends = ops.narrow(ops.concat([starts, ops.full((1,), count, "int64")]), 0, 1, size_of(starts))
    firsts, counts = ops.take(order, starts), ends - starts
    groups = ops.scatter_elements(ranks, order, ops.cumsum(cast(is_first, "int64"), 0) - 1)
    if not sorted:
        by_appearance = ops.argsort(firsts, dtype="int64")
        firsts, counts = ops.take(firsts, by_appearance), ops.take(counts, by_appearance)
        groups = ops.take(ops.argsort(by_appearance, dtype="int64"), groups)
    return [ops.take(x, firsts, at), firsts, groups, counts]


@converts("NonMaxSuppression")
def non_max_suppression(
    node: Node,
    boxes: Expr,
    scores: Expr,
    most: Expr | None = None,
    overlap: Expr | None = None,
    least_score: Expr | None = None,
    *,
    center_point_box: int = 0,
) -> Expr:
    first, second = (ops.narrow(boxes, -1, start, 2) for start in (0, 2))
    node.scope.check(shape_of(boxes)[-1], "==", 4, "NonMaxSuppression: a box has 4 coordinates")
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = ops.concat([ops.minimum(first, second), ops.maximum(first, second)], -1)
    order = ops.argsort(scores, descending=True, dtype="int64")
    is_eligible = ops.ones(shape_of(scores), "bool") if least_score is None else scores > scalar(least_score)
    limit = ops.zeros((), "int64") if most is None else scalar(most)
    kept = ops.image.suppress_overlaps(
        corners, order, is_eligible, limit, ops.zeros(()) if overlap is None else scalar(overlap)
    )
    found = node.scope.bind(_coordinates(node.scope, kept))
    return ops.concat([ops.narrow(found, 1, 0, 2), ops.expand_dims(ops.gather_nd(order, found), 1)], 1)
