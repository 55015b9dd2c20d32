"""Chooses the target of a segment from its tensors, and brings those that are elsewhere to it and back.

A segment runs on one device as a whole. So a scalar that PyTorch keeps on the CPU beside CUDA tensors is copied in, and
with a target that PyTorch lacks, such as OpenCL, every tensor is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack as to_torch

from supple.ir.device import VDevice
from supple.runtime.layouts import from_dlpack
from supple.runtime.tensor import Device
from supple.target import Target, TargetLike
from supple.targets import default_target

Entry = Callable[..., Any]


def choose_target(stated: TargetLike | None, examples: Sequence[Any]) -> Target:
    """A stated kind of GPU that names no device means the one that the tensors are on."""
    found = default_target(examples)
    target = found if stated is None else Target(stated)
    if target.kind != found.kind:
        return target
    return Target({**dict(found.options), **dict(target.options), "kind": target.kind}, target.host)


def with_copies(entry: Entry, target: Target, inputs: Sequence[Any], outputs: Sequence[Any]) -> Entry:
    """`entry` for tensors that are where these examples are, which is `entry` itself if that is the target's device."""
    placed = VDevice.resolve(None, target)
    device = Device(placed.device_type, placed.vdevice_id)

    def home(example: Any) -> Device:
        return Device.of(example.device) if isinstance(example, torch.Tensor) else Device()

    if all(home(x) == device for x in (*inputs, *outputs) if not isinstance(x, torch.SymInt | int)):
        return entry
    homes = list(map(home, outputs))

    def call(*args: Any) -> list[Any]:
        results = entry(*(from_dlpack(x).to(device) if isinstance(x, torch.Tensor) else x for x in args))
        return [
            x if isinstance(x, int) else to_torch(from_dlpack(x).to(to)) for x, to in zip(results, homes, strict=True)
        ]

    return call
