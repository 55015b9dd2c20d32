"""Converters of operators that work element by element, with PyTorch's type promotion."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from supple import dtypes, ops
from supple.frontends.torch.aten.common import as_tensor, as_value, aten, broadcast, named, prims, promoted, widened
from supple.frontends.torch.convert import Context, Declined, Operand, converts, define
from supple.ir.expr import OPERATORS, Expr
from supple.ir.values import cast, dtype_of
from supple.kernel.scalar import UNARY_MATH

# Supple's operator, and the ATen operators that are it once their operands have the dtype of the result.
_UNARY = {
    **{name: name for name in (*UNARY_MATH, "sqrt", "rsqrt", "sigmoid", "floor", "ceil", "trunc", "round", "abs")},
    "negative": "neg _neg_view", "bitwise_not": "bitwise_not", "square": "square", "nn.relu": "relu",
    "nn.relu6": "relu6", "nn.silu": "silu", "nn.selu": "selu",
}  # fmt: skip
_BINARY = {
    "maximum": "maximum", "minimum": "minimum", "power": "pow", "atan2": "atan2", "log_add_exp": "logaddexp",
    "copysign": "copysign", "floor_divide": "floor_divide", "bitwise_and": "bitwise_and __and__",
    "bitwise_or": "bitwise_or __or__", "bitwise_xor": "bitwise_xor __xor__",
    "left_shift": "bitwise_left_shift __lshift__ shift_left",
    "right_shift": "bitwise_right_shift __rshift__ shift_right_arithmetic",
}  # fmt: skip
_COMPARISONS = {
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}
_TESTS = ("isnan", "isinf", "isfinite", "signbit", "logical_not")


def _unary(op: Callable[..., Expr], call: Context, x: Operand) -> Expr:
    return op(as_tensor(x, call.dtype))


def _binary(op: Callable[..., Expr], call: Context, x: Operand, y: Operand) -> Expr:
    return op(*promoted((x, y), call.dtype))


def _comparison(op: Callable[..., Expr], call: Context, x: Operand, y: Operand) -> Expr:
    return op(*promoted((x, y), call.common_dtype(0, 1)))


def _test(op: Callable[..., Expr], call: Context, x: Expr) -> Expr:
    return op(x)


def _remainder(op: Callable[..., Expr], call: Context, x: Operand, y: Operand) -> Expr:
    """Unlike in other arithmetic, PyTorch rounds a number to a half type here."""
    return op(as_tensor(x, call.dtype), as_tensor(y, call.dtype))


for _rule, _table in (
    (_unary, _UNARY),
    (_binary, _BINARY),
    (_binary, {name: name for name in ("logical_and", "logical_or", "logical_xor")}),
    (_comparison, _COMPARISONS),
    (_test, {name: name for name in _TESTS}),
    (_remainder, {"floor_mod": "remainder", "mod": "fmod"}),
):
    for _name, _aten_names in _table.items():
        define(named(_aten_names), partial(_rule, OPERATORS[_name]))

define([aten.max.other], partial(_binary, ops.maximum))
define([aten.min.other], partial(_binary, ops.minimum))
define([aten.sign, aten.sgn, prims.sign], lambda call, x: x if call.dtype == "bool" else ops.sign(x))
define(named("reciprocal"), lambda call, x: 1 / cast(x, call.dtype))
define(aten.gelu, lambda call, x, approximate: (ops.nn.gelu_tanh if approximate == "tanh" else ops.nn.gelu)(x))


def _arithmetic(call: Context, x: Operand, y: Operand) -> list[Operand]:
    mixed = any(isinstance(value, Expr) and dtype_of(value) != call.dtype for value in (x, y))
    return promoted(widened(call, x, y), dtypes.widened(call.dtype)) if mixed else promoted((x, y), call.dtype)


def _scaled_pair(call: Context, x: Operand, y: Operand, alpha: Operand) -> list[Operand]:
    if alpha == 1:
        return _arithmetic(call, x, y)
    wide = dtypes.widened(call.dtype)
    x, y, alpha = widened(call, x, y, alpha)
    return [as_value(x, wide), ops.multiply(*promoted((y, alpha), wide))]


@converts(*named("add"))
def add(call: Context, x: Operand, y: Operand, alpha: Operand = 1) -> Expr:
    return ops.add(*_scaled_pair(call, x, y, alpha))


@converts(*named("sub"))
def subtract(call: Context, x: Operand, y: Operand, alpha: Operand = 1) -> Expr:
    return ops.subtract(*_scaled_pair(call, x, y, alpha))


define(aten.rsub, lambda call, x, y, alpha: subtract(call, y, x, alpha))
define(named("mul"), lambda call, x, y: ops.multiply(*_arithmetic(call, x, y)))


@converts(*named("div true_divide"))
def divide(call: Context, x: Operand, y: Operand, rounding_mode: str | None = None) -> Expr:
    if rounding_mode == "floor":
        return ops.floor_divide(*_arithmetic(call, x, y))
    quotient = ops.divide(*_arithmetic(call, x, y))
    return ops.trunc(quotient) if rounding_mode == "trunc" else quotient


@converts(aten.round.decimals)
def round_(call: Context, x: Expr, *, decimals: int) -> Expr:
    (wide,), scale = widened(call, x), 10.0 ** abs(decimals)
    if not dtypes.is_float(call.dtype):
        raise Declined("integers")
    return ops.multiply(ops.round(wide / scale), scale) if decimals < 0 else ops.divide(ops.round(wide * scale), scale)


def _skipping_nan(op: Callable[..., Expr], call: Context, x: Operand, y: Operand) -> Expr:
    x, y = as_tensor(x, call.dtype), as_tensor(y, call.dtype)
    return ops.where(ops.isnan(x), y, ops.where(ops.isnan(y), x, op(x, y)))


define(named("fmax"), partial(_skipping_nan, ops.maximum))
define(named("fmin"), partial(_skipping_nan, ops.minimum))


@converts(*named("hypot"))
def hypot(call: Context, x: Expr, y: Expr) -> Expr:
    """Squares only the ratio of the sides, which cannot overflow."""
    a, b = (ops.abs(side) for side in widened(call, x, y))
    long, short = ops.maximum(a, b), ops.minimum(a, b)
    length = ops.where(ops.equal(long, 0), long, long * ops.sqrt(1 + ops.square(short / long)))
    return ops.where(ops.logical_or(ops.isinf(a), ops.isinf(b)), math.inf, length)


@converts(aten.clamp, aten.clip, aten.clamp_min, aten.hardtanh)
def clamp(call: Context, x: Expr, low: Operand | None = None, high: Operand | None = None) -> Expr:
    x = cast(x, call.dtype)
    x = x if low is None else ops.maximum(x, as_value(low, call.dtype))
    return x if high is None else ops.minimum(x, as_value(high, call.dtype))


define(aten.clamp_max, lambda call, x, high: clamp(call, x, None, high))


@converts(aten.where, prims.where)
def where(call: Context, condition: Expr, x: Operand, y: Operand) -> Expr:
    return ops.where(cast(condition, "bool"), *promoted((x, y), call.dtype))


define(aten.masked_fill, lambda call, x, mask, value: where(call, mask, value, x))


def _with_constants(op: Callable[..., Expr], call: Context, x: Expr, *parameters: Operand) -> Expr:
    if not all(isinstance(parameter, int | float) for parameter in parameters):
        raise Declined("parameters that change from call to call")
    return op(x, *parameters)


define(aten.leaky_relu, partial(_with_constants, ops.nn.leakyrelu))
define(aten.elu, partial(_with_constants, ops.nn.elu))
define(aten.softplus, partial(_with_constants, ops.nn.softplus))


@converts(*named("""to _to_copy type_as clone contiguous alias detach lift_fresh lift_fresh_copy resolve_conj
                    resolve_neg positive alias_copy detach_copy convert_element_type view_of"""))  # fmt: skip
def unchanged(call: Context, x: Expr, *arguments: Any, **options: Any) -> Expr:
    """These change at most the dtype, which the importer sees to."""
    return x


@converts(aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
def dropout(call: Context, x: Expr, probability: float, train: bool) -> Expr:
    if train and probability != 0:
        raise Declined("training")
    return x


define(aten.copy.default, lambda call, x, source: broadcast(as_tensor(source, call.dtype), call.shape))
