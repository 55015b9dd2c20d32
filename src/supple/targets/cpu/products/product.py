"""A contraction as a batch of matrix products of words, which is the form that its schedules start from.

A constant right operand is packed at compile time into panels. A panel is the columns of one tile, with one row for
each step of the sum, so a tile reads it from start to end. Codes, scales and zero points are each packed as they are,
so narrow weights stay narrow in memory. Where data chooses among several matrices, all are packed.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from supple import arith
from supple.arith import Dim, Symbol
from supple.kernel.axes import merge_axes, merge_contiguous, split_summed
from supple.kernel.constants import Constants, Packing
from supple.kernel.evaluate import Array
from supple.kernel.expr import Buffer, Expr, Index, Load, Reduce
from supple.kernel.loops import Loops
from supple.kernel.operands import Operand, in_memory_order
from supple.kernel.patterns import Contraction
from supple.kernel.reduction import store
from supple.kernel.scalar import apply, cast, reinterpret
from supple.kernel.stmt import Stage
from supple.kernel.vector_math.dots import word
from supple.kernel.walk import index_dims, replace_nodes, substitute, symbols_in
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.nests import guess
from supple.targets.cpu.products.micro import choose_micro_kernel, narrow_value
from supple.targets.cpu.products.tile import Tile

_MOST_IN_A_CODE = 8


def _choices(operand: Operand) -> dict[Expr, Symbol]:
    """For each lookup, an axis over all that it may find."""
    sizes = {at: size for part in operand.parts for at, size in zip(part.indices, part.buffer.shape, strict=False)}
    return {lookup: Symbol(f"choice {at}", 0, sizes[lookup]) for at, lookup in enumerate(operand.lookups)}


def _tabulated(form: Contraction) -> dict[Load, Expr]:
    """The parts of the right operand that move with the columns, each with axes in place of its lookups."""
    choices: dict[Expr, Expr] = {lookup: Index(axis) for lookup, axis in _choices(form.right).items()}
    parts = (part for part in form.right.parts if not symbols_in(part).isdisjoint(form.columns))
    return {part: replace_nodes(part, choices) for part in parts}


def is_packable(form: Contraction, constants: Constants) -> bool:
    """Whether the right operand is made of constants, read at places that no symbolic size affects."""
    inner, parts = (*form.columns, *form.product.axes), _tabulated(form)
    if form.right.codes not in parts or not symbols_in(*form.right.lookups).isdisjoint(inner):
        return False
    batch = symbols_in(*parts.values()).intersection(form.batch) and form.batch
    axes = (*_choices(form.right).values(), *batch, *inner)
    return all(constants.determine(part, axes) for part in parts.values())


def _has_pixels(form: Contraction) -> bool:
    """Whether the rows are the places of a window, which may have one tap."""
    dims = (arith.symbols(dim) for dim in index_dims(form.left.codes.indices) or ())
    is_windowed = any(not x.isdisjoint(form.rows) and not x.isdisjoint(form.product.axes) for x in dims)
    return is_windowed or len(form.rows) > 2 or (bool(form.rows) and form.right.codes.buffer.shape[2:] == (1,))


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
    """`stage` over the batch `g`, the rows `m` and the columns `n`. Its sum has the extents `depth`, in words."""

    def __init__(self, loops: Loops, stage: Stage, swapped: bool, constants: Constants, cpu: CPU) -> None:
        def form_of(stage: Stage) -> Contraction:
            form = Contraction.match(stage, swapped)
            assert form is not None
            return form

        if is_packed := is_packable(form_of(stage), constants):
            stage = split_summed(stage)  # so that a scale or a code that several terms share is packed once
        form = form_of(stage)
        stage = replace(stage, value=replace_nodes(stage.value, {form.product: _ordered(form, is_packed)}))
        stage, self.g = merge_axes(stage, form.batch, "batch")
        stage, self.m = merge_axes(stage, form.rows, "m")
        self.has_many_rows = _has_pixels(form) and not isinstance(form.rows[-1].extent, int)
        stage, self.n = merge_axes(stage, form.columns, "n")
        self.stage = replace(stage, value=merge_contiguous(replace(stage, axes=())).value)
        self.loops, self.form = loops, replace(form_of(self.stage), columns=(self.n,))
        self.dtype, (*outer, inner) = form.product.dtype, [axis.extent for axis in self.form.product.axes]

        def holds(test: Callable[[Array], bool]) -> bool:
            choices = _choices(self.form.right)
            weights = replace_nodes(narrow_value(self.form.right), {x: Index(axis) for x, axis in choices.items()})
            tables = (axis for axis in (self.g, *choices.values()) if axis in symbols_in(weights))
            axes = (*tables, self.n, *self.form.product.axes)
            return constants.determine(weights, axes) and constants.ask(test, weights, axes)

        self.micro = choose_micro_kernel(cpu, self.form.left, self.form.right, inner, holds)
        self.depth = [*outer, inner // self.micro.depth]
        self.tile = Tile.choose(cpu, self.micro, self.m.extent, self.n.extent)
        self.panels = arith.ceildiv(self.n.extent, self.tile.width)
        self._choices: dict[Expr, Expr] = {}
        self.packed: dict[Load, Buffer] = self._pack(constants) if is_packed else {}
        loops.note("packed weights" if is_packed else "operands packed in the call")
        for operand in self.form.operands:
            loops.methods += ["decoded in place"] * operand.is_decoded + ["looked up in place"] * bool(operand.lookups)
        loops.note(self.micro.name)

    def _pack(self, constants: Constants) -> dict[Load, Buffer]:
        parts, choices = _tabulated(self.form), _choices(self.form.right)
        has_batch = self.g in symbols_in(*parts.values())
        self._choices = {Index(self.g): Index(self.g)} if has_batch else {}
        self._choices |= {Index(axis): lookup for lookup, axis in choices.items()}
        tables = [*[self.g] * has_batch, *choices.values()]
        packed, width, axes = {}, self.tile.width, self.form.product.axes
        for part, source in parts.items():
            # An axis that the part ignores, as a scale does within its group, is stored once.
            steps = [axis if axis in symbols_in(part) else Symbol(axis.name, 0, 1) for axis in axes]
            depth = self.micro.depth if axes[-1] in symbols_in(part) else 1
            *outer, inner = (axis.extent for axis in steps)
            shape = (arith.product(x.extent for x in tables), self.panels, *outer, inner // depth, width * depth)
            buffer = Buffer(self.loops.names.fresh(f"{part.buffer.name}_packed"), shape, part.dtype)
            locate = None if tables else partial(_locate, width, depth)
            arrange = partial(_arrange, len(tables), depth)
            packed[part] = constants.pack(Packing(buffer, source, (*tables, *steps, self.n), arrange, locate))
        return packed

    @property
    def codes(self) -> Buffer:
        """The largest of the packed parts."""
        return self.packed[self.form.right.codes]

    @property
    def axes_in_a_code(self) -> int:
        """How many of the innermost axes lie within one code, and are unrolled to take it apart."""
        ignored = itertools.takewhile(
            lambda axis: axis not in symbols_in(self.form.right.codes), self.form.product.axes[::-1]
        )
        sizes = itertools.accumulate((guess(axis.extent) for axis in ignored), operator.mul)
        return sum(size <= _MOST_IN_A_CODE for size in sizes) if self.packed else 0

    def each_step(self, extents: Sequence[Dim]) -> Iterator[tuple[Dim, ...]]:
        """Opens loops over the innermost `extents` of the sum, and gives each place for which to write their body."""
        looped = max(len(extents) - self.axes_in_a_code, 0)
        with self.loops.grid("k", extents[:looped]) as outer:
            for inner in itertools.product(*(range(guess(extent)) for extent in extents[looped:])):
                yield (*outer, *inner)

    def table(self, batch: Dim) -> Dim:
        """Which of the packed matrices one product of the batch reads. Its lookups are made and checked here."""
        if not self.form.right.lookups or not self.packed:
            return batch if self._choices else 0
        number: Expr = Index(0)
        for axis, choice in self._choices.items():
            (symbol,) = symbols_in(axis)
            number = number * symbol.extent + substitute(choice, {self.g: batch})
        return self.loops.let_index("table", number, 0, self.codes.shape[0])

    def _word(self, dtype: str, k: Sequence[Dim], term: Callable[[dict[Symbol, Dim], int], Expr]) -> Expr:
        """`term` takes the place in the sum, and that in the word."""
        axes, depth = self.form.product.axes, self.micro.depth
        terms = [term(dict(zip(axes, (*k[:-1], k[-1] * depth + at), strict=True)), at) for at in range(depth)]
        return terms[0] if depth == 1 else reinterpret(word([cast(x, dtype) for x in terms]), self.dtype)

    def _number(self, operand: Operand) -> Expr:
        return operand.value if self.micro.depth == 1 else narrow_value(operand)

    def left(self, batch: Dim, row: Dim, k: Sequence[Dim]) -> Expr:
        number = self._number(self.form.left)
        return self._word(self.micro.left, k, lambda at, _: substitute(number, {self.g: batch, self.m: row, **at}))

    def right(self, batch: Dim, k: Sequence[Dim], column: Dim) -> Expr:
        number = self._number(self.form.right)
        return self._word(self.micro.right, k, lambda at, _: substitute(number, {self.g: batch, self.n: column, **at}))

    def from_panel(self, place: tuple[Dim, Dim, Dim], k: Sequence[Dim], column: Dim, value: Expr | None = None) -> Expr:
        """A word of the right operand, or its factor `value`. `place` is a batch, its table and a panel."""
        batch, table, panel = place
        whole = self._number(self.form.right) if value is None else value

        def term(at: dict[Symbol, Dim], within: int) -> Expr:
            reads: dict[Expr, Expr] = {}
            for part, buffer in self.packed.items():
                steps = (0 if size == 1 else step for step, size in zip(k, buffer.shape[2:], strict=False))
                is_shared = buffer.shape[-1] == self.tile.width  # by the terms of a word
                reads[part] = buffer[table, panel, *steps, column if is_shared else column * self.micro.depth + within]
            point = {self.g: batch, self.n: panel * self.tile.width + column, **at}
            return substitute(replace_nodes(whole, reads), point)

        return self._word(self.micro.right, k, term)

    def finish(self, batch: Dim, row: Dim, column: Dim, total: Expr) -> None:
        """The epilogue of one element: whatever the stage does with its sum."""
        value = replace_nodes(self.stage.value, {self.form.product: self.loops.let("sum", total)})
        store(self.loops, replace(self.stage, value=value), {self.g: batch, self.m: row, self.n: column})


def _arrange(tables: int, depth: int, values: Array, packed: Array) -> None:
    """From (*tables, *sum, column) to (table, panel, *sum in words, column within the panel, term within the word)."""
    width = packed.shape[-1] // depth
    if depth > 1 and values.strides[-2] == values.itemsize:  # whole words move several times as fast
        whole_word = np.dtype(f"i{depth * values.itemsize}")
        values, packed, depth = values.swapaxes(-1, -2).view(whole_word).swapaxes(-1, -2), packed.view(whole_word), 1
    words = values.reshape(*values.shape[:-2], -1, depth, values.shape[-1])
    panels = packed.reshape(*values.shape[:tables], *packed.shape[1:-1], width, depth).swapaxes(-1, -2)
    panels = np.moveaxis(panels, tables, -2)
    whole, rest = divmod(values.shape[-1], width)
    panels[..., :whole, :] = words[..., : whole * width].reshape(*words.shape[:-1], whole, width)
    panels[..., -1, :rest] = words[..., whole * width :]


def _locate(width: int, depth: int, point: Sequence[Expr]) -> tuple[Expr, ...]:
    """Where `_arrange` puts one element of the only table."""
    *outer, inner, column = point
    step, within = (inner, 0) if depth == 1 else (apply(op, inner, depth) for op in ("floordiv", "floormod"))
    return Index(0), apply("floordiv", column, width), *outer, step, apply("floormod", column, width) * depth + within
