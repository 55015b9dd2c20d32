"""The converters of the domain "com.microsoft", which ONNX Runtime's optimiser, quantisers and model builder write.

They follow the kernels of its CPU provider. Importing this package fills `convert.EXTENSIONS`.
"""

from supple.frontends.onnx.microsoft import (  # noqa: F401 (imported for the converters that they register)
    attention,
    blocks,
    fused,
    quantized,
)
