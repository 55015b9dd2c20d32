"""Checks a caller's tokens, and drops those that the mask hides, wherever they stand."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from supple.errors import SuppleIndexError, SuppleTypeError, SuppleValueError
from supple.llm.program import Tokens


@dataclass(frozen=True)
class Kind:
    """How the caller passed its prompts, and so wants its results."""

    is_torch: bool
    is_batch: bool

    def array(self, values: NDArray[Any]) -> Any:
        return sys.modules["torch"].from_numpy(values) if self.is_torch else values

    def rows(self, rows: NDArray[Any]) -> Any:
        return self.array(rows if self.is_batch or len(rows) > 1 else rows[0])


@dataclass(frozen=True)
class TokenRows:
    given: Tokens  # [batch, length]
    mask: NDArray[np.bool_]
    kind: Kind

    @staticmethod
    def of(name: str, tokens: object, attention_mask: object, vocabulary: int) -> TokenRows:
        given = _array(tokens, name)
        if given.ndim not in (1, 2):
            raise SuppleValueError(f"{name} must be [length] or [batch, length], not {list(given.shape)}")
        if given.size == 0:
            raise SuppleValueError("the prompt is empty")
        if given.dtype.kind not in "iu":
            raise SuppleTypeError(f"{name} must be integers, not {given.dtype}")
        rows, mask = np.atleast_2d(given), np.atleast_2d(_mask(attention_mask, given.shape))
        lengths, seen = mask.sum(1), rows[mask]
        if not lengths.all():
            raise SuppleValueError(f"the prompt in row {lengths.argmin()} is empty: attention_mask hides all of it")
        if (outside := seen[(seen < 0) | (seen >= vocabulary)]).size:
            raise SuppleIndexError(f"the token {outside[0]} is outside the vocabulary of {vocabulary}")
        return TokenRows(rows.astype(np.int64), mask, Kind(_is_torch(tokens), given.ndim == 2))

    @property
    def rows(self) -> list[Tokens]:
        return [row[mask] for row, mask in zip(self.given, self.mask, strict=True)]


def feature_rows(features: object, shape: Sequence[int]) -> tuple[list[NDArray[Any]], Kind]:
    """The inputs of an encoder that takes no tokens."""
    given = _array(features, "input_features")
    if given.dtype.kind != "f" or given.ndim - len(shape) > 1 or given.shape[-len(shape) :] != tuple(shape):
        raise SuppleValueError(
            f"input_features must be floats of the shape {list(shape)}, or a batch of those, as the model's processor "
            f"gives them, not {given.dtype} of {list(given.shape)}"
        )
    if given.size == 0:
        raise SuppleValueError("the batch is empty")
    rows = np.array(given, np.float32, order="C").reshape(-1, *shape)
    return list(rows), Kind(_is_torch(features), given.ndim > len(shape))


def _is_torch(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _array(value: Any, name: str) -> NDArray[Any]:
    try:
        if _is_torch(value):
            value = (value.float() if value.is_floating_point() else value).detach().cpu()
        array = np.asarray(value)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise SuppleTypeError(f"{name} must be an array of numbers, with rows of one length: {error}") from None
    if array.dtype.kind not in "biuf":
        raise SuppleTypeError(f"{name} must be an array of numbers, as a tokenizer gives, not a {type(value).__name__}")
    return array


def _mask(attention_mask: object, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    mask = np.ones(shape) if attention_mask is None else _array(attention_mask, "attention_mask")
    if mask.shape != shape:
        raise SuppleValueError(f"attention_mask is {list(mask.shape)}, but input_ids is {list(shape)}")
    if not ((mask == 0) | (mask == 1)).all():
        raise SuppleValueError("attention_mask must hold only 0 and 1")
    return mask.astype(np.bool_)
