"""`supple.compile`: imports any kind of source as a module, and builds that."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from supple.build import Build
from supple.collector import collecting_once
from supple.errors import SuppleTypeError, SuppleValueError, UnsupportedError
from supple.ir.expr import Function
from supple.ir.module import Module
from supple.ir.verify import verify
from supple.kernel.stmt import Kernel
from supple.passes.base import Pass
from supple.runtime.executable import Executable, Mode
from supple.target import TargetLike
from supple.targets import default_target


def compile(
    source: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    shapes: Mapping[str, Sequence[int | str | None]] | None = None,
    target: TargetLike | None = None,
    pipeline: Pass | Iterable[Pass] | None = None,
    exec_mode: Mode = "compiled",
    quantize: str | None = None,
    weights: Literal["constants", "arguments"] = "constants",
) -> Executable:
    """Compiles a PyTorch model, an ONNX path or model, a `supple.Module`, or one script function or kernel ("main").

    `args`, `kwargs` and `dynamic_shapes` describe a PyTorch model's inputs, as in `torch.export`. `pipeline` is a pass
    or a list of passes to run in place of the target's default pipeline. `exec_mode="bytecode"` runs the same program
    on a VM, for profiling and debugging. `quantize` names a narrow format for the weights of matrix products.
    `shapes` fixes or renames the sizes of an ONNX model's inputs. With `weights="arguments"`, each call of a PyTorch
    model passes its weights.
    """
    is_onnx = isinstance(source, str | os.PathLike) or type(source).__name__ == "ModelProto"
    if weights != "constants" and (is_onnx or isinstance(source, Module | Function | Kernel)):
        raise SuppleValueError("weights is for PyTorch models")
    if weights == "arguments" and quantize is not None:
        raise SuppleValueError('quantize rounds constant weights, and so cannot go with weights="arguments"')
    examples = [args, kwargs, getattr(source, "example_inputs", None)]
    options = Build.of(default_target(examples) if target is None else target, pipeline, exec_mode, quantize)

    def verified(module: Module, build: Build) -> Module:
        with build.stage("verify"):
            verify(module)
        return module

    def compiled(imported: Callable[[Build], Module]) -> Executable:
        build = replace(options, seconds={})
        with collecting_once():
            return build.run(verified(imported(build), build))

    if is_onnx:
        if dynamic_shapes is not None:
            raise SuppleValueError("dynamic_shapes is for PyTorch models: an ONNX model takes `shapes`")
        from supple.frontends.onnx.variants import compile_model

        return compile_model(source, shapes, lambda read: compiled(partial(_timed, read)))
    if shapes is not None:
        raise SuppleValueError("shapes is for ONNX models")
    return compiled(partial(_import, source, args, kwargs, dynamic_shapes, weights))


def _timed(read: Callable[[], Module], build: Build) -> Module:
    with build.stage("import"):
        return read()


def _import(source: Any, args: Any, kwargs: Any, dynamic_shapes: Any, weights: Any, build: Build) -> Module:
    if isinstance(source, Function | Kernel):
        source = Module({"main": replace(source, private=False)})
    if isinstance(source, Module):
        if dynamic_shapes is not None:
            raise SuppleValueError("dynamic_shapes is for PyTorch models: the types of a module state its shapes")
        return source
    if not callable(source) and type(source).__name__ != "ExportedProgram":
        raise SuppleTypeError(
            f"cannot compile a {type(source).__name__}: expected a PyTorch or ONNX model, a supple.Module or a script"
        )
    if importlib.util.find_spec("torch") is None:
        raise UnsupportedError('compiling a Python callable needs PyTorch: pip install "supple[torch]"')
    with build.stage("export"):
        from supple.frontends.torch.export import import_model

        module, build.rebuilders = import_model(source, args, kwargs, dynamic_shapes, weights)
        return module
