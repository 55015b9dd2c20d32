"""Decompositions of `grid_sample` for volumes, and of its gradients for images and volumes.

A sample is a weighted sum over a box of taps, and the weight of a tap is a product with a factor for each axis. So the
gradient for the data scatters those weights, and the one for a coordinate swaps that axis's factor for its slope.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from supple.frontends.torch.decompose import decomposes
from supple.frontends.torch.tensors import widened

aten = torch.ops.aten

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC_ALPHA = -0.75


@dataclass(frozen=True)
class _Taps:
    """Those of one axis. Each tensor is [samples, points, taps]."""

    positions: Tensor
    weights: Tensor
    slopes: Tensor
    """The derivatives of the weights by the grid's coordinate."""


def _padded(at: Tensor, size: int, padding: int, align_corners: bool) -> tuple[Tensor, Tensor]:
    """The position that padding reads for `at`, and its derivative."""
    slope = torch.ones_like(at)
    if padding == _ZEROS:
        return at, slope
    if padding == _REFLECTION:
        low, span = (0, size - 1) if align_corners and size > 1 else (-0.5, size)
        distance = (at - low).abs()
        is_mirrored, rest = (distance / span).floor() % 2 == 1, distance.fmod(span)
        slope = torch.where(is_mirrored == (at < low), slope, -slope)
        at = torch.where(is_mirrored, span - rest, rest) + low
    return at.clamp(0, size - 1), torch.where((at > 0) & (at < size - 1), slope, 0)


def _taps(coordinates: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> _Taps:
    extent = size - 1 if align_corners else size
    at = (coordinates[..., None] + 1) * extent / 2 - (0 if align_corners else 0.5)
    if mode == _CUBIC:  # pads each tap, where the other modes pad the point
        steps, alpha = torch.arange(-1, 3), _CUBIC_ALPHA
        positions, is_near = at.floor() + steps, (steps == 0) | (steps == 1)
        d = (at - positions).abs()
        weights = torch.where(is_near, ((alpha + 2) * d - (alpha + 3)) * d * d + 1, alpha * (d - 1) * (d - 2) ** 2)
        slopes = torch.where(is_near, (3 * (alpha + 2) * d - 2 * (alpha + 3)) * d, alpha * (d - 2) * (3 * d - 4))
        slopes = torch.where(steps > 0, -slopes, slopes) * extent / 2
        return _Taps(_padded(positions, size, padding, align_corners)[0], weights, slopes)
    at, slope = _padded(at, size, padding, align_corners)
    if mode == _NEAREST:
        return _Taps(at.round(), torch.ones_like(at), torch.zeros_like(at))
    steps = torch.arange(2)
    positions = at.floor() + steps
    return _Taps(positions, 1 - (at - positions).abs(), slope * (2 * steps - 1) * extent / 2)


def _box(join: Callable[[Tensor, Tensor], Tensor], factors: Sequence[Tensor]) -> Tensor:
    """From a value for each tap of each axis, one for each tap of the box: [samples, 1, points, taps]."""
    return reduce(lambda a, b: join(a[..., None], b[..., None, :]).flatten(-2), factors)[:, None]


class _Sampler:
    def __init__(self, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> None:
        # The grid lists its coordinates from the last axis backwards.
        points, sizes = widened(grid).flatten(1, -2), x.shape[:1:-1]
        self.axes = [_taps(points[..., at], size, mode, padding, align_corners) for at, size in enumerate(sizes)]
        insides, offsets, stride = [], [], 1
        for taps, size in zip(self.axes, sizes, strict=True):
            insides.append((taps.positions >= 0) & (taps.positions < size))
            offsets.append(torch.where(insides[-1], taps.positions, 0).long() * stride)
            stride = stride * size
        self.planes, self.inside = widened(x).flatten(2), _box(torch.logical_and, insides)
        self.offsets = _box(torch.add, offsets).expand(-1, x.shape[1], -1, -1)

    def weighted(self, values: Tensor, slope_along: _Taps | None = None) -> Tensor:
        factors = [taps.slopes if taps is slope_along else taps.weights for taps in self.axes]
        return torch.where(self.inside, values * _box(torch.mul, factors), 0)

    def gathered(self) -> Tensor:
        return self.planes.gather(2, self.offsets.flatten(2)).reshape(self.offsets.shape)


@decomposes(aten.grid_sampler_3d.default)
def sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    sampler = _Sampler(x, grid, mode, padding, align_corners)
    return sampler.weighted(sampler.gathered()).sum(-1).reshape(*x.shape[:2], *grid.shape[1:-1]).to(x.dtype)


@decomposes(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def sample_backward(
    gradient: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    sampler, gradient = _Sampler(x, grid, mode, padding, align_corners), widened(gradient).flatten(2)[..., None]
    shares = sampler.weighted(gradient).flatten(2)
    of_data = torch.zeros_like(sampler.planes).scatter_add(2, sampler.offsets.flatten(2), shares)
    of_taps = (sampler.gathered() * gradient).sum(1, keepdim=True)
    of_grid = torch.stack([sampler.weighted(of_taps, taps).sum(-1) for taps in sampler.axes], -1)
    return of_data.reshape(x.shape).to(x.dtype), of_grid.reshape(grid.shape).to(grid.dtype)
