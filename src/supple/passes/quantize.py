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
from functools import partial, reduce
from typing import Any

import numpy as np

from supple import arith, ops
from supple.arith import Dim
from supple.formats.base import Chooser, Format, IntegerFormat
from supple.ir.expr import Constant, Expr, NoneValue
from supple.ir.module import Module
from supple.ir.types import TensorType
from supple.ir.values import cast, dtype_of, rank_of, relaid, shape_of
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
_MOST_STEPS = 2047  # of activations in 16 bits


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
    output_axes: int = 1  # or two, in a stack of matrices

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
        outer = self.output_axes
        whole = np.pad(self.values, [(0, more) for more in self.margins]) if any(self.zeros) else self.values
        return np.ascontiguousarray(whole, np.float32).reshape(
            math.prod(self.shape[:outer]), math.prod(self.shape[outer:])
        )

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


@dataclass(frozen=True)
class _Stored:
    format: Format
    weights: _Weights  # with the zeros that the format needs
    parts: Sequence[Constant]

    @property
    def block(self) -> int:
        """Of the inputs that are rotated together."""
        is_rotated = isinstance(self.format, IntegerFormat) and self.format.is_rotated
        return _block_of(self.weights.shape[-1]) if is_rotated else 1


def _block_of(inputs: int) -> int:
    return next(block for block in (256, 64, 16, 4, 1) if inputs % block == 0)


def _rotated(matrix: Array, block: int) -> Array:
    """What `nn.spread` gives."""
    if block == 1:
        return matrix
    rotation = reduce(np.kron, [0.5 - np.eye(4, dtype=np.float32)] * (block.bit_length() // 2))
    rotated: Array = (matrix.reshape(-1, block) @ rotation).reshape(matrix.shape)
    return rotated


def _error(format: Format, parts: Sequence[Array], matrix: Array) -> float:
    """The root mean square of the rounding over that of the weights, on some outputs."""
    step, tensors = -(-len(matrix) // _MEASURED_OUTPUTS), [Tensor(x.shape, x.dtype.name) for x in parts]
    exact = matrix[::step].astype(np.float64)
    axes, _, value = compute(exact.shape, lambda n, k: format.decode(tensors, n * step, k)).definition
    misses = evaluate(value, axes, dict(zip(tensors, parts, strict=True))).reshape(exact.shape) - exact
    return float(np.linalg.norm(misses) / (np.linalg.norm(exact) or 1))


@dataclass(frozen=True)
class _Member:
    """The part of one matrix in a stack. Its number stays an index of its own, so that a lookup can take its place."""

    stack: Tensor
    number: Dim

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.stack.shape[1:]

    def __getitem__(self, index: Dim | tuple[Dim, ...]) -> scalars.Expr:
        return self.stack[self.number, *(index if isinstance(index, tuple) else (index,))]


def _read(site: CallSite, stored: _Stored, element: Callable[..., scalars.Expr], shape: Sequence[int]) -> Expr:
    """The tensor that `element`, a method of the format, defines."""
    outer = stored.weights.output_axes

    def definition(*parts: TensorProxy) -> Tensor:
        def at(*index: Dim) -> scalars.Expr:
            own = [_Member(part, index[0]) for part in unwrap(parts)] if outer > 1 else unwrap(parts)
            return element(own, index[outer - 1], arith.ravel(index[outer:], shape[outer:]))

        return compute(shape, at)

    return site.emit_te(definition, *stored.parts, primfunc_name_hint=stored.format.name)


def _multiple(format: Format) -> int:
    return format.multiple if isinstance(format, IntegerFormat) else 1


class _Quantizer:
    def __init__(self, format: Format | Chooser, dots: Collection[tuple[str, str]]) -> None:
        self._format, self._dots = format, dots
        self._stored: dict[_Weights, _Stored | None] = {}
        self._matrices: dict[_Weights, _Stored | None] = {}
        self.layers: list[tuple[Any, ...]] = []

    def _encoded(self, site: CallSite, format: Format, weights: _Weights) -> _Stored | None:
        if weights not in self._stored:
            matrix, parts = weights.matrix(), None
            if matrix.size and np.isfinite(matrix).all():
                matrix = _rotated(matrix, _Stored(format, weights, ()).block)
                taps = math.prod(weights.shape[weights.output_axes : -1])
                parts = format.encode(matrix, taps) if isinstance(format, IntegerFormat) else format.encode(matrix)
            outputs = weights.shape[: weights.output_axes]
            constants = [Constant(x.reshape(*outputs, *x.shape[1:]), weights.constant.vdevice) for x in parts or ()]
            self._stored[weights] = _Stored(format, weights, constants) if parts else None
            kept = (format.name, _error(format, parts, matrix)) if parts else (dtype_of(weights.constant), 0.0)
            self.layers.append((site.op.name.removeprefix("nn."), weights.constant.data.shape, *kept))
        return self._stored[weights]

    def _matrix(self, site: CallSite, weights: _Weights | None) -> _Stored | None:
        if weights is not None and weights not in self._matrices:
            format = self._format if isinstance(self._format, Format) else self._format(weights.values)
            is_long = format is not None and weights.shape[-1] >= _FEWEST_LENGTHENED
            padded = weights.in_runs_of(_multiple(format)) if format and is_long else weights
            self._matrices[weights] = self._encoded(site, format, padded) if format else None
        return self._matrices[weights] if weights else None

    def _activations(self, format: Format) -> str | None:
        return format.activations if (format.activations, format.activations) in self._dots else None

    def _codes(self, stored: _Stored) -> tuple[str, int]:
        """The dtype and the steps of the activations. Where the CPU must multiply 16 bits, more steps cost nothing."""
        assert isinstance(stored.format, IntegerFormat)
        has_bytes = not {("uint8", "int8"), ("int8", "int8")}.isdisjoint(self._dots)
        if stored.format.is_full_range and not has_bytes and ("int16", "int16") in self._dots:
            return "int16", min(_MOST_STEPS, (1 << 31) // (128 * stored.weights.shape[-1]))
        return code_dtype(self._dots), 255

    def _product(
        self,
        site: CallSite,
        stored: _Stored,
        data: Expr,
        spanned: int,
        multiply: Callable[[Expr, Expr, str], Expr],
        by_output: Callable[[Constant], Expr] = lambda values: values,
    ) -> Expr:
        """`multiply(data, weights, dtype of the sums)` in float32. An output reads `data`'s last `spanned` axes.

        `by_output` lines up with the sums what has one value for each output.
        """
        format, shape = stored.format, stored.weights.shape
        if not isinstance(format, IntegerFormat):
            rounded = cast(data, self._activations(format) or dtype_of(data))
            return multiply(rounded, _read(site, stored, format.decode, shape), "float32")
        rounded = ops.nn.round_to_bytes(_spread(data, stored.block), tuple(range(-spanned, 0)), *self._codes(stored))
        sums = multiply(rounded[0], _read(site, stored, format.integer, shape), "int32")
        return ops.nn.rescale(sums, rounded[1], rounded[2], *map(by_output, stored.parts[-2:]))

    def layer(self, site: CallSite) -> Expr | None:
        if site.op not in (ops.linear, ops.matmul) and site.op.name not in CONVOLUTIONS:
            return None
        if not site.is_sized or not {dtype_of(site), dtype_of(site.args[0])} <= set(_ROUNDED):
            return None
        if site.op.name not in CONVOLUTIONS:
            return self._experts(site) if site.op is ops.matmul and rank_of(site.args[1]) == 3 else self._linear(site)
        is_faster = isinstance(format := self._format, IntegerFormat) or (
            isinstance(format, Format) and self._activations(format)
        )
        return self._convolution(site, format) if isinstance(format, Format) and is_faster else None

    def _linear(self, site: CallSite) -> Expr | None:
        data, weight, *rest = site.args
        order = (1, 0) if site.op is ops.matmul else (0, 1)
        if rank_of(weight) != 2 or not (stored := self._matrix(site, _Weights.behind(site, weight, order))):
            return None
        total = self._product(site, stored, _lengthened(data, stored), 1, lambda x, w, to: ops.linear(x, w, None, to))
        if rest and not isinstance(rest[0], NoneValue):
            total = ops.add(total, cast(rest[0], "float32"))
        return cast(total, dtype_of(site))

    def _experts(self, site: CallSite) -> Expr | None:
        """A product with a stack of matrices, or with those of a stack that data chooses."""
        data, stack = site.args
        lookup = site.source(stack, ops.take, readers=None)
        if lookup and (lookup.attrs["axis"] != 0 or not isinstance(lookup.args[1].type, TensorType)):
            return None
        stack = lookup.args[0] if lookup else stack
        weights = _Weights.behind(site, stack, (0, 2, 1)) if rank_of(stack) == 3 and rank_of(data) > 1 else None
        if weights is None or not (stored := self._matrix(site, replace(weights, output_axes=2))):
            return None

        def chosen(x: Expr) -> Expr:
            return ops.take(x, lookup.args[1], **lookup.attrs) if lookup else x

        def multiply(x: Expr, matrices: Expr, dtype: str) -> Expr:
            return ops.matmul(x, chosen(ops.permute_dims(matrices, (0, 2, 1))), dtype)

        def by_output(values: Constant) -> Expr:
            return ops.expand_dims(chosen(values), -2)

        return cast(self._product(site, stored, _lengthened(data, stored), 1, multiply, by_output), dtype_of(site))

    def _convolution(self, site: CallSite, format: Format) -> Expr | None:
        (data, weight), attrs, rank = site.args, site.attrs, CONVOLUTIONS[site.op.name]
        image, filters = (f"{first}{SPATIAL_AXES[rank]}{last}" for first, last in ("NC", "OI"))
        weights = _Weights.behind(site, weight, list(map(attrs["kernel_layout"].index, filters)))
        if weights is None:
            return None
        strides, gaps = (validate.integers(attrs[name], rank, name) for name in ("strides", "dilation"))
        is_pointwise, groups, multiple = set(weights.shape[1:-1]) == {1}, attrs["groups"], _multiple(format)
        if groups == 1:  # the pixels of a row, with all their channels, are then one run of terms
            weights = (weights.in_rows_of if gaps[-1] == 1 and not is_pointwise else weights.in_runs_of)(multiple)
        elif weights.shape[-1] % max(multiple, 2):  # as in a depthwise one, whose terms do not lie side by side
            return None
        if not _pays(weights, groups, 1 if is_pointwise else math.prod(strides)):
            return None
        if not (stored := self._encoded(site, format, weights)):
            return None
        # Zeros are put around the image before it is rounded, and so become its zero point.
        before, after = padding_sides(attrs["padding"], rank)
        sides = zip((0, *before, 0), (0, *after, 0), weights.margins, strict=True)
        data = _padded(relaid(data, attrs["data_layout"], image), [(a, b + more) for a, b, more in sides])
        if is_pointwise and set(strides) != {1}:
            data, strides = (
                ops.strided_slice(data, list(range(1, rank + 1)), [0] * rank, shape_of(data)[1:-1], strides),
                (1,) * rank,
            )

        def convolve(x: Expr, w: Expr, dtype: str) -> Expr:
            result: Expr = site.op(x, w, strides, 0, gaps, groups, image, filters, None, dtype)
            return result

        total = self._product(site, stored, data, 1 if is_pointwise else rank + 1, convolve)
        return cast(relaid(total, image, attrs["out_layout"] or attrs["data_layout"]), dtype_of(site))

    def lookup(self, takes_all: bool, site: CallSite) -> Expr | None:
        if site.op is not ops.nn.embedding or not site.is_sized or rank_of(site.args[0]) != 2:
            return None
        weights = _Weights.behind(site, site.args[0], (0, 1))
        if weights is None or not (stored := self._matrix(site, weights) if takes_all else self._matrices.get(weights)):
            return None
        table = _read(site, stored, stored.format.decode, (weights if stored.block == 1 else stored.weights).shape)
        rows = _spread(ops.nn.embedding(table, site.args[1]), stored.block)
        whole = shape_of(rows)[-1] == weights.shape[1]
        return cast(rows if whole else ops.narrow(rows, -1, 0, weights.shape[1]), dtype_of(site))


def _spread(x: Expr, block: int) -> Expr:
    return x if block == 1 else ops.nn.spread(x, block)


def _lengthened(x: Expr, stored: _Stored) -> Expr:
    return _padded(x, [(0, 0)] * (rank_of(x) - 1) + [(0, stored.weights.margins[-1])])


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


def quantize_weights(
    module: Module, format: Format | Chooser, dots: Collection[tuple[str, str]] = (), all_tables: bool = False
) -> Module:
    """`dots` are the pairs of narrow dtypes that the target has a dot instruction for. With `all_tables`, an embedding
    is taken even if no product shares it.

    The module's attribute "layers" gets the operator, the shape, the format and the relative error of each weight.
    """
    quantizer = _Quantizer(format, dots)
    rounded = rewrite_calls(rewrite_calls(module, quantizer.layer), partial(quantizer.lookup, all_tables))
    return module if rounded is module else rounded.with_attr("layers", tuple(quantizer.layers))
