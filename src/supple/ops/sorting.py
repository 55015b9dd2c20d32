"""Sorting and selection. Sorts are stable in both directions. NaN counts as the largest value, and -0.0 equals 0.0."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from supple import dtypes, ops
from supple.arith import Dim
from supple.ir.expr import Expr as Value
from supple.ir.types import show_shape
from supple.kernel.expr import Buffer, Expr, Operand
from supple.kernel.loops import Loops
from supple.kernel.scalar import apply, as_expr, cast, reinterpret, select
from supple.kernel.tensor import Tensor, procedure, require
from supple.ops import validate
from supple.ops.define import gradient_of, operator
from supple.ops.lines import Lines

_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F800000, "float64": 0x7FF0000000000000}


@dataclass(frozen=True)
class Ordering:
    """The first `count` elements of each line in sorted order. Each result holds their "values" or their "indices"."""

    lines: Lines
    count: Dim
    descending: bool
    results: tuple[str, ...]

    def key(self, value: Expr) -> Expr:
        """An unsigned integer of the width of `value`, which rises in the order wanted."""
        width = dtypes.BITS[value.dtype]
        unsigned, sign = f"uint{width}", 1 << width - 1
        if dtypes.is_float(value.dtype):
            bits, infinity = reinterpret(value, unsigned), _INFINITY_BITS[value.dtype]
            size = bits & sign - 1
            key = select(size > infinity, -1, select(bits >= sign, sign - size, sign + size))
        else:
            key = cast(value, unsigned) ^ sign if dtypes.is_signed(value.dtype) else cast(value, unsigned)
        return ~key if self.descending else key

    def element(self, source: Buffer, line: Dim, position: Operand) -> Expr:
        return source[as_expr(position) * self.lines.inner + self.lines.offset(line, 0)]

    def place(
        self, loops: Loops, source: Buffer, results: Sequence[Buffer], line: Dim, rank: Operand, position: Operand
    ) -> None:
        """Records that the element at `position` of a line comes at `rank`."""
        offset = as_expr(rank) * self.lines.inner + replace(self.lines, length=self.count).offset(line, 0)
        for holds, result in zip(self.results, results, strict=True):
            value = self.element(source, line, position) if holds == "values" else cast(position, result.dtype)
            loops.store(result, offset, value)

    def __call__(self, loops: Loops, inputs: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        """The definition: an element's rank is the number of elements that come before it."""
        (source,) = inputs
        with loops.loop("line", self.lines.count) as line, loops.loop("at", self.lines.length) as at:
            rank = loops.allocate("rank", (), "int64")
            loops.store(rank, (), 0)
            own = loops.let("own", self.key(self.element(source, line, at)))
            with loops.loop("other", self.lines.length) as other:
                key = self.key(self.element(source, line, other))
                comes_before = (key < own) | (apply("eq", key, own) & (as_expr(other) < at))
                loops.store(rank, (), rank[()] + cast(comes_before, "int64"))
            with loops.when(rank[()] < self.count):
                self.place(loops, source, results, line, rank[()], at)


def _ordered(
    data: Tensor, axis: int, count: Dim | None, descending: bool, results: tuple[str, ...], index_dtype: str = "int64"
) -> tuple[Tensor, ...]:
    along = validate.axis(axis, data.ndim)
    lines = Lines.along(data.shape, along)
    count = lines.length if count is None else count
    message = f"k = {count} is out of range for axis {along} of {show_shape(data.shape)}"
    checks = require(0, "<=", count, message) + require(count, "<=", lines.length, message)
    index_dtype = validate.NUMERIC.check(dtypes.canonical(index_dtype), "indices")
    if "indices" in results and dtypes.is_integer(index_dtype) and dtypes.BITS[index_dtype] < 64:
        message = f"{index_dtype} cannot hold the indices of axis {along} of {show_shape(data.shape)}"
        checks += require(lines.length, "<=", int(dtypes.limits(index_dtype)[1]) + 1, message)
    shape = (*data.shape[:along], count, *data.shape[along + 1 :])
    types = [(shape, data.dtype if holds == "values" else index_dtype) for holds in results]
    return procedure([data], types, Ordering(lines, count, bool(descending), results), checks)


@operator()
def sort(x: Tensor, axis: int = -1, descending: bool = False) -> Tensor:
    return _ordered(x, axis, None, descending, ("values",))[0]


@gradient_of(sort)
def _sort_gradient(gradient: Value, result: Value, x: Value, axis: int, descending: bool) -> list[Value]:
    return [ops.scatter_elements(ops.zeros_like(x), argsort(x, axis, descending, "int64"), gradient, axis)]


@operator()
def argsort(data: Tensor, axis: int = -1, descending: bool = False, dtype: str = "int32") -> Tensor:
    """The indices that sort `data` along `axis`."""
    return _ordered(data, axis, None, descending, ("indices",), dtype)[0]


@operator()
def topk(
    data: Tensor, k: Dim = 1, axis: int = -1, ret_type: str = "both", largest: bool = True, dtype: str = "int32"
) -> Tensor | tuple[Tensor, ...]:
    """The `k` largest or smallest elements along `axis`, in order: their "values", their "indices", or "both".

    A negative constant `k` takes all.
    """
    validate.choice(ret_type, ("both", "values", "indices"), "ret_type")
    count = validate.dim(k, "k")
    wanted = ("values", "indices") if ret_type == "both" else (ret_type,)
    results = _ordered(data, axis, None if isinstance(count, int) and count < 0 else count, largest, wanted, dtype)
    return results if ret_type == "both" else results[0]


@gradient_of(topk)
def _topk_gradient(
    gradient: Any, result: Value, data: Value, ret_type: str, dtype: str, **options: Any
) -> list[Value | None]:
    of_values = gradient[0] if ret_type == "both" else gradient if ret_type == "values" else None
    if of_values is None:
        return [None]
    indices = topk(data, ret_type="indices", dtype="int64", **options)
    return [ops.scatter_elements(ops.zeros_like(data), indices, of_values, options["axis"])]


@operator()
def argpartition(data: Tensor, kth: Dim, axis: int = -1) -> Tensor:
    """Indices that bring to `kth` an element that sorting could, with none larger before it and none smaller after.

    This is Hoare's selection, with the median of three as the pivot, which settles ties as PyTorch's `kthvalue` does.
    """
    along, rank = validate.axis(axis, data.ndim), validate.dim(kth, "kth")
    lines = Lines.along(data.shape, along)
    message = f"kth = {rank} is out of range for axis {along} of {show_shape(data.shape)}"
    checks = require(0, "<=", rank, message) + require(rank + 1, "<=", lines.length, message)
    ordering = Ordering(lines, lines.length, False, ("indices",))

    def write(loops: Loops, inputs: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        with loops.loop("line", lines.count) as line:
            with loops.loop("at", lines.length) as at:
                ordering.place(loops, inputs[0], results, line, at, at)
            _Selection(loops, ordering, inputs[0], results[0], line).select(rank)

    return procedure([data], [(data.shape, "int64")], write, checks)[0]


@dataclass(frozen=True)
class _Selection:
    """Rearranges one line of `order`, which holds positions in that line of `source`."""

    loops: Loops
    ordering: Ordering
    source: Buffer
    order: Buffer
    line: Dim

    def select(self, rank: Dim) -> None:
        loops = self.loops
        first, last = self._variable("first", 0), self._variable("last", self.ordering.lines.length - 1)
        with loops.while_(first[()] + 1 < last[()]):
            pivot, above = self._partition(loops.let("low", first[()]), loops.let("high", last[()]))
            loops.store(first, (), select(pivot <= rank, above, first[()]))
            loops.store(last, (), select(pivot >= rank, pivot - 1, last[()]))
        with loops.when(first[()] < last[()]):
            self._sort_pair(first[()], last[()])

    def _partition(self, low: Expr, high: Expr) -> tuple[Expr, Expr]:
        """Gives the place of the pivot, and the first after it that is still unsorted."""
        loops = self.loops
        # The median goes to `low`, and the other two stop the scans at the ends.
        self._swap((low + high) >> 1, low + 1)
        for pair in ((low + 1, high), (low, high), (low + 1, low)):
            self._sort_pair(*pair)
        pivot = loops.let("pivot", self._key(low))
        up, down = self._variable("up", low + 1), self._variable("down", high)
        scanning = self._variable("scanning", True)
        with loops.while_(scanning[()]):
            for cursor, step in ((up, 1), (down, -1)):
                loops.store(cursor, (), cursor[()] + step)
                with loops.while_(self._key(up[()]) < pivot if cursor is up else self._key(down[()]) > pivot):
                    loops.store(cursor, (), cursor[()] + step)
            loops.store(scanning, (), up[()] <= down[()])
            self._swap(select(scanning[()], up[()], low), down[()])
        return down[()], up[()]

    def _variable(self, name: str, start: Operand) -> Buffer:
        variable = self.loops.allocate(name, (), as_expr(start).dtype)
        self.loops.store(variable, (), start)
        return variable

    def _position(self, at: Expr) -> Expr:
        return self.ordering.element(self.order, self.line, at)

    def _key(self, at: Expr) -> Expr:
        return self.ordering.key(self.ordering.element(self.source, self.line, self._position(at)))

    def _swap(self, a: Expr, b: Expr) -> None:
        held = [self.loops.let("held", self._position(at)) for at in (a, b)]
        for at, position in zip((b, a), held, strict=True):
            self.ordering.place(self.loops, self.source, [self.order], self.line, at, position)

    def _sort_pair(self, a: Expr, b: Expr) -> None:
        with self.loops.when(self._key(a) > self._key(b)):
            self._swap(a, b)
