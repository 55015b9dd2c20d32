"""Convolutions in one to three dimensions, each as one sum over the product of two loads.

The zero padding is a tensor of its own before the sum. Groups are an axis of the sum's result, merged afterwards.

A transposed convolution is ordinary ones with the kernel turned round: the outputs fall into phases, each of which
meets only every so-manyth tap. So no zeros stand between the inputs, and none are multiplied.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from supple import arith, dtypes
from supple.arith import Dim
from supple.ir.types import show_shape
from supple.kernel.expr import Expr
from supple.kernel.scalar import apply, as_expr, cast, const, if_then_else
from supple.kernel.tensor import Requirement, Tensor, compute, reduce, require
from supple.ops import validate
from supple.ops.broadcasting import converted
from supple.ops.define import operator
from supple.ops.layouts import SPATIAL_AXES, padding_sides, relaid
from supple.ops.linear_algebra import product_dtype
from supple.ops.reshaping import reshaped
from supple.ops.slicing import padded
from supple.ops.validate import Axes, Sizes


def _describe(data: Tensor, weight: Tensor) -> str:
    return f"data {show_shape(data.shape)}, weight {show_shape(weight.shape)}"


def _group_checks(data: Tensor, weight: Tensor, groups: Dim, channels: Dim) -> list[Requirement]:
    message = f"the channels do not fit {groups} {'group' if groups == 1 else 'groups'}: {_describe(data, weight)}"
    checks = require(1, "<=", validate.dim(groups, "groups"), message)
    return (
        checks + require(data.shape[1], "==", channels, message) + require(weight.shape[0] % groups, "==", 0, message)
    )


def _convolve(
    data: Tensor, weight: Tensor, strides: Axes, padding: Sizes, dilation: Axes, groups: Dim, dtype: str
) -> Tensor:
    rank, wide = data.ndim - 2, dtypes.widened(dtype)
    steps, gaps = validate.integers(strides, rank, "strides", 1), validate.integers(dilation, rank, "dilation", 1)
    outputs, inputs, *kernel = weight.shape
    checks = _group_checks(data, weight, groups, inputs * validate.dim(groups, "groups"))
    source, per_group, sizes = padded(data, *padding_sides(padding, rank)), outputs // groups, []
    for size, taps, step, gap in zip(source.shape[2:], kernel, steps, gaps, strict=True):
        span = (taps - 1) * gap + 1
        checks += require(span, "<=", size, f"the kernel is larger than the padded data: {_describe(data, weight)}")
        sizes.append((size - span) // step + 1)

    def element(sample: Dim, group: Dim, output: Dim, *pixel: Dim) -> Expr:
        def product(channel: Dim, *tap: Dim) -> Expr:
            position = (at * step + k * gap for at, k, step, gap in zip(pixel, tap, steps, gaps, strict=True))
            value = source[sample, group * inputs + channel, *position]
            return cast(value, wide) * cast(weight[group * per_group + output, channel, *tap], wide)

        return reduce("sum", (inputs, *kernel), product)

    if groups == 1:
        whole = compute((data.shape[0], outputs, *sizes), lambda sample, *i: element(sample, 0, *i), wide, checks)
        return converted(whole, dtype)
    grouped = compute((data.shape[0], groups, per_group, *sizes), element, wide, checks)
    return converted(reshaped(grouped, (data.shape[0], outputs, *sizes)), dtype)


@dataclass(frozen=True)
class _TransposedAxis:
    """One spatial axis of a transposed convolution, in units of `unit`, which divides both stride and dilation.

    Before cropping, output `step * period + phase * gap` is the sum over `t` of
    `input[step - t * gap] * weight[phase + t * period]`. The first `kernel % period` phases have one more tap.
    """

    size: Dim
    crop: Dim
    kernel: Dim
    unit: int
    period: int
    gap: int

    @staticmethod
    def of(length: Dim, kernel: Dim, stride: int, gap: int, before: Dim, after: Dim, extra: Dim) -> _TransposedAxis:
        size, unit = (length - 1) * stride + (kernel - 1) * gap + 1 - before - after + extra, math.gcd(stride, gap)
        return _TransposedAxis(size, before, kernel, unit, stride // unit, gap // unit)

    @property
    def first_step(self) -> Dim:
        return self.crop // self.unit // self.period - (self.period - 1) * self.gap // self.period

    @property
    def steps(self) -> Dim:
        return (self.crop + self.size - 1) // self.unit // self.period + 1 - self.first_step

    @property
    def reach(self) -> Dim:
        return (arith.ceildiv(self.kernel, self.period) - 1) * self.gap

    @property
    def families(self) -> list[tuple[Dim, Dim, Dim]]:
        """The first phase, the number of phases and the taps of each, for the phases that have the same taps."""
        longer, taps = self.kernel % self.period, self.kernel // self.period
        return [x for x in ((0, longer, taps + 1), (longer, self.period - longer, taps)) if x[1] != 0]

    def locate(self, output: Dim) -> tuple[Dim, Dim]:
        """The phase of an output, and its step, counted from the first."""
        position = (output + self.crop) // self.unit
        phase = position * pow(self.gap, -1, self.period) % self.period
        return phase, position // self.period - phase * self.gap // self.period - self.first_step


def _convolve_transposed(
    data: Tensor, weight: Tensor, axes: Sequence[_TransposedAxis], groups: Dim, dtype: str
) -> Tensor:
    checks, wide = _group_checks(data, weight, groups, weight.shape[0]), dtypes.widened(dtype)
    for axis in axes:
        checks += require(1, "<=", axis.size, f"the padding leaves no output: {_describe(data, weight)}")
    inputs, outputs, rank = weight.shape[0] // groups, weight.shape[1], len(axes)
    before = [axis.reach - axis.first_step for axis in axes]
    source = padded(data, before, [x.steps + x.first_step - size for x, size in zip(axes, data.shape[2:], strict=True)])

    @cache
    def by_phase(*families: tuple[Dim, Dim, Dim]) -> Tensor:
        firsts, phases, taps = zip(*families, strict=True)

        def element(sample: Dim, group: Dim, *rest: Dim) -> Expr:
            output, steps = rest[rank], rest[rank + 1 :]

            def product(channel: Dim, *tap: Dim) -> Expr:
                back = [count - 1 - k for count, k in zip(taps, tap, strict=True)]
                position = (step + x.reach - t * x.gap for step, t, x in zip(steps, back, axes, strict=True))
                turned = (a + b + t * x.period for a, b, t, x in zip(firsts, rest, back, axes, strict=False))
                value = source[sample, group * inputs + channel, *position]
                return cast(value, wide) * cast(weight[group * inputs + channel, output, *turned], wide)

            return reduce("sum", (inputs, *taps), product)

        return compute((data.shape[0], groups, *phases, outputs, *(axis.steps for axis in axes)), element, wide)

    def interleaved(sample: Dim, channel: Dim, *pixel: Dim) -> Expr:
        phases, steps = zip(*(axis.locate(at) for at, axis in zip(pixel, axes, strict=True)), strict=True)

        def among(*chosen: tuple[Dim, Dim, Dim]) -> Expr:
            if len(chosen) < rank:
                first, *second = axes[len(chosen)].families
                is_first = as_expr(phases[len(chosen)]) < first[1]
                return (
                    if_then_else(is_first, among(*chosen, first), among(*chosen, *second))
                    if second
                    else among(*chosen, first)
                )
            if any(taps == 0 for _, _, taps in chosen):
                return const(0, wide)
            within = (
                0 if count == 1 else phase - start for phase, (start, count, _) in zip(phases, chosen, strict=True)
            )
            return by_phase(*chosen)[sample, channel // outputs, *within, channel % outputs, *steps]

        is_met = const(True, "bool")
        for at, axis in zip(pixel, axes, strict=True):
            is_met &= apply("eq", (at + axis.crop) % axis.unit, 0)
        return if_then_else(is_met, among(), 0)

    shape = (data.shape[0], groups * outputs, *(axis.size for axis in axes))
    return converted(compute(shape, interleaved, wide, checks), dtype)


def _define(rank: int) -> None:
    image, filters, transposed_filters = (leading + SPATIAL_AXES[rank] for leading in ("NC", "OI", "IO"))

    @operator("nn", name=f"conv{rank}d")
    def convolution(
        data: Tensor,
        weight: Tensor,
        strides: Axes = 1,
        padding: Sizes = 0,
        dilation: Axes = 1,
        groups: Dim = 1,
        data_layout: str = image,
        kernel_layout: str = filters,
        out_layout: str | None = None,
        out_dtype: str | None = None,
    ) -> Tensor:
        """Cross-correlation with zero padding. A negative padding crops."""
        x, w = relaid(data, "data", data_layout, image), relaid(weight, "weight", kernel_layout, filters)
        result = _convolve(x, w, strides, padding, dilation, groups, product_dtype(x, w, out_dtype))
        return relaid(result, "the result", image, out_layout or data_layout)

    @operator("nn", name=f"conv{rank}d_transpose")
    def transposed_convolution(
        data: Tensor,
        weight: Tensor,
        strides: Axes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        dilation: Axes = 1,
        groups: Dim = 1,
        data_layout: str = image,
        kernel_layout: str = transposed_filters,
        out_layout: str | None = None,
        out_dtype: str | None = None,
    ) -> Tensor:
        """The gradient of a convolution with respect to its data. `output_padding` lengthens each axis at its end."""
        x, w = relaid(data, "data", data_layout, image), relaid(weight, "weight", kernel_layout, transposed_filters)
        steps, gaps = validate.integers(strides, rank, "strides", 1), validate.integers(dilation, rank, "dilation", 1)
        margins = *padding_sides(padding, rank), validate.per_axis(output_padding, rank, "output_padding")
        axes = [
            _TransposedAxis.of(*sizes) for sizes in zip(x.shape[2:], w.shape[2:], steps, gaps, *margins, strict=True)
        ]
        result = _convolve_transposed(x, w, axes, groups, product_dtype(x, w, out_dtype))
        return relaid(result, "the result", image, out_layout or data_layout)


for _rank in SPATIAL_AXES:
    _define(_rank)
