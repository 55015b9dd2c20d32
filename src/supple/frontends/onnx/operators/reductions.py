"""Reductions and running totals."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from supple import arith, dtypes, ops
from supple.arith import Dim
from supple.frontends.onnx.axes import axis_count, with_axes
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.scope import Integers, Scope
from supple.ir.expr import Expr
from supple.ir.values import along, cast, dtype_of, rank_of, shape_of
from supple.ops import validate

_Rule = Callable[[Expr, Sequence[int], bool], Expr]


def _count(x: Expr, axes: Sequence[int]) -> Dim:
    return arith.product(shape_of(x)[axis] for axis in axes)


def _extreme(largest: bool) -> _Rule:
    def rule(x: Expr, axes: Sequence[int], keep: bool) -> Expr:
        if arith.prove_le(1, _count(x, axes)):
            return (ops.max if largest else ops.min)(x, axes, keep)
        return ops.extreme(x, axes, keep, largest)

    return rule


def _mean(x: Expr, axes: Sequence[int], keep: bool) -> Expr:
    """The standard leaves the mean of no elements open, and ONNX Runtime makes it 0."""
    count = _count(x, axes)
    if dtypes.is_float(dtype_of(x)) and arith.prove_le(1, count):
        return ops.mean(x, axes, keep)
    total = ops.sum(cast(x, dtypes.widened(dtype_of(x))), axes, keep)
    return cast(ops.divide(total, arith.maximum(count, 1)), dtype_of(x))


def _in_floats(rule: _Rule) -> _Rule:
    def widened(x: Expr, axes: Sequence[int], keep: bool) -> Expr:
        dtype = dtype_of(x)
        return cast(rule(cast(x, dtypes.widened(dtype) if dtypes.is_float(dtype) else "float64"), axes, keep), dtype)

    return widened


_RULES: dict[str, _Rule] = {
    "ReduceSum": ops.sum,
    "ReduceProd": ops.prod,
    "ReduceMax": _extreme(largest=True),
    "ReduceMin": _extreme(largest=False),
    "ReduceMean": _mean,
    "ReduceL1": lambda x, axes, keep: ops.sum(ops.abs(x), axes, keep),
    "ReduceSumSquare": lambda x, axes, keep: ops.sum(ops.square(x), axes, keep),
    "ReduceL2": _in_floats(lambda x, axes, keep: ops.sqrt(ops.sum(ops.square(x), axes, keep))),
    "ReduceLogSum": _in_floats(lambda x, axes, keep: ops.log(ops.sum(x, axes, keep))),
    "ReduceLogSumExp": _in_floats(ops.logsumexp),
}


def _reduction(rule: _Rule) -> Callable[..., Expr]:
    def convert(
        node: Node, x: Expr, axes: Integers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Expr:
        if axes is None or axis_count(axes) == 0:
            axes = [] if noop_with_empty_axes else list(range(rank_of(x)))
        return with_axes(node.scope, axes, rank_of(x), lambda _, chosen: rule(x, chosen, bool(keepdims)))

    return convert


def _position(op: Callable[[Expr, int, bool], Expr]) -> Callable[..., Expr]:
    def convert(node: Node, x: Expr, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Expr:
        if not select_last_index:
            return op(x, axis, bool(keepdims))
        from_end = op(ops.flip(x, axis), axis, bool(keepdims))
        return ops.subtract(shape_of(x)[axis] - 1, from_end)

    return convert


def _running(op: Callable[..., Expr]) -> Callable[..., Expr]:
    def convert(node: Node, x: Expr, axis: Expr, *, exclusive: int = 0, reverse: int = 0) -> Expr:
        def build(_: Scope, axes: tuple[int, ...]) -> Expr:
            (at,) = axes
            totals = op(ops.flip(x, at) if reverse else x, at, exclusive=bool(exclusive))
            return ops.flip(totals, at) if reverse else totals

        return with_axes(node.scope, axis, rank_of(x), build)

    return convert


for _name, _rule in _RULES.items():
    converts(_name)(_reduction(_rule))
converts("ArgMax")(_position(ops.argmax))
converts("ArgMin")(_position(ops.argmin))
converts("CumSum")(_running(ops.cumsum))
converts("CumProd")(_running(ops.cumprod))


def _over_rows(node: Node, x: Expr, axis: int | None, rule: Callable[[Expr, int], Expr]) -> Expr:
    """Before opset 13, a row is all the axes from `axis` on."""
    shape = shape_of(x)
    at = validate.axis((-1 if node.version >= 13 else 1) if axis is None else axis, len(shape))
    if node.version >= 13 or at == len(shape) - 1:
        return rule(x, at)
    return ops.reshape(rule(ops.reshape(x, (*shape[:at], arith.product(shape[at:]))), at), shape)


@converts("Softmax")
def softmax(node: Node, x: Expr, *, axis: int | None = None) -> Expr:
    return _over_rows(node, x, axis, ops.nn.softmax)


@converts("LogSoftmax")
def log_softmax(node: Node, x: Expr, *, axis: int | None = None) -> Expr:
    return _over_rows(node, x, axis, ops.nn.precise_log_softmax)


@converts("Hardmax")
def hardmax(node: Node, x: Expr, *, axis: int | None = None) -> Expr:
    def rule(rows: Expr, at: int) -> Expr:
        size, rank = shape_of(rows)[at], rank_of(rows)
        # An empty row has no maximum, so it gets one element.
        filled = ops.nn.pad(rows, [*[0, 0] * at, 0, arith.maximum(1 - size, 0), *[0, 0] * (rank - 1 - at)])
        return cast(ops.equal(along(ops.arange(size), at, rank), ops.argmax(filled, at, True)), dtype_of(x))

    return _over_rows(node, x, axis, rule)
