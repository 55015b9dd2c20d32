"""The loops that every GPU schedule is made of: a launch, and a block's threads sharing out some work."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from supple import arith
from supple.arith import Dim, Symbol
from supple.kernel.expr import Expr, Index
from supple.kernel.loops import Loops
from supple.kernel.scalar import as_expr
from supple.kernel.stmt import Barrier, Exchange, For, LoopKind
from supple.kernel.walk import substitute_body
from supple.targets.gpu.machine import GPU, WARP


def size_of(axes: Sequence[Symbol]) -> Dim:
    return arith.product(axis.extent for axis in axes)


def point(axes: Sequence[Symbol], position: Dim) -> dict[Symbol, Dim]:
    """The index of each axis at a row-major position."""
    return dict(zip(axes, arith.unravel(position, [axis.extent for axis in axes]), strict=True))


def below(position: Dim, stop: Dim) -> Expr:
    return as_expr(position) < stop


def enough_for(count: Dim, most: int, least: int = 1) -> int:
    """The smallest power of two from `least` to `most` that surely reaches `count`, or else `most`."""
    while least < most and not arith.prove_le(count, least):
        least *= 2
    return min(least, most)


def barrier(loops: Loops) -> None:
    loops.emit(Barrier())


def exchange(loops: Loops, value: Expr, distance: int) -> Expr:
    """The `value` of the thread of this warp whose number differs in the bits of `distance`."""
    other = loops.allocate("other", (1,), value.dtype)
    loops.emit(Exchange(other, Index(0), value, distance))
    return other[0]


def by_size(loops: Loops, size: Dim, most: int, small: Callable[[], None], large: Callable[[], None]) -> None:
    """The launches of `small` if `size` is at `most` that, and else those of `large`. The others have no blocks."""
    if isinstance(size, int) or not arith.prove_le(arith.substitute(size, dict.fromkeys(arith.symbols(size), 1)), most):
        (small if arith.prove_le(size, most) else large)()
        return
    is_large = arith.minimum(arith.maximum(size - most, 0), 1)
    for write, factor in ((small, 1 - is_large), (large, is_large)):
        for stmt in loops.written(write):
            assert isinstance(stmt, For)
            block = Symbol(stmt.index.name, 0, stmt.index.extent * factor)
            loops.emit(For(block, substitute_body(stmt.body, {stmt.index: block}), "block"))


@contextmanager
def launch(loops: Loops, blocks: Sequence[Dim], threads: int) -> Iterator[tuple[tuple[Dim, ...], Dim]]:
    """The body of every thread. Gives the index of its block in a grid of the shape `blocks`, and its own."""
    with loops.loop("block", arith.product(blocks), "block") as block:
        with loops.loop("thread", threads, "thread") as thread:
            digits = zip(arith.unravel(block, blocks), blocks, strict=True)
            # Named, so that each division is done once.
            yield tuple(x if isinstance(x, int | Symbol) else loops.let_index("at", x, 0, n) for x, n in digits), thread


@contextmanager
def thread_for_each(loops: Loops, count: Dim, gpu: GPU) -> Iterator[Dim]:
    """A launch with a thread for each of `count` items. Its body cannot hold a barrier."""
    threads = enough_for(count, gpu.threads, WARP)
    with launch(loops, [arith.ceildiv(count, threads)], threads) as ((block,), thread):
        with within(loops, "item", block * threads + thread, count) as item:
            yield item


@contextmanager
def within(loops: Loops, name: str, position: Dim, stop: Dim) -> Iterator[Dim]:
    """Runs its body if `position` is below `stop`, and gives it as a symbol that says so to the simplifier."""
    if arith.prove_lt(position, stop):
        yield position
        return
    with loops.when(below(position, stop)):
        yield loops.let_index(name, position, 0, stop)


@contextmanager
def in_turns(loops: Loops, count: Dim, member: Dim, team: int, kind: LoopKind = "serial") -> Iterator[Dim]:
    """The items of `count` that fall to one member of a team. Neighbours take neighbouring items."""
    with loops.loop("turn", arith.ceildiv(count, team), kind) as turn:
        with within(loops, "item", turn * team + member, count) as item:
            yield item


@contextmanager
def in_vectors(loops: Loops, axes: Sequence[Symbol], member: Dim, team: int, lanes: int) -> Iterator[Dim]:
    """`in_turns` over the points of `axes`, but `lanes` at a time if the last axis is whole vectors."""
    lanes = lanes if axes and axes[-1].extent % lanes == 0 else 1
    count = size_of(axes) // lanes
    with in_turns(loops, count, member, team, "unrolled" if arith.prove_le(count, 4 * team) else "serial") as item:
        with loops.loop("lane", lanes, "vectorized") as lane:
            yield item * lanes + lane
