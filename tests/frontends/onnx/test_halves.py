"""Float16 graphs, whose intermediate values need not fit float16."""

import numpy as np
import pytest

from tests.frontends.onnx.harness import assert_agrees, floats, graph_of, ints, model_of

OUTLIERS = (floats(3, 8) + np.eye(3, 8) * 700).astype(np.float16)
GRAPHS = {
    "layer norm": """m = ReduceMean<axes = [-1]>(x)  d = Sub(x, m)  p = Mul(d, d)  v = ReduceMean<axes = [-1]>(p)
        s = Sqrt(v)  y = Div(d, s)""",
    "through a transposition": "p = Mul(x, x)  t = Transpose(p)  s = Sqrt(t)  y = Transpose(s)",
    "logits": "t = Transpose(x)  p = MatMul(x, t)  w = Softmax(p)  y = MatMul(w, x)",
    "comparison": "p = Mul(x, x)  q = Add(p, p)  c = Less(p, q)  y = Cast<to = 10>(c)",
    "mean": "p = Mul(x, x)  m = Mean(p, p)  y = Sqrt(m)",
    "function body": "y = MeanVarianceNormalization<axes = [1]>(x)",
    "cast up": "p = Mul(x, x)  w = Cast<to = 1>(p)  s = Sqrt(w)  y = Cast<to = 10>(s)",
    "cast down": "w = Cast<to = 1>(x)  p = Mul(w, w)  h = Cast<to = 10>(p)  y = Sqrt(h)",
    "an output overflows": "y = Mul(x, x)",
}


@pytest.mark.parametrize("nodes", GRAPHS.values(), ids=GRAPHS)
def test_range_is_that_of_float32(nodes):
    assert_agrees(model_of(f"(float16[n, 8] x) => (float16[n, 8] y) {{ {nodes} }}", 17), [OUTLIERS], tolerance=2e-3)


def test_a_cast_down_and_up_rounds():
    model = model_of("(float[n] x) => (float[n] y) { h = Cast<to = 10>(x)  y = Cast<to = 1>(h) }")
    assert_agrees(model, [np.float32([0.1, 1e6])], tolerance=0)


def test_a_result_keeps_a_type_of_its_own():
    model = model_of("""(float16[n, 8] x, float16[8] gain) => (float16[n, 8] y, float[n, 1] mean, bool[n, 8] over) {
        y, mean = LayerNormalization(x, gain)
        p = Mul(x, x)
        over = IsInf(p)
    }""")
    assert_agrees(model, [OUTLIERS, OUTLIERS[0]], tolerance=2e-3)


def test_weights_stay_narrow():
    weights = {name: floats(*shape).astype(np.float16) for name, shape in (("table", (900, 64)), ("w", (64, 640)))}
    model = graph_of("int64[2] at", "rows = Gather(table, at)  y = MatMul(rows, w)", **weights)
    executable = assert_agrees(model, [ints([5, 899])], tolerance=2e-3)
    held = sum(x.nbytes for x in executable.constants if isinstance(x, np.ndarray)) + executable.stats.workspace_bytes
    assert held < 1.2 * sum(x.nbytes for x in weights.values())
