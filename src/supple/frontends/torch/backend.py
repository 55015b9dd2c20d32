"""The back end of `torch.compile`.

AOTAutograd makes Dynamo's graph functional, applies mutations of inputs around it, and derives the backward graph. Each
graph is imported at once, so that Dynamo sees any guard that this adds. Its code is generated at its first call.

Dynamo wraps whatever a back end raises in an error of its own. So an error is raised by the first call instead, and
reaches the user as it is.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from typing import Any, NoReturn

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
from torch.autograd import forward_ad
from torch.fx import GraphModule, Node
from torch.utils.dlpack import from_dlpack

from supple.build import compile_for_calls
from supple.errors import FallbackWarning, SuppleError, SuppleTypeError, SuppleValueError, UnsupportedError
from supple.formats import format_named
from supple.frontends.torch.aliasing import remove_idle_dropout
from supple.frontends.torch.corrections import eager_formulas
from supple.frontends.torch.devices import choose_target, with_copies
from supple.frontends.torch.dynamo import input_names, weights_of
from supple.frontends.torch.exclusive import tracing_alone
from supple.frontends.torch.freeze import Entry, Frozen
from supple.frontends.torch.graphs import example_of
from supple.frontends.torch.interpolation import eager_interpolation
from supple.frontends.torch.overlap import guard_overlap
from supple.frontends.torch.partition import Segment
from supple.frontends.torch.saved import split_passes
from supple.frontends.torch.segments import Imported, adapted, import_segments
from supple.frontends.torch.unsupported import listing, refusal
from supple.ir.expr import Function
from supple.ir.module import Module
from supple.ir.types import TensorType
from supple.runtime.torch_bridge import has_tangent

_REMEDY = 'Without options={"fallback": False} these run in PyTorch.'


@dataclass(frozen=True)
class Options:
    freeze: bool = False
    fallback: bool = True
    target: Any = None
    pipeline: Any = None
    quantize: str | None = None  # which implies `freeze`

    @classmethod
    def parse(cls, options: Mapping[str, Any] | None, mode: str | None) -> Options:
        known = [field.name for field in fields(cls)]
        if mode not in (None, "default"):
            raise SuppleValueError(f"Supple has no mode {mode!r}; its options are {', '.join(known)}")
        for name, value in (options or {}).items():
            if name not in known:
                raise SuppleValueError(f"unknown option {name!r}; the options are {', '.join(known)}")
            if name in ("freeze", "fallback") and not isinstance(value, bool):
                raise SuppleTypeError(f"the option {name!r} is True or False, not {value!r}")
        parsed = cls(**(options or {}))
        return replace(parsed, freeze=True) if format_named(parsed.quantize) else parsed


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Entry:
    """What `torch.compile(model, backend="supple")` calls for each graph."""
    try:
        parsed = Options.parse(options, mode)
    except SuppleError as error:
        return _raising(error)

    def compile_graph(graph: GraphModule, *, inference: bool = False) -> Entry:
        weights = weights_of(graph) if inference and parsed.freeze else []
        return _compile_graph(graph, input_names(module, graph), weights, parsed)

    def compile_forward(graph: GraphModule, _: Sequence[Any], *, inference: bool = False) -> Any:
        guard_overlap(module, graph)
        return make_boxed_func(compile_graph(graph, inference=inference))

    def compile_backward(graph: GraphModule, _: Sequence[Any]) -> Any:
        return make_boxed_func(_keeping_tangents(compile_graph(graph), graph, parsed))

    remove_idle_dropout(module)
    with tracing_alone(), eager_interpolation(), eager_formulas():
        compiled = aot_autograd(
            fw_compiler=compile_forward,
            bw_compiler=compile_backward,
            partition_fn=split_passes,
            inference_compiler=partial(compile_forward, inference=True),
        )(module, example_inputs)
    return _keeping_tangents(compiled, module, parsed)


def _keeping_tangents(entry: Entry, graph: GraphModule, options: Options) -> Entry:
    """Leaves to PyTorch a call that forward-mode tangents may enter or leave, which tracing does not see."""
    makes_duals = any(getattr(node.target, "__name__", None) == "_make_dual" for node in graph.graph.nodes)

    def call(*args: Any) -> Any:
        if forward_ad._current_level < 0 or not (makes_duals or any(map(has_tangent, args))):
            return entry(*args)
        if not options.fallback:
            raise UnsupportedError(f"Supple does not compute forward-mode tangents. {_REMEDY}")
        warnings.warn("Supple leaves calls with forward-mode tangents to PyTorch", FallbackWarning, stacklevel=1)
        return graph(*args)

    return call


def _compile_graph(graph: GraphModule, names: Mapping[Node, str], weights: Sequence[Node], options: Options) -> Entry:
    partition, imported, unsupported = import_segments(graph, names)
    if unsupported and not options.fallback:
        return _raising(refusal(unsupported, _REMEDY))
    if unsupported:
        warnings.warn(f"Supple leaves these to PyTorch:{listing(unsupported)}", FallbackWarning, stacklevel=1)
    return partition.assemble(
        {
            segment: _entry(segment, part, [at for at, node in enumerate(segment.inputs) if node in weights], options)
            for segment, part in imported.items()
        }
    )


def _entry(nodes: Segment, part: Imported, weights: Sequence[int], options: Options) -> Entry:
    inputs, outputs = list(map(example_of, nodes.inputs)), list(map(example_of, nodes.outputs))

    def build(function: Function) -> Entry:
        target = choose_target(options.target, [*inputs, *outputs])
        executable = compile_for_calls(Module({"main": function}), target, options.pipeline, options.quantize)
        entry = with_copies(executable["main"], target, inputs, outputs)
        if any(isinstance(param.type, TensorType) for param in function.params):
            return entry
        # Results come in the kind of the arguments, and here there is none to go by. A clone can be resized.
        return lambda *sizes: [x if isinstance(x, int) else from_dlpack(x).clone() for x in entry(*sizes)]

    live = cache(lambda: adapted(build(part.function), part.before, part.after))

    def segment(*args: Any) -> Any:
        return live()(*args)

    if not weights:
        return segment
    frozen = Frozen(part, weights, build, segment)

    def frozen_segment(*args: Any) -> Any:
        return frozen(*args)

    return frozen_segment


def _raising(error: SuppleError) -> Callable[..., NoReturn]:
    def refuse(*args: Any) -> NoReturn:
        raise error.with_traceback(None)

    return refuse
