"""The schedule of a few rows times packed weights, as in decoding, which is bound by the speed of memory.

One core cannot keep memory busy with one stream of reads, however it prefetches, but it can with four. So a task sums
several panels side by side, one from each equal part of the weights, and the next task continues each of those streams.
Narrow weights are decoded in registers, and a scale multiplies the sum of its whole group.

A few more rows go through one panel in several passes, which fetch the next panel between them. Widening the weights
again in each pass costs less than a wide copy would.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from supple import arith, dtypes
from supple.arith import Dim
from supple.kernel.expr import Buffer
from supple.kernel.scalar import as_expr, multiply_add
from supple.kernel.walk import symbols_in
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.nests import guess, named, task_index
from supple.targets.cpu.products.product import Product
from supple.targets.cpu.products.tile import Lookahead

_SHARE_OF_BANDWIDTH = (0.62, 0.82, 0.9, 0.94, 0.94, 0.94)  # that a core reads with 1, 2, ... streams


def count_streams(cpu: CPU, batch: int, panels: int, most: int) -> int:
    """How many panels a task should take, counting the cores that wait for the last task."""

    def time(streams: int) -> float:
        tasks = batch * -(-panels // streams)
        return (-(-tasks // cpu.cores) + 0.1) * streams / _SHARE_OF_BANDWIDTH[streams - 1]

    return min(range(1, min(max(most, 1), len(_SHARE_OF_BANDWIDTH)) + 1), key=time)


def schedule_few_rows(product: Product, rows: int, cpu: CPU, passes: Dim = 1) -> None:
    """Writes the loops for a product that has exactly `rows` rows, or more, in `passes` of that many."""
    loops, form, width, panels = product.loops, product.form, product.tile.width, product.panels
    assert isinstance(panels, int)
    # Registers hold the sums, a word of each row, and a weight as it is decoded. A code may be held for several terms.
    vectors = -(-width * dtypes.itemsize(product.dtype) // (4 * cpu.lanes))
    held = min(product.axes_in_a_code, 1)
    most = (cpu.registers - rows - 2 - held) // ((rows + held) * vectors)
    streams = count_streams(cpu, guess(product.g.extent), panels, most) if passes == 1 else 1
    tasks = -(-panels // streams)
    loops.note("streams of weights" if streams > 1 else "prefetched weights" if passes == 1 else "rows in passes")

    axes = form.product.axes
    weight, scale = form.right.split(axes[-1]) if form.right.is_decoded else (None, None)
    # The axes that the scale changes along lie outside a group.
    outside = max((at + 1 for at, x in enumerate(axes) if scale is not None and x in symbols_in(scale)), default=0)

    @contextmanager
    def elements() -> Iterator[tuple[Dim, Dim, Dim]]:
        with loops.loop("stream", streams, "unrolled") as stream, loops.loop("r", rows, "unrolled") as row:
            with loops.loop("c", width, "vectorized") as column:
                yield stream, row, column

    def zeros(name: str) -> Buffer:
        buffer = loops.allocate(name, (streams, rows, width), product.dtype)
        with elements() as at:
            loops.store(buffer, at, 0)
        return buffer

    with task_index(loops, (product.g.extent, tasks)) as (batch, task), loops.loop("pass", passes) as turn:
        table = product.table(batch)
        # The last pass steps back over the one before, and writes some of the same results again.
        first_row = 0 if passes == 1 else named(loops, "row", arith.minimum(turn * rows, product.m.extent - rows))

        def place(stream: Dim) -> tuple[Dim, Dim, Dim]:
            # A stream that has run out reads the last panel again, and its sums are dropped.
            return batch, table, arith.minimum(stream * tasks + task, panels - 1)

        def add(sums: Buffer, k: Sequence[Dim]) -> None:
            if streams == 1:
                size, steps = (guess(arith.product(x)) for x in (product.codes.shape[2:], product.depth))
                ahead = Lookahead(product.codes, (table * panels + task + 1) * size, size, steps)
                shares = (1, 0) if passes == 1 else (2, arith.minimum(turn, 1))
                ahead.fetch(loops, *shares, arith.ravel(k, product.depth), 1)
            with elements() as at:
                right = product.from_panel(place(at[0]), k, at[2], weight)
                loops.store(sums, at, product.micro.step(product.left(batch, first_row + at[1], k), right, sums[at]))

        totals, inner = zeros("totals"), product.depth[outside:]
        with loops.grid("k", product.depth[:outside]) as outer:
            sums = totals if scale is None else zeros("group")
            for k in product.each_step(inner):
                add(sums, (*outer, *k))
            if scale is not None:
                loops.note("one scaling for a group")
                with elements() as at:
                    factor = product.from_panel(place(at[0]), (*outer, *[0] * len(inner)), at[2], scale)
                    loops.store(totals, at, multiply_add(sums[at], factor, totals[at]))

        # The epilogue is not unrolled, so it cannot read registers.
        results = loops.allocate("results", totals.shape, totals.dtype)
        with elements() as at:
            loops.store(results, at, totals[at])
        with loops.grid("i", (streams, rows)) as (stream, row):
            first = named(loops, "column", (stream * tasks + task) * width)
            with loops.when(as_expr(first) < product.n.extent):
                count = width if product.n.extent % width == 0 else arith.minimum(width, product.n.extent - first)
                with loops.loop("c", count, "vectorized") as column:
                    product.finish(batch, first_row + row, first + column, results[stream, row, column])
