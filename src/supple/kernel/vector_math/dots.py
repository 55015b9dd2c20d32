"""The meaning of the operations on 32-bit words that hold several narrow numbers, lowest bits first.

"word2" and "word4" make a word. A dot operation takes two words and a sum, and adds the products of their numbers to
it. Its words have the dtype of its sum, as bits. Schedules use them where a CPU has the instruction, and anywhere else
they are spelled out by this module.

"dot_halves" is for AVX2, which multiplies bytes only into 16 bits. Each half of its sum takes the two products in that
half of the words, saturating. It is exact for weights whose `half_sums` are at most `MOST_IN_A_HALF`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from supple import dtypes
from supple.kernel.expr import Apply, Cast, Expr
from supple.kernel.scalar import apply, cast, multiply_add, reinterpret

MOST_IN_A_HALF = 128  # which times 255 fits int16
SMALL_BYTES = "small int8"  # in place of a dtype, for weights that keep to that
LONGEST_RUN = 4  # words that one sum of halves takes


@dataclass(frozen=True)
class Dot:
    left: str
    right: str
    sums: str

    @property
    def depth(self) -> int:
        """The numbers in a word."""
        return 32 // dtypes.BITS[self.left]

    def __call__(self, left: Expr, right: Expr, total: Expr) -> Expr:
        for at in range(self.depth):
            total = multiply_add(self._number(left, self.left, at), self._number(right, self.right, at), total)
        return total

    def _number(self, word: Expr, dtype: str, at: int) -> Expr:
        bits, whole = dtypes.BITS[dtype], reinterpret(word, "int32")
        if dtype == "bfloat16":
            return reinterpret(whole & -(1 << 16) if at else whole << 16, "float32")
        return cast(cast(whole >> at * bits, dtype), self.sums)


class HalfDot(Dot):
    def __call__(self, left: Expr, right: Expr, total: Expr) -> Expr:
        def half(at: int) -> Expr:
            a, b = (self._number(left, self.left, x) * self._number(right, self.right, x) for x in (at, at + 1))
            return cast((total >> 8 * at) + apply("min", apply("max", a + b, -(1 << 15)), (1 << 15) - 1), "int16")

        return spelled_word(half(0), half(2))


def half_sums(weights: NDArray[Any], run: int) -> NDArray[np.float32]:
    """For each row, each `run` of words in it and each half: the larger of the sums of its weights of either sign."""
    in_half = np.eye(2, dtype=np.float32)[np.arange(4 * run) // 2 % 2]
    runs = weights.astype(np.float32, copy=False).reshape(-1, 4 * run)
    doubled: NDArray[np.float32] = np.abs(runs) @ in_half + np.abs(runs @ in_half)
    return doubled.reshape(len(weights), weights.shape[1] // (4 * run), 2) * np.float32(0.5)


DOTS = {
    "dot_u8s8": Dot("uint8", "int8", "int32"),
    "dot_s8s8": Dot("int8", "int8", "int32"),
    "dot_halves": HalfDot("uint8", "int8", "int32"),
    "dot_s16": Dot("int16", "int16", "int32"),
    "dot_bf16": Dot("bfloat16", "bfloat16", "float32"),
}


def word(parts: Sequence[Expr]) -> Expr:
    """Numbers that were just taken out of a word, in order, give that word back."""
    match parts[0]:
        case Cast(Apply("shift_right", (whole, _)), dtype, False) if whole.dtype == "int32":
            if all(part == cast(whole >> at * 32 // len(parts), dtype) for at, part in enumerate(parts)):
                return whole
    return apply(f"word{len(parts)}", *parts)


def spelled_word(*parts: Expr) -> Expr:
    bits = 32 // len(parts)
    shifted = (cast(reinterpret(x, f"uint{bits}"), "int32") << at * bits for at, x in enumerate(parts))
    return reduce(Expr.__or__, shifted)
