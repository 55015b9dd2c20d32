"""Finds out, by running a model on a few tokens, which shortcuts give what a row gives alone and whole.

A cache, and a batch of padded rows, both assume things of a model's positions and masks that transformers does not
promise. So each is tried once, in PyTorch, and is used only as far as it is seen to change no logit.
"""

from __future__ import annotations

import contextlib
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from supple.errors import UnsupportedError
from supple.llm.caches import HostCaches, new_caches
from supple.llm.compiling.caches import Pattern
from supple.llm.compiling.models import Model
from supple.llm.compiling.steps import Encode, Step, cache_of, whole
from supple.llm.program import Logits, Place, Tokens, Traits, first_state, on_device, run_step

# As shares of the largest logit; the order of sums moves one by about 1e-6. Failing the first costs only speed.
SAME, NOT_WRONG = 1e-4, 1e-3
_ROW = 7
_STEPPED_ROW = 40  # Zamba2's code for one token lacks a clamp, which only some tokens meet
_CUTS = (1, 4, 5)  # one token and several, each with no past and with one


@dataclass(frozen=True)
class Sample:
    """A short row, with an input for the encoder if there is one, and the model's own logits for them."""

    row: Tokens
    source: NDArray[Any] | None
    logits: Logits


class Runner:
    """Calls the functions of a program, compiled or in PyTorch, on rows that all have the same source."""

    def __init__(self, functions: Any, traits: Traits, source: NDArray[Any] | None) -> None:
        self._step, self.traits = functions["step"], traits
        encoded = () if source is None else functions["encode"](*on_device([source[None]], traits.device))
        self._encoded = list(map(np.asarray, encoded))

    def logits(self, pieces: Sequence[Tokens], padding: int = 0, source_padding: int = 0, past: int = 0) -> Logits:
        """Of one row that follows `past` zeros. With any padding, it runs beside a row that is so much longer.

        A row's padding changes as others come and go. So all but its last piece have at most 1.
        """
        traits, row = self.traits, np.concatenate(pieces)
        length, rows = self._encoded[0].shape[2] if self._encoded else 0, 2 if padding or source_padding else 1
        held = new_caches([*traits.caches, *traits.source_caches], rows * len(row) + length + 2, traits.device)
        for which, encoded in enumerate(self._encoded, len(traits.caches)):
            held.write(which, 1 + np.arange(length), encoded)
        caches: Sequence[Any] = held.arrays if isinstance(held, HostCaches) else held.tensors
        states, end, parts = [first_state(traits)] * rows, 0, []
        for piece in pieces:
            start, end = self._first_uncached(row[:end]), end + len(piece)
            longer = padding if end == len(row) else min(padding, 1)
            places = [
                Place(
                    row[start:end].tolist(),
                    np.pad(1 + at * len(row) + np.arange(end), (past + at * longer, 0)),
                    np.pad(1 + np.arange(length), (at * source_padding, 0)),
                    states[at],
                )
                for at in range(rows)
            ]
            logits, states = run_step(self._step, traits, places, len(piece), caches)
            parts.append(np.asarray(logits)[0])
        return np.concatenate(parts)

    def _first_uncached(self, tokens: Tokens) -> int:
        found = np.flatnonzero(tokens == self.traits.uncached_token)
        return 0 if not self.traits.remembers else int(found[0]) if found.size else len(tokens)


def pieces(row: Tokens, longest: int = _ROW) -> list[Tokens]:
    return np.split(row, _CUTS if len(row) > _CUTS[-1] and longest > 1 else range(1, len(row)))


def agree(actual: Logits, expected: Logits, tolerance: float) -> bool:
    # A model may forbid tokens with a huge negative logit, which says nothing of the size of the others.
    scale = np.abs(expected, where=np.abs(expected) < 1e4, out=np.zeros_like(expected)).max(initial=0)
    is_alike = actual.shape == expected.shape
    return is_alike and np.allclose(actual, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _holds(test: Callable[[], bool]) -> bool:
    try:
        return test()
    except Exception:  # a model's code fails in any way at what it was not written for
        return False


class Probes:
    """Its methods run within `model.running()`."""

    def __init__(self, model: Model, max_length: int) -> None:
        self.model, random = model, np.random.default_rng(0)

        def ordinary(vocabulary: int, count: int) -> Tokens:
            return random.choice(np.setdiff1d(np.arange(vocabulary), [model.pad_token or 0]), count)

        row = ordinary(model.vocabulary, min(_ROW, max_length))
        source: NDArray[Any] | None = None
        if model.features:
            source = random.standard_normal(model.features, np.float32)
        elif model.has_encoder:
            source = ordinary(model.source_vocabulary, min(_ROW - 2, max_length))
        self._stepped = ordinary(model.vocabulary, min(_STEPPED_ROW, model.turn or max_length, max_length))
        self._source = None if source is None else torch.from_numpy(source)[None]
        try:
            self.sample = Sample(row, source, self._own(row))
        except Exception as error:
            raise UnsupportedError(f"it fails in transformers itself: {first_line(error)}") from error
        self._traits = Traits(
            model.name, model.vocabulary, self.sample.logits.shape[1], max_length, model.defaults, turn=model.turn
        )

    def _whole(self, row: Tokens, **options: Any) -> Any:
        return whole(self.model, torch.from_numpy(row)[None], self._source, **options)

    def _own(self, row: Tokens, **options: Any) -> Logits:
        return np.asarray(self._whole(row, use_cache=False, **options).logits[0].float())

    def _runner(self, step: Step, traits: Traits) -> Runner:
        def run(*arrays: NDArray[Any]) -> Any:
            given = map(torch.from_numpy, arrays)
            first, slots = list(islice(given, 3)), list(islice(given, 3 + len(traits.windows)))
            return step(*first, slots, next(given), list(islice(given, len(traits.states))), list(given))

        def encode(source: NDArray[Any]) -> Any:
            return Encode(self.model)(torch.from_numpy(source))

        return Runner({"step": run, "encode": encode}, traits, self.sample.source)

    def with_cache(self) -> tuple[Step, Traits]:
        """Raises an error that says why if the model's cache is of no use."""
        model, traits, (row, source) = self.model, self._traits, (self.sample.row, self.sample.source)
        output = self._whole(row, use_cache=True)
        if not hasattr(cache := cache_of(output), "layers") and not hasattr(cache, "self_attention_cache"):
            raise UnsupportedError("it does not keep its past in a cache of transformers")
        pattern = Pattern(cache, traits.max_length)
        found = {name: getattr(pattern, name) for name in ("caches", "states", "windows", "source_caches")}
        traits = replace(traits, **found)
        if pattern.is_recurrent:  # its code for several tokens has loops, which a trace would unroll
            traits = replace(traits, longest_piece=1)
        if not traits.remembers or traits.has_encoder != model.has_encoder:
            raise UnsupportedError("it does not use its cache")
        encoded = None if source is None else output.encoder_last_hidden_state.shape
        if encoded is not None:
            length = encoded[1] if model.features else traits.max_length
            traits = replace(traits, source_vocabulary=model.source_vocabulary, source_features=model.features)
            traits = replace(traits, source_length=length)
        step = Step(model, pattern, self._counts_from_zero(), encoded and encoded[-1])
        runner = self._runner(step, traits)
        if pattern.is_recurrent or not _holds(lambda: agree(runner.logits(pieces(row)), self.sample.logits, NOT_WRONG)):
            if not agree(runner.logits(pieces(self._stepped, 1)), self._own(self._stepped), SAME):
                raise UnsupportedError("its logits change when tokens come one after another")
            runner.traits = replace(traits, longest_piece=1)
        runner.traits = replace(runner.traits, max_length=self._reach(runner))
        if traits.windows and not _holds(lambda: self._masks_windows(step, runner)):
            pattern.windows = []
            runner = self._runner(step, replace(runner.traits, windows=[]))
        self._try_pad_token(runner)
        return step, self._with_padding(runner)

    def without_cache(self) -> tuple[Step, Traits]:
        """The last resort is to give the model its whole row at each step."""
        row, logits = self.sample.row, self.sample.logits
        if len(row) > 1 and not agree(self._own(row[:-1]), logits[:-1], NOT_WRONG):
            raise UnsupportedError("its attention is not causal: a token's logits depend on the tokens after it")
        return Step(self.model, None), self._traits

    def _counts_from_zero(self) -> bool:
        """Whether the positions that the model makes for itself are 0, 1, 2 and so on, whatever the tokens."""
        name, row = "decoder_" * self.model.has_encoder + "position_ids", self.sample.row.copy()
        row[1:2] = self.model.pad_token or 0
        given = {name: torch.arange(len(row))[None]}
        return name in self.model.accepted and _holds(lambda: agree(self._own(row, **given), self._own(row), 0))

    def _reach(self, runner: Runner) -> int:
        """How long a row can be. A table of positions that starts above 0 ends sooner than the configuration says."""
        length, token = runner.traits.max_length, self.sample.row[:1]

        def is_beyond(past: int) -> bool:
            return not _holds(lambda: len(runner.logits([token], past=past)) == 1)

        return bisect_left(range(length), True, key=is_beyond) if is_beyond(length - 1) else length

    def _masks_windows(self, step: Step, runner: Runner) -> bool:
        """Whether the keys that a sliding layer forgets are hidden from it anyway."""
        token, past, windows = self.sample.row[:1], runner.traits.max_length - 1, runner.traits.windows
        unlimited = self._runner(step, replace(runner.traits, windows=[past + 1] * len(windows)))
        past = min(past, 2 * max(windows))
        return agree(runner.logits([token], past=past), unlimited.logits([token], past=past), SAME)

    def _try_pad_token(self, runner: Runner) -> None:
        """Some models give the pad token no position, but do count it once it is in the cache."""
        if (pad := self.model.pad_token) is None:
            return
        row = np.where(np.arange(len(self.sample.row)) == 1, pad, self.sample.row)
        expected, parts = self._own(row), pieces(row, runner.traits.longest_piece)
        if not agree(found := runner.logits(parts), expected, SAME) and not runner.traits.states:
            runner.traits = replace(runner.traits, uncached_token=pad)
            found = runner.logits(parts)
        if not agree(found, expected, NOT_WRONG):
            raise UnsupportedError("its cache changes the logits that follow its pad token")

    def _with_padding(self, runner: Runner) -> Traits:
        """A row is tried behind the most padding that fits, where anything that counts padding shows most."""
        traits = runner.traits
        row, is_decoder = self.sample.row[:3], not traits.has_encoder
        expected, parts = self.sample.logits[: len(row)], np.split(row, [2] if traits.longest_piece > 1 else [1, 2])
        with contextlib.suppress(Exception):
            padding = min(traits.max_length, traits.turn or traits.max_length) - len(row)
            is_same = padding > 0 and agree(runner.logits(parts, padding), expected, SAME)
            traits = replace(traits, takes_padding=is_same)
        is_same = not is_decoder and _holds(lambda: agree(runner.logits(parts, source_padding=3), expected, SAME))
        return replace(traits, takes_source_padding=is_same)
