"""Where a traced call and an eager one differ in whether the result shares its argument's memory.

That shows only once one of the two is written to. Dropout that drops nothing returns its argument, but is traced as a
copy, and `native_dropout` is the reverse. `.data` is not traced at all. `reshape` and `contiguous` copy or not by the
strides of their argument, which follow its sizes, or are the caller's.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from supple.errors import UnsupportedError
from supple.frontends.torch.graphs import example_of
from supple.frontends.torch.mutation import writes
from supple.frontends.torch.questions import Condition, compare
from supple.nodes import post_order

aten = torch.ops.aten

_BRANCH = re.compile("true|false|body|cond|subgraph|combine")
_DROPOUTS = (torch.nn.functional.dropout, torch.dropout, aten.dropout, aten.dropout.default)
_NATIVE_DROPOUTS = (torch.native_dropout, aten.native_dropout, aten.native_dropout.default)
_MAY_COPY = (
    aten.contiguous.default,
    aten.reshape.default,
    aten.reshape_as.default,
    aten.flatten.using_ints,
    aten.ravel.default,
)


def _idle_dropouts(module: GraphModule) -> Iterator[tuple[Node, Node]]:
    """Each call of dropout that drops nothing, and its argument."""

    def argument(input: Node, p: Any = 0.5, training: Any = True, inplace: Any = False, train: Any = True) -> Any:
        return input if p == 0 or not training or not train else None

    for name, part in module.named_modules():
        for node in part.graph.nodes if isinstance(part, GraphModule) else ():
            # A branch of `torch.cond` may not return its input. Another subgraph, such as a `no_grad` block, may.
            is_returned = _BRANCH.search(name) and any(user.op == "output" for user in node.users)
            if node.target in _DROPOUTS and not is_returned and (x := argument(*node.args, **node.kwargs)):
                yield node, x


def remove_idle_dropout(module: GraphModule) -> None:
    """For a graph of Dynamo's, before AOTAutograd removes its writes."""
    for node, x in _idle_dropouts(module):
        node.replace_all_uses_with(x)
        node.graph.erase_node(node)
    _recompile(module)


@contextmanager
def idle_dropout_as_alias(module: GraphModule) -> Iterator[None]:
    """For an exported graph, which may be the user's, and whose signature names its nodes."""
    calls = [(node, x, node.target, node.args, node.kwargs) for node, x in _idle_dropouts(module)]
    for node, x, *_ in calls:
        node.target, node.args, node.kwargs = aten.alias.default, (x,), {}
    _recompile(module)
    try:
        yield
    finally:
        for node, _, target, args, kwargs in calls:
            node.target, node.args, node.kwargs = target, args, kwargs
        _recompile(module)


def _recompile(module: GraphModule) -> None:
    for part in module.modules():
        if isinstance(part, GraphModule):
            part.recompile()


def call_as_in_eager(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Makes a call for a model that `torch.export` is tracing."""
    data: Any = torch.Tensor.data
    if function == data.__set__:
        raise UnsupportedError("torch.export cannot trace an assignment to a tensor's .data: use .copy_()")
    if function == data.__get__:
        return args[0].detach()
    if function in _NATIVE_DROPOUTS and args:
        return function(args[0].clone(), *args[1:], **kwargs)
    return function(*args, **kwargs)


def storage_of(x: torch.Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return int(x.untyped_storage()._cdata) if x.layout == torch.strided else id(x)


def copying_conditions(graph: Graph) -> Iterator[tuple[Node, Condition]]:
    """For each call whose copying or not a write makes visible, the conditions that decide it."""
    for node in _visible_copies(graph):
        yield from ((node, condition) for condition in _merging(example_of(node.all_input_nodes[0])))


def copied_inputs(graph: Graph) -> list[str]:
    """The names of the inputs whose strides may decide what a write reaches. Results inherit their operands' order."""
    sources = post_order(list(_visible_copies(graph)), lambda node: node.all_input_nodes)
    return [node.name for node in sources if node.op == "placeholder" and _storage(node) is not None]


def _visible_copies(graph: Graph) -> Iterator[Node]:
    written = [(node, _storage(node.kwargs.get("out", node.args[0]))) for node in graph.nodes if writes(node)]
    if not written:
        return
    last_reader = {_storage(x): node for node in graph.nodes for x in node.all_input_nodes}
    last_reader |= dict.fromkeys(map(_storage, graph.find_nodes(op="placeholder")), graph.output_node())
    for node in graph.nodes:
        if node.target in _MAY_COPY:
            source, result = _storage(node.args[0]), _storage(node)
            others = {source: result, result: source}
            if any(at > node and x in others and last_reader.get(others[x], at) > at for at, x in written):
                yield node


def _storage(node: Any) -> int | None:
    return storage_of(x) if isinstance(node, Node) and isinstance(x := example_of(node), torch.Tensor) else None


def _merging(x: torch.Tensor) -> Iterator[Condition]:
    """Whether each two neighbouring axes could be viewed as one."""
    axes = [(size, stride) for size, stride in zip(x.shape, x.stride(), strict=True) if str(size) != "1"]
    gaps = [compare(outer, "==", size * stride) for (_, outer), (size, stride) in itertools.pairwise([*axes, (1, 1)])]
    if any(gap.lhs.expand() != gap.rhs.expand() for gap in gaps):
        yield from (*(compare(size, "==", 1) for size, _ in axes), *gaps)
