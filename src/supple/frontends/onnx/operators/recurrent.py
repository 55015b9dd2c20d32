"""Recurrent layers. The inputs of all steps are projected in one product, and a loop does the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from supple import ops
from supple.arith import Dim
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.operators.activations import activation
from supple.frontends.onnx.scope import Scope
from supple.frontends.recurrence import Direction, recur
from supple.ir.expr import Constant, Expr
from supple.ir.values import along, cast, dtype_of, moved, shape_of
from supple.ops import validate
from supple.ops.validate import require_count

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class _Gates:
    """The weights of one direction that act on the state. They hold one block of rows for each gate."""

    index: int
    weight: Expr
    bias: Expr | None
    activations: Sequence[Callable[[Expr], Expr]]
    clip: float | None

    def gate(self, x: Expr, at: int, axis: int = -1, count: int = 1) -> Expr:
        hidden = shape_of(self.weight)[1]
        return ops.narrow(x, axis, at * hidden, count * hidden)

    def projected(self, state: Expr, first: int, count: int) -> Expr:
        weight, bias = (x and self.gate(x, first, 0, count) for x in (self.weight, self.bias))
        return ops.linear(state, weight, bias)

    def activated(self, which: int, x: Expr) -> Expr:
        return self.activations[which](x if self.clip is None else ops.clip(x, -self.clip, self.clip))


_Cell = Callable[[_Gates, Expr, Sequence[Expr]], Sequence[Expr]]  # from projected inputs and state, to state


def _step(cell: _Cell, own: _Gates, inputs: Expr, lengths: Expr | None, time: Dim, state: Sequence[Expr]) -> list[Expr]:
    """The output, and then the next state. Past its length, a sequence keeps its state and gives 0."""
    new = cell(own, ops.take(inputs, time, 0, "clip"), state)
    if lengths is None:
        return [new[0], *new]
    inside = ops.greater(along(cast(lengths, "int64"), 0, 2), time)
    return [ops.where(inside, new[0], 0), *(ops.where(inside, a, b) for a, b in zip(new, state, strict=True))]


def _of_direction(weights: Expr, at: int) -> Expr:
    """Constants are cut here, so that the directions' products are equal kernels."""
    if isinstance(weights, Constant) and weights.data.ndim == 3 and at < len(weights.data):
        return Constant(weights.data[at])
    return ops.take(weights, at, 0)


def _layer(
    scope: Scope,
    cell: _Cell,
    defaults: Sequence[str],
    x: Expr,
    weights: tuple[Expr, Expr, Expr | None],
    lengths: Expr | None,
    initial: Sequence[Expr | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Expr]:
    validate.choice(direction, _BACKWARDS, "direction")
    x, (input_weights, state_weights, biases) = moved(x, 1 if layout else 0, 0), weights
    names, alphas, betas = activations or [*defaults] * 2, iter(activation_alpha), iter(activation_beta)
    functions = [activation(name, alphas, betas) for name in names]
    (_, rows, hidden), directions = shape_of(state_weights), []
    for at, backwards in enumerate(_BACKWARDS[direction]):
        bias = [biases and ops.narrow(ops.take(biases, at, 0), 0, half * rows, rows) for half in (0, 1)]
        own_functions = functions[at * len(defaults) :][: len(defaults)]
        require_count(own_functions, len(defaults), "activations, for each direction,")
        weight = _of_direction(state_weights, at)  # not bound, so that a step decodes narrow weights in place
        own = _Gates(at, weight, bias[1] and scope.bind(bias[1]), own_functions, clip)
        inputs = scope.bind(ops.linear(x, _of_direction(input_weights, at), bias[0]))
        shape = (shape_of(x)[1], hidden)
        state = [
            ops.broadcast_to(ops.take(s, at, layout), shape) if s else ops.zeros(shape, dtype_of(x)) for s in initial
        ]
        directions.append(Direction([*map(scope.bind, state)], partial(_step, cell, own, inputs, lengths), backwards))
    outputs, *states = zip(*recur(directions, shape_of(x)[0], scope.symbol, scope.bindings.emit), strict=True)
    return [moved(ops.stack(outputs, 1), 2 if layout else 0, 0), *(ops.stack(state, layout) for state in states)]


@converts("RNN")
def rnn(
    node: Node,
    x: Expr,
    w: Expr,
    r: Expr,
    b: Expr | None = None,
    lengths: Expr | None = None,
    hidden: Expr | None = None,
    **options: Any,
) -> list[Expr]:
    def cell(own: _Gates, inputs: Expr, state: Sequence[Expr]) -> list[Expr]:
        return [own.activated(0, inputs + ops.linear(state[0], own.weight, own.bias))]

    return _layer(node.scope, cell, ["tanh"], x, (w, r, b), lengths, [hidden], **options)


@converts("GRU")
def gru(
    node: Node,
    x: Expr,
    w: Expr,
    r: Expr,
    b: Expr | None = None,
    lengths: Expr | None = None,
    hidden: Expr | None = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> list[Expr]:
    def cell(own: _Gates, inputs: Expr, state: Sequence[Expr]) -> list[Expr]:
        (old,) = state
        recalled = own.projected(old, 0, 3 if linear_before_reset else 2)
        update, reset = (own.activated(0, own.gate(inputs, at) + own.gate(recalled, at)) for at in (0, 1))
        memory = reset * own.gate(recalled, 2) if linear_before_reset else own.projected(reset * old, 2, 1)
        return [(1 - update) * own.activated(1, own.gate(inputs, 2) + memory) + update * old]

    return _layer(node.scope, cell, ["sigmoid", "tanh"], x, (w, r, b), lengths, [hidden], **options)


@converts("LSTM")
def lstm(
    node: Node,
    x: Expr,
    w: Expr,
    r: Expr,
    b: Expr | None = None,
    lengths: Expr | None = None,
    hidden: Expr | None = None,
    memory: Expr | None = None,
    peepholes: Expr | None = None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> list[Expr]:
    def cell(own: _Gates, inputs: Expr, state: Sequence[Expr]) -> list[Expr]:
        gates = inputs + ops.linear(state[0], own.weight, own.bias)

        def opening(at: int, seen: Expr) -> Expr:
            total = own.gate(gates, at)
            return own.activated(
                0, total + own.gate(ops.take(peepholes, own.index, 0), at) * seen if peepholes else total
            )

        admit = opening(0, state[1])
        kept = (1 - admit if input_forget else opening(2, state[1])) * state[1]
        new = kept + admit * own.activated(1, own.gate(gates, 3))
        return [opening(1, new) * own.activations[2](new), new]

    return _layer(node.scope, cell, ["sigmoid", "tanh", "tanh"], x, (w, r, b), lengths, [hidden, memory], **options)
