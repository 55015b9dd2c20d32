"""Convolutions, and the sum of patches that undoes an unfolding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from supple import arith, dtypes, ops
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.operators.windows import Windows, shared_out
from supple.ir.expr import Expr
from supple.ir.values import along, cast, dtype_of, rank_of, shape_of


def _biased(total: Expr, bias: Expr | None, dtype: str) -> Expr:
    return cast(total if bias is None else total + along(cast(bias, dtype_of(total)), 1, rank_of(total)), dtype)


@converts("Conv")
def convolution(
    node: Node,
    x: Expr,
    weight: Expr,
    bias: Expr | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Expr:
    windows = Windows.of(shape_of(x)[2:], shape_of(weight)[2:], strides, dilations, pads, auto_pad)
    op, wide = windows.operator("nn.conv{}d"), dtypes.widened(dtype_of(x))
    total = op(x, weight, windows.strides, windows.padding, windows.dilations, group, out_dtype=wide)
    return _biased(total, bias, dtype_of(x))


@converts("ConvTranspose")
def transposed_convolution(
    node: Node,
    x: Expr,
    weight: Expr,
    bias: Expr | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Expr:
    sizes = shape_of(x)[2:]
    windows = Windows.of(sizes, shape_of(weight)[2:], strides, dilations, pads, auto_pad)
    extra = output_padding or [0] * len(sizes)
    if output_shape or auto_pad.startswith("SAME"):
        same = [size * step for size, step in zip(sizes, windows.strides, strict=True)]
        axes = zip(sizes, windows.strides, windows.spans, extra, output_shape[-len(sizes) :] or same, strict=True)
        totals = [(size - 1) * step + span + more - result for size, step, span, more, result in axes]
        windows = replace(windows, padding=shared_out(totals, auto_pad))
    op, wide = windows.operator("nn.conv{}d_transpose"), dtypes.widened(dtype_of(x))
    total = op(x, weight, windows.strides, windows.padding, extra, windows.dilations, group, out_dtype=wide)
    return _biased(total, bias, dtype_of(x))


@converts("Col2Im")
def columns_to_image(
    node: Node,
    x: Expr,
    image_shape: Expr,
    block_shape: Expr,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Expr:
    sizes, kernel = node.scope.sizes(image_shape), node.scope.sizes(block_shape)
    windows, rank = Windows.of(sizes, kernel, strides, dilations, pads), len(sizes)
    before, after = windows.padding[:rank], windows.padding[rank:]
    padded = [arith.total(parts) for parts in zip(before, sizes, after, strict=True)]
    # Where each tap of each window lies in the padded image, over the axes (*taps, *windows).
    offsets: Expr = ops.zeros((), "int64")
    for at, (size, taps, step, gap) in enumerate(zip(padded, kernel, windows.strides, windows.dilations, strict=True)):
        count = (size - windows.spans[at]) // step + 1
        inside = along(ops.arange(taps), at, 2 * rank) * gap + along(ops.arange(count), rank + at, 2 * rank) * step
        offsets = ops.multiply(offsets, size) + inside
    batch, rows, _ = shape_of(x)
    channels = node.scope.named(rows // arith.maximum(arith.product(kernel), 1))
    blank = ops.zeros((batch, channels, arith.product(padded)), dtype_of(x))
    image = ops.index_put(blank, [offsets], ops.reshape(x, (batch, channels, *shape_of(offsets))), True, [2])
    crop = [-width for sides in zip(before, after, strict=True) for width in sides]
    return ops.nn.pad(ops.reshape(image, (batch, channels, *padded)), [0, 0, 0, 0, *crop])
