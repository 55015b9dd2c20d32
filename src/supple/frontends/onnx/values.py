"""What converters ask of a value. Every tensor that the importer hands them has a dtype, and a name for each size."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from supple import arith, ops
from supple.arith import Dim
from supple.errors import SuppleValueError
from supple.ir.expr import Expr
from supple.ir.values import rank_of, shape_of


def size_of(x: Expr) -> Dim:
    return arith.product(shape_of(x))


def reshaped(x: Expr, shape: Iterable[Dim]) -> Expr:
    sizes = tuple(shape)
    return x if shape_of(x) == sizes else ops.reshape(x, sizes)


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
    return x if source == target else ops.permute_dims(x, order)


def require_count(values: Sequence[object], count: int, name: str) -> None:
    if len(values) != count:
        raise SuppleValueError(f"{name} needs {count} values, got {len(values)}")
