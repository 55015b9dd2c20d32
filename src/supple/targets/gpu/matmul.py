"""Matrix products and convolutions: the choice of a schedule, and the one that needs no tensor cores.

A block computes one tile of the result. It walks along the depth, copying a tile of each operand into shared memory,
from which every thread adds to the results that it holds in registers. The rest of the stage is an epilogue.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from supple import arith, dtypes
from supple.arith import Dim
from supple.kernel.axes import merge_contiguous
from supple.kernel.constants import Constants, Packing
from supple.kernel.evaluate import Array
from supple.kernel.expr import Buffer
from supple.kernel.loops import Loops
from supple.kernel.operands import in_memory_order
from supple.kernel.patterns import Contraction
from supple.kernel.reduction import store
from supple.kernel.scalar import fma
from supple.kernel.stmt import Stage
from supple.kernel.walk import replace_nodes, symbols_in
from supple.targets.gpu.grid import barrier, below, by_size, enough_for, launch, point, size_of
from supple.targets.gpu.machine import GPU
from supple.targets.gpu.reduction import can_share, launch_teams
from supple.targets.gpu.tensor_cores import schedule_on_tensor_cores
from supple.targets.gpu.tiles import Matrix, Tile, core_types, tile_bytes

_THIN = 4  # rows or columns, up to which a product is a few matrix-vector products
_LARGE_TILE, _BUSY_BLOCKS = 128, 256  # large tiles need fewer reads, but must still give every multiprocessor work


@dataclass(frozen=True)
class _Tiling:
    rows: int
    columns: int
    depth: int
    threads: int


def schedule_matmul(loops: Loops, stage: Stage, constants: Constants, gpu: GPU) -> bool:
    """Writes nothing, and says so, unless the stage is a product of two matrices."""
    form = Contraction.match(stage)
    if form is None or not can_share(stage):
        return False
    if any(arith.prove_le(size_of(axes), _THIN) for axes in (form.rows, form.columns, form.product.axes)):
        return False
    swapped = stage.axes[-1] in form.rows  # so that neighbouring threads write neighbouring results
    stage = _with_packed_weights(loops, stage, form, constants)
    turned = Contraction.match(stage, swapped)
    assert turned is not None
    operands = (
        Matrix(turned.left, turned.rows, turned.product.axes),
        Matrix(turned.right, turned.columns, turned.product.axes),
    )

    def in_tiles() -> None:
        if types := core_types(gpu, *operands):
            schedule_on_tensor_cores(loops, stage, swapped, (types[0], types[1]), gpu)
        else:
            _in_registers(loops, stage, turned, operands, _register_tiling(turned, gpu))

    by_size(loops, size_of(turned.rows), _THIN, lambda: launch_teams(loops, merge_contiguous(stage), gpu), in_tiles)
    return True


def _with_packed_weights(loops: Loops, stage: Stage, form: Contraction, constants: Constants) -> Stage:
    """Sums in the order of the data's memory, and lays constant weights out in that order too."""
    for weights, data, own in ((form.right, form.left, form.columns), (form.left, form.right, form.rows)):
        summed = tuple(in_memory_order(data, form.product.axes))
        axes = (*(axis for axis in form.batch if axis in symbols_in(weights.codes)), *own, *summed)
        if weights.is_decoded or weights.lookups or not constants.determine(weights.codes, axes):
            continue
        term = form.product.args[0]
        if any(weights.stride(axis) != size_of(summed[at + 1 :]) for at, axis in enumerate(summed)):
            loops.note("packed weights")
            packed = Buffer(loops.names.fresh("weights"), tuple(x.extent for x in axes), weights.codes.dtype)
            term = replace_nodes(
                term, {weights.codes: constants.pack(Packing(packed, weights.codes, axes, _copy))[axes]}
            )
        return replace(
            stage, value=replace_nodes(stage.value, {form.product: replace(form.product, axes=summed, args=(term,))})
        )
    return stage


def _copy(values: Array, packed: Array) -> None:
    packed[...] = values


def _is_large(form: Contraction, dtype: str, depth: int, gpu: GPU) -> bool:
    rows, columns = size_of(form.rows), size_of(form.columns)
    return (
        gpu.threads == GPU.threads
        and 2 * tile_bytes(_LARGE_TILE, depth, dtype) <= gpu.shared_bytes
        and all(arith.prove_le(_LARGE_TILE, size) for size in (rows, columns))
        and arith.prove_le(_BUSY_BLOCKS * _LARGE_TILE**2, size_of(form.batch) * rows * columns)
    )


def _register_tiling(form: Contraction, gpu: GPU) -> _Tiling:
    """Threads form a grid that is 16 wide, and each holds 4 by 4 results, or 8 by 8 in a large tile."""
    dtype = form.product.dtype
    if dtypes.itemsize(dtype) <= 4 and _is_large(form, dtype, 8, gpu):
        return _Tiling(_LARGE_TILE, _LARGE_TILE, 8, gpu.threads)
    rows = enough_for(size_of(form.rows), gpu.threads // 4, 8)
    depth = 16 if dtypes.itemsize(dtype) <= 4 else 8
    return _Tiling(rows, enough_for(size_of(form.columns), 64, 16), depth, rows * 4)


def _in_registers(
    loops: Loops, stage: Stage, form: Contraction, operands: tuple[Matrix, Matrix], tiling: _Tiling
) -> None:
    rows, columns, dtype = size_of(form.rows), size_of(form.columns), form.product.dtype
    blocks = [size_of(form.batch), arith.ceildiv(rows, tiling.rows), arith.ceildiv(columns, tiling.columns)]
    thread_rows, width = tiling.threads // 16, tiling.columns // 16
    with launch(loops, blocks, tiling.threads) as ((batch, row_tile, column_tile), thread):
        at, starts = point(form.batch, batch), (row_tile * tiling.rows, column_tile * tiling.columns)
        left = Tile.allocate(loops, "left", operands[0], tiling.rows, tiling.depth, dtype)
        right = Tile.allocate(loops, "right", operands[1], tiling.columns, tiling.depth, dtype)
        sums = loops.allocate("sums", (tiling.rows // thread_rows * width,), dtype)

        @contextmanager
        def slots() -> Iterator[tuple[Dim, Dim, Dim]]:
            """Each of `sums`, with its row and its column in the tile."""
            with loops.loop("slot", sums.size, "unrolled") as slot:
                yield slot, slot // width * thread_rows + thread // 16, slot % width * 16 + thread % 16

        with slots() as (slot, _, _):
            loops.store(sums, slot, 0)
        with loops.loop("step", arith.ceildiv(size_of(form.product.axes), tiling.depth)) as step:
            for tile, start in zip((left, right), starts, strict=True):
                tile.fill(loops, at, (start, step * tiling.depth), thread, tiling.threads)
            barrier(loops)
            with loops.loop("k", tiling.depth) as k, slots() as (slot, row, column):
                a, b = left[row, k], right[column, k]
                loops.store(sums, slot, fma(a, b, sums[slot]) if dtypes.is_float(dtype) else sums[slot] + a * b)
            barrier(loops)
        with (
            slots() as (slot, row, column),
            loops.when(below(starts[0] + row, rows) & below(starts[1] + column, columns)),
        ):
            epilogue = replace(stage, value=replace_nodes(stage.value, {form.product: sums[slot]}))
            store(loops, epilogue, at | point(form.rows, starts[0] + row) | point(form.columns, starts[1] + column))
