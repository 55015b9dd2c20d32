"""Traces a model with `torch.export`, and keeps what that would lose: assumptions about sizes, and changes of state.

The model is left as it was.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch._guards import TracingContext
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._pytree import tree_map

from supple.errors import SuppleError, SuppleTypeError, SuppleValueError
from supple.frontends.torch.assumptions import Assumption, excused
from supple.frontends.torch.attributes import Snapshot
from supple.frontends.torch.exclusive import tracing_alone
from supple.frontends.torch.locations import recording_lines
from supple.frontends.torch.objects import pack_objects
from supple.frontends.torch.questions import Answers, Point, Questions
from supple.frontends.torch.recurrent import eager_state_shapes
from supple.frontends.torch.replay import Recording
from supple.frontends.torch.slices import trace_slices_exactly
from supple.frontends.torch.state import (
    check_arguments,
    check_numbers_read,
    check_second_call,
    take_replacements,
    with_writes,
)
from supple.frontends.torch.transforms import Differentiates, through_plain_trace
from supple.runtime.tensor import Tensor


def signature_of(model: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model)
    except ValueError:  # a built-in function
        return inspect.signature(lambda *args, **kwargs: None)


def trace(
    model: Callable[..., Any], args: Any, kwargs: Any, dynamic_shapes: Any = None
) -> tuple[ExportedProgram, list[Assumption]]:
    """The program, and what it assumes beyond the guards in its shape environment."""
    try:
        return _trace(model, args, kwargs, dynamic_shapes, lambda model, args, kwargs: model(*args, **kwargs))
    except Differentiates:
        return _trace(model, args, kwargs, dynamic_shapes, through_plain_trace)


def _trace(
    model: Callable[..., Any], args: Any, kwargs: Any, dynamic_shapes: Any, call: Callable[..., Any]
) -> tuple[ExportedProgram, list[Assumption]]:
    seen: set[int] = set()

    def distinct(x: Any) -> Any:
        if isinstance(x, np.ndarray | Tensor):
            return torch.tensor(np.array(x))
        # One tensor given twice would be traced as one input, and the other would be ignored.
        if isinstance(x, torch.Tensor):
            x = x.clone() if id(x) in seen else x
            seen.add(id(x))
        return x

    assumptions: list[Assumption] = []

    def forward(*args: Any, **kwargs: Any) -> Any:
        return _call(model, args, kwargs, assumptions, call)

    forward.__signature__ = signature_of(model)  # type: ignore[attr-defined]
    root = torch.nn.Module()
    root.forward = forward
    if isinstance(model, torch.nn.Module):
        root.model = model
    with tracing_alone():
        try:
            args, kwargs = tree_map(distinct, (args, kwargs))
            with torch.no_grad(), eager_state_shapes():
                program = torch.export.export(root, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
        except SuppleError:
            raise
        except Exception as error:
            cause = str(error).partition("\n\nThe error above occurred when calling torch.export")[0].strip()
            kind = SuppleTypeError if isinstance(error, TypeError) else SuppleValueError
            raise kind(f"torch.export cannot trace the model: {type(error).__name__}: {cause}") from error
        finally:  # PyTorch would keep the whole graph alive through this table, until the next export
            getattr(proxy_tensor, "_FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT", {}).clear()
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.CONSTANT_TENSOR:  # PyTorch removes writes to buffers, but refuses those to constants
            spec.kind, spec.persistent = InputKind.BUFFER, False
    return program, assumptions


def _call(
    model: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    assumptions: list[Assumption],
    call: Callable[..., Any],
) -> Any:
    """Calls the model on the fake tensors of `torch.export`."""
    mode = TracingContext.get().fake_mode
    assert mode is not None and mode.shape_env is not None
    trace_slices_exactly(mode)
    questions = Questions(mode.shape_env)
    recording = Recording(questions)
    named = SimpleNamespace(**signature_of(model).bind(*args, **kwargs).arguments)
    state, arguments = Snapshot(model), Snapshot(named)

    def run() -> Any:
        arguments.restore()
        result = call(model, args, kwargs)
        check_arguments(arguments, result)
        return pack_objects(result)

    def repeats() -> bool:
        return recording.repeats(run) and recording.key(take_replacements(state, recording)) == recording.key(replaced)

    def repeat_at(point: Point) -> Answers | None:
        state.restore()
        with questions.listening(point) as found:
            return found if repeats() else None

    try:
        with questions.listening() as answers, recording_lines(), recording:
            recording.result = run()
        replaced = take_replacements(state, recording)
        check_numbers_read(recording, replaced)
        with disable_proxy_modes_tracing():
            with questions.listening() as later:
                check_second_call(model, state, recording, (args, kwargs), repeats)
            assumptions += excused(later | answers, questions.environment, repeat_at)
    finally:
        state.restore()
    return with_writes(recording.result, replaced) if replaced else recording.result
