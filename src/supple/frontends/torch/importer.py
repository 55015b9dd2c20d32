"""Translates the nodes of an FX graph of ATen calls into bindings.

A call goes to its converters, and then to a decomposition, whose trace is imported in the same way. Each result is made
to agree with what PyTorch traced: it is cast to the dtype, and a size that is not provably PyTorch's is checked at run
time. So a node's value always has the type of its example, and that is how symbols that depend on data get their
values. A call that nothing takes is recorded and gets a stand-in, so that one pass finds all of them.

Scalar arithmetic is not translated node by node. Such a node keeps its traced value, whose symbolic expression is
translated where a call uses it.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from supple import arith, dtypes
from supple.arith import Sym, Symbol
from supple.errors import SuppleError
from supple.frontends.registry import UserRule, user_rule
from supple.frontends.torch import assertions, control_flow, random
from supple.frontends.torch.complex_numbers import SAME_VALUE, complex_rule
from supple.frontends.torch.convert import IGNORED, Context, Declined, converters_of
from supple.frontends.torch.decompose import Rule, Tracer, is_traced, rule_for
from supple.frontends.torch.graphs import (
    ITEMS,
    example_of,
    is_size_arithmetic,
    is_view,
    live_nodes,
    operator_name,
    squeezed_sizes,
)
from supple.frontends.torch.locations import location_of
from supple.frontends.torch.mutation import functional_form, writes
from supple.frontends.torch.scalars import SYMBOLIC, Scalars, free_symbols
from supple.frontends.torch.tensors import constant, is_complex, obstacle, real_form
from supple.frontends.torch.unsupported import Unsupported
from supple.ir.builder import Bindings
from supple.ir.expr import Expr, MatchCast, Var
from supple.ir.types import TensorType, show_shape
from supple.ir.values import cast, shape_of
from supple.ops.define import fields_of
from supple.ops.reshaping import broadcast_to, reshape

aten = torch.ops.aten

_RETYPING = SAME_VALUE | {aten.view.dtype}

Values = dict[Node, Any]
"""For each node a graph value, a traced scalar, a subgraph, or a sequence of these."""


@dataclass(frozen=True)
class Importer:
    """Writes into one block of a function."""

    scalars: Scalars
    tracer: Tracer
    unsupported: list[Unsupported] = field(default_factory=list)
    root: Node | None = None
    """The node of the outermost graph that is being imported."""
    decomposing: tuple[OpOverload[..., Any], ...] = ()

    @property
    def bindings(self) -> Bindings:
        return self.scalars.bindings

    def nested(self) -> Importer:
        """The importer of a block inside this one."""
        bindings = Bindings(location=self.bindings.location)
        return replace(self, scalars=Scalars(bindings, self.scalars.names, dict(self.scalars.known)))

    def call(self, module: GraphModule, args: Sequence[Any], wanted: Sequence[bool] | None = None) -> list[Any]:
        """Imports a whole graph, and gives the leaves of its result. Those that are not `wanted` are None."""
        values: Values = dict(zip(module.graph.find_nodes(op="placeholder"), args, strict=True))
        results = tree_leaves(module.graph.output_node().args[0])
        if wanted is not None:
            results = [result if keep else None for result, keep in zip(results, wanted, strict=True)]
        nodes = live_nodes(module.graph, (result for result in results if isinstance(result, Node)))
        for node in nodes:
            if node.op == "placeholder":
                values[node] = self.adopt(values[node], example_of(node))
        self.run(module, [node for node in nodes if node.op != "placeholder"], values)
        return list(map_arg(results, values.__getitem__))

    def run(self, module: GraphModule, nodes: Sequence[Node], values: Values) -> None:
        """Imports nodes in order, and adds them to `values`, which holds their inputs."""
        live, outer = set(nodes), self.bindings.location
        for node in nodes:
            self.bindings.location = outer if self.decomposing else location_of(node) or outer
            importer = self if self.root else replace(self, root=node)
            try:
                values[node] = importer._node(module, node, values, live)
            except (Declined, SuppleError) as error:
                # PyTorch has accepted the call, so an operator that rejects it is one that lacks the case.
                reason = str(error) if isinstance(error, Declined) else f"these arguments ({error})"
                name = operator_name(node)
                if self.decomposing:
                    raise Declined(reason or f"a need for {name}") from error
                self.unsupported.append(Unsupported(self.root or node, name, reason, self.bindings.location))
                values[node] = self.stand_in(example_of(node))
        self.bindings.location = outer

    def _node(self, module: GraphModule, node: Node, values: Values, live: set[Node]) -> Any:
        op, example = node.target, example_of(node)
        if node.op == "get_attr":
            held = operator.attrgetter(str(op))(module)
            is_constant = isinstance(held, torch.Tensor) and not obstacle(held, as_pairs=True)
            return constant(held, snapshot=True) if is_constant else held
        if is_size_arithmetic(node):
            return example
        if op is operator.getitem:
            source = values[node.all_input_nodes[0]]
            return self.stand_in(example) if source is None else source[node.args[1]]
        examples = [example, *map(example_of, node.all_input_nodes)]
        if reason := obstacle(examples):
            if obstacle(examples, as_pairs=True):
                raise Declined(reason)
            if not control_flow.is_region(op):
                return self._complex(node, values, _used(node, live), reason)
        if isinstance(op, HigherOrderOperator):
            return control_flow.convert(self, op, map_arg(node.args, values.__getitem__), example)
        if not isinstance(op, OpOverload):
            raise Declined
        if op in ITEMS:
            return self._item(reshape(values[node.all_input_nodes[0]], ()), example)
        if op in assertions.CHECKS:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            return assertions.CHECKS[op](self.scalars, *args, **kwargs)
        for size in squeezed_sizes(node):
            if size.node.hint is None:  # other sizes are checked at entry
                message = f"the traced graph holds only where {self.scalars.describe(size)} != 1, since it is squeezed"
                self.scalars.require(size != 1, message)
        functional = functional_form(node) if writes(node) else op
        if functional is None:
            raise Declined("a write that other values can see")
        if random.is_draw(functional):
            drawn = random.draw(functional, node, lambda x: self.operand(values[x]), self.type_of(example))
            return self.bindings.emit(drawn, node.name)
        return self._operator(functional, node, values, _used(node, live))

    def _complex(self, node: Node, values: Values, used: tuple[bool, ...], reason: str) -> Any:
        op = node.target
        if op in SAME_VALUE:
            return self.adopt(values[node.all_input_nodes[0]], example_of(node))
        if not isinstance(op, OpOverload) or op in self.decomposing or not (rule := complex_rule(op)):
            raise Declined(reason)
        return self._decomposed(op, rule, node, node.args, values, used)

    def _item(self, value: Expr, example: Any) -> Any:
        scalars = self.scalars
        # After `torch._check(item == size)` PyTorch writes the size for the item everywhere, in that assertion too.
        if isinstance(example, torch.SymInt) and scalars.is_known(example):
            item, wanted = scalars.bind(value, Symbol(scalars.names.fresh("item"), None)), scalars.dim(example)
            scalars.check(item, "==", wanted, f"the model requires {item} == {wanted}")
        return self.adopt(value, example)

    def _operator(self, op: OpOverload[..., Any], node: Node, values: Values, used: tuple[bool, ...]) -> Any:
        example, args, kwargs = example_of(node), _on_storage(op, node, values), dict(node.kwargs)
        many = isinstance(example, tuple | list)
        failure: Exception = Declined()
        own = user_rule(op._name, op._schema.name)
        for converter in [partial(_by_rule, own)] if own else converters_of(op):
            try:
                positional, keywords, examples = self._arguments(op, args, kwargs, values)
                results = tuple(map(self._expected, example if many else [example]))
                new_size = partial(self.scalars.new_symbol, "size")
                call = Context(op, results, used, examples, self.bindings.emit, new_size, self.bindings.is_constant)
                result = converter(call, *positional, **keywords)
                return self._results(node, _fields(result) if many else [result], used)
            except (Declined, SuppleError) as error:
                failure = error
        rule = None if own else rule_for(op)
        if rule is None or op in self.decomposing:
            raise failure
        try:
            return self._decomposed(op, rule, node, args, values, used)
        except Declined:
            if str(failure):  # a converter's reason is closer to what the user wrote
                raise failure from None
            raise

    def _decomposed(
        self, op: OpOverload[..., Any], rule: Rule, node: Node, args: Sequence[Any], values: Values,
        used: tuple[bool, ...],
    ) -> Any:  # fmt: skip
        example, arguments = example_of(node), (args, dict(node.kwargs))
        if isinstance(example, tuple | list) and any(isinstance(x, tuple | list) for x in example):
            raise Declined("a list among its results")
        inputs = [x for x in tree_leaves(arguments) if is_traced(example_of(x) if isinstance(x, Node) else x)]
        graph = self.tracer.trace(rule, *map_arg(arguments, _resolved_example))
        inner = replace(self, decomposing=(*self.decomposing, op))
        return self._results(node, inner.call(graph, map_arg(inputs, values.__getitem__), used), used)

    def _arguments(
        self, op: OpOverload[..., Any], args: Sequence[Any], kwargs: dict[str, Any], values: Values
    ) -> tuple[list[Any], dict[str, Any], tuple[Any, ...]]:
        """The positional and keyword arguments of a converter, and the examples of the positional ones."""

        def convert(argument: Any, takes_tensors: bool) -> Any:
            if isinstance(argument, list | tuple):
                return [convert(item, takes_tensors) for item in argument]
            if isinstance(argument, torch.dtype):
                return dtypes.canonical(argument)
            value = self.operand(values[argument] if isinstance(argument, Node) else argument)
            if isinstance(value, Expr) and not takes_tensors:
                raise Declined("an option that is known only at run time")
            return value

        positional, keywords, examples = [], {}, []
        for position, parameter in enumerate(op._schema.arguments):
            if parameter.name in IGNORED:
                continue
            given = args[position] if position < len(args) else kwargs.get(parameter.name, _default(parameter))
            if (length := getattr(parameter, "N", None)) and not isinstance(given, list | tuple | None):
                given = [given] * length  # one number may stand for a list of a fixed length
            value = convert(given, any(word in str(parameter.type) for word in ("Tensor", "number")))
            if parameter.kwarg_only:
                keywords[parameter.name] = value
            else:
                positional.append(value)
                examples.append(map_arg(given, example_of))
        return positional, keywords, tuple(examples)

    def _results(self, node: Node, results: Sequence[Any], used: Sequence[bool]) -> Any:
        example = example_of(node)
        examples = example if isinstance(example, tuple | list) else [example]
        adopted = []
        for result, wanted, is_used in zip(results, examples, used, strict=True):
            if is_used and result is None and wanted is not None:
                raise Declined("a use of each of its results")
            adopted.append(self.adopt(result, wanted) if is_used else None)
        return adopted if examples is example else adopted[0]

    def operand(self, value: Any) -> Any:
        """A value as a converter takes it."""
        return self.scalars.value(value) if isinstance(value, SYMBOLIC) else value

    def _expected(self, example: Any) -> TensorType | None:
        if not isinstance(example, torch.Tensor):
            return None
        if all(map(self.scalars.is_known, example.shape)):
            return self.type_of(example)
        return TensorType(None, dtypes.canonical(example.dtype), ndim=example.ndim)

    def type_of(self, example: torch.Tensor) -> TensorType:
        """The type of a traced tensor, with a new symbol for each size that is not known yet."""
        scalars = self.scalars
        shape = (scalars.dim(size) if scalars.is_known(size) else scalars.new_symbol("size") for size in example.shape)
        return TensorType(tuple(shape), dtypes.canonical(example.dtype))

    def adopt(self, value: Any, example: Any) -> Any:
        """`value`, bound, with the type of `example`, whose unknown symbols it gives their values."""
        if isinstance(example, SYMBOLIC):
            if not self.scalars.is_known(example):
                self._adopt_scalar(self.operand(value), example)
            return example
        if not isinstance(example, torch.Tensor) or not isinstance(value, Expr):
            return value
        example = real_form(example)
        if isinstance(value.type, TensorType) and value.type.shape is None:
            value = MatchCast(value, self.type_of(example))
        value = self.bindings.atom(cast(value, dtypes.canonical(example.dtype)))
        found = shape_of(value)
        for size, traced in zip(found, example.shape, strict=False):
            if not self.scalars.is_known(traced):
                self.scalars.learn(traced, size)
        wanted = tuple(map(self.scalars.dim, example.shape))
        if found == wanted:
            return value
        message = f"the graph was traced for the shape {show_shape(wanted)}, but gets {show_shape(found)}"
        if len(found) != len(wanted) or any(map(arith.prove_ne, found, wanted)):
            raise Declined(f"a result of shape {show_shape(wanted)}")
        for size, traced_size in zip(found, wanted, strict=True):
            self.scalars.check(size, "==", traced_size, message)
        return self.bindings.atom(broadcast_to(value, wanted))

    def _adopt_scalar(self, value: Any, example: Any) -> None:
        if isinstance(value, Expr):
            value = self.bindings.atom(cast(value, "float64" if isinstance(example, torch.SymFloat) else "int64"))
        elif not isinstance(value, int | Sym):
            value = self.scalars.tensor(value, "float64")
        # PyTorch writes an unknown bool as `u == 1`.
        self.scalars.learn(free_symbols(example)[0] if isinstance(example, torch.SymBool) else example, value)

    def stand_in(self, example: Any) -> Any:
        """A value of the right type for an unsupported call. The function then serves only to list such calls."""
        if isinstance(example, tuple | list):
            return list(map(self.stand_in, example))
        if isinstance(example, SYMBOLIC):
            return self.adopt(Var("unsupported", TensorType((), "int64")), example)
        if not isinstance(example, torch.Tensor) or obstacle(example, as_pairs=True):
            return None
        return self.adopt(Var("unsupported", self.type_of(real_form(example))), example)


def _by_rule(rule: UserRule, call: Context, *args: Any, **kwargs: Any) -> Any:
    results = rule.results(call.emit, args, kwargs)
    if len(results) != len(call.results):
        raise Declined(f"{len(call.results)} results, where its rule gives {len(results)}")
    return results if len(call.op._schema.returns) > 1 or "List" in str(call.op._schema.returns[0].type) else results[0]


def _resolved_example(node: Node) -> Any:
    """A graph value holds the numbers themselves, where PyTorch may only mark a tensor as conjugated."""
    example = example_of(node)
    return example.resolve_conj() if is_complex(example) else example


def _used(node: Node, live: set[Node]) -> tuple[bool, ...]:
    example = example_of(node)
    if not isinstance(example, tuple | list):
        return (True,)
    if any(user.target is not operator.getitem for user in node.users):
        return (True,) * len(example)
    read = {user.args[1] for user in node.users if user in live}
    return tuple(index in read for index in range(len(example)))


def _fields(result: Any) -> Sequence[Any]:
    return fields_of(result) if isinstance(result, Expr) else list(result)


def _default(parameter: torch.Argument) -> Any:
    default = parameter.default_value if parameter.has_default_value() else None
    if isinstance(default, int) and "ScalarType" in str(parameter.real_type):
        return torch.int64  # the schemas give a dtype by its number, and have no other default
    return default


def _on_storage(op: OpOverload[..., Any], node: Node, available: Iterable[Node]) -> Sequence[Any]:
    """The positional arguments. `as_strided` may reach all of the storage behind a view, so it is given the base."""
    if op is not aten.as_strided.default:
        return node.args
    base, size, stride, *offset = node.args
    assert isinstance(base, Node)
    view = example_of(base)
    while is_view(base) and base.all_input_nodes[0] in available and base.target not in _RETYPING:
        base = base.all_input_nodes[0]
    return base, size, stride, view.storage_offset() if offset in ([], [None]) else offset[0]
