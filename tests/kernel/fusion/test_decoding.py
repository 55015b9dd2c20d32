"""Products read decoded, scaled and looked-up operands in place, and give what NumPy gives."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import supple
from supple import te
from supple.ir.expr import Constant
from supple.script import R, T
from tests.support import check_every_pass, methods_of, rules_of
from tests.targets.cpu.support import TARGETS, assert_close, build, exact, module_of, random

CODES, ZEROS = (np.random.default_rng(0).integers(0, 256, shape).astype(np.uint8) for shape in ((75, 96), (75, 3, 1)))
SCALES = random(75, 3, 1)


def floats(x):
    return R.astype(x, "float32")


def with_zero_points(codes, zeros, scales):
    return R.reshape((floats(R.reshape(codes, (75, 3, 32))) - floats(zeros)) * scales, (75, 96))


def nibbles(codes, zeros, scales):
    halves = R.stack([R.bitwise_and(R.narrow(codes, 1, 0, 48), 15), R.right_shift(R.narrow(codes, 1, 0, 48), 4)], -1)
    return R.reshape(scales * (floats(R.reshape(halves, (75, 3, 32))) - 8.0), (75, 96))


def through_float16(codes, zeros, scales):
    return floats(R.astype(codes, "float16") * R.astype(R.take(scales, 0, 1), "float16"))


DECODINGS = {
    with_zero_points: ((CODES.reshape(75, 3, 32).astype(np.float32) - ZEROS) * SCALES).reshape(75, 96),
    nibbles: ((np.stack([CODES[:, :48] & 15, CODES[:, :48] >> 4], -1).reshape(75, 3, 32) - 8.0) * SCALES).reshape(
        75, 96
    ),
    through_float16: CODES.astype(np.float16) * SCALES[:, 0].astype(np.float16),
}


@pytest.mark.parametrize("decode", DECODINGS)
@pytest.mark.parametrize("is_constant", [True, False])
def test_weights_are_decoded_in_place(decode, is_constant):
    parts = CODES, ZEROS, SCALES

    def body(x, *live):
        return R.linear(x, decode(*(map(Constant, parts) if is_constant else live)))

    for rows in ("n", 1) if is_constant else (1, 19):
        executable = build(body, (rows, 96), *parts)
        assert (executable.stats.workspace_bytes or 0) < CODES.size
        for count in (0, 1, 2, 4, 19) if rows == "n" else (rows,):
            x = random(count, 96)
            assert_close(executable(x, *parts), x @ DECODINGS[decode].astype(np.float64).T)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_factors_may_come_in_any_order(order):
    def rule(x, codes, scales):
        def term(m, n, k):
            factors = x[m, k], T.Cast("float32", codes[n, k]), scales[n, k // 32, 0]
            return factors[order[0]] * factors[order[1]] * factors[order[2]]

        return te.compute((x.shape[0], 75), lambda m, n: te.sum(96, lambda k: term(m, n, k)))

    for rows in (1, 7):
        builder, x = supple.BlockBuilder(), supple.Var("x", R.Tensor((rows, 96), "float32"))
        with builder.function("main", [x]):
            builder.emit_func_output(builder.emit_te(rule, x, Constant(CODES), Constant(SCALES)))
        executable, x = supple.compile(builder.get()), random(rows, 96)
        assert {"packed weights", "decoded in place"} <= methods_of(executable)
        assert_close(executable(x), x @ (CODES.reshape(75, 3, 32) * SCALES.astype(np.float64)).reshape(75, 96).T)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("is_constant", [True, False])
def test_experts_are_read_where_they_lie(is_constant, target):
    codes, scales = (40 * random(5, 64, 70)).astype(np.int8), random(5, 1, 70)

    def body(x, chosen, *live):
        parts = map(Constant, (codes, scales)) if is_constant else live
        return x @ R.take(floats(next(iter(parts))) * (Constant(scales) if is_constant else live[1]), chosen, 0)

    chosen = np.array([4, 0, -2])
    executable = build(body, (3, "rows", 64), chosen, codes, scales, target=target) if is_constant else None
    for rows in (1, 9):
        x = random(3, rows, 64)
        run = executable or build(body, x, chosen, codes, scales, target=target)
        assert run.stats.kernels == 1
        assert_close(run(x, chosen, codes, scales), x @ (codes * scales.astype(np.float64))[chosen])
        with pytest.raises(IndexError, match="index 5 is out of range"):
            run(x, np.array([0, 5, 1]), codes, scales)


def test_gathered_rows_of_a_weight():
    x, w, rows = random(9, 40), random(300, 40), np.arange(299, 0, -3)
    executable = build(lambda x, rows: R.linear(x, R.take(Constant(w), rows, 0)), x, rows)
    assert rules_of(executable) == ["product"]
    assert_close(executable(x, rows), x @ w[rows].astype(np.float64).T)


@pytest.mark.parametrize("queries", [1, 40])
def test_pages_of_narrow_keys(queries):
    q, pages = random(2, queries, 24), np.array([7, 2, 9, 0, 3, 3, 8, 1, 5])
    k, v = ((30 * random(2, 10, 16, 24) + shift).astype(np.int8) for shift in (0, 5))

    def body(q, k, v, pages):
        gathered = (R.reshape(floats(R.take(x, pages, 1)) * 0.03125, (2, 144, 24)) for x in (k, v))
        return R.nn.scaled_dot_product_attention(q, *gathered)

    check_every_pass(module_of(body, q, k, v, pages))
    executable = build(body, q, k, v, pages)
    assert rules_of(executable) == ["attention"]
    dense = ((x[:, pages] / 32).reshape(2, 144, 24) for x in (k, v))
    assert_close(executable(q, k, v, pages), F.scaled_dot_product_attention(*exact(q, *dense)), 1e-5)
    with pytest.raises(IndexError):
        executable(q, k, v, np.where(pages == 5, 10, pages))


def test_a_convolution_takes_decoded_weights_but_stores_a_decoded_image():
    image, codes, scales = CODES.reshape(1, 8, 30, 30), (40 * random(24, 8, 5, 5)).astype(np.int8), random(24, 1, 1, 1)
    executable = build(lambda x: R.nn.conv2d(floats(x) * 0.25, floats(Constant(codes)) * Constant(scales)), image)
    assert rules_of(executable) == ["map", "product"]
    assert_close(executable(image), F.conv2d(torch.from_numpy(image / 4), torch.from_numpy(codes * scales).double()))


def test_what_is_computed_from_an_embedding_is_no_operand():
    table, weights = Constant(random(50, 64).astype(np.float16)), Constant(random(64, 64))

    def body(ids, other):
        x = floats(R.nn.embedding(table, ids))
        return x @ weights, other @ R.permute_dims(x + R.exp(x))

    executable = build(body, np.zeros(300, np.int64), (3, 64))
    assert not {"looked up in place", "decoded in place"} & methods_of(executable)
