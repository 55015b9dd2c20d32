"""What `quantize=` means for a language model, whose activations have a few channels far larger than the rest.

One scale for a row of those would leave the other channels a few bits. So both operands of an integer product are
first rotated, which spreads each channel over a block and leaves the product as it was. Weights then have no outliers
either, so one scale for each output serves as well as one for each small group.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from supple.formats import format_named
from supple.formats.base import Chooser, Format, IntegerFormat, in_steps, sums_fit
from supple.formats.w4a8 import W4A8
from supple.formats.w8a8 import W8A8
from supple.kernel.evaluate import Array

_SMALLEST_BLOCK = 64


class RotatedW8(W8A8):
    """Its weights use the whole byte."""

    multiple, is_rotated, is_full_range = _SMALLEST_BLOCK, True, True

    def takes(self, inputs: int) -> bool:
        return inputs % self.multiple == 0 and sums_fit(inputs, 127)

    def round(self, rows: Array, taps: int) -> tuple[Sequence[Array], Array, Array]:
        scales = np.abs(rows).max(1) / 127
        integers = np.rint(in_steps(rows, scales)).clip(-127, 127)
        return [integers.astype(np.int8)], integers, scales


class RotatedW4(W4A8):
    multiple, is_rotated = _SMALLEST_BLOCK, True

    def takes(self, inputs: int) -> bool:
        return inputs % self.multiple == 0 and super().takes(inputs)


def for_generation(quantize: str, mean_size: int, vocabulary: int) -> Chooser:
    """Under four bits, the output projection and the small matrices keep eight.

    Each matrix adds about as much error as another, so the small ones remove the most for their bytes.
    """
    named = format_named(quantize)
    usual = {"w8a8": RotatedW8(), "w4a8": RotatedW4()}.get(quantize, named)
    finer = {"w4a8": RotatedW8(), "int4": format_named("int8")}.get(quantize, usual)

    def choose(matrix: Array) -> Format | None:
        outputs, inputs = matrix.shape[-2:]
        return finer if outputs == vocabulary or 2 * outputs * inputs < mean_size else usual

    return choose


def cache_dtype(quantize: str | None) -> str:
    """Keys and values are rounded too where other activations are."""
    return "float16" if isinstance(format_named(quantize), IntegerFormat) else "float32"
