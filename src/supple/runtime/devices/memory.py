"""A cache of device memory. Drivers allocate slowly, and a call needs the same sizes as the call before.

Sizes are rounded up to classes an eighth apart. The lowest idle address goes first, so equal calls get equal addresses
and a CUDA graph needs no update. Memory comes back whenever its owner dies, which may be on any thread and in the
middle of anything, so it only joins a queue then.

A library that was given memory through DLPack may still have work queued on it when it lets go, on streams that Supple
does not know. Such memory is held back behind a fence. Waiting for a fence would tie Supple's stream to all others, so
that is done only when too much is held back, or the device is full.
"""

from __future__ import annotations

import heapq
from collections import deque

from supple.errors import SuppleMemoryError
from supple.runtime.devices.base import Driver, Fence

MAX_IDLE_BYTES = 1 << 30
MAX_FENCED_BYTES = 256 << 20
_SMALLEST = 512
_LARGEST = 1 << 48

Block = tuple[int, int]
"""A size and an address."""


class Allocation:
    """Owns device memory until it is released or dies."""

    __slots__ = ("_returned", "_size", "address", "is_exported")

    def __init__(self, address: int, size: int, returned: deque[tuple[Block, bool]]) -> None:
        self.address, self._size, self._returned = address, size, returned
        self.is_exported = False

    def release(self) -> None:
        size, self._size = self._size, 0
        if size:
            self._returned.append(((size, self.address), self.is_exported))

    __del__ = release


class Pool:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._returned: deque[tuple[Block, bool]] = deque()
        self._unfenced: list[Block] = []
        self._fenced: deque[tuple[Fence, list[Block]]] = deque()
        self._fenced_bytes = 0
        self._idle: dict[int, list[int]] = {}

    def allocate(self, size: int) -> Allocation:
        step = max(_SMALLEST, (1 << size.bit_length()) >> 4)
        rounded = max(-(-size // step), 1) * step
        with self._driver.lock:
            self._collect()
            idle = self._idle.get(rounded)
            address = heapq.heappop(idle) if idle else self._new(rounded) if 0 <= size < _LARGEST else None
        if address is None:
            raise SuppleMemoryError(f"cannot allocate {size} bytes on {self._driver.name}")
        return Allocation(address, rounded, self._returned)

    def _new(self, size: int) -> int | None:
        if sum(held * len(addresses) for held, addresses in self._idle.items()) > MAX_IDLE_BYTES:
            self._trim()
        address = self._driver.allocate(size)
        if address is None:
            self._pass_fences(most_bytes=0)
            self._trim()
            address = self._driver.allocate(size)
        return address

    def _collect(self) -> None:
        while self._returned:
            block, is_exported = self._returned.popleft()
            (self._unfenced.append if is_exported else self._make_idle)(block)
        if self._unfenced:
            self._fenced.append((self._driver.fence(), self._unfenced))
            self._fenced_bytes += sum(size for size, _ in self._unfenced)
            self._unfenced = []
        self._pass_fences(MAX_FENCED_BYTES)

    def _pass_fences(self, most_bytes: int) -> None:
        """Takes the memory behind each fence that has passed, and waits for others until little enough is left."""
        while self._fenced:
            fence, blocks = self._fenced[0]
            if not fence.has_passed():
                if self._fenced_bytes <= most_bytes:
                    return
                fence.wait()
            self._fenced.popleft()
            for block in blocks:
                self._fenced_bytes -= block[0]
                self._make_idle(block)

    def _make_idle(self, block: Block) -> None:
        heapq.heappush(self._idle.setdefault(block[0], []), block[1])

    def _trim(self) -> None:
        idle, self._idle = self._idle, {}
        self._driver.free([address for addresses in idle.values() for address in addresses])
