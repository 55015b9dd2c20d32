"""Symbolic integers in one canonical form: a sum of products of atoms.

A constant is a plain `int` and a lone atom is itself, so a `Sum` always has real structure. Nodes are interned and
terms are sorted, so `==` is structural. Whether two different forms are equal in value is a question for `prove`.
A divisor is assumed not to be zero; where it is, generated code gives 0 rather than trapping.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, TypeAlias, TypeVar, cast

from supple.conditions import BUILDING, called_by_user
from supple.nodes import Interned, lazy

Function = TypeVar("Function", bound=Callable[..., object])

_KEY = attrgetter("key")
_forgetters: list[Callable[[], None]] = []


def remembered(function: Function) -> Function:
    """Keeps recent results until `forget_results`: schedules make the same few offsets over and over."""
    cached = lru_cache(maxsize=1 << 14)(function)
    _forgetters.append(cached.cache_clear)
    return cast(Function, cached)


def forget_results() -> None:
    for forget in _forgetters:
        forget()


def _order(sign: str) -> Callable[[Sym, object], bool]:
    return lambda self, other: prove.settle(self, sign, other)


class Sym(Interned):
    """A symbolic integer that is not a constant."""

    @property
    def operands(self) -> tuple[Dim, ...]:
        raise NotImplementedError

    @lazy
    def symbols(self) -> frozenset[Symbol]:
        """The variables that its value depends on."""
        return frozenset().union(*map(symbols, self.operands))

    @lazy
    def reach(self) -> frozenset[Symbol]:
        """Its variables, and those of their bounds."""
        return frozenset().union(*(x.reach for x in self.operands if isinstance(x, Sym)))

    @lazy
    def depth(self) -> int:
        """Greater than the depth of everything that it is defined or bounded by."""
        return 1 + max((x.depth for x in self.operands if isinstance(x, Sym)), default=0)

    @lazy
    def nesting(self) -> int:
        """The depth of its operations on indices. A size counts as one symbol, however it is computed."""
        if isinstance(self, Symbol) or all(symbol.stop is None for symbol in self.symbols):
            return 1
        return 1 + max(x.nesting for x in self.operands if isinstance(x, Sym))

    @lazy
    def samples(self) -> Samples:
        """Its values at a few points of its variables' ranges. A claim that fails at one has no proof to search for."""
        return self._samples()

    def _samples(self) -> Samples:
        raise NotImplementedError

    @lazy
    def key(self) -> str:
        """Orders terms the same way in every run."""
        return repr(self)

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other) if isinstance(other, Dim) else NotImplemented

    def __sub__(self, other: Dim) -> Dim:
        return _subtract(self, other) if isinstance(other, Dim) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other) if isinstance(other, Dim) else NotImplemented

    def __floordiv__(self, other: Dim) -> Dim:
        return simplify.floordiv(self, other) if isinstance(other, Dim) else NotImplemented

    def __mod__(self, other: Dim) -> Dim:
        return simplify.mod(self, other) if isinstance(other, Dim) else NotImplemented

    def __radd__(self, other: int) -> Dim:
        return self.__add__(other)

    def __rsub__(self, other: int) -> Dim:
        return _subtract(other, self) if isinstance(other, int) else NotImplemented

    def __rmul__(self, other: int) -> Dim:
        return self.__mul__(other)

    def __rfloordiv__(self, other: int) -> Dim:
        return simplify.floordiv(other, self) if isinstance(other, int) else NotImplemented

    def __rmod__(self, other: int) -> Dim:
        return simplify.mod(other, self) if isinstance(other, int) else NotImplemented

    def __neg__(self) -> Dim:
        return _multiply(self, -1)

    if not TYPE_CHECKING:  # these are for users: the compiler's own code compares nodes, and orders them by `prove`
        __lt__, __le__, __gt__, __ge__ = _order("<"), _order("<="), _order(">"), _order(">=")
        __hash__ = Interned.__hash__

        def __eq__(self, other: object) -> bool:
            return prove.settle(self, "==", other) if BUILDING.get() and called_by_user() else NotImplemented

        def __bool__(self) -> bool:
            return not (BUILDING.get() and called_by_user() and prove.settle(self, "==", 0))

    def __repr__(self) -> str:
        return show(self)


Dim: TypeAlias = int | Sym
Monomial: TypeAlias = tuple[Sym, ...]
Samples: TypeAlias = tuple[int | None, ...]  # None where a range is empty, or a divisor is zero

# For each sample: how far above its start a size lies, and whether a bounded variable is at its last value.
_POINTS = ((1, False), (1009, False), (1009, True))


def samples_of(x: Dim) -> Samples:
    return x.samples if isinstance(x, Sym) else (x,) * len(_POINTS)


@dataclass(frozen=True, eq=False, repr=False)
class Symbol(Sym):
    """A variable in `range(start, stop)`; `None` is no bound. The default describes a size.

    A loop index carries its loop's range, which is what lets `(i * n + j) // n` become `i` as it is built.
    """

    name: str
    start: Dim | None = 0
    stop: Dim | None = None

    @property
    def operands(self) -> tuple[Dim, ...]:
        return tuple(bound for bound in (self.start, self.stop) if bound is not None)

    @property
    def extent(self) -> Dim:
        assert self.start is not None and self.stop is not None, f"{self.name} is not a loop index"
        return self.stop - self.start

    @property
    def symbols(self) -> frozenset[Symbol]:  # not cached, since that would be a reference cycle
        return frozenset((self,))

    @property
    def reach(self) -> frozenset[Symbol]:
        return self.symbols.union(*(x.reach for x in self.operands if isinstance(x, Sym)))

    @lazy
    def key(self) -> str:
        return f"{self.name} {self.start} {self.stop}"

    def _samples(self) -> Samples:
        if self.stop is None:
            starts = zip(samples_of(-2 if self.start is None else self.start), _POINTS, strict=True)
            return tuple([None if start is None else start + size for start, (size, _) in starts])
        first = self.stop - 1 if self.start is None else self.start
        ranges = zip(samples_of(first), samples_of(self.stop), _POINTS, strict=True)
        return tuple([None if a is None or b is None or a >= b else b - 1 if last else a for a, b, (_, last) in ranges])


@dataclass(frozen=True, eq=False, repr=False)
class Binary(Sym):
    """An atom of two operands. Build these with `//`, `%`, `minimum` and `maximum`, which simplify."""

    left: Dim
    right: Dim

    @property
    def operands(self) -> tuple[Dim, ...]:
        return self.left, self.right

    @staticmethod
    def _value(a: int, b: int) -> int | None:
        raise NotImplementedError

    def _samples(self) -> Samples:
        pairs = zip(samples_of(self.left), samples_of(self.right), strict=True)
        return tuple([None if a is None or b is None else self._value(a, b) for a, b in pairs])


class FloorDiv(Binary):
    _value = staticmethod(lambda a, b: a // b if b else None)


class Mod(Binary):
    _value = staticmethod(lambda a, b: a % b if b else None)


class Min(Binary):
    _value = staticmethod(lambda a, b: min(a, b))


class Max(Binary):
    _value = staticmethod(lambda a, b: max(a, b))


@dataclass(frozen=True, eq=False, repr=False)
class Sum(Sym):
    """Products of atoms, each with its coefficient. The constant, whose product is empty, comes last."""

    terms: tuple[tuple[Monomial, int], ...]

    @lazy
    def atoms(self) -> tuple[Sym, ...]:
        return tuple({atom: None for monomial, _ in self.terms for atom in monomial})

    @property
    def operands(self) -> tuple[Dim, ...]:
        return self.atoms

    def _samples(self) -> Samples:
        return tuple(map(self._sample, range(len(_POINTS))))

    def _sample(self, point: int) -> int | None:
        result = 0
        for monomial, term in self.terms:
            for atom in monomial:
                if (factor := atom.samples[point]) is None:
                    return None
                term *= factor
            result += term
        return result


def terms(x: Dim) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(x, Sum):
        return x.terms
    if isinstance(x, Sym):
        return (((x,), 1),)
    return (((), int(x)),) if x else ()


def from_terms(items: Iterable[tuple[Monomial, int]]) -> Dim:
    merged: dict[Monomial, int] = {}
    for monomial, coefficient in items:
        merged[monomial] = merged.get(monomial, 0) + coefficient
    constant = merged.pop((), 0)
    kept = [term for term in merged.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=_term_key)
    elif not kept:
        return constant
    elif not constant and kept[0][1] == len(kept[0][0]) == 1:
        return kept[0][0][0]
    return Sum((*kept, ((), constant)) if constant else tuple(kept))


def _term_key(term: tuple[Monomial, int]) -> tuple[str, ...]:
    return tuple(map(_KEY, term[0]))


def atoms(x: Dim) -> tuple[Sym, ...]:
    """The factors of its terms, each once."""
    return x.atoms if isinstance(x, Sum) else (x,) if isinstance(x, Sym) else ()


def symbols(x: Dim) -> frozenset[Symbol]:
    return x.symbols if isinstance(x, Sym) else frozenset()


def symbols_of(dims: Iterable[Dim]) -> list[Symbol]:
    """The variables of several expressions, in a fixed order."""
    return sorted(frozenset().union(*map(symbols, dims)), key=_KEY)


def total(dims: Iterable[Dim]) -> Dim:
    return from_terms(term for x in dims for term in terms(x))


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for x in dims:
        result = result * x
    return result


@remembered
def _add(a: Dim, b: Dim) -> Dim:
    return from_terms(terms(a) + terms(b))


@remembered
def _subtract(a: Dim, b: Dim) -> Dim:
    return from_terms((*terms(a), *[(monomial, -coefficient) for monomial, coefficient in terms(b)]))


@remembered
def _multiply(a: Dim, b: Dim) -> Dim:
    return from_terms(
        (tuple(sorted(left + right, key=_KEY)) if left and right else left or right, c * d)
        for left, c in terms(a)
        for right, d in terms(b)
    )


@remembered
def linear_in(x: Dim, atom: Sym) -> tuple[Dim, Dim]:
    """Splits `x` into `slope * atom + rest`. Either part may still hold `atom`, in a power or inside another atom."""
    slope, rest = [], []
    for monomial, coefficient in terms(x):
        if atom in monomial:
            at = monomial.index(atom)
            slope.append((monomial[:at] + monomial[at + 1 :], coefficient))
        else:
            rest.append((monomial, coefficient))
    return from_terms(slope), from_terms(rest)


def stride_in(x: Dim, symbol: Symbol) -> Dim | None:
    """How much `x` grows with each step of `symbol`, or None if that is not steady."""
    slope, rest = linear_in(x, symbol)
    return None if symbol in symbols(slope) or symbol in symbols(rest) else slope


def show(x: Dim, names: Mapping[Symbol, str] | None = None, prefix: str = "") -> str:
    """Python text for `x`. `names` renames variables, and `prefix` goes before `min` and `max`."""

    def text(y: Dim, bare: bool = True) -> str:
        match y:
            case int():
                return str(y)
            case Symbol():
                return names.get(y, y.name) if names else y.name
            case Min(a, b) | Max(a, b):
                return f"{prefix}{type(y).__name__.lower()}({text(a)}, {text(b)})"
            case FloorDiv(a, b) | Mod(a, b):
                whole = f"{text(a, False)} {'//' if isinstance(y, FloorDiv) else '%'} {text(b, False)}"
            case _:
                whole = ""
                for monomial, coefficient in terms(y):
                    factors = [text(atom, False) for atom in monomial]
                    factors += [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)
                    sign = (" - " if whole else "-") if coefficient < 0 else (" + " if whole else "")
                    whole += sign + " * ".join(factors)
        return whole if bare else f"({whole})"

    return text(x)


# Division simplifies by proving bounds, and proofs are made of the nodes above.
from supple.arith import prove, simplify  # noqa: E402
