"""Gradients for a result that compiled code has computed. Few callers want them, so PyTorch computes it again then."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._C._functorch import peek_interpreter_stack
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from supple.acceleration.method import Tensors


def is_transformed() -> bool:
    """Whether tensors may carry a tangent or a batch of `torch.func`, which compiled code would lose."""
    return peek_interpreter_stack() is not None or forward_ad._current_level >= 0


def _floats(result: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor) and x.is_floating_point()]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, results: list[torch.Tensor], again: Callable[[], Any], *read: torch.Tensor) -> Any:
        context.again = again
        context.save_for_backward(*read)  # which refuses a gradient once one of them has been written to
        context.set_materialize_grads(False)
        return tuple(x.detach() for x in results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        read, is_differentiated = context.saved_tensors, torch.is_grad_enabled()
        with torch.enable_grad():
            pairs = zip(_floats(context.again()), gradients, strict=True)
        if not (used := [(x, gradient) for x, gradient in pairs if gradient is not None and x.requires_grad]):
            return None, None, *[None] * len(read)
        (results, given), sources = zip(*used, strict=True), [x for x in read if x.requires_grad]
        found = iter(torch.autograd.grad(results, sources, given, allow_unused=True, create_graph=is_differentiated))
        return None, None, *(next(found) if x.requires_grad else None for x in read)


class Recomputation:
    """What a call of a module reads, taken before that call."""

    def __init__(self, weights: Tensors, tensors: Tensors) -> None:
        # The model or its caller may write to an argument. A copy also keeps its gradient from what it was made of.
        self._given = [x.clone() for x in tensors]
        self._read = [*self._given, *weights]

    @staticmethod
    def of(module: torch.nn.Module, tensors: Tensors) -> Recomputation | None:
        """None if no gradient can be asked for."""
        if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
            return None
        weights = [x for x in (*module.parameters(), *module.buffers()) if not x.is_inference()]
        return Recomputation(weights, tensors) if any(x.requires_grad for x in (*tensors, *weights)) else None

    def attached(self, result: Any, plain: Callable[[Tensors], Any]) -> Any:
        """`plain` computes `result` from the arguments in PyTorch."""

        def again() -> Any:
            return plain([x.clone() for x in self._given])

        if not (floats := _floats(result)):
            return result
        tracked = _Recomputed.apply(floats, again, *self._read)  # type: ignore[no-untyped-call]
        replaced = dict(zip(map(id, floats), tracked, strict=True))
        return pytree.tree_map(lambda x: replaced.get(id(x), x), result)
