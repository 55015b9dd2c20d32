"""Converters of `interpolate`. Its overloads give the scales as one list, or as an argument for each axis.

A last bit decides which pixel is the nearest, and PyTorch's CPU has two kernels that disagree. The general one takes
coordinates in the precision of the data. The other takes them in float32, and ignores the scale of an axis that keeps
or doubles its size. It serves small 2-d images, images with many channels last, and every gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

from supple import arith, dtypes, ops
from supple.arith import Dim
from supple.frontends.torch.aten.common import named
from supple.frontends.torch.convert import Context, Declined, converts, define
from supple.ir.expr import OPERATORS, Expr
from supple.ir.values import cast, shape_of

_SMALL_IMAGE = 128  # the greatest height plus width of a result that is small
_MANY_CHANNELS = 4
_EXACT_FACTORS = (1, 2, 4, 8, 16, 32)  # whose reciprocals are exact, so that every kernel just repeats each pixel


def _ratios(call: Context, scales: Sequence[Any]) -> list[float | None]:
    listed = (scales[0] or [None] * len(call.shape[2:])) if call.op._overloadname == "vec" else scales
    if not all(isinstance(scale, int | float | None) for scale in listed):
        raise Declined("scales that change from call to call")
    return [scale if scale is not None and scale > 0 else None for scale in listed]


def _at_most(a: Dim, b: Dim) -> Expr:
    return ops.less_equal(ops.full((), a, "int64"), b)


@dataclass(frozen=True)
class _Axis:
    """An axis that goes from `size` to `length` elements. With `exact`, a pixel stands at its centre."""

    axis: int
    size: Dim
    length: Dim
    scale: float | None
    exact: bool

    @property
    def factor(self) -> int | None:
        """How often each pixel is repeated, if that is all."""
        return next((n for n in _EXACT_FACTORS if self.length == self.size * n and self.scale in (None, n)), None)

    def _step(self, real: str) -> Expr:
        if self.scale is None:
            return ops.divide(ops.full((), self.size, real), self.length)
        return ops.full((), 1 / self.scale, real)

    def _pixels(self, coordinates: Expr) -> Expr:
        return ops.minimum(cast(cast(coordinates, "float32"), "int64"), self.size - 1)

    def general_sources(self, real: str) -> Expr:
        at, step = ops.arange(self.length, dtype=real), self._step(real)
        if not self.exact:
            return self._pixels(at * step)
        # The kernel takes half a pixel off in a fused multiply-add, which rounds once, and then puts it back.
        corners = cast(cast(at + 0.5, "float64") * cast(step, "float64") - 0.5, real)
        return self._pixels(cast(corners, "float64") + 0.5)

    def plain_sources(self) -> Expr:
        at, step = ops.arange(self.length, dtype="float32"), self._step("float32")
        if self.exact:
            return self._pixels((at + 0.5) * step)
        for factor in (1, 2) if self.scale else ():
            step = ops.where(ops.equal(ops.full((), self.length, "int64"), self.size * factor), 1 / factor, step)
        return self._pixels(at * step)


def _axes(sizes: Sequence[Dim], lengths: Sequence[Dim], scales: Sequence[float | None], exact: bool) -> list[_Axis]:
    spatial = zip(sizes[2:], lengths[2:], scales, strict=True)
    return [_Axis(axis, size, length, scale, exact) for axis, (size, length, scale) in enumerate(spatial, 2)]


def _takes_plain_kernel(call: Context) -> Expr:
    channels, *lengths = call.shape[1:]
    is_small = _at_most(arith.total(lengths), _SMALL_IMAGE) if len(lengths) == 2 else ops.zeros((), "bool")
    if len(lengths) > 1 and statically_known_true(call.examples[0].stride(1) == 1):
        return ops.logical_or(is_small, _at_most(_MANY_CHANNELS, channels))
    return is_small


def _nearest(exact: bool, call: Context, x: Expr, size: Sequence[Dim] | None, *scales: Any) -> Expr:
    real, is_plain = "float64" if call.dtype == "float64" else "float32", _takes_plain_kernel(call)
    for along in reversed(_axes(shape_of(x), call.shape, _ratios(call, scales), exact)):
        if along.factor is None:
            x = ops.take(x, ops.where(is_plain, along.plain_sources(), along.general_sources(real)), along.axis, "clip")
        else:
            x = ops.repeat(x, along.factor, along.axis)
    return x


def _nearest_backward(
    exact: bool, call: Context, gradient: Expr, size: Sequence[Dim], input_size: Sequence[Dim], *scales: Any
) -> Expr:
    total = cast(gradient, dtypes.widened(call.dtype))
    for along in _axes(call.shape, shape_of(gradient), _ratios(call, scales), exact):
        before, after = shape_of(total)[: along.axis], shape_of(total)[along.axis + 1 :]
        if along.factor is None:
            blank = ops.zeros((*before, along.size, *after), dtypes.widened(call.dtype))
            total = ops.index_put(blank, [along.plain_sources()], total, True, [along.axis])
        else:
            total = ops.sum(ops.reshape(total, (*before, along.size, along.factor, *after)), along.axis + 1)
    return total


def _interpolation(names: str, **options: Any) -> None:
    @converts(*named(names))
    def interpolate(call: Context, x: Expr, size: Sequence[Dim] | None, align_corners: bool, *scales: Any) -> Expr:
        mode = "align_corners" if align_corners else "half_pixel"
        resize: Callable[..., Expr] = OPERATORS[f"image.resize{len(call.shape) - 2}d"]
        return resize(x, call.shape[2:], scales=_ratios(call, scales), coordinate_transformation_mode=mode, **options)


for _rank in (1, 2, 3):
    for _name, _exact in ((f"upsample_nearest{_rank}d", False), (f"_upsample_nearest_exact{_rank}d", True)):
        define(named(_name), partial(_nearest, _exact))
        define(named(f"{_name}_backward"), partial(_nearest_backward, _exact))
_interpolation("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", method="linear")
_interpolation("upsample_bicubic2d", method="cubic")
_interpolation("_upsample_bilinear2d_aa", method="linear", antialias=True)
_interpolation("_upsample_bicubic2d_aa", method="cubic", cubic_alpha=-0.5, antialias=True)
