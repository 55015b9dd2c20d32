"""Operators that depend on the values of symbolic sizes: sizes as elements, and axes that may turn out to be 1 or 0."""

from __future__ import annotations

from collections.abc import Sequence

from supple import arith, dtypes
from supple.arith import Dim
from supple.errors import SuppleValueError
from supple.ir.types import show_shape
from supple.kernel.expr import Expr
from supple.kernel.scalar import as_expr, select
from supple.kernel.tensor import Tensor, compute, require
from supple.ops import validate
from supple.ops.broadcasting import converted
from supple.ops.define import operator
from supple.ops.reductions import reduced
from supple.ops.reshaping import index_map
from supple.ops.validate import INTEGER, Axes, Sizes


@operator()
def from_sizes(values: Sizes, shape: Sequence[int], dtype: str = "int64") -> Tensor:
    """The tensor that holds the symbolic integers `values`, in row-major order."""
    elements, result = validate.dims(values, "a value"), INTEGER.check(dtypes.canonical(dtype), "results")
    sizes = [validate.integer(size, "a size", 1) for size in shape]
    if arith.product(sizes) != len(elements):
        raise SuppleValueError(f"{len(elements)} values do not fill the shape {show_shape(sizes)}")

    def search(offset: Dim, low: int, high: int) -> Expr:
        if high - low == 1:
            return as_expr(elements[low], result)
        middle = (low + high) // 2
        return select(as_expr(offset) < middle, search(offset, low, middle), search(offset, middle, high))

    return compute(sizes, lambda *index: search(arith.ravel(index, sizes), 0, len(elements)), result)


@operator()
def stretch(x: Tensor, shape: Sizes) -> Tensor:
    """As `broadcast_to` at the same rank, but a symbolic size stretches too, if it turns out to be 1."""
    sizes, checks = validate.shape(shape)
    validate.rank(x, "x", len(sizes))
    message = f"{show_shape(x.shape)} does not broadcast to {show_shape(sizes)}"
    for own, size in zip(x.shape, sizes, strict=True):
        checks += require((own - 1) * (own - size), "==", 0, message)
    return index_map(
        x, sizes, lambda *index: [arith.minimum(at, own - 1) for at, own in zip(index, x.shape, strict=True)], checks
    )


@operator()
def extreme(x: Tensor, axis: Axes | None = None, keepdims: bool = False, largest: bool = True) -> Tensor:
    """As `max` or `min`, but that of no elements is the opposite limit of the dtype."""
    return converted(reduced("max" if largest else "min", x, validate.axes(axis, x.ndim), keepdims), x.dtype)
