import ctypes
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import supple
from supple.native.dlpack import DATA_TYPES, Legacy, View
from tests.deployed import INPUTS, encoder, reference

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

EXAMPLE = Path(__file__).parents[2] / "examples/c/embed.c"
STRICT = ["cc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
IDENTITY = '@R.function\ndef main(x: R.Tensor((2,), "int8")):\n    R.func_attr({"inputs": inputs})\n    return x'


@pytest.fixture(scope="module")
def exe():
    return supple.compile(encoder())


@pytest.fixture(scope="module")
def folder(exe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    supple.export_c(exe, folder / "model.o")
    return folder


@pytest.fixture(scope="module")
def library(folder):
    subprocess.run(
        ["cc", "-shared", "-Wl,-z,defs", "model.o", "-pthread", "-lm", "-o", "model.so"], cwd=folder, check=True
    )
    library = ctypes.CDLL(folder / "model.so")
    library.model_create.restype, library.model_last_error.restype = ctypes.POINTER(ctypes.c_char), ctypes.c_char_p
    return library


def view(array, **changes):
    words = ctypes.c_int64 * array.ndim
    strides = words(*(stride // array.itemsize for stride in array.strides))
    result = View(array.ctypes.data, 1, 0, array.ndim, DATA_TYPES[array.dtype.name], words(*array.shape), strides, 0)
    for name, value in changes.items():
        setattr(result, name, value)
    return result


def run(library, views, output_count=2):
    """The status, the message and the outputs, which are read after the session is gone."""
    session, outputs = library.model_create(), (ctypes.POINTER(Legacy) * output_count)()
    status = library.model_run(session, (View * len(views))(*views), len(views), outputs, output_count)
    message = library.model_last_error(session).decode()
    library.model_destroy(session)
    arrays = []
    for output in filter(None, outputs):
        tensor = output.contents.view
        data = ctypes.cast(tensor.data, ctypes.POINTER(ctypes.c_float))
        arrays.append(np.ctypeslib.as_array(data, tensor.shape[: tensor.ndim]).copy())
        assert tensor.strides[: tensor.ndim] == [stride // 4 for stride in arrays[-1].strides]
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(output.contents.deleter)(output)
    return status, message, arrays


def test_the_example_links_and_gives_the_same_numbers(exe, folder):
    subprocess.run([*STRICT, EXAMPLE, "model.o", "-I.", "-pthread", "-lm", "-o", "embed"], cwd=folder, check=True)
    done = subprocess.run([folder / "embed", "3", "1", "4"], capture_output=True, text=True, check=True)
    inputs = [x[:1, :3] for x in INPUTS]
    printed = np.loadtxt(done.stdout.splitlines(), np.float32)
    np.testing.assert_array_equal(printed, exe(*inputs)[0][0])
    np.testing.assert_allclose(printed, reference(*inputs)[0][0], atol=1e-5)

    done = subprocess.run([folder / "embed", "77"], capture_output=True, text=True)
    assert done.returncode == 1 and "77" in done.stderr


def test_only_the_interface_is_visible(folder):
    symbols = subprocess.run(["nm", "-g", "--defined-only", folder / "model.o"], capture_output=True, text=True).stdout
    assert symbols.split()[2::3] == [f"model_{x}" for x in ("create", "destroy", "last_error", "run", "set_threads")]


def test_sessions_run_at_once_on_worker_threads(library):
    library.model_set_threads(3)
    ids = np.random.default_rng(0).integers(0, 10, (64, 300))
    inputs = ids, np.ones_like(ids), np.zeros_like(ids)
    before = len(list(Path("/proc/self/task").iterdir()))
    assert run(library, list(map(view, inputs)))[0] == 0
    assert len(list(Path("/proc/self/task").iterdir())) > before
    with ThreadPoolExecutor(3) as pool:
        for status, message, outputs in pool.map(lambda _: run(library, list(map(view, inputs))), range(6)):
            assert (status, message) == (0, "")
            np.testing.assert_allclose(outputs[0], reference(*inputs)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("ids", "status"),
    [(INPUTS[0].astype(np.int32), 1), (INPUTS[0][0], 2), (INPUTS[0][:1], 2), (INPUTS[0] + 10, 3)],
)
def test_the_programs_errors_read_as_in_python(library, ids, status):
    with pytest.raises(supple.SuppleError) as caught:  # a stored module has no source lines
        supple.compile(supple.load_json(supple.save_json(encoder())))(ids, *INPUTS[1:])
    assert run(library, [view(ids), *map(view, INPUTS[1:])]) == (status, str(caught.value), [])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": 99}, "has an unknown dtype"),
        ({"device_type": 2}, "is not on the CPU"),
        ({"ndim": -1}, "has no valid shape"),
        ({"shape": None}, "has no valid shape"),
        ({"shape": (ctypes.c_int64 * 2)(-2, 5)}, "has a size that is negative or too large"),
        ({"shape": (ctypes.c_int64 * 2)(1 << 32, 1 << 32)}, "has a size that is negative or too large"),
        ({"strides": (ctypes.c_int64 * 2)(1, 2)}, "is not dense and row-major"),
        ({"data": 0}, "has no data"),
        ({"byte_offset": 1}, "is not aligned to its elements"),
    ],
)
def test_a_bad_tensor_is_refused(library, changes, message):
    assert run(library, [*map(view, INPUTS[:2]), view(INPUTS[2], **changes)])[1:] == (f"input 2 {message}", [])


def test_wrong_counts_and_a_null_session_are_refused(library):
    assert run(library, list(map(view, INPUTS[:2]))) == (1, "expected 3 inputs, got 2", [])
    assert run(library, list(map(view, INPUTS)), 1) == (1, "expected 2 outputs, got 1", [])
    assert library.model_run(None, None, 0, None, 0) == 2


def test_names_stay_text_and_two_models_share_a_program(folder):
    inputs = (('*/ "\n#error injected\n??/\\', "either", ("value", 0), False),)
    supple.export_c(supple.compile(supple.script.parse(IDENTITY, {"inputs": inputs})), folder / "2nd-model.o")
    (folder / "both.c").write_text("""#include "model.h"
#include "2nd-model.h"
int main(void) { return !model_create() || !model_2nd_model_create(); }
""")
    subprocess.run(
        [*STRICT, "both.c", "model.o", "2nd-model.o", "-pthread", "-lm", "-o", "both"], cwd=folder, check=True
    )
    subprocess.run([folder / "both"], check=True)


def test_another_architecture_gets_its_own_run_time(exe, tmp_path):
    supple.export_c(exe, tmp_path / "arm.o", target="llvm -mtriple=aarch64-linux-gnu")
    assert (tmp_path / "arm.o").read_bytes()[18] == 183  # EM_AARCH64


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            'def main(x: R.Tensor()):\n    return R.call_pure_packed("mine", x, sinfo_args=R.Tensor())',
            "calls mine",
        ),
        (
            'def main(x: R.Tensor()):\n    return R.call_pure_packed("torch.draw", x, sinfo_args=R.Tensor())',
            "draws random numbers",
        ),
        ('def main(x: R.Shape(("n",))):\n    return x', "only tensors, but x is"),
    ],
)
def test_what_needs_python_is_refused(tmp_path, text, message):
    with pytest.raises(NotImplementedError, match=message):
        supple.export_c(supple.compile(supple.script.parse(f"@R.function\n{text}")), tmp_path / "model.o")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["", "a b", "1st", "x;", "pthread"])
def test_a_name_must_be_an_identifier(exe, tmp_path, name):
    with pytest.raises(supple.SuppleError, match="name"):
        supple.export_c(exe, tmp_path / "model.o", name=name)
