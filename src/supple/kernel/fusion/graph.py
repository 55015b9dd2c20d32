"""Stages as a graph, while fusion composes them into each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from supple import arith
from supple.arith import Symbol
from supple.kernel.expr import Buffer, Expr, Index, Load, Storage
from supple.kernel.stmt import Stage
from supple.kernel.walk import index_dims, loads, replace_nodes, subexpressions, substitute, symbols_in

_MOST_ORIGINS = 12  # which keeps compile time linear in the length of a chain
_DEEPEST_INDEX = 8


class Graph:
    """`stages` are in the order of their dependences, and each writes its buffer in order."""

    def __init__(self, stages: Sequence[Stage], needed: Collection[Buffer], constants: Collection[Storage]) -> None:
        self.stages: dict[Storage, Stage] = {stage.buffer: stage for stage in stages}
        self.needed, self.constants = needed, constants
        self.origins: dict[Storage, list[Buffer]] = {stage.buffer: [stage.buffer] for stage in stages}
        """The buffers whose stages each has taken in."""
        self.missed: dict[Storage, list[str]] = defaultdict(list)
        """Why a stage does not get a fast rule that it nearly fits."""

    def update(self, buffer: Storage, value: Expr, taken_in: Iterable[Storage]) -> Stage:
        self.stages[buffer] = replace(self.stages[buffer], value=value)
        earlier = (origin for source in taken_in for origin in self.origins[source])
        self.origins[buffer] = list(dict.fromkeys([*earlier, *self.origins[buffer]]))[-_MOST_ORIGINS:]
        return self.stages[buffer]

    def readers(self) -> dict[Storage, set[Storage]]:
        """The stages that read each buffer, less those that nothing needs any more."""
        found: dict[Storage, set[Storage]] = defaultdict(set)
        for buffer, stage in reversed(self.stages.items()):
            if buffer in self.needed or buffer in found:
                for load in loads(stage.value):
                    found[load.buffer].add(buffer)
        return found


def value_at(stage: Stage, load: Load) -> Expr | None:
    """The value of `stage` where `load` reads it. An index that depends on data can only replace a whole index."""
    indices = load.indices
    if len(indices) != stage.buffer.ndim:
        flat = index_dims(indices)
        if flat is None:
            return None
        indices = tuple(map(Index, arith.unravel(flat[0], stage.buffer.shape)))
    pairs = [(own, at) for own, at in zip(stage.indices, indices, strict=True) if isinstance(own, Index)]
    by_data: dict[Expr, Expr] = {own: at for own, at in pairs if not isinstance(at, Index)}
    if Index(0) in by_data:
        return None  # the index would vanish, and its check with it
    values = {own.value: at.value for own, at in pairs if isinstance(own.value, Symbol) and isinstance(at, Index)}
    if not by_data:
        return substitute(stage.value, values)
    nodes = [node for node in subexpressions(stage.value) if isinstance(node, Index)]
    gathered = symbols_in(*by_data)
    if any(x not in nodes for x in by_data) or any(x not in by_data and gathered & symbols_in(x) for x in nodes):
        return None
    return replace_nodes(stage.value, {x: by_data[x] if x in by_data else substitute(x, values) for x in nodes})


def is_shallow(*values: Expr) -> bool:
    """Whether their indices are simple enough to go on composing, in time that is linear in a program's length."""
    dims = (node.value for node in subexpressions(*values) if isinstance(node, Index))
    return all(isinstance(dim, int) or dim.nesting <= _DEEPEST_INDEX for dim in dims)
