"""What a user's pattern can see and do, and what constant folding leaves."""

import numpy as np
import pytest

import supple
from supple import pipeline, te
from supple.ir.expr import Call, Constant
from supple.ir.walk import all_bindings
from supple.script import I, R, T
from tests.targets.cpu.support import module_of, random

X = random(3, 8)


def operators(module):
    return [x.value.op.name for x in all_bindings(module["main"].body) if isinstance(x.value, Call)]


def test_a_pattern_sees_constants_and_sole_readers_and_brings_its_own_kernel():
    def squares(call):
        inner = call.producer(0, only_reader=True) if call.op is R.multiply else None
        if inner and inner.op is R.exp and (factor := call.constant(1)) is not None:
            return call.emit_te(lambda x: te.compute(x.shape, lambda *i: T.exp(x[i]) * float(factor)), inner.args[0])
        return None

    def body(x):
        shared = R.exp(x)
        return R.exp(x) * R.const(2.0), R.exp(-x) * R.const(2.0), shared * R.const(2.0), shared

    rewritten = pipeline.rewrite_calls(module_of(body, X), squares)
    assert operators(rewritten).count("call_tir") == 2 and len(rewritten.kernels) == 1
    results = supple.compile(module_of(body, X), pipeline=pipeline.get_default_pipeline(patterns=[squares]))(X)
    np.testing.assert_allclose(results, [2 * np.exp(X), 2 * np.exp(-X), 2 * np.exp(X), np.exp(X)], rtol=1e-6)


@I.ir_module
class Writing:
    @T.prim_func(private=True)
    def bump(x: T.Buffer((3, 8), "float32")):
        for i, j in T.grid(3, 8):
            x[i, j] = x[i, j] + 1.0

    @R.function(pure=False)
    def main(x: R.Tensor((3, 8), "float32")):
        steady = R.exp(R.const(X))
        written = R.exp(R.const(X))
        view = R.memory.view(written, (3, 8))
        negated = R.negative(x)
        Writing.bump(view)
        Writing.bump(x)
        return R.negative(negated), R.add(steady, written)


def test_a_pattern_does_not_look_back_past_a_write():
    def cancel(call):
        inner = call.op is R.negative and call.source(call.args[0], R.negative)
        return R.copy(inner.args[0]) if inner else None

    assert "negative" not in operators(pipeline.rewrite_calls(module_of(lambda x: R.negative(-x), X), cancel))
    np.testing.assert_array_equal(supple.compile(pipeline.rewrite_calls(Writing, cancel))(X.copy())[0], X)


def test_constants_fold_unless_that_very_value_may_be_written():
    folded = pipeline.fold_constants(Writing)
    assert operators(folded).count("exp") == 1
    executable = supple.compile(Writing)
    for _ in range(2):
        np.testing.assert_allclose(executable(X.copy())[1], 2 * np.exp(X) + 1, rtol=1e-6)


def test_a_pass_goes_before_a_named_one():
    seen = []

    def note(module):
        seen.append(operators(module))
        return module

    module = module_of(lambda x: x + Constant(X), X)
    pipeline.get_default_pipeline(before={"legalize_ops": note, "fold_constants": note})(module)
    assert seen == [["add"], ["call_tir"]]
    with pytest.raises(supple.SuppleError, match=r"no public pass is called 'fuse'; the passes are .*fuse_ops"):
        pipeline.get_default_pipeline(before={"fuse": note})
