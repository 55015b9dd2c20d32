"""Supple, a machine-learning compiler. `docs/api.md` lists what is public.

Each name loads its module on first use, so importing this package costs next to nothing.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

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
    "capture_subgraphs",
    "compile",
    "empty",
    "export_c",
    "find_difference",
    "from_dlpack",
    "from_onnx",
    "from_torch",
    "load",
    "load_json",
    "pipeline",
    "profile",
    "register_func",
    "save_json",
    "script",
    "set_num_threads",
    "structural_equal",
    "te",
]

_SUBMODULES = ("pipeline", "script", "te")
_HOMES = {
    "compile": "compiler",
    "find_difference": "differences",
    "load": "loading",
    "export_c": "standalone.export",
    "profile": "profiling",
    "Generator": "llm",
    "capture_subgraphs": "frontends.torch",
    "from_onnx": "frontends.onnx",
    "from_torch": "frontends.torch",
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


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"supple.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'supple' has no attribute {name!r}")
    if not _HOMES[name].startswith(("runtime", "loading")):
        import_module("supple.ops")  # graph values get their signs, and JSON its operators, from the registry
    globals()[name] = getattr(import_module(f"supple.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
