"""Converters of reads at computed positions, and of operators whose size depends on data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from supple import ops
from supple.arith import Dim
from supple.frontends.torch.aten.common import as_tensor, aten, broadcast, with_axis, with_shape
from supple.frontends.torch.convert import Context, Declined, Operand, converts, define
from supple.ir.expr import Expr
from supple.ir.values import cast, dtype_of, rank_of, shape_of
from supple.ops.broadcasting import broadcast_shapes

define(aten.embedding, lambda call, weight, indices, *gradient_options: ops.nn.embedding(weight, indices))
define(aten.take, lambda call, x, indices: ops.take(x, indices))
define(aten.nonzero_static, lambda call, x, size, fill_value: ops.nonzero_static(x, size, fill_value))


@converts(aten.index_select)
def index_select(call: Context, x: Expr, axis: int, indices: Expr) -> Expr:
    return with_shape(ops.take(with_axis(x), with_axis(indices), axis, "raise"), call.shape)


@converts(aten.gather)
def gather(call: Context, x: Expr, axis: int, indices: Expr, *, sparse_grad: bool) -> Expr:
    if 0 in shape_of(indices):  # then PyTorch checks nothing, not even the ranks
        return ops.zeros(call.shape, call.dtype)
    return with_shape(ops.gather_elements(with_axis(x), with_axis(indices), axis, wrap=False), call.shape)


@converts(aten.one_hot)
def one_hot(call: Context, indices: Expr, classes: Dim) -> Expr:
    """Rows of the identity, so that a class out of range is an error."""
    if classes == -1:
        classes = call.bind_size(ops.max(indices) + 1)
    return ops.take(ops.eye(classes, dtype="int64"), indices, 0, "raise")


@converts(aten.nonzero)
def nonzero(call: Context, x: Expr) -> Expr:
    chosen = cast(x, "bool")
    return ops.nonzero_static(chosen, call.bind_size(ops.sum(cast(chosen, "int64"))))


def is_mask(index: Expr) -> bool:
    return dtype_of(index) in ("bool", "uint8")


def positions_and_axes(call: Context, indices: Sequence[Expr | None]) -> tuple[list[Expr], list[int]]:
    """Integer index tensors, and the axis of each. A mask stands for the coordinates of its true elements."""
    listed: list[Expr | None] = []
    for index in indices:
        if index is None or not is_mask(index):
            listed.append(index)
        elif not shape_of(index):
            raise Declined("a mask without axes")
        else:
            coordinates = nonzero(call, index)
            listed += [ops.take(coordinates, axis, 1) for axis in range(rank_of(index))]
    return [x for x in listed if x is not None], [axis for axis, x in enumerate(listed) if x is not None]


@converts(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(call: Context, x: Expr, indices: Sequence[Expr | None]) -> Expr:
    return ops.index_tensor(x, *positions_and_axes(call, indices))


@converts(aten._unsafe_masked_index)
def masked_index(call: Context, x: Expr, mask: Expr, indices: Sequence[Expr | None], fill: Operand) -> Expr:
    filler = as_tensor(fill, call.dtype)
    if 0 in shape_of(x):
        return broadcast(filler, call.shape)
    inside = [at and ops.clip(at, -size, size - 1) for at, size in zip(indices, shape_of(x), strict=False)]
    return ops.where(mask, index(call, x, inside), filler)


@converts(aten.masked_select)
def masked_select(call: Context, x: Expr, mask: Expr) -> Expr:
    shape, _ = broadcast_shapes(shape_of(x), shape_of(mask))
    return index(call, ops.flatten(broadcast(x, shape)), [ops.flatten(broadcast(mask, shape))])


@converts(aten.masked_scatter)
def masked_scatter(call: Context, x: Expr, mask: Expr, source: Expr) -> Expr:
    """The `n`th true element takes the `n`th of `source`. The false ones read a spare element before the first."""
    chosen = broadcast(cast(mask, "bool"), call.shape)
    counts = with_shape(ops.cumsum(ops.flatten(cast(chosen, "int64")), 0), call.shape)
    values = ops.take(ops.nn.pad(ops.flatten(source), (1, 0)), ops.where(chosen, counts, 0), 0)
    return ops.where(chosen, values, x)


@converts(aten.repeat_interleave.Tensor)
def repeat_interleave(call: Context, repeats: Expr, *, output_size: Dim | None) -> Expr:
    """Each position, as often as `repeats` says."""
    counts = cast(with_axis(repeats), "int64")
    total = call.bind_size(ops.sum(counts)) if output_size is None else output_size
    ends = ops.cumsum(ops.check_range(counts, 0, total, "repeat_interleave: the count"), 0)
    if output_size is not None:
        is_last = ops.equal(ops.arange(shape_of(ends)[0]), shape_of(ends)[0] - 1)
        ends = ops.check_range(ends, cast(is_last, "int64") * total, total, "repeat_interleave: the running total")
    return ops.bucketize(ops.arange(total), ends, right=True)


@converts(aten.bucketize)
def bucketize(call: Context, x: Operand, boundaries: Expr, *, out_int32: bool, right: bool) -> Expr:
    dtype = call.common_dtype(0, 1)
    return ops.bucketize(as_tensor(x, dtype), cast(boundaries, dtype), out_int32, right)


@converts(aten.searchsorted)
def searchsorted(
    call: Context, boundaries: Expr, x: Operand, *, right: bool, side: str | None, sorter: Expr | None, **options: Any
) -> Expr:
    rising = boundaries if sorter is None else ops.gather_elements(boundaries, sorter, -1, wrap=False)
    return bucketize(call, x, rising, right=right or side == "right", **options)
