"""The back ends for CUDA and OpenCL. They share every schedule, and differ in the dialect that is emitted."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from supple.backend import Backend, Compiled, Rule, Schedule, WriteLoops
from supple.kernel.axes import merge_contiguous, split_axes
from supple.kernel.constants import Constants
from supple.kernel.expr import Buffer
from supple.kernel.loops import Loops
from supple.kernel.stmt import Allocate, Body, Kernel, Let, Stage
from supple.native.abi import DeviceType
from supple.ops.scan import Scan
from supple.ops.sorting import Ordering
from supple.passes.base import Pass, for_target
from supple.runtime.devices.nvrtc import compile_cuda
from supple.target import Target
from supple.targets.gpu.attention import schedule_attention
from supple.targets.gpu.codegen import emit_kernels
from supple.targets.gpu.fallback import schedule_elements, schedule_in_order, schedule_loops
from supple.targets.gpu.library import dispatch_cublas
from supple.targets.gpu.machine import GPU, architecture
from supple.targets.gpu.matmul import schedule_matmul
from supple.targets.gpu.reduction import schedule_reduction
from supple.targets.gpu.rows import schedule_rows
from supple.targets.gpu.scan import write_sampling, write_scan
from supple.targets.gpu.sort import write_sort


def _elements(loops: Loops, stage: Stage, _: Constants, gpu: GPU) -> bool:
    schedule_elements(loops, merge_contiguous(stage), gpu)
    return True


class GPUBackend(Backend[GPU]):
    rules: Sequence[Rule[GPU]] = (
        Rule("attention", lambda loops, stage, _, gpu: schedule_attention(loops, stage, gpu)),
        Rule("product", schedule_matmul),
        Rule("reduction", lambda loops, stage, _, gpu: schedule_reduction(loops, merge_contiguous(stage), gpu)),
        Rule("elements", _elements),
    )
    schedules_procedures = True

    def machine(self, target: Target) -> GPU:
        return GPU.from_target(target)

    def tuned_procedure(self, plain: WriteLoops, machine: GPU) -> WriteLoops:
        def write(loops: Loops, inputs: Sequence[Buffer], results: Sequence[Buffer]) -> None:
            match plain:
                case _ if results[0].size == 0:
                    pass
                case Ordering():
                    write_sort(loops, plain, inputs, results, machine)
                case Scan():
                    write_scan(loops, plain, inputs, results, machine)
                case _:
                    write_sampling(loops, inputs, results, machine)

        return write

    def write_kernel(self, schedule: Schedule[GPU], body: Body) -> None:
        loops, gpu = schedule.loops, schedule.machine
        stages = [stmt for stmt in body if isinstance(stmt, Stage)]
        temporaries = [stmt.buffer for stmt in body if isinstance(stmt, Allocate) and stmt.buffer.scope == "global"]
        if len(stages) + len(temporaries) == len(body) and schedule_rows(loops, stages, temporaries, gpu):
            schedule.applied.append("rows")
            return
        loops.emit(*map(Allocate, temporaries))
        work = [stmt for stmt in body if not (isinstance(stmt, Allocate) and stmt.buffer in temporaries)]
        for at, stmt in enumerate(work):
            if isinstance(stmt, Let | Allocate):  # which only the thread that has it can use
                schedule_in_order(loops, tuple(work[at:]))
                break
            if isinstance(stmt, Stage):
                schedule.write_stage(split_axes(stmt))
            else:
                schedule_loops(loops, stmt, gpu)


class OpenCLBackend(GPUBackend):
    kind = "opencl"
    device_type = DeviceType.OPENCL.value

    def compile(self, kernels: Mapping[str, Kernel], target: Target) -> Compiled:
        """Source, which the driver compiles at the first call."""
        return Compiled(device_code=emit_kernels(kernels, target))


class CUDABackend(GPUBackend):
    kind = "cuda"
    device_type = DeviceType.CUDA.value

    def complete(self, target: Target) -> Target:
        options = dict(super().complete(target).options)
        return Target({**options, "kind": self.kind, "arch": architecture(target)}, target.host)

    def localize(self, target: Target) -> Target:
        return Target({name: value for name, value in target.options if name != "arch"} | {"kind": self.kind})

    def dots(self, target: Target) -> Collection[tuple[str, str]]:
        types = self.machine(target).cores.types
        return {("uint8", "int8"), *((dtype, dtype) for dtype in types if dtype == "bfloat16")}

    def library_passes(self, target: Target) -> list[Pass]:
        return [for_target(dispatch_cublas, target)]

    def compile(self, kernels: Mapping[str, Kernel], target: Target) -> Compiled:
        code, name = emit_kernels(kernels, target), architecture(target)
        return Compiled(device_code=replace(code, architecture=name, binary=compile_cuda(code.source, name).cubin))


CUDA, OPENCL = CUDABackend(), OpenCLBackend()
