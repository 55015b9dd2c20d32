"""The back ends, by the kind of target that each serves. One is imported when it is first asked for."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from supple.backend import Backend
from supple.errors import SuppleValueError
from supple.ir.device import VDevice
from supple.ir.expr import Expr
from supple.ir.types import TensorType, TupleType
from supple.ops.define import common_device, fields_of
from supple.target import DEVICE_TYPES, Target

_BUILT_IN = {"llvm": ("cpu", "LLVM"), "cuda": ("gpu", "CUDA"), "opencl": ("gpu", "OPENCL")}
_registered: dict[str, Backend[Any]] = {}


def register_backend(backend: Backend[Any]) -> None:
    """Makes `backend.kind` a target. A package may leave this to a module that it names in the entry point group
    "supple.backends", under that kind."""
    DEVICE_TYPES[backend.kind] = backend.device_type
    _registered[backend.kind] = backend


def has_outside_backends() -> bool:
    return bool(_registered)


def has_backend(target: Target) -> bool:
    return target.kind in _registered or target.kind in _BUILT_IN


def backend_for(target: Target) -> Backend[Any]:
    if not has_backend(target):
        known = ", ".join(_BUILT_IN | _registered)
        raise SuppleValueError(f"there is no back end for target {target.kind!r}; the known ones are {known}")
    if target.kind in _registered:
        return _registered[target.kind]
    folder, name = _BUILT_IN[target.kind]
    backend: Backend[Any] = getattr(import_module(f"{__name__}.{folder}.backend"), name)
    return backend


def default_target(examples: object) -> Target:
    """The target for the first tensor on a GPU among nested example arguments, or else this CPU."""
    if isinstance(examples, Mapping | list | tuple):
        found = map(default_target, examples.values() if isinstance(examples, Mapping) else examples)
        return next((target for target in found if not target.is_host), Target())
    kind, _, number = str(getattr(examples, "device", "")).partition(":")
    return Target(f"{kind} -device={number or 0}") if kind in _BUILT_IN | _registered else Target()


def target_of(values: tuple[Expr, ...], default: Target) -> Target:
    """Where work on these values is done. `default` is the target of tensors whose types name no device."""
    types = [
        field.type
        for value in values
        for field in (fields_of(value) if isinstance(value.type, TupleType) else (value,))
    ]
    return VDevice.resolve(common_device([type_ for type_ in types if isinstance(type_, TensorType)]), default).target
