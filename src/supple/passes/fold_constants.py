"""Computes, at compile time, the calls whose arguments are all constants.

Some calls are better left: a broadcast or an `arange` costs nothing once it is fused but would be large as a constant,
a transposed weight is about to be packed anyway, and narrow weights are decoded where they are read. Their values stay
known, so what is computed from them may fold. Nothing fuses into a loop or a branch, so weights for one are folded.
A call whose checks fail is left to fail when it runs, and one whose result may be written needs memory of its own.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

from supple import arith, dtypes
from supple.errors import SuppleValueError
from supple.ir.expr import Binding, Block, Call, Constant, Expr, GetItem, Tuple, Var
from supple.ir.module import Module
from supple.ir.types import TensorType, TupleType
from supple.ir.walk import blocks, map_blocks, replace_vars, used_vars
from supple.kernel.cost import is_cheap
from supple.kernel.evaluate import Array, evaluate_kernel
from supple.kernel.expr import Apply, Load
from supple.kernel.operands import Operand
from supple.kernel.stmt import Allocate, Stage
from supple.kernel.walk import free_symbols, reductions
from supple.nodes import lazy, post_order
from supple.ops.calls import output_types
from supple.passes.aliases import Fate, analyze
from supple.passes.base import public_pass
from supple.passes.dead_code import remove_dead_code
from supple.passes.legalize_ops import define_kernel
from supple.passes.naming_sizes import tensor_operands
from supple.passes.staged_calls import StagedCall, StagedCalls, may_write

_SMALL_BYTES = 1 << 16
_LARGEST_GROWTH = 64 << 20  # bytes by which folding may enlarge the constants
_MOST_POINTS = 1 << 26  # of a stage's axes and reductions together, all of which NumPy holds at once


@dataclass(eq=False)
class _Known:
    """A value that can be computed. `footprint` is the size of the constants that it comes from."""

    footprint: int
    from_codes: bool  # the largest of which has integers
    call: StagedCall | None = None
    sources: tuple[_Known, ...] = ()
    arrays: list[Array] | None = None

    def compute(self) -> list[Array]:
        for node in post_order([self], lambda node: node.sources if node.arrays is None else ()):
            if node.arrays is None and node.call is not None:
                node.arrays = evaluate_kernel(node.call.kernel, [source.compute()[0] for source in node.sources])
        assert self.arrays is not None
        return self.arrays


def _points(stage: Stage) -> arith.Dim:
    reduced = (axis.extent for node in reductions(stage.value) for axis in node.axes)
    return stage.buffer.size * arith.product(reduced)


def _may_decode(stage: Stage) -> bool:
    return (isinstance(stage.value, Apply) and stage.value.op == "div") or Operand.match(stage.value) is not None


def _is_better_left(call: StagedCall, footprint: int, from_codes: bool, is_enclosed: bool) -> bool:
    size = arith.evaluate(arith.total(output.nbytes or 0 for output in call.outputs), {})
    if all(isinstance(stage.value, Load) for stage in call.stages) and size > _SMALL_BYTES:
        return size > footprint or not is_enclosed
    if is_enclosed and from_codes:
        return bool(size > footprint + _LARGEST_GROWTH)
    is_light = all(is_cheap(stage.value) or (from_codes and _may_decode(stage)) for stage in call.stages)
    return bool(size > footprint + (0 if is_light else _LARGEST_GROWTH))


class _Folder:
    def __init__(self, module: Module) -> None:
        self.calls = StagedCalls(module)
        self._module = module

    @lazy
    def _fates(self) -> dict[Var, Fate]:
        analyses = analyze(self._module).values()
        roots = ((var, x.fate[root]) for x in analyses for var in x.position for root in x.roots(var))
        fates: dict[Var, Fate] = defaultdict(lambda: Fate.NONE)
        for var, fate in roots:
            fates[var] |= fate
        return fates

    def _may_be_written(self, var: Var) -> bool:
        """By a kernel, by a registered function, or by whoever gets it from a closure."""
        fate = self._fates[var]
        return bool(fate & (Fate.WRITTEN | Fate.KEPT)) or Fate.CAPTURED | Fate.RETURNED in fate

    def staged(self, value: Expr, known: dict[Expr, _Known]) -> StagedCall | None:
        """The call as stages, if they can be evaluated now."""
        operands = tensor_operands(value) if isinstance(value, Call) else []
        if not isinstance(value, Call) or not all(isinstance(x, Constant) or x in known for x in operands):
            return None
        call = self.calls.match(value)
        if value.op.define is not None:
            definition = define_kernel(value)
            if not definition.requirements:
                call = StagedCall(definition.kernel, tuple(operands), output_types(value.type))
        if call is None or free_symbols(call.kernel.body, call.kernel.buffers):
            return None
        fills = {stage.buffer for stage in call.stages}.issuperset(call.kernel.buffers[len(call.args) :])
        is_plain = all(isinstance(stmt, Stage | Allocate) for stmt in call.kernel.body)
        return (
            call if fills and is_plain and all(arith.prove_le(_points(x), _MOST_POINTS) for x in call.stages) else None
        )

    def block(self, block: Block) -> Block:
        known: dict[Expr, _Known] = {}
        folded: dict[Var, Expr] = {}
        bindings: list[Binding] = []
        enclosed = {var for x in block.bindings if blocks(x.value) for var in used_vars(x.value)}
        last_write = max((at for at, binding in enumerate(block.bindings) if may_write(binding.value)), default=-1)
        for at, binding in enumerate(block.bindings):
            value = replace_vars(binding.value, folded)
            if at <= last_write and (may_write(value) or self._may_be_written(binding.var)):
                bindings.append(replace(binding, value=value))
                continue
            if isinstance(value, GetItem) and isinstance(value.source, Tuple):
                value = value.source.fields[value.index]
            elif call := self.staged(value, known):
                value = self.fold(binding.var, call, known, binding.var in enclosed) or value
            if _is_constant(value) and value.type == binding.var.type:
                folded[binding.var] = value
            else:
                bindings.append(replace(binding, value=value))
        return Block(tuple(bindings), replace_vars(block.result, folded))

    def fold(self, var: Var, call: StagedCall, known: dict[Expr, _Known], is_enclosed: bool) -> Expr | None:
        sources = tuple(
            _Known(x.data.nbytes, dtypes.is_integer(x.data.dtype.name), arrays=[x.data])
            if isinstance(x, Constant)
            else known[x]
            for x in call.args
        )
        from_codes = bool(sources) and max(sources, key=lambda source: source.footprint).from_codes
        value = _Known(sum(source.footprint for source in sources), from_codes, call, sources)
        if _is_better_left(call, value.footprint, from_codes, is_enclosed):
            if isinstance(var.type, TensorType):
                known[var] = value
            return None
        try:
            arrays = value.compute()
        except SuppleValueError:
            return None
        constants = tuple(Constant(array, type_.vdevice) for array, type_ in zip(arrays, call.outputs, strict=True))
        return Tuple(constants) if isinstance(var.type, TupleType) else constants[0]


def _is_constant(value: Expr) -> bool:
    return isinstance(value, Constant) or (
        isinstance(value, Tuple) and bool(value.fields) and all(map(_is_constant, value.fields))
    )


@public_pass
def fold_constants(module: Module) -> Module:
    """Replaces calls on constants by their results."""
    return remove_dead_code(map_blocks(module, _Folder(module).block))
