import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import supple
from supple import ops
from supple.ir.expr import OPERATORS
from tests.ops.table import M, N, integers, module_of, normal, row

X, MATRIX = normal("n", 6, "m"), normal("n", "m")
SLICES = [slice(*bounds) for bounds in itertools.product((-9, -2, 1, 2**63 - 1), (-(2**63), -1, 4), (2, -3))]

ROWS = [
    row("copy", ops.copy, torch.clone, X),
    row("no grad", OPERATORS["grad.no_grad"], lambda x: x.detach() + 0 * x, X),
    row("reshape", lambda x: ops.reshape(x, (N * 2, 3, M)), lambda x: x.reshape(len(x) * 2, 3, x.shape[2]), X),
    row(
        "reshape-of-transpose",
        lambda x: ops.reshape(ops.permute_dims(x, (2, 0, 1)), (-1, 3)),
        lambda x: x.permute(2, 0, 1).reshape(-1, 3),
        X,
    ),
    row("reshape-copies-a-size", lambda x: ops.reshape(x, (0, -1)), lambda x: x.flatten(1), normal("m", 2, 3)),
    row("flatten", lambda x: ops.flatten(ops.permute_dims(x)), lambda x: x.permute(2, 1, 0).flatten(), X),
    row(
        "squeeze", lambda x: (ops.squeeze(x), ops.squeeze(x, -1)), lambda x: (x[0, :, 0], x[..., 0]), normal(1, "n", 1)
    ),
    row("expand_dims", lambda x: ops.expand_dims(x, (0, -1)), lambda x: x[None, ..., None], X),
    row("broadcast_to", lambda x: ops.broadcast_to(x, (2, N, 3)), lambda x: x.expand(2, -1, 3), normal("n", 1)),
    row("flip", lambda x: ops.flip(x, (0, -1)), lambda x: x.flip(0, -1), X),
    row("roll", lambda x: (ops.roll(x, -9, 2), ops.roll(x, 2, 0)), lambda x: (x.roll(-9, 2), x.roll(2, 0)), X),
    row(
        "repeat",
        lambda x: (ops.repeat(x, 3, 1), ops.repeat(x, 2)),
        lambda x: (x.repeat_interleave(3, 1), x.repeat_interleave(2)),
        MATRIX,
    ),
    row("tile", lambda x: (ops.tile(x, 3), ops.tile(x, (2, 2, 1))), lambda x: (x.tile(3), x.tile(2, 2, 1)), MATRIX),
    row(
        "meshgrid",
        lambda *x: ops.meshgrid(x, "xy"),
        lambda *x: torch.meshgrid(x, indexing="xy"),
        normal("n"),
        normal(3),
    ),
    row("pixel_shuffle", lambda x: ops.nn.pixel_shuffle(x, 2), lambda x: F.pixel_shuffle(x, 2), normal(8, 3, "m")),
    row(
        "strided_slice",
        lambda x: [ops.strided_slice(x, [0], [s.start], [s.stop], [s.step]) for s in SLICES],
        lambda x: [torch.from_numpy(x.numpy()[s].copy()) for s in SLICES],
        normal("n"),
    ),
    row(
        "strided_slice-symbolic-bounds",
        lambda x: ops.strided_slice(x, [2, 1], [N - 3, 1], [M, 5], [2, 1]),
        lambda x: x[:, 1:5, len(x) - 3 :: 2],
        X,
    ),
    row("strided_slice-inbound", lambda x: ops.strided_slice(x, [2], [0], [-1], None, True), lambda x: x[..., :-1], X),
    row("narrow", lambda x: ops.narrow(x, 1, 1, 3, 2), lambda x: x[:, 1::2], X),
    row("diagonal", lambda x: ops.diagonal(x, -1, 2, 0), lambda x: x.diagonal(-1, 2, 0), X),
    row("sliding_window", lambda x: ops.sliding_window(x, 1, 3, 2), lambda x: x.unfold(1, 3, 2), X),
    row(
        "slice_scatter",
        lambda x, y: ops.slice_scatter(x, y, 1, -1, 2, 1),
        lambda x, y: x.slice_scatter(y, 1, 1, -1, 2),
        X,
        normal("n", 2, "m"),
    ),
    row("split-sections", lambda x: ops.split(x, 3, 1), lambda x: x.chunk(3, 1), X),
    row("split-positions", lambda x: ops.split(x, (1, 4), -1), lambda x: x.tensor_split((1, 4), -1), X),
    row("concat", lambda a, b: ops.concat([a, b, a]), lambda a, b: torch.cat([a, b, a]), MATRIX, normal(1, "m")),
    row(
        "concat-last", lambda *x: ops.concat(x, 1), lambda *x: torch.cat(x, 1), MATRIX, normal("n", 0), normal("n", 19)
    ),
    row("concat-flat", lambda *x: ops.concat(x, None), lambda a, b: torch.cat([a.flatten(), b]), MATRIX, normal(3)),
    row("stack", lambda *x: ops.stack(x, -1), lambda *x: torch.stack(x, -1), MATRIX, MATRIX, MATRIX),
    row(
        "pad-and-crop",
        lambda x: ops.nn.pad(ops.exp(x), (1, 0, 2, -3, 0, 2), pad_value=-4),
        lambda x: F.pad(x.exp(), (0, 2, 2, -3, 1, 0), value=-4),
        X,
    ),
    *(
        row(
            f"pad-{mode}",
            lambda x, mode=mode: ops.nn.pad(x, (0, 0, 5, 2), mode),
            lambda x, same=same: torch.from_numpy(np.pad(x.numpy(), ((0, 0), (5, 2)), same)),
            normal("m", 6),
        )
        for mode, same in (("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap"))
    ),
    row(
        "full-zeros-ones",
        lambda x: (ops.full((N, 2), 1.5), ops.full(M, N, "int32"), ops.zeros((N,), "bool"), ops.ones((), "float16")),
        lambda x: (
            torch.full((len(x), 2), 1.5),
            torch.full(x.shape[1:], len(x), dtype=torch.int32),
            torch.zeros(len(x), dtype=torch.bool),
            torch.ones((), dtype=torch.half),
        ),
        MATRIX,
    ),
    row(
        "like",
        lambda x, value: (ops.full_like(x, value), ops.zeros_like(x), ops.ones_like(x, "int8"), ops.eye_like(x)),
        lambda x, value: (x * 0 + value, x * 0, torch.ones_like(x, dtype=torch.int8), torch.eye(*x.shape)),
        MATRIX,
        integers(2, 9),
    ),
    row(
        "arange",
        lambda x: (ops.arange(N), ops.arange(M, N, -3), ops.arange(-1, 1, 0.3), ops.arange(4, dtype="float64")),
        lambda x: (
            torch.arange(len(x)),
            torch.arange(x.shape[1], len(x), -3),
            torch.arange(-1, 1, 0.3),
            torch.arange(4).double(),
        ),
        MATRIX,
    ),
    row("eye", lambda x: ops.eye(N, M, 1), lambda x: torch.from_numpy(np.eye(*x.shape, 1, np.float32)), MATRIX),
    row("tril-triu", lambda x: (ops.tril(x, 1), ops.triu(x, N)), lambda x: (x.tril(1), x.triu(len(x))), X),
]


@pytest.mark.parametrize("row", ROWS)
def test_matches_pytorch(row):
    row.check()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: ops.reshape(x, (-1, 2)), "cannot take the shape"),
        (lambda x: ops.squeeze(x, 0), "not of size 1"),
        (lambda x: ops.narrow(x, 0, 2, 2), "do not fit"),
        (lambda x: ops.sliding_window(x, 0, 4), "does not fit"),
        (lambda x: ops.nn.pad(x, (3, 0), "reflect"), "too short"),
        (lambda x: ops.nn.pad(x, (-4, 0)), "negative"),
        (lambda x: ops.zeros((N - 4,)), "negative"),
    ],
)
def test_a_size_that_does_not_fit_is_refused_at_the_call(build, message):
    with pytest.raises(ValueError, match=message):
        supple.compile(module_of(build, (normal("n"),)))(torch.ones(3))
