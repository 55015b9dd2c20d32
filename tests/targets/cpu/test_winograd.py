"""Where Winograd's algorithm would depart from the direct sum by more than rounding, it is not what runs."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from supple.ir.expr import Constant
from supple.script import R
from tests.support import rules_of
from tests.targets.cpu.support import TARGETS, build, exact, random

SHAPE = (1, 96, 30, 33)
TRAINED = random(96, 96, 3, 3)


def convolution(*weights, target="llvm"):
    def body(x):
        return [R.nn.conv2d(x, Constant(np.float32(w)), padding=1) for w in weights]

    return build(body, SHAPE, target=target)


def test_plain_weights_count_exactly_although_trained_ones_share_their_kernel():
    cells = (random(*SHAPE) > 2.3).astype(np.float32)
    plain = [np.ones_like(TRAINED), np.rint(TRAINED * 50) / 8]
    executable = convolution(TRAINED, *plain, np.full_like(TRAINED, 1 / 9))
    assert [(x.rule, x.calls) for x in executable.explain().kernels if x.rule != "map"] == [
        ("winograd", 1),
        ("product", 3),
    ]
    for result, w in zip(executable(cells)[1:], plain, strict=False):
        np.testing.assert_array_equal(result, F.conv2d(*exact(cells, w), padding=1))


@pytest.fixture(scope="module", params=TARGETS)
def trained(request):
    executable = convolution(TRAINED, target=request.param)
    assert "winograd" in rules_of(executable)
    return executable


@pytest.mark.parametrize("outlier", [math.nan, math.inf, 1e30, -1e9])
@pytest.mark.parametrize("pixel", [(13, 13), (0, 0), (29, 32), (16, 11)])
def test_an_outlier_reaches_only_the_outputs_that_read_it(trained, pixel, outlier):
    x = random(*SHAPE)
    x[0, 5, *pixel] = outlier
    expected = F.conv2d(*exact(x, TRAINED), padding=1).float()
    torch.testing.assert_close(torch.from_numpy(trained(x)[0]), expected, rtol=1e-4, atol=1e-3, equal_nan=True)


def test_zeros_stay_zeros(trained):
    x = np.zeros(SHAPE, np.float32)
    x[0, :, 13, 14] = random(96)
    np.testing.assert_array_equal(trained(x)[0] != 0, F.conv2d(*exact(x, TRAINED), padding=1) != 0)


def test_a_square_on_the_edge_is_not_done_again(trained):
    """The direct sum, which a NaN nearby brings about, rounds differently."""
    x = random(*SHAPE)
    fast = trained(x)[0][0, :, 13, -1]
    x[0, 5, 11, -1] = math.nan
    direct = trained(x)[0][0, :, 13, -1]
    assert np.allclose(fast, direct, atol=1e-3) and (fast != direct).any()


@pytest.mark.parametrize("target", TARGETS)
def test_weights_that_come_with_the_call(target):
    def body(x, w):
        return R.nn.conv2d(x, w, padding=1), R.nn.conv2d_transpose(x, R.permute_dims(w, (1, 0, 2, 3)), padding=1)

    def laid_out(x, w):
        return [R.permute_dims(y, (0, 2, 3, 1)) for y in body(R.permute_dims(x, (0, 3, 1, 2)), w)]

    x = random(3, 22, 17, 52)
    executable = build(laid_out, x.shape, (70, 52, 3, 3), target=target)
    assert [x.rule for x in executable.explain().kernels if "weights transformed in the call" in x.methods] == [
        "winograd"
    ] * 2
    for image, w, tolerance in ((x, random(70, 52, 3, 3), 1e-3), (np.rint(x), np.rint(random(70, 52, 3, 3)), 0)):
        data, weight = exact(image.transpose(0, 3, 1, 2), w)
        expected = F.conv2d(data, weight, padding=1), F.conv_transpose2d(data, weight.transpose(0, 1), padding=1)
        for result, right in zip(executable(image, w), expected, strict=True):
            np.testing.assert_allclose(result, right.permute(0, 2, 3, 1), rtol=0, atol=tolerance)


@pytest.mark.parametrize(("target", "shape"), zip(TARGETS, [(9, 26, 23), (40, 6, 6), (2, 30, 9)], strict=False))
def test_the_gradient_of_weights(target, shape):
    def body(x, gradient):
        data, filters = (R.permute_dims(y, (3, 0, 1, 2)) for y in (x, gradient))
        return R.nn.conv2d(data, filters, padding=1, out_layout="CNHW")

    x, gradient = random(*shape, 72), random(*shape, 50)
    executable = build(body, x.shape, gradient.shape, target=target)
    assert "winograd" in rules_of(executable)
    gradient[0, 1:4, 1:4] = 0
    for outlier, pixel in ((1.0, (2, 2)), (1e30, (2, 2)), (math.inf, (0, 0)), (math.nan, (0, 5))):
        spoiled = x.copy()
        spoiled[0, *pixel, 7] = outlier
        data, filters = (y.permute(3, 0, 1, 2) for y in exact(spoiled, gradient))
        expected = F.conv2d(data, filters, padding=1).transpose(0, 1).float()
        found = torch.from_numpy(executable(spoiled, gradient))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-3, equal_nan=True)
