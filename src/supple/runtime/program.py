"""The lowered program: functions of a small register machine, which is compiled or interpreted.

A register holds one 64-bit word: an integer, an address, or the bits of a float64. Each is assigned once, and is
visible in the rest of its block and the blocks inside it. Wherever a word is read, an immediate will do.

Functions take and return pointers to records (see `native.abi`). The host only builds the records: the program itself
checks the tags, dtypes, ranks, sizes and devices of its arguments and of what callbacks return. A failed check, call,
launch or allocation ends the whole call, and the host frees all that it had allocated.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from supple.native.abi import ErrorKind, StorageKind, Tag
from supple.runtime.structure import Inputs, Node

SATURATED = 2**63 - 1


@dataclass(frozen=True, slots=True)
class Register:
    """Registers are numbered within their function, from 0 and about densely."""

    index: int


Operand = Register | int

Operator = Literal[
    "add", "sub", "mul", "floordiv", "mod", "min", "max", "and", "or", "xor",
    "eq", "ne", "lt", "le", "gt", "ge", "saturating_add", "saturating_mul",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class Binary:
    """Signed arithmetic that wraps and never traps. Comparisons give 0 or 1; "and", "or" and "xor" are bitwise.

    "floordiv" and "mod" round as Python's do, and give 0 for a divisor of 0. The saturating operators are for byte
    counts: they give 2**63 - 1, which no allocation can have, if an operand is negative or the result overflows.
    """

    result: Register
    operator: Operator
    left: Operand
    right: Operand


@dataclass(frozen=True, slots=True)
class Load:
    """Reads an integer or bool `dtype` at `address` plus `offset` bytes, and extends it by its signedness."""

    result: Register
    address: Operand
    offset: int = 0
    dtype: str = "int64"


@dataclass(frozen=True, slots=True)
class Store:
    """Writes the low bytes of `value`, as an integer or bool `dtype`, at `address` plus `offset` bytes."""

    value: Operand
    address: Operand
    offset: int = 0
    dtype: str = "int64"


@dataclass(frozen=True, slots=True)
class MakeRecord:
    """A record of the given words, the first of which is its tag."""

    result: Register
    words: tuple[Operand, ...]


@dataclass(frozen=True, slots=True)
class Coerce:
    """`record` as one of `tag` where Python does not tell the two apart, and else unchanged. Check the tag afterwards.

    A TUPLE of INTs becomes a SHAPE (Python's shapes arrive as tuples), an INT or BOOL becomes an INT or a FLOAT, and
    a TENSOR of rank 0 (as NumPy's scalars arrive) becomes an INT, FLOAT or BOOL.
    """

    result: Register
    record: Operand
    tag: Tag


@dataclass(frozen=True, slots=True)
class Constant:
    """The record of the executable's constant number `index`: a TENSOR for an array, an OBJECT for a string."""

    result: Register
    index: int


@dataclass(frozen=True, slots=True)
class ConstantData:
    """The address of the elements of the executable's constant number `index`."""

    result: Register
    index: int


@dataclass(frozen=True, slots=True)
class Allocate:
    """Gives `storage`, for the STORAGE word of tensor records, and the address of its `size` bytes in `data`."""

    storage: Register
    data: Register
    size: Operand
    kind: StorageKind


@dataclass(frozen=True, slots=True)
class Release:
    """Gives up storage that this call allocated, at most once, before the call ends. A callback's hold on it stays."""

    storage: Operand


@dataclass(frozen=True, slots=True)
class Copy:
    """Copies `size` bytes. The two ranges may overlap."""

    destination: Operand
    source: Operand
    size: Operand


@dataclass(frozen=True, slots=True)
class Check:
    """Fails if `condition` is 0. `abi.Context` describes templates; pass users' text through `abi.escape`."""

    condition: Operand
    kind: ErrorKind
    template: str
    values: tuple[Operand, ...] = ()


@dataclass(frozen=True, slots=True)
class KernelCall:
    symbol: str
    words: tuple[Operand, ...]


@dataclass(frozen=True, slots=True)
class Launch:
    """Runs kernels in order, with one team of threads. `work` is about the cycles that they take in all on one core."""

    kernels: tuple[KernelCall, ...]
    work: Operand
    private_bytes: Operand = 0
    shared_bytes: Operand = 0


@dataclass(frozen=True, slots=True)
class Block:
    """Instructions, and the words that they hand to the enclosing `If`, or the one record that a function returns."""

    instructions: tuple[Instruction, ...]
    results: tuple[Operand, ...] = ()


@dataclass(frozen=True, slots=True)
class If:
    """Runs `then` if `condition` is not 0, else `otherwise`, and assigns that block's results to `results`."""

    results: tuple[Register, ...]
    condition: Operand
    then: Block
    otherwise: Block


@dataclass(frozen=True, slots=True)
class Call:
    """Calls the program's function number `function` on records."""

    result: Register
    function: int
    arguments: tuple[Operand, ...]


@dataclass(frozen=True, slots=True)
class CallClosure:
    """Calls a CLOSURE record, or an OBJECT record of a host's callable. Any other record or count is an error."""

    result: Register
    closure: Operand
    arguments: tuple[Operand, ...]


@dataclass(frozen=True, slots=True)
class Callback:
    """Calls a registered function or a built-in on records. It may keep or return those in RESULT storage.

    With `destinations`, the function writes into that many last arguments, and `result` is a NONE record.
    """

    result: Register
    name: str
    arguments: tuple[Operand, ...]
    destinations: int = 0


@dataclass(frozen=True, slots=True)
class NativeCall:
    """Calls a C function, and gives the `int` that it returns. The words that `floats` marks are passed as doubles."""

    result: Register
    symbol: str
    words: tuple[Operand, ...]
    floats: tuple[bool, ...]


Instruction = (
    Binary | Load | Store | MakeRecord | Coerce | Constant | ConstantData | Allocate | Release | Copy | Check | Launch
    | If | Call | CallClosure | Callback | NativeCall
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Parameter:
    """A record in `register`. The tensors of a `written` parameter are destinations: the function writes into them.

    `gpu` is the type and number of the device, for a tensor that is not to be on the CPU.
    """

    name: str
    register: Register
    written: bool = False
    gpu: tuple[int, int] | None = None


@dataclass(frozen=True, slots=True)
class Function:
    """Without `inputs`, Python passes each parameter by position or name. Without `outputs`, it gets the result."""

    name: str
    parameters: tuple[Parameter, ...]
    body: Block
    public: bool = True
    inputs: Inputs | None = None
    outputs: Node | None = None

    @property
    def register_count(self) -> int:
        assigned = [parameter.register for parameter in self.parameters]
        for instruction in walk(self.body):
            match instruction:
                case Allocate(storage, data):
                    assigned += (storage, data)
                case If(results):
                    assigned += results
                case object(result=result):
                    assigned.append(result)
        return 1 + max((register.index for register in assigned), default=-1)


@dataclass(frozen=True, slots=True)
class Program:
    functions: tuple[Function, ...]
    natives: tuple[str, ...] = ()
    """The symbols of the C functions that it calls."""

    @property
    def callbacks(self) -> list[str]:
        """The names of the functions that it calls in Python."""
        instructions = (instruction for function in self.functions for instruction in walk(function.body))
        return list(dict.fromkeys(x.name for x in instructions if isinstance(x, Callback)))


def wrap(value: int) -> int:
    """`value` as a signed word."""
    return (value + 2**63) % 2**64 - 2**63


def float_word(value: float) -> int:
    """The immediate that holds `value` as a float64."""
    return int.from_bytes(struct.pack("<d", value), "little", signed=True)


def walk(block: Block) -> Iterator[Instruction]:
    """Every instruction of `block`, and of the blocks inside it."""
    pending = [block]
    while pending:
        for instruction in pending.pop().instructions:
            yield instruction
            if isinstance(instruction, If):
                pending += (instruction.otherwise, instruction.then)
