"""The schedule of attention for too few queries to fill the lanes, as in decoding, which is bound by reading the cache.

Vectors run along the features and along the keys. A task takes one part of the keys through all the queries that share
them, grouped heads among those, so each key and value comes from memory once. The parts give every core work, however
few the heads. A second loop weighs each part's sums by its peak logit, and adds them up.

Parts have one size, and are counted from the last key. So hidden keys in front of a row change no bit of its result. A
part whose keys are all looked up at one place, as that padding is in a paged cache, reads the place once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from supple import arith
from supple.arith import Dim, Symbol
from supple.kernel.axes import merge_axes, with_axes
from supple.kernel.expr import Expr, Index, Reduce, Reduction
from supple.kernel.loops import Loops
from supple.kernel.patterns import Attention
from supple.kernel.reduction import inverse_total, reduce_across, reduce_along
from supple.kernel.scalar import apply, as_expr, cast, fma
from supple.kernel.stmt import Stage
from supple.kernel.vector_math import exp_of_non_positive
from supple.kernel.walk import replace_nodes, subexpressions, substitute, symbols_in
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.nests import guess, named, prefetch_row, task_index, with_lookups_made

_KEYS = 64  # in a part
_KEYS_AHEAD = 16
_MOST_TOGETHER = 4  # queries that share each load of a key or a value
_MOST_UNROLLED = 16


def schedule_few_queries(
    loops: Loops, stage: Stage, form: Attention, queries: Sequence[Symbol], most: Dim, cpu: CPU
) -> None:
    """`queries` are the form's, outermost first. They have at most `most` points."""
    loops.note("keys in parts")
    sharing = math.prod(guess(axis.extent, 1) for axis in queries)
    stage, g = merge_axes(stage, form.batch, "batch")
    stage, i = merge_axes(stage, queries, "query")
    stage, e = merge_axes(stage, form.features, "feature")
    together = -(-sharing // -(-sharing // _MOST_TOGETHER))
    schedule = _Schedule(loops, stage, (g, i, e), together, arith.minimum(i.extent, most), cpu)
    with task_index(loops, (g.extent, schedule.parts)) as (batch, part):
        schedule.write_part(batch, part)
    with task_index(loops, (g.extent, i.extent)) as (batch, query):
        schedule.write_mean(batch, query)


@dataclass(frozen=True)
class _Part:
    """Its `keys` stand at the end of its places. Place 0 would hold the key `origin`."""

    batch: Dim
    origin: Dim
    keys: Dim
    distinct: Dim  # 1 if all of its keys, and their values, are the same

    @property
    def repeats(self) -> Expr:
        return as_expr(False) if self.distinct is self.keys else as_expr(self.distinct) < self.keys


class _Schedule:
    def __init__(self, loops: Loops, stage: Stage, axes: Sequence[Symbol], together: int, room: Dim, cpu: CPU) -> None:
        form = Attention.match(stage)
        assert form is not None
        self.loops, self.stage, self.form, self.together, self.cpu = loops, stage, form, together, cpu
        (self.g, self.i, self.e), (self.j,), (self.d,) = axes, form.mean.axes, form.dot.axes
        self.parts, room, self.dtype = (
            arith.ceildiv(self.j.extent, _KEYS),
            arith.round_up(room, together),
            form.mean.dtype,
        )
        self.queries = loops.allocate("queries", (together, self.d.extent), self.dtype, "thread")
        self.weights = loops.allocate("weights", (together, _KEYS), self.dtype, "thread")
        lookups = dict.fromkeys((*form.key.lookups, *form.value.lookups))
        self.found = {
            x: loops.allocate("found", (_KEYS + _KEYS_AHEAD,), "int64", "thread")
            for x in lookups
            if symbols_in(x).isdisjoint((self.d, self.e))
        }
        # Each row of sums is followed by its peak and its total.
        self.sums = loops.allocate("sums", (self.g.extent, self.parts, room, self.e.extent + 2), self.dtype, "global")

    def _axis(self, name: str, extent: Dim) -> Symbol:
        return Symbol(self.loops.names.fresh(name), 0, extent)

    def _along(self, op: Reduction, axis: Symbol, term: Expr) -> Expr:
        return reduce_along(self.loops, Reduce(op, (axis,), (term,)), self.cpu.lanes)

    @property
    def _axes(self) -> tuple[Symbol, ...]:
        return self.g, self.i, self.j, self.d, self.e

    def write_part(self, batch: Dim, part: Dim) -> None:
        loops, form, weights, (g, i, j, d, e) = self.loops, self.form, self.weights, self._axes
        last = named(loops, "end", j.extent - (self.parts - 1 - part) * _KEYS)
        keys = loops.let_index("keys", arith.minimum(last, _KEYS), 1, _KEYS + 1)
        own = _Part(batch, last - _KEYS, keys, self._look_up(batch, last - _KEYS, keys))
        with loops.loop("block", arith.ceildiv(i.extent, self.together)) as block:
            key, first = self._axis("key", _KEYS), block * self.together

            def query(copy: Dim) -> dict[Symbol, Dim]:
                return {g: batch, i: named(loops, "query", arith.minimum(first + copy, i.extent - 1), i.extent)}

            with loops.loop("copy", self.together) as copy:
                number = substitute(form.query.value, query(copy))
                with loops.loop("d", d.extent, "vectorized") as feature:
                    loops.store(self.queries, (copy, feature), substitute(number, {d: feature}))
            with loops.loop("j", own.distinct) as step:
                self._dots(own, _KEYS - own.distinct + step)
            with loops.loop("copy", self.together) as copy:
                logit = replace_nodes(form.logit, {form.dot: weights[copy, key]})
                self._weigh(own, copy, substitute(logit, {**query(copy), j: own.origin + key}), key)
                peak = self._exponentials(copy, key)
                total = loops.let("total", self._along("sum", key, weights[copy, key]))
                for place, value in enumerate((peak, total)):
                    loops.store(self.sums, (batch, part, first + copy, e.extent + place), value)
                with loops.when(own.repeats):
                    loops.store(weights, (copy, _KEYS - 1), total)
            self._values(own, (batch, part, first))

    def _look_up(self, batch: Dim, origin: Dim, keys: Symbol) -> Dim:
        """Makes and checks the lookups of a part, and of the keys that it prefetches. Gives its distinct keys."""
        loops, form, j = self.loops, self.form, self.j
        for lookup, found in self.found.items():
            with loops.loop("j", keys + _KEYS_AHEAD) as step:
                key = arith.minimum(origin + _KEYS - keys + step, j.extent - 1)
                loops.store(found, _KEYS - keys + step, cast(substitute(lookup, {self.g: batch, j: key}), "int64"))
        rest = (replace_nodes(x.value, dict.fromkeys(self.found, Index(0))) for x in (form.key, form.value))
        if j in symbols_in(*rest) or not self.found:
            return keys
        loops.note("repeated keys read once")
        back = self._axis("back", keys)
        differences = (found[_KEYS - 1 - back] ^ found[_KEYS - 1] for found in self.found.values())
        is_same = apply("eq", reduce(Expr.__or__, differences), 0)
        count = loops.allocate("count", (1,), "int64")
        loops.store(count, 0, keys)
        with loops.when(substitute(is_same, {back: keys - 1})):
            with loops.when(reduce_along(loops, Reduce("min", (back,), (cast(is_same, "int32"),)), 1) > 0):
                loops.store(count, 0, 1)
        return loops.let_index("distinct", count[0], 1, _KEYS + 1)

    def _row(self, value: Expr, part: _Part, place: Dim) -> Expr:
        """`value`, of keys or values, at one place of a part."""
        used = (x for x in self.found if x in subexpressions(value))
        rows: dict[Expr, Expr] = {x: Index(self.loops.let_index("row", self.found[x][place], 0)) for x in used}
        value = substitute(replace_nodes(value, rows), {self.g: part.batch, self.j: part.origin + place})
        return with_lookups_made(self.loops, value, self.d, self.e)

    @contextmanager
    def _elements(self, count: Dim) -> Iterator[tuple[Dim, Dim]]:
        loops = self.loops
        with loops.loop("copy", self.together, "unrolled") as copy, loops.loop("lane", count, "vectorized") as lane:
            yield copy, lane

    def _dots(self, part: _Part, place: Dim) -> None:
        loops, form, lanes, d = self.loops, self.form, self.cpu.lanes, self.d
        for operand, axis, ahead in ((form.value, self.e, 0), (form.key, d, _KEYS_AHEAD)):
            if operand.stride(axis) == 1 and set(operand.lookups) <= set(self.found):
                prefetch_row(loops, self._row(operand.codes, part, place + ahead), axis)
        number, partial = (
            self._row(form.key.value, part, place),
            loops.allocate("dots", (self.together, lanes), self.dtype),
        )
        with self._elements(lanes) as at:
            loops.store(partial, at, 0)
        whole = d.extent // lanes
        for first, steps, count in (0, whole, lanes), (whole, 1, d.extent % lanes):
            with loops.loop("d", steps, "unrolled" if arith.prove_le(steps, _MOST_UNROLLED) else "serial") as step:
                with self._elements(count) as (copy, lane):
                    feature = (first + step) * lanes + lane
                    term = self.queries[copy, feature], substitute(number, {d: feature})
                    loops.store(partial, (copy, lane), fma(*term, partial[copy, lane]))
        while lanes := lanes // 2:
            halves = loops.allocate("dots", (self.together, lanes), self.dtype)
            with self._elements(lanes) as (copy, lane):
                loops.store(halves, (copy, lane), partial[copy, lane] + partial[copy, lane + lanes])
            partial = halves
        with loops.loop("copy", self.together, "unrolled") as copy:
            loops.store(self.weights, (copy, place), partial[copy, 0])

    def _values(self, part: _Part, first: tuple[Dim, Dim, Dim]) -> None:
        """Weighs a part's values into the sums from the `first` row on, a few vectors of features at a time."""
        loops, lanes, extent = self.loops, self.cpu.lanes, self.e.extent
        fitting = min((self.cpu.registers - 1) // self.together - 1, 8, guess(extent // lanes))
        most = 1 << fitting.bit_length() - 1
        whole = extent // (most * lanes)
        rest = arith.ceildiv(extent, lanes) - whole * most
        for start, blocks, vectors in (0, whole, most), (whole * most * lanes, rest, 1):
            with loops.loop("e", blocks) as block:
                low, sums = (
                    start + block * vectors * lanes,
                    loops.allocate("sums", (vectors, self.together, lanes), self.dtype),
                )
                count = lanes if start == 0 and blocks is whole else arith.minimum(lanes, extent - low)
                with loops.loop("v", vectors, "unrolled") as vector, self._elements(lanes) as at:
                    loops.store(sums, (vector, *at), 0)
                with loops.loop("j", part.distinct) as step:
                    place = _KEYS - part.distinct + step
                    value = self._row(self.form.value.value, part, place)
                    with loops.loop("v", vectors, "unrolled") as vector, self._elements(count) as at:
                        term = self.weights[at[0], place], substitute(value, {self.e: low + vector * lanes + at[1]})
                        loops.store(sums, (vector, *at), fma(*term, sums[vector, *at]))
                with loops.loop("v", vectors, "unrolled") as vector, self._elements(count) as (copy, lane):
                    row = *first[:2], first[2] + copy
                    loops.store(self.sums, (*row, low + vector * lanes + lane), sums[vector, copy, lane])

    def _weigh(self, part: _Part, copy: Dim, logit: Expr, key: Symbol) -> None:
        """Turns a query's dot products into logits. Places in front of the first key get -inf."""
        loops, weights, keys = self.loops, self.weights, part.keys
        with loops.when(part.repeats):
            repeated = loops.let("dot", weights[copy, _KEYS - 1])
            with loops.loop("j", _KEYS, "vectorized") as place:
                loops.store(weights, (copy, place), repeated)
        with loops.loop("j", _KEYS - keys, "vectorized") as place:
            loops.store(weights, (copy, place), -math.inf)
        with loops.loop("j", keys, "vectorized") as step:
            loops.store(weights, (copy, _KEYS - keys + step), substitute(logit, {key: _KEYS - keys + step}))

    def _exponentials(self, copy: Dim, key: Symbol) -> Expr:
        """Gives the peak logit, which is finite so that logits of -inf weigh 0 and not NaN."""
        loops, weights = self.loops, self.weights
        highest = self._along("max", key, weights[copy, key])
        peak = loops.let("peak", apply("max", highest, float(np.finfo(self.dtype).min)))
        with loops.loop("j", _KEYS, "vectorized") as place:
            loops.store(weights, (copy, place), exp_of_non_positive(weights[copy, place] - peak))
        return peak

    def write_mean(self, batch: Dim, query: Dim) -> None:
        loops, sums, e, p = self.loops, self.sums, self.e, self._axis("part", self.parts)
        shares = loops.allocate("shares", (self.parts,), self.dtype, "thread")
        peak = loops.let("peak", reduce_along(loops, Reduce("max", (p,), (sums[batch, p, query, e.extent],)), 1))
        with loops.loop("part", self.parts) as part:
            loops.store(shares, part, exp_of_non_positive(sums[batch, part, query, e.extent] - peak))
        total = reduce_along(loops, Reduce("sum", (p,), (shares[p] * sums[batch, p, query, e.extent + 1],)), 1)
        inverse = loops.let("inverse", inverse_total(self.form.mean, total))
        mean = Reduce("sum", (p,), (shares[p] * sums[batch, p, query, e],)) * inverse
        finished = replace(self.stage, value=replace_nodes(self.stage.value, {self.form.mean: mean}))
        row, slots = with_axes(finished, [e], {self.g: batch, self.i: query}), 4 * self.cpu.lanes
        with loops.loop("e", arith.ceildiv(e.extent, slots)) as block:
            count = slots if e.extent % slots == 0 else arith.minimum(slots, e.extent - block * slots)
            reduce_across(loops, row, block * slots, count, slots, widen=False)
