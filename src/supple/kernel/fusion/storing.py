"""Decides which stages of a graph are stored. The others become part of the stages that read them.

1. Going forward, *free* stages are composed into their readers: index maps, and cheap values that read only tensors
   smaller than themselves, such as masks. Reshapes, transposes, slices and broadcasts vanish here.
2. Attention becomes one reduction (`attention`), and narrow or gathered operands are read in place (`decoding`).
3. Going backward, any other stage that is read in one place moves there, unless that would compute it more often.
   A reduction moves only into a map, which becomes its epilogue. Nothing but a cast moves into a product's operands.

Stages come in the order of their dependences, and each writes its buffer in order over the axes of `index_space`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from supple import arith
from supple.arith import Dim, Symbol
from supple.kernel.axes import split_axes, stride
from supple.kernel.cost import is_cheap
from supple.kernel.expr import Apply, Buffer, Cast, Expr, Load, Reduce, Storage
from supple.kernel.fusion.attention import fuse_attention
from supple.kernel.fusion.decoding import compose_views
from supple.kernel.fusion.graph import Graph, is_shallow, value_at
from supple.kernel.patterns import Contraction, heavy_form
from supple.kernel.pieces import has_many_pieces
from supple.kernel.stmt import Stage
from supple.kernel.walk import index_dims, loads, reductions, rewrite, subexpressions, symbols_in, with_operands
from supple.nodes import post_order

_MOST_NODES = 160  # in a stage that takes in more, which keeps compile time linear in the length of a program
_MOST_NODES_FOR_EACH_PIECE = 32


@dataclass(frozen=True)
class Stored:
    """`origins` are the buffers whose stages it has taken in, and `missed` says why it lacks a faster form."""

    stage: Stage
    origins: list[Buffer]
    missed: list[str]


def _tile_operands(stage: Stage) -> dict[Load, tuple[Symbol, ...]]:
    """The loads that feed register tiles, each with the axes that are summed over."""
    form = heavy_form(stage)
    if form is None:
        return {}
    axes = [form.product.axes] * 2 if isinstance(form, Contraction) else [form.dot.axes, form.dot.axes, form.mean.axes]
    return {part: summed for operand, summed in zip(form.operands, axes, strict=True) for part in operand.parts}


def _is_free(stage: Stage) -> bool:
    value = stage.value
    if not is_shallow(value) or not is_cheap(value) or has_many_pieces(value):
        return False
    if isinstance(value, Load) and index_dims(value.indices) is not None:
        return True
    return not any(stage.axes and symbols_in(load).issuperset(stage.axes) for load in loads(value)) and (
        bool(stage.axes) or not loads(value)
    )


def _compose_free(graph: Graph) -> None:
    free: dict[Storage, Stage] = {}

    def compose(stage: Stage) -> Stage:
        operands, taken_in = _tile_operands(stage), list[Storage]()

        def rule(node: Expr) -> Expr:
            if (
                not isinstance(node, Load)
                or node.buffer not in free
                or (value := value_at(free[node.buffer], node)) is None
            ):
                return node
            if node in operands and not _is_steady(value, operands[node]):
                return node
            taken_in.insert(0, node.buffer)
            return value

        return graph.update(stage.buffer, rewrite(stage.value, rule), taken_in)

    for stage in map(compose, list(graph.stages.values())):
        if _is_free(stage):
            free[stage.buffer] = stage


def _is_steady(value: Expr, axes: Sequence[Symbol]) -> bool:
    is_plain = isinstance(value, Load) and index_dims(value.indices) is not None
    return is_plain and all(stride(value.buffer, value.indices, axis) is not None for axis in axes)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class _Site:
    """A place where a stored stage reads a buffer, `times` times in all."""

    root: _Root
    load: Load
    times: Dim
    is_direct: bool  # under no reduction or condition
    feeds_tile: bool


@dataclass(eq=False)
class _Root:
    """A stored stage, and the values that have moved into it."""

    stage: Stage
    nodes: int = 0
    reduces: bool = False
    moved: dict[Expr, Expr] = field(default_factory=dict)

    def finish(self) -> Stage:
        def children(node: Expr) -> tuple[Expr, ...]:
            return (self.moved[node],) if node in self.moved else node.operands

        new: dict[Expr, Expr] = {}
        for node in post_order([self.stage.value], children):
            operands = tuple(new[child] for child in children(node))
            new[node] = operands[0] if node in self.moved else with_operands(node, operands)
        return replace(self.stage, value=new[self.stage.value])


def _sites(root: _Root, value: Expr, times: Dim, is_direct: bool, feeds_tile: bool) -> list[_Site]:
    counts: dict[Load, Dim] = dict.fromkeys(loads(value), times)
    indirect: set[Load] = set()
    for node in subexpressions(value):
        inner: list[Load] = []
        if isinstance(node, Reduce):
            inner = loads(*node.args)
            counts |= {load: counts[load] * arith.product(axis.extent for axis in node.axes) for load in inner}
        elif isinstance(node, Apply) and node.op == "if_then_else":
            inner = loads(*node.args[1:])
        indirect.update(inner)
    operands = _tile_operands(replace(root.stage, value=value))
    root.nodes += sum(1 for _ in subexpressions(value))
    root.reduces |= bool(reductions(value))
    return [
        _Site(root, load, count, is_direct and load not in indirect, feeds_tile or load in operands)
        for load, count in counts.items()
    ]


def _can_move(stage: Stage, site: _Site) -> bool:
    root, load = site.root, site.load
    if root.nodes > _MOST_NODES or index_dims(load.indices) is None or not is_shallow(load):
        return False
    if site.feeds_tile:
        source = stage.value.value if isinstance(stage.value, Cast) and not stage.value.bitwise else None
        wrapped = any(isinstance(x, Cast) and x.value == load for x in subexpressions(root.finish().value))
        return isinstance(source, Load) and index_dims(source.indices) is not None and not wrapped
    if not arith.prove_le(site.times, stage.buffer.size):
        return False
    if has_many_pieces(stage.value):  # each of which gets its own copy of the reader
        is_aligned = load.indices == root.stage.indices and site.is_direct and not root.reduces
        return is_aligned and root.nodes <= _MOST_NODES_FOR_EACH_PIECE and is_cheap(root.finish().value)
    if not reductions(stage.value):
        return True
    return site.is_direct and not root.reduces and _is_separable(replace(root.stage, value=load))


def _is_separable(reader: Stage) -> bool:
    """Whether each axis of a stage that is one load, once split, moves steadily along exactly one of its indices."""
    reader = split_axes(reader)
    assert isinstance(reader.value, Load)
    index = index_dims(reader.value.indices) or ()
    steps = [[arith.stride_in(at, axis) for at in index] for axis in reader.axes]
    return all(None not in row and sum(step != 0 for step in row) == 1 for row in steps)


def choose_stored(
    stages: Sequence[Stage], needed: Collection[Buffer], constants: Collection[Storage] = ()
) -> list[Stored]:
    """The stages to store so that `needed` is computed."""
    graph = Graph(stages, needed, constants)
    for step in (_compose_free, fuse_attention, compose_views):
        step(graph)
    sites: dict[Storage, dict[tuple[_Root, Load], _Site]] = defaultdict(dict)
    roots: list[_Root] = []
    for stage in reversed(graph.stages.values()):
        readers = list(sites.pop(stage.buffer, {}).values())
        if stage.buffer not in needed and not readers:
            continue
        site = readers[0] if len(readers) == 1 and stage.buffer not in needed else None
        if site is not None and _can_move(stage, site) and (value := value_at(stage, site.load)) is not None:
            site.root.moved[site.load] = value
            graph.origins[site.root.stage.buffer][:0] = graph.origins[stage.buffer]
            graph.missed[site.root.stage.buffer] += graph.missed[stage.buffer]
            found = _sites(site.root, value, site.times, site.is_direct, site.feeds_tile)
        else:
            roots.append(_Root(stage))
            found = _sites(roots[-1], stage.value, stage.buffer.size, True, False)
        for new in found:
            old = sites[new.load.buffer].get((new.root, new.load), new)
            sites[new.load.buffer][new.root, new.load] = replace(
                new,
                times=arith.maximum(old.times, new.times),
                is_direct=old.is_direct and new.is_direct,
                feeds_tile=old.feeds_tile or new.feeds_tile,
            )
    return [Stored(x.finish(), graph.origins[x.stage.buffer], graph.missed[x.stage.buffer]) for x in reversed(roots)]
