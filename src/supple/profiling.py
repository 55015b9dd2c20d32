"""The profiler: where a call's time goes, and how near each kernel comes to what the machine can do."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from supple import arith
from supple.arith import Dim, Symbol
from supple.compiler import compile
from supple.errors import SuppleValueError
from supple.ir.expr import Function
from supple.ir.module import Module
from supple.ir.types import dims_of
from supple.kernel.stmt import Kernel
from supple.lowering.functions import lower_module
from supple.pipeline import Sequential, get_default_pipeline
from supple.runtime.constants import place_constants
from supple.target import Target, TargetLike
from supple.targets.cpu.limits import arithmetic_kernel, memory_kernel
from supple.targets.cpu.machine import CPU


@dataclass(frozen=True)
class Limits:
    """What all threads together reach, per second: float32 operations in registers, and bytes read from memory."""

    flops: float
    bytes: float


@dataclass(frozen=True)
class KernelProfile:
    """All runs of one kernel in one call. `flops` and `bytes` are 0 where they are not known."""

    name: str
    operators: tuple[str, ...]
    calls: int
    seconds: float
    flops: int
    bytes: int
    share_of_limit: float  # the time that the slower of arithmetic and memory must take, over `seconds`


@dataclass(frozen=True)
class Profile:
    """The kernels of a call, slowest first. It prints as a table."""

    kernels: tuple[KernelProfile, ...]
    limits: Limits

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def __str__(self) -> str:
        lines = [f"{'ms':>8} {'calls':>5} {'GFLOP/s':>8} {'GB/s':>6} {'of limit':>8}  operators"]
        for x in self.kernels:
            rates = f"{x.flops / x.seconds / 1e9:8.1f} {x.bytes / x.seconds / 1e9:6.1f} {x.share_of_limit:8.0%}"
            lines.append(f"{x.seconds * 1e3:8.3f} {x.calls:5} {rates}  {', '.join(x.operators) or x.name}")
        limits = f"{self.limits.flops / 1e9:.0f} GFLOP/s and {self.limits.bytes / 1e9:.0f} GB/s from memory"
        return "\n".join([*lines, f"{self.seconds * 1e3:8.3f} in all; this machine reaches {limits}"])


def measure_limits(target: TargetLike = "llvm") -> Limits:
    cpu = CPU.from_target(Target(target))

    def rate(kernel: Kernel, amount: int) -> float:
        arrays: list[Any] = [
            np.ones([arith.evaluate(size, {}) for size in x.shape], np.float32) for x in kernel.buffers
        ]
        weights = arrays[:1]
        place_constants(weights)  # on huge pages, as weights are
        run = compile(kernel, target=target).bind("main", weights[0], arrays[1])
        times = []
        for _ in range(8):
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        return amount / min(times)

    return Limits(rate(*arithmetic_kernel(cpu)), rate(*memory_kernel(cpu)))


def profile(
    source: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: TargetLike = "llvm",
    repeats: int = 20,
    quantize: str | None = None,
) -> Profile:
    """Compiles `source` as `supple.compile` does, and gives each kernel's median time over `repeats` calls of it."""
    if repeats < 1:
        raise SuppleValueError(f"repeats must be at least 1, not {repeats}")
    kernels: dict[str, Kernel] = {}
    sizes: dict[Symbol, int] = {}

    def note_kernels(module: Module) -> Module:
        for group in lower_module(module, Target(target)).kernels.values():
            kernels.update(group)
        main = module["main"]
        for param, arg in zip(main.params if isinstance(main, Function) else (), args, strict=False):
            named = zip(dims_of(param.type), getattr(arg, "shape", ()), strict=False)
            sizes.update({size: actual for size, actual in named if isinstance(size, Symbol)})
        return module

    steps = Sequential([get_default_pipeline(target), note_kernels])
    executable = compile(
        source, tuple(args), kwargs, target=target, pipeline=steps, exec_mode="bytecode", quantize=quantize
    )
    call = executable.bind("main", *args, **(kwargs or {}))
    call()
    runs: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in range(repeats)])
    for repeat in range(repeats):
        with executable.profile(lambda symbol, seconds, repeat=repeat: runs[symbol][repeat].append(seconds)):  # type: ignore[misc]
            call()
    limits = measure_limits(target)

    def describe(symbol: str) -> KernelProfile:
        calls, seconds = len(runs[symbol][0]), statistics.median(map(sum, runs[symbol]))
        attrs = kernels[symbol].attrs
        flops, moved = (calls * _evaluated(attrs.get(name, 0), sizes) for name in ("flops", "bytes"))
        least = max(flops / limits.flops, moved / limits.bytes)
        return KernelProfile(symbol, attrs.get("operators", ()), calls, seconds, flops, moved, least / seconds)

    return Profile(tuple(sorted(map(describe, runs), key=lambda kernel: -kernel.seconds)), limits)


def _evaluated(amount: Dim, sizes: dict[Symbol, int]) -> int:
    return int(arith.evaluate(amount, sizes)) if arith.symbols(amount) <= sizes.keys() else 0
