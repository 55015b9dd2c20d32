"""Runs a function through Supple's two entry points, and compares with PyTorch eager."""

import pytest
import torch
from torch.utils._pytree import tree_flatten

import supple


def fails_in_torch_2_11(reason):
    """For what `backend="aot_eager"` gets wrong there too."""
    return pytest.mark.xfail(torch.__version__ < "2.12", reason=reason, strict=True)


def compiled(function, *, dynamic=None, **options):
    """All of `function` in one graph, with nothing left to PyTorch."""
    options = {"fallback": False, **options}
    return torch.compile(function, backend="supple", fullgraph=True, dynamic=dynamic, options=options)


def assert_matches(actual, expected, *, strides=False):
    """The same structure, dtypes and shapes; integers exactly, and floats within the tolerance of their type."""
    (actual_leaves, actual_structure), (expected_leaves, expected_structure) = map(tree_flatten, (actual, expected))
    assert actual_structure == expected_structure
    for found, wanted in zip(actual_leaves, expected_leaves, strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert (type(found), found) == (type(wanted), wanted)
            continue
        tolerance = 0 if not wanted.is_floating_point() else 1e-2 if wanted.itemsize == 2 else 1e-4
        torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
        assert not strides or wanted.numel() <= 1 or found.stride() == wanted.stride()


def check_backend(function, *calls, dynamic=None, **options):
    candidate = compiled(function, dynamic=dynamic, **options)
    with torch.no_grad():
        for args in calls:
            assert_matches(candidate(*args), function(*args), strides=True)


def check_export(function, *calls, dynamic_shapes=None):
    """Compiles for the first call, and makes them all on that one executable."""
    executable = supple.compile(function, calls[0], dynamic_shapes=dynamic_shapes)
    with torch.no_grad():
        for args in calls:
            assert_matches(executable(*args), function(*args))
    return executable


def operators_of(module):
    return [binding.value.op.name for binding in module["main"].body.bindings if hasattr(binding.value, "op")]
