"""`Resize`, one axis after another.

Source coordinates and filter weights are small tensors, so scales and regions may come at run time, and constant
folding computes the tables where they do not. A last bit decides which pixel is the nearest, and the standard leaves
that bit open. So coordinates are computed as ONNX Runtime does: in float32, and in the same order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

from supple import dtypes, ops
from supple.arith import Dim
from supple.errors import SuppleValueError
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.scope import Scope
from supple.ir.expr import Constant, Expr
from supple.ir.values import along, cast, dtype_of, rank_of, reshaped, shape_of, size_of
from supple.ops import validate
from supple.ops.composites.sampling import filter_weight
from supple.ops.validate import require_count

_TIE = 1e-6  # a coordinate this close to the middle between two pixels counts as lying there


def _rounded(x: Expr, at_tie: Callable[[Expr], Expr]) -> Expr:
    return ops.where(ops.abs(x - ops.floor(x) - 0.5) <= _TIE, at_tie(x), ops.round(x))


_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "floor": ops.floor,
    "ceil": ops.ceil,
    "round_prefer_floor": lambda x: _rounded(x, ops.floor),
    "round_prefer_ceil": lambda x: _rounded(x, ops.ceil),
}
# The transforms and roundings under which a whole scale just repeats each pixel.
_REPEATING = {
    *product(("asymmetric", "tf_half_pixel_for_nn"), ("floor",)),
    *product(("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"), ("round_prefer_floor", "round_prefer_ceil")),
}
_RADIUS = {"linear": 1, "cubic": 2}
_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
)


@dataclass(frozen=True)
class _Axis:
    """An axis that goes from `size` to `length` elements. `factor` is the scale, if that is known to be whole."""

    axis: int
    size: Dim
    length: Dim
    scale: Expr
    factor: int | None = None

    def real(self, size: Dim) -> Expr:
        return ops.full((), size, dtype_of(self.scale))

    @property
    def positions(self) -> Expr:
        return ops.arange(self.length, dtype=dtype_of(self.scale))

    def coordinates(self, transform: str, start: Expr, end: Expr) -> Expr:
        at, size, length = self.positions, self.real(self.size), self.real(self.length)
        middle = (at + 0.5) / self.scale
        match transform:
            case "asymmetric":
                return ops.divide(at, self.scale)
            case "align_corners":
                return ops.where(length > 1, at * (size - 1) / (length - 1), 0)
            case "tf_crop_and_resize":
                inside = start * (size - 1) + at * (end - start) * (size - 1) / (length - 1)
                return ops.where(length > 1, inside, (start + end) * 0.5 * (size - 1))
            case "pytorch_half_pixel":
                return ops.where(length > 1, middle - 0.5, 0)
            case "half_pixel_symmetric":  # whose last steps alone ONNX Runtime takes in float64
                offset = size / 2 * (1 - length / (self.scale * size))
                offset, at, scale = (cast(x, "float64") for x in (offset, at, self.scale))
                return cast(offset + (at + 0.5) / scale - 0.5, dtype_of(self.scale))
        return ops.subtract(middle, 0.5) if transform == "half_pixel" else middle


@dataclass(frozen=True)
class _Filter:
    mode: str
    alpha: float
    antialias: bool
    exclude_outside: bool

    def applied(self, scope: Scope, x: Expr, axis: _Axis, coordinates: Expr) -> Expr:
        coordinates = cast(coordinates, "float64")
        narrowing = ops.minimum(cast(axis.scale, "float64"), 1) if self.antialias else ops.ones((), "float64")
        reach = scope.size(cast(ops.ceil(_RADIUS[self.mode] / narrowing), "int64"))
        starts = ops.subtract(ops.floor(coordinates), reach - 1)
        taps = ops.expand_dims(starts, 1) + ops.arange(2 * reach, dtype="float64")
        weights = filter_weight(self.mode, ops.abs(taps - ops.expand_dims(coordinates, 1)) * narrowing, self.alpha)
        if self.exclude_outside:
            weights = ops.where(ops.logical_and(taps >= 0, taps < axis.size), weights, 0)
        if self.antialias or self.exclude_outside:
            weights = weights / ops.sum(weights, 1, True)
        return ops.image.resample(x, cast(starts, "int64"), cast(weights, dtype_of(x)), axis.axis)


def _by_scales(scope: Scope, x: Expr, axes: Sequence[int], scales: Expr, real: str) -> list[_Axis]:
    scales, result = reshaped(scales, (len(axes),)), []
    scope.assume(ops.logical_and(scales > 0, ops.isfinite(scales)), "Resize: the scales must be positive")
    for at, axis in enumerate(axes):
        size, scale = shape_of(x)[axis], scope.fold(ops.take(scales, at))
        factor = int(known) if isinstance(known := scope.number(scale), float) and known.is_integer() else None
        length = size * factor if factor else scope.size(cast(ops.multiply(scale, size), "int64"))
        result.append(_Axis(axis, size, length, cast(scale, real), factor))
    return result


def _whole_ratio(length: Dim, size: Dim) -> int | None:
    factor = None if size == 0 else length // size
    return factor if isinstance(factor, int) and length == size * factor else None


def _by_sizes(scope: Scope, x: Expr, axes: Sequence[int], sizes: Expr, policy: str, real: str) -> list[_Axis]:
    validate.choice(policy, ("stretch", "not_larger", "not_smaller"), "keep_aspect_ratio_policy")
    require_count(lengths := scope.sizes(sizes), len(axes), "sizes")
    plan = [
        _Axis(axis, old, new, ops.divide(ops.full((), new, real), old), _whole_ratio(new, old))
        for axis, new in zip(axes, lengths, strict=True)
        for old in [shape_of(x)[axis]]
    ]
    if policy == "stretch":
        return plan
    scale = (ops.min if policy == "not_larger" else ops.max)(ops.stack([axis.scale for axis in plan]))
    return [_Axis(x.axis, x.size, scope.size(cast(scale * x.real(x.size) + 0.5, "int64")), scale) for x in plan]


def _is_copied(axis: _Axis, plan: Sequence[_Axis]) -> Expr:
    """ONNX Runtime copies an axis whose scale is 1, and all axes if no size changes, whatever their scales."""
    changes = [ops.not_equal(ops.full((), x.length, "int64"), x.size) for x in plan if x.length != x.size]
    is_changed = reduce(ops.logical_or, changes, ops.zeros((), "bool"))
    return ops.logical_or(ops.equal(axis.scale, 1), ops.logical_not(is_changed))


@converts("Resize", since=11)
def resize(
    node: Node,
    x: Expr,
    roi: Expr | None = None,
    scales: Expr | None = None,
    sizes: Expr | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Expr:
    scope, transform, dtype = node.scope, coordinate_transformation_mode, dtype_of(x)
    validate.choice(mode, ("nearest", *_RADIUS), "mode")
    validate.choice(nearest_mode, _ROUNDINGS, "nearest_mode")
    validate.choice(transform, _TRANSFORMS, "coordinate_transformation_mode")
    chosen, crops = validate.axes(axes, rank_of(x)), transform == "tf_crop_and_resize"
    real = "float64" if dtype == "float64" and mode != "nearest" else "float32"
    match [None if given is None or size_of(given) == 0 else given for given in (scales, sizes)]:
        case [Expr() as given, None]:
            plan = _by_scales(scope, x, chosen, given, real)
        case [None, Expr() as given]:
            plan = _by_sizes(scope, x, chosen, given, keep_aspect_ratio_policy, real)
        case _:
            raise SuppleValueError("Resize needs either scales or sizes")
    if crops and roi is None:
        raise SuppleValueError("tf_crop_and_resize needs a region")
    regions = ops.zeros((2, len(chosen))) if roi is None or not crops else reshaped(cast(roi, real), (2, len(chosen)))
    if mode != "nearest":
        x = cast(x, dtypes.widened(dtype) if dtypes.is_float(dtype) else "float64")
    outside: list[Expr] = []
    for at, axis in reversed(list(enumerate(plan))):
        factor = None if crops else axis.factor
        if factor == 1:
            continue
        if factor and mode == "nearest" and (transform, nearest_mode) in _REPEATING:
            x = ops.repeat(x, factor, axis.axis)
            continue
        coordinates = axis.coordinates(transform, *(ops.take(ops.take(regions, side, 0), at) for side in (0, 1)))
        if not crops:
            coordinates = ops.where(_is_copied(axis, plan), axis.positions, coordinates)
        if mode == "nearest":
            nearest = _ROUNDINGS[nearest_mode](coordinates)
            if node.version < 11:  # there was no choice of rounding, and ONNX Runtime rounds up when it shrinks
                nearest = ops.where(axis.scale < 1, ops.ceil(coordinates), nearest)
            x = ops.take(x, cast(nearest, "int64"), axis.axis, "clip")
        else:
            x = _Filter(mode, cubic_coeff_a, bool(antialias), bool(exclude_outside)).applied(
                scope, x, axis, coordinates
            )
        if crops:
            is_outside = ops.logical_or(coordinates < 0, coordinates > axis.size - 1)
            outside.append(along(is_outside, axis.axis, rank_of(x)))
    for mask in outside:
        x = ops.where(mask, cast(ops.full((), extrapolation_value, "float64"), dtype_of(x)), x)
    if dtype_of(x) != dtype and not dtypes.is_float(dtype):
        x = ops.clip(ops.round(x), *dtypes.limits(dtype))
    return cast(x, dtype)


@converts("Upsample", since=7)
@converts("Resize", since=10)
def upsample(node: Node, x: Expr, scales: Expr | Sequence[float], *, mode: str = "nearest") -> Expr:
    scales = scales if isinstance(scales, Expr) else Constant.snapshot(scales, "float32")
    return resize(node, x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
