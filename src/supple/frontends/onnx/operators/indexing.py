"""Reads and writes at positions that other tensors give."""

from __future__ import annotations

from collections.abc import Callable

from supple import dtypes, ops
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.folding import known_integers
from supple.ir.expr import Expr
from supple.ir.values import along, cast, dtype_of, rank_of, reshaped, shape_of, size_of
from supple.ops import validate

_REDUCTIONS = ("none", "add", "mul", "max", "min", "mean")


@converts("Gather")
def gather(node: Node, x: Expr, indices: Expr, *, axis: int = 0) -> Expr:
    known = known_integers(indices) if rank_of(indices) == 0 else None
    return ops.take(x, known[0] if known else indices, axis)


@converts("GatherElements")
def gather_elements(node: Node, x: Expr, indices: Expr, *, axis: int = 0) -> Expr:
    return ops.gather_elements(x, indices, axis)


@converts("GatherND")
def gather_nd(node: Node, x: Expr, indices: Expr, *, batch_dims: int = 0) -> Expr:
    return ops.gather_nd(x, indices, batch_dims)


def _scattered(scatter: Callable[[Expr, Expr, str], Expr], x: Expr, updates: Expr, reduction: str) -> Expr:
    validate.choice(reduction, _REDUCTIONS, "reduction")
    if reduction != "mean":
        return scatter(x, updates, "update" if reduction == "none" else reduction)
    dtype = dtype_of(x)
    wide = dtypes.widened(dtype) if dtypes.is_float(dtype) else "uint64" if dtype == "uint64" else "int64"
    counts = scatter(ops.ones(shape_of(x), "int64"), ops.ones(shape_of(updates), "int64"), "add")
    divide = ops.divide if dtypes.is_float(dtype) else ops.floor_divide
    return cast(divide(scatter(cast(x, wide), cast(updates, wide), "add"), cast(counts, wide)), dtype)


@converts("ScatterElements", "Scatter")
def scatter_elements(
    node: Node, x: Expr, indices: Expr, updates: Expr, *, axis: int = 0, reduction: str = "none"
) -> Expr:
    return _scattered(lambda old, new, how: ops.scatter_elements(old, indices, new, axis, how), x, updates, reduction)


@converts("ScatterND")
def scatter_nd(node: Node, x: Expr, indices: Expr, updates: Expr, *, reduction: str = "none") -> Expr:
    return _scattered(lambda old, new, how: ops.scatter_nd(old, indices, new, how), x, updates, reduction)


@converts("TensorScatter")
def tensor_scatter(
    node: Node, cache: Expr, update: Expr, starts: Expr | None = None, *, axis: int = -2, mode: str = "linear"
) -> Expr:
    validate.choice(mode, ("linear", "circular"), "mode")
    rank = rank_of(cache)
    at = validate.axis(axis, rank)
    positions = along(ops.arange(shape_of(update)[at]), at, rank)
    positions = positions if starts is None else positions + along(starts, 0, rank)
    positions = ops.floor_mod(positions, shape_of(cache)[at]) if mode == "circular" else positions
    return ops.scatter_elements(cache, ops.broadcast_to(positions, shape_of(update)), update, at, wrap=False)


@converts("OneHot")
def one_hot(node: Node, indices: Expr, depth: Expr, values: Expr, *, axis: int = -1) -> Expr:
    count, positions, pair = node.scope.size(cast(depth, "int64")), cast(indices, "int64"), reshaped(values, (2,))
    if node.version >= 11:
        positions = ops.where(positions < 0, ops.add(positions, count), positions)
    return ops.one_hot(positions, ops.take(pair, 1), ops.take(pair, 0), count, axis)


@converts("ReverseSequence")
def reverse_sequence(node: Node, x: Expr, lengths: Expr, *, batch_axis: int = 1, time_axis: int = 0) -> Expr:
    rank = rank_of(x)
    batch, time = validate.axes((batch_axis, time_axis), rank)
    node.scope.check(size_of(lengths), "==", shape_of(x)[batch], "ReverseSequence: each sequence needs one length")
    steps, ends = along(ops.arange(shape_of(x)[time]), time, rank), along(lengths, batch, rank)
    sources = ops.where(steps < ends, ends - 1 - steps, steps)
    return ops.gather_elements(x, ops.broadcast_to(sources, shape_of(x)), time, wrap=False)
