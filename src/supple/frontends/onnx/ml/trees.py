"""Ensembles of decision trees. Every kind of split becomes a test for an interval, and all trees one table of nodes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from supple import ops
from supple.errors import SuppleValueError, UnsupportedError
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.ml.scores import TRANSFORMS, as_rows, labels_at, transformed
from supple.frontends.onnx.tensors import stored
from supple.ir.expr import Constant, Expr
from supple.ir.values import cast, dtype_of
from supple.nodes import post_order
from supple.ops import validate

# Both are in the order in which `TreeEnsemble` numbers them.
_MODES = tuple(f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"))
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")


@dataclass(frozen=True)
class _Split:
    """Its children are the keys of other splits or of leaves."""

    feature: int
    mode: str
    threshold: float
    yes: Hashable
    no: Hashable
    nan_is_yes: bool


@dataclass(frozen=True)
class _Forest:
    """`weights` has what each leaf gives to each target, or NaN for nothing."""

    roots: Sequence[Hashable]
    splits: Mapping[Hashable, _Split]
    leaves: Mapping[Hashable, int]
    weights: NDArray[np.float64]

    def _ordered(self) -> list[Hashable]:
        """The splits, each before its children, and those of a tree together."""

        def children(key: Hashable) -> list[Hashable]:
            return [child for child in (self.splits[key].yes, self.splits[key].no) if child in self.splits]

        return list(post_order([root for root in self.roots if root in self.splits], children))[::-1]

    def _leaves_of(self, x: Expr) -> Expr:
        order, real = self._ordered(), dtype_of(x)
        number = {key: at for at, key in enumerate(order)} | {key: -1 - at for key, at in self.leaves.items()}
        splits = [self.splits[key] for key in order]
        for mode in dict.fromkeys(split.mode for split in splits):
            validate.choice(mode, _MODES[:-1], "the mode of a node")
        modes = np.array([_MODES.index(split.mode) for split in splits], int)
        rows = [(x.feature, number[x.yes], number[x.no], number[x.yes if x.nan_is_yes else x.no]) for x in splits]
        nodes, at = np.array(rows, np.int32).reshape(-1, 4), np.array([split.threshold for split in splits], real)
        if ((nodes[:, 1:] >= 0) & (nodes[:, 1:] <= np.arange(len(nodes))[:, None])).any():
            raise SuppleValueError("a tree has a cycle")
        differs = modes == _MODES.index("BRANCH_NEQ")  # which holds for NaN too
        nodes[differs] = nodes[differs][:, [0, 2, 1, 1]]
        far = np.full_like(at, np.inf)
        low = np.choose(modes, [-far, -far, at, np.nextafter(at, far), at, at])
        high = np.choose(modes, [at, np.nextafter(at, -far), far, far, at, at])
        roots = Constant.snapshot([number[root] for root in self.roots], "int32")
        return ops.find_leaves(x, roots, Constant(nodes), Constant(np.stack([low, high], 1)))

    def scores(self, x: Expr, aggregate: str = "SUM") -> Expr:
        """A row for each of `x`, with 0 for a target that no leaf gives anything."""
        validate.choice(aggregate, _AGGREGATES, "aggregate_function")
        x = as_rows(x, "float64" if dtype_of(x) == "float64" else "float32")
        neutral = {"MIN": np.inf, "MAX": -np.inf}.get(aggregate, 0)
        table = Constant.snapshot(np.where(np.isnan(self.weights), neutral, self.weights), dtype_of(x))
        given = ops.take(table, self._leaves_of(x), 0, "clip")
        if not neutral:  # in float64, where equal votes give equal sums in any order
            return cast((ops.sum if aggregate == "SUM" else ops.mean)(cast(given, "float64"), 0), dtype_of(x))
        extreme = ops.extreme(given, 0, largest=aggregate == "MAX")
        return ops.where(ops.equal(extreme, neutral), 0, extreme)


def _numbers(attributes: Mapping[str, Any], name: str) -> NDArray[np.float64]:
    """An attribute that is a list of floats, or for more precision a tensor."""
    tensor = attributes.get(f"{name}_as_tensor")
    return np.array(attributes.get(name, ()) if tensor is None else stored(tensor, name), np.float64)


def _forest(attributes: Mapping[str, Any], prefix: str, targets: int) -> _Forest:
    """From the attributes that list nodes by tree and number. Those of the leaves start with `prefix`."""
    trees, numbers, features, modes, yes, no = (
        attributes[f"nodes_{name}"]
        for name in ("treeids", "nodeids", "featureids", "modes", "truenodeids", "falsenodeids")
    )
    thresholds, keys = _numbers(attributes, "nodes_values").tolist(), list(zip(trees, numbers, strict=True))
    nan_is_yes = attributes.get("nodes_missing_value_tracks_true") or [0] * len(keys)
    splits: dict[Hashable, _Split] = {
        key: _Split(features[at], modes[at], thresholds[at], (key[0], yes[at]), (key[0], no[at]), bool(nan_is_yes[at]))
        for at, key in enumerate(keys)
        if modes[at] != "LEAF"
    }
    leaves: dict[Hashable, int] = {key: at for at, key in enumerate(key for key in keys if key not in splits)}
    owners = zip(attributes[f"{prefix}_treeids"], attributes[f"{prefix}_nodeids"], strict=True)
    places = [leaves[key] for key in owners], attributes[f"{prefix}_ids"]
    weights = np.full((len(leaves), targets), np.nan)
    weights[places] = 0
    np.add.at(weights, places, _numbers(attributes, f"{prefix}_weights"))
    roots = [key for at, key in enumerate(keys) if at == 0 or trees[at - 1] != trees[at]]
    return _Forest(roots, splits, leaves, weights)


def _with_base(scores: Expr, attributes: Mapping[str, Any]) -> Expr:
    base = _numbers(attributes, "base_values")
    return ops.add(scores, Constant.snapshot(base, dtype_of(scores))) if base.size else scores


@converts("ai.onnx.ml.TreeEnsembleRegressor")
def regressor(
    node: Node, x: Expr, *, n_targets: int, aggregate_function: str = "SUM", post_transform: str = "NONE", **tables: Any
) -> Expr:
    scores = _with_base(_forest(tables, "target", n_targets).scores(x, aggregate_function), tables)
    return cast(transformed(scores, post_transform), "float32")


def _voted(forest: _Forest, x: Expr, attributes: Mapping[str, Any]) -> tuple[Expr, Expr]:
    """The best class of each row, and the scores. A class that got no score has 0, but never beats one that did."""
    is_scored, classes = ~np.isnan(forest.weights), forest.weights.shape[1]
    if _numbers(attributes, "base_values").size or is_scored.all() or not (forest.weights <= 0).any():
        scores = _with_base(forest.scores(x), attributes)
        return ops.argmax(scores, 1), scores
    both = replace(forest, weights=np.hstack([forest.weights, is_scored])).scores(x)
    scores, votes = (ops.narrow(both, 1, start, classes) for start in (0, classes))
    return ops.argmax(ops.where(votes > 0, scores, -math.inf), 1), scores


@converts("ai.onnx.ml.TreeEnsembleClassifier")
def classifier(
    node: Node,
    x: Expr,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **tables: Any,
) -> list[Expr]:
    """With two classes, the trees may give one score: a probability if no weight is negative, and else a margin."""
    classes, scored = len(classlabels_int64s or classlabels_strings), set(tables["class_ids"])
    forest = _forest(tables, "class", classes)
    if classes != 2 or len(scored) != 1:
        winners, scores = _voted(forest, x, tables)
        scores = transformed(scores, post_transform)
    elif _numbers(tables, "base_values").size > 1 or post_transform not in ("NONE", "LOGISTIC"):
        raise UnsupportedError("the standard leaves open what one score means with two base values or this transform")
    else:
        score = _with_base(replace(forest, weights=forest.weights[:, list(scored)]).scores(x), tables)
        is_margin = bool((forest.weights < 0).any())
        winners = ops.flatten(score) > (0 if is_margin else 0.5)
        scores = (
            transformed(ops.concat([-score, score], 1), post_transform)
            if is_margin
            else ops.concat([1 - score, score], 1)
        )
    return [labels_at(winners, classlabels_int64s, classlabels_strings), cast(scores, "float32")]


@converts("ai.onnx.ml.TreeEnsemble")
def ensemble(
    node: Node, x: Expr, *, n_targets: int, aggregate_function: int = 1, post_transform: int = 0, **tables: Any
) -> Expr:
    """A test for membership becomes a chain of tests for equality."""
    modes, thresholds, values = (
        stored(tables[name], name).tolist() for name in ("nodes_modes", "nodes_splits", "leaf_weights")
    )
    members = iter(stored(tables["membership_values"], "the members").tolist() if "membership_values" in tables else ())
    nan_is_yes = tables.get("nodes_missing_value_tracks_true") or [0] * len(modes)
    splits: dict[Hashable, _Split] = {}
    for at, mode in enumerate(modes):
        yes, no = (
            ("leaf" if tables[f"nodes_{side}leafs"][at] else 0, tables[f"nodes_{side}nodeids"][at])
            for side in ("true", "false")
        )
        split = _Split(tables["nodes_featureids"][at], _MODES[mode], thresholds[at], yes, no, bool(nan_is_yes[at]))
        if split.mode != "BRANCH_MEMBER":
            splits[0, at] = split
            continue
        chain = list(takewhile(lambda value: not math.isnan(value), members))
        for link, value in enumerate(chain):
            splits[link, at] = replace(
                split, mode="BRANCH_EQ", threshold=value, no=(link + 1, at) if link + 1 < len(chain) else no
            )
    weights = np.full((len(values), n_targets), np.nan)
    weights[np.arange(len(values)), tables["leaf_targetids"]] = values
    forest = _Forest(
        [(0, at) for at in tables["tree_roots"]], splits, {("leaf", at): at for at in range(len(values))}, weights
    )
    scores = forest.scores(x, _AGGREGATES[aggregate_function])
    return cast(transformed(scores, list(TRANSFORMS)[post_transform]), dtype_of(x))
