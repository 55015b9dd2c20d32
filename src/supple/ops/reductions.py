"""Reductions over any set of axes. Each is the whole rule of its own tensor, and half types accumulate in float32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from supple import arith, dtypes, ops
from supple.arith import Dim
from supple.ir.expr import Expr as Value
from supple.ir.types import show_shape
from supple.ir.values import dtype_of, rank_of
from supple.kernel.expr import Expr, Reduction
from supple.kernel.scalar import apply, as_expr, cast, select
from supple.kernel.tensor import Requirement, Tensor, compute, reduce, require
from supple.ops import validate
from supple.ops.arithmetic import is_infinite
from supple.ops.broadcasting import converted, elementwise, require_broadcast
from supple.ops.define import gradient_of, operator
from supple.ops.validate import FLOAT, NUMERIC, Axes, Sizes

T = TypeVar("T")


def replaced(items: Sequence[T], axes: Sequence[int], values: Sequence[T]) -> tuple[T, ...]:
    """`items` with `values` at the positions `axes`."""
    new = dict(zip(axes, values, strict=True))
    return tuple(new.get(axis, item) for axis, item in enumerate(items))


def reduced(
    op: Reduction, x: Tensor, axes: Sequence[int], keepdims: bool = True, checks: Sequence[Requirement] = ()
) -> Tensor:
    """The reduction of `x` in its widened dtype."""
    wide, inner = dtypes.widened(x.dtype), sorted(axes)
    outer = [axis for axis in range(x.ndim) if keepdims or axis not in inner]

    def element(*index: Dim) -> Expr:
        start = replaced(x.shape, outer, index)
        return reduce(op, [x.shape[axis] for axis in inner], lambda *k: cast(x[replaced(start, inner, k)], wide))

    shape = [1 if axis in inner else x.shape[axis] for axis in outer]
    return compute(shape, element, "int64" if op in ("argmax", "argmin") else wide, checks, op)


def averaged(x: Tensor, axes: Sequence[int], keepdims: bool = True, correction: float = 0) -> Tensor:
    """The sum divided by the count less `correction`, in the widened dtype."""
    count = arith.product(x.shape[axis] for axis in axes)

    def divide(total: Expr) -> Expr:
        if isinstance(count, int):
            return total / max(count - correction, 0)
        size = as_expr(count, total.dtype)
        return total / (apply("max", size - correction, 0) if correction else size)

    return elementwise(divide, reduced("sum", x, axes, keepdims))


def moments(
    x: Tensor, axes: Sequence[int], keepdims: bool = True, correction: float = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the deviations from it, and the variance. Two passes keep a large mean from cancelling the variance."""
    middle = averaged(x, axes)
    deviations = elementwise(lambda value, center: value - center, converted(x, middle.dtype), middle)
    squares = elementwise(lambda value: value * value, deviations)
    return middle, deviations, averaged(squares, axes, keepdims, correction)


def _extreme(op: Reduction, x: Tensor, axis: Axes | None, keepdims: bool) -> Tensor:
    axes = validate.axes(axis, x.ndim)
    message = f"there is no extreme of zero elements: axes {list(axes)} of {show_shape(x.shape)}"
    return reduced(op, x, axes, keepdims, [check for at in axes for check in require(1, "<=", x.shape[at], message)])


@operator()
def sum_(x: Tensor, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return converted(reduced("sum", x, validate.axes(axis, x.ndim), keepdims), NUMERIC.check(x.dtype))


@operator()
def prod(x: Tensor, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return converted(reduced("prod", x, validate.axes(axis, x.ndim), keepdims), NUMERIC.check(x.dtype))


@operator()
def max_(x: Tensor, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return converted(_extreme("max", x, axis, keepdims), x.dtype)


@operator()
def min_(x: Tensor, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return converted(_extreme("min", x, axis, keepdims), x.dtype)


@operator()
def argmax(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first maximum, or of the first NaN. Without an axis it is a position in the flat tensor."""
    return _extreme("argmax", x, axis, keepdims)


@operator()
def argmin(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first minimum, or of the first NaN. Without an axis it is a position in the flat tensor."""
    return _extreme("argmin", x, axis, keepdims)


@operator()
def any_(x: Tensor, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return reduced("max", converted(x, "bool"), validate.axes(axis, x.ndim), keepdims)


@operator()
def all_(x: Tensor, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return reduced("min", converted(x, "bool"), validate.axes(axis, x.ndim), keepdims)


@operator()
def mean(x: Tensor, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return converted(averaged(x, validate.axes(axis, x.ndim), keepdims), FLOAT.check(x.dtype))


def _variance(x: Tensor, axis: Axes | None, keepdims: bool, correction: float) -> Tensor:
    """In float64, as PyTorch has it, unless float32 holds the square of any value."""
    precise = x if FLOAT.check(x.dtype) == "float16" else converted(x, "float64")
    return moments(precise, validate.axes(axis, x.ndim), keepdims, validate.number(correction, "correction"))[2]


@operator()
def variance(x: Tensor, axis: Axes | None = None, keepdims: bool = False, correction: float = 0) -> Tensor:
    """The sum of squared deviations, divided by their number less `correction`."""
    return converted(_variance(x, axis, keepdims, correction), x.dtype)


@operator()
def std(x: Tensor, axis: Axes | None = None, keepdims: bool = False, correction: float = 0) -> Tensor:
    return elementwise(lambda value: apply("sqrt", value), _variance(x, axis, keepdims, correction), result=x.dtype)


@gradient_of(std)
def _std_gradient(
    gradient: Value, result: Value, x: Value, axis: Axes | None, keepdims: bool, correction: float
) -> list[Value]:
    """It is 0 for equal elements, as in PyTorch, where that of the root is infinite."""
    axes, wide = validate.axes(axis, rank_of(x)), ops.astype(x, "float64")
    gradient, result = (ops.astype(y if keepdims else ops.expand_dims(y, axes), "float64") for y in (gradient, result))
    count = ops.maximum(ops.sum(ops.ones_like(wide), axes, True) - correction, 0)
    slope = ops.where(ops.equal(result, 0), 0, gradient / (result * count))
    return [ops.astype(slope * (wide - ops.mean(wide, axes, True)), dtype_of(x))]


@operator()
def logsumexp(x: Tensor, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    axes, wide = validate.axes(axis, x.ndim), converted(x, dtypes.widened(FLOAT.check(x.dtype)))
    shift = elementwise(lambda peak: select(is_infinite(peak), 0.0, peak), reduced("max", x, axes))
    total = reduced("sum", elementwise(lambda value, peak: apply("exp", value - peak), wide, shift), axes)
    result = elementwise(lambda value, peak: apply("log", value) + peak, total, shift, result=x.dtype)
    if keepdims:
        return result
    outer = [at for at in range(x.ndim) if at not in axes]
    return compute([x.shape[at] for at in outer], lambda *i: result[replaced([0] * x.ndim, outer, i)], x.dtype)


def _collapsed(data: Tensor, shape: tuple[Dim, ...]) -> Tensor:
    checks = require_broadcast(shape, data.shape, "the target")
    extra = data.ndim - len(shape)
    axes = [axis for axis in range(data.ndim) if axis < extra or shape[axis - extra] == 1]
    total = reduced("sum", data, axes)
    return compute(shape, lambda *i: cast(total[*[0] * extra, *i], data.dtype), NUMERIC.check(data.dtype), checks)


@operator()
def collapse_sum_to(data: Tensor, shape: Sizes) -> Tensor:
    """Sums over the axes along which `shape` broadcasts to that of `data`."""
    return _collapsed(data, validate.dims(shape, "a size"))


@operator()
def collapse_sum_like(data: Tensor, collapse_target: Tensor) -> Tensor:
    return _collapsed(data, collapse_target.shape)
