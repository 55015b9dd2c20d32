"""What the converters share: PyTorch's rules for numbers, for half types and for tensors without axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from supple import dtypes, ops
from supple.arith import Dim
from supple.frontends.torch.convert import Context, Declined, Operand, Operator
from supple.ir.expr import Expr
from supple.ir.values import cast, dtype_of, rank_of, shape_of

aten, prims = torch.ops.aten, torch.ops.prims


def named(names: str) -> list[Operator]:
    """The ATen packets with these names, and the primitives of the same names, which decompositions end in."""
    return [getattr(space, name) for name in names.split() for space in (aten, prims) if hasattr(space, name)]


def as_value(x: Operand, dtype: str) -> Operand:
    """`x` converted as a cast would do it. A number stays a number where `dtype` can hold it."""
    if isinstance(x, Expr):
        return cast(x, dtype)
    if dtype == "bool":
        return bool(x) if isinstance(x, int | float) else cast(ops.full((), x), dtype)
    if not isinstance(x, float) or not dtypes.is_integer(dtype):
        return x
    if not math.isfinite(x):
        raise Declined(f"{x} as a value of {dtype}")
    return int(x)


def as_tensor(x: Operand, dtype: str) -> Expr:
    value = as_value(x, dtype)
    return value if isinstance(value, Expr) else ops.full((), value, dtype)


def promoted(operands: Sequence[Operand], dtype: str) -> list[Operand]:
    """The operands of one operator in `dtype`, which a tensor among them then states."""
    values = [as_value(x, dtype) for x in operands]
    return values if any(isinstance(x, Expr) for x in values) else [as_tensor(values[0], dtype), *values[1:]]


def widened(call: Context, *operands: Any) -> list[Any]:
    """The operands in the dtype that the call computes in, so that several steps round only once.

    A tensor without axes stands for a number, and like one is not rounded to a half type on the way.
    """
    rounded = [cast(x, call.dtype) if isinstance(x, Expr) and shape_of(x) else x for x in operands]
    return call.promote(*rounded, dtype=dtypes.widened(call.dtype))


def as_wide(x: Expr) -> Expr:
    return cast(x, dtypes.widened(dtype_of(x)))


def with_shape(x: Expr, shape: Sequence[Dim]) -> Expr:
    return x if shape_of(x) == tuple(shape) else ops.reshape(x, tuple(shape))


def with_axis(x: Expr) -> Expr:
    """PyTorch lets a tensor without axes be addressed by axis 0 or -1, as though it were a vector."""
    return x if shape_of(x) else ops.reshape(x, (1,))


def broadcast(x: Expr, shape: Sequence[Dim]) -> Expr:
    return x if shape_of(x) == tuple(shape) else ops.broadcast_to(x, tuple(shape))


def along(vector: Expr, axis: int, ndim: int) -> Expr:
    """A vector, shaped to broadcast along `axis` of a tensor with `ndim` axes."""
    return with_shape(vector, (*shape_of(vector), *[1] * (ndim - 1 - axis % ndim)))


def swapped(x: Expr, first: int = -2, second: int = -1) -> Expr:
    order = list(range(rank_of(x)))
    order[first], order[second] = order[second], order[first]
    return x if order == sorted(order) else ops.permute_dims(x, order)


def batched(x: Expr, spatial_rank: int) -> Expr:
    """Operators over images also take one without a batch axis."""
    return ops.expand_dims(x, 0) if rank_of(x) == spatial_rank + 1 else x


def unbatched(result: Expr, like: Expr) -> Expr:
    return ops.squeeze(result, 0) if rank_of(result) > rank_of(like) else result
