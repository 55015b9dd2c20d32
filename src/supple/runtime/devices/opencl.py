"""OpenCL devices, through `pyopencl`. They are numbered across all platforms, GPUs first.

OpenCL's buffers have no addresses on the host. So each gets a range of made-up ones, whose high bits number the buffer
and whose low bits are an offset, and a kernel takes a buffer and an offset for each pointer.
"""

from __future__ import annotations

import ctypes
import itertools
import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from supple.errors import SuppleMemoryError, SuppleValueError
from supple.native.cache_folder import private_folder
from supple.runtime.devices.base import DeviceError, Driver, Launch, Runner, Work
from supple.runtime.devices.code import MISALIGNED, Code, Function

try:
    import pyopencl as cl
except ImportError as error:
    raise DeviceError('running on OpenCL needs pyopencl: pip install "supple[opencl]"') from error

_OFFSET_BITS = 38
_MAX_BLOCKS = 1 << 21  # of up to 1,024 threads, since many devices count threads in 32 bits
_pack_word = struct.Struct("q").pack


def open_driver(device_id: int) -> Driver:
    found = sorted(_all_devices(), key=lambda device: not device.type & cl.device_type.GPU)
    if not found:
        raise DeviceError(
            "there is no OpenCL device: install the OpenCL driver of your GPU, "
            "or PoCL, which runs on the CPU (conda-forge's pocl-cpu, or Debian's pocl-opencl-icd)"
        )
    if device_id >= len(found):
        listed = ", ".join(f"opencl:{number} ({device.name})" for number, device in enumerate(found))
        raise DeviceError(f"there is no device opencl:{device_id}; there is {listed}")
    return _OpenCL(f"opencl:{device_id}", found[device_id])


def _all_devices() -> list[Any]:
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # as the loader reports having no driver
        return []
    return [device for platform in platforms for device in platform.get_devices()]


class _OpenCL(Driver):
    def __init__(self, name: str, device: Any) -> None:
        super().__init__(name, _MAX_BLOCKS, device.global_mem_size)
        self._device = device
        with self._errors("be opened"):
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context)
        self._buffers: dict[int, Any] = {}

    @contextmanager
    def _errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except cl.MemoryError as error:  # drivers may put off allocating a buffer until its first use
            raise SuppleMemoryError(f"{self.name} has too little memory to {action}: {error}") from error
        except cl.Error as error:
            raise DeviceError(f"{self.name} ({self._device.name}) cannot {action}: {error}") from error

    def _locate(self, address: int) -> tuple[Any, int]:
        number, offset = divmod(address, 1 << _OFFSET_BITS)
        if number not in self._buffers:
            raise SuppleValueError(f"a tensor on {self.name} must come from supple.empty, Tensor.to or an executable")
        return self._buffers[number], offset

    def allocate(self, size: int) -> int | None:
        if size > min(self._device.max_mem_alloc_size, (1 << _OFFSET_BITS) - 1):
            return None
        try:
            with self._errors("allocate"):
                buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
        except SuppleMemoryError:
            return None
        number = next(n for n in itertools.count(len(self._buffers) + 1) if n not in self._buffers)
        self._buffers[number] = buffer
        return number << _OFFSET_BITS

    def free(self, addresses: Sequence[int]) -> None:
        for address in addresses:
            del self._buffers[address >> _OFFSET_BITS]  # the driver keeps a buffer until queued work is done with it

    def upload(self, destination: int, source: int, size: int) -> None:
        buffer, offset = self._locate(destination)
        with self._errors("copy"):
            cl.enqueue_copy(self._queue, buffer, _host_memory(source, size), dst_offset=offset, is_blocking=True)

    def download(self, destination: int, source: int, size: int) -> None:
        buffer, offset = self._locate(source)
        with self._errors("copy"):
            cl.enqueue_copy(self._queue, _host_memory(destination, size), buffer, src_offset=offset, is_blocking=True)

    def copy(self, destination: int, source: int, size: int) -> None:
        (written, start), (read, offset) = self._locate(destination), self._locate(source)
        with self._errors("copy"):
            cl.enqueue_copy(self._queue, written, read, byte_count=size, src_offset=offset, dst_offset=start)

    def load(self, code: Code, misaligned: bool) -> Callable[[Function], Any]:
        options = ["-w", *([f"-D{MISALIGNED}"] if misaligned else [])]
        if self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        # For drivers without a cache of their own, pyopencl keeps one, of binaries and pickles. False turns it off.
        cache: Any = private_folder("opencl") or False
        with self._errors("build the program"), warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers report every build
            program = cl.Program(self._context, code.source).build(options, cache_dir=cache)

        def handle(function: Function) -> Any:
            with self._errors(f"load {function.name}"):
                kernel = cl.Kernel(program, function.name)
                threads = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
                shared = kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, self._device)
            if function.threads > threads or shared > self._device.local_mem_size:
                raise DeviceError(
                    f"{function.name} is too large for {self.name} ({self._device.name}); compile for the target "
                    f'"opencl -max-threads={1 << threads.bit_length() - 1} -shared-bytes={self._device.local_mem_size}"'
                )
            return kernel

        return handle

    def runner(self) -> Runner:
        return self._run

    def _run(self, launches: Sequence[Work]) -> None:
        for launch in launches:
            assert isinstance(launch, Launch)
            arguments: list[object] = []
            for parameter, word in zip(launch.function.parameters, launch.arguments, strict=True):
                if parameter.alignment:
                    buffer, word = self._locate(word) if word else (None, 0)
                    arguments.append(buffer)
                arguments.append(_pack_word(word))
            threads = launch.function.threads
            with self._errors(f"run {launch.function.name}"):
                for index, argument in enumerate(arguments):
                    launch.handle.set_arg(index, argument)
                cl.enqueue_nd_range_kernel(self._queue, launch.handle, (launch.blocks * threads,), (threads,))
        with self._errors("run"):
            self._queue.flush()

    def hand_over(self, stream: object) -> None:
        raise BufferError("OpenCL buffers belong to Supple's own context; ask for dl_device=(1, 0), which is a copy")


def _host_memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address))
