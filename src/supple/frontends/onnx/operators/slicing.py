"""Parts of tensors, and tensors made of parts."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from supple import arith, ops
from supple.arith import Dim
from supple.frontends.onnx.axes import with_axes
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.folding import known_integers
from supple.frontends.onnx.scope import Integers, Scope
from supple.ir.expr import Expr
from supple.ir.values import cast, dtype_of, rank_of, shape_of
from supple.ops import validate
from supple.ops.slicing import clamped
from supple.ops.validate import require_count

_FAR = 1 << 48  # beyond the end of any axis, and safe to compute with
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def _bounds(scope: Scope, x: Integers) -> tuple[Dim, ...]:
    """Positions or steps, among which the limits of int64 are usual."""
    if isinstance(x, Expr) and known_integers(x) is None:
        x = ops.clip(cast(x, "int64"), -_FAR, _FAR)
    return scope.integers(x)


def _sliced(scope: Scope, x: Expr, axis: int, start: Dim, end: Dim, step: Dim) -> Expr:
    size = shape_of(x)[axis]
    first_backwards = arith.minimum(arith.maximum(clamped(start, size, -1), 0), size - 1)
    if isinstance(step, int):
        # Going backwards, ONNX moves a start before the axis onto its first element, where Python takes nothing.
        step = max(min(step, _FAR), -_FAR)
        part = ops.strided_slice(x, [axis], [start if step > 0 else first_backwards], [end], [step])
        return x if step == 1 and shape_of(part) == shape_of(x) else part
    stride, forwards = scope.named(arith.maximum(step, -step)), scope.named(arith.minimum(arith.maximum(step, 0), 1))
    scope.check(1, "<=", stride, "Slice: a step cannot be 0")
    first = forwards * clamped(start, size) + (1 - forwards) * first_backwards
    last = forwards * clamped(end, size) + (1 - forwards) * clamped(end, size, -1)
    distance = scope.named(arith.maximum((last - first) * (2 * forwards - 1), 0))
    positions = ops.arange(scope.named(arith.ceildiv(distance, arith.maximum(stride, 1))))
    return ops.take(x, ops.add(ops.multiply(positions, step), first), axis)


@converts("Slice")
def slice_(
    node: Node, x: Expr, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Expr | None = None
) -> Expr:
    firsts, lasts = _bounds(node.scope, starts), _bounds(node.scope, ends)
    strides = (1,) * len(firsts) if steps is None else _bounds(node.scope, steps)
    require_count(lasts, len(firsts), "ends")
    require_count(strides, len(firsts), "steps")

    def build(scope: Scope, chosen: tuple[int, ...]) -> Expr:
        require_count(chosen, len(firsts), "axes")
        result = x
        for bounds in zip(chosen, firsts, lasts, strides, strict=True):
            result = _sliced(scope, result, *bounds)
        return result

    return with_axes(node.scope, list(range(len(firsts))) if axes is None else axes, rank_of(x), build, ordered=True)


def pieces(scope: Scope, x: Expr, lengths: Sequence[Dim], axis: int) -> list[Expr]:
    size = shape_of(x)[axis]
    scope.check(arith.total(lengths), "==", size, f"the parts {list(lengths)} do not add up to the size {size}")
    starts: list[Dim] = [0, *accumulate(lengths)]
    return [ops.narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@converts("Split")
def split(node: Node, x: Expr, split: Integers | None = None, *, axis: int = 0, num_outputs: int = 0) -> list[Expr]:
    at, count = validate.axis(axis, rank_of(x)), len(node.used)
    lengths, size = [] if split is None else list(node.scope.sizes(split)), shape_of(x)[at]
    if not lengths and num_outputs:
        require_count(node.used, num_outputs, "the list of outputs")
        lengths = [arith.ceildiv(size, count)] * (count - 1)
        lengths.append(size - arith.total(lengths))
    lengths = lengths or [size // count] * count
    require_count(lengths, count, "split")
    return pieces(node.scope, x, lengths, at)


@converts("Concat")
def concat(node: Node, *tensors: Expr, axis: int) -> Expr:
    return tensors[0] if len(tensors) == 1 else ops.concat(tensors, axis)


def _padded(x: Expr, widths: Sequence[Dim], mode: str, value: Expr | float) -> Expr:
    if mode != "constant":
        # What a negative width crops is gone before the rest is mirrored or wrapped.
        if not all(arith.prove_le(0, width) for width in widths):
            x = ops.nn.pad(x, [arith.minimum(width, 0) for width in widths])
        return ops.nn.pad(x, [arith.maximum(width, 0) for width in widths], _PAD_MODES[mode])
    if not isinstance(value, Expr):
        return ops.nn.pad(x, widths, pad_value=value)
    return ops.where(ops.nn.pad(ops.ones(shape_of(x), "bool"), widths), ops.nn.pad(x, widths), cast(value, dtype_of(x)))


@converts("Pad", since=2)
def pad(
    node: Node,
    x: Expr,
    pads: Integers,
    value: Expr | float | None = None,
    axes: Integers | None = None,
    *,
    mode: str = "constant",
) -> Expr:
    validate.choice(mode, _PAD_MODES, "mode")
    stated, rank = node.scope.integers(pads), rank_of(x)
    is_absent = value is None or (isinstance(value, Expr) and 0 in shape_of(value))
    filler = 0 if value is None or is_absent else node.scope.number(value) if isinstance(value, Expr) else value

    def build(_: Scope, chosen: tuple[int, ...]) -> Expr:
        require_count(stated, 2 * len(chosen), "pads")
        sides = {axis: stated[at :: len(chosen)] for at, axis in enumerate(chosen)}
        return _padded(x, [width for axis in range(rank) for width in sides.get(axis, (0, 0))], mode, filler)

    return with_axes(node.scope, list(range(rank)) if axes is None else axes, rank, build, ordered=True)


@converts("Trilu")
def triangle(node: Node, x: Expr, k: Expr | None = None, *, upper: int = 1) -> Expr:
    return (ops.triu if upper else ops.tril)(x, 0 if k is None else _bounds(node.scope, k)[0])
