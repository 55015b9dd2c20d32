"""Axes that are inputs. Kernels need them at compile time, so where only the running program knows them, an operator is
compiled for every possible choice, and a tree of branches picks one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from supple import ops
from supple.errors import SuppleValueError, UnsupportedError
from supple.frontends.onnx.branches import branch
from supple.frontends.onnx.folding import known_integers
from supple.frontends.onnx.scope import Integers, Scope
from supple.ir.expr import Constant, Expr
from supple.ir.values import cast, reshaped, size_of
from supple.ops import validate

_MOST_CHOICES = 128

_Build = Callable[[Scope, tuple[int, ...]], Expr]


def axis_count(axes: Integers) -> int:
    count = size_of(axes) if isinstance(axes, Expr) else np.size(axes)
    if not isinstance(count, int):
        raise UnsupportedError("the number of axes is known only at run time")
    return count


def _valid(scope: Scope, choices: Iterable[tuple[int, ...]], build: _Build) -> list[tuple[int, ...]]:
    """The choices that the shapes allow, of which there must be one."""
    valid, errors = [], []
    for choice in choices:
        try:
            build(scope.nested(), choice)
            valid.append(choice)
        except SuppleValueError as error:
            errors.append(error)
    if not valid:
        raise errors[0]
    return valid


def with_axes(scope: Scope, axes: Integers, rank: int, build: _Build, ordered: bool = False) -> Expr:
    """`build` on distinct axes that count from the front. Their order is kept only if they are `ordered`."""
    known = known_integers(axes) if isinstance(axes, Expr) else scope.integers(axes)
    count, fixed = axis_count(axes), [axis for axis in known or () if isinstance(axis, int)]
    if len(fixed) == count:
        return build(scope, validate.axes(fixed, rank))
    assert isinstance(axes, Expr)
    if count > rank:
        raise SuppleValueError(f"there are no {count} distinct axes at rank {rank}")
    if (math.perm if ordered else math.comb)(rank, count) > _MOST_CHOICES:
        raise UnsupportedError(f"{count} of {rank} axes are chosen at run time, in more than {_MOST_CHOICES} ways")
    choices = _valid(scope, (itertools.permutations if ordered else itertools.combinations)(range(rank), count), build)
    given, table = reshaped(cast(axes, "int64"), (count,)), Constant.snapshot(choices, "int64")
    given = ops.where(given < 0, given + rank, given)
    found = ops.equal(table, given) if ordered else ops.any(ops.equal(ops.expand_dims(table, -1), given), -1)
    matches = ops.all(found, -1)
    scope.assume(ops.any(matches), f"the axes must be one of {list(map(list, choices))}")
    chosen = scope.bind(ops.argmax(cast(matches, "int32")))

    def search(scope: Scope, low: int, high: int) -> Sequence[Expr]:
        if high - low == 1:
            return [build(scope, choices[low])]
        middle = (low + high) // 2
        return branch(
            scope, chosen < middle, lambda inner: search(inner, low, middle), lambda inner: search(inner, middle, high)
        )

    return search(scope, 0, len(choices))[0]
