"""Element rules, for `emit_te` and `trace`: `te.compute((n,), lambda i: te.sum((m,), lambda k: x[i, k]))`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from supple.arith import Dim
from supple.conditions import TRACER
from supple.errors import SuppleTypeError, SuppleValueError
from supple.kernel import tensor
from supple.kernel.expr import Expr, Reduction
from supple.kernel.proxies import ScalarProxy, TensorProxy, unwrap
from supple.kernel.scalar import as_expr
from supple.kernel.walk import loads, reductions

__all__ = ["compute", "max", "min", "sum"]

Sizes = Dim | ScalarProxy | Sequence[Dim | ScalarProxy]
Rule = Callable[..., ScalarProxy | Dim | float]


def compute(shape: Sizes, rule: Rule, name: str = "t") -> Any:
    """The tensor whose element at `index` is `rule(*index)`. `T`'s scalar functions work in a rule.

    In a function that is being traced, the rule indexes graph values, and the result is one too.
    """
    result = tensor.compute(_sizes(shape, rule), partial(_element, rule), name=name)
    # A lone index would otherwise be read as a row-major offset.
    for load in loads(result.definition[2]):
        if len(load.indices) != load.buffer.ndim:
            shown = list(load.buffer.shape)
            raise SuppleValueError(f"a tensor of shape {shown} takes {len(shown)} indices, not {len(load.indices)}")
    return tracer.computed(result) if (tracer := TRACER.get()) else TensorProxy(result)


def sum(extents: Sizes, rule: Rule) -> ScalarProxy:
    return _reduce("sum", extents, rule)


def max(extents: Sizes, rule: Rule) -> ScalarProxy:
    return _reduce("max", extents, rule)


def min(extents: Sizes, rule: Rule) -> ScalarProxy:
    return _reduce("min", extents, rule)


def _element(rule: Rule, *index: Dim) -> Expr:
    # Along an axis of size 1 the index is 0, which is a proxy too: on Python's own `0 < 1`, `~` would give -2.
    return as_expr(unwrap(rule(*map(ScalarProxy, index))))


def _sizes(given: Sizes, rule: Rule) -> tuple[Dim, ...]:
    """The sizes that `rule` ranges over."""
    sizes = tuple(map(unwrap, given if isinstance(given, Sequence) else [given]))
    for size in sizes:
        if not isinstance(size, Dim):
            raise SuppleTypeError(f"a size must be an integer, not {size!r}")
    try:
        inspect.signature(rule).bind(*sizes)
    except TypeError:
        raise SuppleTypeError(f"the rule must be a function of one index for each size of {list(sizes)}") from None
    return sizes


def _reduce(op: Reduction, extents: Sizes, rule: Rule) -> ScalarProxy:
    sizes, term = _sizes(extents, rule), partial(_element, rule)
    # A first look at the rule tells how many reductions it holds, and so a name that none of them has.
    inner = reductions(tensor.reduce(op, sizes, term, "probe"))
    return ScalarProxy(tensor.reduce(op, sizes, term, "k" * len(inner)))
