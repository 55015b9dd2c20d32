"""`supple.grad` through tuples, branches, calls and kernels, and what it refuses."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import supple
from supple import te
from supple.script import R, parse

VECTOR = R.Tensor(("n",), "float64")
X, W = torch.tensor([0.5, -1.0, 2.0], dtype=torch.float64), torch.tensor([1.5, 0.25, -0.5], dtype=torch.float64)


def check(module, reference, *args, wrt=("x", "w"), **options):
    derived = supple.grad(module, "main", wrt)
    assert supple.structural_equal(parse(derived.script()), derived)
    assert supple.structural_equal(supple.load_json(supple.save_json(derived)), derived)
    executable = supple.compile(derived, **options)
    for given in args:
        gradients, value = torch.func.grad_and_value(reference, tuple(range(len(wrt))))(*given)
        assert_close(executable["main_grad"](*given), (value, gradients))
    return executable


PROGRAM = """
ROW = R.Tensor(("k",), "float64")

@I.ir_module
class Module:
    @R.function(private=True)
    def power(x: ROW, w: ROW, n: R.Tensor((), "int64")) -> ROW:
        if n == 0:
            return x
        return R.tanh(Module.power(x, w, n - 1)) * w

    @R.function
    def main(x: R.Tensor(("n",), "float64"), w: R.Tensor(("n",), "float64"), n: R.Tensor((), "int64")):
        def twice(y: R.Tensor(("n",), "float64")):
            return y * w, R.argmax(y)

        pair = (Module.power(x, w, n), x)
        if R.sum(x) > 0:
            y = twice(pair[0])[0]
        else:
            y = R.exp(pair[1])
        return R.sum(twice(y)[0])
"""


@pytest.mark.parametrize("mode", ["compiled", "bytecode"])
def test_branches_closures_and_recursion(mode):
    def reference(x, w, n):
        y = x
        for _ in range(n):
            y = y.tanh() * w
        return ((y * w if x.sum() > 0 else x.exp()) * w).sum()

    calls = [(X, W, torch.tensor(3)), (X[:1], W[:1], torch.tensor(0)), (-X, W, torch.tensor(2))]
    check(parse(PROGRAM), reference, *calls, exec_mode=mode)


def test_sizes_that_depend_on_data():
    module = supple.trace(lambda x, w: R.sum(R.square(R.take(x * w, R.nonzero(x > 0)))), VECTOR, VECTOR)
    check(module, lambda x, w: (x * w * (x > 0)).square().sum(), (X, W), (-X.abs(), W))


def test_a_kernel_that_a_person_wrote():
    module = parse("""
    @I.ir_module
    class Module:
        @T.prim_func
        def correlate(x: T.Buffer(("n",), "float64"), w: T.Buffer(2, "float64"), out: T.Buffer("n - 1", "float64")):
            n = T.int64()
            for i in range(n - 1):
                out[i] = 0.0
                for k in range(2):
                    out[i] += T.sin(x[i + k]) * w[k]

        @R.function
        def main(x: R.Tensor(("n",), "float64"), w: R.Tensor((2,), "float64")):
            n = T.int64()
            return R.max(R.call_tir(Module.correlate, (x, w), R.Tensor((n - 1,), "float64")))
    """)
    check(module, lambda x, w: (x[:-1].sin() * w[0] + x[1:].sin() * w[1]).max(), (X, W[:2]))


def test_element_rules_and_second_derivatives():
    def cubes(x, w):
        return te.compute((), lambda: te.sum(x.shape, lambda i: x[i] * x[i] * x[i] * w[i]))

    first = supple.grad(supple.trace(cubes, VECTOR, VECTOR), "main", "x")
    builder, params = supple.BlockBuilder(first), [supple.Var(name, VECTOR) for name in "xw"]
    with builder.function("norm", params):
        call = builder.add_func(first["main_grad"], "inner")(*params)
        builder.emit_func_output(R.sum(call[1][0]))
    _, (found,) = supple.compile(supple.grad(builder.get(), "norm", "x"))["norm_grad"](X, W)
    assert_close(found, 6 * X * W)


def test_other_results_unused_parameters_and_shared_gradients():
    module = supple.trace(lambda x, w, unused: (R.sum(x + w), x), VECTOR, VECTOR, VECTOR)
    (_, other), gradients = supple.compile(supple.grad(module, "main", ["w", "x", "unused"]))["main_grad"](X, W, W)
    gradients[0].add_(1)
    assert [x.tolist() for x in (other, *gradients)] == [X.tolist(), [2] * 3, [1] * 3, [0] * 3]


def test_a_model_with_its_weights_as_arguments():
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = torch.nn.GRU(4, 6, batch_first=True), torch.nn.Linear(6, 3)

        def forward(self, x, labels):
            return torch.nn.functional.cross_entropy(self.head(self.rnn(x)[0][:, -1]), labels)

    model, x, labels = Model(), torch.randn(2, 9, 4), torch.tensor([2, 0])
    weights = {name: x.detach() for name, x in model.named_parameters()}
    module = supple.grad(supple.from_torch(model, (x, labels), weights="arguments"), "main", list(weights))
    loss = model(x, labels)
    assert_close(
        supple.compile(module)["main_grad"](x, labels, **weights),
        (loss, torch.autograd.grad(loss, list(model.parameters()))),
    )


def test_the_gradients_of_products_are_products():
    types = R.Tensor(("n", 64), "float32"), R.Tensor((64, 96), "float32")
    module = supple.grad(supple.trace(lambda x, w: R.sum(R.square(x @ w)), *types), "main", ["x", "w"])
    kernels = (
        supple.compile(supple.Module({**module.functions, "main": module["main_grad"].with_attr("copy", 1)}))
        .explain()
        .kernels
    )
    assert sum("product" in x.rule and "matmul_grad" in x.operators for x in kernels) == 2


@pytest.mark.parametrize(
    ("function", "wrt", "message"),
    [
        (
            lambda x: R.sum(R.call_dps_packed("outside", (x,), x.type)),
            "x",
            "R.call_dps_packed of 'outside' has no gradient",
        ),
        (lambda x: R.sum(R.memory.view(x)), "x", "R.memory.view has no gradient"),
        (lambda x: x, "x", "must give one floating-point number"),
        (lambda x: R.argmax(x), "x", "must give one floating-point number"),
        (lambda x: R.sum(x), "y", "no parameter 'y'; it has x"),
    ],
)
def test_what_has_no_gradient_is_named(function, wrt, message):
    with pytest.raises(supple.SuppleError, match=message):
        supple.grad(supple.trace(function, VECTOR), "main", wrt)


def test_an_operator_without_a_gradient_may_lie_off_the_path():
    supple.register_func("test_gradient.double", lambda x, out: np.multiply(x, 2, out=np.asarray(out)))
    module = supple.trace(
        lambda x, w: R.sum(x * R.call_dps_packed("test_gradient.double", (w,), w.type)), VECTOR, VECTOR
    )
    check(module, lambda x, w: (x * 2 * w).sum(), (X, W), wrt=["x"])


def test_a_function_as_a_value_is_refused_with_its_line():
    module = parse("""
    @I.ir_module
    class Module:
        @R.function
        def main(x: R.Tensor((3,), "float32")):
            def scaled(y: R.Tensor((3,), "float32")):
                return x * y
            pair = (scaled, x)
            return R.sum(pair[0](x))
    """)
    with pytest.raises(supple.SuppleError, match=r"cannot pass through a call.*<script>:9"):
        supple.grad(module, "main", "x")
