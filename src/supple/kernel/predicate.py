"""Turns lazy choices into masks, so that every expression can be evaluated eagerly and without branches."""

from __future__ import annotations

from supple.kernel.expr import Apply, Checked, Expr, Load, Reduce
from supple.kernel.scalar import checked, if_then_else, select
from supple.kernel.walk import reductions, rewrite, subexpressions


def masked(value: Expr, mask: Expr) -> Expr:
    """`value`, with no load made and no check failing where `mask` is false."""

    def rule(node: Expr) -> Expr:
        match node:
            case Load(buffer, indices, width, own):
                return Load(buffer, indices, width, mask if own is None else own & mask)
            case Checked(result, condition, error, message, details):
                return checked(result, condition | ~mask, error, message, *details)
        return node

    return rewrite(value, rule)


def predicate(value: Expr) -> Expr:
    """Replaces each `if_then_else` by a `select` between masked operands."""

    def rule(node: Expr) -> Expr:
        match node:
            case Apply("if_then_else", (condition, then, otherwise)):
                return select(condition, masked(then, condition), masked(otherwise, ~condition))
        return node

    is_lazy = any(isinstance(node, Apply) and node.op == "if_then_else" for node in subexpressions(value))
    return rewrite(value, rule) if is_lazy else value


def guard_reductions(value: Expr) -> Expr:
    """Repeats each `if_then_else` inside the reductions under it, so that they can be computed ahead of the choice."""

    def guarded(branch: Expr, condition: Expr) -> Expr:
        def rule(node: Expr) -> Expr:
            if not isinstance(node, Reduce):
                return node
            return Reduce(node.op, node.axes, (*(if_then_else(condition, x, 0) for x in node.args[:2]), *node.args[2:]))

        return rewrite(branch, rule)

    def rule(node: Expr) -> Expr:
        match node:
            case Apply("if_then_else", (condition, then, otherwise)):
                return if_then_else(condition, guarded(then, condition), guarded(otherwise, ~condition))
        return node

    return rewrite(value, rule) if reductions(value) else value
