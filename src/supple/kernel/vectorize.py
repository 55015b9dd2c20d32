"""Spells out vectorized loops, on the way to machine code.

A vectorized loop becomes whole vectors and a masked tail. Its index is replaced by `start + lane`, with `lane` a symbol
of its own, so the simplifier can tell whether an offset is the same in all lanes, consecutive, or neither. A loop that
cannot be vectorized stays serial, which is always right. Every access comes out with a single, flat index.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.kernel.expr import Apply, Buffer, Checked, Expr, Index, Lane, Load, Storage, Var
from supple.kernel.predicate import masked, predicate
from supple.kernel.scalar import UNARY_MATH, apply, as_expr, checked, constant_value, select
from supple.kernel.stmt import Body, Evaluate, For, If, Let, Stmt, Store
from supple.kernel.walk import (
    expressions,
    map_expressions,
    rewrite,
    split_offset,
    statements,
    subexpressions,
    substitute_body,
    with_bodies,
)

_MOST_UNROLLED_VECTORS = 4  # few enough to cost little code, and so many can stay in registers
_ROOMY_LANES = 16  # CPUs with such vectors have registers for four chains
_LONG_CHAIN = 5
_LONG_CHAIN_OPERATIONS = frozenset(UNARY_MATH)
_OPERATION = {arith.FloorDiv: "floordiv", arith.Mod: "floormod", arith.Min: "min", arith.Max: "max"}


class _NotVectorizableError(Exception):
    pass


def vectorize(body: Body, lanes: int) -> Body:
    return _expand(_flatten(map_expressions(body, predicate)), lanes)


def _flat_index(buffer: Storage, indices: tuple[Expr, ...]) -> tuple[Expr]:
    symbolic, rest = split_offset(buffer, indices)
    return (Index(symbolic) if rest == Index(0) else Apply("add", (Index(symbolic), rest)),)


def _flatten(body: Body) -> Body:
    def load(node: Expr) -> Expr:
        return replace(node, indices=_flat_index(node.buffer, node.indices)) if isinstance(node, Load) else node

    def stores(inner: Body) -> Body:
        return tuple(
            replace(stmt, indices=_flat_index(stmt.buffer, stmt.indices))
            if isinstance(stmt, Store)
            else with_bodies(stmt, stores)
            for stmt in inner
        )

    return stores(map_expressions(body, lambda value: rewrite(value, load)))


def _expand(body: Body, lanes: int) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        match stmt:
            case For(index, inner, "vectorized"):
                inner = _expand(inner, 1)
                try:
                    result += _vector_loop(index, inner, lanes)
                except _NotVectorizableError:
                    result.append(For(index, inner))
            case If(condition, then, otherwise) if constant_value(condition) is not None:
                result += _expand(then if constant_value(condition) else otherwise, lanes)
            case _:
                result.append(with_bodies(stmt, lambda inner: _expand(inner, lanes)))
    return tuple(result)


def _vector_loop(index: Symbol, body: Body, lanes: int) -> Body:
    if lanes == 1:
        raise _NotVectorizableError

    def vector(first: Dim, count: Dim, most: int) -> Body:
        """The iterations from `first` on, of which there are at least one and at most `most`."""
        if count == 1:
            return substitute_body(body, {index: first})
        width = 1 << (count - 1).bit_length() if isinstance(count, int) else most
        lane = Symbol(f"{index.name} lane", 0, count if isinstance(count, int) else most)
        tail = None if count == width else Lane(tuple(range(width))) < count
        return _Vectorizer(lane, width, tail).body(substitute_body(body, {index: first + lane}), None)

    start, rest = index.start or 0, arith.maximum(index.extent, 0)
    result: list[Stmt] = []
    for width in _widths(body, rest, lanes):
        whole = rest // width
        if whole == 1:
            result += vector(start, width, width)
        elif whole != 0:
            step = Symbol(f"{index.name} vector", 0, whole)
            is_short = arith.prove_le(whole, _MOST_UNROLLED_VECTORS) and width == lanes
            result.append(For(step, vector(start + step * width, width, width), "unrolled" if is_short else "serial"))
        start, rest = start + whole * width, rest % width
    if rest != 0:
        tail = vector(start, rest, lanes)
        result += tail if isinstance(rest, int) else [If(as_expr(rest) > 0, tail)]
    return tuple(result)


def _widths(body: Body, extent: Dim, lanes: int) -> list[int]:
    """The widths of the unmasked vectors. A long chain of operations gets several registers side by side, since the
    processor cannot look far enough ahead to overlap one iteration's chain with the next."""
    if not isinstance(extent, int) and arith.prove_le(extent, lanes):
        return []
    nodes = subexpressions(*(value for stmt in statements(body) for value in expressions(stmt)))
    operations = [node.op for node in nodes if isinstance(node, Apply) and dtypes.is_float(node.dtype)]
    if _LONG_CHAIN_OPERATIONS.isdisjoint(operations) and operations.count("fma") < _LONG_CHAIN:
        return [lanes]
    return [4 * lanes, 2 * lanes, lanes] if lanes >= _ROOMY_LANES else [2 * lanes, lanes]


class _Vectorizer:
    """Runs a body for all values of `lane` at once. `tail` is false in the lanes past the end of the loop."""

    def __init__(self, lane: Symbol, width: int, tail: Expr | None) -> None:
        self.lane, self.width, self.tail = lane, width, tail
        self.renamed: dict[Expr, Expr] = {}

    def body(self, body: Body, guard: Expr | None) -> Body:
        """`guard` is false in the lanes that an enclosing condition has switched off."""
        result: list[Stmt] = []
        for stmt in body:
            match stmt:
                case Let(Var() as name, value):
                    value = self.value(value, guard)
                    wide = self.renamed[name] = Var(name.name, name.dtype, value.lanes)
                    result.append(Let(wide, value))
                case Evaluate(value):
                    result.append(Evaluate(self.value(value, guard)))
                case Store():
                    result += self.store(stmt, guard)
                case If(condition, then, otherwise):
                    result += self.branch(self.value(condition, guard), then, otherwise, guard)
                case For(index, inner, kind) if self.lane not in index.reach:
                    result.append(For(index, self.body(inner, guard), kind))
                case _:
                    raise _NotVectorizableError
        return tuple(result)

    def branch(self, condition: Expr, then: Body, otherwise: Body, guard: Expr | None) -> Body:
        if condition.lanes == 1:
            return (If(condition, self.body(then, guard), self.body(otherwise, guard)),)
        # Named, since the branches may overwrite what it read. Nested conditions differ in how much they enclose.
        taken = Var(f"taken {sum(1 for _ in statements(then + otherwise))}", "bool", self.width)
        return Let(taken, condition), *self.body(then, _both(guard, taken)), *self.body(otherwise, _both(guard, ~taken))

    def store(self, stmt: Store, guard: Expr | None) -> Body:
        offset, consecutive = self.offset(stmt.indices[0], guard)
        if not consecutive and offset.lanes == 1:
            raise _NotVectorizableError
        value, mask = self.value(stmt.value, guard), _both(self.tail, guard)
        if consecutive and mask is not None and guard is None and _is_padded(stmt.buffer):
            value, mask = select(mask, value, Load(stmt.buffer, (offset,), self.width)), None
        if value.lanes == self.width:
            return (Store(stmt.buffer, (offset,), value, mask),)
        repeated = Var("repeated value", value.dtype, self.width)
        return Let(repeated, value), Store(stmt.buffer, (offset,), repeated, mask)

    def offset(self, index: Expr, guard: Expr | None) -> tuple[Expr, bool]:
        """The first lane's offset and True if the lanes are consecutive; else every lane's offset and False."""
        return self.classify(self.value(index, guard))

    def classify(self, offset: Expr) -> tuple[Expr, bool]:
        """Gathers the parts of a sum that are the same in every lane on its left."""
        parts, pending = [], [offset]
        while pending:
            part = pending.pop()
            if isinstance(part, Apply) and part.op == "add" and part.lanes > 1:
                pending += part.args
            else:
                parts.append(part)
        uniform = reduce(Expr.__add__, (part for part in parts if part.lanes == 1), as_expr(0))
        varying = [part for part in parts if part.lanes > 1]
        if varying in ([], [Lane(tuple(range(self.width)))]):
            return uniform, bool(varying)
        return Apply("add", (uniform, reduce(Expr.__add__, varying))), False

    def value(self, root: Expr, guard: Expr | None) -> Expr:
        def rule(node: Expr) -> Expr:
            match node:
                case Index(dim):
                    return self.spread(dim)
                case Var():
                    return self.renamed.get(node, node)
                case Load(buffer, (index,), _, mask):
                    offset, consecutive = self.classify(index)
                    needs_tail = not _is_padded(buffer) if consecutive else offset.lanes > 1
                    if needs_tail or (mask is not None and mask.lanes > 1):
                        mask = _both(self.tail, mask)
                    return Load(buffer, (offset,), self.width if consecutive else 1, mask)
                case Checked(result, condition, error, message, details) if (
                    condition.lanes > 1 and self.tail is not None
                ):
                    return checked(result, condition | ~self.tail, error, message, *details)
            return node

        return rewrite(root if guard is None else masked(root, guard), rule)

    def spread(self, dim: Dim) -> Expr:
        """A symbolic integer as the vector of its values in the lanes."""
        if self.lane not in arith.symbols(dim):
            return Index(dim)
        # The terms that depend on nothing else make one constant vector.
        known = arith.total(
            arith.product(x) * scale for x, scale in arith.terms(dim) if arith.symbols_of(x) == [self.lane]
        )
        if known != 0:
            lanes = tuple(arith.evaluate(known, {self.lane: lane}) for lane in range(self.width))
            return self.spread(dim - known) + Lane(lanes)
        if isinstance(dim, arith.Binary):
            return apply(_OPERATION[type(dim)], self.spread(dim.left), self.spread(dim.right))
        atom = next(atom for atom in arith.atoms(dim) if self.lane in atom.symbols)
        slope, rest = arith.linear_in(dim, atom)
        return self.spread(rest) + self.spread(atom) * self.spread(slope)


def _both(first: Expr | None, second: Expr | None) -> Expr | None:
    return second if first is None else first if second is None else first & second


def _is_padded(buffer: Storage) -> bool:
    """Whether one thread owns the buffer and some slack after it, so that its tails need no mask."""
    return isinstance(buffer, Buffer) and buffer.scope != "global"
