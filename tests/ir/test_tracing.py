"""`supple.trace` and `supple.bind_params`."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import supple
from supple import te
from supple.script import R, T, parse

ROWS, MATRIX = R.Tensor(("n", "k"), "float32"), R.Tensor(("k", 2), "float32")
X, W = np.arange(6, dtype="float32").reshape(2, 3), np.linspace(-1, 1, 6, dtype="float32").reshape(3, 2)


def layer(x, weight):
    n, k = x.shape
    return R.nn.relu(x @ weight) / k, R.reshape(x.astype("int32"), (n * k,))


def test_plain_python_becomes_main_with_its_names():
    module = supple.trace(layer, ROWS, weight=MATRIX)
    assert supple.structural_equal(parse(module.script()), module)
    y, flat = supple.compile(module)(x=X, weight=W)
    assert_allclose(y, np.maximum(X @ W, 0) / 3, 1e-6)
    assert flat.tolist() == list(range(6))
    assert [x.name for x in supple.trace(lambda *xs: R.concat(xs), ROWS, ROWS)["main"].params] == ["xs_0", "xs_1"]


def test_element_rules_mix_with_operators_and_fuse():
    def function(x):
        doubled = x * 2
        return R.exp(te.compute(x.shape, lambda i, j: T.if_then_else(i == j, doubled[i, j], x[0, j])))

    executable = supple.compile(supple.trace(function, ROWS))
    assert_allclose(executable(X), np.exp(np.where(np.eye(2, 3), 2 * X, X[0])), 1e-6)
    assert executable.stats.kernels == 1


def test_effects_and_checks_are_kept_though_nothing_reads_them():
    def function(x):
        R.assert_op(R.min(x) >= 0, format="negative")
        R.match_cast(x, R.Tensor((2, "m"), "float32"))
        return x

    executable = supple.compile(supple.trace(function, ROWS))
    executable(X)
    for bad, message in ((-X - 1, "negative"), (X[:1], "match_cast")):
        with pytest.raises(ValueError, match=message):
            executable(bad)


@pytest.mark.parametrize(
    ("function", "types", "message"),
    [
        (layer, [ROWS], "a type for each parameter of layer"),
        (lambda x: None, [ROWS], "returns nothing"),
        (lambda x: x, [X], "must be one such as R.Tensor"),
        (lambda x: x if R.sum(x) > 0 else -x, [ROWS], "neither true nor false"),
        (lambda x: x[1:], [ROWS], "use R.strided_slice"),
        (lambda x: x[0] + 1, [ROWS], "te.compute"),
    ],
)
def test_mistakes(function, types, message):
    with pytest.raises(supple.SuppleError, match=message):
        supple.trace(function, *types)


def test_a_bound_weight_is_a_snapshot_that_fixes_its_sizes():
    weight = torch.tensor(W, requires_grad=True)
    module = supple.bind_params(supple.trace(layer, ROWS, MATRIX), weight=weight)
    weight.detach().zero_()
    assert [str(size) for (x,) in [module["main"].params] for size in x.type.shape] == ["n", "3"]
    assert_allclose(supple.compile(module)(X)[0], np.maximum(X @ W, 0) / 3, 1e-6)


def test_a_bound_size_reaches_branches_and_kernels():
    module = parse("""
    @R.function
    def main(x: R.Tensor(("n",), "float32"), scale: R.Prim("float64"), shape: R.Shape(["m"])):
        n, m = T.int64(), T.int64()
        if R.sum(x) > 0:
            y = R.concat([x, R.ones((n + m,), "float32")])
        else:
            y = R.zeros((2 * n + m,), "float32")
        return y * scale
    """)
    module = supple.bind_params(
        supple.pipeline.legalize_ops(supple.Module({"main": module})), n=1, scale=2.0, shape=(2,)
    )
    assert module["main"].result_type == R.Tensor((4,), "float32")
    assert supple.compile(module)(np.array([3], "float32")).tolist() == [6, 2, 2, 2]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"bias": W}, "no function has a parameter or a size 'bias'; they have k, n, x, weight"),
        ({"weight": W.astype("float64")}, "weight.*float64"),
        ({"weight": W, "k": 4}, "weight"),
        ({"weight": W, "x": X.T}, "weight|x"),
        ({"n": -1}, "integers from 0 up"),
        ({"n": 9}, "outside the bounds"),
        ({"weight": "text"}, "takes an array"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(values, message):
    main = supple.trace(layer, ROWS, MATRIX)["main"].with_attr("tir_var_upper_bound", {"n": 8})
    with pytest.raises(supple.SuppleError, match=message):
        supple.bind_params(supple.Module({"main": main}), **values)
