"""Layers and operators whose converters or decompositions need more than a table row."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.frontends.torch.harness import assert_matches, check_backend, check_export, compiled, fails_in_torch_2_11


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True),
        lambda: nn.LSTM(4, 5, bias=False, proj_size=3, batch_first=True),
        lambda: nn.GRU(4, 5, batch_first=True),
        lambda: nn.RNN(4, 5, nonlinearity="relu", batch_first=True),
    ],
    ids=["lstm", "projected", "gru", "plain"],
)
def test_recurrent_layers(make):
    check_export(make().eval(), (torch.randn(2, 5, 4),), (torch.randn(1, 5, 4),), dynamic_shapes=({0: Dim("batch")},))


def test_lstm_through_dynamo():
    with torch._dynamo.config.patch(allow_rnn=True):
        check_backend(nn.LSTM(4, 5, bidirectional=True).eval(), (torch.randn(3, 2, 4),))


@pytest.mark.parametrize("norm_first", [False, True])
@fails_in_torch_2_11("it traces another path, whose result has other strides")
def test_the_inference_path_of_transformer_layers(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first).eval()
    padding = torch.tensor([[False, False, True], [False, False, False]])

    def function(x):
        return layer(x, src_key_padding_mask=padding), layer.self_attn(x, x, x, key_padding_mask=padding)

    check_backend(function, (torch.randn(2, 3, 8),))


def test_experts_with_an_empty_group():
    import transformers.integrations.moe

    def function(x, weights, choices):
        ends = choices.float().histc(3, 0, 2).cumsum(0, dtype=torch.int32)
        return torch.ops.transformers.grouped_mm_fallback(x, weights, ends)

    x, weights = torch.randn(5, 4), torch.randn(3, 4, 6)
    check_export(function, *[(x, weights, torch.tensor(choices)) for choices in ([0, 1, 1, 2, 2], [0, 0, 2, 2, 7])])
    if transformers.__version__.startswith("5.20."):
        pytest.skip("its backward cannot be traced")
    args = x.requires_grad_(), weights.requires_grad_(), torch.tensor([0, 0, 2, 2, 7])
    assert_matches(*(torch.autograd.grad(f(*args).sin().sum(), args[:2]) for f in (compiled(function), function)))


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimiser_step(foreach):
    weights = [weight := nn.Parameter(torch.randn(4, 3)), copy.deepcopy(weight)]
    first, second = (torch.optim.AdamW([weight], lr=0.1, foreach=foreach) for weight in weights)
    step = torch.compile(first.step, backend="supple", options={"fallback": False})
    for _ in range(3):
        weights[0].grad = torch.randn(4, 3)
        weights[1].grad = weights[0].grad.clone()
        step()
        second.step()
    assert_matches(*weights)
