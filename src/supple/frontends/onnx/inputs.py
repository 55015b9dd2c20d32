"""The inputs of a model as one program takes them: what the file declares, as `shapes` or a call amends it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import onnx

from supple.errors import SuppleTypeError, SuppleValueError, UnsupportedError
from supple.ir.limits import RANK

Size: TypeAlias = int | str | None  # fixed, named, or free and like no other
Shapes: TypeAlias = Mapping[str, Sequence[Size]]
Call: TypeAlias = Mapping[str, tuple[int, ...]]  # the shape of each argument

_FIRST_WITH_DEFAULTS = 4  # before this IR version, every weight had to be listed as an input


@dataclass(frozen=True)
class Input:
    """`sizes` is None if not even the rank is stated. An input that `is_default` is compiled as its initializer."""

    name: str
    element_type: int
    sizes: tuple[Size, ...] | None
    is_default: bool = False

    @property
    def is_text(self) -> bool:
        return self.element_type == onnx.TensorProto.STRING


def _declared_size(axis: int, dim: onnx.TensorShapeProto.Dimension) -> Size:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    if dim.dim_param == "None":  # old converters wrote that for every size, so only its place says anything
        return f"size{axis}"
    return None if dim.dim_param in ("", "?") else str(dim.dim_param)


def _declared(value: onnx.ValueInfoProto, is_default: bool) -> Input:
    if not value.type.HasField("tensor_type"):
        raise UnsupportedError(f"the input {value.name!r} is not a tensor, and Supple takes only those")
    type_ = value.type.tensor_type
    if len(type_.shape.dim) > RANK:
        raise SuppleValueError(f"the input {value.name!r} is past the limit of {RANK} axes")
    sizes = tuple(_declared_size(*axis) for axis in enumerate(type_.shape.dim)) if type_.HasField("shape") else None
    return Input(str(value.name), type_.elem_type, sizes, is_default)


def declared_inputs(model: onnx.ModelProto) -> list[Input]:
    """In the order of the parameters, which puts those with a default last."""
    names, initialized = [x.name for x in model.graph.input], {x.name for x in model.graph.initializer}
    if len(set(names)) < len(names):
        raise SuppleValueError(f"two inputs of the model have the same name: {names}")
    defaults = [x for x in model.graph.input if x.name in initialized and model.ir_version >= _FIRST_WITH_DEFAULTS]
    required = [_declared(x, False) for x in model.graph.input if x.name not in initialized]
    return required + [_declared(x, True) for x in defaults]


def _stated(x: Input, sizes: Sequence[Size]) -> Input:
    subject = f"shapes[{x.name!r}]"
    if not isinstance(sizes, tuple | list) or not all(size is None or type(size) in (int, str) for size in sizes):
        raise SuppleTypeError(f"{subject} must be a tuple of numbers, names and Nones, not {sizes!r}")
    if len(sizes) > RANK or any(isinstance(size, int) and size < 0 for size in sizes):
        raise SuppleValueError(f"{subject} is not a shape: {sizes!r}")
    if x.sizes is not None and len(sizes) != len(x.sizes):
        raise SuppleValueError(f"{subject} has {len(sizes)} sizes, but the model declares {list(x.sizes)}")
    return replace(x, sizes=tuple(sizes), is_default=False)


def with_shapes(inputs: Sequence[Input], shapes: Shapes | None) -> list[Input]:
    """The inputs with the sizes that a user states for some of them."""
    names, shapes = [x.name for x in inputs], {} if shapes is None else shapes
    if not isinstance(shapes, Mapping):
        raise SuppleTypeError(f"shapes must be a dict from the names of inputs to their sizes, not {shapes!r}")
    if unknown := [name for name in shapes if name not in names]:
        raise SuppleValueError(f"shapes names {unknown[0]!r}, but the inputs are {', '.join(names)}")
    return [_stated(x, shapes[x.name]) if x.name in shapes else x for x in inputs]


def expected(declared: Sequence[Input], stated: Sequence[Input]) -> list[Input]:
    """The `stated` inputs, where a name that was fixed for one input is taken to be so for those left as they were."""
    fixed: dict[Size, Size] = {
        name: size
        for old, new in zip(declared, stated, strict=True)
        for name, size in zip(old.sizes or (), new.sizes or (), strict=False)
        if isinstance(name, str) and isinstance(size, int)
    }
    return [
        replace(new, sizes=tuple(fixed.get(size, size) for size in new.sizes)) if new is old and new.sizes else new
        for old, new in zip(declared, stated, strict=True)
    ]


def may_vary(inputs: Sequence[Input]) -> bool:
    """Whether a valid call could need another program than that of these inputs."""
    names = [size for x in inputs for size in x.sizes or () if isinstance(size, str)]
    return len(set(names)) < len(names) or any(x.is_default or x.sizes is None for x in inputs)


def fits(inputs: Sequence[Input], call: Call) -> bool:
    values: dict[str, int] = {}

    def holds(size: Size, actual: int) -> bool:
        return size is None or (values.setdefault(size, actual) if isinstance(size, str) else size) == actual

    return {x.name for x in inputs if not x.is_default} == set(call) and all(
        x.sizes is not None and len(x.sizes) == len(call[x.name]) and all(map(holds, x.sizes, call[x.name]))
        for x in inputs
        if not x.is_default
    )


def fitted(inputs: Sequence[Input], call: Call) -> list[Input]:
    """The inputs with the ranks of a call, and with a name of their own for namesakes that differ in it."""
    seen: dict[str, dict[int, str]] = {}

    def renamed(size: Size, actual: int) -> Size:
        if not isinstance(size, str):
            return size
        names = seen.setdefault(size, {})
        return names.setdefault(actual, size + "'" * len(names))

    def amended(x: Input, shape: tuple[int, ...]) -> Input:
        sizes = (None,) * len(shape) if x.sizes is None else x.sizes
        return replace(
            x, sizes=tuple(map(renamed, sizes, shape)) if len(sizes) == len(shape) else sizes, is_default=False
        )

    return [amended(x, call[x.name]) if x.name in call else x for x in inputs]
