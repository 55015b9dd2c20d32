"""Weights that come rounded already, in groups with a scale and perhaps an offset, as those of a GGUF file do.

The numbers stay exactly as they are, in about as many bits, and only their order changes to suit vectors.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from supple.arith import Dim
from supple.formats.base import Format
from supple.kernel.evaluate import Array
from supple.kernel.expr import Expr
from supple.kernel.scalar import as_expr, cast
from supple.kernel.tensor import Tensor

_PER_WORD = 8


@dataclass(frozen=True, eq=False)
class Blocks(Format):
    """One matrix: `codes` times the product of `scales`, plus that of `offsets`. With offsets, codes are unsigned.

    All have a row for each output. An element of a scale or an offset serves a run of inputs.
    """

    name: str
    bits: int
    codes: Array
    scales: Sequence[Array]
    offsets: Sequence[Array] = ()

    def encode(self, matrix: Array) -> Sequence[Array] | None:
        if self.bits == 8:
            return self.codes, *self.scales
        codes = self.codes.view(np.uint8).reshape(len(self.codes), -1, _PER_WORD)

        def words(fields: Array, bits: int, dtype: str) -> Array:
            shifted = fields.astype(np.uint32) << np.arange(0, _PER_WORD * bits, bits, dtype=np.uint32)
            joined: Array = shifted.sum(-1, dtype=np.uint32).astype(dtype)
            return joined

        high = self.bits - 4
        rest = [words(codes >> 4 & (1 << high) - 1, high, f"uint{_PER_WORD * high}")] if high else []
        return words(codes & 15, 4, "int32"), *rest, *self.scales, *self.offsets

    def decode(self, parts: Sequence[Tensor], output: Dim, position: Dim) -> Expr:
        inputs, first = self.codes.shape[1], len(parts) - len(self.scales) - len(self.offsets)

        def product(factors: Sequence[Tensor]) -> Expr:
            values = [cast(x[output, position // (inputs // x.shape[1])], "float32") for x in factors]
            return values[0] * values[1] if values[1:] else values[0]

        code = parts[0][output, position] if self.bits == 8 else self._code(parts, output, position)
        scaled = cast(code, "float32") * product(parts[first : first + len(self.scales)])
        return scaled + product(parts[-len(self.offsets) :]) if self.offsets else scaled

    def _code(self, parts: Sequence[Tensor], output: Dim, position: Dim) -> Expr:
        def field(part: Tensor, bits: int, is_signed: bool) -> Expr:
            word, within = cast(part[output, position // _PER_WORD], "int32"), position % _PER_WORD
            if is_signed:
                return (word << as_expr(32 - bits - within * bits, "int32")) >> 32 - bits
            return (word >> as_expr(within * bits, "int32")) & (1 << bits) - 1

        if self.bits == 4:
            return field(parts[0], 4, not self.offsets)
        return field(parts[0], 4, False) | field(parts[1], self.bits - 4, not self.offsets) << 4
