"""Questions about the nodes of an FX graph whose `meta["val"]` holds the traced values."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from supple.frontends.torch.mutation import is_composite, writes
from supple.frontends.torch.random import is_draw
from supple.frontends.torch.scalars import SYMBOLIC

aten = torch.ops.aten

ITEMS = frozenset({aten._local_scalar_dense.default, aten.item.default, aten.is_nonzero.default})
_SHAPE_QUERIES = frozenset({aten.sym_size, aten.sym_numel, aten.sym_stride, aten.sym_storage_offset})
# What these record or assert is already in the traced values.
_BOOKKEEPING = frozenset({
    aten._assert_tensor_metadata.default, torch._C._set_grad_enabled,
    torch.ops.profiler._record_function_enter_new.default, torch.ops.profiler._record_function_exit._RecordFunction,
})  # fmt: skip


def example_of(node: Node) -> Any:
    return node.meta.get("val")


def is_size_arithmetic(node: Node) -> bool:
    """Whether it gives a scalar whose symbolic expression says all that there is to say about it."""
    if node.op != "call_function" or not isinstance(example_of(node), (*SYMBOLIC, int, float)):
        return False
    if isinstance(node.target, OpOverload):
        return node.target.overloadpacket in _SHAPE_QUERIES
    return node.target is not operator.getitem and not isinstance(node.target, HigherOrderOperator)


def is_view(node: Node) -> bool:
    """Whether it always shares the memory of its first argument."""
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    # A Python number may stand for the argument.
    op = node.target
    return isinstance(op, OpOverload) and op.is_view and not is_composite(op) and isinstance(node.args[0], Node)


def squeezed_sizes(node: Node) -> list[torch.SymInt]:
    """The dynamic sizes that a call would squeeze out if they were 1, and that its example keeps."""
    if getattr(node.target, "overloadpacket", None) not in (aten.squeeze, aten.squeeze_copy):
        return []
    source, *rest = node.args
    assert isinstance(source, Node)
    shape, axes = example_of(source).shape, rest[0] if rest else node.kwargs.get("dim")
    sizes = shape if axes is None or not shape else [shape[axis] for axis in tree_leaves(axes)]
    return [size for size in sizes if isinstance(size, torch.SymInt) and size.node.hint != 1]


def _has_effect(node: Node) -> bool:
    op = node.target
    if node.op != "call_function" or op in _BOOKKEEPING:
        return False
    if isinstance(op, OpOverload):
        return not op._schema.returns or writes(node) or is_draw(op) or node.is_impure(impure_random=False)
    return isinstance(op, HigherOrderOperator) or node.is_impure()


def live_nodes(graph: Graph, results: Iterable[Node]) -> list[Node]:
    """In order, the nodes that the results depend on, or that have an effect: an assertion, a write, a random draw."""
    live = set(results)
    for node in reversed(graph.nodes):
        # Later sizes may mention the symbol that an item gives, without a path from the node itself.
        if node in live or _has_effect(node) or node.target in ITEMS:
            live.update((node, *node.all_input_nodes))
    return [node for node in graph.nodes if node in live]


def operator_name(node: Node) -> str:
    op = node.target
    if isinstance(op, HigherOrderOperator):
        # These wrap an operator that mutates or has another effect, and that is the one that the user knows.
        wrapped = next((x for x in node.args if isinstance(x, OpOverload)), None)
        return str(wrapped) if wrapped else f"higher_order.{op.__name__}"
    return str(op) if isinstance(op, OpOverload | str) else getattr(op, "__name__", str(op))
