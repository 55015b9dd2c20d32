"""`supple.Tensor`: dense memory with a dtype, a shape and a device, which crosses to other libraries without a copy."""

from __future__ import annotations

import ctypes
import math
import operator
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self, SupportsIndex

import numpy as np

from supple import dtypes
from supple.errors import SuppleError, SuppleMemoryError, SuppleTypeError, SuppleValueError
from supple.native import abi, dlpack
from supple.native.abi import DeviceType
from supple.native.outbound import MAX_ARRAY_RANK
from supple.runtime import devices
from supple.runtime.devices.memory import Allocation
from supple.runtime.machine import machine

Array = np.ndarray[Any, Any]

_DEVICE_NAMES = {member.value: member.name.lower() for member in DeviceType}
_DEVICE_TYPES = {name: number for number, name in _DEVICE_NAMES.items()} | {"llvm": DeviceType.CPU.value}


class ExportError(SuppleValueError, BufferError):
    """A tensor that cannot be exported as asked. DLPack's consumers expect a `BufferError`."""


@dataclass(frozen=True, slots=True)
class Device:
    """A device, by DLPack's number for its type."""

    device_type: int = DeviceType.CPU.value
    device_id: int = 0

    @classmethod
    def of(cls, device: object) -> Device:
        """The device named by a `Device`, a pair of numbers, a `torch.device` or text such as "cpu" or "cuda:1"."""
        match device:
            case Device():
                return device
            case (int(device_type), int(device_id)) if 0 <= device_type < 2**31 and 0 <= device_id < 2**31:
                return cls(int(device_type), int(device_id))
        name, _, number = str(device).partition(":")
        if name not in _DEVICE_TYPES or (number and not (number.isdecimal() and len(number) < 10)):
            raise SuppleValueError(f"unknown device {device!r}; the kinds are {', '.join(_DEVICE_TYPES)}")
        return cls(_DEVICE_TYPES[name], int(number or 0))

    @property
    def is_cpu(self) -> bool:
        return self.device_type == DeviceType.CPU

    def __str__(self) -> str:
        return f"{_DEVICE_NAMES.get(self.device_type, f'device type {self.device_type}')}:{self.device_id}"


CPU = Device()


class Tensor:
    """A dense, row-major array. `supple.empty`, `supple.from_dlpack` and executables make them.

    The header is a TENSOR record, which the native entry reads as it is. Its STORAGE word says whether the tensor is
    read-only. The owner is any object that keeps the memory alive.
    """

    __slots__ = ("__weakref__", "_header", "_owner")

    def __init__(self, header: bytes, owner: object) -> None:
        if not isinstance(header, bytes):
            raise SuppleTypeError("make a Tensor with supple.empty or supple.from_dlpack")
        self._header = header
        self._owner = owner

    @classmethod
    def _over(
        cls, owner: object, data: int, dtype: str, shape: tuple[int, ...], device: Device, read_only: bool
    ) -> Self:
        words = (abi.DTYPE_CODES[dtype], device.device_type, device.device_id, read_only, 0, len(shape), *shape)
        return cls(struct.pack(f"qQ{len(words)}q", abi.Tag.TENSOR, data, *words), owner)

    @property
    def _words(self) -> memoryview:
        return memoryview(self._header).cast("Q")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._words[abi.Tensor.SIZES :])

    @property
    def ndim(self) -> int:
        return self._words[abi.Tensor.NDIM]

    @property
    def dtype(self) -> str:
        return abi.DTYPES[self._words[abi.Tensor.DTYPE]]

    @property
    def device(self) -> Device:
        return Device(*self.__dlpack_device__())

    @property
    def _data(self) -> int:
        return self._words[abi.Tensor.DATA]

    @property
    def _read_only(self) -> bool:
        return bool(self._words[abi.Tensor.STORAGE])

    @property
    def _nbytes(self) -> int:
        return math.prod(self.shape) * dtypes.itemsize(self.dtype)

    def _bits(self) -> Array:
        """The elements, on whatever device, in a dtype that NumPy has by itself."""
        return view_memory(self._owner, self._data, storage_dtype(self.dtype), self.shape, None, self._read_only)

    def numpy(self) -> Array:
        """The same memory as a NumPy array, or a copy if it is on a GPU."""
        bits = (self if self.device.is_cpu else self._copy(CPU))._bits()
        return bits.view(dtypes.to_numpy("bfloat16")) if self.dtype == "bfloat16" else bits

    def to(self, device: object) -> Tensor:
        """This tensor if it is on `device`, else a copy there."""
        target = Device.of(device)
        return self if target == self.device else self._copy(target)

    def _copy(self, device: Device) -> Tensor:
        copy = empty(self.shape, self.dtype, device)
        copy._write(0, self)
        return copy

    def _write(self, offset: int, source: Tensor) -> None:
        """Copies the bytes of `source`, from any device, to `offset` bytes into this tensor."""
        start, size = self._data + offset, source._nbytes
        if self.device.is_cpu and source.device.is_cpu:
            ctypes.memmove(start, source._data, size)
        else:
            devices.copy(start, self.__dlpack_device__(), source._data, source.__dlpack_device__(), size)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False and not self.device.is_cpu:
            raise ExportError(f"a NumPy array of a tensor on {self.device} needs a copy")
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._words[abi.Tensor.DEVICE_TYPE], self._words[abi.Tensor.DEVICE_ID]

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        versioned = max_version is not None and max_version[0] >= dlpack.VERSION[0]
        is_moved = dl_device is not None and tuple(dl_device) != self.__dlpack_device__()
        read_only = self._read_only
        # A legacy capsule cannot say that it is read-only.
        if copy or is_moved or (read_only and not versioned):
            if copy is False:
                raise ExportError(
                    f"exporting this tensor {'to another device' if is_moved else 'as writable'} needs a copy"
                )
            try:
                copied = self._copy(Device.of(dl_device or self.device))
            except SuppleError as error:
                raise ExportError(f"cannot export this tensor to the device {dl_device}: {error}") from None
            return copied._capsule(stream, versioned, dlpack.COPIED)
        return self._capsule(stream, versioned, dlpack.READ_ONLY * read_only)

    def _capsule(self, stream: object, versioned: bool, flags: int) -> object:
        if not self.device.is_cpu:
            driver = devices.open_device(*self.__dlpack_device__()).driver
            try:
                with driver.lock:
                    driver.hand_over(stream)
            except BufferError as error:
                raise ExportError(f"cannot export a tensor on {self.device}: {error}") from None
            if isinstance(allocation := root_owner(self), Allocation):
                allocation.is_exported = True
        return machine().make_capsule(self._header, self._owner, versioned, flags)

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, ((self if self.device.is_cpu else self._copy(CPU))._bits(), self.dtype, self.device)

    def __repr__(self) -> str:
        head, described = "supple.Tensor(", f"shape={self.shape}, dtype={self.dtype}, device={self.device})"
        if self.device.device_type != DeviceType.CPU or self.ndim > MAX_ARRAY_RANK:
            return head + described
        return f"{head}{np.array2string(self.numpy(), separator=', ', prefix=head)}, {described}"


def empty(shape: SupportsIndex | Iterable[SupportsIndex], dtype: object = "float32", device: object = "cpu") -> Tensor:
    """A new tensor, 64-byte aligned, whose elements are not set."""
    dtype, device = dtypes.canonical(dtype), Device.of(device)
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        raise SuppleTypeError(f"empty: a shape is a sequence of integers, got {shape!r}") from None
    if not all(0 <= size < 2**63 for size in sizes):
        raise SuppleValueError(f"empty: the shape {list(sizes)} has a size that is negative or past 64 bits")
    size = math.prod(sizes) * dtypes.itemsize(dtype)
    if not device.is_cpu:
        allocation = devices.open_device(device.device_type, device.device_id).pool.allocate(size)
        return Tensor._over(allocation, allocation.address, dtype, sizes, device, read_only=False)
    try:
        memory = np.empty(size + abi.ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise SuppleMemoryError(f"cannot allocate {size} bytes for a {dtype} tensor of shape {list(sizes)}") from None
    start = address_of(memory)
    return Tensor._over(memory, start + -start % abi.ALIGNMENT, dtype, sizes, device, read_only=False)


def _restore(bits: Array, dtype: str, device: Device) -> Tensor:
    tensor = empty(bits.shape, dtype, device if device.is_cpu else CPU)
    tensor._bits()[...] = bits
    return tensor.to(device)


def storage_dtype(dtype: str) -> np.dtype[Any]:
    """A dtype of the same size that can be had without importing `ml_dtypes`, which is slow."""
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


@dataclass
class _Memory:
    """The base of an array over memory that is not NumPy's."""

    owner: object
    __array_interface__: dict[str, object]


def view_memory(
    owner: object,
    data: int,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    read_only: bool,
) -> Array:
    """An array over the memory at `data`, which `owner` keeps alive. Strides are in bytes."""
    interface = {"version": 3, "data": (data, read_only), "typestr": dtype.str, "shape": shape, "strides": strides}
    try:
        return np.empty(shape, dtype) if 0 in shape else np.asarray(_Memory(owner, interface))
    except ValueError as error:
        raise SuppleValueError(f"NumPy cannot hold a tensor of shape {list(shape)}: {error}") from None


def root_owner(owner: object) -> object:
    """What really holds the memory that `owner` keeps alive. Aliases refer to it, so that they never form a chain."""
    while True:
        match owner:
            case Tensor():
                owner = owner._owner
            case _Memory():
                owner = owner.owner
            case np.ndarray(base=_Memory() | np.ndarray() as base):
                owner = base
            case _:
                return owner
