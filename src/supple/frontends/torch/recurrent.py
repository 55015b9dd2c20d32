"""Converters for recurrent layers. The inputs of all steps are projected in one product, and a loop does the rest.

    def run(first, count, state):
        if count <= 1:
            return step(first, state)
        before, state = run(first, count // 2, state)
        after, state = run(first + count // 2, count - count // 2, state)
        return concat(before, after), state

So the code does not grow with the length of the sequence, and the stack grows only with its logarithm.
"""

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
from supple.frontends.torch.convert import Context, Declined, converts, define
from supple.ir.builder import Bindings
from supple.ir.expr import Block, Expr, Function, If, Invoke, PrimValue, Var
from supple.ir.types import FuncType, PrimType, TensorType, TupleType
from supple.ir.values import shape_of
from supple.ops.define import fields_of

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


def _loop(call: Context, steps: Dim, initial: State, step: Callable[[Dim, State], State]) -> Sequence[Expr]:
    """The outputs of all steps, stacked, and then the last state."""
    first, count, output = call.new_size(), call.new_size(), initial[0].type
    assert isinstance(output, TensorType) and output.shape is not None
    sizes, state = output.shape, [Var("state", x.type) for x in initial]
    params = (Var("first", PrimType("int64", first)), Var("count", PrimType("int64", count)), *state)

    def result_type(length: Dim) -> TupleType:
        return TupleType((TensorType((length, *sizes), output.dtype), *(x.type for x in state)))

    def block(result: Any) -> Block:
        bindings = Bindings()
        atom = bindings.atom(result)
        return Block(tuple(bindings.items), atom)

    def invoke(start: Dim, length: Dim, state: State) -> Sequence[Expr]:
        return fields_of(Invoke(run, (PrimValue(start), PrimValue(length), *state), result_type(length)))

    run = Var("steps", FuncType(tuple(param.type for param in params), result_type(count)))
    stepped, half = step(first, state), count // 2
    before, *middle = invoke(first, half, state)
    after, *final = invoke(first + half, count - half, middle)
    once = block((ops.broadcast_to(stepped[0], (count, *sizes)), *stepped))
    body = If(ops.full((), count) <= 1, once, block((ops.concat([before, after]), *final)), result_type(count))
    call.emit(Function(params, block(body), result_type(count)), run)
    return invoke(0, steps, initial)


def _direction(call: Context, cell: Cell, x: Expr, initial: State, weights: _Weights, reverse: bool) -> Sequence[Expr]:
    steps, given = shape_of(x)[0], call.emit(ops.linear(x, weights.input, weights.input_bias))

    def step(time: Dim, state: State) -> State:
        current = ops.take(given, steps - 1 - time if reverse else time, 0)
        output, *rest = cell(current, ops.linear(state[0], weights.hidden, weights.hidden_bias), state)
        return output if weights.projection is None else ops.linear(output, weights.projection), *rest

    outputs, *final = _loop(call, steps, initial, step)
    return ops.flip(outputs, 0) if reverse else outputs, *final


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
        outputs = []
        for at in range(layer * directions, (layer + 1) * directions):
            own: list[Any] = parameters[at * each : (at + 1) * each]
            weights = _Weights(*(own if has_biases else [*own[:2], None, None, *own[2:]]))
            initial = [ops.take(part, at, 0) for part in (hidden if isinstance(hidden, list) else [hidden])]
            output, *final = _direction(call, cell, x, initial, weights, reverse=at % directions == 1)
            outputs.append(output)
            finals.append(final)
        x = ops.concat(outputs, -1) if bidirectional else outputs[0]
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
    outputs, *final = _direction(call, _lstm_cell, x, initial, weights, reverse)
    return [outputs, *(ops.reshape(part, shape_of(output)) for part in final), None]
