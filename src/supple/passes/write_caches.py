"""Turns each `with_rows` into the call of a kernel that writes the new rows in place, and touches no others."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from supple import arith, ops
from supple.arith import Dim
from supple.ir.expr import Binding, Call, Global
from supple.ir.module import Module
from supple.ir.values import dtype_of, shape_of
from supple.ir.walk import map_bindings
from supple.kernel.expr import Buffer, Expr
from supple.kernel.loops import Loops
from supple.kernel.scalar import as_expr, cast, checked_index
from supple.kernel.stmt import Kernel
from supple.kernel.walk import unbound_symbols
from supple.nodes import Attrs, Names
from supple.ops.caches import with_rows
from supple.target import Target

_THREADS = 128


def _kernel(target: Target, cache: Buffer, rows: Buffer, slots: Buffer) -> Kernel:
    loops, (heads, _, features) = Loops(x.name for x in arith.symbols_of((*cache.shape, *rows.shape))), cache.shape

    def slot_of(token: Dim) -> Expr:
        return loops.let("slot", checked_index(slots[*arith.unravel(token, slots.shape)], cache.shape[1], "with_rows"))

    def write(token: Dim, slot: Expr, head: Dim, feature: Dim) -> None:
        batch, position = arith.unravel(token, slots.shape)
        loops.store(cache, (head, slot, feature), cast(rows[batch, head, position, feature], cache.dtype))

    if target.is_host:
        with loops.loop("token", slots.size, "parallel") as token:
            slot = slot_of(token)
            with loops.loop("head", heads) as head, loops.loop("feature", features, "vectorized") as feature:
                write(token, slot, head, feature)
    else:
        count = slots.size * heads * features
        with loops.loop("block", arith.ceildiv(count, _THREADS), "block") as block:
            with (
                loops.loop("thread", _THREADS, "thread") as thread,
                loops.when(as_expr(block * _THREADS + thread) < count),
            ):
                item = loops.let_index("item", block * _THREADS + thread, 0, count)
                token, head, feature = arith.unravel(item, (slots.size, heads, features))
                write(token, slot_of(token), head, feature)
    body, buffers = loops.finish(), (cache, rows, slots)
    attrs = Attrs(in_bounds=True, scheduled=True, operators=(with_rows.name,))
    return Kernel((*buffers, *unbound_symbols(body, buffers)), body, attrs, private=True)


def write_caches(module: Module, target: Target) -> Module:
    names, kernels = Names(module.functions), dict[object, tuple[str, Kernel]]()

    def rule(binding: Binding) -> Iterator[Binding]:
        if isinstance(call := binding.value, Call) and call.op is with_rows:
            if (types := tuple(x.type for x in call.args)) not in kernels:
                described = zip(with_rows.operands, call.args, strict=True)
                kernel = _kernel(target, *(Buffer(name, shape_of(x), dtype_of(x)) for name, x in described))
                kernels[types] = names.fresh(with_rows.name), kernel
            name, kernel = kernels[types]
            write = ops.call_tir_inplace(Global(name), call.args, 0, call.type, kernel.params[3:])
            binding = replace(binding, value=write)
        yield binding

    written = map_bindings(module, rule)
    return written.with_functions(dict(kernels.values())) if kernels else module
