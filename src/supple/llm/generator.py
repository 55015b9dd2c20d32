"""`supple.Generator`: checks a request, and then makes one native call for each token.

A call owns its sessions, one for each group of rows, so concurrent calls share nothing that is written. Those of the
call that ended last are kept, and the next call continues them as far as their tokens agree.
"""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedConfig, PreTrainedModel

from supple.errors import SuppleError, SuppleTypeError, SuppleValueError, UnsupportedError
from supple.formats import format_named
from supple.llm.export import check_model, pad_token, sample_row, vocabulary_of
from supple.llm.probes import examined
from supple.llm.program import compile_model
from supple.llm.prompts import Group, Prompts, Tokens
from supple.llm.sampling import Sampling, count
from supple.llm.session import Session, chunks
from supple.runtime.constants import trim_heap

_DEFAULT_LENGTH = 2048


class Generator:
    """Generates text with a causal language model of `transformers`, compiled once for every batch size and length.

    `max_length` bounds a prompt and its new tokens together. `quantize` names a narrow format. The weights are a
    snapshot, and the model is not kept.
    """

    def __init__(self, model: PreTrainedModel, max_length: int | None = None, quantize: str | None = None) -> None:
        check_model(model)
        format_named(quantize)
        capacity, self._vocabulary = _checked_length(model, max_length), vocabulary_of(model)
        ends, pad = model.generation_config.eos_token_id, model.generation_config.pad_token_id
        self._ends = np.array([] if ends is None else ends, np.int64).reshape(-1)
        self._pad = int(self._ends[0]) if pad is None and self._ends.size else pad or 0
        try:
            self._program = examined(compile_model(model, capacity, quantize), sample_row(model), pad_token(model))
        except SuppleError as error:
            raise UnsupportedError(f"cannot compile {type(model).__name__} for generation: {error}") from error
        self.max_length = self._program.reach
        self._idle: deque[list[Session]] = deque(maxlen=1)  # whose operations are atomic
        gc.collect()  # cycles in the trace hold copies of the weights
        trim_heap()

    def generate(
        self,
        input_ids: Any,
        max_new_tokens: int | None = None,
        *,
        attention_mask: Any = None,
        do_sample: bool = False,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Any:
        """The prompts followed by their new tokens. A row that reaches the end of its text early is padded."""
        prompts = Prompts.of(input_ids, attention_mask, self._vocabulary)
        steps = self._start(prompts, max_new_tokens, do_sample, Sampling.of(temperature, top_k, top_p, seed))
        return prompts.in_given_kind(np.concatenate([np.atleast_2d(prompts.given), *steps], 1))

    def stream(
        self,
        input_ids: Any,
        max_new_tokens: int | None = None,
        *,
        attention_mask: Any = None,
        do_sample: bool = False,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[Any]:
        """The new tokens of `generate`, as they come: each an `int`, or for several prompts a list of them."""
        prompts = Prompts.of(input_ids, attention_mask, self._vocabulary)
        steps = self._start(prompts, max_new_tokens, do_sample, Sampling.of(temperature, top_k, top_p, seed))
        return (tokens.squeeze().tolist() for tokens in steps)

    def logits(self, input_ids: Any, *, attention_mask: Any = None) -> Any:
        """The float32 logits of every position. Those that the mask hides are zeros."""
        prompts = Prompts.of(input_ids, attention_mask, self._vocabulary)
        self._check_room(prompts, 0)
        groups = prompts.groups(self._program.takes_padding)
        with self._sessions(groups) as sessions:
            logits = list(map(self._all_logits, sessions, groups))
        return prompts.in_given_kind(prompts.in_given_places(groups, logits))

    def _check_room(self, prompts: Prompts, new: int) -> None:
        if prompts.length + new > self.max_length:
            wanted = f"a prompt of {prompts.length} tokens" + (f" with {new} new ones" if new else "")
            raise SuppleValueError(f"{wanted} does not fit in max_length={self.max_length}")

    def _start(self, prompts: Prompts, limit: object, do_sample: object, sampling: Sampling) -> Iterator[Tokens]:
        """Checks a request now, and gives its steps, which run when they are asked for."""
        if not isinstance(do_sample, bool | np.bool_):
            raise SuppleTypeError(f"do_sample must be True or False, not {do_sample!r}")
        new = max(self.max_length - prompts.length, 1) if limit is None else count("max_new_tokens", limit)
        self._check_room(prompts, new)
        return self._steps(prompts, new, self._sampler(sampling) if do_sample else self._program.executable["greedy"])

    def _sampler(self, sampling: Sampling) -> Callable[..., Any]:
        function, choices = self._program.executable["sample"], self._program.choices
        temperature, top_p = np.array(sampling.temperature), np.array(sampling.top_p)
        top_k, random = min(sampling.top_k or choices, choices), np.random.default_rng(sampling.seed)

        def sample(tokens: Tokens, *rest: Any) -> Any:
            drawn = function(temperature, top_k, top_p, random.random((len(tokens), 1)), tokens, *rest)
            if drawn.min() < 0:
                raise SuppleValueError("cannot sample: the model's logits hold NaN or +inf, or are all -inf")
            return drawn

        return sample

    def _steps(self, prompts: Prompts, new: int, choose: Callable[..., Any]) -> Iterator[Tokens]:
        if new == 0:
            return
        groups = prompts.groups(self._program.takes_padding)
        order = np.concatenate([group.rows for group in groups]).argsort()
        with self._sessions(groups) as sessions:
            latest = list(map(self._all_but_last_chunk, sessions, groups))
            ended = np.zeros((len(order), 1), np.bool_)
            for _ in range(new):
                latest = [session.step(choose, tokens) for session, tokens in zip(sessions, latest, strict=True)]
                tokens = np.concatenate(latest)[order] if latest[1:] else latest[0]
                # A row that has ended goes on unseen, since the pad token may have no embedding.
                yield np.where(ended, self._pad, tokens)
                ended |= (tokens == self._ends).any(1, keepdims=True)
                if ended.all():
                    return

    def _all_but_last_chunk(self, session: Session, group: Group) -> Tokens:
        """Brings a session up to the last chunk of its prompts, and gives that."""
        *earlier, last = chunks(session.rewind(group))
        for chunk in earlier:
            session.step(self._program.executable["logits"], chunk)
        return last

    def _all_logits(self, session: Session, group: Group) -> NDArray[np.float32]:
        session.length = 0
        function = self._program.executable["logits"]
        parts = [session.step(function, chunk, chunk.shape[1]) for chunk in chunks(session.rewind(group))]
        return np.concatenate(parts, 1) if parts[1:] else parts[0]

    @contextmanager
    def _sessions(self, groups: list[Group]) -> Iterator[list[Session]]:
        try:
            sessions = self._idle.pop()
        except IndexError:
            sessions = []
        if [session.batch for session in sessions] != [len(group.rows) for group in groups]:
            sessions = [Session(self._program, len(group.rows)) for group in groups]
        try:
            yield sessions
        finally:
            self._idle.append(sessions)


def _checked_length(model: PreTrainedModel, max_length: object) -> int:
    config = model.config.get_text_config(decoder=True)
    positions, turn = getattr(config, "max_position_embeddings", None), _long_rope_start(config)
    if max_length is None:
        return min(positions or _DEFAULT_LENGTH, turn or _DEFAULT_LENGTH, _DEFAULT_LENGTH)
    length = count("max_length", max_length, 1)
    if positions and length > positions:
        raise SuppleValueError(f"max_length={length} is more than the model's {positions} positions")
    if turn and length > turn:
        raise UnsupportedError(
            f"past {turn} tokens, the long-rope scaling of {type(model).__name__} changes the keys that are already "
            f"in the cache: pass a max_length of at most {turn}"
        )
    return length


def _long_rope_start(config: PreTrainedConfig) -> int | None:
    """The length past which the model takes other frequencies for all positions, if it has one."""
    stated = getattr(config, "rope_parameters", None) or {}
    ropes = [rope for rope in (stated, *stated.values()) if isinstance(rope, dict)]  # one, or one for each layer type
    starts = (rope["original_max_position_embeddings"] for rope in ropes if rope.get("rope_type") == "longrope")
    return min(starts, default=None)
