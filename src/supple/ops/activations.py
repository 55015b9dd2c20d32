"""Activation functions, in forms that neither overflow nor lose NaN."""

from __future__ import annotations

import math

from supple import dtypes, ops
from supple.arith import Dim
from supple.ir.expr import Expr as Value
from supple.kernel.expr import Expr
from supple.kernel.scalar import apply, cast, select
from supple.kernel.tensor import Tensor, compute
from supple.ops import validate
from supple.ops.broadcasting import elementwise, require_broadcast
from supple.ops.define import gradient_of, operator
from supple.ops.validate import FLOAT, NUMERIC


@operator("nn")
def relu(data: Tensor) -> Tensor:
    return elementwise(lambda x: apply("max", x, 0), data, kind=NUMERIC)


@gradient_of(relu)
def _relu_gradient(gradient: Value, result: Value, data: Value) -> list[Value]:
    return [ops.where(result <= 0, 0, gradient)]


@operator("nn")
def relu6(data: Tensor) -> Tensor:
    return elementwise(lambda x: apply("min", apply("max", x, 0), 6), data, kind=NUMERIC)


@gradient_of(relu6)
def _relu6_gradient(gradient: Value, result: Value, data: Value) -> list[Value]:
    return [ops.where((result <= 0) | (result >= 6), 0, gradient)]


@operator("nn")
def leakyrelu(data: Tensor, alpha: float = 0.01) -> Tensor:
    slope = validate.number(alpha, "alpha")
    return elementwise(lambda x: select(x > 0, x, x * slope), data, kind=FLOAT)


@operator("nn")
def prelu(data: Tensor, alpha: Tensor, axis: int = 1) -> Tensor:
    """A leaky ReLU with a slope for each position on `axis`."""
    dtype, along = validate.same_dtype((data, alpha), FLOAT), validate.axis(axis, data.ndim)
    validate.rank(alpha, "alpha", 1)
    wide = dtypes.widened(dtype)

    def element(*index: Dim) -> Expr:
        x, slope = cast(data[index], wide), cast(alpha[0 if alpha.shape == (1,) else index[along]], wide)
        return cast(select(x > 0, x, x * slope), dtype)

    return compute(data.shape, element, dtype, require_broadcast(alpha.shape, [data.shape[along]], "alpha"))


@operator("nn")
def gelu(data: Tensor) -> Tensor:
    return elementwise(lambda x: x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5))), data, kind=FLOAT)


@operator("nn")
def gelu_tanh(data: Tensor) -> Tensor:
    def rule(x: Expr) -> Expr:
        return x * 0.5 * (1 + apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))

    return elementwise(rule, data, kind=FLOAT)


@operator("nn")
def silu(data: Tensor) -> Tensor:
    return elementwise(lambda x: x / (1 + apply("exp", -x)), data, kind=FLOAT)


@gradient_of(silu)
def _silu_gradient(gradient: Value, result: Value, data: Value) -> list[Value]:
    gate = ops.sigmoid(data)
    return [gradient * gate * (1 + data * (1 - gate))]


def _exponential_unit(data: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    def rule(x: Expr) -> Expr:
        return select(x > 0, x * scale, apply("expm1", x * input_scale) * (alpha * scale))

    return elementwise(rule, data, kind=FLOAT)


@operator("nn")
def elu(data: Tensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Tensor:
    """`scale * x` above zero, and `scale * alpha * expm1(input_scale * x)` elsewhere."""
    named = {"alpha": alpha, "scale": scale, "input_scale": input_scale}
    return _exponential_unit(data, *(validate.number(value, name) for name, value in named.items()))


@operator("nn")
def selu(data: Tensor) -> Tensor:
    return _exponential_unit(data, 1.6732632423543772, 1.0507009873554805, 1.0)


@operator("nn")
def softplus(data: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, which is taken to be `x` where `beta * x` is above `threshold`."""
    rate, limit = validate.number(beta, "beta"), validate.number(threshold, "threshold")
    return elementwise(
        lambda x: select(x * rate > limit, x, apply("log1p", apply("exp", x * rate)) / rate), data, kind=FLOAT
    )
