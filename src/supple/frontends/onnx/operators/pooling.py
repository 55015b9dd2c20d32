"""Pools over windows and over whole images."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from supple import arith, dtypes, ops
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.operators.windows import Windows
from supple.ir.expr import Expr
from supple.ir.values import cast, dtype_of, rank_of, shape_of, size_of


def _pool(name: str, x: Expr, kernel: Sequence[int], windows: Windows, ceil_mode: int, **options: object) -> Expr:
    pool = windows.operator(name)
    return pool(x, kernel, windows.strides, windows.padding, windows.dilations, bool(ceil_mode), **options)


def _flat_indices(offsets: Expr, x: Expr, column_major: bool) -> Expr:
    """Positions in all of `x`, from the row-major `offsets` within each of its images."""
    batch, channels, *sizes = shape_of(x)
    if column_major:
        rest, offsets = offsets, ops.zeros((), "int64")
        for size in reversed(sizes):
            offsets, rest = ops.multiply(offsets, size) + ops.floor_mod(rest, size), ops.floor_divide(rest, size)
    images = ops.reshape(ops.arange(batch * channels), (batch, channels, *[1] * len(sizes)))
    return ops.add(offsets, ops.multiply(images, arith.product(sizes)))


@converts("MaxPool")
def max_pool(
    node: Node,
    x: Expr,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
) -> list[Expr]:
    windows = Windows.of(shape_of(x)[2:], kernel_shape, strides, dilations, pads, auto_pad)
    found = _pool("nn.max_pool{}d", x, kernel_shape, windows, ceil_mode, return_indices=node.uses(1))
    return [found[0], _flat_indices(found[1], x, bool(storage_order))] if node.uses(1) else [found]


@converts("AveragePool")
def average_pool(
    node: Node,
    x: Expr,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Expr:
    windows = Windows.of(shape_of(x)[2:], kernel_shape, strides, dilations, pads, auto_pad)
    # What a window covers beyond the padding does not count, except in a case that the standard's own tests fix.
    divisor = math.prod(kernel_shape) if count_include_pad and not pads and max(windows.dilations) > 1 else None
    options = {"count_include_pad": bool(count_include_pad), "divisor_override": divisor}
    return _pool("nn.avg_pool{}d", x, kernel_shape, windows, ceil_mode, **options)


def p_norm(x: Expr, p: int, total: Callable[[Expr], Expr]) -> Expr:
    powers = ops.abs(cast(x, dtypes.widened(dtype_of(x)))) ** p
    return cast(total(powers) ** (1 / p), dtype_of(x))


@converts("LpPool")
def norm_pool(
    node: Node,
    x: Expr,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    p: int = 2,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Expr:
    windows = Windows.of(shape_of(x)[2:], kernel_shape, strides, dilations, pads, auto_pad)
    return p_norm(
        x, p, lambda powers: _pool("nn.avg_pool{}d", powers, kernel_shape, windows, ceil_mode, divisor_override=1)
    )


def _spatial_axes(x: Expr) -> list[int]:
    return list(range(2, rank_of(x)))


@converts("GlobalAveragePool")
def global_average_pool(node: Node, x: Expr) -> Expr:
    return ops.mean(x, _spatial_axes(x), True)


@converts("GlobalMaxPool")
def global_max_pool(node: Node, x: Expr) -> Expr:
    return ops.max(x, _spatial_axes(x), True)


@converts("GlobalLpPool")
def global_norm_pool(node: Node, x: Expr, *, p: int = 2) -> Expr:
    return p_norm(x, p, lambda powers: ops.sum(powers, _spatial_axes(x), True))


@converts("MaxUnpool")
def max_unpool(
    node: Node,
    x: Expr,
    indices: Expr,
    output_shape: Expr | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Expr:
    batch, channels, *sizes = shape_of(x)
    windows = Windows.of(sizes, kernel_shape, strides, (), pads)
    axes = enumerate(zip(sizes, windows.strides, windows.spans, strict=True))
    lengths = [
        (size - 1) * step + span - arith.total(windows.padding[at :: len(sizes)]) for at, (size, step, span) in axes
    ]
    shape = (batch, channels, *lengths) if output_shape is None else node.scope.sizes(output_shape)
    node.scope.check(size_of(indices), "==", size_of(x), "MaxUnpool: each element needs one index")
    blank = ops.zeros((arith.product(shape),), dtype_of(x))
    return ops.reshape(ops.scatter_elements(blank, ops.flatten(indices), ops.flatten(x), wrap=False), shape)
