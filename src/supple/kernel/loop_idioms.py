"""The spellings that `kernel.recognize` understands: conditional stores, `T.init`, accumulators and searches."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import reduce
from typing import TypeAlias

from supple import dtypes
from supple.arith import Dim, Symbol
from supple.kernel.bounds import is_safe
from supple.kernel.expr import Apply, Buffer, Const, Expr, Index, Load, Reduce, Reduction, Var
from supple.kernel.scalar import apply, as_expr, cast, const, if_then_else, select
from supple.kernel.stmt import Body, For, If, Let, Stmt, Store
from supple.kernel.walk import loads, replace_nodes, subexpressions, symbols_in

Assignments: TypeAlias = dict[Buffer, tuple[tuple[Expr, ...], Expr]]

_REDUCTIONS: dict[str, Reduction] = {"add": "sum", "mul": "prod", "max": "max", "min": "min", "or": "max", "and": "min"}


def assignments(body: Body, variables: dict[Expr, Expr] | None = None) -> Assignments | None:
    """Straight-line code and branches as the index and value of one store to each buffer, all made at once."""
    variables = dict(variables or {})
    found: Assignments = {}
    for stmt in body:
        stored: Assignments | None = {}
        match stmt:
            case Let(Var() as name, value):
                read = variables[name] = replace_nodes(value, variables)
            case Store(buffer, index, value):
                read = replace_nodes(value, variables)
                stored = {buffer: (tuple(replace_nodes(at, variables) for at in index), read)}
            case If(condition, then, otherwise):
                read = replace_nodes(condition, variables)
                stored = _either(read, assignments(then, variables), assignments(otherwise, variables))
            case _:
                return None
        if stored is None or any(buffer in found for buffer in stored):
            return None
        if any(load.buffer in found for load in loads(read, *(value for _, value in stored.values()))):
            return None
        found |= stored
    return found


def _either(condition: Expr, then: Assignments | None, otherwise: Assignments | None) -> Assignments | None:
    if then is None or otherwise is None:
        return None
    merged: Assignments = {}
    for buffer, (index, _) in (then | otherwise).items():
        choices = [branch.get(buffer, (index, Load(buffer, index))) for branch in (then, otherwise)]
        if any(at != index for at, _ in choices):
            return None
        merged[buffer] = index, apply("if_then_else", condition, *(value for _, value in choices))
    return merged


def guarded(body: Body, axis: Symbol, steps: Dim) -> Body:
    """A body that has an effect only in the first `steps` of the loop `axis`, of which there is at least one.

    Each store gets the condition for itself, so that a `T.init` beside it is still seen as one.
    """

    def one(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For):
            return replace(stmt, body=guarded(stmt.body, axis, steps))
        is_first = (
            isinstance(stmt, If)
            and not stmt.otherwise
            and axis in (first_iteration_of(stmt.condition, stmt.condition.symbols) or ())
        )
        if isinstance(stmt, Let) and is_safe(stmt.value):
            return stmt
        return stmt if is_first else If(as_expr(axis) < steps, (stmt,))

    return tuple(map(one, body))


def first_iteration_of(condition: Expr, loops: Collection[Symbol]) -> list[Symbol] | None:
    """The loops that `condition` asks to be at 0, if that is all that it asks."""
    match condition:
        case Apply("eq", (Index(a), Index(b))):
            return [loop for loop in loops if loop in (a - b, b - a)] or None
        case Apply("and", (first, second)) | Apply("if_then_else", (first, second, Const(False))):
            left, right = first_iteration_of(first, loops), first_iteration_of(second, loops)
            return left and right and left + right
    return None


def search(body: Body, axis: Symbol) -> Body | None:
    """The stores that replace a whole loop, if it keeps the first extreme and its position side by side, as TVM does.

    As in the operators, a NaN then counts as the extreme.
    """
    match body:
        case (If(first, starts, ()), Let(_, chosen), Let(_, kept), Store() as where, Store() as best) if (
            first_iteration_of(first, [axis])
        ):
            position, extreme = Load(where.buffer, where.indices), Load(best.buffer, best.indices)
        case _:
            return None
    if (where.value, best.value) != (body[1].name, body[2].name) or axis in symbols_in(position, extreme):  # type: ignore[union-attr]
        return None
    term = kept.operands[-1] if kept.operands else kept
    if term.dtype != extreme.dtype or {where.buffer, best.buffer} & {x.buffer for x in loads(term)}:
        return None
    step, is_tied = cast(axis, position.dtype), apply("eq", extreme, term)
    lowest, highest = (const(x, term.dtype) for x in dtypes.finite_limits(term.dtype))
    for op, stays, start in (("max", extreme > term, lowest), ("min", extreme < term, highest)):
        is_earlier = if_then_else(is_tied, cast(position, "int64") < axis, False)
        if (
            kept is select(stays, extreme, term)
            and chosen is select(if_then_else(stays, True, is_earlier), position, step)
            and starts == (replace(where, value=const(-1, position.dtype)), replace(best, value=start))
        ):
            found, peak = (Reduce(name, (axis,), (term,)) for name in (f"arg{op}", op))  # type: ignore[arg-type]
            return replace(where, value=cast(found, position.dtype)), replace(best, value=peak)
    return None


def accumulation(value: Expr, accumulator: Expr) -> tuple[str, Reduction, Expr] | None:
    """Writes `value` as `op(accumulator, term)`. Gives the operation, the reduction that repeats it, and the term."""
    value = _without_choice(value, accumulator)
    for op, reduction in _REDUCTIONS.items():
        if op in ("and", "or") and value.dtype != "bool":
            continue
        if terms := _terms(value, accumulator, op):
            return op, reduction, _joined(op, terms)
    return None


def _without_choice(value: Expr, accumulator: Expr) -> Expr:
    """Puts an operation in place of `if x > best: best = x`, `found or x`, and their like."""
    match value:
        case Apply("select" | "if_then_else", (Apply("lt" | "le", (low, high)), term, kept)) if kept is accumulator:
            if {low, high} == {term, accumulator}:
                # The comparison passes over NaN, which `max` and `min` would spread.
                op: Reduction = "max" if low is accumulator else "min"
                numbers = select(apply("eq", term, term), term, Reduce(op, (), (term,)).identity)
                return apply(op, accumulator, numbers if dtypes.is_float(term.dtype) else term)
        case Apply("if_then_else", (first, Const(True), second)) if value.dtype == "bool" and is_safe(second):
            return first | second
        case Apply("if_then_else", (first, second, Const(False))) if value.dtype == "bool" and is_safe(second):
            return first & second
    return value


def _joined(op: str, terms: list[Expr]) -> Expr:
    return reduce(lambda a, b: apply(op, a, b), terms)


def _terms(value: Expr, accumulator: Expr, op: str) -> list[Expr] | None:
    """What `op` joins to the accumulator. The caller rejects a term that holds the accumulator again."""
    found: list[Expr] = []
    while value is not accumulator:
        match value:
            case Apply(own, (a, b)) if own == op:
                value, term = (a, b) if accumulator in subexpressions(a) else (b, a)
            case Apply("sub", (a, b)) if op == "add":
                value, term = a, -b
            case Apply("fma", (a, b, addend)) if op == "add":
                value, term = addend, a * b
            case Apply("select" | "if_then_else" as choice, (condition, *branches)):
                identity = Reduce(_REDUCTIONS[op], (), (accumulator,)).identity
                parts = [_terms(branch, accumulator, op) for branch in branches]
                choices = [_joined(op, part) if part else identity for part in parts if part is not None]
                return [*found, apply(choice, condition, *choices)] if len(choices) == 2 and any(parts) else None
            case _:
                return None
        found.append(term)
    return found
