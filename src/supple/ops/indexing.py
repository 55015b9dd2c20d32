"""Reads at positions that other tensors give. Every position is checked, and one outside its axis is an IndexError."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from supple import arith
from supple.arith import Dim
from supple.errors import SuppleIndexError, SuppleValueError
from supple.ir.types import show_shape
from supple.kernel.expr import Expr, Operand, Storage
from supple.kernel.scalar import apply, as_expr, cast, checked, checked_index, select
from supple.kernel.tensor import Requirement, Tensor, compute, require
from supple.ops import validate
from supple.ops.broadcasting import broadcast_index, broadcast_shapes, elementwise, operand_dtype
from supple.ops.define import Scalar, operator
from supple.ops.reshaping import index_map, reshaped
from supple.ops.slicing import wrapped
from supple.ops.validate import INTEGER


def with_position(index: Sequence[Operand], axis: int, position: Operand) -> tuple[Operand, ...]:
    return (*index[:axis], position, *index[axis + 1 :])


def _taken(x: Tensor, indices: Tensor, axis: int, locate: Callable[[Expr], Expr], checks: list[Requirement]) -> Tensor:
    INTEGER.check(indices.dtype, "indices")
    stop = axis + indices.ndim
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return compute(
        shape, lambda *i: x[*i[:axis], locate(cast(indices[i[axis:stop]], "int64")), *i[stop:]], x.dtype, checks
    )


def _slice_at(x: Tensor, axis: int, position: Dim) -> Tensor:
    size = x.shape[axis]
    message = f"index {position} is out of range for axis {axis} of {show_shape(x.shape)}"
    if arith.prove_lt(position, -size) or arith.prove_le(size, position):
        raise SuppleIndexError(message)
    checks = require(-size, "<=", position, message) + require(position + 1, "<=", size, message)
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    return index_map(x, shape, lambda *index: (*index[:axis], wrapped(position, size), *index[axis:]), checks)


@operator()
def take(x: Tensor, indices: Tensor | Scalar, axis: int | None = None, mode: str = "fast") -> Tensor:
    """The slices along `axis`, or else the elements of the flat tensor, at `indices`.

    A negative index counts from the end in the mode "fast", and is an error in "raise". "wrap" and "clip" bring every
    index into range.
    """
    validate.choice(mode, ("fast", "raise", "wrap", "clip"), "mode")
    source, along = (reshaped(x, [x.size]), 0) if axis is None else (x, validate.axis(axis, x.ndim))
    size = source.shape[along]
    if not isinstance(indices, Tensor):
        position = validate.dim(indices, "an index")
        if mode == "fast":
            return _slice_at(source, along, position)
        indices = compute((), lambda: position, "int64")
    if mode in ("fast", "raise"):
        return _taken(source, indices, along, lambda at: checked_index(at, size, "take", mode == "fast"), [])

    def locate(at: Expr) -> Expr:
        return apply("floormod", at, size) if mode == "wrap" else apply("min", apply("max", at, 0), size - 1)

    return _taken(
        source, indices, along, locate, require(1, "<=", size, f"axis {along} of {show_shape(x.shape)} is empty")
    )


@operator("nn")
def embedding(weight: Tensor, indices: Tensor) -> Tensor:
    """The rows of `weight` at `indices`, none of which may be negative."""
    validate.rank(weight, "weight", 1, or_more=True)
    return _taken(weight, indices, 0, lambda at: checked_index(at, weight.shape[0], "embedding"), [])


@operator()
def check_range(x: Tensor, lowest: Tensor | Scalar, highest: Tensor | Scalar, subject: str = "the value") -> Tensor:
    """`x`, where reading an element outside the bounds is an IndexError about `subject`."""

    def element(value: Expr, low: Expr, high: Expr) -> Expr:
        details = cast(value, "int64"), cast(select(value < low, low, high), "int64")
        inside = (value >= low) & (value <= high)
        return checked(value, inside, "IndexError", f"{subject} {{}} is out of range: the limit is {{}}", *details)

    return elementwise(element, x, lowest, highest, kind=INTEGER)


def require_inside(indices: Tensor, data: Tensor, name: str, axis: int | None = None) -> list[Requirement]:
    """What it takes for every index into `indices` to be one into `data` too, apart from `axis`."""
    INTEGER.check(indices.dtype, "indices")
    message = f"indices {show_shape(indices.shape)} do not fit inside {name} {show_shape(data.shape)}"
    if indices.ndim != data.ndim:
        raise SuppleValueError(message)
    others = [at for at in range(data.ndim) if at != axis]
    return [check for at in others for check in require(indices.shape[at], "<=", data.shape[at], message)]


@operator()
def gather_elements(data: Tensor, indices: Tensor, axis: int = 0, wrap: bool = True) -> Tensor:
    """Each element comes from its own place, but at the position that `indices` gives on `axis`.

    With `wrap`, a negative index counts from the end.
    """
    along = validate.axis(axis, data.ndim)

    def element(*index: Dim) -> Expr:
        return data[with_position(index, along, checked_index(indices[index], data.shape[along], "gather", wrap))]

    return compute(indices.shape, element, data.dtype, require_inside(indices, data, "data", along))


def coordinate_count(data: Tensor, indices: Tensor, batch_dims: int = 0) -> int:
    """How many axes of `data` the last axis of `indices` gives positions on."""
    INTEGER.check(indices.dtype, "indices")
    validate.rank(indices, "indices", batch_dims + 1, or_more=True)
    count = validate.integer(indices.shape[-1], "the last size of indices")
    validate.rank(data, "data", batch_dims + count, or_more=True)
    return count


@operator()
def gather_nd(data: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    """The slices of `data` whose coordinates, after the `batch_dims` shared axes, lie along the last of `indices`."""
    shared = validate.integer(batch_dims, "batch_dims", 0)
    count, outer = coordinate_count(data, indices, shared), indices.ndim - 1

    def element(*index: Dim) -> Expr:
        sizes = enumerate(data.shape[shared : shared + count])
        found = [checked_index(indices[*index[:outer], at], size, "gather_nd", wrap=True) for at, size in sizes]
        return data[*index[:shared], *found, *index[outer:]]

    checks = validate.same_shape(indices.shape[:shared], data.shape[:shared], "the batch of indices")
    return compute((*indices.shape[:-1], *data.shape[shared + count :]), element, data.dtype, checks)


@dataclass(frozen=True)
class Selection:
    """NumPy's advanced indexing of some axes of a tensor.

    The indices broadcast to one block of axes. It takes their place if they are neighbours, and else comes first.
    """

    source_shape: tuple[Dim, ...]
    axes: tuple[int, ...]
    block: tuple[Dim, ...]
    checks: list[Requirement]

    @staticmethod
    def of(data: Tensor, indices: Sequence[Tensor], axes: Sequence[int] | None) -> Selection:
        along = validate.axes(tuple(range(len(indices))) if axes is None else axes, data.ndim)
        if not indices or len(along) != len(indices) or list(along) != sorted(along):
            raise SuppleValueError(f"takes one index tensor for each of the rising axes {list(along)}")
        for positions in indices:
            INTEGER.check(positions.dtype, "indices")
        return Selection(data.shape, along, *broadcast_shapes(*(positions.shape for positions in indices)))

    @property
    def start(self) -> int:
        return self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0

    @property
    def shape(self) -> tuple[Dim, ...]:
        kept = [size for axis, size in enumerate(self.source_shape) if axis not in self.axes]
        return (*kept[: self.start], *self.block, *kept[self.start :])

    @property
    def stop(self) -> int:
        return self.start + len(self.block)

    def positions(self, indices: Sequence[Storage], index: Sequence[Dim], subject: str) -> list[Expr]:
        """The checked position on each indexed axis. They depend only on `index[start:stop]`."""
        found = (x[broadcast_index(index[self.start : self.stop], x.shape)] for x in indices)
        return [
            checked_index(at, self.source_shape[axis], subject, wrap=True)
            for at, axis in zip(found, self.axes, strict=True)
        ]

    def source(self, positions: Sequence[Expr], index: Sequence[Dim]) -> tuple[Operand, ...]:
        """Where in the indexed tensor the selected element at `index` lies."""
        result: list[Operand] = [*index[: self.start], *index[self.stop :]]
        for axis, position in zip(self.axes, positions, strict=True):
            result.insert(axis, position)
        return tuple(result)


@operator()
def index_tensor(data: Tensor, indices: Sequence[Tensor], axes: Sequence[int] | None = None) -> Tensor:
    """NumPy's `data[indices]`, on `axes` or else on the leading ones."""
    selection = Selection.of(data, indices, axes)

    def element(*index: Dim) -> Expr:
        return data[selection.source(selection.positions(indices, index, "index"), index)]

    return compute(selection.shape, element, data.dtype, selection.checks)


@operator()
def one_hot(
    indices: Tensor, on_value: Tensor | Scalar, off_value: Tensor | Scalar, depth: Dim, axis: int = -1
) -> Tensor:
    """A new axis of `depth` that holds `on_value` at each index, and `off_value` elsewhere."""
    INTEGER.check(indices.dtype, "indices")
    along, dtype = validate.axis(axis, indices.ndim + 1), operand_dtype((on_value, off_value))
    shape, checks = validate.shape((*indices.shape[:along], depth, *indices.shape[along:]))
    for value in (on_value, off_value):
        if isinstance(value, Tensor):
            validate.rank(value, "a value", 0)
    on, off = (value[()] if isinstance(value, Tensor) else as_expr(value, dtype) for value in (on_value, off_value))

    def element(*index: Dim) -> Expr:
        position = cast(indices[*index[:along], *index[along + 1 :]], "int64")
        return select(apply("eq", position, index[along]), on, off)

    return compute(shape, element, dtype, checks)
