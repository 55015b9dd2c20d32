"""Makes the outputs of kernels and destination-passing calls explicit: an allocation, then a call that fills it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from supple.errors import SuppleValueError
from supple.ir.expr import Binding, Call, Expr, Global, Invoke, MatchCast, PrimValue, ShapeValue, Tuple, Var
from supple.ir.module import Module
from supple.ir.types import TensorType, TupleType
from supple.ir.walk import all_bindings, map_bindings, without_unused_functions
from supple.kernel.stmt import Kernel
from supple.kernel.walk import written_buffers
from supple.ops import calls
from supple.ops.define import fields_of
from supple.ops.memory import unplanned_tensor

DESTINATION_PASSING = (calls.call_tir, calls.call_tir_inplace, calls.call_dps_packed, calls.call_native)


def allocate_outputs(module: Module) -> Module:
    kernels = module.kernels

    @cache
    def callee(name: str, inputs: int) -> Global:
        """New outputs overlap nothing, so a kernel that writes only those needs no test of its arguments."""
        kernel: Kernel = kernels[name]
        writes_input = any(buffer in kernel.params[:inputs] for buffer in written_buffers(kernel.body))
        return Global(name if writes_input else kernel.attrs.get("when_disjoint", name))

    def rule(binding: Binding) -> Iterator[Binding]:
        match binding.value:
            case Call(op, (func, args)) as call if op in DESTINATION_PASSING:
                if isinstance(func, Global) and func.name in kernels:
                    func = callee(func.name, len(fields_of(args)))
                yield from _expand(binding, call, func, fields_of(args))
            case Invoke(Global(name) as func, args) if name in kernels:
                yield replace(binding, value=calls.run_kernel(func, *args))
            case _:
                yield binding

    for name, function in module.graph_functions.items():
        if function.pure and any(
            isinstance(binding.value, Call) and binding.value.op in DESTINATION_PASSING
            for binding in all_bindings(function.body)
        ):
            raise SuppleValueError(f"{name} is still a pure function: run remove_purity before allocate_outputs")
    return without_unused_functions(map_bindings(module, rule))


def _expand(binding: Binding, call: Call, func: Expr, args: tuple[Expr, ...]) -> Iterator[Binding]:
    types = calls.output_types(call.type)
    reused = calls.reused_arguments(call.attrs.get("inplace_indices", (-1,) * len(types)))
    outputs: list[Expr] = []
    new: list[Var] = []
    for index, type_ in zip(reused, types, strict=True):
        if index < 0:
            new.append(binding.var if binding.var.type == type_ else Var(binding.var.name, type_))
            yield replace(binding, var=new[-1], value=_allocation(type_))
        outputs.append(new[-1] if index < 0 else args[index])

    if call.op in (calls.call_dps_packed, calls.call_native):
        outside = calls.run_native if call.op is calls.call_native else calls.run_packed
        run = outside(func, *args, *new, destinations=len(new))
    else:
        scalars = map(PrimValue, call.attrs["tir_vars"] or ())
        run = calls.run_kernel.make({"func": func, "args": (*args, *new, *scalars)})
    yield replace(binding, var=Var("_", run.type), value=run)

    if binding.var not in new:
        result = Tuple(tuple(outputs)) if isinstance(call.type, TupleType) else outputs[0]
        yield replace(binding, value=result if result.type == call.type else MatchCast(result, call.type))


def _allocation(type_: TensorType) -> Call:
    assert type_.shape is not None
    allocation: Call = unplanned_tensor(ShapeValue(type_.shape), type_.dtype, vdevice=type_.vdevice)
    return allocation
