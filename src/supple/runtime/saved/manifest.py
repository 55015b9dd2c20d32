"""The content of a saved file: the module with its weights, and the native code with its constants.

Each key is spelled out here, so no Python name is part of the format. The code is a shortcut that any release may
ignore, and it is read only if it states this release's `abi.VERSION`. The rest must stay readable for good: to change
it, raise `container.VERSION`, keep reading the old form, and store a sample of the new one in the tests.
"""

from __future__ import annotations

import math
import reprlib
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import NDArray

import supple
from supple import dtypes
from supple.errors import SuppleValueError
from supple.native import abi
from supple.native.files import file_errors, replacing
from supple.runtime.explanation import Explanation, KernelExplanation
from supple.runtime.origin import Origin, bytes_of
from supple.runtime.program import Block, Function, Parameter, Register
from supple.runtime.saved import container
from supple.runtime.structure import check_structure

Entry = TypeVar("Entry")

_MAX_RANK = 64
_MAX_NESTING = 200


@dataclass(frozen=True)
class Code:
    """A compiled program for a CPU. Its functions have only their signatures: the objects hold their bodies."""

    needs: tuple[str, ...]
    functions: tuple[Function, ...]
    objects: Sequence[bytes]
    constants: Sequence[object]
    overlapping: tuple[str, ...]
    """The kernels that have variants for arguments that overlap."""
    kernels: int
    workspace_bytes: int | None
    explanation: Explanation
    natives: tuple[str, ...]


@dataclass(frozen=True)
class Saved:
    origin: Origin
    is_interpreted: bool
    code: Code | None
    state: Sequence[NDArray[Any]] = ()
    generator: bytes | None = None
    """What `llm.stored` needs to make a generator of the executable."""


def write(path: Path, saved: Saved) -> None:
    with file_errors("write", path), replacing(path, durable=True) as file:
        write_to(file, saved)


def write_to(file: BinaryIO, saved: Saved) -> None:
    writer, origin = _Writer(), saved.origin
    # The code comes first, so that what a call reads lies together.
    code = saved.code and writer.code(saved.code)
    module = {
        "json": writer.section(origin.module),
        "weights": list(map(writer.array, origin.weights)),
        "target": origin.target,
        "lowered": origin.is_lowered,
    }
    content = {"writer": supple.__version__, "bytecode": saved.is_interpreted, "module": module, "code": code}
    if saved.state:
        content["state"] = list(map(writer.array, saved.state))
    if saved.generator is not None:
        content["generator"] = writer.section(saved.generator)
    container.write(file, content, writer.sections)


def read(path: Path, *, shared: bool = False) -> Saved:
    with file_errors("read", path):
        content, sections = container.read(path, shared=shared, count_hot=_count_code_sections)
    reader = _Reader(sections)
    match content:
        case {"bytecode": bool(is_interpreted), "module": module, "code": None | dict() as code}:
            is_usable = code is not None and code.get("abi") == abi.VERSION and not is_interpreted
            state = reader.state(content.get("state", []))
            generator = bytes(reader.section(content["generator"])) if "generator" in content else None
            usable = reader.code(code) if is_usable else None
            return Saved(reader.origin(module), is_interpreted, usable, state, generator)
    raise _malformed("content", content)


def _count_code_sections(content: Any) -> int:
    """`write` puts them before the module's. What follows is read only to save, export or compile again."""
    match content:
        case {"module": {"json": int(number)}}:
            return number
    return 0


class _Writer:
    def __init__(self) -> None:
        self.sections: list[memoryview] = []
        self._arrays: dict[int, dict[str, Any]] = {}

    def section(self, data: bytes | memoryview) -> int:
        self.sections.append(memoryview(data))
        return len(self.sections) - 1

    def array(self, array: NDArray[Any]) -> dict[str, Any]:
        """An array that is both a weight and a constant is stored once."""
        if id(array) not in self._arrays:
            described = {"dtype": dtypes.name_of(array.dtype), "shape": list(array.shape)}
            self._arrays[id(array)] = {**described, "section": self.section(bytes_of(array))}
        return self._arrays[id(array)]

    def code(self, code: Code) -> dict[str, Any]:
        return {
            "abi": abi.VERSION,
            "needs": list(code.needs),
            "objects": list(map(self.section, code.objects)),
            "constants": [self.array(x) if isinstance(x, np.ndarray) else x for x in code.constants],
            "functions": [
                {
                    "name": function.name,
                    "public": function.public,
                    "parameters": [{"name": x.name, "written": x.written} for x in function.parameters],
                    "inputs": _write_structure(function.inputs),
                    "outputs": _write_structure(function.outputs),
                }
                for function in code.functions
            ],
            "overlapping": list(code.overlapping),
            "natives": list(code.natives),
            "kernels": code.kernels,
            "workspace_bytes": code.workspace_bytes,
            "explanation": list(map(astuple, code.explanation.kernels)),
        }


def _write_structure(node: Any) -> Any:
    if isinstance(node, tuple | list):
        return list(map(_write_structure, node))
    return {"float": repr(node)} if isinstance(node, float) else node  # JSON has no NaN


def _malformed(subject: str, node: Any) -> SuppleValueError:
    return container.damaged(f"it has a malformed {subject}: {reprlib.repr(node):.80}")


def _all(kind: type[Entry], nodes: list[Any], subject: str) -> tuple[Entry, ...]:
    if any(type(node) is not kind for node in nodes):
        raise _malformed(subject, nodes)
    return tuple(nodes)


class _Reader:
    def __init__(self, sections: list[memoryview]) -> None:
        self._sections = sections
        self._arrays: dict[tuple[Any, ...], NDArray[Any]] = {}

    def section(self, number: Any) -> memoryview:
        if type(number) is not int or not 0 <= number < len(self._sections):
            raise _malformed("reference to a section", number)
        return self._sections[number]

    def _array(self, node: Any) -> NDArray[Any]:
        match node:
            case {"dtype": str(dtype), "shape": list(sizes), "section": number} if dtype in dtypes.BITS:
                data, shape = self.section(number), _all(int, sizes, "shape")
                is_valid = len(shape) <= _MAX_RANK and all(0 <= size < 1 << 56 for size in shape)
                # NumPy bounds the product of the other sizes even where one is 0.
                is_valid = is_valid and math.prod(filter(None, shape)) < 1 << 56
                if is_valid and math.prod(shape) * dtypes.itemsize(dtype) == len(data):
                    array = np.frombuffer(data, dtypes.as_stored(dtype)).reshape(shape)
                    return self._arrays.setdefault((number, dtype, shape), array)
        raise _malformed("array", node)

    def origin(self, node: Any) -> Origin:
        match node:
            case {"json": text, "weights": list(weights), "target": str(target), "lowered": bool(is_lowered)}:
                return Origin(bytes(self.section(text)), list(map(self._array, weights)), target, is_lowered)
        raise _malformed("module", node)

    def state(self, node: Any) -> list[NDArray[Any]]:
        if not isinstance(node, list):
            raise _malformed("state", node)
        return list(map(self._array, node))

    def code(self, node: Any) -> Code:
        match node:
            case {
                "needs": list(needs),
                "objects": list(objects),
                "constants": list(constants),
                "functions": list(functions),
                "overlapping": list(overlapping),
                "kernels": int(kernels),
                "workspace_bytes": None | int() as workspace_bytes,
                "explanation": list(explained),
            } if isinstance(natives := node.get("natives", []), list):
                return Code(
                    _all(str, needs, "list of needs"),
                    tuple(map(_function, functions)),
                    [bytes(self.section(number)) for number in dict.fromkeys(_all(int, objects, "list of objects"))],
                    [x if isinstance(x, str) else self._array(x) for x in constants],
                    _all(str, overlapping, "list of kernels"),
                    kernels,
                    workspace_bytes,
                    Explanation(tuple(map(_explained, explained))),
                    _all(str, natives, "list of C functions"),
                )
        raise _malformed("description of its code", node)


def _explained(node: Any) -> KernelExplanation:
    match node:
        case [str(name), int(calls), str(location), list(), list(), list(), list()]:
            return KernelExplanation(name, calls, location, *(_all(str, x, "explanation") for x in node[3:]))
    raise _malformed("explanation", node)


def _function(node: Any) -> Function:
    match node:
        case {"name": str(name), "public": bool(public), "parameters": list(entries), "inputs": a, "outputs": b}:
            parameters = tuple(_parameter(entry, Register(index)) for index, entry in enumerate(entries))
            inputs, outputs = _read_structure(a, 0), _read_structure(b, 0)
            check_structure(name, inputs, outputs, len(parameters))
            return Function(name, parameters, Block(()), public, inputs, outputs)
    raise _malformed("function", node)


def _parameter(node: Any, register: Register) -> Parameter:
    match node:
        case {"name": str(name), "written": bool(written)}:
            return Parameter(name, register, written)
    raise _malformed("parameter", node)


def _read_structure(node: Any, depth: int) -> Any:
    match node:
        case None | int() | str():
            return node
        case list() if depth < _MAX_NESTING:
            return tuple(_read_structure(child, depth + 1) for child in node)
        case {"float": str(text)}:
            try:
                return float(text)
            except ValueError:
                pass
    raise _malformed("signature", node)
