"""Converters of views, and of operators that join or pad. Sizes are taken from PyTorch's result wherever it has them,
so that they stay in the form that the rest of the graph uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from supple import dtypes, ops
from supple.arith import Dim
from supple.frontends.torch.aten.common import as_value, aten, broadcast, named, swapped, with_axis, with_shape
from supple.frontends.torch.convert import Context, Declined, Operand, converts, define
from supple.ir.expr import Expr, ShapeValue
from supple.ir.values import cast, dtype_of, rank_of, shape_of
from supple.ops.memory import view
from supple.ops.slicing import clamped

_RESHAPES = """view _unsafe_view reshape view_as reshape_as view_copy _reshape_alias _reshape_copy flatten unflatten
    ravel squeeze squeeze_copy unsqueeze unsqueeze_copy"""
define(named(_RESHAPES), lambda call, x, *sizes: with_shape(x, call.shape))
define(named("expand expand_as expand_copy broadcast_to"), lambda call, x, size, **options: broadcast(x, call.shape))
define(named("permute permute_copy"), lambda call, x, axes: ops.permute_dims(x, axes))
define([aten.transpose.int, aten.transpose_copy.int], lambda call, x, a, b: swapped(x, a, b) if shape_of(x) else x)
define(named("t t_copy numpy_T"), lambda call, x: ops.permute_dims(x))
define(aten.mT, lambda call, x: swapped(x) if shape_of(x) else x)
define(aten.flip, lambda call, x, axes: ops.flip(x, axes) if shape_of(x) else x)
define([aten.repeat, aten.tile], lambda call, x, repeats: ops.tile(x, repeats))
define(
    aten.repeat_interleave.self_int, lambda call, x, repeats, axis, output_size: ops.repeat(with_axis(x), repeats, axis)
)
define(named("diagonal diagonal_copy"), lambda call, x, offset, a, b: ops.diagonal(x, offset, a, b))
define([aten.select.int, aten.select_copy.int], lambda call, x, axis, index: ops.take(x, index, axis))
define(
    [aten.unbind.int, aten.unbind_copy.int],
    lambda call, x, axis: [ops.take(x, at, axis) for at in range(len(call.results))],
)
define(aten.pixel_shuffle, lambda call, x, factor: ops.nn.pixel_shuffle(x, factor))


@converts(aten.view.dtype, aten.view_copy.dtype)
def view_dtype(call: Context, x: Expr, dtype: str) -> Expr:
    if dtypes.BITS[dtype_of(x)] == dtypes.BITS[dtype] and "bool" not in (dtype_of(x), dtype):
        return ops.reinterpret(x, dtype)
    return ops.copy(view(x, ShapeValue(call.shape), "uint8" if dtype == "bool" else dtype))


@converts(aten.unfold, aten.unfold_copy)
def unfold(call: Context, x: Expr, axis: int, size: int, step: int) -> Expr:
    return ops.sliding_window(x, axis, size, step) if shape_of(x) else ops.narrow(with_axis(x), 0, 0, size)


@converts(aten.roll)
def roll(call: Context, x: Expr, shifts: Sequence[Dim], axes: Sequence[int]) -> Expr:
    rolled = with_axis(x) if axes else ops.flatten(x)
    for shift, axis in zip(shifts, axes or [0], strict=True):
        rolled = ops.roll(rolled, shift, axis)
    return with_shape(rolled, shape_of(x))


@converts(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_(call: Context, x: Expr, axis: int, start: Dim | None, end: Dim | None, step: Dim) -> Expr:
    size, result = shape_of(x)[axis], call.results[0]
    if result is None or result.shape is None:
        return ops.strided_slice(x, [axis], [start or 0], [size if end is None else end], [step])
    length = call.shape[axis]
    return x if length == size else ops.narrow(x, axis, clamped(start or 0, size), length, step)


@converts(aten.slice_scatter)
def slice_scatter(
    call: Context, x: Expr, source: Expr, axis: int, start: Dim | None, end: Dim | None, step: Dim
) -> Expr:
    stop = shape_of(x)[axis] if end is None else end
    return ops.slice_scatter(x, cast(source, call.dtype), start or 0, stop, step, axis)


@converts(aten.select_scatter)
def select_scatter(call: Context, x: Expr, source: Expr, axis: int, index: Dim) -> Expr:
    start = clamped(index, shape_of(x)[axis])
    return ops.slice_scatter(x, ops.expand_dims(cast(source, call.dtype), axis), start, start + 1, 1, axis)


@converts(*named("split split_copy unsafe_split split_with_sizes split_with_sizes_copy unsafe_split_with_sizes chunk"))
def split(call: Context, x: Expr, sizes: Any, axis: int) -> list[Expr]:
    parts: list[Expr] = []
    start: Dim = 0
    for result in call.results:
        if result is None or result.shape is None:
            raise Declined("parts of unknown size")
        parts.append(ops.narrow(x, axis, start, result.shape[axis]))
        start += result.shape[axis]
    return parts


@converts(*named("cat concat concatenate"))
def concatenate(call: Context, tensors: Sequence[Expr], axis: int) -> Expr:
    # An empty vector may be joined to tensors of any rank.
    parts = [cast(x, call.dtype) for x in tensors if shape_of(x) != (0,)]
    return ops.concat(parts, axis) if len(parts) > 1 else (parts or tensors)[0]


define(aten.stack, lambda call, tensors, axis: ops.stack(call.promote(*tensors), axis))


@converts(aten.pad)
def pad(call: Context, x: Expr, widths: Sequence[Dim], mode: str, value: Operand | None = None) -> Expr:
    """PyTorch lists the widths from the last axis backwards."""
    pairs = [*zip(widths[::2], widths[1::2], strict=True), *[(0, 0)] * (rank_of(x) - len(widths) // 2)]
    forwards = [width for pair in reversed(pairs) for width in pair]
    if mode == "circular" and any(isinstance(width, int) and width < 0 for width in widths):
        raise Declined("circular padding that crops")
    if isinstance(value, Expr):
        inside = ops.nn.pad(ops.ones_like(x, "bool"), forwards)
        return ops.where(inside, ops.nn.pad(x, forwards), cast(value, call.dtype))
    return ops.nn.pad(x, forwards, mode, as_value(0 if value is None else value, call.dtype))


define(aten.constant_pad_nd, lambda call, x, widths, value: pad(call, x, widths, "constant", value))
for _rank in (1, 2, 3):
    define(named(f"reflection_pad{_rank}d"), lambda call, x, widths: pad(call, x, widths, "reflect"))
    define(named(f"replication_pad{_rank}d"), lambda call, x, widths: pad(call, x, widths, "replicate"))
