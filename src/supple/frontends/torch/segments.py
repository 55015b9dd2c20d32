"""Imports the segments of a graph, and calls them on torch tensors.

A graph value is dense and row-major. A tensor whose axes lie in memory in another order, as in channels-last, crosses
as its permutation, so that it is not copied, and a result is given the strides that it has in eager.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch._prims_common import make_contiguous_strides_for
from torch.fx import GraphModule, Node

from supple.frontends.torch.decompose import Tracer
from supple.frontends.torch.function import FunctionBuilder, Input
from supple.frontends.torch.graphs import example_of, live_nodes, operator_name
from supple.frontends.torch.locations import location_of
from supple.frontends.torch.partition import Partition, Segment
from supple.frontends.torch.tensors import inverse, is_complex, memory_order, obstacle, real_form
from supple.frontends.torch.unsupported import Unsupported
from supple.ir.expr import Function, Tuple

Adapter = Callable[[Any], Any]

_COLLECTIVES = frozenset({"_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "c10d", "_dtensor"})


@dataclass(frozen=True)
class Imported:
    """A segment's function, and what is applied to some of its arguments and results, by position."""

    function: Function
    before: Mapping[int, Adapter]
    after: Mapping[int, Adapter]


def import_segments(
    module: GraphModule, names: Mapping[Node, str]
) -> tuple[Partition, dict[Segment, Imported], list[Unsupported]]:
    """Leaves collectives and unsupported calls to PyTorch, and imports the rest. `names` are the user's for inputs."""
    tracer = Tracer.of(module.graph)
    calls = [x for x in live_nodes(module.graph, module.graph.output_node().all_input_nodes) if x.op == "call_function"]
    collectives = {x for x in calls if isinstance(x.target, OpOverload) and x.target.namespace in _COLLECTIVES}
    unsupported = [
        Unsupported(node, operator_name(node), reason, location_of(node))
        for node in calls
        if node not in collectives and (reason := _cannot_cross(node))
    ]
    while True:
        count = len(unsupported)
        partition = Partition(module, collectives | {call.root for call in unsupported})
        imported = {segment: _import(module, segment, names, tracer, unsupported) for segment in partition.segments}
        if len(unsupported) == count:
            return partition, imported, sorted(unsupported, key=lambda call: call.root)


def _cannot_cross(node: Node) -> str | None:
    return (
        obstacle([example_of(x) for x in (node, *node.all_input_nodes)], as_pairs=True)
        if isinstance(node.target, OpOverload)
        else None
    )


def _import(
    module: GraphModule, segment: Segment, names: Mapping[Node, str], tracer: Tracer, unsupported: list[Unsupported]
) -> Imported:
    inputs = [Input(names.get(node, node.name), _held(node), _order(node)) for node in segment.inputs]
    builder = FunctionBuilder(tracer, inputs)
    values = {x: example_of(x) for node in segment.nodes for x in node.all_input_nodes}
    values.update(zip(segment.inputs, builder.values, strict=True))
    builder.importer.run(module, segment.nodes, values)
    unsupported += builder.importer.unsupported
    outputs = [] if builder.importer.unsupported else segment.outputs
    results = builder.results([values[node] for node in outputs], [_order(node) for node in outputs])
    return Imported(
        builder.finish(Tuple(tuple(results))),
        _by_position([_input_adapter(node) for node in segment.inputs]),
        _by_position([_result_adapter(node) for node in outputs]),
    )


def _held(node: Node) -> Any:
    """The example of what crosses the edge of a segment for `node`."""
    return real_form(example_of(node))


def _order(node: Node) -> tuple[int, ...] | None:
    example = _held(node)
    return memory_order(example) if isinstance(example, torch.Tensor) else None


def _by_position(adapters: Sequence[Adapter | None]) -> dict[int, Adapter]:
    return {position: adapter for position, adapter in enumerate(adapters) if adapter}


def _input_adapter(node: Node) -> Adapter | None:
    adapter = _real_input_adapter(node)
    if not is_complex(example_of(node)):
        return adapter
    return real_form if adapter is None else lambda x: adapter(real_form(x))


def _result_adapter(node: Node) -> Adapter | None:
    adapter = _real_result_adapter(node)
    if not is_complex(example_of(node)):
        return adapter
    # Detached, so that autograd does not take it for a view.
    return lambda x: torch.view_as_complex(x if adapter is None else adapter(x)).detach()


def _real_input_adapter(node: Node) -> Adapter | None:
    example, order = _held(node), _order(node)
    if isinstance(example, torch.SymInt):
        return None
    if not isinstance(example, torch.Tensor):
        dtype = torch.float64 if isinstance(example, torch.SymFloat) else torch.bool
        return partial(torch.scalar_tensor, dtype=dtype, device="cpu")
    if order is not None and list(order) != sorted(order):
        return lambda x: x.permute(order).contiguous()
    # Dynamo guards the strides of the graph's inputs, but a call in PyTorch may not give those that it was traced with.
    return None if order is not None and node.op == "placeholder" else torch.Tensor.contiguous


def _real_result_adapter(node: Node) -> Adapter | None:
    example, order = _held(node), _order(node)
    if not isinstance(example, torch.Tensor):
        return None if isinstance(example, torch.SymInt | int) else torch.Tensor.item
    shape, strides = tuple(example.shape), example.stride()
    # In place, because autograd does not let a caller write to a view that was made inside a function.
    if order is not None and all(isinstance(size, int) for size in (*shape, *strides)):
        is_plain = strides == make_contiguous_strides_for(shape)
        return None if is_plain else partial(torch.Tensor.as_strided_, size=shape, stride=strides)
    return None if order is None or list(order) == sorted(order) else partial(_permute_in_place, inverse(order))


def _permute_in_place(axes: Sequence[int], x: torch.Tensor) -> torch.Tensor:
    return x.as_strided_([x.shape[axis] for axis in axes], [x.stride(axis) for axis in axes])


def adapted(
    entry: Callable[..., Any], before: Mapping[int, Adapter], after: Mapping[int, Adapter]
) -> Callable[..., Any]:
    """`entry` with its adapters, which is `entry` itself if there are none."""
    if not before and not after:
        return entry

    def call(*given: Any) -> list[Any]:
        args = list(given)
        for position, adapter in before.items():
            args[position] = adapter(args[position])
        results = list(entry(*args))
        for position, adapter in after.items():
            results[position] = adapter(results[position])
        return results

    return call
