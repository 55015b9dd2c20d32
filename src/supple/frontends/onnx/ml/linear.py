"""Linear models, and the maps from classes to scores that follow a classifier."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from supple import ops
from supple.frontends.onnx.coded import Maps
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.ml.scores import as_rows, labels_at, transformed
from supple.ir.expr import Constant, Expr
from supple.ir.values import shape_of


def _scores(x: Expr, coefficients: Sequence[float], intercepts: Sequence[float], count: int) -> Expr:
    bias = Constant.snapshot(intercepts, "float32") if intercepts else None
    return ops.linear(as_rows(x), Constant.snapshot(np.reshape(coefficients, (count, -1)), "float32"), bias)


@converts("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    node: Node,
    x: Expr,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Expr:
    return transformed(_scores(x, coefficients, intercepts, targets), post_transform)


@converts("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    node: Node,
    x: Expr,
    *,
    coefficients: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Sequence[float] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Expr]:
    """With two classes, there may be a score for the second alone."""
    classes = len(classlabels_ints or classlabels_strings)
    scores = _scores(x, coefficients, intercepts, count := len(intercepts) or classes)
    if (count, classes) != (1, 2):
        return [
            labels_at(ops.argmax(scores, 1), classlabels_ints, classlabels_strings),
            transformed(scores, post_transform),
        ]
    labels = labels_at(ops.flatten(scores) > 0, classlabels_ints, classlabels_strings)
    return [labels, ops.concat([1 - scores, scores], 1)]


@converts("ai.onnx.ml.ZipMap")
def zip_map(
    node: Node, x: Expr, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Expr:
    keys: tuple[int | str, ...] = (*classlabels_int64s, *classlabels_strings)
    node.scope.check(shape_of(x)[-1], "==", len(keys), "ZipMap: each class needs one score")
    return Maps(as_rows(x), keys)
