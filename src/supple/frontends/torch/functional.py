"""An exported program as a pure function: from arguments and the model's tensors to results and new values.

The pre-dispatch graph is used as it is. It is traced a second time, which costs more than all the rest, only if it has
a write that other values can see or runs under autocast.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node

from supple.errors import UnsupportedError
from supple.frontends.torch import aliasing
from supple.frontends.torch.assumptions import Assumption, assumed_by_calls
from supple.frontends.torch.corrections import eager_formulas
from supple.frontends.torch.decompose import Tracer, is_traced
from supple.frontends.torch.graphs import example_of
from supple.frontends.torch.mutation import needs_functionalising
from supple.frontends.torch.recurrent import eager_state_shapes
from supple.frontends.torch.tensors import obstacle
from supple.runtime import structure


class Functional:
    def __init__(self, exported: ExportedProgram, assumptions: Sequence[Assumption] = ()) -> None:
        self.program = program = _without_writes(exported)
        self.tracer, signature = Tracer.of(program.graph), program.graph_signature
        self.assumptions = [*assumptions, *assumed_by_calls(exported.graph_module, self.example)]
        self.specs = dict(zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
        self.arguments = [node for node, spec in self.specs.items() if spec.kind == InputKind.USER_INPUT]
        tensors = {**program.state_dict, **program.constants}
        self.held: dict[Node, torch.Tensor] = {
            node: x
            for node, spec in self.specs.items()
            if isinstance(x := tensors.get(spec.target or ""), torch.Tensor) and not obstacle(x, as_pairs=True)
        }
        """The model's parameters, buffers and other tensors."""
        self.sources: dict[Node, Hashable] = {node: identity(x) for node, x in self.held.items()}
        """What each input is, in any trace of the model: a tensor, or a place among the arguments."""
        self.sources |= {node: place for place, node in enumerate(self.arguments)}

        by_name = {spec.target or node.name: node for node, spec in self.specs.items()}
        outputs = list(enumerate(signature.output_specs))
        self.results = [at for at, spec in outputs if spec.kind == OutputKind.USER_OUTPUT]
        self.written = {by_name[spec.target]: at for at, spec in outputs if "MUTATION" in spec.kind.name}
        """For each input that is written to, the place of its new value among the graph's outputs."""
        self._check_written()

        copied, names = aliasing.copied_inputs(exported.graph), exported.graph_signature.input_specs
        given = (spec.arg.name for spec in names if spec.kind == InputKind.USER_INPUT)
        self.strided = {place for place, name in enumerate(given) if name in copied}
        """The places of the arguments for which the graph holds only with the example's layout."""

    @property
    def example(self) -> Any:
        return self.tracer.environment.backed_var_to_val

    def leaves(self) -> list[structure.Node]:
        """A node for each leaf of the model's result. Values are numbered in order."""
        outputs: Any = self.program.graph.output_node().args[0]
        found = [example_of(x) if isinstance(x := outputs[at], Node) else x for at in self.results]
        numbers = iter(range(len(found)))
        return [("value", next(numbers)) if is_traced(x) else ("constant", x) for x in found]

    def _check_written(self) -> None:
        for node in self.written:
            name = self.specs[node].target or node.name
            if reason := obstacle(example_of(node)):
                raise UnsupportedError(f"the model writes to {name}, but an executable cannot write to {reason}")
            storage = aliasing.storage_of(self.held[node]) if node in self.held else None
            if any(x is not node and x.users and aliasing.storage_of(t) == storage for x, t in self.held.items()):
                raise UnsupportedError(f"the model writes to {name}, whose memory another of its tensors shares")


def identity(x: torch.Tensor) -> Hashable:
    """Equal for tied weights."""
    return x.data_ptr() or id(x), x.dtype, x.shape, x.stride(), x.is_neg(), x.is_conj()


def _without_writes(program: ExportedProgram) -> ExportedProgram:
    """The program with no visible writes and with explicit casts."""
    graphs = [part.graph for part in program.graph_module.modules() if isinstance(part, GraphModule)]
    autocast = torch.ops.higher_order.wrap_with_autocast
    casts = any(node.args[2] for graph in graphs for node in graph.find_nodes(op="call_function", target=autocast))
    if not (casts or torch.is_autocast_enabled("cpu") or needs_functionalising(program.graph_module)):
        return program
    try:
        with aliasing.idle_dropout_as_alias(program.graph_module), eager_state_shapes(), eager_formulas():
            functional: ExportedProgram = program.run_decompositions({})
    except RuntimeError as error:
        raise UnsupportedError(f"PyTorch cannot remove the model's in-place operations: {error}") from error
    return functional
