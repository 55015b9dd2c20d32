"""What importers and patterns ask of a tensor in a graph."""

from __future__ import annotations

from typing import Protocol

from supple.arith import Dim
from supple.errors import SuppleTypeError, UnsupportedError
from supple.ir.expr import OPERATORS, Constant, Expr, PrimValue
from supple.ir.types import TensorType, Type


class Typed(Protocol):
    @property
    def type(self) -> Type: ...


def tensor_type(x: Typed) -> TensorType:
    if not isinstance(x.type, TensorType):
        raise SuppleTypeError(f"expected a tensor, not {x.type}")
    return x.type


def shape_of(x: Typed) -> tuple[Dim, ...]:
    shape = tensor_type(x).shape
    if shape is None:
        raise UnsupportedError("the rank of an operand is known only at run time")
    return shape


def rank_of(x: Typed) -> int:
    return len(shape_of(x))


def dtype_of(x: Typed) -> str:
    dtype = tensor_type(x).dtype
    if dtype is None:
        raise SuppleTypeError("the element type of an operand is known only at run time")
    return dtype


def cast(x: Expr, dtype: str) -> Expr:
    """`x` in `dtype`, which is `x` itself if it has that dtype already."""
    result: Expr = x if dtype_of(x) == dtype else OPERATORS["astype"](x, dtype)
    return result


def number(x: Expr) -> float | None:
    """The value of a literal, or of a constant of one element."""
    if isinstance(x, PrimValue) and isinstance(x.value, int | float):
        return float(x.value)
    return float(x.data.item()) if isinstance(x, Constant) and x.data.size == 1 else None
