"""Calls of a model that writes to its arguments, or to tensors of its own.

Those tensors are the executable's state. The function "initial_state" makes them, and they are the last flat arguments
of every call. The model's writes were traced as if no two arguments shared memory, so a call in which they do is
refused.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from supple.errors import SuppleValueError
from supple.runtime.layouts import from_dlpack, layout_of
from supple.runtime.program import Function
from supple.runtime.tensor import Tensor

INITIAL_STATE = "initial_state"


def writes_in_place(function: Function) -> bool:
    """Whether it is a model that writes. A function that was written by hand states its own order of writes."""
    return function.inputs is not None and any(parameter.written for parameter in function.parameters)


def call_with_state(function: Function, entry: Callable[..., Any], state: Sequence[Tensor], *given: object) -> Any:
    parameters = function.parameters[: len(given)]
    if len(given) > 1 and any(parameter.written for parameter in parameters):
        arrays = [(x, layout) for x, layout in zip(parameters, map(layout_of, given), strict=False) if layout]
        for written, layout in (row for row in arrays if row[0].written):
            for other, other_layout in arrays:
                is_other = other is not written and other_layout.device == layout.device
                if is_other and np.shares_memory(layout.bits, other_layout.bits):
                    raise SuppleValueError(
                        f"{function.name}: the model writes to {written.name}, whose memory {other.name} shares: pass "
                        'a copy of one, or use torch.compile(model, backend="supple")'
                    )
    return entry(*given, *state)


def stored(state: Mapping[str, Tensor]) -> list[NDArray[Any]]:
    return [x.to("cpu").numpy().copy() for x in state.values()]


def restore(state: Mapping[str, Tensor], values: Sequence[NDArray[Any]]) -> None:
    tensors = list(map(from_dlpack, values))
    if [(x.shape, x.dtype) for x in tensors] != [(x.shape, x.dtype) for x in state.values()]:
        raise SuppleValueError("the stored state does not fit the model")
    for held, value in zip(state.values(), tensors, strict=True):
        held._write(0, value.to(held.device))
