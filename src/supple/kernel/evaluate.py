"""Runs stages of constant shape with NumPy, at compile time. Constant folding and weight packing use it.

Each axis of a stage or of a reduction gets one array axis, and values broadcast over the axes that they ignore. A load
whose offset is linear in the axes is a strided view, so an index map costs nothing until its result is copied.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from supple import arith, dtypes
from supple.arith import Symbol
from supple.errors import SuppleValueError
from supple.kernel.expr import Apply, Cast, Checked, Const, Expr, Index, Load, Reduce, Storage
from supple.kernel.predicate import predicate
from supple.kernel.stmt import Kernel, Stage
from supple.kernel.walk import reductions, split_offset
from supple.nodes import post_order

Array = NDArray[Any]


def _in_float64(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return np.vectorize(function, otypes=[np.float64])


def _truncdiv(a: Array, b: Array) -> Any:
    return np.trunc(a / b) if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "pow": np.power},
    **{"floordiv": np.floor_divide, "floormod": np.mod, "truncdiv": _truncdiv, "truncmod": np.fmod},
    **{"min": np.minimum, "max": np.maximum, "round": np.rint, "select": np.where},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"shift_left": np.left_shift, "shift_right": np.right_shift},
    **{"erf": _in_float64(math.erf), "erfc": _in_float64(math.erfc)},
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
}


def evaluate(value: Expr, axes: Sequence[Symbol], memory: Mapping[Storage, Array]) -> Array:
    """`value` at every point of `axes`. The result may be a view of `memory`. A failed check is a SuppleValueError."""
    value = predicate(value)
    space = list(dict.fromkeys([*axes, *(axis for node in reductions(value) for axis in node.axes)]))
    extents = [arith.evaluate(axis.extent, {}) for axis in space]
    grid = dict(zip(space, np.ix_(*map(np.arange, extents)), strict=True))
    known: dict[Expr, Array] = {}

    @cache
    def view(node: Expr) -> Array | None:
        if not isinstance(node, Load) or node.mask is not None:
            return None
        data = memory[node.buffer].reshape(-1)
        offset, rest = split_offset(node.buffer, node.indices)
        strides = [arith.stride_in(offset, axis) for axis in space]
        steady = [stride for stride in strides if isinstance(stride, int)]
        if rest != Index(0) or len(steady) != len(space) or not arith.prove_within(offset, data.size):
            return None
        start = arith.evaluate(offset, dict.fromkeys(space, 0))
        shape = [extent if stride else 1 for extent, stride in zip(extents, steady, strict=True)]
        return as_strided(data[start:], shape, [stride * data.itemsize for stride in steady], writeable=False)

    def load(node: Load) -> Any:
        if (strided := view(node)) is not None:
            return strided
        data = memory[node.buffer].reshape(-1)
        shape = list(memory[node.buffer].shape) if len(node.indices) == node.buffer.ndim else [data.size]
        position: Any = np.zeros((), np.int64)
        for index, size in zip(node.indices, shape, strict=True):
            position = position * size + known[index]
        found = data.take(position, mode="clip") if data.size else np.zeros(np.shape(position), data.dtype)
        return found if node.mask is None else np.where(known[node.mask], found, np.zeros((), data.dtype))

    def compute(node: Expr) -> Any:
        match node:
            case Const(number):
                return number
            case Index(dim):
                return arith.evaluate(dim, grid, np.minimum, np.maximum)
            case Load():
                return load(node)
            case Cast(source, dtype, bitwise):
                if bitwise:
                    return known[source].view(dtypes.to_numpy(dtype))
                return known[source].astype(np.int64) if dtype in ("uint8", "uint16", "uint32") else known[source]
            case Apply(op, args):
                wide = (known[arg].astype(dtypes.widened(arg.dtype), copy=False) for arg in args)
                return (_FUNCTIONS.get(op) or getattr(np, op))(*wide)
            case Checked(result, condition, _, message):
                if 0 not in extents and not known[condition].all():
                    raise SuppleValueError(message)
                return known[result]
            case Reduce(_, over, args):
                return _reduce(node, [known[arg] for arg in args], [space.index(axis) for axis in over], extents)
        raise AssertionError(f"{node} has no value at compile time")

    with np.errstate(all="ignore"):
        for node in post_order([value], lambda node: node.operands if view(node) is None else ()):
            result = np.asarray(compute(node)).astype(dtypes.to_numpy(node.dtype), copy=False)
            known[node] = result.reshape((1,) * (len(space) - result.ndim) + result.shape)
    return np.broadcast_to(known[value].reshape(known[value].shape[: len(axes)]), extents[: len(axes)])


def _reduce(node: Reduce, args: list[Array], over: list[int], extents: list[int]) -> Any:
    shape = [extents[axis] if axis in over else size for axis, size in enumerate(args[0].shape)]
    values, axes = np.broadcast_to(args[0], shape), tuple(over)
    if dtypes.is_float(node.args[0].dtype):
        values = values.astype(np.float64)
    lowest, highest = dtypes.limits(node.args[0].dtype)
    match node.op:
        case "sum" | "prod":
            return getattr(values, node.op)(axes, keepdims=True)
        case "max" | "min":
            return getattr(values, node.op)(axes, keepdims=True, initial=lowest if node.op == "max" else highest)
        case "argmax" | "argmin":
            kept = [size for axis, size in enumerate(shape) if axis not in over]
            rows = np.moveaxis(values, over, range(-len(over), 0)).reshape(*kept, math.prod(extents[a] for a in over))
            return np.expand_dims(getattr(rows, node.op)(-1), axes)
    weights = np.exp(values - values.max(axes, keepdims=True, initial=np.finfo(np.float64).min))
    total = weights.sum(axes, keepdims=True)
    return (weights * args[1]).sum(axes, keepdims=True) * np.where(total == 0, args[2] if args[2:] else 0, 1 / total)


def evaluate_kernel(kernel: Kernel, inputs: Sequence[Array]) -> list[Array]:
    """The outputs of a kernel whose stages write their buffers in order."""
    memory: dict[Storage, Array] = dict(zip(kernel.buffers, inputs, strict=False))
    for stage in kernel.body:
        if isinstance(stage, Stage):
            shape = [arith.evaluate(size, {}) for size in stage.buffer.shape]
            memory[stage.buffer] = np.array(evaluate(stage.value, stage.axes, memory), order="C").reshape(shape)
    return [memory[buffer] for buffer in kernel.buffers[len(inputs) :]]
