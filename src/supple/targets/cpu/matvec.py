"""The schedule of a few rows times packed weights, as in decoding, which is bound by the speed of memory.

One core cannot keep memory busy with one stream of reads, however it prefetches, but it can with four. So a task sums
several panels side by side, one from each equal part of the weights, and the next task continues each of those streams.
Narrow weights widen in registers, and a scale multiplies the sum of its whole group.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from supple import arith, dtypes
from supple.arith import Dim
from supple.kernel.expr import Buffer, Expr
from supple.kernel.scalar import as_expr, multiply_add
from supple.kernel.walk import symbols_in
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.product import Product
from supple.targets.cpu.tile import guess, named, prefetch_panel, task_index

_SHARE_OF_BANDWIDTH = (0.62, 0.82, 0.9, 0.94, 0.94, 0.94)  # that a core reads with 1, 2, ... streams


def count_streams(cpu: CPU, batch: int, panels: int, most: int) -> int:
    """How many panels a task should take, counting the cores that wait for the last task."""

    def time(streams: int) -> float:
        tasks = batch * -(-panels // streams)
        return (-(-tasks // cpu.cores) + 0.1) * streams / _SHARE_OF_BANDWIDTH[streams - 1]

    return min(range(1, min(max(most, 1), len(_SHARE_OF_BANDWIDTH)) + 1), key=time)


def schedule_few_rows(product: Product, rows: int, cpu: CPU) -> None:
    """Writes the loops for a product that has exactly `rows` rows."""
    loops, form, width, panels = product.loops, product.form, product.tile.width, product.panels
    assert isinstance(panels, int)
    # Registers hold the sums, an element of each row, and a weight as it widens.
    vectors = -(-width * dtypes.itemsize(product.dtype) // (4 * cpu.lanes))
    streams = count_streams(cpu, guess(product.g.extent), panels, (cpu.registers - rows - 2) // (rows * vectors))
    tasks = -(-panels // streams)
    by_group = form.scale is not None and form.product.axes[-1] not in symbols_in(form.scale)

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

    with task_index(loops, (product.g.extent, tasks)) as (batch, task):

        def weights(stream: Dim, k: Sequence[Dim], column: Dim) -> list[Expr]:
            # A stream that has run out reads the last panel again, and its sums are dropped.
            return product.packed(batch, arith.minimum(stream * tasks + task, panels - 1), k, column)

        def add(sums: Buffer, k: Sequence[Dim]) -> None:
            if streams == 1:
                packed, size = product.packings[0].buffer, guess(arith.product(product.depth)) * width
                following = (batch * panels + task + 1) * size
                prefetch_panel(loops, packed, following, size, 1, 0, arith.ravel(k, product.depth), 1)
            with elements() as (stream, row, column):
                weight = reduce(Expr.__mul__, weights(stream, k, column)[: 1 if by_group else None])
                at = stream, row, column
                loops.store(sums, at, multiply_add(product.left(batch, row, k), weight, sums[at]))

        totals = zeros("totals")
        with loops.grid("k", product.depth[:-1]) as outer:
            sums = zeros("group") if by_group else totals
            with loops.loop("k", product.depth[-1]) as k:
                add(sums, (*outer, k))
            if by_group:
                with elements() as at:
                    loops.store(totals, at, multiply_add(sums[at], weights(at[0], (*outer, 0), at[2])[1], totals[at]))

        # The epilogue is not unrolled, so it cannot read registers.
        results = loops.allocate("results", totals.shape, totals.dtype)
        with elements() as at:
            loops.store(results, at, totals[at])
        with loops.grid("i", (streams, rows)) as (stream, row):
            first = named(loops, "column", (stream * tasks + task) * width)
            with loops.when(as_expr(first) < product.n.extent):
                count = width if product.n.extent % width == 0 else arith.minimum(width, product.n.extent - first)
                with loops.loop("c", count, "vectorized") as column:
                    product.finish(batch, row, first + column, results[stream, row, column])
