"""What a file says about its inputs is a hint, which `shapes` or a call may amend."""

import pickle

import numpy as np
import onnx
import pytest

import supple
from tests.frontends.onnx.harness import assert_agrees, floats, model_of

CROSS = """(float[batch, sequence, 4] q, float[batch, sequence, 4] memory) => (float[] y) {
    k = Transpose<perm = [0, 2, 1]>(memory)
    y = MatMul(q, k)
}"""


def types_of(module):
    return [str(x.type) for x in module["main"].params]


@pytest.fixture
def compiles(monkeypatch):
    """Grows by one for each program that is imported."""
    from supple.frontends.onnx import variants

    calls, original = [], variants.import_model
    monkeypatch.setattr(variants, "import_model", lambda *args: calls.append(None) or original(*args))
    return calls


def test_sizes_of_one_name_may_differ(compiles):
    lengths = [(5, 5), (1, 7), (4, 2), (3, 3)]
    executable = assert_agrees(model_of(CROSS), *([floats(2, n, 4), floats(2, m, 4)] for n, m in lengths))
    assert executable.bind("main", floats(1, 2, 4), memory=floats(1, 3, 4))().shape == (1, 2, 3)
    with pytest.raises(ValueError, match="q: expected shape"):
        executable(floats(2, 3, 5), floats(2, 6, 4))
    assert len(compiles) == 2
    assert pickle.loads(pickle.dumps(executable))(floats(1, 2, 4), floats(1, 2, 4)).shape == (1, 2, 2)


def test_sizes_of_one_name_may_broadcast():
    model = model_of("(float[n] x, float[n] y) => (float[n] z) { z = Add(x, y) }")
    with pytest.raises(ValueError, match="does not broadcast"):
        assert_agrees(model, [floats(1), floats(3)])(floats(2), floats(3))


def test_none_is_no_name(compiles):
    assert_agrees(model_of("(float[None, None] x) => (float[] y) { y = Softmax(x) }"), [floats(2, 3)])
    assert len(compiles) == 1


def test_shapes_fix_and_rename():
    assert types_of(supple.from_onnx(model_of(CROSS), {"memory": (1, "keys", None)})) == [
        "float32[1, sequence, 4]",
        "float32[1, keys, memory_size2]",
    ]
    executable = supple.compile(model_of(CROSS), shapes={"q": (2, 3, 4)})
    assert executable.stats.workspace_bytes is not None
    assert executable(floats(2, 3, 4), floats(2, 5, 4)).shape == (2, 3, 5)
    with pytest.raises(ValueError, match="q: expected shape"):
        executable(floats(2, 5, 4), floats(2, 5, 4))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x": (1,)}, "the inputs are q, memory"),
        ({"q": (1, 2)}, "has 2 sizes"),
        ({"q": (1, -1, 4)}, "is not a shape"),
        ({"q": "abc"}, "must be a tuple"),
        ([(1, 2, 4)], "must be a dict"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(supple.SuppleError, match=message):
        supple.compile(model_of(CROSS), shapes=shapes)


def test_shapes_are_for_onnx():
    with pytest.raises(ValueError, match="shapes is for ONNX"):
        supple.compile(supple.from_onnx(model_of(CROSS)), shapes={})


def test_a_default_is_a_constant_until_it_is_overridden():
    model, x = model_of("(float[1] gain, float[n] x) => (float[n] y) { y = Mul(x, gain) }"), np.float32([1, 2])
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([2]), "gain"))
    assert types_of(supple.from_onnx(model)) == ["float32[n]"]
    assert types_of(supple.from_onnx(model, {"gain": (1,)})) == ["float32[n]", "float32[1]"]
    executable = supple.compile(model)
    model.graph.node[0].op_type = "Add"  # which the executable's snapshot does not see
    np.testing.assert_array_equal([executable(x, gain=np.float32([3])), executable(x)], [[3, 6], [2, 4]])


def test_an_input_without_a_shape(tmp_path):
    model = model_of("(float[] x) => (float[] y) { y = Transpose(x) }")
    with pytest.raises(NotImplementedError, match="has no shape"):
        supple.compile(model).save(tmp_path / "model.supple")
    assert_agrees(model, [floats(2, 3)], [floats(4, 1, 2)], [floats(5, 2)])


def test_a_file_that_has_changed_is_not_read_again(tmp_path):
    onnx.save(model_of(CROSS), tmp_path / "model.onnx")
    executable = supple.compile(tmp_path / "model.onnx")
    onnx.save(model_of(CROSS.replace("MatMul", "Max")), tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="has changed"):
        executable(floats(1, 2, 4), floats(1, 3, 4))
