"""The bytecode mode: an interpreter of the lowered program, for profiling and debugging.

It works on the same records, storage and services as compiled code, and launches the same kernels, one at a time. Its
frames are objects in a list, so a program's recursion takes none of Python's stack.
"""

from __future__ import annotations

import contextlib
import ctypes
import operator
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from supple.dtypes import BITS, is_signed
from supple.native.abi import MAX_DEPTH, WORD, Closure, Context, ErrorKind, Storage, Tag, Tensor
from supple.native.context import TOO_DEEP
from supple.native.jit import Library
from supple.runtime import program as p
from supple.runtime.builtins import INVOKE
from supple.runtime.emit import NOT_CALLABLE, WRONG_COUNT
from supple.runtime.failures import failure, word, words
from supple.runtime.machine import machine
from supple.runtime.program import SATURATED, Operand, Program, Register, wrap

Profiler = Callable[[str, float], object]
"""Takes the symbol of a kernel that has just run, and its time in seconds."""

_OPERATORS: dict[p.Operator, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": lambda left, right: right and left // right,
    "mod": lambda left, right: right and left % right,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "saturating_add": lambda left, right: SATURATED if min(left, right) < 0 else min(left + right, SATURATED),
    "saturating_mul": lambda left, right: SATURATED if min(left, right) < 0 else min(left * right, SATURATED),
}
_SCALARS = {dtype: getattr(ctypes, f"c_{'' if is_signed(dtype) else 'u'}int{bits}") for dtype, bits in BITS.items()}


class _Failed(Exception):
    """A service has failed, and the context holds the error."""


class Interpreter:
    """Runs one program. While `profiler` is set, it is told of every kernel."""

    def __init__(self, program: Program, library: Library, natives: Mapping[str, int]) -> None:
        self.program, self.library, self.natives = program, library, natives
        self.profiler: Profiler | None = None

    def run(self, function: int, context: int, arguments: int) -> int:
        """What the compiled function would give: the address of a record, or 0."""
        records = words(arguments, 0, len(self.program.functions[function].parameters))
        stack = [_Frame(self, context, function, records)]
        with contextlib.suppress(_Failed):
            while True:
                match stack[-1].advance():
                    case _Frame() as callee:
                        if len(stack) > MAX_DEPTH:
                            raise failure(ErrorKind.RECURSION, TOO_DEEP, [MAX_DEPTH])
                        stack.append(callee)
                    case result:
                        stack.pop()
                        if not stack:
                            return result
                        stack[-1].assign(stack[-1].awaited, result)
        return 0


class _Frame:
    """A running function. Each open block has its remaining instructions, and the registers that get its results."""

    awaited: Register
    """Gets the result of the call that the function is making."""

    def __init__(self, interpreter: Interpreter, context: int, index: int, arguments: list[int]) -> None:
        function = interpreter.program.functions[index]
        self.interpreter, self.context = interpreter, context
        self.registers = {
            parameter.register.index: at for parameter, at in zip(function.parameters, arguments, strict=True)
        }
        self.blocks: list[tuple[p.Block, Iterator[p.Instruction], tuple[Register, ...]]] = []
        self.open(function.body, ())

    def open(self, block: p.Block, results: tuple[Register, ...]) -> None:
        self.blocks.append((block, iter(block.instructions), results))

    def read(self, operand: Operand) -> int:
        return self.registers[operand.index] if isinstance(operand, Register) else wrap(operand)

    def read_all(self, operands: Sequence[Operand]) -> list[int]:
        return list(map(self.read, operands))

    def assign(self, register: Register, value: int) -> None:
        self.registers[register.index] = value

    def advance(self) -> _Frame | int:
        """Runs up to a call, and gives the callee's frame, or to the end, and gives the result."""
        while True:
            match next(self.blocks[-1][1], None):
                case None:
                    block, _, registers = self.blocks.pop()
                    if not self.blocks:
                        return self.read(block.results[0])
                    for register, value in zip(registers, self.read_all(block.results), strict=True):
                        self.assign(register, value)
                case p.If(results, condition, then, otherwise):
                    self.open(then if self.read(condition) else otherwise, results)
                case p.Call(result, function, arguments):
                    return self.call(result, function, self.read_all(arguments))
                case p.CallClosure(result, closure, arguments) if word(self.read(closure), 0) == Tag.OBJECT:
                    self.step(p.Callback(result, INVOKE, (closure, *arguments)))
                case p.CallClosure(result, closure, arguments):
                    return self.call(result, *self.open_closure(self.read(closure), self.read_all(arguments)))
                case instruction:
                    self.step(instruction)

    def call(self, result: Register, function: int, arguments: list[int]) -> _Frame:
        self.awaited = result
        return _Frame(self.interpreter, self.context, function, arguments)

    def open_closure(self, closure: int, arguments: list[int]) -> tuple[int, list[int]]:
        if word(closure, Closure.TAG) != Tag.CLOSURE:
            raise failure(ErrorKind.TYPE, NOT_CALLABLE, [closure])
        function, captured = (
            word(closure, Closure.FUNCTION),
            words(closure, Closure.CAPTURED, word(closure, Closure.COUNT)),
        )
        expected = len(self.interpreter.program.functions[function].parameters) - len(captured)
        if len(arguments) != expected:
            raise failure(ErrorKind.TYPE, WRONG_COUNT, [expected, len(arguments)])
        return function, arguments + captured

    def step(self, instruction: p.Instruction) -> None:
        read, assign, context = self.read, self.assign, self.context
        match instruction:
            case p.Binary(result, name, left, right):
                assign(result, wrap(_OPERATORS[name](read(left), read(right))))
            case p.Load(result, address, offset, dtype):
                assign(result, wrap(_SCALARS[dtype].from_address(read(address) + offset).value))
            case p.Check(condition, kind, template, values):
                if not read(condition):
                    raise failure(kind, template, self.read_all(values))
            case p.Store(value, address, offset, dtype):
                _SCALARS[dtype].from_address(read(address) + offset).value = read(value)
            case p.MakeRecord(result, fields):
                assign(result, _required(machine().record(context, len(fields))))
                ctypes.memmove(read(result), _array(self.read_all(fields)), WORD * len(fields))
            case p.Coerce(result, record, tag):
                assign(result, _required(machine().coerce(context, read(record), tag)))
            case p.Constant(result, index):
                assign(result, word(word(context, Context.CONSTANTS), index))
            case p.ConstantData(result, index):
                assign(result, word(word(word(context, Context.CONSTANTS), index), Tensor.DATA))
            case p.Allocate(storage, data, size, storage_kind):
                assign(storage, _required(machine().allocate(context, read(size), storage_kind)))
                assign(data, word(read(storage), Storage.DATA))
            case p.Release(released):
                machine().release(context, read(released))
            case p.Copy(destination, source, size):
                ctypes.memmove(read(destination), read(source), read(size))
            case p.Launch():
                self.launch(instruction)
            case p.Callback(result, function, arguments, destinations):
                text = ctypes.create_string_buffer(function.encode(errors="backslashreplace"))
                records = _array(self.read_all(arguments))
                operands = (ctypes.addressof(text), ctypes.addressof(records), len(arguments), destinations)
                assign(result, _required(machine().callback(context, *operands)))
            case p.NativeCall(result, symbol, arguments, floats):
                types = [ctypes.c_double if is_float else ctypes.c_int64 for is_float in floats]
                passed = (
                    kind.from_buffer_copy(ctypes.c_int64(read(x))) for kind, x in zip(types, arguments, strict=True)
                )
                assign(result, ctypes.CFUNCTYPE(ctypes.c_int, *types)(self.interpreter.natives[symbol])(*passed))

    def launch(self, launch: p.Launch) -> None:
        # Each kernel gets the team of the whole launch, so that it takes as long as in compiled mode.
        sizes = self.read_all((launch.work, launch.private_bytes, launch.shared_bytes))
        for kernel in launch.kernels:
            kernel_words = _array(self.read_all(kernel.words))
            table = _array([self.interpreter.library[kernel.symbol], ctypes.addressof(kernel_words)])
            start = time.perf_counter()
            if machine().launch(self.context, ctypes.addressof(table), 1, *sizes):
                raise _Failed
            if profiler := self.interpreter.profiler:
                profiler(kernel.symbol, time.perf_counter() - start)


def _array(values: list[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(values))(*values)


def _required(address: int) -> int:
    if not address:
        raise _Failed
    return address
