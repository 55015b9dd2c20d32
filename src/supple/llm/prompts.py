"""Checks a caller's tokens, and brings them into the one form that the compiled model takes.

Tokens that the mask hides are dropped wherever they stand, and each row is padded on the left, so that one number
describes its padding. For a model that padding would change, only rows of one length run together. Either way a row
continues as it would on its own.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from supple.errors import SuppleIndexError, SuppleTypeError, SuppleValueError

Tokens = NDArray[np.int64]


@dataclass(frozen=True)
class Group:
    """Prompts that run as one batch."""

    rows: Tokens  # which of the caller's they are
    tokens: Tokens  # [rows, length]
    padding: Tokens  # [rows]


@dataclass(frozen=True)
class Prompts:
    given: Tokens  # as the caller passed them, with one axis or two
    is_torch: bool
    mask: NDArray[np.bool_]  # [batch, given length]
    tokens: Tokens  # [batch, length]
    padding: Tokens  # [batch]

    @staticmethod
    def of(input_ids: object, attention_mask: object, vocabulary: int) -> Prompts:
        given = _array(input_ids, "input_ids")
        if given.ndim not in (1, 2):
            raise SuppleValueError(f"input_ids must be [length] or [batch, length], not {list(given.shape)}")
        if given.size == 0:
            raise SuppleValueError("the prompt is empty")
        if given.dtype.kind not in "iu":
            raise SuppleTypeError(f"input_ids must be integers, not {given.dtype}")
        rows, mask = np.atleast_2d(given), np.atleast_2d(_mask(attention_mask, given.shape))
        lengths, seen = mask.sum(1), rows[mask]
        if not lengths.all():
            raise SuppleValueError(f"the prompt in row {lengths.argmin()} is empty: attention_mask hides all of it")
        if (outside := seen[(seen < 0) | (seen >= vocabulary)]).size:
            raise SuppleIndexError(f"the token {outside[0]} is outside the vocabulary of {vocabulary}")
        tokens, padding = np.zeros((len(rows), lengths.max()), np.int64), lengths.max() - lengths
        tokens[np.arange(lengths.max()) >= padding[:, None]] = seen
        return Prompts(given.astype(np.int64), isinstance(input_ids, torch.Tensor), mask, tokens, padding)

    @property
    def length(self) -> int:
        return int(self.tokens.shape[1])

    def groups(self, padded: bool) -> list[Group]:
        """All rows together if they may be `padded`, and otherwise those of each length."""
        if padded:
            return [Group(np.arange(len(self.tokens)), self.tokens, self.padding)]
        alike = {int(padding): np.flatnonzero(self.padding == padding) for padding in np.unique(self.padding)}
        return [Group(rows, self.tokens[rows, padding:], np.zeros_like(rows)) for padding, rows in alike.items()]

    def in_given_places(self, groups: list[Group], values: list[NDArray[np.float32]]) -> NDArray[np.float32]:
        """Moves what belongs to each token of each group to where the caller had it. Hidden places get zeros."""
        if self.mask.all():
            return values[0]
        placed = np.zeros((*self.mask.shape, *values[0].shape[2:]), values[0].dtype)
        for group, rows in zip(groups, values, strict=True):
            for at, padding, row in zip(group.rows, group.padding, rows, strict=True):
                placed[at, self.mask[at]] = row[padding:]
        return placed

    def in_given_kind(self, rows: NDArray[Any]) -> Any:
        """A result with a row for each prompt, as the kind of array that the caller passed."""
        result = rows if self.given.ndim == 2 else rows[0]
        return torch.from_numpy(result) if self.is_torch else result


def _array(value: object, name: str) -> NDArray[Any]:
    try:
        array = np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise SuppleTypeError(f"{name} must be an array of integers, with rows of one length: {error}") from None
    if array.dtype.kind not in "biuf":
        raise SuppleTypeError(
            f"{name} must be an array of integers, as a tokenizer gives, not a {type(value).__name__}"
        )
    return array


def _mask(attention_mask: object, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    mask = np.ones(shape) if attention_mask is None else _array(attention_mask, "attention_mask")
    if mask.shape != shape:
        raise SuppleValueError(f"attention_mask is {list(mask.shape)}, but input_ids is {list(shape)}")
    if not np.isin(mask, (0, 1)).all():
        raise SuppleValueError("attention_mask must hold only 0 and 1")
    return mask.astype(np.bool_)
