"""Weights as arguments, and the transforms of `torch.func`."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import supple


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4, bias=False)
        self.last.weight = self.first.weight
        self.register_buffer("offset", torch.arange(4.0), persistent=False)
        self.norm.running_mean.normal_()

    def forward(self, x, scale=2):
        return {"y": self.last(self.norm(self.first(x))) * scale + self.offset}


def weights_of(model):
    return {name: x for name, x in model.state_dict().items() if name != "last.weight"}


@torch.no_grad()
def test_one_program_serves_many_sets_of_weights():
    x, sizes = torch.randn(3, 4), {"x": {0: torch.export.Dim("batch")}}
    executable = supple.compile(Model().eval(), (x,), dynamic_shapes=sizes, weights="arguments")
    for model in (Model().eval(), Model().eval()):
        assert_close(executable(x[:2], **weights_of(model)), model(x[:2]))
        assert_close(executable(x, *model.parameters(), *model.norm.buffers()), model(x))
    with pytest.raises(TypeError, match=r"first\.weight is missing"):
        executable(x)


@torch.no_grad()
def test_weights_are_bound_later_in_parts():
    x, model = torch.randn(3, 4), Model().eval()
    module, weights = supple.from_torch(Model().eval(), (x,), weights="arguments"), weights_of(model)
    bias = weights.pop("first.bias")
    assert_close(supple.compile(supple.bind_params(module, **weights))(x, bias), model(x))


@torch.no_grad()
def test_what_the_model_writes_stays_its_state():
    x, model = torch.randn(3, 4), Model().train()
    executable = supple.compile(model, (x,), weights="arguments")
    assert_close(executable(x, *model.parameters()), model(x))
    assert_close(torch.from_dlpack(executable.state["norm.running_mean"]), model.norm.running_mean)


@torch.no_grad()
def test_captured_graphs():
    x, other = torch.randn(3, 4), nn.Linear(4, 2)
    executable = supple.compile(supple.capture_subgraphs(nn.Sequential(nn.Linear(4, 2)), x, weights="arguments"))
    assert_close(executable["subgraph_0"](x, **nn.Sequential(other).state_dict()), other(x))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (torch.sin, {"weights": "arguments"}, "takes an nn.Module"),
        (Model(), {"weights": "inputs"}, "'constants' or 'arguments'"),
        (Model(), {"weights": "arguments", "quantize": "int8"}, "quantize rounds constant weights"),
    ],
)
def test_mistakes(source, options, message):
    with pytest.raises(supple.SuppleError, match=message):
        supple.compile(source, (torch.ones(2, 4),), **options)


def test_functional_gradients_at_any_batch_size():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def loss(weights, x):
        return torch.func.functional_call(model, weights, x).square().mean()

    step, weights = torch.func.grad_and_value(loss), {name: x.detach() for name, x in model.named_parameters()}
    sizes = [dict.fromkeys(weights), {0: torch.export.Dim("batch", min=2)}]
    executable = supple.compile(lambda weights, x: step(weights, x), (weights, torch.randn(3, 4)), dynamic_shapes=sizes)
    x, weights = torch.randn(7, 4), {name: x * 2 for name, x in weights.items()}
    assert_close(executable(weights, x), step(weights, x))


class Sensitivity(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        each = torch.func.vmap(torch.func.grad(lambda row: self.layer(row).sin().sum()))(x)
        return each, torch.func.jacrev(self.layer)(x[0]), torch.func.jvp(torch.sin, (x,), (each,))[1]


def test_transforms_inside_a_model():
    model, x = Sensitivity(), torch.randn(2, 3)
    assert_close(supple.compile(model, (torch.randn(2, 3),))(x), model(x))
