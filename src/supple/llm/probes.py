"""Finds out, by running a compiled model on a few tokens, which shortcuts give what a row gives alone and whole.

A cache, and a batch of padded rows, both assume things of a model's positions and masks that `transformers` does not
promise. So each is tried once, and is used only as far as it is seen to change no logit.
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from supple.errors import SuppleError, UnsupportedError
from supple.llm.program import Program
from supple.llm.prompts import Tokens
from supple.llm.session import Session

Logits = NDArray[np.float32]

# As shares of the largest logit; the order of sums moves one by about 1e-6. Failing the first costs only speed.
_SAME, _NOT_WRONG = 1e-4, 1e-3
_CUTS = (3, 4)  # a prompt, one token, and a continuation of several


def examined(program: Program, row: Tokens, pad: int | None) -> Program:
    """`program` with what it can be trusted to do. `row` is `[1, length]`, and does not hold the token `pad`."""
    row = row[:, : program.capacity]
    whole = _logits(program, [row])
    if not _agree(_logits(program, _pieces(row)), whole, _NOT_WRONG):
        raise UnsupportedError(
            "its logits change when tokens come one after another: its attention is not causal, or its positions or "
            "masks do not follow its cache"
        )
    program = replace(program, reach=_reach(program, row[:, :1]))
    if pad is not None:
        program = _with_pad_token(program, np.where(np.arange(row.shape[1]) == 1, pad, row), pad)
    return replace(program, takes_padding=_takes_padding(program, row[:, : program.reach - 1], whole))


def _reach(program: Program, token: Tokens) -> int:
    """How long a row can be. A table of positions that starts above 0 ends sooner than the configuration says."""

    def is_beyond(past: int) -> bool:
        return _far_logits(program, token, 0, past) is None

    if not is_beyond(program.capacity - 1):
        return program.capacity
    return bisect_left(range(program.capacity), True, key=is_beyond)


def _with_pad_token(program: Program, row: Tokens, pad: int) -> Program:
    """Some models give the pad token no position, but do count it once it is in the cache."""
    whole = _logits(program, [row])
    if _agree(_logits(program, _pieces(row)), whole, _SAME):
        return program
    program = replace(program, uncached_token=pad)
    if not _agree(_logits(program, _pieces(row)), whole, _NOT_WRONG):
        raise UnsupportedError("its cache changes the logits that follow its pad token")
    return program


def _takes_padding(program: Program, row: Tokens, whole: Logits) -> bool:
    """Whether a row is the same behind the most padding that fits, where anything that counts padding shows most."""
    length = row.shape[1]
    padding = program.reach - length
    computed = min(padding, 2)
    padded = _far_logits(program, np.pad(row, ((0, 0), (computed, 0))), padding, padding - computed)
    return padded is not None and _agree(padded[:, computed:], whole[:, :length], _SAME)


def _pieces(row: Tokens) -> list[Tokens]:
    cuts = _CUTS if row.shape[1] > _CUTS[-1] else range(1, row.shape[1])
    return np.split(row, cuts, 1)


def _logits(program: Program, pieces: list[Tokens]) -> Logits:
    session, function = Session(program, 1), program.executable["logits"]
    return np.concatenate([session.step(function, piece, piece.shape[1]) for piece in pieces], 1)


def _far_logits(program: Program, tokens: Tokens, padding: int, past: int) -> Logits | None:
    """The logits after `past` positions of zeros, which take no memory, or None if the model cannot go that far."""
    caches = [np.zeros((1, *shape), dtype) for shape, dtype in program.caches]
    try:
        return np.asarray(
            program.executable["logits"](tokens, np.array([padding]), past, np.arange(tokens.shape[1]), *caches)
        )
    except SuppleError:
        return None


def _agree(actual: Logits, expected: Logits, tolerance: float) -> bool:
    # A model may forbid tokens with a huge negative logit, which says nothing of the size of the others.
    scale = np.abs(expected, where=np.abs(expected) < 1e4, out=np.zeros_like(expected)).max(initial=0)
    return bool(np.allclose(actual, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True))
