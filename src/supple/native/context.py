"""Opens and closes a call's context, and provides the services that are neither memory nor threads."""

from __future__ import annotations

from supple.native import launch, memory, openmp
from supple.native.abi import MAX_DEPTH, VERSION, Context, ErrorKind, Items, Scalar, Tag, Tensor
from supple.native.builder import F64, I32, I64, PTR, VOID, Operand, Value
from supple.native.routines import Body, Routine, routine
from supple.native.state import Call, count_work, has_failed, set_error
from supple.native.systems import system

TOO_DEEP = "calls nest more than {int} deep"
_FIRST_RECORD_WORDS = 256
_WORK_PER_CALL = 100
_UNCHECKED_DEPTH = 16  # shallower calls are spared asking for the bounds of the stack
_STACK_MARGIN = 96 << 10  # for the kernels and callbacks of the innermost call


def open_context(f: Body, constants: Value, callback: Routine, attend: Routine) -> Value:
    """A context on the stack of the function that `f` builds, with the host's two services."""
    context, records = f.alloca(I64, Call.WORDS), f.alloca(I64, _FIRST_RECORD_WORDS)
    services = {
        Context.LAUNCH: launch.launch,
        Context.ALLOCATE: memory.allocate,
        Context.RELEASE: memory.release,
        Context.RECORD: memory.record,
        Context.COERCE: coerce,
        Context.CALLBACK: callback,
        Context.DESCEND: _descend,
        Call.ATTEND: attend,
    }
    f.fill(context, {field: service.address(f.module) for field, service in services.items()})
    f.fill(context, {Context.VERSION: VERSION, Context.CONSTANTS: constants, Context.DEPTH: 0, Context.ERROR_KIND: 0})
    f.fill(context, {Call.RECORDS: records, Call.RECORDS_END: f.field(records, _FIRST_RECORD_WORDS)})
    f.fill(context, {Call.STORAGE: 0, Call.WORK: 0})
    return context


def close_context(f: Body, context: Value) -> None:
    with f.while_(lambda: f.differ(f.pointer(context, Call.STORAGE), 0)):
        memory.release(f, context, f.pointer(context, Call.STORAGE))


def make_record(f: Body, context: Value, *words: Operand) -> Value:
    """A new record. The routine that `f` builds returns null if there is no room."""
    record = f.require(memory.record(f, context, len(words)))
    f.fill(record, dict(enumerate(words)))
    return record


@routine(PTR, PTR, PTR, I64, exported=True)
def coerce(f: Body, context: Value, record: Value, tag: Value) -> None:
    given = f.word(record, Scalar.TAG)
    f.ret_if(f.equal(given, tag), record)
    with f.if_(f.and_(f.equal(tag, Tag.SHAPE), f.equal(given, Tag.TUPLE))):
        count = f.word(record, Items.COUNT)
        shape = f.require(memory.record(f, context, f.add(count, Items.ITEMS)))
        f.fill(shape, {Items.TAG: Tag.SHAPE, Items.COUNT: count})
        with f.for_range(Items.ITEMS, f.add(count, Items.ITEMS)) as loop:
            item = f.pointer(record, loop.index)
            f.ret_if(f.differ(f.word(item, Scalar.TAG), Tag.INT), record)
            f.set(shape, loop.index, f.word(item, Scalar.VALUE))
        f.ret(shape)
    f.ret_if(f.all(*(f.differ(tag, scalar) for scalar in (Tag.INT, Tag.FLOAT, Tag.BOOL))), record)
    with f.if_(f.equal(given, Tag.TENSOR)):
        f.ret_if(f.differ(f.word(record, Tensor.NDIM), 0), record)
        arguments, name = f.variable(record).address, f.module.string("vm.builtin.item")
        item = f.require(f.call(f.pointer(context, Context.CALLBACK), PTR, context, name, arguments, 1, 0))
        f.ret(coerce(f, context, item, tag))
    f.ret_if(f.or_(f.equal(tag, Tag.BOOL), f.and_(f.differ(given, Tag.INT), f.differ(given, Tag.BOOL))), record)
    value = f.word(record, Scalar.VALUE)
    as_float = f.cast("bitcast", f.cast("sitofp", value, F64), I64)
    f.ret(make_record(f, context, tag, f.select(f.equal(tag, Tag.FLOAT), as_float, value)))


@routine(I32, PTR)
def _descend(f: Body, context: Value) -> None:
    depth = f.add(f.word(context, Context.DEPTH), 1)
    with f.if_(f.compare("sgt", depth, MAX_DEPTH)):
        set_error(f, context, ErrorKind.RECURSION, TOO_DEEP, MAX_DEPTH)
        f.ret(1)
    with f.if_(f.compare("sgt", depth, _UNCHECKED_DEPTH)):
        # Unsigned, so that a stack which is not the thread's own (a coroutine's) is never taken to be full.
        with f.if_(f.compare("ult", f.sub(f.integer(f.alloca(I64)), system(f).stack_end(f)), _STACK_MARGIN)):
            set_error(f, context, ErrorKind.RECURSION, "calls nest {int} deep, which fills this thread's stack", depth)
            f.ret(1)
    count_work(f, context, _WORK_PER_CALL)
    f.ret_if(has_failed(f, context), 1)
    f.set(context, Context.DEPTH, depth)
    f.ret(0)


@routine(VOID, exported=True)
def initialize(f: Body) -> None:
    reset(f)
    openmp.initialize_loans(f)
    system(f).initialize(f)


@routine(VOID, exported=True)
def reset(f: Body) -> None:
    memory.reset_arenas(f)
    launch.reset_threads(f)
