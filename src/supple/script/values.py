"""What a name in a script may stand for besides the nodes of the IRs, and the little of Python that it can call."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from supple.errors import SuppleTypeError, SuppleValueError
from supple.ir import limits
from supple.ir.device import VDevice
from supple.ir.expr import Expr, Function, Global
from supple.ir.module import Module
from supple.ir.types import ShapeType, TupleType
from supple.ir.walk import leaves
from supple.kernel import expr as kernel
from supple.kernel import scalar
from supple.kernel.stmt import Kernel
from supple.nodes import post_order
from supple.script.forms import Form, describe
from supple.script.kernel_forms import T_MEMBERS, as_scalar
from supple.target import Target

# What a script may call of the enclosing scope, to make a constant.
CONSTRUCTORS = (
    *(VDevice, Target, np.array, np.asarray, np.zeros, np.ones, np.full, np.arange, np.eye, np.linspace, np.dtype),
    *(np.float16, np.float32, np.float64, np.int8, np.int16, np.int32, np.int64, np.uint8),
    *(math.sqrt, math.exp, math.log, math.log2, math.floor, math.ceil, math.prod),
)


def _unless_constant(function: Callable[..., Any], otherwise: str) -> Form:
    def choose(*values: Any) -> Any:
        if all(isinstance(value, int | float | str) for value in values):
            return limits.check_number(function(*values))
        return T_MEMBERS[otherwise].function(*values)

    return Form(function.__name__, choose)


BUILT_INS = {
    "range": T_MEMBERS["serial"],
    "TypeVar": Form("TypeVar", T_MEMBERS["Var"].function),
    "len": Form("len", lambda value: len(items_of(value))),
    "tuple": Form("tuple", lambda value: tuple(items_of(value))),
    "list": Form("list", lambda value: tuple(items_of(value))),
    **{function.__name__: _unless_constant(function, function.__name__) for function in (min, max, abs, bool)},
    "int": _unless_constant(int, "int64"),
    "float": _unless_constant(float, "float32"),
}


@dataclass(frozen=True)
class ThisModule:
    """What the name of the class stands for."""


@dataclass(frozen=True)
class Unavailable:
    """A name that cannot be used here."""

    reason: str


@dataclass(frozen=True)
class Mutable:
    """A scalar of a kernel that is assigned again, and the number of loops around its first assignment."""

    buffer: kernel.Buffer
    depth: int


@dataclass(frozen=True)
class Flat:
    """A buffer as one axis."""

    buffer: kernel.Buffer


def extracted(module: Module, name: str) -> Function | Kernel:
    """A function that can join another module, because it brings along all that it calls."""

    def callees(caller: str) -> list[str]:
        function = module[caller]
        return [x.name for x in leaves(function) if isinstance(x, Global)] if isinstance(function, Function) else []

    if isinstance(function := module[name], Kernel):
        return function
    reached = post_order(callees(name), callees)
    return replace(function, callees=tuple((x, replace(module[x], private=True)) for x in reached))


def items_of(value: Any) -> Sequence[Any]:
    match value:
        case tuple() | list():
            return value
        case Expr(type=TupleType(fields)):
            return [value[index] for index in range(len(fields))]
        case Expr(type=ShapeType(tuple(sizes))):
            return sizes
    raise SuppleTypeError(f"expected a tuple, not {describe(value)}")


def element(buffer: Any, index: Any) -> tuple[kernel.Buffer, tuple[kernel.Expr, ...]]:
    """The buffer and the indices that a subscript names."""
    positions = index if isinstance(index, tuple) else (index,)
    if not isinstance(buffer, kernel.Buffer | Flat):
        raise SuppleTypeError(f"only a buffer has elements to assign, not {describe(buffer)}")
    count, buffer = (1, buffer.buffer) if isinstance(buffer, Flat) else (buffer.ndim, buffer)
    if len(positions) != count:
        raise SuppleValueError(f"{buffer.name} takes {count} indices here, but is given {len(positions)}")
    return buffer, scalar.indices(tuple(map(as_scalar, positions)))
