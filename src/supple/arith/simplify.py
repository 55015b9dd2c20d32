"""The constructors that simplify (division, remainder, minimum, maximum), and the rewrites built on them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from supple.arith.expr import (
    Binary,
    Dim,
    FloorDiv,
    Max,
    Min,
    Mod,
    Monomial,
    Sym,
    Symbol,
    atoms,
    from_terms,
    linear_in,
    product,
    remembered,
    terms,
)
from supple.arith.prove import prove_le, prove_within
from supple.errors import SuppleZeroDivisionError


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def _split(x: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Finds `x == quotient * divisor + rest`, with the evident multiples of `divisor` in the quotient."""
    lead, scale = max(terms(divisor), key=lambda term: len(term[0]))
    found = []
    for monomial, coefficient in terms(x):
        cofactor = _without(monomial, lead)
        if cofactor is not None and (coefficient % scale == 0 or not monomial):
            found.append((cofactor, coefficient // scale))
    quotient = from_terms(found)
    rest = x - quotient * divisor
    return (quotient, rest) if len(terms(rest)) < len(terms(x)) or isinstance(divisor, int) else (0, x)


def _common_factor(x: Dim, divisor: Dim) -> tuple[Dim, Dim, Dim, Dim] | None:
    """Finds `x == factor * high + low` with `0 <= low < factor`, for a `factor` of a positive `divisor`.

    Gives `factor`, `divisor // factor`, `high` and `low`.
    """
    if len(terms(divisor)) != 1 or not prove_le(0, divisor):
        return None
    ((lead, scale),) = terms(divisor)
    for monomial, coefficient in sorted(terms(x), key=lambda term: (-len(term[0]), -abs(term[1]))):
        shared = tuple(atom for atom in dict.fromkeys(lead) if atom in monomial)
        factor = from_terms([(shared, math.gcd(scale, coefficient))])
        if monomial and factor not in (1, divisor):
            high, low = _split(x, factor)
            if high != 0 and prove_within(low, factor):
                return factor, _split(divisor, factor)[0], high, low
    return None


def _exact_quotient(x: Dim, divisor: Dim) -> Dim | None:
    quotient, rest = _split(x, divisor)
    return quotient if rest == 0 and prove_le(0, divisor) and prove_le(0, quotient) else None


@remembered
def floordiv(x: Dim, divisor: Dim) -> Dim:
    if divisor == 0:
        raise SuppleZeroDivisionError(f"{x} is divided by zero")
    if isinstance(divisor, int) and divisor < 0:
        return floordiv(-x, -divisor)
    quotient, rest = _split(x, divisor)
    if rest == 0 or prove_within(rest, divisor):
        return quotient
    if found := _common_factor(rest, divisor):
        return quotient + floordiv(found[2], found[1])
    match rest:
        case FloorDiv(inner, first) if prove_le(0, first) and prove_le(0, divisor):
            return quotient + floordiv(inner, first * divisor)
        case Mod(inner, period) if (count := _exact_quotient(period, divisor)) is not None:
            return quotient + mod(floordiv(inner, divisor), count)
    return quotient + FloorDiv(rest, divisor)


@remembered
def mod(x: Dim, divisor: Dim) -> Dim:
    if divisor == 0:
        raise SuppleZeroDivisionError(f"{x} is divided by zero")
    if isinstance(divisor, int) and divisor < 0:
        return -mod(-x, -divisor)
    rest = _split(x, divisor)[1]
    if rest == 0 or prove_within(rest, divisor):
        return rest
    if found := _common_factor(rest, divisor):
        factor, count, high, low = found
        return factor * mod(high, count) + low
    if isinstance(rest, Mod) and _exact_quotient(rest.right, divisor) is not None:
        return mod(rest.left, divisor)
    return Mod(rest, divisor)


def ceildiv(x: Dim, divisor: Dim) -> Dim:
    return floordiv(x + divisor - 1, divisor)


def round_up(x: Dim, multiple: int) -> Dim:
    return ceildiv(x, multiple) * multiple


def _ordered(a: Dim, b: Dim) -> list[Dim]:
    return sorted((a, b), key=lambda x: (isinstance(x, int), repr(x)))


def minimum(a: Dim, b: Dim) -> Dim:
    return a if prove_le(a, b) else b if prove_le(b, a) else Min(*_ordered(a, b))


def maximum(a: Dim, b: Dim) -> Dim:
    return b if prove_le(a, b) else a if prove_le(b, a) else Max(*_ordered(a, b))


_REBUILD: dict[type, Callable[[Dim, Dim], Dim]] = {
    # A divisor becomes zero only in code that an empty loop keeps from running.
    FloorDiv: lambda a, b: 0 if b == 0 else floordiv(a, b),
    Mod: lambda a, b: 0 if b == 0 else mod(a, b),
    Min: minimum,
    Max: maximum,
}


def substitute(x: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """Replaces variables, all at once. A variable whose bounds change becomes the variable with the new bounds."""
    if isinstance(x, int):
        return x
    if isinstance(x, Symbol):
        if x in values:
            return values[x]
        if not isinstance(x.start, Sym) and not isinstance(x.stop, Sym):
            return x
        return Symbol(x.name, *(None if bound is None else substitute(bound, values) for bound in (x.start, x.stop)))
    if x.reach.isdisjoint(values):
        return x
    if isinstance(x, Binary):
        return _REBUILD[type(x)](substitute(x.left, values), substitute(x.right, values))
    return _with_atoms(x, tuple([substitute(atom, values) for atom in atoms(x)]))


@remembered
def _with_atoms(x: Dim, replacements: tuple[Dim, ...]) -> Dim:
    new = dict(zip(atoms(x), replacements, strict=True))
    return from_terms(
        [
            (factors, scale * coefficient)
            for monomial, coefficient in terms(x)
            for factors, scale in terms(
                new[monomial[0]] if len(monomial) == 1 else product(map(new.__getitem__, monomial))
            )
        ]
    )


def evaluate(
    x: Dim, values: Mapping[Symbol, Any], least: Callable[[Any, Any], Any] = min, most: Callable[[Any, Any], Any] = max
) -> Any:
    """The value of `x`. Given NumPy's `minimum` and `maximum`, it works on arrays too."""
    rules = {FloorDiv: operator.floordiv, Mod: operator.mod, Min: least, Max: most}

    def value(y: Dim) -> Any:
        if isinstance(y, Symbol):
            return values[y]
        if isinstance(y, Binary):
            return rules[type(y)](value(y.left), value(y.right))
        return sum(math.prod(map(value, monomial)) * coefficient for monomial, coefficient in terms(y))

    return value(x)


@remembered
def _recombine(x: Dim) -> Dim:
    """Turns `(y // n) * n + y % n` back into `y`, by spelling remainders out wherever that cancels divisions."""

    def spelled_out(y: Dim, remainders: Sequence[Mod]) -> Dim:
        for atom in remainders:
            slope, rest = linear_in(y, atom)
            y = slope * (atom.left - floordiv(atom.left, atom.right) * atom.right) + rest
        return y

    def divisions(y: Dim) -> int:
        return sum(isinstance(atom, FloorDiv | Mod) for atom in atoms(y))

    while remainders := [atom for atom in atoms(x) if isinstance(atom, Mod)]:
        trials = [spelled_out(x, [atom]) for atom in remainders] + [spelled_out(x, remainders)]
        best = min(trials, key=divisions)
        if divisions(best) >= divisions(x):
            break
        x = best
    return x


def ravel(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """The row-major offset of `index`."""
    offset: Dim = 0
    for position, size in zip(index, shape, strict=True):
        offset = _recombine(offset * size + position)
    return offset


def unravel(offset: Dim, shape: Sequence[Dim]) -> tuple[Dim, ...]:
    """The index at a row-major `offset`, which lies inside `shape`."""
    if not shape or 0 in shape:
        return (0,) * len(shape)
    index: list[Dim] = [0] * len(shape)
    outermost = next((axis for axis, size in enumerate(shape) if size != 1), len(shape))
    for axis in reversed(range(outermost, len(shape))):
        index[axis] = offset if axis == outermost else mod(offset, shape[axis])
        offset = floordiv(offset, shape[axis])
    return tuple(index)
