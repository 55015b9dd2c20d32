"""From a row's logits to its next token: penalties and bans in transformers' order, and then the draw.

Each request has settings of its own, so this runs row by row in NumPy. It takes microseconds beside a step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from supple.errors import SuppleIndexError, SuppleValueError
from supple.llm.program import Logits, Tokens
from supple.llm.settings import Settings


def log_softmax(scores: Logits) -> Logits:
    with np.errstate(invalid="ignore"):
        shifted = scores - scores.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    result: Logits = shifted
    return result


class Rules:
    """What the settings do to the scores of a row that starts with `prompt` tokens, and may grow to `longest`."""

    def __init__(self, settings: Settings, choices: int, prompt: int, longest: int, source: Sequence[int]) -> None:
        def inside(tokens: Sequence[int]) -> Tokens:
            return np.array([token for token in tokens if 0 <= token < choices], np.int64)

        self._settings, self._choices, self._longest, self._source = settings, choices, longest, source
        self._ends, self._suppressed = inside(settings.eos_token_id), inside(settings.suppress_tokens)
        self._shortest = settings.min_length if settings.min_new_tokens is None else prompt + settings.min_new_tokens
        self._first = prompt + (prompt == 1 and settings.forced_bos_token_id is not None)
        self._not_first = inside(settings.begin_suppress_tokens)
        self._bad_words = [x for x in settings.bad_words_ids if len(x) > 1 or x[0] not in settings.eos_token_id]
        named = {
            "forced_bos_token_id": [settings.forced_bos_token_id or 0],
            "forced_eos_token_id": settings.forced_eos_token_id,
            "bad_words_ids": [token for word in self._bad_words for token in word],
            "sequence_bias": [token for word, _ in settings.sequence_bias for token in word],
        }
        for name, tokens in named.items():
            if max(tokens, default=0) >= choices:
                raise SuppleIndexError(f"{name} has the token {max(tokens)}, outside the vocabulary of {choices}")

    def change(self, length: int) -> bool:
        """Whether `apply` may do anything after so many tokens."""
        settings = self._settings
        always = settings.sequence_bias, settings.repetition_penalty != 1, self._bad_words, self._suppressed.size
        ngrams = settings.no_repeat_ngram_size, settings.encoder_no_repeat_ngram_size
        now = (
            length < self._shortest,
            length == 1 and settings.forced_bos_token_id is not None,
            length == self._longest - 1 and settings.forced_eos_token_id,
            length == self._first and self._not_first.size,
        )
        return any((*always, *ngrams, *now))

    def apply(self, scores: Logits, tokens: Sequence[int]) -> None:
        """Changes, in place, the scores of what follows `tokens`."""
        settings, length = self._settings, len(tokens)
        for word, bias in settings.sequence_bias:
            scores[word[-1]] += bias if _leads_to(tokens, word) else 0
        if (penalty := settings.repetition_penalty) != 1:
            seen = np.array(tokens)
            seen = seen[seen < self._choices]
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        for text, size in (
            (tokens, settings.no_repeat_ngram_size),
            (self._source, settings.encoder_no_repeat_ngram_size),
        ):
            if size and len(text) >= size and length >= size - 1:
                ngrams = np.lib.stride_tricks.sliding_window_view(np.array(text), size)
                following = ngrams[(ngrams[:, :-1] == tokens[length - size + 1 :]).all(1), -1]
                scores[following[following < self._choices]] = -np.inf
        for word in self._bad_words:
            scores[word[-1]] += -np.inf if _leads_to(tokens, word) else 0
        if length < self._shortest:
            scores[self._ends] = -np.inf
        if length == 1 and settings.forced_bos_token_id is not None:
            _force(scores, [settings.forced_bos_token_id])
        if length == self._longest - 1 and settings.forced_eos_token_id:
            _force(scores, list(settings.forced_eos_token_id))
        if self._suppressed.size:
            scores[self._suppressed] = -np.inf
        if length == self._first:
            scores[self._not_first] = -np.inf


def _leads_to(tokens: Sequence[int], word: tuple[int, ...]) -> bool:
    """Whether `tokens` end with all but the last token of `word`."""
    return len(word) <= len(tokens) and tuple(tokens[len(tokens) - len(word) + 1 :]) == word[:-1]


def _force(scores: Logits, tokens: list[int]) -> None:
    scores[:] = -np.inf
    scores[tokens] = 0


def candidates(scores: Logits, settings: Settings) -> tuple[Tokens, NDArray[np.float64]]:
    """The tokens that sampling may draw, and their weights. The likeliest has 1."""
    peak = float(scores.max())
    if not np.isfinite(peak):
        raise SuppleValueError("cannot sample: the model's logits hold NaN or +inf, or are all -inf")
    # Both a share of the peak and the nucleus bound a weight from below, which leaves few tokens to sort.
    faintest = max(settings.min_p, (1 - settings.top_p) / len(scores) if not settings.top_k else 0, 1e-300)
    lowest = peak + settings.temperature * np.log(faintest)
    if 0 < settings.top_k < len(scores):
        lowest = np.partition(scores, -settings.top_k)[-settings.top_k]
    tokens = np.flatnonzero(scores >= np.float64(lowest))
    weights = _weights(scores[tokens], peak, settings.temperature)
    if settings.top_p < 1:
        total = (
            weights.sum() if 0 < settings.top_k < len(scores) else _weights(scores, peak, settings.temperature).sum()
        )
        order = np.argsort(-weights, kind="stable")
        order = order[: np.searchsorted(weights[order].cumsum(), settings.top_p * total) + 1]
        tokens, weights = tokens[order], weights[order]
    kept = weights >= max(settings.min_p, 1e-300)
    return tokens[kept], weights[kept]


def _weights(scores: Logits, peak: float, temperature: float) -> NDArray[Any]:
    """In float64, where the long tail of a vocabulary is not rounded away."""
    with np.errstate(over="ignore"):
        weights: NDArray[Any] = np.exp((scores.astype(np.float64) - peak) / temperature)
    return weights


def draw(weights: NDArray[np.float64], random: np.random.Generator) -> int:
    sums = weights.cumsum()
    return min(int(np.searchsorted(sums, random.random() * sums[-1], "right")), len(sums) - 1)


def best(scores: Logits, count: int) -> Tokens:
    """The places of the `count` highest scores, the highest first."""
    if len(scores) > 64 * count:
        # Each of `count` parts holds one score that is at least the lowest of their peaks.
        floor = scores[: len(scores) // count * count].reshape(count, -1).max(1).min()
        places = np.flatnonzero(~(scores < floor))
        return places[np.argsort(-scores[places], kind="stable")[:count]]
    return np.argsort(-scores, kind="stable")[:count]
