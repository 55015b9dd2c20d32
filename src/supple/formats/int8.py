"""8-bit weights, with a scale for each group of 32 inputs.

Rounding is symmetric and to the nearest, so a weight moves by about 1/254 of the largest in its group at most.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from supple.arith import Dim
from supple.formats.base import Format, in_steps, stored_scales
from supple.kernel.evaluate import Array
from supple.kernel.expr import Expr
from supple.kernel.scalar import cast
from supple.kernel.tensor import Tensor

_GROUP = 32
_LARGEST = 127


class Int8(Format):
    name = "int8"

    def encode(self, matrix: Array) -> Sequence[Array] | None:
        if matrix.shape[1] % _GROUP:
            return None
        groups = matrix.reshape(len(matrix), -1, _GROUP)
        scales = stored_scales(np.abs(groups).max(-1) / _LARGEST)
        steps = in_steps(groups, scales)
        return np.rint(steps, out=steps).clip(-_LARGEST, _LARGEST).astype(np.int8).reshape(matrix.shape), scales

    def decode(self, parts: Sequence[Tensor], output: Dim, position: Dim) -> Expr:
        codes, scales = parts
        return cast(codes[output, position], "float32") * cast(scales[output, position // _GROUP], "float32")
