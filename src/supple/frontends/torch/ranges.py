"""What an exported graph assumes about its dynamic sizes: their names, their ranges, and the guards met in tracing.

PyTorch traces as if no dynamic size were 0 or 1, to settle questions of layout and broadcasting that do not arise in
Supple. Those assumptions are dropped. All others are checked when the program runs.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sympy
from torch.export import ExportedProgram

from supple.frontends.torch.decompose import Tracer
from supple.frontends.torch.function import FunctionBuilder
from supple.frontends.torch.locations import is_torch_file

# PyTorch's functions that order or compare strides.
_ASKS_ABOUT_STRIDES = re.compile("stride|contiguous|channels_last|overlapping|^(should_swap|ge|__lt__)$")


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
        if allowed.lower.is_Integer and allowed.lower > (0 if size in named or not size.is_Symbol else 2):
            lower[symbol.name] = int(allowed.lower)
        if allowed.upper.is_Integer:
            upper[symbol.name] = int(allowed.upper)
    return {name: table for name, table in (("tir_var_lower_bound", lower), ("tir_var_upper_bound", upper)) if table}


@contextmanager
def checking_guards(builder: FunctionBuilder) -> Iterator[None]:
    """Checks the guards of the export, and those that decompositions add within this block."""
    scalars, environment = builder.importer.scalars, builder.importer.tracer.environment
    frozen, environment.frozen = environment.frozen, False  # a frozen one logs each new guard as ignored
    try:
        yield
    finally:
        environment.frozen = frozen
    for guard in environment.guards:
        if scalars.is_known(guard.expr) and not _is_about_layout(guard):
            scalars.require(guard.expr, f"the traced graph holds only where {scalars.describe(guard.expr)}")


def _is_about_layout(guard: Any) -> bool:
    frame, condition = guard.sloc.framework_loc, guard.expr
    if not is_torch_file(getattr(frame, "filename", "torch/")):
        return False
    if _ASKS_ABOUT_STRIDES.search(getattr(frame, "name", "")):
        return True
    if isinstance(condition, sympy.Ne):
        return any(side in (0, 1) for side in condition.args)
    if isinstance(condition, sympy.GreaterThan | sympy.LessThan | sympy.StrictGreaterThan | sympy.StrictLessThan):
        return bool(condition.lts in (0, 1) or (condition.lts == 2 and "=" in condition.rel_op))
    return False
