"""Runs a batch of kernels on a device: from the words that a program gives to launches, and back to its errors.

A batch is run many times with nearly the same words, so the launches of a kernel are worked out again only when its own
words change. The host waits for the device only after a batch that holds a check, to read the status.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from supple.errors import SuppleError
from supple.runtime.devices import OpenDevice
from supple.runtime.devices.base import Launch, LibraryCall, Runner, Work
from supple.runtime.devices.code import STATUS, Code, Function, Kernel

_LIBRARY_ALIGNMENT = 16
_Status = ctypes.c_int64 * 3


@dataclass
class _Step:
    """One kernel of a batch, and its launches for the words that it had last."""

    kernel: Kernel
    start: int
    words: tuple[int, ...] | None = None
    launches: list[Work] = field(default_factory=list)


@dataclass
class _Batch:
    steps: list[_Step]
    run: Runner
    has_checks: bool
    words: tuple[int, ...] | None = None  # all that it had last, and its launches for them
    launches: list[Work] = field(default_factory=list)


class LoadedCode:
    """One `Code` on one device. It does not keep the code alive, and is unloaded with it."""

    def __init__(self, device: OpenDevice) -> None:
        self._device = device
        self._handles: dict[bool, Callable[[Function], Any]] = {}
        self._batches: dict[str, _Batch] = {}
        self._status = device.pool.allocate(ctypes.sizeof(_Status))
        self._clear_status()

    def run(self, code: Code, symbols: str, words: tuple[int, ...], scratch_bytes: int) -> tuple[int, ...] | None:
        """Submits the kernels that `symbols` lists. Gives the status if a check has failed."""
        batch = self._batches.get(symbols) or self._batches.setdefault(symbols, self._prepare(code, symbols))
        scratch = self._device.pool.allocate(scratch_bytes) if scratch_bytes else None
        appended = (scratch.address if scratch else 0, self._status.address)
        if words + appended != batch.words:
            for step in batch.steps:
                own = words[step.start : step.start + step.kernel.words] + appended
                if own != step.words:
                    step.launches, step.words = list(self._launches(code, step.kernel, own)), own
            batch.launches, batch.words = [x for step in batch.steps for x in step.launches], words + appended
        try:
            batch.run(batch.launches)
        except SuppleError:
            self._clear_status()  # or the next call would report what an earlier kernel of this one found
            raise
        return self._take_status() if batch.has_checks else None

    def _prepare(self, code: Code, symbols: str) -> _Batch:
        steps, start = [], 0
        for symbol in symbols.split():
            steps.append(_Step(code.kernels[symbol], start))
            start += code.kernels[symbol].words
        functions = [function for step in steps for function in step.kernel.functions]
        has_checks = any(parameter.word == STATUS for function in functions for parameter in function.parameters)
        return _Batch(steps, self._device.driver.runner(), has_checks)

    def _launches(self, code: Code, kernel: Kernel, words: tuple[int, ...]) -> Iterator[Work]:
        driver = self._device.driver
        if kernel.product and not any(address % _LIBRARY_ALIGNMENT for address in words[:3]) and driver.has_library():
            yield LibraryCall(kernel.product, words[:3])
            return
        for function in kernel.functions:
            blocks = 1 if function.blocks is None else words[function.blocks]
            for first in range(0, blocks, driver.max_blocks):
                arguments = tuple((*words, first)[parameter.word] for parameter in function.parameters)
                # A view may start at any byte, which only a slower build of the same source can deal with.
                misaligned = any(
                    parameter.alignment and argument % parameter.alignment
                    for parameter, argument in zip(function.parameters, arguments, strict=True)
                )
                if misaligned not in self._handles:
                    self._handles[misaligned] = cache(driver.load(code, misaligned))
                handle = self._handles[misaligned](function)
                yield Launch(function, handle, min(blocks - first, driver.max_blocks), arguments)

    def _take_status(self) -> tuple[int, ...] | None:
        status = _Status()
        self._device.driver.download(ctypes.addressof(status), self._status.address, ctypes.sizeof(status))
        if not status[0]:
            return None
        self._clear_status()
        return tuple(status)

    def _clear_status(self) -> None:
        zeros = _Status()
        self._device.driver.upload(self._status.address, ctypes.addressof(zeros), ctypes.sizeof(zeros))


_loaded: WeakKeyDictionary[Code, Callable[[OpenDevice], LoadedCode]] = WeakKeyDictionary()


def run_batch(
    code: Code, device: OpenDevice, symbols: str, words: tuple[int, ...], scratch_bytes: int
) -> tuple[int, ...] | None:
    with device.driver.lock:
        loaded = _loaded.get(code) or _loaded.setdefault(code, cache(LoadedCode))
        return loaded(device).run(code, symbols, words, scratch_bytes)
