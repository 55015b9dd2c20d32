"""Tensors on a GPU, and programs that span it and the CPU."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import supple
from supple.kernel.walk import launches
from supple.runtime.devices import open_device
from supple.script import I, R, T, parse
from tests.support import assert_same, check_every_pass
from tests.targets.gpu.support import GPU, MODES, assert_equal, to_gpu

X = np.arange(24, dtype="float32").reshape(3, 8) - 5
WEIGHT = np.arange(64, dtype="float32").reshape(8, 8) % 5


@I.ir_module
class Split:
    I.module_global_infos({"vdevice": [I.vdevice("llvm"), I.vdevice(GPU)]})

    @T.prim_func(private=True)
    def double(a: T.Buffer(("n", 8), "float32"), out: T.Buffer(("n", 8), "float32")):
        n = T.int64()
        for i, j in T.grid(n, 8):
            out[i, j] = a[i, j] * 2

    @R.function
    def main(x: R.Tensor(("n", 8), "float32", "llvm")):
        n = T.int64()
        first = R.call_tir(Split.double, (R.nn.relu(R.matmul(x, R.const(WEIGHT))),), R.Tensor((n, 8), "float32"))
        there = R.to_vdevice(first, "vdevice:1")
        second = R.call_tir(Split.double, (R.matmul(there, R.const(WEIGHT)),), R.Tensor((n, 8), "float32"))
        ordered = R.sort(second)
        return R.to_vdevice(ordered, "llvm") + x, ordered

    @R.function
    def view_of_a_constant(x: R.Tensor((8,), "float32", "vdevice:1")):
        return x * R.memory.view(R.const(WEIGHT), [8], relative_byte_offset=32)

    @R.function
    def choose(x: R.Tensor((3, 8), "float32", "vdevice:1"), y: R.Tensor((3, 8), "float32", "llvm")):
        if R.sum(x) > R.const(0, "float32"):  # noqa: SIM108
            z = x + x
        else:
            z = y + y
        return z


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("target", ["llvm", GPU])
def test_a_model_split_over_cpu_and_gpu(mode, target):
    executable = supple.compile(Split, target=target, exec_mode=mode)
    calls = [(x, executable(x)) for x in (X, X[:1], X[:0], -X)]
    for x, (home, away) in calls:
        expected = np.sort(np.maximum(x @ WEIGHT, 0) * 2 @ WEIGHT * 2)
        np.testing.assert_array_equal(home, expected + x, strict=True)
        assert_equal(away, expected)
    assert_equal(executable["view_of_a_constant"](to_gpu(X[0])), X[0] * WEIGHT[1])
    assert_equal(executable["choose"](to_gpu(X), -X), X + X)
    np.testing.assert_array_equal(executable["choose"](to_gpu(-X), X), X + X, strict=True)
    with pytest.raises(ValueError, match=f"x: expected a tensor on llvm:0, got one on {GPU}:0"):
        executable(to_gpu(X))
    with pytest.raises(ValueError, match=f"x: expected a tensor on {GPU}:0, got one on cpu:0"):
        executable["choose"](X, X)


def test_every_pass_of_a_split_module_round_trips():
    lowered = check_every_pass(Split)
    assert_same(supple.pipeline.get_default_pipeline()(lowered), lowered)


@I.ir_module
class Programs:
    @T.prim_func
    def shift(a: T.Buffer(("n",), "float32"), out: T.Buffer(("n",), "float32"), by: T.float32):
        n = T.int64()
        for i in range(n):
            out[i] = a[i] + by

    @T.prim_func
    def reverse(a: T.Buffer((2, 32), "float32"), out: T.Buffer((2, 32), "float32")):
        for row in T.gpu_blocks(2):
            for i in T.gpu_threads(32):
                line = T.alloc_buffer((32,), "float32", scope="shared")
                line[i] = a[row, i]
                T.barrier()
                out[row, i] = line[31 - i]

    @R.function
    def take(x: R.Tensor((3, 8), "float32"), at: R.Tensor(("n",), "int64")):
        return R.take(x, at, axis=0)

    @R.function
    def sample(prob: R.Tensor((3, 8), "float32"), row: R.Tensor((1, 1), "int64")):
        return R.multinomial_from_uniform(prob, R.const([[0.3]], "float32"), row)

    @R.function
    def outer(x: R.Tensor(("n",), "float32")):
        return R.outer(x, x)

    @R.function
    def views(x: R.Tensor((128,), "uint8"), offset: R.Prim("int64")):
        view = R.memory.view(x, [8], "float32", offset)
        return view + view, R.memory.ensure_zero_offset(view)

    @R.function
    def window(x: R.Tensor((4,), "float32"), offset: R.Prim("int64")):
        return R.memory.view(x, [3], relative_byte_offset=offset)

    @R.function
    def constant():
        return R.const(WEIGHT)

    @R.function
    def arena(x: R.Tensor((8, 8), "float32")):
        return R.matmul(R.matmul(x, x), x)

    @R.function
    def zeros(sizes: R.Tensor((1,), "int64")):
        n = T.int64()
        shape = R.match_cast(R.tensor_to_shape(sizes), R.Shape([n]))
        return R.zeros(shape, "float32"), R.shape_to_tensor(shape)

    @R.function(pure=False)
    def remember(x: R.Tensor((3, 8), "float32")):
        cache = R.call_packed("vm.builtin.attention_kv_cache_create", x, R.shape([4, 8]), 4, sinfo_args=R.Object)
        grown = R.call_packed("vm.builtin.attention_kv_cache_append", cache, x, sinfo_args=R.Object)
        rows = R.Tensor((7, 8), "float32")
        return R.call_packed("vm.builtin.attention_kv_cache_view", grown, R.shape([7, 8]), sinfo_args=rows)


@pytest.fixture(scope="module", params=MODES)
def programs(request):
    return supple.compile(Programs, target=GPU, exec_mode=request.param)


def test_a_bad_index_is_an_error_and_the_next_call_works(programs):
    with pytest.raises(IndexError, match="index 1099511627776 is out of range for size 3") as caught:
        programs["take"](to_gpu(X), to_gpu(np.array([0, 2**40])))
    assert isinstance(caught.value, supple.SuppleError)
    assert_equal(programs["take"](to_gpu(X), to_gpu(np.array([2, 0]))), X[[2, 0]])


def test_a_bad_index_before_a_barrier(programs):
    prob = to_gpu(np.full((3, 8), 0.125, "float32"))
    with pytest.raises(IndexError, match="index -4000000000 is out of range for size 3"):
        programs["sample"](prob, to_gpu(np.array([[-4_000_000_000]])))
    assert_equal(programs["sample"](prob, to_gpu(np.array([[1]]))), np.array([[2]]))


def test_running_out_of_memory_is_an_error_and_the_next_call_works(programs):
    with pytest.raises(MemoryError, match=f"cannot allocate {2**42} bytes on {GPU}:0") as caught:
        programs["outer"](supple.empty(2**20, device=GPU))
    assert isinstance(caught.value, supple.SuppleError)
    assert_equal(programs["outer"](to_gpu(X[0])), np.outer(X[0], X[0]))


@pytest.mark.parametrize("offset", [0, 64, 4, 3])
def test_views_at_any_offset(programs, offset):
    memory = np.zeros(128, "uint8")
    memory[offset : offset + 32] = X[0].view("uint8")
    base = to_gpu(memory)
    doubled, plain = programs["views"](base, offset)
    assert_equal(doubled, X[0] * 2)
    assert_equal(plain, X[0])
    assert (plain._data == base._data + offset) == (offset == 0 or (offset == 64 and GPU == "cuda"))


def test_a_public_kernel_runs_in_order_where_its_arguments_overlap(programs):
    x, out = to_gpu(np.arange(4, dtype="float32")), supple.empty(4, device=GPU)
    programs["shift"](x, out, 0.5)
    assert_equal(out, np.float32([0.5, 1.5, 2.5, 3.5]))
    programs["shift"](programs["window"](x, 0), programs["window"](x, 4), 10)
    assert_equal(x, np.float32([0, 10, 20, 30]))


def test_a_copy_that_cannot_be_an_alias_is_parallel():
    @R.function
    def main(x: R.Tensor((3, 8), "float32")):
        return R.copy(x)

    (kernel,) = supple.pipeline.get_default_pipeline(GPU)(supple.Module({"main": main})).kernels.values()
    assert launches(kernel)


def test_a_kernel_written_for_a_gpu(programs):
    x, out = np.arange(64, dtype="float32").reshape(2, 32), supple.empty((2, 32), device=GPU)
    programs["reverse"](to_gpu(x), out)
    assert_equal(out, x[:, ::-1])


def test_the_caller_owns_a_returned_constant(programs):
    first, second = programs["constant"](), programs["constant"]()
    assert first._data != second._data
    assert_equal(first, WEIGHT)


def test_sizes_that_depend_on_data(programs):
    zeros, sizes = programs["zeros"](to_gpu(np.array([5])))
    assert_equal(zeros, np.zeros(5, "float32"))
    assert_equal(sizes, np.array([5]))


def test_a_kv_cache(programs):
    assert_equal(programs["remember"](to_gpu(X)), np.concatenate([X, np.zeros((1, 8), "float32"), X]))


def test_concurrent_calls_and_their_arenas(programs):
    inputs = [WEIGHT + number for number in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: programs["arena"](to_gpu(x)), inputs))
    for x, result in zip(inputs, results, strict=True):
        assert_equal(result, x @ x @ x)


def test_bind_copies_to_the_device(programs):
    assert_equal(programs.bind("outer", X[0])(), np.outer(X[0], X[0]))


def test_more_blocks_than_one_launch_may_have(programs, monkeypatch):
    x = np.arange(50, dtype="float32")
    monkeypatch.setattr(open_device(*to_gpu(x).__dlpack_device__()).driver, "max_blocks", 3)
    assert_equal(programs["outer"](to_gpu(x)), np.outer(x, x))


def test_an_executable_pickles_and_counts_its_arena():
    executable = pickle.loads(pickle.dumps(supple.compile(Programs["arena"], target=GPU)))
    assert executable.stats.workspace_bytes == WEIGHT.nbytes
    assert_equal(executable(to_gpu(WEIGHT)), WEIGHT @ WEIGHT @ WEIGHT)


def test_tensors_cross_by_copies():
    there = to_gpu(X)
    assert there.to(GPU) is there and (str(there.device), there.shape) == (f"{GPU}:0", (3, 8))
    np.testing.assert_array_equal(np.asarray(there), X, strict=True)
    np.testing.assert_array_equal(np.from_dlpack(there, device="cpu"), X, strict=True)
    assert_equal(pickle.loads(pickle.dumps(there)), X)
    with pytest.raises(ValueError, match="needs a copy"):
        np.asarray(there, copy=False)


def test_memory_is_reused():
    address = supple.empty(12345, device=GPU)._data
    assert supple.empty(12345, device=GPU)._data == address


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("opencl -arch=sm_80", "unknown option 'arch'"),
        ("opencl -max-threads=8", "max-threads is an integer from 32 up"),
        ("opencl -shared-bytes=8", "shared-bytes is an integer from 16384 up"),
        ("opencl -max_threads=64", "unknown option 'max_threads'; the options are device, max-threads, shared-bytes"),
        ("opencl -device=first", "a device id is an integer"),
        ("cuda -arch=hopper", "written like sm_90"),
        ("cuda -arch=sm_70", "sm_70 is too old: Supple needs a GPU of sm_75 or later"),
        ("cuda -arch=sm_99", "NVRTC cannot compile for sm_99"),
        ("llvm", "reverse is scheduled for a GPU"),
    ],
)
def test_bad_targets(target, message):
    with pytest.raises(supple.SuppleError, match=message):
        supple.compile(supple.Module({"reverse": Programs["reverse"]}), target=target)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("T.barrier()", "belong inside T.gpu_threads"),
        ("for i in T.gpu_threads(4): a[i] = 0", "outermost T.gpu_blocks"),
        ("for b in T.gpu_blocks(1):\n        for i in T.gpu_threads(2048): a[0] = 0", "from 1 to 1024 threads"),
        (
            "for b in T.gpu_blocks(1):\n        for i in T.gpu_threads(32): T.tile_product(a, 0, (a[0],), (a[0],))",
            "8 and 4 elements of one half type",
        ),
    ],
)
def test_malformed_gpu_kernels(body, message):
    with pytest.raises(supple.SuppleError, match=message):
        supple.compile(parse(f'@T.prim_func\ndef f(a: T.Buffer((4,), "float32")):\n    {body}'), target=GPU)


def test_a_missing_device_or_extra_says_what_is_wrong():
    with pytest.raises(supple.SuppleError, match=f"there is no device {GPU}:99"):
        supple.empty(1, device=f"{GPU}:99")
    script = """
import sys, supple
sys.modules["pyopencl"] = sys.modules["cuda.bindings"] = None
for device in ("opencl", "cuda"):
    try:
        supple.empty(1, device=device)
    except supple.SuppleError as error:
        print(error)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert 'pip install "supple[opencl]"' in printed and 'pip install "supple[cuda]"' in printed
