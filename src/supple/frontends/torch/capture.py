"""Collects the graphs that Dynamo captures from one call of a model, as the functions of one module."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.convert_frame import compile_lock
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
from torch.fx import GraphModule, Node

from supple.errors import SuppleTypeError, UnsupportedError
from supple.frontends.torch.aliasing import remove_idle_dropout
from supple.frontends.torch.corrections import eager_formulas
from supple.frontends.torch.decompose import Tracer
from supple.frontends.torch.dynamo import input_names, weights_of
from supple.frontends.torch.exclusive import tracing_alone
from supple.frontends.torch.function import FunctionBuilder, Input, check_results
from supple.frontends.torch.functional import identity
from supple.frontends.torch.graphs import example_of
from supple.frontends.torch.interpolation import eager_interpolation
from supple.frontends.torch.tensors import constant, obstacle
from supple.frontends.torch.unsupported import Unsupported, refusal
from supple.frontends.torch.weights import Weights, passed_weights
from supple.ir.expr import Function, Tuple
from supple.ir.module import Module
from supple.runtime.structure import flat_inputs


def capture_subgraphs(model: Callable[..., Any], *args: Any, weights: Weights = "constants", **kwargs: Any) -> Module:
    """Calls the model once, and gives a function `subgraph_<n>` for each graph between its graph breaks.

    Weights become constants, or with `weights="arguments"` the last parameters of each function that reads them. A
    function returns its one result, or else a tuple, which starts with the new values of any inputs that it mutates.
    """
    if not callable(model):
        raise SuppleTypeError(f"expected an nn.Module or a function, got {type(model).__name__}")
    passed = {identity(x): name for name, x in passed_weights(model, weights).items()}
    # By graph and weights, since Dynamo uses one graph for every instance of a class.
    captured: dict[tuple[object, ...], tuple[GraphModule, dict[Node, str], dict[Node, torch.Tensor]]] = {}

    def backend(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        def record(graph: GraphModule, _: Sequence[Any]) -> Any:
            names, static = input_names(module, graph), weights_of(graph)

            def run(*inputs: Any) -> Any:
                given = dict(zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=True))
                held = {node: given[node] for node in static}
                captured.setdefault((graph, *map(id, held.values())), (graph, names, held))
                return graph(*inputs)

            return make_boxed_func(run)

        remove_idle_dropout(module)
        with tracing_alone(), eager_interpolation(), eager_formulas():
            return aot_autograd(fw_compiler=record)(module, example_inputs)

    # Each capture has a back end of its own, and so counts as one more recompilation of the same code.
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=1 << 30, accumulated_recompile_limit=1 << 30):
        with compile_lock:  # while any thread is in `torch.export`, this would give the model as it is
            compiled = torch.compile(model, backend=backend, dynamic=False)
        compiled(*args, **kwargs)
    unsupported: list[Unsupported] = []
    functions = [_function(*parts, passed, unsupported) for parts in captured.values()]
    if unsupported:
        raise refusal(unsupported, "A graph break around each, with torch.compiler.disable, leaves it out.")
    return Module({f"subgraph_{number}": function for number, function in enumerate(functions)})


def _function(
    graph: GraphModule,
    names: dict[Node, str],
    weights: dict[Node, torch.Tensor],
    passed: dict[Hashable, str],
    unsupported: list[Unsupported],
) -> Function:
    placeholders = graph.graph.find_nodes(op="placeholder")
    held = [node for node in placeholders if not obstacle(example_of(node), as_pairs=True)]
    inputs = [node for node in held if node not in weights and not isinstance(example_of(node), int | float)]
    if reason := obstacle(list(map(example_of, inputs))):
        raise UnsupportedError(f"a graph takes {reason}, which Supple does not support")
    described = [Input(names.get(x, x.name), example_of(x)) for x in inputs]
    own = {identity(weights[node]): node for node in held if node in weights}
    named = {own[key]: name for key, name in passed.items() if key in own}
    described += [Input(name.replace(".", "_"), example_of(node)) for node, name in named.items()]
    builder = FunctionBuilder(Tracer.of(graph.graph), described)
    signature = flat_inputs([*(param.name for param in builder.params[: len(inputs)]), *named.values()])
    values = dict(zip([*inputs, *named], builder.values, strict=True))
    values |= {node: constant(weights[node], snapshot=True) for node in held if node in weights and node not in named}
    outputs = builder.importer.call(graph, [values.get(node, example_of(node)) for node in placeholders])
    unsupported += builder.importer.unsupported
    if not unsupported:
        check_results(graph.graph)
    results = builder.results(outputs, [None] * len(outputs))
    return builder.finish(
        results[0] if len(results) == 1 else Tuple(tuple(results)), {"inputs": signature} if named else {}
    )
