"""Imports a model through `torch.export`, as one function whose weights are constants.

The pre-dispatch graph is imported as it is. It is traced a second time, which costs more than all the rest, only if it
has a write that other values can see or runs under autocast.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import GraphModule
from torch.fx.experimental import proxy_tensor
from torch.utils._pytree import tree_map

from supple.errors import SuppleError, SuppleTypeError, SuppleValueError, UnsupportedError
from supple.frontends.torch import ranges
from supple.frontends.torch.decompose import Tracer
from supple.frontends.torch.function import FunctionBuilder, Input, check_results
from supple.frontends.torch.graphs import example_of
from supple.frontends.torch.locations import recording_lines
from supple.frontends.torch.mutation import needs_functionalising
from supple.frontends.torch.objects import pack_objects
from supple.frontends.torch.scalars import SYMBOLIC
from supple.frontends.torch.signature import Argument, Rebuilders, arguments_of, describe_inputs, describe_outputs
from supple.frontends.torch.tensors import constant, obstacle
from supple.frontends.torch.unsupported import refusal
from supple.ir.expr import Constant, Expr, Tuple
from supple.ir.module import Module
from supple.runtime.structure import Node, baked
from supple.runtime.tensor import Tensor

Source = Callable[..., Any] | ExportedProgram

_USE_BACKEND = 'torch.compile(model, backend="supple")'


def from_torch(
    source: Source, args: Any = None, kwargs: Mapping[str, Any] | None = None, *, dynamic_shapes: Any = None
) -> Module:
    """The module of an `nn.Module` or function with example arguments, or of an `ExportedProgram`.

    Its function "main" is called as the model is. `dynamic_shapes` is as in `torch.export`. Weights are a snapshot.
    """
    return import_model(source, args, kwargs, dynamic_shapes)[0]


def import_model(
    source: Source, args: Any = None, kwargs: Mapping[str, Any] | None = None, dynamic_shapes: Any = None
) -> tuple[Module, Rebuilders]:
    """The module, and what rebuilds the classes in its result."""
    if isinstance(source, ExportedProgram):
        if dynamic_shapes is not None:
            raise SuppleValueError("an ExportedProgram has its shapes already: pass dynamic_shapes to torch.export")
        return _import_program(source, _recorded_arguments(source))
    if not callable(source):
        raise SuppleTypeError(f"expected an nn.Module, a function or an ExportedProgram, got {type(source).__name__}")
    if args is None and kwargs is None:
        raise SuppleTypeError("a PyTorch model needs example arguments, as in supple.compile(model, (x,))")
    if not isinstance(kwargs, Mapping | None):
        raise SuppleTypeError(f"kwargs must be a dict of example arguments, not {type(kwargs).__name__}")
    args = () if args is None else tuple(args) if isinstance(args, tuple | list) else (args,)
    model = source if isinstance(source, torch.nn.Module) else _as_module(source)
    try:
        arguments = arguments_of(_signature(model.forward), len(args), list(kwargs or ()))
    except TypeError as error:
        raise SuppleTypeError(f"the example arguments do not fit the model: {error}") from None
    return _import_program(_export(model, args, dict(kwargs or {}), dynamic_shapes), arguments)


def export_program(model: Callable[..., Any], args: Any, kwargs: Any) -> ExportedProgram:
    """The graph that `import_model` starts from, with static shapes and with the user's lines."""
    return _export(model if isinstance(model, torch.nn.Module) else _as_module(model), args, kwargs, None)


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # a built-in function
        return inspect.signature(lambda *args, **kwargs: None)


def _as_module(function: Callable[..., Any]) -> torch.nn.Module:
    """A module that calls `function`, and shows its signature to `dynamic_shapes`."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    forward.__signature__ = _signature(function)  # type: ignore[attr-defined]
    module = torch.nn.Module()
    module.forward = forward
    return module


def _export(model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> ExportedProgram:
    seen: set[int] = set()

    def distinct(x: Any) -> Any:
        if isinstance(x, np.ndarray | Tensor):
            return torch.tensor(np.array(x))
        # One tensor given twice would be traced as one input, and the other would be ignored.
        if isinstance(x, torch.Tensor):
            x = x.clone() if id(x) in seen else x
            seen.add(id(x))
        return x

    try:
        args, kwargs = tree_map(distinct, (args, kwargs))
        packing = model.register_forward_hook(lambda module, args, result: pack_objects(result))
        with packing, torch.no_grad(), recording_lines():
            return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    except SuppleError:
        raise
    except Exception as error:
        cause = str(error).partition("\n\nThe error above occurred when calling torch.export")[0].strip()
        kind = SuppleTypeError if isinstance(error, TypeError) else SuppleValueError
        raise kind(f"torch.export cannot trace the model: {type(error).__name__}: {cause}") from error
    finally:  # PyTorch would keep the whole graph alive through this table, until the next export
        getattr(proxy_tensor, "_FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT", {}).clear()


def _recorded_arguments(program: ExportedProgram) -> list[Argument]:
    positional, keywords = program.call_spec.in_spec.children()
    signature = program.module_call_graph[0].signature
    names = [name for name in (signature and signature.forward_arg_names) or () if name not in keywords.context]
    count = positional.num_children
    arguments = [
        Argument(names[place] if place < len(names) else f"args_{place}", "either", place) for place in range(count)
    ]
    return arguments + [Argument(name, "keyword", count + place) for place, name in enumerate(keywords.context)]


def _functional(program: ExportedProgram) -> ExportedProgram:
    """The program with no visible writes and with explicit casts."""
    graphs = [part.graph for part in program.graph_module.modules() if isinstance(part, GraphModule)]
    autocast = torch.ops.higher_order.wrap_with_autocast
    casts = any(node.args[2] for graph in graphs for node in graph.find_nodes(op="call_function", target=autocast))
    if casts or torch.is_autocast_enabled("cpu") or needs_functionalising(program.graph_module):
        try:
            program = program.run_decompositions({})
        except RuntimeError as error:
            raise UnsupportedError(f"PyTorch cannot remove the model's in-place operations: {error}") from error
    written = [spec.target for spec in program.graph_signature.output_specs if "MUTATION" in spec.kind.name]
    if written:
        raise UnsupportedError(
            f"the model writes to {', '.join(map(str, written))}, but an executable changes neither its weights nor "
            f"its arguments. Call model.eval() if it is in training mode, or use {_USE_BACKEND}"
        )
    return program


def _import_program(exported: ExportedProgram, arguments: Sequence[Argument]) -> tuple[Module, Rebuilders]:
    program = _functional(exported)
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
    given = [node for node in placeholders if specs[node].kind == InputKind.USER_INPUT]
    fixed = [baked(spec.value) if isinstance(spec := specs[node].arg, ConstantArgument) else None for node in given]
    positional, keywords = program.call_spec.in_spec.children()
    inputs, parameters = describe_inputs(arguments, [*positional.children(), *keywords.children()], fixed)
    for place, name in parameters:
        example = example_of(given[place])
        if reason := obstacle(example) if isinstance(example, (torch.Tensor, *SYMBOLIC)) else "objects as arguments":
            raise UnsupportedError(f"{name}: Supple does not support {reason}")

    tracer = Tracer.of(program.graph)
    described = [Input(name, example_of(given[place])) for place, name in parameters]
    builder = FunctionBuilder(tracer, described, ranges.size_names(tracer))
    values = _weights(program) | {given[place]: x for (place, _), x in zip(parameters, builder.values, strict=True)}
    attrs = ranges.bounds(builder, program)
    with ranges.checking_guards(builder):
        results = builder.importer.call(program.graph_module, [values.get(n, example_of(n)) for n in placeholders])
        if builder.importer.unsupported:
            raise refusal(builder.importer.unsupported, f"{_USE_BACKEND} runs these in PyTorch, and compiles the rest.")
        check_results(program.graph)
        kinds = [spec.kind for spec in program.graph_signature.output_specs]
        leaves, flat = _flat_results(
            [x for x, kind in zip(results, kinds, strict=True) if kind == OutputKind.USER_OUTPUT]
        )
        fields = builder.results(flat, [None] * len(flat))
    outputs, rebuilders = describe_outputs(program.call_spec.out_spec, iter(leaves))
    result = fields[0] if outputs[0] == "value" else Tuple(tuple(fields))
    return Module({"main": builder.finish(result, {"inputs": inputs, "outputs": outputs, **attrs})}), rebuilders


def _weights(program: ExportedProgram) -> dict[torch.fx.Node, Any]:
    """A snapshot of each parameter, buffer and constant that the graph reads. Tied weights share one."""
    held = {**program.state_dict, **program.constants}
    snapshots: dict[tuple[Any, ...], Constant] = {}
    weights = {}
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True):
        x = held.get(spec.target or "")
        if node.users and isinstance(x, torch.Tensor) and not obstacle(x, as_pairs=True):
            key = (x.data_ptr(), x.dtype, x.shape, x.stride(), x.is_neg(), x.is_conj())
            weights[node] = snapshots[key] = snapshots.get(key) or constant(x, snapshot=True)
    return weights


def _flat_results(results: Sequence[Any]) -> tuple[list[Node], list[Any]]:
    """A node for each leaf of the model's result, and the values that the function has to return for them."""
    leaves: list[Node] = []
    flat: list[Any] = []
    for result in results:
        if isinstance(result, (Expr, *SYMBOLIC)):
            leaves.append(("value", len(flat)))
            flat.append(result)
        else:
            leaves.append(("constant", result))
    return leaves, flat
