"""One executable for all the calls that a model allows.

A program is fastest if it takes the file at its word: that sizes of one name are equal, and that inputs keep their
defaults. Neither is a promise, and a file need not even state a rank. So the program for the declared inputs is
tried first. A call that it refuses for such a reason gets a program of its own, which serves all calls like it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx
from google.protobuf.message import EncodeError  # type: ignore[import-untyped]

from supple.errors import SuppleError, SuppleTypeError, UnsupportedError
from supple.frontends.onnx.definitions import Definitions
from supple.frontends.onnx.files import ExternalData, opened, read_model
from supple.frontends.onnx.inputs import (
    Call,
    Input,
    Shapes,
    declared_inputs,
    expected,
    fits,
    fitted,
    may_vary,
    with_shapes,
)
from supple.frontends.onnx.model import import_model
from supple.ir.limits import user_errors
from supple.ir.module import Module
from supple.runtime.executable import Executable
from supple.runtime.spill import spill

Compile = Callable[[Callable[[], Module]], Executable]  # is given the import to run, so that it can time that too


def _reader(model: onnx.ModelProto, external: ExternalData) -> Callable[[], onnx.ModelProto]:
    """Gives the model again as it is now, without holding its weights in memory."""
    if external.model is not None:
        return partial(read_model, external.model)
    try:
        data = model.SerializeToString()
    except EncodeError:
        return _too_large
    kept = spill(len(data), lambda file: file.writelines([data])) or data
    return lambda: onnx.ModelProto.FromString(kept[:])


def _too_large() -> onnx.ModelProto:
    raise UnsupportedError("this call needs the model again, which was too large to keep: compile it from its file")


class _Programs:
    def __init__(
        self, inputs: Sequence[Input], read: Callable[[], onnx.ModelProto], external: ExternalData, compile: Compile
    ) -> None:
        self._inputs, self._read, self._external, self._compile = inputs, read, external, compile
        self._lock = threading.Lock()
        self.compiled: list[tuple[Sequence[Input], Executable]] = []

    def _call_of(self, args: Sequence[object], kwargs: dict[str, object]) -> Call:
        given = dict(zip((x.name for x in self._inputs if not x.is_default), args, strict=False)) | kwargs
        return {name: tuple(getattr(x, "shape", ())) for name, x in given.items()}

    def chosen(self, args: Sequence[object], kwargs: dict[str, object]) -> Executable:
        """The program for a call. If the model does not allow the call, that is one which says why."""
        call = self._call_of(args, kwargs)
        with self._lock:
            for inputs, executable in self.compiled:
                if fits(inputs, call):
                    return executable
            inputs = fitted(self._inputs, call)
            if self.compiled and not fits(inputs, call):
                return self.compiled[0][1]
            if missing := [x.name for x in inputs if x.name not in call and not x.is_default]:
                raise SuppleTypeError(f"main: {missing[0]} is missing")
            self._external.require_unchanged()
            self.compiled.append((inputs, self._compile(lambda: import_model(self._read(), self._external, inputs))))
            return self.compiled[-1][1]

    def run(self, /, *args: object, **kwargs: object) -> Any:
        if not self.compiled:
            return self.chosen(args, kwargs)(*args, **kwargs)
        first = self.compiled[0][1]
        try:
            return first(*args, **kwargs)
        except SuppleError:
            if (other := self.chosen(args, kwargs)) is first:
                raise
        return other(*args, **kwargs)


class _Adaptive(Executable):
    """In all but its calls, it is the first of its programs. So that is the one that it saves."""

    def __init__(self, programs: _Programs) -> None:
        self._programs, self._entries, self.__call__ = programs, {"main": programs.run}, programs.run

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if not self._programs.compiled:
            raise UnsupportedError("an input of the model has no shape: call it first, or state one with `shapes`")
        return getattr(self._programs.compiled[0][1], name)

    def bind(self, name: str, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        return self._programs.chosen(args, kwargs).bind(name, *args, **kwargs)

    def bind_flat(self, name: str, flat: Sequence[object]) -> Callable[[], Any]:
        return self._programs.chosen(flat, {}).bind_flat(name, flat)

    def __repr__(self) -> str:
        return f"<supple executable of main, in {len(self._programs.compiled)} variants>"


def compile_model(source: object, shapes: Shapes | None, compile: Compile) -> Executable:
    model, external = opened(source)
    with user_errors("the model"):
        declared = declared_inputs(model)
        stated = with_shapes(declared, shapes)
    inputs = expected(declared, stated)
    programs = (
        _Programs(stated, _reader(model, external), external, compile) if may_vary(stated) or inputs != stated else None
    )
    if programs is not None and any(x.sizes is None and not x.is_default for x in inputs):
        with user_errors("the model"):
            Definitions(model).require_support()
        return _Adaptive(programs)
    pending = [model]
    del model  # so that the file's copy of the weights is freed once they are imported
    first = compile(lambda: import_model(pending.pop(), external, inputs))
    if programs is None:
        return first
    programs.compiled.append((inputs, first))
    return _Adaptive(programs)
