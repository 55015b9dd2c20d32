"""Sorting and selection, a line to a task.

Elements become unsigned keys, which are sorted together with their positions: by counting ranks in vectors when they
are few, and otherwise a byte at a time. Both are stable. To select the first `k` of a long line, only the elements
that beat the `k`th so far are collected. Whenever enough have come they are sorted and cut back to `k`, so the bar
rises and whole blocks are soon passed over after one vector test.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.kernel.expr import Buffer, Expr, Operand, Reduce
from supple.kernel.loops import Loops
from supple.kernel.reduction import reduce_along
from supple.kernel.scalar import apply, as_expr, cast, select
from supple.ops.sorting import Ordering
from supple.targets.cpu.machine import CPU

_FEW = 128  # up to here, quadratic work in vectors beats clearing and summing the buckets
_BUCKETS = 256
_BLOCK = 32  # elements that selection passes over at once
_GROWTH = 3  # candidates that are collected between two sorts, for each one kept


@dataclass(frozen=True)
class _Entries:
    """Keys and their positions in the line. Each pass moves them from one `side` of the arrays to the other."""

    keys: Buffer
    positions: Buffer
    side: Buffer
    key_bytes: int

    def store(self, loops: Loops, side: Operand, at: Operand, key: Expr, position: Operand) -> None:
        loops.store(self.keys, (side, at), cast(key, self.keys.dtype))
        loops.store(self.positions, (side, at), cast(position, self.positions.dtype))

    def move(self, loops: Loops, side: Expr, source: Dim, destination: Expr) -> None:
        self.store(loops, 1 - side, destination, self.keys[side, source], self.positions[side, source])


def write_sort(loops: Loops, ordering: Ordering, inputs: Sequence[Buffer], results: Sequence[Buffer], cpu: CPU) -> None:
    loops.note("sorted as keys")
    (source,), length = inputs, ordering.lines.length
    enough = arith.maximum(ordering.count * (_GROWTH + 1), _BLOCK)
    selects = not arith.prove_le(length, enough + _BLOCK)
    capacity = arith.minimum(length, enough + _BLOCK) + 1
    width = dtypes.BITS[source.dtype]
    keys = loops.allocate("keys", (2, capacity), f"uint{max(width, 32)}", "thread")
    position_dtype = "int32" if arith.prove_lt(length, 1 << 31) else "int64"
    positions = loops.allocate("positions", (2, capacity), position_dtype, "thread")

    with loops.loop("line", ordering.lines.count, "parallel") as line:
        entries = _Entries(keys, positions, _variable(loops, "side", 0), width // 8)
        if selects:
            _select(loops, entries, ordering, source, line, enough, cpu)
        else:
            with loops.loop("at", length, "vectorized") as at:
                entries.store(loops, 0, at, ordering.key(ordering.element(source, line, at)), at)
            _sort(loops, entries, length, cpu)
        side = loops.let("side", entries.side[()])
        with loops.loop("rank", ordering.count) as rank:
            ordering.place(loops, source, results, line, rank, cast(positions[side, rank], "int64"))


def _variable(loops: Loops, name: str, value: Operand, dtype: str = "int64") -> Buffer:
    buffer = loops.allocate(name, (), dtype)
    loops.store(buffer, (), value)
    return buffer


def _select(
    loops: Loops, entries: _Entries, ordering: Ordering, source: Buffer, line: Dim, enough: Dim, cpu: CPU
) -> None:
    """Leaves the first `ordering.count` elements of the line in `entries`."""
    length, wanted = ordering.lines.length, ordering.count
    seen, held = _variable(loops, "seen", 0), _variable(loops, "held", 0)

    def key(position: Dim) -> Expr:
        return cast(ordering.key(ordering.element(source, line, position)), entries.keys.dtype)

    with loops.while_((seen[()] < length) & (as_expr(wanted) > 0)):
        side, is_first = loops.let("side", entries.side[()]), loops.let("is_first", apply("eq", seen[()], 0))
        bar = loops.let("bar", apply("if_then_else", is_first, 0, entries.keys[side, wanted - 1]))
        with loops.while_((seen[()] < length) & (held[()] < enough)):
            start = loops.let_index("start", seen[()], 0)
            loops.store(seen, (), start + _BLOCK)
            is_promising = _variable(loops, "is_promising", True, "bool")
            with loops.when(~is_first & (as_expr(start + _BLOCK) <= length)):
                within = Symbol(loops.names.fresh("within"), 0, _BLOCK)
                best = reduce_along(loops, Reduce("min", (within,), (key(start + within),)), cpu.lanes)
                loops.store(is_promising, (), best < bar)
            with loops.when(is_promising[()]), loops.loop("at", arith.minimum(_BLOCK, length - start)) as at:
                # Stored in any case and kept by counting it, since a branch here could not be predicted.
                candidate = loops.let("candidate", key(start + at))
                entries.store(loops, side, held[()], candidate, start + at)
                loops.store(held, (), held[()] + cast(is_first | (candidate < bar), "int64"))
        _sort(loops, entries, loops.let_index("count", held[()], 0, entries.keys.shape[1]), cpu)
        loops.store(held, (), wanted)


def _sort(loops: Loops, entries: _Entries, count: Dim, cpu: CPU) -> None:
    with loops.when(as_expr(count) <= _FEW):
        _sort_by_rank(loops, entries, count, cpu)
    with loops.when(as_expr(count) > _FEW):
        _sort_by_bytes(loops, entries, count)


def _sort_by_rank(loops: Loops, entries: _Entries, count: Dim, cpu: CPU) -> None:
    """Counts, for a vector of keys at a time, how many others come before each."""
    side, lanes = loops.let("side", entries.side[()]), cpu.lanes
    signed = entries.keys.dtype.removeprefix("u")

    def key(at: Dim) -> Expr:
        """Shifted into the signed range, which is all that AVX2 compares."""
        return cast(entries.keys[side, at] ^ (1 << dtypes.BITS[signed] - 1), signed)

    with loops.loop("block", arith.ceildiv(count, lanes)) as block:
        first = block * lanes
        size = arith.minimum(lanes, count - first)
        own, ranks = loops.allocate("own", (lanes,), signed), loops.allocate("ranks", (lanes,), signed)
        with loops.loop("lane", lanes, "vectorized") as lane:  # past the end lies the padding of thread memory
            loops.store(own, lane, key(first + lane))
            loops.store(ranks, lane, 0)
        for start, stop in ((0, first), (first, first + size), (first + lanes, count)):
            with loops.loop("other", stop, start=start) as other, loops.loop("lane", lanes, "vectorized") as lane:
                comes_before = select(as_expr(other) < first + lane, key(other) <= own[lane], key(other) < own[lane])
                loops.store(ranks, lane, ranks[lane] + cast(comes_before, signed))
        with loops.loop("lane", size) as lane:
            entries.move(loops, side, first + lane, cast(ranks[lane], "int64"))
    loops.store(entries.side, (), 1 - side)


def _sort_by_bytes(loops: Loops, entries: _Entries, count: Dim) -> None:
    """A radix sort, least significant byte first. A byte on which all keys agree is skipped."""
    keys = entries.keys

    def digit(key: Expr, byte: Dim) -> Expr:
        return cast((key >> as_expr(byte * 8, key.dtype)) & _BUCKETS - 1, "int64")

    buckets = loops.allocate("buckets", (entries.key_bytes, _BUCKETS), entries.positions.dtype)
    with loops.loop("bucket", buckets.size, "vectorized") as bucket:
        loops.store(buckets, bucket, 0)
    side = loops.let("side", entries.side[()])
    with loops.loop("at", count) as at:
        key = loops.let("key", keys[side, at])
        with loops.loop("byte", entries.key_bytes, "unrolled") as byte:
            loops.store(buckets, (byte, digit(key, byte)), buckets[byte, digit(key, byte)] + 1)

    with loops.loop("byte", entries.key_bytes) as byte:
        side = loops.let("side", entries.side[()])
        with loops.when(cast(buckets[byte, digit(keys[side, 0], byte)], "int64") < count):
            before = _variable(loops, "before", 0, buckets.dtype)
            with loops.loop("bucket", _BUCKETS) as bucket:
                size = loops.let("size", buckets[byte, bucket])
                loops.store(buckets, (byte, bucket), before[()])
                loops.store(before, (), before[()] + size)
            with loops.loop("at", count) as at:
                own = loops.let("bucket", digit(keys[side, at], byte))
                destination = loops.let("destination", buckets[byte, own])
                loops.store(buckets, (byte, own), destination + 1)
                entries.move(loops, side, at, cast(destination, "int64"))
            loops.store(entries.side, (), 1 - side)
