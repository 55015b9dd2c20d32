"""Sorts, scans and sampling against PyTorch: the tuned kernels, and the plain definitions that they replace."""

import numpy as np
import pytest
import torch

import supple
from supple import dtypes
from supple.arith import Symbol
from supple.ir.expr import Call
from supple.ir.types import TensorType
from supple.pipeline import dataflow_lower_passes, finalize_passes, legalize_ops
from supple.script import R
from supple.targets.dispatch import dispatch_sampling, dispatch_sort_scan

PLAIN = [legalize_ops, *dataflow_lower_passes("llvm"), *finalize_passes("llvm")]
both_ways = pytest.mark.parametrize("pipeline", [None, PLAIN], ids=["tuned", "plain"])
n, m, k = Symbol("n"), Symbol("m"), Symbol("k")


def module_of(function, *types):
    builder, params = supple.BlockBuilder(), [supple.Var(f"x{at}", type_) for at, type_ in enumerate(types)]
    with builder.function("main", params):
        builder.emit_func_output(function(*params))
    return builder.get()


def data(shape, dtype="float32"):
    """Many ties, and for floats both zeros, the infinities and NaN of either sign."""
    random = np.random.default_rng(0)
    if dtype == "bool":
        return random.random(shape) < 0.5
    if dtypes.is_integer(dtype):
        low, high = dtypes.limits(dtype)
        pool = np.concatenate([random.integers(low, high, 300, dtype), np.array([low, high, 0, 1], dtype)])
    else:
        pool = np.concatenate([random.normal(size=300), [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan] * 3])
    return random.choice(pool.astype(dtypes.to_numpy(dtype)), shape)


def assert_ordered(values, indices, x, axis=-1, descending=False, count=None):
    comparable = x.astype(np.float64) if dtypes.is_float(x.dtype.name) else x
    expected = torch.sort(torch.from_numpy(comparable), stable=True, dim=axis, descending=descending).indices.numpy()
    expected = expected.take(range(x.shape[axis] if count is None else count), axis)
    np.testing.assert_array_equal(indices, expected)
    assert np.asarray(values).tobytes() == np.take_along_axis(x, expected, axis).tobytes()


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "int64", "float16", "bfloat16", "float64"])
def test_every_dtype_sorts(dtype):
    descending = dtypes.BITS[dtype] in (8, 64)
    executable = supple.compile(module_of(lambda x: R.topk(x, -1, largest=descending), TensorType((2, m), dtype)))
    for length in (13, 700):
        x = data((2, length), dtype)
        assert_ordered(*executable(x), x, descending=descending)


@both_ways
@pytest.mark.parametrize(("axis", "descending"), [(-1, False), (0, True)])
def test_sort_and_argsort_at_any_size(pipeline, axis, descending):
    def function(x):
        return R.sort(x, axis, descending), R.argsort(x, axis, descending, "int64")

    executable = supple.compile(module_of(function, TensorType((n, m), "float32")), pipeline=pipeline)
    for shape in [(0, 3), (3, 0), (1, 1), (8, 9), (128, 129), (3, 1031), (517, 2)]:
        x = data(shape)
        assert_ordered(*executable(x), x, axis, descending)


@both_ways
def test_topk_of_any_count(pipeline):
    module = module_of(lambda x, _: R.topk(x, k, axis=1), TensorType((2, m, 3), "float32"), R.Shape([k]))
    executable = supple.compile(module, pipeline=pipeline)
    for length, count in [(0, 0), (5, 0), (5, 5), (33, 1), (64, 8), (1000, 2), (1000, 50), (1000, 999)]:
        x = data((2, length, 3))
        for line in (x, np.sort(x, 1), np.zeros_like(x), np.full_like(x, -np.inf)):
            assert_ordered(*executable(line, (count,)), line, 1, True, count)
    with pytest.raises(ValueError, match=r"topk: k = k is out of range"):
        executable(data((2, 4, 3)), (5,))


@pytest.mark.parametrize(("length", "count", "dtype"), [(8, 2, "float32"), (50_257, 40, "float32"), (999, 3, "uint8")])
def test_topk_of_constant_sizes(length, count, dtype):
    def function(x):
        return [R.topk(x, count, ret_type=part, largest=False) for part in ("values", "indices")]

    x = data((3, length), dtype)
    values, indices = supple.compile(module_of(function, TensorType(x.shape, dtype)))(x)
    assert indices.dtype == np.int32
    assert_ordered(values, indices, x, count=count)


@both_ways
@pytest.mark.parametrize("axis", [0, -1, None])
def test_scans_have_pytorchs_bits(pipeline, axis):
    module = module_of(lambda x: (R.cumsum(x, axis), R.cumprod(x, axis)), TensorType((n, m), "float32"))
    executable = supple.compile(module, pipeline=pipeline)
    for shape in [(0, 3), (3, 0), (1, 1), (7, 1031), (1031, 7)]:
        x = 1 + torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 100
        source, dim = (x.flatten(), 0) if axis is None else (x, axis)
        torch.testing.assert_close(executable(x), (source.cumsum(dim), source.cumprod(dim)), rtol=0, atol=0)


@pytest.mark.parametrize(("source", "dtype"), [("bool", "int64"), ("int8", "int8"), ("bfloat16", "bfloat16")])
def test_scans_of_other_dtypes(source, dtype):
    x = (torch.randn(2, 300, 5, generator=torch.Generator().manual_seed(0)) * 40).to(getattr(torch, source))

    def function(x):
        return R.cumsum(x, 1, dtype), R.cumsum(x, 1, dtype, exclusive=True)

    inclusive, exclusive = supple.compile(module_of(function, TensorType(tuple(x.shape), source)))(x)
    expected = x.cumsum(1, dtype=getattr(torch, dtype))
    assert torch.equal(inclusive, expected)
    assert torch.equal(exclusive[:, 1:], expected[:, :-1]) and not exclusive[:, 0].any()


@both_ways
def test_sampling(pipeline):
    types = TensorType((n, m), "float32"), TensorType((k, 1), "float32"), TensorType((k, 1), "int64")
    executable = supple.compile(module_of(R.multinomial_from_uniform, *types), pipeline=pipeline)
    random = np.random.default_rng(0)
    for choices in (1, 5, 256, 257, 5000):
        prob = (random.dirichlet(np.ones(choices), 3) * (random.random((3, choices)) < 0.9)).astype(np.float32)
        prob[2, choices * 3 // 4] = np.nan
        rows, uniform = random.integers(0, 3, (200, 1)), random.random((200, 1), np.float32)
        cumulative = torch.from_numpy(prob).cumsum(1).numpy()[rows[:, 0]]
        uniform[:50], uniform[50:53, 0] = cumulative[:50, choices // 2, None], [0, 1, np.nan]
        exceeds = cumulative > uniform
        expected = np.where(exceeds.any(1), exceeds.argmax(1), choices - 1)
        np.testing.assert_array_equal(executable(prob, uniform, rows), expected[:, None])
    assert executable(prob, uniform[:0], rows[:0]).shape == (0, 1)
    for row in (-1, 3):
        with pytest.raises(IndexError, match=f"multinomial_from_uniform: index {row} is out of range for size 3"):
            executable(prob, uniform, np.where(np.arange(200)[:, None] == 150, row, rows))
    with pytest.raises(ValueError, match="nothing to choose from"):
        executable(prob[:, :0].copy(), uniform, rows)


def operators_in(module):
    return [binding.value.op.name for binding in module["main"].body.bindings if isinstance(binding.value, Call)]


def test_each_pass_takes_only_its_own_operators():
    def function(prob, uniform, rows):
        return R.multinomial_from_uniform(R.sort(R.sort(prob)), uniform, rows)

    types = TensorType((2, 9), "float32"), TensorType((4, 1), "float32"), TensorType((4, 1), "int32")
    module = module_of(function, *types)
    assert operators_in(dispatch_sampling(module)) == ["sort", "sort", "call_tir"]
    assert operators_in(dispatch_sort_scan(module)) == ["call_tir", "call_tir", "multinomial_from_uniform"]
    assert len(dispatch_sort_scan(module).kernels) == 1 and not module.kernels


def test_unknown_shapes_and_devices_without_a_back_end_are_left_alone():
    unknown = module_of(R.sort, TensorType(None, "float32", ndim=2))
    placed = module_of(R.sort, TensorType((4,), "float32", supple.VDevice("metal")))
    unplaced = module_of(R.sort, TensorType((4,), "float32"))
    for module in (dispatch_sort_scan(unknown), dispatch_sort_scan(placed), dispatch_sort_scan(unplaced, "metal")):
        assert operators_in(module) == ["sort"]
    x = data((3, 50))
    np.testing.assert_array_equal(supple.compile(unknown)(x), np.sort(x))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: R.sort(x, 2), ValueError, "sort: axis 2 is out of range for rank 2"),
        (lambda x: R.topk(x, 301), ValueError, r"k = 301 is out of range for axis 1 of \[2, 300\]"),
        (lambda x: R.topk(x, ret_type="all"), ValueError, "ret_type must be one of"),
        (lambda x: R.argsort(x, dtype="int8"), ValueError, "int8 cannot hold the indices"),
        (lambda x: R.multinomial_from_uniform(x, x, x), TypeError, "takes integer row indices"),
    ],
)
def test_mistakes_are_named(function, error, message):
    with pytest.raises(error, match=message) as caught:
        function(supple.Var("x", TensorType((2, 300), "float32")))
    assert isinstance(caught.value, supple.SuppleError)
