"""A cache of keys and values, and the tokens that they belong to. One call uses it at a time.

`length` never counts a position whose keys may be stale: it drops before a step overwrites them, and rises only once
the step has returned. So a session is valid however a call ends.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from supple.llm.program import Program
from supple.llm.prompts import Group, Tokens
from supple.runtime.tensor import empty

CHUNK = 512
"""The most positions in one step, which bounds the workspace of a long prompt."""


class Session:
    def __init__(self, program: Program, batch: int) -> None:
        self.batch, self.length, self._uncached = batch, 0, program.uncached_token
        self._caches = [empty((batch, *shape), dtype, "cpu") for shape, dtype in program.caches]
        self._tokens, self._padding = np.zeros((batch, program.capacity), np.int64), np.zeros(batch, np.int64)

    def rewind(self, prompts: Group) -> Tokens:
        """Keeps the positions that `prompts` start with, and gives the rest: at least the last, for its logits."""
        shared = min(self.length, prompts.tokens.shape[1] - 1) if np.array_equal(self._padding, prompts.padding) else 0
        agrees = (self._tokens[:, :shared] == prompts.tokens[:, :shared]).all(0)
        self.length = shared if agrees.all() else int(agrees.argmin())
        self._padding = prompts.padding
        return prompts.tokens[:, self.length :]

    def step(self, function: Callable[..., Any], tokens: Tokens, wanted: int = 1) -> NDArray[Any]:
        """Appends `tokens` by a function of the program, which sees the logits of the last `wanted` of them."""
        if self._uncached is not None and (found := (self._tokens[:, : self.length] == self._uncached).any(0)).any():
            self.length = int(found.argmax())
            tokens = np.concatenate([self._tokens[:, self.length : len(found)], tokens], 1)
        start, count = self.length, tokens.shape[1]
        positions = np.arange(count - wanted, count)
        result: NDArray[Any] = function(np.ascontiguousarray(tokens), self._padding, start, positions, *self._caches)
        self._tokens[:, start : start + count] = tokens
        self.length = start + count
        return result


def chunks(tokens: Tokens) -> list[Tokens]:
    return [tokens[:, start : start + CHUNK] for start in range(0, tokens.shape[1], CHUNK)]
