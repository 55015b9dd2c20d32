"""Imports a model through `torch.export`, as one function."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument

from supple.errors import SuppleTypeError, SuppleValueError, UnsupportedError
from supple.frontends.torch import ranges
from supple.frontends.torch.attributes import Snapshot
from supple.frontends.torch.exclusive import tracing_alone
from supple.frontends.torch.function import FunctionBuilder, Input
from supple.frontends.torch.functional import Functional, identity
from supple.frontends.torch.graphs import example_of
from supple.frontends.torch.scalars import SYMBOLIC
from supple.frontends.torch.signature import Argument, Rebuilders, arguments_of, describe_inputs, describe_outputs
from supple.frontends.torch.tensors import memory_order, obstacle
from supple.frontends.torch.tracing import signature_of, trace
from supple.frontends.torch.variants import Variants
from supple.frontends.torch.weights import Weights, passed_weights, with_weights
from supple.frontends.torch.writes import initial_state, write_back
from supple.ir.expr import Tuple
from supple.ir.module import Module
from supple.runtime.structure import Node, baked

Source = Callable[..., Any] | ExportedProgram


def from_torch(
    source: Source,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    weights: Weights = "constants",
) -> Module:
    """The module of an `nn.Module` or function with example arguments, or of an `ExportedProgram`.

    Its function "main" is called as the model is. `dynamic_shapes` is as in `torch.export`. Weights are a snapshot,
    or with `weights="arguments"` follow the model's own arguments, under their names in its `state_dict`.
    """
    return import_model(source, args, kwargs, dynamic_shapes, weights)[0]


def import_model(
    source: Source,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    weights: Weights = "constants",
) -> tuple[Module, Rebuilders]:
    """The module, and what rebuilds the classes in its result."""
    passed = passed_weights(source, weights)
    if isinstance(source, ExportedProgram):
        if dynamic_shapes is not None:
            raise SuppleValueError("an ExportedProgram has its shapes already: pass dynamic_shapes to torch.export")
        with tracing_alone():
            return _import(None, Functional(source), _recorded_arguments(source), passed)
    if not callable(source):
        raise SuppleTypeError(f"expected an nn.Module, a function or an ExportedProgram, got {type(source).__name__}")
    if args is None and kwargs is None:
        raise SuppleTypeError("a PyTorch model needs example arguments, as in supple.compile(model, (x,))")
    if not isinstance(kwargs, Mapping | None):
        raise SuppleTypeError(f"kwargs must be a dict of example arguments, not {type(kwargs).__name__}")
    source = getattr(source, "_orig_mod", source)  # torch.compile's wrapper hides the model's signature
    args = () if args is None else tuple(args) if isinstance(args, tuple | list) else (args,)
    try:
        arguments = arguments_of(signature_of(source), len(args), list(kwargs or ()))
    except TypeError as error:
        raise SuppleTypeError(f"the example arguments do not fit the model: {error}") from None
    with tracing_alone():
        return _import(source, Functional(*trace(source, args, dict(kwargs or {}), dynamic_shapes)), arguments, passed)


def export_program(model: Callable[..., Any], args: Any, kwargs: Any) -> ExportedProgram:
    """The graph that `import_model` starts from, with static shapes and with the user's lines."""
    return trace(model, args, kwargs)[0]


def _recorded_arguments(program: ExportedProgram) -> list[Argument]:
    positional, keywords = program.call_spec.in_spec.children()
    signature = program.module_call_graph[0].signature
    names = [name for name in (signature and signature.forward_arg_names) or () if name not in keywords.context]
    count = positional.num_children
    arguments = [
        Argument(names[place] if place < len(names) else f"args_{place}", "either", place) for place in range(count)
    ]
    return arguments + [Argument(name, "keyword", count + place) for place, name in enumerate(keywords.context)]


def _import(
    model: Callable[..., Any] | None,
    graph: Functional,
    arguments: Sequence[Argument],
    passed: Mapping[str, torch.Tensor],
) -> tuple[Module, Rebuilders]:
    given, call_spec = graph.arguments, graph.program.call_spec
    fixed = [baked(x.value) if isinstance(x := graph.specs[node].arg, ConstantArgument) else None for node in given]
    positional, keywords = call_spec.in_spec.children()

    def value(place: int, name: str, node: Node) -> Node:
        return ("dense", _axis_order(name, example_of(given[place])), node) if place in graph.strided else node

    inputs, parameters = describe_inputs(arguments, [*positional.children(), *keywords.children()], fixed, value)
    for place, name in parameters:
        example = example_of(given[place])
        if reason := obstacle(example) if isinstance(example, (torch.Tensor, *SYMBOLIC)) else "objects as arguments":
            raise UnsupportedError(f"{name}: Supple does not support {reason}")
    state = _state(model, graph)
    written = {graph.sources[node] for node in state}
    passed = {name: x for name, x in passed.items() if identity(x) not in written}
    inputs = with_weights(inputs, list(passed), len(parameters))
    first = len(parameters) + len(passed)
    inputs += tuple((name, "state", ("value", at), False) for at, name in enumerate(state.values(), first))

    flat = {graph.sources[given[place]]: Input(name, example_of(given[place])) for place, name in parameters}
    flat |= {identity(x): Input(name.replace(".", "_"), x) for name, x in passed.items()}
    flat |= {graph.sources[node]: Input(node.name, example_of(node)) for node in state}
    builder = FunctionBuilder(graph.tracer, list(flat.values()), ranges.size_names(graph.tracer))
    attrs = ranges.bounds(builder, graph.program)
    sources = dict(zip(flat, builder.values, strict=True))
    results = Variants(model, graph, sources, attrs.get("tir_var_lower_bound", {})).values(builder.importer, graph)
    count = len(results) - len(graph.written)
    params = dict(zip(flat, builder.params, strict=True))
    kernels = write_back(
        builder.importer.bindings, [params[graph.sources[node]] for node in graph.written], results[count:]
    )
    outputs, rebuilders = describe_outputs(call_spec.out_spec, iter(graph.leaves()))
    result = results[0] if outputs[0] == "value" else Tuple(tuple(results[:count]))
    main = builder.finish(result, {"inputs": inputs, "outputs": outputs, **attrs})
    return Module({"main": main, **initial_state([graph.held[node] for node in state]), **kernels}), rebuilders


def _axis_order(name: str, example: torch.Tensor) -> tuple[int, ...]:
    order = memory_order(example)
    if order is None:
        raise UnsupportedError(
            f"the model writes through a reshape() or contiguous() that copies or not by the strides of {name}: "
            'compile with a contiguous example, or use torch.compile(model, backend="supple")'
        )
    return order


def _state(model: Callable[..., Any] | None, graph: Functional) -> dict[torch.fx.Node, str]:
    """The model's own tensors that it writes to, with the user's names for them."""
    nodes = [node for node in graph.written if node in graph.held]
    tensors = list(Snapshot(model).tensors()) if nodes and model is not None else []
    names = {x.data_ptr(): name for name, x in reversed(tensors) if not obstacle(x)}
    return {node: names.get(graph.held[node].data_ptr()) or str(graph.specs[node].target) for node in nodes}
