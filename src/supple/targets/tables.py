"""Makes lookups read the packed form of a table that a product has packed, so that a tied embedding is held once.

Only a kernel whose every read of the table is at a place that depends on data is changed. Such a kernel reads a few
rows, so it matters little that their elements are no longer adjacent.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from supple import arith
from supple.arith import Dim
from supple.ir.expr import Binding, Call, Constant, Expr, Global, Tuple
from supple.ir.module import Module
from supple.ir.walk import map_bindings
from supple.kernel import expr as scalars
from supple.kernel.constants import Packing
from supple.kernel.expr import Buffer, Index, Load
from supple.kernel.scalar import apply
from supple.kernel.stmt import Kernel
from supple.kernel.walk import index_dims, map_expressions, read_buffers, rewrite, split_offset
from supple.nodes import Names
from supple.ops.calls import call_tir


def _reading_packed(kernel: Kernel, table: Buffer, packing: Packing) -> Kernel | None:
    *others, column = packing.axes
    axes, source, locate = [x for x in (column, *others) if x.extent != 1], packing.source, packing.locate
    assert isinstance(source, Load) and locate is not None
    sizes = [axis.extent for axis in axes]
    in_order = split_offset(source.buffer, source.indices) == (arith.ravel(axes, sizes), Index(0))
    if not in_order or arith.product(sizes) != table.size:  # each column is a whole row of the table
        return None
    packed = Buffer(table.name, packing.buffer.shape, table.dtype)

    def redirect(node: scalars.Expr) -> scalars.Expr:
        if not isinstance(node, Load) or node.buffer != table or node.width > 1 or index_dims(node.indices) is not None:
            return node
        symbolic, by_data = split_offset(table, node.indices)
        offset, at = by_data + symbolic, dict[Dim, scalars.Expr]()
        for axis, size in zip(axes[::-1], sizes[::-1], strict=True):
            offset, at[axis] = apply("floordiv", offset, size), apply("floormod", offset, size)
        return replace(node, buffer=packed, indices=locate([at.get(axis, Index(0)) for axis in packing.axes]))

    body = map_expressions(kernel.body, lambda value: rewrite(value, redirect))
    if table in read_buffers(body):
        return None
    params = tuple(packed if param == table else param for param in kernel.params)
    return replace(kernel, params=params, body=body).noting(methods=["table shared with a product"])


def share_tables(module: Module, packed: Mapping[tuple[Packing, tuple[Constant, ...]], Constant]) -> Module:
    """`packed` has what each packing made of each constant."""
    forms: dict[Expr, tuple[Packing, Constant]] = {
        sources[0]: (packing, x) for (packing, sources), x in packed.items() if packing.locate
    }
    names, kernels = Names(module.functions), module.kernels

    def rule(binding: Binding) -> Iterator[Binding]:
        match binding.value:
            case Call(op, (Global(name), Tuple(args))) as call if op is call_tir and name in kernels:
                for at, arg in enumerate(args):
                    table = kernels[name].params[at]
                    if arg in forms and kernels[name].attrs.get("scheduled") and isinstance(table, Buffer):
                        packing, constant = forms[arg]
                        if kernel := _reading_packed(kernels[name], table, packing):
                            name, args = names.fresh(name), (*args[:at], constant, *args[at + 1 :])
                            kernels[name] = kernel
                binding = replace(binding, value=replace(call, args=(Global(name), Tuple(args))))
        yield binding

    return map_bindings(module, rule).with_functions(kernels)
