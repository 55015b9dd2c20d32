"""Virtual devices: where a tensor lives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from supple.errors import SuppleValueError
from supple.target import DEVICE_TYPES, Target, TargetLike

DEVICE_PARAMETERS = ("dst_vdevice", "vdevice")  # those of operators that take a device, or its name


@dataclass(frozen=True, init=False)
class VDevice:
    """A target, the number of one device of its kind, and a kind of memory on it."""

    target: Target
    vdevice_id: int
    memory_scope: str

    def __init__(self, target: TargetLike = "llvm", vdevice_id: int = 0, memory_scope: str = "global") -> None:
        if type(vdevice_id) is not int or not 0 <= vdevice_id < 1 << 31:
            raise SuppleValueError(f"a device id is an integer from 0 up, not {vdevice_id!r}")
        object.__setattr__(self, "target", Target(target))
        object.__setattr__(self, "vdevice_id", vdevice_id)
        object.__setattr__(self, "memory_scope", str(memory_scope))

    @staticmethod
    def resolve(device: VDevice | None, target: Target) -> VDevice:
        """Where a tensor is, in a program for `target`. A device that names only its kind takes the options."""
        if device is None:
            number = target.option("device") or "0"
            return VDevice(target, int(number) if number.isdecimal() else number)  # type: ignore[arg-type]
        return VDevice(target, device.vdevice_id) if device.target == Target(target.kind) else device

    @property
    def device_type(self) -> int:
        """DLPack's number for its kind."""
        return DEVICE_TYPES[self.target.kind]

    def __str__(self) -> str:
        scope = "" if self.memory_scope == "global" else f" ({self.memory_scope})"
        return f"{self.target}:{self.vdevice_id}{scope}"


def lookup_vdevice(listed: Sequence[VDevice], name: str) -> VDevice:
    """The entry that a name means: "cuda:1" is the second CUDA entry, and "vdevice:1" the second of any kind.

    The entry's memory scope may follow, as in "cuda:1:global".
    """
    kind, colon, rest = name.partition(":")
    number, _, scope = rest.partition(":")
    kind = "llvm" if kind == "cpu" else kind
    matches = [device for device in listed if kind in ("vdevice", device.target.kind)]
    position = 0 if not colon else int(number) if number.isdecimal() and len(number) < 10 else len(matches)
    if position >= len(matches) or scope not in ("", matches[position].memory_scope):
        known = ", ".join(map(str, listed)) or "none"
        raise SuppleValueError(f"no virtual device is called {name!r}; the module lists {known}")
    return matches[position]
