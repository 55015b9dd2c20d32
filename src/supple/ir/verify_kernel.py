"""Checks that a kernel is well formed: its names are in scope, its dtypes agree, and it holds nothing of machine code.

Whether its accesses are in bounds is not a matter of form, and is left to the pass that proves or checks them.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import get_args

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.errors import SuppleTypeError, SuppleValueError
from supple.kernel.expr import Buffer, Checked, Expr, Index, Lane, Load, Reduce, Reduction, Storage, Var
from supple.kernel.stmt import (
    Allocate,
    Barrier,
    Body,
    Exchange,
    For,
    If,
    Kernel,
    Let,
    Prefetch,
    Stage,
    Stmt,
    Store,
    TileLoad,
    TileProduct,
    While,
)
from supple.kernel.walk import bodies, expressions, loads, split_offset, subexpressions, symbols_in

_Name = Storage | Symbol | Var


def verify_kernel(kernel: Kernel) -> None:
    if len(set(kernel.params)) != len(kernel.params):
        raise SuppleValueError("a parameter is listed twice")
    sizes = arith.symbols_of(size for buffer in kernel.buffers for size in buffer.shape)
    verifier = _Verifier([*kernel.params, *sizes])
    for buffer in kernel.buffers:
        verifier.declare(buffer)
    verifier.body(kernel.body, in_loop=False)
    _verify_launches(kernel.body)


def _verify_launches(body: Body, in_thread: bool = False, at_top: bool = True) -> None:
    for stmt in body:
        match stmt:
            case For(Symbol(_, 0), (For(Symbol(_, 0, int(threads)), inner, "thread"),), "block") if at_top:
                if not 0 < threads <= 1024:
                    raise SuppleValueError(f"a block has from 1 to 1024 threads, not {threads}")
                _verify_launches(inner, True, False)
            case For(kind="block" | "thread"):
                raise SuppleValueError(
                    "a launch is an outermost T.gpu_blocks loop around one T.gpu_threads loop of a constant size"
                )
            case Barrier() | TileProduct() | TileLoad() | Exchange() | Allocate(Buffer(scope="shared")) if (
                not in_thread
            ):
                raise SuppleValueError("barriers, tile products and shared memory belong inside T.gpu_threads")
            case _:
                for inner in bodies(stmt):
                    _verify_launches(inner, in_thread, False)


_MOST_BEHIND = 16


class _Verifier:
    def __init__(self, names: Iterable[_Name]) -> None:
        self._scope = dict.fromkeys(names)
        self._buffers: dict[str, Buffer] = {}

    def declare(self, buffer: Buffer) -> None:
        if self._buffers.setdefault(buffer.name, buffer) != buffer:
            raise SuppleValueError(f"two buffers are called {buffer.name}")
        if any(arith.prove_lt(size, 0) for size in buffer.shape):
            raise SuppleValueError(f"a size of {buffer.name} is negative: {list(buffer.shape)}")
        if buffer.scope in ("local", "shared") and not isinstance(buffer.size, int):
            raise SuppleValueError(
                f"the {buffer.scope} buffer {buffer.name} must have a constant size, not {buffer.size}"
            )
        self._use(*arith.symbols_of(buffer.shape))
        self._scope[buffer] = None

    def body(self, body: Body, in_loop: bool, indices: Iterable[Symbol] = ()) -> None:
        outer = len(self._scope)
        for index in indices:
            self._bind_index(index)
        for stmt in body:
            if isinstance(stmt, Stage):
                self._stage(stmt)
            else:
                self._statement(stmt, in_loop)
        self._leave(outer)

    def _leave(self, outer: int) -> None:
        while len(self._scope) > outer:
            self._scope.popitem()

    def _use(self, *names: _Name) -> None:
        for name in names:
            if name not in self._scope:
                remedy = ": no buffer's shape, parameter or loop gives it a value" * isinstance(name, Symbol)
                raise SuppleValueError(f"{name.name} is used where it is not defined{remedy}")

    def _bind_index(self, index: Symbol) -> None:
        _require_range(index)
        self._use(*arith.symbols_of(index.operands))
        self._scope[index] = None

    def _stage(self, stage: Stage) -> None:
        outer = len(self._scope)
        for axis in stage.axes:
            if axis.start != 0:
                raise SuppleValueError(f"the axis {axis} of a stage must start at 0, not at {axis.start}")
            self._bind_index(axis)
        self._expressions(stage)
        self._write(stage)
        if any(load.buffer == stage.buffer for load in loads(stage.value)):
            raise SuppleValueError(f"the stage that writes {stage.buffer.name} must not read it")
        self._leave(outer)

    def _statement(self, stmt: Stmt, in_loop: bool) -> None:
        self._expressions(stmt)
        match stmt:
            case For(index, body):
                self.body(body, True, [index])
            case While(condition, body):
                _require_dtype(condition, "bool", "a condition")
                self.body(body, True)
            case If(condition, then, otherwise):
                _require_dtype(condition, "bool", "a condition")
                self.body(then, in_loop)
                self.body(otherwise, in_loop)
            case Store():
                self._write(stmt)
            case Let(name, value):
                _require_dtype(value, name.dtype if isinstance(name, Var) else "int64", name.name)
                self._use(*(arith.symbols_of(name.operands) if isinstance(name, Symbol) else ()))
                self._scope[name] = None
            case Allocate(buffer):
                if in_loop and buffer.scope not in ("local", "shared"):
                    raise SuppleValueError(f"the {buffer.scope} buffer {buffer.name} cannot be allocated in a loop")
                self.declare(buffer)
            case Prefetch(buffer, offset):
                self._access(buffer, (offset,))
            case Barrier(behind) if not isinstance(behind, int) or not 0 <= behind <= _MOST_BEHIND:
                raise SuppleValueError(f"copies may be 0 to {_MOST_BEHIND} barriers behind, not {behind!r}")
            case TileProduct(buffer, offset, left, right):
                types = {x.dtype for x in left}, {x.dtype for x in right}
                is_half = (len(left), len(right)) == (8, 4) and types in (({x}, {x}) for x in ("float16", "bfloat16"))
                is_byte = (len(left), len(right)) == (16, 8) and all(x in ({"int8"}, {"uint8"}) for x in types)
                if not (is_half or is_byte):
                    raise SuppleTypeError("a tile product takes 8 and 4 elements of one half type, or 16 and 8 bytes")
                self._held("a tile product adds to", buffer, offset, 4, "float32" if is_half else "int32")
            case TileLoad(buffer, offset, source, is_transposed):
                count = 16 // dtypes.itemsize(source.dtype)
                if not _starts_a_row(source, count) or count not in ((8,) if is_transposed else (8, 16)):
                    raise SuppleValueError("a tile load reads aligned rows of 16 bytes or 8 halves in shared memory")
                self._held("a tile load fills", buffer, offset, count, source.dtype)
            case Exchange(buffer, offset, value, distance):
                if dtypes.itemsize(value.dtype) != 4 or not isinstance(distance, int) or not 0 < distance < 32:
                    raise SuppleValueError("an exchange takes a value of 32 bits, and a distance from 1 to 31")
                self._held("an exchange fills", buffer, offset, 1, value.dtype)

    def _held(self, action: str, buffer: Buffer, offset: Expr, count: int, dtype: str) -> None:
        self._access(buffer, (offset,))
        fits = isinstance(offset, Index) and arith.prove_within(offset.value, buffer.size - count + 1)
        if (buffer.scope, buffer.dtype, fits) != ("local", dtype, True):
            raise SuppleValueError(f"{action} {count} elements of a local {dtype} buffer")

    def _write(self, stmt: Stage | Store) -> None:
        self._access(stmt.buffer, stmt.indices)
        _require_dtype(stmt.value, stmt.buffer.dtype, f"an element of {stmt.buffer.name}")
        if isinstance(stmt, Store) and stmt.mask is not None:
            raise SuppleValueError("masks belong to machine code, and cannot occur in a module")

    def _access(self, buffer: Storage, indices: tuple[Expr, ...]) -> None:
        self._use(buffer)
        if len(indices) not in (1, buffer.ndim):
            raise SuppleValueError(f"{buffer.name} has {buffer.ndim} axes, but is given {len(indices)} indices")
        for index in indices:
            _require_dtype(index, "int64", f"an index of {buffer.name}")

    def _expressions(self, stmt: Stmt) -> None:
        roots = expressions(stmt)
        free: dict[Expr, frozenset[Symbol]] = {}
        for node in subexpressions(*roots):
            free[node] = frozenset().union(*(free[operand] for operand in node.operands))
            if isinstance(node, Lane) or node.lanes != 1 or (isinstance(node, Load) and node.mask is not None):
                raise SuppleValueError("lanes and masks belong to machine code, and cannot occur in a module")
            match node:
                case Index(value):
                    free[node] = arith.symbols(value)
                case Var():
                    self._use(node)
                case Load(buffer, indices):
                    self._access(buffer, indices)
                case Checked(_, condition):
                    _require_dtype(condition, "bool", "a condition")
                case Reduce(_, axes):
                    if not isinstance(stmt, Stage):
                        raise SuppleValueError("a reduction can occur only in a stage")
                    _verify_reduction(node)
                    bounds = [bound for axis in axes for bound in _require_range(axis)]
                    free[node] = free[node].union(arith.symbols_of(bounds)).difference(axes)
        self._use(*arith.symbols_of(symbol for root in roots for symbol in free[root]))


def _verify_reduction(node: Reduce) -> None:
    if node.op not in get_args(Reduction):
        raise SuppleValueError(f"the reductions are {', '.join(get_args(Reduction))}, not {node.op!r:.40}")
    if len(node.args) not in (wanted := (2, 3) if node.op == "softmax_mean" else (1,)):
        raise SuppleTypeError(f"{node.op} takes {' or '.join(map(str, wanted))} values, not {len(node.args)}")
    if loads(*node.args[2:]) or any(symbol.stop is not None for symbol in symbols_in(*node.args[2:])):
        raise SuppleValueError(f"the third value of {node.op} may depend on sizes only")
    if len(set(node.axes)) != len(node.axes):
        raise SuppleValueError("an axis of a reduction is listed twice")


def _require_range(index: Symbol) -> tuple[Dim, Dim]:
    if index.start is None or index.stop is None:
        raise SuppleValueError(f"the loop index {index} needs a start and a stop")
    return index.start, index.stop


def _require_dtype(value: Expr, dtype: str, subject: str) -> None:
    if value.dtype != dtype:
        raise SuppleTypeError(f"{subject} must be {dtype}, not {value.dtype}")


def _starts_a_row(source: Expr, count: int) -> bool:
    if not (isinstance(source, Load) and isinstance(source.buffer, Buffer) and source.buffer.scope == "shared"):
        return False
    offset, by_data = split_offset(source.buffer, source.indices)
    return by_data == Index(0) and offset % count == 0 and source.buffer.size % count == 0
