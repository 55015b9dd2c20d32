"""Cuts the sum of a product into parts. They are a batch of products, and a second stage adds them up."""

from __future__ import annotations

from dataclasses import replace

from supple.arith import Symbol
from supple.kernel.expr import Reduce
from supple.kernel.loops import Loops
from supple.kernel.patterns import Contraction
from supple.kernel.stmt import Stage
from supple.kernel.walk import replace_nodes, substitute

_WHOLE = 64  # terms, of which a part of a single axis is a multiple: vectors, words and tiles stay whole


def in_parts(loops: Loops, stage: Stage, form: Contraction, most: int) -> tuple[Stage, Stage] | None:
    """The stage of at `most` so many parts, and that of their sum. None if the sum cannot be cut evenly."""
    first, *others = form.product.axes
    count = max((x for x in range(2, most + 1) if first.extent % (x if others else _WHOLE * x) == 0), default=1)
    if count == 1 or any(x.is_decoded or x.lookups for x in form.operands):
        return None
    part, within = Symbol(loops.names.fresh("part"), 0, count), Symbol(first.name, 0, first.extent // count)
    axes = (part, *form.batch, *form.rows, *form.columns)
    sums = loops.allocate("parts", [x.extent for x in axes], form.product.dtype, "global")
    element, term = sums[axes], substitute(form.product.args[0], {first: part * within.extent + within})
    parts = Stage(sums, axes, element.indices, Reduce("sum", (within, *others), (term,)))
    return parts, replace(stage, value=replace_nodes(stage.value, {form.product: Reduce("sum", (part,), (element,))}))
