"""Pools over regions of interest."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce

from supple import ops
from supple.arith import Dim
from supple.ir.expr import Expr
from supple.ir.values import along, cast, dtype_of, moved, shape_of
from supple.ops import validate
from supple.ops.composites.define import Place, composite
from supple.ops.validate import Axes

_Tap = tuple[Expr, Expr]  # a position on one axis, and its weight


def neighbours(x: Expr, size: Dim) -> list[_Tap]:
    """The two pixels around a coordinate. One that lies outside the image has no weight."""
    below = ops.floor(x)
    return [
        (cast(ops.where(inside, at, 0), "int64"), ops.where(inside, weight, 0))
        for at, weight in ((below, 1 - (x - below)), (below + 1, x - below))
        for inside in [ops.logical_and(at >= 0, at < size)]
    ]


def corners_of(x: Expr, leading: Sequence[Expr], by_axis: Sequence[Sequence[_Tap]]) -> list[Expr]:
    """The weighted pixel at each combination of taps. `leading` index the axes before the spatial ones."""
    return [
        ops.index_tensor(x, [*leading, *positions]) * reduce(ops.multiply, weights)
        for taps in itertools.product(*by_axis)
        for positions, weights in [zip(*taps, strict=True)]
    ]


def aligned_regions(
    place: Place,
    x: Expr,
    edges: Expr,
    images: Expr,
    pooled_size: Sequence[int],
    sampling_ratio: int,
    may_be_thin: bool,
    mode: str,
) -> Expr:
    """Works over the axes (box, channel, row, column, row in a bin, column in a bin).

    Every bin gets as many samples as the largest box needs, and those that its own box does not need are masked.
    """
    dtype, (_, channels, *sizes) = dtype_of(x), shape_of(x)
    place.check(shape_of(edges)[1], "==", 4, "a box has 4 coordinates")
    by_axis, needed, counts = [], [], []
    for axis, (size, bins) in enumerate(zip(sizes, pooled_size, strict=True)):
        start, end = (along(ops.take(edges, column - axis, 1), 0, 6) for column in (1, 3))
        span = (end - start if may_be_thin else ops.maximum(end - start, 1)) / bins
        count = ops.full((), sampling_ratio, dtype) if sampling_ratio > 0 else ops.maximum(ops.ceil(span), 0)
        most = place.size(cast(ops.maximum(ops.extreme(count), 1), "int64"))
        samples = along(ops.arange(most, dtype=dtype), 4 + axis, 6)
        at = start + along(ops.arange(bins, dtype=dtype), 2 + axis, 6) * span + (samples + 0.5) * span / count
        # A sample up to one pixel outside the image takes the value at its edge, and one further out is 0.
        by_axis.append(
            neighbours(ops.where(ops.logical_and(at >= -1, at <= size), ops.clip(at, 0, size - 1), -2), size)
        )
        needed.append(samples < count)
        counts.append(count)
    corners = corners_of(x, [along(images, 0, 6), along(ops.arange(channels), 1, 6)], by_axis)
    is_needed, total = ops.logical_and(*needed), ops.multiply(*counts)
    if mode == "avg":
        pooled = ops.sum(ops.where(is_needed, reduce(ops.add, corners), 0), [4, 5], True) / ops.maximum(total, 1)
    else:
        values = reduce(ops.add if mode == "max" else ops.maximum, corners)
        peaks = ops.extreme(ops.where(is_needed, values, float("-inf")), [4, 5], True)
        pooled = ops.where(total > 0, peaks, 0)
    return ops.squeeze(pooled, [4, 5])


def pooled_regions(place: Place, x: Expr, boxes: Expr, pooled_shape: Sequence[int], spatial_scale: float) -> Expr:
    """A box is the index of its image and its corners, which are rounded to pixels. An empty bin gives 0."""
    dtype, (_, channels, *sizes) = dtype_of(x), shape_of(x)
    scaled = boxes * spatial_scale
    edges = ops.copysign(ops.floor(ops.abs(scaled) + 0.5), scaled)
    positions, inside = [], []
    for axis, (size, bins) in enumerate(zip(sizes, pooled_shape, strict=True)):
        start, end = (along(ops.take(edges, column - axis, 1), 0, 6) for column in (2, 4))
        span, at = ops.maximum(end - start + 1, 1) / bins, along(ops.arange(bins, dtype=dtype), 2 + axis, 6)
        low, high = (ops.clip(start + offset, 0, size) for offset in (ops.floor(at * span), ops.ceil((at + 1) * span)))
        most = place.size(cast(ops.maximum(ops.extreme(high - low), 1), "int64"))
        pixels = low + along(ops.arange(most, dtype=dtype), 4 + axis, 6)
        inside.append(pixels < high)
        positions.append(cast(ops.where(inside[-1], pixels, 0), "int64"))
    images = along(cast(ops.take(boxes, 0, 1), "int64"), 0, 6)
    values, counts = (
        ops.index_tensor(x, [images, along(ops.arange(channels), 1, 6), *positions]),
        ops.logical_and(*inside),
    )
    return ops.where(ops.any(counts, [4, 5]), ops.extreme(ops.where(counts, values, float("-inf")), [4, 5]), 0)


@composite("vision")
def roi_align(
    place: Place,
    data: Expr,
    rois: Expr,
    pooled_size: Axes,
    spatial_scale: float,
    sample_ratio: int = -1,
    aligned: bool = False,
    layout: str = "NCHW",
    mode: str = "avg",
) -> Expr:
    """A region is the index of its image and its corners, which `aligned` takes as they are, with no least size.

    A caller that counts from the centres of pixels subtracts the half itself.
    """
    validate.choice(layout, ("NCHW", "NHWC"), "layout")
    validate.choice(mode, ("avg", "max"), "mode")
    channel, bins = layout.index("C"), validate.integers(pooled_size, 2, "pooled_size", 1)
    images, boxes = cast(ops.take(rois, 0, 1), "int64"), ops.narrow(rois, 1, 1, 4) * spatial_scale
    return moved(
        aligned_regions(place, moved(data, channel, 1), boxes, images, bins, sample_ratio, aligned, mode),
        1,
        channel,
    )


@composite("vision")
def roi_pool(
    place: Place, data: Expr, rois: Expr, pooled_size: Axes, spatial_scale: float, layout: str = "NCHW"
) -> Expr:
    validate.choice(layout, ("NCHW",), "layout")
    return pooled_regions(place, data, rois, validate.integers(pooled_size, 2, "pooled_size", 1), spatial_scale)
