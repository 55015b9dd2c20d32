"""A language model behind the server. One thread runs the engine, and hands each round's tokens to the event loop."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Any

from supple.errors import SuppleError, SuppleValueError
from supple.llm.calls import CONTEXT, Inputs, new_tokens
from supple.llm.generator import Generator
from supple.llm.settings import Settings
from supple.llm.text import Transcript
from supple.serving.guided import Guide, Guided, Vocabulary
from supple.serving.protocol import Generation, Refusal

MAX_QUEUED = 256
"""Answers that have been asked for and have not ended."""
_CHARACTERS_PER_TOKEN = 100  # in the mean of a whole prompt, at most


@dataclass(frozen=True)
class Piece:
    """What a token adds to one answer. The last has the reason for its end."""

    index: int
    text: str
    logprobs: Sequence[tuple[int, float]] | None
    finish_reason: str | None


@dataclass(eq=False)
class Job:
    searches: Sequence[Guided]
    settings: Settings
    contexts: Sequence[Sequence[int]]  # the tokens whose text each answer continues
    prompt_tokens: int
    progress: asyncio.Event = field(default_factory=asyncio.Event)
    # For each search, its tokens and whether it has ended, as they were between two rounds.
    reached: Sequence[tuple[int, bool]] = ()


class Writer:
    def __init__(self, generator: Generator) -> None:
        self.generator, self._engine, self.text = generator, generator._engine, generator._compiled.text()
        self._defaults = {**self._engine.traits.defaults, "num_beams": None, "num_return_sequences": None}
        if self._engine.traits.source_features:
            raise SuppleValueError(f"{self._engine.traits.name} reads sound, and the server takes only text")
        ends = Settings.of(self._defaults, {}).eos_token_id
        self.vocabulary = Vocabulary(self.text, self._engine.traits.choices, [x for x in ends if x >= 0])
        self._jobs: dict[Job, asyncio.AbstractEventLoop] = {}
        self._has_work = threading.Condition()
        self._thread: threading.Thread | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Writer, (self.generator,)

    @property
    def load(self) -> tuple[int, int]:
        """How many answers are being written, and how many wait."""
        return self._engine.load

    def check_size(self, characters: int) -> None:
        """Refuses, before it is tokenised, a prompt that is far too long."""
        if characters > _CHARACTERS_PER_TOKEN * (most := self.generator.max_length):
            message = f"a prompt of {characters:,} characters does not fit in max_length={most}"
            raise Refusal(message, code="context_length_exceeded")

    def prepare(
        self, prompts: Sequence[Sequence[int]], request: Generation, limit: int | None, guide: Guide, is_chat: bool
    ) -> Job:
        """Checks a request. A schema can take a while, so this runs outside the event loop."""
        traits, options = self._engine.traits, _options(request, limit)
        settings = Settings.of(self._defaults, options)
        matcher, searches, contexts = self.vocabulary.matcher(request.response_format), list[Guided](), []
        for tokens in prompts:
            (prompt,) = Inputs.of(traits, settings, tokens, None).prompts
            try:
                new = new_tokens(traits, settings, prompt.length, options)
            except SuppleValueError as error:
                raise Refusal(str(error), code="context_length_exceeded") from None
            for row in range(request.n or 1):
                own = matcher and matcher.deep_copy()
                searches.append(Guided(prompt, new, settings, traits.choices, row, guide, own))
                contexts.append(() if is_chat or traits.has_encoder else tokens[-CONTEXT:])
        return Job(searches, settings, contexts, sum(map(len, prompts)))

    def start(self, job: Job) -> None:
        with self._has_work:
            if sum(len(x.searches) for x in (*self._jobs, job)) > MAX_QUEUED:
                raise Refusal(f"the server has {MAX_QUEUED} answers to write already: try again later", 429)
            self._engine.submit(job.searches)
            self._jobs[job] = asyncio.get_running_loop()
            if self._thread is None:
                self._thread = threading.Thread(target=self._drive, name="supple engine", daemon=True)
                self._thread.start()
            self._has_work.notify()

    def stop(self, job: Job) -> None:
        """Its places are free from the next round on."""
        for search in job.searches:
            search.is_done = True

    async def pieces(self, job: Job) -> AsyncGenerator[Piece]:
        """Of a job that has started."""
        stops, ends = job.settings.stop_strings, job.settings.eos_token_id
        unfinished = {at: Transcript(self.text, stops, context) for at, context in enumerate(job.contexts)}
        shown = [0] * len(unfinished)
        while unfinished:
            await job.progress.wait()
            job.progress.clear()
            for at, (count, has_ended) in enumerate(job.reached):
                search = job.searches[at]
                if search.error:
                    raise Refusal(str(search.error), 500)
                while at in unfinished and shown[at] < count:
                    token, transcript = search.results[0].tokens[shown[at]], unfinished[at]
                    text, shown[at], reason = "" if token in ends else transcript.add(token), shown[at] + 1, None
                    if transcript.has_stopped or (has_ended and shown[at] == count):
                        text, search.is_done = text + unfinished.pop(at).finish(), True
                        reason = "stop" if transcript.has_stopped or token in ends or search.is_complete else "length"
                    yield Piece(at, text, search.logprobs[shown[at] - 1] if search.logprobs else None, reason)

    def _drive(self) -> None:
        while True:
            with self._has_work:
                self._has_work.wait_for(lambda: self._jobs)
                jobs = dict(self._jobs)
            try:
                self._engine.run_round()
            except Exception:
                logging.getLogger("supple").exception("a round of the engine failed")
                for search in (search for job in jobs for search in job.searches if not search.is_done):
                    search.fail(SuppleError("the engine failed"))
            for job, loop in jobs.items():
                reached = [(len(search.results[0].tokens), search.is_done) for search in job.searches]
                if all(has_ended for _, has_ended in reached):
                    self._engine.cancel(job.searches)
                    with self._has_work:
                        del self._jobs[job]
                if reached != job.reached and not loop.is_closed():
                    job.reached = reached
                    loop.call_soon_threadsafe(job.progress.set)


def _options(request: Generation, limit: int | None) -> dict[str, Any]:
    """What a request leaves out comes from the model's `generation_config`."""
    options: dict[str, Any] = {
        "max_new_tokens": limit,
        "stop_strings": request.stop,
        "seed": request.seed and request.seed % (1 << 64),
        "top_p": None if request.top_p is None else max(request.top_p, 1e-12),
        "sequence_bias": request.logit_bias and [([int(token)], bias) for token, bias in request.logit_bias.items()],
        **{name: getattr(request, name) for name in ("top_k", "min_p", "repetition_penalty")},
    }
    if request.temperature is not None:
        options |= {"do_sample": request.temperature > 0, "temperature": request.temperature or None}
    given = {name: value for name, value in options.items() if value is not None and value != {}}
    return given | ({"eos_token_id": None} if request.ignore_eos else {})
