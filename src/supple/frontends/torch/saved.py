"""Splits a training graph into its two passes, and chooses the layout of what the first saves for the second.

Convolutions run fastest with the channels last. Nothing else sees a saved tensor, so one that follows from a
convolution keeps that order, and neither pass transposes it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch.partitioners import default_partition
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from supple.frontends.torch.graphs import is_view
from supple.frontends.torch.tensors import memory_order

aten = torch.ops.aten

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_FEWEST_CHANNELS = 8
_ALIASES = (aten.detach.default, aten.alias.default)


def split_passes(joint: GraphModule, inputs: Sequence[Any], **options: Any) -> tuple[GraphModule, GraphModule]:
    forward, backward = default_partition(joint, inputs, **options)
    output, images = forward.graph.output_node(), _images(forward)
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    visible, copies = set(map(_origin, results[: options["num_fwd_outputs"]])), dict[Node, Node]()
    given = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    first_call = next(node for node in backward.graph.nodes if node.op != "placeholder")
    for at, node in enumerate(results):
        image = _origin(node)
        if image in visible or image not in images or node.name not in given or not _is_dense_and_unshared(image):
            continue
        if image not in copies:
            with detect_fake_mode([old := image.meta["val"]]):  # type: ignore[union-attr]
                new = old.clone(memory_format=_CHANNELS_LAST[old.ndim])
            copies[image] = _copy(output, image, _CHANNELS_LAST[old.ndim], new)
        results[at] = copies[image]
        saved = given[node.name]
        restored = _copy(first_call, saved, torch.contiguous_format, saved.meta["val"])
        saved.replace_all_uses_with(restored, restored.__ne__)
        saved.meta["val"] = copies[image].meta["val"]
    output.args = (tuple(results),)
    forward.recompile()
    backward.recompile()
    return forward, backward


def _origin(node: Any) -> Any:
    while isinstance(node, Node) and node.target in _ALIASES:
        node = node.args[0]
    return node


def _is_dense_and_unshared(node: Node) -> bool:
    has_views = any(is_view(x) and x.target not in _ALIASES for x in (node, *node.users))
    return not has_views and memory_order(node.meta["val"]) == tuple(range(node.meta["val"].ndim))


def _copy(before: Node, source: Node, layout: torch.memory_format, example: torch.Tensor) -> Node:
    with before.graph.inserting_before(before):
        copy = before.graph.call_function(aten.clone.default, (source,), {"memory_format": layout})
    copy.meta["val"] = example
    return copy


def _images(module: GraphModule) -> set[Node]:
    """The results of convolutions, and what follows from them with the same channels."""
    channels: dict[Node, Any] = {}
    for node in module.graph.nodes:
        example = node.meta.get("val")
        first = example[0] if isinstance(example, tuple | list) and example else example
        if not isinstance(first, torch.Tensor) or first.ndim not in _CHANNELS_LAST or not first.is_cpu:
            continue
        count = first.shape[1]
        follows = any(statically_known_true(channels[x] == count) for x in node.all_input_nodes if x in channels)
        if follows or (node.target is aten.convolution.default and statically_known_true(count >= _FEWEST_CHANNELS)):
            channels[node] = count
    return {node for node in channels if isinstance(node.meta["val"], torch.Tensor)}
