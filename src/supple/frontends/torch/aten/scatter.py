"""Converters of writes at computed positions."""

from __future__ import annotations

from collections.abc import Sequence

from supple import arith, dtypes, ops
from supple.arith import Dim
from supple.frontends.torch.aten.common import (
    along,
    as_tensor,
    as_value,
    as_wide,
    aten,
    broadcast,
    named,
    with_axis,
    with_shape,
)
from supple.frontends.torch.aten.indexing import is_mask, positions_and_axes
from supple.frontends.torch.convert import Context, Operand, Result, converts, define
from supple.ir.expr import Expr
from supple.ir.types import TensorType
from supple.ir.values import cast, dtype_of, rank_of, shape_of

_REDUCTIONS = {
    None: "update", "add": "add", "sum": "add", "mean": "add", "multiply": "mul", "prod": "mul", "amax": "max",
    "amin": "min",
}  # fmt: skip


@converts(aten.scatter)
def scatter(call: Context, x: Expr, axis: int, indices: Expr, source: Operand, reduce: str | None = None) -> Expr:
    if 0 in shape_of(indices):  # then PyTorch checks nothing, not even the ranks
        return x
    indices, updates = with_axis(indices), as_tensor(source, dtype_of(x))
    updates = updates if shape_of(updates) else ops.broadcast_to(updates, shape_of(indices))
    return with_shape(
        ops.scatter_elements(with_axis(x), indices, updates, axis, _REDUCTIONS[reduce], False), shape_of(x)
    )


define(aten.scatter_add, lambda call, x, axis, indices, source: scatter(call, x, axis, indices, source, "add"))


@converts(aten.scatter_reduce)
def scatter_reduce(
    call: Context, x: Expr, axis: int, indices: Expr, source: Expr, reduce: str, *, include_self: bool
) -> Expr:
    if not include_self:
        lowest, highest = dtypes.limits(call.dtype)
        x = scatter(call, x, axis, indices, {"prod": 1, "amax": lowest, "amin": highest}.get(reduce, 0))
    total = scatter(call, x, axis, indices, source, reduce)
    if reduce != "mean":
        return total
    counts = scatter(call, ops.full_like(x, int(include_self), "int64"), axis, indices, 1, "add")
    divisor = cast(ops.maximum(counts, 1), dtypes.widened(call.dtype))
    return (ops.divide if dtypes.is_float(call.dtype) else ops.floor_divide)(as_wide(total), divisor)


@converts(aten.index_reduce)
def index_reduce(
    call: Context, x: Expr, axis: int, indices: Expr, source: Expr, reduce: str, *, include_self: bool
) -> Expr:
    source = with_axis(source)
    spread = broadcast(along(with_axis(indices), axis, rank_of(source)), shape_of(source))
    return scatter_reduce(call, x, axis, spread, source, reduce, include_self=include_self)


def _slices_put(call: Context, x: Expr, axis: int, indices: Expr, source: Expr, accumulate: bool) -> Expr:
    """Unlike in `x[indices]`, which PyTorch decomposes these to, an index may not be negative."""
    x, subject = with_axis(x), f"{call.op.overloadpacket.__name__}: index"
    positions = ops.check_range(cast(with_axis(indices), "int64"), 0, shape_of(x)[axis] - 1, subject)
    return with_shape(ops.index_put(x, [positions], with_axis(source), accumulate, [axis]), call.shape)


define(aten.index_copy, lambda call, x, axis, indices, source: _slices_put(call, x, axis, indices, source, False))


@converts(aten.index_add)
def index_add(call: Context, x: Expr, axis: int, indices: Expr, source: Expr, *, alpha: Operand) -> Expr:
    is_scaled = isinstance(alpha, Expr) or alpha != 1
    scaled = ops.multiply(source, as_value(alpha, call.dtype)) if is_scaled else source
    return _slices_put(call, x, axis, indices, scaled, True)


@converts(aten.max_unpool2d, aten.max_unpool3d)
def max_unpool(call: Context, x: Expr, indices: Expr, size: Sequence[Dim], *window: Sequence[int]) -> Expr:
    """An index counts within its own plane, and may not reach a neighbour."""

    def as_planes(y: Expr) -> Expr:
        return with_shape(y, (*shape_of(y)[: -len(size)], arith.product(shape_of(y)[-len(size) :])))

    blank = as_planes(ops.zeros(call.shape, call.dtype))
    return with_shape(ops.scatter_elements(blank, as_planes(indices), as_planes(x), -1, "update", False), call.shape)


@converts(aten.put)
def put(call: Context, x: Expr, indices: Expr, source: Expr, accumulate: bool) -> Expr:
    return with_shape(
        ops.index_put(ops.flatten(x), [ops.flatten(indices)], ops.flatten(source), accumulate), call.shape
    )


@converts(aten.diagonal_scatter)
def diagonal_scatter(call: Context, x: Expr, source: Expr, offset: int, first: int, second: int) -> Expr:
    offsets = ops.diagonal(ops.reshape(ops.arange(arith.product(call.shape)), call.shape), offset, first, second)
    return put(call, x, offsets, cast(source, call.dtype), False)


@converts(*named("index_put _unsafe_index_put _index_put_impl"))
def index_put(
    call: Context, x: Expr, indices: Sequence[Expr | None], values: Expr, accumulate: bool, *unsafe: bool
) -> Expr:
    values, (*skipped, mask) = cast(values, call.dtype), indices
    if mask is not None and is_mask(mask) and not any(skipped):
        # Values that are the same for every true element need no count of them.
        trailing = rank_of(x) - len(skipped) - rank_of(mask)
        split = max(rank_of(values) - trailing, 0)
        if arith.product(shape_of(values)[:split]) == 1:
            values = with_shape(values, shape_of(values)[split:])
            chosen = with_shape(cast(mask, "bool"), (*shape_of(mask), *[1] * trailing))
            return ops.where(chosen, ops.add(x, values) if accumulate else values, x)
    positions, axes = positions_and_axes(call, indices)
    while shape_of(values)[:1] == (1,):  # PyTorch lets values have more leading ones than the selection has axes
        values = ops.squeeze(values, 0)
    return ops.index_put(x, positions, values, accumulate, axes)


@converts(aten.bincount)
def bincount(call: Context, x: Expr, weights: Expr | None, least: Dim) -> Expr:
    x = cast(x, "int64")
    size = call.bind_size(ops.maximum(ops.max(ops.nn.pad(x + 1, (1, 0))), least))
    return scatter(call, ops.zeros((size,), call.dtype), 0, x, weights or 1, "add")


@converts(aten.embedding_dense_backward)
def embedding_backward(
    call: Context, gradient: Expr, indices: Expr, rows: Dim, padding: Dim, by_frequency: bool
) -> Expr:
    indices, gradient = cast(indices, "int64"), as_wide(gradient)
    if by_frequency:
        counts = ops.index_put(
            ops.zeros((rows,), dtype_of(gradient)), [indices], ops.ones((), dtype_of(gradient)), True
        )
        gradient = gradient / ops.expand_dims(ops.take(counts, indices, 0), -1)
    gradient = ops.where(ops.expand_dims(ops.equal(indices, padding), -1), 0, gradient)
    return ops.index_put(ops.zeros(call.shape, dtype_of(gradient)), [indices], gradient, True)


_SUM, _MEAN, _MAX = range(3)


@converts(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    call: Context, weight: Expr, indices: Expr, offsets: Expr, scale_gradient: bool, mode: int, sparse: bool,
    sample_weights: Expr | None, has_last_offset: bool, padding: int,
) -> Result:  # fmt: skip
    """Rows that belong to no bag go to a spare one after the last.

    For the gradient it also gives the bag of each index, the size of each bag, and the row that each maximum is in.
    """
    (bags, features), indices = call.shape, cast(indices, "int64")
    length, starts = shape_of(indices)[0], cast(offsets, "int64")
    latest = ops.minimum(ops.arange(shape_of(starts)[0]), 1) * length  # the first bag starts at 0
    starts = ops.check_range(starts, ops.nn.pad(starts, (1, -1)), latest, "embedding_bag: the offset")
    places = ops.bucketize(ops.arange(length), starts, right=True) - 1
    owners = ops.where(ops.equal(indices, padding), bags, places)
    rows = as_wide(ops.nn.embedding(weight, indices))
    rows = rows if sample_weights is None else rows * along(as_wide(sample_weights), 0, 2)
    start = ops.full((bags + 1, features), float("-inf") if mode == _MAX else 0, dtype_of(rows))
    totals = ops.scatter_nd(start, along(owners, 0, 2), rows, "max" if mode == _MAX else "add")
    counts = along(scatter(call, ops.zeros((bags + 1,), dtype_of(rows)), 0, owners, 1, "add"), 0, 2)
    if mode != _SUM:
        totals = ops.where(counts > 0, totals / counts if mode == _MEAN else totals, 0)
    extras = [places, ops.narrow(ops.flatten(counts), 0, 0, bags), None]
    if mode == _MAX and call.used[3]:
        attains = ops.where(ops.equal(rows, ops.take(totals, owners, 0)), along(ops.arange(length), 0, 2), length)
        first = ops.scatter_nd(ops.full((bags + 1, features), length), along(owners, 0, 2), attains, "min")
        extras[2] = ops.take(ops.nn.pad(indices, (0, 1)), ops.narrow(first, 0, 0, bags), 0)
    return ops.narrow(totals, 0, 0, bags), *map(_if_kept, extras, call.results[1:])


def _if_kept(value: Expr | None, traced: TensorType | None) -> Expr:
    """PyTorch leaves a result empty or blank where its gradient does without it."""
    assert traced is not None and traced.shape is not None
    return ops.zeros(traced.shape, "int64") if value is None or traced.shape == (0,) else value
