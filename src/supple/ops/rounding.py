"""The two ends of an integer product: activations become bytes, and the sums become floats again."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from supple.arith import Dim
from supple.errors import SuppleValueError
from supple.kernel.expr import Expr
from supple.kernel.scalar import apply, cast, const, fma, reinterpret
from supple.kernel.tensor import Tensor, compute
from supple.ops import validate
from supple.ops.broadcasting import converted, elementwise
from supple.ops.define import operator
from supple.ops.reductions import reduced
from supple.ops.validate import FLOAT, Axes

_SPARE_STEP = 0.1  # The zero point is rounded too, and the largest value must still round to the last code
_SMALLEST_SCALE = 1e-37  # whose inverse is finite


def _furthest(x: Tensor, axes: Sequence[int], bits: str, zero: int) -> Tensor:
    """An end of the range. As integers, the bits of floats of one sign have their order, with NaN beyond infinity, and
    a maximum is one instruction. Signed ones rank the positive floats highest, and unsigned ones the negative."""
    largest = reduced("max", elementwise(lambda value: reinterpret(value, bits), x, result=bits), axes)
    return elementwise(lambda end: reinterpret(apply("max", end, zero), "float32"), largest, result="float32")


@operator("nn", internal=True)
def round_to_bytes(data: Tensor, axes: Axes, dtype: str, steps: int = 255) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, with a float32 scale and an int32 zero point for each range over `axes`: `(codes - zero) * scale`.

    Codes of int16 may have more `steps` than a byte. A range always holds 0. If it is not finite then neither is its
    scale, and so neither is any product.
    """
    validate.choice(dtype, ("uint8", "int8", "int16"), "dtype")
    FLOAT.check(data.dtype)
    x, along, lowest = converted(data, "float32"), validate.axes(axes, data.ndim), -128 if dtype == "int8" else 0
    step = 1 / (validate.integer(steps, "steps", 1) - _SPARE_STEP)
    low, high = _furthest(x, along, "uint32", 1 << 31), _furthest(x, along, "int32", 0)
    scale = elementwise(lambda a, b: apply("max", b * step - a * step, _SMALLEST_SCALE), low, high)
    inverse = elementwise(lambda size: 1 / size, scale)
    zero = elementwise(lambda a, factor: apply("round", -a * factor), low, inverse)

    def code(value: Expr, factor: Expr, offset: Expr) -> Expr:
        return cast(cast(fma(value, factor, offset + 0.5), "int32") + lowest, dtype)

    codes = elementwise(code, x, inverse, zero, result=dtype)
    return codes, scale, elementwise(lambda offset: cast(offset, "int32") + lowest, zero, result="int32")


@operator("nn", internal=True)
def spread(data: Tensor, block: int) -> Tensor:
    """Rotates each `block` of the last axis by a Hadamard matrix that is its own inverse. `block` is a power of 4.

    The matrix is a Kronecker power of that for four numbers, which takes each from half of their sum.
    """
    FLOAT.check(data.dtype)
    rounds = validate.integer(block, "block", 1).bit_length() // 2
    if block != 4**rounds or data.ndim == 0 or data.shape[-1] % block != 0:
        raise SuppleValueError(f"block must be a power of 4 that divides the last axis, not {block}")

    def mixed(x: Tensor, gap: int) -> Tensor:
        def element(*index: Dim) -> Expr:
            first = index[-1] // (4 * gap) * (4 * gap) + index[-1] % gap
            a, b, c, d = (x[*index[:-1], first + at * gap] for at in range(4))
            return fma((a + b) + (c + d), const(0.5, x.dtype), -x[index])

        return compute(x.shape, element, x.dtype)

    return reduce(mixed, (4**at for at in reversed(range(rounds))), converted(data, "float32"))


@operator("nn", internal=True)
def rescale(sums: Tensor, scale: Tensor, zero: Tensor, weight_scale: Tensor, weight_sums: Tensor) -> Tensor:
    """The float32 product, from the int32 `sums` of codes times integer weights. The operands broadcast."""
    validate.same_dtype((sums, zero, weight_sums), validate.INTEGER)
    validate.same_dtype((scale, weight_scale), FLOAT)
    exact = elementwise(lambda total, offset, weights: total - offset * weights, sums, zero, weight_sums)
    return elementwise(lambda total, a, b: total * b * a, converted(exact, scale.dtype), scale, weight_scale)
