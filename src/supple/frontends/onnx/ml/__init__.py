"""The converters of the domain "ai.onnx.ml", which the converters of scikit-learn, XGBoost and LightGBM write."""

from supple.frontends.onnx.ml import (  # noqa: F401 (imported for the converters that they register)
    features,
    linear,
    trees,
)
