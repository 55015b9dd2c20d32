"""What classifiers and regressors share: rows of features in, and labels and transformed scores out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from supple import ops
from supple.errors import SuppleValueError
from supple.frontends.onnx.coded import Text
from supple.ir.expr import Constant, Expr
from supple.ir.values import cast, rank_of
from supple.ops import validate

_NEGLIGIBLE = 1e-7
_WINITZKI = 0.147


def as_rows(x: Expr, dtype: str = "float32") -> Expr:
    """A vector is one row."""
    if rank_of(x) not in (1, 2):
        raise SuppleValueError(f"the features must be a vector or a matrix, not {x.type}")
    return cast(ops.expand_dims(x, 0) if rank_of(x) == 1 else x, dtype)


def _probit(x: Expr) -> Expr:
    """By Winitzki's approximation of the inverse error function, as in ONNX Runtime."""
    centered = x * 2 - 1
    log = ops.log((1 - centered) * (1 + centered))
    middle = log * 0.5 + 2 / (math.pi * _WINITZKI)
    return ops.multiply(
        ops.copysign(ops.sqrt(ops.sqrt(middle * middle - log / _WINITZKI) - middle), centered), math.sqrt(2)
    )


def _softmax_of_nonzero(x: Expr) -> Expr:
    peak = ops.max(x, 1, True)
    weights = ops.where(ops.abs(x) > _NEGLIGIBLE, ops.exp(x - peak), 0)
    return ops.divide(weights, ops.sum(weights, 1, True))


TRANSFORMS: dict[str, Callable[[Expr], Expr]] = {  # in the order in which `TreeEnsemble` numbers them
    "NONE": lambda x: x,
    "SOFTMAX": ops.nn.softmax,
    "LOGISTIC": ops.sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}


def transformed(scores: Expr, name: str) -> Expr:
    validate.choice(name, TRANSFORMS, "post_transform")
    return TRANSFORMS[name](scores)


def chosen(values: Expr, positions: Expr) -> Expr:
    """`take`, of strings too."""
    if isinstance(values, Text):
        return replace(values, codes=ops.take(values.codes, positions, 0))
    return ops.take(values, positions, 0)


def labels_at(positions: Expr, integers: Sequence[int], strings: Sequence[str]) -> Expr:
    return chosen(Text.of(strings) if strings else Constant.snapshot(integers, "int64"), cast(positions, "int64"))
