"""Operators that work element by element. Activations that Supple lacks come from the standard's function bodies."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from onnx import TensorProto

from supple import dtypes, ops
from supple.errors import UnsupportedError
from supple.frontends.onnx.coded import Text
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.folding import known_integers
from supple.frontends.onnx.scope import stretched
from supple.frontends.onnx.tensors import dtype_for
from supple.ir.expr import OPERATORS, Expr
from supple.ir.values import cast, dtype_of, shape_of
from supple.ops import validate

_SAME_NAME = (
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf", "Exp", "Expm1", "Floor"),
    *("IsNaN", "Log", "Log1p", "Round", "Sigmoid", "Sin", "Sinh", "Sqrt", "Tan", "Tanh"),
)
_UNARY = {
    **{name: name.lower() for name in _SAME_NAME},
    **{"Neg": "negative", "Not": "logical_not", "BitwiseNot": "bitwise_not", "Relu": "nn.relu"},
}
_FOLDS = {
    **{"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide"},
    **{"Sum": "add", "Max": "maximum", "Min": "minimum", "Equal": "equal"},
    **{"Less": "less", "LessOrEqual": "less_equal", "Greater": "greater", "GreaterOrEqual": "greater_equal"},
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
}


def _unary(op: Callable[[Expr], Expr]) -> Callable[[Node, Expr], Expr]:
    return lambda node, x: op(x)


def _fold(op: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    return lambda node, *operands: reduce(op, node.scope.broadcast(*operands))


for _name, _operator in _UNARY.items():
    converts(_name)(_unary(OPERATORS[_operator]))
for _name, _operator in _FOLDS.items():
    converts(_name)(_fold(OPERATORS[_operator]))


@converts("Identity")
def identity(node: Node, x: Expr) -> Expr:
    return x


@converts("Reciprocal")
def reciprocal(node: Node, x: Expr) -> Expr:
    return ops.divide(1, x)


@converts("Sign")
def sign(node: Node, x: Expr) -> Expr:
    return ops.where(ops.isnan(x), x, ops.sign(x))


@converts("IsInf")
def is_infinite(node: Node, x: Expr, *, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    below = ops.logical_and(ops.equal(x, -math.inf), ops.full((), bool(detect_negative)))
    return ops.logical_or(below, ops.logical_and(ops.equal(x, math.inf), ops.full((), bool(detect_positive))))


@converts("Mean")
def mean(node: Node, *operands: Expr) -> Expr:
    return ops.divide(reduce(ops.add, node.scope.broadcast(*operands)), len(operands))


@converts("Mod")
def modulo(node: Node, a: Expr, b: Expr, *, fmod: int = 0) -> Expr:
    return (ops.mod if fmod else ops.floor_mod)(*node.scope.broadcast(a, b))


def _may_round(x: Expr) -> bool:
    """Whether `x` may hold an integer that float32 does not."""
    if not dtypes.is_integer(dtype_of(x)):
        return False
    values = known_integers(x) or dtypes.limits(dtype_of(x))
    return not all(isinstance(value, int) and abs(value) <= 1 << 24 for value in values)


@converts("Pow")
def power(node: Node, base: Expr, exponent: Expr) -> Expr:
    kinds = dtype_of(base), dtype_of(exponent)
    if dtypes.is_float(kinds[0]):
        # The base's own dtype will do if it holds every exponent that gives a result in range.
        wide = "float64" if "float64" in kinds else dtypes.widened(kinds[0]) if kinds[0] != kinds[1] else kinds[0]
    else:
        wide = "float64" if dtypes.is_float(kinds[1]) else kinds[0] if kinds[0] == kinds[1] else "int64"
    base, exponent = node.scope.broadcast(cast(base, wide), exponent)
    result = ops.power(base, cast(exponent, wide))
    if wide == "float32" and _may_round(exponent):  # which leaves it even, and so loses the sign
        is_odd = ops.equal(ops.floor_mod(cast(exponent, "float64"), 2), 1)
        result = ops.copysign(result, ops.where(is_odd, base, 1))
    return cast(result, kinds[0])


@converts("BitShift")
def shift(node: Node, x: Expr, count: Expr, *, direction: str) -> Expr:
    validate.choice(direction, ("LEFT", "RIGHT"), "direction")
    return (ops.left_shift if direction == "LEFT" else ops.right_shift)(*node.scope.broadcast(x, count))


@converts("Where")
def where(node: Node, condition: Expr, x: Expr, y: Expr) -> Expr:
    return ops.where(*node.scope.broadcast(condition, x, y))


@converts("Clip")
def clip(node: Node, x: Expr, min: Expr | float | None = None, max: Expr | float | None = None) -> Expr:
    bounds = zip((min, max), dtypes.limits(dtype_of(x)), strict=True)
    return ops.clip(
        x, *(limit if b is None else node.scope.number(b) if isinstance(b, Expr) else b for b, limit in bounds)
    )


# `saturate` and `round_mode` are about 8-bit floats only.
@converts("Cast")
def cast_to(node: Node, x: Expr, *, to: int, saturate: int = 1, round_mode: str = "up") -> Expr:
    if not isinstance(x, Text):
        return cast(x, dtype_for(to))
    if to != TensorProto.STRING:
        raise UnsupportedError("Supple does not read numbers from strings")
    return x


@converts("CastLike")
def cast_like(node: Node, x: Expr, like: Expr, *, saturate: int = 1, round_mode: str = "up") -> Expr:
    return cast(x, dtype_of(like))


@converts("BitCast")
def bit_cast(node: Node, x: Expr, *, to: int) -> Expr:
    target = dtype_for(to)
    bits = ops.reinterpret(cast(x, "uint8") if dtype_of(x) == "bool" else x, "uint8" if target == "bool" else target)
    return cast(bits, target)


@converts("Dropout")
def dropout(
    node: Node, x: Expr, ratio: Expr | float | None = None, training: Expr | None = None, *, seed: int = 0
) -> tuple[Expr, Expr]:
    if training is not None:
        drops = ops.logical_and(training, ops.not_equal(ratio, 0)) if isinstance(ratio, Expr) else training
        node.scope.assume(ops.logical_not(drops), "Dropout: Supple runs inference, and does not drop at random")
    return x, ops.ones(shape_of(x), "bool" if node.version >= 10 else dtype_of(x))


@converts("LeakyRelu")
def leaky_relu(node: Node, x: Expr, *, alpha: float = 0.01) -> Expr:
    return ops.nn.leakyrelu(x, alpha)


@converts("PRelu")
def parametric_relu(node: Node, x: Expr, slope: Expr) -> Expr:
    return ops.where(x < 0, x * stretched(slope, shape_of(x)), x)


@converts("Elu")
def elu(node: Node, x: Expr, *, alpha: float = 1.0) -> Expr:
    return ops.nn.elu(x, alpha)


@converts("Selu")
def selu(node: Node, x: Expr, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Expr:
    return ops.nn.elu(x, alpha, gamma)


@converts("Softplus")
def softplus(node: Node, x: Expr) -> Expr:
    return ops.nn.softplus(x, threshold=40.0)  # where it equals `x` even in float64


@converts("Gelu")
def gelu(node: Node, x: Expr, *, approximate: str = "none") -> Expr:
    validate.choice(approximate, ("none", "tanh"), "approximate")
    if approximate == "none":
        return ops.nn.gelu(x)
    # As a sigmoid, since `1 + tanh` cancels for negative inputs, and the standard's tests ask for relative precision.
    wide = cast(x, dtypes.widened(dtype_of(x)))
    return cast(wide * ops.sigmoid((wide + wide**3 * 0.044715) * math.sqrt(8 / math.pi)), dtype_of(x))
