"""Cuts a stage that chooses by position, as paddings and concatenations do, into boxes in which the choice is made."""

from __future__ import annotations

from supple import arith
from supple.arith import Dim, Symbol
from supple.kernel.axes import with_axes
from supple.kernel.expr import Apply, Index
from supple.kernel.stmt import Stage
from supple.kernel.walk import subexpressions

_MOST_PIECES = 7  # a padding of three axes


def boundaries(stage: Stage) -> list[tuple[Symbol, Dim]]:
    """Each axis and position at which a condition of the stage's lazy choices changes, outermost axes first."""
    conditions = [x.args[0] for x in subexpressions(stage.value) if isinstance(x, Apply) and x.op == "if_then_else"]
    found = []
    for node in subexpressions(*conditions):
        match node:
            case Apply("lt" | "le" as op, (Index(left), Index(right))):
                room = right - left + (op == "le")  # positive where it holds
                axes = [axis for axis in stage.axes if axis in arith.symbols(room)]
                if len(axes) == 1 and (slope := arith.stride_in(room, axes[0])) in (1, -1):
                    at_zero = room - slope * axes[0]
                    at = at_zero if slope == -1 else 1 - at_zero
                    if arith.prove_le(0, at) and arith.prove_le(at, axes[0].extent):
                        found.append((axes[0], at))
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
