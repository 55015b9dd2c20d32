import numpy as np
import pytest

from supple.script import R
from tests.support import check_every_pass, methods_of
from tests.targets.cpu.support import build, module_of, random

X, PLACES = random(6, 40), np.array([4, 1])


def put(x, places):
    return R.index_put(x, [places], R.const(7.0))


def expected(x):
    x = x.copy()
    x[PLACES] = 7
    return x


def test_a_tensor_that_nothing_reads_later_is_updated_itself():
    def body(x, places):
        doubled = x * 2.0
        return R.cumsum(doubled, 1), put(put(doubled, places), places)

    check_every_pass(module_of(body, X, PLACES))
    executable = build(body, X, PLACES)
    before, after = executable(X, PLACES)
    np.testing.assert_allclose(before, np.cumsum(2 * X, 1), atol=1e-5)
    np.testing.assert_array_equal(after, expected(2 * X))
    assert "in place" in methods_of(executable)


@pytest.mark.parametrize("other", [lambda y: y, lambda y: R.reshape(y, (240,)), lambda y: y + 0.0, R.copy])
@pytest.mark.parametrize("is_first", [True, False])
def test_whatever_else_sees_the_tensor_sees_it_unchanged(other, is_first):
    def body(x, places):
        doubled = x * 2.0
        return (other(doubled), put(doubled, places)) if is_first else (put(doubled, places), other(doubled))

    unchanged, updated = build(body, X, PLACES)(X, PLACES)[:: 1 if is_first else -1]
    np.testing.assert_array_equal(unchanged.reshape(X.shape), 2 * X)
    np.testing.assert_array_equal(updated, expected(2 * X))


def test_an_argument_is_not_written():
    x = X.copy()
    np.testing.assert_array_equal(build(put, X, PLACES)(x, PLACES), expected(X))
    np.testing.assert_array_equal(x, X)
