"""Evaluates shape arithmetic while a model is imported.

ONNX computes sizes with the operators that it has for data. A small tensor is *known* if it is a constant, or a call of
`from_sizes`, which holds symbolic integers. A call on known tensors is evaluated from the operator's own definition:
by the stage evaluator if all are constants, and otherwise element by element over symbolic integers. So no operator
needs a rule of its own here. Whatever cannot be decided now is left to run.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce

import numpy as np

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.errors import SuppleValueError
from supple.ir.expr import Call, Constant, Expr, Tuple
from supple.ir.types import TensorType, TupleType
from supple.kernel import expr as scalars
from supple.kernel.evaluate import evaluate_kernel
from supple.kernel.stmt import Allocate, Stage
from supple.kernel.tensor import Tensor, build_kernel
from supple.nodes import post_order
from supple.ops.define import definition_arguments
from supple.ops.sizes import from_sizes

_MOST_ELEMENTS = 256
_LONGEST_SIZE = 400  # characters, which keeps repeated arithmetic from growing without bound
_SIZE_DTYPES = ("int64", "int32", "bool")


class _Undecided(Exception):
    """A value that depends on more than what is known now."""


def _is_small(type_: object) -> bool:
    if not isinstance(type_, TensorType) or type_.shape is None:
        return False
    return all(isinstance(size, int) for size in type_.shape) and arith.prove_le(
        arith.product(type_.shape), _MOST_ELEMENTS
    )


def is_symbolic(x: Expr) -> bool:
    return isinstance(x, Call) and x.op is from_sizes


def known_integers(x: Expr) -> tuple[Dim, ...] | None:
    """The elements of an integer or bool tensor in row-major order, if they are known."""
    if isinstance(x, Constant) and not dtypes.is_float(x.data.dtype.name):
        return tuple(map(int, x.data.flat))
    if isinstance(x, Call) and x.op is from_sizes:
        return tuple(x.attrs["values"])
    return () if isinstance(x.type, TensorType) and 0 in (x.type.shape or ()) else None


def holding(values: Sequence[Dim], shape: Sequence[Dim], dtype: str = "int64") -> Expr:
    """The known tensor with these elements."""
    if all(isinstance(value, int) for value in values):
        return Constant.snapshot(np.array(values, object).reshape([arith.evaluate(size, {}) for size in shape]), dtype)
    return from_sizes.make({"values": values, "shape": shape, "dtype": dtype})


def _decided(holds: bool, fails: bool) -> int:
    if not holds and not fails:
        raise _Undecided
    return int(holds)


def _division(rule: Callable[[Dim, Dim], Dim], truncates: bool) -> Callable[[Dim, Dim], Dim]:
    def divide(a: Dim, b: Dim) -> Dim:
        _decided(arith.prove_lt(0, b) and (not truncates or arith.prove_le(0, a)), False)
        return rule(a, b)

    return divide


_NUMBER_RULES: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": lambda a: arith.maximum(a, -a),
    "min": arith.minimum,
    "max": arith.maximum,
    "floordiv": _division(operator.floordiv, False),
    "floormod": _division(operator.mod, False),
    "truncdiv": _division(operator.floordiv, True),
    "truncmod": _division(operator.mod, True),
}
_BOOL_RULES: dict[str, Callable[..., Dim]] = {
    "eq": lambda a, b: _decided(arith.prove_eq(a, b), arith.prove_ne(a, b)),
    "ne": lambda a, b: _decided(arith.prove_ne(a, b), arith.prove_eq(a, b)),
    "lt": lambda a, b: _decided(arith.prove_lt(a, b), arith.prove_le(b, a)),
    "le": lambda a, b: _decided(arith.prove_le(a, b), arith.prove_lt(b, a)),
    "not": lambda a: 1 - a,
    **dict.fromkeys(("and", "min"), operator.and_),
    **dict.fromkeys(("or", "max"), operator.or_),
}
_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


class _Elements:
    """Reads single elements of a definition's tensors. A bool is always decided, as 0 or 1."""

    def __init__(self, inputs: Mapping[Tensor, Sequence[Dim]]) -> None:
        self._inputs = inputs

    def at(self, tensor: Tensor, index: Sequence[Dim]) -> Dim:
        if tensor in self._inputs:
            offset = arith.ravel(index, tensor.shape)
            if not isinstance(offset, int):
                raise _Undecided
            return self._inputs[tensor][offset]
        axes, own, value = tensor.definition
        return self._value(value, {axis: index[own.index(axis)] for axis in axes})

    def _value(self, node: scalars.Expr, at: Mapping[Symbol, Dim]) -> Dim:
        _decided(node.dtype in _SIZE_DTYPES, False)
        result = self._unchecked(node, at)
        # Symbolic integers do not wrap around. A size is taken to fit an int32, but a constant beside it has to.
        low, high = dtypes.limits(node.dtype)
        fits = all(low <= coefficient <= high for _, coefficient in arith.terms(result))
        _decided(fits and len(repr(result)) <= _LONGEST_SIZE, False)
        return result

    def _unchecked(self, node: scalars.Expr, at: Mapping[Symbol, Dim]) -> Dim:
        rules = _BOOL_RULES if node.dtype == "bool" else _NUMBER_RULES
        match node:
            case scalars.Index(value):
                return arith.substitute(value, at)
            case scalars.Const(value):
                return int(value)
            case scalars.Load(Tensor() as tensor, indices):
                return self.at(tensor, [self._value(index, at) for index in indices])
            case scalars.Cast(source, dtype):
                return _BOOL_RULES["ne"](self._value(source, at), 0) if dtype == "bool" else self._value(source, at)
            case scalars.Checked(result, condition) if self._value(condition, at) == 1:
                return self._value(result, at)
            case scalars.Apply("select" | "if_then_else", (condition, then, otherwise)):
                return self._value(then if self._value(condition, at) == 1 else otherwise, at)
            case scalars.Apply(op, args) if op in rules:
                return rules[op](*(self._value(arg, at) for arg in args))
            case scalars.Reduce(op, axes, (term,)) if _REDUCTIONS.get(op) in rules:
                points = [dict(zip(axes, point, strict=True)) for point in _points([axis.extent for axis in axes])]
                _decided(bool(points), False)
                return reduce(rules[_REDUCTIONS[op]], (self._value(term, {**at, **point}) for point in points))
        raise _Undecided


def _points(shape: Sequence[Dim]) -> list[tuple[int, ...]]:
    sizes = [size for size in shape if isinstance(size, int)]
    _decided(len(sizes) == len(shape) and math.prod(sizes) <= _MOST_ELEMENTS, False)
    return list(itertools.product(*map(range, sizes)))


def _evaluated(call: Call) -> list[Expr]:
    inputs: dict[Tensor, Expr] = {}

    def placeholder(x: Expr, type_: TensorType) -> Tensor:
        assert type_.shape is not None and type_.dtype is not None
        inputs[tensor := Tensor(type_.shape, type_.dtype)] = x
        return tensor

    assert call.op.define is not None
    result = call.op.define(**definition_arguments(call.op.signature, call.op.operands, call.arguments, placeholder))
    outputs = [result] if isinstance(result, Tensor) else list(result)
    tensors = list(post_order(outputs, lambda tensor: tensor.sources))
    _decided(not any(x.requirements or isinstance(x.rule, tuple) for x in tensors), False)
    arrays = [x.data for x in inputs.values() if isinstance(x, Constant)]
    if len(arrays) == len(inputs):
        kernel = build_kernel(list(inputs), outputs)[0]
        if kernel.params == kernel.buffers and all(isinstance(stmt, Stage | Allocate) for stmt in kernel.body):
            return list(map(Constant, evaluate_kernel(kernel, arrays)))
    _decided(all(x.dtype in _SIZE_DTYPES for x in (*inputs, *outputs)), False)
    elements = _Elements({tensor: known_integers(x) or () for tensor, x in inputs.items()})
    return [holding([elements.at(x, index) for index in _points(x.shape)], x.shape, x.dtype) for x in outputs]


def is_known(x: Expr) -> bool:
    if isinstance(x, Tuple):
        return all(map(is_known, x.fields))
    if isinstance(x.type, TensorType | TupleType):
        return (isinstance(x, Constant) or is_symbolic(x)) and _is_small(x.type)
    return True


def folded(call: Call) -> Expr:
    """The known result of a call, or else the call."""
    is_tuple = isinstance(call.type, TupleType)
    results = call.type.fields if isinstance(call.type, TupleType) else (call.type,)
    if call.op.define is None or not all(map(is_known, call.args)) or not all(map(_is_small, results)):
        return call
    try:
        values = _evaluated(call)
    except (_Undecided, SuppleValueError):  # a check that fails is left to fail if it is ever run
        return call
    return Tuple(tuple(values)) if is_tuple else values[0]
