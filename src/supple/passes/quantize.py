"""Stores the constant weights of matrix products in a narrow format. No calibration data is needed.

A product then reads its weights through the format's definition, which fusion composes into it. A matrix is left alone
if it is float64, if it has a value that is not finite, or if the format declines it. An embedding that shares its table
with a rounded product reads the rounded table too, so that the original is not kept beside it.
"""

from __future__ import annotations

import numpy as np

from supple import ops
from supple.formats.base import Format
from supple.ir.expr import Constant, Expr, NoneValue
from supple.ir.module import Module
from supple.ir.values import cast, dtype_of, rank_of
from supple.kernel.proxies import TensorProxy, unwrap
from supple.kernel.tensor import Tensor, compute
from supple.passes.rewrite import CallSite, rewrite_calls

_ROUNDED = ("float32", "float16", "bfloat16")

_Matrix = tuple[Constant, bool]
"""A constant, and whether its inputs are its first axis."""


def _matrix(site: CallSite, x: Expr, transposed: bool) -> _Matrix | None:
    """The constant that `x` is made from by casts and transpositions."""
    while call := site.source(x, ops.astype, ops.permute_dims, readers=None):
        if dtype_of(call) not in _ROUNDED:
            return None
        if call.op is ops.permute_dims:
            transposed ^= call.attrs["axes"] is None or call.attrs["axes"][0] in (1, -1)
        x = call.args[0]
    return (x, transposed) if isinstance(x, Constant) and x.data.ndim == 2 and dtype_of(x) in _ROUNDED else None


class _Quantizer:
    def __init__(self, format: Format) -> None:
        self._format = format
        self._parts: dict[_Matrix, list[Constant]] = {}

    def _encode(self, matrix: _Matrix) -> list[Constant]:
        if matrix not in self._parts:
            constant, transposed = matrix
            values = np.ascontiguousarray(constant.data.T if transposed else constant.data, np.float32)
            parts = self._format.encode(values) if values.size and np.isfinite(values).all() else None
            self._parts[matrix] = [Constant(part, constant.vdevice) for part in parts or ()]
        return self._parts[matrix]

    def _decoded(self, site: CallSite, matrix: _Matrix) -> Expr:
        shape = matrix[0].data.shape[:: -1 if matrix[1] else 1]

        def decode(*parts: TensorProxy) -> Tensor:
            return compute(shape, lambda *index: self._format.decode(unwrap(parts), *index), "float32")

        return site.emit_te(decode, *self._parts[matrix], primfunc_name_hint=self._format.name)

    def product(self, site: CallSite) -> Expr | None:
        if site.op not in (ops.linear, ops.matmul) or not site.is_sized or rank_of(site.args[1]) != 2:
            return None
        data, weight, *rest = site.args
        matrix = _matrix(site, weight, site.op is ops.matmul)
        if matrix is None or not {dtype_of(site), dtype_of(data)} <= set(_ROUNDED) or not self._encode(matrix):
            return None
        bias = None if not rest or isinstance(rest[0], NoneValue) else cast(rest[0], "float32")
        return cast(ops.linear(data, self._decoded(site, matrix), bias, "float32"), dtype_of(site))

    def lookup(self, site: CallSite) -> Expr | None:
        if site.op is not ops.nn.embedding or not site.is_sized or rank_of(site.args[0]) != 2:
            return None
        matrix = _matrix(site, site.args[0], False)
        if matrix is None or not self._parts.get(matrix):
            return None
        return cast(ops.nn.embedding(self._decoded(site, matrix), site.args[1]), dtype_of(site))


def quantize_weights(module: Module, format: Format) -> Module:
    quantizer = _Quantizer(format)
    return rewrite_calls(rewrite_calls(module, quantizer.product), quantizer.lookup)
