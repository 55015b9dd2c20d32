"""The members of `I` and `R`, but for the decorators and the operators."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from supple import dtypes
from supple.arith import Sym
from supple.conditions import TRACER
from supple.errors import SuppleTypeError, SuppleValueError
from supple.ir import limits
from supple.ir.device import VDevice
from supple.ir.expr import Constant, DTypeValue, Expr, MatchCast, NoneValue, PrimValue, ShapeValue, StringValue, as_expr
from supple.ir.relations import require_compatible
from supple.ir.types import FuncType, ObjectType, PrimType, ShapeType, TensorType, TupleType, Type
from supple.kernel.expr import Const
from supple.native.abi import DeviceType
from supple.script.forms import Context, Members, SetAttributes, as_dtype, as_target, describe

I_MEMBERS = Members("I.")
R_MEMBERS = Members("R.")
R_MEMBERS["Object"] = R_MEMBERS["Any"] = ObjectType()


@dataclass(frozen=True)
class Assumed:
    """An annotation that is taken as it is, rather than checked and refined."""

    type: Type


@dataclass(frozen=True)
class Dataflow:
    pass


@dataclass(frozen=True)
class Outputs:
    values: tuple[Any, ...]


@I_MEMBERS.form("vdevice")
def _vdevice(target: Any = "llvm", vdevice_id: int = 0, memory_scope: str = "global") -> VDevice:
    return VDevice(as_target(target), vdevice_id, memory_scope)


@I_MEMBERS.form("lookup_vdevice")
def _lookup_vdevice(context: Context, target_kind: str, device_index: int = 0) -> VDevice | None:
    return context.device(f"{target_kind}:{device_index}")


@R_MEMBERS.form("device")
def _device(context: Context, device_type: Any, index: int = 0) -> VDevice | None:
    """The first of the module's devices that has this number and this type of DLPack's."""
    for device in context.devices or ():
        if (device.device_type, device.vdevice_id) == (device_type, index):
            return device
    if context.devices is not None:
        raise SuppleValueError(f"the module lists no device of type {device_type} and number {index}")
    return None


for _name, _type in {"cpu": DeviceType.CPU, "cuda": DeviceType.CUDA, "opencl": DeviceType.OPENCL}.items():
    R_MEMBERS.form(_name)(lambda context, dev_id=0, type_=_type: _device.function(context, type_, dev_id))


@I_MEMBERS.form("module_attrs")
def _module_attrs(context: Context, attrs: Any) -> SetAttributes:
    return SetAttributes.of(context, "module", attrs)


@I_MEMBERS.form("module_global_infos")
def _module_global_infos(context: Context, global_infos: Any) -> SetAttributes:
    return SetAttributes.of(context, "global_infos", global_infos)


def _rank(ndim: Any, shape: tuple[Any, ...] | None) -> int | None:
    if ndim is None or ndim == -1:
        return None
    if type(ndim) is not int or not 0 <= ndim <= limits.RANK:
        raise SuppleValueError(f"ndim must be an integer from 0 to {limits.RANK}, or -1 if it is not known")
    if shape is not None and len(shape) != ndim:
        raise SuppleValueError(f"ndim is {ndim}, but the shape has {len(shape)} axes")
    return ndim


@R_MEMBERS.form("Tensor", is_type=True)
def _tensor(context: Context, shape: Any = None, dtype: Any = None, vdevice: Any = None, ndim: Any = None) -> Type:
    if isinstance(shape, str) and dtype is None:
        shape, dtype = None, shape
    sizes = None if shape is None else context.shape(shape)
    unknown = dtype is None or (isinstance(dtype, str) and dtype in ("", "void"))
    return TensorType(sizes, None if unknown else as_dtype(dtype), context.device(vdevice), _rank(ndim, sizes))


@R_MEMBERS.form("Shape", is_type=True)
def _shape_type(context: Context, values: Any = None, ndim: Any = None) -> Type:
    sizes = None if values is None else context.shape(values)
    return ShapeType(sizes, _rank(ndim, sizes))


@R_MEMBERS.form("Prim", is_type=True)
def _prim(context: Context, dtype: Any = "int64", value: Any = None) -> Type:
    if value is not None and not dtypes.is_integer(as_dtype(dtype)):
        raise SuppleTypeError(f"only an integer can have a stated value, not a {as_dtype(dtype)}")
    return PrimType(as_dtype(dtype), None if value is None else context.dim(value))


def _types(context: Context, values: Any) -> tuple[Type, ...]:
    return tuple(map(context.type, values if isinstance(values, tuple | list) else [values]))


@R_MEMBERS.form("Tuple", is_type=True)
def _tuple_type(context: Context, *fields: Any) -> Type:
    limits.check_items(type_ := TupleType(_types(context, fields[0] if len(fields) == 1 else fields)))
    return type_


@R_MEMBERS.form("Callable", is_type=True)
def _callable(context: Context, params: Any = None, ret: Any = None, purity: bool = True) -> Type:
    takes = None if params is None else _types(context, params)
    limits.check_items(type_ := FuncType(takes, ObjectType() if ret is None else context.type(ret), bool(purity)))
    return type_


@R_MEMBERS.form("Assume")
def _assume(context: Context, type_: Any) -> Assumed:
    return Assumed(context.type(type_))


def _is_frozen(array: Any) -> bool:
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        array = array.base
    return array is None or isinstance(array, bytes)


@R_MEMBERS.form("const")
def _const(context: Context, value: Any, dtype: Any = None, *, shape: Any = None, vdevice: Any = None) -> Constant:
    """An array keeps its dtype. Python's numbers become float32 and int32, as in Relax."""
    value = value.value if isinstance(value, Const) else value
    value = float(value) if isinstance(value, str) and value in ("inf", "-inf", "nan") else value
    with np.errstate(over="ignore", invalid="ignore"):
        array = np.asarray(value)
        if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
            raise SuppleTypeError(f"a constant is made of numbers, not of {describe(value)}")
        is_literal = isinstance(value, int | float | tuple | list)
        default = {"f": "float32", "i": "int32"}.get(array.dtype.kind) if is_literal else None
        name = as_dtype(dtype or default or array.dtype.name)
        if not (
            array is value and array.dtype == dtypes.to_numpy(name) and array.flags.c_contiguous and _is_frozen(array)
        ):
            array = Constant.snapshot(value if is_literal else array, name).data
    if shape is not None and (sizes := context.shape(shape)) != array.shape:
        if array.size or 0 not in sizes:
            raise SuppleValueError(f"the constant has the shape {list(array.shape)}, not {list(sizes)}")
        array = array.reshape(sizes)  # type: ignore[arg-type]
    return Constant(array, context.device(vdevice))


@R_MEMBERS.form("prim_value")
def _prim_value(context: Context, value: Any) -> Expr:
    value = value.value if isinstance(value, Const) else value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Expr):  # a comparison of sizes, which is computed as a tensor
        return value
    if not isinstance(value, bool | float | int | Sym):
        raise SuppleTypeError(f"R.prim_value takes a number or a size, not {describe(value)}")
    return PrimValue(value if isinstance(value, bool | float) else context.dim(value))


@R_MEMBERS.form("str", "ExternFunc")
def _str(value: Any) -> Expr:
    if not isinstance(value, str):
        raise SuppleTypeError(f"expected a string, not {describe(value)}")
    return StringValue(value)


@R_MEMBERS.form("dtype")
def _dtype(value: Any) -> Expr:
    """Relax's "void" stands for no dtype."""
    return NoneValue() if isinstance(value, str) and value == "void" else DTypeValue(as_dtype(value))


@R_MEMBERS.form("shape", "ShapeExpr")
def _shape(context: Context, value: Any) -> Expr:
    """A size of -1 is for `R.reshape` to work out."""
    return ShapeValue(tuple(map(context.dim, value)) if isinstance(value, tuple | list) else context.shape(value))


@R_MEMBERS.form("tuple")
def _tuple(*fields: Any) -> Expr:
    return as_expr(fields)


@R_MEMBERS.form("TupleGetItem")
def _get_item(value: Any, index: int) -> Expr:
    return as_expr(value)[index]


@R_MEMBERS.form("null_value")
def _null_value() -> Expr:
    return NoneValue()


@R_MEMBERS.form("match_cast")
def _match_cast(context: Context, value: Any, struct_info: Any = None, *, ty: Any = None) -> Expr:
    source, type_ = as_expr(value), context.type(ty if struct_info is None else struct_info)
    require_compatible(source.type, type_, "the value of R.match_cast")
    check: Expr = MatchCast(source, type_)
    return tracer.emit(check) if (tracer := TRACER.get()) else check  # what follows may use the sizes that it names


@R_MEMBERS.form("func_attr")
def _func_attr(context: Context, attrs: Any) -> SetAttributes:
    return SetAttributes.of(context, "function", attrs)


@R_MEMBERS.form("dataflow")
def _dataflow() -> Dataflow:
    return Dataflow()


@R_MEMBERS.form("output")
def _output(*values: Any) -> Outputs:
    return Outputs(values)
