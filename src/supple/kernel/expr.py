"""Scalar expressions. Nodes are interned, so a value that is written twice is computed once.

Build them with the functions of `kernel.scalar` or with Python's signs, which check dtypes and simplify. `==` stays
structural: the comparison is `scalar.apply("eq", a, b)`.

Values have one lane, and loads no mask, in every kernel of a module. `kernel.vectorize` introduces both on the way to
machine code; an operation on values of one and of many lanes then repeats the single one.
"""

from __future__ import annotations

from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, TypeAlias

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.nodes import Interned, lazy, post_order

Scope: TypeAlias = Literal["global", "thread", "local", "shared"]
ErrorKind: TypeAlias = Literal["ValueError", "IndexError", "ZeroDivisionError"]
_Description: TypeAlias = "tuple[str, tuple[Expr, ...], int]"
OPERANDS = attrgetter("operands")
_LANES = attrgetter("lanes")
_RESULT_DTYPES = {**dict.fromkeys(("eq", "ne", "lt", "le"), "bool"), "word2": "int32", "word4": "int32"}


class Storage:
    """What a `Load` reads: a buffer, or a tensor of an operator's definition that is not yet given one."""

    name: str
    shape: tuple[Dim, ...]
    dtype: str

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return arith.product(self.shape)

    def __getitem__(self, index: Operand | tuple[Operand, ...]) -> Load:
        return Load(self, scalar.indices(index))


@dataclass(frozen=True, eq=False)
class Buffer(Storage, Interned):
    """Dense row-major memory. Names are unique within a kernel.

    All threads see a "global" buffer. Each has its own "thread" buffer, in scratch memory, and its own "local" buffer,
    which is small, of constant size, and lives in registers where its indices are constants. On a GPU, the threads
    of one block have a "shared" buffer in common, which is of constant size too.
    """

    name: str
    shape: tuple[Dim, ...]
    dtype: str
    scope: Scope = "global"


class Expr(Interned):
    """A value of one dtype."""

    dtype: str
    operands: tuple[Expr, ...]
    lanes: int

    def _describe(self) -> _Description:
        """Its dtype, its operands and its lanes."""
        raise NotImplementedError

    @lazy
    def below(self) -> tuple[Expr, ...]:
        """Each node that it is made of once, operands first. Most values are searched many times."""
        return tuple(post_order(self.operands, OPERANDS)) if self.operands else ()

    @lazy
    def symbols(self) -> frozenset[Symbol]:
        """Those that it depends on, the axes of its reductions among them."""
        indices = (node.value for node in (*self.below, self) if isinstance(node, Index))
        return frozenset().union(*map(arith.symbols, indices))

    def __post_init__(self) -> None:
        own = self.__dict__
        own["dtype"], own["operands"], own["lanes"] = self._describe()

    def __add__(self, other: Operand) -> Expr:
        return scalar.apply("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return scalar.apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return scalar.apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return scalar.apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return scalar.apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return scalar.apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return scalar.apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return scalar.apply("div", other, self)

    def __and__(self, other: Operand) -> Expr:
        return scalar.apply("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return scalar.apply("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return scalar.apply("xor", self, other)

    def __lshift__(self, other: Operand) -> Expr:
        return scalar.apply("shift_left", self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return scalar.apply("shift_right", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return scalar.apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return scalar.apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return scalar.apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return scalar.apply("le", other, self)

    def __neg__(self) -> Expr:
        return scalar.apply("neg", self)

    def __invert__(self) -> Expr:
        return scalar.apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value until the kernel runs; use `select`")


Operand: TypeAlias = Expr | Dim | float | bool


def _widest(operands: tuple[Expr, ...]) -> int:
    return max(map(_LANES, operands), default=1)


@dataclass(frozen=True, eq=False)
class Const(Expr):
    """A number that its dtype holds exactly. An int64 constant is an `Index` instead."""

    value: int | float | bool
    type: str

    @staticmethod
    def _identity(fields: tuple[Any, ...]) -> tuple[Any, ...]:
        return repr(fields[0]), fields[1]  # 0.0 is not -0.0, and NaN is NaN

    def _describe(self) -> _Description:
        return self.type, (), 1


@dataclass(frozen=True, eq=False)
class Index(Expr):
    """A symbolic integer as an int64 value."""

    value: Dim

    def _describe(self) -> _Description:
        return "int64", (), 1


@dataclass(frozen=True, eq=False)
class Var(Expr):
    """A scalar parameter, or the value that a `Let` named."""

    name: str
    type: str
    width: int = 1

    def _describe(self) -> _Description:
        return self.type, (), self.width


@dataclass(frozen=True, eq=False)
class Lane(Expr):
    """A constant int64 vector."""

    values: tuple[int, ...]

    def _describe(self) -> _Description:
        return "int64", (), len(self.values)


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """An element. There is an int64 index for each axis, or a single one, which is the offset from the start.

    `width` consecutive elements are read from a one-lane offset. Lanes where `mask` is false read nothing and give 0.
    """

    buffer: Storage
    indices: tuple[Expr, ...]
    width: int = 1
    mask: Expr | None = None

    def _describe(self) -> _Description:
        operands = self.indices if self.mask is None else (*self.indices, self.mask)
        return self.buffer.dtype, operands, max(self.width, _widest(operands))


@dataclass(frozen=True, eq=False)
class Cast(Expr):
    """A conversion by value, as PyTorch does it; or, if `bitwise`, the same bits read as a dtype of the same size.

    On the way to machine code, the bits of several lanes may be read as one.
    """

    value: Expr
    type: str
    bitwise: bool = False

    def _describe(self) -> _Description:
        value = self.value
        lanes = value.lanes * dtypes.BITS[value.dtype] // dtypes.BITS[self.type] if self.bitwise else value.lanes
        return self.type, (value,), lanes


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """One of `scalar.OPERATIONS`."""

    op: str
    args: tuple[Expr, ...]

    def _describe(self) -> _Description:
        return _RESULT_DTYPES.get(self.op) or self.args[-1].dtype, self.args, _widest(self.args)


@dataclass(frozen=True, eq=False)
class Checked(Expr):
    """`value`, once `condition` has been seen to hold. Otherwise the call ends with `error`.

    Each `{}` in `message` stands for one of at most two int64 `details`.
    """

    value: Expr
    condition: Expr
    error: ErrorKind
    message: str
    details: tuple[Expr, ...] = ()

    def _describe(self) -> _Description:
        operands = (self.condition, *self.details, self.value)
        return self.value.dtype, operands, _widest(operands)


Reduction: TypeAlias = Literal["sum", "prod", "max", "min", "argmax", "argmin", "softmax_mean"]


@dataclass(frozen=True, eq=False)
class Reduce(Expr):
    """A reduction over `axes`. It occurs only in a `Stage`.

    "max" and "min" propagate NaN. "argmax" and "argmin" give the row-major position of the first extreme, where NaN
    counts as the extreme. "softmax_mean" takes a logit and a value, and weighs the values by the softmax of the logits:
    attention is this one reduction. Where every logit is -inf it gives 0, or its third value, which is 0 or NaN.
    """

    op: Reduction
    axes: tuple[Symbol, ...]
    args: tuple[Expr, ...]

    def _describe(self) -> _Description:
        return "int64" if self.op in ("argmax", "argmin") else self.args[-1].dtype, self.args, _widest(self.args)

    @property
    def identity(self) -> Expr:
        """The value that the accumulator starts from."""
        dtype = self.args[0].dtype
        lowest, highest = dtypes.limits(dtype)
        return scalar.const({"sum": 0, "prod": 1, "min": highest, "argmin": highest}.get(self.op, lowest), dtype)


# The signs above build through the simplifying constructors, which are made of the nodes above.
from supple.kernel import scalar  # noqa: E402
