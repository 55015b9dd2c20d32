"""Branches, and the forks that they become where a rank depends on them.

Every tensor has a known rank while a model is imported. So if the two sides of a branch give different ranks, they do
not meet again: the rest of the graph is imported into each. A `Fork` is such a branch, not yet built. Often just one
side makes sense of what follows. The other then becomes a check, which raises its error if the program gets there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from supple import ops
from supple.errors import SuppleError, SuppleValueError, UnsupportedError
from supple.frontends.onnx.files import MalformedError
from supple.frontends.onnx.folding import known_integers
from supple.frontends.onnx.packing import Form, common_form, flattened, is_sequence, restored
from supple.frontends.onnx.scope import Scope
from supple.ir.expr import Expr, If, Tuple
from supple.ir.relations import if_type
from supple.ir.values import scalar, shape_of, tensor_type
from supple.ops.define import fields_of

Values: TypeAlias = Sequence[Expr | None]
_Side: TypeAlias = Callable[[Scope], Sequence[Expr]]

_MOST_ENDS = 16  # of one graph's forks, since each is a copy of the rest of the graph
_MOST_FORKS = 256  # including those with a side that fails


@dataclass(frozen=True)
class Fork:
    """`then` is imported first, so it should be the usual case."""

    condition: Expr
    then: Callable[[Scope], Outcome]
    otherwise: Callable[[Scope], Outcome]
    holds: bool = True  # the value of the condition that leads to `then`


Outcome: TypeAlias = Values | Fork


def and_then(scope: Scope, outcome: Outcome, rest: Callable[[Scope, Values], Outcome]) -> Outcome:
    """`rest` of the values, on each side of a fork."""
    if not isinstance(outcome, Fork):
        return rest(scope, outcome)

    def side(build: Callable[[Scope], Outcome], inner: Scope) -> Outcome:
        return and_then(inner, build(inner), rest)

    return Fork(outcome.condition, partial(side, outcome.then), partial(side, outcome.otherwise), outcome.holds)


@dataclass(frozen=True)
class _Case:
    holds: bool
    scope: Scope
    results: Sequence[Expr]


def _cases(scope: Scope, condition: Expr, sides: dict[bool, _Side]) -> list[_Case]:
    """Both sides, each in a scope of its own. If just one can be taken, it is built into `scope`."""
    if (known := scope.decided(condition)) is not None:
        return [_Case(known, scope, sides[known](scope))]
    cases, errors = [], []
    for holds, build in sides.items():
        try:
            cases.append(_Case(holds, inner := scope.given(condition, holds), build(inner)))
        except MalformedError:
            raise
        except SuppleError as error:
            errors.append(error)
    if not cases:
        raise errors[0]
    if errors:
        is_taken = condition if cases[0].holds else ops.logical_not(condition)
        scope.assume(is_taken, f"the inputs lead to a case that cannot run: {errors[0]}")
        scope.absorb(cases[0].scope)
    return cases


def _joined(scope: Scope, condition: Expr, cases: Sequence[_Case]) -> list[Expr]:
    if len(cases) == 1:
        return list(cases[0].results)
    ordered = sorted(cases, key=lambda case: not case.holds)
    if len(cases[0].results) != len(cases[1].results):
        raise SuppleValueError(f"the branches give {len(ordered[0].results)} and {len(ordered[1].results)} results")
    forms: list[Form | None] = [
        common_form(scope, pair) if is_sequence(pair[0]) else None
        for pair in zip(*(case.results for case in ordered), strict=True)
    ]
    first, second = (x.scope.finish(Tuple(tuple(flattened(x.scope, x.results, forms)))) for x in ordered)
    truth = scope.bindings.atom(scope.fold(scalar(condition)))
    results = fields_of(scope.bindings.emit(If(truth, first, second, if_type(first, second, scope.visible))))
    tensors = [
        result if tensor_type(result).ndim is None else scope.sized(result, scope.agreed(shape_of(a), shape_of(b)))
        for result, a, b in zip(results, fields_of(first.result), fields_of(second.result), strict=True)
    ]
    return restored(tensors, forms)


def branch(scope: Scope, condition: Expr, then: _Side, otherwise: _Side) -> list[Expr]:
    """The results of one of two functions, which are given the scope to build in."""
    return _joined(scope, condition, _cases(scope, condition, {True: then, False: otherwise}))


def settled(scope: Scope, outcome: Outcome) -> list[Expr]:
    """The values of a graph that ends here. Where its forks disagree on a rank, that is unknown."""
    ends = forks = 0

    def side(build: Callable[[Scope], Outcome], inner: Scope) -> list[Expr]:
        if ends >= _MOST_ENDS or forks > _MOST_FORKS:
            raise UnsupportedError("ranks depend on too many sizes: fix some of them with `shapes`")
        return visit(inner, build(inner))

    def visit(scope: Scope, outcome: Outcome) -> list[Expr]:
        nonlocal ends, forks
        if not isinstance(outcome, Fork):
            ends += 1
            return [x for x in outcome if x is not None]
        forks += 1
        sides: dict[bool, _Side] = {
            outcome.holds: partial(side, outcome.then),
            not outcome.holds: partial(side, outcome.otherwise),
        }
        return _joined(scope, outcome.condition, _cases(scope, outcome.condition, sides))

    return visit(scope, outcome)


def _can_meet(a: Expr, b: Expr) -> bool:
    """Whether two values have one rank. So do the tensors that they are the shapes of, if they may be that."""
    if is_sequence(a) or is_sequence(b):
        return True
    ranks, sizes = [tensor_type(x).ndim for x in (a, b)], [known_integers(x) for x in (a, b)]
    return ranks[0] is not None and ranks[0] == ranks[1] and (None in sizes or shape_of(a) == shape_of(b))


def met_or_forked(scope: Scope, fork: Fork) -> Outcome:
    """The results of a branch if its sides can meet again, and else the fork."""
    if (known := scope.decided(fork.condition)) is not None:
        return (fork.then if known == fork.holds else fork.otherwise)(scope)
    trial = scope.nested()
    sides: dict[bool, _Side] = {
        fork.holds: lambda inner: settled(inner, fork.then(inner)),
        not fork.holds: lambda inner: settled(inner, fork.otherwise(inner)),
    }
    cases = _cases(trial, fork.condition, sides)
    if not all(map(_can_meet, cases[0].results, cases[-1].results)):
        return fork
    results = _joined(trial, fork.condition, cases)
    scope.absorb(trial)
    return results
