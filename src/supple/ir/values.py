"""What importers and patterns ask of a tensor in a graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from supple import arith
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


def _call(name: str, *args: object) -> Expr:
    call: Expr = OPERATORS[name](*args)
    return call


def cast(x: Expr, dtype: str) -> Expr:
    """`x` in `dtype`, which is `x` itself if it has that dtype already."""
    return x if dtype_of(x) == dtype else _call("astype", x, dtype)


def size_of(x: Expr) -> Dim:
    return arith.product(shape_of(x))


def reshaped(x: Expr, shape: Iterable[Dim]) -> Expr:
    sizes = tuple(shape)
    return x if shape_of(x) == sizes else _call("reshape", x, sizes)


def scalar(x: Expr) -> Expr:
    """A tensor of one element, at rank 0."""
    return reshaped(x, ())


def along(vector: Expr, axis: int, rank: int) -> Expr:
    """A vector, shaped to broadcast along `axis` of a tensor of `rank`."""
    return reshaped(vector, (size_of(vector), *[1] * (rank - 1 - axis)))


def moved(x: Expr, source: int, target: int) -> Expr:
    """`x` with its axis `source` at the position `target`. Both count from the front."""
    order = [axis for axis in range(rank_of(x)) if axis != source]
    order.insert(target, source)
    return x if source == target else _call("permute_dims", x, order)


def relaid(x: Expr, layout: str, wanted: str) -> Expr:
    """`x`, whose axes are named by the letters of `layout`, with them in the `wanted` order."""
    return x if layout == wanted else _call("permute_dims", x, list(map(layout.index, wanted)))


def number(x: Expr) -> float | None:
    """The value of a literal, or of a constant of one element."""
    if isinstance(x, PrimValue) and isinstance(x.value, int | float):
        return float(x.value)
    return float(x.data.item()) if isinstance(x, Constant) and x.data.size == 1 else None
