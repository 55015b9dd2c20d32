"""Stores the constant weights of matrix products and convolutions in a narrow format. No calibration data is needed.

A product reads its weights through the format's definition, which fusion composes into it. With an integer format its
other operand is rounded to 8 bits when the program runs: each row by its own range, and under a window of several
pixels, each image. Zero weights lengthen a run of terms to what the format's instructions take whole. Convolutions are
taken only where their arithmetic gets faster, since their weights are small.

A layer is left alone if it is in float64, if it has a weight that is not finite, or if the format declines it. An
embedding that shares its table with a rounded product reads the rounded table too, so that the original is not kept.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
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
CONVOLUTIONS = {f"nn.conv{rank}d": rank for rank in SPATIAL_AXES}
# In float32 multiply-adds: a narrow one on the slowest CPU that has it, rescaling an output, and rounding an input.
_NARROW_TERM, _RESCALING, _ROUNDING = 0.5, 8, 16
# For an output of a convolution. A shorter sum has too few terms for their errors to average out.
_FEWEST_TERMS = 96
_FEWEST_LENGTHENED = 32  # inputs of a matrix
_MEASURED_OUTPUTS = 8


def order_before(permutation: CallSite, order: Sequence[int]) -> list[int]:
    """The axes of the operand of a `permute_dims` that are `order` in its result."""
    axes = validate.axes(permutation.attrs["axes"] or tuple(reversed(range(len(order)))), len(order))
    return [axes[axis] for axis in order]


@dataclass(frozen=True)
class _Weights:
    """A constant, and the order of its axes that puts the outputs first, and the input channels last."""

    constant: Constant
    order: tuple[int, ...]
    zeros: tuple[int, ...] = ()  # after the end of each of the last axes

    @staticmethod
    def behind(site: CallSite, x: Expr, order: Sequence[int]) -> _Weights | None:
        """The constant that `x` is made from by casts and transpositions."""
        while dtype_of(x) in _ROUNDED and (call := site.source(x, ops.astype, ops.permute_dims, readers=None)):
            if call.op is ops.permute_dims:
                order = order_before(call, order)
            x = call.args[0]
        return _Weights(x, tuple(order)) if isinstance(x, Constant) and dtype_of(x) in _ROUNDED else None

    @property
    def values(self) -> Array:
        return self.constant.data.transpose(self.order)

    @property
    def margins(self) -> tuple[int, ...]:
        return (0,) * (len(self.order) - len(self.zeros)) + self.zeros

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size + more for size, more in zip(self.values.shape, self.margins, strict=True))

    def matrix(self) -> Array:
        whole = np.pad(self.values, [(0, more) for more in self.margins]) if any(self.zeros) else self.values
        return np.ascontiguousarray(whole, np.float32).reshape(self.shape[0], math.prod(self.shape[1:]))

    def in_runs_of(self, multiple: int) -> _Weights:
        """With the fewest zeros that make the last axis a multiple."""
        return replace(self, zeros=(-self.values.shape[-1] % multiple,))

    def in_rows_of(self, multiple: int) -> _Weights:
        """With the fewest zeros that make the last two axes together a multiple."""
        taps, channels = self.values.shape[-2:]
        choices = (
            replace(self, zeros=(-taps % (multiple // math.gcd(multiple, channels + more)), more))
            for more in range(multiple)
        )
        return min(choices, key=lambda x: math.prod(x.shape))


def code_dtype(dots: Collection[tuple[str, str]]) -> str:
    """Signed and unsigned codes give the same sums, and Arm's older cores multiply only signed ones."""
    return "int8" if ("int8", "int8") in dots and ("uint8", "int8") not in dots else "uint8"


class _Quantizer:
    def __init__(self, format: Format, dots: Collection[tuple[str, str]]) -> None:
        self._format = format
        self._parts: dict[_Weights, list[Constant]] = {}
        self.layers: list[tuple[Any, ...]] = []
        self._codes = code_dtype(dots)
        self._multiple = format.multiple if isinstance(format, IntegerFormat) else 1
        self._activations = format.activations if (format.activations, format.activations) in dots else None

    def _takes(self, site: CallSite, weights: _Weights | None) -> bool:
        if weights is None or not {dtype_of(site), dtype_of(site.args[0])} <= set(_ROUNDED):
            return False
        if weights not in self._parts:
            matrix = weights.matrix()
            parts = self._encode(matrix, weights) if matrix.size and np.isfinite(matrix).all() else None
            self._parts[weights] = [Constant(part, weights.constant.vdevice) for part in parts or ()]
            stored, error = (
                (self._format.name, self._error(parts, matrix)) if parts else (dtype_of(weights.constant), 0.0)
            )
            self.layers.append((site.op.name.removeprefix("nn."), weights.constant.data.shape, stored, error))
        return bool(self._parts[weights])

    def _encode(self, matrix: Array, weights: _Weights) -> Sequence[Array] | None:
        if isinstance(self._format, IntegerFormat):
            return self._format.encode(matrix, math.prod(weights.shape[1:-1]))
        return self._format.encode(matrix)

    def _error(self, parts: Sequence[Array], matrix: Array) -> float:
        """The root mean square of the rounding over that of the weights, on some outputs."""
        step, tensors = -(-len(matrix) // _MEASURED_OUTPUTS), [Tensor(x.shape, x.dtype.name) for x in parts]
        exact = matrix[::step].astype(np.float64)
        axes, _, value = compute(exact.shape, lambda n, k: self._format.decode(tensors, n * step, k)).definition
        misses = evaluate(value, axes, dict(zip(tensors, parts, strict=True))).reshape(exact.shape) - exact
        return float(np.linalg.norm(misses) / (np.linalg.norm(exact) or 1))

    def _read(
        self, site: CallSite, weights: _Weights, element: Callable[..., scalars.Expr], shape: Sequence[int]
    ) -> Expr:
        """The tensor that `element`, a method of the format, defines."""

        def definition(*parts: TensorProxy) -> Tensor:
            return compute(shape, lambda output, *rest: element(unwrap(parts), output, arith.ravel(rest, shape[1:])))

        return site.emit_te(definition, *self._parts[weights], primfunc_name_hint=self._format.name)

    def _product(
        self, site: CallSite, weights: _Weights, data: Expr, spanned: int, multiply: Callable[[Expr, Expr, str], Expr]
    ) -> Expr:
        """`multiply(data, weights, dtype of the sums)` in float32. An output reads `data`'s last `spanned` axes."""
        if not isinstance(self._format, IntegerFormat):
            rounded = cast(data, self._activations or dtype_of(data))
            return multiply(rounded, self._read(site, weights, self._format.decode, weights.shape), "float32")
        rounded = ops.nn.round_to_bytes(data, tuple(range(-spanned, 0)), self._codes)
        sums = multiply(rounded[0], self._read(site, weights, self._format.integer, weights.shape), "int32")
        return ops.nn.rescale(sums, rounded[1], rounded[2], *self._parts[weights][-2:])

    def layer(self, site: CallSite) -> Expr | None:
        if site.op in (ops.linear, ops.matmul) and site.is_sized and rank_of(site.args[1]) == 2:
            return self._linear(site)
        is_faster = isinstance(self._format, IntegerFormat) or self._activations
        return self._convolution(site) if site.op.name in CONVOLUTIONS and site.is_sized and is_faster else None

    def _matrix(self, site: CallSite, x: Expr, order: Sequence[int]) -> _Weights | None:
        weights = _Weights.behind(site, x, order)
        is_long = weights is not None and weights.shape[1] >= _FEWEST_LENGTHENED
        return weights.in_runs_of(self._multiple) if weights and is_long else weights

    def _linear(self, site: CallSite) -> Expr | None:
        data, weight, *rest = site.args
        weights = self._matrix(site, weight, (1, 0) if site.op is ops.matmul else (0, 1))
        if weights is None or not self._takes(site, weights):
            return None
        data = _padded(data, [(0, 0)] * (rank_of(data) - 1) + [(0, weights.margins[-1])])
        total = self._product(site, weights, data, 1, lambda x, w, dtype: ops.linear(x, w, None, dtype))
        if rest and not isinstance(rest[0], NoneValue):
            total = ops.add(total, cast(rest[0], "float32"))
        return cast(total, dtype_of(site))

    def _convolution(self, site: CallSite) -> Expr | None:
        (data, weight), attrs, rank = site.args, site.attrs, CONVOLUTIONS[site.op.name]
        image, filters = (f"{first}{SPATIAL_AXES[rank]}{last}" for first, last in ("NC", "OI"))
        weights = _Weights.behind(site, weight, list(map(attrs["kernel_layout"].index, filters)))
        if weights is None:
            return None
        strides, gaps = (validate.integers(attrs[name], rank, name) for name in ("strides", "dilation"))
        is_pointwise, groups = set(weights.shape[1:-1]) == {1}, attrs["groups"]
        if groups == 1:  # the pixels of a row, with all their channels, are then one run of terms
            weights = (weights.in_rows_of if gaps[-1] == 1 and not is_pointwise else weights.in_runs_of)(self._multiple)
        elif weights.shape[-1] % max(self._multiple, 2):  # as in a depthwise one, whose terms do not lie side by side
            return None
        if not _pays(weights, groups, 1 if is_pointwise else math.prod(strides)) or not self._takes(site, weights):
            return None
        # Zeros are put around the image before it is rounded, and so become its zero point.
        before, after = padding_sides(attrs["padding"], rank)
        sides = zip((0, *before, 0), (0, *after, 0), weights.margins, strict=True)
        data = _padded(_relaid(data, attrs["data_layout"], image), [(a, b + more) for a, b, more in sides])
        if is_pointwise and set(strides) != {1}:
            data, strides = (
                ops.strided_slice(data, list(range(1, rank + 1)), [0] * rank, shape_of(data)[1:-1], strides),
                (1,) * rank,
            )

        def convolve(x: Expr, w: Expr, dtype: str) -> Expr:
            result: Expr = site.op(x, w, strides, 0, gaps, groups, image, filters, None, dtype)
            return result

        total = self._product(site, weights, data, 1 if is_pointwise else rank + 1, convolve)
        return cast(_relaid(total, image, attrs["out_layout"] or attrs["data_layout"]), dtype_of(site))

    def lookup(self, site: CallSite) -> Expr | None:
        if site.op is not ops.nn.embedding or not site.is_sized or rank_of(site.args[0]) != 2:
            return None
        weights = self._matrix(site, site.args[0], (0, 1))
        if weights is None or not self._parts.get(weights):
            return None
        table = self._read(site, weights, self._format.decode, weights.values.shape)
        return cast(ops.nn.embedding(table, site.args[1]), dtype_of(site))


def _pays(weights: _Weights, groups: Dim, pixels: int) -> bool:
    """Whether a convolution saves more than it takes to round its input, which has `pixels` for each of its own."""
    terms = math.prod(weights.values.shape[1:])
    saved = terms - _NARROW_TERM * math.prod(weights.shape[1:]) - _RESCALING
    return (
        terms >= _FEWEST_TERMS
        and isinstance(groups, int)
        and weights.shape[0] * saved > _ROUNDING * groups * weights.shape[-1] * pixels
    )


def _padded(x: Expr, sides: Sequence[tuple[Dim, Dim]]) -> Expr:
    widths = [width for pair in sides for width in pair]
    return ops.nn.pad(x, widths) if any(width != 0 for width in widths) else x


def _relaid(x: Expr, layout: str, wanted: str) -> Expr:
    return x if layout == wanted else ops.permute_dims(x, list(map(layout.index, wanted)))


def quantize_weights(module: Module, format: Format, dots: Collection[tuple[str, str]] = ()) -> Module:
    """`dots` are the pairs of narrow dtypes that the target has a dot instruction for.

    The module's attribute "layers" gets the operator, the shape, the format and the relative error of each weight.
    """
    quantizer = _Quantizer(format, dots)
    rounded = rewrite_calls(rewrite_calls(module, quantizer.layer), quantizer.lookup)
    return module if rounded is module else rounded.with_attr("layers", tuple(quantizer.layers))
