"""The gradient of one call: by its operator's rule if that has one, and otherwise from the stages of its kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

from supple import ops
from supple.errors import UnsupportedError
from supple.ir.builder import Bindings
from supple.ir.expr import Call, Expr, Global, NoneValue, StringValue
from supple.ir.module import Module
from supple.ir.types import TensorType, TupleType
from supple.ir.values import cast, dtype_of, shape_of
from supple.kernel.expr import Buffer, Storage
from supple.kernel.stmt import Allocate, Body, Kernel, Stage
from supple.kernel.walk import read_buffers, substitute_body, unbound_symbols
from supple.nodes import Attrs, Names
from supple.ops.calls import call_kernel
from supple.ops.define import GRADIENTS, fields_of
from supple.passes.gradient.stages import StageGradient
from supple.passes.legalize_ops import define_kernel
from supple.passes.naming_sizes import tensor_operands
from supple.passes.staged_calls import StagedCalls

Gradient: TypeAlias = "Expr | tuple[Gradient, ...] | None"
"""That of a tensor, or one for each field of a tuple. None stands for zeros."""


class CallGradients:
    """`kernels` collects the new ones, whose names come from `names`."""

    def __init__(self, module: Module, names: Names) -> None:
        self._staged, self._names = StagedCalls(module), names
        self.kernels: dict[Kernel, str] = {}

    def parts(
        self, call: Call, result: Expr, gradient: Gradient, varies: Callable[[Expr], bool], out: Bindings
    ) -> Iterator[tuple[Expr, Expr]]:
        """Each operand that the result depends on, with its part of the gradient. Sizes all have names."""
        if call.op in GRADIENTS:
            arguments = {name: None if isinstance(x, NoneValue) else x for name, x in call.arguments.items()}
            for operand, part in zip(call.args, GRADIENTS[call.op](gradient, result, **arguments), strict=False):
                if part is not None and varies(operand):
                    yield operand, cast(part, dtype_of(operand))
        elif call.op.reshapes and isinstance(gradient, Expr):
            yield call.args[0], ops.reshape(gradient, shape_of(call.args[0]))
        else:
            name, kernel, inputs = self._stages(call)
            results = fields_of(result) if isinstance(result.type, TupleType) else (result,)
            stages = StageGradient(kernel, (*inputs, *results), partial(self._launch, name, results[0], out))
            of_results = [
                x if isinstance(x, Expr) else None for x in (gradient if isinstance(gradient, tuple) else [gradient])
            ]
            found = stages.of_inputs([at for at, x in enumerate(inputs) if varies(x)], of_results)
            yield from ((x, part) for x, part in zip(inputs, found, strict=True) if part is not None)

    def _stages(self, call: Call) -> tuple[str, Kernel, list[Expr]]:
        if staged := self._staged.match(call):
            return staged.operators[0], staged.kernel, list(staged.args)
        kernel = define_kernel(call).kernel if call.op.define else None
        if kernel is not None and all(isinstance(stmt, Allocate | Stage) for stmt in kernel.body):
            return call.op.name.rpartition(".")[2], kernel, tensor_operands(call)
        match call.args:
            case (Global(name), *_):
                raise UnsupportedError(
                    f"the kernel {name} has no gradient, since it is not made of maps and reductions"
                )
            case (StringValue(name), *_):
                raise UnsupportedError(f"R.{call.op.name} of {name!r} has no gradient")
        raise UnsupportedError(f"R.{call.op.name} has no gradient")

    def _launch(
        self, name: str, beside: Expr, out: Bindings, body: Body, result: Buffer, value: Callable[[Buffer], Expr]
    ) -> Expr:
        inputs = [x for x in read_buffers(body) if isinstance(x, Buffer) and x != result]
        names = Names()
        renamed: dict[Storage, Buffer] = {x: Buffer(names.fresh("x"), x.shape, x.dtype) for x in inputs}
        renamed[result] = Buffer("out", result.shape, result.dtype)
        params, body = tuple(renamed.values()), substitute_body(body, {}, renamed)
        attrs = Attrs(in_bounds=True, operators=(f"{name}_grad",))
        kernel = Kernel((*params, *unbound_symbols(body, params)), body, attrs, private=True)
        if kernel not in self.kernels:
            self.kernels[kernel] = self._names.fresh(f"{name}_grad")
        type_ = TensorType(result.shape, result.dtype, getattr(beside.type, "vdevice", None))
        return out.atom(call_kernel(self.kernels[kernel], kernel, map(value, inputs), type_))
