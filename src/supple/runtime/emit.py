"""Turns a lowered program into native code. Kernels stay external symbols, which other objects define.

Registers are words of a frame in memory, so no value lives longer than one instruction, and LLVM's quick path compiles
the code in linear time. Optimising it would save a small call 30 ns and cost its compilation 70 ms. A long launch is a
table and not code, so its size costs almost nothing.

The frame of a large function, or of one that calls others, comes from the heap: recursion then needs little stack.
"""

from __future__ import annotations

import struct

from supple.dtypes import BITS, is_signed
from supple.native import jit
from supple.native.abi import WORD, Closure, Context, ErrorKind, Scalar, Storage, StorageKind, Tag, Tensor
from supple.native.builder import F64, I1, I32, I64, NULL, PTR, VOID, Module, Type, Value, constant, symbol
from supple.native.builder import Operand as NativeOperand
from supple.native.routines import Body, routine
from supple.native.state import set_error
from supple.runtime import program as p
from supple.runtime.builtins import INVOKE
from supple.runtime.program import SATURATED, Operand, Program, Register

NOT_CALLABLE = "expected a function to call, got {value}"
WRONG_COUNT = "a closure of {int} parameters is called with {int} arguments"

_MAX_STACK_WORDS = 2048
_MAX_UNROLLED_WORDS = 16
_FUNCTIONS = "supple_functions"
_COMPARISONS = {"eq": "eq", "ne": "ne", "lt": "slt", "le": "sle", "gt": "sgt", "ge": "sge"}


def function_symbol(index: int) -> str:
    return f"supple_function_{index}"


def emit_program(program: Program) -> Module:
    module = Module()
    for index, function in enumerate(program.functions):
        _FunctionEmitter(module, function_symbol(index), function).emit()
    rows = (
        f"ptr {symbol(function_symbol(index)).text}, {constant(PTR, len(function.parameters))}"
        for index, function in enumerate(program.functions)
    )
    module.define(
        _FUNCTIONS, f"@{_FUNCTIONS} = private constant [{2 * len(program.functions)} x ptr] [{', '.join(rows)}]"
    )
    return module


def compile_program(program: Program, triple: str | None = None, cpu: str = "", features: str = "") -> bytes:
    """The object code of `program`, for an `Executable` in compiled mode, in time linear in the program's size."""
    return jit.compile_object(emit_program(program), triple, cpu, features, optimize=False, quick=True)


class _FunctionEmitter:
    def __init__(self, module: Module, name: str, function: p.Function) -> None:
        self.function = function
        self.f = f = Body(module, name, PTR, [PTR, PTR], "", ())
        self.context = f.parameters[0]
        instructions = list(p.walk(function.body))
        # After the registers comes room for the operands of whichever instruction is running.
        self.registers = function.register_count
        scratch = max(map(_scratch_words, instructions), default=0)
        calls = any(isinstance(instruction, p.Call | p.CallClosure) for instruction in instructions)
        self.frame_storage: Value | None = None
        if calls or self.registers + scratch > _MAX_STACK_WORDS:
            size = WORD * (self.registers + scratch)
            self.frame_storage = f.require(self.service(Context.ALLOCATE, PTR, size, StorageKind.RESULT))
            self.frame = f.pointer(self.frame_storage, Storage.DATA)
            self.scratch = f.field(self.frame, self.registers)
        else:
            self.frame, self.scratch = f.alloca(I64, self.registers), f.alloca(I64, scratch)
        self.failed = f.new_block("failed")

    def emit(self) -> None:
        f = self.f
        for index, parameter in enumerate(self.function.parameters):
            self.assign(parameter.register, f.word(f.parameters[1], index))
        (result,) = self.block(self.function.body)
        if self.frame_storage is not None:
            self.service(Context.RELEASE, VOID, self.frame_storage)
        f.ret(f.cast("inttoptr", result, PTR))
        f.begin(self.failed)
        f.ret(NULL)

    def read(self, operand: Operand, type: Type = I64) -> Value:
        if isinstance(operand, Register):
            return self.f.load(type, self.f.field(self.frame, operand.index))
        return self.f.cast("bitcast", constant(I64, operand), F64) if type is F64 else constant(type, operand)

    def assign(self, register: Register, value: Value) -> None:
        self.f.set(self.frame, register.index, value)

    def service(self, field: Context, returns: Type, *arguments: NativeOperand) -> Value:
        return self.f.call(self.f.pointer(self.context, field), returns, self.context, *arguments)

    def fail_if(self, condition: Value) -> None:
        following = self.f.new_block()
        self.f.branch_if(condition, self.failed, following)
        self.f.begin(following)

    def assign_or_fail(self, register: Register, pointer: Value) -> None:
        self.assign(register, pointer)
        self.fail_if(self.f.equal(pointer, 0))

    def spill(self, operands: tuple[Operand, ...]) -> Value:
        """The operands as an array, which is valid until the next instruction."""
        for index, operand in enumerate(operands):
            self.f.set(self.scratch, index, self.read(operand))
        return self.scratch

    def block(self, block: p.Block) -> list[Value]:
        for instruction in block.instructions:
            self.instruction(instruction)
        return [self.read(result) for result in block.results]

    def instruction(self, instruction: p.Instruction) -> None:
        f, read = self.f, self.read
        match instruction:
            case p.Binary(result, operator, left, right):
                self.assign(result, _binary(f, operator, read(left), read(right)))
            case p.Load(result, address, offset, dtype):
                loaded = f.load(Type(f"i{BITS[dtype]}"), f.gep(read(address, PTR), offset), 1)
                self.assign(result, f.cast("sext" if is_signed(dtype) else "zext", loaded, I64))
            case p.Store(value, address, offset, dtype):
                f.store(f.cast("trunc", read(value), Type(f"i{BITS[dtype]}")), f.gep(read(address, PTR), offset), 1)
            case p.MakeRecord(result, words):
                self.assign_or_fail(result, self.service(Context.RECORD, PTR, len(words)))
                record = read(result, PTR)
                for index, word in enumerate(words):
                    f.set(record, index, read(word))
            case p.Coerce(result, given, tag):
                self.assign_or_fail(result, self.service(Context.COERCE, PTR, read(given, PTR), tag))
            case p.Constant(result, index):
                self.assign(result, f.word(f.pointer(self.context, Context.CONSTANTS), index))
            case p.ConstantData(result, index):
                self.assign(result, f.word(f.pointer(f.pointer(self.context, Context.CONSTANTS), index), Tensor.DATA))
            case p.Allocate(storage, data, size, kind):
                self.assign_or_fail(storage, self.service(Context.ALLOCATE, PTR, read(size), kind))
                self.assign(data, f.word(read(storage, PTR), Storage.DATA))
            case p.Release(released):
                self.service(Context.RELEASE, VOID, read(released, PTR))
            case p.Copy(destination, source, size):
                f.call("memmove", PTR, read(destination, PTR), read(source, PTR), read(size))
            case p.Check(condition, kind, template, values):
                with f.if_(f.equal(read(condition), 0)):
                    set_error(f, self.context, kind, template, *map(read, values))
                    f.branch(self.failed)
            case p.Launch():
                self.launch(instruction)
            case p.If(results, condition, then, otherwise):
                with f.if_else(f.differ(read(condition), 0)) as branches:
                    for arm, block in ((branches.then, then), (branches.otherwise, otherwise)):
                        with arm:
                            for register, merged in zip(results, self.block(block), strict=True):
                                self.assign(register, merged)
            case p.Call(result, function, arguments):
                callee = symbol(function_symbol(function))
                self.assign_or_fail(result, _call(f, self.context, callee, self.spill(arguments)))
            case p.CallClosure(result, closure, arguments):
                records = self.spill((closure, *arguments))
                self.assign_or_fail(result, _call_closure(f, self.context, records, len(arguments)))
            case p.Callback(result, name, arguments, destinations):
                operands = (f.module.string(name), self.spill(arguments), len(arguments), destinations)
                self.assign_or_fail(result, self.service(Context.CALLBACK, PTR, *operands))
            case p.NativeCall(result, name, words, floats):
                passed = (read(word, F64 if is_float else I64) for word, is_float in zip(words, floats, strict=True))
                self.assign(result, f.cast("sext", f.call(name, I32, *passed), I64))

    def launch(self, launch: p.Launch) -> None:
        """The scratch area gets the table of (kernel, words), and after it the words of every kernel."""
        f, count = self.f, len(launch.kernels)
        kernels = [f.module.declare(kernel.symbol, VOID, [PTR, PTR]) for kernel in launch.kernels]
        starts = [2 * count]
        for kernel in launch.kernels:
            starts.append(starts[-1] + len(kernel.words))
        words = [word for kernel in launch.kernels for word in kernel.words]
        if starts[-1] <= _MAX_UNROLLED_WORDS:
            for index, address in enumerate(kernels):
                f.fill(self.scratch, {2 * index: address, 2 * index + 1: f.field(self.scratch, starts[index])})
            for index, word in enumerate(words, starts[0]):
                f.set(self.scratch, index, self.read(word))
        else:
            sources = [part for word in words for part in _source(word)]
            tables = (f.module.table(PTR, kernels), _packed(f, starts), _packed(f, sources))
            _fill_table(f, self.scratch, self.frame, count, *tables)
        sizes = map(self.read, (launch.work, launch.private_bytes, launch.shared_bytes))
        self.fail_if(f.differ(self.service(Context.LAUNCH, I32, self.scratch, count, *sizes), 0))


def _scratch_words(instruction: p.Instruction) -> int:
    match instruction:
        case p.Launch(kernels):
            return sum(2 + len(kernel.words) for kernel in kernels)
        case p.Call(arguments=arguments) | p.CallClosure(arguments=arguments) | p.Callback(arguments=arguments):
            return 1 + len(arguments)
    return 0


def _source(word: Operand) -> tuple[int, int]:
    return (True, word.index) if isinstance(word, Register) else (False, word)


def _packed(f: Body, words: list[int]) -> Value:
    return f.module.data(struct.pack(f"<{len(words)}q", *map(p.wrap, words)), WORD)


@routine(VOID, PTR, PTR, I64, PTR, PTR, PTR, rare=True)
def _fill_table(
    f: Body, table: Value, frame: Value, count: Value, kernels: Value, starts: Value, sources: Value
) -> None:
    """Each source is a pair: whether the word is a register, and its index or value."""
    with f.each(count) as index:
        row = f.field(table, f.mul(index, 2))
        f.fill(row, {0: f.pointer(kernels, index), 1: f.field(table, f.word(starts, index))})
    words = f.field(table, f.word(starts, 0))
    with f.each(f.sub(f.word(starts, count), f.word(starts, 0))) as index:
        source = f.field(sources, f.mul(index, 2))
        home = f.select(f.differ(f.word(source, 0), 0), f.field(frame, f.word(source, 1)), f.field(source, 1))
        f.set(words, index, f.word(home, 0))


@routine(PTR, PTR, PTR, PTR)
def _call(f: Body, context: Value, function: Value, arguments: Value) -> None:
    f.ret_if(f.differ(f.call(f.pointer(context, Context.DESCEND), I32, context), 0), NULL)
    result = f.call(function, PTR, context, arguments)
    f.set(context, Context.DEPTH, f.sub(f.word(context, Context.DEPTH), 1))
    f.ret(result)


@routine(PTR, PTR, PTR, I64, rare=True)
def _call_closure(f: Body, context: Value, records: Value, count: Value) -> None:
    """`records` holds the closure and then its `count` arguments."""
    closure = f.pointer(records, 0)
    with f.if_(f.equal(f.word(closure, Scalar.TAG), Tag.OBJECT)):
        name = f.module.string(INVOKE)
        f.ret(f.call(f.pointer(context, Context.CALLBACK), PTR, context, name, records, f.add(count, 1), 0))
    with f.if_(f.differ(f.word(closure, Closure.TAG), Tag.CLOSURE)):
        set_error(f, context, ErrorKind.TYPE, NOT_CALLABLE, closure)
        f.ret(NULL)
    row, captured = (
        f.field(symbol(_FUNCTIONS), f.mul(f.word(closure, Closure.FUNCTION), 2)),
        f.word(closure, Closure.COUNT),
    )
    with f.if_(f.differ(f.add(count, captured), f.word(row, 1))):
        set_error(f, context, ErrorKind.TYPE, WRONG_COUNT, f.sub(f.word(row, 1), captured), count)
        f.ret(NULL)
    arguments = f.require(f.call(f.pointer(context, Context.RECORD), PTR, context, f.word(row, 1)))
    f.call("memmove", PTR, arguments, f.field(records, 1), f.mul(count, WORD))
    f.call("memmove", PTR, f.field(arguments, count), f.field(closure, Closure.CAPTURED), f.mul(captured, WORD))
    f.ret(_call(f, context, f.pointer(row, 0), arguments))


def _binary(f: Body, operator: p.Operator, left: Value, right: Value) -> Value:
    match operator:
        case "floordiv":
            return _floor_divide(f, left, right)
        case "mod":
            return f.select(f.equal(right, 0), 0, f.sub(left, f.mul(_floor_divide(f, left, right), right)))
        case "min" | "max":
            return f.select(f.compare("slt" if operator == "min" else "sgt", left, right), left, right)
        case "saturating_add":
            total = f.add(left, right)
            return f.select(f.compare("slt", f.or_(f.or_(left, right), total), 0), SATURATED, total)
        case "saturating_mul":
            return _saturating_multiply(f, left, right)
        case _ if operator in _COMPARISONS:
            return f.cast("zext", f.compare(_COMPARISONS[operator], left, right), I64)
    return f.binary(operator, left, right)


@routine(I64, I64, I64)
def _floor_divide(f: Body, left: Value, right: Value) -> None:
    # The two divisors that can trap.
    f.ret_if(f.or_(f.equal(right, 0), f.equal(right, -1)), f.mul(left, right))
    remainder = f.binary("srem", left, right)
    rounds_down = f.and_(f.differ(remainder, 0), f.compare("slt", f.binary("xor", remainder, right), 0))
    f.ret(f.sub(f.binary("sdiv", left, right), f.cast("zext", rounds_down, I64)))


@routine(I64, I64, I64)
def _saturating_multiply(f: Body, left: Value, right: Value) -> None:
    pair = f.call("llvm.smul.with.overflow.i64", Type("{i64, i1}"), left, right)
    fails = f.or_(f.emit(I1, f"extractvalue {pair}, 1"), f.compare("slt", f.or_(left, right), 0))
    f.ret(f.select(fails, SATURATED, f.emit(I64, f"extractvalue {pair}, 0")))
