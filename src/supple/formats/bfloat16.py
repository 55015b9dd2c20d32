"""Weights in bfloat16, rounded to the nearest. Sums stay in float32."""

from __future__ import annotations

from collections.abc import Sequence

from supple import dtypes
from supple.arith import Dim
from supple.formats.base import Format
from supple.kernel.evaluate import Array
from supple.kernel.expr import Expr
from supple.kernel.scalar import cast
from supple.kernel.tensor import Tensor


class BFloat16(Format):
    name = activations = "bfloat16"

    def encode(self, matrix: Array) -> Sequence[Array] | None:
        return [matrix.astype(dtypes.to_numpy("bfloat16"))]

    def decode(self, parts: Sequence[Tensor], output: Dim, position: Dim) -> Expr:
        return cast(parts[0][output, position], "float32")
