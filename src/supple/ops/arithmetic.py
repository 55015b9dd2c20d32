"""Operators of two or three operands, element by element. Tensors share one dtype, which numbers take."""

from __future__ import annotations

import math
from collections.abc import Callable

from supple import dtypes, ops
from supple.arith import Dim
from supple.ir.expr import Expr as Value
from supple.ir.types import TensorType
from supple.kernel.expr import Expr
from supple.kernel.scalar import apply, cast, checked_divisor, const, constant_value, reinterpret, select
from supple.kernel.tensor import Tensor, compute
from supple.ops.broadcasting import broadcast_read, broadcast_shapes, elementwise, operand_dtype
from supple.ops.define import Scalar, gradient_of, operator
from supple.ops.validate import BITS, BOOL, FLOAT, INTEGER, NUMERIC


def is_nan(x: Expr) -> Expr:
    return apply("ne", x, x)


def is_infinite(x: Expr) -> Expr:
    return apply("eq", apply("abs", x), math.inf)


def bits_of(x: Expr) -> Expr:
    """A float as the signed integer with the same bits, which is negative where the sign bit is set."""
    return reinterpret(x, f"int{dtypes.BITS[x.dtype]}")


def plus(a: Expr, b: Expr) -> Expr:
    return a | b if a.dtype == "bool" else a + b


def times(a: Expr, b: Expr) -> Expr:
    return a & b if a.dtype == "bool" else a * b


@operator()
def add(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    """The sum, which for bools is their disjunction."""
    return elementwise(plus, x1, x2)


@operator()
def subtract(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    return elementwise(lambda a, b: a - b, x1, x2, kind=NUMERIC)


@operator()
def multiply(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    """The product, which for bools is their conjunction."""
    return elementwise(times, x1, x2)


def _division(name: str, op: str, x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    return elementwise(lambda a, b: apply(op, a, checked_divisor(b, name)), x1, x2, kind=NUMERIC)


@operator()
def divide(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    """The quotient. That of integers is rounded towards zero."""
    return _division("divide", "div" if dtypes.is_float(operand_dtype((x1, x2))) else "truncdiv", x1, x2)


@operator()
def floor_divide(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    return _division("floor_divide", "floordiv", x1, x2)


@operator()
def mod(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    """The remainder with the sign of `x1`, as in C."""
    return _division("mod", "truncmod", x1, x2)


@operator()
def floor_mod(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    """The remainder with the sign of `x2`, as in Python."""
    return _division("floor_mod", "floormod", x1, x2)


# The exponents for which PyTorch does not call `pow` either.
_PLAIN_POWERS: dict[float | None, Callable[[Expr], Expr]] = {
    0: lambda x: const(1, x.dtype),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
    0.5: lambda x: apply("sqrt", x),
    -0.5: lambda x: 1 / apply("sqrt", x),
}


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """Squares and multiplies, once for each bit of the exponent. A negative power is rounded towards zero."""
    known, result, square = constant_value(exponent), const(1, base.dtype), base
    if isinstance(known, int) and known >= 0:
        for bit in range(known.bit_length()):
            result, square = result * square if known >> bit & 1 else result, square * square
        return result
    for bit in range(dtypes.BITS[base.dtype]):
        result, square = select(apply("ne", (exponent >> bit) & 1, 0), result * square, result), square * square
    return select((exponent < 0) & apply("ne", apply("abs", base), 1), 0, result)


@operator()
def power(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    def rule(base: Expr, exponent: Expr) -> Expr:
        if dtypes.is_integer(base.dtype):
            return _integer_power(base, exponent)
        plain = _PLAIN_POWERS.get(constant_value(exponent))
        return plain(base) if plain else apply("pow", base, exponent)

    return elementwise(rule, x1, x2, kind=NUMERIC)


@operator()
def atan2(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    return elementwise(lambda a, b: apply("atan2", a, b), x1, x2, kind=FLOAT)


@operator()
def log_add_exp(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    def rule(a: Expr, b: Expr) -> Expr:
        gap = select(apply("eq", a, b), 0.0, -apply("abs", a - b))  # equal infinities have no difference
        return apply("max", a, b) + apply("log1p", apply("exp", gap))

    return elementwise(rule, x1, x2, kind=FLOAT)


@operator()
def copysign(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    return elementwise(lambda a, b: select(bits_of(b) < 0, -apply("abs", a), apply("abs", a)), x1, x2, kind=FLOAT)


@operator()
def maximum(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    """The greater operand, or NaN if either is."""
    return elementwise(lambda a, b: apply("max", a, b), x1, x2)


@operator()
def minimum(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    """The lesser operand, or NaN if either is."""
    return elementwise(lambda a, b: apply("min", a, b), x1, x2)


@operator()
def clip(x: Tensor, min: Tensor | Scalar, max: Tensor | Scalar) -> Tensor:
    return elementwise(lambda value, low, high: apply("min", apply("max", value, low), high), x, min, max)


@gradient_of(clip)
def _clip_gradient(gradient: Value, result: Value, x: Value, min: Value, max: Value) -> list[Value | None]:
    """At a bound, all of it goes to `x`."""
    is_inside, is_low = (x >= min) & (x <= max), (x < min) & ops.less(result, max)
    chosen = (is_inside, is_low, ~(is_inside | is_low))
    return [
        ops.collapse_sum_like(ops.where(holds, gradient, 0), like) if isinstance(like.type, TensorType) else None
        for holds, like in zip(chosen, (x, min, max), strict=True)
    ]


@operator()
def ewise_fma(x1: Tensor | Scalar, x2: Tensor | Scalar, x3: Tensor | Scalar) -> Tensor:
    """`x1 * x2 + x3`."""
    return elementwise(lambda a, b, c: a * b + c, x1, x2, x3, kind=NUMERIC)


@operator()
def where(condition: Tensor, x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    BOOL.check(condition.dtype, "conditions")
    dtype = operand_dtype((x1, x2))
    shape, checks = broadcast_shapes(*(x.shape for x in (condition, x1, x2) if isinstance(x, Tensor)))

    def element(*index: Dim) -> Expr:
        return select(broadcast_read(condition, index, "bool"), *(broadcast_read(x, index, dtype) for x in (x1, x2)))

    return compute(shape, element, dtype, checks)


def _comparison(op: str, x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    # A number is first rounded to the tensor's dtype, so that a float16 0.1 equals 0.1.
    dtype = operand_dtype((x1, x2))
    left, right = (constant_value(const(x, dtype)) if isinstance(x, int | float) else x for x in (x1, x2))
    assert left is not None and right is not None
    return elementwise(lambda a, b: apply(op, a, b), left, right, result="bool")


@operator()
def equal(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    return _comparison("eq", x1, x2)


@operator()
def not_equal(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    return _comparison("ne", x1, x2)


@operator()
def less(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    return _comparison("lt", x1, x2)


@operator()
def less_equal(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    return _comparison("le", x1, x2)


@operator()
def greater(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    return _comparison("lt", x2, x1)


@operator()
def greater_equal(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    return _comparison("le", x2, x1)


def _logical(op: str, x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    return elementwise(lambda a, b: apply(op, cast(a, "bool"), cast(b, "bool")), x1, x2, result="bool")


@operator()
def logical_and(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    return _logical("and", x1, x2)


@operator()
def logical_or(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    return _logical("or", x1, x2)


@operator()
def logical_xor(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    return _logical("xor", x1, x2)


@operator()
def bitwise_and(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    return elementwise(lambda a, b: a & b, x1, x2, kind=BITS)


@operator()
def bitwise_or(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    return elementwise(lambda a, b: a | b, x1, x2, kind=BITS)


@operator()
def bitwise_xor(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    return elementwise(lambda a, b: a ^ b, x1, x2, kind=BITS)


@operator()
def left_shift(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    return elementwise(lambda a, b: a << b, x1, x2, kind=INTEGER)


@operator()
def right_shift(x1: Tensor | Scalar, x2: Tensor | Scalar) -> Tensor:
    """Shifts in copies of the sign bit if the dtype is signed, and zeros if not."""
    return elementwise(lambda a, b: a >> b, x1, x2, kind=INTEGER)
