"""Loops, as recursion that halves the range of iterations.

    def run(first, count, state):
        if count == 1:
            return step(first, state)
        going, state, before = run(first, count // 2, state)
        if not going:
            return going, state, before
        going, state, after = run(first + count // 2, count - count // 2, state)
        return going, state, concat(before, after)

So the stack is at most 64 calls deep, and each of `n` collected outputs is copied `log n` times. The state starts with
the sizes of its first value. A size that a step changes becomes a symbol of the closure, and the step is built again.
State that a step hands on as it is leaves the loop, so weights that a converter passes that way stay constants.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from supple import ops
from supple.errors import SuppleTypeError, UnsupportedError
from supple.frontends.onnx.branches import branch
from supple.frontends.onnx.scope import Pattern, Scope
from supple.ir.expr import Block, Constant, Expr, Function, If, Invoke, Tuple, Var
from supple.ir.types import FuncType, TensorType, TupleType
from supple.ir.values import dtype_of, rank_of, scalar, shape_of
from supple.ops.define import fields_of

TRUE = Constant.snapshot(True)
_COUNTER = TensorType((), "int64")


class ChangingRankError(UnsupportedError):
    """A step gives a state of another rank than it took."""


@dataclass(frozen=True)
class Iteration:
    """What one step gives: whether to go on, the next state, and the outputs to collect."""

    going: Expr
    state: Sequence[Expr]
    outputs: Sequence[Expr]


Step = Callable[[Scope, Expr, Sequence[Expr]], Iteration]  # from the number of the iteration and the state


@dataclass(frozen=True)
class _Body:
    """The parameters of `run`, its scope, its branch for one step, and the sizes that all its results share."""

    params: tuple[Var, ...]
    scope: Scope
    step: Block
    patterns: list[Pattern]
    steady: list[bool]  # for each part of the state


def _body(scope: Scope, initial: Sequence[Expr], step: Step) -> _Body:
    patterns: list[Pattern] = [shape_of(x) for x in initial]
    while True:
        closure = scope.nested()
        shapes = [tuple(closure.symbol() if size is None else size for size in pattern) for pattern in patterns]
        state = [Var("state", TensorType(shape, dtype_of(x))) for shape, x in zip(shapes, initial, strict=True)]
        first, once = Var("first", _COUNTER), closure.nested()
        once.iterations += (first,)
        result = step(once, first, state)
        for old, new in zip(initial, result.state, strict=True):
            if dtype_of(old) != dtype_of(new):
                raise SuppleTypeError(f"a loop's state changes from {dtype_of(old)} to {dtype_of(new)}")
            if rank_of(old) != rank_of(new):
                raise ChangingRankError("a loop's state keeps changing its rank")
        kept = [scope.agreed(pattern, shape_of(x)) for pattern, x in zip(patterns, result.state, strict=True)]
        if kept == list(map(list, patterns)):
            break
        patterns = kept
    collected: list[Pattern] = [[None, *scope.agreed(shape_of(x), shape_of(x))] for x in result.outputs]
    results = scalar(result.going), *result.state, *(ops.expand_dims(x, 0) for x in result.outputs)
    steady = [new is old for new, old in zip(result.state, state, strict=True)]
    params = (first, Var("count", _COUNTER), *state)
    return _Body(params, closure, once.finish(Tuple(results)), [[], *patterns, *collected], steady)


def _define(scope: Scope, body: _Body) -> Callable[..., list[Expr]]:
    """Binds `run` in `scope`, and gives the function that calls it."""
    first, count, *state = body.params
    result_type = TupleType(
        tuple(
            TensorType(None if None in pattern else shape_of(x), dtype_of(x), ndim=len(pattern))
            for x, pattern in zip(fields_of(body.step.result), body.patterns, strict=True)
        )
    )
    run, carried = Var("loop", FuncType(tuple(x.type for x in body.params), result_type)), 1 + len(state)

    def call(scope: Scope, *args: Expr) -> list[Expr]:
        results = fields_of(scope.bindings.emit(Invoke(run, tuple(map(scope.fold, args)), result_type)))
        return [scope.bind(scope.sized(x, pattern)) for x, pattern in zip(results, body.patterns, strict=True)]

    halves = body.scope.nested()
    half = halves.bind(ops.right_shift(count, 1))
    before = call(halves, first, half, *state)

    def rest(scope: Scope) -> list[Expr]:
        after = call(scope, first + half, count - half, *before[1:carried])
        return [*after[:carried], *map(ops.concat, zip(before[carried:], after[carried:], strict=True))]

    split = halves.finish(Tuple(tuple(branch(halves, before[0], rest, lambda _: before))))
    whole = body.scope.finish(If(ops.equal(count, 1), body.step, split, result_type))
    scope.bindings.emit(Function(body.params, whole, result_type), run)
    return call


def iterate(scope: Scope, count: Expr, going: Expr, initial: Sequence[Expr], step: Step) -> list[Expr]:
    """The state after at most `count` steps, and then each output, stacked along a new first axis."""
    count, initial = scope.bind(scalar(count)), [scope.bind(x) for x in initial]
    body = _body(scope, initial, step)
    if any(body.steady):

        def whole(changing: Iterator[Expr]) -> list[Expr]:
            return [x if is_steady else next(changing) for x, is_steady in zip(initial, body.steady, strict=True)]

        def part(state: Sequence[Expr]) -> list[Expr]:
            return [x for x, is_steady in zip(state, body.steady, strict=True) if not is_steady]

        def partial_step(scope: Scope, at: Expr, state: Sequence[Expr]) -> Iteration:
            result = step(scope, at, whole(iter(state)))
            return replace(result, state=part(result.state))

        results = iter(iterate(scope, count, going, part(initial), partial_step))
        return [*whole(results), *results]
    call = _define(scope, body)
    collected = list(zip(fields_of(body.step.result), body.patterns, strict=True))[1 + len(initial) :]
    empty = [ops.zeros([size or 0 for size in pattern], dtype_of(x)) for x, pattern in collected]
    return branch(
        scope,
        ops.logical_and(scalar(going), count > 0),
        lambda inner: call(inner, Constant.snapshot(0, "int64"), count, *initial)[1:],
        lambda _: [*initial, *empty],
    )
