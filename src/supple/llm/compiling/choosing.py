"""The functions that choose tokens on a GPU, so that a step sends back a number for each row, and not its logits.

They follow `llm.scores`, so a seed gives the CPU's tokens, as far as the logits round alike.
"""

from __future__ import annotations

from typing import Any

from supple import ops
from supple.arith import Symbol
from supple.ir.expr import Function
from supple.ir.tracing import trace
from supple.ir.types import TensorType
from supple.llm.program import Draw


def likeliest(logits: Any) -> Any:
    return ops.argmax(ops.squeeze(logits, 1), -1)


def sample(logits: Any, draws: Any) -> Any:
    """It gives -1 for a row that cannot be sampled."""
    scores, count = ops.astype(ops.squeeze(logits, 1), "float64"), logits.type.shape[-1]
    temperature, top_k, top_p, min_p, uniform = (ops.narrow(draws, 1, at, 1) for at in range(len(Draw._fields)))
    order = ops.argsort(ops.squeeze(logits, 1), -1, descending=True, dtype="int64")
    ranked, peak = ops.gather_elements(scores, order, 1), ops.max(scores, -1, keepdims=True)
    last = ops.astype(ops.where(ops.logical_and(top_k > 0, top_k < count), top_k - 1, count - 1), "int64")
    weights = ops.where(ranked >= ops.gather_elements(ranked, last, 1), ops.exp((ranked - peak) / temperature), 0)
    before = ops.cumsum(weights, 1, exclusive=True)
    in_nucleus = ops.logical_or(top_p >= 1, before < top_p * ops.sum(weights, -1, keepdims=True))
    weights = ops.where(ops.logical_and(in_nucleus, weights >= min_p), weights, 0)
    # Within a nucleus the draw goes by rank, and otherwise by token.
    by_token = ops.where(
        scores >= ops.min(ops.where(weights > 0, ranked, peak), -1, keepdims=True),
        ops.exp((scores - peak) / temperature),
        0,
    )
    sums = ops.cumsum(ops.where(top_p < 1, weights, by_token), 1)
    is_past = sums > uniform * ops.narrow(sums, 1, count - 1, 1)
    place = ops.argmax(ops.astype(is_past, "int32"), -1, keepdims=True)
    token = ops.where(top_p < 1, ops.gather_elements(order, place, 1), place)
    return ops.squeeze(ops.where(ops.isfinite(peak), token, -1), 1)


def choosing_functions(choices: int) -> dict[str, Function]:
    rows = Symbol("rows")
    logits, draws = TensorType((rows, 1, choices), "float32"), TensorType((rows, len(Draw._fields)), "float64")
    traced = {"likeliest": trace(likeliest, logits), "sample": trace(sample, logits, draws)}
    return {name: module.graph_functions["main"] for name, module in traced.items()}
