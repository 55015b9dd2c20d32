"""Makes equal constants one, so that functions that were imported apart hold each weight once."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from supple.ir.expr import Constant, Expr
from supple.ir.module import Module
from supple.ir.walk import map_bindings, operands, with_operands
from supple.runtime.origin import bytes_of

_SAMPLED_BYTES = 256


def share_constants(module: Module) -> Module:
    alike: dict[object, list[Constant]] = {}

    def shared(value: Expr) -> Expr:
        if not isinstance(value, Constant):
            return with_operands(value, tuple(map(shared, operands(value))))
        content = np.asarray(bytes_of(value.data))
        sample = content[:: len(content) // _SAMPLED_BYTES | 1].tobytes()
        known = alike.setdefault((value.type, sample), [])
        if (first := next((x for x in known if x is value or np.array_equal(bytes_of(x.data), content)), None)) is None:
            known.append(first := value)
        return first

    return map_bindings(module, lambda binding: [replace(binding, value=shared(binding.value))])
