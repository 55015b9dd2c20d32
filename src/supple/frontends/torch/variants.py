"""Imports a model's graph, and beside it any that the model needs where a dynamic size is 1.

A graph does not hold there if the model branches on that size, or squeezes its axis. The model is then traced again at
that size, and an `if` chooses between the graphs. What else a graph assumes is checked before it runs.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.export import Dim, ShapesCollection
from torch.utils._pytree import tree_unflatten

from supple import arith
from supple.errors import SuppleError
from supple.frontends.torch import assumptions
from supple.frontends.torch.control_flow import choose
from supple.frontends.torch.function import check_results, owned
from supple.frontends.torch.functional import Functional
from supple.frontends.torch.graphs import example_of
from supple.frontends.torch.importer import Importer
from supple.frontends.torch.scalars import SYMBOLIC, Scalars, expression
from supple.frontends.torch.tensors import constant
from supple.frontends.torch.tracing import trace
from supple.frontends.torch.unsupported import refusal

_MOST_SIZES = 4
_ADVICE = 'torch.compile(model, backend="supple") runs these in PyTorch, and compiles the rest.'


@dataclass(frozen=True)
class Variants:
    model: Callable[..., Any] | None
    """None if there is only an exported program."""
    first: Functional
    inputs: dict[Hashable, Any]
    """The value for each source. Weights are added as they are needed, so that all graphs share one snapshot."""
    lowest: Mapping[str, int]
    """The lower bounds of the function's sizes."""

    def values(self, importer: Importer, graph: Functional) -> list[Any]:
        """The values among the leaves of the model's result, and then the new values of what it writes to.

        Each has memory of its own.
        """
        args = [
            importer.adopt(self._input(graph, node), example_of(node)) if node.users else None for node in graph.specs
        ]
        for node in graph.arguments:  # one that the graph does not read may still give it a size
            importer.adopt(self._input(graph, node), example_of(node))
        return self._among(importer, graph, args, list(self._variants(importer.scalars, graph)))

    def _input(self, graph: Functional, node: torch.fx.Node) -> Any:
        source = graph.sources.get(node)
        if source not in self.inputs and node in graph.held:
            self.inputs[source] = constant(graph.held[node], snapshot=True)
        return self.inputs.get(source, example_of(node))

    def _among(
        self, importer: Importer, graph: Functional, args: list[Any], variants: Sequence[tuple[arith.Dim, Functional]]
    ) -> list[Any]:
        if not variants:
            return self._checked(importer, graph, args)
        (is_chosen, variant), *rest = variants

        def special(inner: Importer) -> list[Any]:
            # Its symbols are those of another trace.
            own = replace(inner, scalars=Scalars(inner.bindings, inner.scalars.names), tracer=variant.tracer)
            return self.values(own, variant)

        return choose(importer, is_chosen, special, lambda inner: self._among(inner, graph, args, rest))

    def _checked(self, importer: Importer, graph: Functional, args: list[Any]) -> list[Any]:
        scalars, environment = importer.scalars, graph.tracer.environment
        for assumption in graph.assumptions:
            assumptions.require(scalars, environment, assumption)
        with assumptions.checking_guards(scalars, environment):
            assumptions.require_slices(scalars, graph.program.graph)
            outputs = importer.call(graph.program.graph_module, args)
        if importer.unsupported:
            raise refusal(importer.unsupported, _ADVICE)
        check_results(graph.program.graph)
        results = [
            outputs[at] for at, leaf in zip(graph.results, self.first.leaves(), strict=True) if leaf[0] == "value"
        ]
        results += [outputs[at] for at in graph.written.values()]
        return owned(importer, results, [None] * len(results))

    def _variants(self, scalars: Scalars, graph: Functional) -> Iterator[tuple[arith.Dim, Functional]]:
        """For each least set of sizes that breaks an assumption by being 1: whether they are, and its graph."""
        environment, example = graph.tracer.environment, graph.example
        asked = {environment.replace(x) for assumption in graph.assumptions for x in assumption.symbols}
        sizes, allows = assumptions.related({x for x in asked if x.is_Symbol}, environment)
        sizes = [x for x in sizes if scalars.is_known(x) and self.lowest.get(str(scalars.dim(x)), 0) <= 1][:_MOST_SIZES]
        broken: list[set[Any]] = []
        for ones in (set(x) for count in range(len(sizes)) for x in itertools.combinations(sizes, count + 1)):
            fixed = dict.fromkeys(ones, sympy.Integer(1))
            point = {x: environment.replace(x).xreplace(fixed).xreplace(example) for x in example}
            is_new = not any(x <= ones for x in broken)
            if is_new and any(x.fails_at(point) for x in graph.assumptions) and allows(point):
                broken.append(ones)
                if variant := self._traced_with(graph, fixed):
                    yield scalars.dim(sympy.And(*(sympy.Eq(x, 1) for x in ones))), variant

    def _traced_with(self, graph: Functional, fixed: Mapping[Any, Any]) -> Functional | None:
        """None unless the model can be traced at these sizes, and gives results of the same structure."""
        examples, shapes = list(map(example_of, graph.arguments)), ShapesCollection()  # type: ignore[no-untyped-call]
        if self.model is None or any(isinstance(x, SYMBOLIC) for x in examples):
            return None

        def resized(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            sizes = [expression(size).xreplace(fixed) for size in x.shape]
            tensor = torch.empty([int(size.xreplace(graph.example)) for size in sizes], dtype=x.dtype, device=x.device)
            shapes[tensor] = {axis: Dim.AUTO for axis, size in enumerate(sizes) if size.free_symbols}
            return tensor

        with contextlib.suppress(SuppleError):
            args, kwargs = tree_unflatten(map(resized, examples), graph.program.call_spec.in_spec)
            variant = Functional(*trace(self.model, args, kwargs, shapes))
            return variant if _is_alike(variant, self.first) else None
        return None


def _is_alike(variant: Functional, first: Functional) -> bool:
    """A size among the results may be a constant in the variant."""
    return (
        variant.program.call_spec.out_spec == first.program.call_spec.out_spec
        and [variant.sources[x] for x in variant.written] == [first.sources[x] for x in first.written]
        and all(
            a[0] == "value" or isinstance(a[1], int) if b[0] == "value" else a == b
            for a, b in zip(variant.leaves(), first.leaves(), strict=True)
        )
    )
