"""Spells out mathematical functions, dot operations and arithmetic on halves in the operations that every target has.

Those are, on float32 and float64: the four signs, `neg`, `abs`, `min`, `max`, comparisons, choices, `sqrt`, the
roundings and `fma`; every operation on integers; casts that involve no half type; and bitwise casts.

The expansions have no branches and no loads, so they work on any number of lanes. They are right for NaN, the
infinities, signed zeros and subnormal numbers, and hold their error bounds whether or not `fma` is fused.
"""

from __future__ import annotations

from collections.abc import Callable

from supple import dtypes
from supple.kernel.expr import Apply, Cast, Expr
from supple.kernel.scalar import apply, cast, reinterpret
from supple.kernel.vector_math import (
    division,
    dots,
    error_function,
    exponential,
    half,
    inverse_trigonometric,
    logarithm,
    power,
    trigonometric,
)
from supple.kernel.vector_math.exponential import exp_of_non_positive

__all__ = ["FUNCTIONS", "exp_of_non_positive", "expand"]

# Each function, and the bound on its error in ulps, for float32 and float64 alike. A bound of 0 means PyTorch's bits.
FUNCTIONS: dict[str, tuple[Callable[..., Expr], float]] = {
    "exp": (exponential.exp, 3),
    "exp2": (exponential.exp2, 1.5),
    "expm1": (exponential.expm1, 2.5),
    "sinh": (exponential.sinh, 2),
    "cosh": (exponential.cosh, 2),
    "tanh": (exponential.tanh, 3.5),
    "log": (logarithm.log, 1.5),
    "log2": (logarithm.log2, 1),
    "log10": (logarithm.log10, 1),
    "log1p": (logarithm.log1p, 1.5),
    "asinh": (logarithm.asinh, 2.5),
    "acosh": (logarithm.acosh, 2.5),
    "atanh": (logarithm.atanh, 2.5),
    "erf": (error_function.erf, 3),
    "erfc": (error_function.erfc, 6),
    "sin": (trigonometric.sin, 2.5),
    "cos": (trigonometric.cos, 2.5),
    "tan": (trigonometric.tan, 4.5),
    "asin": (inverse_trigonometric.asin, 2.5),
    "acos": (inverse_trigonometric.acos, 2),
    "atan": (inverse_trigonometric.atan, 2),
    "atan2": (inverse_trigonometric.atan2, 2.5),
    "pow": (power.power, 1.5),
    "floordiv": (division.floordiv, 0),
    "floormod": (division.floormod, 0),
    "truncdiv": (division.truncdiv, 0),
    "truncmod": (division.truncmod, 0),
}


def expand(node: Expr, converts_float16: bool = False) -> Expr:
    """`node` in basic operations, given that its operands are. Apply it from the leaves up, with `walk.rewrite`.

    With `converts_float16`, the casts between float16 and float32 count as basic.
    """

    def widen(x: Expr) -> Expr:
        if not dtypes.is_half(x.dtype):
            return x
        wide = cast(x, "float32")
        return half.widen(x) if isinstance(wide, Cast) and not (converts_float16 and x.dtype == "float16") else wide

    def convert(x: Expr, dtype: str) -> Expr:
        # As in PyTorch, everything reaches a half type by way of float32.
        wide = cast(x, dtypes.widened(dtype))
        is_basic = not dtypes.is_half(dtype) or (converts_float16 and dtype == "float16")
        return cast(wide, dtype) if is_basic else half.narrow(wide, dtype)

    match node:
        case Cast(value, dtype, False) if dtypes.is_half(value.dtype) or dtypes.is_half(dtype):
            return convert(widen(value), dtype)
        case Apply("word2" | "word4", parts):
            return dots.spelled_word(*parts)
        case Apply(op, args) if op in dots.DOTS:
            return dots.DOTS[op](*args)
        case Apply("select" | "if_then_else"):
            return node
        case Apply("neg" | "abs" as op, (x,)) if dtypes.is_half(x.dtype):
            bits = reinterpret(x, "uint16")
            return reinterpret(bits ^ 0x8000 if op == "neg" else bits & 0x7FFF, x.dtype)
        case Apply(op, args) if dtypes.is_half(args[0].dtype):
            return convert(expand(apply(op, *map(widen, args))), node.dtype)
        case Apply(op, args) if op in FUNCTIONS and dtypes.is_float(node.dtype):
            return FUNCTIONS[op][0](*args)
    return node
