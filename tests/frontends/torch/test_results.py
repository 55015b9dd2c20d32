"""A result behaves as eager's does: it can be resized, and carries its tangent."""

import pytest
import torch
from torch.autograd import forward_ad

import supple
from tests.frontends.torch.harness import assert_matches, compiled


@pytest.mark.parametrize("entry", [lambda f, x: compiled(f), lambda f, x: supple.compile(f, (x,))])
@pytest.mark.parametrize(
    "function",
    [lambda x: x + 1, lambda x: (x + 1).T, lambda x: x[:0] + 1, lambda x: torch.ones(3), lambda x: torch.rand(3)],
    ids=["plain", "transposed", "empty", "constant", "drawn"],
)
def test_a_result_can_be_resized(entry, function):
    x = torch.randn(2, 3)
    result = entry(function, x)(x)
    memory = result.as_strided((result.numel(),), (1,))
    before = memory.clone()
    result.resize_(1000)[len(before) :] = 7
    assert_matches((result[: len(before)], memory), (before, before))
    torch.ones(5000, out=result.resize_(0))
    assert result.untyped_storage().resize_(0).nbytes() == 0


def wave(x, weight):
    return (x @ weight).sin() * 2


@pytest.mark.parametrize("requires_grad", [False, True])
def test_tangents_are_kept(requires_grad):
    x, weight = torch.randn(2, 3), torch.randn(3, 3, requires_grad=requires_grad)
    candidate = torch.compile(wave, backend="supple")
    candidate(x, weight)
    with forward_ad.dual_level():
        assert_matches(candidate(x, weight), wave(x, weight))
        dual = forward_ad.make_dual(x, torch.randn(2, 3))
        with pytest.warns(supple.FallbackWarning, match="tangents"):
            found = candidate(dual, weight)
        assert_matches(*(forward_ad.unpack_dual(y + dual) for y in (found, wave(dual, weight))))
        with pytest.raises(supple.SuppleError, match="tangents"):
            compiled(wave)(dual, weight)


@pytest.mark.filterwarnings("ignore::supple.FallbackWarning")
def test_a_tangent_that_the_graph_attaches_is_kept():
    def function(x, tangent):
        return forward_ad.make_dual(x, tangent).sin()

    args, candidate = (torch.randn(3), torch.randn(3)), torch.compile(function, backend="supple")
    with forward_ad.dual_level():
        assert_matches(forward_ad.unpack_dual(candidate(*args)), forward_ad.unpack_dual(function(*args)))


def test_an_executable_refuses_a_tangent():
    x, weight = torch.randn(2, 3), torch.randn(3, 3)
    executable = supple.compile(wave, (x, weight))
    executable(x, weight)
    with forward_ad.dual_level():
        assert_matches(executable(x, weight), wave(x, weight))
        with pytest.raises(supple.SuppleError, match="x: its forward-mode tangent"):
            executable(forward_ad.make_dual(x, x), weight)


@pytest.mark.filterwarnings("ignore::supple.FallbackWarning")
def test_tangents_pass_through_a_backward_graph():
    x, weight = torch.randn(2, 3), torch.randn(3, 3, requires_grad=True)
    results = [function(x, weight) for function in (torch.compile(wave, backend="supple"), wave)]
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.randn(2, 3), torch.randn(2, 3))
        assert_matches(*(forward_ad.unpack_dual(*torch.autograd.grad(y, weight, dual)) for y in results))
