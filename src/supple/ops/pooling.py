"""Pooling over fixed or adaptive windows, in one to three dimensions, and the gradient of the averages.

Each spatial axis has a row of `Windows`, and a pool reduces over their taps. A tap outside the data is skipped. The
gradient is a pool too: over the windows that cover each element.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from supple import arith, dtypes, ops
from supple.arith import Dim
from supple.errors import SuppleValueError
from supple.ir import values
from supple.ir.expr import Expr as Value
from supple.ir.values import shape_of
from supple.kernel.expr import Expr, Operand, Reduction
from supple.kernel.scalar import apply, as_expr, cast, const, if_then_else, select
from supple.kernel.tensor import Requirement, Tensor, compute, reduce, require
from supple.ops import validate
from supple.ops.arithmetic import is_nan
from supple.ops.broadcasting import converted
from supple.ops.define import gradient_of, operator
from supple.ops.layouts import SPATIAL_AXES, padding_sides, relaid
from supple.ops.validate import FLOAT, NUMERIC, Axes, Sizes


@dataclass(frozen=True)
class Windows:
    """`count` windows. Tap `k` of window `i` lies at `start(i) + k * gap`, and counts inside `range(stop(i))`."""

    count: Dim
    taps: Dim
    start: Callable[[Dim], Dim]
    stop: Callable[[Dim], Dim]
    divisor: Callable[[Dim], Dim]
    gap: int = 1
    checks: Sequence[Requirement] = ()


def _fixed(ceil: bool, count_pad: bool, size: Dim, taps: int, step: int, gap: int, before: Dim, after: Dim) -> Windows:
    room = size + before + after - (taps - 1) * gap - 1
    # Rounding up may add a window that hangs over the end, but not one that starts in the padding.
    count = arith.minimum(arith.ceildiv(room, step), (size + before - 1) // step) + 1 if ceil else room // step + 1
    low, high = (-before, size + after) if count_pad else (0, size)

    def divisor(i: Dim) -> Dim:
        skipped = arith.ceildiv(arith.maximum(low + before - i * step, 0), gap)
        return arith.minimum(arith.ceildiv(high + before - i * step, gap), taps) - skipped

    checks = require(1, "<=", count, f"a window of {taps} does not fit an axis of {size}")
    return Windows(count, taps, lambda i: i * step - before, lambda i: size, divisor, gap, checks)


def _adaptive(size: Dim, count: Dim) -> Windows:
    checks = require(1, "<=", size, "a spatial axis is empty") + validate.shape(count)[1]
    parts = count if count != 0 else 1

    def start(i: Dim) -> Dim:
        return i * size // parts

    def stop(i: Dim) -> Dim:
        return arith.ceildiv((i + 1) * size, parts)

    taps = size // parts if size % parts == 0 else arith.ceildiv(size, parts) + 1
    return Windows(count, taps, start, stop, lambda i: stop(i) - start(i), 1, checks)


def _fixed_windows(
    sizes: Sequence[Dim], pool_size: Axes, strides: Axes, padding: Sizes, dilation: Axes, ceil: bool, count_pad: bool
) -> list[Windows]:
    named = {"pool_size": pool_size, "strides": strides, "dilation": dilation}
    taps, steps, gaps = (validate.integers(values, len(sizes), name, 1) for name, values in named.items())
    before, after = padding_sides(padding, len(sizes))
    return [_fixed(ceil, count_pad, *axis) for axis in zip(sizes, taps, steps, gaps, before, after, strict=True)]


def _adaptive_windows(sizes: Sequence[Dim], output_size: Sizes | None) -> list[Windows]:
    counts = validate.per_axis(sizes if output_size is None else output_size, len(sizes), "output_size")
    return [_adaptive(size, count) for size, count in zip(sizes, counts, strict=True)]


def _pool(
    op: Reduction,
    batch: Sequence[Dim],
    windows: Sequence[Windows],
    read: Callable[[Sequence[Dim], Sequence[Dim]], Expr],
    neutral: Operand,
    dtype: str,
) -> Tensor:
    """Reduces `read(index of the result, spatial position of a tap)`, for which `neutral` stands outside the data."""

    def element(*index: Dim) -> Expr:
        def tap(*taps: Dim) -> Expr:
            inside, positions = const(True, "bool"), []
            for i, k, axis in zip(index[len(batch) :], taps, windows, strict=True):
                positions.append(axis.start(i) + k * axis.gap)
                inside &= (as_expr(positions[-1]) >= 0) & (as_expr(positions[-1]) < axis.stop(i))
            return if_then_else(inside, read(index, positions), as_expr(neutral, dtype))

        return reduce(op, [axis.taps for axis in windows], tap)

    checks = [check for axis in windows for check in axis.checks]
    return compute((*batch, *(axis.count for axis in windows)), element, dtype, checks, op)


def _pool_values(op: Reduction, x: Tensor, windows: Sequence[Windows]) -> Tensor:
    wide, leading = dtypes.widened(x.dtype), x.ndim - len(windows)
    neutral = 0 if op == "sum" else dtypes.limits(wide)[0]
    return _pool(op, x.shape[:leading], windows, lambda i, at: cast(x[*i[:leading], *at], wide), neutral, wide)


def _divided(x: Tensor, windows: Sequence[Windows], override: int | None, dtype: str) -> Tensor:
    """Each element over the divisor of its window."""
    if override is not None and validate.integer(override, "divisor_override") == 0:
        raise SuppleValueError("divisor_override cannot be 0")
    wide = dtypes.widened(x.dtype)

    def element(*index: Dim) -> Expr:
        divisor = override or arith.product(
            axis.divisor(i) for axis, i in zip(windows, index[-len(windows) :], strict=True)
        )
        return cast(apply("div" if dtypes.is_float(wide) else "truncdiv", cast(x[index], wide), divisor), dtype)

    return compute(x.shape, element, dtype)


def _average(x: Tensor, windows: Sequence[Windows], override: int | None = None) -> Tensor:
    return _divided(_pool_values("sum", x, windows), windows, override, NUMERIC.check(x.dtype))


def _maximum(x: Tensor, windows: Sequence[Windows]) -> tuple[Tensor, Tensor]:
    """The maxima, and their offsets in the spatial axes: that of the last NaN, or else of the first maximum."""
    peaks, plane = _pool_values("max", x, windows), x.shape[2:]

    def score(index: Sequence[Dim], at: Sequence[Dim]) -> Expr:
        value, offset = cast(x[*index[:2], *at], peaks.dtype), arith.ravel(at, plane)
        return select(is_nan(value), offset, select(apply("eq", value, peaks[tuple(index)]), -1 - offset, worst))

    worst = -arith.product(plane)
    best = _pool("max", x.shape[:2], windows, score, worst, "int64")
    offsets = compute(best.shape, lambda *index: apply("max", best[index], -1 - best[index]), "int64")
    return converted(peaks, NUMERIC.check(x.dtype)), offsets


def _maximum_gradient(op: Any, image: str, gradient: Any, result: Value, data: Value, **options: Any) -> list[Value]:
    """Of equal maxima, the first gets it all."""
    layout, x = options["layout"], values.relaid(data, options["layout"], image)
    gradient = values.relaid(
        gradient[0] if options["return_indices"] else gradient, options["out_layout"] or layout, image
    )
    offsets = op(x, **options | {"layout": image, "out_layout": None, "return_indices": True})[1]
    planes = (
        ops.reshape(y, (*shape_of(y)[:2], arith.product(shape_of(y)[2:])))
        for y in (ops.zeros_like(x), offsets, gradient)
    )
    return [values.relaid(ops.reshape(ops.scatter_elements(*planes, 2, "add"), shape_of(x)), image, layout)]


def _define(rank: int) -> None:
    image = "NC" + SPATIAL_AXES[rank]

    def maximum(x: Tensor, windows: Sequence[Windows], layout: str, with_indices: bool) -> Tensor | tuple[Tensor, ...]:
        results = tuple(relaid(result, "the result", image, layout) for result in _maximum(x, windows))
        return results if with_indices else results[0]

    @operator("nn", name=f"max_pool{rank}d")
    def max_pool(
        data: Tensor,
        pool_size: Axes = 1,
        strides: Axes = 1,
        padding: Sizes = 0,
        dilation: Axes = 1,
        ceil_mode: bool = False,
        count_include_pad: bool = False,
        layout: str = image,
        out_layout: str | None = None,
        return_indices: bool = False,
    ) -> Tensor | tuple[Tensor, ...]:
        """With `return_indices`, it also gives the row-major offset of each maximum within the spatial axes."""
        x = relaid(data, "data", layout, image)
        windows = _fixed_windows(x.shape[2:], pool_size, strides, padding, dilation, ceil_mode, count_include_pad)
        return maximum(x, windows, out_layout or layout, return_indices)

    @operator("nn", name=f"avg_pool{rank}d")
    def avg_pool(
        data: Tensor,
        pool_size: Axes = 1,
        strides: Axes = 1,
        padding: Sizes = 0,
        dilation: Axes = 1,
        ceil_mode: bool = False,
        count_include_pad: bool = False,
        layout: str = image,
        out_layout: str | None = None,
        divisor_override: int | None = None,
    ) -> Tensor:
        """What a window covers beyond the padding never counts towards its divisor."""
        x = relaid(data, "data", layout, image)
        windows = _fixed_windows(x.shape[2:], pool_size, strides, padding, dilation, ceil_mode, count_include_pad)
        return relaid(_average(x, windows, divisor_override), "the result", image, out_layout or layout)

    @operator("nn", name=f"adaptive_max_pool{rank}d")
    def adaptive_max_pool(
        data: Tensor,
        output_size: Sizes | None = None,
        layout: str = image,
        out_layout: str | None = None,
        return_indices: bool = False,
    ) -> Tensor | tuple[Tensor, ...]:
        x = relaid(data, "data", layout, image)
        return maximum(x, _adaptive_windows(x.shape[2:], output_size), out_layout or layout, return_indices)

    @operator("nn", name=f"adaptive_avg_pool{rank}d")
    def adaptive_avg_pool(
        data: Tensor, output_size: Sizes | None = None, layout: str = image, out_layout: str | None = None
    ) -> Tensor:
        """Window `i` of `n` over `size` elements runs from `floor(i * size / n)` to `ceil((i + 1) * size / n)`."""
        x = relaid(data, "data", layout, image)
        return relaid(
            _average(x, _adaptive_windows(x.shape[2:], output_size)), "the result", image, out_layout or layout
        )

    for op in (max_pool, adaptive_max_pool):
        gradient_of(op)(partial(_maximum_gradient, op, image))


for _rank in SPATIAL_AXES:
    _define(_rank)


def _average_gradient(
    gradient: Tensor, windows: Sequence[Windows], covering: Sequence[Windows], override: int | None
) -> Tensor:
    validate.rank(gradient, "output_grad", len(windows), or_more=True)
    counts = [axis.count for axis in windows]
    checks = validate.same_shape(gradient.shape[-len(windows) :], counts, "the spatial axes of output_grad")
    shares = _divided(gradient, windows, override, dtypes.widened(FLOAT.check(gradient.dtype)))
    total = _pool_values("sum", shares, covering)
    return compute(total.shape, lambda *index: cast(total[index], gradient.dtype), gradient.dtype, checks)


@operator("nn")
def avg_pool_backward(
    output_grad: Tensor,
    input_size: Sizes,
    pool_size: Axes = 1,
    strides: Axes = 1,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    divisor_override: int | None = None,
) -> Tensor:
    """The gradient of an average pool whose data ends in the sizes `input_size`."""
    sizes, checks = validate.shape(input_size)
    windows = _fixed_windows(sizes, pool_size, strides, padding, 1, ceil_mode, count_include_pad)

    def covering(size: Dim, axis: Windows, step: int) -> Windows:
        def start(i: Dim) -> Dim:
            return (i - axis.start(0) - axis.taps) // step + 1

        def stop(i: Dim) -> Dim:
            return arith.minimum((i - axis.start(0)) // step + 1, axis.count)

        return Windows(size, arith.ceildiv(axis.taps, step), start, stop, lambda i: 1, 1, checks)

    inverse = [
        covering(*axis) for axis in zip(sizes, windows, validate.integers(strides, len(sizes), "strides"), strict=True)
    ]
    return _average_gradient(output_grad, windows, inverse, divisor_override)


@operator("nn")
def adaptive_avg_pool_backward(output_grad: Tensor, input_size: Sizes) -> Tensor:
    """The gradient of an adaptive average pool whose data ends in the sizes `input_size`."""
    sizes = validate.dims(input_size, "a size")
    validate.rank(output_grad, "output_grad", len(sizes), or_more=True)
    counts = output_grad.shape[output_grad.ndim - len(sizes) :]
    # The windows that cover an element are those of the adaptive pool in the other direction.
    return _average_gradient(output_grad, _adaptive_windows(sizes, counts), _adaptive_windows(counts, sizes), None)
