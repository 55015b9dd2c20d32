"""Reads one entry of the PTX that NVRTC emits into the structures of `machine.h`. What it does not know is an error.

Every operand becomes a register: the thread, the block, parameters and constants are registers that start with a value.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int32, c_int64, c_uint64
from dataclasses import dataclass, field
from enum import IntEnum

_KINDS = "SCALAR BRANCH EXIT LOAD STORE COMPARE_AND_SWAP COPY_ASYNC COMMIT WAIT BARRIER SHUFFLE LOAD_MATRIX MULTIPLY"
Kind = IntEnum("Kind", _KINDS, start=0)
SPACES = ("global", "shared", "local")

_SILENT = {"rn", "nc", "uni", "sync", "aligned", "volatile", "cg", "ca"}  # modifiers that change no result here
_SIMPLE = {"ret": Kind.EXIT, "exit": Kind.EXIT, "bar": Kind.BARRIER, "barrier": Kind.BARRIER}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_NUMBER = re.compile(r"-?\d+U?|0[xfd]\w+")


class Instruction(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 64),
        *((name, c_int32) for name in ("kind", "space", "guard", "is_negated", "bytes", "is_signed", "count")),
        ("operands", c_int32 * 16),
        ("offsets", c_int64 * 2),
        ("scalar", ctypes.c_void_p),
    )


class Kernel(ctypes.Structure):
    _fields_ = (
        ("instructions", ctypes.POINTER(Instruction)),
        ("constants", ctypes.POINTER(c_uint64)),
        *((name, c_int32) for name in ("size", "registers", "parameters", "constant_count")),
        *((name, c_int32) for name in ("shared_bytes", "local_bytes", "most_threads")),
        *((name, c_uint64) for name in ("launches", "shared_accesses", "bank_conflicts")),
        *((name, c_uint64) for name in ("sectors", "needed_sectors", "products")),
    )


@dataclass
class _Step:
    """An instruction whose operands are still text. `details` are further fields of an `Instruction`."""

    kind: Kind
    name: str
    operands: Sequence[str] = ()
    offsets: Sequence[int | str] = ()
    details: dict[str, int] = field(default_factory=dict)


def read_kernel(text: str, name: str, find_scalar: Callable[[bytes], int | None]) -> Kernel:
    entry = re.search(rf"\.entry {re.escape(name)}\((.*?)\)(.*?)\{{(.*?)\n\}}\n", text, re.DOTALL)
    threads = entry and re.search(r"\.maxntid (\d+)", entry[2])
    if not entry or not threads:
        raise ValueError(f"there is no entry {name} with a bound on its threads")
    parameters, body = re.findall(r"(\w+)\s*(?:,|$)", entry[1], re.MULTILINE), re.sub("//.*", "", entry[3])
    addresses, sizes = _variables(text, body)
    steps, labels = _steps(body)

    def value_of(operand: str) -> int | None:
        if not _NUMBER.fullmatch(operand):
            return addresses.get(operand)
        return int(re.sub("^0[fd]", "0x", operand.rstrip("U")), 0) % 2**64

    operands = dict.fromkeys(operand for guard, step in steps for operand in (*step.operands, guard.lstrip("!")))
    constants = {operand: value for operand in operands if (value := value_of(operand)) is not None}
    order = dict.fromkeys(("%tid.x", "%ctaid.x", *parameters, *constants, *operands))
    if special := [x for x in order if "." in x and x not in ("%tid.x", "%ctaid.x")]:
        raise NotImplementedError(f"the register {special[0]}")
    registers = {operand: number for number, operand in enumerate(order)}
    instructions = (Instruction * len(steps))()
    for at, (guard, step) in enumerate(steps):
        instructions[at] = Instruction(step.name.encode(), step.kind, **step.details)
        own = instructions[at]
        own.guard, own.is_negated = registers[guard.lstrip("!")] if guard else -1, guard.startswith("!")
        own.operands[: len(step.operands)] = [registers[operand] for operand in step.operands]
        own.offsets[: len(step.offsets)] = [labels[x] if isinstance(x, str) else x for x in step.offsets]
        own.scalar = find_scalar(own.name)
        if step.kind == Kind.SCALAR and not own.scalar:
            raise NotImplementedError(f"the instruction {step.name}")
    values = (c_uint64 * len(constants))(*constants.values())
    counts = len(steps), len(registers), len(parameters), len(constants)
    return Kernel(instructions, values, *counts, sizes["shared"], sizes["local"], int(threads[1]))


def _variables(text: str, body: str) -> tuple[dict[str, int], dict[str, int]]:
    """The address of each variable that `body` uses, and the bytes of each space."""
    addresses, sizes, used = {}, {"shared": 0, "local": 0}, set(re.findall(r"[\w$]+", body))
    declared = re.findall(r"\.(shared|local) \.align (\d+) \.\w(\d+) ([\w$]+)(?:\[(\d+)\])?", text)
    for space, alignment, bits, name, count in declared:
        if name in used:
            addresses[name] = sizes[space] + -sizes[space] % int(alignment)
            sizes[space] = addresses[name] + int(count or 1) * int(bits) // 8
    return addresses, sizes


def _steps(body: str) -> tuple[list[tuple[str, _Step]], dict[str, int]]:
    """Each step after its guard, and the number of the step at each label."""
    steps, labels = list[tuple[str, _Step]](), {}
    for statement in re.sub(r"^\s*(\$\w+):", r"\1:;", body, flags=re.MULTILINE).split(";"):
        statement = statement.lstrip("{} \t\n").rstrip()
        if statement.endswith(":"):
            labels[statement[:-1]] = len(steps)
        elif parts := re.fullmatch(r"(?:@(\S+)\s+)?([a-z]\S*)\s*(.*)", statement, re.DOTALL):
            groups = re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", parts[3], re.DOTALL)
            steps += [
                (parts[1] or "", step) for step in _translate(parts[2], [re.findall(r"[^][{},\s]+", x) for x in groups])
            ]
    return [*steps, ("", _Step(Kind.EXIT, "ret"))], labels


def _translate(opcode: str, groups: list[list[str]]) -> Iterator[_Step]:
    """Each group is a vector of registers, an address or a single operand."""
    words = [
        re.sub(r"^b(\d+)$", r"u\1", word) for word in opcode.replace("::cta", "").split(".") if word not in _SILENT
    ]
    name, flat = ".".join(words), [operand for group in groups for operand in group]
    bits = int(re.sub(r"\D", "", words[-1]) or 0)

    def scalar(name: str, *operands: str) -> _Step:
        return _Step(Kind.SCALAR, name, operands)

    def accessing(kind: Kind, addresses: Sequence[str], others: Sequence[str], **details: int) -> _Step:
        parts = [address.partition("+") for address in addresses]
        return _Step(
            kind, name, [*(base for base, _, _ in parts), *others], [int(x or 0) for _, _, x in parts], details
        )

    match words:
        case [op, *_] if op in _SIMPLE:
            yield _Step(_SIMPLE[op], name)
        case ["bra"]:
            yield _Step(Kind.BRANCH, name, offsets=flat)
        case ["ld", "param", type_] if "+" not in flat[1]:
            yield scalar(f"mov.{type_}", *flat)
        case ["ld" | "st" as op, space, *_, type_] if space in SPACES:
            address, values = groups[::-1] if op == "ld" else groups
            details = {"space": SPACES.index(space), "bytes": bits // 8, "is_signed": type_[0] == "s"}
            yield accessing(Kind.LOAD if op == "ld" else Kind.STORE, address, values, count=len(values), **details)
        case ["atom", "global", "cas", "u32"]:
            yield accessing(Kind.COMPARE_AND_SWAP, groups[1], [flat[0], *flat[2:]])
        case ["cp", "async", "shared", "global"]:
            yield accessing(Kind.COPY_ASYNC, flat[:2], flat[-1:], bytes=int(flat[2]))
        case ["cp", "async", "commit_group"]:
            yield _Step(Kind.COMMIT, name)
        case ["cp", "async", "wait_group"]:
            yield _Step(Kind.WAIT, name, details={"count": int(flat[0])})
        case ["shfl", "bfly", "u32"]:
            result, _, is_inside = flat[0].partition("|")
            yield _Step(Kind.SHUFFLE, name, [result, *flat[1:]])
            yield scalar("mov.u32", is_inside or "_", "1")
        case ["ldmatrix", *_]:
            yield accessing(Kind.LOAD_MATRIX, groups[1], groups[0], count=len(groups[0]))
        case ["mma", *_]:
            yield _Step(Kind.MULTIPLY, name, flat)
        case ["cvta", *_]:  # each space has its own addresses, and no access is generic
            yield scalar(f"mov.{words[-1]}", *flat)
        case ["mov", type_] if len(parts := groups[0]) > 1:
            for at, part in enumerate(parts):
                yield scalar(f"shr.{type_}", part, flat[-1], str(at * bits // len(parts)))
        case ["mov", type_] if len(parts := groups[1]) > 1:
            for at, part in enumerate(parts):
                width = bits // len(parts)
                yield scalar(f"bfi.{type_}", flat[0], part, flat[0], str(at * width), str(width))
        case [op, "pred"]:  # only the lowest bit of a predicate is read
            yield scalar(f"{op}.u32", *flat)
        case ["setp", comparison, type_] if len(flat) == 3:
            yield scalar(f"setp.{_UNSIGNED.get(comparison, comparison)}.{type_}", *flat)
        case ["setp", *_]:
            raise NotImplementedError(f"the instruction {opcode} {', '.join(flat)}")
        case _:
            yield scalar(name, *flat)
