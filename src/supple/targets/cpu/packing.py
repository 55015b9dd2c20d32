"""Constant operands that are laid out at compile time, in the order in which a schedule reads them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from supple import arith, dtypes
from supple.arith import Symbol
from supple.kernel.evaluate import Array, evaluate
from supple.kernel.expr import Buffer, Expr, Load, Storage
from supple.kernel.patterns import Contraction, operand_load
from supple.kernel.walk import symbols_in
from supple.native.workers import Workers
from supple.runtime.constants import ConstantMemory


@dataclass(frozen=True)
class Packing:
    """`arrange` takes the values of `source` over `axes`, and writes `buffer`, which starts as zeros."""

    buffer: Buffer
    source: Load
    axes: tuple[Symbol, ...]
    arrange: Callable[[Array, Array], None]
    locate: Callable[[Sequence[Expr]], tuple[Expr, ...]] | None = None  # where a point of `axes` lies in `buffer`


class Packer:
    """Packs constants straight into their final memory, on other threads. They are complete once `finish` returns."""

    def __init__(self, workers: Workers) -> None:
        self._workers, self._memory = workers, ConstantMemory()
        self._jobs: list[Future[None]] = []

    def pack(self, packing: Packing, constant: Array) -> Array:
        shape = [arith.evaluate(size, {}) for size in packing.buffer.shape]
        packed = self._memory.allocate(shape, dtypes.to_numpy(packing.buffer.dtype))
        values = evaluate(packing.source, packing.axes, {packing.source.buffer: constant})
        self._jobs.append(self._workers.submit(packing.arrange, values, packed.view()))
        packed.flags.writeable = False
        return packed

    def finish(self) -> None:
        for job in self._jobs:
            job.result()


def is_packable(factor: Expr, form: Contraction, constants: Collection[Storage]) -> bool:
    """Whether the right factor of `form` is a constant, read at places that no symbolic size affects."""
    load, axes = operand_load(factor), (*form.batch, *form.columns, *form.product.axes)
    is_static = all(isinstance(axis.extent, int) and axis.extent for axis in axes)
    return load is not None and load.buffer in constants and is_static and symbols_in(factor) <= set(axes)
