"""All that differs between operating systems. A triple chooses the system, for generated code and for this process."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Callable
from functools import cache

from supple.errors import UnsupportedError
from supple.native.builder import Function
from supple.native.systems.base import System
from supple.native.systems.darwin import Darwin
from supple.native.systems.linux import Linux
from supple.native.systems.windows import Windows

_SYSTEMS: dict[str, System] = {"linux": Linux(), "darwin": Darwin(), "windows": Windows()}
_SPELLINGS = {"win32": "windows", "macos": "darwin", "arm64": "aarch64", "amd64": "x86_64"}
_SUPPORTED = ("x86_64-linux", "aarch64-linux", "x86_64-windows", "aarch64-darwin")


def platform_of(triple: str) -> str:
    """The architecture and the system, as in "aarch64-darwin". Programs depend on no vendor, version or C library."""
    for other, own in _SPELLINGS.items():
        triple = triple.lower().replace(other, own)
    architecture, _, rest = triple.partition("-")
    return f"{architecture}-{next((name for name in _SYSTEMS if name in rest), rest)}"


def architecture_of(triple: str | None) -> str:
    """None stands for this process, here and below."""
    return (platform_of(triple) if triple else host_platform()).partition("-")[0]


def system_of(triple: str | None) -> System:
    name = (platform_of(triple) if triple else host_platform()).partition("-")[2]
    if name not in _SYSTEMS:
        raise UnsupportedError(f"cannot generate code for {triple!r}; the systems are {', '.join(_SYSTEMS)}")
    return _SYSTEMS[name]


def system(f: Function) -> System:
    """The one that `f` is built for."""
    return system_of(f.module.triple)


def host_system() -> System:
    return system_of(None)


@cache
def host_platform() -> str:
    # An emulated Python on Windows reports the machine's architecture, but its version names its own.
    machine = "amd64" if "(AMD64)" in sys.version else platform.machine()
    found = platform_of(f"{machine}{'' if sys.maxsize > 2**32 else ' in 32 bits'}-{sys.platform}")
    if found not in _SUPPORTED:
        raise UnsupportedError(
            "Supple runs on Linux (x86-64 and AArch64), Windows (x86-64) and macOS (Apple silicon), "
            f"and this is {sys.platform} on {found.partition('-')[0]}"
        )
    return found


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where processes fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)
