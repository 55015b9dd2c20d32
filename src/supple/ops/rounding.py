"""The two ends of an integer product: activations become bytes, and the sums become floats again."""

from __future__ import annotations

from supple import dtypes
from supple.kernel.expr import Expr
from supple.kernel.scalar import apply, cast, fma
from supple.kernel.tensor import Tensor
from supple.ops import validate
from supple.ops.broadcasting import converted, elementwise
from supple.ops.define import operator
from supple.ops.reductions import reduced
from supple.ops.validate import FLOAT, Axes

_STEPS = 254.9  # over a range. The zero point is rounded too, and the largest value must still be below 255.5
_SMALLEST_SCALE = 1e-37  # whose inverse is finite


@operator("nn", internal=True)
def round_to_bytes(data: Tensor, axes: Axes, dtype: str) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, with a float32 scale and an int32 zero point for each range over `axes`: `(codes - zero) * scale`.

    A range always holds 0. If it is not finite then neither is its scale, and so neither is any product.
    """
    validate.choice(dtype, ("uint8", "int8"), "dtype")
    FLOAT.check(data.dtype)
    x, along, lowest = converted(data, "float32"), validate.axes(axes, data.ndim), int(dtypes.limits(dtype)[0])
    low = elementwise(lambda end: apply("min", end, 0), reduced("min", x, along))
    high = elementwise(lambda end: apply("max", end, 0), reduced("max", x, along))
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
