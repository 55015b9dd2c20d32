"""Reads images between their pixels, at coordinates that other tensors give."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce

from supple import arith, dtypes, ops
from supple.arith import Dim
from supple.ir.expr import Expr
from supple.ir.values import along, cast, dtype_of, moved, rank_of, shape_of
from supple.ops import validate
from supple.ops.composites.define import Place, composite
from supple.ops.layouts import SPATIAL_AXES
from supple.ops.validate import Sizes

_MODES = {"bilinear": "linear", "bicubic": "cubic", "linear": "linear", "cubic": "cubic", "nearest": "nearest"}
_TAPS = {"nearest": range(1), "linear": range(2), "cubic": range(-1, 3)}
_CUBIC_ALPHA = -0.75


def filter_weight(mode: str, distance: Expr, alpha: float) -> Expr:
    """The weight of a tap at a `distance` that is not negative."""
    if mode == "linear":
        return ops.maximum(1 - distance, 0)
    near = (distance * (alpha + 2) - (alpha + 3)) * distance * distance + 1
    far = ((distance - 5) * distance + 8) * distance * alpha - 4 * alpha
    return ops.where(distance < 1, near, ops.where(distance < 2, far, 0))


def _reflected(x: Expr, size: Dim, align_corners: bool) -> Expr:
    """Coordinates, mirrored into the image at the centres of its outer pixels or else at their outer edges."""
    margin, span = (0.0, size - 1) if align_corners else (0.5, size)
    length = ops.full((), span, dtype_of(x))
    folded = length - ops.abs(ops.floor_mod(x + margin, length * 2) - length)
    return ops.where(length > 0, folded - margin, 0)


def _taps(x: Expr, size: Dim, mode: str, padding: str, align_corners: bool) -> list[tuple[Expr, Expr, Expr]]:
    """Each tap along one axis at the normalised coordinates `x`: its position, its weight, and whether it counts."""
    last = ops.full((), size - 1, dtype_of(x))
    x = (x + 1) / 2 * last if align_corners else ((x + 1) * (last + 1) - 1) / 2
    if padding != "zeros" and mode != "cubic":  # cubic taps are brought inside one by one
        x = ops.clip(_reflected(x, size, align_corners) if padding == "reflection" else x, 0, last)
    taps: list[tuple[Expr, Expr, Expr]] = []
    for offset in _TAPS[mode]:
        at = ops.round(x) if mode == "nearest" else ops.floor(x) + offset
        weight = ops.ones_like(x) if mode == "nearest" else filter_weight(mode, ops.abs(x - at), _CUBIC_ALPHA)
        counts = ops.logical_and(at >= 0, at <= last) if padding == "zeros" else ops.ones((), "bool")
        at = _reflected(at, size, align_corners) if padding == "reflection" else at
        taps.append((cast(ops.where(at > 0, ops.minimum(at, last), 0), "int64"), weight, counts))
    return taps


def _weighted(x: Expr, samples: Expr, by_axis: Sequence[Sequence[tuple[Expr, Expr, Expr]]]) -> Expr:
    """The sum over every combination of taps, with channels last. `samples` says which image each point reads."""
    pixels, terms = moved(x, 1, len(by_axis) + 1), []
    for taps in itertools.product(*by_axis):
        positions, weights, counts = zip(*taps, strict=True)
        term = ops.index_tensor(pixels, [samples, *positions]) * ops.expand_dims(reduce(ops.multiply, weights), -1)
        terms.append(ops.where(ops.expand_dims(reduce(ops.logical_and, counts), -1), term, 0))
    return reduce(ops.add, terms)


def affine_points(theta: Expr, batch: Dim, sizes: Sequence[Dim], align_corners: bool) -> Expr:
    """Where each pixel lands under `theta`, with the coordinates last."""
    rank, wide = len(sizes), dtypes.widened(dtype_of(theta))
    columns = cast(ops.reshape(theta, (batch, *[1] * rank, rank, rank + 1)), wide)
    grid = ops.take(columns, rank, -1)
    for at, length in enumerate(sizes):
        steps = ops.arange(length, dtype=wide) * 2
        even = ops.divide(steps, arith.maximum(length - 1, 1)) if align_corners else ops.divide(steps + 1, length)
        grid = grid + ops.take(columns, rank - 1 - at, -1) * along(even - 1, 1 + at, rank + 2)
    return cast(grid, dtype_of(theta))


def sampled(place: Place, x: Expr, points: Expr, mode: str, padding_mode: str, align_corners: bool) -> Expr:
    """`x` at `points`, whose coordinates are last."""
    validate.choice(mode, _MODES, "mode")
    validate.choice(padding_mode, ("zeros", "border", "reflection"), "padding_mode")
    (batch, _, *sizes), dtype = shape_of(x), dtype_of(x)
    place.check(shape_of(points)[-1], "==", len(sizes), "each point of the grid needs a coordinate for each axis")
    wide = dtypes.widened(dtype) if dtypes.is_float(dtype) else "float64"
    coordinates = (ops.take(cast(points, wide), -1 - at, -1) for at in range(len(sizes)))
    by_axis = [
        _taps(at, size, _MODES[mode], padding_mode, align_corners) for at, size in zip(coordinates, sizes, strict=True)
    ]
    values = _weighted(cast(x, wide), along(ops.arange(batch), 0, len(sizes) + 1), by_axis)
    return cast(moved(values, len(sizes) + 1, 1), dtype)


@composite("image")
def affine_grid(place: Place, data: Expr, size: Sizes, align_corners: bool = True) -> Expr:
    """The grid of `image.grid_sample` for a batch of affine maps."""
    sizes = validate.dims(size, "a size")
    sizes = sizes * 2 if len(sizes) == 1 else sizes
    return moved(affine_points(data, shape_of(data)[0], sizes, align_corners), len(sizes) + 1, 1)


@composite("image")
def grid_sample(
    place: Place,
    data: Expr,
    grid: Expr,
    method: str = "bilinear",
    layout: str = "NCHW",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Expr:
    """`data` at the points of `grid`, whose axis 1 holds coordinates from -1 to 1, that of the last axis first."""
    validate.choice(layout, ["NC" + SPATIAL_AXES.get(rank_of(data) - 2, "HW")], "layout")
    return sampled(place, data, moved(grid, 1, rank_of(grid) - 1), method, padding_mode, align_corners)
