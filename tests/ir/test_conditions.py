"""Python never settles a condition that only the running program can: it is built, or refused."""

import math

import numpy as np
import pytest

import supple
from supple import BlockBuilder, Var, te
from supple.script import R, T, parse

X, Y = np.array([1, 2, np.nan, 4], "float32"), np.array([1, 5, 3, 4], "float32")
AT = np.arange(4)


def built(body):
    """The module of `body(builder, x, y)`, for vectors of `n` and of `m` floats."""
    builder = BlockBuilder()
    params = [Var("x", R.Tensor(("n",), "float32")), Var("y", R.Tensor(("m",), "float32"))]
    with builder.function("main", params):
        builder.emit_func_output(body(builder, *params))
    return builder.get()


def element_rule(rule):
    return lambda builder, x, y: builder.emit_te(lambda t: te.compute(t.shape, lambda i: rule(t, i)), x)


def assert_all_give(cases):
    results = supple.compile(built(lambda *args: [body(*args) for body, _ in cases]))(X, Y)
    for at, (actual, (_, expected)) in enumerate(zip(results, cases, strict=True)):
        np.testing.assert_array_equal(actual, expected, f"case {at}")


def test_comparisons_in_an_element_rule_are_built():
    cases = [
        (lambda t, i: t[i] == 2, X == 2),
        (lambda t, i: t[i] != t[i], np.isnan(X)),
        (lambda t, i: np.int64(2) == i, AT == 2),
        (lambda t, i: i % 2 != 0, AT % 2 != 0),
        (lambda t, i: i + 1 == t[i], AT + 1 == X),
        (lambda t, i: (i >= 1) & ~(t[i] > 3) | (i < 0.5), (AT >= 1) & ~(X > 3) | (AT < 0.5)),
        (lambda t, i: T.min(i, 2) == 2, AT >= 2),
        (lambda t, i: T.int8(t[0]) == 257, [False] * 4),
        (lambda t, i: T.float32(2) == 2, [True] * 4),
        (lambda t, i: t.shape[0] == 4, [True] * 4),
        (lambda t, i: T.Var("n") - 1 > i, AT < 3),
        (lambda t, i: R.negative(t)[i] == -2, X == 2),
        (lambda t, i: te.sum(t.shape, lambda k: T.if_then_else(i == k, t[k], 0.0)), X),
        (lambda t, i: te.sum(1, lambda k: T.if_then_else(~(k == 0), 1.0, 2.0)), [2] * 4),
        (lambda t, i: T.if_then_else(i < t.shape[0] - 1, t[i + 1], 0.0), [*X[1:], 0]),
        (lambda t, i: t[(i + 1) % t.shape[0]] * (i // t.shape[0] + 1), np.roll(X, -1)),
        (lambda t, i: T.int32(t[0] * 7) // T.int32(i + 1), 7 // (AT + 1)),
    ]
    assert_all_give([(element_rule(rule), expected) for rule, expected in cases])


def test_comparisons_of_tensors_are_built():
    assert_all_give(
        [
            (lambda _, x, y: x == y, X == Y),
            (lambda _, x, y: x != x, np.isnan(X)),
            (lambda _, x, y: Y == x, X == Y),  # noqa: SIM300
            (lambda _, x, y: R.where((x > 1) & ~(y == 5) | (x == 1), y, -y), [1, -5, -3, 4]),
        ]
    )


@pytest.mark.parametrize(
    "rule",
    [
        lambda t, i: t[i] if i else 0.0,
        lambda t, i: t[i] if t[i] > 0 else 0.0,
        lambda t, i: t[i] if t.shape[0] == 1 else 0.0,
        lambda t, i: t[i] and 1.0,
        lambda t, i: i < 1 or i > 2,
        lambda t, i: not i,
        lambda t, i: i in (0, 2),
        lambda t, i: i in {0, 2},
        lambda t, i: i in range(2),
        lambda t, i: {0: 1.0}.get(i, 0.0),
        lambda t, i: [1.0, 2.0][i],
        lambda t, i: 0 < i < 3,
        lambda t, i: min(i, 2),
        lambda t, i: max(t[i], 0.0),
        lambda t, i: math.exp(t[i]),
        lambda t, i: t == 2,
        lambda t, i: 2 in t,
    ],
)
def test_python_cannot_decide_on_an_element(rule):
    with pytest.raises(supple.SuppleError, match=r"T\.if_then_else|te\.sum|T\.exp|index it"):
        built(element_rule(rule))


@pytest.mark.parametrize(
    "body",
    [
        lambda x, y: x if R.sum(x) > 100 else y,
        lambda x, y: (x > 2) and (y > 2),
        lambda x, y: x or y,
        lambda x, y: not x,
        lambda x, y: x in [y],
        lambda x, y: 0 < x < 1,
        lambda x, y: max(x, y),
        lambda x, y: x if R.const(False) else y,
        lambda x, y: x if x.type.shape[0] == 1 else y,
        lambda x, y: x if x.type.shape != y.type.shape else y,
        lambda x, y: x if T.Var("n") % 2 else y,
        lambda x, y: x if T.Var("n") > 2.5 else y,
        lambda x, y: R.zeros((min(T.Var("n"), 4),), "float32"),
    ],
)
def test_python_cannot_decide_on_a_tensor_or_a_size(body):
    with pytest.raises(supple.SuppleError, match="until the program runs: write"):
        built(lambda _, x, y: body(x, y))


def test_what_holds_for_all_sizes_is_an_ordinary_condition():
    def halves(t):
        assert t.shape == t.shape and t.size + 1 > 0 and t != None  # noqa: E711
        return R.reshape(R.concat([t, t]), (2, t.shape[0]))

    def body(builder, x, y):
        n = T.Var("n")
        assert x.type.shape == (n,) and x.type != y.type and x != None  # noqa: E711
        assert n + 1 and n + 1 != n and n >= 0 and not n < 0 and n <= n * 2 and not n > n
        return builder.emit_te(halves, x)

    np.testing.assert_array_equal(supple.compile(built(body))(X, Y), [X, X])


def test_a_pass_compares_sizes_as_they_are_written():
    seen = []
    module = built(lambda _, x, y: R.concat([x, y]))
    supple.pipeline.rewrite_calls(module, lambda call: seen.append(call.type.shape[0] == 1))
    assert seen == [False]


@pytest.mark.parametrize(("sign", "same"), [("==", True), ("!=", False)])
def test_a_script_compares_shapes_when_it_runs(sign, same):
    exe = supple.compile(
        parse(
            '@R.function\ndef main(x: R.Tensor(("n", 1), "float32"), y: R.Tensor(("m", "k"), "float32")):\n'
            f"    if x.shape {sign} y.shape:\n        return R.const(True)\n    return R.const(False)"
        )
    )
    for shape in (2, 1), (3, 1), (2, 2):
        assert exe(np.ones((2, 1), "float32"), np.ones(shape, "float32")) == (same == (shape == (2, 1)))
