"""Converters of pooling and its gradients. An empty list of strides means those of the window's size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from supple import arith, ops
from supple.arith import Dim
from supple.frontends.torch.aten.common import as_wide, batched, named, unbatched, with_shape
from supple.frontends.torch.convert import Context, Converter, Result, define
from supple.ir.expr import OPERATORS, Expr
from supple.ir.values import rank_of, shape_of

_MOST_WINDOWS = 4


def _pooled(name: str, rank: int, call: Context, x: Expr, *options: Any, **named_options: Any) -> Result:
    op, data = OPERATORS[f"nn.{name}{rank}d"], batched(x, rank)
    if any(call.used[1:]):
        pair = op(data, *options, **named_options, return_indices=True)
        return unbatched(pair[0], x), unbatched(pair[1], x)
    values = unbatched(op(data, *options, **named_options), x)
    return values if len(call.results) == 1 else (values, None)


def _max_pool(
    rank: int, call: Context, x: Expr, window: Sequence[int], strides: Sequence[int], padding: Sequence[int],
    dilation: Sequence[int], ceil_mode: bool,
) -> Result:  # fmt: skip
    return _pooled("max_pool", rank, call, x, window, strides or window, padding, dilation, ceil_mode)


def _avg_pool(
    rank: int, call: Context, x: Expr, window: Sequence[int], strides: Sequence[int], padding: Sequence[int],
    ceil_mode: bool, count_padding: bool, divisor: int | None = None,
) -> Result:  # fmt: skip
    options = window, strides or window, padding, 1, ceil_mode, count_padding
    return _pooled("avg_pool", rank, call, x, *options, divisor_override=divisor)


def _adaptive_pool(name: str, rank: int, call: Context, x: Expr, sizes: Sequence[Dim]) -> Result:
    return _pooled(name, rank, call, x, sizes)


def _avg_pool_backward(
    rank: int, call: Context, gradient: Expr, x: Expr, window: Sequence[int], strides: Sequence[int], *options: Any
) -> Expr:
    return ops.nn.avg_pool_backward(gradient, shape_of(x)[-rank:], window, strides or window, *options)


def _adaptive_avg_pool_backward(rank: int, call: Context, gradient: Expr, x: Expr) -> Expr:
    return ops.nn.adaptive_avg_pool_backward(gradient, shape_of(x)[-rank:])


def _max_pool_backward(rank: int, call: Context, gradient: Expr, x: Expr, *rest: Any) -> Expr:
    """Adds each gradient at the offset that the forward pass recorded, which is the last argument."""

    def planes(y: Expr) -> Expr:
        return with_shape(y, (*shape_of(y)[:-rank], arith.product(shape_of(y)[-rank:])))

    total = ops.scatter_elements(
        ops.zeros(shape_of(planes(x)), call.dtype), planes(rest[-1]), planes(gradient), -1, "add"
    )
    return with_shape(total, shape_of(x))


def _windowed_max_pool_backward(
    rank: int, call: Context, gradient: Expr, x: Expr, window: Sequence[int], strides: Sequence[int],
    padding: Sequence[int], dilation: Sequence[int], ceil_mode: bool, offsets: Expr,
) -> Expr:  # fmt: skip
    """Where few windows cover a pixel, it asks each of them. That fuses, and suits any layout."""
    taps, steps, margins, gaps = ([*y] * (rank // len(y)) for y in (window, strides or window, padding, dilation))
    sizes = shape_of(x)[-rank:]
    covering = [((count - 1) * gap) // step + 1 for count, step, gap in zip(taps, steps, gaps, strict=True)]
    if not all(isinstance(y, int) for y in (*covering, *steps)) or math.prod(covering) > _MOST_WINDOWS:
        return _max_pool_backward(rank, call, gradient, x, offsets)

    def seen(y: Expr, back: Sequence[int], fill: int) -> Expr:
        widths = list[Dim]([0, 0]) * (rank_of(y) - rank)
        for axis, size, step, margin, count in zip(range(-rank, 0), sizes, steps, margins, back, strict=True):
            y, before = ops.repeat(y, step, axis), count * step - margin
            widths += [before, size - before - shape_of(y)[axis]]
        return ops.nn.pad(y, widths, pad_value=fill)

    def share(back: Sequence[int]) -> Expr:
        own = ops.reshape(ops.arange(arith.product(sizes)), sizes)
        return ops.where(ops.equal(seen(offsets, back, -1), own), as_wide(seen(gradient, back, 0)), 0)

    return reduce(ops.add, map(share, itertools.product(*map(range, covering))))


_CONVERTERS: dict[str, Converter] = {
    "max_pool{0}d max_pool{0}d_with_indices": _max_pool,
    "avg_pool{0}d": _avg_pool,
    "adaptive_max_pool{0}d": partial(_adaptive_pool, "adaptive_max_pool"),
    "adaptive_avg_pool{0}d _adaptive_avg_pool{0}d": partial(_adaptive_pool, "adaptive_avg_pool"),
    "max_pool{0}d_with_indices_backward": _windowed_max_pool_backward,
    "adaptive_max_pool{0}d_backward": _max_pool_backward,
    "avg_pool{0}d_backward": _avg_pool_backward,
    "_adaptive_avg_pool{0}d_backward": _adaptive_avg_pool_backward,
}
for _rank in (1, 2, 3):
    for _names, _converter in _CONVERTERS.items():
        define(named(_names.format(_rank)), partial(_converter, _rank))
