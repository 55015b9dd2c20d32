"""What object code needs of a CPU, as names that can be stored beside it and checked without the compiler.

A need is "triple:..." for the architecture and system, a feature as LLVM spells it, or "cpu:..." for one processor.
LLVM does not tell which features a processor's name implies. So the names of the common levels are listed here, and
code for any other name needs all that the compiling machine had, or, if it did not run there, that very processor.
"""

from __future__ import annotations

from collections.abc import Iterable

from supple.native import jit
from supple.native.systems import platform_of

_V2 = ("cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_LEVELS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("x86-64", "generic", "cortex-a53", "cortex-a72"), ()),
    **dict.fromkeys(("x86-64-v2", "core2", "nehalem", "westmere"), _V2),
    "sandybridge": (*_V2, "avx"),
    "ivybridge": (*_V2, "avx", "f16c"),
    **dict.fromkeys(("x86-64-v3", "core-avx2", "haswell", "broadwell", "skylake"), _V3),
    **dict.fromkeys(("x86-64-v4", "skylake-avx512"), _V4),
}


def needs(triple: str, cpu: str, features: str, runs_here: bool) -> set[str]:
    """Those of code that LLVM generates for this processor with these changes ("+avx2,-avx512f")."""
    found = set(_LEVELS.get(cpu, _enabled(jit.host()[2]) if runs_here else [f"cpu:{cpu}"]))
    for change in filter(None, features.split(",")):
        (found.add if change[0] == "+" else found.discard)(change[1:])
    return found | {_platform(triple)}


def lacking(needed: Iterable[str]) -> list[str]:
    """The needs that this machine does not meet."""
    triple, cpu, features = jit.host()
    return sorted(set(needed) - {_platform(triple), f"cpu:{cpu}", *_enabled(features)})


def _enabled(features: str) -> list[str]:
    return [feature[1:] for feature in features.split(",") if feature.startswith("+")]


def _platform(triple: str) -> str:
    return f"triple:{platform_of(triple)}"
