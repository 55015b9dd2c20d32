"""Pools over regions of interest, and convolutions whose taps are displaced. Both read images between their pixels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from supple import arith, ops
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.operators.windows import Windows
from supple.ir.expr import Expr
from supple.ir.values import along, cast, dtype_of, moved, shape_of
from supple.ops import validate
from supple.ops.composites.regions import aligned_regions, corners_of, neighbours, pooled_regions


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
    validate.choice(coordinate_transformation_mode, ("half_pixel", "output_half_pixel"), "the coordinate mode")
    node.scope.assume(images >= 0, "RoiAlign: the index of an image is negative")
    is_centered, bins = (
        node.version >= 16 and coordinate_transformation_mode == "half_pixel",
        (output_height, output_width),
    )
    validate.choice(mode, ("avg", "max"), "mode")
    kind = "max of corners" if mode == "max" else mode  # as the standard's reference has it
    return aligned_regions(
        node.scope, x, boxes * spatial_scale - 0.5 * is_centered, images, bins, sampling_ratio, is_centered, kind
    )


@converts("MaxRoiPool")
def roi_pool(node: Node, x: Expr, boxes: Expr, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Expr:
    return pooled_regions(node.scope, x, boxes, pooled_shape, spatial_scale)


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
        by_axis.append(neighbours(cast(starts + taps, dtype) + ops.take(shifts, at, 0), size))
    sources = ops.reshape(ops.arange(channels), (offset_group, channels // offset_group, *[1] * (2 * rank)))
    columns = reduce(ops.add, corners_of(x, [along(ops.arange(batch), 0, axes), sources], by_axis))
    if mask is not None:
        columns = columns * ops.reshape(mask, (batch, offset_group, 1, *kernel, *counts))
    depth = channels // group * arith.product(kernel)
    grouped = ops.reshape(columns, (batch, group, depth, arith.product(counts)))
    total = ops.reshape(ops.reshape(weight, (group, features // group, depth)) @ grouped, (batch, features, *counts))
    return total if bias is None else ops.add(total, along(bias, 1, 2 + rank))
