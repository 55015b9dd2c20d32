"""Corrects PyTorch where its tracing departs from eager, before any back end sees the graph.

While it traces, PyTorch replaces some operators by Python formulas, and works out shapes by rules of its own. There is
no public way to change either; `torch.export` swaps the same tables.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch._subclasses.fake_impls import op_implementations_dict
from torch.fx.experimental.symbolic_shapes import statically_known_true

from supple.frontends.torch.decompose import decomposes
from supple.frontends.torch.tensors import widened

aten = torch.ops.aten

_TRACING_KEYS = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)
_MEAN = 1  # among the reductions of a loss: none, mean and sum

Kernel = Callable[..., Any]


@contextmanager
def traced_as(
    op: OpOverload[..., Any], kernel: Kernel | None, keys: Sequence[DispatchKey] = _TRACING_KEYS
) -> Iterator[None]:
    """Gives `op` another Python kernel for a while, or none."""

    def install(kernels: dict[DispatchKey, Kernel]) -> None:
        op.py_kernels = kernels
        op._dispatch_cache.clear()

    saved = op.py_kernels
    others = {key: value for key, value in saved.items() if key not in keys}
    install(others if kernel is None else others | dict.fromkeys(keys, kernel))
    try:
        yield
    finally:
        install(saved)


@contextmanager
def eager_formulas() -> Iterator[None]:
    """For use under Dynamo's lock, which keeps other threads from tracing."""
    with (
        traced_as(aten.dropout.default, _dropout),
        traced_as(aten.unfold.default, _windows),
        traced_as(aten.multi_margin_loss.default, _margin_loss),
        traced_as(aten.multilabel_margin_loss.default, _multilabel_margin_loss),
    ):
        yield


@decomposes(aten.dropout.default)
def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """It draws nothing to drop everything, while `native_dropout` does."""
    if not train or p == 0:
        return x.clone()
    return x * 0 if p == 1 else torch.native_dropout(x, p, train)[0]


def _windows(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    """PyTorch turns a write through `unfold` into a sum of the windows, which zeroes all that lies outside them."""
    if not x.ndim or not size or step < size:  # it refuses a write to windows that overlap
        with traced_as(aten.unfold.default, None):
            return x.unfold(axis, size, step)
    axis, shape, strides = axis % x.ndim, list(x.shape), list(x.stride())
    torch._check(shape[axis] >= size)  # type: ignore[no-untyped-call]
    shape[axis] = (shape[axis] - size) // step + 1
    if step == size or statically_known_true(shape[axis] * step <= x.shape[axis]):
        steps = x.narrow(axis, 0, shape[axis] * step).view(*shape[: axis + 1], step, *shape[axis + 1 :])
        return steps.movedim(axis + 1, -1)[..., :size]
    strides[axis] *= step
    return x.as_strided([*shape, size], [*strides, x.stride(axis)])


@decomposes(aten.multi_margin_loss.default)
def _margin_loss(
    x: Tensor, target: Tensor, p: float = 1, margin: float = 1, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    """A margin that is NaN does not count."""
    scores = widened(torch.atleast_1d(x))  # type: ignore[no-untyped-call]
    labels = target.reshape(*scores.shape[:-1], 1)
    margins = margin - scores.gather(-1, labels) + scores
    counts = (margins > 0) & (labels != torch.arange(scores.shape[-1], device=x.device))
    terms = margins**p if weight is None else margins**p * weight[labels]
    losses = torch.where(counts, terms, 0).mean(-1)
    return _reduced(losses.reshape(target.shape), reduction).to(x.dtype)


@decomposes(aten.multilabel_margin_loss.default)
def _multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    """The places after the -1 that ends a list of labels do not count."""
    scores, labels = widened(torch.atleast_1d(x)), torch.atleast_1d(target)  # type: ignore[no-untyped-call]
    listed, classes = (labels == -1).cumsum(-1) == 0, scores.shape[-1]
    is_label = ((labels[..., None] == torch.arange(classes, device=x.device)) & listed[..., None]).any(-2)
    margins = 1 - scores.gather(-1, labels.masked_fill(labels == -1, 0))[..., None] + scores[..., None, :]
    counts = listed[..., None] & ~is_label[..., None, :] & (margins > 0)
    return _reduced(torch.where(counts, margins, 0).sum((-2, -1)) / classes, reduction).to(x.dtype)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if not reduction else losses.mean() if reduction == _MEAN else losses.sum()


def _selected(rule: Kernel, mode: Any, op: Any, x: Tensor, mask: Tensor) -> Any:
    """PyTorch bounds the count of `masked_select` by the size of `x`, although a larger mask stretches that."""
    with mode:
        stretched = x.expand(torch.broadcast_shapes(x.shape, mask.shape))  # type: ignore[no-untyped-call]
    return rule(mode, op, stretched, mask)


# For good, since Dynamo has applied the rule by the time that it calls a back end.
op_implementations_dict[aten.masked_select.default] = partial(
    _selected, op_implementations_dict[aten.masked_select.default]
)
