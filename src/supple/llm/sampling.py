"""Chooses the next token from logits, as part of the compiled program.

The candidates are sorted, so both the nucleus and the draw are counts of the running sums below a threshold. The sums
are float64, where the long tail of a vocabulary is not rounded away. The second threshold never exceeds the first, so
no rounding can select a token outside the nucleus.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral, Real

from supple import ops
from supple.arith import Dim
from supple.errors import SuppleTypeError, SuppleValueError
from supple.ir.expr import Expr


@dataclass(frozen=True)
class Sampling:
    """The options of a call, in range."""

    temperature: float
    top_k: int  # 0 keeps every token
    top_p: float
    seed: int | None

    @staticmethod
    def of(temperature: object = 1, top_k: object = None, top_p: object = 1, seed: object = None) -> Sampling:
        options = Sampling(
            _real("temperature", temperature),
            0 if top_k is None else count("top_k", top_k),
            _real("top_p", top_p),
            None if seed is None else count("seed", seed),
        )
        if not 0 < options.temperature < math.inf:
            raise SuppleValueError(f"temperature must be positive and finite, not {temperature}")
        if not 0 < options.top_p <= 1:
            raise SuppleValueError(f"top_p must be above 0 and at most 1, not {top_p}")
        return options


def _real(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise SuppleTypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def count(name: str, value: object, least: int = 0) -> int:
    """An option that is a whole number."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise SuppleTypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < least:
        raise SuppleValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def draw(logits: Expr, temperature: Expr, top_k: Dim, top_p: Expr, uniform: Expr) -> Expr:
    """A token for each row of `logits`, which is the one that `uniform`, of shape `[rows, 1]`, falls on.

    It is -1 if the row holds NaN or +inf, or only -inf. NaN sorts first, so in each case the total is NaN.
    """
    best = ops.topk(logits, top_k, dtype="int64")
    values, tokens = ops.astype(best[0], "float64"), best[1]
    sums = ops.cumsum(ops.exp((values - ops.narrow(values, 1, 0, 1)) / temperature), 1)

    def first_reaching(threshold: Expr) -> Expr:
        return ops.sum(ops.astype(sums < threshold, "int64"), 1, True)

    total = ops.narrow(sums, 1, top_k - 1, 1)
    last = first_reaching(top_p * total)
    chosen = first_reaching(uniform * ops.gather_elements(sums, last, 1))
    return ops.where(ops.isnan(total), -1, ops.gather_elements(tokens, chosen, 1))
