"""Places blocks of known size and lifetime in one range of addresses, so that blocks that live together do not overlap.

No placement can be smaller than the peak of live sizes, and two heuristics try to reach it. Largest first, into the
tightest gap, suits blocks of very different sizes. In order of birth, against whichever neighbour lives longest, suits
chains: it puts their links at alternate ends of the range, which is the best possible.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

_FOREVER = np.iinfo(np.int64).max
MAX_TOTAL = 1 << 62


@dataclass(frozen=True)
class Extent:
    """A block of `size` units that lives from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int


def peak(extents: Sequence[Extent]) -> int:
    """The most that is live at one step."""
    changes = sorted(change for x in extents for change in ((x.first, x.size), (x.last + 1, -x.size)))
    return max(accumulate((size for _, size in changes), initial=0))


def pack(extents: Sequence[Extent]) -> list[int]:
    """An offset for each block, which is a sum or difference of sizes. The sizes add up to less than `MAX_TOTAL`."""
    best, least = _largest_first(extents), peak(extents)
    step = int(np.gcd.reduce([x.size for x in extents])) or 1
    for percent in (100, 102, 105, 109, 120):
        capacity = least * percent // 100 // step * step
        if best.top <= capacity:
            break
        best = _in_order(extents, capacity) or best
    return [int(offset) for offset in best.offsets]


class _Layout:
    def __init__(self, extents: Sequence[Extent]) -> None:
        self.sizes = np.array([x.size for x in extents], np.int64)
        self.offsets = np.zeros(len(extents), np.int64)
        # Until it is placed, a block lives at no step.
        self._firsts = np.full(len(extents), _FOREVER)
        self._lasts = np.array([x.last for x in extents], np.int64)

    @property
    def top(self) -> int:
        return int((self.offsets + self.sizes).max(initial=0))

    def place(self, index: int, extent: Extent, offset: int) -> None:
        self.offsets[index], self._firsts[index] = offset, extent.first

    def gaps(self, extent: Extent, capacity: int) -> tuple[NDArray[np.int64], ...]:
        """The free ranges during a lifetime: starts, stops, and the last steps of the blocks below and above."""
        near = np.flatnonzero((self._firsts <= extent.last) & (self._lasts >= extent.first))
        near = near[np.argsort(self.offsets[near], kind="stable")]
        starts = np.maximum.accumulate(np.concatenate(([0], self.offsets[near] + self.sizes[near])))
        stops = np.concatenate((self.offsets[near], [capacity]))
        lasts = np.concatenate(([_FOREVER], self._lasts[near], [_FOREVER]))
        fits = stops - starts >= extent.size
        return starts[fits], stops[fits], lasts[:-1][fits], lasts[1:][fits]


def _largest_first(extents: Sequence[Extent]) -> _Layout:
    layout = _Layout(extents)
    for index, extent in sorted(enumerate(extents), key=lambda item: (-item[1].size, item[1].first)):
        starts, stops, _, _ = layout.gaps(extent, _FOREVER)
        layout.place(index, extent, starts[np.argmin(stops - starts)])
    return layout


def _in_order(extents: Sequence[Extent], capacity: int) -> _Layout | None:
    layout = _Layout(extents)
    for index, extent in sorted(enumerate(extents), key=lambda item: item[1].first):
        starts, stops, below, above = layout.gaps(extent, capacity)
        if not len(starts):
            return None
        gap = np.argmin(stops - starts)
        layout.place(index, extent, starts[gap] if below[gap] >= above[gap] else stops[gap] - extent.size)
    return layout
