"""Converters of convolutions and their gradients, each of which is a convolution again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from supple import ops
from supple.arith import Dim
from supple.frontends.torch.aten.common import along, aten, batched, unbatched
from supple.frontends.torch.convert import Context, converts
from supple.ir.expr import Expr
from supple.ir.values import cast, dtype_of, rank_of, shape_of
from supple.ops.convolution_gradients import Geometry


def _biased(result: Expr, bias: Expr | None, like: Expr) -> Expr:
    total = result if bias is None else ops.add(result, along(cast(bias, dtype_of(result)), 1, rank_of(result)))
    return unbatched(total, like)


@converts(aten.convolution, aten._convolution)
def convolution(
    call: Context, x: Expr, weight: Expr, bias: Expr | None, strides: Sequence[Dim], padding: Sequence[Dim],
    dilation: Sequence[Dim], transposed: bool, extra: Sequence[Dim], groups: Dim, *library_options: Any,
) -> Expr:  # fmt: skip
    geometry = Geometry.of(weight, strides, padding, dilation, groups)
    data, weight, bias = call.promote(batched(x, len(geometry.strides)), weight, bias)
    return _biased(geometry.transposed(data, weight, extra) if transposed else geometry.forward(data, weight), bias, x)


@converts(aten.conv1d, aten.conv2d, aten.conv3d)
def plain_convolution(
    call: Context, x: Expr, weight: Expr, bias: Expr | None, strides: Sequence[Dim], padding: Sequence[Dim] | str,
    dilation: Sequence[Dim], groups: Dim,
) -> Expr:  # fmt: skip
    if padding != "same":
        widths = [0] if isinstance(padding, str) else padding
        return convolution(call, x, weight, bias, strides, widths, dilation, False, [0], groups)
    gaps = Geometry.of(weight, strides, [0], dilation, groups).dilation
    totals = [(taps - 1) * gap for taps, gap in zip(shape_of(weight)[2:], gaps, strict=True)]
    sides = [*(total // 2 for total in totals), *(total - total // 2 for total in totals)]
    data, weight, bias = call.promote(batched(x, len(gaps)), weight, bias)
    return _biased(Geometry.of(weight, strides, sides, gaps, groups).forward(data, weight), bias, x)


@converts(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def transposed_convolution(
    call: Context, x: Expr, weight: Expr, bias: Expr | None, strides: Sequence[Dim], padding: Sequence[Dim],
    extra: Sequence[Dim], groups: Dim, dilation: Sequence[Dim],
) -> Expr:  # fmt: skip
    return convolution(call, x, weight, bias, strides, padding, dilation, True, extra, groups)


@converts(aten.convolution_backward)
def convolution_backward(
    call: Context, gradient: Expr, x: Expr, weight: Expr, bias_shape: Sequence[Dim] | None, strides: Sequence[Dim],
    padding: Sequence[Dim], dilation: Sequence[Dim], transposed: bool, extra: Sequence[Dim], groups: Dim,
    wanted: Sequence[bool],
) -> list[Expr | None]:  # fmt: skip
    geometry = Geometry.of(weight, strides, padding, dilation, groups)
    gradients = *geometry.gradients(gradient, x, weight, transposed), ops.sum(gradient, (0, *range(2, rank_of(x))))
    return [result if flag else None for result, flag in zip(gradients, wanted, strict=True)]
