"""Makes one kernel of a recurrent layer's loop, which `frontends.recurrence` writes as a recursive function.

A step of a small layer takes less time than its calls and allocations would. In the kernel, the stages of the step are
the body of a loop over time, where they are scheduled as anywhere else, and each output goes straight to its place.
Parts of the step that share no state, as two directions do, get a loop each. Those run on a core each, with no barrier,
unless a step has work for more cores.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from supple import arith
from supple.arith import Dim, Symbol
from supple.ir.expr import Binding, Block, Call, Expr, Function, GetItem, If, Invoke, PrimValue, Tuple
from supple.ir.module import Module
from supple.ir.types import PrimType, TupleType
from supple.ir.values import dtype_of, shape_of
from supple.ir.walk import map_blocks
from supple.kernel import cost, stmt
from supple.kernel.axes import with_axes
from supple.kernel.expr import Buffer, Index, Storage
from supple.kernel.scalar import apply, as_expr, checked, constant_value, indices
from supple.kernel.stmt import Allocate, Body, Evaluate, For, Kernel, Stage, Stmt
from supple.kernel.tensor import index_space
from supple.kernel.walk import read_buffers, statements, substitute_body, symbols_in, unbound_symbols, written_buffers
from supple.nodes import Attrs, Names
from supple.ops.calls import call_kernel, check
from supple.passes.dead_code import remove_dead_code
from supple.passes.staged_calls import StagedCalls
from supple.targets.cpu.machine import CPU

_CYCLES_FOR_A_CORE = 20_000  # of one step, which pay for its barriers


def _copy(source: Buffer, target: Buffer) -> Stage:
    axes, index = index_space(target.shape, "i")
    return Stage(target, axes, indices(index), source[index])


@dataclass
class _Step:
    """The bindings of one step as statements. `held` has the buffers of each value, and `inputs` those from outside."""

    values: dict[Symbol, Dim]  # the number of the step, and the count of 1
    names: Names = field(default_factory=Names)
    held: dict[Expr, list[Buffer]] = field(default_factory=dict)
    inputs: dict[Expr, Buffer] = field(default_factory=dict)
    checks: list[Stmt] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    operators: list[str] = field(default_factory=list)

    def buffer(self, hint: str, shape: Sequence[Dim], dtype: str) -> Buffer:
        return Buffer(self.names.fresh(hint), tuple(arith.substitute(size, self.values) for size in shape), dtype)

    def buffers_of(self, value: Expr) -> list[Buffer]:
        if isinstance(value, Tuple):
            return [buffer for x in value.fields for buffer in self.buffers_of(x)]
        if value not in self.held:
            self.inputs[value] = self.buffer("x", shape_of(value), dtype_of(value))
            self.held[value] = [self.inputs[value]]
        return self.held[value]

    def take(self, binding: Binding, calls: StagedCalls) -> bool:
        value = binding.value
        if isinstance(value, Call) and value.op is check:
            left, right = (as_expr(arith.substitute(value.attrs[x], self.values)) for x in ("left", "right"))
            holds = apply("eq" if value.attrs["relation"] == "==" else "le", left, right)
            self.checks.append(Evaluate(checked(Index(0), holds, "ValueError", value.attrs["message"])))
        elif isinstance(value, GetItem) and value.source in self.held:
            self.held[binding.var] = [self.held[value.source][value.index]]
        elif isinstance(value, Tuple):
            self.held[binding.var] = self.buffers_of(value)
        elif call := calls.match(value):
            own: dict[Storage, Buffer] = {
                x.buffer: self.buffer("t", x.buffer.shape, x.buffer.dtype) for x in call.stages
            }
            own |= dict(zip(call.kernel.buffers, self.buffers_of(Tuple(call.args)), strict=False))
            self.stages += [x for x in substitute_body(call.kernel.body, self.values, own) if isinstance(x, Stage)]
            self.held[binding.var] = [own[buffer] for buffer in call.kernel.buffers[len(call.args) :]]
            self.operators += call.operators
        else:
            return False
        return True


def _into_row(stage: Stage, output: Buffer, time: Symbol) -> Stage:
    """A stage whose first axis has one place, writing one row of `output`."""
    unit = dict.fromkeys(symbols_in(stage.indices[0]).intersection(stage.axes), 0)
    stage = with_axes(stage, [axis for axis in stage.axes if axis not in unit], unit)
    return replace(stage, buffer=output, indices=(Index(time), *stage.indices[1:]))


def _independent(stages: Sequence[Stage]) -> list[list[Stage]]:
    """Groups of stages, each in its order, none of which reads what another writes."""
    written = set(written_buffers(tuple(stages)))
    groups: list[set[Storage]] = []
    for stage in stages:
        touched = {stage.buffer, *written.intersection(read_buffers((stage,)))}
        groups = [*(x for x in groups if x.isdisjoint(touched)), touched.union(*(x for x in groups if x & touched))]
    return [[stage for stage in stages if stage.buffer in group] for group in groups]


def _rolled(
    run: Function, call: Invoke, calls: StagedCalls, is_own: Callable[[Binding], bool]
) -> tuple[Kernel, list[Expr]] | None:
    """The kernel that does what `call` of `run` does, and its inputs."""
    match run.body.bindings[-1].value, [param.type for param in run.params[:2]], call.args, call.type:
        case If(_, once), [PrimType(_, Symbol() as first), PrimType(_, Symbol() as count)], [
            PrimValue(0), PrimValue(int() | arith.Sym() as steps), *initial
        ], TupleType(types):  # fmt: skip
            time = Symbol("time", 0, steps)
        case _:
            return None
    step, outputs = _Step({first: time, count: 1}), run.attrs["recurrence"]
    results = [step.buffer("out", shape_of(x), dtype_of(x)) for x in (GetItem(call, at) for at in range(len(types)))]
    step.held |= {param: [buffer] for param, buffer in zip(run.params[2:], results[outputs:], strict=True)}
    if not all(is_own(x) for x in once.bindings if calls.match(x.value)):
        return None
    if not all(step.take(binding, calls) for binding in once.bindings):
        return None
    new, made = step.buffers_of(once.result), {stage.buffer for stage in step.stages}
    if not made.issuperset(new) or not set(new[:outputs]).isdisjoint(read_buffers(tuple(step.stages))):
        return None
    rows = dict(zip(new[:outputs], results, strict=False))
    stages = [_into_row(x, rows[x.buffer], time) if x.buffer in rows else x for x in step.stages]
    stages += map(_copy, new[outputs:], results[outputs:])
    groups = _independent(stages)
    part = Symbol("part", 0, len(groups))
    parts = (stmt.If(apply("eq", part, at), (For(time, (*step.checks, *x)),)) for at, x in enumerate(groups))
    body: Body = (
        *(Allocate(x.buffer) for x in stages if x.buffer not in results),
        *map(_copy, step.buffers_of(Tuple(tuple(initial))), results[outputs:]),
        For(part, tuple(parts), "parallel") if len(groups) > 1 else For(time, (*step.checks, *stages)),
    )
    buffers = (*step.inputs.values(), *results)
    attrs = Attrs(in_bounds=True, operators=tuple(dict.fromkeys(step.operators)), methods=("steps in one kernel",))
    return Kernel((*buffers, *unbound_symbols(body, buffers)), body, attrs, private=True), list(step.inputs)


def roll_recurrences(module: Module, is_own: Callable[[Binding], bool]) -> Module:
    calls, names, kernels = StagedCalls(module), Names(module.functions), dict[Kernel, str]()

    def bindings(block: Block) -> Iterator[Binding]:
        functions: dict[Expr, Function] = {
            x.var: x.value for x in block.bindings if isinstance(x.value, Function) and "recurrence" in x.value.attrs
        }
        for binding in block.bindings:
            call = binding.value
            run = functions.get(call.callee) if isinstance(call, Invoke) else None
            if run and isinstance(call, Invoke) and (found := _rolled(run, call, calls, is_own)):
                name = kernels.get(found[0]) or kernels.setdefault(found[0], names.fresh("recurrence"))
                binding = replace(binding, value=call_kernel(name, *found, call.type))
            yield binding

    rolled = map_blocks(module, lambda block: replace(block, bindings=tuple(bindings(block))))
    return remove_dead_code(rolled.with_functions({v: k for k, v in kernels.items()})) if kernels else module


def with_threads_placed(parts: Stmt, cpu: CPU) -> Stmt:
    """Of a scheduled parallel loop around loops over time, either it gets the threads, or the loops of a step do."""
    if not isinstance(parts, For) or parts.kind != "parallel" or cpu.cores < 4:
        return parts
    step = next((x.body for x in statements(parts.body) if isinstance(x, For)), ())
    has_work, in_turn = as_expr(cost.cycles(step)) > 2 * _CYCLES_FOR_A_CORE, replace(parts, kind="serial")
    if (known := constant_value(has_work)) is not None:
        return in_turn if known else parts
    return stmt.If(has_work, (in_turn,), (parts,))
