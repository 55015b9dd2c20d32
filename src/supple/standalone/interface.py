"""The functions that a C program calls, on the same allocator and thread pool as Python's calls.

A session is only a buffer for its last error: weights are static data, and each call has a context of its own. The
inputs become records without a copy, and the program checks them. Each output is copied into one block from `malloc`,
behind its `DLManagedTensor`, so that it owes nothing to the session and its deleter is `free`.

The five functions use only the architecture's baseline, and call no other code until the CPU has passed its check.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence

import numpy as np

from supple import dtypes
from supple.native import context, memory
from supple.native.abi import (
    ALIGNMENT,
    DTYPE_CODES,
    DTYPES,
    WORD,
    Context,
    DeviceType,
    ErrorKind,
    Items,
    Storage,
    StorageKind,
    Tag,
    Tensor,
)
from supple.native.builder import I8, I32, I64, NULL, PTR, VOID, Module, Type, Value, constant, symbol
from supple.native.dlpack import DATA_TYPES, Legacy, View, fill_view
from supple.native.routines import Body, Global, routine
from supple.native.state import MAX_THREADS, Setting, set_error, settings
from supple.runtime.emit import function_symbol
from supple.standalone.cpu_check import baseline_attributes, emit_check
from supple.standalone.elf import PLACEHOLDER
from supple.standalone.messages import MESSAGE_BYTES, write_message
from supple.targets.cpu.machine import CPU

FUNCTIONS = ("create", "run", "last_error", "destroy", "set_threads")

_MAX_RANK = 64
_AFFINITY_WORDS = 64
_once = Global("supple_once", 1)
_cpu_problem = Global("supple_cpu_problem", 1)


def emit_interface(
    name: str, cpu: CPU, function: int, inputs: int, outputs: int, constants: Sequence[object]
) -> Module:
    """The functions `name_create` and so on, around the program's function number `function`."""
    module = Module(cpu.triple)

    def define(suffix: str, returns: Type, *parameters: Type) -> Body:
        return Body(module, f"{name}_{suffix}", returns, parameters, "", baseline_attributes(cpu))

    start = Body(module, "supple_check_and_start", VOID, (), "internal", baseline_attributes(cpu))
    problem = emit_check(start, cpu)
    start.set(_cpu_problem(start), 0, problem)
    with start.if_(start.equal(problem, 0)):
        _start(start)

    def start_once(f: Body) -> Value:
        """Gives why this CPU cannot run the model, or null."""
        f.call("pthread_once", I32, _once(f), start.address)
        return f.pointer(_cpu_problem(f), 0)

    f = define("create", PTR)
    f.ret_if(f.differ(start_once(f), 0), NULL)
    f.ret(f.call("calloc", PTR, 1, MESSAGE_BYTES))

    f = define("destroy", VOID, PTR)
    f.call("free", VOID, *f.parameters)

    f = define("last_error", PTR, PTR)
    (session,) = f.parameters
    f.ret_if(f.differ(session, 0), session)
    problem = start_once(f)
    f.ret(f.select(f.equal(problem, 0), module.string("the session is null"), problem))

    f = define("set_threads", VOID, I32)
    with f.if_(f.equal(start_once(f), 0)):
        _use_threads(f, f.cast("sext", f.parameters[0], I64))

    f = define("run", I32, PTR, PTR, I32, PTR, I32)
    with f.if_(f.equal(f.parameters[0], 0)):
        f.ret(f.cast("trunc", f.select(f.equal(start_once(f), 0), ErrorKind.VALUE, ErrorKind.UNSUPPORTED), I32))
    code = module.declare(function_symbol(function), PTR, [PTR, PTR])
    _emit_run(f, code, inputs, outputs, _constant_table(module, constants))
    return module


def _constant_table(module: Module, constants: Sequence[object]) -> Value:
    """The records of the constants, as static data over the weights, which `elf` puts in place."""

    def record(*words: int | Value) -> Value:
        return module.table(PTR, [word if isinstance(word, Value) else constant(PTR, word) for word in words])

    weights, records, offset = symbol("supple_weights"), [], 0
    for array in constants:
        if not isinstance(array, np.ndarray):
            records.append(record(Tag.OBJECT, 0))
            continue
        data = Value(PTR, f"getelementptr (i8, {weights}, i64 {offset})")
        storage, code = record(data, StorageKind.READ_ONLY, 0), DTYPE_CODES[dtypes.canonical(array.dtype)]
        records.append(record(Tag.TENSOR, data, code, DeviceType.CPU, 0, storage, 0, array.ndim, *array.shape))
        offset += array.nbytes + -array.nbytes % ALIGNMENT
    definition = f'[{offset} x i8] zeroinitializer, section "{PLACEHOLDER}", align {ALIGNMENT}'
    module.define("supple_weights", f"{weights.text} = internal externally_initialized global {definition}")
    return module.table(PTR, records)


@routine(VOID)
def _start(f: Body) -> None:
    context.initialize(f)
    f.call("pthread_atfork", I32, NULL, NULL, context.reset.address(f.module))
    _use_threads(f, 0)


@routine(VOID, I64)
def _use_threads(f: Body, wanted: Value) -> None:
    """Without a positive count: what the environment asks for, or else the CPUs that the process may run on."""
    count = f.variable(wanted)
    for variable in ("SUPPLE_NUM_THREADS", "OMP_NUM_THREADS"):
        text = f.call("getenv", PTR, f.module.string(variable))
        with f.if_(f.and_(f.compare("sle", count.get(), 0), f.differ(text, 0))):
            count.set(f.call("atol", I64, text))
    with f.if_(f.compare("sle", count.get(), 0)):
        mask = f.alloca(I64, _AFFINITY_WORDS)
        count.set(0)
        with f.if_(f.equal(f.call("sched_getaffinity", I32, constant(I32, 0), WORD * _AFFINITY_WORDS, mask), 0)):
            with f.each(_AFFINITY_WORDS) as index:
                count.set(f.add(count.get(), f.intrinsic("ctpop", f.word(mask, index))))
    f.set(settings(f), Setting.THREADS, f.intrinsic("smin", f.intrinsic("smax", count.get(), 1), MAX_THREADS))


@routine(VOID, PTR)
def _stay_attached(f: Body, call: Value) -> None:
    """There is no interpreter's lock to let go of."""


@routine(PTR, PTR, PTR, PTR, I64, I64)
def _refuse_callback(f: Body, call: Value, *_: Value) -> None:
    set_error(f, call, ErrorKind.UNSUPPORTED, "this call needs a function that only Python has")
    f.ret(NULL)


def _emit_run(f: Body, code: Value, input_count: int, output_count: int, constants: Value) -> None:
    session, inputs, given_inputs, outputs, given_outputs = f.parameters
    f.store(constant(I8, 0), session)
    call, done = context.open_context(f, constants, _refuse_callback, _stay_attached), f.new_block("done")

    def stop_if(condition: Value, explain: Callable[[], None] = lambda: None) -> None:
        with f.if_(condition):
            explain()
            f.branch(done)

    def check_count(what: str, array: Value, given: Value, expected: int) -> None:
        count = f.select(f.equal(array, 0), 0, f.cast("sext", given, I64))
        message = f"expected {expected} {what}{'s' * (expected != 1)}, got {{int}}"
        stop_if(f.differ(count, expected), lambda: set_error(f, call, ErrorKind.TYPE, message, count))

    check_count("output", outputs, given_outputs, output_count)
    with f.each(output_count) as index:
        f.set(outputs, index, 0)
    check_count("input", inputs, given_inputs, input_count)
    records = f.alloca(PTR, input_count)
    with f.each(input_count) as index:
        record = _take_input(f, call, f.gep(inputs, f.mul(index, ctypes.sizeof(View))), index)
        stop_if(f.equal(record, 0))
        f.set(records, index, record)
    result = f.call(code, PTR, call, records)
    stop_if(f.equal(result, 0))
    if output_count:
        with f.if_(f.equal(_give_outputs(f, call, result, outputs), 0)):
            with f.each(output_count) as index:
                f.call("free", VOID, f.pointer(outputs, index))
                f.set(outputs, index, 0)

    f.begin(done)
    kind = f.word(call, Context.ERROR_KIND)
    with f.if_(f.differ(kind, 0)):
        write_message(f, session, call)
    context.close_context(f, call)
    f.ret(f.cast("trunc", kind, I32))


def _itemsize(f: Body, code: Value) -> Value:
    return f.word(f.module.table(I64, [constant(I64, dtypes.itemsize(dtype)) for dtype in DTYPES]), code)


@routine(PTR, PTR, PTR, I64)
def _take_input(f: Body, call: Value, view: Value, position: Value) -> None:
    def field(name: str, type: Type) -> Value:
        value = f.load(type, f.gep(view, getattr(View, name).offset))
        return f.cast("sext", value, I64) if type == I32 else value

    def refuse_if(condition: Value, problem: str, kind: ErrorKind = ErrorKind.VALUE) -> None:
        with f.if_(condition):
            set_error(f, call, kind, f"input {{int}} {problem}", position)
            f.ret(NULL)

    code = constant(I64, -1)
    for dtype, data_type in DATA_TYPES.items():
        code = f.select(f.equal(field("dtype", I32), data_type), DTYPE_CODES[dtype], code)
    refuse_if(f.equal(code, -1), "has an unknown dtype", ErrorKind.TYPE)
    refuse_if(f.differ(field("device_type", I32), DeviceType.CPU), "is not on the CPU")
    ndim, sizes, strides = field("ndim", I32), field("shape", PTR), field("strides", PTR)
    refuse_if(
        f.or_(f.compare("ugt", ndim, _MAX_RANK), f.and_(f.differ(ndim, 0), f.equal(sizes, 0))), "has no valid shape"
    )
    storage = f.require(memory.record(f, call, f.add(ndim, Storage.OWNER + Tensor.SIZES)))
    tensor = f.field(storage, Storage.OWNER)
    count, is_strided = f.variable(1), f.variable(0)
    with f.each(ndim) as step:
        axis = f.sub(f.sub(ndim, 1), step)
        size = f.word(sizes, axis)
        most = f.binary("udiv", 1 << 56, f.intrinsic("umax", count.get(), 1))
        refuse_if(f.compare("ugt", size, most), "has a size that is negative or too large")
        with f.if_(f.and_(f.differ(strides, 0), f.differ(size, 1))):
            is_strided.set(f.select(f.equal(f.word(strides, axis), count.get()), is_strided.get(), 1))
        f.set(tensor, f.add(axis, Tensor.SIZES), size)
        count.set(f.mul(count.get(), size))
    data = f.gep(field("data", PTR), field("byte_offset", I64))
    with f.if_(f.differ(count.get(), 0)):
        refuse_if(f.equal(field("data", PTR), 0), "has no data")
        refuse_if(f.differ(is_strided.get(), 0), "is not dense and row-major")
        refuse_if(f.differ(f.and_(f.integer(data), f.sub(_itemsize(f, code), 1)), 0), "is not aligned to its elements")
    f.fill(storage, {Storage.DATA: data, Storage.KIND: StorageKind.BORROWED})
    f.fill(tensor, {Tensor.TAG: Tag.TENSOR, Tensor.DATA: data, Tensor.DTYPE: code, Tensor.NDIM: ndim})
    f.fill(tensor, {Tensor.DEVICE_TYPE: DeviceType.CPU, Tensor.DEVICE_ID: 0, Tensor.STORAGE: storage, Tensor.OFFSET: 0})
    f.ret(tensor)


@routine(PTR, PTR, PTR, PTR)
def _give_outputs(f: Body, call: Value, record: Value, outputs: Value) -> None:
    """Stores the tensors in `record`, depth first, and gives the place after the last, or null."""
    with f.if_(f.equal(f.word(record, 0), Tag.TUPLE)):
        place = f.variable(outputs)
        with f.each(f.word(record, Items.COUNT)) as index:
            place.set(f.require(_give_outputs(f, call, f.pointer(record, f.add(index, Items.ITEMS)), place.get())))
        f.ret(place.get())
    f.set(outputs, 0, f.require(_copy_output(f, call, record)))
    f.ret(f.field(outputs, 1))


@routine(PTR, PTR, PTR)
def _copy_output(f: Body, call: Value, tensor: Value) -> None:
    ndim, code = f.word(tensor, Tensor.NDIM), f.word(tensor, Tensor.DTYPE)
    with f.for_range(0, ndim, carried=[_itemsize(f, code)]) as loop:
        loop.next = [f.mul(loop.carried[0], f.word(tensor, f.add(loop.index, Tensor.SIZES)))]
    (nbytes,), layout_bytes = loop.results, f.mul(ndim, 2 * WORD)
    managed = f.call("malloc", PTR, f.add(f.add(nbytes, layout_bytes), ctypes.sizeof(Legacy) + ALIGNMENT))
    with f.if_(f.equal(managed, 0)):
        set_error(f, call, ErrorKind.MEMORY, "cannot allocate {bytes}", nbytes)
        f.ret(NULL)
    layout = f.gep(managed, ctypes.sizeof(Legacy))
    data = f.align(f.gep(layout, layout_bytes), ALIGNMENT)
    f.call("memcpy", PTR, data, f.pointer(tensor, Tensor.DATA), nbytes)
    fill_view(f, f.gep(managed, Legacy.view.offset), tensor, data, layout)
    f.store(NULL, f.gep(managed, Legacy.owner.offset))
    f.store(f.module.declare("free", VOID, [PTR]), f.gep(managed, Legacy.deleter.offset))
    f.ret(managed)
