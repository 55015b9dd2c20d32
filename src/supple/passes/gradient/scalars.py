"""Derivatives of scalar expressions.

A change is carried forwards from one load to the root. So what a choice leaves out is dropped after it is computed,
and an infinite slope there does no harm; and a load that only one side of a choice makes stays on that side.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from supple import dtypes
from supple.kernel.expr import Apply, Cast, Checked, Expr
from supple.kernel.scalar import apply, cast, const, select
from supple.kernel.walk import subexpressions


def _root(x: Expr) -> Expr:
    return apply("sqrt", x)


def _bell(x: Expr) -> Expr:
    return apply("exp", -(x * x)) * (2 / math.sqrt(math.pi))


def _share(own: Expr, other: Expr) -> Expr:
    """Of a maximum. A tie is split, as in PyTorch."""
    return select(own < other, const(0, own.dtype), select(apply("eq", own, other), const(0.5, own.dtype), 1))


def _turn(own: Expr, other: Expr) -> Expr:
    """Of an angle. At the origin it is 0, as in PyTorch."""
    square = own * own + other * other
    return select(apply("eq", square, 0), 0, own / square)


def _by_base(x: Expr, power: Expr, _: Expr) -> Expr:
    return select(apply("eq", power, 0), 0, power * apply("pow", x, power - 1))


def _by_exponent(x: Expr, power: Expr, y: Expr) -> Expr:
    return select(apply("eq", x, 0) & (power >= 0), 0, y * apply("log", x))


# For each operand, the slope at the operands and the result. An operation that is not listed is flat.
_SLOPES: dict[str, tuple[Callable[..., Expr | float], ...]] = {
    "add": (lambda a, b, y: 1, lambda a, b, y: 1),
    "sub": (lambda a, b, y: 1, lambda a, b, y: -1),
    "mul": (lambda a, b, y: b, lambda a, b, y: a),
    "div": (lambda a, b, y: 1 / b, lambda a, b, y: -y / b),
    "fma": (lambda a, b, c, y: b, lambda a, b, c, y: a, lambda a, b, c, y: 1),
    "floormod": (lambda a, b, y: 1, lambda a, b, y: -apply("floordiv", a, b)),
    "truncmod": (lambda a, b, y: 1, lambda a, b, y: -apply("truncdiv", a, b)),
    "max": (lambda a, b, y: _share(a, b), lambda a, b, y: _share(b, a)),
    "min": (lambda a, b, y: _share(b, a), lambda a, b, y: _share(a, b)),
    "pow": (_by_base, _by_exponent),
    "atan2": (lambda a, b, y: _turn(b, a), lambda a, b, y: -_turn(a, b)),
    "neg": (lambda x, y: -1,),
    "abs": (lambda x, y: cast(x > 0, x.dtype) - cast(x < 0, x.dtype),),
    "sqrt": (lambda x, y: 0.5 / y,),
    "exp": (lambda x, y: y,),
    "exp2": (lambda x, y: y * math.log(2),),
    "expm1": (lambda x, y: y + 1,),
    "log": (lambda x, y: 1 / x,),
    "log2": (lambda x, y: 1 / (x * math.log(2)),),
    "log10": (lambda x, y: 1 / (x * math.log(10)),),
    "log1p": (lambda x, y: 1 / (x + 1),),
    "erf": (lambda x, y: _bell(x),),
    "erfc": (lambda x, y: -_bell(x),),
    "sin": (lambda x, y: apply("cos", x),),
    "cos": (lambda x, y: -apply("sin", x),),
    "tan": (lambda x, y: 1 + y * y,),
    "asin": (lambda x, y: 1 / _root(1 - x * x),),
    "acos": (lambda x, y: -1 / _root(1 - x * x),),
    "atan": (lambda x, y: 1 / (1 + x * x),),
    "sinh": (lambda x, y: apply("cosh", x),),
    "cosh": (lambda x, y: apply("sinh", x),),
    "tanh": (lambda x, y: 1 - y * y,),
    "asinh": (lambda x, y: 1 / _root(x * x + 1),),
    "acosh": (lambda x, y: 1 / _root(x * x - 1),),
    "atanh": (lambda x, y: 1 / (1 - x * x),),
}


def change_of(root: Expr, source: Expr, change: Expr) -> Expr | None:
    """How much `root` changes when the node `source` changes by `change`, in its widened dtype; or None for never."""
    changes = {source: cast(change, dtypes.widened(source.dtype))}
    for node in subexpressions(root):
        is_reached = dtypes.is_float(node.dtype) and not changes.keys().isdisjoint(node.operands)
        if is_reached and (found := _step(node, [changes.get(operand) for operand in node.operands])) is not None:
            changes[node] = found
    return changes.get(root)


def _step(node: Expr, changes: list[Expr | None]) -> Expr | None:
    wide = dtypes.widened(node.dtype)
    match node, changes:
        case Cast(bitwise=False), [Expr() as change]:
            return cast(change, wide)
        case Checked(), _:
            return changes[-1]
        case Apply("select" | "if_then_else" as op, (condition, *_)), [_, *sides]:
            return apply(op, condition, *(const(0, wide) if side is None else side for side in sides))
        case Apply(op, args), _ if op in _SLOPES:
            at = [cast(x, wide) for x in (*args, node)]
            terms = [
                change * slope(*at) for change, slope in zip(changes, _SLOPES[op], strict=True) if change is not None
            ]
            return reduce(Expr.__add__, terms)
    return None


def is_evaluated(root: Expr, part: Expr) -> Expr:
    """The condition under which computing `root` computes `part`."""
    never, reached = const(False, "bool"), {part: const(True, "bool")}
    for node in subexpressions(root):
        if node is part or reached.keys().isdisjoint(node.operands):
            continue
        first, *rest = (reached.get(operand, never) for operand in node.operands)
        if isinstance(node, Apply) and node.op == "if_then_else" and rest[0] is not rest[1]:
            rest = [apply("if_then_else", node.args[0], *rest)]
        reached[node] = reduce(lambda a, b: a if a is b else a | b, rest, first)
    return reached[root]
