"""CUDA devices, through the driver API of `cuda-bindings`.

Supple works in each device's primary context, which PyTorch shares, and on the caller's current stream: PyTorch's if it
has started CUDA, else the legacy default stream. When that stream changes, the new one first waits for the old one.
Any stream but the legacy one may be destroyed by then, so the event to wait for is recorded right after its work.
Streams are told apart by their ids: a handle may come back, and that of the per-thread stream stands for many.

Once PyTorch has started CUDA, memory comes from its allocator, so that neither holds what the other lacks.

A batch that comes a second time becomes a CUDA graph. Before each replay, the nodes whose arguments have changed are
updated, so a graph serves any inputs and sizes, and writes each call's results into that call's own memory.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from supple.errors import SuppleMemoryError, UnsupportedError
from supple.runtime.devices import LEGACY_STREAM, OLDEST_ARCHITECTURE, cublas, current_cuda_stream, torch_has_cuda
from supple.runtime.devices.base import DeviceError, Driver, Fence, Launch, LibraryCall, Loan, Runner, Work
from supple.runtime.devices.code import Code, Function
from supple.runtime.devices.nvrtc import INSTALL_CUDA, compile_cuda

try:
    from cuda.bindings import driver
except ImportError as error:
    raise DeviceError(f"running on CUDA needs cuda-bindings: {INSTALL_CUDA}") from error

_LEGACY_ID = -1
_SMALLEST_GRAPH = 4  # launches; fewer are no slower one by one
_MOST_GRAPHS = 8  # of one stretch, whose launches differ with its sizes only where some have no work


def call(name: str, *arguments: object) -> Any:
    """Calls the driver, and gives the result that comes beside the status."""
    status, *results = getattr(driver, name)(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise SuppleMemoryError(f"the CUDA device is out of memory, in {name}")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"{name} failed with {status.name}")
    return results[0] if results else None


def open_driver(device_id: int) -> CUDA:
    try:
        call("cuInit", 0)
    except RuntimeError as error:  # also what cuda-bindings raises when it finds no library
        raise DeviceError(
            f"cuda:{device_id} needs an NVIDIA GPU and its driver, from https://www.nvidia.com/drivers ({error})"
        ) from error
    if device_id >= (count := call("cuDeviceGetCount")):
        raise DeviceError(f"there is no device cuda:{device_id}; the driver finds {count}")
    return CUDA(device_id)


class CUDA(Driver):
    def __init__(self, device_id: int) -> None:
        device = call("cuDeviceGet", device_id)

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(call("cuDeviceGetAttribute", which, device))

        super().__init__(f"cuda:{device_id}", attribute("MAX_GRID_DIM_X"), int(call("cuDeviceTotalMem", device)))
        self.architecture = f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}"
        if int(self.architecture[3:]) < OLDEST_ARCHITECTURE:
            raise DeviceError(
                f"{self.name} is an {self.architecture}, and Supple needs sm_{OLDEST_ARCHITECTURE} or later"
            )
        self._device_id, self._context = device_id, call("cuDevicePrimaryCtxRetain", device)
        self._last: int | None = None  # the id of the stream that has the latest work
        self._cublas: cublas.Handle | None = None
        self._garbage: list[tuple[str, Any]] = []
        self._spare_events: list[Any] = []
        with self.current():
            self._event = _new_event()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Leaves the thread's own context as it was, since that is PyTorch's current device."""
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def submitting(self, stream: int | None = None) -> _Submission:
        """Gives the stream for new work, on which that comes after all of Supple's earlier work."""
        return _Submission(self, stream or current_cuda_stream(self._device_id))

    def _begin(self, stream: int) -> None:
        own = _LEGACY_ID
        if stream != LEGACY_STREAM:  # which cannot be captured
            if call("cuStreamIsCapturing", stream) != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE:
                raise UnsupportedError("a call cannot be captured in a CUDA graph: Supple makes graphs of its own")
            own = int(call("cuStreamGetId", stream))
        if self._last not in (None, own):
            if self._last == _LEGACY_ID:
                call("cuEventRecord", self._event, LEGACY_STREAM)
            call("cuStreamWaitEvent", stream, self._event, 0)
        self._last = own
        if self._garbage:
            call("cuStreamSynchronize", stream)
            while self._garbage:
                call(*self._garbage.pop(0))

    def destroy_with(self, owner: object, destroy: str, handle: Any) -> None:
        """An owner may die on any thread, while its kernels run. So the driver is told at the next submission."""
        weakref.finalize(owner, self._garbage.append, (destroy, handle))

    def hand_over(self, stream: object) -> None:
        if stream is not None and (not isinstance(stream, int) or stream == 0 or stream < -1):
            raise BufferError(f"a CUDA stream is None, -1 or a positive integer, not {stream!r}")
        if stream != -1:
            # An imported tensor is ready on the caller's stream, to which Supple may have submitted nothing yet.
            for waiting in dict.fromkeys((current_cuda_stream(self._device_id), stream or LEGACY_STREAM)):
                with self.submitting(waiting):
                    pass

    def fence(self) -> Fence:
        with self.submitting():  # refuses a caller who is capturing, whose capture the recording would spoil
            event = self._spare_events.pop() if self._spare_events else _new_event()
            fence = _Fence(self, event)
            weakref.finalize(fence, self._spare_events.append, event)
            call("cuCtxRecordEvent", self._context, event)
        return fence

    def has_library(self) -> bool:
        return cublas.library() is not None

    def lends(self) -> bool:
        return torch_has_cuda()

    def borrow(self, size: int) -> Loan | None:
        torch = sys.modules["torch"]
        # PyTorch's earlier work on the memory is on this stream.
        with self.submitting() as stream, contextlib.suppress(torch.OutOfMemoryError):
            return _Loan(self, stream, torch.UntypedStorage(size, device=torch.device("cuda", self._device_id)))
        return None

    def allocate(self, size: int) -> int | None:
        with self.current(), contextlib.suppress(SuppleMemoryError):
            return int(call("cuMemAlloc", size))
        return None

    def free(self, addresses: Sequence[int]) -> None:
        with self.submitting() as stream:
            call("cuStreamSynchronize", stream)
            for address in addresses:
                call("cuMemFree", address)

    def upload(self, destination: int, source: int, size: int) -> None:
        with self.submitting() as stream:
            call("cuMemcpyHtoDAsync", destination, source, size, stream)
            call("cuStreamSynchronize", stream)  # a copy from pinned memory has not even started yet

    def download(self, destination: int, source: int, size: int) -> None:
        with self.submitting() as stream:
            call("cuMemcpyDtoHAsync", destination, source, size, stream)
            call("cuStreamSynchronize", stream)

    def copy(self, destination: int, source: int, size: int) -> None:
        with self.submitting() as stream:
            call("cuMemcpyDtoDAsync", destination, source, size, stream)

    def load(self, code: Code, misaligned: bool) -> Callable[[Function], Any]:
        fits = code.architecture == self.architecture and not misaligned
        cubin = code.binary if fits else compile_cuda(code.source, self.architecture, misaligned).cubin
        with self.current():
            module = call("cuModuleLoadData", cubin)

        def handle(function: Function) -> Any:
            with self.current():
                return call("cuModuleGetFunction", module, function.name.encode())

        self.destroy_with(handle, "cuModuleUnload", module)
        return handle

    def runner(self) -> Runner:
        stretches: defaultdict[int, _Stretch] = defaultdict(lambda: _Stretch(self))

        def run(work: Sequence[Work]) -> None:
            with self.submitting() as stream:
                launches: list[Launch] = []
                for at, item in enumerate(work):
                    if isinstance(item, LibraryCall):
                        stretches[at].submit(launches, stream)
                        launches, self._cublas = [], self._cublas or cublas.Handle()
                        self._cublas.multiply(item.product, item.addresses, stream)
                    else:
                        launches.append(item)
                stretches[-1].submit(launches, stream)

        return run


class _Submission:
    """A context manager, written out since every call enters a few."""

    __slots__ = ("_device", "_stream")

    def __init__(self, device: CUDA, stream: int) -> None:
        self._device, self._stream = device, stream

    def __enter__(self) -> int:
        call("cuCtxPushCurrent", self._device._context)
        self._device.is_submitting = True
        try:
            self._device._begin(self._stream)
        except BaseException:
            self._leave()
            raise
        return self._stream

    def __exit__(self, *_: object) -> None:
        try:
            if self._stream != LEGACY_STREAM:
                call("cuEventRecord", self._device._event, self._stream)
        finally:
            self._leave()

    def _leave(self) -> None:
        self._device.is_submitting = False
        call("cuCtxPopCurrent")


class _Loan(Loan):
    """PyTorch uses memory again only on the stream that it was taken on."""

    def __init__(self, device: CUDA, stream: int, storage: Any) -> None:
        self._device, self._stream, self._storage, self.address = device, stream, storage, storage.data_ptr()

    def end(self) -> None:
        if self._stream != LEGACY_STREAM or self._device._last != _LEGACY_ID:
            with self._device.submitting(self._stream):
                pass
        self._storage = None


def _new_event() -> Any:
    return call("cuEventCreate", driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)


class _Fence(Fence):
    """An event that has captured all the work of the context."""

    def __init__(self, device: CUDA, event: Any) -> None:
        self._device, self._event = device, event

    def has_passed(self) -> bool:
        with self._device.current():
            status, *_ = driver.cuEventQuery(self._event)
        return bool(status == driver.CUresult.CUDA_SUCCESS)  # an error shows in the next call

    def wait(self) -> None:
        with self._device.submitting() as stream:
            call("cuStreamWaitEvent", stream, self._event, 0)


class _Stretch:
    """The launches between two calls of a library, with a graph for each sequence of functions that has come twice."""

    def __init__(self, device: CUDA) -> None:
        self._device = device
        self._graphs: dict[tuple[int, ...], _Graph | None] = {}
        self._latest: _Graph | None = None

    def submit(self, launches: Sequence[Launch], stream: int) -> None:
        if self._latest and self._latest.launches == launches:
            self._latest.launch(stream)
            return
        key = tuple(int(launch.handle) for launch in launches)
        if key in self._graphs:
            graph = self._latest = self._graphs[key] = self._graphs[key] or _Graph(self._device, launches)
            graph.replay(launches, stream)
            return
        for launch in launches:
            arguments, shape = _Arguments(launch), (launch.blocks, 1, 1, launch.function.threads, 1, 1)
            call("cuLaunchKernel", launch.handle, *shape, 0, stream, arguments.address, 0)
        if len(launches) >= _SMALLEST_GRAPH and len(self._graphs) < _MOST_GRAPHS:
            self._graphs[key] = None


class _Arguments:
    """An array of pointers to a launch's arguments. The driver copies them during the call that takes it."""

    def __init__(self, launch: Launch) -> None:
        count = len(launch.arguments)
        self._words = (ctypes.c_int64 * count)(*launch.arguments)
        start = ctypes.addressof(self._words)
        self._pointers = (ctypes.c_uint64 * count)(*range(start, start + 8 * count, 8))
        self.address = ctypes.addressof(self._pointers)


class _Graph:
    """A chain of kernel nodes. An update affects later replays only, so it need not wait for earlier ones."""

    def __init__(self, device: CUDA, launches: Sequence[Launch]) -> None:
        # Updates name the nodes of the graph, which therefore lives as long as what is made from it.
        graph = call("cuGraphCreate", 0)
        device.destroy_with(self, "cuGraphDestroy", graph)
        self.launches, self._nodes = list(launches), list[Any]()
        for launch in launches:
            arguments, before = _Arguments(launch), self._nodes[-1:]
            self._nodes.append(call("cuGraphAddKernelNode", graph, before, len(before), _node(launch, arguments)))
        self._executable = call("cuGraphInstantiate", graph, 0)
        device.destroy_with(self, "cuGraphExecDestroy", self._executable)

    def replay(self, launches: Sequence[Launch], stream: int) -> None:
        for at, launch in enumerate(launches):
            if launch is not self.launches[at]:
                arguments = _Arguments(launch)
                call("cuGraphExecKernelNodeSetParams", self._executable, self._nodes[at], _node(launch, arguments))
                self.launches[at] = launch
        self.launch(stream)

    def launch(self, stream: int) -> None:
        call("cuGraphLaunch", self._executable, stream)


def _node(launch: Launch, arguments: _Arguments) -> Any:
    node = driver.CUDA_KERNEL_NODE_PARAMS()
    node.func, node.kernelParams = launch.handle, arguments.address
    node.gridDimX, node.gridDimY, node.gridDimZ = launch.blocks, 1, 1
    node.blockDimX, node.blockDimY, node.blockDimZ = launch.function.threads, 1, 1
    return node
