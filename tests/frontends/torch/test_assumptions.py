"""What tracing assumes about dynamic sizes: each call gets eager's answer, or is refused."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

import supple
from conformance.models import FAMILIES
from supple.ir.expr import If
from tests.frontends.torch.harness import assert_matches, check_export

ROWS = ({0: Dim.AUTO},)


def rows(*counts):
    return [(torch.randn(count, 3),) for count in counts]


def masked_unless_single(x):
    n, scores = x.shape[0], x @ x.T
    if n > 1:
        scores = scores + torch.full((n, n), -torch.inf).triu(1)
    return scores.softmax(-1) @ x, n


def writes_to_what_may_be_a_copy(x):
    y = x + 1
    y.t().contiguous().mul_(2)
    return y


def flattens_and_writes_to_the_source(x):
    y = x + 1
    flat = y[:, :2].reshape(-1)
    y.zero_()
    return flat


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.squeeze().softmax(0),
        lambda x: x.squeeze((0, 1)).sum(0),
        lambda x: x * 2 if x.shape[0] == 1 else x + 1,
        lambda x: x * 2 if x.shape == (1, 3) else x + 1,
        lambda x: x.std(0) if x.numel() >= 6 else x[0],
        lambda x: x * 2 if x.t().is_contiguous() else x + 1,
        masked_unless_single,
        writes_to_what_may_be_a_copy,
        flattens_and_writes_to_the_source,
    ],
)
def test_a_size_of_one_gets_a_graph_of_its_own(function):
    check_export(function, *rows(9, 1, 2), dynamic_shapes=({0: Dim("rows")},))


def test_two_sizes_that_matter_only_together():
    def function(x):
        return x * 2 if x.shape[0] == 1 and x.shape[1] == 1 else x + 1

    calls = [(torch.randn(shape),) for shape in ((4, 3), (1, 3), (3, 1), (1, 1))]
    check_export(function, *calls, dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))


@pytest.mark.parametrize(
    ("function", "count", "words"),
    [
        (lambda x: x + 1 if x.shape[0] > 4 else x - 1, 4, "x_0 > 4"),
        (lambda x: x + 1 if x.shape[0] % 2 else x - 1, 4, "Mod"),
        (lambda x: x.sum(0) if x.shape[0] else torch.ones(3), 0, "x_0 != 0"),
        (lambda x: x.sum(0) if x.numel() > 0 else torch.ones(3), 0, "x_0 > 0"),
        (lambda x: x.sum(0) / max(x.shape[0], 1), 0, "x_0 >= 1"),
        (lambda x: x if x.shape[0] > 1 else (x, x), 1, "x_0 > 1"),
        (lambda x: torch._check(x.shape[0] >= 2) or x + 1, 1, "x_0 >= 2"),
        (lambda x: x[1:].squeeze(0).sum(0), 2, "x_0 - 1 != 1"),
        (lambda x: torch.arange(x.shape[0] + 2)[-x.shape[0] :], 0, "a slice"),
    ],
)
def test_a_refusal_names_the_assumption_and_the_line(function, count, words):
    executable = check_export(function, *rows(9), dynamic_shapes=ROWS)
    with pytest.raises(supple.SuppleError, match=f"holds only where .*{words}.*py:{function.__code__.co_firstlineno}"):
        executable(*rows(count)[0])


def test_an_exported_program_is_refused_where_it_would_squeeze():
    executable = supple.compile(torch.export.export(Squeeze(), rows(9)[0], dynamic_shapes=ROWS))
    with pytest.raises(supple.SuppleError, match="x_0 != 1"):
        executable(*rows(1)[0])


class Squeeze(torch.nn.Module):
    def forward(self, x):
        return x.squeeze().softmax(0)


def test_a_squeezed_size_that_depends_on_data():
    executable = check_export(lambda x: x.nonzero().squeeze(), (torch.ones(3),))
    with pytest.raises(supple.SuppleError, match="squeezed"):
        executable(torch.eye(3)[0])


def test_slices_have_eagers_length_at_every_size():
    def function(x):
        y = x + 1
        y[:2] *= 2
        slices = x[:2], x[1:-1], x[-3:], x[2:], x[-4:-1], x[-9:3], x[1:5:2], x[:20]
        return [part * part.shape[0] for part in slices], x[2:] - x[:-2], y

    check_export(function, *rows(9, 1, 2, 3, 4, 21), dynamic_shapes=({0: Dim("rows")},))


def test_narrowing_past_the_end_is_an_error():
    executable = check_export(lambda x: x.narrow(0, 0, 2) + 1, *rows(9, 2), dynamic_shapes=ROWS)
    with pytest.raises(supple.SuppleError):
        executable(*rows(1)[0])


def test_a_guard_on_strides_refuses_nothing():
    def function(x, y):
        joined = torch.cat([x, x[..., :1]], -1)
        part = (joined - joined.amax(-1, keepdim=True))[..., :-1]
        return part * 2, x[..., : y.shape[0]].contiguous().sin()

    calls = [(torch.randn(2, n, m), torch.randn(k)) for n, m, k in ((3, 4, 4), (1, 5, 2), (2, 1, 1))]
    check_export(function, *calls, dynamic_shapes=({1: Dim.AUTO, 2: Dim.AUTO}, {0: Dim.AUTO}))


def has_one_graph(module):
    return not any(isinstance(binding.value, If) for binding in module["main"].body.bindings)


def test_a_question_that_changes_nothing_needs_no_second_graph():
    def function(x, mask):
        x = x.t() if x.t().is_contiguous() else x.t().contiguous()
        return F.scaled_dot_product_attention(x, x, x, mask, is_causal=x.shape[1] > 1 and mask is None)

    mask = torch.randn(3, 3)
    module = supple.from_torch(function, (*rows(9)[0], mask), dynamic_shapes=(*ROWS, None))
    assert has_one_graph(module)
    assert_matches(supple.compile(module)(x := torch.randn(1, 3), mask), function(x, mask))


@pytest.mark.parametrize("name", ["BERT", "Llama"])
@torch.no_grad()
@pytest.mark.long
def test_ordinary_models_run_one_token_in_one_graph(name):
    model, ids = FAMILIES[name].small(), torch.randint(3, 90, (2, 5))
    module = supple.from_torch(model, (ids, ids > 0), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},) * 2)
    assert has_one_graph(module)
    token = ids[:1, :1], ids[:1, :1] > 0
    assert_matches(next(iter(supple.compile(module)(*token).values())), model(*token)[0])
