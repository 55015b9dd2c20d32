"""4-bit weights from -8 to 7, eight to a word, with a scale for each group of 32 inputs.

A group's scale is not simply its largest weight over 8: clipping that one a little often serves the others better.
So a few scales are tried, each is refitted by least squares to the codes that it gives, and the best one stays.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from supple.arith import Dim
from supple.formats.base import Format, by_rows, extremes, in_steps, stored_scales
from supple.kernel.evaluate import Array
from supple.kernel.expr import Expr
from supple.kernel.scalar import as_expr, cast
from supple.kernel.tensor import Tensor

_GROUP = 32
_PER_WORD = 8
_EXTREME_CODES = (-8.0, -7.0, -7.5, -8.5, -9.0, 7.0)  # that a group's largest weight is tried at


def _codes(steps: Array) -> Array:
    return np.rint(steps, out=steps).clip(-8, 7, out=steps)


def _best_scales(groups: Array) -> Array:
    extreme = extremes(groups)
    relative = in_steps(groups, extreme)
    best, gain = np.zeros((2, len(groups)), np.float32)
    for code in _EXTREME_CODES:
        codes = _codes(relative * np.float32(code))
        fit, weight = np.einsum("ij,ij->i", codes, relative), np.einsum("ij,ij->i", codes, codes).clip(1)
        own = fit * fit / weight  # by which the sum of the squares falls
        best, gain = np.where(own > gain, fit / weight, best), np.maximum(own, gain)
    scales: Array = best * extreme
    return scales


class Int4(Format):
    name = "int4"

    def encode(self, matrix: Array) -> Sequence[Array] | None:
        if matrix.shape[1] % _GROUP:
            return None
        groups = matrix.reshape(-1, _GROUP)
        scales = stored_scales(*by_rows(lambda some: [_best_scales(some)], groups))
        nibbles = _codes(in_steps(groups, scales)).astype(np.int8).view(np.uint8) & 15
        words = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view("<i4")
        return words.reshape(len(matrix), -1), scales.reshape(len(matrix), -1)

    def decode(self, parts: Sequence[Tensor], output: Dim, position: Dim) -> Expr:
        words, scales = parts
        code = (words[output, position // _PER_WORD] << as_expr(28 - position % _PER_WORD * 4, "int32")) >> 28
        return cast(code, "float32") * cast(scales[output, position // _GROUP], "float32")
