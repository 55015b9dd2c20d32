"""Gradients for a result that compiled code has computed. Few callers want them, so PyTorch computes it again then."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree


def _floats(result: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor) and x.is_floating_point()]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, results: list[torch.Tensor], again: Callable[[], Any], *sources: torch.Tensor) -> Any:
        context.again = again
        context.save_for_backward(*sources)  # which refuses a gradient once one of them has been written to
        context.set_materialize_grads(False)
        return tuple(x.detach() for x in results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        sources, is_differentiated = context.saved_tensors, torch.is_grad_enabled()
        with torch.enable_grad():
            pairs = zip(_floats(context.again()), gradients, strict=True)
        if not (used := [(x, gradient) for x, gradient in pairs if gradient is not None and x.requires_grad]):
            return None, None, *[None] * len(sources)
        results, given = zip(*used, strict=True)
        found = torch.autograd.grad(results, sources, given, allow_unused=True, create_graph=is_differentiated)
        return None, None, *found


def with_gradients(
    result: Any, module: torch.nn.Module, tensors: Sequence[torch.Tensor], plain: Callable[[Any], Any]
) -> Any:
    """`plain` computes `result` from the arguments `tensors` in PyTorch."""
    # Views keep the gradient of an argument from what it was made of, which may be a weight too.
    given = [x.view_as(x) if x.requires_grad else x for x in tensors]
    sources, floats = [x for x in (*given, *module.parameters()) if x.requires_grad], _floats(result)
    if not sources or not floats:
        return result
    tracked = _Recomputed.apply(floats, lambda: plain(given), *sources)  # type: ignore[no-untyped-call]
    replaced = dict(zip(map(id, floats), tracked, strict=True))
    return pytree.tree_map(lambda x: replaced.get(id(x), x), result)
