"""A compiled language model, and what the engine must know to call it.

    step(tokens [rows, new], padding [rows], wanted [count], *slots, source_padding [rows], *states, *caches)
        -> logits [rows, count, choices], *new states
    encode(source [1, length] or [1, *features]) -> *keys and values [1, heads, length, features]
    likeliest(logits [rows, 1, choices]), sample(logits, draws [rows, 5]) -> tokens [rows]    # on a GPU only

A cache is `[heads, slots, features]`, and serves all rows. `slots` are tables that say where each row's tokens lie in
it: the new tokens, the past ones, the source's, and for each sliding window those of the past that it still sees. A row
that is shorter than the others starts with `padding` entries that point at slot 0, which holds zeros, and which the
model's mask hides. `wanted` are the new positions that need logits.

`Traits` are stored in saved files, so a field keeps its name and meaning, and a new one needs a default.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from supple.runtime.layouts import from_dlpack
from supple.runtime.tensor import Tensor

Tokens = NDArray[np.int64]
Logits = NDArray[np.float32]
State = Sequence[NDArray[Any]]

_ALIGNMENT = 64
LONGEST_PIECE = 512
"""The most tokens in one step, which bounds the workspace, and the time that other requests wait for a long prompt."""


class Layout(NamedTuple):
    """Of a cache, or of a state, without its slots or rows."""

    shape: Sequence[int]
    dtype: str


def token_bytes(layouts: Sequence[Layout]) -> int:
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layouts)


class Draw(NamedTuple):
    """How to sample a row's next token, and a uniform number from 0 up to 1. The default takes the likeliest."""

    temperature: float = 1.0
    top_k: int = 1
    top_p: float = 0.0
    min_p: float = 0.0
    uniform: float = 0.0


@dataclass(frozen=True)
class Traits:
    name: str
    vocabulary: int  # tokens that the decoder takes
    choices: int  # logits for each position
    max_length: int
    defaults: dict[str, Any] = field(default_factory=dict)  # the model's generation_config
    caches: Sequence[Layout] = ()
    states: Sequence[Layout] = ()
    windows: Sequence[int] = ()
    longest_piece: int = LONGEST_PIECE
    takes_padding: bool = False  # whether rows of different lengths can share a step
    least_past: int = 0  # 1 if its trace needs one, which padding then provides
    uncached_token: int | None = None  # a row is computed again from this token on, at every step
    turn: int | None = None  # a longer row has other keys at all positions, as under long-rope scaling
    device: str = "cpu"  # of every argument and result
    # With an encoder:
    source_caches: Sequence[Layout] = ()
    source_vocabulary: int = 0
    source_features: Sequence[int] = ()  # the shape of its input, if that is not tokens
    source_length: int = 0  # the most positions in its result
    takes_source_padding: bool = False

    @property
    def has_encoder(self) -> bool:
        return bool(self.source_caches)

    def length_for(self, prompt: int, new: int) -> int:
        """The least `max_length` for a prompt and its answer."""
        return max(prompt, new + 1) if self.has_encoder else prompt + new

    @property
    def remembers(self) -> bool:
        """A model that keeps nothing between steps is given its whole row each time."""
        return bool(self.caches or self.states)


class Place(NamedTuple):
    """What a step knows of one row."""

    tokens: Sequence[int]  # the new ones
    slots: Tokens  # of the past and the new tokens
    source: Tokens = np.zeros(0, np.int64)  # slots
    state: State = ()  # each with a first axis of 1


def step_arguments(traits: Traits, places: Sequence[Place], wanted: int) -> list[Any]:
    """All but the caches, for rows that have equally many new tokens and need the logits of the last `wanted`."""
    tokens = np.array([place.tokens for place in places], np.int64)
    new = tokens.shape[1]
    past, padding = _aligned([place.slots[:-new] for place in places], traits.least_past)
    source, source_padding = _aligned([place.source for place in places])
    seen = (np.ascontiguousarray(past[:, max(past.shape[1] - window + 1, 0) :]) for window in traits.windows)
    slots = [np.array([place.slots[-new:] for place in places]), past, source, *seen]
    states = [x[0] if len(x) == 1 else np.concatenate(x) for x in zip(*(x.state for x in places), strict=True)]
    return [tokens, padding, np.arange(new - wanted, new), *slots, source_padding, *states]


def _aligned(rows: Sequence[Tokens], least: int = 0) -> tuple[Tokens, Tokens]:
    """The rows as one table in which they end together, and the zeros before each."""
    longest = max([least, *map(len, rows)])
    table = np.zeros((len(rows), longest), np.int64)
    for line, row in zip(table, rows, strict=True):
        line[longest - len(row) :] = row
    return table, np.array([longest - len(row) for row in rows])


def on_device(arrays: Sequence[NDArray[Any]], device: str) -> Sequence[Any]:
    """They go to a GPU as one block, since each copy waits for it."""
    if device == "cpu":
        return arrays
    starts = np.cumsum([0, *(x.nbytes + -x.nbytes % _ALIGNMENT for x in arrays)]).tolist()
    joined = np.empty(starts[-1], np.uint8)
    for start, x in zip(starts, arrays, strict=False):
        joined[start : start + x.nbytes] = np.ravel(x).view(np.uint8)
    block = from_dlpack(joined).to(device)
    places = zip(starts, arrays, strict=False)
    return [Tensor._over(block, block._data + at, x.dtype.name, x.shape, block.device, False) for at, x in places]


def run_step(
    step: Callable[..., Any], traits: Traits, places: Sequence[Place], wanted: int, caches: Sequence[Any]
) -> tuple[Any, list[State]]:
    """The logits, which stay on their device, and each row's new state."""
    logits, *results = step(*on_device(step_arguments(traits, places, wanted), traits.device), *caches)
    states = list(map(np.asarray, results))
    return logits, [[state[row : row + 1] for state in states] for row in range(len(places))]


def first_state(traits: Traits) -> State:
    return [np.zeros((1, *shape), dtype) for shape, dtype in traits.states]
