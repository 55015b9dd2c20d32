"""Scans and sampling. A scan adds in the order of its definition, so it finds its parallelism across lines."""

from __future__ import annotations

from collections.abc import Sequence

from supple import arith
from supple.arith import Symbol
from supple.kernel.expr import Buffer, Reduce
from supple.kernel.loops import Loops
from supple.kernel.reduction import reduce_along
from supple.kernel.scalar import apply, cast
from supple.ops.sampling import Sampling
from supple.ops.scan import Scan
from supple.targets.cpu.machine import CPU

_NEIGHBOURS = 512  # lines that one task scans side by side, where they are interleaved in memory
_CHOICES = 256  # probabilities that sampling passes over at once


def write_scan(loops: Loops, scan: Scan, inputs: Sequence[Buffer], results: Sequence[Buffer]) -> None:
    loops.note("lines side by side")
    lines = scan.lines
    blocks = arith.ceildiv(lines.inner, _NEIGHBOURS)
    with loops.loop("task", lines.outer * blocks, "parallel") as task:
        outer, block = arith.unravel(task, (lines.outer, blocks))
        first = block * _NEIGHBOURS
        count = arith.minimum(_NEIGHBOURS, lines.inner - first)
        totals = loops.allocate("totals", (count if isinstance(count, int) else _NEIGHBOURS,), scan.identity.dtype)
        with loops.loop("line", count, "vectorized") as line:
            loops.store(totals, line, scan.identity)
        with loops.loop("at", lines.length) as at, loops.loop("line", count, "vectorized") as line:
            offset = (outer * lines.length + at) * lines.inner + first + line
            scan.step(loops, totals[line], inputs[0], results[0], offset)


def write_sampling(loops: Loops, inputs: Sequence[Buffer], results: Sequence[Buffer], cpu: CPU) -> None:
    """Sums whole blocks in vectors, up to the one that holds the answer, given that no probability is negative."""
    loops.note("blocks of choices")
    prob = inputs[0]
    with loops.loop("sample", results[0].shape[0], "parallel") as sample:
        search = Sampling.start(loops, inputs, sample)
        at, total = search.at, search.total
        if not arith.prove_le(prob.shape[1], _CHOICES):
            is_short = loops.allocate("is_short", (), "bool")
            loops.store(is_short, (), True)
            with loops.while_(is_short[()] & (at[()] + _CHOICES < prob.shape[1])):
                first, within = loops.let_index("first", at[()], 0), Symbol(loops.names.fresh("within"), 0, _CHOICES)
                block = Reduce("sum", (within,), (cast(prob[search.row, first + within], "float64"),))
                reached = loops.let("reached", total[()] + reduce_along(loops, block, cpu.lanes))
                # The answer may lie before a NaN in the same block.
                loops.store(is_short, (), ~search.is_passed_by(reached) & apply("eq", reached, reached))
                with loops.when(is_short[()]):
                    loops.store(total, (), reached)
                    loops.store(at, (), first + _CHOICES)
        search.finish(loops, results[0], sample)
