"""Fourier transforms, as float64 products with the matrix of the transform. A last axis of 2 holds complex numbers."""

from __future__ import annotations

import math

from supple import ops
from supple.arith import Dim
from supple.errors import SuppleValueError, UnsupportedError
from supple.frontends.onnx.axes import with_axes
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.scope import Scope
from supple.frontends.onnx.tensors import dtype_for
from supple.ir.expr import Expr
from supple.ir.values import along, cast, dtype_of, moved, rank_of, scalar, shape_of, size_of


def _transformed(x: Expr, length: Dim, inverse: bool, onesided: bool) -> Expr:
    """The transform of `length` points along the last axis but one, which is cut or padded with zeros to fit."""
    *_, given, parts = shape_of(x)
    if not isinstance(parts, int) or parts not in (1, 2):
        raise SuppleValueError(f"the last axis of a signal must have the size 1 or 2, not {parts}")
    half = length // 2 + 1
    sources, results = (half if onesided and inverse else length), (half if onesided and not inverse else length)
    signal = ops.nn.pad(cast(x, "float64"), [*[0, 0] * (rank_of(x) - 2), 0, sources - given, 0, 0])
    # Whole turns are taken off in integers, so that long signals keep their precision.
    turns = cast(ops.floor_mod(ops.outer(ops.arange(results), ops.arange(sources)), length), "float64")
    angles = ops.divide(turns, length) * (math.tau if inverse else -math.tau)
    cosine, sine = ops.cos(angles), ops.sin(angles)
    matrix = ops.stack([ops.stack([cosine, -sine][:parts], -1), ops.stack([sine, cosine][:parts], -1)], 1)
    if onesided and inverse:  # the result is real, and each point stands for its mirror image too, unless it is that
        is_own_image = ops.equal(ops.floor_mod(ops.arange(sources) * 2, length), 0)
        matrix = ops.narrow(matrix, 1, 0, 1) * ops.expand_dims(2 - cast(is_own_image, "float64"), -1)
    matrix = ops.divide(matrix, length) if inverse else matrix
    return cast(ops.einsum([signal, matrix], "...np,kqnp->...kq"), dtype_of(x))


@converts("DFT")
def fourier_transform(
    node: Node,
    x: Expr,
    length: Expr | None = None,
    axis: Expr | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Expr:
    if inverse and not onesided and dtype_of(x) != "float64":
        # The standard's expected results carry the rounding of one particular FFT, beyond its own tolerance.
        raise UnsupportedError(f"Supple supports the two-sided inverse DFT in float64 only, not in {dtype_of(x)}")
    rank, stated = rank_of(x), None if length is None else node.scope.size(length)

    def build(scope: Scope, axes: tuple[int, ...]) -> Expr:
        (at,) = axes
        given = shape_of(x)[at]
        points = stated if stated is not None else 2 * (given - 1) if onesided and inverse else given
        scope.check(1, "<=", points, "DFT: the length must be positive")
        return moved(_transformed(moved(x, at, rank - 2), points, bool(inverse), bool(onesided)), rank - 2, at)

    # The last axis is no choice, so a negative axis counts from one further.
    axis = (-2 if node.version >= 20 else 1) if axis is None else axis
    chosen = node.scope.fold(axis if isinstance(axis, Expr) else ops.full((), axis))
    return with_axes(node.scope, node.scope.fold(ops.where(chosen < 0, chosen + rank, chosen)), rank - 1, build)


@converts("STFT")
def short_time_transform(
    node: Node, x: Expr, step: Expr, window: Expr | None = None, length: Expr | None = None, *, onesided: int = 1
) -> Expr:
    scope, total = node.scope, shape_of(x)[1]
    x = ops.expand_dims(x, -1) if rank_of(x) == 2 else x  # as `torch.onnx` writes a real signal
    hop, points = scope.size(step), scope.size(length) if length else size_of(window) if window else total
    scope.check(1, "<=", hop, "STFT: the step must be positive")
    scope.check(points, "<=", total, "STFT: a frame is longer than the signal")
    starts = ops.multiply(ops.arange(scope.named((total - points) // hop + 1)), hop)
    frames = ops.take(x, ops.expand_dims(starts, 1) + ops.arange(points), 1)
    return _transformed(frames * ops.expand_dims(window, 1) if window else frames, points, False, bool(onesided))


@converts("MelWeightMatrix")
def mel_weights(
    node: Node, bands: Expr, length: Expr, rate: Expr, low: Expr, high: Expr, *, output_datatype: int = 1
) -> Expr:
    """Triangles whose corners are evenly spaced in `log(1 + hertz / 700)`, and rounded down to bins."""
    count, points = node.scope.size(bands), node.scope.size(length)
    first, last = (ops.log1p(cast(scalar(x), "float64") / 700) for x in (low, high))
    hertz = ops.expm1(ops.arange(count + 2, dtype="float64") * ops.divide(last - first, count + 2) + first) * 700
    corners = ops.floor(ops.multiply(hertz, points + 1) / cast(scalar(rate), "float64"))
    left, peak, right = (ops.narrow(corners, 0, start, count) for start in range(3))
    bins = along(ops.arange(points // 2 + 1, dtype="float64"), 0, 2)
    slopes = ops.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return cast(ops.where(ops.equal(bins, peak), 1, ops.maximum(slopes, 0)), dtype_for(output_datatype))
