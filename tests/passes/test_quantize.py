import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.testing import assert_close

import supple
from supple.formats.int8 import Int8
from supple.ir.expr import Constant
from supple.ir.walk import leaves
from supple.passes.quantize import quantize_weights
from tests.support import check_every_pass


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def exactly_representable(outputs, inputs):
    """Integers times a power of two for each group, with 127 in every group."""
    random = torch.Generator().manual_seed(outputs)
    integers = torch.randint(-127, 128, (outputs, inputs // 32, 32), generator=random)
    integers[..., 5] = 127
    return (integers * 2.0 ** torch.randint(-12, -6, (outputs, inputs // 32, 1), generator=random)).flatten(1)


def matrix_dtypes(module):
    return {x.data.dtype.name for x in leaves(module["main"]) if isinstance(x, Constant) and x.data.size > 500}


def test_each_form_of_product_is_exact_for_weights_that_int8_can_hold():
    first, second, bias = exactly_representable(64, 96), exactly_representable(19, 64), normal(19)
    by_input, narrow = second.T.contiguous(), second.bfloat16()

    def model(x):
        hidden = F.linear(x, first).relu()
        return F.linear(hidden, second, bias), hidden @ by_input, torch.addmm(bias, hidden, narrow.float().T)

    module = supple.from_torch(model, (normal(5, 96),), dynamic_shapes=({0: Dim("rows")},))
    assert matrix_dtypes(quantize_weights(module, Int8())) == {"int8"}
    executable = supple.compile(module, quantize="int8")
    for rows in (0, 1, 3, 29):
        assert_close(tuple(executable(normal(rows, 96))), model(normal(rows, 96)), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("magnitude", [1e-12, 1.0, 1e12])
def test_a_weight_moves_by_half_a_step_of_its_own_group(magnitude):
    weight = normal(10, 3, 32) * torch.tensor([0.0, 1.0, 100.0])[:, None] * magnitude
    matrix = weight.flatten(1)
    executable = supple.compile(lambda x: F.linear(x, matrix), (torch.eye(96),), quantize="int8")
    error = (executable(torch.eye(96)).T.reshape(weight.shape) - weight).abs()
    assert error.any() and (error <= weight.abs().amax(-1, keepdim=True) / 254 * 1.002).all()


def test_a_tied_embedding_reads_the_rounded_table():
    table, tokens = exactly_representable(50, 32).half(), torch.tensor([[3, 49, 0]])

    def model(tokens):
        return F.linear(F.embedding(tokens, table), table)

    module = quantize_weights(supple.from_torch(model, (tokens,)), Int8())
    assert matrix_dtypes(module) == {"int8"}
    check_every_pass(module)
    assert_close(supple.compile(module)(tokens), model(tokens))


@pytest.mark.parametrize(
    "weight",
    [normal(40, 33), normal(40, 32, dtype=torch.float64), normal(40, 32).index_fill(0, torch.tensor(1), np.inf)],
    ids=["partial group", "float64", "infinite"],
)
def test_other_weights_are_left_alone(weight):
    module = supple.from_torch(lambda x: F.linear(x, weight), (weight[:2].clone(),))
    assert quantize_weights(module, Int8()) is module
