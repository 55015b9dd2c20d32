"""Converters of convolutions and their gradients, each of which is a convolution again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from supple import dtypes, ops
from supple.arith import Dim
from supple.frontends.torch.aten.common import along, aten, batched, swapped, unbatched
from supple.frontends.torch.convert import Context, converts
from supple.ir.expr import OPERATORS, Expr
from supple.ir.values import cast, dtype_of, rank_of, shape_of


@dataclass(frozen=True)
class _Geometry:
    """The options of a convolution, with a value for each spatial axis."""

    strides: Sequence[Dim]
    padding: Sequence[Dim]
    dilation: Sequence[Dim]
    groups: Dim

    @staticmethod
    def of(
        weight: Expr, strides: Sequence[Dim], padding: Sequence[Dim], dilation: Sequence[Dim], groups: Dim
    ) -> _Geometry:
        rank = rank_of(weight) - 2
        strides, padding, dilation = ((list(values) * rank)[:rank] for values in (strides, padding, dilation))
        return _Geometry(strides, padding, dilation, groups)

    def forward(self, x: Expr, weight: Expr, after: Sequence[Dim] = ()) -> Expr:
        op, padding = OPERATORS[f"nn.conv{len(self.strides)}d"], (*self.padding, *after)
        result: Expr = op(x, weight, self.strides, padding, self.dilation, self.groups, out_dtype=_wide(x))
        return result

    def transposed(self, x: Expr, weight: Expr, extra: Sequence[Dim]) -> Expr:
        op = OPERATORS[f"nn.conv{len(self.strides)}d_transpose"]
        result: Expr = op(x, weight, self.strides, self.padding, extra, self.dilation, self.groups, out_dtype=_wide(x))
        return result

    def unread(self, x: Expr, weight: Expr, result: Expr) -> list[Dim]:
        """For each axis of a forward convolution, how far the padded data reaches beyond its last window."""
        axes = zip(
            *(shape_of(y)[2:] for y in (x, weight, result)), self.strides, self.padding, self.dilation, strict=True
        )
        return [
            size + 2 * pad - (count - 1) * step - (taps - 1) * gap - 1 for size, taps, count, step, pad, gap in axes
        ]

    def weight_gradient(self, x: Expr, weight: Expr, gradient: Expr) -> Expr:
        """Convolves the data with the gradient: samples act as channels, and strides and dilation change places."""
        (samples, _, *sizes), inputs = shape_of(x), shape_of(weight)[1]
        by_group = swapped(ops.reshape(x, (samples, self.groups, inputs, *sizes)), 0, 2)
        data = ops.reshape(by_group, (inputs, self.groups * samples, *sizes))
        after = [pad - unread for pad, unread in zip(self.padding, self.unread(x, weight, gradient), strict=True)]
        exchanged = _Geometry(self.dilation, self.padding, self.strides, self.groups)
        return swapped(exchanged.forward(data, swapped(gradient, 0, 1), after), 0, 1)


def _wide(x: Expr) -> str:
    return dtypes.widened(dtype_of(x))


def _biased(result: Expr, bias: Expr | None, like: Expr) -> Expr:
    total = result if bias is None else ops.add(result, along(cast(bias, dtype_of(result)), 1, rank_of(result)))
    return unbatched(total, like)


@converts(aten.convolution, aten._convolution)
def convolution(
    call: Context, x: Expr, weight: Expr, bias: Expr | None, strides: Sequence[Dim], padding: Sequence[Dim],
    dilation: Sequence[Dim], transposed: bool, extra: Sequence[Dim], groups: Dim, *library_options: Any,
) -> Expr:  # fmt: skip
    geometry = _Geometry.of(weight, strides, padding, dilation, groups)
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
    gaps = _Geometry.of(weight, strides, [0], dilation, groups).dilation
    totals = [(taps - 1) * gap for taps, gap in zip(shape_of(weight)[2:], gaps, strict=True)]
    geometry = _Geometry.of(weight, strides, [total // 2 for total in totals], gaps, groups)
    data, weight, bias = call.promote(batched(x, len(gaps)), weight, bias)
    return _biased(geometry.forward(data, weight, [total - total // 2 for total in totals]), bias, x)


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
    geometry = _Geometry.of(weight, strides, padding, dilation, groups)
    # A transposed convolution is the gradient of the forward one that goes from its result to its data.
    long, short = (gradient, x) if transposed else (x, gradient)
    unread = geometry.unread(long, weight, short)
    if transposed:
        of_data = geometry.forward(
            gradient, weight, [pad - rest for pad, rest in zip(geometry.padding, unread, strict=True)]
        )
    else:
        of_data = geometry.transposed(gradient, weight, unread)
    gradients = of_data, geometry.weight_gradient(long, weight, short), ops.sum(gradient, (0, *range(2, rank_of(x))))
    return [result if flag else None for result, flag in zip(gradients, wanted, strict=True)]
