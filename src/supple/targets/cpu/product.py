"""A contraction as a batch of matrix products, which is the form that its schedules start from.

A constant right operand is packed at compile time into panels. A panel is the columns of one tile, with one row for
each step of the sum, so a tile reads it from start to end. Narrow weights, scaled or not, stay so in memory.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from supple import arith
from supple.arith import Dim, Symbol
from supple.kernel.axes import merge_axes, merge_contiguous, stride
from supple.kernel.evaluate import Array
from supple.kernel.expr import Buffer, Expr, Load, Reduce, Storage
from supple.kernel.loops import Loops
from supple.kernel.patterns import Contraction, operand_load
from supple.kernel.reduction import store
from supple.kernel.scalar import apply, cast
from supple.kernel.stmt import Stage
from supple.kernel.walk import replace_nodes, substitute, symbols_in
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.packing import Packing, is_packable
from supple.targets.cpu.tile import Tile, guess


def load_of(factor: Expr) -> Load:
    load = operand_load(factor)
    assert load is not None
    return load


def in_memory_order(factor: Expr, axes: Sequence[Symbol]) -> list[Symbol]:
    """`axes`, from the one that moves `factor` furthest."""
    load = load_of(factor)
    return sorted(axes, key=lambda axis: -abs(guess(stride(load.buffer, load.indices, axis) or 0, 1 << 30)))


def _ordered(form: Contraction, is_packed: bool) -> Reduce:
    """The sum, walking the left operand in the order of its memory.

    A convolution's weights have their channels outside the taps, and its image has them inside. Weights that are packed
    in the call must be read in order too, so then the sum takes a few channels at a time through all the taps.
    """
    *outer, inner = in_memory_order(form.left, form.product.axes)
    if is_packed or not outer or inner != in_memory_order(form.right, form.product.axes)[0]:
        return replace(form.product, axes=(*outer, inner))
    size = next((size for size in (32, 16) if inner.extent % size == 0), None)
    if size is None or inner.extent == size:
        return replace(form.product, axes=(*outer, inner))
    high, low = Symbol(f"{inner.name}_high", 0, inner.extent // size), Symbol(f"{inner.name}_low", 0, size)
    return Reduce("sum", (high, *outer, low), (substitute(form.product.args[0], {inner: high * size + low}),))


class Product:
    """`stage` over the batch `g`, the rows `m` and the columns `n`. Its sum has the extents `depth`."""

    def __init__(self, loops: Loops, stage: Stage, swapped: bool, constants: Collection[Storage], cpu: CPU) -> None:
        form = Contraction.match(stage, swapped, scaled=True)
        assert form is not None
        is_packed = is_packable(form.right, form, constants)
        stage = replace(stage, value=replace_nodes(stage.value, {form.product: _ordered(form, is_packed)}))
        stage, self.g = merge_axes(stage, form.batch, "batch")
        stage, self.m = merge_axes(stage, form.rows, "m")
        stage, self.n = merge_axes(stage, form.columns, "n")
        self.stage = replace(stage, value=merge_contiguous(replace(stage, axes=())).value)
        form = Contraction.match(self.stage, swapped, scaled=True)
        assert form is not None
        self.loops, self.form, self.dtype = loops, form, form.product.dtype
        self.depth = [axis.extent for axis in form.product.axes]
        self.tile = Tile.choose(cpu, self.dtype, self.m.extent, self.n.extent)
        self.panels = arith.ceildiv(self.n.extent, self.tile.width)
        factors = [form.right] if form.scale is None else [form.right, form.scale]
        self.packings = [self._packing(load_of(factor)) for factor in factors] if is_packed else []

    def _packing(self, load: Load) -> Packing:
        # An axis that the load ignores, as a scale does within its group, is stored once.
        steps = [axis if axis in symbols_in(load) else Symbol(axis.name, 0, 1) for axis in self.form.product.axes]
        shape = (self.g.extent, self.panels, *(axis.extent for axis in steps), self.tile.width)
        packed = Buffer(self.loops.names.fresh(f"{load.buffer.name}_packed"), shape, load.dtype)
        return Packing(packed, load, (self.g, *steps, self.n), _arrange, partial(_locate, self.tile.width))

    def left(self, batch: Dim, row: Dim, k: Sequence[Dim]) -> Expr:
        return substitute(self.form.left, {self.g: batch, self.m: row, **self._steps(k)})

    def right(self, batch: Dim, k: Sequence[Dim], column: Dim) -> Expr:
        return substitute(self.form.right, {self.g: batch, self.n: column, **self._steps(k)})

    def _steps(self, k: Sequence[Dim]) -> dict[Symbol, Dim]:
        return dict(zip(self.form.product.axes, k, strict=True))

    def packed(self, batch: Dim, panel: Dim, k: Sequence[Dim], column: Dim) -> list[Expr]:
        """The right operand, and its scale if it has one, from their packed forms."""
        factors = []
        for buffer in (packing.buffer for packing in self.packings):
            steps = (0 if size == 1 else at for at, size in zip(k, buffer.shape[2:], strict=False))
            factors.append(cast(buffer[batch, panel, *steps, column], self.dtype))
        return factors

    def finish(self, batch: Dim, row: Dim, column: Dim, total: Expr) -> None:
        """The epilogue of one element: whatever the stage does with its sum."""
        value = replace_nodes(self.stage.value, {self.form.product: self.loops.let("sum", total)})
        store(self.loops, replace(self.stage, value=value), {self.g: batch, self.m: row, self.n: column})


def _arrange(values: Array, packed: Array) -> None:
    """From (batch, *sum, column) to (batch, panel, *sum, column within the panel)."""
    panels, width = np.moveaxis(packed, 1, -2), packed.shape[-1]
    whole, rest = divmod(values.shape[-1], width)
    panels[..., :whole, :] = values[..., : whole * width].reshape(*values.shape[:-1], whole, width)
    panels[..., -1, :rest] = values[..., whole * width :]


def _locate(width: int, point: Sequence[Expr]) -> tuple[Expr, ...]:
    """Where `_arrange` puts one element."""
    batch, *steps, column = point
    return batch, apply("floordiv", column, width), *steps, apply("floormod", column, width)
