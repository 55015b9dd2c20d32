"""Turns each operator that has a definition into a call of a kernel made from that definition.

Equal calls share one kernel. What the definition requires of symbolic sizes becomes checks before the call. An operand
whose sizes have no names gets them from a `MatchCast`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from supple import arith
from supple.arith import Sym
from supple.errors import SuppleError
from supple.ir.builder import Bindings
from supple.ir.expr import Binding, Call, Expr, PrimValue, Tuple
from supple.ir.module import Module
from supple.ir.relations import meet
from supple.ir.types import PrimType, TensorType, TupleType
from supple.ir.walk import map_bindings
from supple.kernel.expr import Buffer, Var
from supple.kernel.scalar import cast
from supple.kernel.stmt import Kernel, Stage
from supple.kernel.tensor import Requirement, Tensor, build_kernel
from supple.nodes import Attrs, Names
from supple.ops.calls import call_check, call_kernel
from supple.ops.define import definition_arguments, from_scalar
from supple.passes.base import public_pass
from supple.passes.expand_composites import expand_composites
from supple.passes.naming_sizes import SizeNames, tensor_operands


@dataclass(frozen=True)
class Definition:
    kernel: Kernel
    requirements: list[Requirement]


def define_kernel(call: Call, rewrite: Callable[[Sequence[Tensor]], Sequence[Tensor]] = tuple) -> Definition:
    """The kernel of an operator's call, whose operands have known shapes and dtypes.

    `rewrite` takes the results of the definition, and may give another way to compute them.
    """
    op, inputs = call.op, list[Tensor]()
    assert op.define is not None

    def placeholder(_: Expr, type_: TensorType) -> Tensor:
        assert type_.shape is not None and type_.dtype is not None
        inputs.append(Tensor(type_.shape, type_.dtype))
        return inputs[-1]

    try:
        result = op.define(**definition_arguments(op.signature, op.operands, call.arguments, placeholder))
        kernel, requirements = build_kernel(inputs, rewrite([result] if isinstance(result, Tensor) else result))
    except SuppleError as error:
        error.args = (f"{op.name}: {str(error.args[0]).removeprefix(f'{op.name}: ')}",)
        raise
    attrs = {"operators": (op.name.rpartition(".")[2],), **({"reshape": True} if op.reshapes else {})}
    named = [replace(requirement, message=f"{op.name}: {requirement.message}") for requirement in requirements]
    return Definition(replace(kernel, attrs=kernel.attrs | attrs), named)


def _scalar_kernel(call: Call) -> Kernel:
    source, result = call.args[0].type, call.type
    assert isinstance(source, PrimType) and isinstance(result, TensorType) and result.dtype
    value, out = Var("value", source.dtype), Buffer("out", (), result.dtype)
    attrs = Attrs(in_bounds=True, operators=(call.op.name,))
    return Kernel((value, out), (Stage(out, (), (), cast(value, out.dtype)),), attrs, private=True)


def _division_checks(call: Call) -> list[Requirement]:
    """A kernel lets a size divide by zero. A check works out the size first, and that raises the error."""
    operands = [arg.type for arg in call.args if isinstance(arg.type, PrimType)]
    attributes = [x for value in call.attrs.values() for x in (value if isinstance(value, tuple) else (value,))]
    sizes = [x for x in (*attributes, *(type_.value for type_ in operands)) if isinstance(x, Sym)]
    return [Requirement(size, "==", size, "") for size in sizes if arith.doubtful_divisions(size)]


def _signature(value: Expr) -> object:
    if isinstance(value, Tuple):
        return tuple(map(_signature, value.fields))
    return repr(value.value) if isinstance(value, PrimValue) else value.type


class _Legalizer:
    def __init__(self, module: Module) -> None:
        self.names = Names(module.functions)
        self.kernels: dict[Kernel, str] = {}
        self.defined: dict[object, tuple[str, Definition]] = {}
        self.sizes = SizeNames(module)

    def binding(self, binding: Binding) -> Iterator[Binding]:
        call = binding.value
        if isinstance(call, Call) and call.op is from_scalar:
            kernel, result = _scalar_kernel(call), meet(call.type, binding.var.type)
            yield replace(binding, value=call_kernel(self.name_of(kernel), kernel, call.args, result))
            return
        if not isinstance(call, Call) or call.op.define is None:
            yield binding
            return
        out = Bindings(binding.dataflow, binding.location)
        try:
            call = self.sizes.sized_call(call, out)
            key = (call.op, tuple(map(_signature, call.args)), call.attrs)
            if key not in self.defined:
                definition = define_kernel(call)
                self.defined[key] = self.name_of(definition.kernel), definition
        except SuppleError as error:
            raise error.at(binding.location) from None
        name, definition = self.defined[key]
        for requirement in (*_division_checks(call), *definition.requirements):
            out.emit(call_check(requirement))
        lowered = call_kernel(name, definition.kernel, tensor_operands(call), meet(call.type, binding.var.type))
        if lowered.type == binding.var.type:
            out.emit(lowered, binding.var)
        elif isinstance(call.type, TupleType) and len(call.type.fields) == 1:
            out.emit(Tuple((lowered,)), binding.var)
        else:
            out.emit(out.emit(lowered), binding.var)
        yield from out.items

    def name_of(self, kernel: Kernel) -> str:
        if kernel not in self.kernels:
            self.kernels[kernel] = self.names.fresh(kernel.attrs["operators"][0])
        return self.kernels[kernel]


@public_pass
def legalize_ops(module: Module) -> Module:
    """Turns operators into calls of kernels."""
    module = expand_composites(module)
    legalizer = _Legalizer(module)
    module = map_bindings(module, legalizer.binding)
    return module.with_functions({name: kernel for kernel, name in legalizer.kernels.items()})
