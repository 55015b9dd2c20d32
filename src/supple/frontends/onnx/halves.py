"""Computes float16 graphs in float32, as ONNX Runtime does on the CPU.

Published float16 models rely on it: the square in a spelled-out norm, for one, often exceeds 65,504. So a node takes
its float16 operands widened, and each float16 result remembers the float32 value behind it, which the next node takes
in its place. The rounded result stays unbound, and is computed only if an output or one of `_ROUNDING` needs it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from supple import ops
from supple.frontends.onnx.branches import Outcome, Values, and_then
from supple.frontends.onnx.folding import is_known
from supple.frontends.onnx.scope import Scope
from supple.ir.expr import Expr
from supple.ir.types import TensorType
from supple.ir.values import cast, dtype_of

# The operators that show what float16 holds, or store it, or give their operand's type to a result of another kind.
_ROUNDING = frozenset({
    "BitCast", "IsInf", "QuantizeLinear", "DequantizeLinear", "EyeLike", "Bernoulli", "RandomNormalLike",
    "RandomUniformLike", "If", "Loop", "Scan", "SequenceConstruct", "SequenceInsert", "SplitToSequence", "Optional",
    "OptionalGetElement", "LinearAttention",
})  # fmt: skip


def _has(x: Expr, dtype: str) -> bool:
    return isinstance(x.type, TensorType) and x.type.dtype == dtype


@dataclass
class Halves:
    """`_wide` has the float32 value behind each float16 one. The `_stated` ones were rounded at the model's wish."""

    _wide: dict[Expr, Expr] = field(default_factory=dict)
    _stated: set[Expr] = field(default_factory=set)

    def bind(self, scope: Scope, x: Expr) -> Expr:
        return x if x in self._wide else scope.bind(x)

    def _widened(self, scope: Scope, x: Expr) -> Expr:
        return scope.bind(self._wide[x] if x in self._wide else cast(x, "float32"))

    def _rounded(self, scope: Scope, x: Expr) -> Expr:
        if not _has(x, "float32"):
            return x
        wide = scope.bind(x)
        self._wide[rounded := cast(wide, "float16")] = wide
        return rounded

    def _cast(self, x: Expr, dtype: str) -> Expr:
        if dtype == dtype_of(x):
            return x
        if dtype != "float16" or is_known(x):
            return cast(x if x in self._stated else self._wide.get(x, x), dtype)
        # Arithmetic sees the precision that was asked for, but keeps its range.
        self._stated.add(result := cast(x, dtype))
        self._wide[result] = ops.where(ops.isinf(result), cast(x, "float32"), cast(result, "float32"))
        return result

    def run(
        self,
        scope: Scope,
        name: str,
        inputs: Values,
        ties: Callable[[int, int], bool],
        build: Callable[[Values], Outcome],
    ) -> Outcome:
        """The results of the operator `name`. `ties` says whether an input has to have the type of an output."""
        halves = {at: x for at, x in enumerate(inputs) if x is not None and _has(x, "float16")}

        def recast(inner: Scope, results: Values) -> Values:
            assert inputs[0] is not None and results[0] is not None
            return [self._cast(inputs[0], dtype_of(results[0]))]

        def narrowed(inner: Scope, results: Values) -> Values:
            return [
                self._rounded(inner, x) if x is not None and any(ties(half, at) for half in halves) else x
                for at, x in enumerate(results)
            ]

        if name in ("Cast", "CastLike") and isinstance(getattr(inputs[0], "type", None), TensorType):
            return and_then(scope, build(inputs), recast)
        if not halves or name in _ROUNDING or name == "Identity":
            return build(inputs)
        widened = [self._widened(scope, halves[at]) if at in halves else x for at, x in enumerate(inputs)]
        return and_then(scope, build(widened), narrowed)
