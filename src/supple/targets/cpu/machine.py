"""What schedules and code generation need to know about a CPU."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cache

from supple.errors import SuppleValueError
from supple.native import jit
from supple.native.systems import architecture_of, host_system, system_of
from supple.runtime.cpus import process_cpus
from supple.target import Target

_AVX = ("avx",)
_AVX2 = (*_AVX, "avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")
_BASELINES = {"x86_64": ("sse2",), "aarch64": ("neon",)}

# LLVM ends the process when it is given a processor that it does not know, so names are checked against this table.
_PROCESSORS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        **dict.fromkeys(("x86-64", "x86-64-v2", "core2", "nehalem", "westmere"), ()),
        **dict.fromkeys(("sandybridge", "ivybridge"), _AVX),
        **dict.fromkeys(("x86-64-v3", "core-avx2", "haswell", "broadwell", "skylake"), _AVX2),
        **dict.fromkeys(("alderlake", "raptorlake", "meteorlake", "znver1", "znver2", "znver3"), _AVX2),
        **dict.fromkeys(("x86-64-v4", "skylake-avx512", "cascadelake", "cooperlake", "icelake-client"), _AVX512),
        **dict.fromkeys(("icelake-server", "tigerlake", "sapphirerapids", "emeraldrapids", "graniterapids"), _AVX512),
        **dict.fromkeys(("znver4", "znver5"), _AVX512),
    },
    "aarch64": dict.fromkeys(
        (
            *("generic", "cortex-a53", "cortex-a55", "cortex-a72", "cortex-a76", "cortex-a78"),
            *(
                "neoverse-n1",
                "neoverse-n2",
                "neoverse-v1",
                "neoverse-v2",
                "apple-m1",
                "apple-m2",
                "apple-m3",
                "apple-m4",
            ),
        ),
        (),
    ),
}
# The dot instructions of each. Code for one of these still runs on a machine that lacks them, and then does without.
_DOTS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("alderlake", "raptorlake", "meteorlake"), ("avxvnni",)),
    **dict.fromkeys(("cascadelake", "icelake-client", "icelake-server", "tigerlake"), ("avx512vnni",)),
    **dict.fromkeys(("cooperlake", "znver4"), ("avx512vnni", "avx512bf16")),
    **dict.fromkeys(
        ("sapphirerapids", "emeraldrapids", "graniterapids", "znver5"), ("avx512vnni", "avx512bf16", "avxvnni")
    ),
    **dict.fromkeys(("cortex-a55", "cortex-a76", "cortex-a78", "neoverse-n1", "apple-m1"), ("dotprod",)),
    **dict.fromkeys(("neoverse-n2", "neoverse-v1", "neoverse-v2"), ("dotprod", "i8mm", "bf16")),
    **dict.fromkeys(("apple-m2", "apple-m3", "apple-m4"), ("dotprod", "i8mm", "bf16")),
}
_OPTIONS = ("mtriple", "mcpu", "mattr", "num-cores", "vector-width")
_DEFAULT_CACHES = {1: 32 << 10, 2: 512 << 10}


@dataclass(frozen=True)
class CPU:
    triple: str
    name: str
    features: str  # as LLVM takes them: "+avx2,-avx512f"
    runs_here: bool
    register_bits: int
    lanes: int  # of float32 in the vectors that schedules use, which by default fill a register
    registers: int
    enabled: frozenset[str] = field(repr=False)  # the features that schedules ask about
    cores: int  # work is cut finely enough for this many threads; any number may then run it
    l1_bytes: int
    l2_bytes: int

    def has(self, feature: str) -> bool:
        """NEON stands for x86's "fma" and "f16c" too."""
        return feature in self.enabled or (feature in ("fma", "f16c") and "neon" in self.enabled)

    @staticmethod
    def from_target(target: Target) -> CPU:
        """The CPU that an "llvm" target names. By default that is this one."""
        for option, _ in target.options:
            if option not in _OPTIONS:
                raise SuppleValueError(f"target 'llvm' has no option {option!r}; it has {', '.join(_OPTIONS)}")
        host_triple, host_name, host_features = jit.host()
        triple = target.option("mtriple") or host_triple
        family = _architecture(triple)
        same_family = family == _architecture(host_triple)
        available = {feature[1:] for feature in host_features.split(",") if feature.startswith("+")}

        name = target.option("mcpu") or ("native" if same_family else next(iter(_PROCESSORS[family])))
        if same_family and name in ("native", host_name):
            name, features, enabled = host_name, host_features.split(","), available
        elif name in _PROCESSORS[family]:
            features, enabled = [], set(_PROCESSORS[family][name])
        else:
            raise SuppleValueError(
                f"unknown {family} CPU {name!r}; the known ones are {', '.join(_PROCESSORS[family])}"
            )
        for change in filter(None, (target.option("mattr") or "").split(",")):
            if not re.fullmatch(r"[+-][a-z][\w.-]*", change) or change in ("-64bit", "-sse", "-sse2", "-neon"):
                raise SuppleValueError(f"-mattr takes features to add or remove, as in +avx2,-avx512f; not {change!r}")
            features.append(change)
            enabled = _changed(enabled, change)

        runs_here = same_family and enabled <= available
        if runs_here and name != host_name:  # a named CPU may have lesser extensions that this one lacks
            features += [feature for feature in host_features.split(",") if feature.startswith("-")]
        dots = {x for x in _DOTS.get(name, ()) if f"-{x}" not in features}
        dots &= available if runs_here and name != host_name else dots
        widest = 512 if "avx512f" in enabled else 256 if "avx" in enabled else 128
        bits = _integer(target, "vector-width", widest)
        if bits not in (128, 256, 512):
            raise SuppleValueError(f"-vector-width is 128, 256 or 512, not {bits}")
        is_arm, caches = family == "aarch64", _caches() if runs_here else _DEFAULT_CACHES
        return CPU(
            triple,
            name,
            ",".join(features),
            runs_here,
            register_bits=min(bits, widest),
            lanes=bits // 32,
            registers=32 if is_arm or bits == 512 or "avx512f" in enabled else 16,
            enabled=frozenset({*enabled, *dots, *_BASELINES[family]}),
            cores=_integer(target, "num-cores", len(process_cpus())),
            l1_bytes=caches[1],
            l2_bytes=caches[2],
        )


def _architecture(triple: str) -> str:
    family = architecture_of(triple)
    if family not in _PROCESSORS or not re.fullmatch(r"[\w.-]+", triple):
        raise SuppleValueError(f"cannot generate code for {triple!r}; the architectures are {', '.join(_PROCESSORS)}")
    system_of(triple)
    return family


def _changed(enabled: set[str], change: str) -> set[str]:
    """Adding a vector extension brings those that it builds on, and removing one takes away those that build on it."""
    feature = change[1:]
    if change[0] == "+":
        return enabled | {feature, *{"avx2": _AVX, "fma": _AVX, "avx512f": _AVX2}.get(feature, ())}
    return enabled - {feature, *(_AVX512 if feature == "avx" else ("avx512f",) if feature in _AVX2 else ())}


def _integer(target: Target, option: str, default: int) -> int:
    text = target.option(option)
    if text is not None and not (text.isdecimal() and len(text) < 6 and int(text) > 0):
        raise SuppleValueError(f"-{option} takes a positive integer, not {text!r}")
    return default if text is None else int(text)


@cache
def _caches() -> dict[int, int]:
    return _DEFAULT_CACHES | {level: max(size, 16 << 10) for level, size in host_system().cache_bytes().items()}
