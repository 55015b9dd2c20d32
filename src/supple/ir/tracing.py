"""Runs plain Python over graph values, and records what it computes.

Operators only build expressions, which get bindings once a result needs them. What no result leads to is bound at once:
calls with effects, and `match_cast`. An element rule of `supple.te` may index graph tensors, and becomes a kernel.
"""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from supple.conditions import building
from supple.errors import SuppleTypeError
from supple.ir.builder import Bindings
from supple.ir.expr import Block, Expr, Function, Global, Var, as_expr
from supple.ir.module import Module
from supple.ir.relations import block_type, symbols_in
from supple.ir.te_calls import kernel_call, placeholder
from supple.ir.types import Type
from supple.ir.verify import verify
from supple.ir.walk import is_pure, leaves
from supple.kernel.proxies import ScalarProxy, TensorProxy
from supple.kernel.stmt import Kernel
from supple.kernel.tensor import Tensor
from supple.nodes import post_order


class Tracer:
    """`emit` binds a value where the traced code stands, and `name` is that of its kernels."""

    def __init__(self, emit: Callable[[Expr], Var], name: str) -> None:
        self.emit, self._name = emit, name if name.isidentifier() else "compute"
        self._inputs: dict[Expr, Tensor] = {}

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with building(self):
            return function(*args, **kwargs)

    def element(self, value: Expr, index: Any) -> ScalarProxy:
        if any(
            isinstance(x, slice | Expr) or x is None or x is ...
            for x in (index if isinstance(index, tuple) else [index])
        ):
            raise SuppleTypeError("an index gives one element, for te.compute: use R.strided_slice or R.take for more")
        return TensorProxy(self._inputs.setdefault(value, placeholder(value.type)))[index]

    def computed(self, result: Tensor) -> Expr:
        read = set(post_order([result], lambda tensor: tensor.sources))
        inputs = {value: tensor for value, tensor in self._inputs.items() if tensor in read}
        return kernel_call(inputs, result, self._name, _carried, self.emit)


def _carried(kernel: Kernel, hint: str) -> Global:
    """Equal kernels get one name, in whichever function of a module they occur."""
    digest = hashlib.sha256(str(kernel.script()).encode()).hexdigest()[:8]
    return Global(f"{hint}_{digest}", kernel=kernel.noting(operators=[hint]))


def with_kernels(function: Function) -> Function:
    """`function`, bringing along the kernels of the element rules that were traced into it."""
    carried = {x.name: x.kernel for x in leaves(function) if isinstance(x, Global) and x.kernel is not None}
    return replace(function, callees=tuple(carried.items()))


def trace(function: Callable[..., Any], /, *types: Type, **named_types: Type) -> Module:
    """The module whose "main" computes what `function` does, on arguments of these types.

    The function runs once. Its parameters keep their names.
    """
    if not callable(function):
        raise SuppleTypeError(f"trace takes a function, not a {type(function).__name__}")
    name = getattr(function, "__name__", "the function")
    args = list(map(Var, _names(function, name, types, named_types), types))
    kwargs = {key: Var(key, type_) for key, type_ in named_types.items()}
    params, bindings = (*args, *kwargs.values()), Bindings()
    result = Tracer(bindings.emit, name).run(function, args, kwargs)
    if result is None:
        raise SuppleTypeError(f"{name} returns nothing")
    result = bindings.atom(as_expr(result))
    body, pure = Block(tuple(bindings.items), result), all(is_pure(binding.value) for binding in bindings.items)
    main = Function(params, body, block_type(body, symbols_in(param.type for param in params)), pure)
    verify(module := Module({"main": with_kernels(main)}))
    return module


def _names(function: Callable[..., Any], name: str, types: Sequence[Type], named: Mapping[str, Type]) -> Iterator[str]:
    signature = getattr(function, "signature", None) or inspect.signature(function)  # an operator has its own
    try:
        bound = signature.bind(*types, **named)
    except TypeError as error:
        raise SuppleTypeError(f"trace needs a type for each parameter of {name}: {error}") from None
    for key, given in bound.arguments.items():
        is_many = signature.parameters[key].kind is inspect.Parameter.VAR_POSITIONAL
        yield from [f"{key}_{at}" for at in range(len(given))] if is_many else [key]
