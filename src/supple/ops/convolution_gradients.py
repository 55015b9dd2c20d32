"""The gradients of convolutions, each of which is a convolution again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from supple import dtypes, ops
from supple.arith import Dim
from supple.ir.expr import OPERATORS, Expr
from supple.ir.values import cast, dtype_of, moved, rank_of, relaid, shape_of
from supple.ops import convolution, validate  # noqa: F401 (it defines the operators)
from supple.ops.define import gradient_of
from supple.ops.layouts import SPATIAL_AXES, padding_sides
from supple.ops.validate import Sizes


@dataclass(frozen=True)
class Geometry:
    """The options of a convolution with its channels first, with a value for each spatial axis."""

    strides: Sequence[Dim]
    before: Sequence[Dim]
    after: Sequence[Dim]
    dilation: Sequence[Dim]
    groups: Dim

    @staticmethod
    def of(weight: Expr, strides: Sizes, padding: Sizes, dilation: Sizes, groups: Dim) -> Geometry:
        rank = rank_of(weight) - 2
        steps, gaps = validate.per_axis(strides, rank, "strides"), validate.per_axis(dilation, rank, "dilation")
        return Geometry(steps, *padding_sides(padding, rank), gaps, groups)

    def forward(self, x: Expr, weight: Expr) -> Expr:
        return self._call("", x, weight)

    def transposed(self, x: Expr, weight: Expr, extra: Sequence[Dim]) -> Expr:
        return self._call("_transpose", x, weight, extra)

    def _call(self, suffix: str, x: Expr, weight: Expr, *extra: Sequence[Dim]) -> Expr:
        op, options = OPERATORS[f"nn.conv{len(self.strides)}d{suffix}"], (self.strides, (*self.before, *self.after))
        result: Expr = op(
            x, weight, *options, *extra, self.dilation, self.groups, out_dtype=dtypes.widened(dtype_of(x))
        )
        return result

    def gradients(self, gradient: Expr, x: Expr, weight: Expr, is_transposed: bool) -> tuple[Expr, Expr]:
        """Those of the data and of the weight, in the widened dtype."""
        # A transposed convolution is the gradient of the forward one that goes from its result to its data.
        long, short = (gradient, x) if is_transposed else (x, gradient)
        sizes, kernel, counts = (shape_of(y)[2:] for y in (long, weight, short))
        # The padding at the end that the last window really reaches. It is negative where that stops inside the data.
        reached = [
            (count - 1) * step + (taps - 1) * gap + 1 - size - before
            for size, taps, count, step, before, gap in zip(
                sizes, kernel, counts, self.strides, self.before, self.dilation, strict=True
            )
        ]
        tight = replace(self, after=reached)
        unread = [given - used for given, used in zip(self.after, reached, strict=True)]
        of_data = tight.forward(gradient, weight) if is_transposed else self.transposed(gradient, weight, unread)
        return of_data, tight._of_weight(long, weight, short)

    def _of_weight(self, x: Expr, weight: Expr, gradient: Expr) -> Expr:
        """Convolves the data with the gradient: samples act as channels, and strides and dilation change places."""
        (samples, _, *sizes), inputs = shape_of(x), shape_of(weight)[1]
        by_group = ops.permute_dims(
            ops.reshape(x, (samples, self.groups, inputs, *sizes)), [2, 1, 0, *range(3, len(sizes) + 3)]
        )
        data = ops.reshape(by_group, (inputs, self.groups * samples, *sizes))
        exchanged = replace(self, strides=self.dilation, dilation=self.strides)
        return moved(exchanged.forward(data, moved(gradient, 1, 0)), 1, 0)


def _gradients(
    is_transposed: bool, gradient: Expr, result: Expr, data: Expr, weight: Expr, **options: Any
) -> list[Expr]:
    spatial, layout, kernel_layout = SPATIAL_AXES[rank_of(data) - 2], options["data_layout"], options["kernel_layout"]
    image, filters = "NC" + spatial, ("IO" if is_transposed else "OI") + spatial
    geometry = Geometry.of(weight, *(options[name] for name in ("strides", "padding", "dilation", "groups")))
    given = cast(relaid(gradient, options["out_layout"] or layout, image), dtype_of(data))
    found = geometry.gradients(
        given, relaid(data, layout, image), relaid(weight, kernel_layout, filters), is_transposed
    )
    return [relaid(found[0], image, layout), relaid(found[1], filters, kernel_layout)]


for _rank in SPATIAL_AXES:
    gradient_of(OPERATORS[f"nn.conv{_rank}d"])(partial(_gradients, False))
    gradient_of(OPERATORS[f"nn.conv{_rank}d_transpose"])(partial(_gradients, True))
