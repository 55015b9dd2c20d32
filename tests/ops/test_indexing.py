import math

import pytest
import torch
import torch.nn.functional as F

import supple
from supple import ops
from tests.ops.table import bools, given, integers, module_of, normal, row

X, POSITIONS = normal(4, "m", 5), integers(-4, 4, "n")
SCATTERED = normal(4, "m"), integers(0, 4, "n", "m"), normal("n", "m")


def assigned(x, index, values):
    result = x.clone()
    result[index] = values
    return result


def scatters(x, indices, updates):
    return [x.scatter_reduce(0, indices, updates, reduction) for reduction in ("sum", "prod", "amax", "amin")]


ROWS = [
    row("take", lambda x, i: ops.take(x, i, 2), lambda x, i: x[:, :, i], X, integers(-5, 5, "n", 2, dtype="int32")),
    row("check_range", lambda i: ops.check_range(i, -4, 3), lambda i: i, POSITIONS),
    row("take-flat", ops.take, torch.take, X, integers(-20, 20, "n")),
    row("take-number", lambda x: (ops.take(x, -1, 1), ops.take(x, 2, 0)), lambda x: (x[:, -1], x[2]), X),
    row(
        "take-modes",
        lambda x, i: (ops.take(x, i, 0, "wrap"), ops.take(x, i, 0, "clip")),
        lambda x, i: (x[i % 4], x[i.clamp(0, 3)]),
        X,
        integers(-20, 20, "n"),
    ),
    row("embedding", ops.nn.embedding, lambda table, i: table[i], normal(9, "m"), integers(0, 9, "n", 3)),
    row(
        "gather_elements",
        lambda x, i: ops.gather_elements(x, i, 2),
        lambda x, i: x.gather(2, i % 5),
        X,
        integers(-5, 5, 3, "m", "n"),
    ),
    row("gather_nd", ops.gather_nd, lambda x, i: x[i[:, 0], i[:, 1]], normal(4, 5, "m"), integers(-4, 4, "n", 2)),
    row(
        "gather_nd-batched",
        lambda x, i: ops.gather_nd(x, i, 1),
        lambda x, i: x[torch.arange(len(x)), i[:, 0]],
        normal("n", 5, 2),
        integers(0, 5, "n", 1),
    ),
    row(
        "index_tensor",
        lambda x, i, j: (ops.index_tensor(x, [i]), ops.index_tensor(x, [i, j], (0, 2)), ops.index_tensor(x, [j], [2])),
        lambda x, i, j: (x[i], x[i, :, j], x[:, :, j]),
        *(X, POSITIONS, integers(-5, 5, 2, 1)),
    ),
    row("one_hot", lambda i: ops.one_hot(i, 1, 0, 4), lambda i: F.one_hot(i, 4), integers(0, 4, "n", 2)),
    row(
        "scatter_elements",
        lambda *args: [ops.scatter_elements(*args, 0, reduction) for reduction in ("add", "mul", "max", "min")],
        scatters,
        *SCATTERED,
    ),
    row("scatter-keeps-the-last", ops.scatter_elements, lambda x, i, y: x.scatter(0, i, y), *SCATTERED),
    row(
        "scatter_nd",
        lambda x, i, y: ops.scatter_nd(x, i, y, "add"),
        lambda x, i, y: x.index_put((i[:, 0],), y, accumulate=True),
        *(X, integers(-4, 4, "n", 1), normal("n", "m", 5)),
    ),
    row(
        "index_put",
        lambda x, i, y: ops.index_put(x, [i, i], y, axes=(0, 2)),
        lambda x, i, y: assigned(x, (i, slice(None), i), y),
        *(X, given([3, -4, 1], "int64"), normal(3, 1)),
    ),
    row(
        "index_put-accumulates",
        lambda x, i, y: ops.index_put(x, [i], y, True),
        lambda x, i, y: x.index_put((i,), y, True),
        *(X, POSITIONS, normal(5)),
    ),
    row("nonzero_static", lambda x: ops.nonzero_static(x, 7), lambda x: torch.nonzero_static(x, size=7), bools("n", 3)),
    row(
        "running_extreme",
        lambda x: (ops.running_extreme(x, 0), ops.running_extreme(x, 1, largest=False)),
        lambda x: (x.cummax(0).indices, x.cummin(1).indices),
        integers(0, 4, "n", "m"),
    ),
    row(
        "bucketize",
        lambda x, edges: (ops.bucketize(x, edges), ops.bucketize(x, edges, True, True)),
        lambda x, edges: (torch.bucketize(x, edges), torch.bucketize(x, edges, out_int32=True, right=True)),
        given([-9, 1, 2, 2.5, 7, math.inf, math.nan]),
        given([1, 2, 2, 2, 7]),
    ),
]


@pytest.mark.parametrize("row", ROWS)
def test_matches_pytorch(row):
    row.check()


@pytest.mark.parametrize(
    ("build", "bad"),
    [
        (ops.take, 4),
        (ops.take, -5),
        (ops.nn.embedding, -1),
        (ops.gather_elements, 4),
        (lambda x, i: ops.gather_nd(x, i), 2**40),
        (lambda x, i: ops.index_tensor(x, [i]), -5),
        (lambda x, i: ops.scatter_elements(x, i, x), 4),
        (lambda x, i: ops.index_put(x, [i], ops.zeros(())), -5),
    ],
)
def test_an_index_outside_its_axis_is_an_error(build, bad):
    executable = supple.compile(module_of(build, (normal(4), integers(0, 4, 1))))
    with pytest.raises(IndexError, match=f"index {bad} is out of range for size 4"):
        executable(torch.ones(4), torch.tensor([bad]))
    executable(torch.ones(4), torch.tensor([3]))
