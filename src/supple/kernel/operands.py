"""What a register tile may read: an array, perhaps looked up, decoded and scaled on the way.

Fusion and the schedules all ask this module, so an operand that one of them takes, the others take too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.arith.expr import remembered
from supple.kernel.axes import stride
from supple.kernel.expr import Apply, Cast, Checked, Expr, Index, Load, Reduce
from supple.kernel.scalar import UNARY_MATH
from supple.kernel.walk import loads, subexpressions, symbols_in
from supple.nodes import lazy, post_order

_MOST_STEPS = 20  # of decoding one element
_NO_DECODING = frozenset((*UNARY_MATH, "pow", "atan2", "sqrt"))


@dataclass(frozen=True)
class Operand:
    """The product of `factors`. The first is made from `codes`, which is the large array, and the others scale it."""

    codes: Load
    factors: tuple[Expr, ...]

    @lazy
    def value(self) -> Expr:
        return reduce(Expr.__mul__, self.factors)

    @lazy
    def symbols(self) -> frozenset[Symbol]:
        return symbols_in(*self.factors)

    @lazy
    def parts(self) -> list[Load]:
        """The codes, and then the other arrays that it reads, such as scales and zero points."""
        return list(dict.fromkeys([self.codes, *(x for x in _steps(*self.factors) if isinstance(x, Load))]))

    @lazy
    def lookups(self) -> list[Expr]:
        """The indices that depend on data, such as a page's or an expert's number. None moves with a last index."""
        return list(dict.fromkeys(x for part in self.parts for x in part.indices if not isinstance(x, Index)))

    @property
    def is_decoded(self) -> bool:
        """Whether it takes more than a cast to get its value from the codes."""
        return self.value not in (self.codes, Cast(self.codes, self.value.dtype))

    def stride(self, axis: Symbol) -> Dim | None:
        return stride(self.codes.buffer, self.codes.indices, axis)

    def split(self, axis: Symbol) -> tuple[Expr, Expr | None]:
        """The part that changes along `axis`, and a scale that does not, if there is one."""
        steady = [x for x in self.factors[1:] if axis not in symbols_in(x)]
        changing = [self.factors[0], *(x for x in self.factors[1:] if x not in steady)]
        return reduce(Expr.__mul__, changing), reduce(Expr.__mul__, steady) if steady else None

    @staticmethod
    def match(value: Expr) -> Operand | None:
        """`value` as an operand, if it is one."""
        factors = _factors(value)
        first = max(factors, key=_detail)
        factors.remove(first)
        return _operand(first, factors)


def in_memory_order(operand: Operand, axes: Sequence[Symbol]) -> list[Symbol]:
    """`axes`, from the one that moves `operand` furthest."""

    def reach(axis: Symbol) -> float:
        step = operand.stride(axis) or 0
        return max(step, 1) if isinstance(step, int) else math.inf

    return sorted(axes, key=reach, reverse=True)


def _steps(*values: Expr) -> list[Expr]:
    """The nodes of some values, less those that only compute indices."""
    return list(post_order(values, lambda node: () if isinstance(node, Load) else node.operands))


def _detail(value: Expr, summed: Sequence[Symbol] = ()) -> tuple[int, ...]:
    """How finely a value varies, above all along the `summed` axes. A group's scale sees only a quotient of an axis."""
    dims = (node.value for node in subexpressions(value) if isinstance(node, Index))
    parts = post_order(dims, lambda x: () if isinstance(x, int | Symbol | arith.FloorDiv) else x.operands)
    each_step = {x for x in parts if isinstance(x, Symbol) and x.stop is not None}
    sizes = (load.buffer.size for load in loads(value))
    largest = max((size for size in sizes if isinstance(size, int)), default=0)
    return len(each_step.intersection(summed)), len(symbols_in(value)), len(each_step), largest


def _factors(value: Expr) -> list[Expr]:
    found, pending = list[Expr](), [value]
    while pending and len(found) + len(pending) < _MOST_STEPS:
        node = pending.pop()
        if isinstance(node, Apply) and node.op == "mul":
            pending += node.args[::-1]
        else:
            found.append(node)
    return found + pending


def _operand(first: Expr, scales: Sequence[Expr]) -> Operand | None:
    codes = max((x for x in _steps(first) if isinstance(x, Load)), key=_detail, default=None)
    steps = _steps(first, *scales)
    if codes is None or sum(isinstance(x, Apply | Cast) for x in steps) > _MOST_STEPS:
        return None
    if any(isinstance(x, Reduce | Checked) or (isinstance(x, Apply) and x.op in _NO_DECODING) for x in steps):
        return None
    if codes.dtype in ("float32", "float64") and first not in (codes, Cast(codes, first.dtype)):
        return None  # arithmetic on full values, which is better done once
    for part in (x for x in steps if isinstance(x, Load)):
        lookups = [x for x in part.indices if not isinstance(x, Index)]
        if lookups and (part.indices[-1] in lookups or symbols_in(*lookups) & symbols_in(part.indices[-1])):
            return None
    return Operand(codes, (first, *scales))


@remembered
def dot_operands(node: Reduce) -> tuple[Operand, Operand] | None:
    """The two operands, if `node` sums their products. The factors may come in any order."""
    if node.op != "sum" or not node.axes or len(factors := _factors(node.args[0])) < 2:
        return None
    symbols = [symbols_in(factor) for factor in factors]
    ranked = sorted(range(len(factors)), key=lambda at: _detail(factors[at], node.axes), reverse=True)
    scales: dict[int, list[Expr]] = {at: [] for at in sorted(ranked[:2])}
    for at in sorted(ranked[2:]):
        # A scale stays with the operand that it was written beside, unless it has axes which only the other has.
        owners = [(abs(own - at), _narrowest(factors[own]), own) for own in scales if symbols[at] <= symbols[own]]
        if not owners:
            return None
        scales[min(owners)[-1]].append(factors[at])
    left, right = (_operand(factors[at], own) for at, own in scales.items())
    return (left, right) if left and right else None


def _narrowest(value: Expr) -> int:
    return min(dtypes.itemsize(node.dtype) for node in _steps(value))
