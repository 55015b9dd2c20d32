"""From a module to an executable: runs the pipeline, lowers the result, generates code and loads it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, get_args

from supple.cache import Artifact, Entry
from supple.collector import collecting_once
from supple.errors import SuppleError, SuppleValueError
from supple.formats import format_named
from supple.formats.base import Format
from supple.ir.json import save_detached
from supple.ir.module import Module
from supple.ir.verify import verify
from supple.kernel.indirect import make_indirect
from supple.kernel.reduction import lower_stages
from supple.kernel.stmt import Kernel
from supple.lowering.devices import arena_sizes
from supple.lowering.explain import explain
from supple.lowering.functions import lower_module
from supple.native.abi import StorageKind
from supple.native.workers import Workers
from supple.passes.base import Pass, Sequential, pass_name
from supple.passes.quantize import quantize_weights
from supple.pipeline import get_default_pipeline
from supple.runtime.executable import Executable, Mode, Stats
from supple.runtime.origin import Origin, settle
from supple.runtime.program import Allocate, Program, walk
from supple.runtime.structure import Rebuilders
from supple.target import Target, TargetLike
from supple.targets import backend_for, has_outside_backends


@dataclass
class Build:
    """One compilation: its options, checked before any work is done, and the seconds of its stages."""

    target: Target
    pipeline: Sequential | None = None  # a user's, in place of the default
    mode: Mode = "compiled"
    format: Format | None = None  # of the weights
    rebuilders: Rebuilders = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)

    @staticmethod
    def of(
        target: TargetLike,
        pipeline: Pass | Iterable[Pass] | None = None,
        mode: Mode = "compiled",
        quantize: str | None = None,
    ) -> Build:
        if mode not in get_args(Mode):
            raise SuppleValueError(f"unknown exec_mode {mode!r}; the modes are {', '.join(get_args(Mode))}")
        target = Target(target)
        target = backend_for(target).complete(target)
        return Build(target, None if pipeline is None else Sequential([pipeline]), mode, format_named(quantize))

    @property
    def host(self) -> Target:
        return self.target if self.target.is_host else self.target.host or Target()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start

    def quantized(self, module: Module) -> Module:
        if self.format is None:
            return module
        with self.stage("quantize"):
            return quantize_weights(module, self.format, backend_for(self.target).dots(self.target))

    def run(self, module: Module, can_be_saved: bool = True) -> Executable:
        """Hand over the only reference to `module`, and each constant is freed as soon as it has its final place."""
        module = self.quantized(module)
        if self.pipeline is not None:  # a user's passes always run, so the cache knows only what they give
            with self.stage("pipeline"):
                module = self.pipeline(module)
                verify(module)
        with self.stage("cache"):
            entry = self._entry(module)
            artifact = entry.load() if entry else None
        if artifact is None:
            artifact = self._generate(module)
        else:
            entry = None  # there is nothing to store
        variants = {
            name: partial(compile_indirect, name, kernel, self.target)
            for name, kernel in module.kernels.items()
            if not kernel.private and not kernel.attrs.get("scheduled")
        }
        with self.stage("load"), Workers(1) as workers:
            # The entry gets a list of its own, since loading replaces the constants while it is being written.
            stored = entry and workers.submit(entry.store, replace(artifact, constants=[*artifact.constants]))
            origin = self._origin(module) if can_be_saved else None
            del module, entry
            settle(artifact.constants, origin)
            stats = Stats(artifact.kernels, _workspace_bytes(artifact.program), self.seconds, artifact.explanation)
            parts = (artifact.program, artifact.objects, artifact.constants, self.mode, stats, self.rebuilders)
            executable = Executable(
                *parts, unrunnable=artifact.unrunnable, variants=variants, needs=artifact.needs, origin=origin
            )
            if stored:
                stored.result()
        return executable

    def _entry(self, module: Module) -> Entry | None:
        if has_outside_backends():  # their code is no part of the key, and may be another next time
            return None
        machines = [backend_for(target).machine(target) for target in (self.host, Target())]
        return Entry.of(module, self.target, *machines, self.mode, self.pipeline is None)

    def _generate(self, module: Module) -> Artifact:
        for stage in get_default_pipeline(self.target) if self.pipeline is None else ():
            with self.stage(pass_name(stage)):
                module = stage(module)
        with self.stage("lower"):
            lowered = lower_module(module, self.target)
        with self.stage("codegen"):
            code = {place: backend_for(place).compile(kernels, place) for place, kernels in lowered.kernels.items()}
            parts = list(code.values())
            if self.mode == "compiled":
                parts.append(backend_for(self.host).compile_program(lowered.program, self.host))
        return Artifact(
            lowered.program,
            [x for part in parts for x in part.objects],
            [code[x].device_code if isinstance(x, Target) else x for x in lowered.constants],
            sum(map(len, lowered.kernels.values())),
            next((part.unrunnable for part in parts if part.unrunnable), None),
            tuple(sorted({need for part in parts for need in part.needs})),
            explain(module),
        )

    def _origin(self, module: Module) -> Origin | None:
        weights: list[Any] = []
        try:
            text = save_detached(module, weights)
        except SuppleError:  # the module still runs
            return None
        return Origin(text.encode(), weights, str(self.target), self.pipeline is not None)


def compile_for_calls(
    module: Module, target: TargetLike, pipeline: Pass | Iterable[Pass] | None = None, quantize: str | None = None
) -> Executable:
    """For a module that is valid by construction, and an executable that no user holds, and so nobody saves."""
    with collecting_once():
        return Build.of(target, pipeline, quantize=quantize).run(module, can_be_saved=False)


def compile_indirect(name: str, kernel: Kernel, target: Target, positions: tuple[int, ...]) -> Callable[..., Any]:
    return compile_for_calls(Module({name: make_indirect(lower_stages(kernel), positions)}), target)[name]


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
