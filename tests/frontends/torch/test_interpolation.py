"""`interpolate` reads the very pixels that eager's kernels do. Each pixel here holds its own position."""

import math

import pytest
import torch
import torch.nn.functional as F

import supple
from tests.frontends.torch.harness import assert_matches, check_backend, check_export, compiled, operators_of

SCALES = (0.1, 1 / 3, 0.7, 1.02, 1.1, 2.01, 41)
modes = pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])


def pixels(*shape, dtype=torch.float32):
    return (torch.arange(math.prod(shape)) % 251).reshape(shape).to(dtype)


def free(*axes):
    return dict.fromkeys(axes, torch.export.Dim.DYNAMIC)


@modes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nearest_between_any_two_sizes(mode, dtype):
    def resize(x, like):
        line = F.interpolate(x[:, :, 0], like.shape[0], mode=mode)
        return line, F.interpolate(x, (3, like.shape[0]), mode=mode)

    calls = [(pixels(1, 1, 2, n, dtype=dtype), torch.empty(m)) for n in (14, 2, 4, 26) for m in range(3, 170)]
    check_export(resize, *calls, dynamic_shapes=(free(3), free(0)))


@modes
def test_nearest_by_scales(mode):
    def resize(x):
        return [F.interpolate(y, scale_factor=scale, mode=mode) for y in (x, x[0]) for scale in (0.7, 1.02, 2.01)]

    check_export(resize, *[(pixels(1, 2, 9, n),) for n in range(10, 190, 7)], dynamic_shapes=(free(3),))


@pytest.mark.parametrize(("check", "mode"), [(check_backend, "nearest"), (check_export, "nearest-exact")])
def test_each_kernel_of_eager_is_followed(check, mode):
    def resize(line, image, wide, last, volume):
        images = [F.interpolate(x, scale_factor=1.005, mode=mode) for x in (image, wide, last, volume)]
        return *images, *(F.interpolate(line, scale_factor=scale, mode=mode) for scale in SCALES)

    last = pixels(1, 2, 130, 4).permute(0, 3, 1, 2)
    check(resize, (pixels(1, 1, 30), pixels(1, 1, 3, 30), pixels(1, 4, 2, 130), last, pixels(1, 1, 2, 3, 4)))


@pytest.mark.parametrize(("mode", "dynamic"), [("nearest", False), ("nearest-exact", True)])
def test_gradient_of_nearest(mode, dynamic):
    def resize(x, volume):
        planes = F.interpolate(x, scale_factor=(2, 1.02), mode=mode), F.interpolate(x[0], 41, mode=mode)
        return *planes, F.interpolate(volume, scale_factor=(1, 0.7, 3), mode=mode)

    def run(function):
        inputs = [pixels(1, 2, 3, 14).requires_grad_(), pixels(1, 1, 2, 10, 3).requires_grad_()]
        results = function(*inputs)
        return results, torch.autograd.grad(results, inputs, [pixels(*x.shape) for x in results])

    assert_matches(run(compiled(resize, dynamic=dynamic)), run(resize))


@modes
def test_doubling_is_an_index_map(mode):
    module = supple.from_torch(lambda x: F.interpolate(x, scale_factor=2, mode=mode), (pixels(1, 1, 3, 3),))
    assert set(operators_of(module)) == {"repeat"}


def test_smooth_resizing_leaves_an_axis_that_keeps_its_size():
    def resize(x):
        options = ("bilinear", False), ("bilinear", True), ("bicubic", True), ("bicubic", False)
        return [F.interpolate(x, scale_factor=(2, 1.02), mode=mode, antialias=wide) for mode, wide in options]

    calls = [(torch.randn(1, 1, 3, n, generator=torch.Generator().manual_seed(0)),) for n in (60, 30)]
    check_export(resize, *calls, dynamic_shapes=(free(3),))
    check_backend(resize, calls[1])


def test_pytorch_gets_its_formulas_back():
    op = torch.ops.aten.upsample_nearest1d.default
    before = dict(op.py_kernels)
    check_backend(lambda x: F.interpolate(x, 5), (pixels(1, 1, 3),))
    assert op.py_kernels == before
