"""Makes a kernel of one stage write its result into a larger tensor, where that suits the result's only reader.

- Padding by a constant copies the whole tensor, which in a depthwise network costs as much as the convolution. So the
  stage writes at shifted indices, and a loop fills the border.
- The rows of a tile that lie a multiple of a page apart all fall into one set of the first-level cache. So such an
  operand of a product gets one more cache line in each row, which nothing reads.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.ir.expr import Binding, Block, Call, Expr, Global, Tuple, Var
from supple.ir.module import Module
from supple.ir.types import TensorType
from supple.ir.walk import leaves, map_blocks
from supple.kernel import expr as scalars
from supple.kernel.axes import canonical, is_in_order
from supple.kernel.expr import Apply, Buffer, Const, Load
from supple.kernel.loops import Loops
from supple.kernel.patterns import is_heavy
from supple.kernel.pieces import boundaries
from supple.kernel.scalar import constant_value, indices
from supple.kernel.stmt import Kernel, Stage
from supple.kernel.tensor import index_space
from supple.kernel.walk import (
    index_dims,
    loads,
    names_in,
    reductions,
    split_offset,
    substitute,
    substitute_body,
    symbols_in,
    unbound_symbols,
)
from supple.nodes import Names
from supple.ops.calls import call_kernel, call_tir
from supple.targets.cpu.nests import LINE_BYTES, parallel_grid

_PAGE_BYTES = 4096


def _as_image(stage: Stage, pad: Stage, load: Load) -> tuple[Stage, Load]:
    """`stage` and `load` in the shape of the interior of `pad`, if that is a reshape of it, as of tokens to pixels."""
    axes, cuts, source = index_dims(pad.indices) or (), boundaries(pad), canonical(stage)
    ends = [
        [at for axis, at in cuts if axis == own] or [0, size] for own, size in zip(axes, pad.buffer.shape, strict=False)
    ]
    if source is None or any(len(pair) != 2 for pair in ends) or index_dims(load.indices) is None:
        return stage, load
    image = replace(stage.buffer, shape=tuple(last - first for first, last in ends))
    read = [axis - first for axis, (first, _) in zip(axes, ends, strict=True)]
    if image.size != stage.buffer.size or arith.ravel(read, image.shape) != split_offset(load.buffer, load.indices)[0]:
        return stage, load
    new, index = index_space(image.shape, "i")
    places = zip(
        index_dims(source.indices) or (),
        arith.unravel(arith.ravel(index, image.shape), source.buffer.shape),
        strict=True,
    )
    value = substitute(source.value, {axis: at for axis, at in places if isinstance(axis, Symbol)})
    return Stage(image, new, indices(index), value), Load(image, indices(tuple(read)))


def _merged(producer: Kernel, padder: Kernel) -> Kernel | None:
    """`producer`, writing the result of `padder`, if that only pads it."""
    match producer.body, padder.body:
        case [Stage() as stage], [
            Stage(_, _, _, Apply("if_then_else", (inside, Load() as load, Const() as fill))) as pad
        ]:
            result = stage.buffer
        case _:
            return None
    if load.buffer.ndim != pad.buffer.ndim:
        stage, load = _as_image(stage, pad, load)
    read, own, axes = index_dims(load.indices), index_dims(stage.indices) or (), index_dims(pad.indices) or ()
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
    with parallel_grid(loops, "row", outer, 1) as place:

        def is_border(column: Dim) -> scalars.Expr:
            at = zip(axes, (*place, column), strict=True)
            return ~substitute(inside, {axis: x for axis, x in at if isinstance(axis, Symbol)})

        if inner == stage.buffer.shape[-1]:  # a row is all border or all interior
            with loops.when(is_border(0)), loops.loop("j", inner, "vectorized") as column:
                loops.store(padded, (*place, column), fill)
        else:
            with loops.loop("j", inner, "vectorized") as column, loops.when(is_border(column)):
                loops.store(padded, (*place, column), fill)
    buffers = tuple(padded if buffer == result else buffer for buffer in producer.buffers)
    body = (*loops.finish(), replace(stage, buffer=padded, indices=indices(tuple(shifted))))
    merged = replace(producer, params=(*buffers, *unbound_symbols(body, buffers)), body=body, private=True)
    return merged.noting(methods=["written into padding"])


def _with_longer_rows(producer: Kernel, reader: Kernel, operand: Buffer) -> tuple[Kernel, Kernel] | None:
    """Both kernels, if `reader` is a product that sums along the rows of `operand`, and those are whole pages."""
    match producer.body, reader.body, operand.shape:
        case [Stage() as stage], [Stage() as product], (_, *_, int(length)) if is_heavy(stage) and is_heavy(product):
            itemsize = dtypes.itemsize(operand.dtype)
        case _:
            return None
    accesses = [load.indices for load in loads(product.value) if load.buffer == operand]
    summed = {axis for node in reductions(product.value) for axis in node.axes}
    if not length or length * itemsize % _PAGE_BYTES or any(len(x) != operand.ndim for x in (stage.indices, *accesses)):
        return None
    if arith.prove_le(operand.size, 2 * length) or any(summed.isdisjoint(symbols_in(x[-1])) for x in accesses):
        return None

    def lengthened(kernel: Kernel, buffer: Buffer) -> Kernel:
        longer = replace(buffer, shape=(*buffer.shape[:-1], length + LINE_BYTES // itemsize))
        params = tuple(longer if param == buffer else param for param in kernel.params)
        return replace(kernel, params=params, body=substitute_body(kernel.body, {}, {buffer: longer}), private=True)

    return lengthened(producer, stage.buffer).noting(methods=["longer rows"]), lengthened(reader, operand)


class _Rewriter:
    def __init__(self, module: Module, is_own: Callable[[Binding], bool]) -> None:
        self._is_own = is_own
        self.kernels, self._names = module.kernels, Names(module.functions)
        self._known: dict[Kernel, str] = {}
        self._merged, self._with_longer_rows = cache(_merged), cache(_with_longer_rows)

    def _fused_call(self, binding: Binding) -> tuple[str, tuple[Expr, ...]] | None:
        """The kernel and the inputs of a call that gives one tensor, and shares its symbols with the caller."""
        match binding.value, binding.var.type:
            case Call(op, (Global(name), Tuple(args))) as call, TensorType() if op is call_tir and name in self.kernels:
                kernel, shapes = self.kernels[name], [getattr(x.type, "shape", None) for x in (*args, binding.var)]
                sizes = tuple(call.attrs["tir_vars"] or ())
                fits = kernel.params == (*kernel.buffers, *sizes) and [x.shape for x in kernel.buffers] == shapes
                if (
                    fits
                    and kernel.attrs.get("in_bounds")
                    and not kernel.attrs.get("scheduled")
                    and self._is_own(binding)
                ):
                    return name, args
        return None

    def _calling(self, binding: Binding, var: Var, hint: str, kernel: Kernel, args: Iterable[Expr]) -> Binding:
        if kernel not in self._known:
            self._known[kernel] = self._names.fresh(hint)
            self.kernels[self._known[kernel]] = kernel
        return replace(binding, var=var, value=call_kernel(self._known[kernel], kernel, args, var.type))

    def block(self, block: Block) -> Block:
        # By the variable that each place was written with, whatever it binds now.
        bindings: dict[Expr, Binding] = {binding.var: binding for binding in block.bindings}
        values = (*(binding.value for binding in block.bindings), block.result)
        uses = Counter(leaf for value in values for leaf in leaves(value))
        for binding in block.bindings:
            name, args = self._fused_call(binding) or ("", ())
            for position, source in enumerate(args):
                earlier = bindings.get(source)
                if uses[source] != 1 or earlier is None or earlier.dataflow != binding.dataflow:
                    continue
                if (call := self._fused_call(earlier)) is None:
                    continue
                producer, reader = self.kernels[call[0]], self.kernels[name]
                if len(args) == 1 and (kernel := self._merged(producer, reader)):
                    bindings[source] = self._calling(earlier, binding.var, call[0], kernel, call[1])
                    del bindings[binding.var]
                elif pair := self._with_longer_rows(producer, reader, reader.buffers[position]):
                    assert isinstance(earlier.var.type, TensorType)
                    longer = Var(earlier.var.name, replace(earlier.var.type, shape=pair[0].buffers[-1].shape))
                    bindings[source] = self._calling(earlier, longer, call[0], pair[0], call[1])
                    inputs = (longer if arg is source else arg for arg in args)
                    bindings[binding.var] = self._calling(binding, binding.var, name, pair[1], inputs)
                    break
        return Block(tuple(bindings.values()), block.result)


def pad_in_place(module: Module, is_own: Callable[[Binding], bool]) -> Module:
    rewriter = _Rewriter(module, is_own)
    return map_blocks(module, rewriter.block).with_functions(rewriter.kernels)
