"""Pools over regions of interest, and convolutions whose taps are displaced. Both read images between their pixels."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce

from supple import arith, ops
from supple.arith import Dim
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.operators.windows import Windows
from supple.frontends.onnx.values import along, moved
from supple.ir.expr import Expr
from supple.ir.values import cast, dtype_of, shape_of
from supple.ops import validate

_Tap = tuple[Expr, Expr]  # a position on one axis, and its weight


def _neighbours(x: Expr, size: Dim) -> list[_Tap]:
    """The two pixels around a coordinate. One that lies outside the image has no weight."""
    below = ops.floor(x)
    return [
        (cast(ops.where(inside, at, 0), "int64"), ops.where(inside, weight, 0))
        for at, weight in ((below, 1 - (x - below)), (below + 1, x - below))
        for inside in [ops.logical_and(at >= 0, at < size)]
    ]


def _corners(x: Expr, leading: Sequence[Expr], by_axis: Sequence[Sequence[_Tap]]) -> list[Expr]:
    """The weighted pixel at each combination of taps. `leading` index the axes before the spatial ones."""
    return [
        ops.index_tensor(x, [*leading, *positions]) * reduce(ops.multiply, weights)
        for taps in itertools.product(*by_axis)
        for positions, weights in [zip(*taps, strict=True)]
    ]


@converts("RoiAlign")
def roi_align(
    node: Node,
    x: Expr,
    boxes: Expr,
    images: Expr,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Expr:
    """Works over the axes (box, channel, row, column, row in a bin, column in a bin).

    Every bin gets as many samples as the largest box needs, and those that its own box does not need are masked.
    """
    validate.choice(mode, ("avg", "max"), "mode")
    validate.choice(coordinate_transformation_mode, ("half_pixel", "output_half_pixel"), "the coordinate mode")
    scope, dtype, (_, channels, height, width) = node.scope, dtype_of(x), shape_of(x)
    scope.check(shape_of(boxes)[1], "==", 4, "RoiAlign: a box has 4 coordinates")
    scope.assume(images >= 0, "RoiAlign: the index of an image is negative")
    is_centered = node.version >= 16 and coordinate_transformation_mode == "half_pixel"
    edges = boxes * spatial_scale - 0.5 * is_centered
    by_axis, needed, counts = [], [], []
    for axis, (size, bins) in enumerate(((height, output_height), (width, output_width))):
        start, end = (along(ops.take(edges, column - axis, 1), 0, 6) for column in (1, 3))
        span = (end - start if is_centered else ops.maximum(end - start, 1)) / bins
        count = ops.full((), sampling_ratio, dtype) if sampling_ratio > 0 else ops.maximum(ops.ceil(span), 0)
        most = scope.size(cast(ops.maximum(ops.extreme(count), 1), "int64"))
        samples = along(ops.arange(most, dtype=dtype), 4 + axis, 6)
        at = start + along(ops.arange(bins, dtype=dtype), 2 + axis, 6) * span + (samples + 0.5) * span / count
        # A sample up to one pixel outside the image takes the value at its edge, and one further out is 0.
        by_axis.append(
            _neighbours(ops.where(ops.logical_and(at >= -1, at <= size), ops.clip(at, 0, size - 1), -2), size)
        )
        needed.append(samples < count)
        counts.append(count)
    corners = _corners(x, [along(images, 0, 6), along(ops.arange(channels), 1, 6)], by_axis)
    is_needed, total = ops.logical_and(*needed), ops.multiply(*counts)
    if mode == "avg":
        pooled = ops.sum(ops.where(is_needed, reduce(ops.add, corners), 0), [4, 5], True) / ops.maximum(total, 1)
    else:  # which the standard takes over the weighted corners, and not over their sums
        peaks = ops.extreme(ops.where(is_needed, reduce(ops.maximum, corners), float("-inf")), [4, 5], True)
        pooled = ops.where(total > 0, peaks, 0)
    return ops.squeeze(pooled, [4, 5])


@converts("MaxRoiPool")
def roi_pool(node: Node, x: Expr, boxes: Expr, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Expr:
    """A box is the index of its image and its corners, which are rounded to pixels. An empty bin gives 0."""
    scope, dtype, (_, channels, *sizes) = node.scope, dtype_of(x), shape_of(x)
    scaled = boxes * spatial_scale
    edges = ops.copysign(ops.floor(ops.abs(scaled) + 0.5), scaled)
    positions, inside = [], []
    for axis, (size, bins) in enumerate(zip(sizes, pooled_shape, strict=True)):
        start, end = (along(ops.take(edges, column - axis, 1), 0, 6) for column in (2, 4))
        span, at = ops.maximum(end - start + 1, 1) / bins, along(ops.arange(bins, dtype=dtype), 2 + axis, 6)
        low, high = (ops.clip(start + offset, 0, size) for offset in (ops.floor(at * span), ops.ceil((at + 1) * span)))
        most = scope.size(cast(ops.maximum(ops.extreme(high - low), 1), "int64"))
        pixels = low + along(ops.arange(most, dtype=dtype), 4 + axis, 6)
        inside.append(pixels < high)
        positions.append(cast(ops.where(inside[-1], pixels, 0), "int64"))
    images = along(cast(ops.take(boxes, 0, 1), "int64"), 0, 6)
    values, counts = (
        ops.index_tensor(x, [images, along(ops.arange(channels), 1, 6), *positions]),
        ops.logical_and(*inside),
    )
    return ops.where(ops.any(counts, [4, 5]), ops.extreme(ops.where(counts, values, float("-inf")), [4, 5]), 0)


@converts("DeformConv")
def deformable_convolution(
    node: Node,
    x: Expr,
    weight: Expr,
    offsets: Expr,
    bias: Expr | None = None,
    mask: Expr | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Expr:
    """Gathers over the axes (image, offset group, channel in it, *taps, *windows), and then takes one product."""
    (batch, channels, *sizes), (features, _, *kernel), counts = shape_of(x), shape_of(weight), shape_of(offsets)[2:]
    windows, rank, dtype = Windows.of(sizes, kernel, strides, dilations, pads), len(sizes), dtype_of(x)
    axes = 3 + 2 * rank
    shifts = moved(ops.reshape(offsets, (batch, offset_group, 1, *kernel, rank, *counts)), 3 + rank, 0)
    by_axis = []
    for at, size in enumerate(sizes):
        fitting = (size + arith.total(windows.padding[at::rank]) - windows.spans[at]) // windows.strides[at] + 1
        node.scope.check(counts[at], "==", fitting, "DeformConv: each window needs its own offsets")
        taps = along(ops.arange(kernel[at]), 3 + at, axes) * windows.dilations[at]
        starts = ops.subtract(
            along(ops.arange(counts[at]), 3 + rank + at, axes) * windows.strides[at], windows.padding[at]
        )
        by_axis.append(_neighbours(cast(starts + taps, dtype) + ops.take(shifts, at, 0), size))
    sources = ops.reshape(ops.arange(channels), (offset_group, channels // offset_group, *[1] * (2 * rank)))
    columns = reduce(ops.add, _corners(x, [along(ops.arange(batch), 0, axes), sources], by_axis))
    if mask is not None:
        columns = columns * ops.reshape(mask, (batch, offset_group, 1, *kernel, *counts))
    depth = channels // group * arith.product(kernel)
    grouped = ops.reshape(columns, (batch, group, depth, arith.product(counts)))
    total = ops.reshape(ops.reshape(weight, (group, features // group, depth)) @ grouped, (batch, features, *counts))
    return total if bias is None else ops.add(total, along(bias, 1, 2 + rank))
