"""What the ATen converters add to the operators: promotion, argument conventions, composition and gradients.

`conformance/operators.py` runs PyTorch's own samples over the same converters.
"""

import math

import pytest
import torch
import torch.nn.functional as F

import supple
from tests.frontends.torch.harness import assert_matches, check_export, compiled, fails_in_torch_2_11, operators_of
from tests.ops.table import bools, given, integers, normal, positive

aten = torch.ops.aten

X, IMAGE, SCALAR = normal(3, 5), normal(2, 4, 6, 5), normal()
INTEGERS, HALVES = integers(-9, 9, 3, 5, dtype="int32"), normal(3, 5, dtype="float16")
HEADS = normal(2, 4, 5, 8), normal(2, 2, 7, 8), normal(2, 2, 7, 8)
SPECIAL = given([math.nan, -math.inf, -1.5, 0.0, 3e30, math.inf])


def row(name, function, *inputs):
    return pytest.param(function, inputs, id=name)


def assigned(x, index, values):
    result = x.clone()
    result[index] = values
    return result


FORWARD = [
    row(
        "promotion",
        lambda i, h, s: (i / 4, i * 0.5, 1.5 - i, i + h, h * s, i < 2.5, i == h, i.sqrt()),
        INTEGERS,
        HALVES,
        SCALAR,
    ),
    row("a-0-d-factor-is-not-rounded", torch.mul, given([1e-3, 0.25], "float16"), given(1e5)),
    row("alpha", lambda x, i: (x.add(i, alpha=2), i.sub(3, alpha=4), torch.rsub(x, i, alpha=0.5)), X, INTEGERS),
    row(
        "bools",
        lambda a, b: (a + b, a * b, a + 1, a & b, a ^ True, a.sum(), a.amax(0), a.sign()),
        bools(3, 5),
        bools(5),
    ),
    row(
        "divisions",
        lambda i, x: (i // -4, i % 4, i.fmod(4), i.div(4, rounding_mode="trunc"), x // 0.3, 2**x),
        INTEGERS,
        X,
    ),
    row(
        "clamps", lambda x, i: (i.clamp(max=2.5), x.clamp(i, i + 1), F.hardtanh(i, -2, 3), x.clamp_min(0)), X, INTEGERS
    ),
    row(
        "choices",
        lambda x, i: (torch.where(i > 0, x, 0), torch.where(i > 0, 1, 2), i.masked_fill(x > 0, 2.7)),
        X,
        INTEGERS,
    ),
    row("special-values", lambda x: (x.fmax(x[:, None]), x.fmin(x[:, None]), x.hypot(x[:, None])), SPECIAL),
    row("rounding", lambda x: (x.round(decimals=1), (x * 100).round(decimals=-1), x.reciprocal()), X),
    row(
        "activations",
        lambda x: (F.gelu(x, approximate="tanh"), F.elu(x, 2), F.softplus(x, 3, 2), F.leaky_relu(x, 0.2)),
        X,
    ),
    row(
        "creation",
        lambda x: (
            x.new_full((2,), 2.7, dtype=torch.int8),
            torch.eye(2, 3),
            torch.arange(0, 1, 0.3),
            torch.arange(2.1, -2.9, -1.0, dtype=torch.int16),
            x.tril(-1),
        ),
        X,
    ),
    row(
        "views",
        lambda x: (x.mT.reshape(-1), x[1:, ::2], x[-1], x.unfold(1, 2, 2), x.diagonal(1), x.roll(4), x.repeat(2, 1, 1)),
        X,
    ),
    row("bits", lambda x: (x.view(torch.int32), x.view(torch.uint8), x[:, :4].contiguous().view(torch.int64)), X),
    row("parts", lambda x: (x.split(2, 1), x.chunk(2), x.unbind(0), x.select_scatter(x[0], 0, -1)), X),
    row("joins", lambda x, i: (torch.cat([x, x.new_empty(0), i], 1), torch.stack([x, i], -1)), X, INTEGERS),
    row(
        "pads",
        lambda x: [F.pad(x, (2, 1, 0, 3), mode) for mode in ("constant", "reflect", "replicate", "circular")],
        IMAGE,
    ),
    row(
        "no-axes",
        lambda s: (s.sum(0), s.softmax(0), s.cumsum(-1), s.sort(), s.max(0), s.flip(0), s.gather(0, s.long() * 0)),
        SCALAR,
    ),
    row(
        "reductions",
        lambda x, i: (i.sum(), i.prod(0), x.sum(1, dtype=torch.int32), x.min(1), x.any(()), x.logsumexp(0)),
        X,
        INTEGERS,
    ),
    row(
        "spreads", lambda x: (x.var(0), x.std(unbiased=False), torch.var_mean(x, 1), x.norm(dim=1), x.norm(math.inf)), X
    ),
    row("ordering", lambda x: (x.sort(0, descending=True), x.argsort(), x.topk(2), x.cumprod(1)), X),
    row(
        "order-statistics",
        lambda x: (x.median(1), x.nanmedian(1), x.nanmedian(), x.kthvalue(2, 0, True), x.cummax(1), x.cummin(0)),
        given([[3.0, math.nan, 1.0, 2.0], [4.0, 7.0, 6.0, 5.0]]),
    ),
    row(
        "unique",
        lambda i: [op(i, return_inverse=True, return_counts=True) for op in (torch.unique, torch.unique_consecutive)],
        integers(0, 4, 3, 5),
    ),
    row(
        "products",
        lambda x, bias: (
            torch.addmm(bias, x, x.T, beta=0, alpha=2),
            torch.baddbmm(x[0, :3], x[None], x.T[None], beta=0.5),
            torch.addbmm(x[0, :3], x[None], x.T[None]),
            torch.einsum("ij,kj", x, x),
            torch.cdist(x, x + 1, 3),
            F.pdist(x),
            F.bilinear(x, x[:, :3], x.T[None], x[0, :1]),
        ),
        X,
        given(math.nan),
    ),
    row(
        "attention",
        lambda q, k, v, mask: (
            F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),
            tuple(aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=True, scale=0.2)),
        ),
        *HEADS,
        bools(5, 7),
    ),
    row(
        "norms",
        lambda x, w, v: (
            F.group_norm(x, 2, w),
            F.instance_norm(x, weight=w, bias=v),
            F.batch_norm(x, w, v),
            F.batch_norm(x, None, None, w, training=True),
            F.rms_norm(x, (6, 5)),
            aten.native_layer_norm(x, (5,), None, None, 1e-5),
        ),
        *(IMAGE, normal(4), positive(4)),
    ),
    row(
        "convolutions",
        lambda x, w, b: (F.conv2d(x[0], w, b, padding="same", dilation=(1, 3)), F.conv_transpose2d(x, w, b, 2, 1, 1)),
        *(IMAGE, normal(4, 4, 3, 2), normal(4)),
    ),
    row(
        "pools",
        lambda x: (F.max_pool2d(x[0], 2, return_indices=True), F.avg_pool1d(x[0, 0], 2), F.adaptive_max_pool2d(x, 4)),
        IMAGE,
    ),
    row(
        "interpolation",
        lambda x: [
            F.interpolate(x, scale_factor=(1.7, 1.1), mode=mode)
            for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
        ],
        IMAGE,
    ),
    row(
        "indexing",
        lambda x, i: (x[i, :, -i], x.index_select(2, i), x.take(-i), F.one_hot(i, 3)),
        IMAGE,
        integers(0, 2, 3),
    ),
    row(
        "masks",
        lambda x, m: (x[m], x[:, m[0]], x.masked_select(m[0]), m.nonzero(), x.masked_scatter(m, x.T)),
        X,
        bools(3, 5),
    ),
    row(
        "assignments",
        lambda x, m, i: (
            assigned(x, m, 2),
            assigned(x, m[:, 0], x[0]),
            assigned(x, m, x[m] * 2),
            assigned(x, (..., i), x[:, :2]),
        ),
        *(X, bools(3, 5), given([-1, 2], "int64")),
    ),
    row(
        "scatters",
        lambda x, i: (
            x.scatter(1, i, 7),
            x.scatter_add(1, i, x),
            x.put(i, x[:, 1:], accumulate=True),
            x.index_reduce(1, i[0], x[:, 1:], "mean"),
            x.diagonal_scatter(x[0, :3], 1),
            [x.scatter_reduce(1, i, x, how, include_self=False) for how in ("mean", "amax", "prod")],
        ),
        *(X, integers(0, 5, 3, 4)),
    ),
    row(
        "counts",
        lambda i: (i.repeat_interleave(i), i.bincount(), torch.searchsorted(i.cumsum(0), i, side="right")),
        integers(0, 4, 7),
    ),
    row(
        "embedding-bags",
        lambda table, i, starts: [
            F.embedding_bag(i, table, starts, mode=mode, padding_idx=1) for mode in ("sum", "mean", "max")
        ],
        *(X, given([0, 2, 1, 1, 2, 2], "int64"), given([0, 3, 3, 4], "int64")),
    ),
    row(
        "special-functions",
        lambda x: (x.lgamma(), x.digamma(), (x / 2).erfinv(), torch.special.log_ndtr(x), x.abs().polygamma(1)),
        given([math.nan, -math.inf, -40.5, -2.0, -1.5, -0.0, 1e-20, 0.3, 1.9999, 2.0, 25.0, math.inf]),
    ),
    row("logcumsumexp", lambda x: x.logcumsumexp(0), given([-math.inf, -math.inf, -900.0, -901.0, 0.5, 900.0])),
    row("windows", lambda x: x * torch.hamming_window(5) + torch.blackman_window(5, periodic=False), X),
    row(
        "triangular-systems",
        lambda x: (
            torch.linalg.solve_triangular(x[:, :3], x, upper=False, unitriangular=True),
            torch.linalg.solve_triangular(x[:, :3].exp(), x.T, upper=True, left=False),
        ),
        X,
    ),
    row(
        "volume-sampling",
        lambda x, grid: F.grid_sample(x, grid, align_corners=True),
        normal(1, 2, 2, 3, 4),
        normal(1, 1, 2, 3, 3),
    ),
]

BACKWARD = [
    row("activations", lambda x: (F.silu(x), F.mish(x), F.rrelu(x), x.sgn() * x), X),
    row("filling", lambda x, i: x.index_fill(1, i, x[0, 0]), X, given([1, 3, 1], "int64")),
    row(
        "layers",
        lambda x, w: (
            F.bilinear(x, x[:, :3], w),
            torch._weight_norm(w, w[:, :1, :1] * 2),
            torch.fake_quantize_per_channel_affine(x, torch.full((3,), 0.1), torch.arange(3).int(), 0, -8, 7),
            torch.cdist(x, x * 2, 3),
            x.masked_scatter(x[0] > 0, w),
        ),
        *(X, normal(2, 5, 3)),
    ),
    row(
        "image-sampling",
        lambda x, grid: (
            F.grid_sample(F.pad(x, (2, -1, 0, 1), "replicate"), grid, "bilinear", "reflection", False),
            F.interpolate(x, (2, 7), mode="bilinear", antialias=True),
        ),
        *(IMAGE, normal(2, 1, 3, 2)),
    ),
    row(
        "embedding-bags",
        lambda table, i, starts: tuple(F.embedding_bag(i, table, starts, mode=mode) for mode in ("mean", "max")),
        *(X, given([0, 2, 1, 1, 2, 2], "int64"), given([0, 3, 3, 4], "int64")),
    ),
    row(
        "convolutions",
        lambda x, w, b: (F.conv2d(x, w, b, (2, 3), 1, (2, 1), 2), F.conv_transpose2d(x, w, b, (2, 3), 1, (1, 2), 2)),
        *(IMAGE, normal(4, 2, 3, 2), normal(4)),
    ),
    row(
        "pools",
        lambda x: (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, True), F.adaptive_avg_pool2d(x, (4, 7))),
        IMAGE,
    ),
    row(
        "norms",
        lambda x, w: (
            F.group_norm(x, 2, w),
            F.batch_norm(x, None, None, w, training=True),
            F.layer_norm(x.transpose(1, 3), (4,), w),
        ),
        *(IMAGE, normal(4)),
    ),
    row("attention", lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True), *HEADS),
    row(
        "attention-with-a-hidden-row",
        lambda q, seen: F.scaled_dot_product_attention(q, q * 2, q + 1, seen),
        *(normal(1, 2, 2, 8), given([[False, False], [True, True]], "bool")),
    ),
    row("embedding", lambda table, i: F.embedding(i, table, 1, scale_grad_by_freq=True), X, integers(0, 3, 2, 6)),
]


@pytest.mark.parametrize(("function", "inputs"), FORWARD)
def test_matches_eager(function, inputs):
    check_export(function, tuple(x.at({}) for x in inputs))


@pytest.mark.parametrize(("function", "inputs"), BACKWARD)
@pytest.mark.long
def test_gradients_match_eager(function, inputs):
    args = [x.at({}).requires_grad_(x.dtype == "float32") for x in inputs]

    def gradients(run):
        results = run(*args)
        loss = sum(result.sin().sum() for result in (results if isinstance(results, tuple) else [results]))
        return torch.autograd.grad(loss, [x for x in args if x.requires_grad])

    assert_matches(gradients(compiled(function)), gradients(function))


def test_operators_with_fast_forms_stay_whole():
    def function(x, w):
        y = F.layer_norm(F.linear(F.conv2d(x, w), w[0, 0]), (3,)).softmax(-1)
        return F.scaled_dot_product_attention(y, y, y)

    module = supple.from_torch(function, (torch.ones(1, 2, 5, 5), torch.ones(2, 2, 3, 3)))
    whole = ["nn.conv2d", "linear", "nn.layer_norm", "nn.softmax", "nn.scaled_dot_product_attention"]
    assert [name for name in operators_of(module) if name != "take"] == whole


BAD_INDICES = {
    "index_select": (lambda x, i: x.index_select(0, i), [0, -1]),
    "gather": (lambda x, i: x.gather(0, i[:, None]), [0, -1]),
    "scatter": (lambda x, i: x.scatter(0, i[:, None], 1.0), [0, -1]),
    "one_hot": pytest.param(lambda x, i: F.one_hot(i, 4), [0, -1], marks=fails_in_torch_2_11("it drops the check")),
    "nll_loss": (lambda x, i: F.nll_loss(x.T, i), [0, -1]),
    "index_add": (lambda x, i: x.T.clone().index_add_(-1, i.int(), x[:2].T, alpha=2), [0, -1]),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[2:]), [0, -1]),
    "max_unpool": (lambda x, i: F.max_unpool1d(x[None], i.expand(1, 4, 2), 2), [0, -1]),
    "repeats": (lambda x, i: x[:2].repeat_interleave(i, 0, output_size=2), [3, -1]),
    "repeats-total": (lambda x, i: x[:2].repeat_interleave(i, 0, output_size=2), [0, 1]),
    "first-offset": (lambda x, i: F.embedding_bag(torch.arange(3), x, i), [1, 2]),
    "last-offset": (lambda x, i: F.embedding_bag(torch.arange(3), x, i), [0, 4]),
}


@pytest.mark.parametrize(("function", "bad"), BAD_INDICES.values(), ids=BAD_INDICES)
def test_an_index_is_an_error_where_pytorch_makes_it_one(function, bad):
    x, good = torch.randn(4, 2), torch.tensor([0, 2])
    with pytest.raises((IndexError, RuntimeError)):
        function(x, torch.tensor(bad))
    for candidate in (supple.compile(function, (x, good)), compiled(function)):
        assert_matches(candidate(x, good), function(x, good))
        with pytest.raises(supple.SuppleError, match=r"out of range|non-negative"):
            candidate(x, torch.tensor(bad))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_deviations_keep_their_range(dtype):
    def function(x):
        return x.std(1), x.var(0), *torch.std_mean(x, 1), x.std(0, correction=0)

    noise = torch.randn(8, 512)
    executable, tolerance = supple.compile(function, (noise.to(dtype),)), 2 * torch.finfo(dtype).eps
    for x in (noise * 5e18, noise * 1e20, noise * 1e-25, noise * 1e36 + 3e38, noise / 10 + 1e5):
        torch.testing.assert_close(executable(x.to(dtype)), function(x.to(dtype)), rtol=tolerance, atol=0)


def test_norms_keep_their_range():
    def function(x, half):
        return x.norm(-2, 1) / 1e19, torch._weight_norm(half, torch.full_like(half[:, :1], 100), 0)

    check_export(function, (torch.rand(2, 8) * 1e19 + 2e19, (torch.randn(2, 512) * 1e4).half()))


def test_kthvalue_settles_ties_as_eager_does():
    def function(x):
        return [tuple(x.kthvalue(k, axis)) for k, axis in ((1, 0), (x.shape[0], 0), (7, 1))]

    samples = torch.tensor([-0.0, 0, 1, 2, math.nan])
    calls = [(samples[torch.randint(5, (rows, 19))],) for rows in (40, 1, 2, 3, 4)]
    check_export(function, *calls, dynamic_shapes=({0: torch.export.Dim.AUTO},))
