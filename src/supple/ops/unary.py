"""Functions of one tensor, element by element, and conversions of its dtype."""

from __future__ import annotations

import math
from collections.abc import Callable

from supple import dtypes
from supple.errors import SuppleTypeError
from supple.ir.expr import Expr as Value
from supple.kernel.expr import Expr
from supple.kernel.scalar import UNARY_MATH, apply, cast, const, reinterpret
from supple.kernel.tensor import Tensor, compute
from supple.ops.arithmetic import bits_of, is_infinite, is_nan
from supple.ops.broadcasting import converted, elementwise
from supple.ops.define import gradient_of, operator
from supple.ops.validate import BITS, FLOAT, NUMERIC


def _function(name: str) -> Callable[[Tensor], Tensor]:
    def define(x: Tensor) -> Tensor:
        return elementwise(lambda value: apply(name, value), x, kind=FLOAT)

    return define


def _rounding(name: str) -> Callable[[Tensor], Tensor]:
    def define(x: Tensor) -> Tensor:
        return elementwise(lambda value: apply(name, value), x) if dtypes.is_float(x.dtype) else x

    return define


# The scalar functions of kernels are operators under the same names.
for _name in ("sqrt", *UNARY_MATH):
    operator(name=_name)(_function(_name))
for _name in ("floor", "ceil", "trunc", "round"):
    operator(name=_name)(_rounding(_name))


@operator()
def negative(x: Tensor) -> Tensor:
    return elementwise(lambda value: -value, x, kind=NUMERIC)


@operator()
def abs_(x: Tensor) -> Tensor:
    return elementwise(lambda value: apply("abs", value), x, kind=NUMERIC)


@operator()
def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1. NaN gives 0."""
    return elementwise(lambda value: cast(value > 0, value.dtype) - cast(value < 0, value.dtype), x, kind=NUMERIC)


@operator()
def square(x: Tensor) -> Tensor:
    return elementwise(lambda value: value * value, x, kind=NUMERIC)


@operator()
def rsqrt(x: Tensor) -> Tensor:
    return elementwise(lambda value: 1 / apply("sqrt", value), x, kind=FLOAT)


@operator()
def sigmoid(x: Tensor) -> Tensor:
    return elementwise(lambda value: 1 / (1 + apply("exp", -value)), x, kind=FLOAT)


@gradient_of(sigmoid)
def _sigmoid_gradient(gradient: Value, result: Value, x: Value) -> list[Value]:
    return [gradient * result * (1 - result)]


@operator()
def logical_not(x: Tensor) -> Tensor:
    return elementwise(lambda value: ~cast(value, "bool"), x, result="bool")


@operator()
def bitwise_not(x: Tensor) -> Tensor:
    return elementwise(lambda value: ~value, x, kind=BITS)


def _classify(x: Tensor, test: Callable[[Expr], Expr], of_integers: bool) -> Tensor:
    return elementwise(test if dtypes.is_float(x.dtype) else lambda _: const(of_integers, "bool"), x, result="bool")


@operator()
def isnan(x: Tensor) -> Tensor:
    return _classify(x, is_nan, False)


@operator()
def isinf(x: Tensor) -> Tensor:
    return _classify(x, is_infinite, False)


@operator()
def isfinite(x: Tensor) -> Tensor:
    return _classify(x, lambda value: apply("abs", value) < math.inf, True)


@operator()
def signbit(x: Tensor) -> Tensor:
    """Whether the sign is negative, as that of -0.0 is."""
    return elementwise(lambda value: (bits_of(value) if dtypes.is_float(x.dtype) else value) < 0, x, result="bool")


@operator()
def astype(x: Tensor, dtype: str) -> Tensor:
    """Converts by value. Floats become integers by rounding towards zero, and anything but zero is true."""
    return converted(x, dtypes.canonical(dtype))


@operator()
def reinterpret_(x: Tensor, dtype: str) -> Tensor:
    """The same bits, read as another dtype of the same size."""
    target = NUMERIC.check(dtypes.canonical(dtype))
    if dtypes.BITS[NUMERIC.check(x.dtype)] != dtypes.BITS[target]:
        raise SuppleTypeError(f"{x.dtype} and {target} differ in size; use memory.view")
    return compute(x.shape, lambda *index: reinterpret(x[index], target), target)
