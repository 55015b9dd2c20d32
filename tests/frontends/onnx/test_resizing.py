"""`Resize` reads the very pixels that ONNX Runtime does. Each pixel here holds its own position."""

import itertools

import numpy as np
import pytest

import supple
from tests.frontends.onnx.harness import assert_agrees, ints, model_of

TRANSFORMS = [
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
]
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
SCALES = [0.1, 0.2, 0.3, 1 / 3, 0.4, 0.6, 2 / 3, 0.7, 0.8, 1, 1.02, 1.1, 1.2, 2, 3, 10 / 3, 41]


def pixels(count):
    return np.arange(count, dtype=np.float32)[None]


def every_rounding(transform, inputs, operands, constants=""):
    nodes = [
        f'{name} = Resize<coordinate_transformation_mode = "{transform}", nearest_mode = "{name}">(x, roi, {operands})'
        for name in ROUNDINGS
    ]
    outputs = ", ".join(f"float[1, ?] {name}" for name in ROUNDINGS)
    region = "float[4] roi = {0, 0.1, 1, 1.2}"
    return model_of(f"(float[1, n] x{inputs}) => ({outputs}) <{region}{constants}> {{ {' '.join(nodes)} }}")


def changes(transform, size, length):
    """ONNX Runtime forgets to crop if no size changes."""
    return length > 0 and (transform != "tf_crop_and_resize" or size != length)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.long
def test_nearest_by_scales(transform):
    pairs = [(n, s) for n, s in itertools.product(range(1, 81), SCALES) if changes(transform, n, int(n * s + 1e-4))]
    calls = ([pixels(n), np.float32([1, scale])] for n, scale in pairs)
    assert_agrees(every_rounding(transform, ", float[2] scales", "scales"), *calls, tolerance=0)


@pytest.mark.parametrize("transform", ["half_pixel", "asymmetric"])
def test_nearest_to_sizes(transform):
    pairs = [(n, m) for n, m in itertools.product((1, 2, 6, 14, 20, 26), range(1, 100)) if changes(transform, n, m)]
    calls = ([pixels(n), ints([1, m])] for n, m in pairs)
    assert_agrees(every_rounding(transform, ", int64[2] sizes", ", sizes"), *calls, tolerance=0)


@pytest.mark.parametrize("transform", ["half_pixel", "tf_half_pixel_for_nn", "asymmetric"])
def test_a_whole_scale_is_an_index_map(transform):
    model = every_rounding(transform, "", "scales", ", float[2] scales = {1, 7}")
    assert "repeat" in str(supple.from_onnx(model))
    assert_agrees(model, [pixels(1)], [pixels(300)], tolerance=0)
