"""The driver: imports a source, runs the pipeline, lowers the result, generates code and loads it."""

from __future__ import annotations

import importlib.util
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, get_args

from supple.cache import Artifact, Entry
from supple.collector import collecting_once
from supple.errors import SuppleError, SuppleTypeError, SuppleValueError, UnsupportedError
from supple.ir.expr import Function
from supple.ir.json import save_detached
from supple.ir.module import Module
from supple.ir.verify import verify
from supple.kernel.indirect import make_indirect
from supple.kernel.reduction import lower_stages
from supple.kernel.stmt import Kernel
from supple.lowering.devices import arena_sizes
from supple.lowering.functions import lower_module
from supple.native.abi import StorageKind
from supple.native.features import needs
from supple.native.workers import Workers
from supple.passes.base import Pass, Sequential, pass_name
from supple.passes.quantize import check_quantization, quantize_weights
from supple.pipeline import get_default_pipeline
from supple.runtime.callee import Variants
from supple.runtime.emit import compile_program
from supple.runtime.executable import Executable, Mode, Stats
from supple.runtime.origin import Origin, settle
from supple.runtime.program import Allocate, Program, walk
from supple.runtime.structure import Rebuilders
from supple.target import Target, TargetLike
from supple.targets.cpu.codegen import compile_kernels
from supple.targets.cpu.machine import CPU
from supple.targets.gpu import codegen as gpu_codegen
from supple.targets.gpu.machine import completed, is_gpu, target_of


def compile(
    source: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    target: TargetLike | None = None,
    pipeline: Pass | Iterable[Pass] | None = None,
    exec_mode: Mode = "compiled",
    quantize: str | None = None,
) -> Executable:
    """Compiles a PyTorch model, an ONNX path or model, a `supple.Module`, or one script function or kernel ("main").

    `args`, `kwargs` and `dynamic_shapes` describe a PyTorch model's inputs, as in `torch.export`. `pipeline` is a pass
    or a list of passes to run in place of the target's default pipeline. `exec_mode="bytecode"` runs the same program
    on a VM, for profiling and debugging. `quantize="int8"` rounds the constant weights of matrix products.
    """
    with collecting_once():
        return _compile(source, args, kwargs, dynamic_shapes, target, pipeline, exec_mode, quantize, is_internal=False)


def compile_for_calls(module: Module, target: TargetLike, pipeline: Pass | Iterable[Pass] | None = None) -> Executable:
    """For a module that a front end has just built, and an executable that no user holds.

    The module is valid by construction. It will not be saved, so no copy of it or of its weights is kept.
    """
    with collecting_once():
        return _compile(module, None, None, None, target, pipeline, "compiled", None, is_internal=True)


def _compile(
    source: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    target: TargetLike | None,
    pipeline: Pass | Iterable[Pass] | None,
    exec_mode: Mode,
    quantize: str | None,
    is_internal: bool,
) -> Executable:
    if exec_mode not in get_args(Mode):
        raise SuppleValueError(f"unknown exec_mode {exec_mode!r}; the modes are {', '.join(get_args(Mode))}")
    check_quantization(quantize)
    target = completed(
        target_of([args, kwargs, getattr(source, "example_inputs", None)]) if target is None else Target(target)
    )
    stages = get_default_pipeline(target) if pipeline is None else Sequential([])
    custom = None if pipeline is None else Sequential([pipeline])
    host = CPU.from_target(target if target.kind == "llvm" else target.host or Target())

    clock = _Clock()
    module, rebuilders = _import(source, args, kwargs, dynamic_shapes, clock)
    if not is_internal:
        with clock.stage("verify"):
            verify(module)
    if quantize is not None:
        with clock.stage("quantize"):
            module = quantize_weights(module)
    if custom is not None:  # a user's passes always run, so the cache knows only what they give
        with clock.stage("pipeline"):
            module = custom(module)
            verify(module)
    with clock.stage("cache"):
        entry = Entry.of(module, target, host, CPU.from_target(Target()), exec_mode, custom is None)
        artifact = entry.load() if entry else None
    if artifact is None:
        artifact = _build(module, stages, target, host, exec_mode, clock)
    else:
        entry = None  # there is nothing to store
    variants = {
        name: partial(compile_indirect, name, kernel, target)
        for name, kernel in module.kernels.items()
        if not kernel.private and not kernel.attrs.get("scheduled")
    }
    with clock.stage("load"), Workers(1) as workers:
        # The entry gets a list of its own, since loading replaces the constants while it is being written.
        stored = entry and workers.submit(entry.store, replace(artifact, constants=[*artifact.constants]))
        origin = None if is_internal else _origin(module, target, custom is not None)
        del module, entry  # so that each constant is freed as soon as it has its final place
        executable = _load(artifact, exec_mode, rebuilders, variants, origin, clock.seconds)
        if stored:
            stored.result()
    return executable


def _origin(module: Module, target: Target, is_lowered: bool) -> Origin | None:
    weights: list[Any] = []
    try:
        text = save_detached(module, weights)
    except SuppleError:  # the module still runs
        return None
    return Origin(text.encode(), weights, str(target), is_lowered)


def compile_indirect(name: str, kernel: Kernel, target: Target, positions: tuple[int, ...]) -> Callable[..., Any]:
    return compile(Module({name: make_indirect(lower_stages(kernel), positions)}), target=target)[name]


class _Clock:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start


def _import(source: Any, args: Any, kwargs: Any, dynamic_shapes: Any, clock: _Clock) -> tuple[Module, Rebuilders]:
    if isinstance(source, Function | Kernel):
        source = Module({"main": replace(source, private=False)})
    if isinstance(source, Module):
        if dynamic_shapes is not None:
            raise SuppleValueError("dynamic_shapes is for PyTorch models: the types of a module state its shapes")
        return source, {}
    if isinstance(source, str | os.PathLike) or type(source).__name__ == "ModelProto":
        if dynamic_shapes is not None:
            raise SuppleValueError("dynamic_shapes is for PyTorch models: an ONNX model names its dynamic sizes")
        from supple.frontends.onnx import from_onnx

        with clock.stage("import"):
            return from_onnx(source), {}
    if not callable(source) and type(source).__name__ != "ExportedProgram":
        raise SuppleTypeError(
            f"cannot compile a {type(source).__name__}: expected a PyTorch or ONNX model, a supple.Module or a script"
        )
    if importlib.util.find_spec("torch") is None:
        raise UnsupportedError('compiling a Python callable needs PyTorch: pip install "supple[torch]"')
    with clock.stage("export"):
        from supple.frontends.torch.export import import_model

        return import_model(source, args, kwargs, dynamic_shapes)


def _build(module: Module, stages: Sequential, target: Target, host: CPU, mode: Mode, clock: _Clock) -> Artifact:
    for stage in stages:
        with clock.stage(pass_name(stage)):
            module = stage(module)
    with clock.stage("lower"):
        lowered = lower_module(module, target)
    cpus = {target: CPU.from_target(target) for target in lowered.kernels if not is_gpu(target)}
    with clock.stage("codegen"):
        objects = [code for target, cpu in cpus.items() for code in compile_kernels(lowered.kernels[target], cpu)]
        constants = [
            gpu_codegen.compile_kernels(lowered.kernels[x], x) if isinstance(x, Target) else x
            for x in lowered.constants
        ]
        if mode == "compiled":
            objects.append(compile_program(lowered.program, host.triple, host.name, host.features))
    foreign = [f"{cpu.name} ({cpu.triple})" for cpu in (host, *cpus.values()) if not cpu.runs_here]
    unrunnable = f"this machine cannot run code for the CPU {foreign[0]}" if foreign else None
    needed = {x for cpu in (host, *cpus.values()) for x in needs(cpu.triple, cpu.name, cpu.features, cpu.runs_here)}
    kernels = sum(map(len, lowered.kernels.values()))
    return Artifact(lowered.program, objects, constants, kernels, unrunnable, tuple(sorted(needed)))


def _load(
    artifact: Artifact,
    mode: Mode,
    rebuilders: Rebuilders,
    variants: Variants,
    origin: Origin | None,
    seconds: dict[str, float],
) -> Executable:
    program, constants = artifact.program, artifact.constants
    settle(constants, origin)
    stats = Stats(artifact.kernels, _workspace_bytes(program), seconds)
    parts = (program, artifact.objects, constants, mode, stats, rebuilders)
    return Executable(*parts, unrunnable=artifact.unrunnable, variants=variants, needs=artifact.needs, origin=origin)


def _workspace_bytes(program: Program) -> int | None:
    """The arenas of all functions together, if their sizes are fixed."""
    sizes = [
        instruction.size
        for function in program.functions
        for instruction in walk(function.body)
        if isinstance(instruction, Allocate) and instruction.kind == StorageKind.WORKSPACE
    ]
    sizes += [size for function in program.functions for size in arena_sizes(function)]
    fixed = [size for size in sizes if isinstance(size, int)]
    return sum(fixed) if len(fixed) == len(sizes) else None
