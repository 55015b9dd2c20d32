"""Attention, tile by tile, without ever storing the matrix of logits.

A block takes some queries through all tiles of keys. For each query it keeps the largest logit so far, and the sum of
the weights and of the weighed values relative to that, which it scales down whenever a larger logit turns up.

A few threads share each query. Every one holds some of its logits and some of its features, and adds up its own
weights. They exchange their largest logits, and their sums at the very end. On tensor cores the weights go straight
from one product's result into the next one's operand, while the next tile is being copied. Otherwise all goes through
shared memory. A few queries get the schedule of `decoding`.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.kernel.expr import Apply, Buffer, Const, Expr, Index
from supple.kernel.loops import Loops
from supple.kernel.patterns import Attention
from supple.kernel.reduction import inverse_total, store
from supple.kernel.scalar import apply, cast, fma, if_then_else
from supple.kernel.stmt import Barrier, Stage
from supple.kernel.vector_math import exp_of_non_positive
from supple.kernel.walk import replace_nodes, substitute
from supple.targets.gpu import fragments
from supple.targets.gpu.decoding import MOST_QUERIES, can_decode, schedule_decoding
from supple.targets.gpu.fragments import Staged, staged_bytes
from supple.targets.gpu.grid import barrier, below, by_size, exchange, launch, point, size_of, within
from supple.targets.gpu.machine import GPU, WARP
from supple.targets.gpu.tiles import Matrix, Tile, core_types, tile_bytes

_MOST_FEATURES_ON_TENSOR_CORES = 128  # whose results still fit in registers


@dataclass(frozen=True)
class _Tiling:
    """A block's share, with `depth` and `features` padded. `sharing` threads hold each query, and each holds `held`."""

    queries: int
    keys: int
    depth: int
    features: int
    sharing: int
    held: int
    dtype: str

    @property
    def threads(self) -> int:
        return self.queries // self.held * self.sharing

    @property
    def on_tensor_cores(self) -> bool:
        return dtypes.is_half(self.dtype)

    def shared_bytes(self, operands: tuple[Matrix, Matrix, Matrix]) -> int:
        shapes = (self.queries, self.depth), (self.keys, self.depth), (self.features, self.keys)
        if self.on_tensor_cores:
            query, key, value = (staged_bytes(x, *shape, self.dtype) for x, shape in zip(operands, shapes, strict=True))
            return query + 2 * (key + value)
        exchanged = self.queries * (2 * self.sharing + self.keys) * dtypes.itemsize(self.dtype)
        return sum(tile_bytes(*shape, self.dtype) for shape in shapes) + exchanged + 32


def _tilings(depth: int, features: int, dtype: str, halves: tuple[str, ...] | None) -> Iterator[_Tiling]:
    """From the fastest to the smallest."""

    def padded(size: int, multiple: int) -> int:
        return max(-(-size // multiple), 1) * multiple

    if halves and features <= _MOST_FEATURES_ON_TENSOR_CORES:
        sizes = padded(depth, fragments.depth_of(halves[0])), padded(features, 2 * fragments.COLUMNS)
        for keys in (64, 32, 16) if features <= 64 else (32, 16):
            yield _Tiling(4 * fragments.ROWS, keys, *sizes, fragments.GROUP, 2, halves[0])
    for size in (32, 16, 8, 4):
        yield _Tiling(size, max(size, 8), max(depth, 1), padded(features, 8), 8, 1, dtype)


def schedule_attention(loops: Loops, stage: Stage, gpu: GPU) -> bool:
    """Writes nothing, and says so, unless the stage is attention with heads of a fixed size that fit a block."""
    form = Attention.match(stage)
    if form is None:
        return False
    depth, features = size_of(form.dot.axes), size_of(form.features)
    is_box = all(
        x.start == 0 and arith.symbols(x.extent).isdisjoint(stage.axes) for x in form.mean.axes + form.dot.axes
    )
    if not (is_box and isinstance(depth, int) and isinstance(features, int)):
        return False
    operands = (
        Matrix(form.query, form.queries, form.dot.axes),
        Matrix(form.key, form.mean.axes, form.dot.axes),
        Matrix(form.value, form.features, form.mean.axes),
    )
    tilings = _tilings(depth, features, form.mean.dtype, core_types(gpu, *operands))
    tiling = next(
        (x for x in tilings if x.threads <= gpu.threads and x.shared_bytes(operands) <= gpu.shared_bytes), None
    )
    if tiling is None:
        return False

    def in_tiles() -> None:
        loops.methods += ["tensor cores"] * tiling.on_tensor_cores
        blocks = [size_of(form.batch), arith.ceildiv(size_of(form.queries), tiling.queries)]
        with launch(loops, blocks, tiling.threads) as ((batch, tile), thread):
            kind = _OnTensorCores if tiling.on_tensor_cores else _InSharedMemory
            kind(loops, form, tiling, operands, point(form.batch, batch), tile * tiling.queries, thread).run(stage)

    if can_decode(form, gpu):
        by_size(
            loops, size_of(form.queries), MOST_QUERIES, lambda: schedule_decoding(loops, stage, form, gpu), in_tiles
        )
    else:
        in_tiles()
    return True


class _Thread(ABC):
    """What one thread does. Its logits and its results lie in slots, each of which has a query and a column."""

    def __init__(
        self,
        loops: Loops,
        form: Attention,
        tiling: _Tiling,
        operands: tuple[Matrix, Matrix, Matrix],
        batch: dict[Symbol, Dim],
        first_query: Dim,
        thread: Dim,
    ) -> None:
        self.loops, self.form, self.tiling = loops, form, tiling
        self.batch, self.first_query, self.thread = batch, first_query, thread
        self.operands = operands

    @abstractmethod
    def row(self, held: Dim) -> Dim:
        """The query of the block that is this thread's number `held`."""

    @abstractmethod
    def place(self, slot: Dim) -> tuple[Dim, Dim]:
        """Which of the thread's queries a slot belongs to, and its key or feature."""

    @abstractmethod
    def tiles(self, count: Dim) -> Iterator[Dim]:
        """Yields once, inside the loop over the tiles of keys, with the queries and that tile in shared memory."""

    @abstractmethod
    def add_logits(self, logits: Buffer) -> None: ...

    @abstractmethod
    def add_values(self, results: Buffer, weights: Buffer) -> None: ...

    @abstractmethod
    def _share(self, op: str, own: Buffer) -> None:
        """Combines each query's value over the threads that hold it."""

    @contextmanager
    def each(self, registers: Buffer) -> Iterator[Dim]:
        with self.loops.loop("slot", registers.size, "unrolled") as slot:
            yield slot

    def _registers(self, name: str, count: int, value: float) -> Buffer:
        buffer = self.loops.allocate(name, (count,), self.form.mean.dtype)
        with self.each(buffer) as slot:
            self.loops.store(buffer, slot, value)
        return buffer

    def run(self, stage: Stage) -> None:
        loops, form, tiling = self.loops, self.form, self.tiling
        # Not -inf, so that a query that sees no key has weights of 0 rather than NaN.
        peaks = self._registers("peaks", tiling.held, float(np.finfo(form.mean.dtype).min))
        totals = self._registers("totals", tiling.held, 0)
        results = self._registers("results", tiling.held * tiling.features // tiling.sharing, 0)
        with contextmanager(self.tiles)(arith.ceildiv(self._visible_keys(), tiling.keys)) as tile:
            self.add_values(results, self._weigh(self._logits(tile * tiling.keys), peaks, totals, results))
        self._share("add", totals)
        with self.each(results) as slot:
            held, feature = self.place(slot)
            query = self.first_query + self.row(held)
            with loops.when(below(query, size_of(form.queries)) & below(feature, size_of(form.features))):
                mean = results[slot] * inverse_total(form.mean, totals[held])
                at = self.batch | point(form.queries, query) | point(form.features, feature)
                store(loops, replace(stage, value=replace_nodes(stage.value, {form.mean: mean})), at)

    def _visible_keys(self) -> Dim:
        """How many leading keys any query of the block may see, which a causal mask makes fewer than all.

        PyTorch's own causal kernels do not read the others either. A softmax that is spelled out does, and sees a NaN.
        """
        form, (position,) = self.form, self.form.mean.axes
        match form.logit, form.queries:
            case Apply("select", (Apply("le", (Index(key), Index(last))), _, Const(hidden))), (*others, query):
                is_causal = key == position and hidden == -math.inf and arith.stride_in(last, query) == 1
                if is_causal and len(form.mean.args) == 2 and arith.symbols(last).isdisjoint([position, *others]):
                    latest = self.first_query % query.extent + self.tiling.queries - 1
                    return arith.minimum(position.extent, arith.substitute(last, self.batch | {query: latest}) + 1)
        return position.extent

    def _logits(self, first_key: Dim) -> Buffer:
        form, tiling = self.form, self.tiling
        logits = self._registers("logits", tiling.held * tiling.keys // tiling.sharing, 0)
        self.add_logits(logits)
        with self.each(logits) as slot:
            held, column = self.place(slot)
            query, key = self.first_query + self.row(held), first_key + column
            at = self.batch | point(form.queries, query) | point(form.mean.axes, key)
            logit = substitute(replace_nodes(form.logit, {form.dot: logits[slot]}), at)
            exists = below(query, size_of(form.queries)) & below(key, size_of(form.mean.axes))
            self.loops.store(logits, slot, if_then_else(exists, logit, -math.inf))
        return logits

    def _weigh(self, logits: Buffer, peaks: Buffer, totals: Buffer, results: Buffer) -> Buffer:
        """Turns logits into weights in place, and scales what came before to their new peak."""
        loops = self.loops
        highest, kept = (loops.allocate(name, peaks.shape, peaks.dtype) for name in ("highest", "kept"))
        with self.each(peaks) as held:
            loops.store(highest, held, peaks[held])
        with self.each(logits) as slot:
            held = self.place(slot)[0]
            loops.store(highest, held, apply("max", highest[held], logits[slot]))
        self._share("max", highest)
        with self.each(peaks) as held:
            loops.store(kept, held, exp_of_non_positive(peaks[held] - highest[held]))
            loops.store(totals, held, totals[held] * kept[held])
            loops.store(peaks, held, highest[held])
        with self.each(results) as slot:
            loops.store(results, slot, results[slot] * kept[self.place(slot)[0]])
        with self.each(logits) as slot:
            held = self.place(slot)[0]
            loops.store(logits, slot, exp_of_non_positive(logits[slot] - peaks[held]))
            loops.store(totals, held, totals[held] + logits[slot])
        return logits


class _InSharedMemory(_Thread):
    def tiles(self, count: Dim) -> Iterator[Dim]:
        loops, tiling = self.loops, self.tiling
        self.query = Tile.allocate(loops, "query", self.operands[0], tiling.queries, tiling.depth, tiling.dtype)
        self.key = Tile.allocate(loops, "key", self.operands[1], tiling.keys, tiling.depth, tiling.dtype)
        self.value = Tile.allocate(loops, "value", self.operands[2], tiling.features, tiling.keys, tiling.dtype)
        self.exchange = loops.allocate("exchange", (tiling.queries, tiling.sharing), self.form.mean.dtype, "shared")
        self.query.fill(loops, self.batch, (self.first_query, 0), self.thread, tiling.threads)
        with loops.loop("tile", count) as tile:
            self.key.fill(loops, self.batch, (tile * tiling.keys, 0), self.thread, tiling.threads)
            self.value.fill(loops, self.batch, (0, tile * tiling.keys), self.thread, tiling.threads)
            barrier(loops)
            yield tile
            barrier(loops)

    def row(self, held: Dim) -> Dim:
        return self.thread // self.tiling.sharing

    def place(self, slot: Dim) -> tuple[Dim, Dim]:
        return 0, slot * self.tiling.sharing + self.thread % self.tiling.sharing

    def add_logits(self, logits: Buffer) -> None:
        with self.loops.loop("k", self.tiling.depth) as k, self.each(logits) as slot:
            self.loops.store(
                logits, slot, fma(self.query[self.row(0), k], self.key[self.place(slot)[1], k], logits[slot])
            )

    def add_values(self, results: Buffer, weights: Buffer) -> None:
        loops, tiling = self.loops, self.tiling
        shared = loops.allocate("weights", (tiling.queries, tiling.keys + tiling.sharing), weights.dtype, "shared")
        with self.each(weights) as slot:
            loops.store(shared, (self.row(0), self.place(slot)[1]), weights[slot])
        barrier(loops)
        with loops.loop("k", tiling.keys) as k, self.each(results) as slot:
            loops.store(results, slot, fma(shared[self.row(0), k], self.value[self.place(slot)[1], k], results[slot]))

    def _share(self, op: str, own: Buffer) -> None:
        with self.each(own) as held:
            self.loops.store(self.exchange, (self.row(held), self.thread % self.tiling.sharing), own[held])
        barrier(self.loops)
        with self.each(own) as held:
            values: list[Expr] = [self.exchange[self.row(held), member] for member in range(self.tiling.sharing)]
            self.loops.store(own, held, reduce(lambda a, b: apply(op, a, b), values))


class _OnTensorCores(_Thread):
    """Each warp has the rows of one fragment, and its slots are the results of fragments side by side."""

    def row(self, held: Dim) -> Dim:
        return self.thread // WARP * fragments.ROWS + fragments.result_place(self.thread, held * 2)[0]

    def place(self, slot: Dim) -> tuple[Dim, Dim]:
        fragment, own = slot // fragments.RESULTS, slot % fragments.RESULTS
        return own // 2, fragment * fragments.COLUMNS + fragments.result_place(self.thread, own)[1]

    def tiles(self, count: Dim) -> Iterator[Dim]:
        loops, tiling = self.loops, self.tiling
        shapes = (1, tiling.queries, tiling.depth), (2, tiling.keys, tiling.depth), (2, tiling.features, tiling.keys)
        self.query, self.key, self.value = (
            Staged.allocate(loops, name, self.thread, matrix, shape, tiling.dtype)
            for name, matrix, shape in zip(("query", "key", "value"), self.operands, shapes, strict=True)
        )

        def copy(position: Dim) -> None:
            with within(loops, "tile", position, count) as tile:
                self.key.fill(tile % 2, self.batch, (tile * tiling.keys, 0), tiling.threads)
                self.value.fill(tile % 2, self.batch, (0, tile * tiling.keys), tiling.threads)

        self.query.fill(0, self.batch, (self.first_query, 0), tiling.threads)
        copy(0)
        with loops.loop("tile", count) as tile:
            loops.emit(Barrier())
            copy(tile + 1)
            self.slot = loops.let_index("slot", tile % 2, 0, 2)
            yield tile

    def add_logits(self, logits: Buffer) -> None:
        loops, tiling = self.loops, self.tiling
        with loops.loop("k", tiling.depth // fragments.depth_of(tiling.dtype), "unrolled") as k:
            left = self.query.left(0, self.thread // WARP * fragments.ROWS, k)
            fragments.multiply(
                loops, logits, 0, left, self.key.right(self.slot, 0, tiling.keys // fragments.COLUMNS, k)
            )

    def add_values(self, results: Buffer, weights: Buffer) -> None:
        loops, tiling, count = self.loops, self.tiling, 2 * fragments.RESULTS
        with loops.loop("k", tiling.keys // fragments.depth_of(tiling.dtype), "unrolled") as k:
            left = tuple(loops.let("left", cast(weights[k * count + slot], tiling.dtype)) for slot in range(count))
            fragments.multiply(
                loops, results, 0, left, self.value.right(self.slot, 0, tiling.features // fragments.COLUMNS, k)
            )

    def _share(self, op: str, own: Buffer) -> None:
        for distance in (1, 2):
            with self.each(own) as held:
                self.loops.store(own, held, apply(op, own[held], exchange(self.loops, own[held], distance)))
