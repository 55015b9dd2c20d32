"""Every format, through `quantize=`, against float64 and against its own definition in NumPy."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import supple
from supple.formats import format_named
from supple.ir.expr import Constant
from supple.kernel.evaluate import evaluate
from supple.kernel.tensor import Tensor, compute
from supple.passes.quantize import quantize_weights
from supple.script import R
from tests.support import check_every_pass, methods_of
from tests.targets.cpu.support import TARGETS, assert_close, build, exact, module_of, random

# The largest relative error of a product with normal weights and inputs.
ERRORS = {"int8": 0.006, "int4": 0.087, "w8a8": 0.021, "w4a8": 0.1, "bfloat16": 0.003}
INTEGER = ["w8a8", "w4a8"]


def decoded(name, matrix):
    parts = format_named(name).encode(matrix)
    tensors = [Tensor(part.shape, part.dtype.name) for part in parts]
    axes, _, value = compute(matrix.shape, lambda *index: format_named(name).decode(tensors, *index)).definition
    return evaluate(value, axes, dict(zip(tensors, parts, strict=True))).astype(np.float64)


def relative(actual, expected):
    return np.linalg.norm(actual - np.asarray(expected)) / np.linalg.norm(expected)


def linear(name, weights, rows="m", **options):
    return build(lambda x: R.linear(x, Constant(weights)), (rows, weights.shape[1]), quantize=name, **options)


@pytest.mark.parametrize("name", ERRORS)
def test_a_product_at_any_number_of_rows(name):
    weights = random(70, 320)
    executable = linear(name, weights)
    assert sum(x.nbytes for x in executable.constants) < weights.nbytes * (0.7 if name == "bfloat16" else 0.4)
    for rows in (1, 2, 4, 5, 33):
        x = random(rows, 320)
        assert 1e-4 < relative(executable(x), x @ weights.T) < ERRORS[name] * (1 if rows > 30 else 1.3)
        assert relative(executable(x), x @ decoded(name, weights).T) < (0.01 if name in INTEGER else 0.003)
    assert executable(random(0, 320)).shape == (0, 70)


@pytest.mark.parametrize("name", ERRORS)
def test_a_rounded_module_is_stored_and_printed(name):
    module = quantize_weights(module_of(lambda x: x @ Constant(random(64, 20)), (7, 64)), format_named(name))
    ((op, shape, stored, error),) = module.attrs["layers"]
    assert (op, shape, stored) == ("matmul", (64, 20), name) and ERRORS[name] / 4 < error < ERRORS[name] * 1.2
    check_every_pass(module)


def test_four_bits_beat_rounding_by_the_largest_weight():
    weights = random(64, 256)
    groups = weights.reshape(-1, 32)
    steps = np.take_along_axis(groups, abs(groups).argmax(1, keepdims=True), 1) / -8
    plain = (np.rint(groups / steps).clip(-8, 7) * steps).reshape(weights.shape)
    assert relative(decoded("int4", weights), weights) < 0.96 * relative(plain, weights)


@pytest.mark.parametrize("name", INTEGER)
def test_integer_sums_are_the_same_with_every_instruction(name):
    """All activations at the top of their range, on weights of one sign, would saturate a sum in 16 bits."""
    weights, x = np.concatenate([abs(random(20, 256)), np.ones((3, 256), np.float32), random(20, 256)]), random(23, 256)
    x[:4] = 1
    module = module_of(lambda x: R.linear(x, Constant(weights)), x)
    targets = [*TARGETS, "llvm -vector-width=256"]
    results = [supple.compile(module, quantize=name, target=target)(x) for target in targets]
    plain = [supple.pipeline.legalize_ops, *supple.pipeline.dataflow_lower_passes(), *supple.pipeline.finalize_passes()]
    results.append(supple.compile(module, quantize=name, pipeline=plain)(x))
    results.append(supple.compile(quantize_weights(module, format_named(name), {("int8", "int8")}))(x))
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0])
    assert_close(results[0][:4], x[:4] @ decoded(name, weights).T, 1e-3)


@pytest.mark.parametrize("name", ERRORS)
def test_rows_of_zeros_outliers_and_values_that_are_not_finite(name):
    weights, x = random(40, 128), random(9, 128)
    weights[3], weights[4, 7] = 0, 300
    x[0], x[1, 5], x[2, 9], x[3, 9], x[4], x[5], x[6] = (
        0,
        1e4,
        math.nan,
        math.inf,
        x[4] * 1e-30,
        x[5] * 1e30,
        -abs(x[6]),
    )
    result, expected = linear(name, weights, 9)(x), np.nan_to_num(x).astype(np.float64) @ weights.T
    assert not result[0].any() and np.isnan(result[2]).all() and not np.isfinite(result[3]).any()
    assert not result[[1, 4, 5, 6, 7], 3].any()
    for row in (1, 4, 5, 6, 7):
        assert relative(result[row], expected[row]) < 0.25


@pytest.mark.parametrize(
    "name, inputs",
    [("w8a8", 37), ("w8a8", 36), ("w8a8", 70001), ("w8a8", 1 << 20), ("w4a8", 1 << 18), ("w4a8", 48), ("int4", 48)],
)
def test_sums_that_are_odd_or_very_long(name, inputs):
    weights, x = np.ones((2, inputs), np.float32), np.ones((1, inputs), np.float32)
    np.testing.assert_allclose(linear(name, weights, 1)(x), inputs, rtol=0.02)


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.parametrize("value", [0.3, -0.3])
def test_equal_weights_keep_their_value(name, value):
    weights = np.full((2, 64), value, np.float32)
    np.testing.assert_allclose(decoded(name, weights), weights, rtol=0.01)


@pytest.mark.parametrize("name", INTEGER)
def test_a_length_that_is_no_multiple_is_still_multiplied_in_integers(name):
    weights, x = random(70, 301), random(33, 301)
    executable = linear(name, weights)
    assert sum(x.nbytes for x in executable.constants) < weights.nbytes * 0.4
    assert 1e-3 < relative(executable(x), x @ weights.T) < ERRORS[name]
    assert methods_of(executable) >= methods_of(linear(name, random(70, 320)))


@pytest.mark.parametrize("taps, stride", [(7, 2), (16, 16)])
@pytest.mark.parametrize("name", INTEGER)
def test_a_first_layer_of_three_channels(name, taps, stride):
    weights, x = random(96, 3, taps, taps), random(2, 3, 32, 37)
    module = module_of(lambda x: R.nn.conv2d(x, Constant(weights), strides=stride, padding=3), x)
    assert [layer[2] for layer in quantize_weights(module, format_named(name)).attrs["layers"]] == [name]
    expected = F.conv2d(*exact(x, weights), stride=stride, padding=3)
    assert 1e-3 < relative(supple.compile(module, quantize=name)(x), expected) < 1.3 * ERRORS[name]


def test_a_depthwise_convolution_is_left_alone():
    module = module_of(lambda x: R.nn.conv2d(x, Constant(random(64, 1, 11, 11)), groups=64), (1, 64, 16, 16))
    assert quantize_weights(module, format_named("w8a8")) is module


@pytest.mark.parametrize("taps", [1, 9])
def test_the_errors_of_weights_cancel_for_inputs_that_are_alike(taps):
    weights = random(200, 32 * 9)
    integers, scales, _ = format_named("w8a8").encode(weights, taps)
    steps = weights / scales[:, None]
    spans = (200, taps, -1) if taps > 1 else (200, -1)
    ours, nearest = ((x - steps).reshape(spans).sum(1) for x in (integers, np.rint(steps)))
    assert np.linalg.norm(ours) < 0.75 * np.linalg.norm(nearest)


@pytest.mark.parametrize(
    "taps, options",
    [(1, {}), (1, {"stride": 2, "padding": 1}), (3, {"padding": 1}), (3, {"stride": 2, "dilation": 2, "groups": 2})],
)
@pytest.mark.parametrize("name", INTEGER)
def test_a_convolution(name, taps, options):
    weights, x = random(40, 128 // options.get("groups", 1), taps, taps), random(2, 128, 9, 11) + 1
    x[1] *= 1000
    attrs = {"strides" if key == "stride" else key: value for key, value in options.items()}
    executable = build(lambda x: R.nn.conv2d(x, Constant(weights), **attrs), x, quantize=name)
    for actual, expected in zip(executable(x), F.conv2d(*exact(x, weights), **options), strict=True):
        assert 1e-3 < relative(actual, expected) < 1.3 * ERRORS[name]


def test_products_that_share_an_input_round_it_once_in_the_kernel_that_gives_it():
    def body(x):
        normed = R.nn.layer_norm(x, None, None, -1)
        return [R.linear(normed, Constant(random(64, 64) + shift)) for shift in range(3)]

    first, *others = build(body, (9, 64), quantize="w8a8").explain().kernels
    assert {"layer_norm", "round_to_bytes"} <= set(first.operators) and [x.rule for x in others] == ["product"]


def test_bfloat16_rounds_activations_only_where_that_is_faster():
    weights, x = random(40, 96, 3, 3), random(1, 96, 8, 8)
    module = module_of(lambda x: R.nn.conv2d(x, Constant(weights)), x)
    assert quantize_weights(module, format_named("bfloat16")) is module
    executable = supple.compile(quantize_weights(module, format_named("bfloat16"), {("bfloat16", "bfloat16")}))
    rounded = (array.astype(ml_dtypes.bfloat16).astype(np.float32) for array in (x, weights))
    assert_close(executable(x), F.conv2d(*exact(*rounded)))
    assert "packed weights" in methods_of(executable)


def test_an_unknown_format_lists_the_known_ones():
    with pytest.raises(supple.SuppleError, match='"int8", "int4", "w8a8", "w4a8", "bfloat16" or None, not \'int3\''):
        linear("int3", random(4, 32))


def test_torch_compile_takes_the_option_and_a_saved_file_keeps_the_result(tmp_path):
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.GELU(), torch.nn.Linear(96, 8)), torch.randn(5, 64)
    supple.compile(model, (x,), quantize="w8a8").save(tmp_path / "model.supple")
    with torch.no_grad():
        result = torch.compile(model, backend="supple", options={"quantize": "w8a8"})(x)
        assert 1e-3 < relative(result.numpy(), model(x)) < 0.05
    torch.testing.assert_close(supple.load(tmp_path / "model.supple")(x), result)
