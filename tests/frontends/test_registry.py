"""Users' rules for operators of PyTorch and ONNX."""

import numpy as np
import onnx.parser
import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close

import supple
from supple import te
from supple.frontends import registry
from supple.script import R


@pytest.fixture(autouse=True)
def _own_rules(monkeypatch):
    monkeypatch.setattr(registry, "_RULES", {})


@torch.library.custom_op("supple_tests::shifted", mutates_args=())
def shifted(x: torch.Tensor, by: float, *, twice: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    return x.flip(-1) + by * (1 + twice), x.sum()


@shifted.register_fake
def _(x, by, *, twice=False):
    return torch.empty_like(x), x.new_empty(())


def by_operators(x, by, twice=False):
    return R.flip(x, -1) + by * (1 + twice), R.sum(x)


def by_elements(x, by, twice=False):
    return te.compute(x.shape, lambda i, j: x[i, x.shape[1] - 1 - j] + by * (1 + twice)), R.sum(x)


def model(x):
    return shifted(x.exp(), 0.5, twice=True)[0].tanh()


@pytest.mark.parametrize(
    ("operator", "rule"),
    [
        (shifted, by_operators),
        (torch.ops.supple_tests.shifted, by_elements),
        (torch.ops.supple_tests.shifted.default, by_operators),
        ("supple_tests::shifted", by_elements),
    ],
)
def test_a_registered_operator_fuses_with_its_neighbours(operator, rule):
    supple.register_op(operator, rule)
    executable = supple.compile(model, (torch.ones(3, 5),), dynamic_shapes=[{1: torch.export.Dim("n")}])
    assert_close(executable(x := torch.randn(3, 9)), model(x))
    (kernel,) = executable.explain().kernels
    assert {"exp", "tanh", "shifted" if rule is by_elements else "flip"} <= set(kernel.operators)


def test_through_torch_compile_and_in_captured_graphs():
    supple.register_op(shifted, by_elements)
    compiled = torch.compile(model, backend="supple", options={"fallback": False})
    assert_close(compiled(x := torch.randn(3, 5)), model(x))

    def twice(x):
        y = model(x)
        torch._dynamo.graph_break()
        return model(y)

    assert_close(supple.compile(supple.capture_subgraphs(twice, x))["subgraph_1"](x), model(x))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda x, by, twice: x, "where its rule gives 1"),
        (lambda x, by, twice: (R.flatten(x), x), r"a result of shape \[3, 5\]"),
        (lambda x, by, twice: None, "returns nothing"),
    ],
)
def test_a_rule_that_disagrees_with_pytorch_is_refused(rule, message):
    supple.register_op(shifted, rule)
    with pytest.raises(supple.SuppleError, match=message):
        supple.compile(model, (torch.ones(3, 5),))


@pytest.mark.parametrize("name", ["example.Scale", "example::Scale", "Scale"])
def test_an_onnx_operator(name):
    graph = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18, "example" : 1]>
        main (float[n] x) => (float[n] y) { a = Relu(x)  b = example.Scale<by = 3.0>(a)  y = Neg(b) }
    """)
    with pytest.raises(supple.SuppleError, match=r"example\.Scale"):
        supple.compile(graph)
    supple.register_op(name, lambda x, by: te.compute(x.shape, lambda i: x[i] * by))
    executable = supple.compile(graph)
    assert_allclose(executable(np.array([1, -1], "float32")), [-3, 0])
    assert executable.stats.kernels == 1


@pytest.mark.parametrize("arguments", [(torch.sin, by_operators), ("a::b", None)])
def test_bad_registrations(arguments):
    with pytest.raises(TypeError, match=r"register_op takes|must be a function"):
        supple.register_op(*arguments)
