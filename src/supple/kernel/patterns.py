"""Recognises the stages that deserve an algorithm of their own, by their form alone."""

from __future__ import annotations

from dataclasses import dataclass

from supple import dtypes
from supple.arith import Symbol
from supple.kernel.expr import Expr, Load, Reduce
from supple.kernel.operands import Operand, dot_operands
from supple.kernel.stmt import Stage
from supple.kernel.walk import reductions, symbols_in


@dataclass(frozen=True)
class Declined:
    """Why something that looks like the case for a fast algorithm does not get it. Users read the `reason`."""

    reason: str


@dataclass(frozen=True)
class Contraction:
    """A stage that is some function of `sum(left * right)`, where at least one operand is used more than once.

    `rows` are the axes that `right` ignores, `columns` those that only `left` ignores, and `batch` the rest.
    Matrix products, `einsum` and convolutions all have this form.
    """

    product: Reduce
    left: Operand
    right: Operand
    batch: tuple[Symbol, ...]
    rows: tuple[Symbol, ...]
    columns: tuple[Symbol, ...]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.left, self.right

    @staticmethod
    def match(stage: Stage, swapped: bool = False) -> Contraction | None:
        """With `swapped` the operands change sides."""
        found = reductions(stage.value)
        operands = dot_operands(found[0]) if len(found) == 1 else None
        if operands is None or dtypes.is_half(found[0].dtype):
            return None
        left, right = operands[::-1] if swapped else operands
        batch = tuple(axis for axis in stage.axes if axis in left.symbols and axis in right.symbols)
        rows = tuple(axis for axis in stage.axes if axis not in right.symbols)
        columns = tuple(axis for axis in stage.axes if axis in right.symbols and axis not in left.symbols)
        return Contraction(found[0], left, right, batch, rows, columns) if rows or columns else None


@dataclass(frozen=True)
class Attention:
    """A stage that is some function of the mean of `value`, weighed by the softmax of some function of `query . key`.

    `queries` are the axes that only the logits depend on, and `features` those that they ignore.
    """

    mean: Reduce
    dot: Reduce
    query: Operand
    key: Operand
    value: Operand
    batch: tuple[Symbol, ...]
    queries: tuple[Symbol, ...]
    features: tuple[Symbol, ...]

    @property
    def logit(self) -> Expr:
        return self.mean.args[0]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.query, self.key, self.value

    @staticmethod
    def match(stage: Stage) -> Attention | None:
        match reductions(stage.value):
            case [Reduce("sum", (_,)) as dot, Reduce("softmax_mean", (position,), (logit, weighed, *_)) as mean]:
                operands, value = dot_operands(dot), Operand.match(weighed)
            case _:
                return None
        if operands is None or value is None or dtypes.is_half(mean.dtype) or dot.dtype != mean.dtype:
            return None
        query, key = operands if position in operands[1].symbols else operands[::-1]
        if position in query.symbols:
            return None
        in_logit, shared = symbols_in(logit), key.symbols | value.symbols
        features = tuple(axis for axis in stage.axes if axis not in in_logit)
        queries = tuple(axis for axis in stage.axes if axis in in_logit and axis not in shared)
        batch = tuple(axis for axis in stage.axes if axis not in features + queries)
        return Attention(mean, dot, query, key, value, batch, queries, features)


def heavy_form(stage: Stage) -> Contraction | Attention | None:
    """The form of a stage whose schedule takes the whole kernel."""
    return Contraction.match(stage) or Attention.match(stage)


def is_heavy(stage: Stage) -> bool:
    return heavy_form(stage) is not None


def shared_prefix(producer: Stage, consumer: Stage, accesses: list[Load]) -> int:
    """For how many leading axes each row of `consumer` reads only the same row of `producer`."""
    count = 0
    for axis, (size, own) in enumerate(zip(producer.buffer.shape, consumer.buffer.shape, strict=False)):
        in_step = (len(x.indices) == x.buffer.ndim and x.indices[axis] == consumer.indices[axis] for x in accesses)
        if size != own or not all(in_step):
            break
        count += 1
    return count
