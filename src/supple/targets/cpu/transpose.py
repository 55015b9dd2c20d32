"""Loops that read along one axis and write along another, turning square blocks over in registers on the way."""

from __future__ import annotations

from collections.abc import Callable

from supple import arith, dtypes
from supple.arith import Dim
from supple.kernel.expr import Expr
from supple.kernel.loops import Loops
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.nests import tile_elements


def transpose(
    loops: Loops,
    cpu: CPU,
    rows: Dim,
    columns: Dim,
    read: Callable[[Dim, Dim], Expr],
    write: Callable[[Dim, Dim, Expr], None],
    write_in_order: bool = False,
) -> None:
    """Calls `write(row, column, read(row, column))` for every element.

    `read` should be consecutive along the columns, and `write` along the rows. The one that goes to main memory
    should be in order.
    """
    dtype = read(0, 0).dtype
    side = min(cpu.lanes, 8, cpu.lanes * 4 // dtypes.itemsize(dtype))
    rows, columns = arith.maximum(rows, 0), arith.maximum(columns, 0)
    row_blocks, column_blocks = rows // side, columns // side
    order = -1 if write_in_order else 1
    with loops.grid("block", (row_blocks, column_blocks)[::order]) as place:
        i, j = place[::order]
        block = loops.allocate("block", (side, side), dtype)
        with tile_elements(loops, side, side) as (row, column):
            loops.store(block, (row, column), read(i * side + row, j * side + column))
        # Each round exchanges one bit of the row with that bit of the column, which shuffles two vectors at a time.
        for bit in (1 << shift for shift in range(side.bit_length() - 1)):
            source, block = block, loops.allocate("block", (side, side), dtype)
            for row in range(side):
                with loops.loop("c", side, "vectorized") as column:
                    exchange = (column // bit % 2 - row // bit % 2) * bit
                    loops.store(block, (row, column), source[row + exchange, column - exchange])
        with loops.loop("column", side) as column, loops.loop("row", side, "vectorized") as row:
            write(i * side + row, j * side + column, block[column, row])

    # What the blocks leave: the last columns of every row, and the last rows of the other columns.
    edges = [(0, rows, column_blocks * side, columns % side), (row_blocks * side, rows % side, 0, column_blocks * side)]
    for first_row, row_count, first_column, column_count in edges:
        with loops.loop("column", column_count) as column, loops.loop("row", row_count, "vectorized") as row:
            write(first_row + row, first_column + column, read(first_row + row, first_column + column))
