"""Emits LLVM IR for expressions that are vectorized, flattened and free of math functions.

A bool is an `i1` in registers and a byte in memory. A half is its 16 bits. No fast-math flag is ever set, and no
alignment is assumed, since a view may start at any byte.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import reduce

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.kernel.cost import on_stack
from supple.kernel.expr import Apply, Buffer, Cast, Checked, Const, Expr, Index, Lane, Load, Storage, Var
from supple.kernel.scalar import constant_value
from supple.kernel.vector_math.dots import DOTS
from supple.native import abi
from supple.native.builder import (
    F16,
    F32,
    F64,
    I1,
    I8,
    I16,
    I32,
    I64,
    PTR,
    VOID,
    Type,
    Value,
    constant,
    poison,
    vector_constant,
)
from supple.nodes import post_order
from supple.targets.cpu.instructions import select_instruction
from supple.targets.cpu.machine import CPU
from supple.targets.cpu.motion import KernelFunction

_INTEGERS = {8: I8, 16: I16, 32: I32, 64: I64}
_ERRORS = {
    "ValueError": abi.ErrorKind.VALUE,
    "IndexError": abi.ErrorKind.INDEX,
    "ZeroDivisionError": abi.ErrorKind.ZERO_DIVISION,
}
_FLOAT_INTRINSICS = {"abs": "fabs", "round": "roundeven"}


def memory_type(dtype: str) -> Type:
    return {"float32": F32, "float64": F64}.get(dtype) or _INTEGERS[dtypes.BITS[dtype]]


def register_type(dtype: str) -> Type:
    return I1 if dtype == "bool" else memory_type(dtype)


def _operands(node: Expr) -> tuple[Expr, ...]:
    return node.operands[1:] if isinstance(node, Load) and isinstance(node.indices[0], Index) else node.operands


class ExprEmitter:
    """Emits into `f`. `names` holds the address of each buffer, and the value of each symbol and variable."""

    def __init__(self, f: KernelFunction, team: Value, cpu: CPU, may_overlap: bool) -> None:
        self.f, self.team, self.cpu, self.may_overlap = f, team, cpu, may_overlap
        self.names: dict[Hashable, Value] = {}
        self.unrolled: dict[Symbol, int] = {}
        self._orders: dict[tuple[Expr, ...], list[Expr]] = {}  # each copy of an unrolled loop asks again

    def team_field(self, field: abi.Team, type_: Type) -> Value:
        return self.f.load(type_, self.f.gep(self.team, field * abi.WORD))

    def widen(self, value: Value, lanes: int) -> Value:
        return value if value.type.lanes == lanes else self.f.splat(value, lanes)

    def values(self, *roots: Expr) -> dict[Expr, Value]:
        """Emits every node, but for the offsets that `address` works out by itself."""
        if roots not in self._orders:
            self._orders[roots] = list(post_order(roots, _operands))
        known: dict[Expr, Value] = {}
        for node in self._orders[roots]:
            known[node] = self._node(node, known)
        return known

    def value(self, root: Expr) -> Value:
        return self.values(root)[root]

    def _node(self, node: Expr, known: dict[Expr, Value]) -> Value:
        match node:
            case Const(number, dtype):
                if dtypes.is_half(dtype):
                    return constant(I16, int(dtypes.to_numpy(dtype).type(number).view("int16")))
                return constant(register_type(dtype), number)
            case Index(dim):
                return self.index(dim)
            case Var():
                return self.names[node]
            case Lane(numbers):
                return vector_constant(I64, numbers)
            case Load():
                return self._load(node, known)
            case Cast(Load(buffer, (offset,), width, None), dtype, True) if width > node.lanes:
                type_ = register_type(dtype).vector(node.lanes)
                return self._read(buffer, type_, self.address(buffer, offset, known))
            case Cast(source, dtype, True):
                return self.f.cast("bitcast", known[source], register_type(dtype).vector(node.lanes))
            case Cast(source, dtype, False):
                return self._convert(known[source], source.dtype, dtype)
            case Apply(op, args):
                operands = [self.widen(known[arg], node.lanes) for arg in args]
                if op == "select":
                    return self.f.select(*operands)
                if op in DOTS:
                    return self._dot(op, *operands)
                if dtypes.is_float(args[0].dtype):
                    return self._float(op, args, operands)
                return self._integer(op, dtypes.is_signed(args[0].dtype), operands)
            case Checked(result):
                self._check(node, known)
                return self.widen(known[result], node.lanes)
        raise AssertionError(f"{node} is left after lowering")

    def index(self, dim: Dim) -> Value:
        variable, offset = self._split(dim)
        if variable is None:
            return constant(I64, offset)
        return self.f.add(variable, offset) if offset else variable

    def _split(self, dim: Dim) -> tuple[Value | None, int]:
        """The part that is known only at run time, and the constant, in which the copies of a loop differ."""
        if isinstance(dim, int):
            return None, dim
        offset, parts = 0, []
        for monomial, scale in arith.terms(dim):
            factors = []
            for atom in monomial:
                if isinstance(factor := self._atom(atom), int):
                    scale *= factor
                else:
                    factors.append(factor)
            if not factors:
                offset += scale
            elif scale:
                parts.append((tuple(factors), scale))
        if not parts:
            return None, offset
        f, key = self.f, tuple(parts)
        if key not in f.known:
            # What varies least comes first, so that it can leave the inner loops.
            products = (
                reduce(f.mul, sorted([*xs, *[constant(I64, scale)] * (scale != 1)], key=f.depth)) for xs, scale in parts
            )
            f.remember(key, reduce(f.add, sorted(products, key=f.depth)))
        return f.known[key], offset

    def _atom(self, atom: arith.Sym) -> Value | int:
        if isinstance(atom, Symbol):
            return self.unrolled[atom] if atom in self.unrolled else self.names[atom]
        assert isinstance(atom, arith.Binary)
        if atom.symbols <= self.unrolled.keys() and not arith.symbols(atom.right):
            return int(arith.evaluate(atom, self.unrolled))
        a, b = self.index(atom.left), self.index(atom.right)
        if isinstance(atom, arith.Min | arith.Max):
            return self.f.intrinsic("smin" if isinstance(atom, arith.Min) else "smax", a, b)
        is_quotient = isinstance(atom, arith.FloorDiv)
        signed = not (arith.prove_le(0, atom.left) and arith.prove_le(0, atom.right))
        if not signed and isinstance(atom.right, int):
            return self.f.binary("udiv" if is_quotient else "urem", a, b)
        return self._divide("floordiv" if is_quotient else "floormod", signed, a, b)

    # Memory

    def address(self, buffer: Storage, offset: Expr, known: dict[Expr, Value]) -> Value:
        """A pointer, or a vector of them if the offset has lanes."""
        f, pointer, element = self.f, self.names[buffer], memory_type(buffer.dtype)
        if isinstance(offset, Index):
            variable, fixed = self._split(offset.value)
            if variable is not None:
                pointer = f.gep(pointer, variable, element)
                if self.unrolled:
                    # The copies then count as one access to LLVM's strength reduction, which is slow with many.
                    pointer = f.compute(PTR, f"freeze {pointer}")
            return f.gep(pointer, fixed, element)
        if isinstance(offset, Apply) and offset.op == "add" and offset.args[0].lanes < offset.lanes:
            pointer, offset = f.gep(pointer, known[offset.args[0]], element), offset.args[1]
        return f.gep(pointer, known[offset], element)

    def _read(self, buffer: Storage, type_: Type, pointer: Value) -> Value:
        return self.f.load(type_, pointer, 1) if self.may_overlap else self.f.read(buffer, type_, pointer)

    def _load(self, node: Load, known: dict[Expr, Value]) -> Value:
        f, type_ = self.f, memory_type(node.dtype).vector(node.lanes)
        mask = None if node.mask is None else known[node.mask]
        if node.width < node.lanes and mask is None:
            value = self._gather(node, type_, known)
            return f.compare("ne", value, 0) if node.dtype == "bool" else value
        pointer = self.address(node.buffer, node.indices[0], known)
        if mask is None:
            value = self._read(node.buffer, type_, pointer)
        elif node.width < node.lanes:
            pointers, mask = self.widen(pointer, node.lanes), self.widen(mask, node.lanes)
            align, zero = constant(I32, 1), constant(type_, 0)
            value = f.call(f"llvm.masked.gather.{type_.suffix}.v{node.lanes}p0", type_, pointers, align, mask, zero)
        elif mask.type.lanes > 1:
            value = self._masked_load(type_, pointer, mask)
        else:
            value = self._read(
                node.buffer, type_, f.select(mask, pointer, f.module.data(bytes(16 * self.cpu.lanes), 8))
            )
        return f.compare("ne", value, 0) if node.dtype == "bool" else value

    def _gather(self, node: Load, type_: Type, known: dict[Expr, Value]) -> Value:
        f, lanes = self.f, node.lanes
        match node.indices[0]:
            case Apply("add", (first, Lane(offsets))) if first.lanes == 1:
                base = self.address(node.buffer, first, known)
                # Two loads and a shuffle do if the elements lie close. A local buffer is read in the vectors that it
                # was written in, which keeps it in registers.
                starts = [min(offsets), max(offsets) - lanes + 1]
                if (
                    isinstance(node.buffer, Buffer)
                    and on_stack(node.buffer)
                    and (at := constant_value(first)) is not None
                ):
                    starts = [end - (end + int(at)) % lanes for end in (min(offsets), max(offsets))]
                if starts[0] <= starts[1] and all(x < starts[0] + lanes or x >= starts[1] for x in offsets):
                    low, high = (self._read(node.buffer, type_, f.gep(base, start, type_.scalar)) for start in starts)
                    picks = [x - starts[0] if x < starts[0] + lanes else x - starts[1] + lanes for x in offsets]
                    return f.shuffle(low, high, picks)
                if len(set(offsets)) == (span := max(offsets) - min(offsets) + 1) < lanes and span > 1:
                    few = self._read(node.buffer, type_.vector(span), f.gep(base, min(offsets), type_.scalar))
                    return f.shuffle(few, None, [x - min(offsets) for x in offsets])
                places = [f.gep(base, offset, type_.scalar) for offset in offsets]
            case _:
                pointers = self.address(node.buffer, node.indices[0], known)
                places = [f.extract(pointers, lane) for lane in range(lanes)]
        # Scalar loads beat the gather instruction on most processors.
        value = poison(type_)
        for lane, place in enumerate(places):
            value = f.insert(value, self._read(node.buffer, type_.scalar, place), lane)
        return value

    def _masked_load(self, type_: Type, pointer: Value, mask: Value) -> Value:
        f, half = self.f, type_.lanes // 2
        if type_.bits * type_.lanes <= self.cpu.register_bits or half == 1:
            return f.call(
                f"llvm.masked.load.{type_.suffix}.p0", type_, pointer, constant(I32, 1), mask, constant(type_, 0)
            )
        # When LLVM 22 splits a masked load itself and finds one half's mask all false, it loads that half unmasked.
        low, high = (
            self._masked_load(
                type_.vector(half), f.gep(pointer, at, type_.scalar), f.shuffle(mask, None, range(at, at + half))
            )
            for at in (0, half)
        )
        return f.shuffle(low, high, range(type_.lanes))

    def store(self, dtype: str, pointer: Value, value: Value, mask: Value | None) -> None:
        f, lanes = self.f, value.type.lanes
        value = f.cast("zext", value, memory_type(dtype).vector(lanes))
        if mask is None and pointer.type.lanes == 1:
            f.store(value, pointer, 1)
            return
        mask = constant(I1.vector(lanes), 1) if mask is None else self.widen(mask, lanes)
        suffix = value.type.suffix
        name = f"store.{suffix}.p0" if pointer.type.lanes == 1 else f"scatter.{suffix}.v{lanes}p0"
        f.call(f"llvm.masked.{name}", VOID, value, pointer, constant(I32, 1), mask)

    def _check(self, node: Checked, known: dict[Expr, Value]) -> None:
        f, lanes = self.f, node.condition.lanes
        failed = f.cast("bitcast", f.not_(known[node.condition]), Type(f"i{lanes}"))
        with f.if_(f.compare("ne", failed, 0), likely=False), f.region():
            first = f.call("llvm.cttz.i64", I64, f.cast("zext", failed, I64), constant(I1, 0))
            details = [known[x] if x.lanes == 1 else f.extract(known[x], first) for x in node.details]
            template = "{int}".join(map(abi.escape, node.message.split("{}", len(details))))
            arguments: list[Value | int] = [_ERRORS[node.error], f.module.string(template), *details, 0, 0]
            f.call(self.team_field(abi.Team.FAIL, PTR), VOID, self.team, *arguments[:4])
            f.ret()
        f.mark_check()

    # Arithmetic

    def _convert(self, value: Value, source: str, dtype: str) -> Value:
        f, lanes = self.f, value.type.lanes
        type_, signed = register_type(dtype).vector(lanes), dtypes.is_signed(source)
        if source == "float16":
            return f.cast("fpext", f.cast("bitcast", value, F16.vector(lanes)), type_)
        if dtype == "float16":
            return f.cast("bitcast", f.cast("fptrunc", value, F16.vector(lanes)), type_)
        if dtype == "bool":
            return f.compare("une" if dtypes.is_float(source) else "ne", value, 0)
        narrows = type_.scalar.bits < value.type.scalar.bits
        if dtypes.is_float(dtype):
            if dtypes.is_float(source):
                return f.cast("fptrunc" if narrows else "fpext", value, type_)
            return f.cast("sitofp" if signed else "uitofp", value, type_)
        if dtypes.is_float(source):
            # Through a signed integer that holds every value of `dtype`. Out of range gives some value, not poison.
            wide = (I64 if dtype in ("int64", "uint32", "uint64") else I32).vector(lanes)
            whole = f.cast("fptoui" if dtype == "uint64" else "fptosi", value, wide)
            return f.cast("trunc", f.compute(wide, f"freeze {whole}"), type_)
        return f.cast("trunc" if narrows else "sext" if signed else "zext", value, type_)

    def _dot(self, op: str, left: Value, right: Value, sums: Value) -> Value:
        f, lanes = self.f, sums.type.lanes
        row = select_instruction(self.cpu, op, lanes)
        assert row is not None
        if 32 * lanes > row.bits:
            halves = range(lanes // 2), range(lanes // 2, lanes)
            low, high = (self._dot(op, *(f.shuffle(x, None, half) for x in (left, right, sums))) for half in halves)
            return f.shuffle(low, high, range(lanes))
        numbers = [f.cast("bitcast", x, row.element.vector(row.bits // row.element.bits)) for x in (left, right)]
        if row.addends is None:
            return f.call(f"llvm.{row.intrinsic}", sums.type, sums, *numbers)
        type_ = row.addends.vector(row.bits // row.addends.bits)
        total = f.add(f.cast("bitcast", sums, type_), f.call(f"llvm.{row.intrinsic}", type_, *numbers))
        # Without the fence LLVM regroups the additions of an unrolled loop, and runs out of registers.
        return f.cast(
            "bitcast", f.intrinsic("arithmetic.fence", f.cast("bitcast", total, F32.vector(lanes))), sums.type
        )

    def _float(self, op: str, args: tuple[Expr, ...], operands: list[Value]) -> Value:
        f = self.f
        match op, operands:
            case "add" | "sub" | "mul" | "div", [a, b]:
                return f.binary(f"f{op}", a, b)
            case "neg", [a]:
                return f.compute(a.type, f"fneg {a}")
            case "eq" | "ne" | "lt" | "le", [a, b]:
                return f.compare("une" if op == "ne" else f"o{op}", a, b)
            case "min" | "max", [a, b]:
                # `a` if it is the better one, else `b`, so a NaN in `b` comes through. One in `a` needs a test.
                is_number = [isinstance(arg, Const) and arg.value == arg.value for arg in args]
                a, b = (b, a) if is_number[1] else (a, b)
                better = f.select(f.compare("olt" if op == "min" else "ogt", a, b), a, b)
                return better if any(is_number) else f.select(f.compare("uno", a, a), a, better)
            case "fma", [a, b, c] if not self.cpu.has("fma"):
                return f.add(f.mul(a, b), c)
        return f.intrinsic(_FLOAT_INTRINSICS.get(op, op), *operands)

    def _integer(self, op: str, signed: bool, operands: list[Value]) -> Value:
        f, sign = self.f, "s" if signed else "u"
        match op, operands:
            case "neg", [a]:
                return f.sub(0, a)
            case "abs", [a]:
                return f.intrinsic("smax", a, f.sub(0, a)) if signed else a
            case "not", [a]:
                return f.not_(a)
            case "min" | "max", [a, b]:
                return f.intrinsic(sign + op, a, b)
            case "eq" | "ne" | "lt" | "le", [a, b]:
                return f.compare(op if op in ("eq", "ne") else sign + op, a, b)
            case "floordiv" | "floormod" | "truncdiv" | "truncmod", [a, b]:
                return self._divide(op, signed, a, b)
            case "shift_right", [a, b] if signed:
                return f.binary("ashr", a, f.intrinsic("umin", b, a.type.scalar.bits - 1))
            case "shift_left" | "shift_right", [a, b]:
                shifted = f.binary("shl" if op == "shift_left" else "lshr", a, b)
                return f.select(f.compare("ult", b, a.type.scalar.bits), shifted, 0)
        return f.binary(op, operands[0], operands[1])

    def _divide(self, op: str, signed: bool, a: Value, b: Value) -> Value:
        """Never traps: a divisor of 0 or -1 is replaced by 1, and the result put right."""
        f = self.f
        by_zero = f.compare("eq", b, 0)
        by_minus_one = f.compare("eq", b, -1) if signed else by_zero
        divisor = f.select(f.or_(by_zero, by_minus_one), 1, b)
        quotient = f.binary("sdiv" if signed else "udiv", a, divisor)
        remainder = f.binary("srem" if signed else "urem", a, divisor)
        if signed and op.startswith("floor"):
            rounded_up = f.and_(f.compare("ne", remainder, 0), f.compare("slt", f.binary("xor", remainder, b), 0))
            quotient = f.select(rounded_up, f.sub(quotient, 1), quotient)
            remainder = f.select(rounded_up, f.add(remainder, b), remainder)
        if op.endswith("mod"):
            return remainder
        return f.select(by_zero, 0, f.select(by_minus_one, f.sub(0, a), quotient) if signed else quotient)
