"""What a kernel needs in order to run: roughly how many cycles, and exactly how much scratch memory."""

from __future__ import annotations

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.errors import UnsupportedError
from supple.kernel.axes import split_axes
from supple.kernel.expr import Apply, Buffer, Cast, Checked, Expr, Index, Load, Reduce, Storage
from supple.kernel.operands import dot_operands
from supple.kernel.scalar import UNARY_MATH
from supple.kernel.stmt import Allocate, Body, For, If, Kernel, Let, Stage, While
from supple.kernel.walk import expressions, native_params, reductions, statements, subexpressions

_COSTLY = frozenset((*UNARY_MATH, "pow", "atan2", "sqrt", "div", "floordiv", "floormod", "truncdiv", "truncmod"))
PADDING = 256  # bytes after a thread's own buffer, which lets whole vectors be read and written at its end

_STACK_BYTES = 16 << 10
_CHEAP_OPERATIONS = 10
_UNKNOWN_TRIPS = 16
_PER_CYCLE = 32  # operations on single lanes that a vector loop retires in a cycle; a scalar loop retires an eighth


def work(kernel: Kernel) -> Dim:
    return cycles(kernel.body)


def cycles(body: Body) -> Dim:
    """An estimate for one core, in terms of the symbols that are bound outside `body`."""
    return _operations(body, 8) // _PER_CYCLE


def _operations(body: Body, weight: int) -> Dim:
    total: Dim = 0
    for stmt in reversed(body):
        own = _value_operations(*expressions(stmt)) * weight
        match stmt:
            case For(index, inner, kind):
                own = _repeated(_operations(inner, 1 if kind == "vectorized" else weight), (index,))
            case Stage(_, axes):
                own = _repeated(own, axes)
            case While(_, inner):
                own = _operations(inner, weight) * _UNKNOWN_TRIPS
            case If(_, then, otherwise):
                own = _operations(then, weight) or _operations(otherwise, weight)
            case Let(Symbol() as name, Index(value)):
                total = arith.substitute(total, {name: value})
            case Let(Symbol() as name, _):
                # Of the two ends of a range that depends on data, the one that adds work counts.
                total = arith.substitute(
                    total, {name: 0 if arith.prove_le(arith.linear_in(total, name)[0], 0) else _UNKNOWN_TRIPS}
                )
        total += own
    return total


def _repeated(each: Dim, axes: tuple[Symbol, ...]) -> Dim:
    """The cost of a nest, where every step is taken to cost as much as the first."""
    for axis in reversed(axes):
        each = arith.substitute(each, {axis: axis.start or 0}) * axis.extent
    return each


def _value_operations(*values: Expr) -> Dim:
    total: Dim = 0
    for node in subexpressions(*values):
        match node:
            case Apply(op):
                total += 16 if op in _COSTLY else 1
            case Load(Buffer(scope="global")):
                total += 2
            case Reduce(_, axes):
                total = _repeated(total + 1, axes)
    return total


def is_cheap(value: Expr) -> bool:
    """Whether computing `value` again costs about as little as reading it."""
    nodes = list(subexpressions(value))
    if any(isinstance(x, Reduce | Checked) or (isinstance(x, Apply) and x.op in _COSTLY) for x in nodes):
        return False
    return sum(isinstance(x, Apply | Cast) for x in nodes) <= _CHEAP_OPERATIONS


def on_stack(buffer: Buffer) -> bool:
    size = buffer.size
    return buffer.scope == "local" and isinstance(size, int) and size * dtypes.itemsize(buffer.dtype) <= _STACK_BYTES


def scratch_layout(kernel: Kernel) -> tuple[dict[Buffer, Dim], dict[Buffer, Dim], tuple[Dim, Dim]]:
    """The byte offsets of buffers in each thread's scratch memory and in the team's, and the sizes of the two."""
    shared = {stmt.buffer for stmt in kernel.body if isinstance(stmt, Allocate) and stmt.buffer.scope == "global"}
    allocated = dict.fromkeys(stmt.buffer for stmt in statements(kernel.body) if isinstance(stmt, Allocate))
    params = native_params(kernel) if allocated else []
    offsets: tuple[dict[Buffer, Dim], dict[Buffer, Dim]] = {}, {}
    ends: list[Dim] = [0, 0]
    for buffer in allocated:
        if any(symbol not in params for symbol in arith.symbols(buffer.size)):
            raise UnsupportedError(f"the size of the buffer {buffer.name!r} must be known when its kernel starts")
        if not on_stack(buffer) and buffer.scope != "shared":
            side = buffer in shared
            offsets[side][buffer] = ends[side]
            ends[side] += arith.round_up(arith.maximum(buffer.size, 0) * dtypes.itemsize(buffer.dtype), 64) + PADDING
    return *offsets, (ends[0], ends[1])


def scratch_bytes(kernel: Kernel) -> tuple[Dim, Dim]:
    """The scratch memory of each thread, and that of the team."""
    return scratch_layout(kernel)[2]


def demands(kernel: Kernel) -> tuple[Dim, Dim]:
    """The operations of a kernel's stages on floats and in products, and the bytes that they must move to or from its
    parameters.

    A value counts once for each point of the axes that it depends on, and a math function as one operation.
    """
    operations: Dim = 0
    touched: dict[Storage, Dim] = {}
    for stage in (split_axes(stmt) for stmt in kernel.body if isinstance(stmt, Stage)):
        touched[stage.buffer] = stage.buffer.size
        axes: dict[Expr, frozenset[Symbol]] = {}
        summed = {x for node in reductions(stage.value) if dot_operands(node) for x in (node, *node.args)}
        for node in subexpressions(stage.value):
            own = arith.symbols(node.value) if isinstance(node, Index) else frozenset()
            inner = own.union(*(axes[operand] for operand in node.operands))
            axes[node] = inner.difference(node.axes) if isinstance(node, Reduce) else inner
            points = arith.product(axis.extent for axis in arith.symbols_of(inner) if axis.stop is not None)
            if isinstance(node, Apply | Reduce) and (dtypes.is_float(node.dtype) or node in summed):
                operations += points * len(node.args if isinstance(node, Reduce) else [node])
            elif isinstance(node, Load):
                touched[node.buffer] = arith.minimum(node.buffer.size, touched.get(node.buffer, 0) + points)
    return operations, arith.total(touched.get(x, 0) * dtypes.itemsize(x.dtype) for x in kernel.buffers)
