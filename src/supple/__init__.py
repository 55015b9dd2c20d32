"""Supple, a machine-learning compiler. `docs/api.md` lists what is public.

Each name loads its module on first use, so importing this package costs next to nothing.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from supple.errors import FallbackWarning, SuppleError

__version__ = "0.1.0"

__all__ = [
    "BlockBuilder",
    "FallbackWarning",
    "Generator",
    "Module",
    "SuppleError",
    "Target",
    "Tensor",
    "VDevice",
    "Var",
    "accelerate",
    "bind_params",
    "capture_subgraphs",
    "compile",
    "empty",
    "export_c",
    "find_difference",
    "from_dlpack",
    "from_onnx",
    "from_torch",
    "grad",
    "load",
    "load_json",
    "pipeline",
    "profile",
    "register_func",
    "register_library",
    "register_op",
    "save_json",
    "script",
    "set_num_threads",
    "structural_equal",
    "te",
    "trace",
]

_SUBMODULES = ("pipeline", "script", "te")
_HOMES = {
    "accelerate": "acceleration",
    "compile": "compiler",
    "bind_params": "passes.bind_params",
    "grad": "passes.gradient",
    "register_library": "runtime.libraries",
    "register_op": "frontends.registry",
    "trace": "ir.tracing",
    "find_difference": "differences",
    "load": "loading",
    "export_c": "standalone.export",
    "profile": "profiling",
    "Generator": "llm",
    "capture_subgraphs": "frontends.torch.capture",
    "from_onnx": "frontends.onnx",
    "from_torch": "frontends.torch.export",
    "BlockBuilder": "ir.builder",
    "VDevice": "ir.device",
    "structural_equal": "ir.equality",
    "Var": "ir.expr",
    "load_json": "ir.json",
    "save_json": "ir.json",
    "Module": "ir.module",
    "register_func": "runtime.registry",
    "Tensor": "runtime.tensor",
    "empty": "runtime.tensor",
    "from_dlpack": "runtime.layouts",
    "set_num_threads": "runtime.threads",
    "Target": "target",
}


def _resolve(name: str) -> object:
    if name in _SUBMODULES:
        return import_module(f"supple.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'supple' has no attribute {name!r}")
    if not _HOMES[name].startswith(("runtime", "loading", "llm")):
        import_module("supple.ops")  # graph values get their signs, and JSON its operators, from the registry
    globals()[name] = getattr(import_module(f"supple.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if TYPE_CHECKING:
    from supple import pipeline, script, te
    from supple.acceleration import accelerate
    from supple.compiler import compile
    from supple.differences import find_difference
    from supple.frontends.onnx import from_onnx
    from supple.frontends.registry import register_op
    from supple.frontends.torch.capture import capture_subgraphs
    from supple.frontends.torch.export import from_torch
    from supple.ir.builder import BlockBuilder
    from supple.ir.device import VDevice
    from supple.ir.equality import structural_equal
    from supple.ir.expr import Var
    from supple.ir.json import load_json, save_json
    from supple.ir.module import Module
    from supple.ir.tracing import trace
    from supple.llm import Generator
    from supple.loading import load
    from supple.passes.bind_params import bind_params
    from supple.passes.gradient import grad
    from supple.profiling import profile
    from supple.runtime.layouts import from_dlpack
    from supple.runtime.libraries import register_library
    from supple.runtime.registry import register_func
    from supple.runtime.tensor import Tensor, empty
    from supple.runtime.threads import set_num_threads
    from supple.standalone.export import export_c
    from supple.target import Target
else:
    __getattr__ = _resolve  # a type checker that saw this would accept any misspelt name
