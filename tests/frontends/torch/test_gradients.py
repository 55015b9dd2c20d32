"""Forward and backward graphs both compile."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from supple.build import compile_for_calls
from supple.frontends.torch import backend, twister
from tests.frontends.torch.harness import assert_matches, compiled
from tests.frontends.torch.training import Convolutional, Transformer, losses


@pytest.mark.parametrize("architecture", [Transformer, Convolutional])
def test_training_follows_eager(architecture):
    assert losses(architecture, compiled) == pytest.approx(losses(architecture, lambda model: model), abs=1e-3)


def test_gradients_with_dynamic_shapes_and_views():
    def function(x, w, labels):
        y = (x @ w.t()).tanh()
        return F.cross_entropy(y, labels), y.t(), torch.cat([y, y[1:]]).flatten() / x.shape[0]

    def with_gradients(f, x, w, labels):
        results = f(x, w, labels)
        return results, torch.autograd.grad(sum(result.square().sum() for result in results), (x, w))

    candidate, w = compiled(function, dynamic=True), torch.randn(4, 3, requires_grad=True)
    for rows in (5, 9):
        args = torch.randn(rows, 3, requires_grad=True), w, torch.randint(0, 4, (rows,))
        assert_matches(with_gradients(candidate, *args), with_gradients(function, *args))


def test_a_permuted_result_may_be_written_to():
    x = torch.randn(3, 4, requires_grad=True)
    compiled(lambda x: x.t() * 3)(x).mul_(2).sum().backward()
    assert_matches(x.grad, torch.full((3, 4), 6.0))


@pytest.mark.filterwarnings("ignore:Supple leaves")
def test_a_gradient_passes_through_an_operator_that_stays_in_pytorch():
    def function(x):
        return torch.linalg.cholesky(x @ x.t() + torch.eye(3)).sin().sum()

    x = torch.randn(3, 3, requires_grad=True)
    assert_matches(*(torch.autograd.grad(f(x), x) for f in (compiled(function, fallback=True), function)))


def test_a_second_derivative_is_refused_rather_than_dropped():
    x = torch.randn(3, requires_grad=True)
    (gradient,) = torch.autograd.grad(compiled(lambda x: (x**3).sum())(x), x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        gradient.sum().backward()


def gradients_of(function, *args):
    result = function(*args)
    return result, torch.autograd.grad(result.sin().sum(), [x for x in args if x.requires_grad])


def test_images_are_saved_with_their_channels_last():
    def function(x, first, second):
        return F.conv2d(F.max_pool2d(F.conv2d(x, first).relu(), 3, 2, 1), second, padding=1)

    shapes, saved = [(2, 3, 13, 12), (16, 3, 3, 3), (8, 16, 3, 3)], []
    args = [(torch.randn(shape) / 4).requires_grad_() for shape in shapes]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        found = gradients_of(compiled(function), *args)
    assert_matches(found, gradients_of(function, *args))
    assert {x.stride(1) for x in saved if x.shape[:2] == (2, 16)} == {1}


@pytest.mark.parametrize("options", [(2,), (3, 2, 1), (3, 2, 0, 1, True), (2, 3, 1, 2), (5, 1, 2), ((3, 1), (2, 1))])
def test_the_gradient_of_max_pooling(options):
    x = torch.randn(2, 3, 10, 9).round().requires_grad_()

    def pool(x):
        return F.max_pool2d(x, *options)

    assert_matches(gradients_of(compiled(pool), x), gradients_of(pool, x))


@pytest.mark.parametrize(("causal", "dynamic"), [(True, False), pytest.param(False, True, marks=pytest.mark.long)])
def test_long_attention_stores_no_whole_matrix_of_scores(causal, dynamic):
    def function(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, None if causal else mask, is_causal=causal, enable_gqa=True)

    workspaces, candidate = [], compiled(function, dynamic=dynamic)

    def measuring(*args):
        workspaces.append((executable := compile_for_calls(*args)).stats.workspace_bytes)
        return executable

    for length in (2051, 9) if dynamic else (2051,):
        q, k, v = (torch.randn(1, heads, length, 8, requires_grad=True) for heads in (2, 1, 1))
        mask = torch.rand(length, length) > 0.3
        mask[3] = False
        with mock.patch.object(backend, "compile_for_calls", measuring):
            assert_matches(gradients_of(candidate, q, k, v, mask), gradients_of(function, q, k, v, mask))
    assert len(workspaces) == 2
    assert dynamic or max(workspaces) < 2051**2 * 4


@pytest.mark.parametrize("before", [0, 1, 623, 624, 1001])
def test_dropout_draws_what_eager_draws(before):
    def run(function):
        torch.manual_seed(before)
        torch.rand(before)
        return function(torch.ones(101, 203)), torch.rand(700)

    dropout = partial(F.dropout, p=0.3)
    with mock.patch.object(twister, "_fill", wraps=twister._fill) as native:
        torch.testing.assert_close(run(compiled(dropout)), run(dropout))
    assert native.call_args.args[0].shape == (101, 203) or not twister.draws_as_eager()


def test_the_native_twister_gives_numpys_words():
    generator = torch.Generator().manual_seed(5)
    words = np.random.RandomState(5).randint(0, 2**32, 2 * 3120, np.uint32).astype(np.uint64)
    expected = ((words[::2] << 32 | words[1::2]) % 2**53) / 2**53 < 0.7
    np.testing.assert_array_equal(twister._fill(torch.empty(3120, dtype=torch.bool), 0.7, generator), expected)


def test_wide_rows_of_an_embedding_are_summed_in_strips():
    table, tokens = torch.randn(10, 192, requires_grad=True), torch.randint(10, (4, 300))
    assert_matches(*(gradients_of(f, tokens, table) for f in (compiled(F.embedding), F.embedding)))
