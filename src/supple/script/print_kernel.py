"""Prints kernels."""

from __future__ import annotations

from supple import arith
from supple.arith import Symbol
from supple.kernel.expr import Buffer, Var
from supple.kernel.stmt import (
    Allocate,
    Barrier,
    Body,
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
from supple.kernel.walk import expressions, reductions
from supple.script.print_scalar import ScalarPrinter
from supple.script.spelling import INDENT, Speller, call_text, indented, quote, tuple_text

_LOOPS = {"serial": "range", "parallel": "T.parallel", "vectorized": "T.vectorized", "unrolled": "T.unroll"}
_LOOPS |= {"block": "T.gpu_blocks", "thread": "T.gpu_threads"}


def signature_lines(name: str, params: list[str], result: str = "") -> list[str]:
    """The head of a `def`, with a line for each parameter if one line is too short."""
    end = f"){result and f' -> {result}'}:"
    line = f"def {name}({', '.join(params)}{end}"
    return [line] if len(line) <= 116 else [f"def {name}(", *(f"{INDENT}{param}," for param in params), end]


class KernelPrinter:
    def __init__(self, speller: Speller) -> None:
        self._speller = speller
        self._namer = speller.namer

    def kernel(self, kernel: Kernel, name: str, stated_name: str | None) -> list[str]:
        names = [self._namer.name(param, param.name) for param in kernel.params]
        params = [f"{name}: {self._type(param, True)}" for name, param in zip(names, kernel.params, strict=True)]
        attrs = [f"T.func_attr({self._speller.attribute(kernel.attrs)})"] if kernel.attrs else []
        body = self._body(kernel.body)
        decorator = call_text("@T.prim_func", private="True" if kernel.private else None, name=stated_name)
        lines = indented([*self._speller.declarations(), *attrs, *body])
        return [decorator.removesuffix("()"), *signature_lines(name, params), *lines]

    def _type(self, node: Buffer | Symbol | Var, quoted: bool = False) -> str:
        if isinstance(node, Buffer):
            return self._buffer("T.Buffer", node, quoted)
        return self._speller.symbol_type(node, quoted) if isinstance(node, Symbol) else f"T.{node.dtype}"

    def _buffer(self, maker: str, buffer: Buffer, quoted: bool = False) -> str:
        scope = None if buffer.scope == "global" else quote(buffer.scope)
        return call_text(maker, self._speller.shape(buffer.shape, quoted), quote(buffer.dtype), scope=scope)

    def _body(self, body: Body) -> list[str]:
        return [line for stmt in body for line in self._statement(stmt)]

    def _statement(self, stmt: Stmt) -> list[str]:
        match stmt:
            case For():
                return self._loop(stmt)
            case Stage():
                return self._stage(stmt)
            case Allocate(buffer):
                return [f"{self._namer.name(buffer, buffer.name)} = {self._buffer('T.alloc_buffer', buffer)}"]
        scalars = ScalarPrinter(self._speller, *expressions(stmt))
        match stmt:
            case Store(buffer, indices, value):
                lines = [f"{scalars.element(buffer, indices)} = {scalars.text(value, typed=False)}"]
            case Let(name, value):
                lines = [f"{self._namer.name(name, name.name)}: {self._type(name)} = {scalars.text(value, False)}"]
            case Evaluate(value):
                lines = [f"T.evaluate({scalars.text(value)})"]
            case Prefetch(buffer, offset):
                lines = [f"T.prefetch({self._namer.name(buffer, buffer.name)}, {scalars.text(offset)})"]
            case Barrier(behind):
                lines = [f"T.barrier({behind or ''})"]
            case TileLoad(buffer, offset, value, option) | Exchange(buffer, offset, value, option):
                form, held = (
                    "T.exchange" if isinstance(stmt, Exchange) else "T.tile_load",
                    self._namer.name(buffer, buffer.name),
                )
                lines = [call_text(form, held, scalars.text(offset), scalars.text(value), str(option))]
            case TileProduct(buffer, offset, left, right):
                operands = (tuple_text(map(scalars.text, elements)) for elements in (left, right))
                sums = self._namer.name(buffer, buffer.name), scalars.text(offset)
                lines = [call_text("T.tile_product", *sums, *operands)]
            case While(condition, body):
                lines = [f"while {scalars.text(condition)}:", *indented(self._body(body))]
            case If(condition, then, otherwise):
                lines = [f"if {scalars.text(condition)}:", *indented(self._body(then))]
                lines += ["else:", *indented(self._body(otherwise))] if otherwise else []
        return scalars.definitions + lines

    def _range(self, index: Symbol) -> list[str]:
        assert index.start is not None and index.stop is not None
        return [self._speller.dim(bound) for bound in (index.start, index.stop)[index.start == 0 :]]

    def _loop(self, loop: For) -> list[str]:
        nest = [loop]
        while _is_plain(loop) and len(nest[-1].body) == 1 and isinstance(inner := nest[-1].body[0], For):
            if not _is_plain(inner) or any(outer.index in arith.symbols(inner.index.extent) for outer in nest):
                break
            nest.append(inner)
        indices = [level.index for level in nest]
        bounds = [bound for index in indices for bound in self._range(index)]
        with self._namer.borrowed(indices):
            steps = call_text("T.grid" if len(nest) > 1 else _LOOPS[loop.kind], *bounds)
            return [
                f"for {', '.join(map(self._speller.dim, indices))} in {steps}:",
                *indented(self._body(nest[-1].body)),
            ]

    def _stage(self, stage: Stage) -> list[str]:
        reduced = list(dict.fromkeys(axis for node in reductions(stage.value) for axis in node.axes))
        reduced.sort(key=lambda axis: axis.depth)  # one may be bounded by another
        with self._namer.borrowed([*stage.axes, *reduced]):
            names = ", ".join(map(self._speller.dim, stage.axes)) or "()"
            head = f"for {names} in {call_text('T.stage', *(self._speller.dim(axis.extent) for axis in stage.axes))}:"
            axes = [f"{self._speller.dim(axis)} = {call_text('T.reduce_axis', *self._range(axis))}" for axis in reduced]
            scalars = ScalarPrinter(self._speller, *expressions(stage))
            store = f"{scalars.element(stage.buffer, stage.indices)} = {scalars.text(stage.value, typed=False)}"
            return [head, *indented([*axes, *scalars.definitions, store])]


def _is_plain(loop: For) -> bool:
    return loop.kind == "serial" and loop.index.start == 0
