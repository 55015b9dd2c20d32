"""Placement of blocks, in integers and in symbols."""

import itertools
import random

import pytest

from supple import arith
from supple.arith import Symbol
from supple.passes.arena_layout import Request, lay_out
from supple.passes.arena_packing import Extent, pack


def top_and_peak(blocks):
    """Checks `(offset, size, first, last)` blocks for overlaps."""
    for (a, a_size, a_first, a_last), (b, b_size, b_first, b_last) in itertools.combinations(blocks, 2):
        assert a_last < b_first or b_last < a_first or a + a_size <= b or b + b_size <= a
    assert all(offset >= 0 for offset, *_ in blocks)
    steps = {first for _, _, first, _ in blocks}
    peak = max(sum(size for _, size, first, last in blocks if first <= step <= last) for step in steps)
    return max(offset + size for offset, size, _, _ in blocks), peak


def packed(extents):
    return top_and_peak([(at, x.size, x.first, x.last) for at, x in zip(pack(extents), extents, strict=True)])


@pytest.mark.parametrize("seed", range(20))
def test_a_chain_is_packed_perfectly(seed):
    draw = random.Random(seed)
    top, peak = packed([Extent(draw.randrange(1, 100), step, step + 1) for step in range(40)])
    assert top == peak


@pytest.mark.parametrize("seed", range(20))
def test_random_lifetimes_do_not_overlap(seed):
    draw = random.Random(seed)
    top, peak = packed([Extent(draw.randrange(100), step, step + draw.choice([0, 1, 2, 9])) for step in range(60)])
    assert top <= 1.3 * peak


@pytest.mark.parametrize("seed", range(20))
def test_symbolic_offsets_hold_for_all_values(seed):
    draw, n, m = random.Random(seed), Symbol("n"), Symbol("m")
    units = [1, n, n, n * m, n + 1, arith.maximum(m - 2, 0), (n + 1) // 2 * m]
    requests = [
        Request(draw.choice(units) * draw.choice([1, 4, 40, 64, 640]), step, step + draw.choice([0, 1, 5]))
        for step in range(30)
    ]
    offsets, size = lay_out(requests)
    for values in ({n: a, m: b} for a in (0, 1, 7, 64) for b in (0, 3, 33)):
        blocks = [
            (arith.evaluate(offset, values), arith.evaluate(x.nbytes, values), x.first, x.last)
            for offset, x in zip(offsets, requests, strict=True)
        ]
        assert all(offset % 64 == 0 for offset, *_ in blocks)
        assert top_and_peak(blocks)[0] <= arith.evaluate(size, values)


def test_many_different_sizes_share_slots():
    n = Symbol("n")
    _, size = lay_out([Request((n + step) * 64, step, step + 1) for step in range(1000)])
    assert size == (n + 998) * 64 + (n + 999) * 64


def test_a_factor_of_the_unit_uses_idle_room():
    b, n = Symbol("b"), Symbol("n")
    _, size = lay_out([Request(n * 64, 0, 1), Request(b * n * 64, 1, 2), Request(b * n * 256, 2, 3)])
    assert [arith.evaluate(size, {b: batch, n: 10}) for batch in (0, 1, 3)] == [3200, 3200, 9600]
