"""Gives names to the sizes of operands that have none, by a `MatchCast`."""

from __future__ import annotations

from dataclasses import replace

from supple import arith
from supple.arith import Symbol
from supple.errors import SuppleTypeError
from supple.ir.builder import Bindings
from supple.ir.expr import Call, Expr, MatchCast, Tuple
from supple.ir.module import Module
from supple.ir.types import TensorType, TupleType, Type, dims_of
from supple.ir.walk import all_bindings
from supple.nodes import Names, lazy
from supple.ops.define import fields_of


def tensor_operands(value: Expr) -> list[Expr]:
    """The tensors among the operands of a call, in the order in which its kernel takes them."""
    if isinstance(value, Call):
        return [tensor for arg in value.args for tensor in tensor_operands(arg)]
    if isinstance(value.type, TupleType):
        return [tensor for field in fields_of(value) for tensor in tensor_operands(field)]
    return [value] if isinstance(value.type, TensorType) else []


class SizeNames:
    """Those that it gives out occur nowhere in the module."""

    def __init__(self, module: Module) -> None:
        self._module = module

    @lazy
    def _names(self) -> Names:
        types: list[Type] = []
        for function in self._module.graph_functions.values():
            types += [param.type for param in function.params]
            types += [binding.var.type for binding in all_bindings(function.body)]
        return Names(symbol.name for symbol in arith.symbols_of(dim for x in types for dim in dims_of(x)))

    def fresh(self) -> str:
        return self._names.fresh("size")

    def sized_call(self, call: Call, out: Bindings) -> Call:
        if all(x.type.nbytes is not None for x in tensor_operands(call)):  # type: ignore[union-attr]
            return call
        pairs = zip(call.op.operands, call.args, strict=True)
        return call.op.make({**call.attrs, **{name: self.sized(arg, out, call.op.name) for name, arg in pairs}})

    def sized(self, value: Expr, out: Bindings, reader: str) -> Expr:
        type_ = value.type
        if isinstance(type_, TupleType):
            return Tuple(tuple(self.sized(field, out, reader) for field in fields_of(value)))
        if not isinstance(type_, TensorType) or type_.nbytes is not None:
            return value
        if type_.ndim is None or type_.dtype is None:
            raise SuppleTypeError(
                f"{reader}: an operand's dtype and rank must be known to compile it, but its type is {type_}; "
                "state them with R.match_cast"
            )
        return out.emit(MatchCast(value, replace(type_, shape=tuple(Symbol(self.fresh()) for _ in range(type_.ndim)))))
