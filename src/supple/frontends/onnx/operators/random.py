"""Random numbers. Each is a hash of its position and of a key, so a draw is an ordinary map that fuses.

The key comes from the node's seed, or else from the call's entropy and the node, and from the loops around it.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from functools import reduce

import numpy as np

from supple import arith, ops
from supple.arith import Dim
from supple.frontends.onnx.convert import Node, converts
from supple.frontends.onnx.hashing import hashed
from supple.frontends.onnx.scope import Scope
from supple.frontends.onnx.tensors import dtype_for
from supple.ir.expr import Constant, Expr
from supple.ir.values import cast, dtype_of, shape_of
from supple.ops import validate

_FRACTION_BITS = {"float64": 53, "float32": 24}


def _key(scope: Scope, seed: float | None) -> Expr:
    word = zlib.crc32(scope.names.fresh("draw").encode()) if seed is None else np.float32(seed).view(np.uint32)
    base: Expr = ops.from_scalar(scope.entropy, "int64") if seed is None else Constant.snapshot(0, "int64")
    return scope.bind(reduce(hashed, [Constant.snapshot(word, "int64"), *scope.iterations], base))


def _uniform(key: Expr, shape: Sequence[Dim], dtype: str, first: Dim = 0) -> Expr:
    """The key's numbers from the `first` on. They lie in [0, 1), and are float64 or else float32."""
    real = "float64" if validate.FLOAT.check(dtype) == "float64" else "float32"
    words = hashed(key, ops.reshape(ops.arange(first, first + arith.product(shape)), shape))
    bits = _FRACTION_BITS[real]
    return ops.multiply(cast(cast(ops.right_shift(words, 64 - bits), "int64"), real), 2.0**-bits)


def _described(like: Expr | None, shape: Sequence[int], dtype: int | None) -> tuple[Sequence[Dim], str]:
    own_shape, own_dtype = (shape, "float32") if like is None else (shape_of(like), dtype_of(like))
    return own_shape, own_dtype if dtype is None else dtype_for(dtype)


@converts("RandomUniform", "RandomUniformLike")
def uniform(
    node: Node,
    like: Expr | None = None,
    *,
    dtype: int | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    shape: Sequence[int] = (),
) -> Expr:
    sizes, result = _described(like, shape, dtype)
    return cast(_uniform(_key(node.scope, seed), sizes, result) * (high - low) + low, result)


@converts("RandomNormal", "RandomNormalLike")
def normal(
    node: Node,
    like: Expr | None = None,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    shape: Sequence[int] = (),
) -> Expr:
    """The Box-Muller transform."""
    (sizes, result), key = _described(like, shape, dtype), _key(node.scope, seed)
    radius = ops.sqrt(ops.log(1 - _uniform(key, sizes, result)) * -2)
    angle = _uniform(key, sizes, result, arith.product(sizes)) * math.tau
    return cast(radius * ops.cos(angle) * scale + mean, result)


@converts("Bernoulli")
def bernoulli(node: Node, chances: Expr, *, dtype: int | None = None, seed: float | None = None) -> Expr:
    draws = _uniform(_key(node.scope, seed), shape_of(chances), dtype_of(chances))
    return cast(draws < cast(chances, dtype_of(draws)), _described(chances, (), dtype)[1])


@converts("Multinomial")
def multinomial(node: Node, logits: Expr, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Expr:
    rows, _ = shape_of(logits)
    totals = ops.cumsum(ops.nn.softmax(cast(logits, "float64")), 1)
    draws = _uniform(_key(node.scope, seed), (rows, sample_size), "float64") * ops.max(totals, 1, True)
    return cast(ops.bucketize(draws, totals, right=True), dtype_for(dtype))
