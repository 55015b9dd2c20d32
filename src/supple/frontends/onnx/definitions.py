"""Finds what each operator of a model means, and reports all that mean nothing to Supple at once.

An operator is a function of the model, or has a converter, or else has a function body in the standard.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import TypeAlias

import onnx
from onnx import FunctionProto, NodeProto, TypeProto, helper
from onnx.defs import OpSchema

from supple.errors import SuppleValueError, UnsupportedError
from supple.frontends.onnx import microsoft, ml, operators  # noqa: F401 (imported for the converters they register)
from supple.frontends.onnx.convert import CONVERTERS, EXTENSIONS, NEWEST_OPSET, Converter, Node
from supple.frontends.onnx.packing import is_sequence
from supple.frontends.onnx.tensors import CODES
from supple.frontends.registry import UserRule, user_rule
from supple.ir.expr import Expr
from supple.ir.types import TensorType

Opsets: TypeAlias = Mapping[str, int]
_FunctionKey: TypeAlias = tuple[str, str, str]

_OLDEST_OPSET = 7  # before it, operators broadcast by other rules
_MOST_NODES = 1 << 22  # after functions are inlined, since a few that each call the next twice make any number


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(entries: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in entries}


def schema_of(node: NodeProto, opsets: Opsets) -> OpSchema | None:
    domain = _domain(node.domain)
    if not isinstance(node.op_type, str) or not isinstance(domain, str) or not 0 < opsets.get(domain, 0) < 1 << 31:
        return None
    try:
        return onnx.defs.get_schema(node.op_type, opsets[domain], domain)
    except onnx.defs.SchemaError:
        return None


def name_of(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if _domain(node.domain) else node.op_type


def _rule_of(node: NodeProto) -> UserRule | None:
    """A name without a domain stands for the operator of any."""
    return user_rule(str(name_of(node)), str(node.op_type))


def _by_rule(rule: UserRule, node: Node, /, *inputs: Expr | None, **attributes: object) -> Sequence[Expr]:
    return rule.results(lambda value: node.scope.bindings.emit(node.scope.fold(value)), inputs, attributes)


def converter_of(node: NodeProto, schema: OpSchema | None) -> Converter | None:
    if rule := _rule_of(node):
        return partial(_by_rule, rule)
    if schema is None:
        return EXTENSIONS.get(name_of(node))
    version, versions = schema.since_version, CONVERTERS.get(name_of(node), {})
    oldest = version if schema.domain else max(version, _OLDEST_OPSET)
    is_current = onnx.defs.get_schema(schema.name, oldest, schema.domain).since_version == version <= NEWEST_OPSET
    return versions.get(max((since for since in versions if since <= version), default=0)) if is_current else None


def has_body(schema: OpSchema | None) -> bool:
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))  # type: ignore[attr-defined]


def standard_body(schema: OpSchema, node: NodeProto, inputs: Sequence[Expr | None]) -> FunctionProto:
    """The standard's function for a node, whose attributes refer to no others."""

    def type_of(x: Expr | None) -> TypeProto:
        if x is not None and is_sequence(x):  # whose items no function body asks about
            return helper.make_sequence_type_proto(helper.make_tensor_type_proto(onnx.TensorProto.UNDEFINED, None))
        if x is None or not isinstance(x.type, TensorType) or x.type.dtype is None or x.type.shape is None:
            return TypeProto()
        sizes = [size if isinstance(size, int) else None for size in x.type.shape]
        return helper.make_tensor_type_proto(CODES[x.type.dtype], sizes)

    if versions := schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        types = [type_of(x).SerializeToString() for x in inputs]
        build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
        text = build(min(versions), node.SerializeToString(), types)
    else:
        text = schema.get_function_with_opset_version(min(schema.function_opset_versions))  # type: ignore[attr-defined]
    if not text:
        raise UnsupportedError(f"the standard gives no definition of {schema.name} for these inputs and attributes")
    body = FunctionProto()
    body.ParseFromString(text)
    return body


def _all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _all_nodes(attribute.g.node)


def _key(node: NodeProto) -> _FunctionKey:
    return node.domain, node.op_type, node.overload


class Definitions:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._functions = {
            (function.domain, function.name, function.overload): function for function in model.functions
        }

    def function_of(self, node: NodeProto) -> FunctionProto | None:
        return None if _rule_of(node) else self._functions.get(_key(node))

    def _called(self) -> list[FunctionProto]:
        """The functions that the graph reaches. Refuses them if inlining would not end."""
        main: _FunctionKey = ("", "", "the graph")
        bodies, pending = {main: list(_all_nodes(self._model.graph.node))}, [main]
        callees: dict[_FunctionKey, list[_FunctionKey]] = {}
        for caller in pending:
            callees[caller] = [_key(node) for node in bodies[caller] if self.function_of(node)]
            for key in dict.fromkeys(key for key in callees[caller] if key not in bodies):
                bodies[key] = list(_all_nodes(self._functions[key].node))
                pending.append(key)
        counts: dict[_FunctionKey, int] = {}
        try:
            for key in TopologicalSorter(callees).static_order():
                counts[key] = len(bodies[key]) + sum(counts[callee] for callee in callees[key])
        except CycleError as error:
            raise SuppleValueError(f"the function {error.args[1][0][1]!r} calls itself, which ONNX forbids") from None
        if counts[main] > _MOST_NODES:
            raise SuppleValueError(f"with its functions inlined, the model is past the limit of {_MOST_NODES:,} nodes")
        return [self._functions[key] for key in pending[1:]]

    def require_support(self) -> None:
        outer = opsets_of(self._model.opset_import)
        bodies = [(self._model.graph.node, outer)]
        bodies += [(function.node, outer | opsets_of(function.opset_import)) for function in self._called()]
        missing: Counter[str] = Counter()
        for nodes, opsets in bodies:
            for node in _all_nodes(nodes):
                schema = schema_of(node, opsets)
                if self.function_of(node) is None and not (converter_of(node, schema) or has_body(schema)):
                    name = ascii(name_of(node))[1:-1]
                    missing[name + f" of opset {opsets.get(_domain(node.domain))}" * (name in CONVERTERS)] += 1
        if missing:
            listed = ", ".join(name + f" ({count} nodes)" * (count > 1) for name, count in missing.items())
            raise UnsupportedError(f"Supple does not support the ONNX operator{'s' * (len(missing) > 1)} {listed}")
