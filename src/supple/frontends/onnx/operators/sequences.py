"""Sequences whose length is known at compile time, as tuples; and optional values, which are present if given."""

from __future__ import annotations

from supple import ops
from supple.errors import SuppleIndexError, SuppleTypeError, UnsupportedError
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.operators.slicing import pieces
from supple.ir.expr import Constant, Expr, Tuple
from supple.ir.limits import ITEMS
from supple.ir.values import rank_of, shape_of
from supple.ops import validate


def _items(sequence: Expr) -> list[Expr]:
    if not isinstance(sequence, Tuple):
        raise SuppleTypeError(f"expected a sequence, not {sequence.type}")
    return list(sequence.fields)


def _position(node: Node, position: Expr, count: int, stop: int) -> int:
    at = node.scope.integer(position)
    if not isinstance(at, int):
        raise UnsupportedError("a position in a sequence must be known at compile time")
    if not -count <= at < stop:
        raise SuppleIndexError(f"position {at} is out of range for a sequence of {count}")
    return at


@converts("SequenceEmpty", "SequenceConstruct")
def construct(node: Node, *tensors: Expr, dtype: int = 0) -> Expr:
    return Tuple(tensors)


@converts("SequenceLength")
def length(node: Node, sequence: Expr) -> Expr:
    return Constant.snapshot(len(_items(sequence)), "int64")


@converts("SequenceAt")
def item(node: Node, sequence: Expr, position: Expr) -> Expr:
    items = _items(sequence)
    return items[_position(node, position, len(items), len(items))]


@converts("SequenceInsert")
def insert(node: Node, sequence: Expr, tensor: Expr, position: Expr | None = None) -> Expr:
    items = _items(sequence)
    items.insert(len(items) if position is None else _position(node, position, len(items), len(items) + 1), tensor)
    return Tuple(tuple(items))


@converts("SequenceErase")
def erase(node: Node, sequence: Expr, position: Expr | None = None) -> Expr:
    items = _items(sequence)
    del items[-1 if position is None else _position(node, position, len(items), len(items))]
    return Tuple(tuple(items))


@converts("ConcatFromSequence")
def concat(node: Node, sequence: Expr, *, axis: int, new_axis: int = 0) -> Expr:
    return (ops.stack if new_axis else ops.concat)(_items(sequence), axis)


@converts("SplitToSequence")
def split(node: Node, x: Expr, split: Expr | None = None, *, axis: int = 0, keepdims: int = 1) -> Expr:
    at = validate.axis(axis, rank_of(x))
    if split is not None and rank_of(split) > 0:
        return Tuple(tuple(pieces(node.scope, x, node.scope.sizes(split), at)))
    size, step = shape_of(x)[at], 1 if split is None else node.scope.size(split)
    if not isinstance(size, int) or not isinstance(step, int) or size > ITEMS * validate.integer(step, "split", 1):
        raise UnsupportedError(f"the length of a sequence must be known at compile time, and at most {ITEMS:,}")
    parts = pieces(node.scope, x, [min(step, size - start) for start in range(0, size, step)], at)
    return Tuple(tuple(parts if keepdims or split is not None else (ops.squeeze(part, at) for part in parts)))


@converts("OptionalHasElement")
def has_element(node: Node, x: Expr | None = None) -> Expr:
    return Constant.snapshot(x is not None)


@converts("OptionalGetElement")
def get_element(node: Node, x: Expr) -> Expr:
    return x
