"""The registry of converters, which turn ATen calls into Supple's operators. Importing `aten` fills it.

    @converts(aten.add)                      # a packet stands for each of its overloads that the signature fits
    def add(call: Context, x: Expr, y: Operand, alpha: Scalar = 1) -> Expr: ...

    define(aten.relu.default, lambda call, x: ops.relu(x))

**Arguments.** After the context come the schema's arguments, with defaults filled in: positional ones by position,
keyword-only ones by name. Those that say nothing about values (`IGNORED`) are left out. A tensor is a graph value of
known shape and dtype, a list is a list, a dtype is its name, and a SymInt is a `Dim`. A Python number may stand where
the schema says Tensor. A float or bool that is known only at run time is a 0-d tensor, and reaches only parameters
of the schema's types Tensor and Scalar. Axes may be negative.

**Results.** A converter returns an expression, which may be nested, or a sequence of them, or a `Dim`. The importer
binds it, casts each tensor to the dtype that PyTorch gives, and checks its shape. None stands for a result that is
not computed; the call is declined if the graph uses it.

**What a converter never sees:** a call that mutates or has `out=`, strides, aliasing, and devices. Views are values.

**Declining.** Raising `Declined` passes the call to the next converter (those of the overload go before those of its
packet), then to the decompositions. If nothing takes it, it is unsupported, and the reason is shown to the user.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias, TypeVar

from torch._ops import OpOverload, OpOverloadPacket
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from supple import dtypes
from supple.arith import Dim, Symbol
from supple.ir.expr import OPERATORS, Expr, MatchCast
from supple.ir.types import ShapeType, TensorType
from supple.ir.values import cast

Scalar: TypeAlias = Dim | float | bool
Operand: TypeAlias = Expr | Scalar
Result: TypeAlias = Expr | Dim | Sequence[Expr | Dim | None] | None
Converter: TypeAlias = Callable[..., Result]
Operator: TypeAlias = "OpOverload[..., Any] | OpOverloadPacket[..., Any]"
AnyConverter = TypeVar("AnyConverter", bound=Converter)

IGNORED = frozenset({"layout", "device", "pin_memory", "memory_format", "non_blocking"})

_CONVERTERS: dict[Operator | str, list[tuple[Converter, inspect.Signature]]] = {}


class Declined(Exception):
    """A converter does not handle this case. The message is a phrase that names it: "antialiasing"."""


@dataclass(frozen=True)
class Context:
    """What a converter knows of the call, beyond its arguments."""

    op: OpOverload[..., Any]
    results: tuple[TensorType | None, ...]
    """PyTorch's type for each result, None if it is no tensor. A shape that depends on data is None."""
    used: tuple[bool, ...]
    """Whether the graph reads each result."""
    examples: tuple[Any, ...]
    """The positional arguments as PyTorch traced them."""
    emit: Callable[..., Expr]
    """Binds a value now, to a new variable or the given one. Checks and closures need this."""
    new_size: Callable[[], Symbol]
    is_constant: Callable[[Expr], bool]
    """Whether a value follows from constants alone."""

    @property
    def dtype(self) -> str:
        """The dtype of the first result."""
        assert self.results[0] is not None and self.results[0].dtype is not None
        return self.results[0].dtype

    @property
    def shape(self) -> tuple[Dim, ...]:
        """The shape of the first result."""
        assert self.results[0] is not None and self.results[0].shape is not None
        return self.results[0].shape

    def common_dtype(self, *positions: int) -> str:
        """PyTorch's promotion of the arguments at these positions: the dtype in which a comparison is made."""
        operands = (self.examples[position] for position in positions)
        _, dtype = elementwise_dtypes(*operands, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)
        return dtypes.canonical(dtype)

    def promote(self, *operands: Any, dtype: str | None = None) -> list[Any]:
        """The operands, with each tensor cast to `dtype`, by default the result's. Numbers and None stay."""
        return [cast(x, dtype or self.dtype) if isinstance(x, Expr) else x for x in operands]

    def bind_size(self, count: Expr) -> Symbol:
        """A size that depends on data: the value of `count`, an int64 tensor of one element."""
        size = self.new_size()
        self.emit(MatchCast(OPERATORS["tensor_to_shape"](OPERATORS["reshape"](count, (1,))), ShapeType((size,))))
        return size


def converts(*operators: Operator | str) -> Callable[[AnyConverter], AnyConverter]:
    """Registers the decorated function as a converter of these overloads or packets.

    A name such as "library::operator" stands for an overload that may be defined later, or never.
    """

    def register(converter: AnyConverter) -> AnyConverter:
        for operator in operators:
            _CONVERTERS.setdefault(operator, []).append((converter, inspect.signature(converter)))
        converters_of.cache_clear()
        return converter

    return register


def define(operators: Operator | Sequence[Operator], converter: Converter) -> None:
    """The one-line form of `converts`."""
    converts(*(operators if isinstance(operators, Sequence) else [operators]))(converter)


@cache
def converters_of(op: OpOverload[..., Any]) -> tuple[Converter, ...]:
    """The converters that may take a call of `op`, in the order in which they are tried."""
    return tuple(_fitting(op))


def _fitting(op: OpOverload[..., Any]) -> Iterator[Converter]:
    if op._schema.is_mutable:
        return
    parameters = [argument for argument in op._schema.arguments if argument.name not in IGNORED]
    positional = [argument.name for argument in parameters if not argument.kwarg_only]
    keywords = {argument.name: None for argument in parameters if argument.kwarg_only}
    yield from (converter for key in (op, op._name) for converter, _ in _CONVERTERS.get(key, ()))
    for converter, signature in _CONVERTERS.get(op.overloadpacket, ()):
        try:
            signature.bind(None, *positional, **keywords)
        except TypeError:
            continue
        yield converter
