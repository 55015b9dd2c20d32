"""What a storage format for weights is. Plain tensors hold one, so the rest of the compiler knows nothing of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from supple.arith import Dim
from supple.kernel.evaluate import Array
from supple.kernel.expr import Expr
from supple.kernel.tensor import Tensor

_SCALE_SLACK = 1.05  # by which rounding to float16 may coarsen a scale


class Format(Protocol):
    name: str  # the value of `quantize=`

    def encode(self, matrix: Array) -> Sequence[Array] | None:
        """The parts that hold a finite float32 matrix of `[outputs, inputs]`, or None to leave it as it is."""

    def decode(self, parts: Sequence[Tensor], output: Dim, position: Dim) -> Expr:
        """One element, in float32. This is the format's definition on every target.

        Products read it in place if it is an operand in the sense of `kernel.operands`. They pack each part as it is,
        and apply a factor that a group of inputs shares once for the group.
        """


def stored_scales(exact: Array) -> Array:
    """In float16 if that holds them well. They round away from 0, which keeps a group's largest weight in range."""
    with np.errstate(over="ignore"):
        scales = exact.astype(np.float16)
    scales = np.where(np.abs(scales) < np.abs(exact), np.nextafter(scales, np.copysign(np.inf, scales)), scales)
    return scales if (np.abs(scales) <= np.abs(exact) * _SCALE_SLACK).all() else exact


def in_steps(groups: Array, scales: Array) -> Array:
    """How many times each group's scale each of its weights is."""
    steps: Array = groups / np.where(scales == 0, 1, scales)[..., None]
    return steps
