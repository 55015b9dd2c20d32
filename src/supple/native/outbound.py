"""Turns records into Python objects. Each routine gives a new reference, or null with Python's or the call's error set.

A tensor in the call's own storage becomes a NumPy array or a torch tensor directly, over a capsule that holds a
reference to the storage. The host makes the rest: `supple.Tensor`s, aliases of arguments, and closures.
"""

from __future__ import annotations

from supple.dtypes import itemsize
from supple.native import dlpack, memory, python
from supple.native.abi import DTYPES, WORD, Closure, DeviceType, Items, Scalar, Storage, StorageKind, Tag, Tensor
from supple.native.builder import F64, I8, I32, I64, NULL, PTR, VOID, Value, constant
from supple.native.inbound import ARRAY_DENSE, ARRAY_WRITABLE
from supple.native.python import Kind, Known, known
from supple.native.routines import Body, routine
from supple.native.state import Call

MAX_ARRAY_RANK = 64


@routine(PTR, PTR, PTR, I64, rare=True)
def to_object(f: Body, context: Value, record: Value, kind: Value) -> None:
    tag = f.word(record, Scalar.TAG)
    with f.if_(f.equal(tag, Tag.TENSOR)):
        f.ret(_to_tensor(f, context, record, kind))
    with f.if_(f.equal(tag, Tag.NONE)):
        f.ret(python.increment(f, known(f, Known.NONE)))
    with f.if_(f.equal(tag, Tag.TUPLE)):
        f.ret(to_tuple(f, context, f.field(record, Items.ITEMS), f.word(record, Items.COUNT), kind))
    with f.if_(f.equal(tag, Tag.SHAPE)):
        count = f.word(record, Items.COUNT)
        shape = f.require(f.call("PyTuple_New", PTR, count))
        with f.each(count) as index:
            _set_item(f, shape, index, python.integer(f, f.word(record, f.add(index, Items.ITEMS))))
        f.ret(shape)
    with f.if_(f.equal(tag, Tag.CLOSURE)):
        make = f.require(
            f.call("PyObject_GetAttrString", PTR, f.pointer(context, Call.CALLEE), f.module.string("closure"))
        )
        captured = to_tuple(f, context, f.field(record, Closure.CAPTURED), f.word(record, Closure.COUNT), Kind.SUPPLE)
        closure = python.call(f, make, python.integer(f, f.word(record, Closure.FUNCTION)), captured)
        python.decrement(f, make)
        f.ret(closure)
    value = f.word(record, Scalar.VALUE)
    with f.if_(f.equal(tag, Tag.INT)):
        f.ret(python.integer(f, value))
    with f.if_(f.equal(tag, Tag.BOOL)):
        f.ret(f.call("PyBool_FromLong", PTR, value))
    with f.if_(f.equal(tag, Tag.FLOAT)):
        f.ret(f.call("PyFloat_FromDouble", PTR, f.cast("bitcast", value, F64)))
    f.ret(python.increment(f, f.cast("inttoptr", value, PTR)))


@routine(PTR, PTR, PTR, I64, I64, rare=True)
def to_tuple(f: Body, context: Value, records: Value, count: Value, kind: Value) -> None:
    items = f.require(f.call("PyTuple_New", PTR, count))
    with f.each(count) as index:
        # A recursive program can nest records deeper than the stack would hold.
        with f.if_(f.differ(f.call("Py_EnterRecursiveCall", I32, f.module.string(" in a nested result")), 0)):
            python.decrement(f, items)
            f.ret(NULL)
        item = to_object(f, context, f.pointer(records, index), kind)
        f.call("Py_LeaveRecursiveCall", VOID)
        _set_item(f, items, index, item)
    f.ret(items)


def _set_item(f: Body, items: Value, index: Value, item: Value) -> None:
    with f.if_(f.equal(item, 0)):
        python.decrement(f, items)
        f.ret(NULL)
    f.call("PyTuple_SetItem", I32, items, index, item)


@routine(PTR, PTR, PTR, I64)
def _to_tensor(f: Body, context: Value, given: Value, kind: Value) -> None:
    chosen = f.variable(given)
    with f.if_(_must_copy(f, given, kind)):
        chosen.set(f.require(_copy(f, context, given)))
    tensor = chosen.get()
    storage, ndim = f.pointer(tensor, Tensor.STORAGE), f.word(tensor, Tensor.NDIM)
    with f.if_(f.compare("uge", f.word(storage, Storage.KIND), StorageKind.BORROWED)):
        f.ret(_export(f, tensor, python.increment(f, f.pointer(storage, Storage.OWNER)), kind))
    owner = f.require(f.call("PyCapsule_New", PTR, storage, NULL, _destroy_owner.address(f.module)))
    f.atomic("add", f.field(storage, Storage.REFERENCES), 1)
    is_plain = f.all(
        f.equal(f.word(tensor, Tensor.DEVICE_TYPE), DeviceType.CPU),
        f.equal(f.word(tensor, Tensor.DEVICE_ID), 0),
        f.compare("ule", ndim, MAX_ARRAY_RANK),
    )
    dtype = f.pointer(python.table(f), f.add(f.word(tensor, Tensor.DTYPE), Known.ARRAY_DTYPES))
    with f.if_(f.all(is_plain, f.equal(kind, Kind.NUMPY), f.differ(dtype, 0))):
        header = (known(f, Known.ARRAY), python.increment(f, dtype), f.cast("trunc", ndim, I32))
        layout = (f.field(tensor, Tensor.SIZES), NULL, f.pointer(tensor, Tensor.DATA))
        array = f.call(
            known(f, Known.NEW_ARRAY), PTR, *header, *layout, constant(I32, ARRAY_DENSE | ARRAY_WRITABLE), NULL
        )
        with f.if_(f.equal(array, 0)):
            python.decrement(f, owner)
            f.ret(NULL)
        f.call(known(f, Known.SET_ARRAY_BASE), I32, array, owner)
        f.ret(array)
    with f.if_(f.all(is_plain, f.equal(kind, Kind.TORCH), f.differ(known(f, Known.TORCH_WRAP), 0))):
        wrapped = f.variable(NULL)
        f.call(known(f, Known.TORCH_WRAP), I32, f.require(dlpack.manage(f, tensor, owner, 1, 0)), wrapped.address)
        _make_resizable(f, f.require(wrapped.get()))
        f.ret(wrapped.get())
    f.ret(_export(f, tensor, owner, kind))


def _make_resizable(f: Body, torch_tensor: Value) -> None:
    """Storage that came through DLPack cannot grow. Given an allocator, it moves to torch's memory when it has to."""
    table = python.table(f)
    storage = f.pointer(python.torch_implementation(f, torch_tensor), f.word(table, Known.TORCH_STORAGE_WORD))
    f.set(storage, f.word(table, Known.TORCH_ALLOCATOR_WORD), known(f, Known.TORCH_ALLOCATOR))
    f.store(constant(I8, 1), f.gep(storage, f.word(table, Known.TORCH_RESIZABLE_OFFSET)))


def _must_copy(f: Body, tensor: Value, kind: Value) -> Value:
    """The caller owns its results, so they are never in an arena that is reused, nor in memory that is read-only."""
    storage = f.pointer(tensor, Tensor.STORAGE)
    with f.if_else(f.equal(storage, 0)) as branches:
        with branches.then as results:
            results.append(f.equal(storage, 0))
        with branches.otherwise as results:
            held = f.word(storage, Storage.KIND)
            is_shared = f.or_(f.equal(held, StorageKind.WORKSPACE), f.equal(held, StorageKind.READ_ONLY))
            on_host = f.equal(f.word(tensor, Tensor.DEVICE_TYPE), DeviceType.CPU)  # the host copies on a GPU
            results.append(f.all(is_shared, on_host, f.differ(kind, Kind.LENT)))
    return branches.results[0]


@routine(PTR, PTR, PTR, rare=True)
def _copy(f: Body, context: Value, tensor: Value) -> None:
    ndim = f.word(tensor, Tensor.NDIM)
    item_sizes = f.module.data(bytes(map(itemsize, DTYPES)))
    item_size = f.cast("zext", f.load(I8, f.gep(item_sizes, f.word(tensor, Tensor.DTYPE))), I64)
    with f.for_range(0, ndim, carried=[item_size]) as loop:
        loop.next = [f.mul(loop.carried[0], f.word(tensor, f.add(loop.index, Tensor.SIZES)))]
    storage = f.require(memory.allocate(f, context, loop.results[0], StorageKind.RESULT))
    data, words = f.pointer(storage, Storage.DATA), f.add(ndim, Tensor.SIZES)
    f.call("memcpy", PTR, data, f.pointer(tensor, Tensor.DATA), loop.results[0])
    copy = f.require(memory.record(f, context, words))
    f.call("memcpy", PTR, copy, tensor, f.mul(words, WORD))
    f.fill(copy, {Tensor.DATA: data, Tensor.STORAGE: storage})
    f.ret(copy)


@routine(PTR, PTR, PTR, I64, rare=True)
def _export(f: Body, tensor: Value, owner: Value, kind: Value) -> None:
    """Has the host make the tensor, from a header as `inbound` reads it. Gives up the reference to `owner`."""
    size = f.mul(f.add(f.word(tensor, Tensor.NDIM), Tensor.SIZES), WORD)
    header = f.call("PyBytes_FromStringAndSize", PTR, tensor, size)
    with f.if_(f.differ(header, 0)):
        read_only = f.equal(f.word(f.pointer(tensor, Tensor.STORAGE), Storage.KIND), StorageKind.READ_ONLY)
        f.set(f.call("PyBytes_AsString", PTR, header), Tensor.STORAGE, f.cast("zext", read_only, I64))
    f.ret(python.call(f, known(f, Known.EXPORT_TENSOR), header, owner, python.integer(f, kind)))


@routine(VOID, PTR)
def _destroy_owner(f: Body, capsule: Value) -> None:
    memory.drop(f, f.call("PyCapsule_GetPointer", PTR, capsule, NULL))
