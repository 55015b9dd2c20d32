"""Turns a long chain of writes into slices, as from `out[i] = row` in a loop, into one concatenation.

Each write gives a whole new tensor, so a chain would take time that is quadratic in its length. A forward walk keeps
each version as a list of pieces along the axis of the writes, and answers reads of slices from those pieces. A backward
walk then joins the pieces of the versions that are still needed whole.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from operator import attrgetter

from supple import ops
from supple.ir.builder import Bindings
from supple.ir.expr import Binding, Block, Call, Expr, PrimValue
from supple.ir.module import Module
from supple.ir.types import TensorType
from supple.ir.values import rank_of, shape_of
from supple.ir.walk import map_blocks, used_vars
from supple.ops.slicing import slice_range
from supple.passes.staged_calls import may_write

_SHORT = 4  # writes or pieces, which fusion does as well with


@dataclass(frozen=True)
class _Piece:
    """The positions from `start` up to `stop` hold those of `source`, less `shift`."""

    start: int
    stop: int
    source: Expr
    shift: int


@dataclass(frozen=True)
class _Version:
    axis: int
    pieces: tuple[_Piece, ...]
    writes: int

    def between(self, start: int, stop: int) -> tuple[_Piece, ...]:
        first = bisect_right(self.pieces, start, key=attrgetter("stop"))
        found = list(
            self.pieces[first : bisect_left(self.pieces, stop, key=attrgetter("start"))] if start < stop else ()
        )
        if found:
            found[0] = replace(found[0], start=start)
            found[-1] = replace(found[-1], stop=stop)
        return tuple(found)

    def written(self, new: _Piece) -> _Version:
        pieces = (*self.between(0, new.start), new, *self.between(new.stop, self.pieces[-1].stop))
        return _Version(self.axis, pieces, self.writes + 1)

    def joined(self, pieces: tuple[_Piece, ...]) -> Call:
        def part(piece: _Piece) -> Expr:
            length = piece.stop - piece.start
            is_whole = shape_of(piece.source)[self.axis] == length
            return piece.source if is_whole else ops.narrow(piece.source, self.axis, piece.start - piece.shift, length)

        return ops.concat(list(map(part, pieces)), self.axis)


def _range(call: Call) -> tuple[int, int, int] | None:
    """The axis, the start and the stop of a read or a write of one slice, if they are known now."""
    whole, attrs = call.args[0] if call.args else call, call.attrs
    if not isinstance(whole.type, TensorType) or whole.type.nbytes is None:
        return None
    match call.op.name, call.args:
        case "slice_scatter", (_, source) if attrs["step"] == 1 and source.type == _like(whole, source, attrs["axis"]):
            axis, start, stop = attrs["axis"], attrs["start"], attrs["end"]
        case "narrow", _ if attrs["stride"] == 1:
            axis, start, stop = attrs["axis"], attrs["start"], attrs["start"] + attrs["length"]
        case "take", (_, PrimValue(int(at))) if attrs["axis"] is not None and attrs["mode"] == "fast":
            axis, start, stop = attrs["axis"], at, at + 1 or shape_of(whole)[attrs["axis"]]
        case "strided_slice", _ if len(attrs["axes"]) == 1 and attrs["strides"] in (None, (1,)):
            (axis,), (start,), (stop,) = attrs["axes"], attrs["begin"], attrs["end"]
        case _:
            return None
    if not all(isinstance(x, int) for x in (start, stop, shape_of(whole)[axis])):
        return None
    first, length = slice_range(shape_of(whole)[axis], start, stop, 1)
    assert isinstance(first, int) and isinstance(length, int)
    is_fit = call.op is not ops.slice_scatter or shape_of(call.args[1])[axis] == length
    return (axis % rank_of(whole), first, first + length) if length and is_fit else None


def _like(whole: Expr, part: Expr, axis: int) -> TensorType | None:
    """The type that `part` must have for a write to need no check."""
    assert isinstance(whole.type, TensorType)
    if not isinstance(part.type, TensorType) or part.type.shape is None:
        return None
    shape = list(shape_of(whole))
    shape[axis] = part.type.shape[axis]
    return replace(whole.type, shape=tuple(shape))


class _Joiner:
    def __init__(self) -> None:
        self._versions: dict[Expr, _Version] = {}  # that later bindings may look into
        self._rows: dict[Expr, tuple[Expr, int]] = {}  # a tensor with an axis of size 1 put in, without that axis
        self._joins: dict[Expr, _Version] = {}

    def forward(self, binding: Binding) -> Binding:
        var, value = binding.var, binding.value
        if may_write(value):
            self._versions.clear()
        elif isinstance(value, Call) and value.type == var.type:
            if (
                value.op is ops.expand_dims
                and isinstance(axis := value.attrs["axis"], int)
                and value.args[0] in self._versions
            ):
                self._rows[var] = value.args[0], axis % rank_of(value)
                return binding
            if found := _range(value):
                version = self._versions.get(value.args[0])
                version = version if version and version.axis == found[0] else None
                if value.op is ops.slice_scatter:
                    self._write(var, value, version, *found)
                    return binding
                if version and len(pieces := version.between(*found[1:])) <= _SHORT:
                    return (
                        binding
                        if version.writes <= _SHORT
                        else replace(binding, value=self._read(var, value, version, pieces))
                    )
        for used in used_vars(value):  # which has to exist whole, and so is one piece from here on
            self._versions.pop(used, None)
        return binding

    def _write(self, var: Expr, call: Call, version: _Version | None, axis: int, start: int, stop: int) -> None:
        whole, source = call.args
        size = shape_of(whole)[axis]
        assert isinstance(size, int)
        version = version or _Version(axis, (_Piece(0, size, whole, 0),), 0)
        self._versions[var] = version.written(_Piece(start, stop, source, start))
        if self._versions[var].writes > _SHORT:
            self._joins[var] = self._versions[var]

    def _read(self, var: Expr, call: Call, version: _Version, pieces: tuple[_Piece, ...]) -> Expr:
        if call.op is not ops.take:
            return version.joined(pieces)
        ((piece,), axis) = pieces, version.axis
        row, row_axis = self._rows.get(piece.source, (None, None))
        if row is not None and row_axis == axis and row in self._versions:  # as between the writes of `out[i, j]`
            self._versions[var] = self._versions[row]
            return ops.copy(row)
        taken: Expr = ops.take(piece.source, piece.start - piece.shift, axis)
        return taken

    def block(self, block: Block) -> Block:
        bindings = list(map(self.forward, block.bindings))
        if not self._joins:
            return block
        live, kept = set(used_vars(block.result)), list[Binding]()
        for binding in reversed(bindings):
            version = self._joins.get(binding.var)
            if binding.var in live or not (isinstance(binding.value, Call) and binding.value.op.define):
                out = Bindings(binding.dataflow, binding.location)
                out.emit(binding.value if version is None else version.joined(version.pieces), binding.var)
                live.update(var for new in out.items for var in used_vars(new.value))
                kept += reversed(out.items)
        return Block(tuple(reversed(kept)), block.result)


def join_writes(module: Module) -> Module:
    return map_blocks(module, lambda block: _Joiner().block(block))
