"""The transforms of Winograd's algorithm, for squares of `size` outputs on a side.

The points come in pairs of opposite sign, so the transforms share their even and odd halves. They lie near 1 in
magnitude, which keeps the error within about ten times that of the direct sum.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from supple import arith
from supple.arith import Dim
from supple.kernel.evaluate import Array
from supple.kernel.expr import Expr
from supple.kernel.loops import Loops
from supple.kernel.scalar import fma

POINTS = {2: (1.0,), 4: (0.625, 1.5)}  # with their opposites, 0 and infinity
TRANSFORM_CYCLES = 6  # for one vector of transformed values, on the way in or out


@cache
def matrices(size: int) -> tuple[Array, Array]:
    """The transforms of the inputs and of the weights. Row 0 is for the point 0, and the last for infinity."""
    points = [0.0, *(sign * point for point in POINTS[size] for sign in (1, -1))]
    others = [np.polynomial.polynomial.polyfromroots([q for q in points if q != p]) for p in points]
    inputs = np.array([*(np.append(row, 0) for row in others), np.polynomial.polynomial.polyfromroots(points)])
    weights = [
        p ** np.arange(3) / np.polynomial.polynomial.polyval(p, row) for p, row in zip(points, others, strict=True)
    ]
    return inputs.round(12), np.array([*weights, [0, 0, 1]])


def _combination(coefficients: Sequence[float], values: Sequence[Expr]) -> Expr:
    terms = sorted(((c, v) for c, v in zip(coefficients, values, strict=True) if c), key=lambda term: term[0] != 1)
    total = terms[0][1] * float(terms[0][0])
    for coefficient, value in terms[1:]:
        total = total + value if coefficient == 1 else fma(value, float(coefficient), total)
    return total


def transform_inputs(size: int, values: Sequence[Expr]) -> list[Expr]:
    matrix = matrices(size)[0]
    result = [_combination(matrix[0], values)]
    for row in matrix[1:-1:2]:  # the row for the opposite point differs in the signs of its odd entries
        even, odd = (_combination(row[parity::2], values[parity::2]) for parity in (0, 1))
        result += [even + odd, even - odd]
    return [*result, _combination(matrix[-1], values)]


def transform_outputs(size: int, values: Sequence[Expr]) -> list[Expr]:
    pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
    return [
        _combination(
            [power == 0, *(point**power for point in POINTS[size]), power == size - 1],
            [values[0], *(a - b if power % 2 else a + b for a, b in pairs), values[-1]],
        )
        for power in range(size)
    ]


def in_two_dimensions(
    loops: Loops,
    count: Dim,
    span: int,
    transform: Callable[[Sequence[Expr]], list[Expr]],
    read: Callable[[Dim, Dim, Dim], Expr],
    write: Callable[[Dim, Dim, Dim, Expr], None],
    lanes: int,
) -> None:
    """Transforms the columns and then the rows of a square, for each of `count` channels."""
    results = len(transform([read(0, 0, 0)] * span))
    with loops.loop("vector", arith.ceildiv(count, lanes)) as vector:
        half, valid = (
            loops.allocate("half", (results, span, lanes), "float32"),
            arith.minimum(lanes, count - vector * lanes),
        )
        with loops.loop("j", span) as j, loops.loop("lane", valid, "vectorized") as lane:
            column = [loops.let("value", read(i, j, vector * lanes + lane)) for i in range(span)]
            for at, value in enumerate(transform(column)):
                loops.store(half, (at, j, lane), value)
        with loops.loop("i", results) as i, loops.loop("lane", valid, "vectorized") as lane:
            for at, value in enumerate(transform([loops.let("value", half[i, j, lane]) for j in range(span)])):
                write(i, at, vector * lanes + lane, value)


def by_matrix(matrix: Array, values: Sequence[Expr]) -> list[Expr]:
    return [_combination(row, values) for row in matrix]


def evaluate_outputs(size: int, values: Sequence[Expr]) -> list[Expr]:
    """The transpose of `transform_outputs`."""
    result = [values[0]]
    for point in POINTS[size]:
        even, odd = (_combination([point**n for n in range(at, size, 2)], values[at::2]) for at in (0, 1))
        result += [even + odd, even - odd]
    return [*result, values[-1]]
