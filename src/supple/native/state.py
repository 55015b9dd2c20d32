"""What the host keeps beside the ABI's structures: private fields of calls and teams, and the process's settings."""

from __future__ import annotations

from enum import IntEnum

from supple.native.abi import MAX_ERROR_VALUES, Context, ErrorKind, Team
from supple.native.builder import VOID, Operand, Value
from supple.native.routines import Body, Global

MAX_THREADS = 512
CPU_SET_WORDS = 16  # of C's `cpu_set_t`
_FIRST = Context.ERROR_VALUES + MAX_ERROR_VALUES
# About 10 microseconds. Shorter calls keep the host's lock, since getting it back can take much longer than they do.
BRIEF_WORK = 30_000


class Call(IntEnum):
    """The fields that follow a `Context`."""

    STORAGE = _FIRST  # the first of the storage that the call tracks
    RECORDS = _FIRST + 1  # the free part of the region that records come from
    RECORDS_END = _FIRST + 2
    WORK = _FIRST + 3  # done since the host last attended
    ATTEND = _FIRST + 4  # void (ptr context): lets the host's other threads run, and lets the host end the call
    THREAD_STATE = _FIRST + 5  # Python's, while detached
    HELD = _FIRST + 6  # a list of what callbacks returned, or null
    CALLEE = _FIRST + 7
    KIND = _FIRST + 8  # of the results
    SIGNAL_TIME = _FIRST + 9  # when Python's signal handlers may next run, or 0 while the call is brief
    WORDS = _FIRST + 10


class Region(IntEnum):
    """The fields that follow a `Team`."""

    CONTEXT = len(Team)
    PRIVATE_BYTES = CONTEXT + 1  # from one thread's scratch memory to the next's
    SIZE = CONTEXT + 2
    CREW = CONTEXT + 3  # unless the size is 1
    CALLER = CONTEXT + 4  # its thread, unless the size is 1
    TABLE = CONTEXT + 5
    COUNT = CONTEXT + 6
    WORDS = CONTEXT + 7


class Setting(IntEnum):
    THREADS = 0
    CEILING = 1  # if not 0, torch's thread count replaces THREADS, up to this many
    POISON = 2  # whether to fill workspace with ones when it is allocated
    TORCH_THREADS = 3  # torch_get_num_threads, or null
    OPENMP_PARALLEL = 4  # GOMP_parallel of torch's OpenMP runtime, or null
    OPENMP_INDEX = 5  # omp_get_thread_num
    OPENMP_LIMIT = 6  # omp_get_max_threads
    HAS_CPUS = 7  # whether workers run on CPUS, and not on those of the thread that starts them
    CPUS = 8
    WORDS = 8 + CPU_SET_WORDS


settings = Global("supple_settings", Setting.WORDS)


def has_failed(f: Body, context: Value) -> Value:
    return f.differ(f.word(context, Context.ERROR_KIND, "monotonic"), 0)


def set_error(f: Body, context: Value, kind: ErrorKind, template: str, *values: Operand) -> None:
    f.fill(context, {Context.ERROR_KIND: kind, Context.ERROR_TEMPLATE: f.module.string(template)})
    f.fill(context, dict(enumerate(values, Context.ERROR_VALUES)))


def count_work(f: Body, context: Value, work: Operand) -> None:
    """Lets the host attend whenever more than brief work has added up. The call may have failed afterwards."""
    total = f.intrinsic("uadd.sat", f.word(context, Call.WORK), work)
    f.set(context, Call.WORK, total)
    with f.if_(f.compare("ugt", total, BRIEF_WORK), likely=False):
        attend(f, context)


def attend(f: Body, context: Value) -> None:
    f.set(context, Call.WORK, 0)
    f.call(f.pointer(context, Call.ATTEND), VOID, context)
