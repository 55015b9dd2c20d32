"""The operation that adds keys or values to a cache, from PyTorch's trace to a write in place.

Folding and fusion stop at every write, which would cut a model apart at each layer and store what the layers share,
such as the mask. So an append is an opaque pure call, which gives the cache with the new rows in it, until those passes
have run. `write_in_place` then makes it a write. That is sound because each cache is a parameter that only its append
reads.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from supple import arith, ops
from supple.arith import Dim
from supple.frontends.torch.convert import Context, converts
from supple.ir.expr import Binding, Call, Expr, Function, Global, PrimValue, StringValue, Tuple, Var
from supple.ir.module import Module
from supple.ir.types import TensorType
from supple.ir.values import dtype_of, shape_of
from supple.ir.walk import all_bindings, map_bindings
from supple.kernel.expr import Buffer
from supple.kernel.loops import Loops
from supple.kernel.stmt import Kernel
from supple.kernel.tensor import require
from supple.kernel.walk import unbound_symbols
from supple.nodes import Attrs, Names
from supple.ops.calls import call_check

_APPEND = "llm.append"


def _traced_append(rows: torch.Tensor, start: int, capacity: int) -> torch.Tensor:
    batch, heads, count, features = rows.shape
    return rows.new_empty((batch, heads, start + count, features))


torch.library.define("supple::append", "(Tensor rows, SymInt start, int capacity) -> Tensor")
torch.library.register_fake("supple::append", _traced_append)


def append(rows: torch.Tensor, start: int, capacity: int) -> torch.Tensor:
    """In a trace: the filled part of a cache of this call's own, once `rows` stand from `start` on its third axis."""
    filled: torch.Tensor = torch.ops.supple.append(rows, start, capacity)
    return filled


@converts("supple::append")
def _convert_append(call: Context, rows: Expr, start: Dim, capacity: int) -> Expr:
    batch, heads, count, features = shape_of(rows)
    for requirement in require(start + count, "<=", capacity, f"the cache holds only {capacity} tokens"):
        call.emit(call_check(requirement))
    cache = Var("cache", TensorType((batch, heads, capacity, features), dtype_of(rows)))
    updated = ops.call_pure_packed(_APPEND, cache, rows, start, sinfo_args=cache.type)
    return ops.narrow(updated, 2, 0, start + count)


def _as_append(value: Expr) -> tuple[Var, Expr, Dim] | None:
    match value:
        case Call(_, (StringValue(name), Tuple((Var() as cache, rows, PrimValue(start))))) if name == _APPEND:
            assert isinstance(start, Dim)
            return cache, rows, start
    return None


def caches_of(function: Function) -> list[Var]:
    """The caches that an imported function appends to. They are free variables, which it has to take as parameters."""
    return [found[0] for binding in all_bindings(function.body) if (found := _as_append(binding.value))]


def _kernel(cache: Buffer, rows: Buffer, start: Dim) -> Kernel:
    loops = Loops(symbol.name for symbol in arith.symbols_of((*rows.shape, start)))
    with loops.loop("row", arith.product(rows.shape[:3]), "parallel") as row:
        batch, head, position = arith.unravel(row, rows.shape[:3])
        with loops.loop("feature", rows.shape[3], "vectorized") as feature:
            loops.store(cache, (batch, head, start + position, feature), rows[batch, head, position, feature])
    body, buffers = loops.finish(), (cache, rows)
    attrs = Attrs(in_bounds=True, scheduled=True, operators=("append",))
    return Kernel((*buffers, *unbound_symbols(body, buffers)), body, attrs, private=True)


def write_in_place(module: Module) -> Module:
    """Turns each append into the call of a kernel that writes the new rows, and touches no others."""
    names, kernels = Names(module.functions), dict[Kernel, str]()

    def rule(binding: Binding) -> Iterator[Binding]:
        if found := _as_append(binding.value):
            cache, rows, start = found
            buffers = (Buffer(name, shape_of(x), dtype_of(x)) for name, x in (("cache", cache), ("rows", rows)))
            kernel = _kernel(next(buffers), next(buffers), start)
            if kernel not in kernels:
                kernels[kernel] = names.fresh("append")
            call = ops.call_tir_inplace(Global(kernels[kernel]), (cache, rows), 0, cache.type, kernel.params[2:])
            binding = replace(binding, value=call)
        yield binding

    return map_bindings(module, rule).with_functions({name: kernel for kernel, name in kernels.items()})
