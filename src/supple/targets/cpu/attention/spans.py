"""Finds the keys that a mask hides from a whole panel of queries, so that attention can skip them.

A logit's *offset* is its value where the dot product is 0. A first loop evaluates the offsets, once for all heads that
share them, and notes for each panel and block of keys the span outside of which all are far below 0. So it makes no
difference whether a mask is computed or read, what its shape is, or whether it hides with -inf or with a large number.

Skipping never changes a result. It is checked afterwards that the skipped weights round to 0, from the peak logits and
a bound on the dot products, and that no skipped key or value holds a NaN or an infinity, which even a weight of 0 would
spread. A panel that fails, such as one with a query that sees no key, is done again with all keys.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from supple import arith
from supple.arith import Dim, Symbol
from supple.kernel.expr import Apply, Cast, Expr, Index, Reduce, Reduction
from supple.kernel.loops import Loops
from supple.kernel.patterns import Attention
from supple.kernel.reduction import reduce_across, reduce_along
from supple.kernel.scalar import apply, cast, const, select
from supple.kernel.stmt import Stage
from supple.kernel.walk import replace_nodes, subexpressions, substitute, symbols_in
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.nests import named, task_index

_FEWEST_KEYS = 64  # with fewer there is too little to skip
_FAINT = -1000.0
_UNDERFLOW = 110.0  # the exponential of a logit this far below the peak is 0 in float32


def _steepest(logit: Expr, dot: Reduce) -> Expr | None:
    """A bound on how much the logit moves for each unit that `dot` does, if one is known."""
    slopes: dict[Expr, Expr] = {dot: const(1, dot.dtype)}
    for node in subexpressions(logit):
        moving = [x for x in node.operands if x in slopes]
        if node == dot or not moving:
            continue
        match node:
            case Apply("add" | "sub" | "neg" | "tanh" | "min" | "max") | Cast(_, "bfloat16" | "float32", False):
                slopes[node] = sum((slopes[x] for x in moving[1:]), slopes[moving[0]])
            case Apply("select" | "if_then_else", (condition, _, _)) if condition not in slopes and len(moving) == 1:
                slopes[node] = slopes[moving[0]]
            case Apply("mul" | "div" as op, (a, b)) if len(moving) == 1 and (op == "mul" or a in slopes):
                factor = b if a in slopes else a
                if any(symbol.stop is not None for symbol in symbols_in(factor)):
                    return None
                slopes[node] = apply(op, slopes[moving[0]], apply("abs", cast(factor, dot.dtype)))
            case _:
                return None
    return slopes.get(logit)


class Spans:
    """The panels of `width` queries run along the axis `i`, and a batch is a point of the axes `outer`."""

    def __init__(
        self, loops: Loops, form: Attention, outer: Sequence[Symbol], i: Symbol, width: int, block_keys: int, cpu: CPU
    ) -> None:
        self.loops, self.form, self.outer, self.i, self.cpu = loops, form, outer, i, cpu
        (self.j,), self.width, self.block_keys, dtype = form.mean.axes, width, block_keys, form.mean.dtype
        self.offset = _offset(form)
        self.mask_axes = [axis for axis in outer if axis in symbols_in(self.offset)]
        self.has_rows = i in symbols_in(self.offset)
        self.panels = arith.ceildiv(i.extent, width) if self.has_rows else 1
        self.blocks = arith.ceildiv(self.j.extent, block_keys)
        masks, batches = (arith.product(axis.extent for axis in axes) for axes in (self.mask_axes, outer))
        self.spans = loops.allocate("spans", (masks, self.panels, self.blocks, 2), "int32", "global")
        # The highest offset among a panel's hidden keys, or infinity if it hides none.
        self.ceilings = loops.allocate("ceilings", (masks, self.panels), dtype, "global")
        # The sum of the squares of a block's keys, or NaN if a value is not finite.
        self.squares = loops.allocate("squares", (batches, self.blocks), dtype, "global")

    @staticmethod
    def may_pay(form: Attention) -> bool:
        (j,) = form.mean.axes
        is_masked = j in symbols_in(_offset(form)) and _steepest(form.logit, form.dot) is not None
        return is_masked and not arith.prove_lt(j.extent, _FEWEST_KEYS)

    def write(self) -> None:
        self.loops.note("hidden keys skipped")
        self._find_spans()
        self._measure_keys()

    def _axis(self, name: str, extent: Dim) -> Symbol:
        return Symbol(self.loops.names.fresh(name), 0, extent)

    def _along(self, op: Reduction, term: Expr, axis: Symbol, lanes: int = 1) -> Expr:
        return self.loops.let(op, reduce_along(self.loops, Reduce(op, (axis,), (term,)), lanes))

    def _keys(self, block: Dim) -> Symbol:
        count = arith.minimum(self.block_keys, self.j.extent - block * self.block_keys)
        return self._axis("key", named(self.loops, "keys", count, self.block_keys + 1))

    def _find_spans(self) -> None:
        loops, slots = self.loops, 4 * self.cpu.lanes
        tops = loops.allocate("tops", (self.j.extent,), self.ceilings.dtype, "thread")
        with task_index(loops, self.ceilings.shape) as (mask, panel):
            rows = arith.minimum(self.width, self.i.extent - panel * self.width)
            row = self._axis("row", named(loops, "rows", rows, self.width + 1) if self.has_rows else 1)
            offset = substitute(self.offset, {**_point(self.mask_axes, mask), self.i: panel * self.width + row})
            highest = Stage(tops, (self.j,), (Index(self.j),), Reduce("max", (row,), (offset,)))
            with loops.loop("j", arith.ceildiv(self.j.extent, slots)) as step:
                reduce_across(loops, highest, step * slots, arith.minimum(slots, self.j.extent - step * slots), slots)
            with loops.loop("block", self.blocks) as block:
                key = self._keys(block)
                is_hidden, position = tops[block * self.block_keys + key] < _FAINT, cast(key, "int32")
                first = self._along("min", select(is_hidden, self.block_keys, position), key, self.cpu.lanes)
                last = self._along("max", select(is_hidden, 0, position + 1), key, self.cpu.lanes)
                loops.store(self.spans, (mask, panel, block, 0), first)
                loops.store(self.spans, (mask, panel, block, 1), last)
            key = self._axis("key", self.j.extent)
            hides = self._along("max", cast(tops[key] < _FAINT, "int32"), key, self.cpu.lanes) > 0
            ceiling = self._along("max", select(tops[key] < _FAINT, tops[key], -math.inf), key, self.cpu.lanes)
            loops.store(self.ceilings, (mask, panel), select(hides, ceiling, math.inf))

    def _measure_keys(self) -> None:
        loops, form = self.loops, self.form
        with task_index(loops, self.squares.shape) as (batch, block):
            panel = self._axis("panel", self.panels)
            with loops.when(self._along("min", self.ceilings[self._mask(batch), panel], panel) < 0):
                key = self._keys(block)
                at = {**_point(self.outer, batch), self.j: block * self.block_keys + key}
                number, value = (substitute(x.value, at) for x in (form.key, form.value))
                sums = (
                    Reduce("sum", (key, *form.dot.axes), (number * number,)),
                    Reduce("sum", (key, *form.features), (value * 0,)),
                )
                total = reduce_along(loops, sums[0] + sums[1], self.cpu.lanes, widen=False)
                loops.store(self.squares, (batch, block), total)

    def _mask(self, batch: Dim) -> Dim:
        point = _point(self.outer, batch)
        return arith.ravel([point[axis] for axis in self.mask_axes], [axis.extent for axis in self.mask_axes])

    def _place(self, batch: Dim, query: Dim) -> tuple[Dim, Dim]:
        return self._mask(batch), 0 if self.panels == 1 else query // self.width

    def span(self, batch: Dim, query: Dim, block: Dim) -> tuple[Expr, Expr]:
        """Within a block, the first key that the panel which starts at `query` may see, and the one after the last."""
        first, last = (cast(self.spans[*self._place(batch, query), block, end], "int64") for end in (0, 1))
        return first, last

    def hides_any(self, batch: Dim, query: Dim) -> Expr:
        return self.ceilings[self._place(batch, query)] < 0

    def may_matter(self, batch: Dim, query: Dim, squares: Expr, lowest_peak: Expr) -> Expr:
        """Whether a hidden key could change a result. No query of the panel has a sum of squares above `squares`."""
        block, slope = self._axis("block", self.blocks), _steepest(self.form.logit, self.form.dot)
        assert slope is not None
        reach = apply("sqrt", squares * self._along("max", self.squares[batch, block], block)) * slope
        # The factors leave room for rounding, even to bfloat16.
        return ~(self.ceilings[self._place(batch, query)] * 0.98 + reach * 2 + _UNDERFLOW < lowest_peak)


def _offset(form: Attention) -> Expr:
    return replace_nodes(form.logit, {form.dot: const(0, form.dot.dtype)})


def _point(axes: Sequence[Symbol], offset: Dim) -> dict[Symbol, Dim]:
    return dict(zip(axes, arith.unravel(offset, [axis.extent for axis in axes]), strict=True))
