"""What `I`, `R` and `T` are made of: namespaces of forms, which are the only functions that a script can call.

A form has no effect. One that stands for a statement, such as `T.grid`, gives a record that the parser acts on.
"""

from __future__ import annotations

import ast
import difflib
import inspect
import itertools
import linecache
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

import numpy as np

from supple import arith, dtypes
from supple.arith import Dim, Sym, Symbol
from supple.conditions import BUILDING
from supple.errors import Location, SuppleError, SuppleTypeError, SuppleValueError
from supple.ir import limits
from supple.ir.device import VDevice, lookup_vdevice
from supple.ir.expr import OPERATORS, Expr
from supple.ir.types import PrimType, ShapeType, Type
from supple.kernel.expr import Buffer, Const
from supple.kernel.expr import Expr as Scalar
from supple.kernel.proxies import ScalarProxy, unwrap
from supple.script import signs
from supple.script.source import last_name, syntax_tree
from supple.target import Target

_DIM_FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "min": arith.minimum,
    "max": arith.maximum,
    "floordiv": lambda a, b: a // b,
    "floormod": lambda a, b: a % b,
    "ceildiv": arith.ceildiv,
}

_TVM_OPTIONS = re.compile(
    r"keys|tag|libs|feature\..*|max_\w+|thread_warp_size|registers_per_block|l2_cache_size_bytes|texture_\w+|image_\w+"
)
_UNNAMED, _unnamed_sizes = "_size", itertools.count()  # for `T.int64()` outside a script, where no name is in sight


class UnknownNameError(SuppleValueError, AttributeError):
    """A name that a namespace does not have."""


class Namespace:
    """`members` by name; and under `R`, the operators too."""

    def __init__(self, name: str, members: Mapping[str, Any]) -> None:
        self._name = name
        self._members = members

    def __repr__(self) -> str:
        return self._name

    def __dir__(self) -> list[str]:
        prefix = f"{self._name}."
        paths = (f"R.{name}".removeprefix(prefix) for name in OPERATORS if f"R.{name}".startswith(prefix))
        return [*self._members, *dict.fromkeys(path.partition(".")[0] for path in paths)]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise UnknownNameError(f"there is no name {name!r} in a script's namespaces")
        path = f"{self._name}.{name}"
        if name in self._members:
            return self._members[name]
        if path.startswith("R.") and path[2:] in OPERATORS:
            return OPERATORS[path[2:]]
        if name in dir(self):
            return Namespace(path, {})
        hints = "".join(f"; did you mean {self}.{near}?" for near in difflib.get_close_matches(name[:64], dir(self), 1))
        raise UnknownNameError(f"there is no {path}{hints}")


@dataclass(frozen=True)
class Context:
    """What the strings in a type mean. `devices` is None while the module that lists them is still being defined."""

    devices: Sequence[VDevice] | None = ()
    symbol: Callable[[str, bool], Dim] = lambda name, alone: Symbol(name)

    def device(self, value: Any) -> VDevice | None:
        if isinstance(value, str):
            return None if self.devices is None else lookup_vdevice(self.devices, value)
        if value is not None and not isinstance(value, VDevice):
            raise SuppleTypeError(f'a device is a VDevice or a name such as "cuda:0", not {describe(value)}')
        return value

    def dim(self, value: Any) -> Dim:
        match value:
            case str():
                try:
                    return self._dim_of(syntax_tree(value.strip(), "eval").body, 0)
                except SyntaxError:
                    raise SuppleValueError(f"{value[:80]!r} is not a size such as 'n' or 'n * 2'") from None
            case Const(int(number)) | Expr(type=PrimType(_, int() | Sym() as number)):
                return number
            case int() | np.integer() | Sym() if not isinstance(value, bool):
                return limits.check_dim(value if isinstance(value, Sym) else int(value))
            case TypeVar():
                return Symbol(value.__name__)
            case Scalar() if (size := signs.as_size(value)) is not None:
                return limits.check_dim(size)
        raise SuppleTypeError(f"a size is an integer, a name or an expression of them, not {describe(value)}")

    def _dim_of(self, node: ast.expr, depth: int) -> Dim:
        limits.check_nesting(depth // 4, "the parts of a size")  # a long sum is a deep tree
        match node:
            case ast.Constant(int(number)):
                return self.dim(number)
            case ast.Name(name):
                return self.symbol(name, depth == 0)
            case ast.UnaryOp(ast.USub(), operand):
                return -self._dim_of(operand, depth + 1)
            case ast.BinOp(left, sign, right) if type(sign) in signs.DIM_RULES:
                return signs.dim_rule(sign, self._dim_of(left, depth + 1), self._dim_of(right, depth + 1))
            case ast.Call(_, [left, right], []) if rule := _DIM_FUNCTIONS.get(last_name(node)):
                return limits.check_dim(rule(self._dim_of(left, depth + 1), self._dim_of(right, depth + 1)))
            case ast.Call(_, [operand], []) if last_name(node) in ("int32", "int64"):
                return self._dim_of(operand, depth + 1)
            case ast.Call(_, [ast.Compare(left, [sign], [right]), *choices], []) if len(choices) == 2:
                a, b, *sizes = (self._dim_of(part, depth + 1) for part in (left, right, *choices))
                if last_name(node) in ("if_then_else", "Select"):
                    return self.dim(signs.operation("select", signs.apply_sign(sign, (a, b), True), *sizes))
        raise SyntaxError

    def shape(self, value: Any) -> tuple[Dim, ...]:
        match value:
            case Expr(type=ShapeType(tuple(sizes))):
                return sizes
            case Expr(type=ShapeType()):
                raise SuppleTypeError("the sizes of this shape are not known; name them with R.match_cast")
            case tuple() | list() if len(value) <= limits.RANK:
                sizes = tuple(map(self.dim, value))
                if any(arith.prove_lt(size, 0) for size in sizes):
                    raise SuppleValueError(f"a size is negative: {list(sizes)}")
                return sizes
            case tuple() | list():
                raise SuppleValueError(f"a shape is past the limit of {limits.RANK} axes")
        raise SuppleTypeError(f"a shape is a tuple of sizes, not {describe(value)}")

    def type(self, value: Any) -> Type:
        """A type, which needs no parentheses if it has no arguments."""
        value = self.instance(value)
        if isinstance(value, Declaration) and value.dtype in dtypes.BITS:
            return PrimType(value.dtype)
        if isinstance(value, Symbol) and value.name.startswith(_UNNAMED):
            return PrimType("int64")
        if not isinstance(value, Type):
            raise SuppleTypeError(f"expected a type such as R.Tensor(...), not {describe(value)}")
        return value

    def instance(self, value: Any) -> Any:
        return value.apply(self, (), {}) if isinstance(value, Form) and value.is_type else value

    def attribute(self, value: Any) -> Any:
        """A value in the form that attribute tables hold."""
        match value := self.instance(value):
            case tuple() | list():
                return tuple(map(self.attribute, value))
            case Mapping() if all(isinstance(key, str) for key in value):
                return {key: self.attribute(item) for key, item in value.items()}
            case Const(number):
                return number
            case np.generic():
                return value.item()
        if value is None or isinstance(value, bool | int | float | str | Sym | Type | VDevice | Target):
            return value
        raise SuppleTypeError(f"an attribute cannot hold {describe(value)}")


@dataclass(frozen=True, eq=False)
class Form:
    """A function of the language. If its first parameter is called `context`, it is given the `Context` there."""

    name: str
    function: Callable[..., Any]
    is_type: bool = False  # on its own, it stands for its call without arguments
    is_hint: bool = False  # a call means nothing, so its arguments are not even read

    def __repr__(self) -> str:
        return self.name

    def apply(self, context: Context, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        code = getattr(self.function, "__code__", None)
        leading = [context] if code and code.co_varnames[:1] == ("context",) else []
        with limits.user_errors(self.name):
            try:
                return self.function(*leading, *args, **kwargs)
            except TypeError:
                _require_fit(self, [*leading, *args], kwargs)
                raise

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Python calls a form outside scripts, and for the annotations of a script before the parser gets to them."""
        caller = sys._getframe(1)
        context = Context(None if _is_class_body(caller) else ())
        try:
            result = self.apply(context, unwrap(args), {name: unwrap(value) for name, value in kwargs.items()})
        except SuppleError as error:
            file, line = caller.f_code.co_filename, caller.f_lineno
            error.at(Location(file, line, text=linecache.getline(file, line).strip()))
            raise
        if isinstance(result, Declaration) and result == Declaration("int64"):
            return Symbol(f"{_UNNAMED}{next(_unnamed_sizes)}")
        in_rule = any(isinstance(value, ScalarProxy) for value in (*args, *kwargs.values()))
        if isinstance(result, Scalar | Dim) and (in_rule or (BUILDING.get() and isinstance(result, Scalar))):
            return ScalarProxy.of(result)
        return result

    def __getitem__(self, args: Any) -> Any:
        """Older programs write `T.Buffer[shape, dtype]`."""
        return self.apply(Context(None), args if isinstance(args, tuple) else (args,), {})


def _require_fit(form: Form, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    try:
        inspect.signature(form.function).bind(*args, **kwargs)
    except TypeError as error:
        raise SuppleTypeError(f"{form.name}: {error}") from None
    except ValueError:  # a method of an array has no signature
        return


def _is_class_body(frame: FrameType) -> bool:
    return not frame.f_code.co_flags & inspect.CO_OPTIMIZED and "__qualname__" in frame.f_locals


class Members(dict[str, Any]):
    """The members of a namespace, as they are defined."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self._prefix = prefix

    def form(self, *names: str, **flags: bool) -> Callable[[Callable[..., Any]], Form]:
        """Adds a function under each of `names`."""

        def add(function: Callable[..., Any]) -> Form:
            form = Form(f"{self._prefix}{names[0]}", function, **flags)
            self.update(dict.fromkeys(names, form))
            return form

        return add


@dataclass(frozen=True)
class SetAttributes:
    """Adds to the attributes of a function or a module, or to the global information of a module."""

    table: str
    items: dict[str, Any]

    @staticmethod
    def of(context: Context, table: str, items: Any) -> SetAttributes:
        if not isinstance(items, Mapping):
            raise SuppleTypeError(f"attributes are given as a dict, not as {describe(items)}")
        return SetAttributes(table, context.attribute(items))


@dataclass(frozen=True)
class Declaration:
    """A scalar of `dtype` that has no name yet. With `bounds`, it is a symbol wherever it stands."""

    dtype: str
    bounds: tuple[Dim | None, Dim | None] | None = None


def as_dtype(value: Any) -> str:
    match value:
        case Form(name, is_type=True):
            return dtypes.canonical(name.removeprefix("T."))
        case Expr(value=str(name)) | str(name):  # type: ignore[misc]
            return dtypes.canonical(name[:80])
        case np.dtype() | type():
            return dtypes.canonical(value)
    if type(value).__name__ == "dtype":  # PyTorch's
        return dtypes.canonical(value)
    raise SuppleTypeError(f"expected a dtype such as 'float32', not {describe(value)}")


def as_target(value: Any) -> Any:
    """A target without what TVM prints in one for its own schedules, which selects nothing here."""
    if not isinstance(value, Mapping):
        return value
    return {name: as_target(option) for name, option in value.items() if not _TVM_OPTIONS.fullmatch(str(name))}


def describe(value: Any) -> str:
    """A few words on a value, however large it is."""
    if isinstance(value, Expr):
        return f"a value of type {value.type}"
    if isinstance(value, Scalar | Buffer):
        return f"a {'buffer' if isinstance(value, Buffer) else 'scalar'} of {value.dtype}"
    if value is None or isinstance(value, int | float | Sym | Form | Namespace):
        return repr(value)
    return repr(value[:80]) if isinstance(value, str) else f"a {type(value).__name__}"
