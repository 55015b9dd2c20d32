import copy
import importlib
import json
import mmap
import os
import pickle
import platform
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import supple
from supple.native import abi, features, jit
from supple.runtime import registry
from supple.runtime.saved import container
from tests.deployed import INPUTS, TABLE, WEIGHT, check_encoder, encoder, index_with, reference, rewrite, with_index

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture(scope="module")
def exe():
    return supple.compile(encoder())


@pytest.fixture
def path(exe, tmp_path):
    exe.save(tmp_path / "model.supple")
    return tmp_path / "model.supple"


def test_a_saved_file_runs_without_the_compiler(path):
    program = f"""
import sys, numpy as np, supple
print(supple.load(sys.argv[1])(*map(np.array, {[x.tolist() for x in INPUTS]}))[1].tolist())
assert not {{"torch", "onnx", "ml_dtypes", "supple.compiler", "supple.ir", "supple.arith"}} & set(sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, check=True).stdout
    np.testing.assert_allclose(json.loads(output), reference(*INPUTS)[1], atol=1e-5)


def test_a_loaded_executable_is_the_same_and_saves_the_same_bytes(exe, path):
    loaded, before = supple.load(path, mmap=True), path.read_bytes()
    assert (loaded.stats.kernels, loaded.stats.workspace_bytes) == (exe.stats.kernels, exe.stats.workspace_bytes)
    loaded.save(path)  # over the file that it maps
    assert path.read_bytes() == before
    check_encoder(loaded)
    with pytest.raises(IndexError):
        loaded(ids=INPUTS[0] + 10, mask=INPUTS[1], segments=INPUTS[2])


@pytest.mark.parametrize("columns", [8, 40_000], ids=["in memory", "spilled"])
@pytest.mark.parametrize("mode", ["compiled", "bytecode"])
def test_writing_over_a_loaded_file_changes_nothing(tmp_path, columns, mode):
    weight, path = np.random.default_rng(0).standard_normal((8, columns), np.float32), tmp_path / "model"
    supple.compile(encoder(weight=weight), exec_mode=mode).save(path)
    loaded, before = supple.load(path), path.read_bytes()
    assert str(path) not in Path("/proc/self/maps").read_text()
    path.write_bytes(bytes(len(before)))
    np.testing.assert_allclose(loaded(*INPUTS)[0], reference(*INPUTS, weight=weight)[0], atol=1e-5)
    loaded.save(path)
    rewrite(path, lambda content, _: content.update(code=None))
    np.testing.assert_allclose(supple.load(path)(*INPUTS)[0], reference(*INPUTS, weight=weight)[0], atol=1e-5)


@pytest.mark.parametrize("has_room", [True, False])
def test_cold_sections_stay_out_of_memory_if_the_disk_has_room(tmp_path, monkeypatch, has_room):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(container, "CHUNK_BYTES", 300 << 10)  # so the hot sections end inside a chunk
    sections = [np.random.default_rng(size).bytes(size) for size in (5, 700_000, 0, 1_500_000, 3)]
    with (path := tmp_path / "file").open("wb") as file:
        container.write(file, None, list(map(memoryview, sections)))
    if not has_room:
        monkeypatch.setattr(os, "pwrite", full)
    _, views = container.read(path, count_hot=lambda _: 2)
    assert views == sections and all(view.readonly for view in views)
    assert [isinstance(view.obj, mmap.mmap) for view in views] == [False] * 2 + [has_room] * 3


def test_weights_can_be_mapped_and_those_not_packed_are_stored_once(path):
    loaded = supple.load(path, mmap=True)
    assert path.read_bytes().count(TABLE.tobytes()) == 1
    spans = [
        line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line
    ]
    assert all(any(int(a, 16) <= x.ctypes.data < int(b, 16) for a, b in spans) for x in loaded.constants)


def test_unpacked_weights_leave_memory_and_come_back(tmp_path):
    weight = np.random.default_rng(0).standard_normal((8, 40_000), np.float32)
    executable = supple.compile(encoder(weight=weight))
    assert not any(x.flags.owndata for x in executable.origin.weights)
    executable.save(tmp_path / "model")
    rewrite(tmp_path / "model", lambda content, _: content.update(code=None))
    np.testing.assert_allclose(
        supple.load(tmp_path / "model")(*INPUTS)[0], reference(*INPUTS, weight=weight)[0], atol=1e-5
    )


@pytest.mark.parametrize("change", [{"abi": abi.VERSION + 1, "functions": "of another form"}, {"needs": ["avx9000"]}])
def test_code_that_cannot_run_here_is_compiled_again(path, change):
    rewrite(path, lambda content, _: content["code"].update(change))
    loaded = supple.load(path)
    assert loaded.stats.seconds, "it was not compiled"
    check_encoder(loaded)


@pytest.mark.parametrize(
    "options",
    [
        {"target": f"llvm -mtriple={'x86_64' if platform.machine() == 'aarch64' else 'aarch64'}-linux-gnu"},
        {"exec_mode": "bytecode"},
    ],
)
def test_other_architectures_and_bytecode_load_from_the_module(tmp_path, options):
    supple.compile(encoder(), **options).save(tmp_path / "model")
    loaded = supple.load(tmp_path / "model")
    assert loaded.mode == options.get("exec_mode", "compiled")
    check_encoder(loaded)


def test_the_work_of_a_users_pass_survives_compiling_again(tmp_path):
    passes = [lambda _: encoder(), supple.pipeline.get_default_pipeline()]
    supple.compile(encoder(weight=-WEIGHT), pipeline=passes).save(tmp_path / "model")
    rewrite(tmp_path / "model", lambda content, _: content.update(code=None))
    check_encoder(supple.load(tmp_path / "model"))


@pytest.fixture(params=["with its code", "from its module"])
def load_sample(request, tmp_path):
    """The samples stand for users' files: never write them again."""

    def load(version):
        (path := tmp_path / str(version)).write_bytes((SAMPLES / f"version_{version}.supple").read_bytes())
        if request.param == "from its module":
            rewrite(path, lambda content, _: content.update(code=None))
        return supple.load(path)

    return load


def test_the_sample_of_each_version_opens(load_sample):
    for version in range(1, container.VERSION + 1):
        check_encoder(load_sample(version))


def test_the_sample_of_a_users_pipeline_opens(load_sample):
    """Its module is scheduled and planned, so those forms and their attributes have to keep their meaning."""
    loaded, x = load_sample("1_lowered"), np.zeros(4, np.int32)
    check_encoder(loaded)
    loaded["increment"](x[:-1], x[1:])
    assert x.tolist() == [0, 1, 2, 3] and loaded["sums"](x).tolist() == [[0, 2, 6, 12]]
    with pytest.raises(ValueError, match="8"):
        loaded["sums"](np.zeros(9, np.int32))


def test_the_sample_of_a_pytorch_model_keeps_its_containers_and_draws(load_sample, monkeypatch):
    import torch

    # As in a process that has not imported the front end. Importing it first gives monkeypatch a state to go back to.
    front_end = importlib.import_module("supple.frontends.torch.random")
    monkeypatch.setitem(registry._registered, registry.DRAW, registry._first_draw)
    monkeypatch.delitem(sys.modules, front_end.__name__)
    loaded, x = load_sample("1_torch"), torch.ones(2, 3)
    torch.manual_seed(0)
    result = loaded({"x": x}, factor=3)
    torch.manual_seed(0)
    assert result["pair"].noise.equal(torch.randn_like(x.t())) and result["pair"].scaled.equal(x * 3)
    assert result["rest"][0].equal(torch.rand(2)) and result["rest"][1:] == [None]
    with pytest.raises(supple.SuppleError, match="factor"):
        loaded({"x": x}, factor=2)


@pytest.mark.parametrize("opening", ["pickle.loads(data)", "supple.compile(supple.load_json(data.decode()))"])
@pytest.mark.long
def test_a_model_draws_in_a_fresh_process(opening):
    import torch

    module = supple.from_torch(lambda x: x + torch.rand_like(x), (torch.ones(3),))
    data = pickle.dumps(supple.compile(module)) if "pickle" in opening else supple.save_json(module).encode()
    program = f"""
import pickle, sys, supple
data = sys.stdin.buffer.read()
exe = {opening}
assert "torch" not in sys.modules
import torch
torch.manual_seed(0)
result = exe(torch.ones(3))
torch.manual_seed(0)
assert result.equal(1 + torch.rand(3))
"""
    done = subprocess.run([sys.executable, "-c", program], input=data, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_a_model_that_draws_asks_for_pytorch_where_there_is_none():
    program = """
import sys, numpy as np, supple
sys.modules["torch"] = None
supple.load(sys.argv[1])({"x": np.ones((2, 3), np.float32)}, factor=3)
"""
    command = [sys.executable, "-c", program, SAMPLES / "version_1_torch.supple"]
    error = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]
    assert 'draws random numbers with PyTorch: pip install "supple[torch]"' in error


def test_needs_follow_the_processor_that_is_named():
    assert features.needs("x86_64-unknown-linux-gnu", "x86-64", "", False) == {"triple:x86_64-linux"}
    needs = features.needs("x86_64-linux-gnu", "haswell", "-fma,+gfni", False)
    assert {"avx2", "bmi2", "gfni"} <= needs and "fma" not in needs
    assert "cpu:znver4" in features.needs("x86_64-linux-gnu", "znver4", "", False)
    assert features.lacking(features.needs(*jit.host(), True)) == []


def test_containers_baked_values_and_bfloat16_survive(tmp_path):
    function = supple.script.parse(
        """
@R.function
def main(x: R.Tensor((2,), "float32")):
    R.func_attr({"inputs": inputs, "outputs": ("class", "Output", ("y", 1), (("value", 0), ("constant", -0.0)))})
    return x + R.astype(R.const(half), "float32")
""",
        {
            "half": np.array([0.5, 3], ml_dtypes.bfloat16),
            "inputs": (
                ("batch", "either", ("dict", ("x",), (("value", 0),)), False),
                ("k", "keyword", ("constant", np.nan), True),
            ),
        },
    )
    supple.compile(function).save(tmp_path / "model")
    result = supple.load(tmp_path / "model")({"x": np.ones(2, np.float32)}, k=float("nan"))
    assert (result["y"].tolist(), repr(result[1])) == ([1.5, 4], "-0.0")


def test_a_loaded_kernel_takes_arguments_that_overlap(tmp_path):
    kernel = """
@T.prim_func
def main(x: T.Buffer((3, 3), "int32"), y: T.Buffer((3, 3), "int32")):
    for i, j in T.grid(3, 3):
        y[i, j] = x[i, j] + 1
"""
    supple.compile(supple.script.parse(kernel)).save(tmp_path / "model")
    actual, expected = (np.arange(9, dtype=np.int32).reshape(3, 3) for _ in range(2))
    supple.load(tmp_path / "model")(actual.T, actual)
    for index in np.ndindex(3, 3):
        expected[index] = expected.T[index] + 1
    assert actual.tolist() == expected.tolist()


def test_pickles_and_copies_run_and_save(exe, path, monkeypatch):
    for source in (exe, supple.load(path)):
        for twin in (pickle.loads(pickle.dumps(source)), copy.copy(source), copy.deepcopy(source)):
            check_encoder(twin)
            twin.save(path.with_name("twin"))
            assert path.with_name("twin").read_bytes() == path.read_bytes()
    monkeypatch.setattr(features, "lacking", lambda needs: ["avx9000"])
    with pytest.raises(supple.SuppleError, match="lacks avx9000"):
        pickle.loads(pickle.dumps(exe))(*INPUTS)


def flipped(data: bytes, position: int) -> bytes:
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:5], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"\0", "damaged"),
        (lambda data: flipped(data, 100), "damaged: the chunk at byte 64"),
        (lambda data: flipped(data, len(data) - 5), "damaged: its index"),
        (lambda data: b"PK\x03\x04" + data, "not a saved Supple executable: it is a zip"),
        (lambda data: pickle.dumps([1]), "not a saved Supple executable"),
        (lambda data: data[:8] + b"\2" + data[9:], "format version 2.*newer"),
        (lambda data: data[:16] + (1 << 62).to_bytes(8, "little") + data[24:], "cut short"),
        (lambda data: data[:24] + (1 << 62).to_bytes(8, "little") + data[32:], "damaged"),
        (lambda data: with_index(data, index_with(sections=[1 << 60])), "does not fit"),
        (lambda data: with_index(data, lambda text: "[" * 100_000), "not JSON"),
        (lambda data: with_index(data, lambda text: text.replace("[10,8]", f"[{1 << 40},8]")), "malformed array"),
    ],
)
def test_a_bad_file_gets_one_line_that_says_why(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message) as caught:
        supple.load(path)
    assert isinstance(caught.value, supple.SuppleError)
    assert str(path) in str(caught.value) and "\n" not in str(caught.value)


def test_every_byte_is_covered_by_a_checksum(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "CHUNK_BYTES", 48)
    path, sections = tmp_path / "file", [b"a" * 100, b"", b"b" * 64, b"c"]
    with path.open("wb") as file:
        container.write(file, {"key": 1}, list(map(memoryview, sections)))
    assert container.read(path) == ({"key": 1}, sections)
    data = path.read_bytes()
    for position in range(len(data)):
        path.write_bytes(flipped(data, position))
        for shared in (False, True):
            with pytest.raises(supple.SuppleError):
                container.read(path, shared=shared)


def test_what_is_not_a_file_is_named(exe, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for action in (supple.load, exe.save):
        with pytest.raises(FileNotFoundError, match="No such file") as caught:
            action(tmp_path / "missing" / "model")
        assert isinstance(caught.value, supple.SuppleError)
        for other in (tmp_path, tmp_path / "pipe", None, "a\0b"):
            with pytest.raises(supple.SuppleError):
                action(other)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(exe, path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(supple.SuppleError, match="No space left"):
        exe.save(path)
    assert [x.read_bytes() for x in path.parent.iterdir()] == [b"old"]


def test_a_save_keeps_links_and_permissions(exe, path):
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    exe.save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_killed_save_leaves_the_old_file_or_the_new_one(exe, path):
    larger = supple.compile(encoder(table=np.ones((40_000, 8), np.float32)))
    larger.save(path.with_name("new"))
    whole, generator = {path.read_bytes(), path.with_name("new").read_bytes()}, random.Random(0)
    for _ in range(30):
        ready, started = os.pipe()
        if not (child := os.fork()):
            try:
                os.write(started, b"!")
                while True:
                    larger.save(path)
                    exe.save(path)
            finally:
                os._exit(1)
        os.read(ready, 1)
        time.sleep(generator.uniform(0, 0.03))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        os.close(ready)
        os.close(started)
        assert path.read_bytes() in whole
