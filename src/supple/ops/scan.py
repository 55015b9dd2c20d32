"""Running sums and products. As in PyTorch on the CPU, float32 accumulates in float64, and half types in float32."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from supple import dtypes, ops
from supple.ir.expr import Expr as Value
from supple.ir.values import dtype_of, reshaped, shape_of
from supple.kernel.expr import Buffer, Expr, Load, Operand
from supple.kernel.loops import Loops
from supple.kernel.scalar import apply, cast, const
from supple.kernel.tensor import Tensor, procedure
from supple.ops import validate
from supple.ops.define import gradient_of, operator
from supple.ops.lines import Lines


@dataclass(frozen=True)
class Scan:
    """What a scan computes, apart from the order of its loops."""

    op: str
    lines: Lines
    dtype: str
    exclusive: bool

    @property
    def identity(self) -> Expr:
        """What an accumulator starts from, in the accumulator's dtype. Bools are counted."""
        wide = {"float32": "float64", "bool": "int64"}.get(self.dtype) or dtypes.widened(self.dtype)
        return const(int(self.op == "mul"), wide)

    def step(self, loops: Loops, total: Load, source: Buffer, result: Buffer, offset: Operand) -> None:
        """Takes the element at `offset` into `total`, which is an element of a scratch buffer."""
        assert isinstance(total.buffer, Buffer)
        element = cast(cast(source[offset], self.dtype), total.dtype)
        before = loops.let("before", total)
        after = loops.let("after", apply(self.op, before, element))
        loops.store(total.buffer, total.indices, after)
        loops.store(result, offset, cast(before if self.exclusive else after, self.dtype))

    def __call__(self, loops: Loops, inputs: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        with loops.loop("line", self.lines.count) as line:
            total = loops.allocate("total", (), self.identity.dtype)
            loops.store(total, (), self.identity)
            with loops.loop("at", self.lines.length) as at:
                self.step(loops, total[()], inputs[0], results[0], self.lines.offset(line, at))


def _scan(op: str, data: Tensor, axis: int | None, dtype: str | None, exclusive: bool) -> Tensor:
    lines = Lines.along(data.shape, None if axis is None else validate.axis(axis, data.ndim))
    dtype = dtypes.canonical(dtype or data.dtype)
    shape = (data.size,) if axis is None else data.shape
    return procedure([data], [(shape, dtype)], Scan(op, lines, dtype, bool(exclusive)))[0]


@operator()
def cumsum(data: Tensor, axis: int | None = None, dtype: str | None = None, exclusive: bool = False) -> Tensor:
    """The running sum along `axis`, or along the flattened tensor. If `exclusive`, each element leaves itself out."""
    return _scan("add", data, axis, dtype, exclusive)


@operator()
def cumprod(data: Tensor, axis: int | None = None, dtype: str | None = None, exclusive: bool = False) -> Tensor:
    """The running product along `axis`, or along the flattened tensor. If `exclusive`, each leaves itself out."""
    return _scan("mul", data, axis, dtype, exclusive)


def _from_the_end(x: Value, axis: int, exclusive: bool) -> Value:
    return ops.flip(cumsum(ops.flip(x, axis), axis, None, exclusive), axis)


@gradient_of(cumsum)
def _cumsum_gradient(
    gradient: Value, result: Value, data: Value, axis: int | None, dtype: str | None, exclusive: bool
) -> list[Value]:
    return [reshaped(_from_the_end(gradient, axis or 0, exclusive), shape_of(data))]


@gradient_of(cumprod)
def _cumprod_gradient(
    gradient: Value, result: Value, data: Value, axis: int | None, dtype: str | None, exclusive: bool
) -> list[Value]:
    """An element before the first zero is divided out. That zero is left out, and what follows counts for nothing."""
    x, along = ops.astype(reshaped(data, shape_of(result)), dtype_of(result)), axis or 0
    zeros = cumsum(is_zero := ops.equal(x, 0), along, "int64")
    is_first = is_zero & ops.equal(zeros, 1)
    without = cumprod(ops.where(is_first, 1, x), along, None, exclusive)
    before, at = (_from_the_end(gradient * products, along, exclusive) for products in (result, without))
    return [reshaped(ops.where(ops.equal(zeros, 0), before / x, ops.where(is_first, at, 0)), shape_of(data))]
