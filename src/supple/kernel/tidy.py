"""Brings stages that were written by hand, or by another compiler, into the forms that the operators' definitions have.

Most rewrites move a part of a stage into a stage of its own, and fusion is free to put it back.

- A checked gather that only one side of a choice reads moves to that side. TVM writes such with stray indices.
- A sum over an input that was spread out with zeros becomes a shorter sum for each phase of the spacing.
- A sum whose axis is divided, as by the groups of a convolution, gets an axis for each part.
- What depends on an axis only through the row that it picks is computed once for each row.
- A costly value that does not depend on all axes is computed once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from supple import arith
from supple.arith import Dim, Mod, Symbol
from supple.kernel.axes import split_axes
from supple.kernel.cost import is_cheap
from supple.kernel.expr import Apply, Buffer, Checked, Expr, Index, Load, Reduce, Storage
from supple.kernel.fusion.graph import value_at
from supple.kernel.scalar import as_expr, constant_value, if_then_else, indices
from supple.kernel.stmt import Allocate, Kernel, Stage
from supple.kernel.tensor import index_space
from supple.kernel.walk import (
    index_dims,
    loads,
    names_in,
    reductions,
    replace_nodes,
    rewrite,
    subexpressions,
    substitute,
    symbols_in,
)
from supple.nodes import Names


def tidied(kernel: Kernel) -> Kernel:
    """For a kernel of stages with identity indices, whose accesses are in bounds or checked."""
    writer = _Writer(Names(names_in(kernel)))
    for stmt in kernel.body:
        if isinstance(stmt, Stage):
            writer.add(stmt)
    temporaries = (Allocate(stage.buffer) for stage in writer.stages.values() if stage.buffer not in kernel.buffers)
    return replace(kernel, body=(*temporaries, *writer.stages.values()))


def _conjuncts(condition: Expr) -> Iterator[Expr]:
    if isinstance(condition, Apply) and condition.op == "and":
        for part in condition.args:
            yield from _conjuncts(part)
    else:
        yield condition


def _has_check(value: Expr) -> bool:
    return any(isinstance(node, Checked) for node in subexpressions(value))


def _maximal(root: Expr, parts: set[Expr]) -> list[Expr]:
    """Those of `parts` that `root` reaches without passing through another."""
    reached = {root}
    for node in reversed(list(subexpressions(root))):
        reached.update(node.operands if node in reached and node not in parts else ())
    return [node for node in subexpressions(root) if node in reached and node in parts]


class _Writer:
    def __init__(self, names: Names) -> None:
        self._names = names
        self.stages: dict[Storage, Stage] = {}
        self._known: dict[tuple[tuple[Dim, ...], Expr], Buffer] = {}

    def add(self, stage: Stage) -> None:
        stage = replace(stage, value=rewrite(stage.value, self._checked_if_chosen))
        is_guarded = any(isinstance(x, Apply) and x.op == "if_then_else" for x in subexpressions(stage.value))
        if isinstance(stage.value, Reduce) and stage.value.op == "sum" and len(reductions(stage.value)) == 1:
            stage = self._by_phases(stage, stage.value) or self._by_groups(stage)
        elif not is_guarded and not reductions(stage.value):
            stage = self._sharing(self._by_rows(stage))
        self.stages[stage.buffer] = stage

    def _checked_if_chosen(self, node: Expr) -> Expr:
        def inlined(side: Expr) -> Expr:
            stage = self.stages.get(side.buffer) if isinstance(side, Load) else None
            if stage is None or not _has_check(stage.value):
                return side
            value = None if reductions(stage.value) else value_at(stage, side)  # type: ignore[arg-type]
            return side if value is None else value

        if not isinstance(node, Apply) or node.op != "select":
            return node
        sides = tuple(map(inlined, node.args[1:]))
        return node if sides == node.args[1:] else if_then_else(node.args[0], *sides)

    def _stored(self, axes: Sequence[Symbol], value: Expr) -> Buffer:
        shape = tuple(axis.extent for axis in axes)
        own, index = index_space(shape, "i")
        key = shape, substitute(value, dict(zip(axes, index, strict=True)))
        if key not in self._known:
            self._known[key] = buffer = Buffer(self._names.fresh("part"), shape, value.dtype)
            self.stages[buffer] = Stage(buffer, own, indices(index), key[1])
        return self._known[key]

    def _axis(self, extent: Dim) -> Symbol:
        return Symbol(self._names.fresh("part"), 0, extent)

    # Sums

    def _by_groups(self, stage: Stage) -> Stage:
        split = split_axes(stage)
        if len(split.axes) == len(stage.axes) or len(loads(stage.value)) != 2:
            return stage
        grouped = self._stored(split.axes, split.value)
        offset = arith.ravel(stage.axes, [axis.extent for axis in stage.axes])
        return replace(stage, value=grouped[arith.unravel(offset, grouped.shape)])

    def _spacing(self, buffer: Storage, dimension: int) -> tuple[int, int] | None:
        """A period and a remainder, if the buffer is zero at all other positions along this dimension."""
        match self.stages.get(buffer):
            case Stage(_, _, index, Apply("if_then_else", (condition, value, zero))) if constant_value(zero) == 0:
                (axis,) = index_dims([index[dimension]]) or (0,)
                for test in _conjuncts(condition):
                    match test:
                        case Apply("eq", (Index(Mod(left=left, right=int(period))), Index(int(rest)))) if left == axis:
                            return period, rest
                for at, position in enumerate(index_dims(value.indices) or () if isinstance(value, Load) else ()):
                    if isinstance(axis, Symbol) and isinstance(shift := position - axis, int):
                        inner = self._spacing(value.buffer, at)  # type: ignore[attr-defined]
                        return inner and (inner[0], inner[1] - shift)
        return None

    def _picked(self, load: Load, axes: Sequence[Symbol], index: Sequence[Dim]) -> Buffer:
        """The elements at `index` of the buffer that `load` reads, with zeros for those past its end."""
        value: Expr = load.buffer[tuple(index)]
        for position, size in zip(index, load.buffer.shape, strict=True):
            value = if_then_else(as_expr(position) < size, value, 0)
        return self._stored(axes, value)

    def _by_phases(self, stage: Stage, total: Reduce) -> Stage | None:
        """Output `step * period + phase` meets only every `period`th tap, and those meet consecutive inputs."""
        match total.args[0]:
            case Apply("mul", (Load() as data, Load() as weight)):
                positions, taps = list(index_dims(data.indices) or ()), index_dims(weight.indices) or ()
            case _:
                return None
        if (len(positions), len(taps)) != (data.buffer.ndim, weight.buffer.ndim):
            return None
        phases, parts, values = dict[Symbol, Symbol](), dict[Symbol, Symbol](), dict[Symbol, Dim]()
        dense = [self._axis(size) for size in data.buffer.shape]
        spread: list[Dim] = [0 if axis.extent == 1 else axis for axis in dense]
        for at, position in enumerate(positions):
            pairs = [(i, k) for i in stage.axes for k in total.axes if position == i + k and k in taps]
            if pairs and (spacing := self._spacing(data.buffer, at)):
                (axis, tap), period, first = pairs[0], spacing[0], spacing[1] % spacing[0]
                if axis in weight.symbols or not {axis, tap}.isdisjoint(
                    arith.symbols_of(positions[:at] + positions[at + 1 :])
                ):
                    return None
                phases[axis] = phase = self._axis(period)
                parts |= {x: self._axis(arith.ceildiv(x.extent, period)) for x in (axis, tap)}
                values[tap] = parts[tap] * period + (first - phase) % period
                dense[at] = self._axis(parts[axis].extent + parts[tap].extent)
                spread[at], positions[at] = (
                    dense[at] * period + first,
                    parts[axis] + parts[tap] + (phase + period - 1 - first) // period,
                )
        if not phases:
            return None
        axes = [*phases.values(), *(parts.get(axis, axis) for axis in stage.axes)]
        summed, index = tuple(parts.get(tap, tap) for tap in total.axes), [arith.substitute(x, values) for x in taps]
        own = tuple(axis for axis in (*axes, *summed) if axis in arith.symbols_of(index))
        term = self._picked(data, dense, spread)[tuple(positions)] * self._picked(weight, own, index)[own]
        by_phase = self._stored(axes, Reduce("sum", summed, (term,)))
        self.stages[by_phase] = self._by_groups(self.stages.pop(by_phase))
        place = (axis // phases[axis].extent if axis in phases else axis for axis in stage.axes)
        return replace(stage, value=by_phase[*(axis % phase.extent for axis, phase in phases.items()), *place])

    # Maps

    def _by_rows(self, stage: Stage) -> Stage:
        """Saves gathers along the last axis, as in a resize that reads each row several times."""
        value = stage.value
        for axis in stage.axes[:-1]:
            picks = {
                index: load.buffer.shape[at]
                for load in loads(value)
                for at, index in enumerate(load.indices)
                if not isinstance(index, Index) and symbols_in(index).intersection(stage.axes) == {axis}
                if len(load.indices) == load.buffer.ndim and not isinstance(load.indices[-1], Index)
            }
            for pick, rows in picks.items():
                if not arith.prove_lt(axis.extent, rows):
                    value = self._once_a_row(stage, value, axis, pick, self._axis(rows))
        return replace(stage, value=value)

    def _once_a_row(self, stage: Stage, value: Expr, axis: Symbol, pick: Expr, row: Symbol) -> Expr:
        by_row = replace_nodes(value, {pick: Index(row)})
        parts = {x for x in subexpressions(by_row) if row in x.symbols and axis not in x.symbols and loads(x)}
        stored: dict[Expr, Expr] = {}
        for part in _maximal(by_row, parts):
            axes = [row if x == axis else x for x in stage.axes if x == axis or x in part.symbols]
            # A load whose bounds were proved from the value of `pick` must have it as a whole index.
            if any(row in index.symbols and index is not Index(row) for x in loads(part) for index in x.indices):
                return value
            if any(
                Index(row) in x.indices and x.buffer.shape[x.indices.index(Index(row))] != row.extent
                for x in loads(part)
            ):
                return value
            stored[part] = self._stored(axes, part)[tuple(pick if x == row else x for x in axes)]
        result = replace_nodes(by_row, stored | {Index(row): pick})
        return value if row in result.symbols else result

    def _sharing(self, stage: Stage) -> Stage:
        def own_axes(node: Expr) -> list[Symbol]:
            return [axis for axis in stage.axes if axis in node.symbols]

        parts = {x for x in subexpressions(stage.value) if len(own_axes(x)) < len(stage.axes) and not is_cheap(x)}
        parts = {x for x in parts if stage.axes[-1] in x.symbols and not isinstance(x, Load) and not _has_check(x)}
        stored = {x: self._stored(own_axes(x), x)[tuple(own_axes(x))] for x in _maximal(stage.value, parts)}
        return replace(stage, value=replace_nodes(stage.value, stored))
