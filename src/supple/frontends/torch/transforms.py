"""Models that call `torch.func.grad` and its like.

`torch.export` loses track of the tensors that these wrap, and makes constants of them. A trace below autograd does not.
So such a model is traced there first, on the fake tensors of the export, which then records the calls of that trace.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._C._functorch import TransformType, peek_interpreter_stack
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.utils._pytree import tree_flatten, tree_unflatten

from supple.frontends.torch.decompose import is_traced


class Differentiates(BaseException):
    """The model has entered such a transform. Its own `except Exception` must not catch this."""


def stop_at_transform() -> None:
    if (level := peek_interpreter_stack()) is not None and level.key() in (TransformType.Grad, TransformType.Jvp):
        raise Differentiates


def through_plain_trace(model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    leaves, structure = tree_flatten((args, kwargs))
    result: list[Any] = []

    def flat(*inputs: Any) -> list[Any]:
        pending = iter(inputs)
        args, kwargs = tree_unflatten([next(pending) if is_traced(x) else x for x in leaves], structure)
        result[:] = tree_flatten(model(*args, **kwargs))
        return list(filter(is_traced, result[0]))

    inputs = list(filter(is_traced, leaves))
    with torch._C.DisableTorchFunction(), disable_proxy_modes_tracing():
        graph = make_fx(flat)(*inputs)
    outputs = iter(graph(*inputs))
    return tree_unflatten([next(outputs) if is_traced(x) else x for x in result[0]], result[1])
