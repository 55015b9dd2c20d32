"""Checks, in code for the architecture's baseline, that the CPU has what an exported object was compiled for.

The tables hold the features whose instructions can occur in a program: those that LLVM selects by itself, and dot
products. The others, such as ciphers and protection keys, are not asked for, since virtual machines often hide them.
Each is a field of a word that CPUID, XGETBV or Linux's auxiliary vector gives.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from supple.native import jit
from supple.native.builder import I32, I64, NULL, PTR, VOID, Module, Value, constant
from supple.native.routines import Body
from supple.native.systems import architecture_of
from supple.native.values import quoted
from supple.targets.cpu.machine import CPU


@dataclass(frozen=True)
class _Field:
    """Holds if `word & mask >= least`. `place` is a leaf, subleaf and register of CPUID, or a key of `getauxval`."""

    source: Literal["cpuid", "xgetbv", "getauxval"]
    place: tuple[int, ...]
    mask: int
    least: int


def _flags(source: Literal["cpuid", "getauxval"], place: tuple[int, ...], bits: dict[str, int]) -> dict[str, _Field]:
    return {feature: _Field(source, place, 1 << bit, 1 << bit) for feature, bit in bits.items()}


_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED_LEAVES, _OSXSAVE = 0x8000_0000, 1 << 27
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_APX = ("egpr", "push2pop2", "ppx", "ndd", "ccmp", "nf", "cf", "zu")

# fmt: off
_FEATURES = {
    "x86_64": {
        **_flags("cpuid", (1, 0, _ECX), {
            "sse3": 0, "ssse3": 9, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "popcnt": 23, "avx": 28, "fma": 12,
            "movbe": 22, "f16c": 29,
        }),
        **_flags("cpuid", (7, 0, _EBX), {
            "avx2": 5, "bmi": 3, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512ifma": 21, "avx512cd": 28,
            "avx512bw": 30, "avx512vl": 31,
        }),
        **_flags("cpuid", (7, 0, _ECX), {
            "avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11, "avx512bitalg": 12, "avx512vpopcntdq": 14,
        }),
        **_flags("cpuid", (7, 0, _EDX), {"amx-tile": 24, "amx-bf16": 22, "avx512fp16": 23, "amx-int8": 25}),
        **_flags("cpuid", (7, 1, _EAX), {"avxvnni": 4, "avx512bf16": 5, "amx-fp16": 21, "avxifma": 23}),
        **_flags("cpuid", (7, 1, _EDX), {
            "avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10, **dict.fromkeys(_APX, 21),
        }),
        **_flags("cpuid", (_EXTENDED_LEAVES + 1, 0, _ECX), {
            "sahf": 0, "lzcnt": 5, "sse4a": 6, "fma4": 16, "xop": 11, "tbm": 21,
        }),
        "avx10.2": _Field("cpuid", (0x24, 0, _EBX), 0xFF, 2),  # a version number
    },
    "aarch64": {
        **_flags("getauxval", (_AT_HWCAP,), {
            "lse": 8, "fullfp16": 10, "rdm": 12, "complxnum": 14, "rcpc": 15, "sha3": 17, "dotprod": 20, "sve": 22,
            "fp16fml": 23, "lse2": 25, "rcpc-immo": 26,
        }),
        **_flags("getauxval", (_AT_HWCAP2,), {
            "sve2": 1, "fptoint": 8, "i8mm": 13, "bf16": 14, "sme": 23, "cssc": 34, "sve2p1": 36, "sme2": 37,
            "mops": 43, "hbc": 44, "rcpc3": 46, "lse128": 47,
        }),
    },
}
# fmt: on
_SAVED_STATE = {
    feature: _Field("xgetbv", (), mask, mask)
    for feature, mask in {"avx": 0b110, "avx512f": 0b111 << 5, "amx-tile": 0b11 << 17, "egpr": 1 << 19}.items()
}
"""The x86 features that bring registers, which the system must also save. Every user of those implies one of these."""

_BASELINES = {"x86_64": "x86-64", "aarch64": "generic"}

# LLVM has no intrinsic for CPUID, and llvmlite can assemble only for the machine that it runs on.
_CPUID_CODE = {
    "push rbx": "53",
    "mov r8, rdx": "4989d0",
    "mov eax, edi": "89f8",
    "mov ecx, esi": "89f1",
    "cpuid": "0fa2",
    "mov [r8], eax": "418900",
    "mov [r8 + 4], ebx": "41895804",
    "mov [r8 + 8], ecx": "41894808",
    "mov [r8 + 12], edx": "4189500c",
    "pop rbx": "5b",
    "ret": "c3",
}


def baseline_attributes(cpu: CPU) -> tuple[str, ...]:
    """For a function that any CPU of the architecture can run. LLVM inlines no other code into it."""
    return f'"target-cpu"="{_BASELINES[architecture_of(cpu.triple)]}"', '"target-features"=""'


def required_features(cpu: CPU) -> list[str]:
    """Those of the table that code for `cpu` may use.

    LLVM does not list what a processor or a feature implies. But it inlines a function only into one that has all of
    its features, so it inlines one that adds a feature just when that feature was there already.
    """
    module, features = Module(), list(_FEATURES[architecture_of(cpu.triple)])
    caller = module.function("caller", VOID, [])
    for number, feature in enumerate(features):
        changes = ",".join(filter(None, (cpu.features, f"+{feature}")))
        attribute = f'"target-features"="{changes}"'
        probe = module.function(f"probe{number}_", VOID, [], linkage="internal", attributes=[attribute])
        probe.emit(VOID, f"store volatile i32 {number}, {probe.alloca(I32)}")
        caller.call(probe.address, VOID)
    text = jit.assembly(module, cpu.triple, cpu.name, cpu.features)
    return [feature for number, feature in enumerate(features) if f"probe{number}_" not in text]


def emit_check(f: Body, cpu: CPU) -> Value:
    """A message that names the first feature of `cpu` which the running CPU lacks, or null."""
    table, problem = _FEATURES[architecture_of(cpu.triple)], NULL
    checks = []
    for feature in required_features(cpu):
        checks.append((table[feature], f"this CPU lacks {feature}"))
        if feature in _SAVED_STATE:
            checks.append((_SAVED_STATE[feature], f"the operating system has not enabled {feature}"))
    sources = dict.fromkeys((field.source, field.place) for field, _ in checks)
    words = {source: _READERS[source[0]](f, *source[1]) for source in sources}
    for field, cause in reversed(checks):
        is_lacking = f.compare("ult", f.and_(words[field.source, field.place], field.mask), field.least)
        message = f"{cause}, which the model needs: it was compiled for {cpu.name}; export it for another target"
        problem = f.select(is_lacking, f.module.string(message), problem)
    return problem


def _cpuid(f: Body, leaf: int, subleaf: int, register: int) -> Value:
    """Past the CPU's last leaf, the instruction gives another leaf's values, and this gives 0."""
    if "supple_cpuid" not in f.module:
        code = bytes.fromhex("".join(_CPUID_CODE.values()))
        attributes = ["naked noinline optnone", f"prologue [{len(code)} x i8] c{quoted(code)}"]
        f.module.function("supple_cpuid", VOID, [I64, I64, PTR], attributes=attributes)
    registers = f.alloca(I32, 4)

    def read(leaf: int, subleaf: int, register: int) -> Value:
        f.call("supple_cpuid", VOID, leaf, subleaf, registers)
        return f.cast("zext", f.load(I32, f.gep(registers, register, I32)), I64)

    return f.select(f.compare("uge", read(leaf & _EXTENDED_LEAVES, 0, _EAX), leaf), read(leaf, subleaf, register), 0)


def _xgetbv(f: Body) -> Value:
    """The instruction itself is illegal until the system enables it."""
    state = f.variable(0)
    with f.if_(f.differ(f.and_(_cpuid(f, 1, 0, _ECX), _OSXSAVE), 0)):
        state.set(f.call("llvm.x86.xgetbv", I64, constant(I32, 0)))
    return state.get()


def _getauxval(f: Body, key: int) -> Value:
    return f.call("getauxval", I64, key)


_READERS: dict[str, Callable[..., Value]] = {"cpuid": _cpuid, "xgetbv": _xgetbv, "getauxval": _getauxval}
