"""How one prompt is continued: a token at a time, or by beams. The engine gives a search the logits of its rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from supple.errors import SuppleError
from supple.llm.program import Draw, Logits
from supple.llm.scores import Rules, best, candidates, draw, log_softmax
from supple.llm.settings import Settings


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    source: NDArray[Any] | None = None  # the encoder's input
    # The prompt may go on with the likeliest of some `options`, as Whisper's does with its language, and then a `rest`.
    options: Sequence[int] = ()
    rest: Sequence[int] = ()

    @property
    def length(self) -> int:
        return len(self.tokens) + bool(self.options) + len(self.rest)


@dataclass
class Continuation:
    """New tokens, and if the settings ask for them, their log-probabilities under the model."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    score: float = 0.0  # of a beam
    parents: list[int] = field(default_factory=list)  # the beam that each token followed


class Search(ABC):
    width = 1
    """The most rows that it has."""
    wants_all_logits = False

    def __init__(self, prompt: Prompt, new: int) -> None:
        self.rows, self.source, self.longest = [list(prompt.tokens)], prompt.source, prompt.length + new
        self.is_done = False
        self.error: SuppleError | None = None

    @abstractmethod
    def advance(self, logits: Logits, end: int) -> Sequence[int] | None:
        """Takes `[rows, positions, choices]`, up to the position `end`, and may write to that.

        If it replaces its rows, it gives each one's parent.
        """

    def draw(self, end: int) -> Draw | None:
        """How to choose its next token, if that is all that it needs of the logits at the position `end`."""
        return None

    def take(self, token: int) -> None:
        """The token that was chosen by its `draw`."""
        raise NotImplementedError

    def fail(self, error: SuppleError) -> None:
        self.error, self.is_done = error, True


class Reading(Search):
    """Keeps the logits of every position of the prompt."""

    wants_all_logits = True

    def __init__(self, prompt: Prompt) -> None:
        super().__init__(prompt, 0)
        self.logits: Logits | None = None

    def advance(self, logits: Logits, end: int) -> None:
        if self.logits is None:
            self.logits = np.empty((self.longest, *logits.shape[2:]), logits.dtype)
        self.logits[end - logits.shape[1] : end] = logits[0]
        self.is_done = self.is_done or end == self.longest


class Decoding(Search):
    def __init__(self, prompt: Prompt, new: int, settings: Settings, choices: int) -> None:
        super().__init__(prompt, new)
        self._prompt, self._settings = prompt, settings
        source = prompt.tokens if prompt.source is None else prompt.source.tolist() if prompt.source.ndim == 1 else ()
        self._rules = Rules(settings, choices, prompt.length, self.longest, source)
        self.results = [Continuation()]
        self.logits: list[Logits] = []  # for each step, as `output_logits` and `output_scores` ask
        self.scores: list[Logits] = []
        self.is_done = new == 0

    @property
    def opening(self) -> list[int]:
        return self.rows[0][: self._prompt.length]

    def advance(self, logits: Logits, end: int) -> Sequence[int] | None:
        if end < len(self.rows[0]):
            return None
        if end < self._prompt.length:
            options = list(self._prompt.options)
            self.rows[0] += [options[int(logits[0, -1, options].argmax())], *self._prompt.rest]
            return None
        if self._settings.output_logits:
            self.logits.append(logits[:, -1].copy())
        return self._choose(logits[:, -1])

    @abstractmethod
    def _choose(self, logits: Logits) -> Sequence[int] | None: ...


class Single(Decoding):
    """Takes the likeliest token, or draws one. Its result grows as it goes."""

    def __init__(self, prompt: Prompt, new: int, settings: Settings, choices: int, row: int = 0) -> None:
        """Each `row` of a call has draws of its own."""
        super().__init__(prompt, new, settings, choices)
        self._seed = None if settings.seed is None else (settings.seed, row)

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(self._seed)

    def draw(self, end: int) -> Draw | None:
        settings, length = self._settings, len(self.rows[0])
        needs_logits = settings.return_dict_in_generate or settings.output_scores or settings.output_logits
        if self.is_done or needs_logits or end < max(length, self._prompt.length) or self._rules.change(length):
            return None
        if not settings.do_sample:
            return Draw()
        return Draw(settings.temperature, settings.top_k, settings.top_p, settings.min_p, self._random.random())

    def _choose(self, logits: Logits) -> None:
        settings, (row,), (scores,), (result,) = self._settings, self.rows, logits, self.results
        logprobs = log_softmax(scores) if settings.return_dict_in_generate else None
        self._rules.apply(scores, row)
        if settings.do_sample:
            tokens, weights = candidates(scores, settings)
            token = int(tokens[draw(weights, self._random)])
            if settings.output_scores:
                kept, scores[:] = scores[tokens] / np.float32(settings.temperature), -np.inf
                scores[tokens] = kept
        else:
            token = int(scores.argmax())
        if settings.output_scores:
            self.scores.append((log_softmax(scores) if settings.renormalize_logits else scores.copy())[None])
        if logprobs is not None:
            result.logprobs.append(float(logprobs[token]))
        self.take(token)

    def take(self, token: int) -> None:
        self.rows[0].append(token)
        self.results[0].tokens.append(token)
        self.is_done = self.is_done or token in self._settings.eos_token_id or len(self.rows[0]) == self.longest


class Beams(Decoding):
    """transformers' beam search. Its results, the best first, are there once it is done."""

    def __init__(self, prompt: Prompt, new: int, settings: Settings, choices: int) -> None:
        super().__init__(prompt, new, settings, choices)
        self.width = settings.num_beams
        self.results = [Continuation() for _ in range(settings.num_return_sequences)]
        self._running, self._finished = [Continuation()], list[Continuation]()

    def _choose(self, logits: Logits) -> Sequence[int] | None:
        settings, logprobs = self._settings, log_softmax(logits)
        scores = logprobs.copy() if settings.return_dict_in_generate else logprobs
        for row, own in zip(self.rows, scores, strict=True):
            self._rules.apply(own, row)
        scores = log_softmax(scores) if settings.renormalize_logits else scores
        if settings.output_scores:
            self.scores.append(scores.copy())
        scores += np.array([[beam.score] for beam in self._running], np.float32)

        # So many are tried that enough go on even if each beam's best tokens all end it.
        tried = best(scores.reshape(-1), max(2, 1 + len(settings.eos_token_id)) * self.width)
        is_last, running, parents = len(self.rows[0]) + 1 == self.longest, [], []
        for rank, (parent, token) in enumerate(divmod(place, scores.shape[1]) for place in tried.tolist()):
            old, score = self._running[parent], float(scores[parent, token])
            if score == -np.inf and rank:
                break
            logprob = [float(logprobs[parent, token])] if settings.return_dict_in_generate else []
            beam = Continuation([*old.tokens, token], old.logprobs + logprob, score, [*old.parents, parent])
            if not is_last and token not in settings.eos_token_id:
                running.append(beam)
                parents.append(parent)
            elif rank < self.width:
                beam.score = self._normalized(score, len(beam.tokens))
                self._finished.append(beam)
        self._finished = sorted(self._finished, key=lambda beam: -beam.score)[: self.width]
        if not running or not self._may_improve(running[0]):
            self.results = (self._finished + self.results)[: settings.num_return_sequences]
            self.is_done = True
            return None
        self._running, opening = running[: self.width], self.opening
        self.rows = [opening + beam.tokens for beam in self._running]
        return parents[: self.width]

    def _normalized(self, score: float, length: int) -> float:
        return float(np.float32(score) / np.float32(length**self._settings.length_penalty))

    def _may_improve(self, leader: Continuation) -> bool:
        settings = self._settings
        if len(self._finished) < self.width:
            return True
        could_grow = settings.early_stopping == "never" and settings.length_penalty > 0
        length = self.longest - self._prompt.length if could_grow else len(leader.tokens)
        return settings.early_stopping is not True and self._normalized(leader.score, length) > self._finished[-1].score
