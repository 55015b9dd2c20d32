"""Constructors of scalar expressions. They check dtypes, and simplify only in ways that change no value."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import supple.kernel.expr as nodes
from supple import arith, dtypes
from supple.arith import Dim, Sym
from supple.errors import SuppleTypeError

_ANY, _NUMBER, _FLOAT, _INTEGER, _BITS = "any", "numeric", "floating-point", "integer", "integer or bool"

# Functions that `kernel.vector_math` spells out in the other operations.
UNARY_MATH = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "tanh"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
)

# Each operation's operand count and the dtypes that it takes. All operands have one dtype, but for the leading bool of
# the two choices. Integers wrap around. The four divisions do not trap: by 0, integers give 0.
OPERATIONS: dict[str, tuple[int, str]] = {
    **dict.fromkeys(("add", "sub", "mul"), (2, _NUMBER)),
    **dict.fromkeys(("floordiv", "floormod", "truncdiv", "truncmod"), (2, _NUMBER)),
    **dict.fromkeys(("neg", "abs"), (1, _NUMBER)),
    **dict.fromkeys(("min", "max"), (2, _ANY)),  # NaN if either operand is
    **dict.fromkeys(("eq", "ne", "lt", "le"), (2, _ANY)),
    **dict.fromkeys(("and", "or", "xor"), (2, _BITS)),
    "not": (1, _BITS),
    **dict.fromkeys(("shift_left", "shift_right"), (2, _INTEGER)),  # a count out of range shifts every bit out
    **dict.fromkeys(("div", "pow", "atan2"), (2, _FLOAT)),
    **dict.fromkeys(("sqrt", "floor", "ceil", "trunc", "round", *UNARY_MATH), (1, _FLOAT)),  # ties round to even
    "fma": (3, _FLOAT),  # fused where the CPU can
    "select": (3, _ANY),  # evaluates both choices
    "if_then_else": (3, _ANY),  # loads and checks only in the chosen one
}

# Those that only schedules use, which are no part of the public `T`. See `kernel.vector_math.dots`.
INTERNAL_OPERATIONS: dict[str, tuple[int, str]] = {
    "word2": (2, "16-bit"),
    "word4": (4, "8-bit"),
    **dict.fromkeys(("dot_u8s8", "dot_s8s8", "dot_halves", "dot_s16"), (3, "int32")),
    "dot_bf16": (3, "float32"),
}
OPERATIONS |= INTERNAL_OPERATIONS

_ACCEPTS: dict[str, Callable[[str], bool]] = {
    _ANY: lambda dtype: True,
    _NUMBER: lambda dtype: dtype != "bool",
    _FLOAT: dtypes.is_float,
    _INTEGER: dtypes.is_integer,
    _BITS: lambda dtype: not dtypes.is_float(dtype),
    "8-bit": lambda dtype: dtype in ("int8", "uint8"),
    "16-bit": lambda dtype: dtypes.BITS[dtype] == 16,
    "int32": lambda dtype: dtype == "int32",
    "float32": lambda dtype: dtype == "float32",
}

_INDEX_RULES: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "min": arith.minimum,
    "max": arith.maximum,
    "floordiv": operator.floordiv,
    "floormod": operator.mod,
}

# A comparison of indices: what proves it, and what proves its opposite.
_INDEX_PROOFS: dict[str, tuple[Callable[[Dim, Dim], bool], Callable[[Dim, Dim], bool]]] = {
    "eq": (arith.prove_eq, arith.prove_ne),
    "ne": (arith.prove_ne, arith.prove_eq),
    "lt": (arith.prove_lt, lambda a, b: arith.prove_le(b, a)),
    "le": (arith.prove_le, lambda a, b: arith.prove_lt(b, a)),
}

_SMALL = 1 << 32  # Symbolic integers do not wrap around, so only modest ones stand in for int64 arithmetic.


def const(value: int | float | bool, dtype: str) -> nodes.Expr:
    """`value`, rounded or wrapped into `dtype`."""
    if dtype == "bool":
        return nodes.Const(bool(value), dtype)
    if dtypes.is_float(dtype):
        with np.errstate(over="ignore"):
            return nodes.Const(float(np.array(float(value)).astype(dtypes.to_numpy(dtype))), dtype)
    if isinstance(value, float) and not value.is_integer():
        raise SuppleTypeError(f"{value} is not a value of {dtype}")
    lowest = int(dtypes.limits(dtype)[0])
    wrapped = (int(value) - lowest) % (1 << dtypes.BITS[dtype]) + lowest
    return nodes.Index(wrapped) if dtype == "int64" else nodes.Const(wrapped, dtype)


def constant_value(x: nodes.Expr) -> int | float | bool | None:
    return x.value if isinstance(x, nodes.Const | nodes.Index) and not isinstance(x.value, Sym) else None


def as_expr(x: nodes.Operand, dtype: str | None = None) -> nodes.Expr:
    """`x` as an expression. A number or a symbolic integer takes `dtype`, if that is given."""
    if isinstance(x, nodes.Expr):
        return x
    if isinstance(x, Sym):
        return cast(nodes.Index(x), dtype or "int64")
    if not isinstance(x, int | float):
        raise SuppleTypeError(f"expected a scalar, got {type(x).__name__}")
    return const(x, dtype or ("bool" if isinstance(x, bool) else "int64" if isinstance(x, int) else "float32"))


def indices(index: nodes.Operand | tuple[nodes.Operand, ...]) -> tuple[nodes.Expr, ...]:
    positions = [as_expr(x) for x in (index if isinstance(index, tuple) else (index,))]
    for position in positions:
        if not dtypes.is_integer(position.dtype):
            raise SuppleTypeError(f"an index must be an integer, not {position.dtype}")
    return tuple(cast(position, "int64") for position in positions)


def cast(x: nodes.Operand, dtype: str) -> nodes.Expr:
    value = as_expr(x, "float64" if isinstance(x, float) else None)
    if value.dtype == dtype:
        return value
    known = constant_value(value)
    if known is not None and not (isinstance(known, float) and dtypes.is_integer(dtype)):
        return const(known, dtype)
    is_whole = dtypes.is_integer(dtype) and dtypes.is_integer(value.dtype)
    if is_whole and isinstance(value, nodes.Cast) and value.value.dtype == dtype:
        return value.value if dtypes.BITS[value.dtype] >= dtypes.BITS[dtype] else nodes.Cast(value, dtype)
    return nodes.Cast(value, dtype)


def reinterpret(x: nodes.Expr, dtype: str) -> nodes.Expr:
    if dtypes.BITS[x.dtype] != dtypes.BITS[dtype] or "bool" in (x.dtype, dtype):
        raise SuppleTypeError(f"cannot reinterpret {x.dtype} as {dtype}")
    return x if x.dtype == dtype else nodes.Cast(x, dtype, True)


def apply(op: str, *operands: nodes.Operand) -> nodes.Expr:
    """One of `OPERATIONS`. Numbers and symbolic integers take the dtype of the expressions beside them."""
    count, kind = OPERATIONS[op]
    if len(operands) != count:
        raise SuppleTypeError(f"{op}: takes {count} operands, got {len(operands)}")
    is_choice = op in ("select", "if_then_else")
    values = operands[is_choice:]
    stated = [x.dtype for x in values if isinstance(x, nodes.Expr)]
    dtype = stated[0] if stated else "float32" if any(isinstance(x, float) for x in values) else None
    args = tuple(as_expr(x, dtype) for x in values)
    if any(arg.dtype != args[0].dtype for arg in args):
        raise SuppleTypeError(f"{op}: dtypes differ: {' and '.join(arg.dtype for arg in args)}")
    if not _ACCEPTS[kind](args[0].dtype):
        raise SuppleTypeError(f"{op}: takes {kind} operands, not {args[0].dtype}")
    if is_choice:
        args = (as_expr(operands[0]), *args)
        if args[0].dtype != "bool":
            raise SuppleTypeError(f"{op}: the condition must be bool, not {args[0].dtype}")
    simpler = _simplify(op, args)
    return nodes.Apply(op, args) if simpler is None else simpler


def _simplify(op: str, args: tuple[nodes.Expr, ...]) -> nodes.Expr | None:
    dims = [arg.value for arg in args if isinstance(arg, nodes.Index)]
    if len(dims) == len(args) and (folded := _fold_indices(op, dims)) is not None:
        return folded
    known: list[Any] = [constant_value(arg) for arg in args]
    dtype = args[-1].dtype
    match op:
        case "select" | "if_then_else" if known[0] is not None:
            return args[1] if known[0] else args[2]
        case "not" if dtype == "bool" and known[0] is not None:
            return const(not known[0], dtype)
        case "and" | "or" if dtype == "bool":
            for side in (0, 1):
                if known[side] is not None:
                    return args[1 - side] if known[side] == (op == "and") else args[side]
        case "mul" if 1 in known:
            return args[1 - known.index(1)]
        case "add" if 0 in known and not dtypes.is_float(dtype):
            return args[1 - known.index(0)]
    return None


def _fold_indices(op: str, dims: list[Dim]) -> nodes.Expr | None:
    if op in _INDEX_PROOFS:
        holds, fails = _INDEX_PROOFS[op]
        return const(True, "bool") if holds(*dims) else const(False, "bool") if fails(*dims) else None
    if op not in _INDEX_RULES or (op in ("floordiv", "floormod") and not arith.prove_lt(0, dims[1])):
        return None
    result = _INDEX_RULES[op](*dims)
    if isinstance(result, int):
        return const(result, "int64")
    return nodes.Index(result) if all(abs(coefficient) < _SMALL for _, coefficient in arith.terms(result)) else None


def select(condition: nodes.Operand, if_true: nodes.Operand, if_false: nodes.Operand) -> nodes.Expr:
    return apply("select", condition, if_true, if_false)


def if_then_else(condition: nodes.Operand, if_true: nodes.Operand, if_false: nodes.Operand) -> nodes.Expr:
    return apply("if_then_else", condition, if_true, if_false)


def fma(a: nodes.Operand, b: nodes.Operand, addend: nodes.Operand) -> nodes.Expr:
    return apply("fma", a, b, addend)


def multiply_add(a: nodes.Expr, b: nodes.Expr, addend: nodes.Expr) -> nodes.Expr:
    """`a * b + addend` of any dtype, for a dot product."""
    return fma(a, b, addend) if dtypes.is_float(addend.dtype) else addend + a * b


def checked(
    value: nodes.Expr, condition: nodes.Expr, error: nodes.ErrorKind, message: str, *details: nodes.Operand
) -> nodes.Expr:
    if constant_value(condition) is True:
        return value
    return nodes.Checked(value, condition, error, message, indices(details))


def checked_index(index: nodes.Operand, size: Dim, subject: str, wrap: bool = False) -> nodes.Expr:
    """An index into an axis of `size`, or an IndexError about `subject`. With `wrap`, -1 is the last element."""
    (position,) = indices(index)
    inside = (position >= (-size if wrap else 0)) & (position < size)
    value = select(position < 0, position + size, position) if wrap else position
    return checked(value, inside, "IndexError", f"{subject}: index {{}} is out of range for size {{}}", position, size)


def checked_divisor(divisor: nodes.Expr, subject: str) -> nodes.Expr:
    """`divisor`, or a ZeroDivisionError about `subject` if it is the integer 0."""
    if dtypes.is_float(divisor.dtype) or constant_value(divisor):
        return divisor
    return checked(divisor, apply("ne", divisor, 0), "ZeroDivisionError", f"{subject}: integer division by zero")
