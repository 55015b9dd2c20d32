"""Sequences, which are tuples while their length and positions are known; and optional values, present if given."""

from __future__ import annotations

from dataclasses import replace

from supple import arith, ops
from supple.arith import Dim
from supple.errors import SuppleIndexError, SuppleTypeError
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.folding import holding, known_integers
from supple.frontends.onnx.operators.slicing import pieces
from supple.frontends.onnx.packing import Form, Packed, common_form, packed, packed_parts
from supple.frontends.onnx.scope import Scope
from supple.ir.expr import Constant, Expr, Tuple
from supple.ir.limits import ITEMS, RANK
from supple.ir.values import cast, moved, rank_of, shape_of, size_of
from supple.ops import validate
from supple.ops.slicing import wrapped


def _length(sequence: Expr) -> Dim:
    if not isinstance(sequence, Tuple | Packed):
        raise SuppleTypeError(f"expected a sequence, not {sequence.type}")
    return len(sequence.fields) if isinstance(sequence, Tuple) else sequence.length


def _position(scope: Scope, sequence: Expr, position: Expr | int, beyond: int = 0) -> Dim:
    """A position that counts from the front, and lies at most `beyond` past the last item."""
    at, count = scope.integer(position), _length(sequence)
    message = f"position {at} is out of range for a sequence of {count}"
    if arith.prove_lt(at, -count) or arith.prove_le(count + beyond, at):
        raise SuppleIndexError(message)
    scope.check(-count, "<=", at, message)
    scope.check(at + 1, "<=", count + beyond, message)
    return scope.named(wrapped(at, count))


def _spliced(scope: Scope, sequence: Expr, start: Dim, stop: Dim, new: Tuple) -> Expr:
    if isinstance(sequence, Tuple) and isinstance(start, int) and isinstance(stop, int):
        return Tuple((*sequence.fields[:start], *new.fields, *sequence.fields[stop:]))
    form = common_form(scope, [sequence, new])
    return packed(scope, sequence, form).spliced(scope, start, stop, packed(scope, new, form))


@converts("SequenceEmpty", "SequenceConstruct")
def construct(node: Node, *tensors: Expr, dtype: int = 0) -> Expr:
    return Tuple(tensors)


@converts("SequenceLength")
def length(node: Node, sequence: Expr) -> Expr:
    return holding([_length(sequence)], [])


@converts("SequenceAt")
def item(node: Node, sequence: Expr, position: Expr) -> Expr:
    at = _position(node.scope, sequence, position)
    if isinstance(sequence, Tuple) and isinstance(at, int):
        return sequence.fields[at]
    return packed(node.scope, sequence).item(node.scope, at)


@converts("SequenceInsert")
def insert(node: Node, sequence: Expr, tensor: Expr, position: Expr | None = None) -> Expr:
    at = _length(sequence) if position is None else _position(node.scope, sequence, position, beyond=1)
    return _spliced(node.scope, sequence, at, at, Tuple((tensor,)))


@converts("SequenceErase")
def erase(node: Node, sequence: Expr, position: Expr | None = None) -> Expr:
    at = _position(node.scope, sequence, -1 if position is None else position)
    return _spliced(node.scope, sequence, at, at + 1, Tuple())


@converts("ConcatFromSequence")
def concat(node: Node, sequence: Expr, *, axis: int, new_axis: int = 0) -> Expr:
    if isinstance(sequence, Tuple):
        return (ops.stack if new_axis else ops.concat)(sequence.fields, axis)
    if not new_axis:
        return packed(node.scope, sequence).concatenated(node.scope, axis)
    stack = packed(node.scope, sequence).stacked(node.scope)
    return moved(stack, 0, validate.axis(axis, rank_of(stack)))


@converts("SplitToSequence")
def split(node: Node, x: Expr, split: Expr | None = None, *, axis: int = 0, keepdims: int = 1) -> Expr:
    scope, at = node.scope, validate.axis(axis, rank_of(x))
    size, drops = shape_of(x)[at], split is None and not keepdims
    if split is not None and rank_of(split) > 0:
        if known_integers(split) is not None or size_of(split) in range(2 * RANK + 1):
            return Tuple(tuple(pieces(scope, x, scope.sizes(split), at)))
        width = scope.filling(split)
        return packed_parts(scope, x, cast(split, "int64"), at, None if width is None else int(width))
    step = 1 if split is None else scope.size(split)
    scope.check(1, "<=", step, "SplitToSequence: the parts cannot be empty")
    if isinstance(size, int) and isinstance(step, int) and size <= ITEMS * step:
        parts = pieces(scope, x, [min(step, size - start) for start in range(0, size, step)], at)
        return Tuple(tuple(ops.squeeze(part, at) if drops else part for part in parts))
    starts = ops.multiply(ops.arange(scope.named(arith.ceildiv(size, arith.maximum(step, 1)))), step)
    sequence = packed_parts(scope, x, ops.minimum(ops.subtract(size, starts), step), at, 1 if step == 1 else None)
    if not drops:
        return sequence
    kept = [axis for axis in range(rank_of(x)) if axis != at]
    form = Form(sequence.form.dtype, tuple(sequence.form.sizes[axis] for axis in kept))
    return replace(sequence, shapes=scope.bind(ops.take(sequence.shapes, holding(kept, [len(kept)]), 1)), form=form)


@converts("OptionalHasElement")
def has_element(node: Node, x: Expr | None = None) -> Expr:
    return Constant.snapshot(x is not None)


@converts("OptionalGetElement")
def get_element(node: Node, x: Expr) -> Expr:
    return x
