"""PyTorch's run-time assertions. Each becomes a check, unless it can be proved."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from supple.frontends.torch.scalars import Scalars, Traced
from supple.ir.expr import Expr
from supple.ir.values import cast

aten = torch.ops.aten


def _scalar(scalars: Scalars, condition: Traced, message: str) -> None:
    if message.startswith("Runtime assertion failed"):  # the rest names PyTorch's symbols and nodes
        message = f"the model requires {scalars.describe(condition)}"
    scalars.require(condition, message)


def _tensor(scalars: Scalars, condition: Expr, message: str = "an assertion of the model fails") -> None:
    scalars.check(1, "<=", scalars.bind(cast(condition, "bool"), scalars.new_symbol("holds")), message)


def _range(scalars: Scalars, size: Traced, *, min: int | None = None, max: int | None = None) -> None:
    value = scalars.dim(size)
    if min is not None:
        scalars.check(min, "<=", value, f"the model requires {value} >= {min}")
    if max is not None:
        scalars.check(value, "<=", max, f"the model requires {value} <= {max}")


def _size(scalars: Scalars, size: Traced, *, min: int | None = None, max: int | None = None) -> None:
    _range(scalars, size, min=min or 0, max=max)


CHECKS: dict[Any, Callable[..., None]] = {
    aten._assert_scalar.default: _scalar,
    aten._assert_async.default: _tensor,
    aten._assert_async.msg: _tensor,
    aten.sym_constrain_range.default: _range,
    aten.sym_constrain_range_for_size.default: _size,
}
