"""Turns kernels into object code.

Every thread of a team runs a kernel. Its outermost parallel loops are cut into tasks that the threads claim. Any other
statement that writes shared memory runs on the first thread alone, and the rest run on all. A barrier stands wherever
one thread's accesses might meet another's. A kernel that is not marked "scheduled" runs in order on one thread, since
its arguments may overlap.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Literal

from supple import dtypes
from supple.arith import Symbol
from supple.errors import UnsupportedError
from supple.kernel import cost
from supple.kernel.bounds import check_bounds
from supple.kernel.expr import Apply, Buffer, Expr, Index, Lane, Var
from supple.kernel.reduction import lower_stages
from supple.kernel.stmt import Allocate, Body, Evaluate, For, If, Kernel, Let, Prefetch, Stmt, Store, While
from supple.kernel.vector_math import expand
from supple.kernel.vectorize import vectorize
from supple.kernel.walk import (
    bodies,
    expressions,
    loads,
    map_expressions,
    native_params,
    read_buffers,
    rewrite,
    statements,
    written_buffers,
)
from supple.native import abi, jit
from supple.native.builder import F32, F64, I32, I64, PTR, VOID, Function, Module, Value, constant
from supple.runtime.cpus import usable_cpus
from supple.targets.cpu.emit_expr import ExprEmitter, memory_type, register_type
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.motion import KernelFunction

_TASK_CYCLES = 4000  # enough to hide the cost of claiming a task
_TASKS_PER_THREAD = 48
_MOST_COPIES = 1024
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
    bits = cpu.lanes * 32
    attributes = [f'"min-legal-vector-width"="{bits}"', f'"prefer-vector-width"="{bits}"']

    # The body is a function of its own because only parameters can be declared free of aliases.
    buffer_type = (PTR, "noalias" if scheduled else "")
    types = [buffer_type if isinstance(param, Buffer) else I64 for param in params]
    body = lower_stages(check_bounds(kernel)).body
    body = vectorize(body, cpu.lanes if scheduled else 1)
    body = map_expressions(body, lambda value: rewrite(value, lambda node: expand(node, cpu.converts_float16)))
    written = written_buffers(body)
    f = KernelFunction(module, f"{name}.body", [PTR, (PTR, "noalias"), *types], ["noinline", *attributes], written)
    member, private_memory, *words = f.parameters
    emitter = _StmtEmitter(f, member, cpu, may_overlap=not scheduled)
    emitter.outputs = set(kernel.buffers).intersection(written)
    for param, word in zip(params, words, strict=True):
        emitter.names[param] = _scalar(f, word, param.dtype) if isinstance(param, Var) else word
    for buffer, offset in private.items():
        emitter.names[buffer] = f.gep(private_memory, emitter.index(offset))
    for buffer, offset in shared.items():
        emitter.names[buffer] = f.gep(emitter.member_field(abi.Member.SHARED, PTR), emitter.index(offset))

    if scheduled and _can_share(body):
        emitter.team(body, None)
    else:
        with emitter.first_member(body):
            emitter.body(body)
    f.ret(0)

    entry = module.function(name, I32, [PTR, PTR], attributes=attributes)
    member, table = entry.parameters
    arguments = [entry.load(word.type, entry.gep(table, at * abi.WORD)) for at, word in enumerate(words)]
    scratch = entry.load(PTR, entry.gep(member, abi.Member.PRIVATE * abi.WORD))
    entry.ret(entry.call(f.address, I32, member, scratch, *arguments))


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
    return any(isinstance(inner, For) and inner.kind == "parallel" for inner in statements((stmt,)))


def _writes_shared(stmt: Stmt) -> bool:
    return any(buffer.scope == "global" for buffer in written_buffers((stmt,)))


def _can_share(body: Body) -> bool:
    """Whether a team helps, and each thread's own buffers stay the same in all threads wherever that matters."""
    if not any(map(_is_parallel, body)):
        return False
    units: list[Stmt] = []
    pending = list(body)
    while pending:
        stmt = pending.pop()
        if _is_parallel(stmt) and not (isinstance(stmt, For) and stmt.kind == "parallel"):
            units += map(Evaluate, expressions(stmt))
            pending += [inner for block in bodies(stmt) for inner in block]
        else:
            units.append(stmt)
    for unit in units:
        if _writes_shared(unit) or _is_parallel(unit):
            diverging = {buffer for buffer in written_buffers((unit,)) if buffer.scope == "local"}
            others = tuple(other for other in units if other is not unit)
            if not diverging.isdisjoint(read_buffers(others)):
                return False
    return True


_Access = Literal["first", "all"] | None  # who has touched memory since the last barrier


class _StmtEmitter(ExprEmitter):
    copies = 1  # of the current statement, that the unrolled loops around it make
    outputs: Collection[Buffer] = ()

    @contextmanager
    def first_member(self, body: Body) -> Iterator[None]:
        is_first = self.f.compare("eq", self.member_field(abi.Member.INDEX, I64), 0)
        with self.f.if_(is_first), self.f.region(written_buffers(body)):
            yield

    def team(self, body: Body, pending: _Access) -> _Access:
        """Emits statements that the whole team reaches."""
        for stmt in body:
            if isinstance(stmt, For) and stmt.kind == "parallel":
                self._barrier(pending)
                self._parallel(stmt)
                pending = "all"
            elif isinstance(stmt, If) and _is_parallel(stmt) and not loads(stmt.condition):
                self._control(stmt, partial(self.team, pending=pending))
                pending = "all"
            elif _is_parallel(stmt):
                self._barrier(pending)
                self._control(stmt, lambda inner: self._barrier(self.team(inner, "all")))
                pending = "all"
            elif _writes_shared(stmt):
                self._barrier(None if pending == "first" else pending)
                with self.first_member((stmt,)):
                    self.body((stmt,))
                pending = "first"
            else:
                if read_buffers((stmt,)):
                    self._barrier(pending)
                    pending = "all"
                self.body((stmt,))
        return pending

    def _barrier(self, pending: _Access) -> None:
        if pending:
            failed = self.f.call(self.member_field(abi.Member.BARRIER, PTR), I32, self.member)
            with self.f.if_(self.f.compare("ne", failed, 0), likely=False):
                self.f.ret(1)

    def _parallel(self, loop: For) -> None:
        f = self.f
        start, extent = self.index(loop.index.start or 0), self.index(loop.index.extent)
        team = self.member_field(abi.Member.TEAM_SIZE, I64)
        most = f.intrinsic("smin", extent, f.select(f.compare("eq", team, 1), 1, f.mul(team, _TASKS_PER_THREAD)))
        worthwhile = self.index(cost.cycles((loop,)) // _TASK_CYCLES)
        tasks = f.intrinsic("smax", f.intrinsic("smin", worthwhile, most), 1)
        claim, claimed = self.member_field(abi.Member.CLAIM, PTR), f.variable(0)

        def next_task() -> Value:
            claimed.set(f.call(claim, I64, self.member, tasks))
            return f.compare("sge", claimed.get(), 0)

        written = written_buffers(loop.body)
        with f.region(written), f.while_(next_task):
            first, last = (f.binary("sdiv", f.mul(f.add(claimed.get(), end), extent), tasks) for end in (0, 1))
            with f.loop(f.add(start, first), f.add(start, last), written, may_be_empty=True) as self.names[loop.index]:
                self.body(loop.body)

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
                case For() | While() | If():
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
                    hints = buffer in self.outputs, 2, 1
                    f.call("llvm.prefetch.p0", VOID, pointer, *(constant(I32, hint) for hint in hints))

    def _may_unroll(self, steps: int) -> bool:
        return self.copies * steps <= _MOST_COPIES

    def _control(self, stmt: Stmt, emit: Callable[[Body], object]) -> None:
        f = self.f
        match stmt:
            case For(index, inner):
                start, stop = self.index(index.start or 0), self.index(index.stop or 0)
                may_be_empty = not (isinstance(index.extent, int) and index.extent > 0)
                with f.loop(start, stop, written_buffers(inner), may_be_empty) as self.names[index]:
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
