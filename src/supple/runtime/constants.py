"""Gives an executable's constant arrays their final home: aligned mappings, on huge pages where there are any."""

from __future__ import annotations

import ctypes
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from supple.errors import SuppleMemoryError
from supple.native.abi import ALIGNMENT, StorageKind, Tag
from supple.native.abi import Tensor as TensorRecord
from supple.native.systems import host_system
from supple.runtime.layouts import from_dlpack

_HUGE_PAGE = 2 << 20
_LARGEST_STEP = 256 << 20


class _Mapping(mmap.mmap):
    """Memory in which constants may stay."""


class ConstantMemory:
    """Hands out zeroed arrays that `place_constants` has no need to move. Pages that are never touched cost nothing."""

    def __init__(self, expected_bytes: int = 0) -> None:
        self._free, self._step = np.empty(0, np.uint8), expected_bytes

    def allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
        size = math.prod(shape) * dtype.itemsize
        if max(size, 1) > len(self._free):
            self._free = _map(max(size, self._step))
            self._step = min(4 * len(self._free), _LARGEST_STEP)
        array, self._free = self._free[:size], self._free[aligned(size) :]
        return array.view(dtype).reshape(shape)


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _must_move(constant: object) -> bool:
    if not isinstance(constant, np.ndarray):
        return False
    owner = getattr(constant.base, "base", None)
    is_placed = isinstance(getattr(owner, "obj", owner), _Mapping) and constant.ctypes.data % ALIGNMENT == 0
    return not (is_placed and constant.flags.c_contiguous and not constant.flags.writeable)


def place_constants(constants: list[Any]) -> None:
    """Replaces each array in the list by a dense, read-only copy, one by one, so that its source can be freed."""
    indices = [index for index in range(len(constants)) if _must_move(constants[index])]
    total = sum(aligned(constants[index].nbytes) for index in indices)
    memory = ConstantMemory(total)
    for index in indices:
        placed = memory.allocate(constants[index].shape, constants[index].dtype.newbyteorder("="))
        placed[...] = constants[index]
        placed.flags.writeable = False
        constants[index] = placed
    if total >= _HUGE_PAGE:
        host_system().trim_heap()  # or the sources of the weights would stay


def _map(size: int) -> np.ndarray[Any, Any]:
    # Small sets of constants stay on small pages, or each would hold 2 MB.
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else ALIGNMENT
    try:
        mapping = host_system().reserve(_Mapping, size + alignment, alignment == _HUGE_PAGE)
    except (OSError, OverflowError):
        raise SuppleMemoryError(f"cannot allocate {size} bytes for constants") from None
    memory = np.frombuffer(mapping, np.uint8)
    return memory[-memory.ctypes.data % alignment :]


class ConstantTable:
    """The records of an executable's constants. `address` is that of the array of pointers to them."""

    def __init__(self, constants: Sequence[object]) -> None:
        self._owners: list[object] = []
        self.address = self._keep([self._record(constant) for constant in constants])

    def _record(self, constant: object) -> int:
        if not isinstance(constant, np.ndarray):
            self._owners.append(constant)
            return self._keep([Tag.OBJECT, id(constant)])
        tensor = from_dlpack(constant)
        if tensor._data % ALIGNMENT:
            tensor = tensor._copy(tensor.device)
        self._owners.append(tensor)
        record = list(tensor._words)
        record[TensorRecord.STORAGE] = self._keep([tensor._data, StorageKind.READ_ONLY, id(tensor)])
        return self._keep(record)

    def _keep(self, words: list[int]) -> int:
        array = (ctypes.c_uint64 * len(words))(*words)
        self._owners.append(array)
        return ctypes.addressof(array)
