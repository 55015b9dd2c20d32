"""Loops for reductions: one element at a time, with vectors along the reduced axis, or across several results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.kernel.axes import strides
from supple.kernel.expr import Apply, Buffer, Expr, Reduce
from supple.kernel.loops import Loops
from supple.kernel.predicate import guard_reductions
from supple.kernel.scalar import apply, as_expr, cast, const, fma, select
from supple.kernel.stmt import Body, Kernel, LoopKind, Stage, Store
from supple.kernel.walk import names_in, reductions, replace_nodes, substitute, with_bodies
from supple.nodes import post_order

_CHAINS = 4  # independent vector accumulators, which hide the latency of an addition
_MOST_UNROLLED = 7
FLOAT32_TERMS = 256  # that one float32 accumulator may add up; longer sums go through float64


@dataclass(frozen=True)
class Accumulator:
    """`slots` running results of a reduction, side by side."""

    node: Reduce
    state: tuple[Buffer, ...]

    @staticmethod
    def allocate(loops: Loops, node: Reduce, slots: int, sharing: int = 1, widen: bool = True) -> Accumulator:
        """`sharing` slots divide the terms of one result among them. With `widen`, long sums are in float64."""
        dtype = dtypes.widened(node.args[0].dtype)
        terms = arith.product(axis.extent for axis in node.axes)
        is_long = not arith.prove_le(terms, FLOAT32_TERMS * sharing)
        if widen and is_long and node.op == "sum" and dtype == "float32":
            dtype = "float64"
        kinds = {"argmax": (dtype, "int64"), "argmin": (dtype, "int64"), "softmax_mean": (dtype,) * 3}
        return Accumulator(
            node, tuple(loops.allocate(node.op, (slots,), kind) for kind in kinds.get(node.op, (dtype,)))
        )

    def start(self, loops: Loops, slot: Dim) -> None:
        first, *others = self.state
        lowest = const(float(np.finfo(first.dtype).min), first.dtype) if self.node.op == "softmax_mean" else None
        loops.store(first, slot, cast(self.node.identity, first.dtype) if lowest is None else lowest)
        for buffer in others:
            loops.store(buffer, slot, 0)

    def add(self, loops: Loops, slot: Dim, args: Sequence[Expr], position: Dim = 0) -> None:
        op, old = self.node.op, [buffer[slot] for buffer in self.state]
        term = cast(args[0], old[0].dtype)
        match op:
            case "sum" if isinstance(term, Apply) and term.op == "mul" and dtypes.is_float(term.dtype):
                new = [fma(term.args[0], term.args[1], old[0])]
            case "sum" | "prod" if term.dtype == "bool":
                new = [old[0] | term if op == "sum" else old[0] & term]
            case "argmax" | "argmin":
                no_better = term <= old[0] if op == "argmax" else old[0] <= term
                is_better = loops.let("better", ~no_better & apply("eq", old[0], old[0]))
                new = [select(is_better, term, old[0]), select(is_better, as_expr(position), old[1])]
            case "softmax_mean":
                peak = loops.let("peak", apply("max", old[0], term))
                kept, weight = (loops.let("weight", apply("exp", x - peak)) for x in (old[0], term))
                new = [peak, old[1] * kept + weight, old[2] * kept + weight * cast(args[1], term.dtype)]
            case _:
                new = [apply({"sum": "add", "prod": "mul"}.get(op, op), old[0], term)]
        for buffer, value in zip(self.state, new, strict=True):
            loops.store(buffer, slot, value)

    def result(self, slot: Dim) -> Expr:
        values = [buffer[slot] for buffer in self.state]
        if self.node.op == "softmax_mean":
            return cast(values[2] * inverse_total(self.node, values[1]), self.node.dtype)
        return cast(values[-1], self.node.dtype)


def inverse_total(mean: Reduce, total: Expr) -> Expr:
    """What turns the weighed sum of a "softmax_mean" into its result."""
    return select(apply("eq", total, 0), cast(mean.args[2], total.dtype) if len(mean.args) > 2 else 0, 1 / total)


@contextmanager
def over(loops: Loops, axes: Sequence[Symbol], unroll: bool = False) -> Iterator[dict[Symbol, Dim]]:
    """Serial loops over `axes`, giving the index of each. With `unroll`, a short innermost one is unrolled."""
    is_short = unroll and bool(axes) and arith.prove_le(axes[-1].extent, _MOST_UNROLLED)
    kinds: dict[Symbol, LoopKind] = {axes[-1]: "unrolled"} if is_short else {}
    with ExitStack() as nest:
        yield {
            x: nest.enter_context(loops.loop(x.name, x.stop or 0, kinds.get(x, "serial"), x.start or 0)) for x in axes
        }


def _position(node: Reduce, at: dict[Symbol, Dim]) -> Dim:
    return arith.ravel([at[axis] for axis in node.axes], [axis.extent for axis in node.axes])


def _outermost(value: Expr) -> list[Reduce]:
    found = post_order([value], lambda node: () if isinstance(node, Reduce) else node.operands)
    return [node for node in found if isinstance(node, Reduce)]


def reduce_along(loops: Loops, value: Expr, lanes: int, widen: bool = True) -> Expr:
    """Computes the reductions in `value`, and gives `value` in terms of their results."""
    return replace_nodes(value, {node: _along(loops, node, lanes, widen) for node in _outermost(value)})


def _first_extreme(loops: Loops, node: Reduce, lanes: int) -> Expr:
    """An "argmax" or "argmin" as two passes that both vectorize: the extreme, and then its first position."""
    (term,), position = node.args, _position(node, {axis: axis for axis in node.axes})
    extreme = loops.let(
        "extreme", _along(loops, Reduce("max" if node.op == "argmax" else "min", node.axes, (term,)), lanes)
    )
    is_extreme = apply("eq", term, extreme) | apply("ne", term, term)
    last = arith.maximum(arith.product(axis.extent for axis in node.axes) - 1, 0)
    dtype = "int32" if arith.prove_lt(last, 1 << 31) else "int64"
    candidates = select(is_extreme, cast(position, dtype), cast(last, dtype))
    return apply("min", cast(_along(loops, Reduce("min", node.axes, (candidates,)), lanes), "int64"), last)


def _along(loops: Loops, node: Reduce, lanes: int, widen: bool = True) -> Expr:
    if lanes > 1 and node.op in ("argmax", "argmin") and node.axes and not reductions(*node.args):
        return _first_extreme(loops, node, lanes)
    if lanes == 1 or not node.axes or node.op not in ("sum", "prod", "max", "min") or reductions(*node.args):
        running = Accumulator.allocate(loops, node, 1)
        running.start(loops, 0)
        with over(loops, node.axes) as at:
            args = [reduce_along(loops, substitute(arg, at), lanes) for arg in node.args]
            running.add(loops, 0, args, _position(node, at))
        return running.result(0)

    *outer, inner = node.axes
    width = lanes * _CHAINS
    while width > 1 and arith.prove_le(inner.extent, width // 2):
        width //= 2
    running = Accumulator.allocate(loops, node, width, sharing=width, widen=widen)
    with loops.loop("lane", width, "vectorized") as lane:
        running.start(loops, lane)
    with over(loops, outer) as at:
        # Whole blocks, then whole vectors, then what is left. Constant slots keep the accumulators in registers.
        start, rest = inner.start or 0, arith.maximum(inner.extent, 0)
        for step, count in [(step, None) for step in dict.fromkeys((width, min(width, lanes)))] + [(0, 1)]:
            with loops.loop(inner.name, count or rest // step) as block:
                with loops.loop("lane", step or rest, "vectorized") as lane:
                    running.add(loops, lane, [substitute(node.args[0], {**at, inner: start + block * step + lane})])
            if step:
                start, rest = start + rest // step * step, rest % step
    while width := width // 2:
        with loops.loop("lane", width, "vectorized") as lane:
            running.add(loops, lane, [running.state[0][lane + width]])
    return running.result(0)


def prefers_across(stage: Stage) -> bool:
    """Whether vectors should span several results of the stage's reductions, rather than the terms of one."""
    found = reductions(stage.value)
    if not stage.axes or found != _outermost(stage.value):
        return False
    if any(stage.axes[-1] in axis.reach for node in found for axis in node.axes):
        return False  # the lanes would take different numbers of steps

    def awkwardness(axis: Symbol, node: Reduce) -> float:
        unused = 1 / axis.extent if isinstance(axis.extent, int) and 0 < axis.extent < 8 else 0
        return sum(step != 1 for step in strides(node.args[0], axis)) + 8 * unused

    return all(not node.axes or awkwardness(stage.axes[-1], node) < awkwardness(node.axes[-1], node) for node in found)


def reduce_across(loops: Loops, stage: Stage, start: Dim, count: Dim, slots: int, widen: bool = True) -> None:
    """Computes `count` elements along the stage's last axis, from `start` on, where `count` is at most `slots`.

    A first axis, if there is one, is short and unrolled: its results share the loads that they have in common.
    """
    *first, axis = stage.axes
    copies = arith.evaluate(arith.product(x.extent for x in first), {})
    running = {node: Accumulator.allocate(loops, node, copies * slots, widen=widen) for node in _outermost(stage.value)}

    @contextmanager
    def elements(lanes: Dim) -> Iterator[tuple[Dim, dict[Symbol, Dim]]]:
        with loops.loop("copy", copies, "unrolled") as copy, loops.loop("lane", lanes, "vectorized") as lane:
            yield copy * slots + lane, {**dict.fromkeys(first, copy), axis: start + lane}

    for node, accumulator in running.items():
        with elements(slots) as (slot, _):
            accumulator.start(loops, slot)
        with over(loops, node.axes, unroll=True) as at, elements(count) as (slot, point):
            accumulator.add(loops, slot, [substitute(arg, at | point) for arg in node.args], _position(node, at))
    slot = arith.total(first) * slots + axis - start
    finished = replace(stage, value=replace_nodes(stage.value, {node: x.result(slot) for node, x in running.items()}))
    with elements(count) as (_, point):
        store(loops, finished, point)


def store(loops: Loops, stage: Stage, at: dict[Symbol, Dim], lanes: int = 1) -> None:
    """Computes and writes the element of `stage` at one point of its axes."""
    value = reduce_along(loops, substitute(stage.value, at), lanes)
    loops.emit(Store(stage.buffer, tuple(substitute(index, at) for index in stage.indices), value))


def lower_stages(kernel: Kernel) -> Kernel:
    """Gives each stage the plainest loops."""
    names = names_in(kernel)

    def lower(body: Body) -> Body:
        loops = Loops(names)
        for stmt in body:
            if isinstance(stmt, Stage):
                with over(loops, stmt.axes) as at:
                    store(loops, replace(stmt, value=guard_reductions(stmt.value)), at)
            else:
                loops.emit(with_bodies(stmt, lower))
        return loops.finish()

    return replace(kernel, body=lower(kernel.body))
