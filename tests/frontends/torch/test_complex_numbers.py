"""Complex tensors inside a graph, and at its edges."""

import pytest
import torch

import supple
from tests.frontends.torch.harness import assert_matches, check_backend, check_export, compiled


class Rotary(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(8, 2), torch.randn(8, 2)))

    def forward(self, x):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * self.turns[: len(x)] * 1j).flatten(1)


def test_a_rotary_embedding_and_its_gradient():
    model, x = Rotary(), torch.randn(3, 4, requires_grad=True)
    check_export(model, (x.detach(),))
    assert_matches(*(torch.autograd.grad(f(x).sin().sum(), x) for f in (compiled(model), model)))


def test_arguments_and_results_of_torch_compile():
    def function(a, b):
        return (a * b + 1).t(), a.conj() * b.abs()

    args = torch.randn(4, 3, dtype=torch.complex64).t(), torch.randn(4, dtype=torch.complex64).conj()
    torch.testing.assert_close(compiled(function)(*args), function(*args), check_stride=True)


def test_a_factor_that_changes_between_calls():
    check_backend(lambda x, k: (x * 1j * k).imag + 1, (torch.ones(3), 0.5), (torch.ones(3), 2.5), dynamic=True)


@pytest.mark.parametrize("entry_point", [supple.from_torch, lambda f, args: supple.capture_subgraphs(f, *args)])
def test_a_module_does_not_return_pairs_for_complex_numbers(entry_point):
    with pytest.raises(NotImplementedError, match="returns complex64"):
        entry_point(lambda x: x * 1j, (torch.ones(3),))
