"""One call of a generator: its checks, its searches, and its results in the form that transformers gives them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from supple.errors import SuppleTypeError, SuppleValueError
from supple.llm import speech
from supple.llm.engine import Engine
from supple.llm.program import Logits, Tokens, Traits
from supple.llm.prompts import Kind, TokenRows, feature_rows
from supple.llm.search import Beams, Continuation, Decoding, Prompt, Reading, Search, Single
from supple.llm.settings import Settings
from supple.llm.text import Text, Transcript

CONTEXT = 8  # tokens that are decoded before an answer, which is more than a character takes


@dataclass(frozen=True)
class Generated:
    """What `return_dict_in_generate=True` gives. A row that has ended has zeros."""

    sequences: Any
    logprobs: Any  # of each new token, under the model and before any setting: [rows, new]
    sequences_scores: Any = None  # of beams
    scores: tuple[Any, ...] | None = None  # for each step, [rows, choices]
    logits: tuple[Any, ...] | None = None
    beam_indices: Any = None  # the row of `scores` that each new token came from, or -1


@dataclass(frozen=True)
class Inputs:
    prompts: Sequence[Prompt]
    kind: Kind
    shown: TokenRows | None  # the decoder's tokens as the caller gave them

    @staticmethod
    def of(traits: Traits, settings: Settings, given: object, mask: object, decoder_tokens: object = None) -> Inputs:
        if (settings.language or settings.task) and not speech.is_speech(traits.defaults):
            raise SuppleValueError(f"language and task are for Whisper, not for {traits.name}")
        if not traits.has_encoder:
            if decoder_tokens is not None:
                raise SuppleTypeError(f"decoder_input_ids is for a model with an encoder, not for {traits.name}")
            shown = TokenRows.of("input_ids", given, mask, traits.vocabulary)
            return Inputs([Prompt(row.tolist()) for row in shown.rows], shown.kind, shown)
        sources, kind = _sources(traits, given, mask)
        decoder = None
        if decoder_tokens is None:
            prompts = _openings(traits, settings, len(sources))
        else:
            decoder = TokenRows.of("decoder_input_ids", decoder_tokens, None, traits.vocabulary)
            prompts = [Prompt(row.tolist()) for row in decoder.rows]
        if len(prompts) != len(sources):
            name = "language" if decoder is None else "decoder_input_ids"
            raise SuppleValueError(f"{name} has {len(prompts)} rows, but the encoder's input has {len(sources)}")
        return Inputs([replace(x, source=source) for x, source in zip(prompts, sources, strict=True)], kind, decoder)

    def started(self, traits: Traits, settings: Settings) -> Inputs:
        """As in transformers, a decoder's own prompt gets the start token if it lacks that."""
        if not traits.has_encoder or self.shown is None or speech.is_speech(traits.defaults):
            return self
        start = _start(traits, settings)
        if any(prompt.tokens[0] == start for prompt in self.prompts):
            return self
        return Inputs([replace(x, tokens=[start, *x.tokens]) for x in self.prompts], self.kind, None)


def _sources(traits: Traits, given: object, mask: object) -> tuple[Sequence[NDArray[Any]], Kind]:
    if traits.source_features:  # the mask of Whisper's processor serves only for timestamps
        return feature_rows(given, traits.source_features)
    rows = TokenRows.of("input_ids", given, mask, traits.source_vocabulary)
    if (longest := rows.mask.sum(1).max()) > traits.source_length:
        raise SuppleValueError(f"an input of {longest} tokens does not fit the encoder's {traits.source_length}")
    return rows.rows, rows.kind


def _start(traits: Traits, settings: Settings) -> int:
    start = settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
    if start is None or not 0 <= start < traits.vocabulary:
        raise SuppleValueError(f"{traits.name} needs a decoder_start_token_id within its vocabulary, not {start}")
    return start


def _openings(traits: Traits, settings: Settings, count: int) -> list[Prompt]:
    start = _start(traits, settings)
    if not speech.is_speech(traits.defaults):
        return [Prompt([start])] * count
    languages = settings.language if len(settings.language) > 1 else [*settings.language, None][:1] * count
    return [speech.opening(traits.defaults, start, language, settings.task) for language in languages]


def _check_room(traits: Traits, length: int, new: int) -> None:
    if length + new > traits.max_length:
        wanted = f"a prompt of {length} tokens" + (f" with {new} new ones" if new else "")
        raise SuppleValueError(f"{wanted} does not fit in max_length={traits.max_length}")


def new_tokens(traits: Traits, settings: Settings, length: int, given: Mapping[str, Any]) -> int:
    """The model's own limits give way to the room that there is. The caller's do not."""
    room, total = traits.max_length - length, settings.max_length
    if settings.max_new_tokens is not None:
        new = settings.max_new_tokens if "max_new_tokens" in given else min(settings.max_new_tokens, max(room, 1))
    elif total is not None and given.get("max_length") is not None:
        if (new := total - length) < 1:
            raise SuppleValueError(f"a prompt of {length} tokens leaves no room within max_length={total}")
    else:
        new = max(min(total - length, room) if total is not None and total > length else room, 1)
    _check_room(traits, length, new)
    return new


class _Running:
    """Searches that the engine has. They are cancelled once nobody holds this."""

    _searches: Sequence[Search] = ()

    def __init__(self, engine: Engine, searches: Sequence[Search]) -> None:
        engine.submit(searches)
        self._engine, self._searches = engine, searches

    def close(self) -> None:
        if pending := [search for search in self._searches if not search.is_done]:
            self._engine.cancel(pending)

    def __del__(self) -> None:
        self.close()

    def _raise_failure(self) -> None:
        if error := next((search.error for search in self._searches if search.error), None):
            self.close()
            raise error

    def _finish(self) -> None:
        try:
            for search in self._searches:
                self._engine.run_until(lambda: search.is_done)  # noqa: B023
                if search.error:
                    raise search.error
        finally:
            self.close()


class LogitsCall(_Running):
    def __init__(self, engine: Engine, inputs: Inputs) -> None:
        _check_room(engine.traits, max(prompt.length for prompt in inputs.prompts), 0)
        self._inputs, self._readings = inputs, list(map(Reading, inputs.prompts))
        super().__init__(engine, self._readings)

    def result(self) -> Any:
        self._finish()
        shown = self._inputs.shown
        assert shown is not None
        logits = np.zeros((*shown.mask.shape, self._engine.traits.choices), np.float32)
        for row, mask, reading in zip(logits, shown.mask, self._readings, strict=True):
            row[mask] = reading.logits
        return self._inputs.kind.rows(logits)


class Call(_Running):
    """`given` are the options that the caller itself passed."""

    def __init__(self, engine: Engine, inputs: Inputs, settings: Settings, given: Mapping[str, Any]) -> None:
        traits, self._settings = engine.traits, settings
        self._inputs = inputs = inputs.started(traits, settings)
        new = new_tokens(traits, settings, max(prompt.length for prompt in inputs.prompts), given)
        self.searches: Sequence[Decoding]
        if settings.num_beams > 1:
            self.searches = [Beams(prompt, new, settings, traits.choices) for prompt in inputs.prompts]
        else:
            prompts = [prompt for prompt in inputs.prompts for _ in range(settings.num_return_sequences)]
            self.searches = [Single(prompt, new, settings, traits.choices, row) for row, prompt in enumerate(prompts)]
        super().__init__(engine, self.searches)

    @property
    def _results(self) -> list[Continuation]:
        return [result for search in self.searches for result in search.results]

    @property
    def _filler(self) -> int:
        """transformers fills beams with their end where the pad token is 0."""
        settings = self._settings
        is_missing = settings.pad_token_id is None or (settings.num_beams > 1 and settings.pad_token_id == 0)
        return settings.eos_token_id[0] if is_missing and settings.eos_token_id else settings.pad_token_id or 0

    def steps(self) -> Iterator[list[int]]:
        """Each row's next token, until all rows have ended."""
        step = 0
        while True:
            for search in self.searches:
                self._engine.run_until(lambda: search.is_done or len(search.results[0].tokens) > step)  # noqa: B023
            self._raise_failure()
            rows = [result.tokens for result in self._results]
            if all(len(row) <= step for row in rows):
                return
            yield [row[step] if step < len(row) else self._filler for row in rows]
            step += 1

    def pieces(self, text: Text, steps: Iterable[Sequence[int]], before: Sequence[int] = ()) -> Iterator[str]:
        """The text of its `steps`, for one row. In a decoder alone, that continues the text of the tokens `before`."""
        context = () if self._engine.traits.has_encoder else before[-CONTEXT:]
        transcript = Transcript(text, self._settings.stop_strings, context)
        for (token,) in steps:
            piece = "" if token in self._settings.eos_token_id else transcript.add(token)
            if transcript.has_stopped:
                self.close()
            yield from filter(None, [piece])
            if transcript.has_stopped:
                return
        yield from filter(None, [transcript.finish()])

    def result(self) -> Any:
        self._finish()
        settings, kind, results = self._settings, self._inputs.kind, self._results
        new = [result.tokens for result in results]
        if speech.is_speech(self._engine.traits.defaults) and not settings.return_dict_in_generate:
            bare = [row[:-1] if row and row[-1] in settings.eos_token_id else row for row in new]
            return kind.rows(_padded(bare, self._filler, np.int64))
        sequences = kind.rows(np.concatenate([self._openings(), _padded(new, self._filler, np.int64)], 1))
        if not settings.return_dict_in_generate:
            return sequences
        return Generated(
            sequences,
            kind.rows(_padded([result.logprobs for result in results], 0, np.float32)),
            kind.array(np.array([x.score for x in results], np.float32)) if settings.num_beams > 1 else None,
            self._by_step([search.scores for search in self.searches]) if settings.output_scores else None,
            self._by_step([search.logits for search in self.searches]) if settings.output_logits else None,
            kind.array(self._beam_indices()) if settings.num_beams > 1 else None,
        )

    def _beam_indices(self) -> NDArray[Any]:
        width, searches = self._settings.num_beams, enumerate(self.searches)
        rows = [[at * width + x for x in result.parents] for at, search in searches for result in search.results]
        return _padded(rows, -1, np.int32)

    def _openings(self) -> Tokens:
        if (shown := self._inputs.shown) is not None:
            return shown.given.repeat(self._settings.num_return_sequences, 0)
        return np.array([search.opening for search in self.searches for _ in search.results], np.int64)

    def _by_step(self, recorded: Sequence[Sequence[Logits]]) -> tuple[Any, ...]:
        shape = (len(recorded), self._settings.num_beams, self._engine.traits.choices)
        steps = np.zeros((max(map(len, recorded)), *shape), np.float32)
        for row, own in enumerate(recorded):
            for step, values in enumerate(own):
                steps[step, row, : shape[1] if len(values) == 1 else len(values)] = values
        return tuple(self._inputs.kind.array(step.reshape(-1, shape[2])) for step in steps)


def _padded(rows: Sequence[Sequence[float]], filler: int, dtype: type) -> NDArray[Any]:
    table: NDArray[Any] = np.full((len(rows), max(map(len, rows))), filler, dtype)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return table
