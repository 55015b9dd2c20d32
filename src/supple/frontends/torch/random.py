"""Random numbers. A draw calls back into PyTorch's generator, so a seed gives exactly the numbers that eager gives.

The callback gets the operator and its constant arguments as JSON, followed by the values that are known only at run
time. PyTorch fills a tensor in memory order, so each tensor is given back the order that it had when it was traced.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils.dlpack import from_dlpack

from supple.errors import SuppleValueError
from supple.frontends.torch.convert import Declined
from supple.frontends.torch.tensors import inverse, memory_order
from supple.frontends.torch.twister import bernoulli
from supple.ir.expr import OPERATORS, Expr
from supple.ir.types import TensorType
from supple.runtime.registry import DRAW, register_func

DRAWS = frozenset({
    "rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm", "random", "bernoulli",
    "binomial", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal", "normal_functional",
    "poisson", "uniform", "_standard_gamma", "_sample_dirichlet",
})  # fmt: skip


def is_draw(op: OpOverload[..., Any]) -> bool:
    return op.namespace == "aten" and op.overloadpacket.__name__ in DRAWS


def draw(op: OpOverload[..., Any], node: Node, value_of: Callable[[Node], Any], result: TensorType) -> Expr:
    """The impure call that stands for `node`."""
    if not node.meta["val"].is_cpu:
        raise Declined("a GPU's generator")
    values: list[Any] = []

    def encode(argument: Any) -> Any:
        match argument:
            case Node(meta={"val": torch.Tensor() as example}):
                order = memory_order(example) or tuple(range(example.ndim))
                values.append(OPERATORS["permute_dims"](value_of(argument), order))
                return {"value": len(values) - 1, "axes": inverse(order)}
            case Node(meta={"val": torch.SymInt() | torch.SymFloat() | int() | float()}):
                values.append(value_of(argument))
                return {"value": len(values) - 1}
            case list() | tuple():
                return list(map(encode, argument))
            case torch.dtype() | torch.memory_format():
                return {"name": str(argument).removeprefix("torch.")}
            case None | bool() | int() | float():
                return argument
        raise Declined("a generator of its own")

    keywords = {name: x for name, x in node.kwargs.items() if name not in ("layout", "device", "pin_memory")}
    # FX leaves out defaults, and those of an in-place draw may be ones that its functional form lacks.
    assert isinstance(node.target, OpOverload)
    for parameter in node.target._schema.arguments[len(node.args) :]:
        if isinstance(parameter.default_value, float):
            keywords.setdefault(parameter.name, parameter.default_value)
    if any(argument.name == "dtype" for argument in op._schema.arguments):
        keywords["dtype"] = node.meta["val"].dtype  # the default dtype may change after compiling
    call = [
        op.overloadpacket.__name__,
        op._overloadname,
        encode(node.args),
        {k: encode(x) for k, x in keywords.items()},
    ]
    drawn: Expr = OPERATORS["call_packed"](DRAW, json.dumps(call), *values, sinfo_args=result)
    return drawn


def _draw(call: str, *values: Any) -> torch.Tensor:
    def decode(argument: Any) -> Any:
        match argument:
            case {"value": index, "axes": axes}:
                return from_dlpack(values[index]).permute(axes)
            case {"value": index}:
                value = values[index]
                return value if isinstance(value, int | float) else from_dlpack(value).item()
            case {"name": name}:
                return getattr(torch, name)
            case list():
                return list(map(decode, argument))
        return argument

    name, overload, args, kwargs = json.loads(call)
    if name not in DRAWS:
        raise SuppleValueError(f"{DRAW}: {name!r} draws no random numbers")
    op = bernoulli if (name, overload) == ("bernoulli", "p") else getattr(getattr(torch.ops.aten, name), overload)
    drawn: torch.Tensor = op(*decode(args), **{key: decode(x) for key, x in kwargs.items()})
    return drawn.contiguous()


register_func(DRAW, _draw)
