"""Runs all requests of a generator together. They join and leave between steps.

There is no thread of its own. Whichever caller needs a token runs a round for everyone, while the others wait. A round
is one step of prompts, of at most `LONGEST_PIECE` tokens, and then one step of all rows that need only a token.

A request reserves the most pages that it may need, and waits in line until it can. So one that has started always ends.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from supple.errors import SuppleError, SuppleValueError
from supple.llm.caches import memory_of
from supple.llm.pages import PAGE, Page, Pool, Table, pages_for
from supple.llm.program import LONGEST_PIECE, Draw, Place, State, Traits, first_state, on_device, run_step, token_bytes
from supple.llm.search import Search
from supple.runtime.executable import Executable

MOST_ROWS = 64
"""That run at once, beams included, unless one request has more."""
_SHARE_OF_MEMORY = 0.25  # that the caches may grow to


@dataclass(eq=False)
class _Row:
    table: Table
    state: State


@dataclass(eq=False)
class _Request:
    search: Search
    cohort: object  # the requests of one call, which start to decode together
    pages: int
    rows: list[_Row] = field(default_factory=list)
    source: Table | None = None
    is_long: bool = False  # whether its keys are those of a row past the model's `turn`

    @property
    def length(self) -> int:
        return len(self.search.rows[0])

    @property
    def computed(self) -> int:
        return self.rows[0].table.length if self.rows else 0


class Engine:
    def __init__(self, executable: Executable, traits: Traits, cache_tokens: int | None = None) -> None:
        self._executable, self.traits = executable, traits
        if cache_tokens is None:
            fitting = int(memory_of(traits.device) * _SHARE_OF_MEMORY) // max(token_bytes(traits.caches), 1)
            cache_tokens = max(min(fitting, MOST_ROWS * (traits.max_length + PAGE)), traits.max_length)
        self._pages = pages_for(cache_tokens) + 1  # a row holds one more while it copies one
        self._waiting, self._running = deque[_Request](), list[_Request]()
        self._changed, self._is_busy = threading.Condition(), False
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Forgets all keys and values. Requests keep their tokens, and compute the rest again."""
        traits = self.traits
        self.pool = Pool(traits.caches, self._pages, pages_for(traits.max_length), traits.device)
        source_pages = pages_for(traits.source_length)
        fitting = int(memory_of(traits.device) * _SHARE_OF_MEMORY) // max(token_bytes(traits.source_caches) * PAGE, 1)
        most = max(min(fitting, MOST_ROWS * source_pages), source_pages)
        self._sources = Pool(traits.source_caches, most, source_pages, traits.device)
        self._caches, self._roots = [*self.pool.caches.tensors, *self._sources.caches.tensors], (Page(), Page())
        for request in self._running:
            request.rows, request.source = [], None

    @property
    def load(self) -> tuple[int, int]:
        """How many requests run, and how many wait."""
        return len(self._running), len(self._waiting)

    def submit(self, searches: Sequence[Search]) -> None:
        cohort = object()
        requests = [_Request(search, cohort, _most_pages(search)) for search in searches]
        if (most := max(request.pages for request in requests)) > self._pages:
            raise SuppleValueError(
                f"the request needs a cache of {(most - 1) * PAGE:,} tokens, and there is room for "
                f"{(self._pages - 1) * PAGE:,}: ask for fewer tokens or beams"
            )
        self._waiting.extend(requests)

    def run_until(self, is_ready: Callable[[], bool]) -> None:
        while self._take_turn(is_ready):
            self._in_turn(self._round)

    def run_round(self) -> None:
        if self._take_turn(lambda: False):
            self._in_turn(self._round)

    def cancel(self, searches: Iterable[Search]) -> None:
        """Frees their pages now, or else at the end of the round that is running. It never waits."""
        for search in searches:
            search.is_done = True
        if self._take_turn(lambda: self._is_busy):
            self._in_turn(self._retire)

    def _take_turn(self, is_needless: Callable[[], bool]) -> bool:
        with self._changed:
            while not is_needless():
                if not self._is_busy:
                    self._is_busy = True
                    return True
                self._changed.wait()
        return False

    def _in_turn(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException:  # Ctrl-C may have come in the middle of any change
            self._start_afresh()
            raise
        finally:
            with self._changed:
                self._is_busy = False
                self._changed.notify_all()

    def _round(self) -> None:
        self._retire()
        self._admit()
        if reading := [request for request in self._running if self._is_reading(request)]:
            self._step(self._prompts(reading))
        held_back = {request.cohort for request in reading}
        batches: dict[Hashable, list[_Request]] = {}
        for request in self._running:
            if not (request.search.is_done or request.cohort in held_back):
                batches.setdefault(self._kind(request), []).append(request)
        for batch in batches.values():
            self._step(batch)
        self._retire()

    def _retire(self) -> None:
        while self._waiting and self._waiting[0].search.is_done:
            self._waiting.popleft()
        for request in [request for request in self._running if request.search.is_done]:
            self._running.remove(request)
            for table in (*(row.table for row in request.rows), *filter(None, [request.source])):
                table.release()
            if not self._running:
                self.pool.trim()
                self._sources.trim()

    def _admit(self) -> None:
        while self._waiting:
            if not self._waiting[0].search.is_done:
                together = [*self._running, self._waiting[0]]
                if self._running and (
                    sum(x.search.width for x in together) > MOST_ROWS
                    or sum(x.pages for x in together) > self._pages
                    or sum(map(self._source_pages, together)) > self._sources.count
                ):
                    return
                self._running.append(self._waiting[0])
            self._waiting.popleft()

    def _source_pages(self, request: _Request) -> int:
        source = request.search.source
        return 0 if source is None else pages_for(len(source) if source.ndim == 1 else self.traits.source_length)

    def _is_past_turn(self, request: _Request) -> bool:
        return self.traits.turn is not None and request.length > self.traits.turn

    def _is_reading(self, request: _Request) -> bool:
        """Whether its next step is one of a prompt's."""
        if request.search.is_done:
            return False
        if not request.rows or request.is_long != self._is_past_turn(request):
            return True
        return request.length - request.computed > 1 and self.traits.longest_piece > 1 and self._is_cached(request)

    def _is_cached(self, request: _Request) -> bool:
        return self._settled(request, request.length) == request.length

    def _settled(self, request: _Request, length: int) -> int:
        """How many of its first `length` tokens need not be computed again."""
        if (token := self.traits.uncached_token) is not None:
            return min([length, *(row.index(token) for row in request.search.rows if token in row)])
        return length if self.traits.remembers else 0

    def _piece(self, request: _Request) -> int:
        """How many tokens its next step takes."""
        end = min(request.computed + self.traits.longest_piece, request.length)
        if request.is_long:  # the model chooses its frequencies by the last position of a step
            end = max(end, (self.traits.turn or 0) + 1)
        return (end if self._settled(request, end) == end else request.length) - request.computed

    def _kind(self, request: _Request) -> Hashable:
        """Requests of one kind can share a step. A prompt is never padded, since its attention would pay for that."""
        traits, piece = self.traits, self._piece(request)
        past = None if traits.takes_padding and piece == 1 else request.computed
        source = request.source.length if request.source and not traits.takes_source_padding else None
        return piece, past, source, request.is_long, request.search.wants_all_logits

    def _prompts(self, reading: Sequence[_Request]) -> list[_Request]:
        """The oldest prompt, and those after it that fit the same step and cannot wait to share its pages."""
        batch: list[_Request] = []
        for request in reading:
            if not request.rows and any(self._brings_page(other, request) for other in batch):
                continue
            if batch and (len(batch) + 1) * self._piece(batch[0]) > LONGEST_PIECE:
                break
            if batch and not request.rows and request.length != batch[0].length:
                continue
            self._open(request)
            if not request.search.is_done and (not batch or self._kind(request) == self._kind(batch[0])):
                batch.append(request)
        return batch

    def _brings_page(self, request: _Request, other: _Request) -> bool:
        """Whether its next step computes a page's worth of the `other` prompt."""
        end = request.computed + PAGE
        is_alike = self._piece(request) >= PAGE and request.search.rows[0][:end] == other.search.rows[0][:end]
        return is_alike and self._shares(request) and self._shares(other)

    def _shares(self, request: _Request) -> bool:
        """Whether its keys and values follow from its tokens alone, and are all that it needs."""
        return not (self.traits.states or self.traits.has_encoder or request.search.wants_all_logits)

    def _open(self, request: _Request) -> None:
        """Gives a request its rows, unless it has ones that still hold."""
        if request.rows and request.is_long == self._is_past_turn(request):
            return
        for row in request.rows:
            row.table.release()
        request.rows, request.is_long = [], self._is_past_turn(request)
        for tokens in request.search.rows:
            is_shared = self._shares(request) and len(request.search.rows) == 1
            table = Table(self.pool, self._roots[request.is_long] if is_shared else None)
            table.start_with(tokens[: self._settled(request, len(tokens) - 1)])
            request.rows.append(_Row(table, first_state(self.traits)))
        if request.search.source is not None and request.source is None:
            try:
                request.source = self._encode(request.search.source)
            except SuppleError as error:
                request.search.fail(error)

    def _encode(self, source: Any) -> Table:
        results = self._executable["encode"](*on_device([source[None]], self.traits.device))
        table = Table(self._sources)
        slots = table.make_room(results[0].shape[2])
        for which, rows in enumerate(results):
            self._sources.caches.write(which, slots, rows)
        table.advance((), len(slots))
        return table

    def _step(self, batch: Sequence[_Request]) -> None:
        if not batch:
            return
        piece, places = self._piece(batch[0]), []
        for request in batch:
            start = request.computed
            source = (request.source.slots[: request.source.length],) if request.source else ()
            for row, tokens in zip(request.rows, request.search.rows, strict=True):
                slots = row.table.make_room(start + piece)
                places.append(Place(tokens[start : start + piece], slots, *source)._replace(state=row.state))
        wanted = piece if batch[0].search.wants_all_logits else 1
        try:
            logits, states = run_step(self._executable["step"], self.traits, places, wanted, self._caches)
            chosen = self._choose_on_device(batch, piece, logits) if self.traits.device != "cpu" else {}
            logits = np.asarray(logits) if len(chosen) < len(batch) else logits
        except SuppleError as error:
            for request in batch:
                request.search.fail(error)
            return
        first = 0
        for request in batch:
            own = slice(first, first := first + len(request.rows))
            self._advance(
                request, request.computed + piece, chosen[request] if request in chosen else logits[own], states[own]
            )

    def _choose_on_device(self, batch: Sequence[_Request], piece: int, logits: Any) -> dict[_Request, int]:
        """The next token of each request that needs nothing else of its logits."""
        wishes = {x: draw for x in batch if (draw := x.search.draw(x.computed + piece))}
        if not wishes:
            return {}
        draws = [wishes.get(request, Draw()) for request in batch for _ in request.rows]
        if set(draws) == {Draw()}:
            tokens = self._executable["likeliest"](logits)
        else:
            tokens = self._executable["sample"](logits, *on_device([np.array(draws, np.float64)], self.traits.device))
        rows = zip((request for request in batch for _ in request.rows), np.asarray(tokens).tolist(), strict=True)
        return {request: token for request, token in rows if request in wishes and token >= 0}

    def _advance(self, request: _Request, length: int, found: Any, states: Sequence[State]) -> None:
        """`found` is the request's logits, or its next token."""
        search, settled = request.search, self._settled(request, length)
        for row, tokens, state in zip(request.rows, search.rows, states, strict=True):
            row.table.advance(tokens, settled)
            row.state = state
        try:
            if isinstance(found, int):
                search.take(found)
            parents = None if search.is_done or isinstance(found, int) else search.advance(found, length)
        except SuppleError as error:
            search.fail(error)
            return
        if parents is not None:
            old = request.rows
            request.rows = [_Row(old[parent].table.fork(), old[parent].state) for parent in parents]
            for row in old:
                row.table.release()


def _most_pages(search: Search) -> int:
    """Beams are counted whole, since they are computed apart after an interruption or at the model's `turn`."""
    return search.width * (pages_for(search.longest) + 1)
