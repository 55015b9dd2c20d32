"""Traces the functions of `llm.program` into one module, whose sizes are all symbolic."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.export import Dim

from supple.frontends.torch.export import from_torch
from supple.ir.expr import Function
from supple.ir.module import Module
from supple.llm.compiling.steps import Encode, Step
from supple.llm.program import Layout, Traits
from supple.nodes import Attrs
from supple.passes.share_constants import share_constants
from supple.passes.sink_casts import sink_casts


def _integers(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.int64)


def _step(step: Step, traits: Traits) -> Module:
    # No example size is 0 or 1, which PyTorch would take for a constant.
    rows, new, any_size = 2, min(traits.longest_piece, 3), Dim.DYNAMIC
    each_row, tokens = {0: Dim.AUTO}, {0: Dim.AUTO, 1: any_size} if new > 1 else {0: Dim.AUTO}
    table = {0: Dim.AUTO, 1: Dim.AUTO}

    def zeros(layout: Layout, *first: int) -> torch.Tensor:
        return torch.from_numpy(np.zeros((*first, *layout.shape), layout.dtype))

    def cache(layout: Layout) -> torch.Tensor:
        return zeros(layout, 32).transpose(0, 1).contiguous()

    source = traits.source_length if traits.source_features else 5
    slots = [_integers(rows, size) for size in (new, 6, source, *[4] * len(traits.windows))]
    own, others = (
        [{1: Dim(name)}] * len(x) for name, x in (("slots", traits.caches), ("sources", traits.source_caches))
    )
    arguments: list[tuple[Any, Any]] = [
        (_integers(rows, new), tokens),
        (_integers(rows), each_row),
        (_integers(2), {0: any_size}),
        (slots, [tokens, *[table] * (len(slots) - 1)]),
        (_integers(rows), each_row),
        ([zeros(layout, rows) for layout in traits.states], [each_row] * len(traits.states)),
        (list(map(cache, (*traits.caches, *traits.source_caches))), own + others),
    ]
    examples, shapes = zip(*arguments, strict=True)
    return from_torch(step, examples, dynamic_shapes=shapes)


def _encode(step: Step, traits: Traits) -> Module:
    if traits.source_features:
        return from_torch(Encode(step.model), (torch.zeros(1, *traits.source_features),))
    return from_torch(Encode(step.model), (_integers(1, 5),), dynamic_shapes=({1: Dim.DYNAMIC},))


def _flat(function: Function) -> Function:
    """Without PyTorch's lists of arguments, a call runs no Python."""
    attrs = {name: value for name, value in function.attrs.items() if name not in ("inputs", "outputs")}
    return replace(function, attrs=Attrs(attrs))


def export(step: Step, traits: Traits) -> Module:
    """Weights keep their stored type, and each is held once."""
    parts = {"step": _step(step, traits)} | ({"encode": _encode(step, traits)} if traits.has_encoder else {})
    functions = {name: _flat(part.graph_functions["main"]) for name, part in parts.items()}
    return sink_casts(share_constants(Module(functions)))
