"""Parses kernels into plain loops, conditions and stores.

A name for an index or a constant is only another spelling of it. A name for any other value is a `Let`, since the
memory that it reads may change; if a nested block assigns it again, it is a buffer of one element. `T.block` leaves no
trace, and `T.init` is a condition on the indices of the reduction.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.errors import SuppleTypeError, SuppleValueError
from supple.ir import limits
from supple.kernel import scalar
from supple.kernel.expr import Buffer, Const, Expr, Index, Scope, Var
from supple.kernel.promotion import common_dtype
from supple.kernel.stmt import (
    Allocate,
    Barrier,
    Evaluate,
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
from supple.nodes import Attrs
from supple.script import signs
from supple.script.evaluate import Evaluator
from supple.script.forms import Declaration, SetAttributes, describe
from supple.script.kernel_forms import (
    BlockAxis,
    BlockScope,
    BufferType,
    Handle,
    Inline,
    Predicate,
    Ranges,
    ReduceAxis,
    as_scalar,
)
from supple.script.lookahead import has_parallel_loop, names_in_shapes, nested_assignments
from supple.script.options import Options, plain_parameters
from supple.script.source import without_docstring
from supple.script.values import Mutable, element

_LOCAL_BYTES = 1 << 18  # the most that a buffer may take of a thread's stack


@dataclass
class _Body:
    """A body that is being read, and what its syntax says of the statements to come."""

    nodes: list[ast.stmt]
    statements: list[Stmt] = field(default_factory=list)
    predicates: list[tuple[int, Expr]] = field(default_factory=list)
    borrowed: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.reassigned = nested_assignments(self.nodes)
        self.has_parallel_loop = has_parallel_loop(self.nodes)


class KernelParser:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._params: list[Buffer | Symbol | Var | None] = []
        self._attrs: dict[str, Any] = {}
        self._taken: set[str] = set()
        self._suffixes: dict[str, int] = {}
        self._bodies: list[_Body] = []
        self._loops: list[str | None] = []  # the kinds of those around the current statement
        self._reductions: list[BlockAxis] | None = None  # of the innermost `T.block`
        self._hoisted: list[Stmt] = []
        self._scalar_memory = 0  # counts the uses of memory that the lanes of a vector would have to share

    def kernel(self, definition: ast.FunctionDef, options: Options) -> Kernel:
        self._signature(definition)
        body = self._body(definition.body)
        for param, node in zip(self._params, definition.args.args, strict=True):
            if param is None:
                raise SuppleValueError(f"the handle {node.arg} needs a T.match_buffer")
        params = tuple(param for param in self._params if param is not None)
        return Kernel(params, (*self._hoisted, *body), Attrs(self._attrs), options.private)

    def _signature(self, definition: ast.FunctionDef) -> None:
        evaluator = self._evaluator
        params = plain_parameters(definition, evaluator)
        self._params = [None] * len(params)
        evaluator.declare_symbols(definition)
        in_shapes = names_in_shapes(definition)
        # Scalars come first, because a shape may mention one that is listed after it.
        for position, (name, node) in sorted(enumerate(params), key=lambda item: "Buffer" in ast.dump(item[1][1])):
            with evaluator.source.at(node, evaluator.name):
                param: Buffer | Symbol | Var | Handle
                match evaluator.context.instance(evaluator.evaluate(node)):
                    case BufferType(shape, dtype, _, None):
                        param = Buffer(name, shape, dtype)
                    case Declaration("handle"):
                        param = Handle(position)
                    case Declaration(dtype, bounds) if bounds or (name in in_shapes and dtypes.is_integer(dtype)):
                        param = evaluator.symbols[name] = Symbol(name, *(bounds or ()))
                    case Declaration(dtype):
                        param = Var(name, dtype)
                    case other:
                        raise SuppleTypeError(f"a kernel takes T.Buffer, T.handle and scalars, not {describe(other)}")
            evaluator.names[name] = param
            if not isinstance(param, Handle):
                self._params[position] = param
                self._taken.add(name)
        sizes = [size for param in self._params if isinstance(param, Buffer) for size in param.shape]
        evaluator.symbols = {symbol.name: symbol for symbol in arith.symbols_of(sizes)} | evaluator.symbols
        self._taken.update(symbol.name for symbol in arith.symbols_of(evaluator.symbols.values()))

    def _fresh(self, hint: str, borrowed: bool = False) -> str:
        """A `borrowed` name is free again after the open body, so that the next loop can have it."""
        name, suffixes = hint, {} if borrowed else self._suffixes
        while name in self._taken:
            suffixes[hint] = suffixes.get(hint, 0) + 1
            name = f"{hint}_{suffixes[hint]}"
        self._taken.add(name)
        if borrowed:
            self._bodies[-1].borrowed.append(name)
        return name

    def _emit(self, *stmts: Stmt) -> None:
        self._bodies[-1].statements += stmts

    @contextmanager
    def _open(self, nodes: list[ast.stmt]) -> Iterator[_Body]:
        """Opens a body, whose statements are read once the `with` block has defined its names."""
        self._bodies.append(body := _Body(without_docstring(nodes)))
        with self._evaluator.scope():
            yield body
            self._statements(body.nodes)
        for start, condition in reversed(body.predicates):
            body.statements[start:] = [If(condition, tuple(body.statements[start:]))]
        self._taken.difference_update(self._bodies.pop().borrowed)

    def _body(self, nodes: list[ast.stmt]) -> tuple[Stmt, ...]:
        with self._open(nodes) as body:
            pass
        return tuple(body.statements)

    def _statements(self, nodes: list[ast.stmt]) -> None:
        for node in nodes:
            with self._evaluator.source.at(node, self._evaluator.name):
                self._statement(node)

    def _statement(self, node: ast.stmt) -> None:
        evaluate = self._evaluator.evaluate
        match node:
            case ast.Assign([target], value):
                pairs = list(self._evaluator.unpack(target, evaluate(value)))
                if len(pairs) > 1:  # every value is read before any is assigned
                    pairs = [(name, self._let("value", item)) for name, item in pairs]
                for name, item in pairs:
                    self._assign(name, item)
            case ast.AugAssign(target, sign, value):
                self._assign(target, self._evaluator.apply(sign, evaluate(target), evaluate(value)))
            case ast.AnnAssign(ast.Name() as target, annotation, ast.expr() as value):
                self._declare(target, self._evaluator.context.instance(evaluate(annotation)), evaluate(value))
            case ast.For(target, steps, body, []):
                self._loop(target, evaluate(steps), body)
            case ast.While(test, body, []):
                self._loops.append("serial")
                self._emit(While(signs.truth(evaluate(test)), self._body(body)))
                self._loops.pop()
            case ast.If(test, then, otherwise):
                if signs.is_constant(condition := evaluate(test)):
                    self._statements(without_docstring(then if condition else otherwise))
                else:
                    self._emit(If(signs.truth(condition), self._body(then), self._body(otherwise)))
            case ast.With([ast.withitem(scope, None)], body):
                self._block(evaluate(scope), body)
            case ast.Assert(test, message):
                text = evaluate(message) if message else f"assertion failed: {ast.unparse(test)}"
                if not isinstance(text, str):
                    raise SuppleTypeError(f"the message of an assertion is a string, not {describe(text)}")
                self._emit(Evaluate(scalar.checked(Index(0), signs.truth(evaluate(test)), "ValueError", text)))
            case ast.Expr(value):
                self._effect(evaluate(value))
            case _:
                raise SuppleValueError(f"this statement ({type(node).__name__}) cannot occur in a kernel")

    def _effect(self, value: Any) -> None:
        match value:
            case SetAttributes("function", items):
                self._attrs |= items
            case Predicate(condition):
                body = self._bodies[-1]
                limits.check_nesting(len(body.predicates) + len(self._bodies), "blocks")
                body.predicates.append((len(body.statements), condition))
            case Evaluate() | Prefetch() | Barrier() | TileProduct() | TileLoad() | Exchange():
                self._emit(value)
            case _ if value is not None:
                raise SuppleValueError(f"{describe(value)} does nothing as a statement")

    def _let(self, hint: str, value: Any) -> Any:
        """What stands for `value` as it is now. A stage is a single expression, and so has no need of that."""
        if not isinstance(value, Expr) or isinstance(value, Const | Var) or None in self._loops:
            return value
        self._emit(Let(var := Var(self._fresh(hint), value.dtype), value))
        return var

    def _assign(self, target: ast.expr, value: Any) -> None:
        evaluator = self._evaluator
        if isinstance(target, ast.Subscript):
            buffer, indices = element(evaluator.evaluate(target.value), evaluator.evaluate(target.slice))
            self._emit(Store(buffer, indices, _converted(value, buffer.dtype, buffer.name)))
        elif not isinstance(target, ast.Name):
            raise SuppleValueError("a kernel assigns only to names and to the elements of buffers")
        elif not isinstance(value, Expr | Dim | float):
            evaluator.names[target.id] = self._defined(target.id, value)
        elif isinstance(known := evaluator.names.get(target.id), Mutable):
            self._reassign(target.id, known, value)
        elif known is not None and target.id not in evaluator.names.maps[0] and len(self._bodies) > 1:
            raise SuppleValueError(f"{target.id} cannot be assigned here: it is a parameter, an index or a buffer")
        elif self._is_reassigned(target):
            self._make_mutable(target.id, as_scalar(value))
        else:
            evaluator.names[target.id] = self._let(target.id, value)

    def _reassign(self, name: str, local: Mutable, value: Any) -> None:
        dtype = local.buffer.dtype
        if isinstance(value, Expr) and dtypes.is_float(value.dtype) and common_dtype(dtype, value.dtype) != dtype:
            raise SuppleTypeError(
                f"{name} is {dtype}, and cannot take a {value.dtype}; start it as T.{value.dtype}(...)"
            )
        if "parallel" in self._loops[local.depth :]:
            raise SuppleValueError(f"{name} is defined outside this parallel loop, whose steps would race to assign it")
        self._scalar_memory += 1
        self._emit(Store(local.buffer, (), _converted(value, dtype, name)))

    def _is_reassigned(self, target: ast.Name) -> bool:
        return self._bodies[-1].reassigned.get(target.id, 0) > target.lineno

    def _make_mutable(self, name: str, value: Expr) -> None:
        scope = "global" if self._bodies[-1].has_parallel_loop else "local"
        buffer = self._allocate(name, BufferType((), value.dtype, scope))
        self._evaluator.names[name] = local = Mutable(buffer, len(self._loops))
        self._reassign(name, local, value)

    def _declare(self, target: ast.Name, type_: Any, value: Any) -> None:
        if not isinstance(type_, Declaration) or type_.dtype == "handle":
            raise SuppleTypeError(f"a local of a kernel has a type such as T.float32, not {describe(type_)}")
        converted = _converted(value, type_.dtype, target.id)
        if self._is_reassigned(target):
            self._make_mutable(target.id, converted)
            return
        name = self._fresh(target.id)
        self._emit(Let(local := Symbol(name, *type_.bounds) if type_.bounds else Var(name, type_.dtype), converted))
        self._evaluator.names[target.id] = local

    def _defined(self, name: str, value: Any) -> Any:
        """What `name` stands for, once it is assigned something other than a scalar."""
        match value:
            case Declaration():
                return self._evaluator.declared(name, value)
            case BufferType(shape, dtype, _, Handle(position)):
                if len(self._bodies) > 1 or self._params[position] is not None:
                    raise SuppleValueError("a handle is matched once, at the top of its kernel")
                self._params[position] = buffer = Buffer(self._fresh(name), shape, dtype)
                self._taken.update(symbol.name for symbol in arith.symbols_of(shape))
                return buffer
            case BufferType():
                return self._allocate(name, value)
            case BlockAxis(index):
                if self._reductions is None:
                    raise SuppleValueError("T.axis belongs inside `with T.block(...)`")
                self._reductions += [value] * (value.start is not None)
                return self._let(name, index)
            case ReduceAxis(start, stop):
                return Symbol(self._fresh(name, borrowed=True), start, stop)
            case Inline(inner):
                return signs.unwrapped(inner)
        return value

    def _allocate(self, name: str, type_: BufferType) -> Buffer:
        """Inside a loop, a small buffer is local. Any other is allocated once, for each thread that may use it."""
        size = arith.product(type_.shape) * dtypes.itemsize(type_.dtype)
        is_small = isinstance(size, int) and size <= _LOCAL_BYTES
        is_private = bool(self._loops) and type_.scope != "thread" and not self._bodies[-1].has_parallel_loop
        scope: Scope = "thread" if type_.scope == "thread" or "parallel" in self._loops else "global"
        if is_small and (type_.scope == "local" or is_private):
            scope = "local"
        if type_.scope == "shared" and "thread" in self._loops:
            scope = "shared"
        self._scalar_memory += type_.scope != "local"
        buffer = Buffer(self._fresh(name), type_.shape, type_.dtype, scope)
        if scope in ("local", "shared") or not self._loops:
            self._emit(Allocate(buffer))
        elif all(symbol in self._evaluator.symbols.values() for symbol in arith.symbols_of(type_.shape)):
            self._hoisted.append(Allocate(buffer))
        else:
            raise SuppleValueError(f"inside a loop, the shape of {name} can depend only on the sizes of the parameters")
        return buffer

    def _bound(self, value: Any) -> Dim:
        """A bound that depends on data gets a symbol."""
        if not isinstance(value, Expr) or signs.as_size(value) is not None:
            return self._evaluator.context.dim(value)
        self._emit(Let(symbol := Symbol(self._fresh("bound"), None, None), *scalar.indices(value)))
        return symbol

    def _loop(self, target: ast.expr, ranges: Any, nodes: list[ast.stmt]) -> None:
        if not isinstance(ranges, Ranges):
            raise SuppleTypeError(f"a loop runs over range, T.grid, T.parallel or the like, not {describe(ranges)}")
        targets = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
        names = [node.id for node in targets if isinstance(node, ast.Name)]
        if not len(names) == len(targets) == len(ranges.bounds):
            raise SuppleValueError(f"this loop has {len(ranges.bounds)} indices, and needs a name for each")
        limits.check_nesting(len(self._loops) + len(names), "loops")
        bounds = [(self._bound(start), self._bound(stop)) for start, stop in ranges.bounds]
        indices, scalar_memory, step = [], self._scalar_memory, ranges.step
        self._loops += [ranges.kind] * max(len(names), 1)
        with self._open(nodes) as body:
            for name, (start, stop) in zip(names, bounds, strict=True):
                count = arith.ceildiv(stop - start if step > 0 else start - stop, abs(step))
                span = (start, stop) if step == 1 else (0, count)
                indices.append(index := Symbol(self._fresh(name, borrowed=True), *span))
                self._evaluator.names[name] = index if step == 1 else limits.check_dim(start + index * step)
        del self._loops[-max(len(names), 1) :]
        nest = tuple(body.statements)
        if ranges.kind is None:
            if len(nest) != 1 or not isinstance(nest[0], Store):
                raise SuppleValueError("the body of T.stage is one assignment to an element")
            self._emit(Stage(nest[0].buffer, tuple(indices), nest[0].indices, nest[0].value))
            return
        kind = "serial" if ranges.kind == "vectorized" and self._scalar_memory > scalar_memory else ranges.kind
        for index in reversed(indices):
            nest = (For(index, nest, kind),)
        self._emit(*nest)

    def _block(self, scope: Any, nodes: list[ast.stmt]) -> None:
        if scope is None:  # a hint
            self._emit(*self._body(nodes))
            return
        if not isinstance(scope, BlockScope):
            raise SuppleTypeError(f"a kernel's `with` takes T.block or T.init, not {describe(scope)}")
        if not scope.is_init:
            outer, self._reductions = self._reductions, []
            self._emit(*self._body(nodes))
            self._reductions = outer
            return
        if self._reductions is None:
            raise SuppleValueError("T.init belongs inside `with T.block(...)`")
        first = scalar.const(True, "bool")
        for axis in self._reductions:
            first = first & signs.operation("eq", axis.value, axis.start)
        body = self._body(nodes)
        self._emit(*(body if scalar.constant_value(first) else [If(first, body)]))


def _converted(value: Any, dtype: str, subject: str) -> Expr:
    """`value` as it is stored. Only cutting off a fraction has to be asked for."""
    number = as_scalar(value, dtype)
    if dtypes.is_float(number.dtype) and not dtypes.is_float(dtype):
        raise SuppleTypeError(f'{subject} holds {dtype}, but is given {number.dtype}; use T.Cast("{dtype}", ...)')
    return scalar.cast(number, dtype)
