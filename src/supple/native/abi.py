"""The layouts that compiled programs, kernels and their host agree on. Every field is one 64-bit word.

Each `IntEnum` named after a structure gives the word index of its fields: `Tensor.DATA` is at byte `8 * Tensor.DATA`.

**Functions** are `ptr function(ptr context, ptr arguments)`. `arguments` is an array of pointers to records, and the
result is one too, or null once the context's error is set.

**Records** are the values that cross a function boundary. They start with a `Tag`, never change, and live until the
outermost call ends.

**Storage** is what `allocate` gives. The call tracks it, and frees it at its end unless a result or a callback has come
to own it. So a failing program just returns, and leaks nothing.

**Kernels** are `void kernel(ptr team, ptr words)`. `words` holds data pointers and scalars: integers extended to 64
bits, floats as the bits of a float64. The calling thread runs a kernel, and hands its parallel loops to the team. A
kernel returns at once after it has called `fail`, or has got non-zero from a service.

A program refers to no symbol of its host: all services are function pointers in the context and the team.
"""

from __future__ import annotations

from enum import IntEnum

from supple.dtypes import BITS

VERSION = 2
WORD = 8
ALIGNMENT = 64
"""Of all storage and scratch memory, and of constants. Arguments are aligned only to their element."""
MAX_DEPTH = 50_000
"""How deep a program's calls may nest."""
MAX_ERROR_VALUES = 8

DTYPES = tuple(BITS)
"""The dtype of each code."""
DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


class DeviceType(IntEnum):
    """DLPack's numbers."""

    CPU = 1
    CUDA = 2
    OPENCL = 4
    VULKAN = 7
    METAL = 8
    ROCM = 10


class Tag(IntEnum):
    """Word 0 of every record. No other word may be read before the tag is known."""

    NONE = 0
    TENSOR = 1
    SHAPE = 2
    TUPLE = 3
    INT = 4
    FLOAT = 5
    BOOL = 6
    CLOSURE = 7
    OBJECT = 8


class Tensor(IntEnum):
    """A TENSOR record. The elements are dense, row-major and aligned to their size."""

    TAG = 0
    DATA = 1  # the first element, with any offset folded in
    DTYPE = 2
    DEVICE_TYPE = 3
    DEVICE_ID = 4
    STORAGE = 5  # what owns the elements; a view has the storage of its base
    OFFSET = 6  # bytes from the base of the view chain to DATA; 0 for an argument
    NDIM = 7
    SIZES = 8  # the first of NDIM


class Items(IntEnum):
    """A SHAPE record, whose items are integers, or a TUPLE record, whose items are pointers to records."""

    TAG = 0
    COUNT = 1
    ITEMS = 2


class Scalar(IntEnum):
    """An INT, BOOL (0 or 1), FLOAT (the bits of a float64) or OBJECT (an opaque handle of the host's) record."""

    TAG = 0
    VALUE = 1


class Closure(IntEnum):
    """A CLOSURE record. Its function takes the call's arguments and then the captured records."""

    TAG = 0
    FUNCTION = 1  # an index into the program's functions
    COUNT = 2
    CAPTURED = 3


class StorageKind(IntEnum):
    """Programs allocate the first two kinds. A tensor that leaves a program is copied if its kind says so."""

    WORKSPACE = 0  # from the pool of reusable arenas; copied if it is a result
    RESULT = 1  # a returned tensor or a callback can come to own it
    BORROWED = 2  # a host object's, which is kept alive
    READ_ONLY = 3  # a constant's or a read-only array's; copied if it is a result


class Storage(IntEnum):
    """A block of memory. Programs read only DATA."""

    DATA = 0
    KIND = 1
    OWNER = 2  # the host object that keeps the memory alive, or null
    CAPACITY = 3  # the bytes of a block that returns to the pool, and otherwise 0
    NEXT = 4  # NEXT and LINK chain the storage that a call tracks
    LINK = 5  # the address of the word that points here
    REFERENCES = 6
    LAST_USE = 7


class ErrorKind(IntEnum):
    NONE = 0
    TYPE = 1
    VALUE = 2
    INDEX = 3
    ZERO_DIVISION = 4
    MEMORY = 5
    RECURSION = 6
    UNSUPPORTED = 7
    INTERRUPTED = 8  # the host has ended the call, and keeps the reason


class Context(IntEnum):
    """One call's state and services. A service that fails sets the error, and gives null or non-zero.

    i32 launch(ptr context, ptr table, i64 count, i64 work, i64 private_bytes, i64 shared_bytes)
        Runs `count` (kernel, words) pairs in order, with one team. `work` is about the cycles that they take on one
        core, and decides the size of the team.
    ptr allocate(ptr context, i64 bytes, i64 kind)
    void release(ptr context, ptr storage)
    ptr record(ptr context, i64 words)
        Room for a record.
    ptr coerce(ptr context, ptr record, i64 tag)
        The record as one of `tag`, where a host would not tell them apart; else the record itself.
    ptr callback(ptr context, ptr name, ptr arguments, i64 count, i64 destinations)
        Calls the host's function `name`, which writes into the last `destinations` of its arguments.
    i32 descend(ptr context)
        Raises DEPTH by one before a call. The caller lowers it afterwards.

    The error is a kind, a static template and values. The template's placeholders take the values in order:
    `{int}`, `{float}`, `{bytes}`, `{dtype}` (a code), `{device}` (two values: type and id), `{value}` (a record,
    described as in "a float32 tensor of shape [2, 3]") and `{shape}` (a TENSOR or SHAPE record, as in "[2, 3]").
    """

    VERSION = 0
    LAUNCH = 1
    ALLOCATE = 2
    RELEASE = 3
    RECORD = 4
    COERCE = 5
    CALLBACK = 6
    DESCEND = 7
    CONSTANTS = 8  # an array of pointers to records
    DEPTH = 9
    ERROR_KIND = 10
    ERROR_TEMPLATE = 11
    ERROR_VALUES = 12  # the first of MAX_ERROR_VALUES; the host's own fields follow them


class Team(IntEnum):
    """The threads and the scratch memory of a launch. A service gives non-zero once the call has failed.

    i32 parallel(ptr team, ptr task, ptr words, i64 extent, i64 cycles)
        Cuts the steps from 0 to `extent`, which take about `cycles` in all, into ranges, and returns when all have run.
        A range runs as `void task(ptr team, ptr words, ptr private, i64 first, i64 end)`, on any thread, with that
        thread's scratch memory. It is never empty. A task may not call `parallel`.
    i32 poll(ptr team)
        Lets the host end the call. A long loop calls it now and then.
    void fail(ptr team, i64 kind, ptr template, i64 first, i64 second)
        Sets the call's error, unless it is set already.
    """

    PRIVATE = 0  # the calling thread's scratch memory
    SHARED = 1  # the team's scratch memory
    PARALLEL = 2
    POLL = 3
    FAIL = 4


def escape(text: str) -> str:
    """`text` as a part of an error template that stands for itself."""
    return text.replace("{", "{{").replace("}", "}}").replace("\0", "\\0")
