"""Translates PyTorch's symbolic scalars, which are sympy expressions. No sympy gets past this file.

An integer becomes a `Dim`. A float or a bool becomes a 0-d tensor. An integer that `arith` cannot express, such as
`int(n * 1.7)`, is computed as a tensor, so that it rounds as Python does, and is then bound like a size that depends on
data. A condition on integers is also a `Dim`, 1 where it holds and 0 elsewhere.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from supple import arith
from supple.arith import Dim, Sym, Symbol
from supple.frontends.torch.convert import Declined, Operand
from supple.ir.builder import Bindings
from supple.ir.expr import OPERATORS, Constant, Expr, MatchCast
from supple.ir.types import ShapeType
from supple.ir.values import cast
from supple.kernel.tensor import Relation, require
from supple.nodes import Names
from supple.ops.calls import call_check

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Traced: TypeAlias = Any
"""A Python number, one of `SYMBOLIC`, or a sympy expression."""

_INTEGER_FOLDS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "Add": operator.add, "Mul": operator.mul, "Min": arith.minimum, "Max": arith.maximum,
    "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv, "Mod": operator.mod, "PythonMod": operator.mod,
    "And": arith.minimum, "Or": arith.maximum,
}  # fmt: skip
_TENSOR_FOLDS = {
    "Add": "add", "Mul": "multiply", "Min": "minimum", "Max": "maximum", "Pow": "power", "PowByNatural": "power",
    "FloatPow": "power", "FloatTrueDiv": "divide", "IntTrueDiv": "divide", "And": "logical_and", "Or": "logical_or",
    **{f"BitwiseFn_{name}": name for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
}  # fmt: skip
_TENSOR_MAPS = {
    "Abs": "abs", "Not": "logical_not", "FloorToInt": "floor", "floor": "floor", "CeilToInt": "ceil", "ceiling": "ceil",
    "TruncToInt": "trunc", "TruncToFloat": "trunc", "RoundToInt": "round",
    **{f"OpaqueUnaryFn_{name}": name for name in ("sqrt", "exp", "log", "log2", "sin", "cos", "tan", "tanh", "atan")},
}  # fmt: skip
_COMPARISONS = {
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
_SHORT_FRACTION = 1 << 12  # a size times or over a fraction with terms this small crosses no integer when it is rounded


class _Inexpressible(Exception):
    """`arith` has no form for the expression."""


def expression(x: Traced) -> Any:
    return x.node.expr if isinstance(x, SYMBOLIC) else sympy.sympify(x)


def free_symbols(x: Traced) -> list[Any]:
    return sorted(expression(x).free_symbols, key=str)


def _dtype(expr: Any) -> str:
    if isinstance(expr, sympy.logic.boolalg.Boolean) and not expr.is_Symbol:
        return "bool"
    return "int64" if expr.is_integer else "float64"


def _at_most(a: Dim, b: Dim) -> Dim:
    return arith.minimum(arith.maximum(b - a + 1, 0), 1)


@dataclass
class Scalars:
    """The scalars in one scope of a function, whose `bindings` compute those that need computing."""

    bindings: Bindings
    names: Names
    known: dict[Any, Dim | Expr] = field(default_factory=dict)

    def is_known(self, x: Traced) -> bool:
        return isinstance(x, int) or not self._unknown(expression(x))

    def _unknown(self, expr: Any) -> list[Any]:
        if expr in self.known:
            return []
        return [expr] if expr.is_Symbol else list(dict.fromkeys(s for x in expr.args for s in self._unknown(x)))

    def new_symbol(self, hint: str, x: Traced = 0) -> Symbol:
        """A variable that can hold `x`."""
        signed = isinstance(x, torch.SymInt) and not x.node.shape_env.bound_sympy(x.node.expr).lower >= 0
        return Symbol(self.names.fresh(hint), None if signed else 0)

    def learn(self, x: Traced, value: Dim | Expr) -> None:
        """Records that `x`, which is not known yet, has this value. `2 * n + 1` is solved for `n`."""
        expr = expression(x)
        match self._unknown(expr):
            case [symbol] if not isinstance(value, Expr) and expr.is_integer and expr.is_polynomial(symbol):
                slope = expr.diff(symbol)
                rest = (expr - slope * symbol).expand()
                if slope.is_Integer and self.is_known(rest):
                    self.known[symbol] = (value - self.dim(rest)) // int(slope)
                    return
        self.known[expr] = value

    def value(self, x: Traced) -> Operand:
        """`x` as a converter takes it."""
        expr = expression(x)
        if not expr.free_symbols:
            number: Operand = {"bool": bool, "int64": int, "float64": float}[_dtype(expr)](expr)
            return float(number) if isinstance(x, torch.SymFloat) and isinstance(number, int) else number
        if isinstance(x, torch.SymInt):
            return self.dim(x)
        return self.tensor(expr, "float64" if isinstance(x, torch.SymFloat) else "bool")

    def dim(self, x: Traced) -> Dim:
        if isinstance(x, int):
            return x
        expr = expression(x)
        # A guard may fix `n // 6` to 1 while `n` stays symbolic, and only a size that is written as 1 broadcasts.
        if isinstance(x, torch.SymInt) and x.node.hint == 1 and statically_known_true(x == 1):
            if expr.free_symbols and self.is_known(expr):  # PyTorch's proof may rest on a size being at least 2
                self.check(self.dim(expr), "==", 1, f"the traced graph holds only where {self.describe(expr)} == 1")
                self.known[expr] = 1
            return 1
        try:
            return self._integer(expr)
        except _Inexpressible:
            self.known[expr] = size = self.bind(self._computed(expr), self.new_symbol("size", x))
            return size

    def bind(self, count: Expr, symbol: Symbol) -> Symbol:
        """Gives `symbol` the value of a tensor of one element."""
        sizes = OPERATORS["tensor_to_shape"](OPERATORS["reshape"](cast(count, "int64"), (1,)))
        self.bindings.emit(MatchCast(sizes, ShapeType((symbol,))))
        return symbol

    def _integer(self, expr: Any) -> Dim:
        known, kind = self.known.get(expr), type(expr).__name__
        if isinstance(known, int | Sym):
            return known
        if expr.is_Integer or expr in (sympy.true, sympy.false):
            return int(expr) if expr.is_Integer else int(bool(expr))
        if known is not None or _dtype(expr) == "float64":
            raise _Inexpressible
        if expr.is_Symbol:
            raise Declined(f"a size ({expr}) that does not follow from the shapes of the inputs")
        if kind in _INTEGER_FOLDS:
            return reduce(_INTEGER_FOLDS[kind], map(self._operand, expr.args))
        if expr.is_Relational:
            left, right = map(self._operand, expr.args)
            below, above = _at_most(left, right), _at_most(right, left)
            equal = arith.minimum(below, above)
            return {"<=": below, ">=": above, ">": 1 - below, "<": 1 - above, "==": equal, "!=": 1 - equal}[expr.rel_op]
        match kind, expr.args:
            case "Identity", (inner,):
                return self._operand(inner)
            case "Not", (inner,):
                return 1 - self._operand(inner)
            case "Abs", (inner,):
                return arith.maximum(self._operand(inner), -self._operand(inner))
            case "Pow" | "PowByNatural", (base, exponent) if exponent.is_Integer and exponent >= 0:
                return arith.product([self._operand(base)] * int(exponent))
            case "Piecewise", ((then, condition), (otherwise, _)):
                holds = self.dim(condition)
                return holds * self._operand(then) + (1 - holds) * self._operand(otherwise)
            case "FloorToInt" | "floor", (inner,):
                return operator.floordiv(*self._fraction(inner))  # type: ignore[no-any-return]
            case "CeilToInt" | "ceiling", (inner,):
                return arith.ceildiv(*self._fraction(inner))
            case "TruncToInt", (inner,) if arith.prove_le(0, (fraction := self._fraction(inner))[0]):
                return fraction[0] // fraction[1]
        raise _Inexpressible

    def _operand(self, expr: Any) -> Dim:
        if _dtype(expr) == "float64":
            raise _Inexpressible
        return self.dim(expr)

    def _fraction(self, expr: Any) -> tuple[Dim, int]:
        """A float expression as an exact quotient with a positive divisor."""
        match type(expr).__name__, expr.args:
            case "ToFloat", (inner,):
                return self._operand(inner), 1
            case "Mul", (factor, inner) if factor.is_Number:
                above, below = float(factor).as_integer_ratio()
            case "IntTrueDiv" | "FloatTrueDiv", (inner, divisor) if divisor.is_Number and divisor > 0:
                below, above = float(divisor).as_integer_ratio()
            case _:
                raise _Inexpressible
        if max(abs(above), below) > _SHORT_FRACTION:
            raise _Inexpressible
        return self._operand(inner.args[0] if type(inner).__name__ == "ToFloat" else inner) * above, below

    def tensor(self, x: Traced, dtype: str) -> Expr:
        """`x` as a 0-d tensor."""
        expr = expression(x)
        if isinstance(known := self.known.get(expr), Expr):
            return cast(known, dtype)
        if not expr.free_symbols:
            return Constant.snapshot(self.value(expr), dtype)
        if _dtype(expr) != "float64":
            try:
                return cast(OPERATORS["full"]((), self._integer(expr), "int64"), dtype)
            except _Inexpressible:
                pass
        return cast(self._computed(expr), dtype)

    def _computed(self, expr: Any) -> Expr:
        if isinstance(known := self.known.get(expr), Expr):
            return known
        kind = type(expr).__name__
        if kind == "Piecewise" and len(expr.args) == 2:
            (then, condition), (otherwise, _) = expr.args
            branches = (self.tensor(branch, _dtype(expr)) for branch in (then, otherwise))
            chosen: Expr = OPERATORS["where"](self.tensor(condition, "bool"), *branches)
            return chosen
        kinds = [_dtype(x) for x in (expr, *expr.args)]
        dtype = next(dtype for dtype in ("float64", "int64", "bool") if dtype in kinds)
        operands = [self.tensor(x, dtype) for x in expr.args]
        result: Expr
        if kind in ("ToFloat", "Identity"):
            result = operands[0]
        elif expr.is_Relational:
            result = OPERATORS[_COMPARISONS[expr.rel_op]](*operands)
        elif kind in _TENSOR_FOLDS:
            result = reduce(OPERATORS[_TENSOR_FOLDS[kind]], operands)
        elif kind in _TENSOR_MAPS:
            result = OPERATORS[_TENSOR_MAPS[kind]](*operands)
        else:
            raise Declined(f"the scalar expression {expr}")
        return result

    def require(self, condition: Traced, message: str) -> None:
        """Checks a condition when the program runs, unless it always holds."""
        expr = expression(condition)
        if type(expr).__name__ == "And":
            for part in expr.args:
                self.require(part, message)
        elif expr.is_Relational and expr.rel_op != "!=" and all(side.is_integer for side in expr.args):
            left, right = map(self.dim, reversed(expr.args) if expr.rel_op[0] == ">" else expr.args)
            self.check(left + (expr.rel_op in ("<", ">")), "==" if expr.rel_op == "==" else "<=", right, message)
        else:
            self.check(1, "<=", self.dim(expr), message)

    def check(self, left: Dim, relation: Relation, right: Dim, message: str) -> None:
        for requirement in require(left, relation, right, message):
            self.bindings.emit(call_check(requirement))

    def describe(self, x: Traced) -> str:
        """`x` as text, in the names that the function gives its sizes."""
        expr = expression(x)
        names = {symbol: sympy.Symbol(str(self.known.get(symbol, symbol))) for symbol in expr.free_symbols}
        shown = [str(side.xreplace(names)) for side in (expr.args if expr.is_Relational else [expr])]
        return f" {expr.rel_op} ".join(shown) if expr.is_Relational else shown[0]
