"""The loop of a recurrent layer, for both importers. All directions of a layer take their steps in one loop.

    def run(first, count, state):
        if count == 1:
            return step(first, state)
        before, state = run(first, count // 2, state)
        after, state = run(first + count // 2, count - count // 2, state)
        return concat(before, after), state

So the code does not grow with the length of the sequence, and the stack grows only with its logarithm. The attribute
"recurrence", the number of outputs, marks this form. On a CPU, `targets.cpu.recurrence` makes one kernel of it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from supple import ops
from supple.arith import Dim, Symbol
from supple.ir.builder import Bindings
from supple.ir.expr import Block, Expr, Function, If, Invoke, PrimValue, Var, as_expr
from supple.ir.types import FuncType, PrimType, TensorType, TupleType
from supple.ir.values import dtype_of, shape_of
from supple.nodes import Attrs
from supple.ops.define import fields_of


@dataclass(frozen=True)
class Direction:
    """`step` takes a time and the state, and gives the output, shaped like the first state, and then the next state."""

    initial: Sequence[Expr]
    step: Callable[[Dim, Sequence[Expr]], Sequence[Expr]]
    is_backward: bool


def _block(result: object) -> Block:
    bindings = Bindings()
    atom = bindings.atom(as_expr(result))
    return Block(tuple(bindings.items), atom)


def recur(
    directions: Sequence[Direction], steps: Dim, new_size: Callable[[], Symbol], emit: Callable[[Expr, Var], object]
) -> list[list[Expr]]:
    """For each direction, its outputs in the order of time, stacked, and then its last state."""
    first, count, outputs = new_size(), new_size(), [x.initial[0] for x in directions]
    own = [[Var("state", part.type) for part in x.initial] for x in directions]
    state = [var for parts in own for var in parts]
    params = (Var("first", PrimType("int64", first)), Var("count", PrimType("int64", count)), *state)

    def result_type(length: Dim) -> TupleType:
        stacked = (TensorType((length, *shape_of(x)), dtype_of(x)) for x in outputs)
        return TupleType((*stacked, *(x.type for x in state)))

    def invoke(start: Dim, length: Dim, state: Sequence[Expr]) -> tuple[Sequence[Expr], Sequence[Expr]]:
        results = fields_of(Invoke(run, (PrimValue(start), PrimValue(length), *state), result_type(length)))
        return results[: len(outputs)], results[len(outputs) :]

    def choice(length: int, then: Sequence[Expr], otherwise: object) -> If:
        return If(ops.equal(ops.full((), count), length), _block(tuple(then)), _block(otherwise), result_type(count))

    run = Var("steps", FuncType(tuple(param.type for param in params), result_type(count)))
    stepped = [
        x.step(steps - 1 - first if x.is_backward else first, old) for x, old in zip(directions, own, strict=True)
    ]
    once = [ops.broadcast_to(x[0], (count, *shape_of(x[0]))) for x in stepped] + [y for x in stepped for y in x[1:]]
    never = [*(ops.zeros((count, *shape_of(x)), dtype_of(x)) for x in outputs), *state]
    before, middle = invoke(first, count // 2, state)
    after, final = invoke(first + count // 2, count - count // 2, middle)
    body = choice(1, once, choice(0, never, (*map(ops.concat, zip(before, after, strict=True)), *final)))
    emit(Function(params, _block(body), result_type(count), attrs=Attrs(recurrence=len(outputs))), run)

    stacked, last = invoke(0, steps, [part for x in directions for part in x.initial])
    parts = iter(last)
    return [
        [ops.flip(output, 0) if x.is_backward else output, *islice(parts, len(x.initial))]
        for x, output in zip(directions, stacked, strict=True)
    ]
