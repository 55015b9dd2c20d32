"""Chooses the order of the axes of stored tensors that nothing outside sees.

A product with weights is fastest with its vectors along an axis of the weights, so that axis goes last in its result:
for a convolution, that is "channels last". Other stages follow the tensors that they read, so a whole network settles
on one layout, and no transposition is ever made for it. Only weights that are read outside a tile are transposed.
Images that come in or go out with their channels last set that layout too.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from supple import arith
from supple.arith import Dim, Symbol
from supple.kernel.axes import split_axes, with_axes
from supple.kernel.expr import Buffer, Expr, Load, Storage
from supple.kernel.patterns import Contraction
from supple.kernel.scalar import indices
from supple.kernel.stmt import Stage
from supple.kernel.tensor import index_space
from supple.kernel.walk import index_dims, loads, reductions, replace_nodes, rewrite, symbols_in

T = TypeVar("T")

_FEWEST_LANES = 8  # an axis shorter than this is not worth vectors


def _last(items: Sequence[T], axis: int) -> tuple[T, ...]:
    return (*items[:axis], *items[axis + 1 :], items[axis])


def _is_windowed(load: Load, reduced: Sequence[Symbol]) -> bool:
    """Whether the last index adds a position in a window to the position of that window."""
    axes = {symbol for symbol in symbols_in(*load.indices[-1:]) if symbol.stop is not None}
    return not axes.isdisjoint(reduced) and not axes.issubset(reduced)


def _data_and_weights(
    stage: Stage, stored: Collection[Storage], constants: Collection[Storage]
) -> tuple[Load, Load] | None:
    form = Contraction.match(stage)
    if form is None:
        return None

    def weightiness(load: Load) -> tuple[bool, ...]:
        return not _is_windowed(load, form.product.axes), load.buffer in constants, load.buffer not in stored

    data, weights = sorted((operand.codes for operand in form.operands), key=weightiness)
    return None if weightiness(data) == weightiness(weights) else (data, weights)


def _position(index: Sequence[Expr], symbols: Collection[Symbol], shape: Sequence[Dim]) -> int | None:
    """The last axis whose index depends on `symbols`, if it is worth vectors and is not innermost already."""
    found = [axis for axis, at in enumerate(index) if not symbols_in(at).isdisjoint(symbols)]
    if not found or arith.prove_lt(shape[found[-1]], _FEWEST_LANES) or all(x == 1 for x in shape[found[-1] + 1 :]):
        return None
    return found[-1]


def _innermost_axes(
    stages: Sequence[Stage], fixed: set[Storage], constants: Collection[Storage]
) -> tuple[dict[Storage, int], dict[Storage, Buffer]]:
    """For each buffer whose layout changes, the axis that goes last. And for some, the result that it then equals."""
    needed = set(fixed)
    stored = {stage.buffer for stage in stages}
    operands = {stage.buffer: _data_and_weights(stage, stored, constants) for stage in stages}
    wanted: dict[Storage, int | None] = {}
    for stage in stages:
        reduced = [axis for node in reductions(stage.value) for axis in node.axes]
        if (pair := operands[stage.buffer]) and _is_windowed(pair[0], reduced):
            # Where the result keeps its order, only a sum over the channels gains from having them last.
            data, channels = (
                pair[0],
                symbols_in(pair[1]).intersection(reduced) if stage.buffer in fixed else symbols_in(pair[1]),
            )
            wanted[data.buffer] = _position(data.indices[:2], channels, data.buffer.shape)
        for load in loads(stage.value):
            # A sum that runs over several axes as one needs them in their order.
            steps = (arith.stride_in(dim, axis) for dim in index_dims(load.indices) or () for axis in reduced)
            if len(load.indices) != load.buffer.ndim or None in steps:
                fixed.add(load.buffer)

    results: dict[Storage, Buffer] = {
        stage.value.buffer: stage.buffer
        for stage in stages
        if stage.buffer in needed and isinstance(stage.value, Load) and _puts_channels_last(stage, stage.value)
        if stage.value.buffer in stored and stage.value.buffer not in fixed
    }
    moved: dict[Storage, int] = {}
    for stage in stages:
        followed = [load.indices[moved[load.buffer]] for load in loads(stage.value) if load.buffer in moved]
        followed += [
            x.indices[-1] for x in loads(stage.value) if x.buffer not in stored and _is_channels_last(stage, x)
        ]
        if stage.buffer in results:
            axis: int | None = 1
        elif pair := operands[stage.buffer]:
            axis = _position(stage.indices, symbols_in(pair[1]), stage.buffer.shape)
        elif followed:
            axis = _position(stage.indices, symbols_in(followed[0]), stage.buffer.shape)
        else:
            axis = wanted.get(stage.buffer)
        if axis is not None and stage.buffer not in fixed:
            moved[stage.buffer] = axis
    return moved, results


def _puts_channels_last(stage: Stage, load: Load) -> bool:
    """Whether all that `stage` does is to move the second axis of an image to the end."""
    is_image = len(load.indices) == load.buffer.ndim > 3
    return is_image and (_last(load.indices, 1), _last(load.buffer.shape, 1)) == (stage.indices, stage.buffer.shape)


def _is_channels_last(stage: Stage, load: Load) -> bool:
    """Whether `stage` reads an image whose last axis is one of its own first two."""
    return min(stage.buffer.ndim, len(load.indices)) > 3 and load.indices[-1] in stage.indices[:2]


def _permuted(buffer: Storage, axis: int, name: str = "") -> Buffer:
    return Buffer(name or buffer.name, _last(buffer.shape, axis), buffer.dtype)


def _in_order(stage: Stage, axis: int, buffer: Buffer) -> Stage:
    """`stage`, writing `buffer`, which is its own with `axis` last."""
    axes, index = index_space(buffer.shape, "i")
    old = _last(index_dims(stage.indices) or (), axis)
    stage = with_axes(stage, axes, {own: at for own, at in zip(old, index, strict=True) if isinstance(own, Symbol)})
    return replace(stage, buffer=buffer, indices=indices(index))


def _channels_of(stage: Stage, data: Load, weights: Load, moved: Mapping[Storage, int]) -> int | None:
    """The axis of weights outside a tile that should go last, because the vectors of the result run along it."""
    form, channel = Contraction.match(split_axes(stage)), symbols_in(*stage.indices[moved.get(stage.buffer, -1) :][:1])
    if not form or (form.rows and form.columns):
        return None
    follows_data = not channel.isdisjoint(symbols_in(*data.indices[moved.get(data.buffer, -1) :][:1]))
    return _position(weights.indices, channel, weights.buffer.shape) if stage.buffer in moved or follows_data else None


def choose_layouts(
    stages: Sequence[Stage], needed: Collection[Buffer], constants: Collection[Storage]
) -> list[list[Stage]]:
    """What takes the place of each stage: perhaps some transpositions of weights, then the stage in its new layout.

    Nothing takes the place of one whose result an earlier stage now writes.
    """
    moved, results = _innermost_axes(stages, set(needed), constants)
    stored, written_earlier = {stage.buffer for stage in stages}, set(results.values())

    def laid_out(buffer: Storage) -> Buffer:
        return results.get(buffer) or _permuted(buffer, moved[buffer])

    def permute(node: Expr) -> Expr:
        if isinstance(node, Load) and node.buffer in moved:
            return Load(laid_out(node.buffer), _last(node.indices, moved[node.buffer]))
        return node

    result = []
    for stage in stages:
        pair, new = _data_and_weights(stage, stored, constants), replace(stage, value=rewrite(stage.value, permute))
        before = []
        if pair and pair[1].buffer not in moved and (axis := _channels_of(stage, *pair, moved)) is not None:
            weights = pair[1]
            source, copy = weights.buffer, _permuted(weights.buffer, axis, f"{stage.buffer.name} weights")
            axes, index = index_space(source.shape, "i")
            before = [_in_order(Stage(copy, axes, indices(index), source[index]), axis, copy)]
            new = replace(new, value=replace_nodes(new.value, {weights: Load(copy, _last(weights.indices, axis))}))
        if stage.buffer in moved:
            new = _in_order(new, moved[stage.buffer], laid_out(stage.buffer))
        result.append([] if stage.buffer in written_earlier else [*before, new])
    return result
