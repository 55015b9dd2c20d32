"""Lowers a call of a C function. Each tensor is passed as the address of a `DLTensor`, which the program builds."""

from __future__ import annotations

from supple import dtypes
from supple.errors import SuppleTypeError
from supple.ir.expr import Call, Expr, StringValue
from supple.ir.types import PrimType, TensorType
from supple.lowering import records
from supple.lowering.builtins import Scope, nothing
from supple.lowering.matching import Expected, match
from supple.lowering.messages import Shown
from supple.native.abi import WORD, DeviceType, ErrorKind, Scalar, Tensor
from supple.native.dlpack import DATA_TYPES
from supple.ops.define import fields_of
from supple.runtime.program import NativeCall, Operand


def lower_native_call(scope: Scope, call: Call) -> Operand:
    name, args = call.args
    assert isinstance(name, StringValue)
    emitter, values = scope.emitter, fields_of(args)
    words = tuple(_word(scope, f"{name.value}: argument {at}", value) for at, value in enumerate(values))
    floats = tuple(isinstance(x.type, PrimType) and dtypes.is_float(x.type.dtype) for x in values)
    status = emitter.in_order(lambda result: NativeCall(result, name.value, words, floats))
    emitter.check(
        emitter.binary("eq", status, 0),
        ErrorKind.VALUE,
        lambda: [f"the C function {name.value} failed: it returned ", Shown("int", status)],
    )
    return nothing(scope)


def _word(scope: Scope, subject: str, value: Expr) -> Operand:
    emitter, type_ = scope.emitter, value.type
    (record,) = match(scope.sizes, [Expected(subject, scope.atom(value), type_)], DeviceType.CPU, eager=True)
    if isinstance(type_, PrimType):
        return emitter.word(record, Scalar.VALUE)
    if not isinstance(type_, TensorType) or type_.dtype is None or type_.ndim is None:
        raise SuppleTypeError(f"{subject} must be a number, or a tensor of known dtype and rank, not {type_}")
    strides: list[Operand] = [1]
    for size in reversed(records.read_shape(emitter, record).sizes[1:]):
        strides.insert(0, emitter.binary("mul", strides[0], size))
    # Its words: the data, the device, the rank with the dtype, the shape, the strides and the byte offset.
    shape, data = emitter.binary("add", record, WORD * Tensor.SIZES), emitter.word(record, Tensor.DATA)
    return emitter.record(
        data, DeviceType.CPU, type_.ndim | DATA_TYPES[type_.dtype] << 32, shape, emitter.record(*strides), 0
    )
