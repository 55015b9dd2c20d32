"""Operators, as the graph sees them: a signature, a type rule, and what passes need to know."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from supple.conditions import TRACER
from supple.errors import SuppleError, SuppleTypeError
from supple.ir.expr import OPERATORS, Call, Expr, GetItem, NoneValue, ShapeValue, Tuple, as_expr
from supple.ir.types import PrimType, ShapeType, TupleType, Type
from supple.kernel.proxies import TensorProxy, call_on_nodes, wrap
from supple.kernel.tensor import Tensor
from supple.nodes import Attrs, lazy

Respelling: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """Calling it on graph values gives a `Call`. On the tensors of a definition, it runs its own definition."""

    name: str
    signature: inspect.Signature
    operands: tuple[str, ...]  # the parameters that take graph values; the others are attributes
    infer: Callable[[Mapping[str, Any]], Type]  # from the arguments, by name
    define: Callable[..., Any] | None = None  # over `kernel.tensor.Tensor`s; legalisation makes a kernel of it
    expand: Callable[..., Any] | None = None  # over graph values; see `ops.composites`
    lower: Callable[[Call], Expr] | None = None  # what it becomes once memory is planned
    pure: bool = True
    keep: bool = False  # a call stays although its result is unused, because it may raise
    reshapes: bool = False  # the result holds the bytes of the first operand, in order
    adapt: Callable[[dict[str, Expr]], dict[str, Expr]] | None = None  # brings the operands into the form it takes
    internal: bool = False  # only passes use it, so it prints and parses but is no part of the public `R`
    respell: Respelling | None = None  # from the keywords that TVM prints to those of the signature

    def __post_init__(self) -> None:
        assert self.name not in OPERATORS, f"{self.name} is defined twice"
        OPERATORS[self.name] = self

    def __repr__(self) -> str:
        return f"R.{self.name}"

    @lazy
    def attributes(self) -> tuple[str, ...]:
        return tuple(name for name in self.signature.parameters if name not in self.operands)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kwargs = self.respell(kwargs) if self.respell else kwargs
        if self.define and (tensor := _first_tensor((*args, *kwargs.values()))) is not None:
            if isinstance(tensor, TensorProxy):
                return wrap(call_on_nodes(self.define, *args, **kwargs))
            return self.define(*args, **kwargs)
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise SuppleTypeError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        omitted = (name for name, value in bound.arguments.items() if _is_void(self.signature.parameters[name], value))
        call = self.make(bound.arguments | dict.fromkeys(omitted))
        # No result may come to read such a call, so it cannot wait for that.
        return tracer.emit(call) if (self.keep or not self.pure) and (tracer := TRACER.get()) else call

    def make(self, arguments: Mapping[str, Any]) -> Call:
        """The call with a value for every parameter, by name. That of a `*args` parameter is a tuple."""
        try:
            args = {name: as_expr(arguments[name]) for name in self.operands}
            if not self.define:
                args = {name: _canonical_operand(name, value) for name, value in args.items()}
            if self.adapt:
                args = self.adapt(args)
            attrs = Attrs({name: _as_attribute(name, arguments[name]) for name in self.attributes})
            return Call(self, tuple(args.values()), attrs, self.infer({**args, **attrs}))
        except SuppleError as error:
            error.args = (f"{self.name}: {error.args[0]}",)
            raise


def _first_tensor(values: tuple[Any, ...] | list[Any]) -> Tensor | TensorProxy | None:
    for value in values:
        found = _first_tensor(value) if isinstance(value, tuple | list) else value
        if isinstance(found, Tensor | TensorProxy):
            return found
    return None


def _is_void(parameter: inspect.Parameter, value: Any) -> bool:
    """Whether an optional argument is left out in one of the ways that Relax prints."""
    match value:
        case str("void" | ""):
            return parameter.default is None and parameter.name.endswith("dtype")
        case NoneValue() | Tuple(()):
            return parameter.default is None
    return False


def _canonical_operand(name: str, value: Expr) -> Expr:
    """One form for each way to write a built-in's shape or arguments, so that passes meet only that one."""
    if name in ("shape", "size") and isinstance(value, Tuple):
        sizes = [field.type.value if isinstance(field.type, PrimType) else None for field in value.fields]
        if None in sizes:
            raise SuppleTypeError(f"{name} must be a list of integers that are known or have names, not {value.type}")
        return ShapeValue(tuple(size for size in sizes if size is not None))
    if name == "args" and not isinstance(value, Tuple):
        if isinstance(value.type, TupleType):
            return Tuple(tuple(GetItem(value, index) for index in range(len(value.type.fields))))
        return Tuple((value,))
    return value


def _as_attribute(name: str, value: Any) -> Any:
    match value:
        case [only] if name in ("sinfo_args", "out_sinfo") and isinstance(only, Type):
            return only
        case tuple() | list():
            return tuple(_as_attribute(name, item) for item in value)
        case Tuple(fields):
            return _as_attribute(name, fields)
        case np.generic():
            return value.item()
        case Expr(type=ShapeType(tuple(shape))):
            return shape
        case Expr():
            known = getattr(value, "value", None)
            known = getattr(value.type, "value", None) if known is None or isinstance(known, Expr) else known
            if known is None:
                raise SuppleTypeError(
                    f"{name} must be known when the program is built, not a {value.type}; name sizes with R.match_cast"
                )
            return known
    return value
