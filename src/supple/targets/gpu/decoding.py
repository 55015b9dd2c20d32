"""Attention of a few queries, as in generation. It is bound by reading the keys and values, which may lie in pages.

The keys of a query are cut into parts, a block for each. A team of threads within a warp takes one key at a time, each
member a few features, and keeps a running softmax. The teams are combined in shared memory, and the parts by a second
launch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from supple import arith
from supple.arith import Dim, Symbol
from supple.kernel.expr import Buffer, Expr
from supple.kernel.loops import Loops
from supple.kernel.patterns import Attention
from supple.kernel.reduction import inverse_total, store
from supple.kernel.scalar import apply, fma
from supple.kernel.stmt import Stage
from supple.kernel.vector_math import exp_of_non_positive
from supple.kernel.walk import replace_nodes, substitute
from supple.targets.gpu.grid import (
    barrier,
    below,
    enough_for,
    exchange,
    in_turns,
    launch,
    point,
    size_of,
    thread_for_each,
    within,
)
from supple.targets.gpu.machine import GPU, WARP

MOST_QUERIES = 16  # that share their keys
_THREADS, _LANES = 128, 4
_KEYS_PER_TEAM, _MOST_PARTS = 8, 32
_MOST_FEATURES = 512
_LOWEST = float(np.finfo(np.float32).min)  # not -inf, so that a team that sees no key weighs 0 rather than NaN


def can_decode(form: Attention, gpu: GPU) -> bool:
    sizes = size_of(form.dot.axes), size_of(form.features)
    fits = all(isinstance(size, int) and 0 < size <= _MOST_FEATURES and size % _LANES == 0 for size in sizes)
    return fits and gpu.has_warps and gpu.threads >= _THREADS and form.mean.dtype == "float32"


def schedule_decoding(loops: Loops, stage: Stage, form: Attention, gpu: GPU) -> None:
    """It is right for at most `MOST_QUERIES`."""
    loops.note("keys in parts")
    features, keys, outer = size_of(form.features), size_of(form.mean.axes), (*form.batch, *form.queries)
    size = enough_for(arith.maximum(size_of(form.dot.axes), features) // _LANES, WARP)
    teams, rows = _THREADS // size, size_of(form.batch) * arith.minimum(size_of(form.queries), MOST_QUERIES)
    parts = arith.minimum(arith.maximum(arith.ceildiv(keys, teams * _KEYS_PER_TEAM), 1), _MOST_PARTS)
    # After the sums of each part or team come its peak and its total.
    found = loops.allocate("parts", (rows, parts, features + 2), "float32", "global")
    with launch(loops, [rows, parts], _THREADS) as ((row, part), thread):
        shared = loops.allocate("teams", (teams, features + _LANES), "float32", "shared")
        team = _Team(loops, form, point(outer, row), thread % size, size)
        with loops.loop("turn", arith.ceildiv(keys, parts * teams)) as turn:
            team.add((turn * parts + part) * teams + thread // size)
        with team.vectors(form.features) as (slot, feature):
            loops.store(shared, (thread // size, feature), team.sums[slot])
        with loops.when(below(thread % size, 1)):
            for at in range(2):
                loops.store(shared, (thread // size, features + at), team.state[at])
        barrier(loops)
        with in_turns(loops, features, thread, _THREADS) as feature:
            combined = _combined(loops, teams, features, feature, lambda *at: shared[at])
            loops.store(found, (row, part, feature), combined[0])
            with loops.when(below(feature, 1)):
                for at in range(2):
                    loops.store(found, (row, part, features + at), combined[1 + at])
    with thread_for_each(loops, rows * features, gpu) as item:
        row, feature = item // features, item % features
        summed, _, total = _combined(loops, parts, features, feature, lambda *at: found[row, *at])
        value = replace_nodes(stage.value, {form.mean: summed * inverse_total(form.mean, total)})
        store(loops, replace(stage, value=value), point(outer, row) | point(form.features, feature))


def _combined(loops: Loops, count: Dim, features: Dim, feature: Dim, read: Callable[[Dim, Dim], Expr]) -> list[Expr]:
    """The sum of one feature, the peak and the total, over `count` running softmaxes."""
    state = _registers(loops, "combined", [0, _LOWEST, 0])
    with loops.loop("part", count) as part:
        loops.store(state, 1, apply("max", state[1], read(part, features)))
    with loops.loop("part", count) as part:
        weight = loops.let("weight", exp_of_non_positive(read(part, features) - state[1]))
        loops.store(state, 0, fma(read(part, feature), weight, state[0]))
        loops.store(state, 2, fma(read(part, features + 1), weight, state[2]))
    return [state[at] for at in range(3)]


def _registers(loops: Loops, name: str, values: Sequence[float]) -> Buffer:
    buffer = loops.allocate(name, (len(values),), "float32")
    for at, value in enumerate(values):
        loops.store(buffer, at, value)
    return buffer


class _Team:
    """What one member holds: its features of the query and of the sums, and the peak and the total in `state`."""

    def __init__(self, loops: Loops, form: Attention, at: dict[Symbol, Dim], member: Dim, size: int) -> None:
        self.loops, self.form, self.at, self.member, self.size = loops, form, at, member, size
        held = (
            arith.evaluate(arith.round_up(size_of(x), size * _LANES), {}) // size
            for x in (form.dot.axes, form.features)
        )
        self.query, self.sums = (
            _registers(loops, name, [0] * count) for name, count in zip(("query", "sums"), held, strict=True)
        )
        self.state = _registers(loops, "state", [_LOWEST, 0])
        with self.vectors(form.dot.axes) as (slot, d):
            loops.store(self.query, slot, substitute(form.query.value, at | point(form.dot.axes, d)))

    @contextmanager
    def vectors(self, axes: Sequence[Symbol]) -> Iterator[tuple[Dim, Dim]]:
        """Gives the slot and the position of each of the member's features."""
        count = size_of(axes) // _LANES
        with self.loops.loop("turn", arith.ceildiv(count, self.size), "unrolled") as turn:
            with within(self.loops, "vector", turn * self.size + self.member, count) as vector:
                with self.loops.loop("lane", _LANES, "vectorized") as lane:
                    yield turn * _LANES + lane, vector * _LANES + lane

    def add(self, position: Dim) -> None:
        loops, form, state, keys = self.loops, self.form, self.state, size_of(self.form.mean.axes)
        dot = _registers(loops, "dot", [0])
        with within(loops, "key", position, keys) as key, self.vectors(form.dot.axes) as (slot, d):
            element = substitute(form.key.value, self.at | point(form.mean.axes, key) | point(form.dot.axes, d))
            loops.store(dot, 0, fma(self.query[slot], element, dot[0]))
        for shift in range(int(math.log2(self.size))):
            loops.store(dot, 0, dot[0] + exchange(loops, dot[0], 1 << shift))
        with within(loops, "key", position, keys) as key:
            at = self.at | point(form.mean.axes, key)
            logit = loops.let("logit", substitute(replace_nodes(form.logit, {form.dot: dot[0]}), at))
            peak = loops.let("peak", apply("max", state[0], logit))
            kept, weight = (loops.let("weight", exp_of_non_positive(x - peak)) for x in (state[0], logit))
            loops.store(state, 0, peak)
            loops.store(state, 1, fma(state[1], kept, weight))
            with self.vectors(form.features) as (slot, feature):
                element = substitute(form.value.value, at | point(form.features, feature))
                loops.store(self.sums, slot, fma(weight, element, self.sums[slot] * kept))
