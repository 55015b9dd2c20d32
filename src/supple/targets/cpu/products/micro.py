"""The multiply step of a register tile, as a value.

A step works lane by lane on *words*. A word is one number for the plain multiply-add, and two or four narrow ones, from
neighbouring terms of the sum, for a dot instruction. Packing, blocking and tiles count in words, and serve them all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from supple import dtypes
from supple.arith import Dim
from supple.kernel.expr import Expr
from supple.kernel.operands import Operand
from supple.kernel.scalar import apply, multiply_add
from supple.kernel.vector_math.dots import DOTS
from supple.targets.cpu.instructions import select_instruction
from supple.targets.cpu.machine import CPU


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


def multiply_add_of(cpu: CPU, dtype: str) -> MicroKernel:
    # Without FMA, several products wait for their additions.
    return MicroKernel("multiply-add", dtype, dtype, dtype, 1, 0 if cpu.has("fma") else 5, 0.5, multiply_add)


def _dots(cpu: CPU) -> Iterator[MicroKernel]:
    for name, dot in DOTS.items():
        if instruction := select_instruction(cpu, name, cpu.lanes):
            spare = 0 if instruction.accumulates else 2
            costs = dot.sums, dot.depth, spare, (0.5 + 0.05 * spare) * cpu.lanes * 32 / instruction.bits
            yield MicroKernel(name, dot.left, dot.right, *costs, partial(apply, name))
            yield MicroKernel(name, dot.right, dot.left, *costs, partial(_flipped, name))


def _flipped(name: str, left: Expr, right: Expr, total: Expr) -> Expr:
    return apply(name, right, left, total)


def _fits(operand: Operand, dtype: str) -> bool:
    own = operand.codes.dtype
    if operand.is_decoded or not (dtypes.is_integer(own) and dtypes.is_integer(dtype)):
        return not operand.is_decoded and own == dtype
    (lowest, highest), (low, high) = dtypes.limits(dtype), dtypes.limits(own)
    return lowest <= low and high <= highest


def choose_micro_kernel(cpu: CPU, left: Operand, right: Operand, terms: Dim) -> MicroKernel:
    """The fastest for a sum whose innermost axis has that many `terms`."""
    plain = multiply_add_of(cpu, left.value.dtype)
    fitting = (
        x
        for x in _dots(cpu)
        if x.sums == plain.sums and terms % x.depth == 0 and _fits(left, x.left) and _fits(right, x.right)
    )
    return min((plain, *fitting), key=lambda micro: micro.cycles / micro.depth)
