"""A run of bindings as one graph of stages, with a buffer for each tensor that its staged calls touch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from supple.errors import Location
from supple.ir.expr import Binding, Constant, Expr, GetItem, Var
from supple.ir.types import TensorType, TupleType
from supple.kernel import expr as scalars
from supple.kernel.expr import Buffer, Load, Storage
from supple.kernel.scalar import const
from supple.kernel.stmt import Stage
from supple.kernel.walk import index_dims, rewrite
from supple.passes.staged_calls import StagedCall, StagedCalls


class StageGraph:
    def __init__(self, bindings: Sequence[Binding], calls: StagedCalls) -> None:
        self.stages: dict[Binding, list[Stage]] = {}
        self.calls: dict[Buffer, StagedCall] = {}  # the call that each computed buffer comes from
        self.locations: dict[Buffer, Location | None] = {}
        self.atoms: dict[Storage, Expr] = {}  # the graph value that holds each buffer
        self.aliases: set[Binding] = set()  # other names for a buffer, and fields of a call's tuple
        self._tensors: dict[Expr, Buffer | tuple[Buffer, ...]] = {}
        for binding in bindings:
            value = binding.value
            if value.type != binding.var.type:
                continue
            if call := calls.match(value):
                self._add_call(binding, call)
            elif isinstance(value, GetItem) and isinstance(fields := self._tensors.get(value.source), tuple):
                self._tensors[binding.var] = fields[value.index]
                self.aliases.add(binding)
            elif isinstance(same := self._tensors.get(value), Buffer):
                self._tensors[binding.var] = same
                self.aliases.add(binding)

    def buffers_of(self, var: Var) -> tuple[Buffer, ...]:
        found = self._tensors.get(var, ())
        return found if isinstance(found, tuple) else (found,)

    def add_like(self, buffer: Buffer, like: Buffer) -> None:
        """Gives `buffer` a variable of its own, with the name and device of the one that holds `like`."""
        var = self.atoms[like]
        assert isinstance(var, Var) and isinstance(var.type, TensorType)
        self.atoms[buffer] = Var(var.name, TensorType(buffer.shape, buffer.dtype, var.type.vdevice))

    def _new_buffer(self, like: Buffer, atom: Expr) -> Buffer:
        buffer = Buffer(f"t{len(self.atoms)}", like.shape, like.dtype)
        self.atoms[buffer] = atom
        return buffer

    def _add_call(self, binding: Binding, call: StagedCall) -> None:
        var, params = binding.var, call.kernel.buffers
        buffers: dict[Storage, Buffer] = {}
        for param, arg in zip(params, call.args, strict=False):
            known = self._tensors.get(arg)
            buffers[param] = self._tensors[arg] = known if isinstance(known, Buffer) else self._new_buffer(param, arg)
        outputs = dict(zip(params[len(call.args) :], call.outputs, strict=True))
        for own in (stage.buffer for stage in call.stages):
            type_ = outputs.get(own) or TensorType(own.shape, own.dtype, call.outputs[0].vdevice)
            buffers[own] = self._new_buffer(own, var if own in outputs and type_ == var.type else Var(var.name, type_))
            self.calls[buffers[own]], self.locations[buffers[own]] = call, binding.location
        results = tuple(buffers[output] for output in outputs)
        self._tensors[var] = results if isinstance(var.type, TupleType) else results[0]

        def resolve(node: scalars.Expr) -> scalars.Expr:
            if not isinstance(node, Load):
                return node
            buffer = buffers[node.buffer]
            atom = self.atoms[buffer]
            if isinstance(atom, Constant) and atom.data.size == 1 and index_dims(node.indices) is not None:
                return const(atom.data.item(), buffer.dtype)
            return Load(buffer, node.indices)

        self.stages[binding] = [
            replace(x, buffer=buffers[x.buffer], value=rewrite(x.value, resolve)) for x in call.stages
        ]
