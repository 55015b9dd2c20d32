"""The memory of keys and values: `[heads, slots, features]` for each layout, on the CPU or on a GPU."""

from __future__ import annotations

import mmap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from supple.llm.program import Layout, Tokens, token_bytes
from supple.native.systems import host_system
from supple.runtime import devices
from supple.runtime.cpus import usable_memory
from supple.runtime.layouts import from_dlpack
from supple.runtime.tensor import Device, Tensor, empty


class HostCaches:
    """One mapping of zeros with room for every slot, of which only the slots in use take memory."""

    def __init__(self, layouts: Sequence[Layout], slots: int) -> None:
        kinds = [(shape[0], shape[1], dtype) for shape, dtype in layouts]
        # With huge pages, a single token would take one for each head.
        self._memory = host_system().reserve(mmap.mmap, slots * token_bytes(layouts) + 1, huge_pages=False)
        # Caches of one layout are one array, so that a page is copied in one assignment.
        self._stacks: dict[Any, NDArray[Any]] = {}
        start = 0
        for (heads, features, dtype), number in Counter(kinds).items():
            stack: NDArray[Any] = np.ndarray((number, heads, slots, features), dtype, self._memory, start)
            self._stacks[heads, features, dtype], start = stack, start + stack.nbytes
        each = {kind: iter(stack) for kind, stack in self._stacks.items()}
        self.arrays = [next(each[kind]) for kind in kinds]
        self.tensors = list(map(from_dlpack, self.arrays))

    def copy(self, source: int, target: int, count: int) -> None:
        for stack in self._stacks.values():
            stack[:, :, target : target + count] = stack[:, :, source : source + count]

    def write(self, which: int, slots: Tokens, rows: Any) -> None:
        """`rows` are `[1, heads, slots, features]`."""
        self.arrays[which][:, slots] = np.asarray(rows)[0]

    def give_back(self, first: int, last: int) -> None:
        offset = 0
        for stack in self._stacks.values():
            head, slot = stack.strides[1:3]
            for start in range(offset, offset + stack.nbytes, head):
                low, high = -(-(start + first * slot) // mmap.PAGESIZE), (start + last * slot) // mmap.PAGESIZE
                if low < high:
                    host_system().discard(self._memory, low * mmap.PAGESIZE, (high - low) * mmap.PAGESIZE)
            offset += stack.nbytes


class DeviceCaches:
    """They take all their memory at once. Only slot 0 starts as zeros."""

    def __init__(self, layouts: Sequence[Layout], slots: int, device: Device) -> None:
        self.tensors = [empty((heads, slots, features), dtype, device) for (heads, features), dtype in layouts]
        for which, ((heads, features), dtype) in enumerate(layouts):
            self.write(which, np.zeros(1, np.int64), np.zeros((1, heads, 1, features), dtype))

    def copy(self, source: int, target: int, count: int) -> None:
        for cache in self.tensors:
            for own, other in zip(_heads(cache, target, count), _heads(cache, source, count), strict=True):
                own._write(0, other)

    def write(self, which: int, slots: Tokens, rows: Any) -> None:
        cache = self.tensors[which]
        given = from_dlpack(np.asarray(rows)[0].astype(cache.dtype)).to(cache.device)
        starts = [0, *(np.flatnonzero(np.diff(slots) != 1) + 1).tolist()]
        for start, stop in zip(starts, [*starts[1:], len(slots)], strict=True):
            places = _heads(cache, int(slots[start]), stop - start)
            for own, other in zip(places, _heads(given, start, stop - start), strict=True):
                own._write(0, other)

    def give_back(self, first: int, last: int) -> None:
        pass


def _heads(cache: Tensor, first: int, count: int) -> Iterator[Tensor]:
    """Some slots of each head."""
    heads, slots, features = cache.shape
    size = cache._nbytes // (heads * slots)
    for head in range(heads):
        yield Tensor._over(
            cache, cache._data + (head * slots + first) * size, cache.dtype, (count, features), cache.device, False
        )


def new_caches(layouts: Sequence[Layout], slots: int, device: str) -> HostCaches | DeviceCaches:
    place = Device.of(device)
    return HostCaches(layouts, slots) if place.is_cpu else DeviceCaches(layouts, slots, place)


def memory_of(device: str) -> int:
    """In bytes."""
    place = Device.of(device)
    return (
        usable_memory() if place.is_cpu else devices.open_device(place.device_type, place.device_id).driver.memory_bytes
    )
