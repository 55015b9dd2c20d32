"""The passes that give sorts, scans and sampling the loops that suit their devices.

Each of these operators is defined by a procedure. Running the definition gives the operands, the results and the
checks; only the loops of the procedure are exchanged. A call that is left alone is later legalized as it is defined.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

from supple.ir.builder import Bindings
from supple.ir.expr import Binding, Call
from supple.ir.module import Module
from supple.ir.op import Op
from supple.ir.types import TensorType
from supple.ir.walk import all_bindings, map_bindings
from supple.kernel.stmt import Kernel
from supple.kernel.tensor import Tensor, procedure
from supple.nodes import Names
from supple.ops.calls import call_check, call_kernel
from supple.ops.sampling import multinomial_from_uniform
from supple.ops.scan import cumprod, cumsum
from supple.ops.sorting import argsort, sort, topk
from supple.passes.legalize_ops import define_kernel
from supple.passes.realize_vdevice import realize_vdevice
from supple.target import Target, TargetLike
from supple.targets import backend_for, has_backend, target_of


def dispatch_sort_scan(module: Module, target: TargetLike | None = None) -> Module:
    """Replaces `sort`, `argsort`, `topk`, `cumsum` and `cumprod` by calls of kernels that suit their devices."""
    return _dispatch(module, Target(target or "llvm"), (sort, argsort, topk, cumsum, cumprod))


def dispatch_sampling(module: Module, target: TargetLike | None = None) -> Module:
    """Replaces `multinomial_from_uniform` by calls of kernels that suit their devices."""
    return _dispatch(module, Target(target or "llvm"), (multinomial_from_uniform,))


def placed_for(module: Module, is_wanted: Callable[[Call], bool]) -> Module | None:
    """The module with its tensors on their devices, which a dispatch has to know. None if it has no wanted call."""
    values = (binding.value for function in module.graph_functions.values() for binding in all_bindings(function.body))
    return realize_vdevice(module) if any(isinstance(x, Call) and is_wanted(x) for x in values) else None


def _dispatch(module: Module, default: Target, operators: Collection[Op]) -> Module:
    names, kernels = Names(module.functions), dict[Kernel, str]()

    def is_wanted(call: Call) -> bool:
        types = (arg.type for arg in call.args)
        return call.op in operators and all(isinstance(x, TensorType) and x.nbytes is not None for x in types)

    def rule(binding: Binding) -> Iterator[Binding]:
        call = binding.value
        if not (isinstance(call, Call) and is_wanted(call) and has_backend(target := target_of(call.args, default))):
            yield binding
            return
        definition = define_kernel(call, partial(_tuned, target))
        kernel = definition.kernel.noting(rules=["library"])
        if backend_for(target).schedules_procedures:
            kernel = kernel.with_attr("scheduled", True)
        if kernel not in kernels:
            kernels[kernel] = names.fresh(call.op.name)
        out = Bindings(binding.dataflow, binding.location)
        for requirement in definition.requirements:
            out.emit(call_check(requirement))
        lowered = call_kernel(kernels[kernel], kernel, call.args, call.type)
        out.emit(lowered if lowered.type == binding.var.type else out.emit(lowered), binding.var)
        yield from out.items

    if (placed := placed_for(module, is_wanted)) is None:
        return module
    return map_bindings(placed, rule).with_functions({name: kernel for kernel, name in kernels.items()})


def _tuned(target: Target, results: Sequence[Tensor]) -> Sequence[Tensor]:
    first, backend = results[0], backend_for(target)
    assert isinstance(first.rule, tuple)
    plain = first.rule[0]
    write = backend.tuned_procedure(plain.write, backend.machine(target))
    return procedure(plain.inputs, plain.results, write, first.requirements)
