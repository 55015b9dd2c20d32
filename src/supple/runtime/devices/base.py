"""What the run time needs of a GPU, whoever made it.

Device memory is named by integer addresses, so that programs compute views and arena offsets as they do on the CPU.
All work on one device happens in the order in which it was submitted. That is what lets memory be handed out again as
soon as its owner lets go of it, while kernels that use it are still running. Memory that another library has had is
the exception, and waits behind a `Fence`.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from supple.errors import SuppleError
from supple.runtime.devices.code import Code, Function, Product


class DeviceError(SuppleError, RuntimeError):
    """A device that is missing, or that refuses some work."""


@dataclass(frozen=True, slots=True, eq=False)
class Launch:
    """One run of a device function, whose handle is the driver's. There is an argument for each parameter."""

    function: Function
    handle: Any
    blocks: int
    arguments: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class LibraryCall:
    product: Product
    addresses: tuple[int, ...]


Work = Launch | LibraryCall
Runner = Callable[[Sequence[Work]], None]


class Fence(ABC):
    """Marks all the work that a device had been given when this was made, by any library and on any stream."""

    @abstractmethod
    def has_passed(self) -> bool:
        """Whether that work is done. It does not wait."""

    @abstractmethod
    def wait(self) -> None:
        """Makes Supple's later work come after that work."""


class Loan(ABC):
    """Memory of another library's allocator."""

    address: int

    @abstractmethod
    def end(self) -> None:
        """Gives it back, such that its next user comes after Supple's work so far."""


class Driver(ABC):
    """One device. Whoever calls a method holds `lock`."""

    def __init__(self, name: str, max_blocks: int, memory_bytes: int) -> None:
        self.name, self.max_blocks, self.memory_bytes = name, max_blocks, memory_bytes
        self.is_submitting = False
        self.lock = threading.RLock()

    def has_library(self) -> bool:
        """Whether its runners take a `LibraryCall`."""
        return False

    def fence(self) -> Fence:
        """Only for a device whose `hand_over` can succeed."""
        raise NotImplementedError

    def lends(self) -> bool:
        """Whether another library's allocator is to provide the memory."""
        return False

    def borrow(self, size: int) -> Loan | None:
        """Only while it `lends`. None if there is not enough."""
        raise NotImplementedError

    @abstractmethod
    def allocate(self, size: int) -> int | None:
        """The address of new memory, or None if there is not enough."""

    @abstractmethod
    def free(self, addresses: Sequence[int]) -> None:
        """Gives memory back, once the work so far is done with it."""

    @abstractmethod
    def upload(self, destination: int, source: int, size: int) -> None:
        """Copies from the host, whose memory may change as soon as this returns."""

    @abstractmethod
    def download(self, destination: int, source: int, size: int) -> None:
        """Copies to the host, and waits for that."""

    @abstractmethod
    def copy(self, destination: int, source: int, size: int) -> None:
        """Copies within the device."""

    @abstractmethod
    def load(self, code: Code, misaligned: bool) -> Callable[[Function], Any]:
        """What gives the handle of each function. The handles are valid while it lives."""

    @abstractmethod
    def runner(self) -> Runner:
        """What submits one batch of launches, again and again. A launch that has not changed is the same object."""

    @abstractmethod
    def hand_over(self, stream: object) -> None:
        """Makes the work so far visible to the consumer of a DLPack capsule, who names its `stream`.

        Raises a BufferError if that cannot be done.
        """
