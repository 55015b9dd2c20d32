"""Operators that keep, reorder or repeat all elements. Each is a bare load at symbolic indices, so it fuses away."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from supple import arith
from supple.arith import Dim
from supple.errors import SuppleValueError
from supple.ir.types import show_shape
from supple.kernel.tensor import Requirement, Tensor, compute, require
from supple.ops import validate
from supple.ops.broadcasting import broadcast_index, require_broadcast
from supple.ops.define import gradient_of, operator
from supple.ops.reductions import replaced
from supple.ops.validate import Axes, Sizes


def index_map(
    x: Tensor, shape: Sequence[Dim], source: Callable[..., Iterable[Dim]], checks: Iterable[Requirement] = ()
) -> Tensor:
    """The tensor whose element at `index` is that of `x` at `source(*index)`."""
    if 0 in shape or 0 in x.shape:  # nothing is read, and `source` might divide by the 0
        return compute(shape, lambda *index: 0, x.dtype, checks)
    return compute(shape, lambda *index: x[tuple(source(*index))], x.dtype, checks)


def reshaped(x: Tensor, shape: Sequence[Dim], checks: Iterable[Requirement] = ()) -> Tensor:
    """The elements of `x`, in order, in a shape of the same size."""

    def source(*index: Dim) -> list[Dim]:
        # Groups of axes with equal products map on their own, which keeps divisions off the axes that do not change.
        position: list[Dim] = []
        start = 0
        for stop in range(1, len(shape) + 1):
            size, rest = arith.product(shape[start:stop]), x.shape[len(position) :]
            count = next((n for n in range(len(rest) + 1) if arith.product(rest[:n]) == size), None)
            if count is not None:
                position += arith.unravel(arith.ravel(index[start:stop], shape[start:stop]), rest[:count])
                start = stop
        return [*position, *arith.unravel(arith.ravel(index[start:], shape[start:]), x.shape[len(position) :])]

    return index_map(x, shape, source, checks)


def permuted(x: Tensor, axes: Sequence[int]) -> Tensor:
    if list(axes) == sorted(axes):
        return x
    return index_map(x, [x.shape[axis] for axis in axes], lambda *index: replaced(index, axes, index))


@operator()
def copy(x: Tensor) -> Tensor:
    """The same elements in memory of their own."""
    return compute(x.shape, lambda *index: x[index], x.dtype)


@operator("grad")
def no_grad(input: Tensor) -> Tensor:
    """A copy that `supple.grad` takes for a constant."""
    return index_map(input, input.shape, lambda *index: index)


gradient_of(no_grad)(lambda gradient, result, input: [None])


@operator(reshapes=True)
def reshape(x: Tensor, shape: Sizes) -> Tensor:
    """One size may be -1, and then follows from the others.

    A 0 is an empty axis. Where it cannot be (beside -1, or if `x` is not empty), it is the size that `x` has there.
    """
    sizes = validate.dims(shape, "a size")
    if 0 in sizes and (-1 in sizes or arith.prove_lt(0, x.size)):
        sizes = tuple(x.shape[at] if size == 0 and at < x.ndim else size for at, size in enumerate(sizes))
    message = f"{show_shape(x.shape)} cannot take the shape {show_shape(sizes)}"
    if -1 in sizes:
        stated = [size for size in sizes if size != -1]
        if len(stated) < len(sizes) - 1 or 0 in stated:
            raise SuppleValueError(f"{message}: the size that -1 stands for is ambiguous")
        sizes = replaced(sizes, [sizes.index(-1)], [x.size // arith.product(stated)])
    sizes, checks = validate.shape(sizes)
    return reshaped(x, sizes, checks + require(x.size, "==", arith.product(sizes), message))


@operator(reshapes=True)
def flatten(x: Tensor) -> Tensor:
    return reshaped(x, [x.size])


@operator(reshapes=True)
def squeeze(x: Tensor, axis: Axes | None = None) -> Tensor:
    """Drops the given axes, whose size must be 1, or else all whose size is written as 1."""
    axes = [at for at, size in enumerate(x.shape) if size == 1] if axis is None else validate.axes(axis, x.ndim)
    checks = [
        check
        for at in axes
        for check in require(x.shape[at], "==", 1, f"axis {at} of {show_shape(x.shape)} is not of size 1")
    ]
    kept = [at for at in range(x.ndim) if at not in axes]
    return index_map(x, [x.shape[at] for at in kept], lambda *index: replaced([0] * x.ndim, kept, index), checks)


@operator(reshapes=True)
def expand_dims(x: Tensor, axis: Axes) -> Tensor:
    """Inserts axes of size 1, at positions that count in the result."""
    ndim = x.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    new = validate.axes(axis, ndim)
    kept = [at for at in range(ndim) if at not in new]
    return index_map(x, replaced([1] * ndim, kept, x.shape), lambda *index: [index[at] for at in kept])


@operator()
def permute_dims(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Axis `i` of the result is axis `axes[i]` of `x`. By default the axes are reversed."""
    order = validate.axes(axes, x.ndim)[:: -1 if axes is None else 1]
    if len(order) != x.ndim:
        raise SuppleValueError(f"{list(order)} is no permutation of the axes of {show_shape(x.shape)}")
    return permuted(x, order)


@operator()
def broadcast_to(x: Tensor, shape: Sizes) -> Tensor:
    sizes, checks = validate.shape(shape)
    checks += require_broadcast(x.shape, sizes, "the operand")
    return index_map(x, sizes, lambda *index: broadcast_index(index, x.shape), checks)


@operator()
def flip(data: Tensor, axis: Axes | None = None) -> Tensor:
    axes = validate.axes(axis, data.ndim)
    return index_map(data, data.shape, lambda *i: replaced(i, axes, [data.shape[at] - 1 - i[at] for at in axes]))


@operator()
def roll(data: Tensor, shift: Dim, axis: int) -> Tensor:
    """Moves each element `shift` places along `axis`, round the end."""
    along, places = validate.axis(axis, data.ndim), validate.dim(shift, "shift")
    return index_map(data, data.shape, lambda *i: replaced(i, [along], [(i[along] - places) % data.shape[along]]))


@operator()
def repeat(data: Tensor, repeats: Dim, axis: int | None = None) -> Tensor:
    """Repeats each element in place, along `axis` or else in the flat tensor."""
    x, along = (reshaped(data, [data.size]), 0) if axis is None else (data, validate.axis(axis, data.ndim))
    (count,), checks = validate.shape([repeats])
    shape = replaced(x.shape, [along], [x.shape[along] * count])
    return index_map(x, shape, lambda *index: replaced(index, [along], [index[along] // count]), checks)


@operator()
def tile(data: Tensor, repeats: Sizes) -> Tensor:
    """Repeats the whole tensor along each axis. The shorter of its shape and `repeats` gains leading ones."""
    counts, checks = validate.shape(repeats)
    ndim = max(data.ndim, len(counts))
    sizes, counts = (1,) * (ndim - data.ndim) + data.shape, (1,) * (ndim - len(counts)) + counts
    shape = [size * count for size, count in zip(sizes, counts, strict=True)]

    def source(*index: Dim) -> list[Dim]:
        return [at % size for at, size in zip(index[ndim - data.ndim :], data.shape, strict=True)]

    return index_map(data, shape, source, checks)


@operator()
def meshgrid(tensors: Sequence[Tensor], indexing: str = "ij") -> tuple[Tensor, ...]:
    """Each vector, broadcast over the grid of all. "xy" swaps the first two axes."""
    validate.choice(indexing, ("ij", "xy"), "indexing")
    for x in tensors:
        validate.rank(x, "each operand", 1)
    axes = list(range(len(tensors)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    shape = [tensors[axis].shape[0] for axis in axes]
    return tuple(index_map(x, shape, lambda *i, at=at: [i[at]]) for x, at in zip(tensors, axes, strict=True))


@operator("nn")
def pixel_shuffle(data: Tensor, upscale_factor: int) -> Tensor:
    """Spreads each `upscale_factor` squared channels of `(..., channels, height, width)` over a square of pixels."""
    validate.rank(data, "data", 3, or_more=True)
    factor = validate.integer(upscale_factor, "upscale_factor", 1)
    *batch, channels, height, width = data.shape
    checks = require(channels % factor**2, "==", 0, f"{channels} channels are no multiple of {factor} * {factor}")

    def source(*index: Dim) -> list[Dim]:
        *outer, channel, y, x = index
        return [*outer, (channel * factor + y % factor) * factor + x % factor, y // factor, x // factor]

    return index_map(data, [*batch, channels // factor**2, height * factor, width * factor], source, checks)
