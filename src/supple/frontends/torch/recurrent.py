"""Converters for recurrent layers. The inputs of all steps are projected in one product, and a loop does the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._decomp import decompositions

from supple import ops
from supple.arith import Dim
from supple.frontends.recurrence import Direction, recur
from supple.frontends.torch.convert import Context, Declined, converts, define
from supple.ir.expr import Expr
from supple.ir.values import shape_of

aten = torch.ops.aten

State = Sequence[Expr]
"""Its first tensor is also the output of a step."""
Cell = Callable[[Expr, Expr, State], State]
"""From the projections of the input and of the last output, and the state, to the next state."""


@dataclass(frozen=True)
class _Weights:
    """Those of one layer in one direction."""

    input: Expr
    hidden: Expr
    input_bias: Expr | None = None
    hidden_bias: Expr | None = None
    projection: Expr | None = None


def _gates(x: Expr, count: int) -> list[Expr]:
    size = shape_of(x)[-1] // count
    return [ops.narrow(x, -1, gate * size, size) for gate in range(count)]


def _lstm_cell(given: Expr, recalled: Expr, state: State) -> State:
    enter, forget, candidate, leave = _gates(given + recalled, 4)
    memory = ops.sigmoid(forget) * state[1] + ops.sigmoid(enter) * ops.tanh(candidate)
    return ops.sigmoid(leave) * ops.tanh(memory), memory


def _gru_cell(given: Expr, recalled: Expr, state: State) -> State:
    new, old = _gates(given, 3), _gates(recalled, 3)
    candidate = ops.tanh(new[2] + ops.sigmoid(new[0] + old[0]) * old[2])
    return ((state[0] - candidate) * ops.sigmoid(new[1] + old[1]) + candidate,)


def _direction(call: Context, cell: Cell, x: Expr, initial: State, weights: _Weights, reverse: bool) -> Direction:
    given = call.emit(ops.linear(x, weights.input, weights.input_bias))

    def step(time: Dim, state: State) -> State:
        recalled = ops.linear(state[0], weights.hidden, weights.hidden_bias)
        output, *rest = cell(ops.take(given, time, 0, "clip"), recalled, state)
        output = output if weights.projection is None else ops.linear(output, weights.projection)
        return output, output, *rest

    return Direction(initial, step, reverse)


def _layers(
    cell: Cell, call: Context, x: Expr, hidden: Expr | list[Expr], parameters: list[Expr], has_biases: bool,
    layers: int, dropout: float, train: bool, bidirectional: bool, batch_first: bool,
) -> list[Expr]:  # fmt: skip
    if train and dropout and layers > 1:
        raise Declined("dropout")
    directions = 2 if bidirectional else 1
    each = len(parameters) // (layers * directions)
    x, finals = ops.permute_dims(x, (1, 0, 2)) if batch_first else x, []
    for layer in range(layers):
        both = []
        for at in range(layer * directions, (layer + 1) * directions):
            own: list[Any] = parameters[at * each : (at + 1) * each]
            weights = _Weights(*(own if has_biases else [*own[:2], None, None, *own[2:]]))
            initial = [ops.take(part, at, 0) for part in (hidden if isinstance(hidden, list) else [hidden])]
            both.append(_direction(call, cell, x, initial, weights, reverse=at % directions == 1))
        results = recur(both, shape_of(x)[0], call.new_size, call.emit)
        finals += [result[1:] for result in results]
        x = ops.concat([result[0] for result in results], -1) if bidirectional else results[0][0]
    return [ops.permute_dims(x, (1, 0, 2)) if batch_first else x, *map(ops.stack, zip(*finals, strict=True))]


@contextmanager
def eager_state_shapes() -> Iterator[None]:
    """For tracing, under Dynamo's lock. PyTorch 2.11 traces the last state of an LSTM with one axis too many."""
    layer: Callable[..., Any] = decompositions.one_layer_lstm

    def corrected(x: torch.Tensor, hidden: Sequence[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        outputs, last = layer(x, hidden, *args, **kwargs)
        return outputs, tuple(new.view_as(old) for new, old in zip(last, hidden, strict=True))

    with patch.object(decompositions, "one_layer_lstm", corrected):
        yield


define(aten.lstm.input, partial(_layers, _lstm_cell))
define(aten.gru.input, partial(_layers, _gru_cell))
define(aten.rnn_tanh.input, partial(_layers, lambda given, recalled, _: [ops.tanh(given + recalled)]))
define(aten.rnn_relu.input, partial(_layers, lambda given, recalled, _: [ops.nn.relu(given + recalled)]))


@converts(aten.mkldnn_rnn_layer.default)
def lstm_layer(
    call: Context, x: Expr, weight: Expr, hidden_weight: Expr, bias: Expr, hidden_bias: Expr, output: Expr,
    memory: Expr, reverse: bool, batch_sizes: list[int], mode: int, size: int, layers: int, has_biases: bool, *_: bool,
) -> list[Expr | None]:  # fmt: skip
    """One layer and direction of an LSTM, as AOTAutograd gives it. The last result is only for oneDNN's backward."""
    weights = _Weights(weight, hidden_weight, *((bias, hidden_bias) if has_biases else ()))
    initial = [ops.reshape(part, shape_of(part)[-2:]) for part in (output, memory)]
    direction = _direction(call, _lstm_cell, x, initial, weights, reverse)
    ((outputs, *final),) = recur([direction], shape_of(x)[0], call.new_size, call.emit)
    return [outputs, *(ops.reshape(part, shape_of(output)) for part in final), None]
