"""Turns Python functions into operators.

`@operator` takes a definition over `kernel.tensor.Tensor`s. That one function validates, gives the type and gives the
kernel. Its parameters whose annotation mentions `Tensor` are operands: `Tensor`, `Tensor | None`, `Sequence[Tensor]`,
or `Tensor | Scalar`, which may also receive a Python number or a symbolic integer. It returns a tensor or a tuple of
them, and raises `SuppleError`s without the operator's name, which is added for it. A scalar whose value
is known only at run time reaches it as a tensor of rank 0.

`@builtin` takes a type rule over graph values, for what is not a kernel. Its operands are annotated with `Expr`.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.errors import SuppleTypeError, SuppleValueError
from supple.ir.device import VDevice
from supple.ir.expr import Call, Expr, GetItem, NoneValue, PrimValue, Tuple
from supple.ir.op import Op, Respelling
from supple.ir.types import ObjectType, PrimType, TensorType, TupleType, Type, forget_symbols
from supple.kernel.tensor import Tensor

Scalar: TypeAlias = Dim | float | bool


def annotated(signature: inspect.Signature, word: str) -> tuple[str, ...]:
    return tuple(name for name, p in signature.parameters.items() if re.search(rf"\b{word}\b", str(p.annotation)))


def operator(
    namespace: str = "",
    *,
    name: str = "",
    reshapes: bool = False,
    internal: bool = False,
    respell: Respelling | None = None,
) -> Callable[[Callable[..., Any]], Op]:
    """Registers a definition as `R.<namespace>.<name>`. The name is the function's, less a trailing underscore."""

    def register(define: Callable[..., Any]) -> Op:
        signature = inspect.signature(define)
        full_name = f"{namespace}.{name or define.__name__.rstrip('_')}".lstrip(".")
        operands = annotated(signature, "Tensor")
        infer, adapt = partial(_infer, define, signature, operands), partial(_scalars_as_tensors, signature)
        return Op(
            full_name,
            signature,
            operands,
            infer,
            define,
            reshapes=reshapes,
            adapt=adapt,
            internal=internal,
            respell=respell,
        )

    return register


def builtin(
    name: str,
    *,
    pure: bool = True,
    keep: bool = False,
    lower: Callable[[Call], Expr] | None = None,
    internal: bool = False,
    respell: Respelling | None = None,
) -> Callable[[Callable[..., Type]], Op]:
    """Registers a type rule as `R.<name>`."""

    def register(rule: Callable[..., Type]) -> Op:
        signature = inspect.signature(rule)

        def infer(arguments: Mapping[str, Any]) -> Type:
            bound = inspect.BoundArguments(signature, {key: arguments[key] for key in signature.parameters})
            for key, parameter in signature.parameters.items():
                if parameter.kind is parameter.VAR_POSITIONAL:
                    bound.arguments[key] = arguments[key].fields
            return rule(*bound.args, **bound.kwargs)

        operands = annotated(signature, "Expr")
        return Op(
            name, signature, operands, infer, lower=lower, pure=pure, keep=keep, internal=internal, respell=respell
        )

    return register


GradientRule: TypeAlias = Callable[..., Sequence[Expr | None]]
GRADIENTS: dict[object, GradientRule] = {}


def gradient_of(*operators: object) -> Callable[[GradientRule], GradientRule]:
    """Registers `rule(gradient, result, **arguments)`, over graph values, which gives the gradient of each operand.

    Element rules are differentiated as they are. So an operator needs a rule only if it is a `procedure`, if it
    settles a tie in its own way, or if there is a faster or a steadier form.
    """

    def register(rule: GradientRule) -> GradientRule:
        GRADIENTS.update(dict.fromkeys(operators, rule))
        return rule

    return register


@builtin("from_scalar")
def from_scalar(value: Expr, dtype: str) -> Type:
    """The tensor of rank 0 that holds a scalar, converted to `dtype`."""
    if not isinstance(value.type, PrimType):
        raise SuppleTypeError(f"value must be a scalar, not {value.type}")
    return TensorType((), dtypes.canonical(dtype))


def _generality(dtype: str) -> int:
    return 2 if dtypes.is_float(dtype) else int(dtype != "bool")


def _scalars_as_tensors(signature: inspect.Signature, args: dict[str, Expr]) -> dict[str, Expr]:
    """Makes tensors of the scalars whose values are unknown. Like numbers, they take the dtype beside them."""
    scalars = {
        name: value.type.dtype
        for name, value in args.items()
        if isinstance(value.type, PrimType) and value.type.value is None and not isinstance(value, PrimValue)
    }
    if not scalars:
        return args
    numbers = [name for name in annotated(signature, "Scalar") if name != "indices"]
    # The operands that could be numbers come first: the branches of `where` matter, and its condition does not.
    types = [args[name].type for name in sorted(args, key=lambda name: name not in numbers)]
    beside = [type_.dtype for type_ in types if isinstance(type_, TensorType) and type_.dtype]
    beside += sorted(scalars.values(), key=_generality, reverse=True)

    def dtype_of(name: str, own: str) -> str:
        if name not in numbers or "dtype" in signature.parameters:
            return own
        return next(dtype for dtype in beside if _generality(dtype) >= _generality(own))

    return args | {name: from_scalar(args[name], dtype_of(name, own)) for name, own in scalars.items()}


def fields_of(value: Expr) -> tuple[Expr, ...]:
    """The fields of a value of tuple type."""
    assert isinstance(value.type, TupleType)
    return value.fields if isinstance(value, Tuple) else tuple(GetItem(value, i) for i in range(len(value.type.fields)))


def definition_arguments(
    signature: inspect.Signature,
    operands: tuple[str, ...],
    arguments: Mapping[str, Any],
    tensor_for: Callable[[Expr, TensorType], Tensor],
) -> dict[str, Any]:
    """The arguments of a call as its definition takes them, with `tensor_for` standing in for each graph tensor."""

    def convert(name: str, value: Expr, annotation: str) -> Any:
        match value.type:
            case TupleType() if "Sequence" in annotation:
                return [convert(name, field, annotation.replace("Sequence", "")) for field in fields_of(value)]
            case TensorType() if not annotation.startswith("Sequence"):
                return tensor_for(value, value.type)
            case PrimType(_, known) if "Scalar" in annotation and (known is not None or isinstance(value, PrimValue)):
                return value.value if isinstance(value, PrimValue) else known
            case ObjectType() if isinstance(value, NoneValue) and "None" in annotation:
                return None
        wanted = "a tuple of tensors" if annotation.startswith("Sequence") else "a tensor"
        raise SuppleTypeError(f"{name} must be {wanted}, not {'None' if isinstance(value, NoneValue) else value.type}")

    converted = {name: convert(name, arguments[name], str(signature.parameters[name].annotation)) for name in operands}
    return {**arguments, **converted}


def common_device(types: list[TensorType]) -> VDevice | None:
    devices = list(dict.fromkeys(type_.vdevice for type_ in types if type_.vdevice))
    if len(devices) > 1:
        raise SuppleValueError(f"operands are on different devices: {devices[0]} and {devices[1]}")
    return devices[0] if devices else None


def _infer(
    define: Callable[..., Any], signature: inspect.Signature, operands: tuple[str, ...], arguments: Mapping[str, Any]
) -> Type:
    seen: list[TensorType] = []

    def stand_in(value: Expr, type_: TensorType) -> Tensor:
        seen.append(type_)
        shape = type_.shape
        if shape is None:
            shape = tuple(Symbol(f"?{len(seen)}.{axis}") for axis in range(type_.ndim or 0))
        return Tensor(shape, type_.dtype or "")

    converted = definition_arguments(signature, operands, arguments, stand_in)
    device = common_device(seen)
    if any(type_.ndim is None or type_.dtype is None for type_ in seen):
        return TensorType(vdevice=device) if signature.return_annotation == "Tensor" else ObjectType()

    def type_of(result: Tensor | tuple[Tensor, ...]) -> Type:
        if not isinstance(result, Tensor):
            return TupleType(tuple(map(type_of, result)))
        if any(arith.prove_lt(size, 0) for size in result.shape):
            raise SuppleValueError(f"a size is negative: {list(result.shape)}")
        type_ = TensorType(result.shape, result.dtype, device)
        if all(isinstance(size, int) for size in result.shape):
            return type_
        return forget_symbols(type_, lambda symbol: symbol.name[0] != "?")

    return type_of(define(**converted))
