"""The back end for x86-64 and AArch64, through LLVM."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from supple.backend import Backend, Compiled, Rule, Schedule, WriteLoops
from supple.errors import SuppleError
from supple.ir.expr import Binding
from supple.ir.module import Module
from supple.kernel.stmt import Allocate, Body, Kernel, Stage
from supple.kernel.vector_math.dots import SMALL_BYTES
from supple.kernel.walk import statements, with_bodies, written_buffers
from supple.native import features
from supple.native.abi import DeviceType
from supple.ops.scan import Scan
from supple.ops.sorting import Ordering
from supple.runtime.emit import compile_program
from supple.runtime.program import Program
from supple.target import Target
from supple.targets.cpu.attention import schedule_attention
from supple.targets.cpu.codegen import compile_kernels
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.padding import pad_in_place
from supple.targets.cpu.products.matmul import schedule_contraction
from supple.targets.cpu.products.micro import dot_kernels
from supple.targets.cpu.recurrence import roll_recurrences, with_threads_placed
from supple.targets.cpu.rows import row_axes, schedule_map, schedule_reduction, schedule_rows
from supple.targets.cpu.scan import write_sampling, write_scan
from supple.targets.cpu.sort import write_sort
from supple.targets.cpu.winograd.convolution import schedule_winograd
from supple.targets.cpu.winograd.gradient import schedule_weight_gradient


class CPUBackend(Backend[CPU]):
    kind = "llvm"
    device_type = DeviceType.CPU.value
    rules: Sequence[Rule[CPU]] = (
        Rule("attention", schedule_attention),
        Rule("winograd", schedule_winograd),
        Rule("winograd", schedule_weight_gradient),
        Rule("product", schedule_contraction),
        Rule("reduction", schedule_reduction),
        Rule("map", schedule_map),
    )

    def machine(self, target: Target) -> CPU:
        return CPU.from_target(target)

    def localize(self, target: Target) -> Target:
        try:
            is_here = not features.lacking(_needs(self.machine(target)))
        except SuppleError:  # the name of another machine's own processor
            is_here = False
        return target if is_here else Target(target.kind)

    def dots(self, target: Target) -> Collection[tuple[str, str]]:
        return {(x.left, SMALL_BYTES if x.run else x.right) for x in dot_kernels(self.machine(target))}

    def tuned_procedure(self, plain: WriteLoops, machine: CPU) -> WriteLoops:
        match plain:
            case Ordering():
                return lambda loops, inputs, results: write_sort(loops, plain, inputs, results, machine)
            case Scan():
                return lambda loops, inputs, results: write_scan(loops, plain, inputs, results)
        return partial(write_sampling, cpu=machine)

    def prepare(self, module: Module, is_own: Callable[[Binding], bool]) -> Module:
        return pad_in_place(roll_recurrences(module, is_own), is_own)

    def write_kernel(self, schedule: Schedule[CPU], body: Body) -> None:
        stages = [stmt for stmt in body if isinstance(stmt, Stage)]
        temporaries = [stmt.buffer for stmt in body if isinstance(stmt, Allocate)]
        if len(stages) + len(temporaries) == len(body) and (count := row_axes(stages, schedule.machine)):
            written = [buffer for buffer in temporaries if buffer in written_buffers(body)]
            schedule_rows(schedule.loops, stages, count, written, schedule.machine)
            schedule.applied.append("rows")
        else:
            self._write_stages(schedule, body)

    def _write_stages(self, schedule: Schedule[CPU], body: Body) -> None:
        """Those inside loops and branches too."""
        for stmt in body:
            if isinstance(stmt, Stage):
                schedule.write_stage(stmt)
            elif any(isinstance(x, Stage) for x in statements((stmt,))):
                new = with_bodies(stmt, lambda inner: schedule.loops.written(self._write_stages, schedule, inner))
                schedule.loops.emit(with_threads_placed(new, schedule.machine))
            else:
                schedule.loops.emit(stmt)

    def compile(self, kernels: Mapping[str, Kernel], target: Target) -> Compiled:
        cpu = self.machine(target)
        return _compiled(compile_kernels(kernels, cpu), cpu)

    def compile_program(self, program: Program, target: Target) -> Compiled:
        cpu = self.machine(target)
        return _compiled([compile_program(program, cpu.triple, cpu.name, cpu.features)], cpu)


def _needs(cpu: CPU) -> frozenset[str]:
    return frozenset(features.needs(cpu.triple, cpu.name, cpu.features, cpu.runs_here))


def _compiled(objects: Sequence[bytes], cpu: CPU) -> Compiled:
    unrunnable = None if cpu.runs_here else f"this machine cannot run code for the CPU {cpu.name} ({cpu.triple})"
    return Compiled(objects, needs=_needs(cpu), unrunnable=unrunnable)


LLVM = CPUBackend()
