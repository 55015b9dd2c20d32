"""The pass that gives every kernel its loops.

A kernel is scheduled once for each set of operands that are constants at its calls, since those are packed. A kernel
that was written by hand also stays as it is, for calls whose arguments overlap.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from supple.ir.expr import Binding, Call, Constant, Expr, Global, Tuple
from supple.ir.module import Module
from supple.ir.walk import map_bindings, without_unused_functions
from supple.kernel.axes import canonical, split_axes
from supple.kernel.bounds import check_bounds
from supple.kernel.cost import demands
from supple.kernel.expr import Buffer, Storage
from supple.kernel.fusion import choose_stored
from supple.kernel.loops import Loops
from supple.kernel.patterns import Attention
from supple.kernel.predicate import guard_reductions
from supple.kernel.recognize import as_stages
from supple.kernel.reduction import lower_stages
from supple.kernel.stmt import Allocate, Kernel, Stage
from supple.kernel.walk import map_expressions, names_in, read_buffers, written_buffers
from supple.native.workers import Workers
from supple.nodes import Names
from supple.ops.calls import call_tir
from supple.runtime.cpus import usable_cpus
from supple.target import Target
from supple.targets.cpu.attention import schedule_attention
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.matmul import choose_form, schedule_contraction
from supple.targets.cpu.packing import Packer, Packing
from supple.targets.cpu.padding import pad_in_place
from supple.targets.cpu.rows import row_axes, schedule_rows, schedule_stage
from supple.targets.cpu.tables import share_tables
from supple.targets.cpu.winograd import Winograd, schedule_winograd


def schedule_kernel(kernel: Kernel, cpu: CPU, constants: Collection[Storage] = ()) -> tuple[Kernel, list[Packing]]:
    """The kernel with loops for its stages, and the packed forms of `constants`, which it takes first."""
    if not kernel.attrs.get("in_bounds"):
        staged = as_stages(kernel)
        kernel = lower_stages(check_bounds(kernel)) if staged is None else _fused(check_bounds(staged))
    kernel = replace(kernel, body=map_expressions(kernel.body, guard_reductions))
    loops, packings = Loops(names_in(kernel)), []
    stages = [stmt for stmt in kernel.body if isinstance(stmt, Stage)]
    temporaries = [stmt.buffer for stmt in kernel.body if isinstance(stmt, Allocate)]
    if len(stages) + len(temporaries) == len(kernel.body) and (count := row_axes(stages, cpu)):
        schedule_rows(loops, stages, count, [x for x in temporaries if x in written_buffers(kernel.body)], cpu)
    else:
        for stmt in kernel.body:
            if not isinstance(stmt, Stage):
                loops.emit(stmt)
            elif any(axis.extent == 0 for axis in stmt.axes):
                continue
            elif form := Attention.match(split_axes(stmt)):
                schedule_attention(loops, split_axes(stmt), form, cpu)
            elif convolution := Winograd.match(stmt, constants, cpu):
                packings.append(schedule_winograd(loops, convolution, cpu))
            elif chosen := choose_form(stmt, constants, cpu):
                packings += schedule_contraction(loops, *chosen, constants, cpu)
            else:
                schedule_stage(loops, stmt, cpu)
    body = lower_stages(replace(kernel, body=loops.finish())).body
    used = {*read_buffers(body), *written_buffers(body)}
    body = tuple(stmt for stmt in body if not isinstance(stmt, Allocate) or stmt.buffer in used)
    replaced = {packing.source.buffer for packing in packings} - used
    params = (*(packing.buffer for packing in packings), *(param for param in kernel.params if param not in replaced))
    flops, moved = demands(kernel)
    return Kernel(params, body, kernel.attrs | {"scheduled": True, "flops": flops, "bytes": moved}, True), packings


def _fused(kernel: Kernel) -> Kernel:
    """A kernel of stages, without the temporaries that need not be stored."""
    stages = [stmt for stmt in kernel.body if isinstance(stmt, Stage)]
    ordered = [stage for stage in map(canonical, stages) if stage is not None]
    if len({stage.buffer for stage in ordered}) != len(stages):
        return kernel
    stored = [stage for stage, _ in choose_stored(ordered, kernel.buffers)]
    return replace(kernel, body=(*(Allocate(x.buffer) for x in stored if x.buffer not in kernel.buffers), *stored))


class _Scheduler:
    def __init__(self, module: Module, cpu: CPU, packer: Packer) -> None:
        self.cpu, self.originals, self.packer = cpu, module.kernels, packer
        self.names = Names(module.functions)
        self.kernels: dict[str, Kernel] = {}
        self.variants: dict[tuple[str, tuple[Buffer, ...]], tuple[str, list[Packing]]] = {}
        self.packed: dict[tuple[Packing, Constant], Constant] = {}

    def variant(self, name: str, constants: tuple[Buffer, ...] = ()) -> tuple[str, list[Packing]]:
        if (name, constants) not in self.variants:
            kernel, packings = schedule_kernel(self.originals[name], self.cpu, constants)
            if constants and not packings and (name, ()) in self.variants:
                return self.variants.setdefault((name, constants), self.variants[name, ()])
            new_name = self.names.fresh(name)
            self.kernels[new_name] = kernel
            self.variants[name, constants] = self.variants[name, constants if packings else ()] = new_name, packings
        return self.variants[name, constants]

    def call(self, binding: Binding) -> Iterator[Binding]:
        """The outputs of `call_tir` are new, so unless the kernel writes its inputs too, nothing written overlaps."""
        match binding.value:
            case Call(op, (Global(name), Tuple(args))) as call if op is call_tir and _is_open(self.originals.get(name)):
                original = self.originals[name]
                inputs = dict(zip(original.params, args, strict=False))
                if inputs.keys().isdisjoint(written_buffers(original.body)):
                    constants = {x: arg for x, arg in inputs.items() if isinstance(x, Buffer) and _fits(arg, x)}
                    new_name, packings = self.variant(name, tuple(constants))
                    packed = [self.pack(packing, constants[packing.source.buffer]) for packing in packings]  # type: ignore[index]
                    kept = [arg for param, arg in inputs.items() if param in self.kernels[new_name].params]
                    binding = replace(binding, value=replace(call, args=(Global(new_name), Tuple((*packed, *kept)))))
        yield binding

    def pack(self, packing: Packing, source: Expr) -> Constant:
        assert isinstance(source, Constant)
        if (packing, source) not in self.packed:
            self.packed[packing, source] = Constant(self.packer.pack(packing, source.data), source.vdevice)
        return self.packed[packing, source]


def _is_open(kernel: Kernel | None) -> bool:
    """Whether the kernel is still to be scheduled. A reshape is left for the pass that makes it an alias."""
    return kernel is not None and not any(map(kernel.attrs.get, ("scheduled", "when_disjoint", "reshape")))


def _fits(arg: Expr, buffer: Buffer) -> bool:
    return isinstance(arg, Constant) and arg.data.shape == buffer.shape and arg.data.dtype.name == buffer.dtype


def schedule_kernels(module: Module, target: Target) -> Module:
    """Schedules the module's kernels for the CPU that `target` names."""
    module = pad_in_place(module)
    with Workers(usable_cpus()) as workers:
        scheduler = _Scheduler(module, CPU.from_target(target), Packer(workers))
        module = map_bindings(module, scheduler.call).with_functions(scheduler.kernels)
        scheduler.packer.finish()
    module = without_unused_functions(share_tables(module, scheduler.packed))
    guarded = {
        name: kernel.with_attr("when_disjoint", scheduler.variant(name)[0])
        for name, kernel in module.kernels.items()
        if _is_open(kernel)
    }
    return without_unused_functions(module.with_functions({**guarded, **scheduler.kernels}))
