"""The inputs on which a model is measured: the user's files, or else made-up arrays of the types that it declares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.cli.arrays import match_inputs
from supple.errors import SuppleMemoryError, SuppleValueError
from supple.ir.expr import Function
from supple.ir.module import Module
from supple.ir.types import TensorType, Type, dims_of
from supple.lowering.kernels import parameter_type
from supple.nodes import Attrs
from supple.passes.size_bounds import Bounds
from supple.runtime.structure import flat_inputs, parameter_names, state_names

_BATCH, _LENGTH = 1, 128


@dataclass(frozen=True)
class Examples:
    arrays: dict[str, NDArray[Any]]
    sizes: dict[Symbol, int]


def parameters_of(module: Module, name: str = "main") -> dict[str, Type]:
    function = module[name]
    types = (
        [x.type for x in function.params] if isinstance(function, Function) else map(parameter_type, function.params)
    )
    inputs = function.attrs.get("inputs")
    names = parameter_names(inputs, [x.name for x in function.params])
    return dict(zip(names[: len(names) - len(state_names(inputs))], types, strict=False))


def with_flat_inputs(module: Module) -> Module:
    """The module whose "main" takes its parameters by position, whatever containers its model took."""
    main = module["main"]
    state = tuple(row for row in main.attrs.get("inputs") or () if row[1] == "state")
    attrs = Attrs({**main.attrs, "inputs": flat_inputs(list(parameters_of(module))) + state})
    return module.with_functions({"main": replace(main, attrs=attrs)})


def examples_for(module: Module, files: Sequence[str], sizes: Sequence[str]) -> Examples:
    parameters = parameters_of(module)
    if not files:
        values = _choose_sizes(module, parameters, sizes)
        generator = np.random.default_rng(0)
        return Examples({name: _make(name, type_, values, generator) for name, type_ in parameters.items()}, values)
    if sizes:
        raise SuppleValueError("--size is for made-up inputs: input files have their sizes already")
    arrays = dict(zip(parameters, match_inputs(files, list(parameters)), strict=True))
    pairs = (x for name, type_ in parameters.items() for x in zip(dims_of(type_), arrays[name].shape, strict=False))
    return Examples(arrays, {size: actual for size, actual in pairs if isinstance(size, Symbol)})


def evaluated(size: Dim, values: Mapping[Symbol, int]) -> int | None:
    return int(arith.evaluate(size, values)) if arith.symbols(size) <= values.keys() else None


def _choose_sizes(module: Module, parameters: Mapping[str, Type], stated: Sequence[str]) -> dict[Symbol, int]:
    main = module["main"]
    bounds = Bounds().inside(main) if isinstance(main, Function) else Bounds()
    values: dict[Symbol, int] = {}
    for type_ in parameters.values():
        for axis, size in enumerate(dims := list(dims_of(type_))):
            for symbol in arith.symbols_of([size]):
                usual = _BATCH if axis == 0 and len(dims) > 1 else _LENGTH
                lowest = symbol.start if isinstance(symbol.start, int) else 0
                values.setdefault(symbol, max(lowest, min(usual, bounds.highest(symbol) or usual)))
    symbols = {symbol.name: symbol for symbol in values}
    for text in stated:
        name, _, value = text.rpartition("=")
        if name not in symbols or not value.isdecimal() or len(value) > 18:
            raise SuppleValueError(f"--size {text}: expected NAME=NUMBER; the names are {', '.join(symbols) or 'none'}")
        values[symbols[name]] = int(value)
    return values


def _make(name: str, type_: Type, values: Mapping[Symbol, int], generator: np.random.Generator) -> NDArray[Any]:
    """Integers are ones, which are valid as indices, as masks and as divisors."""
    if not isinstance(type_, TensorType) or type_.shape is None or type_.dtype is None:
        raise SuppleValueError(f"cannot make up the input {name}, which is a {type_}: give the inputs as files")
    shape = [int(arith.evaluate(size, values)) for size in type_.shape]
    try:
        data = generator.standard_normal(shape, np.float32) if dtypes.is_float(type_.dtype) else np.ones(shape, np.int8)
        return data.astype(dtypes.to_numpy(type_.dtype), copy=False)
    except (MemoryError, ValueError):
        raise SuppleMemoryError(f"cannot allocate the input {name} of shape {shape}") from None
