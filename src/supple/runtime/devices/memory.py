"""A cache of device memory. Drivers allocate slowly, and a call needs the same sizes as the call before.

Sizes are rounded up to classes an eighth apart. The lowest idle address goes first, so equal calls get equal addresses
and a CUDA graph needs no update. Memory comes back whenever its owner dies, which may be on any thread and in the
middle of anything, so it only joins a queue then.

A library that was given memory through DLPack may still have work queued on it when it lets go, on streams that Supple
does not know. Such memory is held back behind a fence. Waiting for a fence would tie Supple's stream to all others, so
that is done only when too much is held back, or the device is full.

Where the driver lends another library's memory, nothing is cached here: what would be idle goes back.
"""

from __future__ import annotations

import contextlib
import heapq
import sys
from collections import deque
from typing import NamedTuple

from supple.errors import SuppleError, SuppleMemoryError
from supple.runtime.devices.base import Driver, Fence, Loan

MAX_IDLE_BYTES = 1 << 30
MAX_FENCED_BYTES = 256 << 20
_SMALLEST = 512
_LARGEST = 1 << 48

_WORTH_RETURNING = 1 << 20


class Block(NamedTuple):
    size: int
    address: int
    loan: Loan | None = None


class Allocation:
    """Owns device memory until it is released or dies."""

    __slots__ = ("_block", "_pool", "address", "is_exported")

    def __init__(self, block: Block, pool: Pool) -> None:
        self._block: Block | None = block
        self.address, self._pool, self.is_exported = block.address, pool, False

    def release(self) -> None:
        block, self._block = self._block, None
        if block:
            self._pool.take_back(block, self.is_exported)

    __del__ = release


class Pool:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._returned: deque[tuple[Block, bool]] = deque()
        self._unfenced: list[Block] = []
        self._fenced: deque[tuple[Fence, list[Block]]] = deque()
        self._fenced_bytes = 0
        self._idle: dict[int, list[int]] = {}
        self._loans: list[Loan] = []  # that are over, but have yet to be ended
        self._is_busy = False

    def allocate(self, size: int) -> Allocation:
        with self._driver.lock:
            self._is_busy = True
            try:
                self._collect()
                take = self._borrow if self._driver.lends() else self._own
                block = take(size) if 0 <= size < _LARGEST else None
            finally:
                self._is_busy = False
        if block is None:
            raise SuppleMemoryError(f"cannot allocate {size} bytes on {self._driver.name}")
        return Allocation(block, self)

    def take_back(self, block: Block, is_exported: bool) -> None:
        """A large loan is dealt with at once, unless that would interrupt the driver or this pool."""
        self._returned.append((block, is_exported))
        driver = self._driver
        if block.loan and block.size >= _WORTH_RETURNING and not sys.is_finalizing() and driver.lock.acquire(False):
            was_busy, self._is_busy = self._is_busy, True
            try:
                if not (was_busy or driver.is_submitting):
                    with contextlib.suppress(SuppleError):  # the caller may be capturing a graph. It stays queued.
                        self._collect()
            finally:
                self._is_busy = was_busy
                driver.lock.release()

    def _borrow(self, size: int) -> Block | None:
        if self._idle:
            self._trim()
        if (loan := self._driver.borrow(max(size, 1))) is None:
            self._pass_fences(most_bytes=0)
            loan = self._driver.borrow(max(size, 1))
        return None if loan is None else Block(size, loan.address, loan)

    def _own(self, size: int) -> Block | None:
        step = max(_SMALLEST, (1 << size.bit_length()) >> 4)
        rounded = max(-(-size // step), 1) * step
        address = heapq.heappop(idle) if (idle := self._idle.get(rounded)) else self._new(rounded)
        return None if address is None else Block(rounded, address)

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
            self._fenced_bytes += sum(block.size for block in self._unfenced)
            self._unfenced = []
        self._pass_fences(MAX_FENCED_BYTES)

    def _pass_fences(self, most_bytes: int) -> None:
        """Takes the memory behind each fence that has passed, and waits for others until little enough is left."""
        while self._fenced:
            fence, blocks = self._fenced[0]
            if not fence.has_passed():
                if self._fenced_bytes <= most_bytes:
                    break
                fence.wait()
            self._fenced.popleft()
            for block in blocks:
                self._fenced_bytes -= block.size
                self._make_idle(block)
        while self._loans:
            self._loans[-1].end()
            self._loans.pop()

    def _make_idle(self, block: Block) -> None:
        if block.loan:
            self._loans.append(block.loan)
        else:
            heapq.heappush(self._idle.setdefault(block.size, []), block.address)

    def _trim(self) -> None:
        idle, self._idle = self._idle, {}
        self._driver.free([address for addresses in idle.values() for address in addresses])
