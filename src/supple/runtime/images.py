"""Decodes image files for ONNX's `ImageDecoder`, with Pillow."""

from __future__ import annotations

import importlib.util
import io

import numpy as np

from supple.errors import UnsupportedError
from supple.runtime.layouts import from_dlpack
from supple.runtime.tensor import Tensor

_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")  # those that the standard lists


def decode_image(encoded: Tensor, channels: int) -> Tensor:
    """Its pixels as `[height, width, channels]`, gray or RGB. As the standard says, what cannot be decoded has none."""
    if importlib.util.find_spec("PIL") is None:
        raise UnsupportedError('decoding an image needs Pillow: pip install "supple[onnx]"')
    from PIL import Image

    try:
        with Image.open(io.BytesIO(encoded.numpy().tobytes()), formats=_FORMATS) as image:
            pixels = np.atleast_3d(np.array(image.convert("L" if channels == 1 else "RGB")))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        pixels = np.zeros((0, 0, channels), np.uint8)
    return from_dlpack(pixels)
