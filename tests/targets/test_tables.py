import numpy as np
import pytest

import supple
from supple import ops
from supple.arith import Symbol
from supple.formats.int8 import Int8
from supple.ir.expr import Constant
from supple.ir.types import TensorType
from supple.ir.walk import leaves
from supple.passes.quantize import quantize_weights


@pytest.mark.parametrize("quantize", [False, True])
def test_a_tied_table_is_held_once(quantize):
    table = np.random.default_rng(0).integers(-127, 128, (203, 800)).astype(np.float32)
    table[:, ::32] = 127  # so that int8 holds it exactly
    builder, tokens, weight = (
        supple.BlockBuilder(),
        supple.Var("x", TensorType((Symbol("n"),), "int64")),
        Constant(table),
    )
    with builder.function("main", [tokens]):
        rows = ops.nn.embedding(weight, tokens)
        builder.emit_func_output((rows, ops.linear(rows, weight)))
    module = supple.pipeline.get_default_pipeline()(
        quantize_weights(builder.get(), Int8()) if quantize else builder.get()
    )
    assert len({x for x in leaves(module["main"]) if isinstance(x, Constant)}) == 1 + quantize
    executable = supple.compile(module, pipeline=[])
    rows, products = executable(np.arange(203))
    np.testing.assert_array_equal(rows, table)
    np.testing.assert_array_equal(products, table @ table.T)
    with pytest.raises(IndexError):
        executable(np.array([203]))
