"""What the schedules need to know of a GPU."""

from __future__ import annotations

import re
from dataclasses import dataclass

from supple.errors import SuppleValueError
from supple.ir.device import VDevice
from supple.runtime.devices import open_device
from supple.runtime.devices.base import DeviceError
from supple.target import DEVICE_TYPES, Target

WARP = 32

_SHARED_BYTES = {"cuda": 48 << 10, "opencl": 32 << 10}  # what every device of the kind gives a block
_FIRST_TENSOR_CORES = 80  # of those that multiply 16x16 by 16x8 in both half types
_OPTIONS = ("device", "max-threads", "shared-bytes")


@dataclass(frozen=True)
class GPU:
    """The limits of one block. `threads` is a power of two."""

    threads: int = 256
    shared_bytes: int = 32 << 10
    has_tensor_cores: bool = False

    @staticmethod
    def from_target(target: Target) -> GPU:
        known = (*_OPTIONS, "arch") if target.kind == "cuda" else _OPTIONS
        for name, _ in target.options:
            if name not in known:
                raise SuppleValueError(f"target {target}: unknown option {name!r}; the options are {', '.join(known)}")
        threads = min(_number(target, "max-threads", GPU.threads, WARP), GPU.threads)
        shared_bytes = min(_number(target, "shared-bytes", _SHARED_BYTES[target.kind], 16 << 10), _SHARED_BYTES["cuda"])
        return GPU(1 << threads.bit_length() - 1, shared_bytes, target.kind == "cuda" and _has_tensor_cores(target))


def _has_tensor_cores(target: Target) -> bool:
    try:
        return int(architecture(target)[3:].rstrip("af")) >= _FIRST_TENSOR_CORES
    except DeviceError:  # passes run without a device; compiling their result says what is missing
        return True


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
