"""Turns Python objects into records, without a copy and without running Python.

It knows exactly these types: dense NumPy, torch and Supple tensors, None, bool, int, float, str and tuple. For anything
else it gives null without an error, and the host first brings the object into one of those forms. Once the host has
done so, what is still unknown becomes an OBJECT.
"""

from __future__ import annotations

import ctypes
from enum import IntEnum

import numpy as np

from supple.dtypes import BITS
from supple.native import memory, python
from supple.native.abi import DTYPE_CODES, DTYPES, WORD, Context, DeviceType, Items, Storage, StorageKind, Tag, Tensor
from supple.native.builder import F64, I1, I8, I32, I64, NULL, PTR, VOID, Operand, Value, constant
from supple.native.context import make_record
from supple.native.dlpack import DATA_TYPES, View
from supple.native.python import OBJECT_WORDS, Kind, Known, known
from supple.native.routines import Body, routine
from supple.native.state import Call

MAX_NESTING = 200


class Use(IntEnum):
    READ = 0
    WRITE = 1
    ADAPTED = 2  # by the host, which has checked destinations too


class Array(IntEnum):
    """NumPy's PyArrayObject."""

    DATA = OBJECT_WORDS
    NDIM = OBJECT_WORDS + 1
    SIZES = OBJECT_WORDS + 2
    DTYPE = OBJECT_WORDS + 5
    FLAGS = OBJECT_WORDS + 6


ARRAY_DENSE, ARRAY_WRITABLE = 0x101, 0x400  # C_CONTIGUOUS and ALIGNED; WRITEABLE
_DTYPE_BYTE_ORDER, _DTYPE_NUMBER = WORD * OBJECT_WORDS + 10, WORD * OBJECT_WORDS + 12  # in PyArray_Descr
_BORROWED_WORDS = Storage.OWNER + 1


@routine(PTR, PTR, PTR, I64, I64)
def to_record(f: Body, context: Value, instance: Value, use: Value, depth: Value) -> None:
    type = python.type_of(f, instance)
    with f.if_else(f.equal(type, known(f, Known.ARRAY))) as branches:
        with branches.then as results:
            results.append(_from_numpy(f, context, instance, use))
        with branches.otherwise as results:
            results.append(_from_other(f, context, instance, use, depth))
    (record,) = branches.results
    is_refused = f.and_(f.equal(record, 0), f.equal(f.word(context, Context.ERROR_KIND), 0))
    f.ret_if(f.not_(f.and_(is_refused, f.equal(use, Use.ADAPTED))), record)
    f.ret(make_record(f, context, Tag.OBJECT, instance))


@routine(PTR, PTR, PTR, I64, I64, rare=True)
def _from_other(f: Body, context: Value, instance: Value, use: Value, depth: Value) -> None:
    def is_a(type: Known) -> Value:
        return f.equal(python.type_of(f, instance), known(f, type))

    with f.if_(python.is_torch_tensor(f, instance)):
        f.ret(_from_torch(f, context, instance))
    with f.if_(is_a(Known.TENSOR)):
        f.ret(_from_supple(f, context, instance, use))
    with f.if_(is_a(Known.INT)):
        overflow = f.variable(constant(I32, 0))
        value = f.call("PyLong_AsLongLongAndOverflow", I64, instance, overflow.address)
        f.ret_if(f.differ(overflow.get(), 0), NULL)
        f.ret(make_record(f, context, Tag.INT, value))
    with f.if_(is_a(Known.FLOAT)):
        f.ret(make_record(f, context, Tag.FLOAT, f.call("PyFloat_AsDouble", F64, instance)))
    with f.if_(is_a(Known.BOOL)):
        f.ret(make_record(f, context, Tag.BOOL, f.cast("zext", f.equal(instance, known(f, Known.TRUE)), I64)))
    with f.if_(is_a(Known.STR)):
        f.ret(make_record(f, context, Tag.OBJECT, instance))
    with f.if_(f.equal(instance, known(f, Known.NONE))):
        f.ret(make_record(f, context, Tag.NONE))
    f.ret_if(f.any(f.not_(is_a(Known.TUPLE)), f.equal(use, Use.WRITE), f.equal(depth, MAX_NESTING)), NULL)
    count = f.call("PyTuple_Size", I64, instance)
    record = f.require(memory.record(f, context, f.add(count, Items.ITEMS)))
    f.fill(record, {Items.TAG: Tag.TUPLE, Items.COUNT: count})
    with f.each(count) as index:
        item = to_record(f, context, f.call("PyTuple_GetItem", PTR, instance, index), use, f.add(depth, 1))
        f.set(record, f.add(index, Items.ITEMS), f.require(item))
    f.ret(record)


@routine(PTR, PTR, PTR, I64)
def _from_numpy(f: Body, context: Value, array: Value, use: Value) -> None:
    flags, dtype = f.load(I32, f.field(array, Array.FLAGS)), f.pointer(array, Array.DTYPE)
    number = f.cast("zext", f.load(I32, f.gep(dtype, _DTYPE_NUMBER)), I64)
    code = _look_up(f, {np.dtype(letter).num: np.dtype(letter).name for letter in "?bBhHiIlLqQefd"}, number)
    read_only = f.equal(f.and_(flags, ARRAY_WRITABLE), 0)
    refusals = (
        f.differ(f.and_(flags, ARRAY_DENSE), ARRAY_DENSE),
        f.equal(code, -1),
        f.equal(f.load(I8, f.gep(dtype, _DTYPE_BYTE_ORDER)), ord(">")),
        f.and_(read_only, f.equal(use, Use.WRITE)),
    )
    f.ret_if(f.any(*refusals), NULL)
    ndim = f.cast("sext", f.load(I32, f.field(array, Array.NDIM)), I64)
    tensor = _borrow(f, context, array, Kind.NUMPY, read_only, ndim, f.pointer(array, Array.SIZES))
    _describe(f, tensor, f.pointer(array, Array.DATA), code)
    f.ret(tensor)


@routine(PTR, PTR, PTR)
def _from_torch(f: Body, context: Value, instance: Value) -> None:
    # DLPack does not tell a lazily negated tensor from a plain one, and `is_neg()` costs as much as a whole call.
    keys = f.word(python.torch_implementation(f, instance), f.word(python.table(f), Known.TORCH_KEYS_WORD))
    f.ret_if(f.differ(f.and_(keys, f.not_(f.word(python.table(f), Known.TORCH_PLAIN_KEYS))), 0), NULL)
    level = f.call("PyDict_GetItem", PTR, known(f, Known.TORCH_FORWARD_AD), known(f, Known.TORCH_LEVEL_NAME))
    f.ret_if(f.differ(f.call("PyLong_AsLongLong", I64, level), -1), NULL)  # the host looks for a tangent
    view = f.alloca(I64, ctypes.sizeof(View) // WORD)
    with f.if_(f.differ(f.call(known(f, Known.TORCH_VIEW), I32, instance, view), 0), likely=False):
        f.call("PyErr_Clear", VOID)
        f.ret(NULL)
    data_type = f.cast("zext", f.load(I32, f.gep(view, View.dtype.offset)), I64)
    # With one lane, a type code below 8 and a multiple of 8 bits, `code + bits` tells the dtypes apart.
    dtypes = {(DATA_TYPES[dtype] & 0xFF) + BITS[dtype]: dtype for dtype in DTYPES}
    width = f.and_(f.binary("lshr", data_type, 8), 0xFF)
    code = _look_up(f, dtypes, f.add(f.and_(data_type, 0xFF), width))
    f.ret_if(f.or_(f.differ(f.and_(data_type, 0xFFFF_07F8), 1 << 16), f.equal(code, -1)), NULL)
    base = f.load(PTR, f.gep(view, View.data.offset))
    data = f.gep(base, f.load(I64, f.gep(view, View.byte_offset.offset)))
    is_unaligned = f.differ(f.and_(f.integer(data), f.sub(f.binary("lshr", width, 3), 1)), 0)
    f.ret_if(f.or_(f.equal(base, 0), is_unaligned), NULL)
    ndim = f.cast("sext", f.load(I32, f.gep(view, View.ndim.offset)), I64)
    sizes, strides = (f.load(PTR, f.gep(view, field.offset)) for field in (View.shape, View.strides))
    with f.for_range(0, f.select(f.equal(strides, 0), 0, ndim), carried=[constant(I64, 1)]) as loop:
        axis = f.sub(f.sub(ndim, 1), loop.index)
        size = f.word(sizes, axis)
        f.ret_if(f.and_(f.differ(size, 1), f.differ(f.word(strides, axis), loop.carried[0])), NULL)
        loop.next = [f.mul(loop.carried[0], size)]
    tensor = _borrow(f, context, instance, Kind.TORCH, constant(I1, 0), ndim, sizes)
    _describe(f, tensor, data, code)
    f.ret(tensor)


@routine(PTR, PTR, PTR, I64)
def _from_supple(f: Body, context: Value, instance: Value, use: Value) -> None:
    """The header is a record whose STORAGE word says whether the tensor is read-only."""
    attribute = f.call("PyObject_GetAttr", PTR, instance, known(f, Known.HEADER_NAME))
    with f.if_(f.equal(attribute, 0), likely=False):
        f.call("PyErr_Clear", VOID)
        f.ret(NULL)
    header = f.call("PyBytes_AsString", PTR, attribute)
    python.decrement(f, attribute)
    read_only = f.differ(f.word(header, Tensor.STORAGE), 0)
    f.ret_if(f.and_(read_only, f.equal(use, Use.WRITE)), NULL)
    ndim, sizes = f.word(header, Tensor.NDIM), f.field(header, Tensor.SIZES)
    tensor = _borrow(f, context, instance, Kind.SUPPLE, read_only, ndim, sizes)
    _describe(f, tensor, *(f.word(header, field) for field in range(Tensor.DATA, Tensor.STORAGE)))
    f.ret(tensor)


def _borrow(f: Body, context: Value, owner: Value, kind: Kind, read_only: Value, ndim: Value, sizes: Value) -> Value:
    """A tensor record with its sizes and its storage, which `owner` keeps alive."""
    with f.if_(f.equal(f.word(context, Call.KIND), Kind.UNDECIDED)):
        f.set(context, Call.KIND, kind)
    storage = f.require(memory.record(f, context, f.add(ndim, _BORROWED_WORDS + Tensor.SIZES)))
    f.set(storage, Storage.KIND, f.select(read_only, StorageKind.READ_ONLY, StorageKind.BORROWED))
    f.set(storage, Storage.OWNER, owner)
    tensor = f.field(storage, _BORROWED_WORDS)
    f.fill(tensor, {Tensor.TAG: Tag.TENSOR, Tensor.STORAGE: storage, Tensor.OFFSET: 0, Tensor.NDIM: ndim})
    with f.each(ndim) as axis:
        f.set(tensor, f.add(axis, Tensor.SIZES), f.word(sizes, axis))
    return tensor


def _describe(
    f: Body, tensor: Value, data: Value, code: Value, device_type: Operand = DeviceType.CPU, device_id: Operand = 0
) -> None:
    f.fill(
        tensor, {Tensor.DATA: data, Tensor.DTYPE: code, Tensor.DEVICE_TYPE: device_type, Tensor.DEVICE_ID: device_id}
    )
    f.set(f.pointer(tensor, Tensor.STORAGE), Storage.DATA, data)


def _look_up(f: Body, dtypes: dict[int, str], key: Value) -> Value:
    """The code of `dtypes[key]`, or -1."""
    beyond = max(dtypes) + 1
    codes = bytes(DTYPE_CODES[dtypes[index]] if index in dtypes else 0xFF for index in range(beyond + 1))
    return f.cast("sext", f.load(I8, f.gep(f.module.data(codes), f.intrinsic("umin", key, beyond))), I64)
