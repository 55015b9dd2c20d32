"""The pass that gives every kernel its loops, by the rules of the back end that it runs on.

A kernel is scheduled once for each target that calls it, and for each set of operands that are constants there, since
those may be packed. Where the arguments of a call may overlap, the kernel also stays as it was written.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from supple import arith, dtypes
from supple.backend import Rule, Schedule
from supple.ir.expr import Binding, Call, Constant, Expr, Global, Invoke, Tuple
from supple.ir.module import Module
from supple.ir.types import FuncType
from supple.ir.walk import all_bindings, map_bindings, operands, with_operands, without_unused_functions
from supple.kernel.axes import canonical
from supple.kernel.bounds import check_bounds
from supple.kernel.constants import Constants, Finding, Packing, hold_for
from supple.kernel.cost import demands
from supple.kernel.evaluate import evaluate
from supple.kernel.expr import Buffer, Storage
from supple.kernel.fusion.storing import choose_stored
from supple.kernel.loops import Loops
from supple.kernel.predicate import guard_reductions
from supple.kernel.recognize import as_stages
from supple.kernel.reduction import lower_stages
from supple.kernel.stmt import Allocate, Kernel, Stage
from supple.kernel.walk import launches, loads, map_expressions, names_in, read_buffers, written_buffers
from supple.native.workers import Workers
from supple.nodes import Names
from supple.ops import calls
from supple.ops.define import fields_of
from supple.runtime.constants import ConstantMemory
from supple.runtime.cpus import usable_cpus
from supple.target import Target
from supple.targets import backend_for, has_backend, target_of
from supple.targets.tables import share_tables

_KERNEL_CALLS = (calls.call_tir, calls.call_tir_inplace, calls.run_kernel)


def schedule_kernel(
    kernel: Kernel, target: Target, constants: Constants | None = None, rules: Sequence[Rule[Any]] = ()
) -> Kernel:
    """The kernel with loops for its stages. It takes the packed forms of `constants` first.

    `rules` are tried before the back end's own.
    """
    backend, constants = backend_for(target), constants or Constants()
    if not kernel.attrs.get("in_bounds"):
        staged = as_stages(kernel)
        kernel = lower_stages(check_bounds(kernel)) if staged is None else _fused(check_bounds(staged))
    schedule = Schedule(Loops(names_in(kernel)), constants, backend.machine(target), (*rules, *backend.rules))
    backend.write_kernel(schedule, map_expressions(kernel.body, guard_reductions))
    body = lower_stages(replace(kernel, body=schedule.loops.finish())).body
    used = {*read_buffers(body), *written_buffers(body)}
    body = tuple(stmt for stmt in body if not isinstance(stmt, Allocate) or stmt.buffer in used)
    replaced = {load.buffer for packing in constants.packings for load in loads(packing.source)} - used
    params = (*(x.buffer for x in constants.packings), *(param for param in kernel.params if param not in replaced))
    flops, moved = demands(kernel)
    scheduled = Kernel(params, body, kernel.attrs | {"scheduled": True, "flops": flops, "bytes": moved}, True)
    return scheduled.noting(rules=schedule.applied, methods=schedule.loops.methods, missed=schedule.missed)


def _fused(kernel: Kernel) -> Kernel:
    """A kernel of stages, without the temporaries that need not be stored."""
    stages = [stmt for stmt in kernel.body if isinstance(stmt, Stage)]
    ordered = [stage for stage in map(canonical, stages) if stage is not None]
    if len({stage.buffer for stage in ordered}) != len(stages):
        return kernel
    stored = [x.stage for x in choose_stored(ordered, kernel.buffers)]
    return replace(kernel, body=(*(Allocate(x.buffer) for x in stored if x.buffer not in kernel.buffers), *stored))


class _Packer:
    """Packs constants straight into their final memory, on other threads. They are complete once `finish` returns."""

    def __init__(self, workers: Workers) -> None:
        self._workers, self._memory = workers, ConstantMemory()
        self._jobs: list[Future[None]] = []
        self.packed: dict[tuple[Packing, tuple[Constant, ...]], Constant] = {}

    def pack(self, packing: Packing, constants: Mapping[Storage, Constant]) -> Constant:
        sources = {load.buffer: constants[load.buffer] for load in loads(packing.source)}
        key = packing, tuple(sources.values())
        if key not in self.packed:
            shape = [arith.evaluate(size, {}) for size in packing.buffer.shape]
            packed = self._memory.allocate(shape, dtypes.to_numpy(packing.buffer.dtype))
            values = evaluate(packing.source, packing.axes, {buffer: x.data for buffer, x in sources.items()})
            self._jobs.append(self._workers.submit(packing.arrange, values, packed.view()))
            packed.flags.writeable = False
            self.packed[key] = Constant(packed, key[1][0].vdevice)
        return self.packed[key]

    def finish(self) -> None:
        for job in self._jobs:
            job.result()


@dataclass(frozen=True)
class _Variant:
    name: str
    packings: Sequence[Packing]
    findings: Sequence[Finding]


class _Scheduler:
    def __init__(self, module: Module, target: Target, rules: Sequence[Rule[Any]], packer: _Packer) -> None:
        self.target, self.rules, self.packer = target, rules, packer
        self.open = {name: kernel for name, kernel in module.kernels.items() if _is_open(kernel)}
        self.names = Names(module.functions)
        self.kernels: dict[str, Kernel] = {}
        self._variants: dict[tuple[str, Target, tuple[Storage, ...]], list[_Variant]] = {}
        self._guarded_copy = cache(
            lambda name, target: self._add(name, replace(self.guarded(name, target), private=True))
        )

    def _add(self, hint: str, kernel: Kernel) -> str:
        name = self.names.fresh(hint)
        self.kernels[name] = kernel
        return name

    def variant(self, name: str, target: Target, constants: Mapping[Storage, Constant]) -> _Variant:
        arrays = {buffer: constant.data for buffer, constant in constants.items()}
        known, plain = (self._variants.setdefault((name, target, key), []) for key in (tuple(constants), ()))
        if variant := next((x for x in known if hold_for(x.findings, arrays)), None):
            return variant
        given = Constants(arrays)
        kernel = schedule_kernel(self.open[name], target, given, self.rules if target.kind == self.target.kind else ())
        if given.packings or given.findings:
            known.append(_Variant(self._add(name, kernel), given.packings, given.findings))
            return known[-1]
        plain[:] = plain or [_Variant(self._add(name, kernel), (), ())]  # the constants made no difference
        known[:] = plain
        return plain[0]

    def guarded(self, name: str, target: Target) -> Kernel:
        return self.open[name].with_attr("when_disjoint", self.variant(name, target, {}).name)

    def call(self, binding: Binding) -> Iterator[Binding]:
        name, target = _callee(binding, self.target) or ("", self.target)
        if name in self.open:
            value, kernel = binding.value, self.open[name]
            _, *args = operands(value)
            if (inputs := _inputs_if_disjoint(value, kernel)) is not None:
                constants = {x: arg for x, arg in inputs.items() if isinstance(arg, Constant) and _fits(arg, x)}
                variant = self.variant(name, target, constants)
                packed = [self.packer.pack(packing, constants) for packing in variant.packings]
                kept = [arg for param, arg in inputs.items() if param in self.kernels[variant.name].params]
                name, args = variant.name, [Tuple((*packed, *kept))]
            elif target != self.target:  # on the module's own target the kernel keeps its name, which errors show
                name = self._guarded_copy(name, target)
            binding = replace(binding, value=with_operands(value, (Global(name), *args)))
        yield binding


def _callee(binding: Binding, default: Target) -> tuple[str, Target] | None:
    """What a binding may call as a kernel, and where, if there is a back end for that."""
    value = binding.value
    is_call = isinstance(value, Invoke) or (isinstance(value, Call) and value.op in _KERNEL_CALLS)
    match operands(value) if is_call else ():
        case (Global(name, FuncType(None)), *args) if has_backend(target := target_of((*args, binding.var), default)):
            return name, target
    return None


def _inputs_if_disjoint(call: Expr, kernel: Kernel) -> dict[Any, Expr] | None:
    """The outputs of `call_tir` are new, so unless the kernel writes its inputs too, nothing written overlaps."""
    if not isinstance(call, Call) or call.op is not calls.call_tir:
        return None
    inputs = dict(zip(kernel.params, fields_of(call.args[1]), strict=False))
    return inputs if inputs.keys().isdisjoint(written_buffers(kernel.body)) else None


def _is_open(kernel: Kernel) -> bool:
    """Whether the kernel is still to be scheduled. A reshape is, since not every one becomes an alias later."""
    return not (kernel.attrs.get("scheduled") or kernel.attrs.get("when_disjoint") or launches(kernel))


def _fits(arg: Constant, param: object) -> bool:
    return isinstance(param, Buffer) and (arg.data.shape, arg.data.dtype.name) == (param.shape, param.dtype)


def _runs_on(kind: str, default: Target, binding: Binding) -> bool:
    found = _callee(binding, default)
    return found is not None and found[1].kind == kind


def schedule_kernels(module: Module, target: Target, rules: Sequence[Rule[Any]] = ()) -> Module:
    """`target` is that of the tensors whose types name no device. `rules` go before those of its back end."""
    bindings = (binding for function in module.graph_functions.values() for binding in all_bindings(function.body))
    places = {found[1].kind: found[1] for binding in bindings if (found := _callee(binding, target))}
    for kind, place in places.items():
        module = backend_for(place).prepare(module, partial(_runs_on, kind, target))
    with Workers(usable_cpus()) as workers:
        scheduler = _Scheduler(module, target, rules, _Packer(workers))
        module = map_bindings(module, scheduler.call).with_functions(scheduler.kernels)
        scheduler.packer.finish()
    module = without_unused_functions(share_tables(module, scheduler.packer.packed))
    guarded = {name: scheduler.guarded(name, target) for name in module.kernels if name in scheduler.open}
    return without_unused_functions(module.with_functions(guarded | scheduler.kernels))
