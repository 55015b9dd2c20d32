"""Models that write: to what they computed, to their arguments, and to their own state."""

import collections
import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import supple
from tests.frontends.torch.harness import assert_matches, check_backend, check_export


class Model(nn.Module):
    """`step(self, x)` on these attributes. Those named `buffer...` are buffers."""

    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        for name, value in copy.deepcopy(attributes).items():
            self.register_buffer(name, value) if name.startswith("buffer") else setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


@torch.no_grad()
def check_calls(model, executable=None, count=3):
    """Results and arguments follow those of a copy in eager, call after call."""
    eager, executable = copy.deepcopy(model), executable or supple.compile(model, (torch.randn(2, 3),))
    for x in torch.randn(count, 2, 3):
        given = x.clone()
        assert_matches((executable(given), given), (eager(x), x))
    return executable


@pytest.mark.parametrize("check", [check_backend, check_export])
def test_a_write_reaches_what_eager_shares_and_no_more(check):
    calls = [
        nn.Dropout().eval(),
        lambda y: F.dropout(y, 0.0),
        lambda y: torch.dropout(y, 0.5, train=False),
        lambda y: F.dropout1d(y, training=False),
        F.alpha_dropout,
        lambda y: torch.native_dropout(y, 0.5, False)[0],
        lambda y: F.pad(y, (0, 0)),
        lambda y: F.interpolate(y[None], scale_factor=1),
        lambda y: y.data,
        torch.conj_physical,
    ]

    def function(x):
        values = [x + at for at in range(len(calls))]
        return [call(y).mul_(2) + 1 for call, y in zip(calls, values, strict=True)], values

    check(function, (torch.randn(2, 3),))


def test_a_write_after_dropout_in_an_exported_program():
    model = Model(lambda self, x: self.drop(y := x + 1).relu_() + y, drop=nn.Dropout()).eval()
    check_calls(model, supple.compile(torch.export.export(model, (torch.randn(2, 3),))))


def running(self, x):
    return self.buffer.add_(x.mul_(2)) + 1


def swaps(self, x):
    old, self.buffer, self.buffer_2 = self.buffer, self.buffer_2, self.buffer + x
    return old


def delays(self, x):
    old, self.last = self.last, x
    return old


def accumulates(self, x):
    self.total += x
    self.count += 1
    return self.total / self.count


def recurs(self, x):
    y, self.hidden = self.cell(x, self.hidden)
    return y


def slides(self, x):
    self.window.append(x)
    return sum(self.window)


def writes_data(self, x):
    self.buffer.data.copy_(self.buffer + x)
    self.weight.data.mul_(2)
    return self.buffer * self.weight


ZEROS = torch.zeros(2, 3)


@pytest.mark.parametrize(
    "model",
    [
        Model(running, buffer=ZEROS),
        nn.Sequential(Model(swaps, buffer=ZEROS, buffer_2=ZEROS + 1)),
        Model(delays, last=ZEROS),
        Model(accumulates, total=ZEROS, count=torch.tensor(0)),
        Model(recurs, cell=nn.LSTM(3, 3), hidden=(torch.zeros(1, 3), torch.zeros(1, 3))),
        Model(slides, window=collections.deque([ZEROS, ZEROS + 1], 2)),
        Model(writes_data, buffer=ZEROS, weight=nn.Parameter(torch.ones(3))),
    ],
    ids=["in-place", "swap", "attribute", "attribute-in-place", "tuple", "deque", "data"],
)
def test_state_in_tensors_is_the_executables_own(model):
    check_calls(model)
    check_calls(model)  # so the model is as it was


def test_the_state_can_be_read_and_set():
    model, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    executable = supple.compile(lambda x: model(x), (x,))
    assert_matches(executable(x), model(x).detach())
    state = {name: torch.from_dlpack(value) for name, value in executable.state.items()}
    assert_matches(dict(sorted(state.items())), {f"model.{k}": v for k, v in sorted(model.named_buffers())})
    state["model.num_batches_tracked"].fill_(7)
    executable.bind("main", x)()
    assert state["model.num_batches_tracked"] == 8


@pytest.mark.parametrize("mode", ["compiled", "bytecode"])
def test_a_saved_or_copied_executable_goes_on_from_its_state(mode, tmp_path):
    executable = supple.compile(Model(running, buffer=torch.zeros(3)), (torch.ones(3),), exec_mode=mode)
    executable(torch.ones(3))
    executable.save(tmp_path / "model.supple")
    for other in (supple.load(tmp_path / "model.supple"), pickle.loads(pickle.dumps(executable)), executable):
        x = np.ones(3, "float32")
        assert [other(x)[0], other(x=x)[0], x[0]] == [5, 9, 4]


def test_c_export_refuses_state(tmp_path):
    module = supple.from_torch(Model(running, buffer=ZEROS), (ZEROS,))
    with pytest.raises(supple.SuppleError, match="writes to buffer"):
        supple.export_c(supple.compile(module), tmp_path / "model.o")


def test_writes_to_arguments():
    def function(x, y):
        before = x.clone()
        x[:, 1:] = y[:, :2]
        y.copy_(before)
        return before * 2 if x.shape[0] == 1 else before

    shapes = ({0: Dim("rows")},) * 2
    executable = supple.compile(function, (torch.ones(4, 3), torch.ones(4, 3)), dynamic_shapes=shapes)
    for x, y in (torch.randn(2, 5, 3), torch.randn(2, 1, 3), torch.randn(2, 3, 2).mT):
        copies = x.clone(), y.clone()
        assert_matches((executable(x, y), x, y), (function(*copies), *copies))
    with pytest.raises(supple.SuppleError, match="writes to x, whose memory y shares"):
        executable(x, x)


@pytest.mark.parametrize("copied", [lambda x: x.reshape(-1), torch.Tensor.contiguous, lambda x: x[1:].flatten()])
def test_a_write_that_strides_decide_needs_the_examples_layout(copied, tmp_path):
    def function(x, y):
        return copied(x).add_(y.reshape(-1).sum()) * 2

    rows, columns = (lambda: torch.arange(12.0).view(3, 4)), (lambda: torch.arange(12.0).view(4, 3).T)
    for same, other in ((rows, columns), (columns, rows)):
        supple.compile(function, (same(), rows()), dynamic_shapes=({0: Dim.AUTO}, {})).save(tmp_path / "model")
        executable, x, own = supple.load(tmp_path / "model"), same(), same()
        assert_matches((executable(x, columns()), x), (function(own, columns()), own))
        with pytest.raises(supple.SuppleError, match="x is not laid out as its example was"):
            executable(other(), rows())
    with pytest.raises(supple.SuppleError, match="compile with a contiguous example"):
        supple.compile(function, (rows()[:, :2], rows()))


@pytest.mark.parametrize("function", [lambda x: x.contiguous().add_(1), lambda x: (y := x * 2, y.contiguous().add_(1))])
def test_a_write_through_contiguous_at_fixed_sizes(function):
    executable = supple.compile(function, (torch.zeros(2, 2),))
    with pytest.raises(supple.SuppleError, match="x is not laid out as its example was"):
        executable(torch.zeros(2, 2).T)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x, past: past["keys"].append(x) or x + 1, r"past\['keys'\]"),
        (lambda x, past: past.update(last=x) or x + 1, r"past\['last'\]"),
        (lambda x, past: past.pop("keys")[0] + x, r"past\['keys'\]"),
    ],
)
def test_a_change_to_a_container_among_the_arguments_is_refused(function, name):
    with pytest.raises(supple.SuppleError, match=f"changes its argument {name}"):
        supple.compile(function, (torch.ones(2), {"keys": [torch.ones(2)]}))


def test_a_changed_container_may_be_returned():
    def function(x, past, totals):
        totals[0] += x
        past.append(x * 2)
        return {"past": past}

    def arguments():
        return torch.ones(2), [torch.zeros(2)], [torch.ones(2)]

    given, own = arguments(), arguments()
    assert_matches((supple.compile(function, arguments())(*given), given[2]), (function(*own), own[2]))


def test_a_call_that_fails_writes_nothing():
    executable = supple.compile(lambda x, at: x.add_(1)[at], (torch.zeros(3), torch.tensor([0])))
    with pytest.raises(IndexError):
        executable(x := torch.zeros(3), torch.tensor([5]))
    assert not x.any()


def counts(self, x):
    self.calls += 1
    return x * (self.calls < 3)


def grows(self, x):
    self.history.append(x)
    return sum(self.history)


def remembers_the_first(self, x):
    self.first = x if self.first is None else self.first
    return x - self.first


def initialises_once(self, x):
    if not self.is_ready:
        self.buffer.copy_(x)
        self.is_ready = True
    return x - self.buffer


def concatenates(self, x):
    self.buffer = torch.cat([self.buffer, x])
    return self.buffer.sum()


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (Model(counts, calls=0), "calls"),
        (nn.Sequential(Model(grows, history=[])), "0.history"),
        (Model(remembers_the_first, first=None), "first"),
        (Model(initialises_once, is_ready=False, buffer=ZEROS), "is_ready"),
        (Model(concatenates, buffer=ZEROS), "buffer"),
    ],
)
def test_other_state_is_refused(model, name):
    eager, x = copy.deepcopy(model), torch.randn(2, 3)
    with pytest.raises(supple.SuppleError, match=f"state in {name},"):
        supple.compile(model, (x,))
    assert_matches([model(x) for _ in range(3)], [eager(x) for _ in range(3)])


def test_state_in_a_closure_is_refused():
    calls = 0

    def function(x):
        nonlocal calls
        calls += 1
        return x * calls

    with pytest.raises(supple.SuppleError, match="state in calls"):
        supple.compile(function, (torch.ones(3),))


def test_state_in_a_class_is_refused():
    class Counted(nn.Module):
        calls = 0

        def forward(self, x):
            Counted.calls += 1
            return x * self.calls

    with pytest.raises(supple.SuppleError, match=r"state in Counted\.calls"):
        supple.compile(nn.Sequential(Counted()), (ZEROS,))
    assert Counted.calls == 0


def test_a_branch_on_a_changing_tensor_is_refused():
    def step(self, x):
        self.count = self.count + 1
        return x if self.count > 2 else -x

    with pytest.raises(supple.SuppleError):
        supple.compile(Model(step, count=torch.tensor(0)), (ZEROS,))


def test_an_assignment_to_data_is_refused():
    with pytest.raises(supple.SuppleError, match=r"\.data"):
        supple.compile(Model(lambda self, x: setattr(self.buffer, "data", x) or x, buffer=ZEROS), (ZEROS,))


def caches(self, x):
    if self.table is None:
        self.table = torch.zeros(3)
        self.table[1:] = self.buffer[0, 1:].float() + 1
    self.scale = self.scale.to(x.dtype)
    self.kept, self.seen = [y := self.layer(x * self.scale) + self.table], {"shape": x.shape}
    return y


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_caches_and_kept_results_are_no_state():
    model = Model(caches, table=None, buffer=ZEROS, scale=torch.arange(3), layer=nn.Linear(3, 3))
    with torch.no_grad():
        nn.utils.weight_norm(model.layer)
    assert not check_calls(model).state
