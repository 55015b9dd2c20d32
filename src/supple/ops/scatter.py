"""Writes at positions that other tensors give. Each copies its data, then applies the updates in order.

So where positions repeat the last update stays, and sums are deterministic. Every position is checked.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from supple import dtypes, ops
from supple.arith import Dim
from supple.ir.expr import Expr as Value
from supple.ir.values import cast, dtype_of, shape_of, size_of
from supple.kernel.expr import Buffer, Expr, Operand
from supple.kernel.loops import Loops
from supple.kernel.scalar import apply, checked_index
from supple.kernel.stmt import Stage
from supple.kernel.tensor import Requirement, Tensor, index_space, procedure
from supple.ops import validate
from supple.ops.arithmetic import plus, times
from supple.ops.broadcasting import broadcast_index, converted, require_broadcast
from supple.ops.define import gradient_of, operator
from supple.ops.indexing import Selection, coordinate_count, require_inside, with_position

_STRIP, _MOST_STRIPS = 64, 16  # elements: whole cache lines, which no two threads share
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


@contextmanager
def _independent(loops: Loops, shape: Sequence[Dim]) -> Iterator[tuple[Dim, ...]]:
    """Loops over axes along which no two updates meet. Threads share the first that is longer than 1."""
    first = next((at for at, size in enumerate(shape) if size != 1), len(shape))
    with ExitStack() as nest:
        yield tuple(
            nest.enter_context(loops.loop("i", size, "parallel" if at == first else "serial"))
            for at, size in enumerate(shape)
        )


@contextmanager
def _strips(loops: Loops, shape: Sequence[Dim]) -> Iterator[tuple[Dim, ...]]:
    """Shares wide slices among threads, each of which takes a strip of the last axis through all updates. Gives the
    shape of a strip, and then its start."""
    count = max((x for x in range(2, _MOST_STRIPS + 1) if shape and shape[-1] % (x * _STRIP) == 0), default=1)
    with loops.loop("strip", count, "parallel") as strip:
        yield (*shape[:-1], shape[-1] // count, strip * (shape[-1] // count)) if shape else (0,)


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
        with _independent(loops, indices.shape[:along]) as outer, loops.grid("i", indices.shape[along:]) as inner:
            index = (*outer, *inner)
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
        leading, sliced = selection.shape[: selection.stop], selection.shape[selection.stop :]
        with _strips(loops, sliced if accumulate else ()) as (*strip, start), loops.grid("i", leading) as outer:
            positions = [loops.let("position", at) for at in selection.positions(buffers, outer, "index_put")]
            with _block(loops, strip or sliced) as within:
                inner = (*within[:-1], *(at + start for at in within[-1:]))
                yield selection.source(positions, (*outer, *inner)), (*outer, *inner)

    return _scattered(data, values, indices, targets, "add" if accumulate else "update", checks)


def _gradients(
    gradient: Value,
    result: Value,
    data: Value,
    updates: Value,
    reduction: str,
    put: Callable[..., Value],
    pick: Callable[[Value], Value],
) -> tuple[Value, Value]:
    """Those of the data and of the updates. `put(data, updates, reduction)` scatters, and `pick` reads those places."""
    dtype = dtype_of(gradient)
    if reduction == "add":
        return gradient, pick(gradient)
    if reduction == "update":
        numbers = ops.reshape(ops.arange(size_of(updates)), shape_of(updates))
        last = put(ops.full(shape_of(data), -1, "int64"), numbers, "update")
        return ops.where(last < 0, gradient, 0), ops.where(ops.equal(pick(last), numbers), pick(gradient), 0)
    if reduction == "mul":  # the product of the other factors, which a zero must not spoil
        zeros = [cast(ops.equal(x, 0), dtype) for x in (data, updates)]
        factors = [x + zero for x, zero in zip((data, updates), zeros, strict=True)]
        count, whole = put(*zeros, "add"), gradient * put(*factors, "mul")
        return ops.where(count > zeros[0], 0, whole / factors[0]), ops.where(
            pick(count) > zeros[1], 0, pick(whole) / factors[1]
        )
    hits = cast(ops.equal(data, result), dtype), cast(ops.equal(updates, pick(result)), dtype)
    share = gradient / put(*hits, "add")
    return hits[0] * share, hits[1] * pick(share)


@gradient_of(scatter_elements)
def _elements_gradient(
    gradient: Value, result: Value, data: Value, indices: Value, updates: Value, axis: int, reduction: str, wrap: bool
) -> list[Value | None]:
    def put(into: Value, values: Value, how: str) -> Any:
        return scatter_elements(into, indices, values, axis, how, wrap)

    spare = [
        width for size, count in zip(shape_of(updates), shape_of(indices), strict=True) for width in (0, size - count)
    ]
    used = ops.nn.pad(updates, [-width for width in spare])
    pick = partial(ops.gather_elements, indices=indices, axis=axis, wrap=wrap)
    of_data, of_used = _gradients(gradient, result, data, used, reduction, put, pick)
    return [of_data, None, ops.nn.pad(of_used, spare)]


@gradient_of(scatter_nd)
def _nd_gradient(
    gradient: Value, result: Value, data: Value, indices: Value, updates: Value, reduction: str
) -> list[Value | None]:
    def put(into: Value, values: Value, how: str) -> Any:
        return scatter_nd(into, indices, values, how)

    of_data, of_updates = _gradients(
        gradient, result, data, updates, reduction, put, lambda x: ops.gather_nd(x, indices)
    )
    return [of_data, None, of_updates]


@gradient_of(index_put)
def _put_gradient(
    gradient: Value, result: Value, data: Value, indices: Value, values: Value, accumulate: bool, axes: Any
) -> list[Value | None]:
    def put(into: Value, updates: Value, how: str) -> Any:
        return index_put(into, indices, updates, False, axes)

    pick = partial(ops.index_tensor, indices=indices, axes=axes)
    updates = ops.broadcast_to(values, shape_of(pick(data)))
    of_data, of_updates = _gradients(gradient, result, data, updates, "add" if accumulate else "update", put, pick)
    return [of_data, None, ops.collapse_sum_like(of_updates, values)]
