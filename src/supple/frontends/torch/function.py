"""Makes a graph function around imported nodes: parameters that bind the symbols, and results that own their memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph

from supple import dtypes
from supple.arith import Dim, Symbol
from supple.errors import UnsupportedError
from supple.frontends.torch import aten, experts, gradients, grids, recurrent, rules, special  # noqa: F401 (tables)
from supple.frontends.torch.decompose import Tracer
from supple.frontends.torch.graphs import example_of
from supple.frontends.torch.importer import Importer
from supple.frontends.torch.scalars import Scalars, expression
from supple.frontends.torch.tensors import inverse, obstacle
from supple.ir.builder import Bindings
from supple.ir.expr import Block, Call, Expr, Function, GetItem, If, MatchCast, Var
from supple.ir.relations import symbols_in
from supple.ir.tracing import with_kernels
from supple.ir.types import PrimType, TensorType, forget_symbols
from supple.ir.walk import is_pure, replace_vars
from supple.nodes import Attrs, Names
from supple.ops.reshaping import copy, permute_dims


@dataclass(frozen=True)
class Input:
    """A traced tensor or scalar that becomes a parameter. A float or a bool is passed as a 0-d tensor."""

    name: str
    example: Any
    order: tuple[int, ...] | None = None
    """The parameter is the tensor with its axes in this order."""


class FunctionBuilder:
    def __init__(self, tracer: Tracer, inputs: Sequence[Input], size_names: Mapping[Any, str] | None = None) -> None:
        """`size_names` has the user's names for some of PyTorch's symbols."""
        names = Names()
        hints = [names.fresh(x.name) for x in inputs]
        self.importer = Importer(Scalars(Bindings(), names), tracer)
        self.sizes: dict[Any, Symbol] = {}
        """The variable that stands for each distinct symbolic size of the inputs."""
        self._size_names = size_names or {}
        self.params = [Var(hint, self._type(hint, x)) for hint, x in zip(hints, inputs, strict=True)]
        # Lone symbols first, so that `n + 1` is checked against `n` rather than solved for it.
        for size, symbol in sorted(self.sizes.items(), key=lambda item: not item[0].is_Symbol):
            if not self.importer.scalars.is_known(size):
                self.importer.scalars.learn(size, symbol)
        self.values = [self._value(param, x) for param, x in zip(self.params, inputs, strict=True)]

    def _size(self, size: int | torch.SymInt, hint: str) -> Dim:
        expr = expression(size)
        if not expr.free_symbols:
            return int(expr)
        if expr not in self.sizes:
            self.sizes[expr] = self.importer.scalars.new_symbol(self._size_names.get(expr, hint), size)
        return self.sizes[expr]

    def _type(self, name: str, x: Input) -> TensorType | PrimType:
        if isinstance(x.example, torch.SymInt):
            return PrimType("int64", self._size(x.example, f"{name}_value"))
        if not isinstance(x.example, torch.Tensor):
            return TensorType((), "float64" if isinstance(x.example, torch.SymFloat) else "bool")
        shape = [self._size(size, f"{name}_{axis}") for axis, size in enumerate(x.example.shape)]
        return TensorType(
            tuple(shape[axis] for axis in x.order or range(len(shape))), dtypes.canonical(x.example.dtype)
        )

    def _value(self, param: Var, x: Input) -> Any:
        if isinstance(x.example, torch.SymInt):
            return x.example
        return self.importer.adopt(_permuted(param, x.order and inverse(x.order)), x.example)

    def results(self, values: Sequence[Any], orders: Sequence[tuple[int, ...] | None]) -> list[Expr]:
        return owned(self.importer, values, orders)

    def finish(self, result: Expr, attrs: Mapping[str, Any] | None = None) -> Function:
        """The function, whose bindings make one dataflow block but for control flow and random draws."""
        items = self.importer.bindings.items
        bindings = (replace(b, dataflow=is_pure(b.value) and not isinstance(b.value, If | Function)) for b in items)
        visible = symbols_in(param.type for param in self.params)
        pure = all(is_pure(binding.value) for binding in items)
        result_type = forget_symbols(result.type, visible.__contains__)
        body = Block(tuple(bindings), result)
        return with_kernels(Function(tuple(self.params), body, result_type, pure, attrs=Attrs(attrs)))


def owned(importer: Importer, values: Sequence[Any], orders: Sequence[tuple[int, ...] | None]) -> list[Expr]:
    """Each value with its axes in the given order, and in memory that no other result, input or constant has."""
    bindings = importer.bindings
    results = [
        bindings.atom(_permuted(importer.operand(value), order)) for value, order in zip(values, orders, strict=True)
    ]
    definitions: dict[Expr, Expr] = {binding.var: binding.value for binding in bindings.items}
    taken: set[Expr | None] = {None}
    for at, result in enumerate(results):
        if isinstance(result.type, TensorType):
            owner = _owner(result, definitions)
            results[at] = bindings.emit(copy(result)) if owner in taken else result
            taken.add(owner)
    return results


def check_results(graph: Graph) -> None:
    """For a function that is called as it is, with nothing around it to convert its results."""
    if reason := obstacle(list(map(example_of, graph.output_node().all_input_nodes))):
        raise UnsupportedError(f"the model returns {reason}, which Supple does not support")


def with_constants(function: Function, constants: Mapping[int, Expr]) -> Function:
    """`function` without the parameters at these positions, whose values are built in."""
    bound = replace_vars(function, {function.params[position]: value for position, value in constants.items()})
    assert isinstance(bound, Function)
    return replace(bound, params=tuple(x for position, x in enumerate(function.params) if position not in constants))


def _permuted(x: Any, order: Sequence[int] | None) -> Any:
    return x if order is None or list(order) == sorted(order) else permute_dims(x, order)


def _owner(value: Expr, definitions: Mapping[Expr, Expr]) -> Expr | None:
    """The variable that an operator's result was first bound to. None for memory that may come from elsewhere."""
    while True:
        match definitions.get(value):
            case Call(op, (source, *_)) if op.reshapes:
                value = source
            case MatchCast(source):
                value = source
            case Call():
                return value
            case GetItem(source) if isinstance(definitions.get(source), Call):
                return value
            case _:
                return None
