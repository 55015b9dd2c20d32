"""Makes an executable of a saved file. The compiler is imported only if the file's code cannot run here."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from supple import dtypes
from supple.errors import SuppleError
from supple.native import features
from supple.runtime.executable import Executable, Mode, Stats
from supple.runtime.origin import Origin
from supple.runtime.program import Program
from supple.runtime.saved import container, manifest
from supple.runtime.structure import check_structure

if TYPE_CHECKING:
    from supple.ir.module import Module
    from supple.target import Target


def read_executable(path: Path, shared: bool) -> tuple[Executable, bytes | None]:
    """The executable, and what makes it a generator, if it is one."""
    with naming(path):
        saved = manifest.read(path, shared=shared)
        if saved.code is None or features.lacking(saved.code.needs):
            executable = _compile_again(saved.origin, "bytecode" if saved.is_interpreted else "compiled")
        else:
            executable = _link(saved.code, saved.origin)
        executable.__setstate__(saved.state)
        return executable, saved.generator


def read_origin(path: Path) -> Origin:
    with naming(path):
        return manifest.read(path).origin


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except SuppleError as error:
        if not isinstance(error, OSError):  # which names the file already
            error.args = (f"cannot load {path}: {error.args[0]}",)
        raise


def module_of(origin: Origin) -> Module:
    import supple.ops  # noqa: F401 (it fills the table of operators)
    from supple.ir.json import load_detached

    module = load_detached(origin.module, [x.view(dtypes.to_numpy(dtypes.name_of(x.dtype))) for x in origin.weights])
    for name, function in module.functions.items():
        check_structure(name, function.attrs.get("inputs"), function.attrs.get("outputs"), len(function.params))
    return module


def local_target(origin: Origin) -> Target:
    """The origin's target, less whatever of it names a processor that this machine does not have."""
    from supple.target import Target
    from supple.targets import backend_for

    target = Target(origin.target)
    return backend_for(target).localize(target)


def _link(code: manifest.Code, origin: Origin) -> Executable:
    try:
        return Executable(
            Program(code.functions, code.natives),
            code.objects,
            code.constants,
            stats=Stats(code.kernels, code.workspace_bytes, explanation=code.explanation),
            variants={name: partial(_variant, origin, name) for name in code.overlapping},
            needs=code.needs,
            origin=origin,
        )
    except RuntimeError:  # LLVM's
        raise container.damaged("its code does not link") from None


def _compile_again(origin: Origin, mode: Mode) -> Executable:
    from supple.compiler import compile
    from supple.ir.limits import user_errors

    module = module_of(origin)
    with user_errors("the saved module"):
        return compile(module, target=local_target(origin), pipeline=[] if origin.is_lowered else None, exec_mode=mode)


def _variant(origin: Origin, name: str, positions: tuple[int, ...]) -> Callable[..., Any]:
    from supple.build import compile_indirect

    return compile_indirect(name, module_of(origin).kernels[name], local_target(origin), positions)
