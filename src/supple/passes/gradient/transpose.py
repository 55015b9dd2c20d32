"""Turns a load round: from a term at each point of a loop nest, to the sum at each element that the points read.

Where the index can be solved for some of the loops, the result is a stage, which sums over the other loops and fuses
like any other. Each solution is the only one that there can be, and is then tested, so a poor choice costs only time.
Otherwise, as when data gives the index, the terms are added where they fall, in order.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import reduce

from supple import arith
from supple.arith import Dim, Symbol
from supple.kernel.axes import split_axes
from supple.kernel.expr import Buffer, Expr, Load, Reduce
from supple.kernel.loops import Loops
from supple.kernel.scalar import apply, as_expr, const, if_then_else, indices
from supple.kernel.stmt import Body, LoopKind, Stage
from supple.kernel.tensor import index_space
from supple.kernel.walk import index_dims, substitute, symbols_in

_USUAL_SIZE = 64
_MOST_WASTE = 8  # points that a stage may visit for each that counts


def _guess(size: Dim) -> int:
    return int(arith.evaluate(size, dict.fromkeys(arith.symbols(size), _USUAL_SIZE)))


@dataclass
class _Solver:
    free: list[Symbol]
    solved: dict[Symbol, Dim] = field(default_factory=dict)
    equal: list[tuple[Dim, Dim]] = field(default_factory=list)

    def is_linear(self, index: Dim) -> bool:
        return len(self._strides(index)) == len(arith.symbols(index).intersection(self.free))

    def _strides(self, index: Dim) -> dict[Symbol, Dim]:
        found = {axis: arith.stride_in(index, axis) for axis in self.free if axis in arith.symbols(index)}
        return {axis: x for axis, x in found.items() if x is not None and arith.symbols(x).isdisjoint(self.free)}

    def _set(self, axis: Symbol, value: Dim) -> None:
        self.free.remove(axis)
        self.solved = {other: arith.substitute(x, {axis: value}) for other, x in self.solved.items()} | {axis: value}

    def solve(self, index: Dim, position: Dim) -> None:
        index = arith.substitute(index, self.solved)
        strides = self._strides(index)
        if strides and all(arith.prove_lt(stride, 0) for stride in strides.values()):
            return self.solve(-index, -position)
        base = arith.substitute(index, dict.fromkeys(self.free, 0))
        for axis, stride in strides.items():
            # The other loops stay within one of its steps, as the digits of a number do.
            if arith.prove_within(low := index - base - axis * stride, stride):
                self._set(axis, (position - base) // stride)
                return self.solve(low, (position - base) % stride)
        steady = [axis for axis, stride in strides.items() if arith.prove_lt(0, stride)]
        if not steady:
            return self.equal.append((index, position))
        axis = max(steady, key=lambda axis: _guess(axis.extent))
        distance = position - (index - axis * strides[axis])
        self.equal.append((distance % strides[axis], 0))
        return self._set(axis, distance // strides[axis])

    def holds(self) -> Expr:
        tests = [apply("eq", *(arith.substitute(side, self.solved) for side in pair)) for pair in self.equal]
        tests += [test for axis, x in self.solved.items() for test in (as_expr(x) >= 0, as_expr(x) < axis.extent)]
        return reduce(Expr.__and__, tests, const(True, "bool"))


def summed_by_element(out: Buffer, axes: Sequence[Symbol], load: Load, term: Expr, is_loaded: Expr) -> Body:
    """Fills `out`, which has the shape that `load` reads, with the sums of `term` over `axes` where `is_loaded`."""
    stage = _as_stage(out, split_axes(Stage(out, tuple(axes), load.indices, term)))
    return (stage,) if stage else _scattered(out, axes, load.indices, term, is_loaded)


def _as_stage(out: Buffer, nest: Stage) -> Stage | None:
    if (index := index_dims(nest.indices)) is None:
        return None
    axes, position = index_space(out.shape, "element")
    solver, flat = _Solver(list(nest.axes)), (arith.ravel(index, out.shape) if len(index) == out.ndim else index[0])
    equations = list(zip(index, position, strict=False))
    if len(index) != out.ndim or (not all(map(solver.is_linear, index)) and solver.is_linear(flat)):
        equations = [(flat, arith.ravel(position, out.shape))]
    for equation in sorted(equations, key=lambda pair: len(arith.symbols(pair[0]).intersection(nest.axes))):
        solver.solve(*equation)
    points, others = (_guess(arith.product(x.extent for x in group)) for group in (nest.axes, solver.free))
    if others > 1 and _guess(out.size) * others > _MOST_WASTE * points:
        return None
    value = if_then_else(solver.holds(), substitute(nest.value, solver.solved), 0)
    return Stage(out, axes, indices(position), Reduce("sum", tuple(solver.free), (value,)) if solver.free else value)


def _scattered(out: Buffer, axes: Sequence[Symbol], index: tuple[Expr, ...], term: Expr, is_loaded: Expr) -> Body:
    loops, (own, position) = Loops(x.name for x in symbols_in(term, *index)), index_space(out.shape, "element")
    loops.emit(Stage(out, own, indices(position), const(0, out.dtype)))
    # The steps of a loop that is an index by itself meet no element twice.
    apart = [axis for axis in axes if as_expr(axis) in index]
    last = [
        axis for axis in apart[-1:] if as_expr(axis) is index[-1] and axis not in symbols_in(*index[:-1], is_loaded)
    ]
    first = [axis for axis in apart if axis not in last][:1]
    kinds: dict[Symbol, LoopKind] = dict.fromkeys(first, "parallel")
    kinds |= {axis: "serial" for axis in axes if axis not in (*first, *last)}
    with ExitStack() as nest:
        at = {axis: nest.enter_context(loops.loop("i", axis.extent, kind)) for axis, kind in kinds.items()}
        nest.enter_context(loops.when(substitute(is_loaded, at)))
        at |= {axis: nest.enter_context(loops.loop("i", axis.extent, "vectorized")) for axis in last}
        target = tuple(substitute(x, at) for x in index)
        loops.store(out, target, Load(out, target) + substitute(term, at))
    return loops.finish()
