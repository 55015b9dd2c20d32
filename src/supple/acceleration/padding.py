"""Leaves out the padding of a batch of texts. Rows of about one length run together, cut to the longest of them.

That is right for a model whose results do not depend on the padding, which is tried once in PyTorch for each side. The
same trial shows which axes of the results follow the length. Results at padded positions are zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from supple.acceleration.method import Tensors

_CALL = 16  # tokens that take as long as a call does without any, since it reads all weights
_TRIED, _ADDED = 5, 4  # tokens, and padding
_SAME = 1e-4
# These describe the text. Any other tensor beside that may be a second text, which only happens to be as long.
_COMPANIONS = ("attention_mask", "position_ids", "token_type_ids")


@dataclass(frozen=True)
class Padding:
    mask: int  # which of the arguments. All have its rows and its length.
    sides: tuple[str, ...]  # on which padding changes nothing
    axes: Sequence[Sequence[int]]  # of each result, that follow the length

    @staticmethod
    def of(plain: Callable[[Tensors], Any], examples: Tensors, names: Sequence[str]) -> Padding | None:
        if "attention_mask" not in names or examples[mask := names.index("attention_mask")].ndim != 2:
            return None
        if len(set(names)) < len(names) or len(set(names).difference(_COMPANIONS)) > 1:
            return None
        if any(x.shape[:2] != examples[mask].shape for x in examples) or not examples[mask].any():
            return None
        row = examples[mask].nonzero()[0, 0]
        places = np.resize(examples[mask][row].nonzero()[:, 0].numpy(), _TRIED)
        bare = [x[row, places][None] for x in examples]
        try:
            expected = pytree.tree_leaves(plain(bare))
            padded = {side: pytree.tree_leaves(plain(_padded(bare, mask, side))) for side in ("right", "left")}
        except Exception:  # a model fails in any way at lengths that it was not written for
            return None
        if not all(isinstance(x, torch.Tensor) and x.shape[:1] == (1,) for x in expected):
            return None
        pairs = list(zip(expected, padded["right"], strict=True))
        axes = [
            [at for at in range(1, a.ndim) if (a.shape[at], b.shape[at]) == (_TRIED, _TRIED + _ADDED)] for a, b in pairs
        ]
        cuts = {"right": slice(_TRIED), "left": slice(_ADDED, None)}
        sides = [
            side for side, cut in cuts.items() if all(map(_agrees, expected, padded[side], axes, [cut] * len(axes)))
        ]
        return Padding(mask, tuple(sides), axes) if sides else None

    def run(self, executable: Callable[..., Any], tensors: Tensors) -> Any:
        mask = tensors[self.mask].numpy(force=True) if tensors[self.mask].dtype != torch.bfloat16 else None
        if mask is None or mask.all() or any(x.shape[:2] != mask.shape for x in tensors) or not mask.any(1).all():
            return executable(*tensors)
        rows, length = mask.shape
        starts = (mask != 0).argmax(1) * ("left" in self.sides)
        stops = length - (mask[:, ::-1] != 0).argmax(1) * ("right" in self.sides)
        results: list[torch.Tensor] = []
        for group in _groups(stops - starts):
            cut = slice(int(starts[group].min()), int(stops[group].max()))
            parts, structure = pytree.tree_flatten(executable(*(x[group, cut] for x in tensors)))
            results = results or [
                part.new_zeros([rows, *(length if at in axes else part.shape[at] for at in range(1, part.ndim))])
                for part, axes in zip(parts, self.axes, strict=True)
            ]
            for result, part, axes in zip(results, parts, self.axes, strict=True):
                if not axes:
                    result[group] = part
                for at, row in enumerate(group if axes else ()):
                    own = slice(starts[row] - cut.start, stops[row] - cut.start)
                    _cut(result, axes, slice(starts[row], stops[row]))[row] = _cut(part, axes, own)[at]
        return pytree.tree_unflatten(results, structure)


def _padded(tensors: Tensors, mask: int, side: str) -> Tensors:
    """With real tokens under the mask, since zeros may count for nothing in a model that ignores it.

    As two rows, so that a result which has one all the same is seen not to have a batch.
    """

    def padded(at: int, x: torch.Tensor) -> torch.Tensor:
        parts = [x, torch.zeros_like(x[:, :_ADDED]) if at == mask else x[:, :_ADDED]]
        return torch.cat([torch.cat(parts if side == "right" else parts[::-1], 1)] * 2)

    return [padded(at, x) for at, x in enumerate(tensors)]


def _cut(x: torch.Tensor, axes: Sequence[int], cut: slice) -> torch.Tensor:
    return x[tuple(cut if axis in axes else slice(None) for axis in range(x.ndim))]


def _agrees(expected: torch.Tensor, padded: torch.Tensor, axes: Sequence[int], cut: slice) -> bool:
    found = _cut(padded, axes, cut)
    if found.shape != (2, *expected.shape[1:]):
        return False
    tolerance = max(_SAME, 8 * torch.finfo(expected.dtype).eps) if expected.is_floating_point() else 0
    return (
        bool((found - expected).abs().max() <= tolerance * expected.abs().max())
        if tolerance
        else bool((found == expected).all())
    )


def _groups(lengths: np.ndarray[Any, Any]) -> list[list[int]]:
    """The rows, in runs by length that take the fewest tokens in all, counting those that each call is worth."""
    order = np.argsort(lengths, kind="stable")
    ends = [0, *(np.flatnonzero(np.diff(lengths[order])) + 1).tolist(), len(order)]
    costs, firsts = np.zeros(len(ends)), [0]
    for at, end in enumerate(ends[1:], 1):
        choices = costs[:at] + (end - np.array(ends[:at])) * lengths[order[end - 1]] + _CALL
        costs[at] = choices.min()
        firsts.append(int(choices.argmin()))
    groups, at = [], len(ends) - 1
    while at:
        groups.append(order[ends[firsts[at]] : ends[at]].tolist())
        at = firsts[at]
    return groups
