"""`@composite` makes an operator of a function over graph values, which a pass later puts in place of each call.

It needs no type rule, kernel or gradient. Its first parameter is a `Place`, through which the shape of a result may
depend on data. Its operands are annotated with `Expr`, and each tensor among them has a name for every size.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from supple import ops
from supple.arith import Dim, Symbol
from supple.errors import SuppleValueError
from supple.ir.builder import Bindings
from supple.ir.expr import Expr, MatchCast, NoneValue, PrimValue, Var, as_expr
from supple.ir.op import Op
from supple.ir.types import ObjectType, ShapeType, TensorType, Type, forget_symbols
from supple.ir.values import cast, reshaped, size_of
from supple.kernel.tensor import Relation, require
from supple.ops.calls import call_check
from supple.ops.define import annotated


class Place(Protocol):
    """The block that is being written."""

    def bind(self, value: Expr) -> Expr: ...

    def size(self, x: Expr) -> Dim:
        """A name for the value of a tensor of one integer, which is not negative."""

    def integers(self, x: Expr) -> tuple[Dim, ...]:
        """Names for the elements of a short tensor of integers."""

    def check(self, left: Dim, relation: Relation, right: Dim, message: str) -> None: ...


@dataclass(frozen=True)
class Expansion:
    bindings: Bindings
    new_name: Callable[[], str]

    def bind(self, value: Expr) -> Expr:
        return self.bindings.atom(value)

    def size(self, x: Expr) -> Dim:
        return self.integers(x, 0)[0]

    def integers(self, x: Expr, lowest: int | None = None) -> tuple[Dim, ...]:
        if not isinstance(count := size_of(x), int):
            raise SuppleValueError(f"a list of positions must have a fixed length, not {count}")
        symbols = tuple(Symbol(self.new_name(), lowest) for _ in range(count))
        self.bindings.emit(MatchCast(ops.tensor_to_shape(reshaped(cast(x, "int64"), (count,))), ShapeType(symbols)))
        return symbols

    def check(self, left: Dim, relation: Relation, right: Dim, message: str) -> None:
        for requirement in require(left, relation, right, message):
            self.bindings.emit(call_check(requirement))

    def of(self, op: Op, arguments: Mapping[str, Any]) -> Expr:
        """What a call of a composite operator stands for."""
        assert op.expand is not None
        given = {name: None if isinstance(value, NoneValue) else value for name, value in arguments.items()}
        return as_expr(op.expand(self, **given))


def composite(namespace: str = "") -> Callable[[Callable[..., Any]], Op]:
    """Registers a function as `R.<namespace>.<name>`."""

    def register(expand: Callable[..., Any]) -> Op:
        whole = inspect.signature(expand)
        signature = whole.replace(parameters=list(whole.parameters.values())[1:])

        def infer(arguments: Mapping[str, Any]) -> Type:
            types = {name: x.type for name in op.operands if isinstance((x := arguments[name]).type, TensorType)}
            if any(type_.ndim is None or type_.dtype is None for type_ in types.values()):
                return TensorType() if signature.return_annotation == "Expr" else ObjectType()
            unknown = (f"#{number}" for number in itertools.count())
            sized = {
                name: Var(name, replace(type_, shape=tuple(Symbol(next(unknown)) for _ in range(type_.ndim or 0))))
                for name, type_ in types.items()
                if type_.shape is None
            }
            result = Expansion(Bindings(), unknown.__next__).of(op, {**arguments, **sized})
            return forget_symbols(result.type, lambda symbol: symbol.name[0] != "#")

        name = f"{namespace}.{expand.__name__}".lstrip(".")
        op = Op(name, signature, annotated(signature, "Expr"), infer, expand=expand)
        return op

    return register


def as_tensor(value: Expr, dtype: str) -> Expr:
    """An operand that may be a number or a tensor, as a tensor of `dtype`."""
    return ops.full((), value, dtype) if isinstance(value, PrimValue) else cast(value, dtype)
