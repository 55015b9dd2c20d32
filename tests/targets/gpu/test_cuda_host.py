"""What Supple asks of NVIDIA's driver, seen through a stand-in for it."""

import ctypes
import gc
import inspect
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cuda.bindings import driver as bindings

import supple
from supple.frontends.torch.devices import choose_target
from supple.runtime import devices
from supple.runtime.devices import cublas, cuda, memory
from supple.runtime.devices.code import Code
from supple.script import I, R
from supple.targets.gpu import library
from tests.targets.gpu.driver import RESULT, Driver
from tests.targets.gpu.support import MODES

X = np.arange(24, dtype="float32").reshape(3, 8)
WEIGHT = np.maximum.outer(*[np.arange(8, dtype="float32")] * 2)  # symmetric, so that packing leaves it as it is


def _has_driver():
    try:
        return bindings.cuInit(0) is not None
    except RuntimeError:
        return False


without_driver = pytest.mark.skipif(_has_driver(), reason="this machine has NVIDIA's driver")


@I.ir_module
class Programs:
    @R.function
    def main(x: R.Tensor(("n", 8), "float32")):
        w = R.const(WEIGHT)
        return R.matmul(R.matmul(R.matmul(R.matmul(x, w), w), w), w)

    @R.function
    def negate(x: R.Tensor(("n",), "float32")):
        return -x

    @R.function
    def take(x: R.Tensor((3, 8), "float32"), at: R.Tensor((1,), "int64")):
        return R.take(x, at, axis=0)

    @R.function
    def misaligned(x: R.Tensor((3, 8), "float32")):
        return -R.memory.view(x, [4], relative_byte_offset=1)


@pytest.fixture
def driver(monkeypatch):
    stand_in = Driver()
    monkeypatch.setattr(cuda, "driver", stand_in)
    monkeypatch.setattr(devices, "_open", {})
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(cuda.CUDA, "lends", lambda self: False)
    yield stand_in
    assert not stand_in.contexts, "a context was left current"


def build(driver, module=Programs, target="cuda", **options):
    """The driver knows each function's parameters from its machine code. The stand-in reads them from the source."""
    executable = supple.compile(module, target=target, **options)
    (code,) = (constant for constant in executable.constants if isinstance(constant, Code))
    for name, listed in re.findall(r"\) (supple_\w+)\(([^)]*)\)", code.source):
        driver.parameter_counts[name] = listed.count(",") + 1
    return executable


def on_cuda(x, device="cuda"):
    return supple.from_dlpack(x).to(device)


def use_stream(monkeypatch, stream):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=stream))


def array_at(address, shape, dtype="float32"):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def multiply(launch):
    """Does the work of a kernel of `main`."""
    weight, x, out, rows, _ = launch.arguments
    array_at(out, (rows, 8))[...] = array_at(x, (rows, 8)) @ array_at(weight, (8, 8)) % 7


def four_times(x):
    for _ in range(4):
        x = x @ WEIGHT % 7
    return x


@pytest.mark.parametrize("mode", MODES)
def test_a_launch_gets_its_grid_and_arguments_and_is_not_waited_for(driver, mode):
    negate, x = build(driver, exec_mode=mode)["negate"], supple.empty(1000, device="cuda")
    negate(x)
    driver.calls.clear()
    result, launch = negate(x), driver.launches[-1]
    assert (launch.blocks, launch.threads, launch.arguments, launch.stream) == (
        4,
        256,
        (x._data, result._data, 1000, 0),
        1,
    )
    assert not driver.named("cuStreamSynchronize", "cuMemAlloc", "cuModuleLoadData")
    negate(supple.empty(0, device="cuda"))
    assert driver.launches[-1] is launch


def test_a_graph_is_replayed_with_new_arguments_and_results_survive(driver):
    executable, driver.on_launch = build(driver), multiply
    inputs = [X, X + 1, X + 2, X[:2]]
    results = [executable(on_cuda(x)) for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(np.asarray(result), four_times(x))
    counts = [len(driver.named(name)) for name in ("cuLaunchKernel", "cuGraphInstantiate", "cuGraphLaunch")]
    assert counts == [4, 1, 3]


def test_a_replay_updates_only_the_nodes_that_have_changed(driver):
    executable, x, other = build(driver), on_cuda(X), on_cuda(X)
    for _ in range(3):
        executable(x)
    assert not driver.named("cuGraphExecKernelNodeSetParams")
    executable(other)
    assert len(driver.named("cuGraphExecKernelNodeSetParams")) == 1


def test_work_follows_the_callers_stream_in_order(driver, monkeypatch):
    negate, x = build(driver)["negate"], on_cuda(X[0])
    negate(x)
    use_stream(monkeypatch, 0x70)
    driver.calls.clear()
    negate(x), negate(x)
    record, wait, *_ = driver.named("cuEventRecord", "cuStreamWaitEvent", "cuLaunchKernel")
    assert record[2] == 1 and wait[1:3] == (0x70, record[1])
    assert [launch[9] for launch in driver.named("cuLaunchKernel")] == [0x70, 0x70]
    driver.capturing.add(0x70)
    with pytest.raises(supple.SuppleError, match="cannot be captured"):
        negate(x)


@pytest.mark.parametrize(("stream", "waiting"), [(0x90, [0x90]), (None, [1]), (2, [2]), (0x70, []), (-1, [])])
def test_dlpack_export_makes_the_consumers_stream_wait(driver, monkeypatch, stream, waiting):
    use_stream(monkeypatch, 0x70)
    x = on_cuda(X)
    assert supple.from_dlpack(x.__dlpack__(stream=stream))._data == x._data
    assert [call[1] for call in driver.named("cuStreamWaitEvent")] == waiting
    with pytest.raises(BufferError, match="not 0"):
        x.__dlpack__(stream=0)


def test_dlpack_export_also_waits_for_the_stream_on_which_an_imported_tensor_was_made(driver, monkeypatch):
    capsule = on_cuda(X).__dlpack__(stream=-1)
    use_stream(monkeypatch, 0x70)
    supple.from_dlpack(capsule).__dlpack__(stream=0x90)
    record, wait, _ = driver.named("cuEventRecord", "cuStreamWaitEvent")[-3:]
    assert (record[2], wait[1]) == (0x70, 0x90)


def test_dlpack_import_names_the_stream_and_does_not_copy(driver, monkeypatch):
    negate, x, asked = build(driver)["negate"], on_cuda(X[0]), []

    class Producer:
        __dlpack_device__ = x.__dlpack_device__

        def __dlpack__(self, stream, **options):
            asked.append(stream)
            return x.__dlpack__(stream=stream, **options)

    negate(Producer())
    use_stream(monkeypatch, 0x70)
    negate(Producer())
    assert asked == [1, 0x70] and driver.launches[-1].arguments[0] == x._data


def test_a_stream_may_be_destroyed_after_its_call(driver, monkeypatch):
    negate, x = build(driver)["negate"], on_cuda(X[0])
    use_stream(monkeypatch, 0x70)
    negate(x)
    driver.destroyed_streams.add(0x70)
    use_stream(monkeypatch, 0x90)
    negate(x)
    launch, record, wait = driver.named("cuLaunchKernel", "cuEventRecord", "cuStreamWaitEvent")[-5:-2]
    assert (launch[9], record[2], wait[1:3]) == (0x70, 0x70, (0x90, record[1]))


@pytest.mark.parametrize("mode", MODES)
def test_an_exported_result_is_not_reused_while_any_stream_may_still_read_it(driver, mode):
    negate, x, driver.is_busy = build(driver, exec_mode=mode)["negate"], on_cuda(X[0]), True
    address = negate(x)._data
    result = negate(x)
    assert result._data == address, "memory that no one else has had needs no fence"
    result.__dlpack__(stream=-1)
    del result
    kept = negate(x)
    assert kept._data != address and not driver.named("cuStreamWaitEvent")
    driver.is_busy = False
    assert negate(x)._data == address and len(driver.named("cuCtxRecordEvent")) == 1


@pytest.mark.parametrize("limit", ["fenced bytes", "capacity"])
def test_exported_memory_is_waited_for_when_memory_is_short(driver, monkeypatch, limit):
    driver.is_busy = True
    if limit == "capacity":
        driver.capacity = 3 << 20
    else:
        monkeypatch.setattr(memory, "MAX_FENCED_BYTES", 1 << 20)
    for _ in range(2):
        supple.empty(2 << 20, "uint8", "cuda").__dlpack__(stream=-1)
    record, wait, *freed = driver.named("cuCtxRecordEvent", "cuStreamWaitEvent", "cuStreamSynchronize", "cuMemFree")
    assert (wait[0], wait[2]) == ("cuStreamWaitEvent", record[2]) and len(driver.memory) == 1
    assert [call[0] for call in freed] == ["cuStreamSynchronize", "cuMemFree"] * (limit == "capacity")


def test_a_failed_check_is_reported_once(driver):
    take, arguments = build(driver)["take"], (on_cuda(X), on_cuda(np.array([9])))
    driver.on_launch = lambda launch: array_at(launch.arguments[-2], 3, "int64").__setitem__(..., (1, 9, 3))
    with pytest.raises(IndexError, match="index 9 is out of range for size 3"):
        take(*arguments)
    driver.on_launch = lambda launch: None
    assert take(*arguments).shape == (1, 8)


@pytest.mark.parametrize("name", ["cuModuleLoadData", "cuLaunchKernel", "cuGraphInstantiate", "cuGraphLaunch"])
def test_a_driver_error_names_its_call_and_the_next_call_works(driver, name):
    executable, driver.on_launch = build(driver), multiply
    driver.failures[name] = RESULT.CUDA_ERROR_INVALID_VALUE
    with pytest.raises(supple.SuppleError, match=f"{name} failed with CUDA_ERROR_INVALID_VALUE"):
        for _ in range(2):
            executable(on_cuda(X))
    np.testing.assert_array_equal(np.asarray(executable(on_cuda(X + 1))), four_times(X + 1))


def test_idle_memory_is_freed_before_an_allocation_fails(driver):
    driver.capacity = 3 << 20
    supple.empty(2 << 20, "uint8", "cuda")
    kept = supple.empty(3 << 19, "uint8", "cuda")
    assert [call[0] for call in driver.named("cuStreamSynchronize", "cuMemFree")] == [
        "cuStreamSynchronize",
        "cuMemFree",
    ]
    with pytest.raises(MemoryError, match=f"cannot allocate {2 << 20} bytes on cuda:0"):
        supple.empty(2 << 20, "uint8", "cuda")
    assert list(driver.memory) == [kept._data]


def test_an_executable_takes_its_module_graphs_and_memory_with_it(driver):
    executable = build(driver)
    executable(on_cuda(X)), executable(on_cuda(X))
    del executable
    gc.collect()
    with pytest.raises(MemoryError):
        supple.empty(2 * driver.capacity, "uint8", "cuda")
    assert not driver.memory
    assert not {bindings.CUmodule, bindings.CUgraph, bindings.CUgraphExec} & {
        kind for kind, _ in driver.objects.values()
    }


def test_another_architecture_or_a_misaligned_view_is_compiled_again(driver):
    executable = build(driver, target="cuda -arch=sm_90")
    (code,) = (constant for constant in executable.constants if isinstance(constant, Code))
    executable["negate"](on_cuda(X[0])), executable["misaligned"](on_cuda(X))
    assert len({code.binary, *(call[1] for call in driver.named("cuModuleLoadData"))}) == 3


def test_the_examples_choose_the_device(driver):
    x = on_cuda(X[0], "cuda:1")
    negate = build(driver, supple.Module({"main": Programs["negate"]}), None, args=(x,))
    assert str(negate(x).device) == "cuda:1"
    np.testing.assert_array_equal(np.asarray(x.to("cuda:0")), X[0])
    with pytest.raises(ValueError, match="expected a tensor on cuda:1, got one on cuda:0"):
        negate(x.to("cuda:0"))
    with torch._subclasses.FakeTensorMode():
        examples = [torch.empty(()), torch.empty(2, device="cuda:1")]
    chosen = [str(choose_target(stated, examples)) for stated in (None, "cuda -arch=sm_90", "llvm")]
    assert chosen == ["cuda -device=1", "cuda -arch=sm_90 -device=1", "llvm"]


class Cublas:
    """Computes `cublasGemmEx` for float32 as NVIDIA's manual defines it, on column-major matrices."""

    def __init__(self):
        self.streams = []

    def cublasCreate_v2(self, handle):
        return 0

    def cublasSetMathMode(self, handle, mode):
        return 0

    def cublasSetStream_v2(self, handle, stream):
        self.streams.append(stream.value)

    def cublasGemmEx(self, handle, op_a, op_b, m, n, k, alpha, a, _a, lda, b, _b, ldb, beta, c, _c, ldc, compute, algo):
        def matrix(pointer, transposed, rows, columns, leading):
            rows, columns = (columns, rows) if transposed else (rows, columns)
            stored = array_at(pointer.value, (columns, leading))[:, :rows].T
            return stored.T if transposed else stored

        assert (_a, _b, _c, compute, beta._obj.value) == (0, 0, 0, 68, 0)
        matrix(c, 0, m, n, ldc)[...] = alpha._obj.value * matrix(a, op_a, m, k, lda) @ matrix(b, op_b, k, n, ldb)


@pytest.mark.parametrize("present", [True, False])
def test_large_plain_products_go_to_cublas_if_it_is_present(driver, monkeypatch, present):
    @R.function
    def main(x: R.Tensor((3, 8), "float32"), a: R.Tensor((8, 5), "float32"), b: R.Tensor((7, 5), "float32")):
        return R.linear(R.matmul(x, a), b)

    stand_in, a, b = Cublas(), WEIGHT[:, :5], WEIGHT[:7, :5]
    monkeypatch.setattr(library, "_LEAST_PRODUCTS", 100)
    monkeypatch.setattr(cublas, "library", lambda: stand_in if present else None)
    result = build(driver, main)(*map(on_cuda, (X, a, b)))
    assert (stand_in.streams, len(driver.launches)) == (([1, 1], 0) if present else ([], 2))
    if present:
        np.testing.assert_array_equal(np.asarray(result), X @ a @ b.T)


@without_driver
def test_cuda_bindings_take_the_arguments_of_every_call(driver):
    """They convert their arguments first, and only then miss the driver."""
    executable = build(driver)
    for x in (X, X, X[:1]):
        np.asarray(executable(on_cuda(x)))
    on_cuda(X).__dlpack__(stream=0x90, copy=True)
    del executable
    gc.collect()
    with pytest.raises(MemoryError):
        supple.empty(2 * driver.capacity, "uint8", "cuda")
    last = {name: arguments for name, *arguments in driver.calls}
    assert set(last) == set(re.findall(r'[".](cu[A-Z]\w+)["(]', inspect.getsource(cuda)))
    for name, arguments in last.items():
        with pytest.raises(RuntimeError, match=r"driver|libcuda|not found"):
            getattr(bindings, name)(*arguments)


@without_driver
def test_without_a_driver_only_a_stated_architecture_compiles_and_its_first_call_fails():
    with pytest.raises(supple.SuppleError, match="needs an NVIDIA GPU and its driver"):
        supple.compile(Programs, target="cuda")
    executable = supple.compile(Programs, target="cuda -arch=sm_90")
    with pytest.raises(supple.SuppleError, match="needs an NVIDIA GPU and its driver"):
        executable(X)


def test_compiling_without_nvrtc_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(supple.SuppleError, match=r"supple\[cuda\]"):
        supple.compile(Programs, target="cuda -arch=sm_86")
