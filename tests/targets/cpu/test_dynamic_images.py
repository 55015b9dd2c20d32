"""A convolutional network at symbolic sizes gets the kernels that it gets at fixed ones."""

import pytest
import torch.nn.functional as F

import supple
from fuzz.guarded import guarded
from supple.ir.expr import Constant
from supple.script import R
from tests.support import methods_of, rules_of
from tests.targets.cpu.support import TARGETS, assert_close, build, exact, module_of, random

LAYERS = [
    (random(24, 3, 3, 3), {"stride": 2, "padding": 1}),
    (random(24, 1, 5, 5), {"padding": 2, "groups": 24}),
    (random(20, 24, 1, 1), {}),
    *[(random(20, 1, 3, 3), {"stride": 2, "padding": 1, "groups": 20})] * 4,
    (random(8, 20, 1, 1), {}),
]


def network(x):
    for weights, options in LAYERS:
        attrs = {"strides" if key == "stride" else key: value for key, value in options.items()}
        x = R.nn.leakyrelu(R.nn.conv2d(x, Constant(weights), **attrs), 0.5)
    return x


@pytest.mark.parametrize("target", TARGETS)
def test_any_size_of_image(target):
    executable = build(network, ("n", 3, "h", "w"), target=target)
    for shape in (1, 3, 1, 1), (2, 3, 5, 11), (0, 3, 9, 9), (1, 3, 37, 13), (3, 3, 70, 300):
        (expected,) = exact(random(*shape))
        given = guarded(expected.float())
        for weights, options in LAYERS:
            expected = F.leaky_relu(F.conv2d(expected, *exact(weights), **options), 0.5)
        assert_close(executable(given).numpy(), expected.numpy(), 1e-5)
    assert rules_of(executable) == rules_of(build(network, (1, 3, 640, 640), target=target))
    assert {"written into padding", "neighbours share weights", "runs of points"} <= methods_of(executable)
    assert "streams of weights" not in methods_of(executable)


def test_the_threads_share_an_image_even_if_its_batch_is_symbolic():
    def body(x):
        return x - R.max(x, (1, 2, 3), True)

    assert "rows" not in rules_of(build(body, ("n", 8, "h", "w"))) and rules_of(build(body, ("n", 8, 4, 4))) == ["rows"]


def test_three_vectors_of_columns_need_no_padding():
    module = supple.pipeline.get_default_pipeline("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell")(
        module_of(lambda x: x @ Constant(random(64, 24)), (100, 64))
    )
    assert [kernel.buffers[0].shape for kernel in module.kernels.values()] == [(1, 1, 64, 24)]


def test_a_whole_image_is_reduced_in_the_order_of_its_memory():
    def body(x):
        return R.max(R.permute_dims(x, (2, 0, 1)))

    x = random(300, 70, 5)
    executable = build(body, x)
    assert executable(x) == x.max() and "terms shared among threads" in methods_of(executable)
