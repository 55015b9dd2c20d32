"""A block under construction, and what is known in it about sizes.

A size that only the running program knows gets a symbol from a `MatchCast`, so every tensor has a full shape. Known
tensors stay unbound until something needs them as data, which is how shape arithmetic leaves no trace.
"""

from __future__ import annotations

import keyword
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from supple import arith, ops
from supple.arith import Dim, Symbol
from supple.errors import SuppleTypeError, SuppleValueError, UnsupportedError
from supple.frontends.onnx.folding import folded, is_symbolic, known_integers
from supple.ir.builder import Bindings
from supple.ir.expr import Block, Call, Constant, Expr, GetItem, MatchCast, ShapeValue, Tuple, Var
from supple.ir.limits import RANK
from supple.ir.types import PrimType, ShapeType, TensorType, show_shape
from supple.ir.values import cast, dtype_of, number, reshaped, scalar, shape_of, size_of, tensor_type
from supple.ir.walk import operands, with_operands
from supple.kernel.tensor import Relation, require
from supple.nodes import Names, post_order
from supple.ops.calls import call_check
from supple.ops.validate import INTEGER

Integers = Expr | Sequence[int] | int  # an operand, or the attribute that earlier opsets have in its place
Pattern = Sequence[Dim | None]  # a shape, with None for each size that is still to be named

_LONGEST_NAME = 48


def identifier(text: object, default: str) -> str:
    """A plain ASCII name for a name from a model, which may hold anything."""
    name = "_".join(re.findall("[A-Za-z0-9]+", str(text)))[-_LONGEST_NAME:].lstrip("_")
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"{default}_{name}".rstrip("_")


def _never_stretches(size: Dim, other: Dim) -> bool:
    """Whether `size` is 1 only if `other` is too."""
    if isinstance(size, Symbol) and arith.substitute(other, {size: 1}) == 1:
        return True
    return arith.prove_ne(size, 1)


@dataclass
class Scope:
    """`entropy` differs from call to call, and `iterations` are the counters of the loops around this block."""

    names: Names = field(default_factory=Names)
    bindings: Bindings = field(default_factory=Bindings)
    visible: set[Symbol] = field(default_factory=set)
    entropy: Var = field(default_factory=lambda: Var("entropy", PrimType("int64")))
    iterations: tuple[Expr, ...] = ()
    _folded: dict[Expr, Expr] = field(default_factory=dict)
    _read: dict[tuple[Expr, bool], tuple[Dim, ...]] = field(default_factory=dict)
    _named: dict[Dim, Symbol] = field(default_factory=dict)
    _broadcasts: dict[frozenset[Dim], Dim] = field(default_factory=dict)
    _definitions: dict[Expr, Expr] = field(default_factory=dict)
    _decisions: dict[Expr | Dim, bool] = field(default_factory=dict)

    def nested(self) -> Scope:
        """The scope of a branch or a closure. What it learns stays inside it."""
        return replace(
            self,
            bindings=Bindings(location=self.bindings.location),
            visible=set(self.visible),
            _folded={},
            _read=dict(self._read),
            _named=dict(self._named),
            _broadcasts=dict(self._broadcasts),
            _decisions=dict(self._decisions),
        )

    def fold(self, value: Expr) -> Expr:
        """`value`, with each part that can be evaluated now replaced by its result."""
        new = self._folded
        for node in post_order([value], lambda node: () if node in new else operands(node)):
            if node not in new:
                flat = with_operands(node, tuple(new[operand] for operand in operands(node)))
                if isinstance(flat, GetItem) and isinstance(flat.source, Tuple):
                    flat = flat.source.fields[flat.index]
                elif isinstance(flat, Call) and not is_symbolic(flat):
                    flat = folded(flat)
                new[node] = new[flat] = flat
        return new[value]

    def bind(self, value: Expr) -> Expr:
        """An atom or a known tensor for `value`, or a tuple of those."""
        value = self.fold(value)
        if isinstance(value, Tuple):
            return Tuple(tuple(map(self.bind, value.fields)))
        atom = value if is_symbolic(value) else self.bindings.atom(value)
        if isinstance(value, Call) and value.op in (ops.equal, ops.full, ops.reshape):
            self._definitions[atom] = value
        return atom

    def finish(self, result: Expr) -> Block:
        atom = self.bindings.atom(self.fold(result))
        return Block(tuple(self.bindings.items), atom)

    def symbol(self, hint: str = "size", signed: bool = False) -> Symbol:
        """A new symbol, which the caller binds."""
        self.visible.add(symbol := Symbol(self.names.fresh(hint), None if signed else 0))
        return symbol

    def named(self, size: Dim) -> Dim:
        """A size that is not negative, as a constant or a lone symbol, which keeps later shapes simple."""
        if isinstance(size, int | Symbol):
            return size
        if size not in self._named:  # so that equal layers have equal kernels
            self._named[size] = self.symbol()
            self.bindings.emit(MatchCast(ShapeValue((size,)), ShapeType((self._named[size],))))
        return self._named[size]

    def sized(self, x: Expr, pattern: Pattern) -> Expr:
        """`x`, which has a shape that fits `pattern`, with a type that says so."""
        shape = tuple(self.symbol() if size is None else size for size in pattern)
        type_ = tensor_type(x)
        return x if type_.shape == shape else self.bindings.emit(MatchCast(self.fold(x), replace(type_, shape=shape)))

    def check(self, left: Dim, relation: Relation, right: Dim, message: str) -> None:
        for requirement in require(left, relation, right, message):
            self.bindings.emit(call_check(requirement))

    def assume(self, condition: Expr, message: str) -> None:
        """Raises a ValueError, now or when the program runs, unless all of a bool tensor holds."""
        self.check(1, "<=", self.size(cast(ops.all(condition), "int64")), message)

    def integers(self, x: Integers, signed: bool = True) -> tuple[Dim, ...]:
        """The elements of a small tensor. Those that are not known get symbols."""
        if not isinstance(x, Expr):
            return (x,) if isinstance(x, int) else tuple(x)
        x = self.fold(x)
        if (known := known_integers(x)) is not None:
            return known
        INTEGER.check(dtype_of(x), "sizes and positions")
        count = size_of(x)
        if not isinstance(count, int) or count > 2 * RANK:
            raise UnsupportedError(f"a list of sizes or axes must have a short, fixed length, not {count}")
        if (x, signed) not in self._read:
            self._read[x, signed] = symbols = tuple(self.symbol("size", signed) for _ in range(count))
            vector = ops.tensor_to_shape(reshaped(cast(x, "int64"), (count,)))
            self.bindings.emit(MatchCast(vector, ShapeType(symbols)))
        return self._read[x, signed]

    def sizes(self, x: Integers) -> tuple[Dim, ...]:
        sizes = self.integers(x, signed=False)
        for size in sizes:
            self.check(0, "<=", size, f"a size is negative: {show_shape(sizes)}")
        return sizes

    def integer(self, x: Expr | int) -> Dim:
        return self.integers(scalar(x) if isinstance(x, Expr) else x)[0]

    def size(self, x: Expr | int) -> Dim:
        return self.sizes(scalar(x) if isinstance(x, Expr) else x)[0]

    def number(self, x: Expr) -> Expr | int | float | bool:
        """A tensor of one element, as a Python number if it is a constant."""
        x = self.fold(scalar(x))
        return x.data.item() if isinstance(x, Constant) else x

    def filling(self, x: Expr) -> float | None:
        """The number that is all of a tensor's elements, if it was made so."""
        value = self._definitions.get(x, x)
        return number(value.args[0]) if isinstance(value, Call) and value.op is ops.full else None

    def unreshaped(self, x: Expr) -> Expr:
        """The tensor that has the elements of `x` in their order, before any reshapes."""
        while isinstance(value := self._definitions.get(x), Call) and value.op is ops.reshape:
            x = value.args[0]
        return x

    def _broadcast_size(self, sizes: Sequence[Dim]) -> Dim:
        """What sizes broadcast to. Each different symbolic one may turn out to be 1."""
        parts = {size: parts for parts, size in self._broadcasts.items()}
        distinct = sorted(dict.fromkeys(size for size in sizes if size != 1), key=lambda x: not isinstance(x, int))
        for size in distinct:
            if all(other == size or _never_stretches(size, other) for other in distinct):
                return size
        if not distinct:
            return 1
        every = frozenset[Dim]().union(*(parts.get(size, {size}) for size in distinct))
        if every not in self._broadcasts:
            result = distinct[0]
            for size in distinct[1:]:  # the larger, except that 1 stretches to 0 as well
                result = self.named(arith.maximum(result, size) * arith.minimum(arith.minimum(result, size), 1))
            self._broadcasts[every] = result
        return self._broadcasts[every]

    def broadcast_shape(self, *shapes: Sequence[Dim]) -> tuple[Dim, ...]:
        axes = range(-max(map(len, shapes)), 0)
        return tuple(self._broadcast_size([shape[at] for shape in shapes if len(shape) >= -at]) for at in axes)

    def broadcast(self, *tensors: Expr) -> list[Expr]:
        """Tensors that broadcast by ONNX's rule, in a form that does so by Supple's."""
        shape = self.broadcast_shape(*map(shape_of, tensors))
        return [stretched(x, shape) for x in tensors]

    def _test(self, condition: Expr) -> Expr | Dim:
        """What a condition asks. For an equality of sizes, which a graph may spell often, it is their difference."""
        value = self._definitions.get(condition, condition)
        if isinstance(value, Call) and value.op is ops.equal:
            match [known_integers(x) if isinstance(x.type, TensorType) else None for x in value.args]:
                case [(left,), (right,)]:
                    return left - right
        return condition

    def decided(self, condition: Expr) -> bool | None:
        """The value of a tensor of one bool, if it is a constant or the way here has settled it."""
        truth = self.fold(scalar(condition))
        if dtype_of(truth) != "bool":
            raise SuppleTypeError(f"a condition must be bool, not {dtype_of(truth)}")
        return bool(truth.data) if isinstance(truth, Constant) else self._decisions.get(self._test(condition))

    def given(self, condition: Expr, holds: bool) -> Scope:
        """The scope of one side of a branch."""
        inner = self.nested()
        inner._decisions[self._test(condition)] = holds
        return inner

    def absorb(self, inner: Scope) -> None:
        """Takes over a nested scope that turns out to run always."""
        self.bindings.items += inner.bindings.items
        self.visible |= inner.visible
        self._read |= inner._read
        self._named |= inner._named
        self._broadcasts |= inner._broadcasts
        self._decisions |= inner._decisions

    def agreed(self, first: Pattern, second: Pattern) -> Pattern:
        """The sizes that two shapes share, and that mean something here."""
        return [
            a if a is not None and a == b and arith.symbols(a) <= self.visible else None
            for a, b in zip(first, second, strict=True)
        ]


def stretched(x: Expr, target: Sequence[Dim]) -> Expr:
    """`x`, with each symbolic size stretched to the one that it meets at the end of `target`."""
    shape = shape_of(x)
    if len(shape) > len(target):
        raise SuppleValueError(f"{show_shape(shape)} does not broadcast to {show_shape(target)}")
    pairs = zip(shape, target[len(target) - len(shape) :], strict=True)
    sizes = tuple(size if isinstance(size, int) else wanted for size, wanted in pairs)
    return x if sizes == shape else ops.stretch(x, sizes)
