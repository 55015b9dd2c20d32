"""LLVM types, values and constants, each of which knows its own text."""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64, "ptr": 64}
_SUFFIXES = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64", "ptr": "p0"}
_UNSAFE_BYTE = re.compile(rb"[^ !#-\[\]-~]")


@dataclass(frozen=True, slots=True)
class Type:
    """A scalar type, or with more than one lane a vector of it."""

    element: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.element if self.lanes == 1 else f"<{self.lanes} x {self.element}>"

    def vector(self, lanes: int) -> Type:
        return _type(self.element, lanes)

    @property
    def scalar(self) -> Type:
        return _type(self.element, 1)

    @property
    def is_float(self) -> bool:
        return self.element in ("half", "bfloat", "float", "double")

    @property
    def bits(self) -> int:
        """The width of one lane."""
        return _BITS.get(self.element) or int(self.element[1:])

    @property
    def suffix(self) -> str:
        """The type as it is spelled in the name of an intrinsic: `v8f32` in `llvm.fma.v8f32`."""
        element = _SUFFIXES.get(self.element, self.element)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"


_type = lru_cache(maxsize=1024)(Type)

VOID, PTR = Type("void"), Type("ptr")
I1, I8, I16, I32, I64 = (Type(f"i{bits}") for bits in (1, 8, 16, 32, 64))
F16, BF16, F32, F64 = Type("half"), Type("bfloat"), Type("float"), Type("double")


@dataclass(unsafe_hash=True, slots=True)  # never changed, but a frozen one takes three times as long to make
class Value:
    """A register, constant or symbol. It prints with its type, as most operands are written."""

    type: Type
    text: str

    def __str__(self) -> str:
        type = self.type
        return f"{type.element if type.lanes == 1 else type} {self.text}"


NULL = Value(PTR, "null")


def constant(type: Type, value: int | float) -> Value:
    """`value` in every lane. Integers wrap and floats round to the type."""
    if type is I64 and isinstance(value, int) and -(1 << 63) <= value < 1 << 63:  # most are indices
        return Value(I64, f"{value:d}")
    scalar = type.scalar
    if scalar == PTR:
        text = f"inttoptr (i64 {value} to ptr)" if value else "null"
    elif scalar.is_float:
        text = _float_text(scalar, float(value))
    else:
        half_span = 1 << (scalar.bits - 1)
        text = str((int(value) + half_span) % (2 * half_span) - half_span)
    return Value(type, text if type.lanes == 1 else f"splat ({scalar} {text})")


def vector_constant(element: Type, values: Sequence[int | float]) -> Value:
    """One lane for each of `values`."""
    if len(values) == 1:
        return constant(element, values[0])
    return Value(element.vector(len(values)), f"<{', '.join(str(constant(element, value)) for value in values)}>")


def poison(type: Type) -> Value:
    return Value(type, "poison")


def quoted(data: bytes) -> str:
    """`data` as an LLVM string, in which no byte has a meaning of its own."""
    return '"' + _UNSAFE_BYTE.sub(lambda match: b"\\%02X" % match[0][0], data).decode("ascii") + '"'


@lru_cache(maxsize=1024)
def symbol(name: str) -> Value:
    """The address of the function or global called `name`, which may be any text."""
    return Value(PTR, "@" + quoted(name.encode()))


def _float_text(type: Type, value: float) -> str:
    if type == F16:
        return f"0xH{int.from_bytes(_packed('>e', value)):04X}"
    if type == BF16:
        bits = int.from_bytes(_packed(">f", value))
        return "0xR7FC0" if value != value else f"0xR{(bits + 0x7FFF + (bits >> 16 & 1)) >> 16:04X}"
    if type == F32:
        (value,) = struct.unpack(">f", _packed(">f", value))
    return f"0x{int.from_bytes(_packed('>d', value)):016X}"


def _packed(format: str, value: float) -> bytes:
    try:
        return struct.pack(format, value)
    except OverflowError:
        return struct.pack(format, value * float("inf"))
