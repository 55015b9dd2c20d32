"""GPUs at run time. A device is opened at its first use, and stays open."""

from __future__ import annotations

import os
import sys
import threading
from dataclasses import dataclass
from importlib import import_module

import numpy as np

from supple.errors import UnsupportedError
from supple.native.abi import DeviceType
from supple.runtime.devices.base import DeviceError, Driver
from supple.runtime.devices.memory import Pool

Place = tuple[int, int]
"""DLPack's number for a type of device, and the number of one of that type."""

KINDS: dict[int, str] = {DeviceType.CUDA: "cuda", DeviceType.OPENCL: "opencl"}
OLDEST_ARCHITECTURE = 75  # that CUDA 13 compiles for
LEGACY_STREAM = 1
"""CU_STREAM_LEGACY, which is also DLPack's number for it."""


@dataclass(frozen=True, eq=False)
class OpenDevice:
    driver: Driver
    pool: Pool
    process: int


_open: dict[Place, OpenDevice] = {}
_opening = threading.Lock()


def open_device(device_type: int, device_id: int) -> OpenDevice:
    place = device_type, device_id
    if place not in _open:
        if device_type not in KINDS:
            kind = next((member.name.lower() for member in DeviceType if member == device_type), device_type)
            raise UnsupportedError(f"the memory of {kind}:{device_id} cannot be used: the GPUs are cuda and opencl")
        with _opening:
            if place not in _open:
                driver = import_module(f"{__name__}.{KINDS[device_type]}").open_driver(device_id)
                _open[place] = OpenDevice(driver, Pool(driver), os.getpid())
    device = _open[place]
    if device.process != os.getpid():
        raise DeviceError(f'{device.driver.name} was opened before this process forked; start workers by "spawn"')
    return device


def torch_has_cuda() -> bool:
    return (torch := sys.modules.get("torch")) is not None and bool(torch.cuda.is_initialized())


def current_cuda_stream(device_id: int) -> int:
    """PyTorch's, if it has started CUDA, and else the legacy default stream."""
    if not torch_has_cuda():
        return LEGACY_STREAM
    return int(sys.modules["torch"].cuda.current_stream(device_id).cuda_stream) or LEGACY_STREAM


def copy(destination: int, destination_place: Place, source: int, source_place: Place, size: int) -> None:
    """Copies bytes to or from a GPU, after all earlier work on both sides and before all later work."""
    if not size:
        return
    if source_place[0] == DeviceType.CPU:
        driver = open_device(*destination_place).driver
        with driver.lock:
            driver.upload(destination, source, size)
    elif destination_place[0] == DeviceType.CPU or destination_place == source_place:
        driver = open_device(*source_place).driver
        with driver.lock:
            (driver.copy if destination_place == source_place else driver.download)(destination, source, size)
    else:
        staging, host = np.empty(size, np.uint8), (DeviceType.CPU, 0)
        copy(staging.ctypes.data, host, source, source_place, size)
        copy(destination, destination_place, staging.ctypes.data, host, size)
