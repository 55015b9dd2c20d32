"""What Supple needs to know of a torch tensor: whether it can hold it, its memory order, and its contents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from supple import dtypes
from supple.ir.expr import Constant


def obstacle(values: Any, *, as_pairs: bool = False) -> str | None:
    """A phrase for the first tensor among nested lists of `values` that a graph value cannot stand for.

    With `as_pairs`, one may stand for the `real_form` of a complex tensor.
    """
    if isinstance(values, tuple | list):
        return next(filter(None, (obstacle(x, as_pairs=as_pairs) for x in values)), None)
    if not isinstance(values, torch.Tensor):
        return None
    dtype = str(values.dtype.to_real() if as_pairs else values.dtype).removeprefix("torch.")
    if dtype not in dtypes.BITS:
        return f"{dtype} tensors"
    if values.layout != torch.strided or values.is_nested:
        return "sparse or nested tensors"
    return None if values.device.type in ("cpu", "cuda") else f"tensors on {values.device}"


def is_complex(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype.is_complex


def real_form(x: Any) -> Any:
    """A complex tensor with its two parts along one more axis, and any other value as it is."""
    return torch.view_as_real(x.resolve_conj()) if is_complex(x) else x


def widened(x: torch.Tensor) -> torch.Tensor:
    """`x` in the dtype that a rule computes in, so that its steps round only once."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def memory_order(x: torch.Tensor) -> tuple[int, ...] | None:
    """Its axes from the outermost in memory to the innermost, or None if its elements overlap or leave gaps.

    Axes of size 1 keep their place. Symbolic strides are compared without adding a guard.
    """
    is_static = all(isinstance(size, int) for size in (*x.shape, *x.stride()))
    if (is_static and x.is_contiguous()) or any(statically_known_true(size == 0) for size in x.shape):
        return tuple(range(x.ndim))
    placed = [axis for axis in range(x.ndim) if not statically_known_true(x.shape[axis] == 1)]
    pending, order = list(placed), []
    span: Any = 1
    while pending:
        axis = next((axis for axis in reversed(pending) if _steps_over(x.stride(axis), span)), None)
        if axis is None:
            return None
        pending.remove(axis)
        order.append(axis)
        span = span * x.shape[axis]
    moved = dict(zip(placed, reversed(order), strict=True))
    return tuple(moved.get(axis, axis) for axis in range(x.ndim))


def _steps_over(stride: Any, span: Any) -> bool:
    """Whether `stride` is `span`, but for the `max(1, size)` with which PyTorch writes the strides of empty tensors."""
    if not isinstance(stride, torch.SymInt) or not isinstance(span, torch.SymInt):
        return statically_known_true(stride == span)

    def plain(size: torch.SymInt) -> Any:
        return size.node.expr.replace(
            lambda term: type(term).__name__ == "Max" and len(term.args) == 2 and term.args[0] == 1,
            lambda term: term.args[1],
        ).expand()

    return bool(plain(stride) == plain(span))


def memory_of(weight: torch.Tensor) -> range:
    """The addresses from its first byte to its last."""
    last = sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
    return range(weight.data_ptr(), weight.data_ptr() + ((last + 1) * weight.itemsize if weight.numel() else 0))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(order.index(axis) for axis in range(len(order)))


def constant(x: torch.Tensor, *, snapshot: bool) -> Constant:
    """The contents of `x`. Without a `snapshot` they may share its memory, and must be compiled before it changes."""
    dtype = dtypes.canonical(x.dtype.to_real())
    with _disable_current_modes():
        dense = real_form(x.detach()).resolve_neg().contiguous().cpu()
        # NumPy has no bfloat16 of its own, so the bits travel as integers.
        data = (dense.view(torch.int16) if dtype == "bfloat16" else dense).numpy().view(dtypes.to_numpy(dtype))
    return Constant.snapshot(data) if snapshot else Constant(data)
