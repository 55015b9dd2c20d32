"""Finds attention among stages, and makes it the one reduction that schedules recognise.

It looks for a sum of values under the weights `exp(x - max(x)) / sum(exp(x - max(x)))`, where `x` is any chain of maps
over a dot product. Index maps have been composed by then, so it makes no difference whether the program said `matmul`
or `einsum`, in what layout, or whether it spelled the softmax out. Masks, biases and caps stay in the logit as written.

The logits round as the program says. Weights that it rounds to a half type stay in float32, as in PyTorch's kernels.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from supple import dtypes
from supple.arith import Symbol
from supple.kernel.expr import Apply, Cast, Const, Expr, Load, Reduce, Storage
from supple.kernel.fusion.graph import Graph, is_shallow, value_at
from supple.kernel.operands import dot_operands
from supple.kernel.patterns import Attention
from supple.kernel.scalar import as_expr, const, select
from supple.kernel.stmt import Stage
from supple.kernel.walk import loads, reductions, replace_nodes, split_offset, substitute, symbols_in

_MOST_STAGES = 24  # between the dot product and the softmax


def fuse_attention(graph: Graph) -> None:
    readers = None
    for stage in list(graph.stages.values()):
        match stage.value:
            case Reduce("sum", (position,), (Apply("mul", (first, second)),)):
                for weights, value in ((first, second), (second, first)):
                    match = _Match(graph, position)
                    logits = match.softmax(weights)
                    if logits is not None and (form := match.attention(stage, logits, value)):
                        readers = readers or graph.readers()
                        _replace(graph, stage, form, match, readers)
                        break


def _replace(graph: Graph, stage: Stage, form: Attention, match: _Match, readers: dict[Storage, set[Storage]]) -> None:
    inside = {*match.opened, stage.buffer}
    if any(buffer in graph.needed or not readers[buffer] <= inside for buffer in match.opened):
        graph.missed[stage.buffer].append("attention: its logits or weights are used elsewhere too, so they are stored")
    else:
        graph.update(stage.buffer, form.mean, match.opened)


class _Match:
    """Looks through the stages under one sum over `position`. `opened` are those that attention would replace."""

    def __init__(self, graph: Graph, position: Symbol) -> None:
        self.graph, self.position = graph, position
        self.opened: dict[Storage, None] = {}
        self._seen: set[Storage] = set()

    def _inside(self, load: Expr) -> Expr | None:
        """The value behind a load. The axes of its reductions get names that no stage has."""
        stage = self.graph.stages.get(load.buffer) if isinstance(load, Load) else None
        if stage is None or not isinstance(load, Load) or not is_shallow(load):
            return None
        axes = [axis for node in reductions(stage.value) for axis in node.axes]
        renamed = {axis: Symbol(f"inner_{axis.name}", axis.start, axis.stop) for axis in axes}
        return value_at(replace(stage, value=substitute(stage.value, renamed)), load)

    def _open(self, value: Expr) -> Expr:
        """`value`, seen through the stages and the casts between floats that lead to it."""
        while True:
            if isinstance(value, Cast) and not value.bitwise and dtypes.is_float(value.value.dtype):
                value = value.value
            elif isinstance(value, Load) and (inner := self._inside(value)) is not None:
                self.opened[value.buffer], value = None, inner
            else:
                return value

    def _unwidened(self, value: Expr) -> Expr:
        """The half behind a value that only widens it."""
        for spelled in (value, self._inside(value)):
            if isinstance(spelled, Cast) and not spelled.bitwise and dtypes.is_half(spelled.value.dtype):
                return spelled.value
        return value

    def _reduces(self, op: str, result: Expr, term: Expr) -> bool:
        """Whether `result` is the reduction `op` of `term` over all positions."""
        match self._open(result):
            case Reduce(found, (axis,), (own,)) if found == op and self.position not in symbols_in(result):
                is_whole = (axis.start, axis.stop) == (self.position.start, self.position.stop)
                return is_whole and _same(*map(self._unwidened, (substitute(own, {axis: self.position}), term)))
        return False

    def softmax(self, weights: Expr) -> Expr | None:
        """The logits, if `weights` is their softmax."""
        match self._open(weights):
            case Apply("div", (powers, total)):
                pass
            case Apply("mul", (powers, inverse)):
                match self._open(inverse):
                    case Apply("div", (Const(1.0), total)):
                        pass
                    case _:
                        return None
            case _:
                return None
        match self._open(powers):
            case Apply("exp", (shifted,)) if self._reduces("sum", total, powers):
                match self._open(shifted):
                    case Apply("sub", (logits, peak)) if self._reduces("max", peak, logits):
                        return logits
        return None

    def _over_dots(self, value: Expr, path: tuple[Storage, ...] = ()) -> Iterator[tuple[Expr, tuple[Storage, ...]]]:
        """`value` in terms of each dot product that it is a map of, with the stages on the way to that."""
        sources: dict[Storage, list[Load]] = {}
        for load in loads(value):
            sources.setdefault(load.buffer, []).append(load)
        for buffer, (load, *others) in sources.items():
            if others or self.position not in symbols_in(load) or len(path) == _MOST_STAGES or buffer in self._seen:
                continue
            self._seen.add(buffer)
            inner = self._inside(load)
            if isinstance(inner, Reduce) and dot_operands(inner):
                yield replace_nodes(value, {load: self._with_scales(inner)}), (*path, buffer)
            elif inner is not None and not reductions(inner):
                for found, whole in self._over_dots(inner, (*path, buffer)):
                    yield replace_nodes(value, {load: found}), whole

    def _with_scales(self, dot: Reduce) -> Expr:
        """Takes in a constant factor of the queries or the keys, which would store them once more, and transposed."""
        scaled: dict[Expr, Expr] = {}
        for load in loads(dot):
            match inner := self._inside(load):
                case Apply("mul", (Load(), Const()) | (Const(), Load())):
                    scaled[load] = inner
        return replace_nodes(dot, scaled)

    def attention(self, stage: Stage, logits: Expr, value: Expr) -> Attention | None:
        """Of several dot products, the others are biases: the keys are what has the axes of the values."""
        # A softmax of logits that are all -inf is NaN, but a sum of no terms is 0.
        hidden = select(as_expr(self.position.extent) > 0, const(math.nan, value.dtype), 0)
        forms = []
        for logit, path in self._over_dots(logits):
            mean = Reduce("softmax_mean", (self.position,), (logit, value, hidden))
            if logit.dtype == value.dtype and (form := Attention.match(replace(stage, value=mean))) and form.features:
                forms.append((form, path))
        if not forms:
            return None
        form, path = min(forms, key=lambda found: len(found[0].key.symbols - found[0].value.symbols))
        self.opened.update(dict.fromkeys(path))
        return form


def _same(a: Expr, b: Expr) -> bool:
    """Whether two values are equal, whatever shapes their loads see the buffers in."""

    def flat(value: Expr) -> Expr:
        places = {x: split_offset(x.buffer, x.indices) for x in loads(value)}
        return replace_nodes(value, {x: Load(x.buffer, (rest + offset,)) for x, (offset, rest) in places.items()})

    return flat(a) == flat(b)
