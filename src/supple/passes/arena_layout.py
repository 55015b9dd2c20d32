"""Lays out one arena whose tensors have symbolic sizes, with offsets that stay small expressions.

Sizes that are constant multiples of one expression form a class (in an encoder, nearly all are multiples of batch times
length), and a class is packed in integers as if that expression were the unit. A class whose unit is a factor of
another's (length alone, say) joins that one if it fits in its idle room. A class falls into bands, which are stretches
of time with no break in them. Bands that never live together share a slot, and the slots are stacked.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from supple import arith
from supple.arith import Dim
from supple.errors import SuppleMemoryError
from supple.native.abi import ALIGNMENT
from supple.passes.arena_packing import MAX_TOTAL, Extent, pack, peak


@dataclass(frozen=True)
class Request:
    """`nbytes`, which is never negative, from step `first` to step `last`."""

    nbytes: Dim
    first: int
    last: int


@dataclass
class _Group:
    """A class or a band: blocks that are measured in one unit, by the number of their request."""

    unit: Dim
    members: dict[int, Extent] = field(default_factory=dict)
    first: int = 0
    last: int = 0


def lay_out(requests: Sequence[Request]) -> tuple[list[Dim], Dim]:
    """An aligned offset for each request, and the size of the arena."""
    offsets: dict[int, Dim] = {}
    base: Dim = 0
    for slot in _slots(_bands(_classes(requests))):
        sizes = []
        for band in slot:
            places, size = _place(band)
            shifted = {place: base + place for place in dict.fromkeys(places)}
            offsets.update(zip(band.members, map(shifted.__getitem__, places), strict=True))
            sizes.append(size)
        base = base + _largest(list(dict.fromkeys(sizes)))
    return [offsets[index] for index in range(len(requests))], base


def _place(band: _Group) -> tuple[list[Dim], Dim]:
    """The offsets within a band, and its size."""
    extents = list(band.members.values())
    if sum(extent.size for extent in extents) >= MAX_TOTAL:
        raise SuppleMemoryError(f"cannot allocate {max(extent.size for extent in extents) * band.unit} bytes")
    counts = pack(extents)
    top = max(count + extent.size for count, extent in zip(counts, extents, strict=True))
    # An offset that has to be rounded up moves its tensor by less than the alignment, so all above it make that room.
    offsets, room = {}, 0
    for count in sorted({*counts, top}):
        offsets[count] = arith.round_up(band.unit * count, ALIGNMENT) + room
        room += ALIGNMENT if count % ALIGNMENT else 0
    return [offsets[count] for count in counts], offsets[top]


def _factor(nbytes: Dim) -> tuple[int, Dim]:
    """A size as a count of units."""
    if isinstance(nbytes, int):
        return -(-nbytes // ALIGNMENT) * ALIGNMENT, 1
    count = math.gcd(*(coefficient for _, coefficient in arith.terms(nbytes)))
    return count, nbytes // count


def _classes(requests: Sequence[Request]) -> list[_Group]:
    factors = {nbytes: _factor(nbytes) for nbytes in dict.fromkeys(request.nbytes for request in requests)}
    classes: dict[Dim, _Group] = {}
    for index, request in enumerate(requests):
        count, unit = factors[request.nbytes]
        classes.setdefault(unit, _Group(unit)).members[index] = Extent(count, request.first, request.last)

    products = {unit: Counter(arith.terms(unit)[0][0]) for unit in classes if len(arith.terms(unit)) == 1}
    for small in sorted(products, key=lambda unit: products[unit].total()):
        guest = classes[small]
        for host in (classes[large] for large in products if products[small] < products[large]):
            own = list(host.members.values())
            if peak([*own, *guest.members.values()]) == peak(own):
                # The host's unit is the larger one, except where one of its other factors is zero.
                host.unit = arith.maximum(host.unit, classes.pop(small).unit)
                host.members |= guest.members
                break
    return list(classes.values())


def _bands(classes: Sequence[_Group]) -> list[_Group]:
    """In order of their first step."""
    bands: list[_Group] = []
    for group in classes:
        last = -1
        for index, extent in sorted(group.members.items(), key=lambda item: item[1].first):
            if last < extent.first:
                bands.append(_Group(group.unit, first=extent.first))
            bands[-1].members[index] = extent
            bands[-1].last = last = max(last, extent.last)
    return sorted(bands, key=lambda band: band.first)


def _slots(bands: Sequence[_Group]) -> list[list[_Group]]:
    slots: list[list[_Group]] = []
    for band in bands:
        free = [slot for slot in slots if slot[-1].last < band.first]
        if not free:
            slots.append([band])
        else:
            next((slot for slot in free if slot[-1].unit == band.unit), free[0]).append(band)
    return slots


def _largest(sizes: list[Dim]) -> Dim:
    """The maximum as a balanced tree, so that its depth is logarithmic."""
    while len(sizes) > 1:
        sizes = [*map(arith.maximum, sizes[::2], sizes[1::2]), *sizes[len(sizes) // 2 * 2 :]]
    return sizes[0]
