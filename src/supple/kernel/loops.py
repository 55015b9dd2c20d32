"""Writes loop nests from Python: each `with` block becomes the body of a statement."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from supple.arith import Dim, Symbol
from supple.kernel.expr import Buffer, Expr, Operand, Scope, Var
from supple.kernel.scalar import as_expr, constant_value, indices
from supple.kernel.stmt import Allocate, Body, For, If, Let, LoopKind, Stmt, Store, While
from supple.nodes import Names


class Loops:
    """Collects a kernel's body. No name that it gives out is in `taken`, or is given twice."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.names = Names(taken)
        self.methods: list[str] = []
        self._open: list[list[Stmt]] = [[]]

    def finish(self) -> Body:
        (body,) = self._open
        return tuple(body)

    def note(self, method: str) -> None:
        """Records a method that the loops make use of, for `explain`."""
        self.methods.append(method)

    def emit(self, *stmts: Stmt) -> None:
        self._open[-1] += stmts

    def store(self, buffer: Buffer, index: Operand | tuple[Operand, ...], value: Operand) -> None:
        self.emit(Store(buffer, indices(index), as_expr(value, buffer.dtype)))

    def let(self, name: str, value: Expr) -> Var:
        var = Var(self.names.fresh(name), value.dtype)
        self.emit(Let(var, value))
        return var

    def let_index(self, name: str, value: Operand, start: Dim | None = None, stop: Dim | None = None) -> Symbol:
        """Names an integer so that it can bound a loop. The caller vouches for `start <= value < stop`."""
        symbol = Symbol(self.names.fresh(name), start, stop)
        self.emit(Let(symbol, *indices(value)))
        return symbol

    def allocate(self, name: str, shape: Sequence[Dim], dtype: str, scope: Scope = "local") -> Buffer:
        """A local or shared buffer lasts for the open block, any other for the whole kernel."""
        buffer = Buffer(self.names.fresh(name), tuple(shape), dtype, scope)
        self._open[-1 if scope in ("local", "shared") else 0].append(Allocate(buffer))
        return buffer

    def written(self, write: Callable[..., None], *args: object) -> Body:
        """The statements of `write(*args)`, which are not emitted."""
        self._open.append([])
        write(*args)
        return tuple(self._open.pop())

    @contextmanager
    def _block(self, close: Callable[[Body], Body]) -> Iterator[None]:
        self._open.append([])
        yield
        if body := tuple(self._open.pop()):
            self.emit(*close(body))

    @contextmanager
    def loop(self, name: str, stop: Dim, kind: LoopKind = "serial", start: Dim = 0) -> Iterator[Dim]:
        """Gives the index. A loop of exactly one step is written as its body, unless it makes a GPU's launch."""
        if stop - start == 1 and kind not in ("block", "thread"):
            yield start
            return
        index = Symbol(self.names.fresh(name), start, stop)
        with self._block(lambda body: () if index.extent == 0 else (For(index, body, kind),)):
            yield index

    @contextmanager
    def grid(self, name: str, extents: Sequence[Dim]) -> Iterator[tuple[Dim, ...]]:
        with ExitStack() as nest:
            yield tuple(nest.enter_context(self.loop(name, extent)) for extent in extents)

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        known = constant_value(condition)
        with self._block(lambda body: (If(condition, body),) if known is None else body if known else ()):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other branch of the `when` just before, whose condition must not be a constant."""
        branch = self._open[-1].pop()
        assert isinstance(branch, If)
        self._open.append([])
        yield
        body = tuple(self._open.pop())
        self.emit(If(branch.condition, branch.then, body))

    @contextmanager
    def while_(self, condition: Expr) -> Iterator[None]:
        with self._block(lambda body: (While(condition, body),)):
            yield
