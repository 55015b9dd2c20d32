"""Files that arrive quantised run on dot instructions. ONNX Runtime saturates on AVX2, so ONNX's reference judges."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import supple
from supple.lowering.explain import explain
from tests.frontends.onnx.harness import floats, graph_of
from tests.support import check_every_pass

VNNI = "llvm -mtriple=x86_64-linux-gnu -mcpu=icelake-server"
ARM = "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1"
RANDOM = np.random.default_rng(0)


def codes(dtype, *shape):
    return RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def check(model, dot, *calls):
    executable, oracle = supple.compile(model), ReferenceEvaluator(model)
    for inputs in calls:
        (expected,) = oracle.run(None, dict(zip(oracle.input_names, inputs, strict=False)))
        margin = 1e-5 * abs(expected).max(initial=0) if expected.dtype.kind == "f" else 0
        np.testing.assert_allclose(executable(*inputs), expected, rtol=0, atol=margin, strict=True)
    lowered = supple.pipeline.get_default_pipeline(VNNI)(supple.from_onnx(model))
    assert dot in {method for kernel in explain(lowered).kernels for method in kernel.methods}


@pytest.mark.parametrize("data", ["uint8", "int8"])
@pytest.mark.parametrize("weights, zeros", [("int8", None), ("uint8", ()), ("int8", (40,))])
def test_a_product_with_any_zero_points(data, weights, zeros):
    given = {"w": codes(weights, 64, 40), "wz": np.zeros((), weights) if zeros is None else codes(weights, *zeros)}
    model = graph_of(f"{data}[2, n, 64] x, {data} z", "y = MatMulInteger(x, w, z, wz)", **given)
    calls = [[codes(data, 2, rows, 64), np.array(codes(data))] for rows in (1, 2, 19)]
    check(model, "dot_u8s8", *calls, [np.full((2, 3, 64), np.iinfo(data).max, data), np.zeros((), data)])


@pytest.mark.parametrize(
    "weights, channels, groups, dot",
    [("int8", 16, 1, "dot_u8s8"), ("uint8", 16, 2, "dot_s16"), ("int8", 3, 1, "multiply-add")],
)
def test_a_convolution_is_padded_with_its_zero_point(weights, channels, groups, dot):
    given = {"w": codes(weights, 32, channels // groups, 3, 3), "wz": np.array(90 * (weights == "uint8"), weights)}
    nodes = f"y = ConvInteger<pads = [1, 2, 0, 1], strides = [2, 1], group = {groups}>(x, w, z, wz)"
    calls = [[codes("uint8", 2, channels, *size), np.array(77, np.uint8)] for size in ((2, 1), (9, 11))]
    check(graph_of(f"uint8[n, {channels}, h, w] x, uint8 z", nodes, **given), dot, *calls)


def around(product, shape, weights, axis, dtype):
    count = weights.shape[axis]
    given = {"s": np.float32(0.02), "z": np.array(9, dtype), "w": weights, "ws": abs(floats(count)) / 100}
    nodes = f"""q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)
        b = DequantizeLinear<axis = {axis}>(w, ws, wz) y = {product}"""
    return graph_of(f"float[{shape}] x", nodes, wz=np.zeros(count, np.int8), bias=floats(count), **given)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_products_between_quantize_and_dequantize(dtype):
    images = around("Conv<pads = [1, 1, 1, 1]>(a, b, bias)", "n, 8, h, w", codes("int8", 300, 8, 3, 3), 0, dtype)
    check(images, "dot_u8s8", [floats(2, 8, 5, 6)])
    check(around("Gemm(a, b, bias)", "n, 32", codes("int8", 32, 300), 1, dtype), "dot_u8s8", [floats(7, 32)])
    check(
        around("MatMul(a, b)", "n, 32", codes("int8", 32, 20), 1, dtype), "dot_u8s8", [floats(0, 32)], [floats(1, 32)]
    )


def test_scales_along_the_sum_stay_inside_it():
    check(around("MatMul(a, b)", "n, 32", codes("int8", 32, 20), 0, "uint8"), "multiply-add", [floats(7, 32)])


def test_arm_gets_signed_codes_and_every_pass_gives_a_valid_module():
    module = supple.from_onnx(around("MatMul(a, b)", "n, 32", codes("int8", 32, 20), 1, "uint8"))
    assert any("dot_s8s8" in kernel.methods for kernel in explain(check_every_pass(module, ARM)).kernels)
    signed, x = next(iter(supple.pipeline.legalize_passes(ARM)[1:])), floats(5, 32)
    np.testing.assert_array_equal(supple.compile(signed(module))(x), supple.compile(module)(x))


def test_weights_whose_shape_is_symbolic():
    nodes = "rows = Shape<start = 1>(x) s = Concat<axis = 0>(rows, eight) b = Reshape(w, s) y = MatMulInteger(x, b)"
    w, x = codes("int8", 512), codes("uint8", 2, 64)
    executable = supple.compile(graph_of("uint8[2, n] x", nodes, w=w, eight=np.array([8])))
    np.testing.assert_array_equal(executable(x), x.astype(np.int32) @ w.reshape(64, 8))
