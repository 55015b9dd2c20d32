"""Writes at positions that other tensors give. Each copies its data, then applies the updates in order.

So where positions repeat the last update stays, and sums are deterministic. Every position is checked.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from supple import dtypes
from supple.arith import Dim
from supple.kernel.expr import Buffer, Expr, Operand
from supple.kernel.loops import Loops
from supple.kernel.scalar import apply, checked_index
from supple.kernel.stmt import Stage
from supple.kernel.tensor import Requirement, Tensor, index_space, procedure
from supple.ops import validate
from supple.ops.arithmetic import plus, times
from supple.ops.broadcasting import broadcast_index, converted, require_broadcast
from supple.ops.define import operator
from supple.ops.indexing import Selection, coordinate_count, require_inside, with_position

_COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {
    "update": lambda old, new: new,
    "add": plus,
    "mul": times,
    "max": lambda old, new: apply("max", old, new),
    "min": lambda old, new: apply("min", old, new),
}

# Yields, inside the loops that it opens over the index buffers, each target and the index of its update.
_Targets = Callable[[Loops, Sequence[Buffer]], Iterator[tuple[tuple[Operand, ...], Sequence[Dim]]]]


@contextmanager
def _block(loops: Loops, shape: Sequence[Dim]) -> Iterator[tuple[Dim, ...]]:
    """Loops over elements that are all different, the innermost as vectors."""
    with loops.grid("i", shape[:-1]) as outer, loops.loop("i", shape[-1] if shape else 1, "vectorized") as inner:
        yield (*outer, inner)[: len(shape)]


def _scattered(
    data: Tensor,
    updates: Tensor,
    indices: Sequence[Tensor],
    targets: _Targets,
    reduction: str,
    checks: list[Requirement],
) -> Tensor:
    validate.choice(reduction, _COMBINE, "reduction")
    dtype = validate.same_dtype((data, updates))
    wide = dtype if reduction == "update" else dtypes.widened(dtype)

    def write(loops: Loops, inputs: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        (old, new, *positions), (result,) = inputs, results
        axes, index = index_space(old.shape, "i")
        loops.emit(Stage(result, axes, old[index].indices, old[index]))
        with contextmanager(targets)(loops, positions) as (target, source):
            loops.store(result, target, _COMBINE[reduction](result[target], new[broadcast_index(source, new.shape)]))

    inputs = [converted(data, wide), converted(updates, wide), *indices]
    return converted(procedure(inputs, [(data.shape, wide)], write, checks)[0], dtype)


@operator()
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "update", wrap: bool = True
) -> Tensor:
    """Each update goes to its own place, but at the position that `indices` gives on `axis`.

    `reduction` is "update", "add", "mul", "max" or "min". With `wrap`, a negative index counts from the end.
    """
    along = validate.axis(axis, data.ndim)
    checks = require_inside(indices, data, "data", along) + require_inside(indices, updates, "updates")

    def targets(loops: Loops, buffers: Sequence[Buffer]) -> Iterator[tuple[tuple[Operand, ...], Sequence[Dim]]]:
        with loops.grid("i", indices.shape) as index:
            position = loops.let("position", checked_index(buffers[0][index], data.shape[along], "scatter", wrap))
            yield with_position(index, along, position), index

    return _scattered(data, updates, [indices], targets, reduction, checks)


@operator()
def scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, reduction: str = "update") -> Tensor:
    """Updates the slices of `data` whose coordinates lie along the last axis of `indices`."""
    count = coordinate_count(data, indices)
    checks = validate.same_shape(updates.shape, (*indices.shape[:-1], *data.shape[count:]), "updates")

    def targets(loops: Loops, buffers: Sequence[Buffer]) -> Iterator[tuple[tuple[Operand, ...], Sequence[Dim]]]:
        with loops.grid("i", indices.shape[:-1]) as outer:
            found = [checked_index(buffers[0][*outer, at], data.shape[at], "scatter_nd", True) for at in range(count)]
            positions = [loops.let("position", position) for position in found]
            with _block(loops, data.shape[count:]) as inner:
                yield (*positions, *inner), (*outer, *inner)

    return _scattered(data, updates, [indices], targets, reduction, checks)


@operator()
def index_put(
    data: Tensor,
    indices: Sequence[Tensor],
    values: Tensor,
    accumulate: bool = False,
    axes: Sequence[int] | None = None,
) -> Tensor:
    """`data` after NumPy's `data[indices] = values`, on `axes` or else on the leading ones. `accumulate` adds."""
    selection = Selection.of(data, indices, axes)
    checks = selection.checks + require_broadcast(values.shape, selection.shape, "values")

    def targets(loops: Loops, buffers: Sequence[Buffer]) -> Iterator[tuple[tuple[Operand, ...], Sequence[Dim]]]:
        with loops.grid("i", selection.shape[: selection.stop]) as outer:
            positions = [loops.let("position", at) for at in selection.positions(buffers, outer, "index_put")]
            with _block(loops, selection.shape[selection.stop :]) as inner:
                yield selection.source(positions, (*outer, *inner)), (*outer, *inner)

    return _scattered(data, values, indices, targets, "add" if accumulate else "update", checks)
