"""Image files, which the program hands to Python to decode."""

from __future__ import annotations

from supple import ops
from supple.errors import SuppleTypeError
from supple.frontends.onnx.convert import Node, converts
from supple.ir.expr import Expr, PrimValue
from supple.ir.types import TensorType
from supple.ir.values import dtype_of
from supple.ops import validate
from supple.runtime.builtins import DECODE_IMAGE

_CHANNELS = {"RGB": 3, "BGR": 3, "Grayscale": 1}


@converts("ImageDecoder")
def decode(node: Node, encoded: Expr, *, pixel_format: str = "RGB") -> Expr:
    validate.choice(pixel_format, _CHANNELS, "pixel_format")
    if dtype_of(encoded) != "uint8":
        raise SuppleTypeError(f"an encoded image must be uint8, not {dtype_of(encoded)}")
    channels, unsized = _CHANNELS[pixel_format], TensorType(None, "uint8", ndim=3)
    decoded = ops.call_pure_packed(DECODE_IMAGE, encoded, PrimValue(channels), sinfo_args=unsized)
    pixels = node.scope.sized(decoded, (None, None, channels))
    return ops.flip(pixels, 2) if pixel_format == "BGR" else pixels
