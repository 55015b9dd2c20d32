"""Seeded random graphs at awkward sizes, against PyTorch in float64.

A graph grows by applying a random step to values that it already has, so that results are shared, and fusion meets
chains of index maps, reductions and products that no model would write.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

import supple
from fuzz.guarded import guarded
from supple import arith, ops
from supple.arith import Symbol
from supple.ir.expr import Expr
from supple.ir.types import TensorType

# Empty, single, a pair, primes, and one past a vector (8, 16) or a tile (32, 48, 64).
SIZES = (0, 1, 1, 2, 2, 3, 5, 7, 9, 13, 16, 17, 33, 49, 65)
SYMBOLS = tuple(map(Symbol, "abc"))
LARGEST = 200_000


@dataclass(frozen=True)
class Value:
    """A graph value, and how PyTorch computes it from the inputs."""

    expr: Expr
    oracle: Callable[[list[torch.Tensor]], torch.Tensor]

    @property
    def shape(self) -> tuple[arith.Dim, ...]:
        return self.expr.type.shape


def applied(ours: Callable[..., Expr], theirs: Callable[..., torch.Tensor], *operands: Value) -> Value:
    return Value(ours(*(x.expr for x in operands)), lambda inputs: theirs(*(x.oracle(inputs) for x in operands)))


class Graph:
    def __init__(self, rng: random.Random, sizes: tuple[arith.Dim, ...]) -> None:
        self.rng, self.sizes = rng, sizes
        self.params: list[supple.Var] = []
        self.values = [self.input(sizes)]

    def input(self, shape: tuple[arith.Dim, ...], dtype: str = "float32") -> Value:
        position = len(self.params)
        self.params.append(supple.Var(f"x{position}", TensorType(shape, dtype)))
        return Value(self.params[-1], lambda inputs: inputs[position])

    def axis(self, x: Value) -> int:
        return self.rng.randrange(len(x.shape))

    def partner(self, x: Value) -> Value:
        """A value that broadcasts to `x`: one that the graph has, or a new input."""
        fitting = [
            y
            for y in self.values
            if len(y.shape) == len(x.shape) and all(a in (1, b) for a, b in zip(y.shape, x.shape, strict=True))
        ]
        if self.rng.random() < 0.6:
            return self.rng.choice(fitting)
        return self.input(tuple(self.rng.choice((size, size, 1)) for size in x.shape[self.axis(x) :]))

    def unary(self, x: Value) -> Value:
        pairs = (ops.tanh, torch.tanh), (ops.nn.relu, F.relu), (ops.nn.gelu, F.gelu), (ops.sigmoid, torch.sigmoid)
        return applied(*self.rng.choice(pairs), x)

    def binary(self, x: Value) -> Value:
        pairs = (ops.add, torch.add), (ops.subtract, torch.sub), (ops.multiply, torch.mul), (ops.maximum, torch.maximum)
        return applied(*self.rng.choice(pairs), x, self.partner(x))

    def where(self, x: Value) -> Value:
        return applied(ops.where, torch.where, self.input(x.shape[self.axis(x) :], "bool"), x, self.partner(x))

    def reduce(self, x: Value) -> Value:
        axis, keep = self.axis(x), len(x.shape) == 1 or self.rng.random() < 0.6
        if self.rng.random() < 0.6:
            return applied(lambda y: ops.tanh(ops.sum(y, axis, keep) / 8), lambda y: (y.sum(axis, keep) / 8).tanh(), x)
        return applied(lambda y: ops.max(y, axis, keep), lambda y: y.amax(axis, keep), self.pad(x, axis))

    def softmax(self, x: Value) -> Value:
        axis = self.rng.choice((-1, self.axis(x)))
        return applied(lambda y: ops.nn.softmax(y, axis), lambda y: y.softmax(axis), x)

    def norm(self, x: Value) -> Value:
        return applied(
            lambda y, gamma: ops.nn.layer_norm(y, gamma, None, -1, 0.1),
            lambda y, gamma: F.layer_norm(y, gamma.shape, gamma, eps=0.1),
            *(x, self.input(x.shape[-1:])),
        )

    def linear(self, x: Value) -> Value:
        outputs = self.rng.choice(self.sizes)
        operands = x, self.input((outputs, x.shape[-1])), self.input((outputs,))
        return applied(lambda *y: ops.linear(*y) / 8, lambda *y: F.linear(*y) / 8, *operands)

    def matmul(self, x: Value) -> Value:
        y = self.rng.choice([y for y in self.values if y.shape == x.shape])
        order = [*range(len(x.shape) - 2), -1, -2]
        return applied(lambda a, b: a @ ops.permute_dims(b, order) / 16, lambda a, b: a @ b.mT / 16, x, y)

    def attention(self, x: Value) -> Value:
        keys = self.input((*x.shape[:-2], self.rng.choice(self.sizes), x.shape[-1]))
        return applied(
            lambda q, k: ops.nn.scaled_dot_product_attention(q, k, k, scale=0.3),
            lambda q, k: (q @ k.mT * 0.3).softmax(-1) @ k,
            *(x, keys),
        )

    def permute(self, x: Value) -> Value:
        order = self.rng.sample(range(len(x.shape)), len(x.shape))
        return applied(lambda y: ops.permute_dims(y, order), lambda y: y.permute(order), x)

    def reshape(self, x: Value) -> Value:
        """Merges two neighbouring axes, or exchanges their sizes."""
        at, merge = self.rng.randrange(len(x.shape) - 1), self.rng.random() < 0.4

        def new(shape: Any) -> tuple[Any, ...]:
            middle = [shape[at] * shape[at + 1]] if merge else [shape[at + 1], shape[at]]
            return (*shape[:at], *middle, *shape[at + 2 :])

        return applied(lambda y: ops.reshape(y, new(x.shape)), lambda y: y.reshape(new(y.shape)), x)

    def slice(self, x: Value) -> Value:
        axis, begin, step = self.axis(x), self.rng.choice((0, 1, -3)), self.rng.choice((1, 2))
        index = (*[slice(None)] * axis, slice(begin, None, step))
        return applied(lambda y: ops.strided_slice(y, [axis], [begin], [2**63 - 1], [step]), lambda y: y[index], x)

    def flip(self, x: Value) -> Value:
        axis = self.axis(x)
        return applied(lambda y: ops.flip(y, axis), lambda y: y.flip(axis), x)

    def concat(self, x: Value) -> Value:
        axis, y = self.axis(x), self.rng.choice([y for y in self.values if y.shape == x.shape])
        return applied(lambda *parts: ops.concat(parts, axis), lambda *parts: torch.cat(parts, axis), x, y)

    def pad(self, x: Value, axis: int | None = None) -> Value:
        along = self.axis(x) if axis is None else axis
        pairs = [(2, 1) if at == along else (0, 0) for at in range(len(x.shape))]
        return applied(
            lambda y: ops.nn.pad(y, sum(pairs, ()), pad_value=-0.5),
            lambda y: F.pad(y, sum(reversed(pairs), ()), value=-0.5),
            x,
        )

    def grow(self, steps: int, fits: Callable[[arith.Dim], bool]) -> None:
        on_any = (self.unary, self.binary, self.binary, self.where, self.reduce, self.softmax, self.norm, self.linear)
        on_any += (self.permute, self.slice, self.flip, self.concat, self.pad)
        on_matrices = (self.matmul, self.attention, self.reshape, self.reshape)
        while len(self.values) <= steps:
            x, known = self.rng.choice(self.values[-3:]), len(self.params)
            value = self.rng.choice(on_any + on_matrices if len(x.shape) > 1 else on_any)(x)
            if all(fits(arith.product(y.type.shape)) for y in (value.expr, *self.params[known:])):
                self.values.append(value)
            else:
                del self.params[known:]


def check_graph(rng: random.Random, target: str, symbolic: bool, steps: int = 8) -> None:
    calls = [dict(zip(SYMBOLS, rng.choices(SIZES[:-1], k=2) + rng.choices(SIZES), strict=True)) for _ in range(4)]
    calls = calls if symbolic else calls[:1]
    graph = Graph(rng, SYMBOLS if symbolic else tuple(calls[0].values()))
    graph.grow(steps, lambda size: all(arith.evaluate(size, sizes) <= LARGEST for sizes in calls))
    outputs = [*graph.values[-2:], rng.choice(graph.values[1:-2])]

    builder = supple.BlockBuilder()
    with builder.function("main", graph.params):
        with builder.dataflow():
            results = builder.emit(tuple(x.expr for x in outputs))
        builder.emit_func_output(results)
    executable = supple.compile(builder.get(), target=target)

    torch.manual_seed(rng.getrandbits(32))
    for sizes in calls:
        drawn = [torch.randn([arith.evaluate(size, sizes) for size in x.type.shape]) for x in graph.params]
        inputs = [x > 0 if param.type.dtype == "bool" else x for x, param in zip(drawn, graph.params, strict=True)]
        precise = [x.double() if x.is_floating_point() else x for x in inputs]
        for actual, output in zip(executable(*map(guarded, inputs)), outputs, strict=True):
            torch.testing.assert_close(actual, output.oracle(precise).float(), rtol=1e-4, atol=1e-4)
