"""What training needs of attention, in memory that is linear in the length.

Each operator takes the queries a block at a time, and writes stages inside that loop, which the usual rules schedule.
The last block steps back over the one before, so all have one shape, and the rows that it repeats weigh nothing.
Operands are `[batch, heads, length, features]`, and the logits are `query . key + bias`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from supple import arith
from supple.arith import Dim
from supple.errors import SuppleValueError
from supple.kernel.expr import Buffer, Expr
from supple.kernel.loops import Loops
from supple.kernel.scalar import apply, as_expr, const, indices, select
from supple.kernel.stmt import Stage
from supple.kernel.tensor import Requirement, Tensor, index_space, procedure, reduce
from supple.ops import validate
from supple.ops.broadcasting import broadcast_index, require_broadcast
from supple.ops.define import operator

QUERIES = 256  # in a block


def _checks(query: Tensor, key: Tensor, bias: Tensor, *others: Tensor) -> list[Requirement]:
    validate.same_dtype((query, key, bias, *others))
    if (query.ndim, key.ndim) != (4, 4):
        raise SuppleValueError(f"the queries and keys need 4 axes, not {query.ndim} and {key.ndim}")
    checks = validate.same_shape(key.shape, (*query.shape[:2], key.shape[2], query.shape[3]), "key")
    return checks + require_broadcast(bias.shape, (*query.shape[:3], key.shape[2]), "bias")


def _fill(loops: Loops, buffer: Buffer, element: Callable[..., Expr]) -> Buffer:
    axes, index = index_space(buffer.shape, "i")
    loops.emit(Stage(buffer, axes, indices(index), element(*index)))
    return buffer


@dataclass(frozen=True)
class _Block:
    """`rows` queries from `first` on, of which those before `own` belong to the block before."""

    loops: Loops
    query: Buffer
    first: Dim
    own: Dim
    rows: Dim

    def temporary(self, name: str, shape: Sequence[Dim], element: Callable[..., Expr]) -> Buffer:
        buffer = self.loops.allocate(name, (*self.query.shape[:2], *shape), self.query.dtype, "global")
        return _fill(self.loops, buffer, element)

    def write(self, result: Buffer, element: Callable[..., Expr]) -> None:
        part = self.temporary("part", (self.rows, *result.shape[3:]), element)
        with _elements(self.loops, part.shape) as (b, h, i, *rest):
            with self.loops.when(as_expr(self.first + i) >= self.own):
                self.loops.store(result, (b, h, self.first + i, *rest), part[b, h, i, *rest])

    def add(self, result: Buffer, element: Callable[..., Expr]) -> None:
        part = self.temporary("part", result.shape[2:], element)
        with _elements(self.loops, part.shape) as at:
            self.loops.store(result, at, result[at] + part[at])

    def logit(self, key: Buffer, bias: Buffer, causal: bool, b: Dim, h: Dim, i: Dim, j: Dim) -> Expr:
        row = self.first + i
        logit = reduce("sum", key.shape[3:], lambda d: self.query[b, h, row, d] * key[b, h, j, d])
        logit += bias[broadcast_index((b, h, row, j), bias.shape)]
        return select(as_expr(j) <= row, logit, -math.inf) if causal else logit


@contextmanager
def _elements(loops: Loops, shape: Sequence[Dim]) -> Iterator[tuple[Dim, ...]]:
    with loops.loop("row", arith.product(shape[:-1]), "parallel") as row:
        with loops.loop("column", shape[-1], "vectorized") as column:
            yield (*arith.unravel(row, shape[:-1]), column)


@contextmanager
def _blocks(loops: Loops, query: Buffer) -> Iterator[_Block]:
    length = query.shape[2]
    count = arith.ceildiv(length, QUERIES)
    rows = arith.ceildiv(length, arith.maximum(count, 1)) if isinstance(length, int) else arith.minimum(length, QUERIES)
    with loops.loop("block", count) as block:
        first = loops.let_index("first", arith.minimum(block * rows, length - rows), 0, length - rows + 1)
        yield _Block(loops, query, first, block * rows, rows)


@operator(internal=True)
def attention_totals(query: Tensor, key: Tensor, bias: Tensor, causal: bool) -> Tensor:
    """For each query, the log of the sum of the exponentials of its logits."""
    checks = _checks(query, key, bias)

    def write(loops: Loops, inputs: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        queries, keys, biases = inputs
        count = keys.shape[2:3]
        with _blocks(loops, queries) as block:
            logits = block.temporary("logits", (block.rows, *count), lambda *at: block.logit(keys, biases, causal, *at))
            peaks = block.temporary("peaks", (block.rows,), lambda *at: reduce("max", count, lambda j: logits[*at, j]))

            def total(*at: Dim) -> Expr:
                peak = select(apply("abs", peaks[at]) < math.inf, peaks[at], 0)
                return apply("log", reduce("sum", count, lambda j: apply("exp", logits[*at, j] - peak))) + peak

            block.write(results[0], total)

    return procedure([query, key, bias], [(query.shape[:3], query.dtype)], write, checks)[0]


@operator(internal=True)
def attention_gradients(
    query: Tensor, key: Tensor, bias: Tensor, value: Tensor, gradient: Tensor, totals: Tensor, expected: Tensor,
    causal: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Those of the queries, keys and values. `expected` is the dot product of each result with its `gradient`."""
    checks = _checks(query, key, bias, value, gradient, totals, expected)
    for name, x, shape in (
        ("value", value, (*key.shape[:3], *value.shape[-1:])),
        ("gradient", gradient, (*query.shape[:3], *value.shape[-1:])),
        ("totals", totals, query.shape[:3]),
        ("expected", expected, query.shape[:3]),
    ):
        checks += validate.same_shape(x.shape, shape, name)

    def write(loops: Loops, inputs: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        (q, k, biases, v, g, logs, means), count = inputs, key.shape[2]
        for result in results[1:]:
            _fill(loops, result, lambda *_: const(0, query.dtype))
        with _blocks(loops, q) as block:
            first, rows = block.first, (block.rows,)

            def weight(b: Dim, h: Dim, i: Dim, j: Dim) -> Expr:
                own = apply("exp", block.logit(k, biases, causal, b, h, i, j) - logs[b, h, first + i])
                return select(as_expr(first + i) >= block.own, own, 0)

            def slope(b: Dim, h: Dim, i: Dim, j: Dim) -> Expr:
                dot = reduce("sum", v.shape[3:], lambda e: g[b, h, first + i, e] * v[b, h, j, e])
                return weights[b, h, i, j] * (dot - means[b, h, first + i])

            def by_key(scores: Buffer, x: Buffer) -> Callable[..., Expr]:
                return lambda b, h, j, d: reduce("sum", rows, lambda i: scores[b, h, i, j] * x[b, h, first + i, d])

            weights = block.temporary("weights", (*rows, count), weight)
            slopes = block.temporary("slopes", (*rows, count), slope)
            block.write(
                results[0], lambda b, h, i, d: reduce("sum", (count,), lambda j: slopes[b, h, i, j] * k[b, h, j, d])
            )
            block.add(results[1], by_key(slopes, q))
            block.add(results[2], by_key(weights, g))

    shapes = [(x.shape, query.dtype) for x in (query, key, value)]
    return procedure([query, key, bias, value, gradient, totals, expected], shapes, write, checks)
