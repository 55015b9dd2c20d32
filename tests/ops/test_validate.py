"""Mistakes in a call are errors where it is written, which name the operator and the cause."""

import re

import pytest

from supple import SuppleError, Var, ops
from supple.ir.expr import OPERATORS, Call
from supple.ir.types import TensorType
from tests.ops import test_elementwise, test_images, test_indexing, test_products, test_reductions, test_shapes
from tests.ops.table import module_of


def tensor(*shape, dtype="float32"):
    return Var("x", TensorType(shape, dtype))


X, INTEGERS, IMAGE = tensor(8, 64), tensor(8, 64, dtype="int32"), tensor(1, 4, 5, 5)

MISTAKES = [
    (lambda: X @ tensor(32, 10), ValueError, "matmul: inner sizes differ: [8, 64] @ [32, 10]"),
    (lambda: X + tensor(7, 1), ValueError, "add: shapes differ: [8, 64] and [7, 1]"),
    (lambda: X + INTEGERS, TypeError, "add: dtypes differ: float32 and int32"),
    (lambda: INTEGERS * 0.5, TypeError, "multiply: 0.5 is not a value of int32"),
    (lambda: ops.exp(INTEGERS), TypeError, "exp: takes floating-point operands, not int32"),
    (lambda: ops.bitwise_and(X, X), TypeError, "bitwise_and: takes integer or bool operands, not float32"),
    (lambda: ops.where(X, X, X), TypeError, "where: takes bool conditions, not float32"),
    (lambda: ops.astype(X, "complex64"), TypeError, "astype: unknown dtype 'complex64'"),
    (lambda: ops.reinterpret(X, "int8"), TypeError, "reinterpret: float32 and int8 differ in size"),
    (lambda: ops.sum(X, 2), ValueError, "sum: axis 2 is out of range for rank 2"),
    (lambda: ops.sum(X, (1, -1)), ValueError, "sum: an axis is repeated: [1, -1]"),
    (lambda: ops.sum(X, "rows"), TypeError, "sum: an axis must be a constant integer, not 'rows'"),
    (lambda: ops.max(tensor(0, 3), 0), ValueError, "max: there is no extreme of zero elements"),
    (lambda: ops.reshape(X, (5, -1)), ValueError, "reshape: [8, 64] cannot take the shape [5, -1]"),
    (lambda: ops.reshape(X, (-1, -1)), ValueError, "ambiguous"),
    (lambda: ops.reshape(X, (2.0, 256)), TypeError, "reshape: a size must be an integer, not 2.0"),
    (lambda: ops.permute_dims(X, (0,)), ValueError, "permute_dims: [0] is no permutation"),
    (lambda: ops.broadcast_to(X, (64,)), ValueError, "broadcast_to: the operand [8, 64] does not broadcast to [64]"),
    (lambda: ops.concat([]), ValueError, "concat: takes at least one tensor"),
    (lambda: ops.concat([X, tensor(8, 3)]), ValueError, "concat: shapes differ outside axis 0: [8, 64], [8, 3]"),
    (lambda: ops.strided_slice(X, [0], [0], [4], [0]), ValueError, "strided_slice: a stride cannot be 0"),
    (lambda: ops.nn.pad(X, (1, 1, 0, 0), "mirror"), ValueError, "nn.pad: pad_mode must be one of 'constant'"),
    (lambda: ops.arange(0, 5, 0), ValueError, "arange: step cannot be 0"),
    (lambda: ops.arange(0, 5, 1, "bool"), TypeError, "arange: takes numeric"),
    (lambda: ops.zeros((2, -1)), ValueError, "zeros: a size is negative: [2, -1]"),
    (lambda: ops.take(X, X), TypeError, "take: takes integer indices, not float32"),
    (lambda: ops.take(X, 8, 0), IndexError, "take: index 8 is out of range for axis 0 of [8, 64]"),
    (lambda: ops.gather_elements(tensor(4, 64), INTEGERS, 1), ValueError, "do not fit inside data [4, 64]"),
    (lambda: ops.einsum([X, X], "ij,jk"), ValueError, "einsum: axis 'j' has the sizes 64 and 8"),
    (lambda: ops.einsum([X], "ijk"), ValueError, "einsum: 'ijk' does not label the axes of [8, 64]"),
    (lambda: ops.nn.softmax(INTEGERS), TypeError, "nn.softmax: takes floating-point operands, not int32"),
    (lambda: ops.nn.layer_norm(X, tensor(8), None, -1), ValueError, "gamma must have the shape [64], not [8]"),
    (lambda: ops.nn.group_norm(IMAGE, None, None, 3, 1, (2, 3)), ValueError, "4 channels do not divide into 3 groups"),
    (lambda: ops.nn.conv2d(X, IMAGE), ValueError, "nn.conv2d: data must have 4 axes, but its shape is [8, 64]"),
    (lambda: ops.nn.conv2d(IMAGE, tensor(2, 3, 1, 1)), ValueError, "nn.conv2d: the channels do not fit 1 group"),
    (lambda: ops.nn.conv2d(IMAGE, IMAGE, groups=0), ValueError, "the channels do not fit 0 groups"),
    (lambda: ops.nn.conv2d(IMAGE, IMAGE, data_layout="NCHW4c"), ValueError, "do not name the same axes"),
    (lambda: ops.nn.max_pool2d(IMAGE, 6), ValueError, "nn.max_pool2d: a window of 6 does not fit an axis of 5"),
    (lambda: ops.nn.avg_pool2d(IMAGE, 2, 0), ValueError, "nn.avg_pool2d: strides must be at least 1, not 0"),
    (lambda: ops.nn.avg_pool2d(IMAGE, 2, divisor_override=0), ValueError, "divisor_override cannot be 0"),
    (lambda: ops.image.resize2d(IMAGE, (2, 2, 2)), ValueError, "image.resize2d: size needs 2 values"),
]


@pytest.mark.parametrize(("call", "kind", "message"), MISTAKES, ids=[message for _, _, message in MISTAKES])
def test_a_mistake_is_named(call, kind, message):
    with pytest.raises(kind, match=re.escape(message)) as raised:
        call()
    assert isinstance(raised.value, SuppleError)


def test_every_operator_has_a_row():
    tables = (test_elementwise, test_images, test_indexing, test_products, test_reductions, test_shapes)
    rows = [param.values[0] for table in tables for param in table.ROWS]
    values = [b.value for row in rows for b in module_of(row.build, row.inputs)["main"].body.bindings]
    # These are tested with the pass, the schedule or the front end that they serve.
    elsewhere = (
        "attention_gradients",
        "log_probabilities",
        "resampling",
        "rounding",
        "sampling",
        "scan",
        "sizes",
        "sorting",
        "suppression",
        "trees",
    )
    tested_elsewhere = {f"supple.ops.{name}" for name in elsewhere}
    defined = {name for name, op in OPERATORS.items() if op.define and op.define.__module__ not in tested_elsewhere}
    assert defined - {value.op.name for value in values if isinstance(value, Call)} == set()
