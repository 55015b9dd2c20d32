"""Operators that read shapes, change them, or make a tensor of a given one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from supple import arith, dtypes, ops
from supple.arith import Dim
from supple.errors import SuppleValueError, UnsupportedError
from supple.frontends.onnx.axes import axis_count, with_axes
from supple.frontends.onnx.branches import Fork, Outcome
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.folding import holding, known_integers
from supple.frontends.onnx.scope import Integers, Scope, stretched
from supple.frontends.onnx.tensors import dtype_for
from supple.ir.expr import Constant, Expr
from supple.ir.types import show_shape
from supple.ir.values import cast, dtype_of, rank_of, reshaped, scalar, shape_of, size_of
from supple.ops import validate
from supple.ops.validate import require_count


@converts("Constant")
def constant(
    node: Node,
    *,
    value: Expr | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Expr:
    literals = (value_float, "float32"), (value_floats, "float32"), (value_int, "int64"), (value_ints, "int64")
    given = [
        x for x in (value, *(x if x is None else Constant.snapshot(x, dtype) for x, dtype in literals)) if x is not None
    ]
    if len(given) != 1:
        raise SuppleValueError(f"Constant needs one value, got {len(given)}")
    return given[0]


@converts("Shape")
def shape(node: Node, x: Expr, *, start: int = 0, end: int | None = None) -> Expr:
    sizes = shape_of(x)[start:end]
    return holding(sizes, [len(sizes)])


@converts("Size")
def size(node: Node, x: Expr) -> Expr:
    return holding([size_of(x)], [])


@converts("ConstantOfShape")
def constant_of_shape(node: Node, sizes: Expr, *, value: Constant | None = None) -> Expr:
    if value is None:
        return ops.zeros(node.scope.sizes(sizes))
    return ops.full(node.scope.sizes(sizes), node.scope.number(value), dtype_of(value))


@converts("EyeLike")
def eye_like(node: Node, x: Expr, *, dtype: int | None = None, k: int = 0) -> Expr:
    return ops.eye_like(x, k, None if dtype is None else dtype_for(dtype))


@converts("Range")
def arange(node: Node, start: Expr, limit: Expr, delta: Expr, *, stash_type: int = 1) -> Expr:
    scope, dtype = node.scope, dtype_of(start)
    step = scope.number(delta)
    if dtypes.is_integer(dtype) and isinstance(step, int):
        first, end = scope.integer(start), scope.integer(limit)
        if step == 1 and known_integers(scope.fold(limit)) is None:
            end = first + scope.named(arith.maximum(end - first, 0))
        return ops.arange(first, end, step, dtype)
    wide = dtype_for(stash_type) if dtypes.is_half(dtype) else dtype
    start, limit, delta = (cast(scalar(x), wide) for x in (start, limit, delta))
    if dtypes.is_float(wide):
        steps = ops.ceil(cast(limit - start, "float64") / cast(delta, "float64"))
        scope.assume(ops.isfinite(steps), "Range: the number of elements is not finite")
    else:
        steps = ops.negative((cast(start, "int64") - cast(limit, "int64")) // cast(delta, "int64"))
    count = scope.size(cast(ops.maximum(steps, 0), "int64"))
    return cast(start + ops.arange(count, dtype=wide) * delta, dtype)


def _reshaped_sizes(scope: Scope, own: Sequence[Dim], stated: Sequence[Dim], allows_zero: bool) -> list[Dim]:
    """The sizes that `stated` means: 0 is the size that the axis had, and -1 whatever the others leave.

    A symbolic size that cannot be negative is taken as it stands. It comes from a shape, so 0 means empty.
    """
    is_inferred = [arith.minimum(arith.maximum(-size, 0), 1) for size in stated]
    message = f"Reshape: {show_shape(own)} cannot take the shape {show_shape(stated)}"
    scope.check(arith.total(is_inferred), "<=", 1, message)
    sizes: list[Dim] = []
    for at, size in enumerate(stated):
        scope.check(-1, "<=", size, message)
        magnitude = arith.maximum(size, -size)
        if allows_zero or (not isinstance(size, int) and is_inferred[at] == 0):
            sizes.append(magnitude)
        elif at < len(own):
            sizes.append(magnitude + own[at] * (1 - arith.minimum(magnitude, 1)))
        else:
            scope.check(1, "<=", magnitude, message)
            sizes.append(magnitude)
    if all(isinstance(flag, int) for flag in is_inferred):
        return [-1 if flag else size for size, flag in zip(sizes, is_inferred, strict=True)]
    sizes = list(map(scope.named, sizes))
    rest = scope.named(arith.product(own) // arith.maximum(arith.product(sizes), 1))
    return [scope.named(size + (rest - 1) * flag) for size, flag in zip(sizes, is_inferred, strict=True)]


@converts("Reshape")
def reshape(node: Node, x: Expr, sizes: Expr, *, allowzero: int = 0) -> Expr:
    result = ops.reshape(x, _reshaped_sizes(node.scope, shape_of(x), node.scope.integers(sizes), bool(allowzero)))
    return reshaped(x, shape_of(result))


@converts("Flatten")
def flatten(node: Node, x: Expr, *, axis: int = 1) -> Expr:
    sizes = shape_of(x)
    at = axis if axis == len(sizes) else validate.axis(axis, len(sizes))
    return reshaped(x, (arith.product(sizes[:at]), arith.product(sizes[at:])))


def _squeezed(x: Expr, count: int, scope: Scope) -> Outcome:
    """`x` without the axes of size 1 among its first `count`. Each symbolic size may or may not be 1."""
    if count == 0:
        return [x]
    is_one = scope.bind(ops.equal(holding([shape_of(x)[count - 1]], []), Constant.snapshot(1, "int64")))

    def without(inner: Scope) -> Outcome:
        return _squeezed(ops.reshape(x, shape_of(x)[: count - 1] + shape_of(x)[count:]), count - 1, inner)

    if (known := scope.decided(is_one)) is not None:
        return without(scope) if known else _squeezed(x, count - 1, scope)
    return Fork(is_one, partial(_squeezed, x, count - 1), without, holds=False)


@converts("Squeeze")
def squeeze(node: Node, x: Expr, axes: Integers | None = None) -> Expr | Outcome:
    if axes is None:
        return _squeezed(x, rank_of(x), node.scope)
    return with_axes(node.scope, axes, rank_of(x), lambda _, chosen: ops.squeeze(x, chosen))


@converts("Unsqueeze")
def unsqueeze(node: Node, x: Expr, axes: Integers) -> Expr:
    return with_axes(node.scope, axes, rank_of(x) + axis_count(axes), lambda _, chosen: ops.expand_dims(x, chosen))


@converts("Transpose")
def transpose(node: Node, x: Expr, *, perm: Sequence[int] | None = None) -> Expr:
    return ops.permute_dims(x, perm)


@converts("Expand")
def expand(node: Node, x: Expr, sizes: Expr) -> Expr:
    target = node.scope.broadcast_shape(shape_of(x), stated := node.scope.sizes(sizes))
    for size, wanted in zip(reversed(stated), reversed(target), strict=False):
        message = f"Expand: {show_shape(shape_of(x))} does not broadcast with {show_shape(stated)}"
        node.scope.check((size - 1) * (size - wanted), "==", 0, message)
    x = stretched(x, target)
    return x if shape_of(x) == target else ops.broadcast_to(x, target)


@converts("Tile")
def tile(node: Node, x: Expr, repeats: Expr) -> Expr:
    require_count(counts := node.scope.sizes(repeats), rank_of(x), "repeats")
    return ops.tile(x, counts)


def _block_order(x: Expr, blocksize: int, mode: str) -> tuple[int, ...]:
    """Where the channel and the two offsets within a block lie, among three axes that split the depth."""
    validate.choice(mode, ("DCR", "CRD"), "mode")
    validate.integer(blocksize, "blocksize", 1)
    if rank_of(x) != 4:
        raise UnsupportedError(f"blocks are taken from images of 4 axes, not from {show_shape(shape_of(x))}")
    return (3, 1, 2) if mode == "DCR" else (1, 2, 3)


@converts("DepthToSpace")
def depth_to_space(node: Node, x: Expr, *, blocksize: int, mode: str = "DCR") -> Expr:
    channel, row, column = _block_order(x, blocksize, mode)
    batch, depth, height, width = shape_of(x)
    channels = depth // blocksize**2
    split = ops.reshape(x, (batch, *(channels if at == channel else blocksize for at in (1, 2, 3)), height, width))
    spread = ops.permute_dims(split, (0, channel, 4, row, 5, column))
    return ops.reshape(spread, (batch, channels, height * blocksize, width * blocksize))


@converts("SpaceToDepth")
def space_to_depth(node: Node, x: Expr, *, blocksize: int, mode: str = "DCR") -> Expr:
    order = sorted(zip(_block_order(x, blocksize, mode), (1, 3, 5), strict=True))
    batch, channels, height, width = shape_of(x)
    split = ops.reshape(x, (batch, channels, height // blocksize, blocksize, width // blocksize, blocksize))
    gathered = ops.permute_dims(split, (0, *(source for _, source in order), 2, 4))
    return ops.reshape(gathered, (batch, channels * blocksize**2, height // blocksize, width // blocksize))
