"""What the native run time knows of the interpreter: a table that Python fills in, and shorthand for the C API."""

from __future__ import annotations

from enum import IntEnum, auto

from supple.native.abi import DTYPES, WORD
from supple.native.builder import I32, NULL, PTR, VOID, Value
from supple.native.routines import Body, Global

OBJECT_WORDS = object.__basicsize__ // WORD
"""The header of every object, whose last word is its type."""


class Kind(IntEnum):
    """What a tensor becomes in Python. The first array among a call's arguments decides it for the results."""

    UNDECIDED = 0
    SUPPLE = 1
    NUMPY = 2
    TORCH = 3
    LENT = 4  # a `supple.Tensor` for a callback, which sees the program's own memory


class Known(IntEnum):
    """The words of the table. Those of torch are 0 until a call has met a torch tensor."""

    NONE = 0
    TRUE = auto()
    BOOL = auto()
    INT = auto()
    FLOAT = auto()
    STR = auto()
    TUPLE = auto()
    TENSOR = auto()
    HEADER_NAME = auto()  # of the attribute of a `supple.Tensor` that holds its record, as bytes
    RAISE_ERROR = auto()  # (kind, template address, values address)
    EXPORT_TENSOR = auto()  # (header, owner, kind) -> object
    CALL_BACK = auto()  # (name, arguments, destinations) -> object
    ARRAY = auto()
    NEW_ARRAY = auto()  # PyArray_NewFromDescr
    SET_ARRAY_BASE = auto()  # PyArray_SetBaseObject
    TORCH_TENSOR = auto()
    TORCH_PARAMETER = auto()
    TORCH_VIEW = auto()  # DLPack's dltensor_from_py_object_no_sync
    TORCH_WRAP = auto()  # DLPack's managed_tensor_to_py_object_no_sync
    TORCH_KEYS_WORD = auto()  # where a TensorImpl holds its dispatch keys
    TORCH_PLAIN_KEYS = auto()  # those of a CPU tensor whose memory holds its values
    TORCH_COUNTER_WORD = auto()  # where a TensorImpl points to its version counter
    TORCH_VERSION_OFFSET = auto()  # in bytes, of the 32-bit version in the counter
    TORCH_STORAGE_WORD = auto()  # where a TensorImpl points to its StorageImpl
    TORCH_RESIZABLE_OFFSET = auto()  # in bytes, of that flag in a StorageImpl
    TORCH_ALLOCATOR_WORD = auto()  # where a StorageImpl points to the allocator that resizing uses
    TORCH_ALLOCATOR = auto()  # that of the CPU
    TORCH_FORWARD_AD = auto()  # the namespace of that module
    TORCH_LEVEL_NAME = auto()  # of its variable that is -1 while no tensor can have a tangent
    MAIN_THREAD = auto()  # the identifier of the one that runs signal handlers
    CALLS = auto()
    ARRAY_DTYPES = auto()  # NumPy's dtype for each code, or 0


table = Global("supple_python", Known.ARRAY_DTYPES + len(DTYPES))


def known(f: Body, field: Known) -> Value:
    return f.pointer(table(f), field)


def type_of(f: Body, instance: Value) -> Value:
    return f.pointer(instance, OBJECT_WORDS - 1)


def is_torch_tensor(f: Body, instance: Value) -> Value:
    type = type_of(f, instance)
    return f.or_(f.equal(type, known(f, Known.TORCH_TENSOR)), f.equal(type, known(f, Known.TORCH_PARAMETER)))


def torch_implementation(f: Body, tensor: Value) -> Value:
    return f.pointer(tensor, OBJECT_WORDS)


def increment(f: Body, instance: Value) -> Value:
    f.call("Py_IncRef", VOID, instance)
    return instance


def decrement(f: Body, instance: Value) -> None:
    """Does nothing for null."""
    f.call("Py_DecRef", VOID, instance)


def integer(f: Body, value: Value) -> Value:
    return f.call("PyLong_FromLongLong", PTR, value)


def call(f: Body, function: Value, *arguments: Value) -> Value:
    """Calls `function` on new references, which it gives up. Null among them is an error that is passed on."""
    array, result = f.alloca(PTR, len(arguments)), f.variable(NULL)
    f.fill(array, dict(enumerate(arguments)))
    with f.if_(f.all(*(f.differ(argument, 0) for argument in arguments))):
        result.set(f.call("PyObject_Vectorcall", PTR, function, array, len(arguments), NULL))
    for argument in arguments:
        decrement(f, argument)
    return result.get()


def is_running(f: Body) -> Value:
    return f.differ(f.call("Py_IsInitialized", I32), 0)
