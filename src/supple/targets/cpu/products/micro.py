"""The multiply step of a register tile, as a value.

A step works lane by lane on *words*. A word is one number for the plain multiply-add, and two or four narrow ones, from
neighbouring terms of the sum, for a dot instruction. Packing, blocking and tiles count in words, and serve them all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from supple import dtypes
from supple.arith import Dim
from supple.kernel.evaluate import Array
from supple.kernel.expr import Cast, Expr
from supple.kernel.operands import Operand
from supple.kernel.scalar import apply, const, multiply_add
from supple.kernel.vector_math.dots import DOTS, LONGEST_RUN, MOST_IN_A_HALF, HalfDot, half_sums
from supple.targets.cpu.instructions import select_instruction
from supple.targets.cpu.machine import CPU

_WEIGHTS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class MicroKernel:
    name: str
    left: str
    right: str
    sums: str  # which is also the dtype of the words
    depth: int  # terms in a word
    spare_registers: int  # beyond the sums, a row of the right operand and a word of the left
    cycles: float  # for a vector of words
    step: Callable[[Expr, Expr, Expr], Expr]  # (left word, right word, sum) -> sum
    run: Run | None = None


@dataclass(frozen=True)
class Run:
    """A faster way for weights that are small enough: `steps` steps go into a narrow sum, which is then flushed."""

    steps: int
    step: Callable[[Expr, Expr, Expr], Expr]
    flush: Callable[[Expr, Expr], Expr]  # (narrow sum, sum) -> sum

    def is_exact_for(self, weights: Array) -> bool:
        """The terms of the sum are the last axis."""
        rows = weights.reshape(-1, weights.shape[-1])
        pieces = np.array_split(rows, rows.size // _WEIGHTS_AT_ONCE + 1)
        return all(half_sums(piece, self.steps).max() <= MOST_IN_A_HALF for piece in pieces if piece.size)


def multiply_add_of(cpu: CPU, dtype: str) -> MicroKernel:
    # Without FMA, several products wait for their additions.
    return MicroKernel("multiply-add", dtype, dtype, dtype, 1, 0 if cpu.has("fma") else 5, 0.5, multiply_add)


def _flush_halves(halves: Expr, total: Expr) -> Expr:
    return apply("dot_s16", halves, 0x00010001, total)


_RUNS = [Run(steps, partial(apply, "dot_halves"), _flush_halves) for steps in (LONGEST_RUN, 1)]


def _through(run: Run, left: Expr, right: Expr, total: Expr) -> Expr:
    return run.flush(run.step(left, right, const(0, total.dtype)), total)


def _flipped(name: str, left: Expr, right: Expr, total: Expr) -> Expr:
    return apply(name, right, left, total)


def dot_kernels(cpu: CPU) -> Iterator[MicroKernel]:
    for name, dot in DOTS.items():
        if (instruction := select_instruction(cpu, name, cpu.lanes)) is None:
            continue
        spare = 2 if instruction.addends else 0
        cycles = (0.6 if instruction.addends else 0.5) * cpu.lanes * 32 / instruction.bits
        types, flipped = (
            (*pair, dot.sums, dot.depth, spare) for pair in ((dot.left, dot.right), (dot.right, dot.left))
        )
        if isinstance(dot, HalfDot):
            for run in _RUNS:
                yield MicroKernel(
                    f"{name} by {run.steps}", *types, cycles * (1 + 0.9 / run.steps), partial(_through, run), run
                )
        else:
            yield MicroKernel(name, *types, cycles, partial(apply, name))
            yield MicroKernel(name, *flipped, cycles, partial(_flipped, name))


def narrow_value(operand: Operand) -> Expr:
    """The operand before it is widened to the dtype of the sum."""
    value = operand.value
    return value.value if isinstance(value, Cast) and not value.bitwise else value


def _fits(operand: Operand, dtype: str) -> bool:
    own = narrow_value(operand).dtype
    if not (dtypes.is_integer(own) and dtypes.is_integer(dtype)):
        return own == dtype
    (lowest, highest), (low, high) = dtypes.limits(dtype), dtypes.limits(own)
    return lowest <= low and high <= highest


def choose_micro_kernel(
    cpu: CPU, left: Operand, right: Operand, terms: Dim, holds: Callable[[Callable[[Array], bool]], bool]
) -> MicroKernel:
    """The fastest for a sum that has `terms` in a row. `holds` tells whether a test is known to hold for `right`."""
    plain = multiply_add_of(cpu, left.value.dtype)

    def suits(micro: MicroKernel) -> bool:
        is_typed = micro.sums == plain.sums and _fits(left, micro.left) and _fits(right, micro.right)
        if not is_typed or terms % (micro.depth * (micro.run.steps if micro.run else 1)) != 0:
            return False
        return micro.run is None or holds(micro.run.is_exact_for)

    fastest_first = sorted((plain, *dot_kernels(cpu)), key=lambda micro: micro.cycles / micro.depth)
    return next(micro for micro in fastest_first if micro is plain or suits(micro))
