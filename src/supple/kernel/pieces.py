"""Stages that choose by position, as paddings and concatenations do.

Vectors make such a choice by masks, and so evaluate every piece for every element. A stage of a few pieces is therefore
cut into boxes in which the choice is made. One of many pieces branches, which takes logarithmic time.
"""

from __future__ import annotations

from collections.abc import Callable

from supple import arith
from supple.arith import Dim, Symbol
from supple.kernel.axes import with_axes
from supple.kernel.expr import Apply, Expr, Index, Reduce
from supple.kernel.loops import Loops
from supple.kernel.scalar import as_expr
from supple.kernel.stmt import Stage
from supple.kernel.walk import replace_nodes, subexpressions, symbols_in

_MOST_PIECES = 7  # a padding of three axes
_MOST_MASKED = 4  # pieces of one concatenation


def cut_along(condition: Expr, axis: Symbol) -> tuple[Dim, bool] | None:
    """The position on `axis` at which a comparison of indices changes, and whether it holds before that."""
    match condition:
        case Apply("lt" | "le" as op, (Index(left), Index(right))):
            room = right - left + (op == "le")  # positive where it holds
            if (slope := arith.stride_in(room, axis)) in (1, -1):
                at_zero = room - slope * axis
                return (at_zero, True) if slope == -1 else (1 - at_zero, False)
    return None


def boundaries(stage: Stage) -> list[tuple[Symbol, Dim]]:
    """Each axis and position at which a condition of the stage's lazy choices changes, outermost axes first."""
    conditions = [x.args[0] for x in subexpressions(stage.value) if isinstance(x, Apply) and x.op == "if_then_else"]
    found = []
    for node in subexpressions(*conditions):
        axes = [axis for axis in stage.axes if axis in symbols_in(node)]
        cut = cut_along(node, axes[0]) if len(axes) == 1 else None
        if cut and arith.prove_le(0, cut[0]) and arith.prove_le(cut[0], axes[0].extent):
            found.append((axes[0], cut[0]))
    return sorted(found, key=lambda boundary: stage.axes.index(boundary[0]))


def pieces(stage: Stage) -> list[Stage]:
    """Stages that between them write what `stage` does. It stays whole if that would take many."""
    done, pending = list[Stage](), [stage]
    while pending:
        part = pending.pop()
        if not (found := boundaries(part)):
            done.append(part)
            continue
        axis, at = found[0]
        for start, stop in ((at, axis.extent), (0, at)):
            short = Symbol(axis.name, 0, stop - start)
            axes = [short if x == axis else x for x in part.axes if x != axis or short.extent != 1]
            pending.append(with_axes(part, axes, {axis: start if short.extent == 1 else start + short}))
        if len(done) + len(pending) > _MOST_PIECES:
            return [stage]
    return done


def _choice(node: Expr) -> tuple[Expr, ...]:
    """The condition and the two values, if `node` chooses lazily by a comparison of indices."""
    match node:
        case Apply("if_then_else", (Apply("lt" | "le", (Index(), Index())), _, _) as args):
            return args
    return ()


def _largest_choice(value: Expr) -> Expr | None:
    """The root of a tree of choices with many pieces, which every element evaluates."""
    counts: dict[Expr, int] = {}
    for node in subexpressions(value):
        if isinstance(node, Reduce):
            return None
        if args := _choice(node):
            counts[node] = counts.get(args[1], 1) + counts.get(args[2], 1)
    largest = max(counts, key=counts.__getitem__, default=None)
    return largest if largest is not None and counts[largest] > _MOST_MASKED else None


def has_many_pieces(value: Expr) -> bool:
    return _largest_choice(value) is not None


def each_piece(
    loops: Loops,
    value: Expr,
    write: Callable[[Expr, Dim, Dim], None],
    axis: Symbol | None = None,
    start: Dim = 0,
    stop: Dim = 1,
) -> None:
    """Branches to the pieces of `value`, and calls `write(piece, start, stop)` for each.

    With an `axis`, that is once for the positions from `start` up to `stop`, and gives the part of them in that piece.
    """
    root = _largest_choice(value)

    def visit(node: Expr, low: Dim, high: Dim) -> None:
        condition, *sides = _choice(node) or (None,)
        cut = None if condition is None or axis is None else cut_along(condition, axis)
        if cut:
            (at, is_first), (first, second) = cut, sides
            with loops.when(as_expr(start) < at):
                visit(first if is_first else second, low, arith.minimum(high, at))
            with loops.when(as_expr(at) < stop):
                visit(second if is_first else first, arith.maximum(low, at), high)
        elif condition is not None and axis not in symbols_in(condition):
            for side, holds in zip(sides, (condition, ~condition), strict=True):
                with loops.when(holds):
                    visit(side, low, high)
        else:
            assert root is not None
            write(replace_nodes(value, {root: node}), arith.maximum(low, start), arith.minimum(high, stop))

    if root is None:
        write(value, start, stop)
    else:
        visit(root, 0, 1 if axis is None else axis.extent)
