"""The meaning of the operations on 32-bit words that hold several narrow numbers, lowest bits first.

"word2" and "word4" make a word. A dot operation takes two words and a sum, and adds the products of their numbers to
it. Its words have the dtype of its sum, as bits. Schedules use them where a CPU has the instruction, and anywhere else
they are spelled out by this module.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from supple import dtypes
from supple.kernel.expr import Expr
from supple.kernel.scalar import apply, cast, multiply_add, reinterpret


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


DOTS = {
    "dot_u8s8": Dot("uint8", "int8", "int32"),
    "dot_s8s8": Dot("int8", "int8", "int32"),
    "dot_s16": Dot("int16", "int16", "int32"),
    "dot_bf16": Dot("bfloat16", "bfloat16", "float32"),
}


def word(parts: Sequence[Expr]) -> Expr:
    return apply(f"word{len(parts)}", *parts)


def spelled_word(*parts: Expr) -> Expr:
    bits = 32 // len(parts)
    shifted = (cast(reinterpret(x, f"uint{bits}"), "int32") << at * bits for at, x in enumerate(parts))
    return reduce(Expr.__or__, shifted)
