"""The schedule of attention: two matrix products around an online softmax, with memory linear in the length.

A panel is as many queries as a tile has columns. Everything is held transposed, with one query in each lane, so the
softmax needs no operation across lanes. A task takes a few panels through the keys, a block at a time; when a block
raises a query's peak logit, what was summed so far is scaled down. Keys that a causal mask hides from a whole panel are
never read.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.kernel.axes import merge_axes
from supple.kernel.expr import Apply, Buffer, Checked, Const, Expr, Index, Load
from supple.kernel.loops import Loops
from supple.kernel.patterns import Attention
from supple.kernel.reduction import store
from supple.kernel.scalar import apply, as_expr, constant_value, fma, select
from supple.kernel.stmt import Stage
from supple.kernel.vector_math import exp_of_non_positive
from supple.kernel.walk import reductions, replace_nodes, substitute, symbols_in
from supple.nodes import post_order
from supple.targets.cpu.few_queries import schedule_few_queries
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.tile import RowTiles, Tile, guess, multiply, named, task_index
from supple.targets.cpu.transpose import transpose

_MOST_QUERIES = 256  # in a task
_TASKS_PER_CORE = 6


def schedule_attention(loops: Loops, stage: Stage, form: Attention, cpu: CPU) -> None:
    # Heads that share their keys are an axis of the queries too, but the lanes take the longest.
    queries = sorted(form.queries, key=lambda axis: guess(axis.extent))
    positions, count = (arith.product(axis.extent for axis in axes) for axes in (queries[-1:], queries))
    few = (as_expr(positions) <= cpu.lanes // 4) | (as_expr(count) <= cpu.lanes // 2)
    if constant_value(few) is not False:
        with loops.when(few):
            most = arith.product(axis.extent for axis in queries[:-1]) * (cpu.lanes // 2)
            schedule_few_queries(loops, stage, form, queries[::-1], most, cpu)
    if constant_value(few) is not True:
        stage, g = merge_axes(stage, (*form.batch, *queries[:-1]), "batch")
        stage, i = merge_axes(stage, queries[-1:], "query")
        stage, e = merge_axes(stage, form.features, "feature")
        merged = Attention.match(stage)
        assert merged is not None
        with loops.when(~few):
            _Schedule(loops, stage, merged, (g, i, e), cpu).write()


class _Schedule:
    def __init__(self, loops: Loops, stage: Stage, form: Attention, axes: tuple[Symbol, ...], cpu: CPU) -> None:
        self.loops, self.stage, self.form, self.cpu = loops, stage, form, cpu
        self.g, self.i, self.e = axes
        (self.j,), (self.d,), dtype = form.mean.axes, form.dot.axes, form.mean.dtype
        self.tile = Tile.choose(cpu, dtype, self.e.extent, self.i.extent)
        width, height = self.tile.width, self.tile.height
        row_bytes = (width + guess(self.e.extent, 64)) * dtypes.itemsize(dtype)
        block_keys = max(cpu.l1_bytes * 7 // 8 // row_bytes // height, 4) * height
        if isinstance(self.j.extent, int):  # blocks of about one size
            block_keys = -(-guess(self.j.extent) // (-(-guess(self.j.extent) // block_keys) * height)) * height
        self.block_keys = block_keys
        all_panels = -(-guess(self.i.extent) // width) * guess(self.g.extent, 12)
        self.panels = max(min(all_panels // (_TASKS_PER_CORE * cpu.cores), _MOST_QUERIES // width), 1)

        def scratch(name: str, *shape: Dim) -> Buffer:
            return loops.allocate(name, shape, dtype, "thread")

        self.queries = scratch("queries", self.panels, self.d.extent, width)
        self.sums = scratch("sums", self.panels, self.e.extent, width)
        self.peaks, self.totals = scratch("peaks", self.panels, width), scratch("totals", self.panels, width)
        # In place, the rows of one head lie far apart, and would compete for a few sets of the cache.
        self.keys, self.values = (
            scratch("keys", block_keys, self.d.extent),
            scratch("values", block_keys, self.e.extent),
        )
        self.weights = scratch("weights", block_keys, width)

    def write(self) -> None:
        loops, width = self.loops, self.tile.width
        all_panels = arith.ceildiv(self.i.extent, width)
        groups = arith.ceildiv(all_panels, self.panels)
        with task_index(loops, (self.g.extent, groups)) as (batch, group):
            # A task takes every `groups`th panel, which evens out the work under a causal mask.
            panels = named(loops, "panels", arith.ceildiv(all_panels - group, groups), self.panels + 1)

            def first_query(panel: Dim) -> Dim:
                return named(loops, "query", (panel * groups + group) * width, self.i.extent)

            with loops.loop("panel", panels) as panel:
                self._start(batch, panel, first_query(panel))
            visible = self._visible(batch, first_query(panels - 1))
            with loops.loop("block", arith.ceildiv(visible, self.block_keys)) as block:
                first_key = block * self.block_keys
                with loops.loop("j", arith.minimum(self.block_keys, visible - first_key)) as row:
                    for copy, source, axis in (
                        (self.keys, self.form.key, self.d),
                        (self.values, self.form.value, self.e),
                    ):
                        with loops.loop("f", axis.extent, "vectorized") as feature:
                            at = {self.g: batch, self.j: first_key + row, axis: feature}
                            loops.store(copy, (row, feature), substitute(source, at))
                with loops.loop("panel", panels) as panel:
                    query = first_query(panel)
                    keys = arith.minimum(self.block_keys, self._visible(batch, query) - first_key)
                    with loops.when(as_expr(keys) > 0):
                        self._add_block(batch, panel, query, first_key, named(loops, "keys", keys, self.block_keys + 1))
            with loops.loop("panel", panels) as panel:
                self._finish(batch, panel, first_query(panel))

    def _visible(self, batch: Dim, first_query: Dim) -> Dim:
        visible = _visible_keys(self.form.logit, self.i, self.j, first_query + self.tile.width - 1)
        return named(self.loops, "visible", arith.substitute(visible, {self.g: batch}), self.j.extent + 1)

    def _lanes(self) -> AbstractContextManager[Dim]:
        return self.loops.loop("lane", self.tile.width, "vectorized")

    def _start(self, batch: Dim, panel: Dim, query: Dim) -> None:
        loops, valid = self.loops, arith.minimum(self.tile.width, self.i.extent - query)
        with loops.when(as_expr(valid) < self.tile.width), loops.loop("d", self.d.extent) as d, self._lanes() as lane:
            loops.store(self.queries, (panel, d, lane), 0)
        transpose(
            loops,
            self.cpu,
            valid,
            self.d.extent,
            lambda lane, d: substitute(self.form.query, {self.g: batch, self.i: query + lane, self.d: d}),
            lambda lane, d, value: loops.store(self.queries, (panel, d, lane), value),
        )
        with loops.loop("e", self.e.extent) as feature, self._lanes() as lane:
            loops.store(self.sums, (panel, feature, lane), 0)
        with self._lanes() as lane:
            # Finite, so that logits of -inf weigh 0 and not NaN.
            loops.store(self.peaks, (panel, lane), float(np.finfo(self.peaks.dtype).min))
            loops.store(self.totals, (panel, lane), 0)

    def _add_block(self, batch: Dim, panel: Dim, query: Dim, first_key: Dim, keys: Dim) -> None:
        loops, weights, sums = self.loops, self.weights, self.sums
        self._product(
            keys,
            self.d.extent,
            lambda row, d: self.keys[row, d],
            lambda d, lane: self.queries[panel, d, lane],
            lambda row, lane, dot: loops.store(weights, (row, lane), dot),
        )
        peak, total, kept = (loops.allocate(x, (self.tile.width,), sums.dtype) for x in ("peak", "total", "kept"))
        with self._lanes() as lane:
            loops.store(peak, lane, self.peaks[panel, lane])
            loops.store(total, lane, 0)
        logit = self._with_biases_turned(batch, query, first_key, keys)
        with loops.loop("j", keys) as row, self._lanes() as lane:
            at = {self.g: batch, self.i: query + lane, self.j: first_key + row}
            logit = loops.let("logit", substitute(replace_nodes(logit, {self.form.dot: weights[row, lane]}), at))
            loops.store(weights, (row, lane), logit)
            loops.store(peak, lane, select(peak[lane] < logit, logit, peak[lane]))  # a NaN spreads through the total
        with loops.loop("j", keys) as row, self._lanes() as lane:
            weight = loops.let("weight", exp_of_non_positive(weights[row, lane] - peak[lane]))
            loops.store(weights, (row, lane), weight)
            loops.store(total, lane, total[lane] + weight)
        with self._lanes() as lane:
            loops.store(kept, lane, exp_of_non_positive(self.peaks[panel, lane] - peak[lane]))
            loops.store(self.totals, (panel, lane), self.totals[panel, lane] * kept[lane] + total[lane])
            loops.store(self.peaks, (panel, lane), peak[lane])
        self._product(
            self.e.extent,
            keys,
            lambda feature, row: self.values[row, feature],
            lambda row, lane: weights[row, lane],
            lambda e, lane, more: loops.store(sums, (panel, e, lane), fma(sums[panel, e, lane], kept[lane], more)),
        )

    def _with_biases_turned(self, batch: Dim, query: Dim, first_key: Dim, keys: Dim) -> Expr:
        """The logit, reading from scratch memory what it reads for each query, such as a mask or a bias."""
        loops, width, logit = self.loops, self.tile.width, self.form.logit
        valid, turned = arith.minimum(width, self.i.extent - query), dict[Expr, Expr]()
        outside = post_order([logit], lambda x: () if x == self.form.dot or _reads(x) else x.operands)
        for part in (x for x in outside if _reads(x) and self.i in symbols_in(x)):
            copy = loops.allocate("bias", (self.block_keys, width), part.dtype, "thread")
            with loops.when(as_expr(valid) < width), loops.loop("j", keys) as row, self._lanes() as lane:
                loops.store(copy, (row, lane), 0)

            def read(lane: Dim, row: Dim, part: Expr = part) -> Expr:
                return substitute(part, {self.g: batch, self.i: query + lane, self.j: first_key + row})

            def write(lane: Dim, row: Dim, value: Expr, copy: Buffer = copy) -> None:
                loops.store(copy, (row, lane), value)

            transpose(loops, self.cpu, valid, keys, read, write)
            turned[part] = copy[self.j - first_key, self.i - query]
        return replace_nodes(logit, turned)

    def _product(
        self,
        rows: Dim,
        depth: Dim,
        left: Callable[[Dim, Dim], Expr],
        right: Callable[[Dim, Dim], Expr],
        write: Callable[[Dim, Dim, Expr], None],
    ) -> None:
        def tile(_: Dim, first: Dim, shape: Tile) -> None:
            multiply(
                self.loops,
                shape,
                [depth],
                lambda row, k: left(first + row, k[0]),
                lambda k, lane: right(k[0], lane),
                lambda row, lane, value: write(first + row, lane, value),
            )

        tiles = RowTiles(rows, self.tile)
        tiles.each(self.loops, 0, tiles.count, tile)

    def _finish(self, batch: Dim, panel: Dim, query: Dim) -> None:
        loops, stage = self.loops, self.stage
        with self._lanes() as lane:
            total = self.totals[panel, lane]
            loops.store(self.totals, (panel, lane), select(apply("eq", total, 0), 0, 1 / total))

        def read(feature: Dim, lane: Dim) -> Expr:
            return self.sums[panel, feature, lane] * self.totals[panel, lane]

        def write(feature: Dim, lane: Dim, mean: Expr) -> None:
            result = replace_nodes(stage.value, {self.form.mean: loops.let("mean", mean)})
            store(loops, replace(stage, value=result), {self.g: batch, self.i: query + lane, self.e: feature})

        transpose(loops, self.cpu, self.e.extent, arith.minimum(self.tile.width, self.i.extent - query), read, write)


def _reads(node: Expr) -> bool:
    """Whether it touches memory or may fail, and so must not be evaluated for a lane past the last query."""
    is_guard = isinstance(node, Apply) and node.op == "if_then_else"
    return (is_guard or isinstance(node, Load | Checked)) and not reductions(node)


def _visible_keys(logit: Expr, i: Symbol, j: Symbol, last_query: Dim) -> Dim:
    """A number of keys past which `logit` is -inf for every query up to `last_query`, as under a causal mask."""
    visible, pending = j.extent, [logit]
    while pending:
        match pending.pop():
            case Apply("add" | "and", args):
                pending += args
            case Apply("select", (condition, _, Const(otherwise))) if otherwise == -math.inf:
                pending.append(condition)
            case Apply("le" | "lt" as op, (Index(left), Index(right))):
                room = right - left + (op == "le")  # positive where the key counts
                growth = arith.stride_in(room, i)
                if arith.stride_in(room, j) == -1 and growth is not None and arith.prove_le(0, growth):
                    visible = arith.minimum(visible, arith.substitute(room, {j: 0, i: last_query}))
    return arith.maximum(visible, 0)
