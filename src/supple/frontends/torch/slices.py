"""Gives a slice of a dynamic axis a length that holds at every size.

PyTorch takes `x[:2]` to have two rows, and `x[1:-1]` to have `n - 2`, since those of the example do. All that follows
in the trace then relies on it. Here they have `min(n, 2)` and `max(n - 2, 0)`.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from supple.frontends.torch.scalars import expression

aten = torch.ops.aten


def trace_slices_exactly(mode: FakeTensorMode) -> None:
    """From now on, in this mode."""
    dispatch = mode.dispatch

    def exact(op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.slice.Tensor and not kwargs and (view := _view(*args)):
            with mode.shape_env.suppress_guards():  # type: ignore[union-attr]
                return dispatch(aten.as_strided.default, types, (args[0], *view), {})
        return dispatch(op, types, args, kwargs or {})

    mode.dispatch = exact  # type: ignore[method-assign, assignment]


def _view(x: torch.Tensor, axis: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> tuple[Any, ...] | None:
    """The sizes, strides and offset of a slice with constant bounds."""
    sizes, strides = list(x.shape), list(x.stride())
    size = sizes[axis] if -x.ndim <= axis < x.ndim else None
    start, end = 0 if start is None else start, sys.maxsize if end is None else end
    is_constant = all(isinstance(number, int) for number in (start, end, step))
    if not (isinstance(size, torch.SymInt) and size.node.hint is not None and is_constant and step > 0):
        return None
    head = size if end == sys.maxsize else _least(size, end)
    if start >= 0:
        first, count = _least(size, start), (size + end if end < 0 else head) - start
    else:
        tail = _least(size, -start)
        first, count = size - tail, tail + (end if end < 0 else head - size)
    sizes[axis] = ((count if _is_natural(count) else torch.sym_max(count, 0)) + step - 1) // step
    offset = x.storage_offset() + first * strides[axis]
    strides[axis] *= step
    return sizes, strides, offset


def _least(size: Any, limit: int) -> Any:
    if _is_natural(size - limit):
        return limit
    return size if _is_natural(limit - size) else torch.sym_min(size, limit)  # type: ignore[no-untyped-call]


def _is_natural(count: Any) -> bool:
    """Whether it is never negative. A range that starts at 2 is PyTorch's assumption, and no promise of the user's."""
    if isinstance(count, int):
        return count >= 0
    expr, assumed = expression(count), count.node.shape_env.var_to_range
    ranges = {x: ValueRanges(1, assumed[x].upper) if assumed[x].lower == 2 else assumed[x] for x in expr.free_symbols}
    return bool(bound_sympy(expr, ranges).lower >= 0)
