"""Decides to cut the sum of a product into parts, where its rows and columns make too few tasks for the cores."""

from __future__ import annotations

from supple import arith
from supple.kernel.loops import Loops
from supple.kernel.patterns import Contraction
from supple.kernel.splitting import in_parts
from supple.kernel.stmt import Stage
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.products.micro import multiply_add_of
from supple.targets.cpu.products.tile import Tile

_SHORTEST_PART = 512  # terms
_TILES_FOR_A_PACKING = 16  # that should share a panel which is packed in the call


def split_sum(loops: Loops, stage: Stage, form: Contraction, is_packed: bool, cpu: CPU) -> tuple[Stage, Stage] | None:
    """The stage of the parts and that of their sum, if they pay."""
    groups = form.batch, form.rows, form.columns, form.product.axes
    sizes = [size for axes in groups if isinstance(size := arith.product(x.extent for x in axes), int) and size]
    if len(sizes) < len(groups):
        return None
    batch, rows, columns, terms = sizes
    tile = Tile.choose(cpu, multiply_add_of(cpu, form.product.dtype), rows, columns)
    tasks = batch * -(-columns // tile.width) * -(-rows // (tile.height * (1 if is_packed else _TILES_FOR_A_PACKING)))
    wanted = min(2 * cpu.cores // tasks, terms // _SHORTEST_PART) if tasks < cpu.cores else 1
    if split := in_parts(loops, stage, form, wanted):
        loops.note("sum shared among threads")
    return split
