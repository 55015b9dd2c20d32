import io

import numpy as np
import pytest
from PIL import Image

import supple
from tests.frontends.onnx.harness import graph_of


@pytest.mark.parametrize("pixel_format, channels", [("RGB", [0, 1, 2]), ("BGR", [2, 1, 0])])
def test_a_file_gives_its_pixels_and_a_damaged_one_none(pixel_format, channels):
    pixels, file = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    executable = supple.compile(graph_of("uint8[n] x", f'y = ImageDecoder<pixel_format = "{pixel_format}">(x)'))
    encoded = np.frombuffer(file.getvalue(), np.uint8)
    np.testing.assert_array_equal(executable(encoded), pixels[..., channels])
    assert [executable(encoded[:length]).shape for length in (0, 9, 70)] == [(0, 0, 3)] * 3
