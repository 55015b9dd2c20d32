"""Makes a kernel write its result straight into the padded tensor that a convolution or a pool then reads.

Padding by a constant copies the whole tensor, which in a depthwise network costs as much as the convolution. Where the
padding kernel is the only reader of a kernel of one stage, that stage writes at shifted indices, and a loop fills the
border.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from supple import arith
from supple.arith import Dim, Symbol
from supple.ir.expr import Binding, Block, Call, Expr, Global, Tuple
from supple.ir.module import Module
from supple.ir.types import TensorType
from supple.ir.walk import leaves, map_blocks
from supple.kernel import expr as scalars
from supple.kernel.axes import is_in_order
from supple.kernel.expr import Apply, Const, Load
from supple.kernel.loops import Loops
from supple.kernel.scalar import as_expr, constant_value, indices
from supple.kernel.stmt import Kernel, Stage
from supple.kernel.walk import index_dims, names_in, substitute
from supple.nodes import Names
from supple.ops.calls import call_kernel, call_tir


def _merged(producer: Kernel, padder: Kernel) -> Kernel | None:
    """`producer`, writing the result of `padder`, if that only pads it."""
    match producer.body, padder.body:
        case [Stage() as stage], [
            Stage(_, _, _, Apply("if_then_else", (inside, Load() as load, Const() as fill))) as pad
        ]:
            read, own, axes = index_dims(load.indices), index_dims(stage.indices) or (), index_dims(pad.indices) or ()
        case _:
            return None
    if read is None or not (is_in_order(stage) and is_in_order(pad) and len(read) == len(own) == len(axes)):
        return None
    margins = [axis - at for axis, at in zip(axes, read, strict=True)]
    shifted = [at + margin for at, margin in zip(own, margins, strict=True)]
    if not all(isinstance(x, int) for x in margins) or not all(map(arith.prove_within, shifted, pad.buffer.shape)):
        return None
    interior = {axis: at for axis, at in zip(axes, shifted, strict=True) if isinstance(axis, Symbol)}
    # The load is in bounds, so the condition holds nowhere but in the interior. It must hold everywhere there.
    if constant_value(substitute(inside, interior)) is not True:
        return None
    if not all(isinstance(a - b, int) for a, b in zip(pad.buffer.shape, stage.buffer.shape, strict=True)):
        return None

    padded = replace(stage.buffer, shape=pad.buffer.shape)
    loops, (*outer, inner) = Loops(names_in(producer)), padded.shape
    with loops.loop("row", arith.product(outer), "parallel") as row:
        place = arith.unravel(row, outer)

        def is_border(column: Dim) -> scalars.Expr:
            at = zip(axes, (*place, column), strict=True)
            return ~substitute(inside, {axis: x for axis, x in at if isinstance(axis, Symbol)})

        pads_rows = inner != stage.buffer.shape[-1]
        with loops.when(as_expr(True) if pads_rows else is_border(0)), loops.loop("j", inner, "vectorized") as column:
            with loops.when(is_border(column) if pads_rows else as_expr(True)):
                loops.store(padded, (*place, column), fill)
    params = tuple(padded if param == stage.buffer else param for param in producer.params)
    body = (*loops.finish(), replace(stage, buffer=padded, indices=indices(tuple(shifted))))
    return replace(producer, params=params, body=body, private=True)


def pad_in_place(module: Module) -> Module:
    kernels, names = module.kernels, Names(module.functions)
    merged: dict[tuple[str, str], str | None] = {}

    def fused_call(binding: Binding) -> tuple[str, tuple[Expr, ...]] | None:
        """The kernel and the inputs of a call that gives one tensor, and shares its symbols with the caller."""
        match binding.value, binding.var.type:
            case Call(op, (Global(name), Tuple(args))), TensorType() if op is call_tir and name in kernels:
                kernel, types = kernels[name], [x.type for x in (*args, binding.var)]
                is_own = [x.shape for x in kernel.buffers] == [getattr(x, "shape", None) for x in types]
                if is_own and kernel.attrs.get("in_bounds") and not kernel.attrs.get("scheduled"):
                    return (name, args) if kernel.params == kernel.buffers else None
        return None

    def rule(block: Block) -> Block:
        bindings: dict[Expr, Binding] = {binding.var: binding for binding in block.bindings}
        values = (*(binding.value for binding in block.bindings), block.result)
        uses = Counter(leaf for value in values for leaf in leaves(value))
        for binding in block.bindings:
            match fused_call(binding):
                case (padder, (source,)) if uses[source] == 1 and source in bindings:
                    earlier = bindings[source]
                    if (call := fused_call(earlier)) is None or earlier.dataflow != binding.dataflow:
                        continue
                    if (call[0], padder) not in merged:
                        kernel = _merged(kernels[call[0]], kernels[padder])
                        merged[call[0], padder] = name = names.fresh(call[0]) if kernel else None
                        kernels.update({name: kernel} if name and kernel else {})
                    if name := merged[call[0], padder]:
                        value = call_kernel(name, kernels[name], call[1], binding.var.type)
                        bindings[source] = replace(earlier, var=binding.var, value=value)
                        del bindings[binding.var]
        return Block(tuple(bindings.values()), block.result)

    return map_blocks(module, rule).with_functions(kernels)
