"""Random operators. No two engines draw the same numbers, so these are judged by their distributions."""

import math

import numpy as np

import supple
from tests.frontends.onnx.harness import ints, model_of

COUNT = 100_000


def distance(samples, cumulative):
    """Kolmogorov and Smirnov's statistic, scaled so that chance exceeds 3 less than once in ten million times."""
    expected = np.array([cumulative(x) for x in np.sort(np.ravel(samples)).tolist()])
    return np.abs(expected - (np.arange(len(expected)) + 0.5) / len(expected)).max() * math.sqrt(len(expected))


def test_distributions():
    model = model_of(f"""(float[n] x, float[1, 3] logits) => (float[] u, double[] g, float[] b, int32[] m) {{
        u = RandomUniform<shape = [{COUNT}], low = 2.0, high = 6.0, seed = 1.0>()
        g = RandomNormalLike<dtype = 11, mean = 1.0, scale = 2.0, seed = 2.0>(x)
        b = Bernoulli<seed = 3.0>(x)
        m = Multinomial<sample_size = {COUNT}, seed = 4.0>(logits)
    }}""")
    executable, inputs = supple.compile(model), (np.full(COUNT, 0.2, np.float32), np.float32([[0, -np.inf, 1]]))
    uniform, normal, coins, choices = executable(*inputs)
    assert [x.dtype for x in (uniform, normal, coins, choices)] == [np.float32, np.float64, np.float32, np.int32]
    assert distance(uniform, lambda x: (x - 2) / 4) < 3
    assert distance(normal, lambda x: (1 + math.erf((x - 1) / math.sqrt(8))) / 2) < 3
    assert abs(coins.mean() - 0.2) < 0.01
    np.testing.assert_allclose(np.bincount(choices[0]) / COUNT, np.array([1, 0, math.e]) / (1 + math.e), atol=0.01)
    np.testing.assert_array_equal(executable(*inputs)[0], uniform)


def test_each_call_node_and_iteration_draws_anew(tmp_path):
    model = model_of("""(int64 count) => (float[] y) <bool go = {1}> {
        y = Loop(count, go) <body = b (int64 i, bool c) => (bool on, float[] pair) {
            p = RandomNormal<shape = [1, 16]>()
            q = RandomNormal<shape = [1, 16]>()
            pair = Concat<axis = 0>(p, q)
            on = Identity(c)
        }>
    }""")
    supple.compile(model).save(tmp_path / "noise.supple")
    executable = supple.load(tmp_path / "noise.supple")
    rows = np.concatenate([executable(ints(3)).reshape(6, 16) for _ in range(2)])
    assert len(np.unique(rows, axis=0)) == 12
