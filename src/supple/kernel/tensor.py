"""Tensors that are defined element by element: the language that operators are written in.

`compute` records a shape, a dtype and a rule from index to value, but does not run the rule. So running an operator's
definition is all that type inference costs, and `build_kernel` later turns the same definition into stages.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from supple import arith
from supple.arith import Dim, Symbol
from supple.errors import SuppleValueError
from supple.kernel.expr import Buffer, Expr, Operand, Reduce, Reduction, Storage
from supple.kernel.loops import Loops
from supple.kernel.scalar import as_expr, indices
from supple.kernel.stmt import Kernel, Stage
from supple.kernel.walk import loads, substitute, unbound_symbols
from supple.nodes import Attrs, lazy, post_order

Relation = Literal["==", "<="]


@dataclass(frozen=True)
class Requirement:
    """A relation between sizes that could not be proved, and so is checked when the program runs."""

    left: Dim
    relation: Relation
    right: Dim
    message: str


def require(left: Dim, relation: Relation, right: Dim, message: str) -> list[Requirement]:
    """Nothing if the relation always holds, an error if it never does, and otherwise the check to make."""
    if (arith.prove_eq if relation == "==" else arith.prove_le)(left, right):
        return []
    if arith.prove_ne(left, right) if relation == "==" else arith.prove_lt(right, left):
        raise SuppleValueError(message)
    return [Requirement(left, relation, right, message)]


@dataclass(frozen=True, eq=False)
class Procedure:
    """Loops that fill several tensors at once, for what no element rule can say (sort, scan, scatter)."""

    inputs: tuple[Tensor, ...]
    write: Callable[[Loops, Sequence[Buffer], Sequence[Buffer]], None]
    results: tuple[tuple[tuple[Dim, ...], str], ...]


@dataclass(frozen=True, eq=False)
class Tensor(Storage):
    """An input if it has no `rule`. Otherwise it is computed by an element rule, or is one result of a procedure."""

    shape: tuple[Dim, ...]
    dtype: str
    rule: Callable[..., Operand] | tuple[Procedure, int] | None = None
    requirements: tuple[Requirement, ...] = ()
    name: str = "t"

    @lazy
    def definition(self) -> tuple[tuple[Symbol, ...], tuple[Dim, ...], Expr]:
        """Its axes, its index in terms of them, and the value there."""
        assert callable(self.rule)
        axes, index = index_space(self.shape, "i")
        value = as_expr(self.rule(*index), self.dtype)
        assert value.dtype == self.dtype, f"the rule of a {self.dtype} tensor gives {value.dtype}"
        return axes, index, value

    @property
    def sources(self) -> list[Tensor]:
        if isinstance(self.rule, tuple):
            return list(self.rule[0].inputs)
        found = loads(self.definition[2]) if self.rule else []
        return [load.buffer for load in found if isinstance(load.buffer, Tensor)]


def index_space(shape: Sequence[Dim], name: str) -> tuple[tuple[Symbol, ...], tuple[Dim, ...]]:
    """An axis for each size but 1, and the index that they make. The names avoid those of the sizes."""
    taken = {symbol.name for symbol in arith.symbols_of(shape)}
    while any(f"{name}{axis}" in taken for axis in range(len(shape))):
        name += "_"
    index = tuple(0 if size == 1 else Symbol(f"{name}{axis}", 0, size) for axis, size in enumerate(shape))
    return tuple(axis for axis in index if isinstance(axis, Symbol)), index


def compute(
    shape: Sequence[Dim],
    rule: Callable[..., Operand],
    dtype: str | None = None,
    requirements: Iterable[Requirement] = (),
    name: str = "t",
) -> Tensor:
    """The tensor whose element at `index` is `rule(*index)`. The rule reads other tensors by indexing them."""
    dtype = dtype or as_expr(rule(*index_space(shape, "i")[1])).dtype
    return Tensor(tuple(shape), dtype, rule, tuple(requirements), name)


def reduce(
    op: Reduction, extents: Sequence[Dim], rule: Callable[..., Expr | tuple[Expr, ...]], name: str = "k"
) -> Expr:
    """Reduces `rule(*index)` over `extents`. A reduction inside another needs a `name` of its own.

    Make it the whole of an element rule: schedules recognise `sum(a * b)` and "softmax_mean" only there.
    """
    axes, index = index_space(extents, name)
    args = rule(*index)
    return Reduce(op, axes, args if isinstance(args, tuple) else (args,))


def procedure(
    inputs: Sequence[Tensor],
    results: Sequence[tuple[Sequence[Dim], str]],
    write: Callable[[Loops, Sequence[Buffer], Sequence[Buffer]], None],
    requirements: Iterable[Requirement] = (),
) -> tuple[Tensor, ...]:
    """Tensors of the given shapes and dtypes, filled by `write(loops, inputs, results)`, which stays in bounds."""
    shared = Procedure(tuple(inputs), write, tuple((tuple(shape), dtype) for shape, dtype in results))
    checks = tuple(requirements)
    return tuple(Tensor(shape, dtype, (shared, at), checks) for at, (shape, dtype) in enumerate(shared.results))


def build_kernel(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[Kernel, list[Requirement]]:
    """The kernel that computes `outputs`, a stage for each tensor on the way, and what it requires of the sizes."""
    # An output needs memory of its own, even if it is an input or another output.
    outputs = [
        compute(out.shape, lambda *index, out=out: out[index], out.dtype) if out in (*inputs, *outputs[:at]) else out
        for at, out in enumerate(outputs)
    ]
    tensors = list(post_order(outputs, lambda tensor: tensor.sources))
    sizes = [size for tensor in (*inputs, *tensors) for size in tensor.shape]
    loops = Loops(symbol.name for symbol in arith.symbols_of(sizes))
    buffers: dict[Storage, Buffer] = {}
    for name, group in (("x", inputs), ("out", outputs)):
        buffers.update({tensor: Buffer(loops.names.fresh(name), tensor.shape, tensor.dtype) for tensor in group})
    params = tuple(buffers.values())

    filled: set[Procedure] = set()
    for tensor in tensors:
        if callable(tensor.rule):
            axes, index, value = tensor.definition
            if tensor not in buffers:
                buffers[tensor] = loops.allocate(tensor.name, tensor.shape, tensor.dtype, "global")
            loops.emit(Stage(buffers[tensor], axes, indices(index), substitute(value, {}, buffers)))
        elif tensor.rule and (shared := tensor.rule[0]) not in filled:
            filled.add(shared)
            used = {
                other.rule[1]: other for other in tensors if isinstance(other.rule, tuple) and other.rule[0] is shared
            }
            results = []
            for at, (shape, dtype) in enumerate(shared.results):
                key = used.get(at) or Tensor(shape, dtype)
                results.append(buffers.get(key) or buffers.setdefault(key, loops.allocate("t", shape, dtype, "global")))
            shared.write(loops, [buffers[source] for source in shared.inputs], results)

    body = loops.finish()
    kernel = Kernel((*params, *unbound_symbols(body, params)), body, Attrs(in_bounds=True), private=True)
    return kernel.noting(methods=loops.methods), list(
        dict.fromkeys(check for tensor in tensors for check in tensor.requirements)
    )
