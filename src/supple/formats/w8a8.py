"""8-bit weights with a scale for each output, for integer products.

A CPU with AVX2 alone multiplies bytes fastest by adding them up in 16 bits, eight terms at a time. So an output's scale
is the smallest at which no such sum can overflow, whatever the activations are. The weights are the same on every CPU.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from supple.arith import Dim
from supple.formats.base import IntegerFormat, balanced, in_steps, sums_fit
from supple.kernel.evaluate import Array
from supple.kernel.expr import Expr
from supple.kernel.tensor import Tensor
from supple.kernel.vector_math.dots import LONGEST_RUN, MOST_IN_A_HALF, half_sums

_RUN = 4 * LONGEST_RUN  # weights
_FEWEST_INPUTS = 32  # with fewer, rounding the activations takes longer than the product


class W8A8(IntegerFormat):
    name = "w8a8"
    multiple = _RUN

    def takes(self, inputs: int) -> bool:
        return inputs >= _FEWEST_INPUTS and sums_fit(inputs, 127 if inputs % _RUN else 2 * MOST_IN_A_HALF // _RUN)

    def round(self, rows: Array, taps: int) -> tuple[Sequence[Array], Array, Array]:
        in_runs = rows.shape[1] % _RUN == 0
        sizes = half_sums(rows, LONGEST_RUN) if in_runs else np.abs(rows)
        scales = sizes.reshape(len(rows), -1).max(1) / 127
        steps = in_steps(rows, scales)
        integers = balanced(steps, taps)
        if in_runs:
            # Rounding adds under 8 to a sum. Where that passes the limit, rounding towards 0 does not.
            runs = integers.reshape(-1, _RUN)
            near = np.flatnonzero(sizes > (MOST_IN_A_HALF - 8) * scales[:, None, None]) // 2
            over = near[(half_sums(runs[near], LONGEST_RUN) > MOST_IN_A_HALF).any((1, 2))]
            runs[over] = np.trunc(steps.reshape(-1, _RUN)[over])
        np.clip(integers, -127, 127, out=integers)
        return [integers.astype(np.int8)], integers, scales

    def integer(self, parts: Sequence[Tensor], output: Dim, position: Dim) -> Expr:
        return parts[0][output, position]
