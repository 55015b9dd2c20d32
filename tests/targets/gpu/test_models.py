"""Whole models on the GPU, against PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import supple
from conformance.models import FAMILIES, TOLERANCE
from tests.frontends.torch.cases import CASES
from tests.frontends.torch.harness import assert_matches, compiled
from tests.targets.gpu.support import GPU, slow, to_gpu, to_torch

MODELS = ("BERT", "ResNet", "Llama")


def symbolic(name):
    """A small model, example inputs, and which of their sizes may change."""
    model = FAMILIES[name].small()
    example = FAMILIES[name].inputs(model.config)
    axes = dict.fromkeys((0,) if name == "ResNet" else (0, 1), torch.export.Dim.DYNAMIC)
    return model, example, {key: axes if isinstance(x, torch.Tensor) else None for key, x in example.items()}


def resized(x):
    return torch.cat([x, x[:1]]) if x.ndim > 2 else torch.cat([x, x[:1]]).repeat(1, 4)[:, :37]


def assert_close_on_gpu(executable, model, inputs):
    actual = executable(**tree_map_only(torch.Tensor, to_gpu, inputs))
    with torch.no_grad():
        expected = model(**inputs)
    for found, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (to_torch(found) - wanted).abs().max() < TOLERANCE * wanted.abs().max()


@pytest.mark.parametrize("name", MODELS)
def test_symbolic_model(name):
    model, example, sizes = symbolic(name)
    executable = supple.compile(model, (), example, dynamic_shapes=sizes, target=GPU)
    for inputs in (example, tree_map_only(torch.Tensor, resized, example)):
        assert_close_on_gpu(executable, model, inputs)


def test_a_recurrent_layer():
    model, inputs = nn.GRU(8, 16, bidirectional=True).eval(), {"input": torch.randn(5, 2, 8)}
    assert_close_on_gpu(supple.compile(model, (), inputs, target=GPU), model, inputs)


@slow
@pytest.mark.parametrize("name", FAMILIES)
def test_family(name):
    model = FAMILIES[name].small()
    example, inputs = (FAMILIES[name].inputs(model.config) for _ in range(2))
    assert_close_on_gpu(supple.compile(model, (), example, target=GPU), model, inputs)


@slow
@pytest.mark.parametrize("name", CASES)
def test_case(name):
    (reference, reference_calls), (function, calls) = CASES[name](), CASES[name]()
    torch.compiler.reset()
    candidate = compiled(function, target=GPU)
    with torch.no_grad():
        for reference_args, args in zip(reference_calls, calls, strict=True):
            assert_matches(candidate(*args), reference(*reference_args))
            assert_matches(args, reference_args)


def test_torch_compile_copies_to_a_stated_target_and_back():
    model, x = nn.Sequential(nn.Linear(6, 3), nn.ReLU()), torch.randn(2, 6)
    with torch.no_grad():
        assert_matches(compiled(model, target=GPU, freeze=True)(x), model(x))


@pytest.mark.skipif(GPU != "cuda" or not torch.cuda.is_available(), reason="needs PyTorch's kernels on CUDA")
def test_torch_compile_follows_cuda_tensors_and_their_stream():
    model, x = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).eval().cuda(), torch.randn(32, 9, 2).cuda()
    candidate, stream = torch.compile(model, backend="supple"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad(), torch.cuda.stream(stream):
        kept = [(candidate(x.permute(2, 1, 0) * scale), model(x.permute(2, 1, 0) * scale)) for scale in (1, 2, 3)]
        assert_matches(*zip(*kept, strict=True))


@pytest.mark.parametrize(
    ("form", "args"),
    [("flash", (0.0, True)), ("efficient", (None, False, 0.0, True)), ("cudnn", (None, False, 0.0, True))],
)
def test_the_forms_of_attention_that_pytorch_picks_on_cuda(form, args):
    op, x = getattr(torch.ops.aten, f"_scaled_dot_product_{form}_attention"), tuple(torch.randn(3, 1, 2, 5, 8))
    x = tuple(part.clone() for part in x)
    executable = supple.compile(lambda q, k, v: op(q, k, v, *args, scale=0.3)[0], x)
    assert_matches(executable(*x), F.scaled_dot_product_attention(*x, is_causal=True, scale=0.3))
