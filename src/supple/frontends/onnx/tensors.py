"""ONNX's element types and stored tensors. A stated shape is checked against the data before anything is made of it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from supple import dtypes
from supple.errors import UnsupportedError
from supple.frontends.onnx.coded import Coded, Nibbles, Text
from supple.frontends.onnx.files import ExternalData, MalformedError
from supple.ir.expr import Constant, Expr
from supple.ir.limits import RANK

_SPELLINGS = {"float32": "FLOAT", "float64": "DOUBLE"}
CODES: dict[str, int] = {
    dtype: TensorProto.DataType.Value(_SPELLINGS.get(dtype, dtype.upper())) for dtype in dtypes.BITS
}
_DTYPES = {code: dtype for dtype, code in CODES.items()}


def dtype_for(code: int) -> str:
    if code in _DTYPES:
        return _DTYPES[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise MalformedError(f"{code} is not an element type of ONNX")
    raise UnsupportedError(f"Supple does not support the element type {TensorProto.DataType.Name(code).lower()}")


def _bytes(tensor: TensorProto, external: ExternalData, bits: int) -> bytes:
    shape, count, damaged = list(tensor.dims), math.prod(tensor.dims), f"tensor {tensor.name!r} is damaged"
    nbytes = (count * bits + 7) // 8
    if tensor.data_location == TensorProto.EXTERNAL:
        raw = external.read(tensor, nbytes)
    elif tensor.HasField("raw_data"):
        raw = tensor.raw_data
    elif bits < 8:
        raw = np.array(tensor.int32_data).astype(np.uint8).tobytes()
    else:
        held = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
        if held != count:
            raise MalformedError(f"{damaged}: its shape {shape} takes {count:,} elements, but it holds {held:,}")
        raw = numpy_helper.to_array(tensor).tobytes()
    if len(raw) != nbytes:
        raise MalformedError(f"{damaged}: its shape {shape} takes {nbytes:,} bytes, but it holds {len(raw):,}")
    return raw


def unpacked(data: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """The fields of `bits` bits in the bytes along the last axis, the lowest first."""
    fields = data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8((1 << bits) - 1)
    return fields.reshape(*data.shape[:-1], data.shape[-1] * 8 // bits)


def constant(tensor: TensorProto, external: ExternalData) -> Constant | Coded:
    """A snapshot of a stored tensor."""
    shape = list(tensor.dims)
    if len(shape) > RANK or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 1 << 60:
        raise MalformedError(f"tensor {tensor.name!r} is damaged: its shape is {shape}")
    if tensor.data_type == TensorProto.STRING:
        return Text.of([text.decode(errors="replace") for text in tensor.string_data], shape)
    if tensor.data_type in (TensorProto.INT4, TensorProto.UINT4):
        codes = unpacked(np.frombuffer(_bytes(tensor, external, 4), np.uint8), 4)[: math.prod(shape)].reshape(shape)
        return Nibbles(
            Constant.snapshot(codes if tensor.data_type == TensorProto.UINT4 else (codes.view(np.int8) ^ 8) - 8)
        )
    dtype = dtype_for(tensor.data_type)
    raw = _bytes(tensor, external, 8 * dtypes.itemsize(dtype))
    if dtype == "bool":  # generated code relies on a bool being 0 or 1
        return Constant.snapshot(np.frombuffer(raw, np.uint8).reshape(shape), dtype)
    return Constant(np.frombuffer(raw, dtypes.to_numpy(dtype)).reshape(shape))


def stored(x: Expr, name: str) -> NDArray[Any]:
    """The elements of an operand that has to be a constant."""
    if not isinstance(x, Constant):
        raise UnsupportedError(f"{name} must be stored in the model, and not computed")
    return x.data
