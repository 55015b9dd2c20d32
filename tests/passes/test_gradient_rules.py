"""The gradient of each operator, beside PyTorch's autograd. `make test-long` adds the operator tests' rows."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import supple
from supple import ops
from supple.ir.types import TupleType
from supple.kernel.scalar import UNARY_MATH
from supple.ops.define import fields_of
from supple.script import R
from tests.ops import test_elementwise, test_images, test_indexing, test_products, test_reductions, test_shapes
from tests.ops.table import SIZES, Input, all_pairs, given, integers, module_of, normal, row
from tests.ops.test_elementwise import each

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
TABLES = (test_elementwise, test_images, test_indexing, test_products, test_reductions, test_shapes)


def is_ordinary(case):
    """Whether it has floating-point inputs, and they are all finite."""
    floats = [x for x in (x.at(SIZES[0]) for x in case.inputs) if x.is_floating_point()]
    return bool(floats) and all(x.isfinite().all() for x in floats)


def weighted(results, ramp):
    """A loss in which each element of each floating-point result counts differently."""
    return sum(ramp(x) for x in results if "float" in str(x.dtype))


def graph_ramp(x):
    flat = ops.flatten(ops.astype(x, "float64"))
    return ops.sum(flat * ops.cos(ops.arange(flat.shape[0], dtype="float64")))


def torch_ramp(x):
    return (x.double().flatten() * torch.arange(x.numel(), dtype=torch.float64).cos()).sum()


def check(case):
    def loss(*params):
        result = R.tuple(*x) if isinstance(x := case.build(*params), tuple | list) else x
        return ops.zeros((), "float64") + weighted(
            fields_of(result) if isinstance(result.type, TupleType) else [result], graph_ramp
        )

    floats = [at for at, x in enumerate(case.inputs) if "float" in x.dtype]
    executable = None
    for sizes in SIZES:
        torch.manual_seed(0)
        args = [x.at(sizes).clone() for x in case.inputs]
        leaves = [args[at].requires_grad_() for at in floats]
        try:
            results = case.oracle(*args)
            total = weighted(results if isinstance(results, tuple | list) else [results], torch_ramp)
            expected = torch.autograd.grad(total, leaves, materialize_grads=True)
        except (RuntimeError, TypeError):
            continue  # PyTorch has no gradient here
        if any(x.isnan().any() for x in expected) and all(x.isfinite().all() for x in tree_leaves(results)):
            continue  # an oracle that replaces NaN cannot be differentiated
        if executable is None:
            module = supple.grad(module_of(loss, case.inputs), "main", [f"x{at}" for at in floats])
            executable = supple.compile(module)["main_grad"]
        for found, wanted in zip(executable(*(x.detach() for x in args))[1], expected, strict=True):
            tolerance = TOLERANCES[wanted.dtype]
            assert_close(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    return executable is not None


def between(low, high):
    return Input(("m",), "float64", lambda sizes: low + (high - low) * torch.rand(sizes))


def scattered(reduction, theirs, *inputs):
    return row(
        f"scatter-{reduction}",
        lambda x, at, y: ops.scatter_elements(x, at, y, 0, reduction),
        lambda x, at, y: x.scatter_reduce(0, at, y[: len(at)], theirs),
        *inputs,
    )


KINKS, FAR = given([-7.0, -1.0, 0.0, 0.5, 1.0, 6.0, 7.0]), given([-200.0, -90.0, 90.0, 200.0])
TIES = given([[1.0, 1.0, 0.0, 2.0], [0.0, 3.0, 0.0, 3.0], [2.0, 0.5, 2.0, 1.5]])
PLACES = given([2.0, 0.0, 3.0, 1.0]), given([0, 0, 1, 2, 2, 3], "int64"), given([2.0, 1.0, 4.0, 0.0, 3.0, 0.0])
WINDOW = {"pool_size": 2, "strides": 1, "layout": "NHWC"}
ROWS = [
    each(" ".join(name for name in UNARY_MATH if name != "acosh") + " sqrt rsqrt square", between(0.1, 0.9)),
    each("acosh floor round sign", between(1.1, 3)),
    each(
        "power:pow atan2 log_add_exp:logaddexp copysign divide mod:fmod floor_mod:remainder",
        *all_pairs([0.7, 2.5], [-1.5, 0.3]),
    ),
    each("power:pow maximum minimum log_add_exp:logaddexp", *all_pairs([0.0, 2.0], [0.0, 2.0]), suffix="-ties"),
    each("atan2", *all_pairs([0.0, 2.0], [0.0, 1.0]), suffix="-origin"),
    row(
        "std",
        lambda x: [ops.std(x, 1), ops.std(x, 0, True, 1), ops.std(x)],
        lambda x: [x.std(1, correction=0), x.std(0, keepdim=True), x.std(correction=0)],
        given([[2.0, 2.0, 2.0], [2.0, -1.0, 0.5]]),
    ),
    each("relu relu6 leakyrelu:leaky_relu elu selu", KINKS, namespace=ops.nn),
    each("silu softplus elu gelu", FAR, namespace=ops.nn, suffix="-far"),
    each("sigmoid tanh abs", FAR, suffix="-far"),
    row("clip", lambda x: [ops.clip(x, -1, 1), ops.abs(x)], lambda x: [x.clamp(-1, 1), x.abs()], KINKS),
    row("clip-tensors", ops.clip, torch.clamp, normal("n", "m"), normal("m", mean=-0.5), normal("n", 1, mean=0.5)),
    row("extremes", lambda x: [ops.max(x, 1), ops.min(x, 0)], lambda x: [x.amax(1), x.amin(0)], TIES),
    row("zeros", lambda x: [ops.prod(x, 1), ops.cumprod(x, 1)], lambda x: [x.prod(1), x.cumprod(1)], TIES),
    row(
        "scans",
        lambda x: [ops.cumsum(x), ops.cumsum(x, 0, exclusive=True), ops.cumprod(x, 1, exclusive=True)],
        lambda x: [x.flatten().cumsum(0), x.cumsum(0) - x, x.cumprod(1) / x],
        normal("n", "m", dtype="float64"),
    ),
    row(
        "order",
        lambda x: [ops.sort(x, 0, True), ops.topk(x, 2)[0], ops.median(x, 1)[0], ops.median(x)],
        lambda x: [x.sort(0, True)[0], x.topk(2)[0], x.median(1)[0], x.median()],
        normal(4, 5),
    ),
    *(scattered(*names, *PLACES) for names in (("add", "sum"), ("mul", "prod"), ("max", "amax"))),
    row(
        "max-pool-ties",
        lambda x: ops.nn.max_pool2d(ops.reshape(x, (1, 3, 4, 1)), **WINDOW),
        lambda x: F.max_pool2d(x[None], 2, 1),
        TIES,
    ),
    row(
        "convolution",
        lambda x, w: ops.nn.conv2d(x, w, (2, 1), (1, 0, 0, 2), (1, 2), 2, "NHWC", "HWIO"),
        lambda x, w: F.conv2d(
            F.pad(x.permute(0, 3, 1, 2), (0, 2, 1, 0)), w.permute(3, 2, 0, 1), None, (2, 1), 0, (1, 2), 2
        ).permute(0, 2, 3, 1),
        normal(2, 7, 6, 4),
        normal(3, 2, 2, 6),
    ),
    row(
        "attention",
        lambda q, k: ops.nn.scaled_dot_product_attention(q, k, k * 2, causal=True),
        lambda q, k: F.scaled_dot_product_attention(q, k, k * 2, is_causal=True, enable_gqa=True),
        normal(1, 4, "m", 8),
        normal(1, 2, "m", 8),
    ),
    row(
        "layers",
        lambda table, at, g: ops.nn.nll_loss(
            ops.nn.log_softmax(ops.nn.layer_norm(ops.nn.embedding(table, at), g, None, -1)), at, ignore_index=2
        ),
        lambda table, at, g: F.cross_entropy(F.layer_norm(table[at], (6,), g), at, ignore_index=2),
        normal(6, 6),
        integers(0, 6, "m"),
        normal(6),
    ),
    row(
        "index-maps",
        lambda x: [ops.roll(x, 2, 1), ops.tile(x, (2, 1)), ops.repeat(x, 3, 1), ops.flip(x, 0), ops.diagonal(x)],
        lambda x: [x.roll(2, 1), x.tile(2, 1), x.repeat_interleave(3, 1), x.flip(0), x.diagonal()],
        normal("n", "m"),
    ),
    row(
        "grid_sample",
        lambda x, theta: ops.image.grid_sample(x, ops.image.affine_grid(theta, (3, 4), False)),
        lambda x, theta: F.grid_sample(x, F.affine_grid(theta, (1, 2, 3, 4), False), align_corners=False),
        normal(1, 2, 5, 5),
        normal(1, 2, 3),
    ),
    row("no_grad", lambda x: x * R.grad.no_grad(x), lambda x: x * x.detach(), normal("m")),
]


@pytest.mark.parametrize("case", ROWS)
def test_matches_autograd(case):
    assert check(case)


def test_an_update_that_is_overwritten_has_no_gradient():
    """PyTorch gives it one, which finite differences do not."""
    data, at, updates = (x.at({}) for x in PLACES)
    module = module_of(lambda x, at, y: ops.sum(ops.scatter_elements(x, at, y)), PLACES)
    _, gradients = supple.compile(supple.grad(module, "main", ["x0", "x2"]))["main_grad"](data, at, updates)
    assert [x.tolist() for x in gradients] == [[0, 0, 0, 0], [0, 1, 1, 0, 1, 1]]


@pytest.mark.long
@pytest.mark.parametrize(
    "case", [x for table in TABLES for x in table.ROWS if is_ordinary(x.values[0]) and x.id != "scatter-keeps-the-last"]
)
def test_rows_of_the_operator_tests(case):
    if not check(case):
        pytest.skip("PyTorch has no gradient")
