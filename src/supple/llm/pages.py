"""Keys and values, in pages that rows share as far as their tokens agree.

A page only grows at its end. So any number of rows may read it, the first that reaches its end may write on, and one
that needs other tokens there takes a copy. Pages whose tokens are recorded form a tree, in which a prompt finds its
longest known prefix. They stay there once no row holds them, until they are the oldest of too many.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from supple.errors import SuppleMemoryError
from supple.llm.caches import new_caches
from supple.llm.program import Layout, Tokens

PAGE = 16
"""Tokens in a page."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(eq=False)
class Page:
    number: int = 0
    holders: int = 1
    written: int = 0
    tokens: list[int] = field(default_factory=list)  # those that are recorded
    parent: Page | None = None
    children: list[Page] = field(default_factory=list)


class Pool:
    """`count` pages, of which at most `most_idle` are kept for later prompts. Page 0 is one more, and holds zeros."""

    def __init__(self, layouts: Sequence[Layout], count: int, most_idle: int, device: str = "cpu") -> None:
        self.count, self._most_idle = count, most_idle
        self._idle: dict[Page, None] = {}  # the oldest first
        self._free: list[int] = []  # a heap, so that few pages are ever touched
        self._untouched, self._resident_free = 1, set[int]()
        try:
            self.caches = new_caches(layouts, (count + 1) * PAGE, device)
        except (OSError, OverflowError, MemoryError):
            raise SuppleMemoryError(f"cannot reserve a cache of {count * PAGE:,} tokens: lower max_length") from None

    @property
    def held(self) -> int:
        """The pages that rows hold."""
        return self._untouched - 1 - len(self._free) - len(self._idle)

    def take(self) -> Page:
        if not self._free and self._untouched > self.count:
            self._discard(next(iter(self._idle)))
        if not self._free:
            self._untouched += 1
            return Page(self._untouched - 1)
        self._resident_free.discard(self._free[0])
        return Page(heapq.heappop(self._free))

    def hold(self, page: Page) -> Page:
        page.holders += 1
        self._idle.pop(page, None)
        return page

    def release(self, page: Page) -> None:
        page.holders -= 1
        if page.holders == 0:
            self._idle[page] = None
            if not page.tokens:
                self._discard(page)
            elif len(self._idle) > self._most_idle:
                self._discard(next(iter(self._idle)))

    def _discard(self, page: Page) -> None:
        del self._idle[page]
        if page.parent:
            page.parent.children.remove(page)
        heapq.heappush(self._free, page.number)
        self._resident_free.add(page.number)

    def copy(self, source: Page, target: Page, tokens: int) -> None:
        self.caches.copy(source.number * PAGE, target.number * PAGE, tokens)

    def trim(self) -> None:
        """Gives the memory of free pages back to the system, if they are many."""
        if len(self._resident_free) <= self._most_idle:
            return
        for _, run in itertools.groupby(enumerate(sorted(self._free)), lambda pair: pair[1] - pair[0]):
            numbers = [number for _, number in run]
            if not self._resident_free.isdisjoint(numbers):
                self.caches.give_back(numbers[0] * PAGE, (numbers[-1] + 1) * PAGE)
        self._resident_free.clear()


class Table:
    """The pages of one row, which hold its first `length` tokens. With a `root`, other rows may find them."""

    def __init__(self, pool: Pool, root: Page | None = None) -> None:
        self._pool, self._root, self._pages = pool, root, list[Page]()
        self.length = 0
        self.slots: Tokens = np.zeros(0, np.int64)  # which is replaced, and never written

    def start_with(self, tokens: Sequence[int]) -> None:
        """Takes the pages of the longest known prefix of `tokens`."""
        parent = self._root
        while parent and parent.children and self.length % PAGE == 0:
            wanted = tokens[self.length : self.length + PAGE]
            shared, parent = max(((_agreeing(x.tokens, wanted), x) for x in parent.children), key=lambda x: x[0])
            if not shared:
                break
            self._pages.append(self._pool.hold(parent))
            self.length += shared
        self._list_slots()

    def make_room(self, length: int) -> Tokens:
        """The slots of `length` tokens, of which the row may write those that it does not have yet."""
        kept, within = pages_for(self.length), self.length % PAGE
        has_changed = len(self._pages) != kept
        self._drop(kept)
        if within and self._pages[-1].written != within:
            shared, self._pages[-1], has_changed = self._pages[-1], self._pool.take(), True
            self._pool.copy(shared, self._pages[-1], within)
            self._pool.release(shared)
        self._pages += [self._pool.take() for _ in range(pages_for(length) - kept)]
        for at in range(self.length // PAGE, len(self._pages)):
            self._pages[at].written = min(length - at * PAGE, PAGE)
        if has_changed or len(self._pages) != kept:
            self._list_slots()
        return self.slots[:length]

    def advance(self, tokens: Sequence[int], length: int) -> None:
        """Notes that the keys and values of the first `length` tokens are written."""
        for at in range(self.length // PAGE, pages_for(length)) if self._root and length > self.length else ():
            page = self._pages[at]
            if page.parent is None:
                page.parent = self._pages[at - 1] if at else self._root
                assert page.parent is not None
                page.parent.children.append(page)
            page.tokens = list(tokens[at * PAGE : min(at * PAGE + PAGE, length)])
        self.length = length

    def fork(self) -> Table:
        """A second row with the same tokens so far. What it adds is its own."""
        other = Table(self._pool)
        other._pages, other.length, other.slots = list(map(self._pool.hold, self._pages)), self.length, self.slots
        return other

    def release(self) -> None:
        self._drop(0)
        self.length = 0

    def _drop(self, kept: int) -> None:
        while len(self._pages) > kept:  # from the end, so that no page of the tree is older than its children
            self._pool.release(self._pages.pop())

    def _list_slots(self) -> None:
        firsts = np.array([page.number * PAGE for page in self._pages], np.int64)
        self.slots = (firsts[:, None] + np.arange(PAGE)).reshape(-1)


def _agreeing(first: Sequence[int], second: Sequence[int]) -> int:
    shortest = min(len(first), len(second))
    return next((at for at in range(shortest) if first[at] != second[at]), shortest)
