"""Lets a kernel that copies a tensor and then updates some of it, as a scatter does, update the tensor itself.

That needs a tensor which an earlier kernel made and nothing reads afterwards. A chain of scatters then costs what its
updates do, and not a copy for each.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from supple.ir.expr import Block, Call, Expr, Global, Tuple
from supple.ir.module import Module
from supple.ir.walk import map_blocks, used_vars, without_unused_functions
from supple.kernel.axes import is_in_order
from supple.kernel.expr import Load
from supple.kernel.stmt import Kernel, Stage
from supple.kernel.walk import read_buffers
from supple.nodes import Names
from supple.ops.calls import call_tir, call_tir_inplace


def _without_copy(kernel: Kernel) -> tuple[Kernel, int] | None:
    """The kernel that writes into the input that this one starts by copying, and the position of that input."""
    match kernel.body:
        case [Stage(result, _, indices, Load(source, read)) as copy, _, *_] if read == indices and is_in_order(copy):
            is_same = (source.shape, source.dtype) == (result.shape, result.dtype) and source in kernel.params
            if is_same and result == kernel.buffers[-1] and source not in read_buffers(kernel.body[1:]):
                at = kernel.params.index(source)
                params = tuple(result if x == source else x for x in kernel.params if x != result)
                return replace(kernel, params=params, body=kernel.body[1:], private=True).noting(
                    methods=["in place"]
                ), at
    return None


def update_in_place(module: Module) -> Module:
    kernels, names, added = module.kernels, Names(module.functions), dict[str, Kernel]()

    @cache
    def variant(name: str) -> tuple[Global, int] | None:
        found = _without_copy(kernels[name]) if kernels[name].attrs.get("in_bounds") else None
        if found is None:
            return None
        added[new_name := names.fresh(name)] = found[0]
        return Global(new_name), found[1]

    def copying_call(value: Expr) -> tuple[str, tuple[Expr, ...]] | None:
        """The kernel and the inputs of a call whose one result shares no memory with them."""
        match value:
            case Call(op, (Global(name), Tuple(args))) if op is call_tir and name in kernels:
                is_copying = not kernels[name].attrs.get("reshape") and len(kernels[name].buffers) == len(args) + 1
                return (name, args) if is_copying else None
        return None

    def rewrite(block: Block) -> Block:
        bindings = list(block.bindings)
        unshared = {x.var for x in bindings if copying_call(x.value)}
        unshared -= {var for x in bindings if not copying_call(x.value) for var in used_vars(x.value)}
        read_later = set(used_vars(block.result))
        for at, binding in reversed(list(enumerate(bindings))):
            call = binding.value
            name, args = copying_call(call) or ("", ())
            if isinstance(call, Call) and name and (found := variant(name)):
                callee, position = found
                source = args[position]
                if (
                    source in unshared
                    and source not in read_later
                    and args.count(source) == 1
                    and source.type == call.type
                ):
                    in_place = call_tir_inplace(callee, Tuple(args), position, call.type, call.attrs["tir_vars"] or ())
                    bindings[at] = replace(binding, value=in_place)
            read_later.update(used_vars(call))
        return Block(tuple(bindings), block.result)

    rewritten = map_blocks(module, rewrite)
    return without_unused_functions(rewritten.with_functions(added)) if added else module
