"""The instructions behind the dot operations of `kernel.vector_math.dots`. Each is one row.

LLVM ends the process on an intrinsic whose feature is off, so a row lists every feature that it needs.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from supple.kernel.expr import Apply, Cast, Expr, Index, Lane, Load
from supple.kernel.scalar import cast
from supple.kernel.vector_math import expand
from supple.kernel.vector_math.dots import DOTS
from supple.native.builder import BF16, I8, I16, I32, Type
from supple.targets.cpu.machine import CPU


@dataclass(frozen=True)
class Instruction:
    operation: str
    bits: int  # of its vectors
    needs: str  # LLVM's features
    intrinsic: str
    element: Type  # of the numbers in its words
    addends: Type | None = None  # of its result, if that has still to be added to the sums, which takes more registers


_VNNI, _BF16 = "avx512f avx512vnni", "avx512f avx512bw avx512bf16"

INSTRUCTIONS = (
    Instruction("dot_u8s8", 512, _VNNI, "x86.avx512.vpdpbusd.512", I8),
    Instruction("dot_u8s8", 256, f"{_VNNI} avx512vl", "x86.avx512.vpdpbusd.256", I8),
    Instruction("dot_u8s8", 256, "avx2 avxvnni", "x86.avx512.vpdpbusd.256", I8),
    Instruction("dot_u8s8", 128, "neon i8mm", "aarch64.neon.usdot.v4i32.v16i8", I8),
    Instruction("dot_s8s8", 128, "neon dotprod", "aarch64.neon.sdot.v4i32.v16i8", I8),
    Instruction("dot_halves", 512, "avx512f avx512bw", "x86.avx512.pmaddubs.w.512", I8, I16),
    Instruction("dot_halves", 256, "avx2", "x86.avx2.pmadd.ub.sw", I8, I16),
    Instruction("dot_s16", 512, _VNNI, "x86.avx512.vpdpwssd.512", I16),
    Instruction("dot_s16", 512, "avx512f avx512bw", "x86.avx512.pmaddw.d.512", I16, I32),
    Instruction("dot_s16", 256, "avx2 avxvnni", "x86.avx512.vpdpwssd.256", I16),
    Instruction("dot_s16", 256, "avx2", "x86.avx2.pmadd.wd", I16, I32),
    Instruction("dot_s16", 128, "sse2", "x86.sse2.pmadd.wd", I16, I32),
    Instruction("dot_bf16", 512, _BF16, "x86.avx512bf16.dpbf16ps.512", BF16),
    Instruction("dot_bf16", 256, f"{_BF16} avx512vl", "x86.avx512bf16.dpbf16ps.256", BF16),
    Instruction("dot_bf16", 128, "neon bf16", "aarch64.neon.bfdot.v4f32.v8bf16", BF16),
)


@cache
def select_instruction(cpu: CPU, operation: str, lanes: int) -> Instruction | None:
    """The first row that the CPU has, for vectors of at most `lanes` words. Wider ones take it several times."""
    rows = (x for x in INSTRUCTIONS if x.operation == operation and x.bits <= min(32 * lanes, cpu.register_bits))
    return next((row for row in rows if cpu.enabled.issuperset(row.needs.split())), None)


def for_cpu(cpu: CPU, node: Expr) -> Expr:
    """`vector_math.expand`, less what the CPU has an instruction for."""
    if isinstance(node, Apply) and node.op in DOTS and select_instruction(cpu, node.op, node.lanes):
        return node
    if isinstance(node, Apply) and node.op in ("word2", "word4") and (words := _loaded_whole(node.args)) is not None:
        return words
    return expand(node, cpu.has("f16c"))


def _loaded_whole(parts: tuple[Expr, ...]) -> Expr | None:
    """One load for words whose numbers all lie side by side in memory, perhaps in a narrower type."""
    count, lanes, starts = len(parts), parts[0].lanes, []
    for at, part in enumerate(parts):
        match part.value if isinstance(part, Cast) and not part.bitwise else part:
            case Load(buffer, (Index(start),), 1, None):
                starts.append((buffer, start - at))
            case Load(buffer, (Apply("add", (Index(start), Lane(offsets))),), 1, None):
                if offsets != tuple(range(0, count * lanes, count)):
                    return None
                starts.append((buffer, start - at))
            case _:
                return None
    if len(set(starts)) > 1 or any(part.lanes != lanes for part in parts):
        return None
    return Cast(cast(Load(buffer, (Index(starts[0][1]),), count * lanes), parts[0].dtype), "int32", True)
