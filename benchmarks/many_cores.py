"""Predicts a model's time on many cores from its schedule. docs/performance.md explains the method and its limits."""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import transformers
from models import load, make_inputs

import supple
from supple import arith
from supple.kernel.cost import cycles
from supple.kernel.stmt import Body, For, If
from supple.native.team import SHORTEST_TASK, TASKS_PER_THREAD

ROWS = ["bert:8x128", "resnet:8x3x224x224"]


@dataclass(frozen=True)
class Machine:
    """What is assumed of the large machine. Its cores are as fast as this one's."""

    bytes_per_core: float = 20e9  # in a second
    bytes_in_all: float = 300e9
    barrier: float = 1e-6  # seconds for a parallel loop
    barrier_per_core: float = 0.15e-6  # the caller deals each share, tries it, and waits for it


@dataclass(frozen=True)
class Loop:
    """A parallel loop that runs `times`, with the compiler's estimate of the cycles of one run."""

    times: int
    steps: int
    cycles: int

    def waves(self, cores: int) -> float:
        """The share of its work that the busiest thread does, as the pool cuts it into tasks."""
        tasks = max(min(self.cycles // SHORTEST_TASK, cores * TASKS_PER_THREAD, self.steps), 1)
        return math.ceil(tasks / cores) / tasks


def loops_of(body: Body, times: int = 1) -> Iterator[Loop]:
    """Work outside any parallel loop is a loop of one step."""
    for stmt in body:
        match stmt:
            case For(index, _, "parallel"):
                yield Loop(times, largest(index.extent), largest(cycles((stmt,))))
            case For(index, inner, "serial"):
                yield from loops_of(inner, times * largest(index.extent))
            case If(_, then):
                yield from loops_of(then, times)
            case _:
                yield Loop(times, 1, largest(cycles((stmt,))))


def largest(size: arith.Dim) -> int:
    """Its value with each loop index and named integer at the top of its range."""
    while symbols := arith.symbols(size):
        size = arith.substitute(size, {x: 1 if x.stop is None else x.stop - 1 for x in symbols})
    return max(size, 0)


def slowdown(module: supple.Module, inputs: tuple, cores: int, machine: Machine, seconds: float) -> float:
    """The time on `cores` over that on one thread, for a scheduled module that takes `seconds` there."""
    profile, total = supple.profile(module, inputs, repeats=1), 0.0
    for kernel in profile.kernels:
        name = max((name for name in module.kernels if kernel.name.endswith(name)), key=len)
        loops = list(loops_of(module.kernels[name].body))
        whole = sum(loop.times * loop.cycles for loop in loops) or 1
        busiest = sum(loop.times * loop.cycles * loop.waves(cores) for loop in loops) / whole
        moving = kernel.bytes / min(cores * machine.bytes_per_core, machine.bytes_in_all)
        barriers = kernel.calls * sum(loop.times for loop in loops if loop.steps > 1)
        total += max(busiest * seconds * kernel.seconds / profile.seconds, moving)
        total += barriers * (machine.barrier + cores * machine.barrier_per_core)
    return total / seconds


def timed(executable: supple.Executable, inputs: tuple, threads: int) -> float:
    supple.set_num_threads(threads)
    start = time.perf_counter()
    executable(*inputs)
    return time.perf_counter() - start


def report(row: str, counts: list[int], available: int) -> None:
    model, shape = load(row)
    inputs = make_inputs(shape, 0)
    source = supple.from_torch(model, inputs)
    modules = {n: supple.pipeline.get_default_pipeline(supple.Target(f"llvm -num-cores={n}"))(source) for n in counts}
    executables = {cores: supple.compile(module) for cores, module in modules.items()}
    runs = [(cores, threads) for cores in counts for threads in dict.fromkeys((1, cores)) if threads <= available]
    rounds = [
        {(cores, threads): timed(executables[cores], inputs, threads) for cores, threads in runs} for _ in range(5)
    ]
    seconds = {run: min(times[run] for times in rounds) for run in runs}
    print(f"\n{row}\n{'cores':>5}{'on one thread':>15}{'predicted':>11}{'measured ms':>13}{'efficiency':>12}")
    supple.set_num_threads(1)
    for cores in counts:
        alone = seconds[cores, 1]
        predicted = alone * slowdown(modules[cores], inputs, cores, Machine(), alone)
        measured, efficiency = seconds.get((cores, cores), math.nan), seconds[1, 1] / cores / predicted
        print(f"{cores:>5}{alone * 1e3:>15.1f}{predicted * 1e3:>11.1f}{measured * 1e3:>13.1f}{efficiency:>12.0%}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, help="MODEL:SHAPE, as for models.py")
    parser.add_argument("--cores", nargs="+", type=int, default=[2, 8, 32, 64])
    arguments, available = parser.parse_args(), torch.get_num_threads()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for row in arguments.rows:
        report(row, sorted({1, *arguments.cores}), available)


if __name__ == "__main__":
    main()
