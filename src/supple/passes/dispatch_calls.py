"""Gives sorts, scans and sampling the loops of a target.

Each of these operators is defined by a procedure. Running the definition gives the operands, the results and the
checks; only the loops of the procedure are exchanged. A call that is left alone is later legalized as it is defined.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from supple.ir.builder import Bindings
from supple.ir.expr import Binding, Call
from supple.ir.module import Module
from supple.ir.op import Op
from supple.ir.types import TensorType
from supple.ir.walk import map_bindings
from supple.kernel.expr import Buffer
from supple.kernel.loops import Loops
from supple.kernel.stmt import Kernel
from supple.kernel.tensor import Tensor, procedure
from supple.nodes import NO_ATTRS, Names
from supple.ops.calls import call_check, call_kernel
from supple.ops.sampling import multinomial_from_uniform
from supple.ops.scan import cumprod, cumsum
from supple.ops.sorting import argsort, sort, topk
from supple.passes.legalize_ops import define_kernel

Machine = TypeVar("Machine")

SORT_AND_SCAN = (sort, argsort, topk, cumsum, cumprod)
SAMPLING = (multinomial_from_uniform,)


def dispatch_calls(
    module: Module,
    operators: Collection[Op],
    machine_of: Callable[[Call], Machine | None],
    write: Callable[[Machine, object, Loops, Sequence[Buffer], Sequence[Buffer]], None],
    attrs: Mapping[str, Any] = NO_ATTRS,
) -> Module:
    """Replaces each call of `operators` that has known shapes and a machine by a call of a kernel with `attrs`.

    Its loops come from `write(machine, plain, loops, inputs, results)`, where `plain` wrote those of the definition.
    """
    names, kernels = Names(module.functions), dict[Kernel, str]()

    def rule(binding: Binding) -> Iterator[Binding]:
        call = binding.value
        if not (isinstance(call, Call) and call.op in operators and _is_sized(call) and (machine := machine_of(call))):
            yield binding
            return
        definition = define_kernel(call, partial(_with_loops, partial(write, machine)))
        kernel = replace(definition.kernel, attrs=definition.kernel.attrs | attrs)
        if kernel not in kernels:
            kernels[kernel] = names.fresh(call.op.name)
        out = Bindings(binding.dataflow, binding.location)
        for requirement in definition.requirements:
            out.emit(call_check(requirement))
        lowered = call_kernel(kernels[kernel], kernel, call.args, call.type)
        out.emit(lowered if lowered.type == binding.var.type else out.emit(lowered), binding.var)
        yield from out.items

    return map_bindings(module, rule).with_functions({name: kernel for kernel, name in kernels.items()})


def _is_sized(call: Call) -> bool:
    return all(isinstance(arg.type, TensorType) and arg.type.nbytes is not None for arg in call.args)


def _with_loops(write: Callable[..., None], results: Sequence[Tensor]) -> Sequence[Tensor]:
    first = results[0]
    assert isinstance(first.rule, tuple)
    plain = first.rule[0]
    return procedure(plain.inputs, plain.results, partial(write, plain.write), first.requirements)
