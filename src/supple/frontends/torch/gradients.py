"""Decompositions of the backward operators that PyTorch has only kernels for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from supple.frontends.torch.convert import Declined
from supple.frontends.torch.decompose import decomposes
from supple.frontends.torch.tensors import widened

aten = torch.ops.aten


@decomposes(*(f"aten::replication_pad{rank}d_backward" for rank in (1, 2, 3)))
def replication_pad_backward(gradient: Tensor, x: Tensor, widths: Sequence[int]) -> Tensor:
    total = widened(gradient)
    for axis, before in zip(reversed(range(x.ndim)), widths[::2], strict=False):
        sources = (torch.arange(total.shape[axis]) - before).clamp(0, x.shape[axis] - 1)
        total = total.new_zeros((*total.shape[:axis], *x.shape[axis:])).index_add(axis, sources, total)
    return total.to(gradient.dtype)


def _resize_backward(
    resize: OpOverload[..., Any], gradient: Tensor, sizes: Sequence[int], shape: Sequence[int], align_corners: bool,
    scale_h: float | None = None, scale_w: float | None = None,
) -> Tensor:  # fmt: skip
    """Resizing multiplies each axis by a matrix, which is what it makes of the identity."""
    total = widened(gradient)
    rows, columns = (
        resize(torch.eye(old, dtype=total.dtype)[None, None], (new, old), align_corners, scale)[0, 0]
        for old, new, scale in zip(shape[2:], sizes, (scale_h, scale_w), strict=True)
    )
    product: Tensor = rows.mT @ total @ columns
    return product.to(gradient.dtype)


for _name in ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    decomposes(f"aten::{_name}_backward")(partial(_resize_backward, getattr(aten, _name).default))


@decomposes(aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    gradient: Tensor, direction: Tensor, gain: Tensor, norms: Tensor, axis: int
) -> tuple[Tensor, Tensor]:
    gradient, unit = widened(gradient), widened(direction) / norms
    of_gain = (gradient * unit).sum_to_size(gain.shape)
    return (widened(gain) / norms * (gradient - unit * of_gain)).to(direction.dtype), of_gain.to(gain.dtype)


@decomposes(aten.masked_scatter_backward.default)
def masked_scatter_backward(gradient: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    """The `n`th true element goes to the `n`th of the source, and the false ones to a spare element before those."""
    chosen = mask.expand(gradient.shape).flatten()
    positions = torch.where(chosen, chosen.cumsum(0), 0)
    return gradient.new_zeros(math.prod(shape) + 1).scatter(0, positions, gradient.flatten())[1:].reshape(shape)


@decomposes(aten._cdist_backward.default)
def distances_backward(gradient: Tensor, x: Tensor, y: Tensor, order: float, distances: Tensor) -> Tensor:
    if 0 in (*gradient.shape, x.shape[-1]):  # then the result is not broadcast
        return torch.zeros_like(x)
    differences, distances = x[..., None, :] - y[..., None, :, :], distances[..., None]
    sizes = differences.abs()
    if order == math.inf:
        slopes = differences.sign() * (sizes == distances)
    elif order in (0, 1):
        slopes = differences.sign() * order
    else:
        slopes = torch.where(sizes == 0, 0, differences.sign() * (sizes / distances) ** (order - 1))
    return (gradient[..., None] * slopes).sum(-2)


_SUM, _MEAN, _MAX = range(3)


def _bags(indices: Tensor, offsets: Tensor) -> Tensor:
    return torch.bucketize(torch.arange(indices.shape[0]), offsets.long(), right=True) - 1


@decomposes(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    gradient: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, sizes: Tensor, maxima: Tensor, rows: int,
    by_frequency: bool, mode: int, sparse: bool, sample_weights: Tensor | None, padding: int = -1,
) -> Tensor:  # fmt: skip
    if by_frequency:
        raise Declined("scaling by frequency")
    shares, sizes = widened(gradient), sizes[: gradient.shape[0], None]
    if mode == _MAX:
        blank = shares.new_zeros(rows, shares.shape[1])
        return blank.scatter_add(0, maxima.long(), torch.where(sizes > 0, shares, 0)).to(gradient.dtype)
    shares = (shares / sizes if mode == _MEAN else shares)[_bags(indices, offsets)]
    shares = shares if sample_weights is None else shares * sample_weights[:, None]
    total: Tensor = aten.embedding_dense_backward(shares, indices, rows, padding, False)
    return total.to(gradient.dtype)


@decomposes(aten._embedding_bag_per_sample_weights_backward.default)
def sample_weights_backward(
    gradient: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, mode: int, padding: int = -1
) -> Tensor:
    products = (widened(gradient)[_bags(indices, offsets)] * table[indices]).sum(1)
    return torch.where(indices == padding, 0, products).to(gradient.dtype)
