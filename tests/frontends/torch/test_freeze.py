"""`options={"freeze": True}` makes weights constants, and still follows them."""

import gc
import os
import weakref

import pytest
import torch
from torch import nn

import supple
from supple.frontends.torch import dirty_pages
from tests.frontends.torch.harness import assert_matches, compiled


@pytest.fixture
def builds():
    """The number of parameters of each function that is compiled."""
    return []


@pytest.fixture
def frozen(builds):
    def spy(module):
        builds.append(len(module["main"].params))
        return module

    pipeline = [spy, supple.pipeline.get_default_pipeline("llvm")]
    with torch.no_grad():
        yield lambda model: compiled(model, freeze=True, pipeline=pipeline)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 3)

    def forward(self, x):
        return self.linear(x).relu()


def test_each_instance_is_compiled_once_with_its_own_weights(frozen, builds):
    models, x = [Layer(), Layer()], torch.randn(4, 5)
    candidate = frozen(lambda model, x: model(x))
    for model in models * 2:
        assert_matches(candidate(model, x), model(x))
    assert builds == [1, 1]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(Layer().state_dict()),
        lambda model: model.linear.weight[1].neg_(),
        lambda model: setattr(model.linear, "weight", nn.Parameter(torch.randn(3, 5))),
        lambda model: setattr(model.linear.weight, "data", torch.randn(3, 5)),
        lambda model: model.to(torch.float8_e5m2).float(),
    ],
    ids=["state", "version", "identity", "address", "round trip"],
)
def test_a_changed_weight_shows_in_the_next_call(frozen, change):
    model, x = Layer(), torch.randn(4, 5)
    candidate = frozen(model)
    candidate(x)
    change(model)
    assert_matches(candidate(x), model(x))


class Tagger(nn.Module):
    """Its matrices span many pages."""

    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(512, 64), nn.Linear(64, 256)

    def forward(self, ids):
        return self.linear(self.embedding(ids))


IDS = torch.tensor([0, 300, 511])


def fused_step(model):
    """Nearly all of the embedding's gradient is zero, and so is that share of the step."""
    with torch.enable_grad():
        model(IDS[1:2]).sum().backward()
    torch.optim.Adam(model.embedding.parameters(), lr=0.5, fused=True).step()


def test_writes_that_leave_the_version_show_in_the_next_call(frozen):
    model = Tagger()
    candidate, array = frozen(model), model.linear.weight.detach().numpy()
    changes = [
        fused_step,
        lambda model: model.embedding.weight.data[300].neg_(),
        lambda model: model.linear.bias.data.add_(1),
        lambda model: array.__setitem__((100, 7), 5),
    ]
    for change in changes:
        candidate(IDS), candidate(IDS)
        change(model)
        assert_matches(candidate(IDS), model(IDS))


def test_running_statistics_that_eager_updates_show_in_the_next_call(frozen):
    model, x = nn.Sequential(nn.BatchNorm1d(5)), torch.randn(4, 5)
    candidate = frozen(lambda x: model(x))
    model.eval(), candidate(x)
    model.train()(x + 9)
    model.eval()
    assert_matches(candidate(x), model(x))


def test_large_weights_are_frozen_once_though_others_read_them(frozen, builds):
    if not dirty_pages._process.open():
        pytest.skip("this system keeps no record of written pages")
    model = Tagger()
    candidate = frozen(model)
    for _ in range(3):
        assert_matches(candidate(IDS), model(IDS))
        model.linear.weight.data.numpy().sum()
    assert builds == [1]


def test_large_weights_stay_live_where_pages_cannot_be_watched(frozen, builds, monkeypatch):
    monkeypatch.setattr(dirty_pages._process, "open", lambda: None)
    model = Tagger()
    candidate = frozen(model)
    candidate(IDS)
    model.linear.weight.data[100, 7] = 5
    assert_matches(candidate(IDS), model(IDS))
    assert builds == [3]


def test_a_write_by_another_process_shows_in_the_next_call(frozen):
    model = Tagger().share_memory()
    candidate, array = frozen(model), model.linear.weight.detach().numpy()
    candidate(IDS)
    if (child := os.fork()) == 0:
        array[100, 7] = 5
        os._exit(0)
    os.waitpid(child, 0)
    assert array[100, 7] == 5
    assert_matches(candidate(IDS), model(IDS))


def test_weights_that_change_at_every_call_end_up_live(frozen, builds):
    model, x = Layer(), torch.randn(4, 5)
    candidate = frozen(model)
    for _ in range(8):
        model.linear.bias.add_(0.5)
        assert_matches(candidate(x), model(x))
    assert builds == [1, 1, 1, 3]


def test_a_mutated_buffer_is_not_frozen(frozen, builds):
    class Counter(Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            return self.linear(x) * self.calls.add_(1)

    model, x = Counter(), torch.randn(4, 5)
    candidate = frozen(model)
    for calls in (1, 2, 3):
        assert_matches(candidate(x), model.linear(x) * calls)
    assert builds == [2]


def test_weights_without_a_version_are_followed(frozen):
    with torch.inference_mode():
        model, x = Layer(), torch.randn(4, 5)
        candidate = frozen(model)
        candidate(x)
        model.linear.weight.neg_()
        assert_matches(candidate(x), model(x))


def test_nothing_keeps_the_weights_alive(frozen):
    candidate, x = frozen(lambda model, x: model(x)), torch.randn(4, 5)
    candidate(Layer(), x)
    model = Layer()
    candidate(model, x)
    storage = weakref.ref(model.linear.weight.untyped_storage())
    del model
    gc.collect()
    assert storage() is None


def test_gradients_still_flow():
    model, x = Layer(), torch.randn(4, 5)
    gradients = [torch.autograd.grad(f(x).sum(), model.linear.weight) for f in (compiled(model, freeze=True), model)]
    assert_matches(*gradients)
