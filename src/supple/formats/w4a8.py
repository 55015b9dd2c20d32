"""4-bit weights for integer products, on two levels of scales.

A weight is a code from -8 to 7, times a whole number from 1 to 8 for its group of 32 inputs, times a scale for its
output. The first product fits a byte, so the sum needs no scaling on the way, and four weights are decoded at once in
the bytes of a word. Each group takes the multiple that gives it the least error, and the scale is then fitted by least
squares.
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
_LARGEST_MULTIPLE = 8  # so that two weights never pass 128, and AVX2's sum of two products never saturates
_EXTREME_CODE = -8  # that an output's largest weight is given, whatever its sign
_EACH_BYTE = 0x01010101


class W4A8(IntegerFormat):
    name = "w4a8"
    multiple = _GROUP

    def takes(self, inputs: int) -> bool:
        return inputs % _GROUP == 0 and sums_fit(inputs, 8 * _LARGEST_MULTIPLE)

    def round(self, rows: Array, taps: int) -> tuple[Sequence[Array], Array, Array]:
        scales = extremes(rows) / np.float32(_EXTREME_CODE * _LARGEST_MULTIPLE)
        groups = in_steps(rows, scales).reshape(len(rows), -1, _GROUP)

        def codes_at(multiples: Array) -> Array:
            codes: Array = np.rint(groups / multiples[..., None]).clip(-8, 7)
            return codes

        def error_at(multiples: Array) -> Array:
            misses = codes_at(multiples) * multiples[..., None] - groups
            squares: Array = np.einsum("ijk,ijk->ij", misses, misses)
            return squares

        unclipped = np.ceil(np.maximum(groups.max(-1) / 7, groups.min(-1) / -8))
        larger, smaller = (np.clip(unclipped - less, 1, _LARGEST_MULTIPLE) for less in (0, 1))
        multiples = np.where(error_at(smaller) < error_at(larger), smaller, larger)
        codes = codes_at(multiples)
        # The low halves of a word's bytes hold four weights, and the high halves the next four.
        nibbles = (codes + 8).astype(np.uint8).reshape(len(rows), -1, 2, 4)
        words = (nibbles[:, :, 0] | nibbles[:, :, 1] << 4).view("<i4")[..., 0]
        integers = codes * multiples[..., None]
        fit, weight = (np.einsum("ijk,ijk->i", integers, other) for other in (groups, integers))
        return [words, multiples.astype(np.uint8)], integers.reshape(rows.shape), scales * (fit / weight.clip(1))

    def integer(self, parts: Sequence[Tensor], output: Dim, position: Dim) -> Expr:
        words, multiples = parts[:2]
        codes = (words[output, position // 8] >> as_expr(position // 4 % 2 * 4, "int32")) & 15 * _EACH_BYTE
        multiple = cast(multiples[output, position // _GROUP], "int32")
        # Each byte is 128 too large until the end, so that none borrows from the next.
        four = (codes * multiple + (128 - 8 * multiple) * _EACH_BYTE) ^ 128 * _EACH_BYTE
        return cast(four >> as_expr(position % 4 * 8, "int32"), "int8")
