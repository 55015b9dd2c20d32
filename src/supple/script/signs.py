"""What Python's signs mean in a script.

On constants they are Python's own. On symbolic integers, `+ - * // %` stay symbolic. On graph values they call
operators. On the scalars of a kernel they first bring both sides to one dtype, by `kernel.promotion`. Tuples are equal
if their items are.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from supple import arith
from supple.arith import Dim, Sym
from supple.errors import SuppleTypeError, SuppleValueError, SuppleZeroDivisionError
from supple.ir import limits
from supple.ir.expr import OPERATORS
from supple.ir.expr import Expr as GraphExpr
from supple.ir.types import PrimType
from supple.kernel import scalar
from supple.kernel.expr import Apply, Cast, Checked, Const, Expr, Index, Load
from supple.kernel.promotion import promoted
from supple.kernel.walk import subexpressions

DIM_RULES: dict[type, Callable[[Dim, Dim], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: limits.checked_product,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def _is_positive(x: Dim) -> Dim:
    return arith.minimum(arith.maximum(x, 0), 1)


def _chosen(holds: Dim, a: Dim, b: Dim) -> Dim:
    return b + limits.checked_product(holds, a - b)


_SIZE_RULES: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": limits.checked_product,
    "neg": operator.neg,
    "floordiv": operator.floordiv,
    "floormod": operator.mod,
    "min": arith.minimum,
    "max": arith.maximum,
    "and": arith.minimum,
    "or": arith.maximum,
    "not": lambda a: 1 - a,
    "lt": lambda a, b: _is_positive(b - a),
    "le": lambda a, b: _is_positive(b - a + 1),
    "ne": lambda a, b: _is_positive(a - b) + _is_positive(b - a),
    "eq": lambda a, b: 1 - _is_positive(a - b) - _is_positive(b - a),
    "select": _chosen,
    "if_then_else": _chosen,
}

# Each sign's function on constants, its graph operator and its scalar operation.
_SIGNS: dict[type, tuple[Callable[..., Any], str, str]] = {
    ast.Add: (operator.add, "add", "add"),
    ast.Sub: (operator.sub, "subtract", "sub"),
    ast.Mult: (operator.mul, "multiply", "mul"),
    ast.Div: (operator.truediv, "divide", "div"),
    ast.FloorDiv: (operator.floordiv, "floor_divide", "floordiv"),
    ast.Mod: (operator.mod, "floor_mod", "floormod"),
    ast.Pow: (operator.pow, "power", "pow"),
    ast.MatMult: (operator.matmul, "matmul", ""),
    ast.BitAnd: (operator.and_, "bitwise_and", "and"),
    ast.BitOr: (operator.or_, "bitwise_or", "or"),
    ast.BitXor: (operator.xor, "bitwise_xor", "xor"),
    ast.LShift: (operator.lshift, "left_shift", "shift_left"),
    ast.RShift: (operator.rshift, "right_shift", "shift_right"),
    ast.Eq: (operator.eq, "equal", "eq"),
    ast.NotEq: (operator.ne, "not_equal", "ne"),
    ast.Lt: (operator.lt, "less", "lt"),
    ast.LtE: (operator.le, "less_equal", "le"),
    ast.Gt: (operator.gt, "greater", "gt"),
    ast.GtE: (operator.ge, "greater_equal", "ge"),
    ast.USub: (operator.neg, "negative", "neg"),
    ast.Invert: (operator.invert, "bitwise_not", "not"),
    ast.Is: (operator.is_, "", ""),
    ast.IsNot: (operator.is_not, "", ""),
}


def is_constant(value: Any) -> bool:
    """Whether a value is known while the program is read."""
    return not isinstance(value, GraphExpr | Expr | Sym)


def dim_rule(sign: ast.AST, left: Dim, right: Dim) -> Dim:
    if isinstance(sign, ast.FloorDiv | ast.Mod) and right == 0:
        raise SuppleZeroDivisionError(f"{left} is divided by zero")
    return limits.check_dim(DIM_RULES[type(sign)](left, right))


def apply_sign(sign: ast.AST, operands: Sequence[Any], in_kernel: bool) -> Any:
    if type(sign) not in _SIGNS:
        raise SuppleValueError(f"the sign {type(sign).__name__} is not part of the language")
    on_constants, graph_name, scalar_name = _SIGNS[type(sign)]
    operands = [_known(operand) for operand in operands]
    if isinstance(sign, ast.Eq | ast.NotEq) and all(isinstance(operand, tuple | list) for operand in operands):
        return _compare_items(sign, operands[0], operands[1], in_kernel)
    if all(map(is_constant, operands)) or not graph_name:
        return _fold(sign, on_constants, operands)
    if all(isinstance(operand, Dim) for operand in operands):
        if type(sign) in DIM_RULES:
            return dim_rule(sign, *operands)
        if isinstance(sign, ast.USub):
            return -operands[0]
        if isinstance(sign, ast.cmpop) and not in_kernel:
            known = scalar.constant_value(operation(scalar_name, *operands))
            return (
                OPERATORS[graph_name](*(OPERATORS["full"]((), x, "int64") for x in operands))
                if known is None
                else known
            )
    if not in_kernel:
        return OPERATORS[graph_name](*operands)
    if not scalar_name:
        raise SuppleTypeError("`@` multiplies tensors, not the scalars of a kernel")
    if scalar_name in ("floordiv", "floormod"):
        left, right = promoted(operands)
        divisor = right if isinstance(right, Expr) else scalar.as_expr(right, scalar.as_expr(left).dtype)
        return operation(scalar_name, left, scalar.checked_divisor(divisor, "//" if scalar_name == "floordiv" else "%"))
    return operation(scalar_name, *operands)


def _compare_items(sign: ast.AST, left: Sequence[Any], right: Sequence[Any], in_kernel: bool) -> Any:
    """`==` or `!=` on tuples such as shapes, whose items may not be known until the program runs."""
    differ = isinstance(sign, ast.NotEq)
    if len(left) != len(right):
        return differ
    tests = [apply_sign(sign, pair, in_kernel) for pair in zip(left, right, strict=True)]
    if any(is_constant(test) and bool(test) == differ for test in tests):
        return differ
    unknown = [test for test in tests if not is_constant(test)]
    join = partial(connect, ast.Or() if differ else ast.And(), in_kernel=in_kernel)
    return reduce(join, unknown) if unknown else not differ


def _known(value: Any) -> Any:
    if isinstance(value, GraphExpr) and isinstance(value.type, PrimType) and value.type.value is not None:
        return value.type.value
    return value


def _fold(sign: ast.AST, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Python's own arithmetic, but for what would take long or fill memory."""
    match sign, *operands:
        case (ast.Is() | ast.IsNot() | ast.Eq() | ast.NotEq(), *_):
            return function(*operands)
        case (ast.Add(), tuple() | list() as left, tuple() | list() as right):
            limits.check_items(joined := (*left, *right))
            return joined
        case (ast.Mult(), tuple() | list() as items, int(times)) | (ast.Mult(), int(times), tuple() | list() as items):
            limits.check_items(repeated := items * min(times, limits.ITEMS // max(len(items), 1) + 1))
            return repeated
        case (ast.Pow() | ast.LShift(), int(), int(count)) if count > limits.INTEGER_BITS:
            raise SuppleValueError(f"an integer is past the limit of {limits.INTEGER_BITS} bits")
    if not all(isinstance(operand, int | float) for operand in operands):
        raise SuppleTypeError(f"this sign does not take {' and '.join(type(x).__name__ for x in operands)}")
    result = function(*operands)
    if isinstance(result, complex):
        raise SuppleValueError("a negative number has no real fractional power")
    return limits.check_number(result)


def unwrapped(value: Expr) -> Any:
    """A script holds an index as its symbolic integer."""
    return value.value if isinstance(value, Index) else value


def as_size(value: Expr) -> Dim | None:
    """The symbolic integer with the same value, if there is one. A condition is 1 where it holds, and else 0."""
    parts = [as_size(operand) for operand in value.operands] if isinstance(value, Apply | Cast) else []
    sizes = [part for part in parts if part is not None]
    if isinstance(value, Index) or (isinstance(value, Const) and not isinstance(value.value, float)):
        return value.value + 0  # type: ignore[return-value]
    if len(sizes) < len(parts) or value.dtype not in ("bool", "int32", "int64"):
        return None
    if isinstance(value, Cast):
        return None if value.bitwise or value.dtype == "bool" else sizes[0]
    is_bits = value.dtype != "bool" and isinstance(value, Apply) and value.op in ("and", "or", "not")
    rule = _SIZE_RULES.get(value.op) if isinstance(value, Apply) and not is_bits else None
    return None if rule is None else rule(*sizes)


def operation(name: str, *operands: Any) -> Any:
    """One of `scalar.OPERATIONS`, or "gt" or "ge"."""
    if name in ("gt", "ge"):
        return operation(name.replace("g", "l"), *reversed(operands))
    if name in ("select", "if_then_else") and operands:
        return unwrapped(scalar.apply(name, truth(operands[0]), *promoted(operands[1:])))
    return unwrapped(limits.checked_apply(name, *promoted(operands)))


def truth(value: Any) -> Expr:
    """A scalar as a condition."""
    (number,) = promoted([value])
    condition = scalar.as_expr(number)
    return condition if condition.dtype == "bool" else scalar.apply("ne", condition, 0)


def connect(sign: ast.boolop, left: Any, right: Any, in_kernel: bool) -> Any:
    """`and` and `or`. In a kernel, the right side loads and checks nothing unless it decides the result."""
    name = "and" if isinstance(sign, ast.And) else "or"
    if not in_kernel:
        return OPERATORS[f"logical_{name}"](left, right)
    left, right = truth(left), truth(right)
    if not any(isinstance(node, Load | Checked) for node in subexpressions(right)):
        return scalar.apply(name, left, right)
    return scalar.if_then_else(left, right, False) if name == "and" else scalar.if_then_else(left, True, right)
