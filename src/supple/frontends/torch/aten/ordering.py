"""Converters of sorts, scans and what is built on them. Supple's sorts are stable, asked for or not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from supple import ops
from supple.arith import Dim
from supple.frontends.torch.aten.common import aten, with_axis, with_shape
from supple.frontends.torch.aten.indexing import nonzero
from supple.frontends.torch.convert import Context, Declined, Result, converts, define
from supple.ir.expr import Expr
from supple.ir.values import cast, rank_of, shape_of


@converts(aten.argsort)
def argsort(call: Context, x: Expr, dim: int, descending: bool, stable: bool | None = None) -> Expr:
    return with_shape(ops.argsort(with_axis(x), dim, descending, "int64"), shape_of(x))


@converts(aten.sort)
def sort(call: Context, x: Expr, dim: int, descending: bool, stable: bool | None = None) -> tuple[Expr, Expr | None]:
    if not call.used[1]:
        return with_shape(ops.sort(with_axis(x), dim, descending), shape_of(x)), None
    order = argsort(call, x, dim, descending)
    return with_shape(ops.gather_elements(with_axis(x), with_axis(order), dim), shape_of(x)), order


@converts(aten.topk)
def topk(call: Context, x: Expr, count: Dim, axis: int, largest: bool, in_order: bool) -> tuple[Expr, Expr]:
    if not shape_of(x):
        return x, ops.zeros((), "int64")
    pair = ops.topk(x, count, axis, "both", largest, "int64")
    return pair[0], pair[1]


def _scan(op: Callable[..., Expr], call: Context, x: Expr, axis: int, *, dtype: str | None) -> Expr:
    return with_shape(op(with_axis(cast(x, call.dtype)), axis), shape_of(x))


define(aten.cumsum, partial(_scan, ops.cumsum))
define(aten.cumprod, partial(_scan, ops.cumprod))


def _running_extreme(largest: bool, call: Context, x: Expr, axis: int) -> list[Expr]:
    positions = ops.running_extreme(with_axis(x), axis, largest)
    return [with_shape(y, shape_of(x)) for y in (ops.gather_elements(with_axis(x), positions, axis), positions)]


define(aten.cummax, partial(_running_extreme, True))
define(aten.cummin, partial(_running_extreme, False))


def _elements_at(call: Context, x: Expr, positions: Expr, axis: int) -> list[Expr]:
    return [with_shape(y, call.shape) for y in (ops.gather_elements(x, positions, axis), positions)]


@converts(aten.kthvalue)
def kth_value(call: Context, x: Expr, k: Dim, axis: int, keepdim: bool) -> list[Expr]:
    """Only the position depends on how ties are settled, and a sort runs on all cores."""
    x = with_axis(x)
    order = ops.argpartition(x, k - 1, axis) if call.used[1] else ops.argsort(x, axis, False, "int64")
    return _elements_at(call, x, ops.narrow(order, axis, k - 1, 1), axis)


@converts(aten.median, aten.nanmedian)
def median(call: Context, x: Expr, axis: int | None = None, keepdim: bool = False) -> Expr | list[Expr]:
    """The lower median. NaN sorts last, so the first NaN has the rank that is the count of the numbers."""
    x, along = (ops.flatten(x), 0) if axis is None else (with_axis(x), axis)
    if shape_of(x)[along] == 0:
        raise Declined("no elements")
    numbers = ops.sum(cast(ops.logical_not(ops.isnan(x)), "int64"), along, keepdims=True)
    rank = ops.maximum(numbers - 1, 0) // 2
    if call.op.overloadpacket is aten.median:
        rank = ops.where(numbers < shape_of(x)[along], numbers, rank)
    found = _elements_at(call, x, ops.gather_elements(ops.argsort(x, along, False, "int64"), rank, along), along)
    return found[0] if axis is None else found


def _runs(call: Context, values: Expr) -> tuple[Expr, Expr, Expr]:
    """The runs of equal values in a vector: the value of each, the run of each element, and the length of each."""
    (size,) = shape_of(values)
    is_first = ops.logical_or(ops.not_equal(values, ops.roll(values, 1, 0)), ops.equal(ops.arange(size), 0))
    starts = ops.flatten(nonzero(call, is_first))
    ends = ops.nn.pad(starts, (-1, 1), pad_value=size)
    return ops.take(values, starts, 0), ops.cumsum(cast(is_first, "int64"), 0) - 1, ends - starts


@converts(aten.unique_consecutive)
def unique_consecutive(call: Context, x: Expr, inverse: bool, counts: bool, axis: int | None) -> Result:
    if axis is not None and rank_of(x) != 1:
        raise Declined("slices along an axis")
    values, runs, lengths = _runs(call, ops.flatten(x))
    return values, with_shape(runs, shape_of(x)) if inverse else None, lengths if counts else None


@converts(aten._unique2)
def unique(call: Context, x: Expr, in_order: bool, inverse: bool, counts: bool) -> Sequence[Expr | None]:
    flat = ops.flatten(x)
    order = ops.argsort(flat, 0, False, "int64")
    values, runs, lengths = _runs(call, ops.take(flat, order, 0))
    owners = with_shape(ops.scatter_elements(ops.zeros_like(runs), order, runs), shape_of(x))
    return values, owners if inverse else None, lengths if counts else None


define(aten._unique, lambda call, x, in_order, inverse: unique(call, x, in_order, inverse, False)[:2])
