"""Lets products and attention read narrow or gathered operands in place, however their decoding is spelled.

A *view* is a chain of maps that starts at codes which the program is given, such as int8 weights, or at a lookup, such
as pages of keys or chosen experts. It is composed into the product that reads it, so that only the codes come from
memory. A lookup in a view takes it in too, and decodes only the rows that it reads.
"""

from __future__ import annotations

from dataclasses import replace

from supple import arith, dtypes
from supple.arith import Dim
from supple.kernel.bounds import is_safe
from supple.kernel.expr import Apply, Expr, Load, Storage
from supple.kernel.fusion.graph import Graph, is_shallow, value_at
from supple.kernel.operands import Operand
from supple.kernel.patterns import Attention, Contraction, heavy_form
from supple.kernel.scalar import select
from supple.kernel.stmt import Stage
from supple.kernel.walk import index_dims, loads, reductions, replace_nodes, rewrite, symbols_in

_TYPICAL_SIZE = 128


def compose_views(graph: Graph) -> None:
    views: dict[Storage, Stage] = {}
    for stage in list(graph.stages.values()):
        read = [load for load in loads(stage.value) if load.buffer in views]
        if reductions(stage.value):
            if read and (form := heavy_form(stage)):
                _compose_into_operands(graph, stage, form, {x: views[x.buffer] for x in read})
            continue
        inlined: dict[Expr, Expr] = {x: value for x in read if (value := value_at(views[x.buffer], x)) is not None}
        if gathers := [x for x in read if x in inlined and index_dims(x.indices) is None]:
            value = replace_nodes(stage.value, {x: inlined[x] for x in gathers})
            graph.update(stage.buffer, value, (x.buffer for x in gathers))
        if inlined or any(_starts_view(graph, load) for load in loads(stage.value)):
            value = rewrite(replace_nodes(stage.value, inlined), _eager)
            if is_shallow(value) and _is_view(graph, stage, Operand.match(value)):
                views[stage.buffer] = replace(stage, value=value)


def _is_view(graph: Graph, stage: Stage, operand: Operand | None) -> bool:
    """An embedding plus a layer's result is none: beside its codes, a view reads only smaller tensors or more codes."""
    if operand is None or not _starts_view(graph, operand.codes):
        return False
    others = (part for part in operand.parts if not _starts_view(graph, part))
    return all(_typical(part.buffer.size) < _typical(stage.buffer.size) for part in others)


def _starts_view(graph: Graph, load: Load) -> bool:
    is_given = load.buffer not in graph.stages and load.dtype not in ("float32", "float64")
    return is_given or index_dims(load.indices) is None


def _eager(node: Expr) -> Expr:
    """A choice that needs no masks, as that between the halves of a byte."""
    is_lazy = isinstance(node, Apply) and node.op == "if_then_else"
    return select(*node.operands) if is_lazy and all(map(is_safe, node.operands)) else node


def _elements(load: Load) -> Dim:
    """How many it reads, over all axes."""
    return arith.product(axis.extent for axis in arith.symbols_of(symbols_in(load)) if axis.stop is not None)


def _typical(size: Dim) -> int:
    return int(arith.evaluate(size, dict.fromkeys(arith.symbols(size), _TYPICAL_SIZE)))


def _pays(graph: Graph, form: Contraction | Attention, operand: Operand, view: Operand) -> bool:
    """Whether to read `view` in place of the stored `operand`."""
    stored, elements = operand.codes.buffer, _typical(_elements(operand.codes))
    if isinstance(form, Contraction) and elements > _typical(stored.size):
        return False  # the windows of a convolution would decode each element several times
    is_packed = view.codes.buffer in graph.constants and all(
        x.stop is None or x in form.batch for x in symbols_in(*view.lookups)
    )
    if not is_packed:
        # What meets packed weights is read many times over, and so is the smaller of two operands that are not packed.
        others = [other.codes for other in form.operands if other is not operand]
        is_reread = any(x.buffer in graph.constants or elements < _typical(_elements(x)) for x in others)
        if operand is form.query if isinstance(form, Attention) else is_reread:
            return False
    sizes = [_typical(x.size) * dtypes.itemsize(x.dtype) for x in (view.codes.buffer, stored)]
    return bool(view.lookups) or view.codes.dtype != stored.dtype or sizes[0] < sizes[1]


def _compose_into_operands(graph: Graph, stage: Stage, form: Contraction | Attention, views: dict[Load, Stage]) -> None:
    for operand in form.operands:
        codes = operand.codes
        value = value_at(views[codes], codes) if codes in views else None
        if value is None or (view := Operand.match(value)) is None or not _pays(graph, form, operand, view):
            continue
        composed = replace(stage, value=replace_nodes(stage.value, {codes: value}))
        if heavy_form(composed):
            stage = graph.update(stage.buffer, composed.value, [codes.buffer])
        else:
            graph.missed[stage.buffer].append("decoding in place: an operand takes too many steps, and is stored first")
