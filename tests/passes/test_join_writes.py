"""Chains of writes into slices, against NumPy."""

import numpy as np
import pytest

from supple.ir.expr import Call
from supple.passes.join_writes import join_writes
from supple.script import R
from tests.support import check_round_trips
from tests.targets.cpu.support import build, module_of, random


class Written:
    """A graph value that takes NumPy's reads and writes of one row or slice."""

    def __init__(self, value):
        self.value = value

    def __getitem__(self, at):
        return (
            R.narrow(self.value, 0, at.start, at.stop - at.start)
            if isinstance(at, slice)
            else R.take(self.value, at, 0)
        )

    def __setitem__(self, at, new):
        if isinstance(at, tuple):
            row = Written(self[at[0]])
            row[at[1]] = new
            at, new = at[0], row.value
        at, new = (at, new) if isinstance(at, slice) else (slice(at, at + 1), R.expand_dims(new, 0))
        self.value = R.slice_scatter(self.value, new, at.start, at.stop)


def backwards(out, x):
    for row in reversed(range(1, 12)):
        out[row] = x[row - 1] * 2


def recurrence(out, x):
    for row in range(1, 12):
        out[row] = out[row - 1] * 0.5 + x[row] + out[-1]


def overlapping(out, x):
    for row in range(10):
        out[row : row + 3] = out[row : row + 3] + x[9 - row : 12 - row]


def elements(out, x):
    for row in range(2):
        for column in range(12):
            out[row, column] = x[column][row] if isinstance(x, np.ndarray) else R.take(x[column], row, 0)


def prefixes(out, x):
    for row in range(1, 12):
        out[row] = (np if isinstance(x, np.ndarray) else R).sum(out[0:row], 0)


@pytest.mark.parametrize("fill", [backwards, recurrence, overlapping, elements, prefixes])
def test_the_result_stays_the_same(fill):
    def body(x):
        out = Written(x + 1.0)
        fill(out, Written(x))
        return out.value

    x = random(12, 12, 5)
    fill(expected := x + 1, x)
    np.testing.assert_allclose(build(body, (12, 12, "n"))(x), expected, rtol=1e-5, atol=1e-4)
    joined = join_writes(module_of(body, x))
    check_round_trips(joined)
    writes = [x for x in joined["main"].body.bindings if isinstance(x.value, Call) and x.value.op is R.slice_scatter]
    assert len(writes) <= 8 or fill is prefixes


def test_a_write_that_does_not_fit_is_still_an_error():
    def body(x, row):
        out = Written(x)
        for at in range(8):
            out[at] = row
        return out.value

    with pytest.raises(ValueError, match="src"):
        build(body, (8, "a"), ("b",))(random(8, 3), random(4))
