"""The two ends of an integer product: activations become bytes, and the sums become floats again."""

from __future__ import annotations

from collections.abc import Sequence

from supple import dtypes
from supple.kernel.expr import Expr
from supple.kernel.scalar import apply, cast, fma, reinterpret
from supple.kernel.tensor import Tensor
from supple.ops import validate
from supple.ops.broadcasting import converted, elementwise
from supple.ops.define import operator
from supple.ops.reductions import reduced
from supple.ops.validate import FLOAT, Axes

_STEPS = 254.9  # over a range. The zero point is rounded too, and the largest value must still be below 255.5
_SMALLEST_SCALE = 1e-37  # whose inverse is finite


def _furthest(x: Tensor, axes: Sequence[int], bits: str, zero: int) -> Tensor:
    """An end of the range. As integers, the bits of floats of one sign have their order, with NaN beyond infinity, and
    a maximum is one instruction. Signed ones rank the positive floats highest, and unsigned ones the negative."""
    largest = reduced("max", elementwise(lambda value: reinterpret(value, bits), x, result=bits), axes)
    return elementwise(lambda end: reinterpret(apply("max", end, zero), "float32"), largest, result="float32")


@operator("nn", internal=True)
def round_to_bytes(data: Tensor, axes: Axes, dtype: str) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, with a float32 scale and an int32 zero point for each range over `axes`: `(codes - zero) * scale`.

    A range always holds 0. If it is not finite then neither is its scale, and so neither is any product.
    """
    validate.choice(dtype, ("uint8", "int8"), "dtype")
    FLOAT.check(data.dtype)
    x, along, lowest = converted(data, "float32"), validate.axes(axes, data.ndim), int(dtypes.limits(dtype)[0])
    low, high = _furthest(x, along, "uint32", 1 << 31), _furthest(x, along, "int32", 0)
    scale = elementwise(lambda a, b: apply("max", b * (1 / _STEPS) - a * (1 / _STEPS), _SMALLEST_SCALE), low, high)
    inverse = elementwise(lambda step: 1 / step, scale)
    zero = elementwise(lambda a, factor: apply("round", -a * factor), low, inverse)

    def code(value: Expr, factor: Expr, offset: Expr) -> Expr:
        return cast(cast(fma(value, factor, offset + 0.5), "int32") + lowest, dtype)

    codes = elementwise(code, x, inverse, zero, result=dtype)
    return codes, scale, elementwise(lambda offset: cast(offset, "int32") + lowest, zero, result="int32")


@operator("nn", internal=True)
def rescale(sums: Tensor, scale: Tensor, zero: Tensor, weight_scale: Tensor, weight_sums: Tensor) -> Tensor:
    """The float32 product, from the int32 `sums` of codes times integer weights. The operands broadcast."""
    validate.same_dtype((sums, zero, weight_sums), validate.INTEGER)
    validate.same_dtype((scale, weight_scale), FLOAT)
    exact = elementwise(lambda total, offset, weights: total - offset * weights, sums, zero, weight_sums)
    return elementwise(lambda total, a, b: total * b * a, converted(exact, scale.dtype), scale, weight_scale)
