"""Turns kernels into the source of a device program.

Each "block" loop of a kernel, with the "thread" loop that is its body, becomes one device function. A kernel without
such loops runs in order on a single thread, which is right for any kernel and for arguments that overlap.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from supple import arith, dtypes
from supple.arith import Symbol
from supple.errors import SuppleValueError, UnsupportedError
from supple.kernel import cost
from supple.kernel.bounds import check_bounds
from supple.kernel.expr import Apply, Buffer, Checked, Expr, Index, Load, Storage, Var
from supple.kernel.predicate import predicate
from supple.kernel.reduction import lower_stages
from supple.kernel.scalar import cast, reinterpret
from supple.kernel.stmt import (
    Allocate,
    Barrier,
    Body,
    Evaluate,
    Exchange,
    For,
    If,
    InWarp,
    Kernel,
    Let,
    Store,
    TileLoad,
    TileProduct,
    While,
)
from supple.kernel.vector_math import expand
from supple.kernel.walk import (
    expressions,
    free_symbols,
    launches,
    map_expressions,
    names_in,
    native_params,
    read_buffers,
    rewrite,
    split_offset,
    statements,
    subexpressions,
    with_bodies,
    written_buffers,
)
from supple.nodes import Names
from supple.runtime.devices import code
from supple.target import DEVICE_TYPES, Target
from supple.targets.gpu.dialects import DIALECTS, VECTOR_BYTES, Dialect, memory_type, value_type
from supple.targets.gpu.emit_expr import Checks, ExprEmitter, index_type
from supple.targets.gpu.vectors import VectorCopy, with_vectors


def emit_kernels(kernels: Mapping[str, Kernel], target: Target) -> code.Code:
    dialect, checks = DIALECTS[target.kind], Checks()
    texts, described = [dialect.prelude], {}
    for symbol, kernel in kernels.items():
        words, grids = len(native_params(kernel)), launches(kernel)
        functions = []
        for number, (block, thread, body) in enumerate(_functions(kernel)):
            body = _basic(body, dialect)
            body = with_vectors(body, Names(names_in(kernel))) if dialect.has_warps else body
            emitter = _FunctionEmitter(kernel, body, dialect, checks)
            name = f"{symbol}_launch_{number}" if len(grids) > 1 else symbol
            text, function = emitter.function(name, block, thread)
            texts.append(text)
            functions.append(replace(function, blocks=words + number) if grids else function)
        product = code.Product(*kernel.attrs["cublas"]) if "cublas" in kernel.attrs else None
        described[symbol] = code.Kernel(words + len(grids), tuple(functions), product)
    return code.Code(DEVICE_TYPES[target.kind], "\n".join(texts), described, tuple(checks))


def _functions(kernel: Kernel) -> Iterator[tuple[Symbol, Symbol, Body]]:
    """The index of the block, that of the thread, and what each thread does."""
    kernel = lower_stages(check_bounds(kernel))
    if not launches(kernel):
        yield Symbol("only block", 0, 1), Symbol("only thread", 0, 1), kernel.body
        return
    for stmt in kernel.body:
        match stmt:
            case For(Symbol(_, 0) as block, (For(Symbol(_, 0, int()) as thread, body, "thread"),), "block"):
                yield block, thread, body
            case Allocate(Buffer(scope="global" | "thread")):
                pass
            case _:
                raise SuppleValueError(
                    "a kernel for a GPU holds allocations and T.gpu_blocks loops, each of them around one "
                    "T.gpu_threads loop of a constant size"
                )


def _basic(body: Body, dialect: Dialect) -> Body:
    """The body with one offset for each access, masks for lazy choices, and math functions spelled out."""

    def flat(buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Expr]:
        symbolic, rest = split_offset(buffer, indices)
        return (Index(symbolic) if rest == Index(0) else Apply("add", (Index(symbolic), rest)),)

    def rule(node: Expr) -> Expr:
        if isinstance(node, Load) and isinstance(node.buffer, Buffer):
            return replace(node, indices=flat(node.buffer, node.indices))
        return expand(node, dialect.converts_float16)

    def stores(inner: Body) -> Body:
        return tuple(
            replace(x, indices=flat(x.buffer, x.indices)) if isinstance(x, Store) else with_bodies(x, stores)
            for x in inner
        )

    return stores(map_expressions(body, lambda value: rewrite(predicate(value), rule)))


class _FunctionEmitter(ExprEmitter):
    def __init__(self, kernel: Kernel, body: Body, dialect: Dialect, checks: Checks) -> None:
        self._kernel, self._body, self._dialect = kernel, body, dialect
        self._statements = list(statements(body))
        self._nodes = set(subexpressions(*(root for stmt in self._statements for root in expressions(stmt))))
        self._has_checks = any(isinstance(node, Checked) for node in self._nodes)
        self._alignments: dict[Storage, int] = {}  # of the buffers that vectors are read from or written to
        copies = (VectorCopy.match(stmt) for stmt in self._statements if isinstance(stmt, For) and dialect.has_warps)
        # Only where the kernel multiplies tiles is it known that a barrier comes before a copy is read.
        self._copies_ahead = any(isinstance(x, TileLoad) for x in self._statements) and any(map(_is_inward, copies))
        is_collective = any(isinstance(stmt, Barrier | InWarp) for stmt in self._statements)
        super().__init__(checks, self._has_checks and is_collective)

    def function(self, name: str, block: Symbol, thread: Symbol) -> tuple[str, code.Function]:
        written = written_buffers(self._body)
        touched = {*written, *read_buffers(self._body)}
        private, common, (_, common_bytes) = cost.scratch_layout(self._kernel)
        places = {**common, **{buffer: common_bytes + offset for buffer, offset in private.items()}}
        places = {buffer: offset for buffer, offset in places.items() if buffer in touched}
        if any(buffer in private for buffer in places) and (block.extent, thread.extent) != (1, 1):
            raise UnsupportedError(f"{name}: on a GPU, only a kernel of one thread can have large buffers of its own")

        for buffer, offset in places.items():
            type_ = f"GLOBAL {memory_type(buffer.dtype)}_cell*"
            self.line(f"{type_} {self.name(buffer)} = ({type_})(scratch + {self.index(offset)});")
        # OpenCL allows shared memory only at the top of a function.
        for buffer in dict.fromkeys(stmt.buffer for stmt in self._statements if isinstance(stmt, Allocate)):
            if buffer.scope == "shared":
                self._array("SHARED_ARRAY ", buffer)
        if self.keeps_going:
            self.line("bool alive = true;")
        self.line(f"const {index_type(block)} {self.name(block)} = first_block + BLOCK;")
        self.line(f"const i32 {self.name(thread)} = THREAD;")
        self._emit(self._body)
        body, self.lines = self.lines, []

        sizes = {*free_symbols(self._body), *arith.symbols_of(places.values())}
        declared: list[tuple[code.Parameter, str]] = []
        for word, param in enumerate(native_params(self._kernel)):
            if isinstance(param, Buffer) and param in touched:
                alignment = self._alignments.get(param, dtypes.itemsize(param.dtype))
                type_ = f"{'' if param in written else 'const '}{memory_type(param.dtype)}_cell"
                is_constant = param not in written and bool(self._kernel.attrs.get("scheduled"))
                declared.append((code.Parameter(word, alignment), self._pointer(self.name(param), type_, is_constant)))
            elif param in sizes or param in self._nodes:
                declared.append((code.Parameter(word), self._scalar(param)))
        for word, pointer, is_used in ((code.SCRATCH, "scratch", places), (code.STATUS, "status", self._has_checks)):
            if is_used:
                declared.append((code.Parameter(word, 1), self._pointer(pointer, "u8")))
        declared.append((code.Parameter(code.FIRST_BLOCK), "i64 first_block"))

        assert isinstance(thread.extent, int)
        head = f"{self._dialect.function.format(threads=thread.extent)} {name}("
        listed = ",\n".join(f"    {text}" for _, text in declared)
        text = "\n".join([head, f"{listed}) {{", *self.lines, *body, "}\n"])
        return text, code.Function(name, tuple(parameter for parameter, _ in declared), thread.extent, None)

    def _pointer(self, name: str, type_: str, is_constant: bool = False) -> str:
        if address := self._dialect.pointer_address.format(name=name, type=type_):
            self.line(address)
        return self._dialect.pointer_parameter.format(name=name, type=type_, restrict="__restrict__ " * is_constant)

    def _scalar(self, param: Symbol | Var) -> str:
        word = Var(f"{param.name} word", "int64")
        value = reinterpret(word, "float64") if isinstance(param, Var) and dtypes.is_float(param.dtype) else word
        self._emit(
            _basic((Let(param, value if isinstance(param, Symbol) else cast(value, param.dtype)),), self._dialect)
        )
        return f"i64 {self.name(word)}"

    def _array(self, prefix: str, buffer: Buffer) -> None:
        self.line(f"{prefix}{memory_type(buffer.dtype)} {self.name(buffer)}[{arith.maximum(buffer.size, 1)}];")

    def _emit(self, body: Body) -> None:
        for stmt in body:
            if isinstance(stmt, For):
                self._loop(stmt)
                continue
            if isinstance(stmt, While):
                with self.braces("while (true)"):
                    (condition,) = self.values(stmt.condition)
                    self.line(f"if ({'!alive || ' * self.keeps_going}!{condition}) break;")
                    self._emit(stmt.body)
                continue
            if isinstance(stmt, InWarp):
                self._in_warp(stmt)
                continue
            values = self.values(*expressions(stmt))
            match stmt:
                case If(_, then, otherwise):
                    with self.braces(f"if ({values[0]})"):
                        self._emit(then)
                    if otherwise:
                        with self.braces("else"):
                            self._emit(otherwise)
                case Store(buffer):
                    guard = self.guard(buffer)
                    self.line(f"{guard and f'if ({guard}) '}{self.name(buffer)}[{values[0]}] = {values[1]};")
                case Let(name):
                    type_ = index_type(name) if isinstance(name, Symbol) else value_type(name.dtype)
                    self.line(f"const {type_} {self.name(name)} = {values[0]};")
                case Allocate(buffer) if cost.on_stack(buffer):
                    self._array("", buffer)
                case Barrier(behind):
                    self.line(f"WAIT_FOR_COPIES({behind}); BARRIER;" if self._copies_ahead else "BARRIER;")
                case Evaluate():
                    pass  # its checks have been emitted

    def _loop(self, loop: For) -> None:
        index = loop.index
        if loop.kind in ("block", "thread"):
            raise SuppleValueError("T.gpu_blocks and T.gpu_threads must be the two outermost loops of a kernel")
        if self._dialect.has_warps and (copy := VectorCopy.match(loop)):
            self._vector_copy(copy)
            return
        if loop.kind in ("unrolled", "vectorized") and isinstance(index.extent, int) and index.extent <= 64:
            self.line("#pragma unroll")
        name, start, stop = self.name(index), self.index(index.start or 0), self.index(index.stop or 0)
        with self.braces(f"for ({index_type(index)} {name} = {start}; {name} < {stop}; ++{name})"):
            self._emit(loop.body)

    def _address(self, element: Load) -> str:
        return f"{self.name(element.buffer)} + {self.values(*element.indices)[0]}"

    def _vector_copy(self, copy: VectorCopy) -> None:
        source, target, type_ = copy.source, copy.target, {4: "u32", 8: "uint2", 16: "uint4"}[copy.size]
        start, end = self._address(source), self._address(target)
        masks = self.values(*[] if source.mask is None else [source.mask])
        reads, writes = self.guard(source.buffer, *masks), self.guard(target.buffer)
        for buffer in (source.buffer, target.buffer):
            self._alignments[buffer] = max(self._alignments.get(buffer, 0), copy.size)
        for at in range(copy.count):
            offset = f" + {at * copy.size // dtypes.itemsize(source.dtype)}" * bool(at)
            if self._copies_ahead and _is_inward(copy):
                self.line(f"copy_ahead({end}{offset}, {start}{offset}, {reads or 'true'});")
                continue
            forms = {"local": "get<{0}>({1})", "shared": "*(const {0}*)({1})"}
            value = forms.get(_scope(source), "({0})*(const {0}_cell*)({1})").format(type_, start + offset)
            value = f"{reads} ? {value} : {type_}{{}}" if reads else value
            forms = {"local": "put({1}, {2});", "shared": "put_shared({1}, {2});"}
            text = forms.get(_scope(target), "*({0}_cell*)({1}) = {2};").format(type_, end + offset, value)
            self.line(f"if ({writes}) {text}" if writes else text)

    def _in_warp(self, stmt: InWarp) -> None:
        if not self._dialect.has_warps:
            raise UnsupportedError(f"{self._dialect.name} has no tensor cores or warps, which this kernel uses")
        held = self._address(Load(stmt.buffer, (stmt.offset,)))
        match stmt:
            case TileProduct(_, _, left, right):
                words = ", ".join((*self._words(left), *self._words(right)))
                self.line(f"tile_product_{left[0].dtype}_{right[0].dtype}({held}, {words});")
            case TileLoad(_, _, source, is_transposed):
                assert isinstance(source, Load)
                self.line(f"tile_load{'_transposed' * is_transposed}({held}, {self._address(source)});")
            case Exchange(_, _, value, distance):
                self.line(f"*({held}) = exchange({self.values(value)[0]}, {distance});")

    def _words(self, elements: Sequence[Expr]) -> Iterator[str]:
        """Elements that lie side by side in a local buffer are a word already."""
        count = 4 // dtypes.itemsize(elements[0].dtype)
        for at in range(0, len(elements), count):
            first, word = elements[at], tuple(elements[at : at + count])
            if (
                isinstance(first, Load)
                and _scope(first) == "local"
                and word == tuple(first.buffer[first.indices[0] + n] for n in range(count))
            ):
                yield f"get<u32>({self._address(first)})"
            else:
                yield f"word_of({', '.join(self.values(*word))})"


def _scope(access: Load) -> str:
    assert isinstance(access.buffer, Buffer)
    return "global" if access.buffer.scope == "local" and not cost.on_stack(access.buffer) else access.buffer.scope


def _is_inward(copy: VectorCopy | None) -> bool:
    return copy is not None and (_scope(copy.source), _scope(copy.target), copy.size) == (
        "global",
        "shared",
        VECTOR_BYTES,
    )
