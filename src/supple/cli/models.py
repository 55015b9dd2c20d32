"""The model files that the commands take. A saved file is known by its first bytes, and the others by their suffix."""

from __future__ import annotations

import importlib.util
import logging
import zipfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import supple
from supple.cli.output import working
from supple.errors import SuppleValueError, UnsupportedError
from supple.native.files import file_errors

if TYPE_CHECKING:
    from supple.ir.module import Module
    from supple.passes.base import Sequential
    from supple.runtime.executable import Executable
    from supple.runtime.origin import Origin
    from supple.target import Target

ModelPath = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An .onnx, .pt2, script (.py), module (.json) or saved file.")
]
TargetText = Annotated[
    str | None, typer.Option("--target", "-t", help='As in "llvm -mcpu=haswell" or "cuda". By default, this CPU.')
]
Quantize = Annotated[
    str | None, typer.Option(metavar="FORMAT", help="Round the weights: w8a8, w4a8, int8, int4 or bfloat16.")
]

ShapeTexts = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=SIZES", help="An ONNX input's sizes, as numbers or names: image=1,3,h,w"),
]


def _shape(text: str) -> tuple[str, list[int | str]]:
    name, equals, sizes = text.rpartition("=")
    parts = [part.strip() for part in sizes.split(",")] if sizes else []
    if not equals or not all(part.isidentifier() or (part.isdecimal() and len(part) < 19) for part in parts):
        raise SuppleValueError(f"--shape {text}: expected NAME=SIZES, as in image=1,3,h,w")
    return name, [int(part) if part.isdecimal() else part for part in parts]


class Model:
    """Reads and compiles no more than it is asked for, so running a saved file imports no compiler."""

    def __init__(
        self, path: Path, target: str | None = None, shapes: list[str] | None = None, quantize: str | None = None
    ) -> None:
        from supple.runtime.saved.container import MAGIC

        self.path, self._target, self._quantize = path, target, quantize
        with file_errors("read", path):
            if path.exists() and not path.is_file():
                raise OSError("it is not a regular file")
            with path.open("rb") as file:
                head = file.read(len(MAGIC))
        if not head:
            raise SuppleValueError(f"cannot read {path}: the file is empty")
        self.is_saved = head == MAGIC or path.suffix.lower() not in (".onnx", *_READERS)
        self._is_onnx = not self.is_saved and path.suffix.lower() == ".onnx"
        self._shapes = dict(map(_shape, shapes)) if shapes else None
        if shapes and not self._is_onnx:
            raise SuppleValueError("--shape is for ONNX files")

    @cached_property
    def _origin(self) -> Origin | None:
        from supple.linking import read_origin

        return read_origin(self.path) if self.is_saved else None

    @cached_property
    def module(self) -> Module:
        from supple.linking import module_of

        with working(f"Reading {self.path}"):
            if self._is_onnx:
                module = supple.from_onnx(self.path, self._shapes)
            else:
                module = module_of(self._origin) if self._origin else _READERS[self.path.suffix.lower()](self.path)
        if self._quantize is None:
            return module
        from supple.build import Build

        if self.is_lowered:
            raise SuppleValueError(f"cannot quantize {self.path}: it was saved after a pipeline of its own")
        with working("Rounding the weights"):
            return Build.of(self.target, quantize=self._quantize).quantized(module)

    @cached_property
    def target(self) -> Target:
        from supple.linking import local_target
        from supple.target import Target
        from supple.targets import backend_for

        target = local_target(self._origin) if self._origin and not self._target else Target(self._target or "llvm")
        return backend_for(target).complete(target)

    @property
    def is_lowered(self) -> bool:
        return self._origin is not None and self._origin.is_lowered

    @property
    def pipeline(self) -> Sequential:
        from supple.pipeline import Sequential, get_default_pipeline

        return Sequential([]) if self.is_lowered else get_default_pipeline(self.target)

    def compile(self) -> Executable:
        from supple.compiler import compile

        module = None if self._is_onnx else self.module
        with working(f"Compiling {self.path}"):
            if module is None:
                return compile(self.path, shapes=self._shapes, target=self.target, quantize=self._quantize)
            return compile(module, target=self.target, pipeline=[] if self.is_lowered else None)

    def executable(self) -> Executable:
        from supple.linking import read_executable

        if not self.is_saved or self._target or self._quantize:
            return self.compile()
        with working(f"Loading {self.path}"):
            return read_executable(self.path, shared=False)[0]


def _read_json(path: Path) -> Module:
    with file_errors("read", path):
        module: Module = supple.load_json(path.read_bytes())
    return module


def _read_script(path: Path) -> Module:
    from supple.ir.module import Module
    from supple.script import parse

    with file_errors("read", path):
        found = parse(path.read_bytes(), file=str(path))
    return found if isinstance(found, Module) else Module({"main": replace(found, private=False)})


def _read_export(path: Path) -> Module:
    if not zipfile.is_zipfile(path):
        raise SuppleValueError(f"cannot read {path}: it is cut short, or is not an archive of torch.export.save")
    if importlib.util.find_spec("torch") is None:
        raise UnsupportedError(f'reading {path} needs PyTorch: pip install "supple[torch]"')
    import torch

    logging.disable(logging.WARNING)  # PyTorch logs a traceback for each format that it tries
    try:
        program = torch.export.load(path)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise SuppleValueError(f"cannot read {path}: it is damaged, or is not a PyTorch export: {cause}") from None
    finally:
        logging.disable(logging.NOTSET)
    module: Module = supple.from_torch(program)
    return module


_READERS = {".pt2": _read_export, ".py": _read_script, ".txt": _read_script, ".json": _read_json}
