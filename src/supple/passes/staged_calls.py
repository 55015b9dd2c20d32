"""Calls of kernels that consist of stages, seen from the caller's side. Folding and fusion both work on these."""

from __future__ import annotations

from dataclasses import dataclass, replace

from supple import arith
from supple.arith import Dim, Symbol
from supple.ir.expr import Call, Expr, Global, If, Invoke, Tuple
from supple.ir.module import Module
from supple.ir.types import PrimType, TensorType
from supple.ir.walk import blocks, is_pure
from supple.kernel.axes import canonical
from supple.kernel.bounds import check_bounds
from supple.kernel.expr import Buffer, Storage
from supple.kernel.recognize import as_stages
from supple.kernel.stmt import Allocate, Kernel, Stage
from supple.kernel.tidy import tidied
from supple.kernel.walk import reductions, substitute_body
from supple.nodes import lazy
from supple.ops.calls import call_tir, call_tir_inplace, output_types


@dataclass(frozen=True)
class StagedCall:
    """`kernel` has the caller's symbols. Its stages write in order, over the axes of `index_space`."""

    kernel: Kernel
    args: tuple[Expr, ...]
    outputs: tuple[TensorType, ...]
    name: str = ""

    @property
    def operators(self) -> tuple[str, ...]:
        """What it computes: a kernel written by hand counts as one operator."""
        return tuple(self.kernel.attrs.get("operators") or (self.name,))

    @property
    def is_reshape(self) -> bool:
        return bool(self.kernel.attrs.get("reshape"))

    @lazy
    def reduces(self) -> bool:
        return any(reductions(stage.value) for stage in self.stages)

    @property
    def stages(self) -> list[Stage]:
        return [stmt for stmt in self.kernel.body if isinstance(stmt, Stage)]


def may_write(value: Expr) -> bool:
    """Whether evaluating `value` may change a tensor that exists already."""
    if isinstance(value, If):
        return any(may_write(binding.value) for block in blocks(value) for binding in block.bindings)
    return isinstance(value, Invoke) or not is_pure(value) or (isinstance(value, Call) and value.op is call_tir_inplace)


class StagedCalls:
    """Finds the staged calls of one module."""

    def __init__(self, module: Module) -> None:
        self._kernels = module.kernels
        self._instances: dict[object, Kernel | None] = {}

    def match(self, value: Expr) -> StagedCall | None:
        match value:
            case Call(op, (Global(name), Tuple(args))) if op is call_tir and name in self._kernels:
                # Sizes may stand anywhere among the arguments.
                sizes = tuple(x.type.value for x in args if isinstance(x.type, PrimType) and x.type.value is not None)
                args = tuple(x for x in args if not isinstance(x.type, PrimType) or x.type.value is None)
                outputs, sizes = output_types(value.type), (*sizes, *(value.attrs["tir_vars"] or ()))
                types = tuple(
                    type_ for type_ in (*(arg.type for arg in args), *outputs) if isinstance(type_, TensorType)
                )
                key = (name, len(args), types, sizes)
                if key not in self._instances:
                    fits = len(types) == len(args) + len(outputs)
                    self._instances[key] = _instance(self._kernels[name], len(args), types, sizes) if fits else None
                kernel = self._instances[key]
                return None if kernel is None else StagedCall(kernel, args, outputs, name)
        return None


def _instance(kernel: Kernel, inputs: int, types: tuple[TensorType, ...], sizes: tuple[Dim, ...]) -> Kernel | None:
    """The kernel for arguments of these types, if they provably fit it and it is nothing but stages."""
    if not kernel.attrs.get("in_bounds"):
        staged = None if "when_disjoint" in kernel.attrs else as_stages(kernel)
        if staged is None:
            return None
        kernel = tidied(check_bounds(staged))
    scalars = [param for param in kernel.params if not isinstance(param, Buffer)]
    if len(kernel.buffers) != len(types) or len(scalars) != len(sizes):
        return None
    if not all(isinstance(stmt, Allocate | Stage) for stmt in kernel.body):
        return None
    temporaries = [stmt.buffer for stmt in kernel.body if isinstance(stmt, Allocate)]
    written = [stmt.buffer for stmt in kernel.body if isinstance(stmt, Stage)]
    if not written or len(written) != len(set(written)) or set(written) != {*kernel.buffers[inputs:], *temporaries}:
        return None

    values: dict[Symbol, Dim] = {}
    pairs: list[tuple[object, Dim]] = list(zip(scalars, sizes, strict=True))
    for buffer, type_ in zip(kernel.buffers, types, strict=True):
        if type_.shape is None or (type_.dtype, type_.ndim) != (buffer.dtype, buffer.ndim):
            return None
        pairs += zip(buffer.shape, type_.shape, strict=True)
    for declared, actual in pairs:
        if isinstance(declared, Symbol):
            values.setdefault(declared, actual)
    for declared, actual in pairs:
        if not isinstance(declared, Dim) or not arith.symbols(declared) <= values.keys():
            return None
        if arith.substitute(declared, values) != actual:
            return None

    resized: dict[Storage, Buffer] = {
        buffer: Buffer(buffer.name, tuple(arith.substitute(size, values) for size in buffer.shape), buffer.dtype)
        for buffer in (*kernel.buffers, *temporaries)
    }
    body = []
    for stmt in substitute_body(kernel.body, values, resized):
        if isinstance(stmt, Stage):
            stage = canonical(stmt)
            if stage is None:
                return None
            body.append(stage)
    return replace(kernel, params=tuple(resized[buffer] for buffer in kernel.buffers), body=tuple(body))
