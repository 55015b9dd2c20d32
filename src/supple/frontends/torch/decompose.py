"""Rewrites one call that no converter takes in terms of other operators.

Nothing is decomposed ahead of time, so whatever has a converter stays whole: matmul, convolution, attention, softmax
and the norms. A rule is looked up in the table below, then in the operator's own composite kernel, and last among
PyTorch's reference decompositions. It is traced on the call's fake arguments, once for each distinct signature.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from supple.frontends.torch.convert import Declined
from supple.frontends.torch.exclusive import tracing_alone
from supple.frontends.torch.mutation import is_composite, needs_functionalising
from supple.frontends.torch.scalars import SYMBOLIC, expression

Rule = Callable[..., Any]
AnyRule = TypeVar("AnyRule", bound=Rule)

_RULES: dict[str, Rule] = {}


def decomposes(*operators: OpOverload[..., Any] | str) -> Callable[[AnyRule], AnyRule]:
    """Registers a function over torch tensors as the rule for overloads, or their names. It may raise `Declined`."""

    def register(rule: AnyRule) -> AnyRule:
        _RULES.update({op if isinstance(op, str) else op._name: rule for op in operators})
        return rule

    return register


def rule_for(op: OpOverload[..., Any]) -> Rule | None:
    # An operator that has a kernel beside its composite one, as `silu_backward` does, is traced as itself.
    is_spelled_out = is_composite(op) and not torch._C._dispatch_has_kernel_for_dispatch_key(op._name, "CPU")
    return _RULES.get(op._name) or (op.decompose if is_spelled_out else decomposition_table.get(op))


def is_traced(x: object) -> bool:
    """Whether an argument is an input of a traced rule, rather than a constant in it."""
    return isinstance(x, (torch.Tensor, *SYMBOLIC))


class Tracer:
    """Traces rules in the fake mode of one graph, so that their sizes are that graph's symbols."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self.mode = mode
        self._traces: dict[Hashable, GraphModule] = {}

    @classmethod
    def of(cls, graph: Graph) -> Tracer:
        examples = (x for node in graph.nodes for x in tree_leaves(node.meta.get("val")))
        modes = (x.fake_mode for x in examples if isinstance(x, FakeTensor) and x.fake_mode.shape_env is not None)
        return cls(next(modes, None) or FakeTensorMode(shape_env=ShapeEnv()))

    @property
    def environment(self) -> ShapeEnv:
        assert self.mode.shape_env is not None
        return self.mode.shape_env

    def trace(self, rule: Rule, args: Sequence[Any], kwargs: dict[str, Any]) -> GraphModule:
        """A functional graph with an input for each leaf of the arguments that `is_traced`."""
        leaves, structure = tree_flatten((args, kwargs))
        key = (rule, structure, *map(_signature, leaves))
        if key in self._traces:
            return self._traces[key]

        def flat_rule(*inputs: Any) -> Any:
            pending = iter(inputs)
            args, kwargs = tree_unflatten([next(pending) if is_traced(x) else x for x in leaves], structure)
            result = rule(*map(_plain, args), **{name: _plain(x) for name, x in kwargs.items()})
            if result is NotImplemented:
                raise Declined("these arguments")
            return tuple(result) if isinstance(result, tuple | list) else result

        inputs, symbols = list(filter(is_traced, leaves)), len(self.environment.var_to_range)
        graph = self._record(flat_rule, inputs)
        if needs_functionalising(graph):
            graph = self._record(dispatch_functionalize(flat_rule, FunctionalTensorMode()), inputs)
        if len(self.environment.var_to_range) == symbols:  # a value that depends on data belongs to this one call
            self._traces[key] = graph
        return graph

    def _record(self, function: Rule, inputs: list[Any]) -> GraphModule:
        fresh_sizes = self.environment.ignore_fresh_unbacked_symbols()
        with (
            tracing_alone(),
            self.mode,
            fresh_sizes,
            enable_python_dispatcher(),
            torch.no_grad(),
            torch._C._DisableAutocast(),
        ):
            # The tracer tells inputs apart by identity, and one tensor may be passed twice.
            distinct = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
            try:
                return make_fx(function)(*distinct)
            except (RuntimeError, AssertionError, TypeError, ValueError, IndexError) as error:
                raise Declined(f"these arguments ({str(error).strip().partition(chr(10))[0]})") from error


def _plain(argument: Any) -> Any:
    """FX's lists are immutable, and some rules write to theirs."""
    return list(argument) if isinstance(argument, list) else argument


def _signature(x: Any) -> Hashable:
    if isinstance(x, torch.Tensor):
        return x.dtype, *map(_signature, (*x.shape, *x.stride(), x.storage_offset()))
    return (type(x).__name__, expression(x)) if isinstance(x, SYMBOLIC) else repr(x)
