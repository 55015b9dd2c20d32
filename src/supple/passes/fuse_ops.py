"""Replaces the calls of staged kernels by calls of fewer, fused ones.

`kernel.fusion` decides what is stored, in what order, and what shares a kernel.
Fusion moves reads to later places, so it works on one run of bindings at a time, between those that may write to a
tensor. Kernels are named after what they fuse, and equal ones are merged.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from supple.ir.builder import Bindings
from supple.ir.expr import Binding, Block, Constant, GetItem, Tuple, Var
from supple.ir.module import Module
from supple.ir.types import TupleType
from supple.ir.walk import map_blocks, used_vars
from supple.kernel.expr import Buffer, Storage
from supple.kernel.fusion.grouping import Group, Grouper
from supple.kernel.fusion.layout import choose_layouts
from supple.kernel.fusion.storing import Stored, choose_stored
from supple.kernel.stmt import Allocate, Kernel, Stage
from supple.kernel.walk import read_buffers, substitute_body, unbound_symbols
from supple.nodes import Attrs, Names
from supple.ops.calls import call_kernel
from supple.passes.base import public_pass
from supple.passes.dead_code import remove_dead_code
from supple.passes.stage_graph import StageGraph
from supple.passes.staged_calls import StagedCalls, may_write

_LONGEST_NAME = 5  # operators


class _Kernels:
    """The fused kernels of a module, each once."""

    def __init__(self, module: Module) -> None:
        self.names = Names(module.functions)
        self.named: dict[str, Kernel] = {}
        self._known: dict[object, str] = {}

    def add(
        self, inputs: list[Buffer], outputs: list[Buffer], stages: list[Stage], operators: list[str], missed: list[str]
    ) -> str:
        temporaries = [stage.buffer for stage in stages if stage.buffer not in outputs]
        names = Names()
        renamed: dict[Storage, Buffer] = {
            buffer: replace(buffer, name=names.fresh(hint))
            for hint, buffers in (("x", inputs), ("out", outputs), ("t", temporaries))
            for buffer in buffers
        }
        body = substitute_body((*map(Allocate, temporaries), *stages), {}, renamed)
        params = tuple(renamed[buffer] for buffer in (*inputs, *outputs))
        if (params, body) not in self._known:
            name = self._known[params, body] = self.names.fresh("_".join(["fused", *operators[:_LONGEST_NAME]]))
            attrs = Attrs(in_bounds=True, operators=tuple(operators))
            self.named[name] = Kernel((*params, *unbound_symbols(body, params)), body, attrs, private=True)
        name = self._known[params, body]
        self.named[name] = self.named[name].noting(missed=missed)
        return name


class _Run:
    """Fuses bindings that write to no existing tensor. `live` holds the variables that are read after them."""

    def __init__(self, bindings: Sequence[Binding], live: set[Var], calls: StagedCalls, kernels: _Kernels) -> None:
        self.bindings, self.live, self.kernels = bindings, live, kernels
        self.graph = StageGraph(bindings, calls)
        self.kept: set[Binding] = set()  # bindings that stay as they are written
        self.needed: set[Buffer] = set()  # buffers that something other than their own kernel reads
        self.stored: dict[Buffer, Stored] = {}

    def fuse(self) -> list[Binding]:
        """The new bindings. `live` gains the variables that they read."""
        self._find_needed()
        grouper, order = self._group(self._stored())
        for group in dict.fromkeys(grouper.groups.values()):
            self.needed.update(_inputs(group))
        out = Bindings()
        for binding, buffer in order:
            out.dataflow, out.location = binding.dataflow, binding.location
            if buffer is None:
                out.items.append(binding if binding in self.kept else self._renaming(binding))
            elif (group := grouper.groups[buffer]).stages[-1].buffer == buffer:
                self._emit(group, out)
        self.live.update(var for binding in out.items for var in used_vars(binding.value))
        return out.items

    def _find_needed(self) -> None:
        graph = self.graph
        for binding in reversed(self.bindings):
            is_known, is_live = binding in graph.stages or binding in graph.aliases, binding.var in self.live
            # A reshape that has to exist as a tensor stays a call of its own, and later becomes an alias.
            is_reshape = binding in graph.stages and graph.calls[graph.stages[binding][0].buffer].is_reshape
            if not is_known or (is_live and is_reshape):
                self.kept.add(binding)
                self.live.update(used_vars(binding.value))
            elif is_live:
                self.needed.update(graph.buffers_of(binding.var))

    def _constants(self) -> set[Storage]:
        return {buffer for buffer, atom in self.graph.atoms.items() if isinstance(atom, Constant)}

    def _stored(self) -> dict[Buffer, list[Stage]]:
        """What to compute in the place of each stage that is stored."""
        graph, constants = self.graph, self._constants()
        chosen = choose_stored([stage for stages in graph.stages.values() for stage in stages], self.needed, constants)
        laid_out = choose_layouts([x.stage for x in chosen], self.needed, constants)
        aliased = {buffer for binding in self.kept for buffer in graph.buffers_of(binding.var)}
        for stored, stages in zip(chosen, laid_out, strict=True):
            for new in stages:
                self.stored[new.buffer], old = stored, stored.stage
                if (new.buffer != old.buffer and new.buffer not in self.needed) or new.buffer in aliased:
                    graph.add_like(new.buffer, old.buffer)
        return {x.stage.buffer: stages for x, stages in zip(chosen, laid_out, strict=True)}

    def _group(self, stored: dict[Buffer, list[Stage]]) -> tuple[Grouper, list[tuple[Binding, Buffer | None]]]:
        """Groups the stages, and lists in order what each binding leaves: stored buffers, or itself."""
        graph, grouper = self.graph, Grouper(self._constants())
        order: list[tuple[Binding, Buffer | None]] = []
        for binding in self.bindings:
            for stage in (new for old in graph.stages.get(binding, ()) for new in stored.get(old.buffer, ())):
                grouper.add(stage)
                order.append((binding, stage.buffer))
            is_renaming = binding in graph.aliases or isinstance(binding.var.type, TupleType)
            if binding in self.kept or (is_renaming and binding.var in self.live):
                for var in used_vars(binding.value) if binding in self.kept else [binding.var]:
                    for buffer in graph.buffers_of(var):
                        grouper.close(buffer)
                order.append((binding, None))
        return grouper, order

    def _renaming(self, binding: Binding) -> Binding:
        atoms = tuple(self.graph.atoms[buffer] for buffer in self.graph.buffers_of(binding.var))
        return replace(binding, value=Tuple(atoms) if isinstance(binding.var.type, TupleType) else atoms[0])

    def _emit(self, group: Group, out: Bindings) -> None:
        atoms, inputs = self.graph.atoms, _inputs(group)
        outputs = [stage.buffer for stage in group.stages if stage.buffer in self.needed]
        stored = [self.stored[stage.buffer] for stage in group.stages]
        # What does the most work comes first in the name, and gives the user's line.
        origins = sorted(
            (origin for x in stored for origin in x.origins), key=lambda x: not self.graph.calls[x].reduces
        )
        if self.graph.calls[origins[0]].reduces:
            out.location = self.graph.locations[origins[0]]
        operators = list(dict.fromkeys(name for origin in origins for name in self.graph.calls[origin].operators))
        name = self.kernels.add(inputs, outputs, group.stages, operators, [text for x in stored for text in x.missed])
        results = [var for buffer in outputs if isinstance(var := atoms[buffer], Var)]
        type_ = results[0].type if len(results) == 1 else TupleType(tuple(var.type for var in results))
        call = call_kernel(name, self.kernels.named[name], (atoms[buffer] for buffer in inputs), type_)
        whole = out.emit(call, results[0] if len(results) == 1 else "")
        for at, var in enumerate(results if len(results) > 1 else ()):
            out.emit(GetItem(whole, at), var)


def _inputs(group: Group) -> list[Buffer]:
    inside = {stage.buffer for stage in group.stages}
    return [x for x in read_buffers(tuple(group.stages)) if isinstance(x, Buffer) and x not in inside]


@public_pass
def fuse_ops(module: Module) -> Module:
    """Fuses calls of kernels that are maps and reductions, whether operators gave them or a person wrote them."""
    calls, kernels = StagedCalls(module), _Kernels(module)

    def fuse_block(block: Block) -> Block:
        runs = [list(run) for _, run in groupby(block.bindings, lambda binding: may_write(binding.value))]
        live = set(used_vars(block.result))
        fused = [_Run(run, live, calls, kernels).fuse() for run in reversed(runs)]
        return Block(tuple(binding for run in reversed(fused) for binding in run), block.result)

    return remove_dead_code(map_blocks(remove_dead_code(module), fuse_block).with_functions(kernels.named))
