"""Makes a kernel, and a call of it, from a user's function over `supple.te` tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from supple.errors import SuppleTypeError
from supple.ir.expr import OPERATORS, Expr, Global, PrimValue, Tuple, Var
from supple.ir.types import TensorType, TupleType, Type
from supple.kernel.proxies import unwrap, wrap
from supple.kernel.stmt import Kernel
from supple.kernel.tensor import Tensor, build_kernel


def te_call(
    definition: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    add_kernel: Callable[[Kernel, str], Global],
    emit: Callable[[Expr], Var],
) -> Var:
    """`add_kernel` takes the kernel and a hint for its name, and `emit` binds the checks and then the call."""
    if not callable(definition):
        raise SuppleTypeError(f"emit_te takes a function, not {definition!r}")
    inputs: dict[Expr, Tensor] = {}

    def convert(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return type(value)(map(convert, value))
        if not isinstance(value, Expr):
            return value
        return value.value if isinstance(value, PrimValue) else inputs.setdefault(value, placeholder(value.type))

    hint = kwargs.get("primfunc_name_hint") or getattr(definition, "__name__", getattr(definition, "name", ""))
    named = {name: wrap(convert(value)) for name, value in kwargs.items() if name != "primfunc_name_hint"}
    return kernel_call(inputs, unwrap(definition(*wrap(convert(args)), **named)), hint, add_kernel, emit)


def placeholder(type_: Type) -> Tensor:
    if not isinstance(type_, TensorType) or type_.shape is None or type_.dtype is None:
        raise SuppleTypeError(f"emit_te takes tensors of known shape and dtype, not {type_}")
    return Tensor(type_.shape, type_.dtype)


def kernel_call(
    inputs: Mapping[Expr, Tensor],
    result: Any,
    hint: str,
    add_kernel: Callable[[Kernel, str], Global],
    emit: Callable[[Expr], Var],
) -> Var:
    """Binds a call of the kernel that computes `result`, a tensor or several, from the placeholders of `inputs`."""
    outputs = list(result) if isinstance(result, tuple | list) else [result]
    if not all(isinstance(output, Tensor) for output in outputs):
        raise SuppleTypeError(f"the function given to emit_te must return tensors, not {result!r}")
    kernel, requirements = build_kernel(list(inputs.values()), outputs)
    for requirement in requirements:
        emit(OPERATORS["builtin.check"].make(vars(requirement)))
    # A user's rule may index anywhere, so its bounds are still to be proved.
    callee = add_kernel(Kernel(kernel.params, kernel.body, private=True), hint if hint.isidentifier() else "compute")
    device = next((x.type.vdevice for x in inputs if isinstance(x.type, TensorType) and x.type.vdevice), None)
    types = tuple(TensorType(output.shape, output.dtype, device) for output in outputs)
    out_type = types[0] if isinstance(result, Tensor) else TupleType(types)
    return emit(OPERATORS["call_tir"](callee, Tuple(tuple(inputs)), out_type, kernel.params[len(kernel.buffers) :]))
