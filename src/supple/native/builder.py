"""A thin builder of textual LLVM IR. Each method appends one line, and LLVM's parser does the checking.

    module = Module()
    f = module.function("total", F32, [PTR, I64])
    data, count = f.parameters
    with f.for_range(0, count, carried=[constant(F32, 0)]) as loop:
        loop.next = [f.add(loop.carried[0], f.load(F32, f.gep(data, loop.index, F32)))]
    f.ret(loop.results[0])

A Python number may stand for an operand. It takes the type of the operand beside it, or else `i64`.
A module's text names no triple. So one that calls no system compiles for any 64-bit target.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from supple.native.values import (
    BF16,
    F16,
    F32,
    F64,
    I1,
    I8,
    I16,
    I32,
    I64,
    NULL,
    PTR,
    VOID,
    Type,
    Value,
    constant,
    poison,
    quoted,
    symbol,
    vector_constant,
)

__all__ = [
    "BF16", "F16", "F32", "F64", "I1", "I8", "I16", "I32", "I64", "NULL", "PTR", "VOID",
    "Branches", "Function", "Loop", "Module", "Operand", "Type", "Value", "Variable",
    "constant", "poison", "symbol", "vector_constant",
]  # fmt: skip

Operand = Value | int | float


class Module:
    """Functions and globals. `str(module)` is its LLVM IR."""

    def __init__(self, triple: str | None = None, *, is_optimized: bool = False) -> None:
        self.is_optimized = is_optimized
        """Whether its functions need only their stack slots turned into registers, and their constants folded."""
        self.triple = triple
        """For the few routines that depend on it, if it is not this machine's."""
        self._definitions: dict[str, Function | str] = {}
        self._declarations: dict[str, str] = {}
        self._data: dict[tuple[bytes, int], Value] = {}

    def function(
        self,
        name: str,
        returns: Type,
        parameters: Sequence[Type | tuple[Type, str]],
        *,
        linkage: str = "",
        attributes: Sequence[str] = (),
    ) -> Function:
        """Starts a function. A parameter is a type, or a type and its attributes: `(PTR, "noalias readonly")`.

        `linkage` is "" (exported) or "internal". `attributes` are such as `'"min-legal-vector-width"="512"'`.
        """
        return Function(self, name, returns, parameters, linkage, attributes)

    @property
    def lines(self) -> int:
        """About the size of its functions."""
        return sum(x.lines for x in self._definitions.values() if isinstance(x, Function))

    def __contains__(self, name: str) -> bool:
        return name in self._definitions

    def define(self, name: str, definition: Function | str) -> None:
        assert name not in self, f"{name} is defined twice"
        self._definitions[name] = definition

    def declare(self, name: str, returns: Type = VOID, parameters: Sequence[Type] = ()) -> Value:
        """The address of a function, which is external unless this module defines it, before or after."""
        address = symbol(name)
        if name not in self._declarations:
            self._declarations[name] = f"declare {returns} {address.text}({', '.join(map(str, parameters))})"
        return address

    def data(self, data: bytes, align: int = 1) -> Value:
        """The address of constant bytes. Equal ones are shared."""
        if (data, align) not in self._data:
            self._data[data, align] = self._private(f"[{len(data)} x i8] c{quoted(data)}", align)
        return self._data[data, align]

    def string(self, text: str) -> Value:
        """The address of `text` as a NUL-terminated UTF-8 string."""
        return self.data(text.encode(errors="backslashreplace") + b"\0")

    def table(self, element: Type, values: Sequence[Value]) -> Value:
        """The address of a constant array of constants or symbols."""
        return self._private(f"[{len(values)} x {element}] [{', '.join(map(str, values))}]", 64)

    def variable(self, name: str, size: int, *, linkage: str = "") -> Value:
        """Defines `size` writable bytes, zeroed and 64-byte aligned."""
        address = symbol(name)
        self.define(name, f"{address.text} = {linkage} global [{size} x i8] zeroinitializer, align 64")
        return address

    def _private(self, initializer: str, align: int) -> Value:
        name = f".constant{len(self._definitions)}"
        self.define(name, f"@{name} = private unnamed_addr constant {initializer}, align {align}")
        return Value(PTR, f"@{name}")

    def __str__(self) -> str:
        externals = (text for name, text in self._declarations.items() if name not in self)
        return "\n".join([*externals, *map(str, self._definitions.values()), ""])


@dataclass(slots=True)
class Loop:
    """A counted loop. Its body reads `index` and `carried` and sets `next`; the code after it reads `results`."""

    index: Value
    carried: list[Value]
    next: Sequence[Value]
    results: list[Value]


@dataclass(slots=True)
class Branches:
    """The two arms of an `if_else`. Each is a `with` block that may extend the list it is given with its results."""

    then: AbstractContextManager[list[Value]]
    otherwise: AbstractContextManager[list[Value]]
    results: list[Value] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Variable:
    """A mutable local in a stack slot, which the optimiser turns into registers."""

    function: Function
    type: Type
    address: Value

    def get(self) -> Value:
        return self.function.load(self.type, self.address)

    def set(self, value: Operand) -> None:
        self.function.store(_typed(value, self.type), self.address)


class Function:
    """A function under construction. Instructions go to the end of the current `block`."""

    def __init__(
        self,
        module: Module,
        name: str,
        returns: Type,
        parameters: Sequence[Type | tuple[Type, str]],
        linkage: str,
        attributes: Sequence[str],
    ) -> None:
        described = [parameter if isinstance(parameter, tuple) else (parameter, "") for parameter in parameters]
        self.module, self.returns, self.address = module, returns, symbol(name)
        self.parameters = [Value(type, f"%p{index}") for index, (type, _) in enumerate(described)]
        self.block = "entry"
        signature = ", ".join(f"{type} {marks} %p{index}" for index, (type, marks) in enumerate(described))
        self._head = f"define {linkage} {returns} {self.address.text}({signature}) nounwind {' '.join(attributes)} {{"
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._names = 0
        self._terminated = False
        module.define(name, self)

    def __str__(self) -> str:
        ending = [] if self._terminated else ["ret void" if self.returns == VOID else "unreachable"]
        return "\n  ".join([self._head + "\nentry:", *self._allocas, *self._lines, *ending]) + "\n}"

    @property
    def lines(self) -> int:
        return len(self._lines)

    def emit(self, type: Type, instruction: str) -> Value:
        """Appends any instruction, given as text, whose result has `type`."""
        if type == VOID:
            self._lines.append(instruction)
            return Value(VOID, "")
        result = self._register(type)
        self._lines.append(f"{result.text} = {instruction}")
        return result

    def compute(self, type: Type, instruction: str) -> Value:
        """As `emit`, for an instruction whose only effect is its result."""
        return self.emit(type, instruction)

    def _register(self, type: Type) -> Value:
        self._names += 1
        return Value(type, f"%v{self._names}")

    # Arithmetic

    def binary(self, opcode: str, left: Operand, right: Operand, flags: str = "") -> Value:
        """Any of LLVM's binary instructions, with flags such as "nsw" or "contract"."""
        left, right = _pair(left, right)
        return self.compute(left.type, f"{opcode} {flags + ' ' if flags else ''}{left}, {right.text}")

    def add(self, left: Operand, right: Operand, flags: str = "") -> Value:
        return self._arithmetic("add", left, right, flags)

    def sub(self, left: Operand, right: Operand, flags: str = "") -> Value:
        return self._arithmetic("sub", left, right, flags)

    def mul(self, left: Operand, right: Operand, flags: str = "") -> Value:
        return self._arithmetic("mul", left, right, flags)

    def _arithmetic(self, opcode: str, left: Operand, right: Operand, flags: str) -> Value:
        left, right = _pair(left, right)
        return self.binary("f" + opcode if left.type.is_float else opcode, left, right, flags)

    def and_(self, left: Operand, right: Operand) -> Value:
        return self.binary("and", left, right)

    def or_(self, left: Operand, right: Operand) -> Value:
        return self.binary("or", left, right)

    def not_(self, value: Value) -> Value:
        return self.binary("xor", value, -1)

    def compare(self, predicate: str, left: Operand, right: Operand) -> Value:
        """`icmp` or `fcmp`, by the operands' type, with LLVM's predicate: "eq", "slt", "ult", "olt", "une"..."""
        left, right = _pair(left, right)
        opcode = "fcmp" if left.type.is_float else "icmp"
        return self.compute(I1.vector(left.type.lanes), f"{opcode} {predicate} {left}, {right.text}")

    def cast(self, opcode: str, value: Value, type: Type) -> Value:
        """Any of LLVM's casts: "sext", "trunc", "bitcast", "sitofp"... A cast to the same type is no instruction."""
        return value if value.type == type else self.compute(type, f"{opcode} {value} to {type}")

    def select(self, condition: Value, then: Operand, otherwise: Operand) -> Value:
        then, otherwise = _pair(then, otherwise)
        return self.compute(then.type, f"select {condition}, {then}, {otherwise}")

    # Vectors

    def splat(self, value: Value, lanes: int) -> Value:
        if lanes == 1:
            return value
        type = value.type.vector(lanes)
        if value.text[0] not in "%@":
            return Value(type, f"splat ({value})")
        first = self.insert(poison(type), value, 0)
        return self.compute(type, f"shufflevector {first}, {type} poison, {I32.vector(lanes)} zeroinitializer")

    def shuffle(self, first: Value, second: Value | None, lanes: Sequence[int]) -> Value:
        """The given two or more lanes of `first` followed by `second`."""
        operands = f"{first}, {second or poison(first.type)}, {vector_constant(I32, lanes)}"
        return self.compute(first.type.vector(len(lanes)), f"shufflevector {operands}")

    def insert(self, vector: Value, value: Value, lane: Operand) -> Value:
        return self.compute(vector.type, f"insertelement {vector}, {value}, {_typed(lane, I64)}")

    def extract(self, vector: Value, lane: Operand) -> Value:
        return self.compute(vector.type.scalar, f"extractelement {vector}, {_typed(lane, I64)}")

    # Memory

    def gep(self, pointer: Value, offset: Operand, element: Type = I8) -> Value:
        """`pointer` advanced by `offset` elements: by default, bytes. A vector of offsets gives a vector."""
        if offset == 0:
            return pointer
        offset = _typed(offset, I64)
        return self.compute(PTR.vector(offset.type.lanes), f"getelementptr {element}, {pointer}, {offset}")

    def load(self, type: Type, pointer: Value, align: int = 0, *, ordering: str = "") -> Value:
        """`align` defaults to the size of one lane. An `ordering` such as "acquire" makes the access atomic."""
        return self.emit(type, f"load {'atomic ' if ordering else ''}{type}, {_access(pointer, type, align, ordering)}")

    def store(self, value: Value, pointer: Value, align: int = 0, *, ordering: str = "") -> None:
        self.emit(
            VOID, f"store {'atomic ' if ordering else ''}{value}, {_access(pointer, value.type, align, ordering)}"
        )

    def alloca(self, type: Type, count: int = 1, align: int = 0) -> Value:
        """Stack memory, reserved once in the entry block wherever this is called."""
        result = self._register(PTR)
        self._allocas.append(f"{result.text} = alloca [{count} x {type}]" + (f", align {align}" if align else ""))
        return result

    def variable(self, initial: Operand) -> Variable:
        initial = _typed(initial, I64)
        variable = Variable(self, initial.type, self.alloca(initial.type))
        variable.set(initial)
        return variable

    def atomic(self, operation: str, pointer: Value, value: Operand, ordering: str = "seq_cst") -> Value:
        """Applies "add", "sub", "xchg"... to memory, and gives the value before."""
        value = _typed(value, I64)
        return self.emit(value.type, f"atomicrmw {operation} {pointer}, {value} {ordering}")

    def compare_exchange(self, pointer: Value, expected: Operand, new: Operand) -> Value:
        """Stores `new` if memory holds `expected`, and gives whether it did."""
        expected, new = _pair(expected, new)
        pair = self.emit(Type(f"{{{new.type}, i1}}"), f"cmpxchg {pointer}, {expected}, {new} seq_cst seq_cst")
        return self.emit(I1, f"extractvalue {pair}, 1")

    def fence(self, ordering: str) -> None:
        self.emit(VOID, f"fence {ordering}")

    # Calls

    def call(self, callee: Value | str, returns: Type, *arguments: Operand, flags: str = "") -> Value:
        """Calls a pointer, or a function or intrinsic by name, which is declared on first use."""
        values = [_typed(argument, I64) for argument in arguments]
        if isinstance(callee, str):
            callee = self.module.declare(callee, returns, [value.type for value in values])
        return self.emit(
            returns, f"call {flags + ' ' if flags else ''}{returns} {callee.text}({', '.join(map(str, values))})"
        )

    def intrinsic(self, name: str, first: Value, *others: Operand) -> Value:
        """An intrinsic whose operands and result all have one type: "fma", "smin", "sqrt"..."""
        operands = [first, *(_typed(other, first.type) for other in others)]
        callee = self.module.declare(f"llvm.{name}.{first.type.suffix}", first.type, [x.type for x in operands])
        return self.compute(first.type, f"call {first.type} {callee.text}({', '.join(map(str, operands))})")

    # Unstructured control flow

    def new_block(self, hint: str = "block") -> str:
        self._names += 1
        return f"{hint}{self._names}"

    def begin(self, block: str) -> None:
        """Continues in `block`. The current block falls through to it, unless it has ended."""
        self.branch(block)
        self._lines.append(f"{block}:")
        self.block, self._terminated = block, False

    def branch(self, block: str) -> None:
        self._terminate(f"br label %{block}")

    def branch_if(self, condition: Value, then: str, otherwise: str, likely: bool | None = None) -> None:
        weights = (
            "" if likely is None else f', !prof !{{!"branch_weights", i32 {2000**likely}, i32 {2000 ** (not likely)}}}'
        )
        self._terminate(f"br {condition}, label %{then}, label %{otherwise}{weights}")

    def ret(self, value: Operand | None = None) -> None:
        self._terminate("ret void" if value is None else f"ret {_typed(value, self.returns)}")

    def phi(self, incoming: Sequence[tuple[Value, str]]) -> Value:
        """Merges values, each given with the block that it comes from."""
        return self.emit(incoming[0][0].type, _phi(incoming))

    def _terminate(self, instruction: str) -> None:
        if not self._terminated:
            self._lines.append(instruction)
            self._terminated = True

    # Structured control flow. A body may end with `ret` or `branch`.

    @contextmanager
    def if_(self, condition: Value, *, likely: bool | None = None) -> Iterator[None]:
        then, after = self.new_block("then"), self.new_block("endif")
        self.branch_if(condition, then, after, likely)
        self.begin(then)
        yield
        self.begin(after)

    @contextmanager
    def if_else(self, condition: Value) -> Iterator[Branches]:
        """Both arms must be entered.

        with f.if_else(condition) as branches:
            with branches.then as results:
                results.append(x)
            with branches.otherwise as results:
                results.append(y)
        (merged,) = branches.results
        """
        then, otherwise, after = self.new_block("then"), self.new_block("else"), self.new_block("endif")
        arrivals: list[list[tuple[Value, str]]] = []

        @contextmanager
        def arm(block: str) -> Iterator[list[Value]]:
            results: list[Value] = []
            self.begin(block)
            yield results
            if not self._terminated:
                arrivals.append([(result, self.block) for result in results])
            self.branch(after)

        self.branch_if(condition, then, otherwise)
        branches = Branches(arm(then), arm(otherwise))
        yield branches
        self.begin(after)
        branches.results = [self.phi(incoming) for incoming in zip(*arrivals, strict=True)]

    @contextmanager
    def for_range(
        self, start: Operand, stop: Operand, step: Operand = 1, *, carried: Sequence[Value] = ()
    ) -> Iterator[Loop]:
        """Counts up while the index is below `stop`, perhaps not at all, with `carried` values in registers."""
        start, stop = _pair(start, stop)
        head, body, latch, after = (self.new_block(hint) for hint in ("for", "body", "next", "endfor"))
        before, initial = self.block, [start, *carried]
        self.begin(head)
        # The phis name values that the body has yet to make, so their lines are filled in afterwards.
        first_phi = len(self._lines)
        self._lines += [""] * len(initial)
        index, *values = phis = [self._register(value.type) for value in initial]
        self.branch_if(self.compare("slt", index, stop), body, after)
        self.begin(body)
        loop = Loop(index, values, values, values)
        yield loop
        self.begin(latch)
        following = [self.add(index, step, "nsw"), *loop.next]
        for line, (phi, first, later) in enumerate(zip(phis, initial, following, strict=True), first_phi):
            self._lines[line] = f"{phi.text} = {_phi([(first, before), (later, latch)])}"
        self.branch(head)
        self.begin(after)

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[str]:
        """Repeats while the code that `condition` emits gives true. Branch to the yielded block to leave early."""
        head, body, after = self.new_block("while"), self.new_block("body"), self.new_block("endwhile")
        self.begin(head)
        self.branch_if(condition(), body, after)
        self.begin(body)
        yield after
        self.branch(head)
        self.begin(after)


def _typed(operand: Operand, type: Type) -> Value:
    return operand if isinstance(operand, Value) else constant(type, operand)


def _pair(left: Operand, right: Operand) -> tuple[Value, Value]:
    left = _typed(left, right.type if isinstance(right, Value) else I64)
    return left, _typed(right, left.type)


def _access(pointer: Value, type: Type, align: int, ordering: str) -> str:
    return f"{pointer}{' ' + ordering if ordering else ''}, align {align or max(type.bits // 8, 1)}"


def _phi(incoming: Sequence[tuple[Value, str]]) -> str:
    return f"phi {incoming[0][0].type} " + ", ".join(f"[{value.text}, %{block}]" for value, block in incoming)
