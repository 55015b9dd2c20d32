"""Hashes of 64-bit words, for random numbers and for finding keys in constant tables."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from supple import ops
from supple.ir.expr import Constant, Expr
from supple.ir.values import cast, dtype_of

# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
_STEP, _FIRST, _SECOND = (
    Constant.snapshot(x, "uint64") for x in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def hashed(seed: Expr, counter: Expr) -> Expr:
    """Output number `counter` of SplitMix64 from `seed`. Both are integers, and the result is uint64."""
    word = cast(seed, "uint64") + (cast(counter, "uint64") + 1) * _STEP
    for shift, factor in ((30, _FIRST), (27, _SECOND)):
        word = ops.bitwise_xor(word, ops.right_shift(word, shift)) * factor
    return ops.bitwise_xor(word, ops.right_shift(word, 31))


def places(keys: NDArray[Any], x: Expr) -> Expr:
    """Where each element of `x` is among `keys`, or else `len(keys)`. The last of equal keys counts. NaN is a key."""
    order = len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]
    numbers, nan = order[keys[order] == keys[order]], order[keys[order] != keys[order]]
    missing = ops.where(ops.isnan(x), ops.full((), int(nan[0]), "int64"), len(keys)) if len(nan) else len(keys)
    if not len(numbers):
        return ops.add(ops.zeros_like(x, "int64"), missing)
    rising, positions = Constant.snapshot(keys[numbers], dtype_of(x)), Constant.snapshot(numbers, "int64")
    nearest = ops.bucketize(x, rising)
    return ops.where(
        ops.equal(ops.take(rising, nearest, 0, "clip"), x), ops.take(positions, nearest, 0, "clip"), missing
    )
