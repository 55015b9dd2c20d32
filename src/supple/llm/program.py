"""Compiles a language model into three functions around one `forward`, so that they share its code and weights.

Each takes the arguments of `forward`. "logits" returns its result, and "greedy" and "sample" a token for each row, as
`[batch, 1]`. "sample" takes its temperature, top-k, top-p and random numbers first, and gives -1 for a row that has no
probabilities.
"""

from __future__ import annotations

from dataclasses import dataclass

from transformers import PreTrainedModel

from supple import arith, ops, pipeline
from supple.arith import Symbol
from supple.compiler import compile
from supple.ir.builder import BlockBuilder
from supple.ir.expr import Expr, Function, Var
from supple.ir.module import Module
from supple.ir.types import PrimType, TensorType
from supple.ir.values import dtype_of, shape_of
from supple.llm.appends import caches_of, write_in_place
from supple.llm.export import export_forward
from supple.llm.sampling import draw
from supple.passes.base import Pass
from supple.passes.sink_casts import sink_casts
from supple.runtime.executable import Executable


@dataclass(frozen=True)
class Program:
    executable: Executable
    caches: tuple[tuple[tuple[int, ...], str], ...]  # the shape, less the batch, and the dtype of each
    choices: int  # logits for each position
    capacity: int  # positions in a cache
    # What `probes` finds out:
    reach: int = 0  # positions that the model itself has, of those
    takes_padding: bool = False  # whether rows of different lengths can run together
    uncached_token: int | None = None  # a row is computed again from this token on, at every step


def passes() -> list[Pass]:
    """The default pipeline, with weights kept in their type and caches written in place."""
    return [
        sink_casts,
        *pipeline.library_dispatch_passes(),
        *pipeline.legalize_passes(),
        write_in_place,
        *pipeline.dataflow_lower_passes(),
        *pipeline.finalize_passes(),
    ]


def build_module(forward: Function) -> Module:
    builder = BlockBuilder()
    callee = builder.add_func(forward, "forward")

    def parameters() -> list[Var]:
        return [Var(param.name, param.type) for param in forward.params]

    def last_logits(params: list[Var]) -> Expr:
        return ops.take(callee(*params), -1, 1)

    with builder.function("logits", params := parameters()):
        builder.emit_func_output(callee(*params))
    with builder.function("greedy", params := parameters()):
        builder.emit_func_output(ops.argmax(last_logits(params), 1, True))

    params, top_k = parameters(), Symbol("top_k")
    temperature, top_p = (Var(name, TensorType((), "float64")) for name in ("temperature", "top_p"))
    uniform = Var("uniform", TensorType((shape_of(params[0])[0], 1), "float64"))
    with builder.function(
        "sample", [temperature, Var("candidates", PrimType("int64", top_k)), top_p, uniform, *params]
    ):
        builder.emit_func_output(draw(last_logits(params), temperature, top_k, top_p, uniform))
    return builder.get()


def compile_model(model: PreTrainedModel, capacity: int, quantize: str | None) -> Program:
    forward = export_forward(model, capacity)
    caches = tuple(
        (tuple(arith.evaluate(size, {}) for size in shape_of(x)[1:]), dtype_of(x)) for x in caches_of(forward)
    )
    choices = arith.evaluate(shape_of(forward.body.result)[-1], {})
    executable = compile(build_module(forward), target="llvm", pipeline=passes(), quantize=quantize)
    return Program(executable, caches, choices, capacity)
