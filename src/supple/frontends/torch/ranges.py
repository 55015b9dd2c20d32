"""The names and the ranges of an exported graph's dynamic sizes."""

from __future__ import annotations

from typing import Any

from torch.export import ExportedProgram

from supple.frontends.torch.decompose import Tracer
from supple.frontends.torch.function import FunctionBuilder
from supple.frontends.torch.locations import is_torch_file


def size_names(tracer: Tracer) -> dict[Any, str]:
    """The name of each symbol that the user made with `torch.export.Dim`."""
    environment = tracer.environment
    names: dict[Any, str] = {}
    for symbol, sources in environment.var_to_sources.items():
        for source in sources:
            if (name := environment.source_name_to_debug_name.get(source.name, "")).isidentifier():
                names.setdefault(environment.replace(symbol), name)
    return names


def bounds(builder: FunctionBuilder, program: ExportedProgram) -> dict[str, dict[str, int]]:
    """The function's attributes for the ranges of its dynamic sizes."""
    named = size_names(builder.importer.tracer)
    lower, upper = {}, {}
    for size, symbol in builder.sizes.items():
        if (allowed := program.range_constraints.get(size)) is None:
            continue
        # A size that has no range of the user's is reported to start at 2.
        is_stated = allowed.lower.is_Integer and not _is_from_branch(builder.importer.tracer, size)
        if is_stated and allowed.lower > (0 if size in named or not size.is_Symbol else 2):
            lower[symbol.name] = int(allowed.lower)
        if allowed.upper.is_Integer:
            upper[symbol.name] = int(allowed.upper)
    return {name: table for name, table in (("tir_var_lower_bound", lower), ("tir_var_upper_bound", upper)) if table}


def _is_from_branch(tracer: Tracer, size: Any) -> bool:
    """Whether a branch of the model set the lower bound. The check of its guard names the line."""
    environment = tracer.environment
    origin = environment.var_to_range_sloc.get(size)
    places = (guard.sloc for guard in environment.guards if size in guard.expr.free_symbols)
    return (
        origin is not None
        and origin.lower in places
        and not is_torch_file(getattr(origin.lower.framework_loc, "filename", "torch/"))
    )
