"""PyTorch's semantics through `torch.compile`."""

import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

import supple
from tests.frontends.torch.harness import assert_matches, check_backend, compiled


@torch.library.custom_op("supple_tests::shuffle", mutates_args=())
def shuffle(x: torch.Tensor, by: int) -> torch.Tensor:
    return x.roll(by, 0)


@shuffle.register_fake
def _(x, by):
    return torch.empty_like(x)


@torch.library.custom_op("supple_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def test_the_entry_point_needs_no_import():
    program = "import torch; print(torch.compile(lambda x: x * 2 + 1, backend='supple')(torch.arange(3)).tolist())"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[1, 3, 5]\n"


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_the_strides_of_eager(dynamic):
    def function(x, w):
        y = torch.conv2d(x, w).relu()
        return y, x * 2, x.transpose(0, 2) + 1, (x + 1)[:, ::2], x.sum(1, keepdim=True).expand(-1, 3, -1, -1)

    x, w = torch.randn(2, 4, 5, 6), torch.randn(7, 4, 3, 3)
    check_backend(function, (x.contiguous(memory_format=torch.channels_last), w), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("starts", [(None, 4, 2, 10, 4), (4, 10, None, 1, 0)])
def test_written_arguments_may_overlap_differently_in_each_call(starts, dynamic):
    def function(x, y):
        x.mul_(2)
        y.add_(1)
        return x + y

    def call(function, start):
        pool = torch.arange(20.0)
        return function(pool[:8], torch.ones(8) if start is None else pool[start : start + 8]), pool

    fast = compiled(function, dynamic=dynamic)
    for start in starts:
        assert_matches(call(fast, start), call(function, start))


def test_overlap_that_no_write_can_see_compiles_nothing_again():
    def function(total, x, y):
        total.add_(x * y)

    fast, pool, totals = compiled(function), torch.arange(20.0), torch.zeros(3, 8)
    fast(totals[0], pool[:8], pool[8:16])
    with torch.compiler.set_stance("fail_on_recompile"):
        fast(totals[1], pool[:8], pool[2:10])
        fast(totals[2], totals[0], pool[3:11])
    assert_matches(totals[1:], torch.stack([pool[:8] * pool[2:10], totals[0] * pool[3:11]]))


def test_results_alias_as_in_eager():
    def function(x):
        y = x + 1
        return x, x[1], x.clone(), x.contiguous(), y, y.t(), y[1:], y.clone(), x + 1

    def sharing(x, results):
        storages = [tensor.untyped_storage().data_ptr() for tensor in (x, *results)]
        return [storages.index(storage) for storage in storages]

    x = torch.randn(3, 4)
    assert sharing(x, compiled(function)(x)) == sharing(x, function(x))


def test_scalars_that_change_between_calls():
    x = torch.randn(9)
    check_backend(lambda x, n, f: (x * n + f, x[: abs(n)] / f, n * 2), *[(x, n, n / 4) for n in (2, 3, -5, 7)])


def test_dynamic_shapes_compile_once():
    function = compiled(lambda x, y: (x @ y).softmax(-1).flatten() / x.shape[0] ** 0.5, dynamic=True)
    function(torch.randn(3, 4), torch.randn(4, 5))
    x, y = torch.randn(17, 2), torch.randn(2, 9)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_matches(function(x, y), (x @ y).softmax(-1).flatten() / 17**0.5)


def test_graphs_without_tensor_inputs_or_without_work():
    check_backend(lambda n: torch.arange(n) * 2, (3,), (5,), (6,))
    check_backend(lambda x: x.t()[0], (torch.randn(2, 3),))


def test_graph_breaks():
    def function(x):
        y = x.sin()
        return y * 2 if y.sum() > 0 else y - 2

    candidate = torch.compile(function, backend="supple", options={"fallback": False})
    for x in (torch.ones(3), -torch.ones(3)):
        assert_matches(candidate(x), function(x))


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_ambient_modes(context):
    model = nn.Sequential(nn.Linear(5, 7), nn.ReLU(inplace=True), nn.LayerNorm(7), nn.Linear(7, 3)).eval()
    with context():
        check_backend(model, (torch.randn(4, 5),))


def test_weights_are_live():
    model, x = nn.Linear(5, 3), torch.randn(4, 5)
    candidate = compiled(model)
    with torch.no_grad():
        candidate(x)
        model.load_state_dict(nn.Linear(5, 3).state_dict())
        model.bias.data.add_(1)
        assert_matches(candidate(x), model(x))


def test_as_strided_reaches_the_storage_behind_a_view():
    def function(x):
        y = x.t() + 1
        return y[1].as_strided((2, 2), (1, 3)) * 2, x.as_strided((3,), (2,), 1) * 2

    check_backend(function, (torch.randn(3, 4),))


def mixed(x):
    y = shuffle(x.sin().t(), x.shape[0] - 2)
    double_(y)
    spectrum = torch.fft.rfft(y + x.t())
    return spectrum.abs().sum(1) + y.t()[0], shuffle(y, 1)[1:]


@pytest.mark.parametrize("dynamic", [False, True])
def test_unsupported_operators_run_in_pytorch_with_one_warning(dynamic):
    candidate, x = compiled(mixed, dynamic=dynamic, fallback=True), torch.randn(4, 6)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        candidate(x)
        with torch.profiler.profile() as profile:
            result = candidate(x)
    assert_matches(result, mixed(x))
    (message,) = [str(warning.message) for warning in caught if warning.category is supple.FallbackWarning]
    assert all(name in message for name in ("supple_tests.shuffle", "supple_tests.double_", "fft_r2c", __file__))
    ran = {event.name for event in profile.events()}
    assert "supple_tests::shuffle" in ran
    assert not ran & {"aten::sin", "aten::sum", "aten::add"}


def test_without_fallback_one_error_lists_them_all():
    with pytest.raises(supple.SuppleError) as caught:
        compiled(mixed)(torch.randn(4, 6))
    first, lines = mixed.__code__.co_firstlineno, str(caught.value).splitlines()
    for name, offset in (("shuffle", 1), ("shuffle", 4), ("double_", 2), ("fft_r2c", 3)):
        assert any(name in line and f"{__file__}:{first + offset}, in mixed" in line for line in lines)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"options": {"frieze": True}}, "unknown option 'frieze'"),
        ({"options": {"freeze": "no"}}, "True or False"),
        ({"options": {"target": "abacus"}}, "unknown target"),
        ({"mode": "max-autotune"}, "no mode"),
    ],
)
def test_bad_options(settings, words):
    with pytest.raises(supple.SuppleError, match=words):
        torch.compile(lambda x: x + 1, backend="supple", **settings)(torch.ones(2))


def test_target_and_pipeline_are_used():
    seen = []

    def spy(module):
        seen.append([param.name for param in module["main"].params])
        return module

    pipeline = [spy, supple.pipeline.get_default_pipeline("llvm")]
    check_backend(lambda rows: rows * 2, (torch.randn(3),), target="llvm", pipeline=pipeline)
    assert seen == [["rows"]]


def test_an_error_at_run_time_leaves_the_next_call_working():
    candidate, x = compiled(lambda x, i: x[i] + 1), torch.randn(4)
    with pytest.raises(IndexError) as caught:
        candidate(x, torch.tensor([4]))
    assert isinstance(caught.value, supple.SuppleError)
    assert_matches(candidate(x, torch.tensor([3])), x[3:] + 1)
