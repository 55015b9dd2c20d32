"""Changes to the axes of a stage that leave what it computes alone: splitting, merging and renaming."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from supple import arith
from supple.arith import Dim, Symbol
from supple.kernel.expr import Expr, Index, Load, Reduce, Storage
from supple.kernel.stmt import Stage
from supple.kernel.tensor import index_space
from supple.kernel.walk import index_dims, loads, reductions, rewrite, split_offset, subexpressions, substitute
from supple.nodes import Names, post_order


def stride(buffer: Storage, indices: tuple[Expr, ...], axis: Symbol) -> Dim | None:
    """How many elements an access moves with each step of `axis`, or None if that is not steady."""
    offset, rest = split_offset(buffer, indices)
    if any(axis in arith.symbols(dim) for dim in _dims(rest)):
        return None
    return arith.stride_in(offset, axis)


def strides(value: Expr, axis: Symbol) -> list[Dim | None]:
    """The stride of each load of `value` that moves with `axis`."""
    return [step for load in loads(value) if (step := stride(load.buffer, load.indices, axis)) != 0]


def is_in_order(stage: Stage) -> bool:
    """Whether each index is the axis of that position, as `kernel.tensor` writes stages."""
    return index_dims(stage.indices) == index_space(stage.buffer.shape, "i")[1]


def with_axes(stage: Stage, axes: Sequence[Symbol], old: Mapping[Symbol, Dim]) -> Stage:
    """The stage over `axes`, given the `old` axes in terms of them."""
    indices = tuple(substitute(index, old) for index in stage.indices)
    return Stage(stage.buffer, tuple(axes), indices, substitute(stage.value, old))


def flattened(stage: Stage) -> Stage:
    """Gives each access a single offset, unless it depends on data."""

    def flat(buffer: Storage, indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return indices if index_dims(indices) is None else (Index(split_offset(buffer, indices)[0]),)

    def rule(node: Expr) -> Expr:
        return Load(node.buffer, flat(node.buffer, node.indices)) if isinstance(node, Load) else node

    return replace(stage, indices=flat(stage.buffer, stage.indices), value=rewrite(stage.value, rule))


def _dims(*values: Expr) -> list[Dim]:
    return [node.value for node in subexpressions(*values) if isinstance(node, Index)]


def _divisions(*values: Expr) -> list[arith.Binary]:
    def parts(x: Dim) -> tuple[Dim, ...]:
        return () if isinstance(x, int | Symbol) else x.operands

    return [x for x in post_order(_dims(*values), parts) if isinstance(x, arith.FloorDiv | arith.Mod)]


def _names(stage: Stage) -> Names:
    inner = [axis for node in reductions(stage.value) for axis in node.axes]
    return Names(symbol.name for symbol in (*stage.axes, *inner))


def split_axes(stage: Stage) -> Stage:
    """Splits each axis that is divided by a factor of its extent in two, so that the division goes away."""
    names = _names(stage)
    while True:
        for division in _divisions(*stage.indices, stage.value):
            axis, factor = division.left, division.right
            if isinstance(axis, Symbol) and axis in stage.axes and axis.extent % factor == 0:
                parts = [Symbol(names.fresh(axis.name), 0, size) for size in (axis.extent // factor, factor)]
                at = stage.axes.index(axis)
                axes = (*stage.axes[:at], *parts, *stage.axes[at + 1 :])
                stage = with_axes(stage, axes, {axis: parts[0] * factor + parts[1]})
                break
        else:
            return stage


def split_summed(stage: Stage) -> Stage:
    """`split_axes`, for the axes of the stage's reductions."""

    def split(node: Expr) -> Expr:
        if not isinstance(node, Reduce) or node.op != "sum":
            return node
        inner = split_axes(Stage(stage.buffer, node.axes, stage.indices, node.args[0]))
        return Reduce(node.op, inner.axes, (inner.value,))

    return replace(stage, value=rewrite(stage.value, split))


def merge_axes(stage: Stage, group: Sequence[Symbol], name: str) -> tuple[Stage, Symbol]:
    """Puts one axis in place of `group`, which may be empty."""
    extents = [axis.extent for axis in group]
    merged = Symbol(_names(stage).fresh(name), 0, arith.product(extents))
    axes = [merged if group and axis == group[0] else axis for axis in stage.axes if axis not in group[1:]]
    old = dict(zip(group, arith.unravel(merged, extents), strict=True))
    return flattened(with_axes(stage, axes if group else [*axes, merged], old)), merged


def merge_contiguous(stage: Stage) -> Stage:
    """Merges neighbouring axes, of the stage and of its reductions, wherever that brings in no division."""

    def is_undivided(axis: Symbol, *values: Expr) -> bool:
        return not any(axis in division.symbols for division in _divisions(*values))

    def merge_reduced(node: Expr) -> Expr:
        for at in reversed(range(1, len(node.axes))) if isinstance(node, Reduce) else ():
            assert isinstance(node, Reduce)
            inner = Stage(stage.buffer, node.axes, stage.indices, node.args[0])
            trial, merged = merge_axes(inner, node.axes[at - 1 : at + 1], f"{node.axes[at].name}_merged")
            if len(node.args) == 1 and is_undivided(merged, trial.value):
                node = Reduce(node.op, trial.axes, (trial.value,))
        return node

    stage = flattened(stage)
    for at in reversed(range(1, len(stage.axes))):
        trial, merged = merge_axes(stage, stage.axes[at - 1 : at + 1], "merged")
        if is_undivided(merged, *trial.indices, trial.value):
            stage = trial
    return replace(stage, value=rewrite(stage.value, merge_reduced))


def canonical(stage: Stage) -> Stage | None:
    """The stage over the standard axes, with the axes of its reductions named apart from those."""
    axes, index = index_space(stage.buffer.shape, "i")
    written = index_dims(stage.indices)
    if written is None or len(written) != len(index):
        return None
    old: dict[Symbol, Dim] = {axis: at for axis, at in zip(written, index, strict=True) if isinstance(axis, Symbol)}
    reduced = dict.fromkeys(axis for node in reductions(stage.value) for axis in node.axes)
    old |= {axis: Symbol(f"k{at}", axis.start, axis.stop) for at, axis in enumerate(reduced)}
    if any(axis not in old for axis in stage.axes) or any(
        not old.keys().isdisjoint(axis.reach - {axis}) for axis in reduced
    ):
        return None
    stage = with_axes(stage, axes, old)
    return stage if is_in_order(stage) else None
