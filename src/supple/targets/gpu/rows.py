"""Stages that reduce rows and then use the results, as softmax and the norms do, in one launch.

A team of threads takes each row through all stages, with a barrier after each. What one stage hands to the next stays
in shared memory if there is room for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from supple import arith, dtypes
from supple.arith import Symbol
from supple.kernel.axes import is_in_order
from supple.kernel.expr import Buffer, Expr, Index, Load, Storage
from supple.kernel.loops import Loops
from supple.kernel.patterns import is_heavy, shared_prefix
from supple.kernel.reduction import store
from supple.kernel.stmt import Allocate, Stage
from supple.kernel.walk import loads, reductions, rewrite
from supple.targets.gpu.grid import barrier, below, enough_for, in_vectors, launch, point, size_of
from supple.targets.gpu.machine import GPU
from supple.targets.gpu.reduction import Team, can_share, store_together, team_size

_PARTIAL_BYTES = 16  # of shared memory for each thread and reduction, at most
_LANES = 4  # which make a vector of float32
_FEW_ROWS, _LONG_ROW = 16, 1 << 18


def _row_axes(stages: Sequence[Stage]) -> int:
    """How many leading axes all stages have in common, such that no stage reads another row than its own."""
    producers: dict[Storage, Stage] = {stage.buffer: stage for stage in stages}
    counts = [shared_prefix(stages[0], stage, []) for stage in stages]
    for stage in stages:
        counts += [shared_prefix(producers[x.buffer], stage, [x]) for x in loads(stage.value) if x.buffer in producers]
    return min(counts)


def _leading(stage: Stage, count: int) -> list[Symbol]:
    return [x.value for x in stage.indices[:count] if isinstance(x, Index) and isinstance(x.value, Symbol)]


def schedule_rows(loops: Loops, stages: Sequence[Stage], temporaries: Sequence[Buffer], gpu: GPU) -> bool:
    """Writes nothing, and says so, unless each reduction gives one value for each row."""
    reducing = [stage for stage in stages if reductions(stage.value)]
    if len(stages) < 2 or not reducing or not all(map(is_in_order, stages)) or any(map(is_heavy, stages)):
        return False
    count = _row_axes(stages)
    if not all(can_share(stage) and len(stage.axes) == len(_leading(stage, count)) for stage in reducing):
        return False
    rows = arith.product(stages[0].buffer.shape[:count])
    lengths = [size_of(node.axes) for stage in reducing for node in reductions(stage.value)]
    room = gpu.shared_bytes - len(lengths) * gpu.threads * _PARTIAL_BYTES
    if room < 0 or (arith.prove_le(rows, _FEW_ROWS) and any(arith.prove_le(_LONG_ROW, x) for x in lengths)):
        return False

    size = max(team_size(node, gpu) for stage in reducing for node in reductions(stage.value))
    teams = enough_for(rows, gpu.threads // size)
    kept = []
    for whole in temporaries:
        needed = teams * arith.product(whole.shape[count:]) * dtypes.itemsize(whole.dtype)
        if isinstance(needed, int) and (needed := arith.evaluate(arith.round_up(needed, 16), {})) <= room:
            kept.append(whole)
            room -= needed
        else:
            loops.emit(Allocate(whole))

    with launch(loops, [arith.ceildiv(rows, teams)], teams * size) as ((block,), thread):
        team, slot = Team(thread, teams * size, size, 1, gpu.has_warps), thread // size
        row = block * teams + slot
        shared: dict[Storage, Buffer] = {
            whole: loops.allocate(whole.name, (teams, *whole.shape[count:]), whole.dtype, "shared") for whole in kept
        }

        def in_row(node: Expr) -> Expr:
            if isinstance(node, Load) and node.buffer in shared:
                return shared[node.buffer][slot, *node.indices[count:]]
            return node

        for number, stage in enumerate(stages):
            leading = _leading(stage, count)
            at, others = point(leading, row), [axis for axis in stage.axes if axis not in leading]
            stage = replace(stage, value=rewrite(stage.value, in_row))
            if stage.buffer in shared:
                stage = replace(stage, buffer=shared[stage.buffer], indices=(Index(slot), *stage.indices[count:]))
            if number:
                barrier(loops)
            if reductions(stage.value):
                store_together(loops, stage, at, team, below(row, rows))
            else:
                with loops.when(below(row, rows)), in_vectors(loops, others, team.member, size, _LANES) as item:
                    store(loops, stage, at | point(others, item))
    return True
