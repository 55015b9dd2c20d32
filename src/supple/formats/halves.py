"""Weights in a half type, rounded to the nearest. Sums stay in float32."""

from __future__ import annotations

from collections.abc import Sequence

from supple import dtypes
from supple.arith import Dim
from supple.formats.base import Format
from supple.kernel.evaluate import Array
from supple.kernel.expr import Expr
from supple.kernel.scalar import cast
from supple.kernel.tensor import Tensor


class Halves(Format):
    def __init__(self, dtype: str, activations: str | None = None) -> None:
        self.name, self.activations = dtype, activations

    def encode(self, matrix: Array) -> Sequence[Array] | None:
        return [matrix.astype(dtypes.to_numpy(self.name))]

    def decode(self, parts: Sequence[Tensor], output: Dim, position: Dim) -> Expr:
        return cast(parts[0][output, position], "float32")
