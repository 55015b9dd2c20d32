"""Selection. Where the number of results depends on the data, they are counted first, and the count gets a symbol."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from supple import ops
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.loops import TRUE, Iteration, iterate
from supple.frontends.onnx.scope import Scope
from supple.ir.expr import Expr
from supple.ir.values import shape_of
from supple.ops.composites.selection import coordinates, distinct, surviving_boxes


@converts("NonZero")
def nonzero(node: Node, x: Expr) -> Expr:
    return ops.permute_dims(coordinates(node.scope, x))


@converts("Compress")
def compress(node: Node, x: Expr, condition: Expr, *, axis: int | None = None) -> Expr:
    return ops.take(x, ops.flatten(coordinates(node.scope, ops.flatten(condition))), axis)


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
    return distinct(node.scope, x, axis, bool(sorted), partial(_sorted_rows, node.scope))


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
    if center_point_box:
        node.scope.check(shape_of(boxes)[-1], "==", 4, "a box has 4 coordinates")
        middles, sizes = (ops.narrow(boxes, -1, start, 2) for start in (0, 2))
        boxes = ops.concat([middles - sizes / 2, middles + sizes / 2], -1)
    most, overlap = ops.zeros((), "int64") if most is None else most, ops.zeros(()) if overlap is None else overlap
    return surviving_boxes(node.scope, boxes, scores, most, overlap, least_score)
