"""`supple.compile` and `supple.from_torch` on PyTorch models."""

import collections
import dataclasses
import inspect
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import supple
from supple.ir.expr import Constant
from supple.ir.walk import leaves
from tests.frontends.torch.harness import assert_matches, check_export, operators_of

Pair = collections.namedtuple("Pair", ["low", "high"])


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    loss: torch.Tensor | None = None


torch.export.register_dataclass(Scores)


def mlp():
    return nn.Sequential(nn.Linear(5, 7), nn.GELU(), nn.Linear(7, 3)).eval()


def test_module_function_and_exported_program_agree():
    model, x = mlp(), torch.randn(4, 5)
    stored = io.BytesIO()
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=({0: Dim("batch")},)), stored)
    check_export(model, (x,))
    check_export(lambda x: model(x) * 2, (x,))
    other = torch.randn(1, 5)
    assert_matches(supple.compile(torch.export.load(stored))(other), model(other))


def test_numpy_in_numpy_out():
    model, x = mlp(), np.ones((2, 5), "float32")
    result = supple.compile(model, (x,))(x)
    assert isinstance(result, np.ndarray)
    assert_matches(torch.tensor(result), model(torch.tensor(x)))


def test_weights_are_a_snapshot():
    model, x = mlp(), torch.randn(4, 5)
    expected, module = model(x), supple.from_torch(model, (x,))
    with torch.no_grad():
        model[0].weight.zero_()
    assert_matches(supple.compile(module)(x), expected)


def test_tied_weights_are_held_once():
    model = nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 11, bias=False))
    model[1].weight = model[0].weight
    main = supple.from_torch(model, (torch.tensor([1, 2]),))["main"]
    assert len({leaf for leaf in leaves(main) if isinstance(leaf, Constant)}) == 1


def test_heavy_operators_stay_whole_in_one_dataflow_block_with_the_users_lines():
    def attend(x, w):
        x.sin()
        return F.layer_norm(F.scaled_dot_product_attention(x, x, x), (4,)).softmax(-1) @ w

    module = supple.from_torch(attend, (torch.randn(1, 2, 3, 4), torch.randn(4, 5)))
    assert operators_of(module) == ["nn.scaled_dot_product_attention", "nn.layer_norm", "nn.softmax", "matmul"]
    assert [param.name for param in module["main"].params] == ["x", "w"]
    for binding in module["main"].body.bindings:
        assert binding.dataflow
        assert (binding.location.file, binding.location.line) == (__file__, attend.__code__.co_firstlineno + 2)


def test_is_called_as_the_model_is():
    def function(x, unused=None, pair=None, *rest, scale=1, named, **more):
        return (x + pair[0] * pair[1]["y"] - named) * scale + more["z"]

    x, a, y, named, z = torch.randn(5, 3)
    executable = supple.compile(function, (x,), {"z": z, "named": named, "pair": [a, {"y": y}], "scale": 2})
    expected = function(y, None, [x, {"y": z}], scale=2, named=a, z=named)
    assert_matches(executable(y, None, [x, {"y": z}], scale=2, named=a, z=named), expected)
    assert_matches(executable(pair=[x, {"y": z}], x=y, scale=2, named=a, z=named), expected)
    with pytest.raises(supple.SuppleError, match="scale was fixed to 2"):
        executable(y, pair=[x, {"y": z}], scale=3, named=a, z=named)
    with pytest.raises(supple.SuppleError, match="scale is missing"):
        executable(y, pair=[x, {"y": z}], named=a, z=named)
    with pytest.raises(supple.SuppleError, match="unused was fixed to None"):
        executable(y, x, [x, {"y": z}], scale=2, named=a, z=named)


def test_results_keep_their_structure():
    def function(x):
        return {"pair": Pair(x - 1, [x + 1, None]), 7: Scores(x * 2), "max": x.max(0), "plain": (x.shape[0], 1.5, "a")}

    check_export(function, (torch.randn(3, 2),), (torch.randn(5, 2),), dynamic_shapes=({0: Dim("rows")},))


def test_one_tensor_given_twice_is_two_parameters():
    x = torch.randn(3)
    check_export(lambda a, b: a - 2 * b, (x, x), (x, torch.randn(3)))


def test_results_own_their_memory():
    weight = torch.ones(2, 3)

    def function(x):
        y = x + 1
        return x.clone(), x.flatten().clone(), y, y.clone(), y.view(-1).clone(), x + 1, weight.clone()

    x = torch.randn(2, 3)
    executable = check_export(function, (x,))
    results = executable(x)
    assert len({result.data_ptr() for result in (x, *results)}) == 1 + len(results)
    results[-1].zero_()
    assert_matches(executable(x)[-1], weight)


def test_a_dynamic_size_may_be_zero_or_one():
    model = mlp()
    calls = [(torch.randn(rows, columns, 5),) for rows, columns in ((3, 4), (1, 1), (0, 2), (2, 0), (5, 1))]
    shapes = ({0: Dim("rows"), 1: Dim.DYNAMIC},)
    check_export(lambda x: model(x).transpose(0, 1).flatten(0, 1), *calls, dynamic_shapes=shapes)


def test_ranges_have_the_users_names_and_are_checked():
    shapes = ({0: Dim("rows", min=2, max=6)},)
    main = supple.from_torch(torch.relu, (torch.randn(3),), dynamic_shapes=(shapes,))["main"]
    assert (main.attrs["tir_var_lower_bound"], main.attrs["tir_var_upper_bound"]) == ({"rows": 2}, {"rows": 6})
    executable = check_export(lambda x: x * 2, (torch.randn(3),), (torch.randn(6),), dynamic_shapes=shapes)
    for size in (1, 7):
        with pytest.raises(ValueError, match="rows") as caught:
            executable(torch.randn(size))
        assert isinstance(caught.value, supple.SuppleError)


def test_ranges_survive_a_second_trace():
    def function(x):
        y = x + 1
        y[0].zero_()
        return y

    shapes = ({0: Dim("rows", max=6)},)
    executable = check_export(function, (torch.randn(3, 2),), (torch.randn(1, 2),), dynamic_shapes=shapes)
    with pytest.raises(supple.SuppleError, match="rows"):
        executable(torch.randn(7, 2))


def test_derived_sizes():
    half = Dim("half")
    calls = [(torch.randn(2 * n), torch.randn(n + 1)) for n in (3, 5)]
    shapes = ({0: 2 * half}, {0: half + 1})
    executable = check_export(lambda x, y: x.view(-1, 2).sum(1) + y[1:], *calls, dynamic_shapes=shapes)
    for sizes in ((7, 4), (6, 5)):
        with pytest.raises(supple.SuppleError):
            executable(*map(torch.randn, sizes))


def test_a_branch_on_a_size_is_checked():
    def function(x):
        return x + 1 if x.shape[0] % 3 == 0 else x - 1

    executable = check_export(function, (torch.randn(7),), (torch.randn(8),), dynamic_shapes=({0: Dim.AUTO},))
    with pytest.raises(supple.SuppleError, match="holds only where"):
        executable(torch.randn(9))


def test_a_dynamic_integer():
    calls = [(torch.randn(9), 3), (torch.randn(9), 5)]
    check_export(lambda x, n: x * n + torch.arange(n).sum(), *calls, dynamic_shapes=(None, Dim.DYNAMIC))


def test_unseen_writes_need_no_second_trace(monkeypatch):
    monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")

    def function(x, w):
        y = F.linear(x, w)
        y += x
        return y.relu_().view(-1).mul_(torch.tensor(2.0))

    check_export(function, (torch.randn(2, 3), torch.randn(3, 3)))


def test_writes_through_views_of_intermediates():
    def function(x):
        y = x + 1
        row, before = y[0], y * 2
        y[:, 1:] *= 3
        row.add_(5)
        same = before.type_as(x)
        before.neg_()
        return y, row + 0, before, same + 0

    check_export(function, (torch.randn(3, 4),))


@pytest.mark.filterwarnings("ignore:torch.compile is ignored")
def test_models_compile_in_several_threads():
    def through_export(model, x):
        return supple.compile(model, (x,), dynamic_shapes=({0: Dim("rows")},))(x)

    def through_dynamo(model, x):
        result = torch.compile(lambda x: model(x), backend="supple")(x)
        result.sum().backward()
        return result.detach()

    def through_capture(model, x):
        return supple.compile(supple.capture_subgraphs(lambda x: model(x), x))["subgraph_0"](x)

    def work(job):
        entry, width = job
        model, x = nn.Sequential(nn.Linear(width, 4), nn.LogSigmoid()), torch.randn(3, width)
        assert_matches(entry(model, x), model(x).detach())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, zip([through_export, through_dynamo, through_capture] * 3, range(2, 11), strict=True)))


def test_autocast_and_gradient_regions():
    def function(x, w):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            y = x @ w
            with torch.autocast("cpu", enabled=False):
                z = x @ w
        return y, z

    check_export(function, (torch.randn(2, 3), torch.randn(3, 3)))
    with torch.autocast("cpu", torch.bfloat16):
        check_export(mlp(), (torch.randn(2, 5),))


def test_one_error_lists_every_unsupported_operator_and_its_line():
    def function(x):
        y = torch.linalg.eigvalsh(x)
        with torch.no_grad():
            return y + torch.linalg.cholesky(x) + torch.fft.rfft(x).real.sum()

    with pytest.raises(supple.SuppleError) as caught:
        supple.compile(function, (torch.eye(3),))
    first, lines = inspect.getsourcelines(function)[1], str(caught.value).splitlines()
    for name, offset in (("eigvalsh", 1), ("cholesky", 3), ("rfft", 3)):
        assert any(name in line and f"{__file__}:{first + offset}, in " in line for line in lines)


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ((mlp(),), TypeError, "needs example arguments"),
        ((mlp(), (torch.ones(5), 1)), TypeError, "do not fit the model"),
        ((mlp(), (torch.ones(4),)), ValueError, "cannot trace"),
        ((lambda x: x if x.sum() > 0 else -x, (torch.ones(4),)), ValueError, "data-dependent"),
        ((lambda x: torch.histogramdd(x, [2, 2]), (torch.ones(4, 2),)), NotImplementedError, "histogramdd"),
        ((lambda x: x + 1, (torch.ones(4, dtype=torch.complex64),)), NotImplementedError, "x: .* complex64"),
    ],
)
def test_bad_sources(arguments, kind, words):
    with pytest.raises(kind, match=words) as caught:
        supple.compile(*arguments)
    assert isinstance(caught.value, supple.SuppleError)


def test_a_model_that_torch_compile_has_wrapped():
    model, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
    wrapped = torch.compile(model, backend="supple")
    executable = supple.compile(wrapped, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.testing.assert_close(executable(x[:3]), model(x[:3]))


class _Makers(dict):
    def __iter__(self):
        return super().__iter__()

    def __getitem__(self, name):
        return super().__getitem__(name)()


def test_a_table_that_makes_its_values_is_left_as_it_was():
    makers = _Makers(relu=torch.nn.ReLU)
    exe = supple.compile(lambda x: makers["relu"](x), (torch.zeros(2),))
    assert exe(torch.tensor([-1.0, 2.0])).tolist() == [0, 2] and list(makers.values()) == [torch.nn.ReLU]
