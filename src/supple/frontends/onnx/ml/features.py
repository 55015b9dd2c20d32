"""Scalers, encoders and the other steps that prepare features."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from supple import arith, dtypes, ops
from supple.errors import SuppleTypeError, SuppleValueError
from supple.frontends.onnx.coded import Text
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.hashing import places
from supple.frontends.onnx.ml.scores import as_rows, chosen
from supple.frontends.onnx.tensors import stored
from supple.ir.expr import Constant, Expr
from supple.ir.values import cast, dtype_of, rank_of, shape_of, size_of
from supple.ops import validate

_NORMS = {
    "MAX": lambda x: ops.max(x, -1, True),
    "L1": lambda x: ops.sum(ops.abs(x), -1, True),
    "L2": lambda x: ops.sqrt(ops.sum(ops.square(x), -1, True)),
}


@converts("ai.onnx.ml.Scaler")
def scaler(node: Node, x: Expr, *, offset: Sequence[float], scale: Sequence[float]) -> Expr:
    real = "float64" if dtype_of(x) == "float64" else "float32"
    return cast((cast(x, real) - Constant.snapshot(offset, real)) * Constant.snapshot(scale, real), "float32")


@converts("ai.onnx.ml.Normalizer")
def normalizer(node: Node, x: Expr, *, norm: str = "MAX") -> Expr:
    values = cast(x, "float32")
    validate.choice(norm, _NORMS, "norm")
    size = _NORMS[norm](values)
    return ops.where(ops.equal(size, 0), values, values / size)


@converts("ai.onnx.ml.Binarizer")
def binarizer(node: Node, x: Expr, *, threshold: float = 0.0) -> Expr:
    return cast(cast(x, "float64") > threshold, dtype_of(x))


@converts("ai.onnx.ml.Imputer")
def imputer(
    node: Node,
    x: Expr,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Expr:
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    is_missing = ops.isnan(x) if np.isnan(replaced) else ops.equal(x, replaced)
    return ops.where(is_missing, Constant.snapshot(imputed_value_floats or imputed_value_int64s, dtype_of(x)), x)


@converts("ai.onnx.ml.ArrayFeatureExtractor")
def columns(node: Node, x: Expr, indices: Expr) -> Expr:
    return ops.take(ops.expand_dims(x, 0) if rank_of(x) == 1 else x, ops.flatten(indices), -1, "raise")


@converts("ai.onnx.ml.FeatureVectorizer")
def side_by_side(node: Node, *inputs: Expr, inputdimensions: Sequence[int]) -> Expr:
    """Each input is cut or padded to its width."""
    matrices = [
        as_rows(x if rank_of(x) < 3 else ops.reshape(x, (shape_of(x)[0], arith.product(shape_of(x)[1:]))))
        for x in inputs
    ]
    fitted = zip(matrices, inputdimensions, strict=True)
    return ops.concat([ops.nn.pad(x, [0, 0, 0, width - shape_of(x)[1]]) for x, width in fitted], 1)


def _table(
    tensor: Expr | None = None, floats: Sequence[float] = (), ints: Sequence[int] = (), strings: Sequence[str] = ()
) -> Expr:
    """The vector that one of several attributes holds."""
    if tensor is not None:
        return tensor
    return (
        Text.of(strings)
        if strings
        else Constant.snapshot(floats, "float32")
        if floats
        else Constant.snapshot(ints, "int64")
    )


def _codes(x: Expr, keys: Expr) -> tuple[Expr, NDArray[Any]]:
    """An operand and the keys that it is looked up in, as numbers of one type."""
    if isinstance(x, Text) and isinstance(keys, Text):
        return x.codes, stored(keys.codes, "the keys")
    if isinstance(x, Text) or isinstance(keys, Text):
        raise SuppleTypeError("the keys and the input must both be strings, or both be numbers")
    return cast(x, dtype_of(keys)), stored(keys, "the keys")


def _mapped(x: Expr, keys: Expr, values: Expr, default: Expr) -> Expr:
    codes, known = _codes(x, keys)
    if isinstance(values, Text) and isinstance(default, Text):
        results: Expr = Text.of((values.words or ()) + (default.words or ()))
    else:
        results = Constant.snapshot(
            np.append(stored(values, "the values"), stored(default, "the default")), dtype_of(values)
        )
    if size_of(results.codes if isinstance(results, Text) else results) != len(known) + 1:
        raise SuppleValueError("each key needs one value")
    return chosen(results, places(known, codes))


@converts("ai.onnx.ml.LabelEncoder", since=2)
def label_encoder(
    node: Node,
    x: Expr,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Expr | None = None,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_strings: Sequence[str] = (),
    keys_tensor: Expr | None = None,
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_strings: Sequence[str] = (),
    values_tensor: Expr | None = None,
) -> Expr:
    values = _table(values_tensor, values_floats, values_int64s, values_strings)
    if isinstance(values, Text):
        default = _table(default_tensor, strings=[default_string])
    else:
        default = _table(default_tensor, [default_float] * dtypes.is_float(dtype_of(values)), [default_int64])
    return _mapped(x, _table(keys_tensor, keys_floats, keys_int64s, keys_strings), values, default)


@converts("ai.onnx.ml.CategoryMapper")
def category_mapper(
    node: Node,
    x: Expr,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Expr:
    words, numbers = Text.of(cats_strings), _table(ints=cats_int64s)
    if isinstance(x, Text):
        return _mapped(x, words, numbers, _table(ints=[default_int64]))
    return _mapped(x, numbers, words, Text.of([default_string]))


@converts("ai.onnx.ml.LabelEncoder")
def numbered_labels(node: Node, x: Expr, *, classes_strings: Sequence[str], **defaults: Any) -> Expr:
    return category_mapper(node, x, cats_int64s=range(len(classes_strings)), cats_strings=classes_strings, **defaults)


@converts("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(
    node: Node, x: Expr, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Expr:
    codes, known = _codes(x, _table(ints=cats_int64s, strings=cats_strings))
    positions = node.scope.bind(places(known, codes))
    if not zeros:
        node.scope.assume(positions < len(known), "OneHotEncoder: an input is in no category")
    return cast(ops.equal(ops.expand_dims(positions, -1), ops.arange(len(known))), "float32")


@converts("TfIdfVectorizer")
def count_grams(
    node: Node,
    x: Expr,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Expr:
    """The pool has the items of all 1-grams, then of all 2-grams, and so on, from the places `ngram_counts`.

    An n-gram is found an item at a time: each step looks up the pair of the prefix so far and the next item.
    """
    validate.choice(mode, ("TF", "IDF", "TFIDF"), "mode")
    codes, pool = _codes(x, _table(ints=pool_int64s, strings=pool_strings))
    items, numbers = np.unique(pool, return_inverse=True)
    tokens = node.scope.bind(places(items, as_rows(codes, "int64")))
    (rows, length), width, first = shape_of(tokens), max(ngram_indexes) + 1, 0
    counts: Expr = ops.zeros((rows, width + 1))  # the last column takes whatever is not in the pool
    for size, (start, stop) in enumerate(pairwise([*ngram_counts, len(pool)]), 1):
        grams = numbers[start:stop].reshape(-1, size)
        targets, first = np.array(ngram_indexes[first : first + len(grams)]), first + len(grams)
        if not len(grams) or not min_gram_length <= size <= max_gram_length:
            continue
        for gap in range(1, 2 if size == 1 else max_skip_count + 2):
            span = arith.maximum(length - (size - 1) * gap, 0)
            prefixes = np.zeros(len(grams), np.int64)
            found: Expr = ops.zeros((), "int64")
            for at in range(size):
                pairs, prefixes = np.unique(prefixes * (len(items) + 1) + grams[:, at], return_inverse=True)
                following = ops.narrow(tokens, 1, arith.minimum(at * gap, length - span), span)
                found = places(pairs, found * (len(items) + 1) + following)
            column_of = np.full(len(pairs) + 1, width)
            column_of[prefixes] = targets
            hits = ops.take(Constant.snapshot(column_of, "int64"), found, 0)
            counts = ops.scatter_elements(counts, hits, ops.ones((rows, span)), 1, "add")
    counts = ops.narrow(counts, 1, 0, width)
    result = ops.minimum(counts, 1) if mode == "IDF" else counts
    if weights and mode != "TF":
        result = ops.multiply(result, Constant.snapshot(weights, "float32"))
    return ops.squeeze(result, 0) if rank_of(codes) == 1 else result
