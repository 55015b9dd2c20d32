"""Imports a model as the function "main", whose weights are constants and whose named dimensions are symbols."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

import onnx

from supple import ops
from supple.arith import Dim, Symbol
from supple.errors import SuppleValueError, UnsupportedError
from supple.frontends.onnx.branches import Values, and_then, settled
from supple.frontends.onnx.coded import Text, exported
from supple.frontends.onnx.definitions import Definitions, opsets_of
from supple.frontends.onnx.files import ExternalData, opened
from supple.frontends.onnx.graph import Frame, Importer
from supple.frontends.onnx.inputs import Input, Shapes, Size, declared_inputs, expected, with_shapes
from supple.frontends.onnx.packing import Packed
from supple.frontends.onnx.scope import Scope, identifier
from supple.frontends.onnx.tensors import dtype_for
from supple.ir.expr import Binding, Function, Tuple, Var
from supple.ir.limits import user_errors
from supple.ir.module import Module
from supple.ir.tracing import with_kernels
from supple.ir.types import TensorType, forget_symbols
from supple.ir.walk import used_vars
from supple.nodes import Attrs
from supple.runtime.builtins import ENTROPY
from supple.runtime.structure import Node


def from_onnx(source: str | os.PathLike[str] | onnx.ModelProto, shapes: Shapes | None = None) -> Module:
    """The module of an ONNX file or `ModelProto`.

    Its function "main" takes the graph's inputs that have no initializer, by position or by name. It returns the one
    output, or a tuple of them. Weights are a snapshot. `shapes` gives inputs other sizes, each a number, a name or
    None. An input that it names is a parameter even if it has an initializer.
    """
    model, external = opened(source)
    with user_errors("the model"):
        declared = declared_inputs(model)
        return import_model(model, external, expected(declared, with_shapes(declared, shapes)))


def import_model(model: onnx.ModelProto, external: ExternalData, inputs: Sequence[Input]) -> Module:
    with user_errors("the model"):
        definitions = Definitions(model)
        definitions.require_support()
        importer = Importer("model" if external.model is None else external.model.name, definitions, external)
        return Module({"main": with_kernels(_main(model, importer, [x for x in inputs if not x.is_default]))})


def _main(model: onnx.ModelProto, importer: Importer, inputs: Sequence[Input]) -> Function:
    graph, scope, names = model.graph, Scope(), [x.name for x in inputs]
    if not graph.output:
        raise SuppleValueError("the model has no outputs")
    hints = [scope.names.fresh(identifier(name, "input")) for name in names]
    symbols: dict[str, Symbol] = {}
    params = tuple(Var(hint, _input_type(x, hint, scope, symbols)) for x, hint in zip(inputs, hints, strict=True))
    at_entry = set(scope.visible)
    values = {x.name: Text(param, None) if x.is_text else param for x, param in zip(inputs, params, strict=True)}
    results: list[Node] = []

    def returned(_: Scope, outputs: Values) -> Values:
        if any(isinstance(x, Packed) for x in outputs):
            raise UnsupportedError("an output is a sequence whose length is known only at run time")
        pairs = [exported(x, position) for position, x in enumerate(outputs) if x is not None]
        if results and results != [node for _, node in pairs]:
            raise UnsupportedError("the kind of an output depends on a condition")
        results[:] = [node for _, node in pairs]
        return [tensor for tensor, _ in pairs]

    outcome = importer.graph(graph, Frame(opsets_of(model.opset_import)), scope, values)
    outputs = settled(scope, and_then(scope, outcome, returned))
    body = scope.finish(outputs[0] if len(outputs) == 1 else Tuple(tuple(outputs)))
    attrs = _structure(inputs, hints, results)
    main = Function(params, body, forget_symbols(body.result.type, at_entry.__contains__), attrs=attrs)
    if scope.entropy not in used_vars(main):
        return main
    draw = Binding(scope.entropy, ops.call_packed(ENTROPY, sinfo_args=scope.entropy.type))
    return replace(main, body=replace(body, bindings=(draw, *body.bindings)), pure=False)


def _structure(inputs: Sequence[Input], hints: Sequence[str], results: Sequence[Node]) -> Attrs:
    """How Python's arguments and results differ from those of the function, if they do."""
    attrs: dict[str, object] = {}
    if any(x.is_text or x.name != hint for x, hint in zip(inputs, hints, strict=True)):
        nodes = [("text", ("value", at)) if x.is_text else ("value", at) for at, x in enumerate(inputs)]
        attrs["inputs"] = tuple((x.name, "either", node, False) for x, node in zip(inputs, nodes, strict=True))
    if any(node[0] != "value" for node in results):
        attrs["outputs"] = results[0] if len(results) == 1 else ("tuple", tuple(results))
    return Attrs(attrs)


def _input_type(x: Input, hint: str, scope: Scope, symbols: dict[str, Symbol]) -> TensorType:
    """`symbols` has the dimensions that have been named so far, and gains those of this input."""
    if x.sizes is None:
        raise UnsupportedError(f"the input {x.name!r} has no shape: state at least its rank, with `shapes`")

    dtype = "int64" if x.is_text else dtype_for(x.element_type)

    def dim(axis: int, size: Size) -> Dim:
        if not isinstance(size, str):
            return scope.symbol(f"{hint}_size{axis}") if size is None else size
        if size not in symbols:
            symbols[size] = scope.symbol(identifier(size, "size"))
        return symbols[size]

    return TensorType(tuple(dim(axis, size) for axis, size in enumerate(x.sizes)), dtype)
