"""Files, external data, names, and what is said of a model that cannot be compiled."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import supple
from supple.errors import UnsupportedError
from tests.frontends.onnx.harness import floats, model_of
from tests.support import check_round_trips

WEIGHT = floats(4, 300)


def affine():
    model = model_of("(float[n, 4] x) => (float[n, 300] y) { p = MatMul(x, w)  y = Relu(p) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    return model


def assert_refused(source, message):
    with pytest.raises(supple.SuppleError, match=message) as caught:
        supple.compile(source)
    assert "\n" not in str(caught.value)


def assert_is_affine(source):
    x = floats(2, 4)
    np.testing.assert_allclose(supple.compile(source)(x), np.maximum(x @ WEIGHT, 0), rtol=1e-5, atol=1e-6)


def with_external_data(folder, **entries):
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(affine(), path, save_as_external_data=True, location="weights.bin")
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


def test_a_file_compiles_without_torch(tmp_path):
    program = f"""
import sys, numpy, supple
sys.modules["torch"] = None
print(supple.compile({str(with_external_data(tmp_path))!r})(numpy.ones((1, 4), "float32")).max())
"""
    printed = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    assert float(printed) == pytest.approx(WEIGHT.sum(0).max())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (affine().SerializeToString()[:-900], "is cut short"),
        (affine().SerializeToString()[:2], "is cut short"),
        (affine().SerializeToString().replace(b"\x22\x06MatMul", b"\x22\x7fMatMul"), "is damaged"),
        (b"PK\x03\x04" + bytes(40), "is not an ONNX model: it is a zip archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b'{"a": 1}', "is not an ONNX model"),
    ],
    ids=["empty", "cut", "cut between fields", "damaged", "zip", "pointer", "text"],
)
def test_a_bad_file(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    assert_refused(tmp_path / "model.onnx", message)


def test_a_path_that_is_no_file(tmp_path):
    assert_refused(str(tmp_path / "absent.onnx"), "is missing")
    assert_refused(tmp_path, "is a folder")


def test_a_newer_version():
    model = affine()
    model.opset_import[0].version = 999
    assert_refused(model, "newer version: it has opset 999")
    model.ir_version = 99
    assert_refused(model, "newer version: it has IR version 99")


def test_any_changed_byte_gives_a_module_or_a_supple_error(tmp_path):
    data = model_of("""(float[n, 4] x) => (float[?, ?] y) <int64[2] s = {-1, 2}> {
        r = Reshape(x, s)  t = Transpose<perm = [1, 0]>(r)  y = Concat<axis = 1>(t, t) }""").SerializeToString()
    outcomes = set()
    for at in range(len(data)):
        for flip in (0x01, 0x08, 0xC0):
            (tmp_path / "model.onnx").write_bytes(data[:at] + bytes([data[at] ^ flip]) + data[at + 1 :])
            try:
                outcomes.add(isinstance(supple.from_onnx(tmp_path / "model.onnx"), supple.Module))
            except supple.SuppleError:
                outcomes.add(False)
    assert outcomes == {True, False}


def test_external_data_in_a_download_cache(tmp_path):
    path = with_external_data(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(path.with_name(name))
    assert_is_affine(tmp_path / "snapshot" / "model.onnx")


def test_external_data_stays_in_the_folder(tmp_path):
    outside = tmp_path / "outside.bin"
    outside.write_bytes(WEIGHT.tobytes())
    for at, location in enumerate(["../outside.bin", "a/../../outside.bin", str(outside), "link.bin"]):
        path = with_external_data(tmp_path / f"model{at}", location=location)
        path.with_name("link.bin").symlink_to(outside)
        assert_refused(path, "points outside the model's folder")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "absent.bin"}, "is missing"),
        ({"offset": "8"}, "is cut short"),
        ({"offset": "-8"}, "is damaged"),
        ({"length": str(1 << 60)}, "is damaged"),
        ({"length": "many"}, "not a number"),
    ],
)
def test_bad_external_data(tmp_path, entries, message):
    assert_refused(with_external_data(tmp_path, **entries), message)


def test_external_data_that_was_not_loaded(tmp_path):
    assert_refused(onnx.load(with_external_data(tmp_path), load_external_data=False), "is not loaded")


@pytest.mark.parametrize("shape", [[1 << 20, 1 << 20], [-4, -300], [1 << 40] * 3])
def test_a_shape_is_checked_against_its_data(shape):
    model = affine()
    model.graph.initializer[0].dims[:] = shape
    assert_refused(model, "tensor 'w' is damaged")


def test_all_unsupported_operators_are_listed():
    model = model_of("""(bool c, float[2] x) => (float[2] y) {
        a = StringSplit(x)  b = StringSplit(a)
        y = If(c) <then_branch = t () => (float[2] p) { p = com.example.Mystery(b) },
                   else_branch = e () => (float[2] q) { q = local.Wrapper(b) }>
    }
    <domain: "local", opset_import: ["": 21]> Wrapper (a) => (b) { b = StringNormalizer(a) }""")
    with pytest.raises(UnsupportedError, match=r"StringSplit \(2 nodes\), com.example.Mystery, StringNormalizer$"):
        supple.compile(model)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("r = Relu(x)  y = MatMul(r, r)", r"inner sizes differ: \[2, 3\] @ \[2, 3\] \(model:2, in MatMul\)"),
        ("y = Add(x, nowhere)", "the value 'nowhere' is not defined"),
        ("y = Add(x)", "lacks its input B"),
        ("y = Concat(x, x)", "lacks its attribute axis"),
        ("y = Softmax<axis = 1.5>(x)", "must be of type INT"),
        ("a = Neg(y)  y = Neg(a)", "is not defined"),
        ("y = Cast<to = 8>(x)", "element type string"),
    ],
)
def test_a_bad_node(nodes, message):
    assert_refused(model_of(f"(float[2, 3] x) => (float[] y) {{ {nodes} }}"), message)


def test_names_stay_text():
    model, name = affine(), 'class"); \n<b>é'
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].name = name
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "2 * past + import os"
    check_round_trips(supple.from_onnx(model))
    x = floats(3, 4)
    np.testing.assert_allclose(supple.compile(model)(**{name: x}), np.maximum(x @ WEIGHT, 0), rtol=1e-5, atol=1e-6)


def test_an_input_with_an_initializer_is_a_weight():
    model = affine()
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [4, 300]))
    assert_is_affine(model)
