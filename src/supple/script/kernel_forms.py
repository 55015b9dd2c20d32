"""The members of `T`, but for the decorator."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce
from keyword import iskeyword
from typing import Any, get_args

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.errors import SuppleTypeError, SuppleValueError, UnsupportedError
from supple.ir import limits
from supple.kernel import scalar
from supple.kernel.expr import Buffer, ErrorKind, Expr, Reduce, Reduction
from supple.kernel.promotion import promoted
from supple.kernel.stmt import Barrier, Evaluate, Exchange, LoopKind, Prefetch, TileLoad, TileProduct
from supple.script.forms import Context, Declaration, Members, Namespace, SetAttributes, as_dtype, as_target, describe
from supple.script.signs import operation, truth, unwrapped
from supple.target import Target

T_MEMBERS = Members("T.")
_AXIS = Members("T.axis.")
T_MEMBERS["axis"] = Namespace("T.axis", _AXIS)


@dataclass(frozen=True)
class Handle:
    """A parameter that `T.match_buffer` is still to give a shape."""

    position: int


@dataclass(frozen=True)
class BufferType:
    """A buffer that has no name yet: a parameter, new memory, or what lies behind a `handle`."""

    shape: tuple[Dim, ...]
    dtype: str
    scope: str = "global"
    handle: Handle | None = None


@dataclass(frozen=True)
class Ranges:
    """A loop for each start and stop. With no `kind` they are the axes of a stage."""

    kind: LoopKind | None
    bounds: tuple[tuple[Any, Any], ...]
    step: int = 1
    is_grid: bool = False


@dataclass(frozen=True)
class BlockAxis:
    """Another name for `value`. `T.init` runs where each axis of a reduction is at its `start`."""

    value: Any
    start: Any = None


@dataclass(frozen=True)
class ReduceAxis:
    start: Dim
    stop: Dim


@dataclass(frozen=True)
class Inline:
    value: Expr


@dataclass(frozen=True)
class Predicate:
    condition: Expr


@dataclass(frozen=True)
class BlockScope:
    is_init: bool


def as_scalar(value: Any, dtype: str | None = None) -> Expr:
    """A literal takes `dtype`. Anything else keeps its own."""
    return scalar.as_expr(promoted([value])[0], dtype)


def _typed(dtype: str, value: Any = None) -> Any:
    if value is None:
        return Declaration(dtype)
    if isinstance(value, str) and dtypes.is_float(dtype):
        value = float(value)
    if isinstance(value, float) and dtypes.is_integer(dtype):
        value = int(value)
    return unwrapped(scalar.cast(as_scalar(value, dtype), dtype))


for _dtype in dtypes.BITS:
    T_MEMBERS.form(_dtype, is_type=True)(partial(_typed, _dtype))


@T_MEMBERS.form("handle", is_type=True)
def _handle() -> Declaration:
    return Declaration("handle")


@T_MEMBERS.form("symbol", is_type=True)
def _symbol(context: Context, start: Any = 0, stop: Any = None, *, name: str | None = None) -> Declaration | Symbol:
    """An integer in `range(start, stop)`, where None is no bound."""
    first, last = (None if bound is None else context.dim(bound) for bound in (start, stop))
    if name is not None and not (isinstance(name, str) and name):
        raise SuppleTypeError(f"a name is a string, not {describe(name)}")
    return Declaration("int64", (first, last)) if name is None else Symbol(name, first, last)


@T_MEMBERS.form("Var", "SizeVar")
def _named_symbol(name: str, dtype: Any = "int64") -> Symbol:
    """A size that Python code can compute with, outside scripts too."""
    if not (isinstance(name, str) and name and dtypes.is_integer(as_dtype(dtype))):
        raise SuppleTypeError("a size has a name, and is an integer")
    return Symbol(name)


@T_MEMBERS.form("Buffer", "alloc_buffer", "sblock_alloc_buffer", "decl_buffer")
def _buffer(
    context: Context, shape: Any, dtype: Any = "float32", *, scope: str = "global", **layout: Any
) -> BufferType:
    for name, value in layout.items():
        # An offset or strides that are left open take whatever the argument has.
        is_open = all(isinstance(x, Symbol) for x in (value if isinstance(value, tuple | list) else [value]))
        if name not in ("align", "offset_factor") and not is_open and value and value != "default":
            raise UnsupportedError(f"a buffer is dense and row-major, and takes no {name}")
    if not isinstance(scope, str):
        raise SuppleTypeError(f"a scope is a string, not {describe(scope)}")
    return BufferType(context.shape([shape] if isinstance(shape, Dim | str) else shape), as_dtype(dtype), scope)


@T_MEMBERS.form("alloc_local")
def _local_buffer(context: Context, shape: Any, dtype: Any = "float32") -> Any:
    return _buffer.function(context, shape, dtype, scope="local")


@T_MEMBERS.form("let")
def _let(context: Context, type_: Any) -> Any:
    return context.instance(type_)


@T_MEMBERS.form("match_buffer")
def _match_buffer(context: Context, param: Any, shape: Any, dtype: Any = "float32", **layout: Any) -> BufferType:
    if not isinstance(param, Handle):
        raise SuppleTypeError(f"T.match_buffer takes a T.handle parameter, not {describe(param)}")
    buffer = _buffer.function(context, shape, dtype, **layout)
    return BufferType(buffer.shape, buffer.dtype, handle=param)


def _loop(kind: LoopKind, start: Any, stop: Any = None, step: Any = 1, *, annotations: Any = None) -> Ranges:
    if type(step) is not int or step == 0:
        raise SuppleValueError("the step of a loop must be a constant integer other than 0")
    return Ranges(kind, ((0, start) if stop is None else (start, stop),), step)


for _name, _kind in {
    "serial": "serial",
    "parallel": "parallel",
    "vectorized": "vectorized",
    "unroll": "unrolled",
    "gpu_blocks": "block",
    "gpu_threads": "thread",
}.items():
    T_MEMBERS.form(_name)(partial(_loop, _kind))  # type: ignore[arg-type]


@T_MEMBERS.form("thread_binding")
def _thread_binding(start: Any, stop: Any = None, thread: Any = None, *, annotations: Any = None) -> Ranges:
    return _loop("parallel", start, None if isinstance(stop, str) else stop)


@T_MEMBERS.form("grid")
def _grid(*extents: Any) -> Ranges:
    return Ranges("serial", tuple((0, extent) for extent in extents), is_grid=True)


@T_MEMBERS.form("stage")
def _stage(context: Context, *extents: Any) -> Ranges:
    return Ranges(None, tuple((0, extent) for extent in context.shape(extents)), is_grid=True)


@T_MEMBERS.form("reduce_axis")
def _reduce_axis(context: Context, start: Any, stop: Any = None) -> ReduceAxis:
    return ReduceAxis(*map(context.dim, (0, start) if stop is None else (start, stop)))


@T_MEMBERS.form("reduce")
def _reduce(op: Reduction, axes: Any, *values: Any) -> Expr:
    axes = tuple(axes) if isinstance(axes, tuple | list) else (axes,)
    if not isinstance(op, str) or not values or not all(isinstance(axis, Symbol) for axis in axes):
        raise SuppleTypeError("T.reduce takes the name of a reduction, axes from T.reduce_axis, and a value")
    return Reduce(op, axes, tuple(map(as_scalar, values)))


@T_MEMBERS.form("block", "sblock")
def _block(name: str = "", no_realize: bool = False) -> BlockScope:
    return BlockScope(is_init=False)


@T_MEMBERS.form("init")
def _init() -> BlockScope:
    return BlockScope(is_init=True)


@T_MEMBERS.form("where")
def _where(predicate: Any) -> Predicate:
    return Predicate(truth(predicate))


@_AXIS.form("spatial", "S", "scan", "opaque")
def _spatial_axis(dom: Any, binding: Any, dtype: str = "int64") -> BlockAxis:
    return BlockAxis(binding)


@_AXIS.form("reduce", "R")
def _reduction_axis(dom: Any, binding: Any, dtype: str = "int64") -> BlockAxis:
    return BlockAxis(binding, dom[0] if isinstance(dom, tuple | list) else 0)


@_AXIS.form("remap")
def _remap(kinds: str, bindings: Any, dtype: str = "int64") -> BlockAxis | tuple[BlockAxis, ...]:
    if not isinstance(kinds, str) or set(kinds) - set("SR") or len(kinds) != len(bindings):
        raise SuppleValueError('T.axis.remap takes an "S" or an "R" for each loop index')
    if not all(isinstance(index, Symbol) and index.stop is not None for index in bindings):
        raise SuppleTypeError("T.axis.remap takes the indices of loops; use T.axis.spatial or T.axis.reduce for others")
    axes = tuple(BlockAxis(x, x.start if kind == "R" else None) for kind, x in zip(kinds, bindings, strict=True))
    return axes[0] if len(axes) == 1 else axes


@T_MEMBERS.form("reads", "writes", "block_attr", "sblock_attr", "attr", "assume", is_hint=True)
def _hint(*regions: Any) -> None:
    return None


@T_MEMBERS.form("func_attr")
def _func_attr(context: Context, attrs: Any) -> SetAttributes:
    return SetAttributes.of(context, "function", attrs)


@T_MEMBERS.form("target")
def _target(target: Any, host: Any = None) -> Target:
    return Target(as_target(target), as_target(host))


@T_MEMBERS.form("inline")
def _inline(value: Any) -> Inline:
    return Inline(as_scalar(value))


@T_MEMBERS.form("evaluate")
def _evaluate(value: Any) -> Evaluate:
    return Evaluate(as_scalar(value))


@T_MEMBERS.form("prefetch")
def _prefetch(buffer: Any, offset: Any) -> Prefetch:
    if not isinstance(buffer, Buffer):
        raise SuppleTypeError(f"T.prefetch takes a buffer, not {describe(buffer)}")
    return Prefetch(buffer, *scalar.indices(as_scalar(offset)))


@T_MEMBERS.form("barrier")
def _barrier(behind: Any = 0) -> Barrier:
    return Barrier(behind)


@T_MEMBERS.form("tile_load")
def _tile_load(buffer: Any, offset: Any, source: Any, transposed: Any = False) -> TileLoad:
    return TileLoad(*_place("T.tile_load", buffer, offset), as_scalar(source), transposed is True)


@T_MEMBERS.form("exchange")
def _exchange(buffer: Any, offset: Any, value: Any, distance: Any) -> Exchange:
    return Exchange(*_place("T.exchange", buffer, offset), as_scalar(value), distance)


def _place(form: str, buffer: Any, offset: Any) -> tuple[Buffer, Any]:
    if not isinstance(buffer, Buffer):
        raise SuppleTypeError(f"{form} takes a buffer and an offset first")
    return buffer, scalar.indices(as_scalar(offset))[0]


@T_MEMBERS.form("tile_product")
def _tile_product(buffer: Any, offset: Any, left: Any, right: Any) -> TileProduct:
    if not (isinstance(buffer, Buffer) and isinstance(left, tuple | list) and isinstance(right, tuple | list)):
        raise SuppleTypeError("T.tile_product takes a buffer, an offset and two tuples of elements")
    (start,) = scalar.indices(as_scalar(offset))
    return TileProduct(buffer, start, tuple(map(as_scalar, left)), tuple(map(as_scalar, right)))


@T_MEMBERS.form("checked")
def _checked(value: Any, condition: Any, error: ErrorKind, message: str, *details: Any) -> Any:
    if error not in get_args(ErrorKind) or not isinstance(message, str) or len(details) > 2:
        raise SuppleValueError(f"T.checked takes one of {get_args(ErrorKind)}, a message, and at most two integers")
    return unwrapped(scalar.checked(as_scalar(value), truth(condition), error, message, *map(as_scalar, details)))


@T_MEMBERS.form("Cast", "IntImm", "FloatImm")
def _cast_to(dtype: Any, value: Any) -> Any:
    return unwrapped(scalar.cast(promoted([value])[0], as_dtype(dtype)))


@T_MEMBERS.form("cast")
def cast(value: Any, dtype: Any) -> Any:
    return _cast_to.function(dtype, value)


@T_MEMBERS.form("reinterpret")
def _reinterpret(dtype: Any, value: Any) -> Any:
    return unwrapped(scalar.reinterpret(as_scalar(value), as_dtype(dtype)))


def _extreme(side: int, dtype: Any) -> Any:
    """The lowest or the highest finite value."""
    return unwrapped(scalar.const(dtypes.finite_limits(as_dtype(dtype))[side], as_dtype(dtype)))


T_MEMBERS.form("min_value")(partial(_extreme, 0))
T_MEMBERS.form("max_value")(partial(_extreme, 1))
T_MEMBERS.form("infinity")(lambda dtype: _typed(as_dtype(dtype), "inf"))


def _as_float(value: Any) -> Any:
    """Mathematical functions take integers as float32."""
    is_integer = not isinstance(value, float) and not dtypes.is_float(as_scalar(value).dtype)
    return scalar.cast(value, "float32") if is_integer else value


def _named_operation(name: str, *operands: Any, dtype: Any = None) -> Any:
    if name in ("min", "max") and len(operands) > 2:
        return reduce(partial(operation, name), operands)
    if name in scalar.UNARY_MATH or name == "sqrt":
        operands = tuple(map(_as_float, operands))
    return operation(name, *operands)


_OTHER_NAMES = {
    **{"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "bitwise_not": "not", "Select": "select"},
    **{"Add": "add", "Sub": "sub", "Mul": "mul", "Mod": "truncmod", "Min": "min", "Max": "max"},
    **{"FloorDiv": "floordiv", "FloorMod": "floormod", "indexdiv": "floordiv", "indexmod": "floormod"},
    **{"EQ": "eq", "NE": "ne", "LT": "lt", "LE": "le", "GT": "gt", "GE": "ge", "And": "and", "Or": "or", "Not": "not"},
    **{"BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor", "BitwiseNot": "not"},
    **{"LShift": "shift_left", "RShift": "shift_right"},
    **{"fabs": "abs", "fmod": "truncmod", "power": "pow", "nearbyint": "round"},
}
for _name, _operation in {**{name: name for name in scalar.OPERATIONS if not iskeyword(name)}, **_OTHER_NAMES}.items():
    T_MEMBERS.form(_name)(partial(_named_operation, _operation))


@T_MEMBERS.form("Div")
def _divide(*operands: Any, dtype: Any = None) -> Any:
    """The quotient of integers is rounded towards zero."""
    is_float = any(dtypes.is_float(as_scalar(x).dtype) for x in operands)
    return operation("div" if is_float else "truncdiv", *operands)


@T_MEMBERS.form("exp10")
def _exp10(x: Any) -> Any:
    return operation("pow", 10.0, _as_float(x))


@T_MEMBERS.form("copysign")
def _copysign(a: Any, b: Any) -> Any:
    size, sign = operation("abs", _as_float(a)), as_scalar(_as_float(b))
    return operation("select", scalar.reinterpret(sign, f"int{dtypes.BITS[sign.dtype]}") < 0, -size, size)


@T_MEMBERS.form("ceildiv")
def _ceildiv(a: Any, b: Any) -> Any:
    if isinstance(a, Dim) and isinstance(b, Dim):
        return limits.check_dim(arith.ceildiv(a, b))
    return operation("floordiv", operation("sub", operation("add", a, b), 1), b)


@T_MEMBERS.form("rsqrt")
def _rsqrt(x: Any) -> Any:
    return operation("div", 1.0, _named_operation("sqrt", x))


@T_MEMBERS.form("sigmoid")
def _sigmoid(x: Any) -> Any:
    return operation("div", 1.0, 1.0 + operation("exp", -_as_float(x)))


@T_MEMBERS.form("isnan")
def _isnan(x: Any) -> Any:
    return operation("ne", x, x)


@T_MEMBERS.form("isinf")
def _isinf(x: Any) -> Any:
    return operation("eq", operation("abs", _as_float(x)), float("inf"))


@T_MEMBERS.form("isfinite")
def _isfinite(x: Any) -> Any:
    return operation("lt", operation("abs", _as_float(x)), float("inf"))


T_MEMBERS.form("likely")(lambda condition: condition)
