"""Finds the line of the user's program that an FX node came from."""

from __future__ import annotations

import inspect
import linecache
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import torch
from torch.fx import Node, traceback
from torch.overrides import TorchFunctionMode

import supple
from supple.errors import Location

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in (\S+)(?:\n {4}(.*))?')
_TORCH = (os.path.dirname(torch.__file__) + os.sep, "torch/", "<eval_with_key>")
_SUPPLE = os.path.dirname(supple.__file__) + os.sep


def is_torch_file(file: str) -> bool:
    return file.startswith(_TORCH)


def location_of(node: Node) -> Location | None:
    """The innermost frame outside torch. A model made only of torch's own layers gives its innermost frame."""
    return _innermost(node.meta.get("stack_trace") or "")


@lru_cache(maxsize=1024)
def _innermost(trace: str) -> Location | None:
    frames = [Location(file, int(line), scope, text.strip()) for file, line, scope, text in _FRAME.findall(trace)]
    frames = [frame for frame in frames if not is_torch_file(frame.file)] or frames
    return frames[-1] if frames else None


@contextmanager
def recording_lines() -> Iterator[None]:
    """Gives the nodes that `torch.export` makes their exact line. On its own it sees only functions named forward."""
    with traceback.preserve_node_meta(), _LineRecorder():
        yield


def is_machinery(code: CodeType) -> bool:
    """Whether it is PyTorch's or Supple's."""
    is_generated = (code.co_filename, code.co_name) == ("<string>", "<lambda>")
    return is_generated or code.co_filename.startswith((*_TORCH, _SUPPLE))


def line_of(frame: FrameType | None) -> Location | None:
    """The innermost line of the user's, from this frame outwards."""
    while frame and is_machinery(frame.f_code):
        frame = frame.f_back
    if frame is None:
        return None
    file, line = frame.f_code.co_filename, frame.f_lineno
    return Location(file, line, frame.f_code.co_qualname, linecache.getline(file, line).strip())


class _LineRecorder(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # `torch.cond` has Dynamo trace its branches, and this mode with them.
        if not torch.compiler.is_dynamo_compiling() and (at := line_of(inspect.currentframe())):
            traceback.set_stack_trace([f'File "{at.file}", line {at.line}, in {at.scope}\n    {at.text}'])
        return func(*args, **(kwargs or {}))
