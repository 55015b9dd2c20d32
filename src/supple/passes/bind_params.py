"""Makes parameters and symbolic sizes of a module's public functions into constants."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from supple import arith
from supple.arith import Dim, Sym, Symbol
from supple.errors import SuppleError, SuppleTypeError, SuppleValueError
from supple.ir.expr import (
    Binding,
    Block,
    Call,
    Constant,
    Expr,
    Function,
    Global,
    If,
    Invoke,
    MatchCast,
    PrimValue,
    ShapeValue,
    Tuple,
    Var,
    as_expr,
)
from supple.ir.module import Module
from supple.ir.relations import match_symbols, require_compatible, symbols_in
from supple.ir.types import PrimType, ShapeType, TensorType, TupleType, Type, substitute_type
from supple.ir.verify import verify
from supple.ir.walk import leaves, operands, with_blocks, with_operands
from supple.nodes import Attrs
from supple.passes.size_bounds import Bounds
from supple.runtime.layouts import from_dlpack
from supple.runtime.structure import parameter_names, without_parameters


def named_parameters(function: Function) -> dict[str, Var]:
    """By the names that a call from Python gives them."""
    names = parameter_names(function.attrs.get("inputs"), [param.name for param in function.params])
    return dict(zip(names, function.params, strict=True))


def bind_params(module: Module, /, **values: Any) -> Module:
    """The module in which each named parameter or size has a value, in every public function that takes it.

    A parameter is no longer passed, and an array is copied now. It also fixes the sizes that it shows.
    """
    if not isinstance(module, Module):
        raise SuppleTypeError(f"bind_params takes a supple.Module, not a {type(module).__name__}")
    public = {name: function for name, function in module.graph_functions.items() if not function.private}
    known = {name: {**_sizes(function), **named_parameters(function)} for name, function in public.items()}
    if unknown := [key for key in values if not any(key in names for names in known.values())]:
        listed = ", ".join(dict.fromkeys(key for names in known.values() for key in names))
        raise SuppleValueError(f"no function has a parameter or a size {unknown[0]!r}; they have {listed:.400}")
    called = {x.name for function in module.graph_functions.values() for x in leaves(function) if isinstance(x, Global)}
    bound = {}
    for name, function in public.items():
        if own := {key: value for key, value in values.items() if key in known[name]}:
            if name in called:
                raise SuppleValueError(f"cannot bind {', '.join(own)} in {name}, which the module itself calls")
            bound[name] = _bound(function, own)
    verify(result := module.with_functions(bound))
    return result


def _sizes(function: Function) -> dict[str, Symbol]:
    return {symbol.name: symbol for symbol in symbols_in(param.type for param in function.params)}


def _constant(name: str, value: Any, type_: Type) -> Expr:
    if isinstance(type_, TupleType) and isinstance(value, tuple | list) and len(value) == len(type_.fields):
        return Tuple(tuple(_constant(name, *pair) for pair in zip(value, type_.fields, strict=True)))
    if isinstance(type_, ShapeType) and isinstance(value, tuple | list):
        return ShapeValue(tuple(_size(name, size) for size in value))
    if isinstance(type_, TensorType):
        if isinstance(value, int | float | np.generic):
            return replace(Constant.snapshot(value, type_.dtype), vdevice=type_.vdevice)
        if not hasattr(value, "__dlpack__"):
            raise SuppleTypeError(f"{name} is a {type_}, and takes an array, not a {type(value).__name__}")
        array = (
            value if isinstance(value, np.ndarray) else from_dlpack(getattr(value, "detach", lambda: value)()).numpy()
        )
        return replace(Constant.snapshot(array), vdevice=type_.vdevice)
    return as_expr(value)


def _size(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 0:
        raise SuppleValueError(f"{name} takes sizes, which are integers from 0 up, not {value!r}")
    return int(value)


def _bound(function: Function, values: Mapping[str, Any]) -> Function:
    params, symbols = named_parameters(function), _sizes(function)
    constants = {params[key]: _constant(key, value, params[key].type) for key, value in values.items() if key in params}
    sizes = match_symbols([param.type for param in constants], [value.type for value in constants.values()])
    sizes |= {symbols[key]: _size(key, value) for key, value in values.items() if key not in params}
    for key, param in params.items():
        if param in constants and not (isinstance(param.type, PrimType) and param.type.value is None):
            require_compatible(constants[param].type, substitute_type(param.type, sizes), key)
    bounds, attrs = Bounds().inside(function), dict(function.attrs)
    for symbol, size in sizes.items():
        lowest, highest = bounds.lower.get(symbol.name, 0), bounds.upper.get(symbol.name, size)
        if arith.prove_lt(size, lowest) or arith.prove_lt(highest, size):
            raise SuppleValueError(f"{symbol.name} = {size} is outside the bounds that the function states for it")
    for side in ("tir_var_lower_bound", "tir_var_upper_bound"):
        if side in attrs:
            attrs[side] = {key: bound for key, bound in attrs[side].items() if symbols.get(key) not in sizes}
    if "inputs" in attrs:
        attrs["inputs"] = without_parameters(
            attrs["inputs"], [at for at, x in enumerate(function.params) if x in constants]
        )
    rest = replace(function, params=tuple(x for x in function.params if x not in constants), attrs=Attrs(attrs))
    result = _Substitution(constants, sizes).value(rest)
    assert isinstance(result, Function)
    return result


class _Substitution:
    def __init__(self, constants: Mapping[Var, Expr], sizes: Mapping[Symbol, Dim]) -> None:
        self._vars, self._sizes = dict(constants), sizes

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._attribute, value))
        if isinstance(value, Type):
            return substitute_type(value, self._sizes)
        return arith.substitute(value, self._sizes) if isinstance(value, Sym) else value

    def _var(self, var: Var) -> Var:
        self._vars[var] = new = Var(var.name, self._attribute(var.type))
        return new

    def _binding(self, binding: Binding) -> Binding:
        try:
            var = self._var(binding.var)  # first, since a closure may call itself
            value = self.value(binding.value)
            if isinstance(value, Function):
                return replace(binding, var=var, value=value)
            require_compatible(value.type, var.type, var.name)
        except SuppleError as error:
            raise error.at(binding.location) from None
        return replace(binding, var=var, value=value)

    def _block(self, block: Block) -> Block:
        bindings = tuple(map(self._binding, block.bindings))
        return Block(bindings, self.value(block.result))

    def value(self, value: Expr) -> Expr:
        match value:
            case Var():
                return self._vars[value]
            case ShapeValue(shape):
                return ShapeValue(self._attribute(shape))
            case PrimValue(number):
                return PrimValue(self._attribute(number))
            case Call(op, args, attrs):
                given = {name: self._attribute(attribute) for name, attribute in attrs.items()}
                return op.make(given | dict(zip(op.operands, map(self.value, args), strict=True)))
            case Function(params, _, result):
                value = replace(value, params=tuple(map(self._var, params)), result_type=self._attribute(result))
            case Invoke() | MatchCast() | If():
                value = replace(value, type=self._attribute(value.type))
        return with_blocks(with_operands(value, tuple(map(self.value, operands(value)))), self._block)
