"""`If`, `Loop` and `Scan`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from supple import dtypes, ops
from supple.errors import SuppleValueError
from supple.frontends.onnx.branches import Fork, Outcome, met_or_forked, settled
from supple.frontends.onnx.convert import Node, Subgraph, converts
from supple.frontends.onnx.loops import TRUE, ChangingRankError, Iteration, Step, iterate
from supple.frontends.onnx.packing import Form, common_form, flattened, is_sequence, restored
from supple.frontends.onnx.scope import Scope
from supple.ir.expr import Constant, Expr, Var
from supple.ir.values import dtype_of, moved, rank_of, scalar, shape_of
from supple.ops import validate
from supple.ops.validate import require_count

_ZERO = Constant.snapshot(0, "int64")
_ENDLESS = Constant.snapshot(dtypes.limits("int64")[1], "int64")


@converts("If")
def branch(node: Node, condition: Expr, *, then_branch: Subgraph, else_branch: Subgraph) -> Outcome:
    return met_or_forked(node.scope, Fork(condition, then_branch, else_branch))


def _results(scope: Scope, body: Subgraph, inputs: Sequence[Expr], least: int) -> list[Expr]:
    results = settled(scope, body(scope, inputs))
    if len(results) < least:
        raise SuppleValueError(f"the body must give at least {least} results, but gives {len(results)}")
    return results


def _with_sequences(scope: Scope, count: Expr, going: Expr, initial: Sequence[Expr], step: Step) -> list[Expr]:
    """`iterate`, for a state that may hold sequences. It is built again until their forms fit what a step gives."""

    def forms_of(before: Sequence[Expr], after: Sequence[Expr]) -> list[Form | None]:
        return [common_form(scope, pair) if is_sequence(pair[0]) else None for pair in zip(before, after, strict=True)]

    def flat_step(inner: Scope, at: Expr, tensors: Sequence[Expr]) -> Iteration:
        result = step(inner, at, state := restored(tensors, forms))
        needed[:] = forms_of(state, result.state)
        return replace(result, state=flattened(inner, result.state, forms))

    if not any(map(is_sequence, initial)):
        return iterate(scope, count, going, initial, step)
    # An empty sequence has no form, so a first step has to show it.
    needed = forms_of(initial, step(scope.nested(), Var("at", _ZERO.type), initial).state)
    while True:
        forms, trial = list(needed), scope.nested()
        results = iterate(trial, count, going, flattened(trial, initial, forms), flat_step)
        if needed == forms:
            scope.absorb(trial)
            return restored(results, forms)


@converts("Loop")
def loop(node: Node, count: Expr | None = None, going: Expr | None = None, *initial: Expr, body: Subgraph) -> Outcome:
    def step(scope: Scope, at: Expr, state: Sequence[Expr]) -> Iteration:
        results = _results(scope, body, [at, TRUE, *state], 1 + len(state))
        return Iteration(results[0], results[1 : 1 + len(state)], results[1 + len(state) :])

    limit, start = _ENDLESS if count is None else scalar(count), TRUE if going is None else scalar(going)
    try:
        return _with_sequences(node.scope, limit, start, initial, step)
    except ChangingRankError:  # as when a sum starts from a scalar. The first step then stands apart.
        pass

    def some_steps(scope: Scope) -> list[Expr]:
        first = step(scope, _ZERO, initial)
        rest = _with_sequences(scope, limit - 1, first.going, first.state, lambda s, at, x: step(s, at + 1, x))
        outputs = zip(first.outputs, rest[len(initial) :], strict=True)
        return [*rest[: len(initial)], *(ops.concat([ops.expand_dims(one, 0), more]) for one, more in outputs)]

    def no_steps(scope: Scope) -> list[Expr]:
        outputs = step(scope.nested(), _ZERO, initial).outputs
        shapes = [scope.agreed(shape_of(x), shape_of(x)) for x in outputs]
        empty = [
            ops.zeros([0, *(n or 0 for n in sizes)], dtype_of(x)) for x, sizes in zip(outputs, shapes, strict=True)
        ]
        return [*initial, *empty]

    return Fork(node.scope.bind(ops.logical_and(start, limit > 0)), some_steps, no_steps)


def _per_tensor(values: Sequence[int], count: int, name: str) -> Sequence[int]:
    require_count(values := values or [0] * count, count, name)
    return values


@converts("Scan", since=9)
def scan(
    node: Node,
    *inputs: Expr,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Expr]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise SuppleValueError(f"num_scan_inputs must be from 1 to {len(inputs)}, not {num_scan_inputs}")
    initial, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    axes = _per_tensor(scan_input_axes, len(scanned), "scan_input_axes")
    directions = _per_tensor(scan_input_directions, len(scanned), "scan_input_directions")
    length, *others = (shape_of(x)[validate.axis(axis, rank_of(x))] for x, axis in zip(scanned, axes, strict=True))
    for other in others:
        node.scope.check(length, "==", other, f"Scan: the inputs have the lengths {length} and {other}")

    def step(scope: Scope, at: Expr, state: Sequence[Expr]) -> Iteration:
        slices = (
            scope.bind(ops.take(x, ops.subtract(length - 1, at) if backwards else at, axis))
            for x, axis, backwards in zip(scanned, axes, directions, strict=True)
        )
        results = _results(scope, body, [*state, *slices], len(state))
        return Iteration(TRUE, results[: len(state)], results[len(state) :])

    results = iterate(node.scope, ops.full((), length, "int64"), TRUE, initial, step)
    stacks = [node.scope.sized(x, (length, *shape_of(x)[1:])) for x in results[len(initial) :]]
    placed = zip(
        stacks,
        _per_tensor(scan_output_axes, len(stacks), "scan_output_axes"),
        _per_tensor(scan_output_directions, len(stacks), "scan_output_directions"),
        strict=True,
    )
    return results[: len(initial)] + [
        moved(ops.flip(x, 0) if backwards else x, 0, validate.axis(axis, rank_of(x))) for x, axis, backwards in placed
    ]


@converts("Scan", since=8)
def batched_scan(
    node: Node,
    lengths: Expr | None,
    *inputs: Expr,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Expr]:
    """Each input starts with a batch axis. Past the length of its sequence, an output is 0."""
    (batch, longest), carried = shape_of(inputs[-1])[:2], len(inputs) - num_scan_inputs

    def sample(scope: Scope, at: Expr, _: Sequence[Expr]) -> Iteration:
        length = longest if lengths is None else scope.size(ops.take(lengths, at))
        own = [ops.take(x, at, 0) for x in inputs]
        own[carried:] = [ops.narrow(x, 0, 0, length) for x in own[carried:]]
        results = scan(
            replace(node, scope=scope),
            *own,
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )
        padded = [ops.nn.pad(x, [0, longest - length, *[0, 0] * (rank_of(x) - 1)]) for x in results[carried:]]
        return Iteration(TRUE, [], [*results[:carried], *padded])

    stacks = iterate(node.scope, ops.full((), batch, "int64"), TRUE, [], sample)
    return [node.scope.sized(x, (batch, *shape_of(x)[1:])) for x in stacks]
