"""Resampling of images, one axis after another.

Source coordinates are computed in the precision and order that PyTorch uses, since a last bit decides which pixel is
the nearest. Taps outside the image take the value at its edge.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce as fold
from typing import Any

from supple import arith, dtypes
from supple.arith import Dim
from supple.errors import SuppleValueError, UnsupportedError
from supple.kernel.expr import Expr
from supple.kernel.scalar import apply, as_expr, cast, const, select
from supple.kernel.tensor import Tensor, compute, reduce, require
from supple.ops import validate
from supple.ops.broadcasting import converted, elementwise
from supple.ops.define import operator
from supple.ops.indexing import with_position
from supple.ops.layouts import SPATIAL_AXES, relaid
from supple.ops.reductions import reduced, replaced
from supple.ops.reshaping import index_map
from supple.ops.validate import Sizes

_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "round": lambda x: apply("round", x),
    "floor": lambda x: apply("floor", x),
    "ceil": lambda x: apply("ceil", x),
    "round_prefer_floor": lambda x: apply("ceil", x - 0.5),
    "round_prefer_ceil": lambda x: apply("floor", x + 0.5),
}
_COORDINATES = ("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners")
_RADIUS = {"linear": 1, "cubic": 2}
_MOST_FRACTIONAL_BITS = 22  # leaves room in an int32 for a byte and for weights that add up to more than 1


@dataclass(frozen=True)
class _Axis:
    """An axis that goes from `size` to `new_size` elements. `scale` is that ratio, where it is stated.

    With `may_keep`, the scale counts only if the size changes.
    """

    axis: int
    size: Dim
    new_size: Dim
    scale: float | None
    mode: str
    dtype: str
    may_keep: bool

    @property
    def step(self) -> Expr:
        """The distance in the source between neighbouring results."""
        if self.mode == "align_corners":
            steps = as_expr(self.new_size - 1, self.dtype)
            return select(steps > 0, as_expr(self.size - 1, self.dtype) / steps, 0)
        if not self.scale:
            return as_expr(self.size, self.dtype) / self.new_size
        step = const(1 / self.scale, self.dtype)
        return select(apply("eq", as_expr(self.size), self.new_size), 1, step) if self.may_keep else step

    def coordinate(self, i: Dim) -> Expr:
        if self.mode in ("asymmetric", "align_corners"):
            return self.step * i
        middle = self.step * (as_expr(i, self.dtype) + 0.5)
        if self.mode == "pytorch_half_pixel":
            return select(as_expr(self.new_size) > 1, middle - 0.5, 0)
        return middle - 0.5 if self.mode == "half_pixel" else middle

    def clamp(self, position: Expr) -> Expr:
        return apply("min", apply("max", cast(position, "int64"), 0), self.size - 1)

    def read(self, x: Tensor, index: Sequence[Dim], position: Expr) -> Expr:
        return x[with_position(index, self.axis, self.clamp(position))]

    def resized(self, x: Tensor, rule: Callable[..., Expr]) -> Tensor:
        return compute(replaced(x.shape, [self.axis], [self.new_size]), rule, x.dtype)


def _weight(method: str, distance: Expr, alpha: float) -> Expr:
    """The weight of a tap at a `distance` that is not negative."""
    if method == "linear":
        return apply("max", 1 - distance, 0)
    near = ((alpha + 2) * distance - (alpha + 3)) * distance * distance + 1
    far = ((alpha * distance - 5 * alpha) * distance + 8 * alpha) * distance - 4 * alpha
    return select(distance < 1, near, select(distance < 2, far, 0))


def _nearest(x: Tensor, along: _Axis, rounding: str) -> Tensor:
    axis, factor = along.axis, along.new_size // along.size
    whole = along.new_size == along.size * factor and factor in (1, 2, 4, 8) and along.scale in (None, factor)
    if whole and (along.mode, rounding) == ("asymmetric", "floor"):  # exact in floating point, so an index map will do
        return index_map(
            x, replaced(x.shape, [axis], [along.new_size]), lambda *i: replaced(i, [axis], [i[axis] // factor])
        )
    return along.resized(x, lambda *index: along.read(x, index, _ROUNDINGS[rounding](along.coordinate(index[axis]))))


def _neighbours(along: _Axis, method: str, alpha: float, i: Dim) -> list[tuple[Expr, Expr]]:
    """The position and the weight of each tap of result `i`."""
    coordinate = apply("max", along.coordinate(i), 0) if method == "linear" else along.coordinate(i)
    below, taps = apply("floor", coordinate), range(1 - _RADIUS[method], 1 + _RADIUS[method])
    return [(below + tap, _weight(method, apply("abs", coordinate - below - tap), alpha)) for tap in taps]


def _interpolated(x: Tensor, along: _Axis, method: str, alpha: float) -> Tensor:
    def element(*index: Dim) -> Expr:
        taps = _neighbours(along, method, alpha, index[along.axis])
        return fold(Expr.__add__, (weight * along.read(x, index, position) for position, weight in taps))

    return along.resized(x, element)


@dataclass(frozen=True)
class _Filter:
    """Result `i` weighs the element at `first(i) + tap` by `weights[i, tap]`, which is 0 outside the image."""

    first: Callable[[Dim], Expr]
    weights: Tensor


def _plain_filter(along: _Axis, method: str, alpha: float) -> _Filter:
    def first(i: Dim) -> Expr:
        return _neighbours(along, method, alpha, i)[0][0]

    def weight(i: Dim, tap: Dim) -> Expr:
        here, taps = cast(first(i), "int64") + tap, _neighbours(along, method, alpha, i)
        return fold(Expr.__add__, (select(apply("eq", along.clamp(at), here), share, 0) for at, share in taps))

    return _Filter(first, compute((along.new_size, 2 * _RADIUS[method]), weight, along.dtype))


def _antialiasing_filter(along: _Axis, method: str, alpha: float) -> _Filter:
    """A filter that is widened to the step, with weights that add up to 1 inside the image."""
    intervals = arith.maximum(along.new_size - (along.mode == "align_corners"), 1)
    longest_step = math.ceil(1 / along.scale) if along.scale else arith.ceildiv(along.size, intervals)
    taps, width = 2 * _RADIUS[method] * longest_step + 1, apply("max", along.step, 1)

    def center(i: Dim) -> Expr:
        return along.step * (as_expr(i, along.dtype) + 0.5)

    def first(i: Dim) -> Expr:
        return apply("floor", center(i) - width * _RADIUS[method] + 0.5)

    def weight(i: Dim, tap: Dim) -> Expr:
        at = first(i) + tap
        share = _weight(method, apply("abs", at + 0.5 - center(i)) / width, alpha)
        return select((at >= 0) & (at < along.size), share, 0)

    shares = compute((along.new_size, taps), weight, along.dtype)
    return _Filter(first, elementwise(Expr.__truediv__, shares, reduced("sum", shares, [1])))


def _filtered(x: Tensor, along: _Axis, filter_: _Filter) -> Tensor:
    def term(index: Sequence[Dim], tap: Dim) -> Expr:
        i = index[along.axis]
        weight = filter_.weights[i, tap]
        return select(apply("eq", weight, 0), 0, weight * along.read(x, index, filter_.first(i) + tap))

    return along.resized(x, lambda *index: reduce("sum", filter_.weights.shape[1:], lambda tap: term(index, tap)))


def _filtered_bytes(x: Tensor, along: _Axis, filter_: _Filter) -> Tensor:
    """PyTorch's fixed-point filter: the weights get as many fractional bits as leave the greatest an int16."""
    greatest = reduced("max", filter_.weights, [0, 1], keepdims=False)[()]

    def fits(bit: Dim) -> Expr:
        return cast(greatest * cast(as_expr(2) << bit, along.dtype) + 0.5 < 1 << 15, "int32")

    bits = compute((), lambda: reduce("sum", [_MOST_FRACTIONAL_BITS], fits), "int32")

    def quantized(i: Dim, tap: Dim) -> Expr:
        scaled = filter_.weights[i, tap] * cast(const(1, "int32") << bits[()], along.dtype)
        return cast(scaled + select(scaled < 0, const(-0.5, along.dtype), 0.5), "int32")

    def rounded(total: Expr, shift: Expr) -> Expr:
        return apply("min", apply("max", ((total >> (shift - 1)) + 1) >> 1, 0), 255)

    weights = compute(filter_.weights.shape, quantized, "int32")
    return elementwise(
        rounded, _filtered(converted(x, "int32"), along, _Filter(filter_.first, weights)), bits, result="uint8"
    )


def _smooth(x: Tensor, along: _Axis, method: str, alpha: float, antialias: bool) -> Tensor:
    if x.dtype != "uint8" and not antialias:
        return _interpolated(x, along, method, alpha)
    filter_ = (_antialiasing_filter if antialias else _plain_filter)(along, method, alpha)
    return (_filtered_bytes if x.dtype == "uint8" else _filtered)(x, along, filter_)


def _without_unused(keywords: dict[str, Any]) -> dict[str, Any]:
    """Relax prints these three always. The first two count only in a mode that is refused by name."""
    rest = {name: value for name, value in keywords.items() if name not in ("roi", "extrapolation_value")}
    if rest.pop("cubic_exclude", 0) and rest.get("method") == "cubic":
        raise UnsupportedError("image.resize: cubic_exclude is not supported")
    if rest.get("rounding_method") == "":
        rest["rounding_method"] = "round" if rest.get("coordinate_transformation_mode") == "align_corners" else "floor"
    return rest


def _define(rank: int) -> None:
    image = "NC" + SPATIAL_AXES[rank]

    @operator("image", name=f"resize{rank}d", respell=_without_unused)
    def resize(
        data: Tensor,
        size: Sizes,
        *,
        layout: str = image,
        method: str = "linear",
        coordinate_transformation_mode: str = "half_pixel",
        rounding_method: str = "round",
        cubic_alpha: float = -0.75,
        out_dtype: str | None = None,
        scales: Sequence[float | None] | None = None,
        antialias: bool = False,
    ) -> Tensor:
        """`method` is "nearest_neighbor", "linear" or "cubic". `scales` stand in for the ratios of the sizes."""
        validate.choice(method, ("nearest_neighbor", *_RADIUS), "method")
        validate.choice(coordinate_transformation_mode, _COORDINATES, "coordinate_transformation_mode")
        validate.choice(rounding_method, _ROUNDINGS, "rounding_method")
        x, alpha = relaid(data, "data", layout, image), validate.number(cubic_alpha, "cubic_alpha")
        new_sizes, checks = validate.shape(validate.per_axis(size, rank, "size"))
        ratios = [None] * rank if scales is None else list(scales)
        if len(ratios) != rank or not all(ratio is None or validate.number(ratio, "a scale") > 0 for ratio in ratios):
            raise SuppleValueError(f"scales needs {rank} positive values, got {ratios}")
        smooth, mode = method != "nearest_neighbor", coordinate_transformation_mode
        real = "float64" if data.dtype == "float64" or (smooth and data.dtype == "uint8") else "float32"
        if smooth and data.dtype != "uint8":
            x = converted(x, dtypes.widened(validate.FLOAT.check(data.dtype)))
        # These kernels of PyTorch's leave an axis alone if its size stays the same, whatever its scale.
        leaves_same_size = smooth and (method == "linear" or antialias or data.dtype == "uint8")
        for axis in reversed(range(2, x.ndim)):
            checks += require(1, "<=", x.shape[axis], "a spatial axis is empty")
            scale = None if mode == "align_corners" else ratios[axis - 2]
            may_keep = leaves_same_size and scale is not None and 1 < scale < 2
            along = _Axis(axis, x.shape[axis], new_sizes[axis - 2], scale, mode, real, may_keep)
            x = _smooth(x, along, method, alpha, antialias) if smooth else _nearest(x, along, rounding_method)
        dtype = dtypes.canonical(out_dtype or data.dtype)
        return relaid(compute(x.shape, lambda *i: cast(x[i], dtype), dtype, checks), "the result", image, layout)


for _rank in SPATIAL_AXES:
    _define(_rank)
