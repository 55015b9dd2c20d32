"""The operands of a kernel that are known at compile time, as a schedule sees them.

One schedule serves many calls, each with its own weights. So it never reads the values: it orders a `Packing`, which is
carried out for each call, or asks a question, whose answer must be the same for each call that shares the schedule.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from supple.arith import Symbol
from supple.kernel.evaluate import Array, evaluate
from supple.kernel.expr import Buffer, Expr, Storage
from supple.kernel.walk import loads, symbols_in


@dataclass(frozen=True)
class Packing:
    """`arrange` takes the values of `source` over `axes`, and writes `buffer`, which starts as zeros."""

    buffer: Buffer
    source: Expr
    axes: tuple[Symbol, ...]
    arrange: Callable[[Array, Array], None]
    locate: Callable[[Sequence[Expr]], tuple[Expr, ...]] | None = None  # where a point of `axes` lies in `buffer`


@dataclass(frozen=True)
class Finding:
    test: Callable[[Array], bool]
    source: Expr
    axes: tuple[Symbol, ...]
    answer: bool


class Constants:
    def __init__(self, arrays: Mapping[Storage, Array] | None = None) -> None:
        self._arrays = arrays or {}
        self.packings: list[Packing] = []
        self.findings: list[Finding] = []

    def determine(self, value: Expr, axes: Iterable[Symbol]) -> bool:
        """Whether `value` can be computed now, at every point of `axes`."""
        own = set(axes)
        is_static = all(isinstance(axis.extent, int) and axis.extent for axis in own)
        return is_static and symbols_in(value) <= own and all(load.buffer in self._arrays for load in loads(value))

    def pack(self, packing: Packing) -> Buffer:
        self.packings.append(packing)
        return packing.buffer

    def ask(self, test: Callable[[Array], bool], source: Expr, axes: Sequence[Symbol]) -> bool:
        """What `test` says of the values of `source` over `axes`."""
        self.findings.append(Finding(test, source, tuple(axes), test(evaluate(source, axes, self._arrays))))
        return self.findings[-1].answer


def hold_for(findings: Iterable[Finding], arrays: Mapping[Storage, Array]) -> bool:
    return all(x.test(evaluate(x.source, x.axes, arrays)) == x.answer for x in findings)
