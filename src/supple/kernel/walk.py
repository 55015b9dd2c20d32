"""Traversal and rewriting of expressions and statements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from supple import arith
from supple.arith import Dim, Symbol
from supple.kernel.expr import OPERANDS, Apply, Buffer, Cast, Checked, Expr, Index, Load, Reduce, Storage, Var
from supple.kernel.scalar import apply, cast, checked, reinterpret
from supple.kernel.stmt import (
    Allocate,
    Body,
    Evaluate,
    Exchange,
    For,
    If,
    InWarp,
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
from supple.nodes import post_order


def subexpressions(*roots: Expr) -> Iterator[Expr]:
    """Each distinct node once, operands first."""
    return iter((*roots[0].below, roots[0])) if len(roots) == 1 else post_order(roots, OPERANDS)


def loads(*roots: Expr) -> list[Load]:
    return [node for node in subexpressions(*roots) if isinstance(node, Load)]


def reductions(*roots: Expr) -> list[Reduce]:
    return [node for node in subexpressions(*roots) if isinstance(node, Reduce)]


def symbols_in(*roots: Expr) -> frozenset[Symbol]:
    """The symbols that the values depend on, the axes of their reductions among them."""
    return roots[0].symbols if len(roots) == 1 else frozenset().union(*(root.symbols for root in roots))


def with_operands(node: Expr, operands: tuple[Expr, ...]) -> Expr:
    """`node` over other operands, simplified."""
    if operands == node.operands:
        return node
    match node:
        case Load(buffer, indices, width, mask):
            return Load(buffer, operands[: len(indices)], width, None if mask is None else operands[-1])
        case Cast(_, dtype, bitwise):
            return reinterpret(operands[0], dtype) if bitwise else cast(operands[0], dtype)
        case Apply(op, _):
            return apply(op, *operands)
        case Checked(_, _, error, message, _):
            return checked(operands[-1], operands[0], error, message, *operands[1:-1])
        case Reduce(op, axes, _):
            return Reduce(op, axes, operands)
    raise AssertionError(f"{node} has no operands")


def rewrite(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Rebuilds from the leaves up. `rule` sees each node once, over its new operands."""
    new: dict[Expr, Expr] = {}
    for node in (*root.below, root):
        old = node.operands
        if not old or (operands := tuple(map(new.__getitem__, old))) == old:
            new[node] = rule(node)
            continue
        rebuilt = with_operands(node, operands)
        # A node that simplifies away leaves what `rule` has seen already.
        new[node] = rule(rebuilt) if type(rebuilt) is type(node) and rebuilt not in operands else rebuilt
    return new[root]


def replace_nodes(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """Replaces whole subexpressions."""
    new = dict(replacements)
    for node in post_order([root], lambda node: () if node in replacements else node.operands):
        if node not in new:
            new[node] = with_operands(node, tuple(new[operand] for operand in node.operands))
    return new[root]


def rebound(symbol: Symbol, values: Mapping[Symbol, Dim]) -> Symbol:
    """What a symbol is called at the place that binds it, after a substitution."""
    result = arith.substitute(symbol, values)
    assert isinstance(result, Symbol), f"{symbol} is bound here, and cannot be replaced"
    return result


def substitute(root: Expr, values: Mapping[Symbol, Dim], buffers: Mapping[Storage, Buffer] | None = None) -> Expr:
    """Replaces symbols and buffers, all at once."""

    def rule(node: Expr) -> Expr:
        match node:
            case Index(value):
                return node if (new := arith.substitute(value, values)) is value else Index(new)
            case Load(buffer, indices, width, mask) if buffers and buffer in buffers:
                return Load(buffers[buffer], indices, width, mask)
            case Reduce(op, axes, args):
                return Reduce(op, tuple(rebound(axis, values) for axis in axes), args)
        return node

    return rewrite(root, rule)


def index_dims(indices: Iterable[Expr]) -> tuple[Dim, ...] | None:
    """The indices as symbolic integers, or None if one depends on data."""
    positions = tuple(indices)
    dims = tuple(position.value for position in positions if isinstance(position, Index))
    return dims if len(dims) == len(positions) else None


def split_offset(buffer: Storage, indices: tuple[Expr, ...]) -> tuple[Dim, Expr]:
    """The offset of an element, as a symbolic part plus a part that depends on data."""
    shape = buffer.shape if len(indices) == buffer.ndim else (buffer.size,)
    symbolic = arith.ravel([index.value if isinstance(index, Index) else 0 for index in indices], shape)
    rest: Expr = Index(0)
    for axis, index in enumerate(indices):
        if not isinstance(index, Index):
            rest = rest + index * arith.product(shape[axis + 1 :])
    return symbolic, rest


def bodies(stmt: Stmt) -> tuple[Body, ...]:
    match stmt:
        case For(_, body) | While(_, body):
            return (body,)
        case If(_, then, otherwise):
            return then, otherwise
    return ()


def with_bodies(stmt: Stmt, rule: Callable[[Body], Body]) -> Stmt:
    match stmt:
        case For(index, body, kind):
            return For(index, rule(body), kind)
        case While(condition, body):
            return While(condition, rule(body))
        case If(condition, then, otherwise):
            return If(condition, rule(then), rule(otherwise))
    return stmt


def statements(body: Body) -> Iterator[Stmt]:
    """Every statement, each before those inside it."""
    pending = list(body[::-1])
    while pending:
        yield (stmt := pending.pop())
        if isinstance(stmt, (For, While, If)):
            for inner in reversed(bodies(stmt)):
                pending += inner[::-1]


def expressions(stmt: Stmt) -> tuple[Expr, ...]:
    """The expressions of the statement itself, without those of its bodies."""
    match stmt:
        case Stage(_, _, indices, value) | Store(_, indices, value, None):
            return (*indices, value)
        case Store(_, indices, value, Expr() as mask):
            return (*indices, value, mask)
        case While(value, _) | If(value, _, _) | Let(_, value) | Evaluate(value) | Prefetch(_, value):
            return (value,)
        case TileProduct(_, offset, left, right):
            return (offset, *left, *right)
        case TileLoad(_, offset, value) | Exchange(_, offset, value):
            return offset, value
    return ()


def with_expressions(stmt: Stmt, rule: Callable[[Expr], Expr]) -> Stmt:
    match stmt:
        case Stage(buffer, axes, indices, value):
            return Stage(buffer, axes, tuple(map(rule, indices)), rule(value))
        case Store(buffer, indices, value, mask):
            return Store(buffer, tuple(map(rule, indices)), rule(value), None if mask is None else rule(mask))
        case While(condition, _) | If(condition, _, _):
            return replace(stmt, condition=rule(condition))
        case Let(_, value) | Evaluate(value):
            return replace(stmt, value=rule(value))
        case Prefetch(buffer, offset):
            return Prefetch(buffer, rule(offset))
        case TileProduct(buffer, offset, left, right):
            return TileProduct(buffer, rule(offset), tuple(map(rule, left)), tuple(map(rule, right)))
        case TileLoad(buffer, offset, source, is_transposed):
            return TileLoad(buffer, rule(offset), rule(source), is_transposed)
        case Exchange(buffer, offset, value, distance):
            return Exchange(buffer, rule(offset), rule(value), distance)
    return stmt


def map_expressions(body: Body, rule: Callable[[Expr], Expr]) -> Body:
    """Applies `rule` to every whole expression, at any depth."""
    return tuple(with_bodies(with_expressions(stmt, rule), lambda inner: map_expressions(inner, rule)) for stmt in body)


def substitute_body(body: Body, values: Mapping[Symbol, Dim], buffers: Mapping[Storage, Buffer] | None = None) -> Body:
    """Replaces symbols and buffers, all at once. The shapes of buffers change only through `buffers`."""
    result = []
    for stmt in body:
        stmt = with_expressions(stmt, lambda value: substitute(value, values, buffers))
        stmt = with_bodies(stmt, lambda inner: substitute_body(inner, values, buffers))
        if buffers and isinstance(stmt, Stage | Store | Allocate | Prefetch | InWarp):
            stmt = replace(stmt, buffer=buffers.get(stmt.buffer, stmt.buffer))
        match stmt:
            case Stage(_, axes):
                stmt = replace(stmt, axes=tuple(rebound(axis, values) for axis in axes))
            case For(index):
                stmt = replace(stmt, index=rebound(index, values))
            case Let(Symbol() as name, value):
                stmt = Let(rebound(name, values), value)
        result.append(stmt)
    return tuple(result)


def written_buffers(body: Body) -> list[Buffer]:
    return list(dict.fromkeys(stmt.buffer for stmt in statements(body) if isinstance(stmt, Stage | Store | InWarp)))


def read_buffers(body: Body) -> list[Storage]:
    roots = [value for stmt in statements(body) for value in expressions(stmt)]
    return list(dict.fromkeys(load.buffer for load in loads(*roots)))


def free_symbols(body: Body, buffers: Iterable[Buffer] = ()) -> list[Symbol]:
    """The symbols that `body` and the shapes of `buffers` need from outside, in a fixed order."""
    dims: list[Dim] = [size for buffer in buffers for size in buffer.shape]
    bound: list[Symbol] = []
    values: list[Expr] = []
    for stmt in statements(body):
        match stmt:
            case Stage(_, axes):
                bound += axes
            case For(index) | Let(Symbol() as index):
                bound.append(index)
            case Allocate(buffer):
                dims += buffer.shape
        values += expressions(stmt)
    for node in subexpressions(*values):
        if isinstance(node, Index):
            dims.append(node.value)
        elif isinstance(node, Reduce):
            bound += node.axes
    dims += [limit for symbol in bound for limit in symbol.operands]
    inner = set(bound)
    return [symbol for symbol in arith.symbols_of(dims) if symbol not in inner]


def unbound_symbols(body: Body, buffers: tuple[Buffer, ...]) -> list[Symbol]:
    """The free symbols that are not the size of any buffer's axis, and so must be parameters."""
    sizes = {size for buffer in buffers for size in buffer.shape}
    return [symbol for symbol in free_symbols(body, buffers) if symbol not in sizes]


def native_params(kernel: Kernel) -> list[Buffer | Symbol | Var]:
    """What the machine code of a kernel takes, a word each: its parameters, then the symbols that they imply."""
    implied = free_symbols(kernel.body, kernel.buffers)
    return [*kernel.params, *(symbol for symbol in implied if symbol not in kernel.params)]


def launches(kernel: Kernel) -> list[For]:
    """The "block" loops of a kernel that is scheduled for a GPU."""
    return [stmt for stmt in kernel.body if isinstance(stmt, For) and stmt.kind == "block"]


def names_in(kernel: Kernel) -> list[str]:
    """The names of its parameters, buffers, loop indices and values."""
    names = [param.name for param in native_params(kernel)]
    for stmt in statements(kernel.body):
        match stmt:
            case For(named) | Let(named) | Allocate(named):
                names.append(named.name)
    return names
