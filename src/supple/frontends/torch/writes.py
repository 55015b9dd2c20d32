"""Makes an imported function write to its parameters: the model's arguments, and the state that an executable holds.

The graph computes every new value in memory of its own. They are copied over the old ones at the very end, so nothing
reads a value too late, and a call that fails changes nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from supple import ops
from supple.arith import Symbol
from supple.frontends.torch.tensors import constant
from supple.ir.builder import Bindings
from supple.ir.expr import Block, Expr, Function, Global, MatchCast
from supple.ir.values import dtype_of, shape_of
from supple.kernel.stmt import Kernel
from supple.kernel.tensor import Tensor, build_kernel
from supple.nodes import Names
from supple.runtime.state import INITIAL_STATE


def write_back(bindings: Bindings, targets: Sequence[Expr], values: Sequence[Expr]) -> dict[str, Kernel]:
    """Gives the kernels that it calls."""
    names, kernels = Names(), {}
    for target, value in zip(targets, values, strict=True):
        source = Tensor(shape_of(target), dtype_of(target))
        name = names.fresh("write_back")
        kernels[name] = kernel = build_kernel([source], [source])[0]
        sizes = [param for param in kernel.params if isinstance(param, Symbol)]
        new = value if value.type == target.type else MatchCast(value, target.type)
        bindings.emit(ops.call_tir_inplace(Global(name), (new, target), 1, target.type, sizes))
    return kernels


def initial_state(tensors: Sequence[torch.Tensor]) -> dict[str, Function]:
    """The function that gives an executable its own copy of these."""
    if not tensors:
        return {}
    bindings = Bindings()
    result = bindings.atom([bindings.emit(ops.copy(constant(x, snapshot=True))) for x in tensors])
    return {INITIAL_STATE: Function((), Block(tuple(bindings.items), result), result.type)}
