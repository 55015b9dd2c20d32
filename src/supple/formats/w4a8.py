"""4-bit weights for integer products, on two levels of scales.

A weight is a code from -8 to 7, times a whole number from -8 to 8 for its group of 32 inputs, times a scale for its
output. The first product fits a byte, so the sum needs no scaling on the way. Each group takes the multiple that gives
it the least error, and the scale is then fitted by least squares.

Four weights are decoded at once, by one multiplication of their word. A byte that comes out negative borrows 1 from the
next. That is part of the format: the next code is chosen with it in mind, so it adds no error.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from supple.arith import Dim
from supple.formats.base import IntegerFormat, extremes, in_steps, sums_fit
from supple.kernel.evaluate import Array
from supple.kernel.expr import Expr
from supple.kernel.scalar import as_expr, cast
from supple.kernel.tensor import Tensor

_GROUP = 32
_LARGEST = 64  # so that two weights never pass 128, and AVX2's sum of two products never saturates
_LARGEST_MULTIPLE = _LARGEST // 8
_EACH_BYTE = 0x01010101


class W4A8(IntegerFormat):
    name = "w4a8"
    multiple = _GROUP

    def takes(self, inputs: int) -> bool:
        return inputs % _GROUP == 0 and sums_fit(inputs, _LARGEST)

    def round(self, rows: Array, taps: int) -> tuple[Sequence[Array], Array, Array]:
        scales = extremes(rows) / np.float32(_LARGEST)  # which makes the largest weight positive, so it borrows nothing
        groups = in_steps(rows, scales).reshape(len(rows), -1, _GROUP)
        multiples = _best_multiples(groups)
        codes, integers = _in_words(groups.reshape(*multiples.shape, -1, 4), multiples[..., None])
        # The low halves of a word's bytes hold four weights, and the high halves the next four.
        nibbles = (codes + 8).astype(np.uint8).reshape(len(rows), -1, 2, 4)
        words = (nibbles[:, :, 0] | nibbles[:, :, 1] << 4).view("<i4")[..., 0]
        integers = integers.reshape(rows.shape)
        fit, weight = (np.einsum("ij,ij->i", integers, other) for other in (groups.reshape(rows.shape), integers))
        return [words, multiples.astype(np.int8)], integers, scales * (fit / weight.clip(1))

    def integer(self, parts: Sequence[Tensor], output: Dim, position: Dim) -> Expr:
        words, multiples = parts[:2]
        codes = (words[output, position // 8] >> as_expr(position // 4 % 2 * 4, "int32")) & 15 * _EACH_BYTE
        four = (codes - 8 * _EACH_BYTE) * cast(multiples[output, position // _GROUP], "int32")
        return cast(four >> as_expr(position % 4 * 8, "int32"), "int8")


def _best_multiples(groups: Array) -> Array:
    """A group's largest weight gets the code -8, or is clipped a little."""

    def error_at(multiples: Array) -> Array:
        misses = np.rint(groups / multiples[..., None]).clip(-8, 7) * multiples[..., None] - groups
        squares: Array = np.einsum("ijk,ijk->ij", misses, misses)
        return squares

    exact = extremes(groups) / np.float32(-8)
    larger, smaller = (
        np.copysign((np.ceil(np.abs(exact)) - less).clip(1, _LARGEST_MULTIPLE), exact) for less in (0, 1)
    )
    best: Array = np.where(error_at(smaller) < error_at(larger), smaller, larger)
    return best


def _in_words(steps: Array, multiples: Array) -> tuple[Array, Array]:
    """The codes for the four weights along the last axis, and the bytes that they decode to."""
    codes, integers, borrowed = np.empty_like(steps), np.empty_like(steps), np.zeros(steps.shape[:-1], steps.dtype)
    for at in range(4):
        code = np.rint((steps[..., at] + borrowed) / multiples).clip(-8, 7)
        codes[..., at] = code = code + (code * multiples - borrowed < -_LARGEST)
        integers[..., at] = code * multiples - borrowed
        borrowed = (integers[..., at] < 0).astype(steps.dtype)
    return codes, integers
