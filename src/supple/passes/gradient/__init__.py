"""`supple.grad`: differentiation in reverse mode, as a pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from supple import arith
from supple.errors import SuppleTypeError, SuppleValueError
from supple.ir.expr import Function
from supple.ir.module import Module
from supple.ir.types import TensorType, TupleType
from supple.ir.verify import verify
from supple.nodes import Attrs
from supple.passes.bind_params import named_parameters
from supple.passes.dead_code import remove_dead_code
from supple.passes.expand_composites import expand_composites
from supple.passes.gradient.reverse import Reverse, is_differentiable


def grad(module: Module, name: str, wrt: str | Sequence[str]) -> Module:
    """The module with one more function, `f"{name}_grad"`, which takes the arguments of the function `name`.

    It gives that function's result and a tuple of gradients, one for each parameter that `wrt` names. The result is a
    floating-point tensor of one element, or a tuple that starts with one.
    """
    if not isinstance(module, Module):
        raise SuppleTypeError(f"grad takes a supple.Module, not a {type(module).__name__}")
    if not isinstance(module[name], Function):
        raise SuppleTypeError(f"{name} is a kernel: grad takes a graph function, which may call it")
    if (new_name := f"{name}_grad") in module:
        raise SuppleValueError(f"the module already has a function {new_name!r}")
    expanded = expand_composites(module)
    function = expanded.graph_functions[name]
    _require_scalar(name, function)
    params, positions = list(named_parameters(function)), []
    for key in [wrt] if isinstance(wrt, str) else wrt:
        if key not in params:
            raise SuppleValueError(f"{name} has no parameter {key!r}; it has {', '.join(params):.400}")
        positions.append(params.index(key))
        if not is_differentiable(type_ := function.params[positions[-1]].type):
            raise SuppleTypeError(f"only a floating-point tensor of known rank has a gradient, and {key} is a {type_}")
    reverse = Reverse(expanded, new_name)
    both = reverse.value_and_gradients(function, positions)
    attrs = Attrs({key: value for key, value in function.attrs.items() if key not in ("outputs", "global_symbol")})
    new = {new_name: replace(both, private=False, attrs=attrs), **reverse.functions()}
    pruned = remove_dead_code(module.with_functions(new))
    verify(result := module.with_functions({key: pruned[key] for key in new if key in pruned}))
    return result


def _require_scalar(name: str, function: Function) -> None:
    result = function.body.result.type
    loss = result.fields[0] if isinstance(result, TupleType) and result.fields else result
    is_single = isinstance(loss, TensorType) and loss.shape is not None and arith.product(loss.shape) == 1
    if not (is_single and is_differentiable(loss)):
        raise SuppleTypeError(f"{name} must give one floating-point number, such as an R.sum, but gives a {result}")
