"""The way from Python into a program, and back out of it into registered functions.

`enter` is a METH_FASTCALL function whose `self` describes one function of one executable. If it can turn every argument
into a record, no Python runs until the result is there. Otherwise it hands the whole call to a fallback in Python,
which adapts the arguments and comes back through `enter_adapted`.

A call holds the GIL until it has done enough work to be worth releasing it, and takes it again for each callback.
On the main thread it also takes it ten times a second to run signal handlers, since Python's API cannot say without the
GIL whether a signal has come.
"""

from __future__ import annotations

from enum import IntEnum

from supple.native import memory, python
from supple.native.abi import Context, ErrorKind
from supple.native.builder import I32, I64, NULL, PTR, VOID, Value, constant
from supple.native.context import close_context, open_context
from supple.native.inbound import Use, to_record
from supple.native.outbound import to_object, to_tuple
from supple.native.python import Kind, Known, known
from supple.native.routines import Body, routine
from supple.native.state import Call, has_failed
from supple.native.systems import system
from supple.native.waiting import MILLISECOND, now

_CALLS_BETWEEN_AGINGS = 32
_SIGNAL_PERIOD = 100 * MILLISECOND  # a busy thread keeps the GIL for 5 ms after it is asked for
_REFUSED = 1  # no object is at this address


class Self(IntEnum):
    """The items of the tuple that an entry has as `self`."""

    DESCRIPTOR = 0  # bytes
    CALLEE = 1  # keeps the code and constants alive, and has the method `closure(function, captured)`
    INTERPRET = 2  # (context address, arguments address) -> record address, for a function without code
    FINISH = 3  # (result) -> result, or None
    FALLBACK = 4  # takes the arguments of the call


class Descriptor(IntEnum):
    CODE = 0
    CONSTANTS = 1
    COUNT = 2  # of parameters
    USES = 3  # a `Use` for each


@routine(PTR, PTR, PTR, I64, PTR, exported=True)
def enter(f: Body, self: Value, arguments: Value, count: Value, keywords: Value) -> None:
    descriptor = _descriptor(f, self)
    with f.if_(f.and_(f.equal(keywords, 0), f.equal(count, f.word(descriptor, Descriptor.COUNT))), likely=True):
        result = _run(f, self, descriptor, arguments, count, Kind.UNDECIDED)
        f.ret_if(f.differ(result, _REFUSED), result)
    f.ret(f.call("PyObject_Vectorcall", PTR, _item(f, self, Self.FALLBACK), arguments, count, keywords))


@routine(PTR, PTR, PTR, I64, PTR, exported=True)
def enter_adapted(f: Body, self: Value, arguments: Value, count: Value, keywords: Value) -> None:
    """Takes the `Kind` of the results, and then one object for each parameter."""
    kind = f.call("PyLong_AsLongLong", I64, f.pointer(arguments, 0))
    f.ret(_run(f, self, _descriptor(f, self), f.field(arguments, 1), f.sub(count, 1), kind))


def _item(f: Body, self: Value, item: Self) -> Value:
    return f.pointer(self, tuple.__basicsize__ // 8 + item)


def _descriptor(f: Body, self: Value) -> Value:
    return f.gep(_item(f, self, Self.DESCRIPTOR), bytes.__basicsize__ - 1)


@routine(PTR, PTR, PTR, PTR, I64, I64, rare=True)
def _run(f: Body, self: Value, descriptor: Value, arguments: Value, count: Value, kind: Value) -> None:
    """Gives the result, or null for an exception, or `_REFUSED` if an argument has yet to be adapted."""
    context = open_context(f, f.pointer(descriptor, Descriptor.CONSTANTS), callback, _attend)
    f.fill(context, {Call.THREAD_STATE: 0, Call.HELD: 0, Call.KIND: kind, Call.CALLEE: _item(f, self, Self.CALLEE)})
    f.set(context, Call.SIGNAL_TIME, 0)
    result = _convert_and_run(f, context, self, descriptor, arguments, count)
    with f.if_(f.equal(result, 0), likely=False):
        _raise_error(f, context)
    close_context(f, context)
    with f.if_(f.differ(f.pointer(context, Call.HELD), 0)):
        python.decrement(f, f.pointer(context, Call.HELD))
    calls = f.add(f.word(python.table(f), Known.CALLS), 1)
    f.set(python.table(f), Known.CALLS, calls)
    with f.if_(f.equal(f.and_(calls, _CALLS_BETWEEN_AGINGS - 1), 0), likely=False):
        memory.age_arenas(f, _CALLS_BETWEEN_AGINGS)
    finish = _item(f, self, Self.FINISH)
    f.ret_if(f.any(f.equal(finish, known(f, Known.NONE)), f.equal(result, _REFUSED)), result)
    f.ret(python.call(f, finish, result))


@routine(PTR, PTR, PTR, PTR, PTR, I64)
def _convert_and_run(f: Body, context: Value, self: Value, descriptor: Value, arguments: Value, count: Value) -> None:
    is_adapted = f.differ(f.word(context, Call.KIND), Kind.UNDECIDED)
    records = f.require(memory.record(f, context, count))

    def use(index: Value) -> Value:
        return f.select(is_adapted, Use.ADAPTED, f.word(descriptor, f.add(index, Descriptor.USES)))

    with f.each(count) as index:
        record = to_record(f, context, f.pointer(arguments, index), use(index), 0)
        with f.if_(f.equal(record, 0), likely=False):
            f.ret(f.select(f.equal(f.word(context, Context.ERROR_KIND), 0), constant(PTR, _REFUSED), NULL))
        f.set(records, index, record)
    kind = f.intrinsic("umax", f.word(context, Call.KIND), Kind.SUPPLE)
    # Before the run, since one that fails may have written too.
    with f.each(count) as index:
        argument = f.pointer(arguments, index)
        with f.if_(f.and_(f.equal(use(index), Use.WRITE), python.is_torch_tensor(f, argument))):
            _increment_version(f, argument)
    code = f.pointer(descriptor, Descriptor.CODE)
    with f.if_else(f.differ(code, 0)) as branches:
        with branches.then as results:
            results.append(f.call(code, PTR, context, records))
            _attach(f, context)
        with branches.otherwise as results:
            results.append(_interpret(f, _item(f, self, Self.INTERPRET), context, records))
    f.ret(to_object(f, context, f.require(branches.results[0]), kind))


def _increment_version(f: Body, tensor: Value) -> None:
    """An inference tensor has no counter."""
    counter = f.pointer(python.torch_implementation(f, tensor), f.word(python.table(f), Known.TORCH_COUNTER_WORD))
    with f.if_(f.differ(counter, 0)):
        f.atomic("add", f.gep(counter, f.word(python.table(f), Known.TORCH_VERSION_OFFSET)), constant(I32, 1))


@routine(PTR, PTR, PTR, PTR, rare=True)
def _interpret(f: Body, interpret: Value, context: Value, records: Value) -> None:
    addresses = (python.integer(f, f.integer(pointer)) for pointer in (context, records))
    address = f.require(python.call(f, interpret, *addresses))
    record = f.call("PyLong_AsVoidPtr", PTR, address)
    python.decrement(f, address)
    f.ret(record)


@routine(VOID, PTR, rare=True)
def _raise_error(f: Body, context: Value) -> None:
    """Raises the call's error while the records that it describes are alive, unless an exception is on its way."""
    f.ret_if(f.differ(f.call("PyErr_Occurred", PTR), 0))
    values = f.integer(f.field(context, Context.ERROR_VALUES))
    words = (f.word(context, Context.ERROR_KIND), f.word(context, Context.ERROR_TEMPLATE), values)
    python.call(f, known(f, Known.RAISE_ERROR), *(python.integer(f, word) for word in words))


@routine(PTR, PTR, PTR, PTR, I64, I64, exported=True)
def callback(f: Body, context: Value, name: Value, arguments: Value, count: Value, destinations: Value) -> None:
    _attach(f, context)
    objects = f.require(to_tuple(f, context, arguments, count, Kind.LENT))
    text = f.call("PyUnicode_FromString", PTR, name)
    result = f.require(python.call(f, known(f, Known.CALL_BACK), text, objects, python.integer(f, destinations)))
    # The record borrows from the result, so the call holds it.
    with f.if_(f.equal(f.pointer(context, Call.HELD), 0)):
        f.set(context, Call.HELD, f.call("PyList_New", PTR, 0))
    status = f.variable(constant(I32, -1))
    with f.if_(f.differ(f.pointer(context, Call.HELD), 0)):
        status.set(f.call("PyList_Append", I32, f.pointer(context, Call.HELD), result))
    python.decrement(f, result)
    f.ret_if(f.differ(status.get(), 0), NULL)
    f.ret(to_record(f, context, result, Use.ADAPTED, 0))


@routine(I32, PTR, PTR, I64, I64, I64, I64, exported=True)
def launch_from_python(f: Body, context: Value, *arguments: Value) -> None:
    """`launch` for the VM, which needs the GIL back."""
    status = f.call(f.pointer(context, Context.LAUNCH), I32, context, *arguments)
    _attach(f, context)
    f.ret(status)


@routine(VOID, PTR)
def _attend(f: Body, context: Value) -> None:
    _detach(f, context)
    f.ret_if(f.differ(system(f).thread(f), f.word(python.table(f), Known.MAIN_THREAD)))
    due, time = f.word(context, Call.SIGNAL_TIME), now(f)
    f.ret_if(f.or_(f.compare("slt", time, due), has_failed(f, context)))
    with f.if_(f.differ(due, 0)):
        _attach(f, context)
        with f.if_(f.differ(f.call("PyErr_CheckSignals", I32), 0)):
            f.set(context, Context.ERROR_KIND, ErrorKind.INTERRUPTED, "monotonic")
        _detach(f, context)
    f.set(context, Call.SIGNAL_TIME, f.add(now(f), _SIGNAL_PERIOD))


@routine(VOID, PTR)
def _detach(f: Body, context: Value) -> None:
    with f.if_(f.equal(f.pointer(context, Call.THREAD_STATE), 0)):
        f.set(context, Call.THREAD_STATE, f.call("PyEval_SaveThread", PTR))


@routine(VOID, PTR)
def _attach(f: Body, context: Value) -> None:
    with f.if_(f.differ(f.pointer(context, Call.THREAD_STATE), 0)):
        f.call("PyEval_RestoreThread", VOID, f.pointer(context, Call.THREAD_STATE))
    f.fill(context, {Call.THREAD_STATE: 0, Call.WORK: 0})
