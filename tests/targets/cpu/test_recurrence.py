"""A recurrent layer's loop is one kernel, however many cores there are."""

import numpy as np
import pytest
import torch
from torch import nn

import supple
from tests.frontends.onnx.harness import floats, graph_of, session_of
from tests.support import check_every_pass, methods_of
from tests.targets.cpu.support import TARGETS, assert_close


def layer(name, gates, hidden, options=""):
    weights = {"w": floats(2, gates * hidden, 12), "r": floats(2, gates * hidden, hidden) / hidden}
    nodes = f'y1, y2 = {name}<direction = "bidirectional", hidden_size = {hidden} {options}>(x, w, r, b, lengths)'
    return graph_of("float[t, n, 12] x, int32[n] lengths", nodes, b=floats(2, 2 * gates * hidden), **weights)


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("model", [layer("LSTM", 4, 130), layer("GRU", 3, 9)], ids=["LSTM", "GRU"])
def test_both_directions_with_lengths(model, target):
    executable, oracle = supple.compile(model, target=target), session_of(model)
    for steps, batch in (1, 1), (7, 3), (4, 70):
        inputs = floats(steps, batch, 12), np.arange(batch, dtype=np.int32) % steps + 1
        for actual, expected in zip(executable(*inputs), oracle(*inputs), strict=True):
            assert_close(actual, expected, 1e-5)
    (loop,) = [kernel for kernel in executable.explain().kernels if "steps in one kernel" in kernel.methods]
    assert "packed weights" in loop.methods and "operands packed in the call" not in methods_of(executable)


@pytest.mark.long
def test_the_recursion_gives_the_same_and_no_steps_give_the_first_state():
    module = supple.from_onnx(layer("GRU", 3, 5, ", linear_before_reset = 1"))
    check_every_pass(module)
    plain = [supple.pipeline.legalize_ops, *supple.pipeline.dataflow_lower_passes(), *supple.pipeline.finalize_passes()]
    rolled, recursive = supple.compile(module), supple.compile(module, pipeline=plain)
    for steps in (5, 0):
        inputs = floats(steps, 2, 12), np.array([steps, min(steps, 2)], np.int32)
        for actual, expected in zip(rolled(*inputs), recursive(*inputs), strict=True):
            assert_close(actual, expected, 1e-5)
    assert actual.shape == (2, 2, 5) and not actual.any()


@pytest.mark.parametrize("quantize", [None, "w8a8"])
def test_a_pytorch_layer(quantize):
    torch.manual_seed(0)
    model, x = nn.LSTM(32, 64, 2, bidirectional=True).eval(), torch.randn(9, 3, 32)
    executable = supple.compile(model, (x,), quantize=quantize)
    error = (executable(x)[0] - model(x)[0]).norm() / model(x)[0].norm()
    assert 1e-3 < error < 0.03 if quantize else error < 1e-6
    assert "steps in one kernel" in methods_of(executable)


@pytest.mark.parametrize("decoded_in_place", [True, False])
def test_quantised_weights_are_packed(decoded_in_place):
    w, r = (np.int8(30 * floats(1, rows, 256).clip(-4, 4)) for rows in (8, 64))
    scale, zero = np.float32([0.002]), np.int8([3])
    fused = 'y = com.microsoft.DynamicQuantizeLSTM<hidden_size = 64>(x, w, r, "", "", "", "", "", s, z, s, z)'
    apart = """a = DequantizeLinear(w, s, z) b = DequantizeLinear(r, s, z) c = Transpose<perm = [0, 2, 1]>(a)
        d = Transpose<perm = [0, 2, 1]>(b) y = LSTM<hidden_size = 64>(x, c, d)"""
    models = [graph_of("float[t, n, 8] x", nodes, w=w, r=r, s=scale, z=zero) for nodes in (apart, fused)]
    executable, x = supple.compile(models[decoded_in_place]), floats(5, 2, 8)
    assert_close(executable(x), session_of(models[0])(x)[0], 1e-5)
    (loop,) = [kernel for kernel in executable.explain().kernels if "steps in one kernel" in kernel.methods]
    assert "packed weights" in loop.methods and ("decoded in place" in loop.methods) == decoded_in_place
