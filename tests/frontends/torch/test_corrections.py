"""Operators that PyTorch traces otherwise than it runs them."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F

import supple
from tests.frontends.torch.harness import assert_matches, compiled


def exported(function, *args):
    return supple.compile(function, args)


def exported_with_a_write(function, *args):
    """PyTorch traces such a program a second time."""

    def writing(x, *others):
        x = x.clone()
        x[0].mul_(1)
        return function(x, *others)

    return supple.compile(writing, args)


every_entry = pytest.mark.parametrize("entry", [lambda f, *args: compiled(f), exported, exported_with_a_write])


def check(entry, function, *args):
    results = []
    for candidate in (entry(function, *args), function):
        torch.manual_seed(1)
        results.append(candidate(*args))
    assert_matches(*results)


@every_entry
def test_dropping_everything_draws_as_eager_does(entry):
    def function(x):
        return F.dropout(x, 1.0), torch.rand(3), *torch.native_dropout(x, 1.0, True), torch.rand(3)

    check(entry, function, torch.tensor([1, math.nan, -2]))


@every_entry
def test_margin_losses(entry):
    def function(x, labels):
        return (
            F.multilabel_margin_loss(x, labels, reduction="none"),
            F.multilabel_margin_loss(x[0], labels[0]),
            F.multi_margin_loss(x, labels[:, 1], 2, 0.5, x[0].abs(), reduction="none"),
            F.multi_margin_loss(x[1], labels[1, 1], reduction="sum"),
        )

    x = torch.randn(3, 5).index_put((torch.tensor(1), torch.tensor(2)), torch.tensor(math.nan))
    check(entry, function, x, torch.tensor([[3, 0, -1, 1, 2], [-1, 0, 0, 0, 0], [4, 3, 3, 1, 0]]))


@every_entry
def test_a_mask_may_be_larger_than_what_it_selects_from(entry):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(entry, lambda x, mask: x.masked_select(mask)[2:], torch.randn(3), torch.rand(4, 3) < 0.9)


@pytest.mark.parametrize("entry", [lambda f, *args: compiled(f), exported])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_through_windows_leaves_the_rest(entry, mode):
    def function(x):
        y, z = x + 1, x + 2
        y.unfold(0, 2, 2).mul_(2)
        z[1:].unfold(-1, 2, 3).zero_()
        z.unfold(0, 2, 3).add_(1)
        return y, z, x.unfold(1, 3, 1) + 1

    with mode():
        check(entry, function, torch.randn(5, 9))


def test_a_size_that_is_one_only_if_another_is_at_least_two_is_checked():
    def function(x):
        half = (x + 1).narrow(1, 0, x.shape[1] // 2)
        half[1::2] = 2
        return half

    x = torch.randn(2, 3)
    executable = supple.compile(function, (x,), dynamic_shapes=(dict.fromkeys((0, 1), torch.export.Dim.AUTO),))
    assert_matches(executable(x), function(x))
    with contextlib.suppress(supple.SuppleError):
        assert_matches(executable(x[:, :1]), function(x[:, :1]))


def test_a_question_about_a_size_that_is_fixed_later():
    def function(x, y):
        return (x[1:] if x.shape[0] > 1 else x) + y if x.shape[1] > 1 else x, torch.stack([x[:, 0], torch.ones(3)])

    args = torch.randn(3, 4), torch.randn(4)
    shapes = [dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in args]
    assert_matches(supple.compile(function, args, dynamic_shapes=shapes)(*args), function(*args))
