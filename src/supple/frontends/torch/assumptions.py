"""What a traced graph assumes about its dynamic sizes, and the checks that refuse a call for which it does not hold.

Assumptions come from PyTorch's guards, from the model's own questions, and from calls whose meaning changes with a
size. An assumption is excused at sizes for which the model, given other answers, makes the same calls.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_arg

from supple import arith
from supple.arith import Dim
from supple.errors import Location
from supple.frontends.torch.aliasing import copying_conditions
from supple.frontends.torch.graphs import example_of, squeezed_sizes
from supple.frontends.torch.locations import is_torch_file, location_of
from supple.frontends.torch.questions import Answers, Condition, Point, as_at, compare, holds, orders_strides
from supple.frontends.torch.scalars import Scalars
from supple.ops.slicing import clamped

aten = torch.ops.aten

_SMALL_SIZES = (1, 0, 2, 3)
_MOST_POINTS = 400
_MOST_RUNS = 12


@dataclass(frozen=True)
class Assumption:
    condition: Condition
    location: Location | None = None
    excuses: Sequence[Sequence[Condition]] = ()
    """The graph is right all the same where every condition of one of these holds."""

    @property
    def symbols(self) -> set[Any]:
        return {x for condition in itertools.chain([self.condition], *self.excuses) for x in condition.free_symbols}

    def fails_at(self, point: Point) -> bool:
        alternatives = [[self.condition], *self.excuses]
        return not any(all(holds(condition, point) for condition in conditions) for conditions in alternatives)


def excused(asked: Answers, environment: ShapeEnv, repeat: Callable[[Point], Answers | None]) -> list[Assumption]:
    """`repeat` gives the answers of a run at some sizes, if it does what the traced run did.

    Only a few small sizes are tried, but each excuse holds wherever the model would get the same answers.
    """
    example = environment.backed_var_to_val
    answers = {_current(condition, environment): location for condition, location in reversed(asked.items())}
    symbols, allows = related({x for condition in answers for x in condition.free_symbols}, environment)
    changes = (
        dict(zip(chosen, map(sympy.Integer, sizes), strict=True))
        for count in range(1, len(symbols) + 1)
        for chosen in itertools.combinations(symbols, count)
        for sizes in itertools.product(_SMALL_SIZES, repeat=count)
    )
    points: dict[tuple[bool, ...], Point] = {}
    for change in (*itertools.islice(changes, _MOST_POINTS), dict.fromkeys(symbols, sympy.Integer(1))):
        point = {**example, **change}
        truths = tuple(holds(condition, point) for condition in answers)
        if not all(truths) and truths not in points and allows(point):
            points[truths] = point
    others = sorted(points.values(), key=lambda point: 0 in point.values())
    runs = [(point, list(found)) for point in others[:_MOST_RUNS] if (found := repeat(point)) is not None]
    return [
        Assumption(condition, location, [found for point, found in runs if not holds(condition, point)])
        for condition, location in reversed(answers.items())
    ]


def related(symbols: set[Any], environment: ShapeEnv) -> tuple[list[Any], Callable[[Point], bool]]:
    """These symbols with those that a guard ties to them, and a test of whether such guards allow some sizes."""
    conditions = (_current(guard.condition, environment) for guard in _kept(environment.guards))
    known = environment.backed_var_to_val.keys()
    guards = [x for x in dict.fromkeys(conditions) if x.free_symbols & symbols and x.free_symbols <= known]
    every = sorted(symbols.union(*(guard.free_symbols for guard in guards)), key=str)
    return every, lambda point: all(holds(guard, point) for guard in guards)


def assumed_by_calls(module: GraphModule, example: Point) -> Iterator[Assumption]:
    for graph in (part.graph for part in module.modules() if isinstance(part, GraphModule)):
        squeezes = ((node, compare(size, "==", 1)) for node in graph.nodes for size in squeezed_sizes(node))
        for node, condition in (*squeezes, *copying_conditions(graph)):
            if condition.free_symbols and condition.free_symbols <= example.keys():
                yield Assumption(as_at(condition, example), location_of(node))


def _current(condition: Condition, environment: ShapeEnv) -> Condition:
    """PyTorch may have found two symbols to be one since it was written."""
    if condition.is_Relational:
        return compare(environment.replace(condition.lhs), condition.rel_op, environment.replace(condition.rhs))
    return environment.replace(condition)


def require(scalars: Scalars, environment: ShapeEnv, assumption: Assumption) -> None:
    def truth(conditions: Sequence[Condition]) -> Dim:
        return reduce(arith.minimum, [1, *(scalars.dim(_current(x, environment)) for x in conditions)])

    condition = _current(assumption.condition, environment)
    if not scalars.is_known(condition):
        return
    message = f"the traced graph holds only where {scalars.describe(condition)}"
    message += f" ({assumption.location})" if assumption.location else ""
    if assumption.excuses:
        scalars.check(1, "<=", reduce(arith.maximum, map(truth, [[condition], *assumption.excuses])), message)
    else:
        scalars.require(condition, message)


def require_slices(scalars: Scalars, graph: Graph) -> None:
    """The traced length of a slice rests on the signs of its bounds, and on their being within the axis."""

    def sliced(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> tuple[int, Dim | None]:
        numbers = x.shape[dim], 0 if start is None else start, x.shape[dim] if _is_open_end(end) else end, step
        if not all(map(scalars.is_known, numbers)):
            return dim, None
        size, first, last, stride = map(scalars.dim, numbers)
        return dim, arith.ceildiv(arith.maximum(clamped(last, size) - clamped(first, size), 0), stride)

    def narrowed(x: Any, dim: int, start: Any, length: Any) -> tuple[int, Dim | None]:
        return dim, scalars.dim(length) if scalars.is_known(length) else None

    rules: dict[Any, Callable[..., tuple[int, Dim | None]]] = {aten.slice.Tensor: sliced, aten.narrow.default: narrowed}
    checked = set()
    for node in (node for node in graph.nodes if node.target in rules):
        axis, exact = rules[node.target](*map_arg(node.args, example_of), **map_arg(node.kwargs, example_of))
        traced = example_of(node).shape[axis]
        if exact is not None and scalars.is_known(traced) and (scalars.dim(traced), exact) not in checked:
            length = scalars.dim(traced)
            checked.add((length, exact))
            message = f"the traced graph holds only where a slice has the length {length} ({location_of(node)})"
            scalars.check(length, "==", exact, message)


def _is_open_end(end: Any) -> bool:
    return end is None or (isinstance(end, int) and end == sys.maxsize)


@contextmanager
def checking_guards(scalars: Scalars, environment: ShapeEnv) -> Iterator[None]:
    """Checks the guards of the export at once, and afterwards those that decompositions add within this block."""

    def check(guards: Sequence[Any]) -> None:
        for assumption in _kept(guards):
            require(scalars, environment, assumption)

    count = len(environment.guards)
    check(environment.guards)
    frozen, environment.frozen = environment.frozen, False  # a frozen one logs each new guard as ignored
    try:
        yield
    finally:
        environment.frozen = frozen
    check(environment.guards[count:])


def _kept(guards: Sequence[Any]) -> Iterator[Assumption]:
    for guard in guards:
        frame = guard.sloc.framework_loc
        if not is_torch_file(getattr(frame, "filename", "torch/")):
            yield Assumption(guard.expr, Location(frame.filename, frame.lineno, frame.name))
        elif not _is_about_layout(guard.expr, getattr(frame, "name", "")):
            yield Assumption(guard.expr)


def _is_about_layout(condition: Condition, function: str) -> bool:
    """Whether an operator asked only for the sake of strides, or of small sizes, which the importer checks itself."""
    if isinstance(condition, sympy.Eq):  # PyTorch goes on to write one side for the other
        return False
    if orders_strides(function):
        return True
    if isinstance(condition, sympy.Ne):
        return any(side in (0, 1) for side in condition.args)
    if condition.is_Relational:
        stride, _ = condition.gts.as_content_primitive()  # by which both sides may be multiplied
        return any(x in (0, 1) or (x == 2 and "=" in condition.rel_op) for x in (condition.lts, condition.lts / stride))
    return False
