"""Makes the accesses of a "vectorized" loop whole vectors, by copies to and from local buffers around the loop.

It works on flat offsets and masks, just before the text is emitted.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from supple import arith, dtypes
from supple.arith import Symbol
from supple.kernel.expr import Apply, Buffer, Const, Expr, Index, Load, Var
from supple.kernel.scalar import const
from supple.kernel.stmt import Allocate, Body, For, Let, Stmt, Store
from supple.kernel.walk import (
    expressions,
    loads,
    map_expressions,
    replace_nodes,
    subexpressions,
    substitute,
    symbols_in,
    with_bodies,
    written_buffers,
)
from supple.nodes import Names
from supple.targets.gpu.dialects import VECTOR_BYTES


@dataclass(frozen=True)
class VectorCopy:
    """`count` vectors of `size` bytes, from the first element of `source` to that of `target`."""

    target: Load
    source: Load
    size: int
    count: int

    @staticmethod
    def match(loop: For) -> VectorCopy | None:
        match loop:
            case For(lane, (Store(buffer, indices, value),), "vectorized"):
                target = Load(buffer, indices)
            case _:
                return None
        if isinstance(value, Apply) and value.op == "select" and value.args[2] == const(0, value.dtype):
            value = value.args[1] if getattr(value.args[1], "mask", None) == value.args[0] else value
        if not (isinstance(value, Load) and (size := _vector_bytes(target, lane)) and _vector_bytes(value, lane)):
            return None
        first, source = (substitute(x, {lane: 0}) for x in (target, value))
        assert isinstance(first, Load) and isinstance(source, Load) and isinstance(lane.extent, int)
        return VectorCopy(first, source, size, lane.extent * dtypes.itemsize(buffer.dtype) // size)


def _vector_bytes(access: Load, lane: Symbol) -> int | None:
    """Those of the aligned vectors that the lanes of an access make up, if they do."""
    is_ragged = access.mask is not None and lane in symbols_in(access.mask)
    if lane.start != 0 or not isinstance(lane.extent, int) or is_ragged:
        return None
    itemsize = dtypes.itemsize(access.dtype)
    size = min(lane.extent * itemsize, VECTOR_BYTES)
    match access.indices:
        case (Index(offset),):
            rest: Expr = Index(0)
        case (Apply("add", (Index(offset), rest)),) if lane not in symbols_in(rest):
            pass
        case _:
            return None
    if size not in (4, 8, 16) or lane.extent * itemsize % size or arith.stride_in(offset, lane) != 1:
        return None
    return size if all(_is_multiple(x, size // itemsize) for x in (Index(offset - lane), rest)) else None


def _is_multiple(value: Expr, factor: int) -> bool:
    match value:
        case Index(number) | Const(int(number)):
            return number % factor == 0
        case Apply("add" | "mul" as op, args):
            return (all if op == "add" else any)(_is_multiple(x, factor) for x in args)
    return False


def with_vectors(body: Body, names: Names) -> Body:
    def each(stmt: Stmt) -> Iterator[Stmt]:
        is_straight = isinstance(stmt, For) and all(isinstance(x, Let | Store) for x in stmt.body)
        if isinstance(stmt, For) and stmt.kind == "vectorized" and is_straight and not VectorCopy.match(stmt):
            yield from _staged(stmt, names)
        else:
            yield with_bodies(stmt, lambda inner: with_vectors(inner, names))

    return tuple(new for stmt in body for new in each(stmt))


def _staged(loop: For, names: Names) -> Body:
    lane, lets = loop.index, {stmt.name for stmt in loop.body if isinstance(stmt, Let)}
    read, written = loads(*(x for stmt in loop.body for x in expressions(stmt))), written_buffers(loop.body)
    before, after, held = list[Stmt](), list[Stmt](), dict[Expr, Expr]()

    def local_for(access: Load) -> Buffer | None:
        assert isinstance(access.buffer, Buffer)
        needs = {*symbols_in(access), *(x for x in subexpressions(access) if isinstance(x, Var))}
        depends = not lets.isdisjoint(needs) or any(x.buffer in written for x in loads(*access.operands))
        if access.buffer.scope == "local" or depends or not _vector_bytes(access, lane):
            return None
        before.append(Allocate(local := Buffer(names.fresh("vector"), (lane.extent,), access.dtype, "local")))
        return local

    for load in read:
        if load.buffer not in written and (local := local_for(load)):
            before.append(For(lane, (Store(local, (Index(lane),), load),), "vectorized"))
            held[load] = local[lane]
    body = list(map_expressions(loop.body, lambda value: replace_nodes(value, held)))
    for at, stmt in enumerate(body):
        is_unread = isinstance(stmt, Store) and all(load.buffer != stmt.buffer for load in read)
        if isinstance(stmt, Store) and is_unread and (local := local_for(Load(stmt.buffer, stmt.indices))):
            after.append(For(lane, (replace(stmt, value=local[lane]),), "vectorized"))
            body[at] = Store(local, (Index(lane),), stmt.value)
    return *before, For(lane, tuple(body), "unrolled"), *after
