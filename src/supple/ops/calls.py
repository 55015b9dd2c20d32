"""Calls across levels, and checks.

A built-in's lowering rule gives a call of one of the run time's functions, whose names start with "vm.builtin.".
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from supple import arith
from supple.arith import Dim, Symbol
from supple.errors import SuppleTypeError, SuppleValueError
from supple.ir.expr import Call, Expr, Global, NoneValue, StringValue, Tuple
from supple.ir.types import ObjectType, PrimType, TensorType, TupleType, Type
from supple.kernel.stmt import Kernel
from supple.kernel.tensor import Requirement
from supple.ops.define import builtin, common_device, fields_of

BUILTIN_PREFIX = "vm.builtin."
_TVM_KEYWORDS = {"gvar": "func", "out_ty": "out_sinfo", "ty_args": "sinfo_args"}


def _renamed(keywords: dict[str, Any]) -> dict[str, Any]:
    return {_TVM_KEYWORDS.get(name, name): value for name, value in keywords.items()}


def _one_type(name: str, types: object) -> Type:
    """A type, or a list of them, which stands for their tuple unless it holds just one."""
    listed = tuple(types) if isinstance(types, Sequence) and not isinstance(types, str) else (types,)
    checked = tuple(type_ for type_ in listed if isinstance(type_, Type))
    if len(checked) != len(listed):
        raise SuppleTypeError(f"{name} must be a type such as R.Tensor(...), or a list of them, not {types!r}")
    return checked[0] if len(checked) == 1 else TupleType(checked)


def output_types(result: Type) -> tuple[TensorType, ...]:
    """The tensors that a call in destination-passing style fills."""
    outputs = []
    for output in result.fields if isinstance(result, TupleType) else (result,):
        if not isinstance(output, TensorType) or output.nbytes is None:
            raise SuppleTypeError(f"an output must be a tensor of known shape and dtype, not {output}")
        if any(arith.prove_lt(size, 0) for size in output.shape or ()):
            raise SuppleValueError(f"a size is negative: {output}")
        outputs.append(output)
    return tuple(outputs)


def _kernel_result(func: Expr, args: Expr, out_sinfo: Type | Sequence[Type], tir_vars: Sequence[Dim] | None) -> Type:
    _require_kernel(func)
    if not isinstance(tir_vars or (), tuple) or not all(isinstance(size, Dim) for size in tir_vars or ()):
        raise SuppleTypeError(f"tir_vars must be a list of integers, not {tir_vars!r}")
    result = _one_type("out_sinfo", out_sinfo)
    inputs = [arg.type for arg in fields_of(args) if isinstance(arg.type, TensorType)]
    common_device([*inputs, *output_types(result)])
    return result


def _require_kernel(func: Expr) -> None:
    if not isinstance(func, Global) or func.type.params is not None:
        raise SuppleTypeError(f"func must be a kernel of the module, not {func.type}")


def _require_name(func: Expr) -> None:
    if not isinstance(func, StringValue):
        raise SuppleTypeError(f"func must be the name of a registered function, not {func.type}")


@builtin("call_tir", respell=_renamed)
def call_tir(func: Expr, args: Expr, out_sinfo: Type | Sequence[Type], tir_vars: Sequence[Dim] = ()) -> Type:
    """Allocates tensors of the types `out_sinfo`, and calls a kernel on `args`, then those, then `tir_vars`."""
    return _kernel_result(func, args, out_sinfo, tir_vars)


@builtin("call_tir_inplace", respell=_renamed)
def call_tir_inplace(
    func: Expr,
    args: Expr,
    inplace_indices: int | Sequence[int],
    out_sinfo: Type | Sequence[Type],
    tir_vars: Sequence[Dim] = (),
) -> Type:
    """As `call_tir`, but each output is the argument that its entry of `inplace_indices` names, or new for -1.

    It counts as pure, so nothing may read a written argument afterwards, except through the result.
    """
    result = _kernel_result(func, args, out_sinfo, tir_vars)
    inputs, outputs, indices = fields_of(args), output_types(result), reused_arguments(inplace_indices)
    if len(indices) != len(outputs):
        raise SuppleValueError(f"inplace_indices has {len(indices)} entries for {len(outputs)} outputs")
    if not all(isinstance(index, int) and -1 <= index < len(inputs) for index in indices):
        raise SuppleValueError(f"inplace_indices must be from -1 to {len(inputs) - 1}, not {list(indices)}")
    reused = [index for index in indices if index >= 0]
    if not reused or len(set(reused)) != len(reused):
        raise SuppleValueError(f"inplace_indices must name at least one argument, and none twice: {list(indices)}")
    for index, output in zip(indices, outputs, strict=True):
        if index >= 0 and not may_be(inputs[index].type, output):
            raise SuppleTypeError(f"argument {index} is a {inputs[index].type}, and cannot hold the output {output}")
    return result


def reused_arguments(inplace_indices: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(inplace_indices) if isinstance(inplace_indices, Sequence) else (inplace_indices,)


def may_be(given: Type, wanted: TensorType) -> bool:
    """Whether a value of type `given` could turn out to be the tensor `wanted`."""
    return (
        isinstance(given, TensorType)
        and given.dtype in (None, wanted.dtype)
        and given.ndim in (None, wanted.ndim)
        and not any(map(arith.prove_ne, given.shape or (), wanted.shape or ()))
    )


@builtin("call_packed", pure=False, respell=_renamed)
def call_packed(func: Expr, *args: Expr, sinfo_args: Type | Sequence[Type] | None = None) -> Type:
    """Calls a built-in or a registered function. Its result is checked against `sinfo_args`."""
    _require_name(func)
    return ObjectType() if sinfo_args in (None, ()) else _one_type("sinfo_args", sinfo_args)


@builtin("call_pure_packed", respell=_renamed)
def call_pure_packed(func: Expr, *args: Expr, sinfo_args: Type | Sequence[Type] | None = None) -> Type:
    """As `call_packed`, for a function without effects."""
    _require_name(func)
    return ObjectType() if sinfo_args in (None, ()) else _one_type("sinfo_args", sinfo_args)


@builtin("call_dps_packed", respell=_renamed)
def call_dps_packed(func: Expr, args: Expr, out_sinfo: Type | Sequence[Type]) -> Type:
    """Allocates tensors of the types `out_sinfo`, and calls a registered function on `args` and then those."""
    _require_name(func)
    result = _one_type("out_sinfo", out_sinfo)
    output_types(result)
    return result


def _require_symbol(symbol: Expr) -> None:
    if not isinstance(symbol, StringValue) or not re.fullmatch(
        r"(?!supple_(kernel|function))[A-Za-z_]\w*", symbol.value, re.ASCII
    ):
        raise SuppleValueError(
            f"symbol must be the name of a C function, not {getattr(symbol, 'value', symbol.type)!r}"
        )


@builtin("call_native")
def call_native(symbol: Expr, args: Expr, out_type: Type | Sequence[Type]) -> Type:
    """Allocates tensors of the types `out_type`, and calls a C function on `args` and then those.

    It takes a `DLTensor*` for each tensor, and an `int64_t` or a `double` for each number. It returns the `int` 0.
    """
    _require_symbol(symbol)
    for arg in fields_of(args):
        is_tensor = isinstance(arg.type, TensorType) and arg.type.dtype is not None and arg.type.ndim is not None
        if not (is_tensor or isinstance(arg.type, PrimType)):
            raise SuppleTypeError(f"an argument must be a number, or a tensor of known dtype and rank, not {arg.type}")
    result = _one_type("out_type", out_type)
    output_types(result)
    return result


@builtin("builtin.run_native", pure=False, internal=True)
def run_native(symbol: Expr, *args: Expr, destinations: int) -> Type:
    """Calls a C function, which writes into that many of its last arguments."""
    _require_symbol(symbol)
    return TupleType()


@builtin("builtin.run_kernel", pure=False)
def run_kernel(func: Expr, *args: Expr) -> Type:
    """Calls a kernel with a value for each of its parameters, outputs included."""
    _require_kernel(func)
    return TupleType()


@builtin("builtin.run_packed", pure=False)
def run_packed(func: Expr, *args: Expr, destinations: int) -> Type:
    """Calls a registered function, which writes into that many of its last arguments."""
    _require_name(func)
    if not isinstance(destinations, int) or not 0 <= destinations <= len(args):
        raise SuppleValueError(f"destinations must be from 0 to {len(args)}, not {destinations!r}")
    return TupleType()


@builtin("builtin.check", keep=True)
def check(left: Dim, relation: str, right: Dim, message: str) -> Type:
    """Raises a ValueError with `message`, and the values of the symbols involved, unless the relation holds."""
    if relation not in ("==", "<=") or not (isinstance(left, Dim) and isinstance(right, Dim)):
        raise SuppleValueError(f"compares integers by '==' or '<=', not {left!r} {relation} {right!r}")
    return TupleType()


def _require_condition(condition: Type) -> None:
    match condition:
        case PrimType("bool") | ObjectType():
            return
        case TensorType(shape, "bool" | None) if not shape or not arith.prove_ne(arith.product(shape), 1):
            return
    raise SuppleTypeError(f"the condition must be one bool, not {condition}")


def _lower_assert(call: Call) -> Expr:
    condition, values = call.args
    listed = fields_of(values) if isinstance(values.type, TupleType) else (values,)
    shown = () if isinstance(values, NoneValue) else listed
    return call_builtin("assert", call, condition, call.attrs["format"], *shown)


@builtin("assert_op", pure=False, lower=_lower_assert)
def assert_op(condition: Expr, format_args: Expr | None = None, format: str = "") -> Type:
    """Raises a ValueError unless `condition` holds. Each `{}` in `format` stands for one of `format_args`."""
    _require_condition(condition.type)
    return TupleType()


@builtin("print", pure=False, lower=lambda c: call_builtin("print", c, c.attrs["format"], *fields_of(c.args[0])))
def print_(*values: Expr, format: str = "") -> Type:
    """Prints values, each in place of a `{}` in `format`, or else side by side."""
    return TupleType()


def call_builtin(name: str, lowered: Call, *args: object) -> Call:
    """The call of the run time's function "vm.builtin.<name>" that takes the place of `lowered`."""
    op = call_pure_packed if lowered.op.pure else call_packed
    return op.make({"func": BUILTIN_PREFIX + name, "args": args, "sinfo_args": lowered.type})


def call_kernel(name: str, kernel: Kernel, args: Iterable[Expr], result: Type) -> Call:
    """The call of a kernel that was made for its caller, and so shares the caller's symbols."""
    sizes = tuple(param for param in kernel.params if isinstance(param, Symbol))
    return call_tir.make({"func": Global(name), "args": Tuple(tuple(args)), "out_sinfo": result, "tir_vars": sizes})


def call_check(requirement: Requirement) -> Call:
    return check.make(vars(requirement))
