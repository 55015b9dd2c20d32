"""Matrix products and convolutions of halves or bytes, on tensor cores.

A block computes one tile of the result. Tiles of the operands pass through a ring of slots in shared memory: while one
is multiplied, the copies into the others are under way, and one barrier serves each step. The columns of the right
operand are staged in the order that leaves each thread with eight neighbouring results, which it writes as one vector.
Where the tiles are too few for the multiprocessors, the sum is cut into parts.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from supple import arith, dtypes
from supple.arith import Dim
from supple.kernel.expr import Buffer
from supple.kernel.loops import Loops
from supple.kernel.patterns import Contraction
from supple.kernel.reduction import store
from supple.kernel.splitting import in_parts
from supple.kernel.stmt import Barrier, Stage
from supple.kernel.walk import replace_nodes
from supple.targets.gpu import fragments
from supple.targets.gpu.fallback import schedule_elements
from supple.targets.gpu.fragments import Staged
from supple.targets.gpu.grid import launch, point, size_of, within
from supple.targets.gpu.machine import GPU, WARP
from supple.targets.gpu.tiles import Matrix

_WARP_COLUMNS = 32
_TYPICAL_SIZE = 512  # of one that is not known
_SHORTEST_PART = 512  # terms


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    warp_rows: int
    depth_bytes: int
    slots: int

    @property
    def threads(self) -> int:
        return self.rows // self.warp_rows * self.columns // _WARP_COLUMNS * WARP

    @property
    def shared_bytes(self) -> int:
        return (self.rows + self.columns) * self.depth_bytes * self.slots


TILINGS = (
    Tiling(128, 128, 64, 64, 3),
    Tiling(128, 64, 64, 64, 4),
    Tiling(64, 64, 32, 128, 3),
    Tiling(32, 64, 16, 128, 4),
    Tiling(16, 32, 16, 128, 2),
)
"""Each reads less for a result than the next, which makes more blocks. The last fits any limits."""


def _guess(size: Dim) -> int:
    return max(size, 1) if isinstance(size, int) else _TYPICAL_SIZE


def _blocks(form: Contraction, tiling: Tiling) -> list[Dim]:
    sizes = size_of(form.rows), size_of(form.columns)
    return [size_of(form.batch), *map(arith.ceildiv, sizes, (tiling.rows, tiling.columns))]


def choose_tiling(form: Contraction, gpu: GPU) -> Tiling:
    """The largest that is mostly filled, and gives each multiprocessor a block. Plain copies need only two slots."""
    offered = (x if gpu.cores.copies_ahead else replace(x, slots=2) for x in TILINGS)
    fitting = [x for x in offered if x.threads <= gpu.threads and x.shared_bytes <= gpu.shared_bytes]
    batch, rows, columns = (_guess(size_of(axes)) for axes in (form.batch, form.rows, form.columns))
    filled = [x for x in fitting if 2 * rows > x.rows and 2 * columns > x.columns] or fitting[-1:]
    busy = (x for x in filled if batch * -(-rows // x.rows) * -(-columns // x.columns) >= gpu.cores.multiprocessors)
    return next(busy, filled[max(len(filled) - 2, 0)])


def schedule_on_tensor_cores(loops: Loops, stage: Stage, swapped: bool, types: tuple[str, str], gpu: GPU) -> None:
    """`types` are those in which the operands are multiplied."""
    form = Contraction.match(stage, swapped)
    assert form is not None
    tiling, terms = choose_tiling(form, gpu), size_of(form.product.axes)
    blocks = arith.product(_blocks(form, tiling))
    is_known = isinstance(blocks, int) and isinstance(terms, int)
    wanted = min(gpu.cores.multiprocessors // _guess(blocks), _guess(terms) // _SHORTEST_PART) if is_known else 1
    if split := in_parts(loops, stage, form, wanted):
        loops.note("sum shared among blocks")
        form = Contraction.match(stage := split[0], swapped)
        assert form is not None
    loops.note(f"tensor cores, {tiling.rows}x{tiling.columns}")
    with launch(loops, _blocks(form, tiling), tiling.threads) as (place, thread):
        _Block(loops, form, tiling, types, place, thread).run(stage)
    if split:
        schedule_elements(loops, split[1], gpu)


class _Block:
    """What one thread of a block does."""

    def __init__(
        self,
        loops: Loops,
        form: Contraction,
        tiling: Tiling,
        types: tuple[str, str],
        place: tuple[Dim, ...],
        thread: Dim,
    ) -> None:
        self.loops, self.form, self.tiling, self.thread = loops, form, tiling, thread
        self.batch, self.top, self.first = (
            point(form.batch, place[0]),
            place[1] * tiling.rows,
            place[2] * tiling.columns,
        )
        self.depth = tiling.depth_bytes // dtypes.itemsize(types[0])
        left, right = (
            Matrix(form.left, form.rows, form.product.axes),
            Matrix(form.right, form.columns, form.product.axes),
        )
        self.left = Staged.allocate(loops, "left", thread, left, (tiling.slots, tiling.rows, self.depth), types[0])
        self.right = Staged.allocate(
            loops, "right", thread, right, (tiling.slots, tiling.columns, self.depth), types[1]
        )
        warp_row, warp_column = arith.unravel(
            thread // WARP, (tiling.rows // tiling.warp_rows, tiling.columns // _WARP_COLUMNS)
        )
        self.warp_top, self.warp_first = warp_row * tiling.warp_rows, warp_column * _WARP_COLUMNS
        self.height, self.width = tiling.warp_rows // fragments.ROWS, _WARP_COLUMNS // fragments.COLUMNS

    def run(self, stage: Stage) -> None:
        loops, slots = self.loops, self.tiling.slots
        sums = loops.allocate("sums", (self.height * self.width * fragments.RESULTS,), self.form.product.dtype)
        with loops.loop("slot", sums.size, "unrolled") as slot:
            loops.store(sums, slot, 0)
        steps = arith.ceildiv(size_of(self.form.product.axes), self.depth)
        for ahead in range(slots - 1):
            loops.emit(*[Barrier(slots)] * bool(ahead))  # which only counts the copies before it as one group
            self._copy(ahead, steps)
        with loops.loop("step", steps) as step:
            loops.emit(Barrier(slots - 2))
            self._copy(step + slots - 1, steps)
            self._multiply(sums, loops.let_index("slot", step % slots, 0, slots))
        self._finish(stage, sums)

    def _copy(self, position: Dim, steps: Dim) -> None:
        def column(line: Dim) -> Dim:
            fragment, within_fragment = line // fragments.COLUMNS % self.width, line % fragments.COLUMNS
            own = within_fragment // 2 * 2 * self.width + fragment * 2 + within_fragment % 2
            return line // _WARP_COLUMNS * _WARP_COLUMNS + own if self.right.is_depth_first else line

        if arith.prove_le(steps, position):
            return
        with within(self.loops, "step", position, steps) as step:
            slot, threads = step % self.tiling.slots, self.tiling.threads
            self.left.fill(slot, self.batch, (self.top, step * self.depth), threads)
            self.right.fill(slot, self.batch, (self.first, step * self.depth), threads, column)

    def _multiply(self, sums: Buffer, slot: Dim) -> None:
        with self.loops.loop("k", self.tiling.depth_bytes // fragments.DEPTH_BYTES, "unrolled") as k:
            rights = self.right.right(slot, self.warp_first, self.width, k)
            with self.loops.loop("i", self.height, "unrolled") as i:
                left = self.left.left(slot, self.warp_top + i * fragments.ROWS, k)
                fragments.multiply(self.loops, sums, i * self.width, left, rights)

    def _finish(self, stage: Stage, sums: Buffer) -> None:
        """A thread has `2 * width` results of each of its rows, in runs of `run` neighbours."""
        loops, form, columns = self.loops, self.form, size_of(self.form.columns)
        run = 2 * self.width if self.right.is_depth_first else 2
        lanes = run if columns % run == 0 else 1
        with loops.loop("i", 2 * self.height, "unrolled") as i:
            own_row = i // 2 * fragments.ROWS + fragments.result_place(self.thread, i % 2 * 2)[0]
            with within(loops, "row", self.top + self.warp_top + own_row, size_of(form.rows)) as row:
                with loops.loop("j", 2 * self.width // lanes, "unrolled") as j:
                    own = (j * lanes // run * fragments.GROUP + self.thread % fragments.GROUP) * run + j * lanes % run
                    with within(loops, "run", (self.first + self.warp_first + own) // lanes, columns // lanes) as at:
                        with loops.loop("lane", lanes, "vectorized") as lane:
                            fragment, odd = i // 2 * self.width + (j * lanes + lane) // 2, (j * lanes + lane) % 2
                            total = sums[fragment * fragments.RESULTS + i % 2 * 2 + odd]
                            where = self.batch | point(form.rows, row) | point(form.columns, at * lanes + lane)
                            store(loops, replace(stage, value=replace_nodes(stage.value, {form.product: total})), where)
