"""Turns each `with_rows` into the call of a kernel that writes the new rows in place, and touches no others."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from supple import arith, ops
from supple.ir.expr import Binding, Call, Global
from supple.ir.module import Module
from supple.ir.values import dtype_of, shape_of
from supple.ir.walk import map_bindings
from supple.kernel.expr import Buffer
from supple.kernel.loops import Loops
from supple.kernel.scalar import cast, checked_index
from supple.kernel.stmt import Kernel
from supple.kernel.walk import unbound_symbols
from supple.nodes import Attrs, Names
from supple.ops.caches import with_rows


def _kernel(cache: Buffer, rows: Buffer, slots: Buffer) -> Kernel:
    loops = Loops(symbol.name for symbol in arith.symbols_of((*cache.shape, *rows.shape)))
    with loops.loop("token", slots.size, "parallel") as token:
        batch, position = arith.unravel(token, slots.shape)
        slot = loops.let("slot", checked_index(slots[batch, position], cache.shape[1], "with_rows"))
        with loops.loop("head", cache.shape[0]) as head, loops.loop("feature", cache.shape[2], "vectorized") as feature:
            loops.store(cache, (head, slot, feature), cast(rows[batch, head, position, feature], cache.dtype))
    body, buffers = loops.finish(), (cache, rows, slots)
    attrs = Attrs(in_bounds=True, scheduled=True, operators=(with_rows.name,))
    return Kernel((*buffers, *unbound_symbols(body, buffers)), body, attrs, private=True)


def write_caches(module: Module) -> Module:
    names, kernels = Names(module.functions), dict[object, tuple[str, Kernel]]()

    def rule(binding: Binding) -> Iterator[Binding]:
        if isinstance(call := binding.value, Call) and call.op is with_rows:
            if (types := tuple(x.type for x in call.args)) not in kernels:
                described = zip(with_rows.operands, call.args, strict=True)
                kernel = _kernel(*(Buffer(name, shape_of(x), dtype_of(x)) for name, x in described))
                kernels[types] = names.fresh(with_rows.name), kernel
            name, kernel = kernels[types]
            write = ops.call_tir_inplace(Global(name), call.args, 0, call.type, kernel.params[3:])
            binding = replace(binding, value=write)
        yield binding

    written = map_bindings(module, rule)
    return written.with_functions(dict(kernels.values())) if kernels else module
