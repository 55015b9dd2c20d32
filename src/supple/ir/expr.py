"""Graph expressions and functions.

A function is a list of bindings in normal form: each binds one new `Var` to one expression, whose operands are atoms.
The atoms are variables, constants, literals, references to globals, and tuples of atoms. Outside a function,
expressions may nest; the builder flattens them. Every expression knows its `type`.

Nodes compare by identity, though in a user's code `==` is the operator: see `conditions`. A pass that rewrites a
binding keeps its `Var`, so the uses need no change. Symbols compare by name, and are bound by the first parameter or
`MatchCast` that mentions them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from supple import dtypes
from supple.arith import Dim, Sym
from supple.conditions import TRACER, called_by_user
from supple.errors import Location, SuppleIndexError, SuppleTypeError
from supple.ir.device import VDevice
from supple.ir.types import FuncType, ObjectType, PrimType, ShapeType, TensorType, TupleType, Type
from supple.kernel.proxies import ScalarProxy
from supple.nodes import NO_ATTRS, Attrs, lazy

if TYPE_CHECKING:
    from supple.ir.op import Op
    from supple.kernel.stmt import Kernel
    from supple.script.printer import Script

OPERATORS: dict[str, Op] = {}  # by name under `R`, such as "add" and "nn.relu"; importing `supple.ops` fills it


def _sign(name: str, reflected: bool = False) -> Any:
    def method(self: Expr, *other: Any) -> Any:
        return OPERATORS[name](*other, self) if reflected else OPERATORS[name](self, *other)

    return method


def _equality(name: str) -> Any:
    def method(self: Expr, other: Any) -> Any:
        builds = called_by_user() and other is not None and not isinstance(self.type, FuncType)
        return OPERATORS[name](self, other) if builds else NotImplemented  # on which Python compares identities

    return method


class _OfTensor:
    """A part of a tensor's type, as an attribute of the value."""

    def __set_name__(self, owner: object, name: str) -> None:
        self._name = name

    def __get__(self, value: Expr | None, owner: object) -> Any:
        if value is None or not isinstance(value.type, TensorType):
            raise AttributeError(f"only a tensor has a {self._name}")
        return getattr(value.type, self._name)


class Expr:
    type: Type
    shape: Any = _OfTensor()
    dtype: Any = _OfTensor()
    ndim: Any = _OfTensor()

    __array_ufunc__ = None  # so that `array + expr` comes here too
    __add__, __radd__ = _sign("add"), _sign("add", True)
    __sub__, __rsub__ = _sign("subtract"), _sign("subtract", True)
    __mul__, __rmul__ = _sign("multiply"), _sign("multiply", True)
    __truediv__, __rtruediv__ = _sign("divide"), _sign("divide", True)
    __floordiv__, __rfloordiv__ = _sign("floor_divide"), _sign("floor_divide", True)
    __mod__, __rmod__ = _sign("floor_mod"), _sign("floor_mod", True)
    __pow__, __rpow__ = _sign("power"), _sign("power", True)
    __matmul__, __rmatmul__ = _sign("matmul"), _sign("matmul", True)
    __lt__, __le__, __gt__, __ge__ = _sign("less"), _sign("less_equal"), _sign("greater"), _sign("greater_equal")
    __and__, __rand__ = _sign("bitwise_and"), _sign("bitwise_and", True)
    __or__, __ror__ = _sign("bitwise_or"), _sign("bitwise_or", True)
    __xor__, __rxor__ = _sign("bitwise_xor"), _sign("bitwise_xor", True)
    __neg__, __invert__ = _sign("negative"), _sign("bitwise_not")
    __eq__, __ne__ = _equality("equal"), _equality("not_equal")
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        if called_by_user() and not isinstance(self.type, FuncType):
            raise SuppleTypeError(
                f"a value of type {self.type} is neither true nor false until the program runs: write R.where or a "
                "script's `if` for `if`, `&`, `|` and `~` for `and`, `or` and `not`, R.minimum and R.maximum for `min` "
                "and `max`, and `is` to ask whether two values are the same one"
            )
        return True

    def astype(self, dtype: str) -> Any:
        return OPERATORS["astype"](self, dtype)

    def __iter__(self) -> Iterator[Expr]:
        if not isinstance(self.type, TupleType):
            raise SuppleTypeError(f"only a tuple can be unpacked, not a {self.type}")
        return (GetItem(self, index) for index in range(len(self.type.fields)))

    def __getitem__(self, index: Any) -> Expr:
        if isinstance(self.type, TensorType) and (tracer := TRACER.get()):
            return tracer.element(self, index)  # type: ignore[no-any-return]  # a scalar, for an element rule
        if not isinstance(self.type, TupleType) or not isinstance(index, int):
            raise SuppleTypeError(f"only a tuple can be indexed, by an integer: got {self.type} and {index!r}")
        if not -len(self.type.fields) <= index < len(self.type.fields):
            raise SuppleIndexError(f"index {index} is out of range for a tuple of {len(self.type.fields)}")
        return GetItem(self, index % len(self.type.fields))

    def _set_type(self, type_: Type) -> None:
        object.__setattr__(self, "type", type_)


@dataclass(frozen=True, eq=False)
class Var(Expr):
    """A parameter or a bound value. Its name is a hint for printing."""

    name: str
    type: Type = ObjectType()  # noqa: RUF009 (it is immutable)

    def __post_init__(self) -> None:
        if not isinstance(self.type, Type):
            raise SuppleTypeError(f"the type of {self.name!r} must be one such as R.Tensor(...), not {self.type!r}")


@dataclass(frozen=True, eq=False)
class Constant(Expr):
    """A tensor known at compile time. Nothing may write to `data`, which is dense and in native byte order."""

    data: NDArray[Any]
    vdevice: VDevice | None = None

    def __post_init__(self) -> None:
        self._set_type(TensorType(self.data.shape, dtypes.canonical(self.data.dtype), self.vdevice))

    @staticmethod
    def snapshot(data: Any, dtype: str | None = None) -> Constant:
        """A constant that holds its own copy of an array."""
        name = dtypes.canonical(dtype or np.asarray(data).dtype.name)
        copy = np.array(data, dtypes.to_numpy(name), order="C")
        copy.flags.writeable = False
        return Constant(copy)


@dataclass(frozen=True, eq=False)
class ShapeValue(Expr):
    shape: tuple[Dim, ...]

    def __post_init__(self) -> None:
        self._set_type(ShapeType(self.shape))


@dataclass(frozen=True, eq=False)
class PrimValue(Expr):
    """A bool, an int64 or a float64. As an operand it takes the dtype of the tensors beside it, as in Python."""

    value: Dim | float | bool

    def __post_init__(self) -> None:
        if isinstance(self.value, bool | float):
            self._set_type(PrimType("bool" if isinstance(self.value, bool) else "float64"))
        else:
            self._set_type(PrimType("int64", self.value))


@dataclass(frozen=True, eq=False)
class StringValue(Expr):
    value: str
    type = ObjectType()


@dataclass(frozen=True, eq=False)
class DTypeValue(Expr):
    value: str
    type = ObjectType()


@dataclass(frozen=True, eq=False)
class NoneValue(Expr):
    """An optional operand that was left out."""

    type = ObjectType()


@dataclass(frozen=True, eq=False)
class Global(Expr):
    """A function or kernel of the module, by name. A kernel's type is the unknown `FuncType()`."""

    name: str
    type: FuncType = FuncType()  # noqa: RUF009 (it is immutable)
    kernel: Kernel | None = field(default=None, repr=False)  # one that no module holds yet: see `tracing.with_kernels`

    def __call__(self, *args: object) -> Invoke:
        from supple.ir.relations import invoke  # the type of a call is made of the nodes here

        return invoke(self, args)


@dataclass(frozen=True, eq=False)
class Tuple(Expr):
    fields: tuple[Expr, ...] = ()

    def __post_init__(self) -> None:
        self._set_type(TupleType(tuple(item.type for item in self.fields)))


@dataclass(frozen=True, eq=False)
class GetItem(Expr):
    source: Expr
    index: int

    def __post_init__(self) -> None:
        assert isinstance(self.source.type, TupleType)
        self._set_type(self.source.type.fields[self.index])


@dataclass(frozen=True, eq=False)
class Call(Expr):
    """An operator applied to an expression for each of `op.operands`, and a value for each other parameter.

    Make one by calling the `Op`, which infers the type.
    """

    op: Op
    args: tuple[Expr, ...]
    attrs: Attrs
    type: Type

    @lazy
    def arguments(self) -> dict[str, Any]:
        """Operands and attributes alike, by the name of their parameter."""
        return {**dict(zip(self.op.operands, self.args, strict=True)), **self.attrs}


@dataclass(frozen=True, eq=False)
class Invoke(Expr):
    """A call of a graph function or a closure."""

    callee: Expr
    args: tuple[Expr, ...]
    type: Type


@dataclass(frozen=True, eq=False)
class MatchCast(Expr):
    """`value`, checked at run time against `type`, whose new symbols it binds."""

    value: Expr
    type: Type


@dataclass(frozen=True, eq=False)
class Binding:
    """A run of bindings marked `dataflow` is a dataflow block: pure, without control flow, and free to be reordered."""

    var: Var
    value: Expr
    dataflow: bool = False
    location: Location | None = None


@dataclass(frozen=True, eq=False)
class Block:
    bindings: tuple[Binding, ...]
    result: Expr


@dataclass(frozen=True, eq=False)
class If(Expr):
    """The condition is a bool scalar, or a bool tensor of one element."""

    condition: Expr
    then: Block
    otherwise: Block
    type: Type


@dataclass(frozen=True, eq=False, repr=False)
class Function(Expr):
    """A function of the module; or, as the value of a binding, a closure, which may call itself by that variable."""

    params: tuple[Var, ...]
    body: Block
    result_type: Type
    pure: bool = True
    private: bool = False
    attrs: Attrs = NO_ATTRS
    # What a function that was written on its own calls, by name. The module that it joins takes these over.
    callees: tuple[tuple[str, Function | Kernel], ...] = ()

    def __post_init__(self) -> None:
        self._set_type(FuncType(tuple(param.type for param in self.params), self.result_type, self.pure))

    def __repr__(self) -> str:
        return str(self.script())

    def script(self) -> Script:
        """Its text, under the name "main"."""
        from supple.script.printer import to_script  # the printer is built on the IR

        return to_script(self)

    def with_attr(self, name: str, value: Any) -> Function:
        return replace(self, attrs=self.attrs | {name: value})


def as_expr(value: Any) -> Expr:
    """The expression that a Python value stands for."""
    match value:
        case Expr():
            return value
        case None:
            return NoneValue()
        case np.ndarray():
            return Constant.snapshot(value)
        case np.generic():
            return as_expr(value.item())
        case bool() | int() | float() | Sym():
            return PrimValue(value)
        case str():
            return StringValue(value)
        case tuple() | list():
            return Tuple(tuple(map(as_expr, value)))
        case ScalarProxy():
            raise SuppleTypeError("an element belongs in a rule of te.compute; for a part of a tensor, use R.take")
    raise SuppleTypeError(f"a {type(value).__name__} cannot be used as a value in a program")
