"""Selection. Where the number of results depends on the data, they are counted first, and the count gets a symbol."""

from __future__ import annotations

from collections.abc import Callable

from supple import arith, ops
from supple.errors import SuppleValueError, UnsupportedError
from supple.ir.expr import Expr
from supple.ir.values import cast, dtype_of, moved, rank_of, reshaped, scalar, shape_of, size_of
from supple.ops import validate
from supple.ops.composites.define import Place, as_tensor, composite
from supple.ops.validate import Axes


def coordinates(place: Place, x: Expr) -> Expr:
    """A row for each element that is not zero."""
    chosen = place.bind(cast(x, "bool"))
    return ops.nonzero_static(chosen, place.size(ops.sum(cast(chosen, "int64"))))


@composite()
def nonzero(place: Place, x: Expr) -> Expr:
    """A column of coordinates for each element that is not zero."""
    return ops.permute_dims(coordinates(place, x if rank_of(x) else ops.flatten(x)))


def distinct(place: Place, x: Expr, axis: int | None, is_sorted: bool, order_of: Callable[[Expr], Expr]) -> list[Expr]:
    """The distinct slices along `axis`, where each first occurs, which of them each slice is, and their counts.

    `order_of` gives the stable lexicographic order of the rows of a matrix.
    """
    x, at = (ops.flatten(x), 0) if axis is None else (x, validate.axis(axis, rank_of(x)))
    count, *others = shape_of(moved(x, at, 0))
    rows = place.bind(reshaped(moved(x, at, 0), (count, arith.product(others))))
    order, ranks = order_of(rows), ops.arange(count)
    current, previous = (ops.take(rows, ops.take(order, ranks - back), 0) for back in (0, 1))
    same = ops.logical_or(ops.equal(current, previous), ops.logical_and(ops.isnan(current), ops.isnan(previous)))
    is_first = ops.logical_or(ops.logical_not(ops.all(same, 1)), ops.equal(ranks, 0))
    starts = ops.flatten(coordinates(place, is_first))
    ends = ops.narrow(ops.concat([starts, ops.full((1,), count, "int64")]), 0, 1, size_of(starts))
    firsts, counts = ops.take(order, starts), ends - starts
    groups = ops.scatter_elements(ranks, order, ops.cumsum(cast(is_first, "int64"), 0) - 1)
    if not is_sorted:
        by_appearance = ops.argsort(firsts, dtype="int64")
        firsts, counts = ops.take(firsts, by_appearance), ops.take(counts, by_appearance)
        groups = ops.take(ops.argsort(by_appearance, dtype="int64"), groups)
    return [ops.take(x, firsts, at), firsts, groups, counts]


def _sorted_rows(rows: Expr) -> Expr:
    count, width = shape_of(rows)
    if not isinstance(width, int):
        raise UnsupportedError(f"the slices must have a fixed size, not {width}")
    order: Expr = ops.arange(count)
    for column in reversed(range(width)):
        order = ops.take(order, ops.argsort(ops.take(ops.take(rows, column, 1), order), dtype="int64"))
    return order


@composite()
def unique(
    place: Place,
    x: Expr,
    sorted: bool = True,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
) -> Expr | list[Expr]:
    """The distinct elements, or slices along `axis`. With any of the three options, a tuple that starts with those."""
    values, *others = distinct(place, x, axis, sorted, _sorted_rows)
    wanted = [x for x, flag in zip(others, (return_index, return_inverse, return_counts), strict=True) if flag]
    return [values, *wanted] if wanted else values


@composite()
def median(place: Place, x: Expr, axis: Axes | None = None, keepdims: bool = False) -> Expr | tuple[Expr, Expr]:
    """The lower median of all elements; or those along one `axis`, with their indices. NaN counts as the median."""
    axes = validate.axes(axis or None, rank_of(x)) if axis != 0 else (0,)
    if axis in (None, ()):
        values, _ = _middle(ops.flatten(x), 0)
        return reshaped(values, [1] * (rank_of(x) * keepdims))
    if len(axes) != 1:
        raise SuppleValueError(f"takes one axis or none, not {list(axes)}")
    values, indices = _middle(x, axes[0])
    return (values, indices) if keepdims else (ops.squeeze(values, axes), ops.squeeze(indices, axes))


def _middle(x: Expr, axis: int) -> tuple[Expr, Expr]:
    middle = ops.narrow(ops.argsort(x, axis, dtype="int64"), axis, (shape_of(x)[axis] - 1) // 2, 1)
    is_nan = ops.isnan(x)
    indices = ops.where(ops.any(is_nan, axis, True), ops.argmax(cast(is_nan, "int8"), axis, True), middle)
    return ops.gather_elements(x, indices, axis), indices


@composite()
def dynamic_strided_slice(place: Place, x: Expr, begin: Expr, end: Expr, strides: Expr) -> Expr:
    """Python's slice of each axis, with the bounds and the steps in tensors."""
    for bounds in (begin, end, strides):
        place.check(size_of(bounds), "==", rank_of(x), "dynamic_strided_slice: each axis needs its bounds and its step")
    for axis, size in enumerate(shape_of(x)):
        first, last, step = (ops.take(cast(values, "int64"), axis) for values in (begin, end, strides))
        back = cast(step < 0, "int64")
        first, last = (
            ops.clip(ops.where(at < 0, ops.add(at, size), at), -back, ops.subtract(size, back)) for at in (first, last)
        )
        count = place.size(ops.maximum(-ops.floor_divide(first - last, step), 0))
        x = ops.take(x, first + ops.arange(count) * step, axis)
    return x


def surviving_boxes(
    place: Place, corners: Expr, scores: Expr, most: Expr, overlap: Expr, least_score: Expr | None
) -> Expr:
    """The image, the class and the number of each box that no better one overlaps, best first within each class."""
    place.check(shape_of(corners)[-1], "==", 4, "a box has 4 coordinates")
    first, second = (ops.narrow(corners, -1, start, 2) for start in (0, 2))
    boxes = ops.concat([ops.minimum(first, second), ops.maximum(first, second)], -1)
    order = ops.argsort(scores, descending=True, dtype="int64")
    is_eligible = ops.ones(shape_of(scores), "bool") if least_score is None else scores > scalar(least_score)
    kept = ops.image.suppress_overlaps(boxes, order, is_eligible, scalar(most), scalar(overlap))
    found = place.bind(coordinates(place, kept))
    return ops.concat([ops.narrow(found, 1, 0, 2), ops.expand_dims(ops.gather_nd(order, found), 1)], 1)


@composite("vision")
def all_class_non_max_suppression(
    place: Place,
    boxes: Expr,
    scores: Expr,
    max_output_boxes_per_class: Expr,
    iou_threshold: Expr,
    score_threshold: Expr,
    output_format: str = "onnx",
) -> tuple[Expr, Expr]:
    """A row for every score, of which the first hold what ONNX's operator gives and the rest 0; and that count."""
    validate.choice(output_format, ("onnx",), "output_format")
    overlap, least = (as_tensor(x, dtype_of(scores)) for x in (iou_threshold, score_threshold))
    rows = surviving_boxes(place, boxes, scores, as_tensor(max_output_boxes_per_class, "int64"), overlap, least)
    count = shape_of(rows)[0]
    whole = ops.slice_scatter(ops.zeros((size_of(scores), 3), "int64"), rows, 0, count)
    return whole, ops.full((1,), count, "int64")
