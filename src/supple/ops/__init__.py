"""Each operator, defined once. Importing this package fills `ir.expr.OPERATORS`.

It also gives each operator under its name, for building graphs: `ops.add(x, y)`, `ops.nn.relu(x)`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from supple.ir.expr import OPERATORS, Call
from supple.ops import (  # noqa: F401 (imported for the operators that they register)
    activations,
    arithmetic,
    attention,
    attention_gradients,
    caches,
    calls,
    composites,
    contraction,
    convolution,
    convolution_gradients,
    creation,
    devices,
    filled_attention,
    indexing,
    linear_algebra,
    log_probabilities,
    memory,
    normalization,
    pooling,
    quantized,
    reductions,
    resampling,
    reshaping,
    resizing,
    rounding,
    sampling,
    scan,
    scatter,
    searching,
    sizes,
    slicing,
    sorting,
    suppression,
    trees,
    unary,
)


@dataclass(frozen=True)
class _Namespace:
    prefix: str

    def __getattr__(self, name: str) -> Callable[..., Call]:
        if self.prefix + name not in OPERATORS:
            raise AttributeError(f"there is no operator {self.prefix}{name}")
        return OPERATORS[self.prefix + name]


nn = _Namespace("nn.")
image = _Namespace("image.")
vision = _Namespace("vision.")

# Not a `def`: within a cycle of imports, mypy reads those only after the top-level uses of `ops.add` that need them.
__getattr__: Callable[[str], Callable[..., Call]] = _Namespace("").__getattr__
