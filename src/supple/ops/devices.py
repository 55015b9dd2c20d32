"""Placing tensors on devices. A device may be given by name, which `realize_vdevice` looks up in the module's list."""

from __future__ import annotations

from dataclasses import replace

from supple.errors import SuppleTypeError, SuppleValueError
from supple.ir.device import VDevice
from supple.ir.expr import Call, Expr
from supple.ir.types import Type
from supple.ops.calls import call_builtin
from supple.ops.define import builtin, gradient_of
from supple.ops.memory import tensor_type


def _known_device(device: object) -> VDevice | None:
    if not isinstance(device, VDevice | str):
        raise SuppleTypeError(f'a device is a VDevice or a name such as "cuda:0", not {device!r}')
    return device if isinstance(device, VDevice) else None


def _lower_copy(call: Call) -> Expr:
    device = call.attrs["dst_vdevice"]
    if not isinstance(device, VDevice):
        raise SuppleValueError(f"R.to_vdevice names its device as {device!r}: run realize_vdevice first")
    return call_builtin("to_device", call, *call.args, device.device_type, device.vdevice_id)


@builtin("to_vdevice", lower=_lower_copy)
def to_vdevice(data: Expr, dst_vdevice: VDevice | str) -> Type:
    """A copy of `data` on a device."""
    return replace(tensor_type("data", data), vdevice=_known_device(dst_vdevice))


@builtin("hint_on_device")
def hint_on_device(data: Expr, dst_vdevice: VDevice | str, memory_scope: str = "global") -> Type:
    """`data` on a device. `realize_vdevice` puts it there from the start if it can, and otherwise copies it."""
    return replace(tensor_type("data", data), vdevice=_known_device(dst_vdevice))


@gradient_of(to_vdevice, hint_on_device)
def _gradient(gradient: Expr, result: Expr, data: Expr, **options: object) -> list[Expr]:
    home = tensor_type("data", data).vdevice
    return [gradient if home is None else to_vdevice(gradient, home)]
