"""A search with what OpenAI's interface adds: its two penalties, a JSON schema, and each token's alternatives."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from supple.errors import SuppleValueError
from supple.llm.program import Draw, Logits
from supple.llm.scores import best, log_softmax
from supple.llm.search import Prompt, Single
from supple.llm.settings import Settings
from supple.llm.text import Text
from supple.serving.protocol import Refusal, ResponseFormat

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
# With any white space allowed, a small model may write nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Vocabulary:
    """The bytes of tokens, and grammars over them."""

    def __init__(self, text: Text, size: int, ends: Sequence[int]) -> None:
        self._text, self._size, self._ends = text, size, list(ends)

    @cached_property
    def _tokens(self) -> LLTokenizer:
        size = max(self._size, self._text.size)
        try:
            return LLTokenizer(self._text.tokenizer, n_vocab=size, eos_token=self._ends or None)
        except ValueError as error:
            raise Refusal(f"this model's tokenizer cannot be read as bytes: {error}") from None

    def bytes_of(self, token: int) -> bytes:
        return self._tokens.decode_bytes([token]) or self._text.decode([token], False).encode()

    def matcher(self, format: ResponseFormat | None) -> LLMatcher | None:
        if format is None or format.type == "text":
            return None
        schema = (
            format.json_schema and format.json_schema.schema_ if format.type == "json_schema" else {"type": "object"}
        )
        if schema is None:
            raise Refusal("response_format: json_schema needs a schema", param="response_format")
        try:
            grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_SPACING)  # type: ignore[arg-type]
            matcher = LLMatcher(self._tokens, grammar, log_level=0)
            problem = matcher.get_error()
        except ValueError as error:
            problem = str(error)
        if problem:
            raise Refusal(f"response_format: {problem.partition(chr(10))[0]}", param="response_format")
        return matcher


@dataclass(frozen=True)
class Guide:
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    alternatives: int | None = None  # None if no log-probabilities are wanted


class Guided(Single):
    def __init__(
        self, prompt: Prompt, new: int, settings: Settings, choices: int, row: int, guide: Guide, json: LLMatcher | None
    ) -> None:
        super().__init__(prompt, new, settings, choices, row)
        self._guide, self._matcher, self._counts = guide, json, Counter[int]()
        self.logprobs: list[list[tuple[int, float]]] = []
        """For each new token: that, and then the likeliest ones. They are the model's, before any setting."""
        self.is_complete = False  # by its schema

    def draw(self, end: int) -> Draw | None:
        return super().draw(end) if self._guide == Guide() and self._matcher is None else None

    def _choose(self, logits: Logits) -> None:
        guide, (scores,) = self._guide, logits
        logprobs = None if guide.alternatives is None else log_softmax(scores)
        if self._counts and (guide.presence_penalty or guide.frequency_penalty):
            counts = np.array(list(self._counts.values()))
            scores[list(self._counts)] -= guide.presence_penalty + guide.frequency_penalty * counts
        if self._matcher:
            allowed = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
            np.copyto(scores, -np.inf, where=allowed[: len(scores)] == 0)
        super()._choose(logits)
        token = self.rows[0][-1]
        self._counts[token] += 1
        if logprobs is not None:
            tokens = [token, *(best(logprobs, guide.alternatives).tolist() if guide.alternatives else ())]
            self.logprobs.append([(x, float(np.fmax(logprobs[x], _LOWEST_LOGPROB))) for x in tokens])
        if self._matcher:
            if not self._matcher.consume_token(token):
                raise SuppleValueError(f"the schema cannot be followed: {self._matcher.get_error().splitlines()[0]}")
            self.is_complete = self._matcher.is_stopped()
            self.is_done = self.is_done or self.is_complete
