"""Converters of operators that make tensors. Shape and dtype are those that PyTorch gives the result."""

from __future__ import annotations

from typing import Any

from supple import dtypes, ops
from supple.arith import Dim
from supple.frontends.torch.aten.common import as_value, aten, named, with_shape
from supple.frontends.torch.convert import Context, Operand, converts, define
from supple.ir.expr import Expr


def filled(call: Context, value: Operand) -> Expr:
    value = as_value(value, call.dtype)
    return ops.full(call.shape, with_shape(value, ()) if isinstance(value, Expr) else value, call.dtype)


# Uninitialised memory is given zeros, so that no call shows what an earlier one left there.
_ZEROS = "zeros zeros_like new_zeros zero empty empty_like empty_strided empty_permuted new_empty new_empty_strided"
define(named(f"{_ZEROS} _efficientzerotensor"), lambda call, *arguments, **options: filled(call, 0))
define(named("ones ones_like new_ones"), lambda call, *arguments, **options: filled(call, 1))
define(
    named("full full_like new_full fill scalar_tensor"), lambda call, *arguments, **options: filled(call, arguments[-1])
)
define(aten.eye, lambda call, *sizes, dtype: ops.eye(*call.shape, dtype=call.dtype))
define(aten.tril, lambda call, x, diagonal: ops.tril(x, diagonal))
define(aten.triu, lambda call, x, diagonal: ops.triu(x, diagonal))


@converts(aten.arange)
def arange(call: Context, *bounds: Any, dtype: str | None) -> Expr:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if dtypes.is_integer(call.dtype) and all(isinstance(x, Dim) for x in (start, end)) and isinstance(step, int):
        return ops.arange(start, end, step, call.dtype)
    # PyTorch counts the elements from the bounds as they are given, but steps through integers by a whole number.
    exact = "int64" if dtypes.is_integer(call.dtype) else "float64"
    steps = ops.arange(call.shape[0], dtype=exact)
    return ops.add(ops.multiply(steps, as_value(step, exact)), as_value(start, exact))
