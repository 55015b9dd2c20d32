"""Turns kernels into object code.

The calling thread runs a kernel. The body of each outermost parallel loop becomes a task: a function of a range of
steps, which gets the values that it needs in an array, and which the team's threads run. A kernel that is not marked
"scheduled" runs in order on one thread, since its arguments may overlap. So that the host can interrupt a kernel,
every `while` polls it, and so does the outermost loop of a serial nest.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.errors import UnsupportedError
from supple.kernel import cost
from supple.kernel.bounds import check_bounds
from supple.kernel.expr import Apply, Buffer, Expr, Index, Lane, Load, Storage, Var
from supple.kernel.reduction import lower_stages
from supple.kernel.stmt import Allocate, Body, Evaluate, For, If, Kernel, Let, Prefetch, Stmt, Store, While
from supple.kernel.vectorize import vectorize
from supple.kernel.walk import (
    bodies,
    expressions,
    free_symbols,
    map_expressions,
    native_params,
    read_buffers,
    rewrite,
    statements,
    subexpressions,
    with_bodies,
    written_buffers,
)
from supple.native import abi, jit
from supple.native.builder import F32, F64, I8, I32, I64, PTR, VOID, Function, Module, Type, Value, constant
from supple.runtime.cpus import usable_cpus
from supple.targets.cpu.emit_expr import ExprEmitter, memory_type, register_type
from supple.targets.cpu.instructions import for_cpu
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.motion import KernelFunction

_CYCLES_PER_POLL = 1 << 18
_TASK_PARAMETERS = (PTR, PTR, PTR, I64, I64)
_MOST_COPIES = 1024
_MOST_BRANCHES = 24
_LINES_PER_OBJECT = 1000  # enough to hide the cost of setting LLVM up


def compile_kernels(kernels: Mapping[str, Kernel], cpu: CPU) -> list[bytes]:
    """Object files that between them export each kernel under its key, with the calling convention of `native.abi`."""

    def parts() -> Iterator[Module]:
        module = Module(is_optimized=True)
        for name, kernel in kernels.items():
            if module.lines >= _LINES_PER_OBJECT:
                yield module
                module = Module(is_optimized=True)
            _emit_kernel(module, name, kernel, cpu)
        yield module

    return jit.compile_objects(parts(), cpu.triple, cpu.name, cpu.features, usable_cpus())


def emit_kernels(kernels: Mapping[str, Kernel], cpu: CPU) -> Module:
    module = Module(is_optimized=True)
    for name, kernel in kernels.items():
        _emit_kernel(module, name, kernel, cpu)
    return module


def _emit_kernel(module: Module, name: str, kernel: Kernel, cpu: CPU) -> None:
    params = native_params(kernel)
    private, shared, _ = cost.scratch_layout(kernel)
    scheduled = bool(kernel.attrs.get("scheduled"))
    body = lower_stages(check_bounds(kernel)).body
    body = vectorize(body, cpu.lanes if scheduled else 1)
    body = map_expressions(body, lambda value: rewrite(value, partial(for_cpu, cpu)))
    outputs = set(kernel.buffers).intersection(written_buffers(body))
    plan = _Plan(module, name, cpu, scheduled, scheduled and _can_share(body), private, outputs)

    entry = module.function(name, VOID, [PTR, PTR], attributes=plan.attributes)
    team, words = entry.parameters
    scratch = entry.load(PTR, entry.gep(team, abi.Team.PRIVATE * abi.WORD))
    types = [PTR if isinstance(param, Buffer) else I64 for param in params]
    emitter, (scratch, *arguments) = plan.enter(entry, name, body, [scratch, *_unpack(entry, words, types)])
    f = emitter.f
    for param, word in zip(params, arguments, strict=True):
        emitter.names[param] = _scalar(f, word, param.dtype) if isinstance(param, Var) else word
    for buffer, offset in private.items():
        emitter.names[buffer] = f.gep(scratch, emitter.index(offset))
    for buffer, offset in shared.items():
        emitter.names[buffer] = f.gep(emitter.team_field(abi.Team.SHARED, PTR), emitter.index(offset))
    emitter.outer(body, polls=True)


@dataclass
class _Plan:
    """What the functions of one kernel have in common."""

    module: Module
    name: str
    cpu: CPU
    is_scheduled: bool
    shares_loops: bool
    private: Mapping[Buffer, Dim]  # offsets in each thread's scratch memory
    outputs: Collection[Buffer]
    tasks: int = 0

    @property
    def attributes(self) -> list[str]:
        bits = self.cpu.lanes * 32
        return [f'"min-legal-vector-width"="{bits}"', f'"prefer-vector-width"="{bits}"']

    def enter(self, entry: Function, name: str, body: Body, values: list[Value]) -> tuple[_StmtEmitter, list[Value]]:
        """Ends `entry` with a call of a new function for `body`. Gives its emitter, and `values` as it sees them.

        The body is a function of its own because only parameters can be declared free of aliases.
        """
        types = [(x.type, "noalias" if x.type == PTR and self.is_scheduled else "") for x in values]
        attributes = ["noinline", *self.attributes]
        f = KernelFunction(self.module, f"{name}.body", [PTR, *types], attributes, written_buffers(body))
        entry.call(f.address, VOID, entry.parameters[0], *values)
        return _StmtEmitter(f, self), f.parameters[1:]


def _offsets(types: Sequence[Type]) -> list[int]:
    """Where values lie in an array of words, in bytes, and then its size."""
    return [0, *accumulate(-(-x.bits * x.lanes // I64.bits) * abi.WORD for x in types)]


def _unpack(f: Function, words: Value, types: Sequence[Type]) -> list[Value]:
    return [f.load(type_, f.gep(words, at), abi.WORD) for type_, at in zip(types, _offsets(types), strict=False)]


def _pack(f: Function, values: Sequence[Value]) -> Value:
    *offsets, size = _offsets([value.type for value in values])
    words = f.alloca(I8, size, abi.ALIGNMENT)
    for value, at in zip(values, offsets, strict=True):
        f.store(value, f.gep(words, at), abi.WORD)
    return words


def _scalar(f: Function, word: Value, dtype: str) -> Value:
    if not dtypes.is_float(dtype):
        return f.cast("trunc", word, register_type(dtype))
    if dtypes.is_half(dtype):
        raise UnsupportedError(f"a kernel cannot take a {dtype} scalar; pass a float32 and cast it")
    return f.cast("fptrunc", f.cast("bitcast", word, F64), F32 if dtype == "float32" else F64)


def _leading_lanes(mask: Expr | None) -> int | None:
    """How many lanes a mask keeps, if it is the tail of a loop of constant length."""
    match mask:
        case Apply("lt", (Lane(lanes), Index(int(count)))) if lanes == tuple(range(len(lanes))):
            return count if 1 < count < len(lanes) else None
    return None


def _is_parallel(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.kind == "parallel"


def _is_nest(stmt: Stmt) -> bool:
    """Whether it is a counted loop around others, which may take far longer than a pass over memory."""
    is_counted = isinstance(stmt, For) and stmt.kind != "unrolled"
    return is_counted and any(isinstance(inner, For | While) for inner in statements(bodies(stmt)[0]))


def _can_share(body: Body) -> bool:
    """Whether the threads can have copies of their own of the buffers that tasks write, other than global ones."""
    loops: list[Stmt] = []
    serial: list[Stmt] = []
    pending = list(body)
    while pending:
        if _is_parallel(stmt := pending.pop()):
            loops.append(stmt)
        else:
            serial.append(with_bodies(stmt, lambda _: ()))
            pending += [inner for block in bodies(stmt) for inner in block]
    touched = {*read_buffers(tuple(serial)), *written_buffers(tuple(serial))}
    own = [(loop, buffer) for loop in loops for buffer in written_buffers((loop,)) if buffer.scope != "global"]
    reads = [(loop, set(read_buffers((loop,)))) for loop in loops]
    return not any(
        buffer in touched or (buffer.scope == "local" and any(buffer in read for x, read in reads if x is not loop))
        for loop, buffer in own
    )


def _inputs(loop: For) -> list[Storage | Var]:
    """The buffers and variables that the steps of a loop use, and do not define."""
    inner = list(statements(loop.body))
    nodes = list(subexpressions(*(value for stmt in inner for value in expressions(stmt))))
    used: list[Storage | Var] = [stmt.buffer for stmt in inner if isinstance(stmt, Store | Prefetch)]
    used += [node.buffer if isinstance(node, Load) else node for node in nodes if isinstance(node, Load | Var)]
    defined = {x.name if isinstance(x, Let) else x.buffer for x in inner if isinstance(x, Let | Allocate)}
    return [name for name in dict.fromkeys(used) if name not in defined]


class _StmtEmitter(ExprEmitter):
    copies = 1  # of the current statement, that the unrolled loops around it make

    def __init__(self, f: KernelFunction, plan: _Plan) -> None:
        super().__init__(f, f.parameters[0], plan.cpu, may_overlap=not plan.is_scheduled)
        self.plan = plan

    def outer(self, body: Body, polls: bool) -> None:
        """Emits statements outside any task. With `polls`, no loop around them polls the host yet."""
        for stmt in body:
            if self.plan.shares_loops and isinstance(stmt, For) and _is_parallel(stmt):
                self._parallel(stmt)
            elif isinstance(stmt, While) or (polls and _is_nest(stmt)):
                self._polled(stmt, partial(self.outer, polls=False))
            elif isinstance(stmt, If) or any(map(_is_parallel, statements((stmt,)))):
                self._control(stmt, partial(self.outer, polls=polls))
            else:
                self.body((stmt,))

    def _polled(self, loop: Stmt, emit: Callable[[Body], object]) -> None:
        f, spent = self.f, self.f.variable(0)

        def step(body: Body) -> None:
            spent.set(f.add(spent.get(), f.intrinsic("smax", self.index(cost.cycles(body)), 1)))
            with f.if_(f.compare("ugt", spent.get(), _CYCLES_PER_POLL), likely=False), f.region():
                spent.set(0)
                self._call(abi.Team.POLL)
            emit(body)

        self._control(loop, step)

    def _call(self, service: abi.Team, *arguments: Value) -> None:
        failed = self.f.call(self.team_field(service, PTR), I32, self.team, *arguments)
        with self.f.if_(self.f.compare("ne", failed, 0), likely=False):
            self.f.ret()

    def _parallel(self, loop: For) -> None:
        plan, written = self.plan, written_buffers(loop.body)
        inputs = _inputs(loop)
        # Each thread has its own copy of these. It reads the caller's copy of any other buffer.
        own = [x for x in written if x.scope != "global" and x in inputs]
        allocated = [stmt.buffer for stmt in statements(loop.body) if isinstance(stmt, Allocate)]
        offsets = {buffer: plan.private[buffer] for buffer in (*own, *allocated) if buffer in plan.private}
        symbols = dict.fromkeys([*free_symbols((loop,)), *arith.symbols_of(offsets.values())])
        names = [*(x for x in inputs if x not in own), *symbols]
        values = [self.names[name] for name in names]

        plan.tasks += 1
        name = f"{plan.name}.task{plan.tasks}"
        entry = plan.module.function(name, VOID, _TASK_PARAMETERS, linkage="internal", attributes=plan.attributes)
        _, words, *given = entry.parameters
        given += _unpack(entry, words, [value.type for value in values])
        task, (scratch, first, end, *arguments) = plan.enter(entry, name, loop.body, given)
        task.names.update(zip(names, arguments, strict=True))
        task.names.update({buffer: task.f.gep(scratch, task.index(offset)) for buffer, offset in offsets.items()})
        task.body(tuple(map(Allocate, own)))
        start = task.index(loop.index.start or 0)
        with task.f.loop(task.f.add(start, first), task.f.add(start, end), written, False) as step:
            task.enter_step(loop, step)
            task.body(loop.body)

        sizes = self.index(loop.index.extent), self.index(cost.cycles((loop,)))
        self._call(abi.Team.PARALLEL, entry.address, _pack(self.f, values), *sizes)
        self.f.mark_check()

    def body(self, body: Body) -> None:
        """Emits statements that one thread runs by itself."""
        f = self.f
        for stmt in body:
            match stmt:
                case For(Symbol(_, int(start), int(stop)) as index, inner, "unrolled") if self._may_unroll(
                    stop - start
                ):
                    self.copies *= max(stop - start, 1)
                    for self.unrolled[index] in range(start, stop):
                        self.body(inner)
                    self.unrolled.pop(index, None)
                    self.copies //= max(stop - start, 1)
                case While():
                    self._polled(stmt, self.body)
                case For() | If():
                    self._control(stmt, self.body)
                case Store(buffer, (offset,), value, mask):
                    known = self.values(*expressions(stmt)[isinstance(offset, Index) :])
                    pointer = self.address(buffer, offset, known)
                    if (count := _leading_lanes(mask)) and offset.lanes == 1 and self.cpu.register_bits < 512:
                        # A few plain stores beat a masked one, which before AVX-512 may take dozens of cycles.
                        self.store(buffer.dtype, pointer, f.shuffle(known[value], None, range(count)), None)
                    else:
                        self.store(buffer.dtype, pointer, known[value], None if mask is None else known[mask])
                case Let(name, value):
                    self.names[name] = self.widen(self.value(value), 1 if isinstance(name, Symbol) else name.lanes)
                case Evaluate(value):
                    self.value(value)
                case Allocate(buffer) if cost.on_stack(buffer):
                    assert isinstance(buffer.size, int)
                    self.names[buffer] = f.alloca(
                        memory_type(buffer.dtype), max(buffer.size, 0) + 2 * self.cpu.lanes, 64
                    )
                case Prefetch(buffer, offset):
                    pointer = self.address(buffer, offset, {} if isinstance(offset, Index) else self.values(offset))
                    # A line that will be written must also be taken from the cores that have read it.
                    hints = buffer in self.plan.outputs, 2, 1
                    f.call("llvm.prefetch.p0", VOID, pointer, *(constant(I32, hint) for hint in hints))

    def enter_step(self, loop: For, index: Value) -> None:
        """LLVM would give each branch a pointer of its own, and advance them all at each step, unless it cannot tell
        how the index moves."""
        has_many_branches = sum(isinstance(stmt, If) for stmt in statements(loop.body)) > _MOST_BRANCHES
        self.names[loop.index] = self.f.emit(I64, f"freeze {index}") if has_many_branches else index

    def _may_unroll(self, steps: int) -> bool:
        return self.copies * steps <= _MOST_COPIES

    def _control(self, stmt: Stmt, emit: Callable[[Body], object]) -> None:
        f = self.f
        match stmt:
            case For(index, inner):
                start, stop = self.index(index.start or 0), self.index(index.stop or 0)
                may_be_empty = not (isinstance(index.extent, int) and index.extent > 0)
                with f.loop(start, stop, written_buffers(inner), may_be_empty) as step:
                    self.enter_step(stmt, step)
                    emit(inner)
            case While(condition, inner):
                with f.region(written_buffers(inner)), f.while_(lambda: self.value(condition)):
                    emit(inner)
            case If(condition, then, otherwise):
                with f.if_else(self.value(condition)) as branches:
                    with branches.then, f.region(written_buffers(then)):
                        emit(then)
                    with branches.otherwise, f.region(written_buffers(otherwise)):
                        emit(otherwise)
