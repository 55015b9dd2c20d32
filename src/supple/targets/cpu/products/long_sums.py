"""Cuts the sum of a product into parts, where its rows and columns make too few tasks for the cores.

The parts are a batch of products, and a second stage adds them up.
"""

from __future__ import annotations

from dataclasses import replace

from supple import arith
from supple.arith import Symbol
from supple.kernel.expr import Reduce
from supple.kernel.loops import Loops
from supple.kernel.patterns import Contraction
from supple.kernel.stmt import Stage
from supple.kernel.walk import replace_nodes, substitute
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.products.micro import multiply_add_of
from supple.targets.cpu.products.tile import Tile

_SHORTEST_PART = 512  # terms
_TILES_FOR_A_PACKING = 16  # that should share a panel which is packed in the call


def split_sum(loops: Loops, stage: Stage, form: Contraction, is_packed: bool, cpu: CPU) -> tuple[Stage, Stage] | None:
    """The stage of the parts and that of their sum, if they pay."""
    groups = form.batch, form.rows, form.columns, form.product.axes
    sizes = [size for axes in groups if isinstance(size := arith.product(x.extent for x in axes), int) and size]
    if len(sizes) < len(groups) or any(x.is_decoded or x.lookups for x in form.operands):
        return None
    (batch, rows, columns, terms), (first, *others) = sizes, form.product.axes
    tile = Tile.choose(cpu, multiply_add_of(cpu, form.product.dtype), rows, columns)
    tasks = batch * -(-columns // tile.width) * -(-rows // (tile.height * (1 if is_packed else _TILES_FOR_A_PACKING)))
    wanted = min(2 * cpu.cores // tasks, terms // _SHORTEST_PART) if tasks < cpu.cores else 1
    # A single axis keeps whole words for the dot instructions.
    count = max((x for x in range(2, wanted + 1) if first.extent % (x if others else 16 * x) == 0), default=1)
    if count == 1:
        return None
    loops.note("sum shared among threads")
    part, within = Symbol(loops.names.fresh("part"), 0, count), Symbol(first.name, 0, first.extent // count)
    axes = (part, *form.batch, *form.rows, *form.columns)
    sums = loops.allocate("parts", [x.extent for x in axes], form.product.dtype, "global")
    element = sums[axes]
    term = substitute(form.product.args[0], {first: part * within.extent + within})
    parts = Stage(sums, axes, element.indices, Reduce("sum", (within, *others), (term,)))
    return parts, replace(stage, value=replace_nodes(stage.value, {form.product: Reduce("sum", (part,), (element,))}))
