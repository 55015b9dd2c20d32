"""The schedules of attention, and the choice between them."""

from __future__ import annotations

from supple import arith
from supple.kernel.axes import split_axes
from supple.kernel.constants import Constants
from supple.kernel.loops import Loops
from supple.kernel.patterns import Attention, Declined
from supple.kernel.scalar import as_expr, constant_value
from supple.kernel.stmt import Stage
from supple.kernel.walk import reductions
from supple.targets.cpu.attention.blocks import schedule_blocks
from supple.targets.cpu.attention.few_queries import schedule_few_queries
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.nests import guess


def schedule_attention(loops: Loops, stage: Stage, constants: Constants, cpu: CPU) -> bool | Declined:
    if not any(node.op == "softmax_mean" for node in reductions(stage.value)):
        return False
    stage = split_axes(stage)
    if (form := Attention.match(stage)) is None:
        return Declined("its logits are no function of one dot product over one axis, or it has a single key")
    for operand in form.operands:
        loops.methods += ["looked up in place"] * bool(operand.lookups)
    # Heads that share their keys are an axis of the queries too, but the lanes take the longest.
    queries = sorted(form.queries, key=lambda axis: guess(axis.extent))
    positions, count = (arith.product(axis.extent for axis in axes) for axes in (queries[-1:], queries))
    few = (as_expr(positions) <= cpu.lanes // 4) | (as_expr(count) <= cpu.lanes // 2)
    if constant_value(few) is not False:
        with loops.when(few):
            most = arith.product(axis.extent for axis in queries[:-1]) * (cpu.lanes // 2)
            schedule_few_queries(loops, stage, form, queries[::-1], most, cpu)
    if constant_value(few) is not True:
        with loops.when(~few):
            schedule_blocks(loops, stage, form, queries, constants, cpu)
    return True
