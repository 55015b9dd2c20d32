"""What the schedules need to know of a GPU."""

from __future__ import annotations

import re
from dataclasses import dataclass

from supple.errors import SuppleValueError, UnsupportedError
from supple.ir.device import VDevice
from supple.runtime.devices import OLDEST_ARCHITECTURE, open_device
from supple.runtime.devices.base import DeviceError
from supple.target import DEVICE_TYPES, Target

WARP = 32

_SHARED_BYTES = {"cuda": 48 << 10, "opencl": 32 << 10}  # what every device of the kind gives a block
_OPTIONS = ("device", "max-threads", "shared-bytes")


@dataclass(frozen=True)
class Cores:
    """Those of an architecture's usual GPU. `types` are what its tensor cores multiply."""

    multiprocessors: int = 32
    types: tuple[str, ...] = ()
    copies_ahead: bool = False  # whether copies into shared memory are asynchronous


_AMPERE = ("float16", "bfloat16", "int8", "uint8")
_ARCHITECTURES = {
    OLDEST_ARCHITECTURE: Cores(40, ("float16", "int8", "uint8")),
    80: Cores(108, _AMPERE, True),
    86: Cores(72, _AMPERE, True),
    90: Cores(132, _AMPERE, True),
    120: Cores(84, _AMPERE, True),
}
"""Each row holds up to the next."""


@dataclass(frozen=True)
class GPU:
    """The limits of one block. `threads` is a power of two."""

    threads: int = 256
    shared_bytes: int = 32 << 10
    cores: Cores = Cores()

    @property
    def has_warps(self) -> bool:
        """Whether the threads of a warp can exchange their registers."""
        return bool(self.cores.types)

    @staticmethod
    def from_target(target: Target) -> GPU:
        known = (*_OPTIONS, "arch") if target.kind == "cuda" else _OPTIONS
        for name, _ in target.options:
            if name not in known:
                raise SuppleValueError(f"target {target}: unknown option {name!r}; the options are {', '.join(known)}")
        threads = min(_number(target, "max-threads", GPU.threads, WARP), GPU.threads)
        shared_bytes = min(_number(target, "shared-bytes", _SHARED_BYTES[target.kind], 16 << 10), _SHARED_BYTES["cuda"])
        return GPU(1 << threads.bit_length() - 1, shared_bytes, _cores(target) if target.kind == "cuda" else Cores())


def _cores(target: Target) -> Cores:
    try:
        version = int(architecture(target)[3:].rstrip("af"))
    except DeviceError:  # passes run without a device; compiling their result says what is missing
        version = 80
    if version < OLDEST_ARCHITECTURE:
        raise UnsupportedError(f"sm_{version} is too old: Supple needs a GPU of sm_{OLDEST_ARCHITECTURE} or later")
    return _ARCHITECTURES[max(first for first in _ARCHITECTURES if first <= version)]


def architecture(target: Target) -> str:
    """The one that a CUDA target states, or else that of its device."""
    stated = target.option("arch")
    if stated is None:
        device = open_device(DEVICE_TYPES["cuda"], VDevice.resolve(None, target).vdevice_id)
        return str(device.driver.architecture)  # type: ignore[attr-defined]
    if not re.fullmatch("sm_[0-9]{2,3}[af]?", stated):
        raise SuppleValueError(f"target {target}: an architecture is written like sm_90, not {stated!r}")
    return stated


def _number(target: Target, name: str, default: int, lowest: int) -> int:
    text = target.option(name) or str(default)
    if not text.isdecimal() or len(text) > 9 or int(text) < lowest:
        raise SuppleValueError(f"target {target}: {name} is an integer from {lowest} up, not {text!r}")
    return int(text)
