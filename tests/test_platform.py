"""The whole product on whatever platform this is, with no PyTorch. `make check-windows` and `check-aarch64` run it."""

import ctypes
import gc
import sys
import threading
import time

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import supple
from supple.llm.pages import PAGE, Pool
from supple.native import cache_folder
from supple.native.systems import host_system
from supple.runtime.cpus import default_thread_count
from supple.script import R, parse
from tests.support import python

RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.standard_normal((2, 32, 20, 20), np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("platform") / "mes modèles [模型]"
    path.mkdir()
    return path


@pytest.fixture(scope="module")
def model(folder):
    """A convolution and attention over its pixels, and the reference's answer."""
    shapes = {"filters": (48, 32, 3, 3), "weights": (48, 48), "gain": (48,)}
    arrays = {name: RANDOM.standard_normal(shape, np.float32) / 12 for name, shape in shapes.items()}
    nodes = [
        helper.make_node("Conv", ["x", "filters"], ["a"]),
        helper.make_node("Erf", ["a"], ["b"]),
        helper.make_node("Reshape", ["b", "shape"], ["keys"]),
        helper.make_node("Transpose", ["keys"], ["values"], perm=[0, 2, 1]),
        helper.make_node("MatMul", ["values", "weights"], ["queries"]),
        helper.make_node("MatMul", ["queries", "keys"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["shares"]),
        helper.make_node("MatMul", ["shares", "values"], ["c"]),
        helper.make_node("LayerNormalization", ["c", "gain"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, 1, s) for name, s in (("x", ["n", 32, 20, 20]), ("y", ["n", 324, 48])))
    weights = [numpy_helper.from_array(x, name) for name, x in (arrays | {"shape": np.int64([0, 48, -1])}).items()]
    proto = helper.make_model(
        helper.make_graph(nodes, "g", [x], [y], weights), opset_imports=[helper.make_opsetid("", 18)]
    )
    onnx.save(proto, folder / "ré seau.onnx")
    return folder / "ré seau.onnx", ReferenceEvaluator(proto).run(None, {"x": IMAGE})[0]


@pytest.fixture
def threads():
    supple.set_num_threads(4)
    yield
    supple.set_num_threads(default_thread_count())


def test_an_onnx_model_on_several_threads_and_from_several_callers(model, threads):
    executable, results = supple.compile(model[0]), []
    np.testing.assert_allclose(first := executable(IMAGE), model[1], atol=2e-5)
    time.sleep(0.2)  # the workers fall asleep
    callers = [threading.Thread(target=lambda: results.append(executable(IMAGE))) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        for caller in callers:
            step(caller)
    assert [np.array_equal(result, first) for result in results] == [True] * 3


@pytest.mark.parametrize(("name", "error"), [("w8a8", 0.02), ("w4a8", 0.15), ("int4", 0.15), ("bfloat16", 0.01)])
def test_quantised_products(name, error):
    weight, x = (RANDOM.standard_normal(shape, np.float32) for shape in ((70, 256), (21, 256)))
    module = supple.trace(lambda x: R.linear(x, R.const(weight)), R.Tensor(x.shape, "float32"))
    found, expected = supple.compile(module, quantize=name)(x), x @ weight.T
    assert 0 < np.linalg.norm(found - expected) < error * np.linalg.norm(expected)


def test_the_command_line_and_its_cache(model, folder):
    saved, cache = folder / "réseau 1.supple", {"SUPPLE_CACHE_DIR": str(folder / "cache à moi")}
    np.save(folder / "entrée.npy", IMAGE)
    for command in (("compile", model[0], "-o", saved), ("run", saved, folder / "entrée.npy", "-o", folder / "ý.npy")):
        done = python("-m", "supple", *command, **cache)
        assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.load(folder / "ý.npy"), model[1], atol=2e-5)
    assert len(list((folder / "cache à moi" / "programs").iterdir())) == 1
    assert "模型" in python("-m", "supple", "inspect", folder / "missing.supple", **cache).stderr


def scaling(factor):
    return supple.trace(lambda x: x * R.const(np.full(1 << 19, factor, np.float32)), R.Tensor((1 << 19,), "float32"))


def test_a_second_compilation_comes_from_the_cache():
    assert ["legalize" in supple.compile(scaling(7)).stats.seconds for _ in range(2)] == [True, False]


@pytest.mark.parametrize("mmap", [False, True])
def test_a_file_is_replaced_while_it_is_in_use(tmp_path, mmap):
    path, ones = tmp_path / "in use.supple", np.ones(1 << 19, np.float32)
    supple.compile(scaling(2)).save(path)
    old = supple.load(path, mmap=mmap)
    with host_system().open_for_reading(path):
        supple.compile(scaling(3)).save(path)
    assert (old(ones)[-1], supple.load(path)(ones)[-1]) == (2, 3)
    del old
    gc.collect()
    supple.compile(scaling(3)).save(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_cache_that_others_can_write_to_is_not_used(tmp_path, monkeypatch):
    if sys.platform == "win32":
        allow_everyone(tmp_path)
    else:
        tmp_path.chmod(0o777)
    monkeypatch.setenv("SUPPLE_CACHE_DIR", str(tmp_path))
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert cache_folder.private_folder("programs") is None


def allow_everyone(path):
    api, descriptor = ctypes.WinDLL("advapi32"), ctypes.c_void_p()
    assert api.ConvertStringSecurityDescriptorToSecurityDescriptorW("D:(A;;FA;;;WD)", 1, ctypes.byref(descriptor), None)
    assert api.SetFileSecurityW(str(path), 4, descriptor)


def test_deep_recursion_on_a_small_stack_is_an_error():
    executable = supple.compile(
        parse("""
@I.ir_module
class Module:
    @R.function
    def main(x: R.Tensor((), "float32")) -> R.Tensor((), "float32"):
        return R.add(Module.main(R.exp(x)), x)
""")
    )
    errors = []

    def call():
        with pytest.raises(RecursionError) as caught:
            executable(np.zeros((), np.float32))
        errors.append(caught.value)

    before = threading.stack_size(256 << 10)
    (thread := threading.Thread(target=call)).start()
    threading.stack_size(before)
    thread.join()
    assert len(errors) == 1


def test_pages_that_are_given_back_leave_the_others():
    pool = Pool([((2, 256), "float32")], 8, 0)
    pages = [pool.hold(pool.take()) for _ in range(8)]
    pool.caches.arrays[0][:, PAGE:] = 1
    for page in pages[2:6]:
        pool.release(page)
    pool.trim()
    assert pool.caches.arrays[0][:, PAGE : 3 * PAGE].all() and pool.caches.arrays[0][:, 7 * PAGE :].all()


def test_another_platform_imports_and_gives_one_sentence():
    program = """
import sys, numpy, llvmlite.binding, platformdirs
sys.platform = "sunos5"
import supple.errors
from supple.script import R
try:
    supple.compile(supple.trace(R.exp, R.Tensor((2,), "float32")))
except supple.errors.UnsupportedError as error:
    print(error)
"""
    done = python("-c", program)
    assert done.stdout.startswith("Supple runs on Linux") and "this is sunos5" in done.stdout, done.stderr
