"""The dtype in which scalars that a user mixes meet: the wider one, and a float over an integer.

A literal takes the dtype beside it, if that can hold it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from supple import dtypes
from supple.arith import Sym
from supple.errors import SuppleTypeError
from supple.kernel import scalar
from supple.kernel.expr import Expr


def common_dtype(a: str, b: str) -> str:
    if a != b and dtypes.is_half(a) and dtypes.is_half(b):
        return "float32"
    return max(a, b, key=lambda x: (dtypes.is_float(x), x != "bool", dtypes.BITS[x], not dtypes.is_signed(x)))


def _holds(dtype: str, literal: int | float) -> bool:
    if dtypes.is_float(dtype) or isinstance(literal, bool):
        return True
    lowest, highest = dtypes.limits(dtype)
    return isinstance(literal, int) and dtype != "bool" and lowest <= literal <= highest


def promoted(operands: Sequence[Any]) -> list[Any]:
    """Scalars of a kernel, cast to one dtype. Literals are left to take it."""
    for operand in operands:
        if not isinstance(operand, Expr | Sym | int | float):
            raise SuppleTypeError(f"expected a scalar, got a {type(operand).__name__}")
    stated = [scalar.as_expr(operand).dtype for operand in operands if isinstance(operand, Expr | Sym)]
    if not stated:
        return list(operands)
    dtype = stated[0]
    for other in stated:
        dtype = common_dtype(dtype, other)
    for literal in (operand for operand in operands if isinstance(operand, int | float)):
        dtype = dtype if _holds(dtype, literal) else common_dtype(dtype, scalar.as_expr(literal).dtype)
    return [operand if isinstance(operand, int | float) else scalar.cast(operand, dtype) for operand in operands]
