"""Proofs of inequalities. A proof that fails says nothing: the claim may still be true.

To show `x >= 0`, the deepest atom of `x` is replaced by whichever of its bounds makes `x` smallest, until a constant is
left. Going deepest first keeps relations such as `i < n` in play until `n` itself goes.
"""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real

from supple.arith.expr import (
    Binary,
    Dim,
    FloorDiv,
    Max,
    Min,
    Mod,
    Sym,
    Symbol,
    atoms,
    linear_in,
    remembered,
    samples_of,
    symbols,
)
from supple.errors import SuppleTypeError
from supple.nodes import post_order

_STEPS = 200  # Minima and maxima branch, so a proof is cut off rather than allowed exponential time.


class _Proof:
    def __init__(self) -> None:
        self.steps = _STEPS

    def non_negative(self, x: Dim) -> bool:
        if isinstance(x, int):
            return x >= 0
        self.steps -= 1
        if self.steps < 0 or min(filter(None, x.samples), default=0) < 0:
            return False
        factors = atoms(x)
        for remainder in factors:
            # Bounding `a % b` and `a // b` one by one would lose that they add up to `a`.
            if isinstance(remainder, Mod) and (quotient := FloorDiv(remainder.left, remainder.right)) in factors:
                slope, rest = linear_in(x, remainder)
                if self.non_negative(slope * (remainder.left - quotient * remainder.right) + rest):
                    return True
        atom = max(factors, key=lambda atom: atom.depth)
        slope, rest = linear_in(x, atom)
        if self.non_negative(slope):
            return self._from_below(atom, slope, rest)
        return self.non_negative(-slope) and self._from_above(atom, slope, rest)

    def _from_below(self, atom: Sym, slope: Dim, rest: Dim) -> bool:
        holds = self.non_negative
        match atom:
            case Symbol(_, start, _):
                return start is not None and holds(slope * start + rest)
            case Min(a, b):
                return holds(slope * a + rest) and holds(slope * b + rest)
            case Max(a, b):
                return holds(slope * a + rest) or holds(slope * b + rest)
            case Mod(_, divisor):
                return holds(divisor) and holds(rest)
            case FloorDiv(a, divisor) if holds(divisor):
                # Scaled by the divisor. An integer above -1 is at least 0, hence the final `divisor - 1`.
                return (holds(a) and holds(rest)) or holds(slope * (a - divisor + 1) + rest * divisor + divisor - 1)
        return False

    def _from_above(self, atom: Sym, slope: Dim, rest: Dim) -> bool:
        holds = self.non_negative
        match atom:
            case Symbol(_, start, Max(limit, floor)) if floor == start:  # it has a value, so its range is not empty
                return holds(slope * (limit - 1) + rest)
            case Symbol(_, _, stop):
                return stop is not None and holds(slope * (stop - 1) + rest)
            case Min(a, b):
                return holds(slope * a + rest) or holds(slope * b + rest)
            case Max(a, b):
                return holds(slope * a + rest) and holds(slope * b + rest)
            case Mod(a, divisor) if holds(divisor):
                return holds(slope * (divisor - 1) + rest) or (holds(a) and holds(slope * a + rest))
            case FloorDiv(a, divisor) if holds(divisor):
                return holds(slope * a + rest * divisor + divisor - 1) or (holds(a) and holds(slope * a + rest))
        return False


@remembered
def _exceeds(a: Dim, b: Dim, margin: int) -> bool:
    for high, low in zip(samples_of(a), samples_of(b), strict=True):
        if high is not None and low is not None and high - low < margin:
            return False
    return _Proof().non_negative(a - b - margin)


def prove_le(a: Dim, b: Dim) -> bool:
    return a <= b if isinstance(a, int) and isinstance(b, int) else _exceeds(b, a, 0)


def prove_lt(a: Dim, b: Dim) -> bool:
    return a < b if isinstance(a, int) and isinstance(b, int) else _exceeds(b, a, 1)


def prove_eq(a: Dim, b: Dim) -> bool:
    return a == b or (prove_le(a, b) and prove_le(b, a))


def prove_ne(a: Dim, b: Dim) -> bool:
    return prove_lt(a, b) or prove_lt(b, a)


def settle(size: Sym, sign: str, other: object) -> bool:
    """A comparison in a user's Python code, which has an answer only if that is the same for all sizes."""
    if not isinstance(other, Sym | Real):
        return NotImplemented  # type: ignore[no-any-return]
    if isinstance(other, Sym | Integral):
        bound = other if isinstance(other, Sym) else int(other)
        low, high = (bound, size) if sign[0] == ">" else (size, bound)
        holds, fails = {"==": (prove_eq, prove_ne), "<=": (prove_le, prove_lt), "<": (prove_lt, prove_le)}[
            sign.replace(">", "<")
        ]
        if (proved := holds(low, high)) or fails(high, low):
            return proved
    raise SuppleTypeError(
        f"whether {size} {sign} {other} is not known until the program runs: write T.min and T.max for `min` and "
        f'`max`, T.EQ, T.LT and so on in an element rule, and compare R.full((), {size}, "int64") in a graph'
    )


def prove_within(x: Dim, size: Dim) -> bool:
    """Whether `0 <= x < size`."""
    return prove_le(0, x) and prove_lt(x, size)


def prove_given(x: Dim, facts: Sequence[Dim], depth: int = 2) -> bool:
    """Whether `x >= 0` wherever every fact is `>= 0`, using at most `depth` of them.

    A fact is used by taking off the multiple of it that cancels one of its atoms, as in Fourier-Motzkin elimination.
    """
    if prove_le(0, x):
        return True
    for at, fact in enumerate(facts if depth else ()):
        if symbols(fact).isdisjoint(x.reach if isinstance(x, Sym) else ()):
            continue
        multiples: list[Dim] = [1]
        for atom in atoms(fact):
            if (sign := linear_in(fact, atom)[0]) in (1, -1):
                multiples.append(linear_in(x, atom)[0] * sign)
        others = (*facts[:at], *facts[at + 1 :])
        usable = (multiple for multiple in dict.fromkeys(multiples) if multiple != 0 and prove_le(0, multiple))
        if any(prove_given(x - multiple * fact, others, depth - 1) for multiple in usable):
            return True
    return False


def doubtful_divisions(x: Dim) -> list[FloorDiv | Mod]:
    """The divisions in `x` whose divisors may be zero, innermost first."""

    def inside(atom: Sym) -> tuple[Sym, ...]:
        return (*atoms(atom.left), *atoms(atom.right)) if isinstance(atom, Binary) else ()

    parts = post_order(atoms(x), inside)
    return [part for part in parts if isinstance(part, FloorDiv | Mod) and not prove_ne(part.right, 0)]
