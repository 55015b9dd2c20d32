"""A stand-in for NVIDIA's driver, which records what it is asked and refuses what the driver's manual forbids.

Its device memory is host memory. It runs no kernels, but a test may do their work in `on_launch`. The enumerations and
structures are those of `cuda-bindings` itself.
"""

import ctypes
import itertools
import re
from dataclasses import dataclass

import numpy as np
from cuda.bindings import driver as bindings

RESULT = bindings.CUresult
_NEED_NO_CONTEXT = re.compile("cuInit|cuDevice.*|cuCtx.*")


@dataclass(frozen=True)
class Launch:
    name: str
    blocks: int
    threads: int
    arguments: tuple[int, ...]
    stream: int = 0


class Driver:
    def __init__(self):
        self.calls, self.launches = [], []
        self.memory, self.objects = {}, {}
        self.contexts, self.capacity, self.capturing = [], 1 << 30, set()
        self.failures = {}
        self.destroyed_streams, self.is_busy = set(), False
        self.parameter_counts = {}
        self.on_launch = lambda launch: None
        self._handles = itertools.count(0x1000, 0x10)

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(bindings, name)
        assert hasattr(bindings, name)

        def call(*arguments):
            assert self.contexts or _NEED_NO_CONTEXT.fullmatch(name), f"{name} needs a current context"
            self.calls.append((name, *arguments))
            result = self.failures.pop(name, None) or getattr(type(self), f"_{name}")(self, *arguments)
            return (result, None) if isinstance(result, RESULT) else (RESULT.CUDA_SUCCESS, result)

        return call

    def named(self, *names):
        return [call for call in self.calls if call[0] in names]

    def _new(self, kind, value=None):
        handle = next(self._handles)
        self.objects[handle] = kind, value
        return kind(handle)

    def _live(self, kind, handle):
        assert self.objects[int(handle)][0] is kind
        return self.objects[int(handle)][1]

    def _destroy(self, kind, handle):
        self._live(kind, handle)
        del self.objects[int(handle)]

    def _on_device(self, address, size):
        assert any(start <= address <= start + block.size - size for start, block in self.memory.items())
        return address

    def _cuInit(self, flags):
        assert flags == 0

    def _cuDeviceGetCount(self):
        return 2

    def _cuDeviceGet(self, number):
        return bindings.CUdevice(number)

    def _cuDeviceGetAttribute(self, which, device):
        values = {"MAX_GRID_DIM_X": 2**31 - 1, "COMPUTE_CAPABILITY_MAJOR": 8, "COMPUTE_CAPABILITY_MINOR": 0}
        return values[which.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def _cuDeviceTotalMem(self, device):
        return self.capacity

    def _cuStreamGetId(self, stream):
        return stream

    def _cuDevicePrimaryCtxRetain(self, device):
        return self._new(bindings.CUcontext, int(device))

    def _cuCtxPushCurrent(self, context):
        self.contexts.append(self._live(bindings.CUcontext, context))

    def _cuCtxPopCurrent(self):
        self.contexts.pop()

    def _cuEventCreate(self, flags):
        return self._new(bindings.CUevent)

    def _cuEventRecord(self, event, stream):
        assert stream not in self.destroyed_streams
        self._live(bindings.CUevent, event)

    def _cuCtxRecordEvent(self, context, event):
        self._live(bindings.CUcontext, context), self._live(bindings.CUevent, event)
        return RESULT.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED if self.capturing else None

    def _cuEventQuery(self, event):
        self._live(bindings.CUevent, event)
        return RESULT.CUDA_ERROR_NOT_READY if self.is_busy else None

    def _cuStreamWaitEvent(self, stream, event, flags):
        self._live(bindings.CUevent, event)

    def _cuStreamSynchronize(self, stream):
        pass

    def _cuStreamIsCapturing(self, stream):
        return bindings.CUstreamCaptureStatus(int(stream in self.capturing))

    def _cuMemAlloc(self, size):
        if size == 0:
            return RESULT.CUDA_ERROR_INVALID_VALUE
        if size + sum(block.size for block in self.memory.values()) > self.capacity:
            return RESULT.CUDA_ERROR_OUT_OF_MEMORY
        block = np.empty(size + 256, "uint8")
        block = block[-block.ctypes.data % 256 :][:size]
        self.memory[block.ctypes.data] = block
        return bindings.CUdeviceptr(block.ctypes.data)

    def _cuMemFree(self, address):
        del self.memory[address]

    def _cuMemcpyHtoDAsync(self, destination, source, size, stream):
        ctypes.memmove(self._on_device(destination, size), source, size)

    def _cuMemcpyDtoHAsync(self, destination, source, size, stream):
        ctypes.memmove(destination, self._on_device(source, size), size)

    def _cuMemcpyDtoDAsync(self, destination, source, size, stream):
        ctypes.memmove(self._on_device(destination, size), self._on_device(source, size), size)

    def _cuModuleLoadData(self, image):
        assert image.startswith(b"\x7fELF")
        return self._new(bindings.CUmodule, image)

    def _cuModuleUnload(self, module):
        self._destroy(bindings.CUmodule, module)

    def _cuModuleGetFunction(self, module, name):
        assert b".text." + name + b"\0" in self._live(bindings.CUmodule, module)
        return self._new(bindings.CUfunction, (module, name.decode(), self.contexts[-1]))

    def _read(self, function, shape, shared_bytes, parameters):
        """Copies the arguments now, as the driver does."""
        module, name, context = self._live(bindings.CUfunction, function)
        self._live(bindings.CUmodule, module)
        assert context == self.contexts[-1] and shared_bytes == 0
        assert 0 < shape[0] < 2**31 and 0 < shape[3] <= 1024 and shape[1:3] == shape[4:] == (1, 1)
        pointers = (ctypes.c_uint64 * self.parameter_counts[name]).from_address(int(parameters))
        return name, shape[0], shape[3], tuple(ctypes.c_int64.from_address(pointer).value for pointer in pointers)

    def _read_node(self, node):
        shape = tuple(getattr(node, f"{part}Dim{axis}") for part in ("grid", "block") for axis in "XYZ")
        return self._read(node.func, shape, node.sharedMemBytes, node.kernelParams)

    def _run(self, described, stream):
        self.launches.append(Launch(*described, stream))
        self.on_launch(self.launches[-1])

    def _cuLaunchKernel(self, function, *arguments):
        *shape, shared_bytes, stream, parameters, extra = arguments
        assert not extra
        self._run(self._read(function, tuple(shape), shared_bytes, parameters), stream)

    def _cuGraphCreate(self, flags):
        return self._new(bindings.CUgraph, {})

    def _cuGraphAddKernelNode(self, graph, dependencies, count, node):
        nodes, handle = self._live(bindings.CUgraph, graph), next(self._handles)
        assert list(map(int, dependencies[:count])) == list(nodes)[-1:], "kernels have to run in order"
        nodes[handle] = self._read_node(node)
        return bindings.CUgraphNode(handle)

    def _cuGraphInstantiate(self, graph, flags):
        return self._new(bindings.CUgraphExec, (graph, dict(self._live(bindings.CUgraph, graph))))

    def _cuGraphExecKernelNodeSetParams(self, executable, handle, node):
        graph, nodes = self._live(bindings.CUgraphExec, executable)
        assert int(handle) in self._live(bindings.CUgraph, graph)
        nodes[int(handle)] = self._read_node(node)

    def _cuGraphLaunch(self, executable, stream):
        for described in self._live(bindings.CUgraphExec, executable)[1].values():
            self._run(described, stream)

    def _cuGraphDestroy(self, graph):
        self._destroy(bindings.CUgraph, graph)

    def _cuGraphExecDestroy(self, executable):
        self._destroy(bindings.CUgraphExec, executable)
