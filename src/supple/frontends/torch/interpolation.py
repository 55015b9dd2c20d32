"""Keeps AOTAutograd from changing which pixels `interpolate` reads.

While it traces, PyTorch replaces the resizing kernels by Python formulas, before any back end sees the graph. Those
lack the kernels' special cases. So nearest resizing is kept whole, for its converter, and linear resizing is told of
an axis that keeps its size.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size

from supple.frontends.torch.corrections import traced_as

aten = torch.ops.aten

_NEAREST = [f"{name}{rank}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)]
_LINEAR = [aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d]

_Kernel = Callable[..., Tensor]
_output_size: Callable[..., list[int]] = upsample_compute_output_size


def _nearest(whole: _Kernel, x: Tensor, size: Sequence[int] | None, scales: Sequence[float] | None) -> Tensor:
    return whole(x, _output_size(x.shape, size, scales), *scales or ())


def _blank_gradient(gradient: Tensor, size: Sequence[int], input_size: Sequence[int], *scales: float) -> Tensor:
    """PyTorch's own rules for the shape of 1-d and 3-d gradients take no symbolic sizes."""
    return gradient.new_empty(input_size)


def _linear(
    formula: _Kernel, x: Tensor, size: Sequence[int] | None, align_corners: bool, scales: Sequence[float] | None
) -> Tensor:
    if scales is not None:
        axes = zip(scales, x.shape[2:], _output_size(x.shape, size, scales), strict=True)
        scales = [1.0 if 1 < scale < 2 and old == new else scale for scale, old, new in axes]
    return formula(x, size, align_corners, scales)


@contextmanager
def eager_interpolation() -> Iterator[None]:
    """For use inside a back end, where Dynamo's lock keeps other threads from tracing."""
    with ExitStack() as stack:
        for name in _NEAREST:
            op, backward = getattr(aten, name), getattr(aten, f"{name}_backward")
            stack.enter_context(traced_as(op.default, None))
            stack.enter_context(traced_as(op.vec, partial(_nearest, op.default)))
            if not name.endswith("2d"):
                stack.enter_context(traced_as(backward.default, _blank_gradient, [DispatchKey.Meta]))
        for op in _LINEAR:
            stack.enter_context(traced_as(op.vec, partial(_linear, op.vec.py_kernels[DispatchKey.Autograd])))
        yield
