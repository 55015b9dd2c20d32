"""The schedule of attention: two matrix products around an online softmax, with memory linear in the length.

A panel is as many queries as a tile has columns. Everything is held transposed, with one query in each lane, so the
softmax needs no operation across lanes. A task takes a few panels through the keys, a block at a time; when a block
raises a query's peak logit, what was summed so far is scaled down. Keys that a mask hides from a whole panel are
skipped, as `spans` describes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.kernel.axes import merge_axes
from supple.kernel.constants import Constants
from supple.kernel.cost import is_cheap
from supple.kernel.expr import Buffer, Expr, Load, Reduce, Storage, Var
from supple.kernel.loops import Loops
from supple.kernel.operands import Operand
from supple.kernel.patterns import Attention
from supple.kernel.reduction import inverse_total, reduce_along, store
from supple.kernel.scalar import apply, as_expr, cast, fma, select
from supple.kernel.stmt import Stage
from supple.kernel.vector_math import exp_of_non_positive
from supple.kernel.walk import loads, replace_nodes, substitute
from supple.targets.cpu.attention.biases import biases_of, pack_biases
from supple.targets.cpu.attention.spans import Spans
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.nests import guess, named, task_index, with_lookups_made
from supple.targets.cpu.products.micro import multiply_add_of
from supple.targets.cpu.products.tile import RowTiles, Tile, multiply
from supple.targets.cpu.transpose import transpose

_MOST_QUERIES = 256  # in a task
_TASKS_PER_CORE = 6
_CROWDING_BYTES = 2048
_DONE, _VISIBLE_KEYS, _ALL_KEYS = range(3)  # what a panel has still to go through


def schedule_blocks(
    loops: Loops, stage: Stage, form: Attention, queries: Sequence[Symbol], constants: Constants, cpu: CPU
) -> None:
    """The lanes run along the last of `queries`, which are the form's."""
    loops.note("blocks of keys")
    outer = (*form.batch, *queries[:-1])
    packed = {} if Spans.may_pay(form) else pack_biases(loops, form, outer, queries[-1], constants)
    stage = replace(stage, value=replace_nodes(stage.value, packed))
    stage, g = merge_axes(stage, outer, "batch")
    stage, i = merge_axes(stage, queries[-1:], "query")
    stage, e = merge_axes(stage, form.features, "feature")
    merged = Attention.match(stage)
    assert merged is not None
    schedule = _Schedule(loops, stage, merged, (g, i, e), cpu)
    schedule.packed_biases = {load.buffer for load in loads(*packed.values())}
    if Spans.may_pay(form):
        schedule.spans = Spans(loops, form, outer, queries[-1], schedule.tile.width, schedule.block_keys, cpu)
        schedule.spans.write()
    schedule.write()


class _Schedule:
    spans: Spans | None = None
    packed_biases: Collection[Storage] = ()

    def __init__(self, loops: Loops, stage: Stage, form: Attention, axes: tuple[Symbol, ...], cpu: CPU) -> None:
        self.loops, self.stage, self.form, self.cpu = loops, stage, form, cpu
        self.g, self.i, self.e = axes
        (self.j,), (self.d,), dtype = form.mean.axes, form.dot.axes, form.mean.dtype
        self.tile = Tile.choose(cpu, multiply_add_of(cpu, dtype), self.e.extent, self.i.extent)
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
        self.copies = {
            axis: scratch(name, block_keys, axis.extent)
            for name, source, axis in (("keys", form.key, self.d), ("values", form.value, self.e))
            if not self._reads_in_place(source, axis)
        }
        if len(self.copies) < 2:
            loops.note("read in place")
        self.weights = scratch("weights", block_keys, width)

    def _reads_in_place(self, source: Operand, axis: Symbol) -> bool:
        """Not where rows lie so many lines apart that they would compete for a few sets of the cache."""
        step = source.stride(self.j)
        is_spread = isinstance(step, int) and step * dtypes.itemsize(source.codes.dtype) % _CROWDING_BYTES != 0
        return is_spread and source.value == source.codes and not source.lookups and source.stride(axis) == 1

    def _row(self, source: Operand, axis: Symbol, batch: Dim, block_start: Dim, row: Dim, feature: Dim) -> Expr:
        """An element of a block's keys or values."""
        if axis in self.copies:
            return self.copies[axis][row, feature]
        return substitute(source.value, {self.g: batch, self.j: block_start + row, axis: feature})

    def write(self) -> None:
        loops, width = self.loops, self.tile.width
        all_panels = arith.ceildiv(self.i.extent, width)
        groups = arith.ceildiv(all_panels, self.panels)
        with task_index(loops, (self.g.extent, groups)) as (batch, group):
            # A task takes every `groups`th panel, which evens out the work under a causal mask.
            panels = named(loops, "panels", arith.ceildiv(all_panels - group, groups), self.panels + 1)

            def first_query(panel: Dim) -> Dim:
                return named(loops, "query", (panel * groups + group) * width, self.i.extent)

            if self.spans is None:
                with loops.loop("panel", panels) as panel:
                    self._start(batch, panel, first_query(panel))
                with loops.loop("block", arith.ceildiv(self.j.extent, self.block_keys)) as block:
                    first_key = block * self.block_keys
                    keys = named(loops, "keys", self._keys_in(block), self.block_keys + 1)
                    self._copy(batch, first_key, 0, keys)
                    with loops.loop("panel", panels) as panel:
                        self._add_block(batch, panel, first_query(panel), first_key, 0, keys)
            else:
                self._add_spans(self.spans, batch, panels, first_query)
            with loops.loop("panel", panels) as panel:
                self._finish(batch, panel, first_query(panel))

    def _keys_in(self, block: Dim) -> Dim:
        return arith.minimum(self.block_keys, self.j.extent - block * self.block_keys)

    def _add_spans(self, spans: Spans, batch: Dim, panels: Dim, first_query: Callable[[Dim], Dim]) -> None:
        loops, stop = self.loops, self.block_keys + 1
        state = loops.allocate("state", (self.panels,), "int32", "thread")
        with loops.loop("panel", panels) as panel:
            loops.store(state, panel, _VISIBLE_KEYS)

        def span(panel: Dim, query: Dim, block: Dim) -> list[Expr]:
            ends = zip(spans.span(batch, query, block), (0, self._keys_in(block)), (self.block_keys, 0), strict=True)
            takes = [apply("eq", state[panel], wanted) for wanted in (_VISIBLE_KEYS, _ALL_KEYS)]
            return [select(takes[0], visible, select(takes[1], whole, none)) for visible, whole, none in ends]

        with loops.loop("round", 2):
            with loops.loop("panel", panels) as panel, loops.when(state[panel] > _DONE):
                self._start(batch, panel, first_query(panel))
            with loops.loop("block", spans.blocks) as block:
                union = loops.allocate("union", (2,), "int64")
                loops.store(union, 0, self.block_keys)
                loops.store(union, 1, 0)
                with loops.loop("panel", panels) as panel:
                    for at, (op, end) in enumerate(
                        zip(("min", "max"), span(panel, first_query(panel), block), strict=True)
                    ):
                        loops.store(union, at, apply(op, union[at], end))
                with loops.when(union[0] < union[1]):
                    first, keys = (loops.let_index("key", x, 0, stop) for x in (union[0], union[1] - union[0]))
                    self._copy(batch, block * self.block_keys, first, keys)
                    with loops.loop("panel", panels) as panel:
                        query = first_query(panel)
                        start, end = span(panel, query, block)
                        with loops.when(start < end):
                            first, keys = (loops.let_index("key", x, 0, stop) for x in (start, end - start))
                            self._add_block(batch, panel, query, block * self.block_keys, first, keys)
            with loops.loop("panel", panels) as panel:
                query = first_query(panel)
                with loops.when(apply("eq", state[panel], _VISIBLE_KEYS) & spans.hides_any(batch, query)):
                    may_matter = spans.may_matter(batch, query, *self._bounds(panel, query))
                    loops.store(state, panel, cast(select(may_matter, _ALL_KEYS, _DONE), "int32"))
                with loops.otherwise():
                    loops.store(state, panel, _DONE)

    def _bounds(self, panel: Dim, query: Dim) -> tuple[Expr, Expr]:
        """The sum of the squares of a panel's queries, and their lowest peak."""
        fresh, width = self.loops.names.fresh, self.tile.width
        lane, valid = (
            Symbol(fresh("lane"), 0, width),
            Symbol(fresh("lane"), 0, arith.minimum(width, self.i.extent - query)),
        )
        number = self.queries[panel, self.d, lane]
        squares = reduce_along(
            self.loops, Reduce("sum", (self.d, lane), (number * number,)), self.cpu.lanes, widen=False
        )
        return squares, reduce_along(self.loops, Reduce("min", (valid,), (self.peaks[panel, valid],)), 1)

    def _copy(self, batch: Dim, first_key: Dim, first: Dim, keys: Dim) -> None:
        """Some keys and values of the block that starts at `first_key`, decoded."""
        loops, sources = self.loops, {self.d: self.form.key, self.e: self.form.value}
        copies = [(copy, sources[axis], axis) for axis, copy in self.copies.items()]

        def read(source: Operand, axis: Symbol, row: Dim, feature: Dim) -> Expr:
            return substitute(source.value, {self.g: batch, self.j: first_key + first + row, axis: feature})

        for copy, source, axis in [x for x in copies if x[1].stride(self.j) == 1 and x[1].stride(x[2]) != 1]:
            copies.remove((copy, source, axis))
            loops.note("transposed in registers")
            transpose(
                loops,
                self.cpu,
                axis.extent,
                keys,
                lambda feature, row, source=source, axis=axis: read(source, axis, row, feature),  # type: ignore[misc]
                lambda feature, row, value, copy=copy: loops.store(copy, (first + row, feature), value),  # type: ignore[misc]
            )
        with loops.loop("j", keys if copies else 0) as row:
            for copy, source, axis in copies:
                value = with_lookups_made(loops, read(source, axis, row, axis), axis)
                with loops.loop("f", axis.extent, "vectorized") as feature:
                    loops.store(copy, (first + row, feature), substitute(value, {axis: feature}))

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
            lambda lane, d: substitute(self.form.query.value, {self.g: batch, self.i: query + lane, self.d: d}),
            lambda lane, d, value: loops.store(self.queries, (panel, d, lane), value),
        )
        with loops.loop("e", self.e.extent) as feature, self._lanes() as lane:
            loops.store(self.sums, (panel, feature, lane), 0)
        with self._lanes() as lane:
            # Finite, so that logits of -inf weigh 0 and not NaN.
            loops.store(self.peaks, (panel, lane), float(np.finfo(self.peaks.dtype).min))
            loops.store(self.totals, (panel, lane), 0)

    def _add_block(self, batch: Dim, panel: Dim, query: Dim, block_start: Dim, first: Dim, keys: Dim) -> None:
        """Adds `keys` keys of the copied block, from its `first` on."""
        loops, weights, sums, first_key = self.loops, self.weights, self.sums, block_start + first
        peak, total, kept = (loops.allocate(x, (self.tile.width,), sums.dtype) for x in ("peak", "total", "kept"))
        with self._lanes() as lane:
            loops.store(peak, lane, self.peaks[panel, lane])
            loops.store(total, lane, 0)
        logit = self._with_biases_turned(batch, query, first_key, keys)

        def note_logit(row: Dim, lane: Dim, dot: Expr) -> None:
            at = {self.g: batch, self.i: query + lane, self.j: first_key + row}
            value = loops.let("logit", substitute(replace_nodes(logit, {self.form.dot: loops.let("dot", dot)}), at))
            loops.store(weights, (row, lane), value)
            loops.store(peak, lane, select(peak[lane] < value, value, peak[lane]))  # a NaN spreads through the total

        in_registers = is_cheap(replace_nodes(logit, {self.form.dot: Var("dot", sums.dtype)}))
        self._product(
            keys,
            self.d.extent,
            lambda row, d: self._row(self.form.key, self.d, batch, block_start, first + row, d),
            lambda d, lane: self.queries[panel, d, lane],
            note_logit if in_registers else lambda row, lane, dot: loops.store(weights, (row, lane), dot),
        )
        with loops.loop("j", 0 if in_registers else keys) as row, self._lanes() as lane:
            note_logit(row, lane, weights[row, lane])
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
            lambda feature, row: self._row(self.form.value, self.e, batch, block_start, first + row, feature),
            lambda row, lane: weights[row, lane],
            lambda e, lane, more: loops.store(sums, (panel, e, lane), fma(sums[panel, e, lane], kept[lane], more)),
        )

    def _with_biases_turned(self, batch: Dim, query: Dim, first_key: Dim, keys: Dim) -> Expr:
        """The logit, reading from scratch memory what it reads for each query, such as a mask or a bias."""
        loops, width, logit = self.loops, self.tile.width, self.form.logit
        valid, turned = arith.minimum(width, self.i.extent - query), dict[Expr, Expr]()
        for part in biases_of(self.form, self.i):
            if isinstance(part, Load) and part.buffer in self.packed_biases:
                continue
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
            loops.store(self.totals, (panel, lane), inverse_total(self.form.mean, self.totals[panel, lane]))

        def read(feature: Dim, lane: Dim) -> Expr:
            return self.sums[panel, feature, lane] * self.totals[panel, lane]

        def write(feature: Dim, lane: Dim, mean: Expr) -> None:
            result = replace_nodes(stage.value, {self.form.mean: loops.let("mean", mean)})
            store(loops, replace(stage, value=result), {self.g: batch, self.i: query + lane, self.e: feature})

        transpose(loops, self.cpu, self.e.extent, arith.minimum(self.tile.width, self.i.extent - query), read, write)
