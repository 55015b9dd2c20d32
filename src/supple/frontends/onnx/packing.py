"""Sequences whose length, or a position in which, only the running program knows.

Such a sequence is two tensors: the elements of all its items, end to end, and a row with the shape of each. So it can
pass through a loop or a branch. Its items share a dtype and a rank, and the sizes that they all share stay known.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

from supple import arith, ops
from supple.arith import Dim
from supple.errors import SuppleTypeError, UnsupportedError
from supple.frontends.onnx.folding import holding
from supple.frontends.onnx.scope import Scope
from supple.ir.expr import Expr, Tuple
from supple.ir.types import ObjectType
from supple.ir.values import along, dtype_of, rank_of, reshaped, shape_of, size_of
from supple.ops import validate


@dataclass(frozen=True)
class Form:
    """What the items of a sequence have in common. A size is None where they may differ."""

    dtype: str = "float32"
    sizes: tuple[Dim | None, ...] = ()


@dataclass(frozen=True, eq=False)
class Packed(Expr):
    """It exists only while a model is imported."""

    elements: Expr
    shapes: Expr
    form: Form
    type = ObjectType()

    @property
    def length(self) -> Dim:
        return shape_of(self.shapes)[0]

    def _offset(self, scope: Scope, position: Dim) -> Dim:
        if position == self.length:
            return size_of(self.elements)
        if None not in self.form.sizes:
            return position * arith.product(size for size in self.form.sizes if size is not None)
        return scope.size(ops.sum(ops.prod(ops.narrow(self.shapes, 0, 0, position), 1)))

    def item(self, scope: Scope, position: Dim) -> Expr:
        shape = [
            scope.size(ops.take(ops.take(self.shapes, position, 0), axis)) if size is None else size
            for axis, size in enumerate(self.form.sizes)
        ]
        return ops.reshape(ops.narrow(self.elements, 0, self._offset(scope, position), arith.product(shape)), shape)

    def spliced(self, scope: Scope, start: Dim, stop: Dim, new: Packed) -> Packed:
        """The sequence with the items of `new` in place of those from `start` to `stop`."""

        def splice(old: Expr, first: Dim, last: Dim, middle: Expr) -> Expr:
            parts = ops.narrow(old, 0, 0, first), middle, ops.narrow(old, 0, last, shape_of(old)[0] - last)
            return scope.bind(ops.concat(parts))

        elements = splice(self.elements, self._offset(scope, start), self._offset(scope, stop), new.elements)
        return Packed(elements, splice(self.shapes, start, stop, new.shapes), common_form(scope, [self, new]))

    def _shared_shape(self, scope: Scope, skipped: int | None) -> list[Dim]:
        """The shape that all items have to have, with 1 for the `skipped` axis."""

        def shared(axis: int) -> Dim:
            sizes = ops.take(self.shapes, axis, 1)
            scope.assume(ops.equal(sizes, ops.max(sizes)), f"the items of the sequence differ on axis {axis}")
            return scope.size(ops.max(sizes))

        scope.check(1, "<=", self.length, "the sequence is empty")
        sizes = enumerate(self.form.sizes)
        return [1 if axis == skipped else shared(axis) if size is None else size for axis, size in sizes]

    def stacked(self, scope: Scope) -> Expr:
        return ops.reshape(self.elements, (self.length, *self._shared_shape(scope, None)))

    def concatenated(self, scope: Scope, axis: int) -> Expr:
        at = validate.axis(axis, len(self.form.sizes))
        shape, widths = self._shared_shape(scope, at), ops.take(self.shapes, at, 1)
        width = self.form.sizes[at]
        total = scope.size(ops.sum(widths)) if width is None else self.length * width
        outer, inner = arith.product(shape[:at]), arith.product(shape[at + 1 :])
        slices = ops.reshape(self.elements, (outer * total, inner))
        if outer != 1:
            owners = ops.bucketize(ops.arange(total), ops.cumsum(widths, 0), right=True)
            starts = ops.take(ops.cumsum(widths, 0, exclusive=True), owners)
            within = along(ops.arange(outer), 0, 2) * ops.take(widths, owners) + (ops.arange(total) - starts)
            slices = ops.take(slices, ops.multiply(starts, outer) + within, 0)
        return ops.reshape(slices, (*shape[:at], total, *shape[at + 1 :]))


def is_sequence(x: Expr) -> bool:
    return isinstance(x, Tuple | Packed)


def common_form(scope: Scope, sequences: Iterable[Expr]) -> Form:
    """The form that fits all the items, in terms of the sizes that `scope` knows."""

    def joined(a: Form, b: Form) -> Form:
        if a.dtype != b.dtype:
            raise SuppleTypeError(f"a sequence holds both {a.dtype} and {b.dtype}")
        if len(a.sizes) != len(b.sizes):
            raise UnsupportedError("the items of a sequence that changes at run time must be of one rank")
        return Form(a.dtype, tuple(scope.agreed(a.sizes, b.sizes)))

    forms: list[Form] = []
    for sequence in sequences:
        if isinstance(sequence, Packed):
            forms.append(sequence.form)
        elif isinstance(sequence, Tuple):
            forms += (Form(dtype_of(x), shape_of(x)) for x in sequence.fields)
        else:
            raise SuppleTypeError(f"expected a sequence, not {sequence.type}")
    return reduce(joined, forms, forms[0]) if forms else Form()


def packed(scope: Scope, sequence: Expr, form: Form | None = None) -> Packed:
    form = form or common_form(scope, [sequence])
    if isinstance(sequence, Packed):
        return Packed(sequence.elements, sequence.shapes, form)
    assert isinstance(sequence, Tuple)
    items = sequence.fields
    elements = ops.concat([reshaped(x, [size_of(x)]) for x in items]) if items else ops.zeros((0,), form.dtype)
    shapes = holding([size for x in items for size in shape_of(x)], (len(items), len(form.sizes)))
    return Packed(scope.bind(elements), shapes, form)


def packed_parts(scope: Scope, x: Expr, widths: Expr, axis: int, width: Dim | None) -> Packed:
    """`x`, cut along `axis` into parts of the given `widths`. `width` is that of them all, if it is known."""
    shape, count = shape_of(x), size_of(widths)
    outer, total, inner = arith.product(shape[:axis]), shape[axis], arith.product(shape[axis + 1 :])
    scope.assume(ops.logical_and(ops.equal(ops.sum(widths), total), widths >= 0), f"the parts do not add up to {total}")
    slices = reshaped(x, (outer * total, inner))
    if outer != 1:
        positions = ops.arange(outer * total)
        owners = ops.bucketize(positions, ops.multiply(ops.cumsum(widths, 0), outer), right=True)
        starts, own = ops.take(ops.cumsum(widths, 0, exclusive=True), owners), ops.take(widths, owners)
        within = positions - ops.multiply(starts, outer)
        slices = ops.take(slices, ops.multiply(within // own, total) + starts + within % own, 0)
    is_cut = ops.equal(ops.arange(rank_of(x)), axis)
    shapes = ops.where(is_cut, ops.reshape(widths, (count, 1)), holding(shape, [len(shape)]))
    form = Form(dtype_of(x), (*shape[:axis], width, *shape[axis + 1 :]))
    return Packed(scope.bind(ops.flatten(slices)), scope.bind(shapes), form)


def flattened(scope: Scope, values: Iterable[Expr], forms: Iterable[Form | None]) -> list[Expr]:
    """The tensors of values, of which those that have a form are sequences."""
    tensors = []
    for x, form in zip(values, forms, strict=True):
        if is_sequence(x) != (form is not None):
            raise SuppleTypeError("a value is a tensor in one case and a sequence in another")
        sequence = None if form is None else packed(scope, x, form)
        tensors += [x] if sequence is None else [sequence.elements, sequence.shapes]
    return tensors


def restored(tensors: Iterable[Expr], forms: Iterable[Form | None]) -> list[Expr]:
    """Undoes `flattened`. Any further tensors follow as they are."""
    pending = iter(tensors)
    return [
        *(next(pending) if form is None else Packed(next(pending), next(pending), form) for form in forms),
        *pending,
    ]
