"""DLPack's structures, and the export of a tensor record as one, in the versioned or the legacy form."""

from __future__ import annotations

import ctypes

from supple.dtypes import BITS
from supple.native import python
from supple.native.abi import DTYPES, WORD, Tensor
from supple.native.builder import I32, I64, NULL, PTR, VOID, Value, constant
from supple.native.routines import Body, routine

VERSION = (1, 0)
READ_ONLY, COPIED = 1, 2
CAPSULE_NAMES = {True: "dltensor_versioned", False: "dltensor"}
"""By whether the capsule is versioned."""

_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}
DATA_TYPES = {dtype: _TYPE_CODES[dtype.rstrip("0123456789")] | BITS[dtype] << 8 | 1 << 16 for dtype in DTYPES}
"""Each dtype's DLDataType (code, bits and one lane) as an integer."""


class View(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Legacy(ctypes.Structure):
    """DLManagedTensor."""

    _fields_ = (("view", View), ("owner", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


class Versioned(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("owner", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("view", View),
    )


@routine(PTR, PTR, PTR, I64, I64, rare=True)
def manage(f: Body, tensor: Value, owner: Value, versioned: Value, flags: Value) -> None:
    """A managed tensor that takes over the reference to `owner`, or null with Python's error set.

    One block holds the structure, the sizes and the strides. In either form `owner` is also the block's last fixed
    word, so one deleter serves both.
    """
    ndim = f.word(tensor, Tensor.NDIM)
    managed = f.call("malloc", PTR, f.add(WORD * (_OWNER + 1), f.mul(ndim, 2 * WORD)))
    with f.if_(f.equal(managed, 0)):
        python.decrement(f, owner)
        f.ret(f.call("PyErr_NoMemory", PTR))
    f.set(managed, _OWNER, owner)
    with f.if_else(f.differ(versioned, 0)) as branches:
        for arm, form in ((branches.then, Versioned), (branches.otherwise, Legacy)):
            with arm as results:
                f.store(owner, f.gep(managed, form.owner.offset))
                f.store(_delete.address(f.module), f.gep(managed, form.deleter.offset))
                if form is Versioned:
                    f.set(managed, 0, VERSION[0] | VERSION[1] << 32)
                    f.store(flags, f.gep(managed, Versioned.flags.offset))
                results.append(f.gep(managed, form.view.offset))
    fill_view(f, branches.results[0], tensor, f.pointer(tensor, Tensor.DATA), f.field(managed, _OWNER + 1))
    f.ret(managed)


def fill_view(f: Body, view: Value, tensor: Value, data: Value, layout: Value) -> None:
    """Makes `view` describe a tensor like `tensor` at `data`. Its sizes and strides go to `layout`, two words an axis.

    As DLPack asks, the strides are never null, and the data is null if there are no elements.
    """
    ndim = f.word(tensor, Tensor.NDIM)
    strides = f.field(layout, ndim)
    with f.for_range(0, ndim, carried=[constant(I64, 1), data]) as loop:
        axis, (stride, start) = f.sub(f.sub(ndim, 1), loop.index), loop.carried
        size = f.word(tensor, f.add(axis, Tensor.SIZES))
        f.set(layout, axis, size)
        f.set(strides, axis, stride)
        loop.next = [f.mul(stride, f.intrinsic("smax", size, 1)), f.select(f.equal(size, 0), NULL, start)]
    data_types = f.module.table(I32, [constant(I32, DATA_TYPES[dtype]) for dtype in DTYPES])
    fields = {
        "data": loop.results[1],
        "device_type": f.cast("trunc", f.word(tensor, Tensor.DEVICE_TYPE), I32),
        "device_id": f.cast("trunc", f.word(tensor, Tensor.DEVICE_ID), I32),
        "ndim": f.cast("trunc", ndim, I32),
        "dtype": f.load(I32, f.gep(data_types, f.word(tensor, Tensor.DTYPE), I32)),
        "shape": layout,
        "strides": strides,
        "byte_offset": constant(I64, 0),
    }
    for name, value in fields.items():
        f.store(value, f.gep(view, getattr(View, name).offset))


_OWNER = ctypes.sizeof(Versioned) // WORD


@routine(VOID, PTR)
def _delete(f: Body, managed: Value) -> None:
    """A consumer may call this on any thread, and after Python has shut down."""
    with f.if_(python.is_running(f)):
        state = f.call("PyGILState_Ensure", I32)
        python.decrement(f, f.pointer(managed, _OWNER))
        f.call("PyGILState_Release", VOID, state)
    f.call("free", VOID, managed)


@routine(PTR, PTR, PTR, I64, I64, exported=True)
def make_capsule(f: Body, tensor: Value, owner: Value, versioned: Value, flags: Value) -> None:
    managed = f.require(manage(f, tensor, python.increment(f, owner), versioned, flags))
    name = f.select(f.differ(versioned, 0), *(f.module.string(CAPSULE_NAMES[form]) for form in (True, False)))
    capsule = f.call("PyCapsule_New", PTR, managed, name, _destroy_capsule.address(f.module))
    with f.if_(f.equal(capsule, NULL)):
        _delete(f, managed)
    f.ret(capsule)


@routine(VOID, PTR)
def _destroy_capsule(f: Body, capsule: Value) -> None:
    """A consumer renames the capsule when it takes over the tensor."""
    for name in map(f.module.string, CAPSULE_NAMES.values()):
        with f.if_(f.differ(f.call("PyCapsule_IsValid", I32, capsule, name), 0)):
            _delete(f, f.call("PyCapsule_GetPointer", PTR, capsule, name))
