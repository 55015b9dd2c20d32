"""Imports graphs node by node. Functions are inlined, and a subgraph is imported where its converter calls it."""

from __future__ import annotations

import inspect
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, helper
from onnx.defs import OpSchema

from supple.errors import Location, SuppleError, UnsupportedError
from supple.frontends.onnx.branches import Fork, Outcome, Values, and_then
from supple.frontends.onnx.coded import decoded
from supple.frontends.onnx.convert import Converter, Node
from supple.frontends.onnx.definitions import (
    Definitions,
    Opsets,
    converter_of,
    has_body,
    name_of,
    opsets_of,
    schema_of,
    standard_body,
)
from supple.frontends.onnx.files import ExternalData, MalformedError
from supple.frontends.onnx.halves import Halves
from supple.frontends.onnx.scope import Scope
from supple.frontends.onnx.tensors import constant
from supple.ir.expr import Expr
from supple.ir.limits import user_errors
from supple.nodes import post_order

_signature = cache(inspect.signature)


@dataclass(frozen=True)
class Frame:
    """What names mean in a graph or a function's body. An optional input that was left out has the value None."""

    opsets: Opsets
    values: ChainMap[str, Expr | None] = field(default_factory=ChainMap)
    attributes: Mapping[str, _Attribute] = field(default_factory=dict)

    def read(self, name: str) -> Expr | None:
        if name and name not in self.values:
            raise MalformedError(f"the value {name!r} is not defined")
        return self.values[name] if name else None


@dataclass(frozen=True)
class _Attribute:
    """An attribute, and the frame that it was written in, which a subgraph sees."""

    proto: AttributeProto
    frame: Frame


def _reads(node: NodeProto) -> list[str]:
    """The names that a node reads, with those that its subgraphs take from around them."""
    names = list(node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH):
        own = {x.name for x in graph.input} | {x.name for x in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        read = [*(name for inner in graph.node for name in _reads(inner)), *(x.name for x in graph.output)]
        names += [name for name in read if name not in own]
    return names


def _needed(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[int]:
    """The positions of the nodes that `outputs` depend on, in order. Producers that come too late move forward."""
    producers = {name: at for at, node in enumerate(nodes) for name in node.output if name}

    def sources(names: Iterable[str]) -> list[int]:
        return [producers[name] for name in names if name in producers]

    reads = [sources(_reads(node)) for node in nodes]
    return list(post_order(sorted(post_order(sources(outputs), reads.__getitem__)), reads.__getitem__))


def _check_node(schema: OpSchema, inputs: Values, attributes: Mapping[str, _Attribute]) -> None:
    if len(inputs) > schema.max_input:
        raise MalformedError(f"{schema.name} takes at most {schema.max_input} inputs, but has {len(inputs)}")
    for at in range(max(len(inputs), schema.min_input)):
        formal = schema.inputs[min(at, len(schema.inputs) - 1)]
        # Opset 11 calls the scales and the region of Resize required, and exporters leave them out all the same.
        is_optional = formal.option == OpSchema.FormalParameterOption.Optional or (at and schema.name == "Resize")
        if not is_optional and (at >= len(inputs) or inputs[at] is None):
            raise MalformedError(f"{schema.name} lacks its input {formal.name}")
    formals = schema.attributes
    for name, attribute in attributes.items():
        if name not in formals:
            raise MalformedError(f"{schema.name} has no attribute {name!r}")
        kind = str(formals[name].type).rpartition(".")[2]
        if attribute.proto.type != AttributeProto.AttributeType.Value(kind):
            raise MalformedError(f"the attribute {name} of {schema.name} must be of type {kind}")
    for name in sorted(formals):
        if formals[name].required and name not in attributes:
            raise MalformedError(f"{schema.name} lacks its attribute {name}")


def _ties(schema: OpSchema | None, input_at: int, output_at: int) -> bool:
    """Whether an input and an output have to be of one type. The last formal one stands for any after it."""
    if schema is None:
        return True
    return schema.inputs[: input_at + 1][-1].type_str == schema.outputs[: output_at + 1][-1].type_str


@dataclass(frozen=True)
class Importer:
    """`file` is what errors call the model. Their line is the position of a node in its graph, counted from 1."""

    file: str
    definitions: Definitions
    external: ExternalData
    halves: Halves = field(default_factory=Halves)
    _constants: dict[int, tuple[TensorProto, Expr]] = field(default_factory=dict)

    def _constant(self, tensor: TensorProto) -> Expr:
        """One snapshot of each tensor, though its graph may be imported many times."""
        if id(tensor) not in self._constants:
            self._constants[id(tensor)] = tensor, constant(tensor, self.external)
        return self._constants[id(tensor)][1]

    def graph(self, graph: GraphProto, outer: Frame, scope: Scope, inputs: Mapping[str, Expr]) -> Outcome:
        if graph.sparse_initializer:
            raise UnsupportedError("Supple does not support sparse initializers")
        frame = replace(outer, values=outer.values.new_child())
        frame.values.update({tensor.name: self._constant(tensor) for tensor in graph.initializer} | dict(inputs))
        outputs, around = [output.name for output in graph.output], scope.bindings.location

        def finish(inner: Scope) -> Values:
            inner.bindings.location = around
            results = list(map(frame.read, outputs))
            if any(result is None for result in results):
                raise MalformedError(f"an output of the graph {graph.name!r} has no value")
            return results

        steps = [
            (node, Location(self.file, at + 1, node.op_type + f" {node.name!a}" * bool(node.name)))
            for at in _needed(graph.node, outputs)
            for node in [graph.node[at]]
        ]
        return self._nodes(steps, frame, scope, finish)

    def _subgraph(self, graph: GraphProto, outer: Frame, scope: Scope, inputs: Sequence[Expr] = ()) -> Outcome:
        initialized = {tensor.name for tensor in graph.initializer}
        names = [x.name for x in graph.input if len(inputs) == len(graph.input) or x.name not in initialized]
        if len(names) != len(inputs):
            raise MalformedError(f"the graph {graph.name!r} takes {len(names)} inputs, but is given {len(inputs)}")
        return self.graph(graph, outer, scope, dict(zip(names, inputs, strict=True)))

    def _nodes(
        self,
        steps: Sequence[tuple[NodeProto, Location | None]],
        frame: Frame,
        scope: Scope,
        finish: Callable[[Scope], Values],
    ) -> Outcome:
        """The sides of a fork share `frame`. They are imported in turn, and each gives a name its value first."""

        def resume(at: int, inner: Scope, results: Values) -> Outcome:
            self._assign(steps[at][0], frame, inner, results)
            return self._nodes(steps[at + 1 :], frame, inner, finish)

        for at, (node, location) in enumerate(steps):
            scope.bindings.location = location
            try:
                with user_errors(node.op_type):
                    outcome = self._node(node, frame, scope)
                    if isinstance(outcome, Fork):
                        return and_then(scope, outcome, partial(resume, at))
                    self._assign(node, frame, scope, outcome)
            except SuppleError as error:
                raise error.at(location) from None
        return finish(scope)

    def _assign(self, node: NodeProto, frame: Frame, scope: Scope, results: Values) -> None:
        for at, name in enumerate(node.output):
            result = results[at] if at < len(results) else None
            if name and result is None:
                raise MalformedError(f"{node.op_type} has no output {at}")
            if name and result is not None:
                frame.values[name] = self.halves.bind(scope, result)

    def _node(self, node: NodeProto, frame: Frame, scope: Scope) -> Outcome:
        inputs = list(map(frame.read, node.input))
        attributes = {
            x.name: frame.attributes[x.ref_attr_name] if x.ref_attr_name else _Attribute(x, frame)
            for x in node.attribute
            if not x.ref_attr_name or x.ref_attr_name in frame.attributes
        }
        if function := self.definitions.function_of(node):
            return self._inline(function, node, inputs, attributes, frame, scope)
        name, schema = name_of(node), schema_of(node, frame.opsets)
        converter = converter_of(node, schema)
        if not (converter or has_body(schema)):
            raise UnsupportedError(f"Supple does not support the ONNX operator {name}")
        if schema is not None:
            _check_node(schema, inputs, attributes)

        def build(operands: Values) -> Outcome:
            expand = partial(self._expand, schema, node, operands, attributes, frame, scope)
            if converter is None:
                return expand()
            context = Node(scope, schema.since_version if schema else 1, tuple(map(bool, node.output)), expand)
            outcome = self._convert(name, converter, context, operands, attributes)
            return outcome if isinstance(outcome, Fork) else outcome[: len(node.output)]

        operands, recoded = decoded(name, inputs)
        outcome = self.halves.run(scope, name, operands, partial(_ties, schema), build)
        return and_then(scope, outcome, lambda _, results: [x if x is None else recoded(x) for x in results])

    def _expand(
        self,
        schema: OpSchema | None,
        node: NodeProto,
        inputs: Values,
        attributes: dict[str, _Attribute],
        frame: Frame,
        scope: Scope,
    ) -> Outcome:
        assert schema is not None
        present = [name if x is not None else "" for name, x in zip(node.input, inputs, strict=True)]
        resolved = NodeProto(op_type=node.op_type, domain=node.domain, input=present, output=node.output)
        for name, attribute in attributes.items():
            resolved.attribute.append(attribute.proto)
            resolved.attribute[-1].name = name
        defaults = {
            name: _Attribute(x.default_value, frame) for name, x in schema.attributes.items() if x.default_value.type
        }
        return self._inline(standard_body(schema, resolved, inputs), node, inputs, defaults | attributes, frame, scope)

    def _convert(
        self, name: str, converter: Converter, node: Node, inputs: Values, attributes: dict[str, _Attribute]
    ) -> Outcome:
        parameters = _signature(converter).parameters
        passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if unknown := [key for key in attributes if key not in parameters and not passes_on]:
            raise UnsupportedError(f"Supple does not support {name} with the attribute {unknown[0]}")
        result = converter(node, *inputs, **{key: self._value(attribute) for key, attribute in attributes.items()})
        return [result] if isinstance(result, Expr) else result

    def _value(self, attribute: _Attribute) -> object:
        match attribute.proto.type:
            case AttributeProto.GRAPH:
                return partial(self._subgraph, attribute.proto.g, attribute.frame)
            case AttributeProto.TENSOR:
                return self._constant(attribute.proto.t)
            case AttributeProto.STRING:
                return attribute.proto.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.proto.strings]
        return helper.get_attribute_value(attribute.proto)

    def _inline(
        self,
        function: FunctionProto,
        node: NodeProto,
        inputs: Values,
        attributes: dict[str, _Attribute],
        caller: Frame,
        scope: Scope,
    ) -> Outcome:
        if len(inputs) > len(function.input):
            raise MalformedError(f"{function.name!r} takes {len(function.input)} inputs, but is given {len(inputs)}")
        given: dict[str, _Attribute] = {}
        frame = Frame({**caller.opsets, **opsets_of(function.opset_import)}, attributes=given)
        given |= {x.name: _Attribute(x, frame) for x in function.attribute_proto} | attributes
        frame.values.update(dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False)))
        outputs = [formal if actual else "" for formal, actual in zip(function.output, node.output, strict=False)]
        steps = [(function.node[at], scope.bindings.location) for at in _needed(function.node, outputs)]
        return self._nodes(steps, frame, scope, lambda _: list(map(frame.read, outputs)))
