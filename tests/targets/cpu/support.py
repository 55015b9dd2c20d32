"""Builds small programs without tracing, and compares their results."""

import numpy as np
import torch

import supple
from supple.arith import Symbol
from supple.ir.expr import OPERATORS
from supple.ir.types import TensorType

# The widths stand for NEON's and AVX-512's tiles on any CPU, and the core counts for other ways to divide the work.
TARGETS = ["llvm", "llvm -vector-width=512 -num-cores=64", "llvm -vector-width=128 -num-cores=1"]


def op(name, *args, **kwargs):
    return OPERATORS[name](*args, **kwargs)


def random(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def module_of(body, *params):
    """A parameter is an example array, or a float32 shape in which strings are symbols."""
    types = [
        TensorType(x.shape, x.dtype.name)
        if isinstance(x, np.ndarray)
        else TensorType(tuple(Symbol(size) if isinstance(size, str) else size for size in x), "float32")
        for x in params
    ]
    variables = [supple.Var(f"x{at}", type_) for at, type_ in enumerate(types)]
    builder = supple.BlockBuilder()
    with builder.function("main", variables):
        builder.emit_func_output(body(*variables))
    return builder.get()


def build(body, *params, **options):
    return supple.compile(module_of(body, *params), **options)


def exact(*arrays):
    return [torch.from_numpy(x).double() for x in arrays]


def assert_close(actual, expected, tolerance=2e-6):
    expected = np.asarray(expected)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
    assert actual.shape == expected.shape
