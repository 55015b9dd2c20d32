"""What a storage format for weights is. Plain tensors hold one, so the rest of the compiler knows nothing of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from supple.arith import Dim
from supple.kernel.evaluate import Array
from supple.kernel.expr import Expr
from supple.kernel.scalar import cast
from supple.kernel.tensor import Tensor

_SCALE_SLACK = 1.05  # by which rounding to float16 may coarsen a scale
_WEIGHTS_AT_ONCE = 1 << 16  # which stay in a cache from one step of an encoder to the next
_LARGEST_ACTIVATION = 255


class Format(ABC):
    name: str  # the value of `quantize=`
    activations: str | None = None  # a float type that the other operand is rounded to, if the target is faster in it

    @abstractmethod
    def encode(self, matrix: Array) -> Sequence[Array] | None:
        """The parts that hold a finite float32 matrix of `[outputs, inputs]`, or None to leave it as it is."""

    @abstractmethod
    def decode(self, parts: Sequence[Tensor], output: Dim, position: Dim) -> Expr:
        """One element, in float32. This is the format's definition on every target.

        Products read it in place if it is an operand in the sense of `kernel.operands`. They pack each part as it is,
        and apply a factor that a group of inputs shares once for the group.
        """


class IntegerFormat(Format):
    """Weights that are int8 integers times a scale for each output. The other operand is rounded to 8 bits at run time.

    The last two parts are those scales, and the sum of each output's integers.
    """

    multiple: int = 1  # of which a run of terms should be. Zeros are added to make it so.
    is_rotated = False  # whether both operands of a matrix product go through `nn.spread` first
    is_full_range = False  # whether its weights may be too large for AVX2's sums of 16 bits

    @abstractmethod
    def round(self, rows: Array, taps: int) -> tuple[Sequence[Array], Array, Array]:
        """For some rows of a matrix: the parts that hold their integers, those integers as floats, and their scales."""

    @abstractmethod
    def integer(self, parts: Sequence[Tensor], output: Dim, position: Dim) -> Expr:
        """One element before it is scaled, in int8."""

    @abstractmethod
    def takes(self, inputs: int) -> bool:
        """Whether it can hold a matrix with rows of this length."""

    def encode(self, matrix: Array, taps: int = 1) -> Sequence[Array] | None:
        """A convolution's row holds the weights of all channels for each of its `taps` in turn."""
        if not self.takes(matrix.shape[1]):
            return None

        def with_sums(rows: Array) -> list[Array]:
            parts, integers, scales = self.round(rows, taps)
            return [*parts, scales, integers.sum(1)]

        *parts, sums = by_rows(with_sums, matrix)
        return *parts, sums.astype(np.int32)

    def decode(self, parts: Sequence[Tensor], output: Dim, position: Dim) -> Expr:
        return cast(self.integer(parts, output, position), "float32") * parts[-2][output]


Chooser: TypeAlias = Callable[[Array], Format | None]
"""Gives the format for a matrix of `[outputs, inputs]`, or for a stack of them."""


def sums_fit(inputs: int, largest_mean: int) -> bool:
    """Whether no sum overflows int32, given a bound on the mean of the weights of one sign."""
    return inputs * largest_mean * _LARGEST_ACTIVATION < 1 << 31


def balanced(steps: Array, taps: int) -> Array:
    """Whole numbers near `steps`, whose errors sum to about 0 over each window, or over a row that has no windows.

    Inputs have much in common: a mean, after ReLU or GELU, and most of their value, within a window. Errors that cancel
    do not pass that on. The weights that are nearest a half are the ones to go the other way.
    """
    errors = (nearest := np.rint(steps)) - steps
    if taps == 1:  # a shift by the mean error moves as many as it takes, with no sorting
        shifted: Array = np.rint(steps - errors.mean(1, keepdims=True))
        return shifted
    errors = errors.reshape(len(steps), taps, -1)
    excess = np.rint(errors.sum(1, keepdims=True))
    leaning = errors * (sign := np.sign(excess))
    staying = np.take_along_axis(np.sort(leaning, 1), -1 - np.abs(excess).astype(np.intp), 1)
    moved: Array = nearest - (sign * (leaning > staying)).reshape(steps.shape)
    return moved


def by_rows(encode: Callable[[Array], Sequence[Array]], matrix: Array) -> list[Array]:
    """Joins what `encode` gives for a few rows at a time."""
    step = max(_WEIGHTS_AT_ONCE // matrix.shape[1], 1)
    pieces = [encode(matrix[at : at + step]) for at in range(0, len(matrix), step)]
    return [np.concatenate(parts) for parts in zip(*pieces, strict=True)]


def stored_scales(exact: Array) -> Array:
    """In float16 if that holds them well. They round away from 0, which keeps a group's largest weight in range."""
    with np.errstate(over="ignore"):
        scales = exact.astype(np.float16)
    scales = np.where(np.abs(scales) < np.abs(exact), np.nextafter(scales, np.copysign(np.inf, scales)), scales)
    return scales if (np.abs(scales) <= np.abs(exact) * _SCALE_SLACK).all() else exact


def extremes(groups: Array) -> Array:
    """Each group's largest weight, with its sign."""
    low, high = groups.min(-1), groups.max(-1)
    largest: Array = np.where(-low > high, low, high)
    return largest


def in_steps(groups: Array, scales: Array) -> Array:
    """How many times each group's scale each of its weights is."""
    steps: Array = groups / np.where(scales == 0, 1, scales)[..., None]
    return steps
