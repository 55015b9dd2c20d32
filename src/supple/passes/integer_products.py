"""Runs the products of a model that arrives quantised on its 8-bit codes.

An operand is `codes - zero` in int32, or that as float32 times a scale. With constant weights, the zero point of the
data comes out of the sum as a multiple of each output's total weight, and the scales come out as they are. What is left
multiplies bytes, and is exact. An int32 product that suits no dot instruction goes through float32, if that is exact.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from supple import arith, dtypes, ops
from supple.formats.base import sums_fit
from supple.ir.expr import Constant, Expr, NoneValue
from supple.ir.module import Module
from supple.ir.types import TensorType
from supple.ir.values import cast, dtype_of, rank_of, shape_of
from supple.kernel.evaluate import Array
from supple.nodes import lazy
from supple.ops.layouts import SPATIAL_AXES, padding_sides
from supple.passes.base import Pass
from supple.passes.quantize import CONVOLUTIONS, code_dtype, order_before
from supple.passes.rewrite import CallSite, rewrite_calls

_WORD = 4  # codes
_FEWEST_CHANNELS = 8  # in a group of a convolution
_EXACT_IN_FLOAT = 1 << 24

Multiply = Callable[[Expr, Expr, str], Expr]  # from data, weights and the dtype of the sums


@dataclass(frozen=True)
class _Coded:
    """`(codes - zero) * scale`"""

    codes: Expr
    zero: Expr | None = None
    scale: Expr | None = None

    @staticmethod
    def behind(site: CallSite, x: Expr) -> _Coded | None:
        zero = scale = None
        if dtype_of(x) == "float32":
            scaled = site.source(x, ops.multiply, readers=None)
            widened = scaled and site.source(scaled.args[0], ops.astype, readers=None)
            if scaled is None or widened is None:
                return None
            x, scale = widened.args[0], scaled.args[1]
        if dtype_of(x) == "int32" and (difference := site.source(x, ops.subtract, readers=None)):
            x, zero = difference.args
        if (
            isinstance(x.type, TensorType)
            and dtype_of(x) == "int32"
            and (wide := site.source(x, ops.astype, readers=None))
        ):
            x = wide.args[0]
        tensors = [part for part in (x, zero, scale) if part is not None]
        if not all(isinstance(part.type, TensorType) for part in tensors) or dtype_of(x) not in ("int8", "uint8"):
            return None
        return _Coded(x, zero, scale) if zero is None or _is_a_code(site, zero, dtype_of(x)) else None

    def is_steady(self, axes: int) -> bool:
        """Whether the zero point and the scale are the same along the last `axes`, and do not enlarge the codes."""
        shapes = [shape_of(part)[::-1] for part in (self.zero, self.scale) if part is not None]
        sizes = shape_of(self.codes)[::-1]
        fits = all(len(x) <= len(sizes) and all(a in (1, b) for a, b in zip(x, sizes, strict=False)) for x in shapes)
        return fits and all(size == 1 for shape in shapes for size in shape[:axes])


def _values(site: CallSite, x: Expr) -> Array | None:
    """Those of a constant, perhaps widened and reshaped."""
    call = site.source(x, ops.astype, ops.reshape, readers=None)
    if call is None or (values := _values(site, call.args[0])) is None:
        return x.data if isinstance(x, Constant) else None
    shape, dtype = [size for size in shape_of(x) if isinstance(size, int)], dtypes.to_numpy(dtype_of(x))
    is_known = len(shape) == rank_of(x) and np.can_cast(values.dtype, dtype)
    return values.astype(dtype, copy=False).reshape(shape) if is_known else None


def _is_a_code(site: CallSite, zero: Expr, dtype: str) -> bool:
    if (values := _values(site, zero)) is not None:
        return bool((values.astype(dtype) == values).all())
    call = site.source(zero, ops.astype, ops.reshape, readers=None)
    return dtype_of(zero) == dtype or (call is not None and _is_a_code(site, call.args[0], dtype))


@dataclass(frozen=True)
class _Weights:
    """Whole numbers in int16, with the outputs first, and the scale of each output."""

    integers: Array
    scales: Array

    @staticmethod
    def behind(site: CallSite, x: Expr, order: list[int]) -> _Weights | None:
        while call := site.source(x, ops.permute_dims, readers=None):
            x, order = call.args[0], order_before(call, order)
        coded = _Coded.behind(site, x)
        if coded is None or not coded.is_steady(0):
            return None
        codes, zeros = _values(site, coded.codes), _values(site, coded.zero or Constant.snapshot(0))
        scales = _values(site, coded.scale or Constant.snapshot(1))
        if codes is None or zeros is None or scales is None or not codes.size:
            return None
        scales = scales.reshape((1,) * (codes.ndim - scales.ndim) + scales.shape).transpose(order)
        if scales.size != len(scales):
            return None
        return _Weights((codes - zeros.astype(np.int16)).transpose(order), scales.reshape(-1))

    @lazy
    def rows(self) -> Array:
        return self.integers.reshape(len(self.integers), -1)


class _Rewriter:
    def __init__(self, dots: Collection[tuple[str, str]]) -> None:
        self._dots, self._codes = dots, code_dtype(dots)

    def layer(self, site: CallSite) -> Expr | None:
        is_matrix = site.op in (ops.linear, ops.matmul)
        if not (is_matrix or site.op.name in CONVOLUTIONS) or not site.is_sized:
            return None
        if {dtype_of(site), *map(dtype_of, site.args[:2])} not in ({"float32"}, {"int32"}):
            return None
        if (data := _Coded.behind(site, site.args[0])) is None:
            return None
        return self._linear(site, data) if is_matrix else self._convolution(site, data)

    def _linear(self, site: CallSite, data: _Coded) -> Expr | None:
        _, weight, *bias = site.args
        order = [1, 0] if site.op is ops.matmul else [0, 1]
        weights = _Weights.behind(site, weight, order) if rank_of(weight) == 2 and data.is_steady(1) else None
        if weights is None:
            return None

        def multiply(x: Expr, w: Expr, dtype: str) -> Expr:
            return ops.linear(x, w, None, dtype)

        if self._suits(weights, 1):
            total = self._on_codes(self._recoded(data), weights, multiply, 0, sums_rows=True)
        elif (in_float := _in_float(site, weights, multiply)) is not None:
            total = in_float
        else:
            return None
        return ops.add(total, bias[0]) if bias and not isinstance(bias[0], NoneValue) else total

    def _convolution(self, site: CallSite, data: _Coded) -> Expr | None:
        attrs, rank = site.attrs, CONVOLUTIONS[site.op.name]
        layout, filters = attrs["data_layout"], f"O{SPATIAL_AXES[rank]}I"
        weights = _Weights.behind(site, site.args[1], list(map(attrs["kernel_layout"].index, filters)))
        if weights is None or not data.is_steady(rank + 2):
            return None

        def convolve(x: Expr, w: Expr, dtype: str, **changes: Any) -> Expr:
            return site.op.make(
                {**site.arguments, "data": x, "weight": w, "kernel_layout": filters, "out_dtype": dtype, **changes}
            )

        if not self._suits(weights, _FEWEST_CHANNELS):
            return _in_float(site, weights, convolve)
        sides = dict(zip(SPATIAL_AXES[rank], zip(*padding_sides(attrs["padding"], rank), strict=True), strict=True))
        data = _padded(self._recoded(data), [width for axis in layout for width in sides.get(axis, (0, 0))])
        after = rank + 1 - (attrs["out_layout"] or layout).index("C")
        return self._on_codes(data, weights, lambda *operands: convolve(*operands, padding=0), after, sums_rows=False)

    def _suits(self, weights: _Weights, fewest: int) -> bool:
        """Whether the terms come in whole words, and no sum overflows."""
        run = weights.integers.shape[-1]
        return bool(self._dots) and run % _WORD == 0 and run >= fewest and sums_fit(weights.rows.shape[1], 255)

    def _recoded(self, data: _Coded) -> _Coded:
        """With the codes that the target multiplies."""
        if dtype_of(data.codes) == self._codes:
            return data
        shift = 128 if self._codes == "uint8" else -128
        codes = cast(cast(data.codes, "int32") + shift, self._codes)
        if data.zero is None or isinstance(data.zero, Constant):
            zero: Expr = Constant.snapshot(shift + (data.zero.data if data.zero else 0), "int32")
        else:
            zero = data.zero + shift
        return _Coded(codes, zero, data.scale)

    def _on_codes(self, data: _Coded, weights: _Weights, multiply: Multiply, after: int, sums_rows: bool) -> Expr:
        """`after` axes follow that of the outputs. With `sums_rows`, the terms are the data's last axis."""

        def each_output(values: Array, dtype: str) -> Constant:
            return Constant.snapshot(values.reshape(-1, *[1] * after), dtype)

        rows = weights.rows
        # By which each output's weights must move to fit a byte. The sum of the data makes up for it.
        shifts = np.maximum(rows.max(1) - 127, 0) + np.minimum(rows.min(1) + 128, 0)
        if shifts.any() and (not sums_rows or np.ptp(rows, 1).max() > 255):
            total = multiply(data.codes, Constant.snapshot(weights.integers, "int16"), "int32")
        else:
            narrow = (rows - shifts[:, None]).reshape(weights.integers.shape)
            total = multiply(data.codes, Constant.snapshot(narrow, "int8"), "int32")
            if shifts.any():
                total = total + ops.sum(cast(data.codes, "int32"), -1, True) * each_output(shifts, "int32")
        if data.zero is not None:
            total = total - data.zero * each_output(rows.sum(1, dtype=np.int32), "int32")
        if data.scale is not None:
            total = cast(total, "float32") * each_output(weights.scales, "float32") * data.scale
        return total


def _padded(data: _Coded, widths: list[arith.Dim]) -> _Coded:
    """With its zero point around it."""
    if all(width == 0 for width in widths):
        return data
    if data.zero is None or isinstance(data.zero, Constant):
        return replace(data, codes=ops.nn.pad(data.codes, widths, pad_value=data.zero.data.item() if data.zero else 0))
    zero = cast(data.zero, dtype_of(data.codes))
    return replace(data, codes=ops.bitwise_xor(ops.nn.pad(ops.bitwise_xor(data.codes, zero), widths), zero))


def _in_float(site: CallSite, weights: _Weights, multiply: Multiply) -> Expr | None:
    if dtype_of(site) != "int32" or np.abs(weights.rows).sum(1).max() * 255 > _EXACT_IN_FLOAT:
        return None
    factors = cast(site.args[0], "float32"), Constant.snapshot(weights.integers, "float32")
    return cast(multiply(*factors, "float32"), "int32")


def integer_products(dots: Collection[tuple[str, str]]) -> Pass:
    """The pass for a target that has a dot instruction for these pairs of narrow dtypes."""

    def integer_products(module: Module) -> Module:
        return rewrite_calls(module, _Rewriter(dots).layer)

    return integer_products
