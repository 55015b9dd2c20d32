"""What an executable was compiled from, kept so that it can be saved and later compiled for another CPU.

It must cost a live executable next to no memory. A weight that compiling left as it was is the executable's own
constant. The others, which were packed or folded, move to an unlinked file that nothing reads until they are saved.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from supple.runtime.constants import aligned, place_constants
from supple.runtime.spill import spill


@dataclass(frozen=True, eq=False)
class Origin:
    module: bytes
    """As JSON, whose constants refer to `weights` by position."""
    weights: list[Any]
    target: str
    is_lowered: bool
    """Whether the module has been through its pipeline. A user's own passes cannot be stored, so their result is."""


def bytes_of(array: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def settle(constants: list[Any], origin: Origin | None) -> None:
    """`place_constants`, and a final home for the origin's weights too. Each source is let go as soon as it can be."""
    weights = origin.weights if origin else []
    places = {id(constant): index for index, constant in enumerate(constants)}
    shared = {position: places[id(weight)] for position, weight in enumerate(weights) if id(weight) in places}
    _spill(weights, [position for position in range(len(weights)) if position not in shared])
    for position in shared:
        weights[position] = None
    place_constants(constants)
    for position, index in shared.items():
        weights[position] = constants[index]


def _spill(weights: list[Any], positions: list[int]) -> None:
    """Replaces these weights by copies: in a file if they are large and one can be written, and else in memory."""
    sizes = [aligned(weights[position].nbytes) for position in positions]

    def fill(file: IO[bytes]) -> None:
        for position, size in zip(positions, sizes, strict=True):
            file.write(bytes(size - file.write(bytes_of(weights[position]))))

    mapping = spill(sum(sizes), fill)
    for position, start in zip(positions, itertools.accumulate(sizes, initial=0), strict=False):
        weight = weights[position]
        weights[position] = weight.copy() if mapping is None else np.ndarray(weight.shape, weight.dtype, mapping, start)
