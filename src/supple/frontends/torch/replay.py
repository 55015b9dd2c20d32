"""Tells whether another run of a model would compute what the traced run did, at next to no cost.

`Recording` lists the calls that the model makes to PyTorch. `Replay` runs the model's Python again, and gives each call
the result that it had, without running it. If every call is on the list, in order, and the model returns the same
values, the traced graph serves for the other run too. That run may leave calls out, such as those that filled a cache.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten

from supple.frontends.torch.aliasing import call_as_in_eager, storage_of
from supple.frontends.torch.decompose import is_traced
from supple.frontends.torch.questions import Questions, compare, contiguity
from supple.frontends.torch.random import DRAWS
from supple.frontends.torch.scalars import SYMBOLIC, expression
from supple.frontends.torch.transforms import stop_at_transform
from supple.runtime.structure import baked

# What these give is no tensor, and does not depend on one's contents.
_QUERIES = frozenset({
    "shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride", "storage_offset", "dtype",
    "device", "layout", "requires_grad", "is_cuda", "is_cpu", "is_nested", "is_sparse", "is_contiguous",
    "is_floating_point", "is_complex", "sym_max", "sym_min", "sym_float", "sym_int", "sym_not", "_set_grad_enabled",
})  # fmt: skip
_READS = frozenset({"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"})
_CASTS = frozenset({"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "bool"})
_ASSIGNMENTS = frozenset({"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__iand__", "__ior__"})


class _Diverged(BaseException):
    """No `Exception`, which the model might catch."""


@dataclass(frozen=True)
class _Call:
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any

    @property
    def made(self) -> set[int]:
        """The storages of its results that are new."""
        return _storages(self.result) - _storages((self.args, self.kwargs))

    @property
    def written(self) -> list[torch.Tensor]:
        name = _name(self.function)
        is_in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
        return list(_tensors(self.args[:1] if is_in_place or self.kwargs.get("inplace") else self.kwargs.get("out")))


def _name(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return str(function.__self__.__name__) if name == "__get__" else name.partition(".")[0]


def _copied(value: Any) -> Any:
    """The model may go on to change a list."""
    return list(map(_copied, value)) if isinstance(value, list) else value


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _storages(value: Any) -> set[int]:
    return set(map(storage_of, _tensors(value)))


@contextmanager
def _leaving_unchanged(call: _Call) -> Iterator[None]:
    """A tensor that is neither a parameter nor a buffer stays real, and PyTorch really runs `tensor += 1` on it."""
    if not call.written or any(isinstance(x, FakeTensor) for x in _tensors((call.args, call.kwargs))):
        yield
        return
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        kept = [(x, x.clone()) for x in call.written]
    yield
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        for x, value in kept:
            x.copy_(value)


class _Mode(TorchFunctionMode):
    def __init__(self, questions: Questions) -> None:
        super().__init__()
        self.questions = questions

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # `torch.cond` has Dynamo trace its branches, and this mode with them.
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        stop_at_transform()
        return (self._query if _name(func) in _QUERIES else self._call)(func, args, kwargs or {})

    def _call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _query(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Two kinds of query are questions about sizes that PyTorch settles on its own."""
        questions = self.questions
        if (
            function is torch.Tensor.is_contiguous
            and len(args) + len(kwargs) == 1
            and questions.is_open(*args[0].shape)
        ):
            return questions.ask(contiguity(args[0]))
        result = function(*args, **kwargs)
        if function in (torch.sym_max, torch.sym_min) and questions.is_open(*args):
            for chosen, other in (args, args[::-1]):
                if expression(result) == expression(chosen):
                    relation = ">=" if function is torch.sym_max else "<="
                    return result if questions.ask(compare(chosen, relation, other)) else other
        return result


class Recording(_Mode):
    def __init__(self, questions: Questions) -> None:
        super().__init__(questions)
        self.calls: list[_Call] = []
        self.result: Any = None
        self._originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def _call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if function is torch.Tensor.contiguous:
            return self._contiguous(*args, **kwargs)
        call = _Call(function, _copied(list(args)), dict(kwargs), None)
        with _leaving_unchanged(call):
            result = call_as_in_eager(function, args, kwargs)
        self.calls.append(replace(call, result=_copied(result)))
        return result

    def _contiguous(
        self, x: torch.Tensor, memory_format: torch.memory_format = torch.contiguous_format
    ) -> torch.Tensor:
        """It is not listed, so that it makes no difference whether a run calls it."""
        # The method leaves no trace if the example is contiguous, although the tensor may not be in another call.
        with patch.object(self.questions, "is_about_strides", True):
            result: torch.Tensor = torch.ops.aten.contiguous.default(x, memory_format=memory_format)
        self._originals[id(result)] = result, self.original(x)
        return result

    def original(self, x: torch.Tensor) -> torch.Tensor:
        return self._originals.get(id(x), (x, x))[1]

    def key(self, value: Any) -> Hashable:
        """Equal for the same tensors and equal constants."""
        if isinstance(value, torch.Tensor):
            return "tensor", id(self.original(value))
        if isinstance(value, list | tuple):
            return tuple(map(self.key, value))
        if isinstance(value, dict):
            return tuple((name, self.key(item)) for name, item in value.items())
        if isinstance(value, slice):
            return "slice", self.key((value.start, value.stop, value.step))
        if isinstance(value, SYMBOLIC):
            return str(expression(value))
        if isinstance(value, GraphModule):
            return value.code
        is_plain = baked(value)[0] == "constant" or isinstance(value, torch.device | bytes)
        return repr(value) if is_plain else ("object", id(value))

    def read(self) -> set[int]:
        """The storages that the run used or returned."""
        used = [(call.args, call.kwargs) for call in self.calls], tree_flatten(self.result)[0]
        return _storages(used)

    def varying(self, sources: Any) -> Callable[[torch.Tensor], bool]:
        """Tells which tensors may differ from call to call: those that follow from these, from state or from a draw."""
        storages, made = _storages(sources), set[int]()
        for call in self.calls:
            made |= call.made
            storages |= _storages(call.written) - made
        for call in self.calls:
            if _name(call.function).rstrip("_") in DRAWS or storages & _storages((call.args, call.kwargs)):
                storages |= call.made | _storages(call.written)
        return lambda x: storage_of(x) in storages

    def numbers_read(self) -> Iterator[torch.Tensor]:
        """The tensors whose contents the model got as plain Python values, which the graph then holds as constants."""
        for call in self.calls:
            if _name(call.function) in _READS and not any(map(is_traced, tree_flatten(call.result)[0])):
                yield call.args[0]

    def repeats(self, run: Callable[[], Any]) -> bool:
        """Whether `run` makes the recorded calls, and gives the recorded result."""
        replay = _Replay(self)
        with ExitStack() as modes:
            for _ in range(torch._C._len_torch_function_stack()):  # those of `torch.export` would add to its graph
                modes.enter_context(_pop_mode_temporarily())
            # So would its way of calling a module, which an exception leaves in disorder.
            modes.enter_context(patch.object(torch.nn.Module, "__call__", torch.nn.Module._wrapped_call_impl))
            try:
                with replay:
                    result = run()
                replay.skip_to(len(self.calls))
            except (_Diverged, Exception):
                return False
        (found, structure), (wanted, wanted_structure) = map(tree_flatten, (result, self.result))
        return structure == wanted_structure and self.key(found) == self.key(wanted)


class _Replay(_Mode):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording.questions)
        self._recording, self._next = recording, 0
        self._skipped: set[int] = set()
        """The storages that calls which were left out have made."""

    def _call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if function is torch.Tensor.contiguous:
            return args[0]
        calls, key = self._recording.calls, self._recording.key
        wanted = key((args, kwargs))
        for at in range(self._next, len(calls)):
            if calls[at].function == function and key((calls[at].args, calls[at].kwargs)) == wanted:
                self.skip_to(at)
                self._next += 1
                return _copied(calls[at].result)
        if _name(function) in _CASTS and function(*args, **kwargs) is args[0]:  # as in `self.x = self.x.float()`
            return args[0]
        raise _Diverged

    def skip_to(self, end: int) -> None:
        for call in self._recording.calls[self._next : end]:
            if not self._skipped.issuperset(_storages(call.written)):
                raise _Diverged
            self._skipped |= call.made
        self._next = end
