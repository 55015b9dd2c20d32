"""`If`, `Loop` and `Scan`."""

from __future__ import annotations

from collections.abc import Sequence

from supple import dtypes, ops
from supple.errors import SuppleValueError
from supple.frontends.onnx.convert import Node, Subgraph, converts
from supple.frontends.onnx.loops import TRUE, Iteration, iterate
from supple.frontends.onnx.scope import Scope
from supple.frontends.onnx.values import moved, require_count
from supple.ir.expr import Constant, Expr
from supple.ir.values import rank_of, shape_of
from supple.ops import validate

_ENDLESS = Constant.snapshot(dtypes.limits("int64")[1], "int64")


@converts("If")
def branch(node: Node, condition: Expr, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Expr]:
    return node.scope.branch(condition, then_branch, else_branch)


def _require_results(results: Sequence[Expr], least: int) -> None:
    if len(results) < least:
        raise SuppleValueError(f"the body must give at least {least} results, but gives {len(results)}")


@converts("Loop")
def loop(
    node: Node, count: Expr | None = None, going: Expr | None = None, *initial: Expr, body: Subgraph
) -> list[Expr]:
    def step(scope: Scope, at: Expr, state: Sequence[Expr]) -> Iteration:
        results = body(scope, [at, TRUE, *state])
        _require_results(results, 1 + len(state))
        return Iteration(results[0], results[1 : 1 + len(state)], results[1 + len(state) :])

    return iterate(node.scope, count or _ENDLESS, going or TRUE, initial, step)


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
        results = body(scope, [*state, *slices])
        _require_results(results, len(state))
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
