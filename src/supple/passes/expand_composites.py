"""Puts the definition of each composite operator in place of its calls."""

from __future__ import annotations

from collections.abc import Iterator

from supple.errors import SuppleError
from supple.ir.builder import Bindings
from supple.ir.expr import Binding, Call, MatchCast
from supple.ir.module import Module
from supple.ir.relations import is_subtype
from supple.ir.walk import all_bindings, map_bindings
from supple.ops.composites.define import Expansion
from supple.passes.naming_sizes import SizeNames


def _is_composite(binding: Binding) -> bool:
    return isinstance(binding.value, Call) and binding.value.op.expand is not None


def expand_composites(module: Module) -> Module:
    names = SizeNames(module)

    def expanded(binding: Binding) -> Iterator[Binding]:
        if not _is_composite(binding):
            yield binding
            return
        assert isinstance(binding.value, Call)
        out, var = Bindings(binding.dataflow, binding.location), binding.var
        try:
            call = names.sized_call(binding.value, out)
            value = Expansion(out, names.fresh).of(call.op, call.arguments)
        except SuppleError as error:
            raise error.at(binding.location) from None
        if value.type != var.type:
            value = out.atom(value)
        out.emit(value if is_subtype(value.type, var.type) else MatchCast(value, var.type), var)
        for new in out.items:
            yield from expanded(new)

    bindings = (binding for function in module.graph_functions.values() for binding in all_bindings(function.body))
    return map_bindings(module, expanded) if any(map(_is_composite, bindings)) else module
