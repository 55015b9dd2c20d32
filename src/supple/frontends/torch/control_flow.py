"""Higher-order operators: `torch.cond` is an `if`, `while_loop` a recursive closure, and mere regions are inlined.

Scalars cross the edge of a branch or a loop as 0-d tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule

from supple import arith
from supple.arith import Dim, Symbol
from supple.frontends.torch.convert import Declined
from supple.ir.expr import Block, Constant, Expr, Function, If, Invoke, Tuple, Var
from supple.ir.relations import if_type
from supple.ir.types import FuncType, TensorType, TupleType
from supple.ir.values import cast
from supple.ir.walk import is_pure
from supple.ops.arithmetic import greater, subtract
from supple.ops.creation import full
from supple.ops.define import fields_of
from supple.ops.reshaping import reshape

if TYPE_CHECKING:
    from supple.frontends.torch.importer import Importer

_LOOP_DEPTH = 48  # allows 2**49 - 1 iterations


def is_region(op: object) -> bool:
    """Whether it only marks some calls, which are then imported like any others."""
    regions = "wrap_with_set_grad_enabled", "wrap_with_autocast", "invoke_subgraph"
    return isinstance(op, HigherOrderOperator) and op.__name__ in regions


def convert(importer: Importer, op: HigherOrderOperator, args: Sequence[Any], examples: Any) -> list[Any]:
    match op.__name__, args:
        case "wrap_with_set_grad_enabled", (_, body, *operands):
            return importer.call(body, operands)
        case "wrap_with_autocast", (_, _, False, _, body, *operands):
            return importer.call(body, operands)
        case "invoke_subgraph", (body, _, *operands):
            if any("unbacked_bindings" in node.meta for node in body.graph.nodes):
                raise Declined("sizes that depend on data, which its calls would share")
            return importer.call(body, operands)
        case "cond", (condition, then, otherwise, operands):
            result = _cond(importer, condition, then, otherwise, operands)
        case "while_loop", (condition, body, carried, captured):
            result = _while_loop(importer, condition, body, carried, captured)
        case _:
            raise Declined
    fields = fields_of(importer.bindings.emit(result, op.__name__))
    return [importer.adopt(field, example) for field, example in zip(fields, examples, strict=True)]


def _as_tensor(importer: Importer, value: Any) -> Expr:
    if isinstance(value, Expr):
        return value
    if value is None:  # a gradient that neither branch has
        return Tuple()
    dtype = "bool" if isinstance(value, bool | torch.SymBool) else "int64"
    return importer.scalars.tensor(value, "float64" if isinstance(value, float | torch.SymFloat) else dtype)


def _truth(importer: Importer, value: Any) -> Expr:
    return importer.bindings.atom(reshape(cast(_as_tensor(importer, value), "bool"), ()))


def _finish(importer: Importer, results: Sequence[Any]) -> Block:
    result = importer.bindings.atom([_as_tensor(importer, value) for value in results])
    return Block(tuple(importer.bindings.items), result)


def _visible(importer: Importer) -> list[Symbol]:
    return arith.symbols_of(value for value in importer.scalars.known.values() if not isinstance(value, Expr))


def _cond(importer: Importer, condition: Any, then: GraphModule, otherwise: GraphModule, operands: Any) -> Expr:
    def branch(module: GraphModule) -> Block:
        inner = importer.nested()
        return _finish(inner, inner.call(module, operands))

    truth, blocks = _truth(importer, condition), (branch(then), branch(otherwise))
    return If(truth, *blocks, if_type(*blocks, _visible(importer)))


def choose(
    importer: Importer, holds: Dim, then: Callable[[Importer], list[Any]], otherwise: Callable[[Importer], list[Any]]
) -> list[Any]:
    """The values that `then` imports where `holds` is 1, and those of `otherwise` where it is 0."""

    def branch(values: Callable[[Importer], list[Any]]) -> Block:
        inner = importer.nested()
        result = inner.bindings.atom(values(inner))
        return Block(tuple(inner.bindings.items), result)

    truth, blocks = importer.bindings.atom(greater(full((), holds, "int64"), 0)), (branch(then), branch(otherwise))
    chosen = importer.bindings.emit(If(truth, *blocks, if_type(*blocks, _visible(importer))))
    return list(map(importer.bindings.atom, fields_of(chosen)))


def _while_loop(importer: Importer, condition: GraphModule, body: GraphModule, carried: Any, captured: Any) -> Expr:
    """Recurses as a binary tree, so that stack and memory stay bounded however long the loop runs.

    def loop(depth, state):
        if condition(state):
            state = body(state)
            if depth > 0:
                state = loop(depth - 1, loop(depth - 1, state))
        return state
    """
    initial = [importer.bindings.atom(_as_tensor(importer, value)) for value in carried]
    depth, state = Var("depth", TensorType((), "int64")), [Var("state", value.type) for value in initial]
    state_type = TupleType(tuple(value.type for value in state))
    loop = Var("loop", FuncType((depth.type, *state_type.fields), state_type))

    whole = importer.nested()
    (holds,) = whole.call(condition, [*state, *captured])
    running = _truth(whole, holds)
    step = whole.nested()
    updated = [step.bindings.atom(_as_tensor(step, value)) for value in step.call(body, [*state, *captured])]
    if [value.type for value in updated] != list(state_type.fields):
        raise Declined("a state whose shape changes")
    if not all(is_pure(binding.value) for binding in (*whole.bindings.items, *step.bindings.items)):
        raise Declined("random numbers")

    recursion = step.nested()
    deeper, later = recursion.bindings.atom(subtract(depth, 1)), tuple(updated)
    for _ in range(2):
        later = fields_of(recursion.bindings.emit(Invoke(loop, (deeper, *later), state_type)))
    rest = If(greater(depth, 0), _finish(recursion, later), Block((), Tuple(tuple(updated))), state_type)
    stepped = _finish(step, fields_of(step.bindings.emit(rest)))
    final = whole.bindings.emit(If(running, stepped, Block((), Tuple(tuple(state))), state_type))
    importer.bindings.emit(Function((depth, *state), Block(tuple(whole.bindings.items), final), state_type), loop)
    return Invoke(loop, (Constant.snapshot(_LOOP_DEPTH, "int64"), *initial), state_type)
