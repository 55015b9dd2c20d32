"""Views, shapes as values, and the forms that allocation takes on its way through the pipeline."""

from __future__ import annotations

from dataclasses import replace

from supple import arith, dtypes
from supple.errors import SuppleTypeError, SuppleValueError
from supple.ir.device import VDevice
from supple.ir.expr import Call, DTypeValue, Expr, NoneValue
from supple.ir.types import ObjectType, PrimType, ShapeType, TensorType, TupleType, Type
from supple.ops.calls import call_builtin
from supple.ops.define import builtin, gradient_of


def tensor_type(name: str, value: Expr) -> TensorType:
    if not isinstance(value.type, TensorType):
        raise SuppleTypeError(f"{name} must be a tensor, not {value.type}")
    return value.type


def _shape_type(name: str, value: Expr) -> ShapeType:
    if not isinstance(value.type, ShapeType):
        raise SuppleTypeError(f"{name} must be a shape, not {value.type}")
    if any(arith.prove_lt(size, 0) for size in value.type.shape or ()):
        raise SuppleValueError(f"a size is negative: {value.type}")
    return value.type


def _byte_offset(name: str, value: Expr | None) -> arith.Dim | None:
    """The offset, if it is known."""
    if value is None or isinstance(value, NoneValue):
        return 0
    if not isinstance(value.type, PrimType) or not dtypes.is_integer(value.type.dtype):
        raise SuppleTypeError(f"{name} must be an integer, not {value.type}")
    if value.type.value is not None and arith.prove_lt(value.type.value, 0):
        raise SuppleValueError(f"{name} is negative: {value.type.value}")
    return value.type.value


def _placement(vdevice: VDevice | None) -> VDevice | None:
    if vdevice is not None and not isinstance(vdevice, VDevice):
        raise SuppleTypeError(f"vdevice must be a VDevice, not {vdevice!r}")
    return vdevice


def _lower_view(call: Call) -> Expr:
    data, shape, offset = call.args
    dtype = call.attrs["dtype"]
    return call_builtin("view", call, data, shape, dtype and DTypeValue(dtypes.canonical(dtype)), offset)


@builtin("memory.view", lower=_lower_view)
def view(
    data: Expr, shape: Expr | None = None, dtype: str | None = None, relative_byte_offset: Expr | None = None
) -> Type:
    """Bytes of `data` as another tensor, without a copy. What is left out stays as `data` has it."""
    source = tensor_type("data", data)
    sizes = source if shape is None or isinstance(shape, NoneValue) else _shape_type("shape", shape)
    result = TensorType(
        sizes.shape, source.dtype if dtype is None else dtypes.canonical(dtype), source.vdevice, sizes.ndim
    )
    offset = _byte_offset("relative_byte_offset", relative_byte_offset) or 0
    # Where the dtype is unknown, the widest leaves the most room.
    held, needed = (replace(x, dtype=x.dtype or "float64").nbytes for x in (source, result))
    if held is not None and arith.prove_lt(held, offset + (needed or 0)):
        room = f", which has {held} bytes" if source.dtype else ""
        raise SuppleValueError(f"{result} at byte offset {offset} does not fit in {source}{room}")
    return result


@builtin("memory.ensure_zero_offset", lower=lambda call: call_builtin("ensure_zero_offset", call, *call.args))
def ensure_zero_offset(data: Expr) -> Type:
    """`data` at offset zero: the same memory if the offset is a multiple of 64, and otherwise a copy."""
    return tensor_type("data", data)


gradient_of(ensure_zero_offset)(lambda gradient, result, data: [gradient])


@builtin("shape_of", lower=lambda call: call_builtin("shape_of", call, *call.args))
def shape_of(expr: Expr) -> Type:
    source = tensor_type("expr", expr)
    return ShapeType(source.shape, source.ndim)


@builtin("tensor_to_shape", lower=lambda call: call_builtin("tensor_to_shape", call, *call.args))
def tensor_to_shape(expr: Expr) -> Type:
    """The shape that a vector of integers holds. `R.match_cast` names its sizes."""
    match source := tensor_type("expr", expr):
        case TensorType((int(length),), str(dtype)) if dtypes.is_integer(dtype):
            return ShapeType(ndim=length)
    raise SuppleTypeError(f"takes a vector of integers of a fixed length, not {source}")


@builtin("shape_to_tensor", lower=lambda call: call_builtin("shape_to_tensor", call, *call.args))
def shape_to_tensor(expr: Expr) -> Type:
    """The sizes of a shape as a vector."""
    ndim = _shape_type("expr", expr).ndim
    if ndim is None:
        raise SuppleTypeError("takes a shape of known rank")
    return TensorType((ndim,), "int64")


@builtin("builtin.alloc_tensor")
def unplanned_tensor(
    shape: Expr,
    dtype: str,
    runtime_device_index: int = 0,
    storage_scope: str = "global",
    vdevice: VDevice | None = None,
) -> Type:
    """A tensor of unspecified content, whose place `plan_memory` chooses."""
    sizes = _shape_type("shape", shape).shape
    if sizes is None:
        raise SuppleTypeError("the sizes must be known; name them with R.match_cast")
    return TensorType(sizes, dtypes.canonical(dtype), _placement(vdevice))


@builtin("memory.alloc_storage")
def alloc_storage(
    size: Expr,
    virtual_device_index: int = 0,
    storage_scope: str = "global",
    dtype: str = "uint8",
    vdevice: VDevice | None = None,
    arena: bool = False,
) -> Type:
    """As many bytes as the product of `size`, whatever the `dtype`. An `arena` is reused by later calls."""
    if _shape_type("size", size).shape is None:
        raise SuppleTypeError("the size must be known; name it with R.match_cast")
    _placement(vdevice)
    return ObjectType()


@builtin("memory.alloc_tensor")
def alloc_tensor(storage: Expr, offset: Expr, shape: Expr, dtype: str, vdevice: VDevice | None = None) -> Type:
    """A tensor of unspecified content, `offset` bytes into `storage`."""
    if not isinstance(storage.type, ObjectType):
        raise SuppleTypeError(f"storage must come from R.memory.alloc_storage, but is a {storage.type}")
    _byte_offset("offset", offset)
    sizes = _shape_type("shape", shape)
    return TensorType(sizes.shape, dtypes.canonical(dtype), _placement(vdevice), sizes.ndim)


@builtin("memory.kill_storage", keep=True)
def kill_storage(storage: Expr) -> Type:
    """Frees storage, or the storage that a tensor has to itself."""
    return TupleType()


@builtin("memory.kill_tensor", keep=True)
def kill_tensor(tensor: Expr) -> Type:
    """Marks the end of a tensor's life. Its storage stays."""
    return TupleType()
