"""Predicts a model's time on many cores from its schedule. docs/performance.md explains the method and its limits."""

from __future__ import annotations

import argparse
import math
import statistics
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


def predict(module: supple.Module, inputs: tuple, cores: int, machine: Machine) -> tuple[float, dict[str, float]]:
    """Seconds for the schedule that so many cores get, and the kernels' part of them that is lost."""
    target = supple.Target(f"llvm -num-cores={cores}")
    module = supple.pipeline.get_default_pipeline(target)(module)
    kernels = module.kernels
    supple.set_num_threads(1)
    total, lost = 0.0, {}
    for timed in supple.profile(module, inputs, target=target, repeats=3).kernels:
        name = max((name for name in kernels if timed.name.endswith(name)), key=len)
        loops = list(loops_of(kernels[name].body))
        whole = sum(loop.times * loop.cycles for loop in loops) or 1
        working = timed.seconds * sum(loop.times * loop.cycles * loop.waves(cores) for loop in loops) / whole
        moving = timed.bytes / min(cores * machine.bytes_per_core, machine.bytes_in_all) if cores > 1 else 0
        barriers = timed.calls * sum(loop.times for loop in loops if loop.steps > 1) * (cores > 1)
        seconds = max(working, moving) + barriers * (machine.barrier + cores * machine.barrier_per_core)
        total, lost[name] = total + seconds, seconds - timed.seconds / cores
    return total, lost


def measure(module: supple.Module, inputs: tuple, cores: int) -> float:
    executable, times = supple.compile(module, f"llvm -num-cores={cores}"), []
    supple.set_num_threads(cores)
    for _ in range(4):
        start = time.perf_counter()
        executable(*inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, help="MODEL:SHAPE, as for models.py")
    parser.add_argument("--cores", nargs="+", type=int, default=[2, 8, 32, 64])
    arguments, available = parser.parse_args(), torch.get_num_threads()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for row in arguments.rows:
        model, shape = load(row)
        inputs = make_inputs(shape, 0)
        module, alone = supple.from_torch(model, inputs), 0.0
        print(f"\n{row}\n{'cores':>5}{'predicted ms':>14}{'efficiency':>12}{'measured ms':>13}  loses most")
        for cores in (1, *arguments.cores):
            seconds, lost = predict(module, inputs, cores, Machine())
            alone = alone or seconds
            measured = f"{measure(module, inputs, cores) * 1e3:.1f}" if cores <= available else ""
            worst = max(lost, key=lost.__getitem__) if cores > 1 else ""
            print(f"{cores:>5}{seconds * 1e3:>14.1f}{alone / cores / seconds:>12.0%}{measured:>13}  {worst}")


if __name__ == "__main__":
    main()
