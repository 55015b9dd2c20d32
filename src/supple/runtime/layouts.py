"""Reads where any array keeps its elements, and makes a dense tensor of them, by a copy only where one is needed."""

from __future__ import annotations

import ctypes
import functools
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from supple import dtypes
from supple.errors import SuppleTypeError, SuppleValueError, UnsupportedError
from supple.native import dlpack
from supple.native.abi import DeviceType
from supple.native.python import Kind
from supple.runtime import devices, torch_bridge
from supple.runtime.machine import capsule_pointer, python_api
from supple.runtime.tensor import CPU, Array, Device, Tensor, address_of, empty, storage_dtype, view_memory

_DTYPES_BY_DATA_TYPE = {data_type: dtype for dtype, data_type in dlpack.DATA_TYPES.items()}
_USED_NAMES = {versioned: f"used_{name}".encode() for versioned, name in dlpack.CAPSULE_NAMES.items()}
_CUDA_HOST = 3  # pinned memory, which is the CPU's
_is_capsule = python_api("PyCapsule_IsValid", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
_rename_capsule = python_api("PyCapsule_SetName", ctypes.c_int, ctypes.py_object, ctypes.c_char_p)
_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


@dataclass(frozen=True, slots=True)
class Layout:
    """An array's memory. `bits` has its strides, byte order and writability, and is read only on a CPU device."""

    bits: Array
    dtype: str
    kind: Kind
    device: Device = CPU
    negated: bool = False

    @property
    def is_dense(self) -> bool:
        flags = self.bits.flags
        is_aligned = flags.aligned or not self.device.is_cpu  # a GPU's kernels take any address
        return flags.c_contiguous and is_aligned and self.bits.dtype.isnative and not self.negated

    def dense(self) -> Tensor:
        """The memory itself if kernels can use it, else a copy."""
        if self.is_dense:
            read_only = not self.bits.flags.writeable
            # NumPy puts an empty array wherever it likes, which is no address of a GPU's.
            data = address_of(self.bits) if self.bits.size or self.device.is_cpu else 0
            return Tensor._over(self.bits, data, self.dtype, self.bits.shape, self.device, read_only)
        copy = empty(self.bits.shape, self.dtype, self.device)
        self.read(copy._bits())
        return copy

    def read(self, values: Array) -> None:
        self._assign(values, self.bits)

    def write(self, values: Array) -> None:
        self._assign(self.bits, values)

    def _assign(self, destination: Array, source: Array) -> None:
        if not self.negated:
            destination[...] = source
        elif self.dtype == "bfloat16":
            np.bitwise_xor(source, 0x8000, out=destination)
        else:
            np.negative(source, out=destination)


def layout_of(value: Any) -> Layout | None:
    """None for what is not an array, has a dtype that Supple lacks, or has no memory of its own."""
    if isinstance(value, np.ndarray | np.generic):
        return _of_numpy(np.asarray(value), Kind.NUMPY)
    if isinstance(value, Tensor):
        return Layout(value._bits(), value.dtype, Kind.SUPPLE, value.device)
    if torch_bridge.is_torch_tensor(value):
        return _of_torch(value)
    if hasattr(type(value), "__dlpack__"):
        return _of_producer(value)
    return _of_buffer(value) or _of_capsule(value)


def from_dlpack(array: object) -> Tensor:
    """A tensor over the memory of any array or DLPack capsule. It is a copy if the array is not dense."""
    if isinstance(array, Tensor):
        return array
    layout = layout_of(array)
    if layout is None:
        raise SuppleTypeError(f"from_dlpack: expected an array of one of Supple's dtypes, got {describe_object(array)}")
    return layout.dense()


def describe_object(value: object) -> str:
    name = type(value).__name__
    if isinstance(value, int):
        is_short = value.bit_length() <= 128
        return f"the {name} {value}" if is_short else f"an int of {value.bit_length()} bits"
    if isinstance(value, str):
        return f"the str {value[:40]!r}"
    traits = [str(getattr(value, trait)) for trait in ("dtype", "device", "layout") if hasattr(value, trait)]
    return f"a value of type {name}" + (f" ({', '.join(traits)})" if traits else "")


def _of_numpy(array: Array, kind: Kind) -> Layout | None:
    dtype = _dtype_name(array.dtype)
    if dtype == "bfloat16":
        array = array.view(storage_dtype(dtype).newbyteorder(array.dtype.byteorder))
    return Layout(array, dtype, kind) if dtype in dtypes.BITS else None


@functools.lru_cache(maxsize=64)
def _dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy takes microseconds to work it out."""
    return dtypes.name_of(dtype)


def _of_buffer(value: Any) -> Layout | None:
    try:
        return _of_numpy(np.asarray(memoryview(value)), Kind.SUPPLE)
    except (TypeError, ValueError, BufferError, NotImplementedError):
        return None


def _of_torch(tensor: Any) -> Layout | None:
    torch = sys.modules["torch"]
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in dtypes.BITS or tensor.layout != torch.strided or tensor.is_nested:
        return None
    try:
        storage = tensor.untyped_storage()
        device = CPU if tensor.is_cpu else Device.of(tensor.device)
        if storage.device.type == "meta" or (tensor.numel() and not storage.data_ptr()):
            return None
    except (RuntimeError, SuppleValueError):  # a wrapper without storage, or a device without a name here
        return None
    if torch_bridge.has_tangent(tensor):
        raise UnsupportedError("its forward-mode tangent would be lost; use torch.compile, or detach the tensor")
    torch_bridge.connect()
    # Only torch can gather elements on a GPU. Its copy is read-only, so that it is not taken for a destination.
    is_copied = not device.is_cpu and (tensor.is_neg() or not tensor.is_contiguous())
    if is_copied:
        tensor = tensor.detach().resolve_neg().contiguous()
        storage = tensor.untyped_storage()
    strides = tuple(stride * dtypes.itemsize(dtype) for stride in tensor.stride())
    bits = view_memory(storage, tensor.data_ptr(), storage_dtype(dtype), tuple(tensor.shape), strides, is_copied)
    return Layout(bits, dtype, Kind.TORCH, device, tensor.is_neg())


def _of_producer(producer: Any) -> Layout | None:
    try:
        stream = _stream_for(producer)
        try:
            capsule = producer.__dlpack__(max_version=dlpack.VERSION, **stream)
        except TypeError:  # from before DLPack had versions
            capsule = producer.__dlpack__(**stream)
    except (BufferError, RuntimeError) as error:
        if layout := _of_buffer(producer):
            return layout
        raise SuppleValueError(f"{describe_object(producer)} cannot be exported: {error}") from error
    # A legacy capsule cannot say that its memory is read-only, as JAX's is. The buffer protocol can.
    buffer = _of_buffer(producer) if _is_capsule(capsule, dlpack.CAPSULE_NAMES[False].encode()) else None
    is_jax = type(producer).__module__.partition(".")[0] in ("jax", "jaxlib")
    return _of_capsule(capsule, is_jax or (buffer is not None and not buffer.bits.flags.writeable))


def _stream_for(producer: Any) -> dict[str, int | None]:
    """The keyword that has a producer make its tensor ready on the stream that Supple will use."""
    device_type, device_id = getattr(producer, "__dlpack_device__", lambda: (DeviceType.CPU, 0))()
    return {"stream": devices.current_cuda_stream(device_id)} if device_type == DeviceType.CUDA else {}


@dataclass
class _Imported:
    """A managed tensor that Supple has taken over."""

    address: int
    deleter: Any

    def __del__(self) -> None:
        if self.deleter:
            self.deleter(self.address)


def _of_capsule(capsule: object, read_only: bool = False) -> Layout | None:
    names = {form: name.encode() for form, name in dlpack.CAPSULE_NAMES.items()}
    versioned = next((form for form, name in names.items() if _is_capsule(capsule, name)), None)
    if versioned is None:
        return None
    address = capsule_pointer(capsule, names[versioned])
    managed = (dlpack.Versioned if versioned else dlpack.Legacy).from_address(address)
    if versioned and managed.major != dlpack.VERSION[0]:
        raise SuppleValueError(f"DLPack {managed.major}.{managed.minor} is not supported, only {dlpack.VERSION[0]}.x")
    view = managed.view
    dtype, shape = _DTYPES_BY_DATA_TYPE.get(view.dtype), tuple(view.shape[: view.ndim])
    if dtype is None or not (view.data or 0 in shape):
        return None
    _rename_capsule(capsule, _USED_NAMES[versioned])
    owner = _Imported(address, _Deleter(managed.deleter or 0))
    strides = tuple(stride * dtypes.itemsize(dtype) for stride in view.strides[: view.ndim]) if view.strides else None
    read_only = read_only or bool(versioned and managed.flags & dlpack.READ_ONLY)
    bits = view_memory(owner, view.data + view.byte_offset, storage_dtype(dtype), shape, strides, read_only)
    device = CPU if view.device_type == _CUDA_HOST else Device(view.device_type, view.device_id)
    if not device.is_cpu and not bits.flags.c_contiguous:
        raise SuppleValueError(f"a tensor on {device} must be dense and row-major; pass a contiguous copy")
    return Layout(bits, dtype, Kind.SUPPLE, device)
