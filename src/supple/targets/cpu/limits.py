"""Kernels that do nothing but multiply, or nothing but read: running them measures what the machine can do."""

from __future__ import annotations

from supple.kernel.expr import Buffer
from supple.kernel.loops import Loops
from supple.kernel.scalar import fma
from supple.kernel.stmt import Kernel
from supple.nodes import Attrs
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.nests import tile_elements

_TASKS = 256
_CHAINS = 12
_STREAMS = 4


def _kernel(source: Buffer, out: Buffer, loops: Loops) -> Kernel:
    return Kernel((source, out), loops.finish(), Attrs(in_bounds=True, scheduled=True))


def arithmetic_kernel(cpu: CPU, steps: int = 1 << 14) -> tuple[Kernel, int]:
    """A kernel of independent multiply-adds in registers, and the number of its floating-point operations."""
    source, out = (Buffer(name, (_TASKS, _CHAINS, cpu.lanes), "float32") for name in ("source", "out"))
    loops = Loops()
    with loops.loop("task", _TASKS, "parallel") as task:
        sums = loops.allocate("sums", (_CHAINS, cpu.lanes), "float32")
        with tile_elements(loops, _CHAINS, cpu.lanes) as at:
            loops.store(sums, at, source[task, *at])
        with loops.loop("step", steps), tile_elements(loops, _CHAINS, cpu.lanes) as at:
            loops.store(sums, at, fma(sums[at], 0.5, 1.0))
        with tile_elements(loops, _CHAINS, cpu.lanes) as at:
            loops.store(out, (task, *at), sums[at])
    return _kernel(source, out, loops), 2 * _TASKS * steps * _CHAINS * cpu.lanes


def memory_kernel(cpu: CPU, nbytes: int = 512 << 20) -> tuple[Kernel, int]:
    """A kernel that reads more than any cache holds, in several streams at once, and the number of bytes it reads."""
    line = 16
    steps = nbytes // (4 * _TASKS * _STREAMS * line)
    source = Buffer("source", (_TASKS, _STREAMS, steps, line), "float32")
    out = Buffer("out", (_TASKS, _STREAMS, line), "float32")
    loops = Loops()
    with loops.loop("task", _TASKS, "parallel") as task:
        sums = loops.allocate("sums", (_STREAMS, line), "float32")
        with tile_elements(loops, _STREAMS, line) as at:
            loops.store(sums, at, 0)
        with loops.loop("step", steps) as step, tile_elements(loops, _STREAMS, line) as (stream, lane):
            loops.store(sums, (stream, lane), sums[stream, lane] + source[task, stream, step, lane])
        with tile_elements(loops, _STREAMS, line) as at:
            loops.store(out, (task, *at), sums[at])
    return _kernel(source, out, loops), nbytes
