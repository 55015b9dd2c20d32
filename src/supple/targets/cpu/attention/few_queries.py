"""The schedule of attention for too few queries to fill the lanes, as in decoding, which is bound by reading the cache.

Vectors run along the features and along the keys. A task takes one part of the keys through all the queries that share
them, grouped heads among those, so each key and value comes from memory once. The parts give every core work, however
few the heads. A second loop weighs each part's sums by its peak logit, and adds them up.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from supple import arith
from supple.arith import Dim, Symbol
from supple.kernel.axes import merge_axes, with_axes
from supple.kernel.expr import Expr, Reduce, Reduction
from supple.kernel.loops import Loops
from supple.kernel.patterns import Attention
from supple.kernel.reduction import inverse_total, reduce_across, reduce_along
from supple.kernel.scalar import apply, indices
from supple.kernel.stmt import Stage
from supple.kernel.vector_math import exp_of_non_positive
from supple.kernel.walk import replace_nodes, substitute
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.nests import guess, named, prefetch_row, task_index, with_lookups_made

_MOST_KEYS = 128  # in a part, whose values must stay in a cache from one query to the next
_KEYS_AHEAD = 16


def schedule_few_queries(
    loops: Loops, stage: Stage, form: Attention, queries: Sequence[Symbol], most: Dim, cpu: CPU
) -> None:
    """`queries` are the form's, outermost first. They have at most `most` points."""
    loops.note("keys in parts")
    # Enough parts that the heads of one sequence divide evenly among the cores.
    multiple = cpu.cores // math.gcd(cpu.cores, math.prod(guess(axis.extent, 1) for axis in form.batch))
    stage, g = merge_axes(stage, form.batch, "batch")
    stage, i = merge_axes(stage, queries, "query")
    stage, e = merge_axes(stage, form.features, "feature")
    merged = Attention.match(stage)
    assert merged is not None
    form, (j,), (d,), dtype = merged, merged.mean.axes, merged.dot.axes, merged.mean.dtype
    parts, room = arith.ceildiv(j.extent, _MOST_KEYS * multiple) * multiple, arith.minimum(i.extent, most)
    lowest, slots = float(np.finfo(dtype).min), 4 * cpu.lanes
    weights = loops.allocate("weights", (room, _MOST_KEYS), dtype, "thread")
    # Each row of sums is followed by its peak and its total.
    sums = loops.allocate("sums", (g.extent, parts, room, e.extent + 2), dtype, "global")

    def along(op: Reduction, axis: Symbol, term: Expr) -> Expr:
        return reduce_along(loops, Reduce(op, (axis,), (term,)), cpu.lanes)

    def across(row: Stage) -> None:
        with loops.loop("e", arith.ceildiv(e.extent, slots)) as block:
            reduce_across(loops, row, block * slots, arith.minimum(slots, e.extent - block * slots), slots, widen=False)

    with task_index(loops, (g.extent, parts)) as (batch, part):
        first, last = (named(loops, "key", j.extent * (part + end) // arith.maximum(parts, 1)) for end in (0, 1))
        k = Symbol(loops.names.fresh("key"), 0, loops.let_index("keys", last - first, 0, _MOST_KEYS + 1))

        def at(value: Expr, query: Dim, key: Dim) -> Expr:
            return substitute(value, {g: batch, i: query, j: first + key})

        with loops.loop("j", k.extent) as key:
            ahead = arith.minimum(key + _KEYS_AHEAD, j.extent - 1 - first) if form.key.lookups else key + _KEYS_AHEAD
            for operand, axis, row in ((form.value, e, key), (form.key, d, ahead)):
                if operand.stride(axis) == 1:
                    prefetch_row(loops, with_lookups_made(loops, at(operand.codes, 0, row), axis), axis)
            dot = with_lookups_made(loops, at(form.dot, i, key), i, d)
            with loops.loop("query", i.extent) as query:
                loops.store(weights, (query, key), reduce_along(loops, substitute(dot, {i: query}), cpu.lanes))
        with loops.loop("query", i.extent) as query:
            logit = replace_nodes(form.logit, {form.dot: weights[query, j - first]})
            with loops.loop("j", k.extent, "vectorized") as key:
                loops.store(weights, (query, key), at(logit, query, key))
            # Finite, so that logits of -inf weigh 0 and not NaN.
            peak = loops.let("peak", apply("max", along("max", k, weights[query, k]), lowest))
            with loops.loop("j", k.extent, "vectorized") as key:
                loops.store(weights, (query, key), exp_of_non_positive(weights[query, key] - peak))
            loops.store(sums, (batch, part, query, e.extent), peak)
            loops.store(sums, (batch, part, query, e.extent + 1), along("sum", k, weights[query, k]))
            weighed = Reduce("sum", (k,), (weights[query, k] * at(form.value.value, query, k),))
            across(Stage(sums, (e,), indices((batch, part, query, e)), weighed))

    shares, p = loops.allocate("shares", (parts,), dtype, "thread"), Symbol(loops.names.fresh("part"), 0, parts)
    with task_index(loops, (g.extent, i.extent)) as (batch, query):
        peak = loops.let("peak", reduce_along(loops, Reduce("max", (p,), (sums[batch, p, query, e.extent],)), 1))
        with loops.loop("part", parts) as part:
            loops.store(shares, part, exp_of_non_positive(sums[batch, part, query, e.extent] - peak))
        total = reduce_along(loops, Reduce("sum", (p,), (shares[p] * sums[batch, p, query, e.extent + 1],)), 1)
        inverse = loops.let("inverse", inverse_total(form.mean, total))
        mean = Reduce("sum", (p,), (shares[p] * sums[batch, p, query, e],)) * inverse
        across(
            with_axes(replace(stage, value=replace_nodes(stage.value, {form.mean: mean})), [e], {g: batch, i: query})
        )
