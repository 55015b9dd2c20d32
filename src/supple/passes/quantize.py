"""Stores the constant weights of matrix products and convolutions in a narrow format. No calibration data is needed.

A product reads its weights through the format's definition, which fusion composes into it. With an integer format its
other operand is rounded to 8 bits when the program runs: each row by its own range, and under a window of several
pixels, each image. Convolutions are taken only where their arithmetic gets faster, since their weights are small.

A layer is left alone if it is in float64, if it has a weight that is not finite, or if the format declines it. An
embedding that shares its table with a rounded product reads the rounded table too, so that the original is not kept.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from supple import arith, ops
from supple.arith import Dim
from supple.formats.base import Format, IntegerFormat
from supple.ir.expr import Constant, Expr, NoneValue
from supple.ir.module import Module
from supple.ir.values import cast, dtype_of, rank_of, shape_of
from supple.kernel import expr as scalars
from supple.kernel.evaluate import Array, evaluate
from supple.kernel.proxies import TensorProxy, unwrap
from supple.kernel.tensor import Tensor, compute
from supple.ops import validate
from supple.ops.layouts import SPATIAL_AXES, padding_sides
from supple.passes.rewrite import CallSite, rewrite_calls

_ROUNDED = ("float32", "float16", "bfloat16")
_CONVOLUTIONS = {f"nn.conv{rank}d": rank for rank in SPATIAL_AXES}
# For one output of a convolution. Below these, as in depthwise and first layers, rounding costs what it would save.
_FEWEST_CHANNELS, _FEWEST_TERMS = 16, 96
_MEASURED_OUTPUTS = 8


@dataclass(frozen=True)
class _Weights:
    """A constant, and the order of its axes that puts the outputs first, and the input channels last."""

    constant: Constant
    order: tuple[int, ...]

    @staticmethod
    def behind(site: CallSite, x: Expr, order: Sequence[int]) -> _Weights | None:
        """The constant that `x` is made from by casts and transpositions."""
        while dtype_of(x) in _ROUNDED and (call := site.source(x, ops.astype, ops.permute_dims, readers=None)):
            if call.op is ops.permute_dims:
                axes = validate.axes(call.attrs["axes"] or tuple(reversed(range(len(order)))), len(order))
                order = [axes[axis] for axis in order]
            x = call.args[0]
        return _Weights(x, tuple(order)) if isinstance(x, Constant) and dtype_of(x) in _ROUNDED else None

    @property
    def values(self) -> Array:
        return self.constant.data.transpose(self.order)


class _Quantizer:
    def __init__(self, format: Format, dots: Collection[tuple[str, str]]) -> None:
        self._format = format
        self._parts: dict[_Weights, list[Constant]] = {}
        self.layers: list[tuple[Any, ...]] = []
        # Signed and unsigned codes give the same sums, and Arm's older cores multiply only signed ones.
        self._codes = "int8" if ("int8", "int8") in dots and ("uint8", "int8") not in dots else "uint8"
        self._activations = format.activations if (format.activations, format.activations) in dots else None

    def _takes(self, site: CallSite, weights: _Weights | None) -> bool:
        if weights is None or not {dtype_of(site), dtype_of(site.args[0])} <= set(_ROUNDED):
            return False
        if weights not in self._parts:
            shape = weights.values.shape
            matrix = np.ascontiguousarray(weights.values, np.float32).reshape(shape[0], math.prod(shape[1:]))
            parts = self._format.encode(matrix) if matrix.size and np.isfinite(matrix).all() else None
            self._parts[weights] = [Constant(part, weights.constant.vdevice) for part in parts or ()]
            stored, error = (
                (self._format.name, self._error(parts, matrix)) if parts else (dtype_of(weights.constant), 0.0)
            )
            self.layers.append((site.op.name.removeprefix("nn."), weights.constant.data.shape, stored, error))
        return bool(self._parts[weights])

    def _error(self, parts: Sequence[Array], matrix: Array) -> float:
        """The root mean square of the rounding over that of the weights, on some outputs."""
        step, tensors = -(-len(matrix) // _MEASURED_OUTPUTS), [Tensor(x.shape, x.dtype.name) for x in parts]
        exact = matrix[::step].astype(np.float64)
        axes, _, value = compute(exact.shape, lambda n, k: self._format.decode(tensors, n * step, k)).definition
        misses = evaluate(value, axes, dict(zip(tensors, parts, strict=True))).reshape(exact.shape) - exact
        return float(np.linalg.norm(misses) / (np.linalg.norm(exact) or 1))

    def _read(self, site: CallSite, weights: _Weights, element: Callable[..., scalars.Expr]) -> Expr:
        """The tensor that `element`, a method of the format, defines."""
        shape = weights.values.shape

        def definition(*parts: TensorProxy) -> Tensor:
            return compute(shape, lambda output, *rest: element(unwrap(parts), output, arith.ravel(rest, shape[1:])))

        return site.emit_te(definition, *self._parts[weights], primfunc_name_hint=self._format.name)

    def _product(
        self, site: CallSite, weights: _Weights, data: Expr, spanned: int, multiply: Callable[[Expr, Expr, str], Expr]
    ) -> Expr:
        """`multiply(data, weights, dtype of the sums)` in float32. An output reads `data`'s last `spanned` axes."""
        if not isinstance(self._format, IntegerFormat):
            rounded = cast(data, self._activations or dtype_of(data))
            return multiply(rounded, self._read(site, weights, self._format.decode), "float32")
        rounded = ops.nn.round_to_bytes(data, tuple(range(-spanned, 0)), self._codes)
        sums = multiply(rounded[0], self._read(site, weights, self._format.integer), "int32")
        return ops.nn.rescale(sums, rounded[1], rounded[2], *self._parts[weights][-2:])

    def layer(self, site: CallSite) -> Expr | None:
        if site.op in (ops.linear, ops.matmul) and site.is_sized and rank_of(site.args[1]) == 2:
            return self._linear(site)
        is_faster = isinstance(self._format, IntegerFormat) or self._activations
        return self._convolution(site) if site.op.name in _CONVOLUTIONS and site.is_sized and is_faster else None

    def _linear(self, site: CallSite) -> Expr | None:
        data, weight, *rest = site.args
        weights = _Weights.behind(site, weight, (1, 0) if site.op is ops.matmul else (0, 1))
        if weights is None or not self._takes(site, weights):
            return None
        total = self._product(site, weights, data, 1, lambda x, w, dtype: ops.linear(x, w, None, dtype))
        if rest and not isinstance(rest[0], NoneValue):
            total = ops.add(total, cast(rest[0], "float32"))
        return cast(total, dtype_of(site))

    def _convolution(self, site: CallSite) -> Expr | None:
        (data, weight), attrs, rank = site.args, site.attrs, _CONVOLUTIONS[site.op.name]
        image, filters = (f"{first}{SPATIAL_AXES[rank]}{last}" for first, last in ("NC", "OI"))
        weights = _Weights.behind(site, weight, list(map(attrs["kernel_layout"].index, filters)))
        if weights is None or weights.values.shape[-1] < _FEWEST_CHANNELS or weights.values[:1].size < _FEWEST_TERMS:
            return None
        if not self._takes(site, weights):
            return None
        # Zeros are put around the image before it is rounded, and so become its zero point.
        widths: list[Dim] = [
            width for sides in zip(*padding_sides(attrs["padding"], rank), strict=True) for width in sides
        ]
        data = _relaid(data, attrs["data_layout"], image)
        data = ops.nn.pad(data, [0, 0, *widths, 0, 0]) if any(width != 0 for width in widths) else data
        strides, is_pointwise = (
            validate.integers(attrs["strides"], rank, "strides"),
            set(weights.values.shape[1:-1]) == {1},
        )
        if is_pointwise and set(strides) != {1}:
            data, strides = (
                ops.strided_slice(data, list(range(1, rank + 1)), [0] * rank, shape_of(data)[1:-1], strides),
                (1,) * rank,
            )

        def convolve(x: Expr, w: Expr, dtype: str) -> Expr:
            result: Expr = site.op(x, w, strides, 0, attrs["dilation"], attrs["groups"], image, filters, None, dtype)
            return result

        total = self._product(site, weights, data, 1 if is_pointwise else rank + 1, convolve)
        return cast(_relaid(total, image, attrs["out_layout"] or attrs["data_layout"]), dtype_of(site))

    def lookup(self, site: CallSite) -> Expr | None:
        if site.op is not ops.nn.embedding or not site.is_sized or rank_of(site.args[0]) != 2:
            return None
        weights = _Weights.behind(site, site.args[0], (0, 1))
        if weights is None or not self._parts.get(weights):
            return None
        return cast(ops.nn.embedding(self._read(site, weights, self._format.decode), site.args[1]), dtype_of(site))


def _relaid(x: Expr, layout: str, wanted: str) -> Expr:
    return x if layout == wanted else ops.permute_dims(x, list(map(layout.index, wanted)))


def quantize_weights(module: Module, format: Format, dots: Collection[tuple[str, str]] = ()) -> Module:
    """`dots` are the pairs of narrow dtypes that the target has a dot instruction for.

    The module's attribute "layers" gets the operator, the shape, the format and the relative error of each weight.
    """
    quantizer = _Quantizer(format, dots)
    rounded = rewrite_calls(rewrite_calls(module, quantizer.layer), quantizer.lookup)
    return module if rounded is module else rounded.with_attr("layers", tuple(quantizer.layers))
