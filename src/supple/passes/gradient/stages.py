"""The gradient of a kernel that consists of stages, and so of any operator that element rules define.

First each reduction gets a stage of its own. Then, last stage first, each load gets its share of its stage's gradient,
summed by element. Each step is a small kernel, and fusion puts those together again. What the forward kernel
kept to itself is computed again where it is needed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from supple import dtypes, ops
from supple.arith import Symbol
from supple.ir.expr import Expr as Value
from supple.ir.values import cast as cast_value
from supple.ir.values import dtype_of
from supple.kernel.expr import Buffer, Expr, Load, Reduce, Storage
from supple.kernel.scalar import apply, cast, const, if_then_else, indices, select
from supple.kernel.stmt import Body, Kernel, Stage
from supple.kernel.tensor import index_space
from supple.kernel.walk import loads, reductions, replace_nodes, substitute, symbols_in
from supple.nodes import Names
from supple.passes.gradient.scalars import change_of, is_evaluated
from supple.passes.gradient.transpose import summed_by_element

Launch = Callable[[Body, Buffer, Callable[[Buffer], Value]], Value]
"""Binds a call of a kernel that has this body and fills this buffer, given the value of each buffer that it reads."""


class StageGradient:
    """`values` are those of the kernel's buffers, results included."""

    def __init__(self, kernel: Kernel, values: Sequence[Value], launch: Launch) -> None:
        self._buffers, self._launch = kernel.buffers, launch
        self._values: dict[Storage, Value] = dict(zip(kernel.buffers, values, strict=True))
        written = [stmt for stmt in kernel.body if isinstance(stmt, Stage)]
        self._names = Names(buffer.name for buffer in (*kernel.buffers, *(stage.buffer for stage in written)))
        self._stages: dict[Storage, Stage] = {}
        self._constant: set[Storage] = set()  # what cancels out
        for stage in written:
            self._add(stage)

    def of_inputs(self, wanted: Collection[int], of_results: Sequence[Value | None]) -> list[Value | None]:
        """The gradient of each input, or None. Only those at the `wanted` positions are computed."""
        count = len(self._buffers) - len(of_results)
        varying: set[Storage] = {self._buffers[at] for at in wanted}
        for buffer, stage in self._stages.items():
            if buffer not in self._constant and any(load.buffer in varying for load in loads(stage.value)):
                varying |= {buffer} if dtypes.is_float(buffer.dtype) else set()
        sums: dict[Storage, Value | None] = dict(zip(self._buffers[count:], of_results, strict=True))
        for stage in reversed(list(self._stages.values())):
            if (gradient := sums.get(stage.buffer)) is not None and stage.buffer in varying:
                for buffer, part in self._parts(stage, gradient, varying):
                    before = sums.get(buffer)
                    sums[buffer] = part if before is None else ops.add(cast_value(before, dtype_of(part)), part)
        return [
            None if (x := sums.get(buffer)) is None else cast_value(x, buffer.dtype) for buffer in self._buffers[:count]
        ]

    def _value(self, buffer: Buffer) -> Value:
        if buffer not in self._values:
            self._values[buffer] = self._launch((self._stages[buffer],), buffer, self._value)
        return self._values[buffer]

    # Taking reductions out

    def _add(self, stage: Stage) -> None:
        value = stage.value
        while inner := [x for x in reductions(value) if x is not value or x.op == "softmax_mean"]:
            node, is_needed = inner[0], is_evaluated(value, inner[0])
            around = [*stage.axes, *(axis for x in reductions(value) if x is not node for axis in x.axes)]
            guarded = replace(node, args=tuple(if_then_else(is_needed, arg, 0) for arg in node.args))
            plain = self._spelled_out(guarded, around) if node.op == "softmax_mean" else self._stored(guarded, around)
            value = replace_nodes(value, {node: plain})
        self._stages[stage.buffer] = replace(stage, value=value)

    def _stored(self, value: Expr, around: Sequence[Symbol]) -> Load:
        """Gives `value` a stage over those of the axes `around` it that it depends on."""
        own = value.axes if isinstance(value, Reduce) else ()
        used = [axis for axis in dict.fromkeys(around) if axis in symbols_in(value) and axis not in own]
        buffer = Buffer(self._names.fresh("t"), tuple(axis.extent for axis in used), value.dtype)
        axes, index = index_space(buffer.shape, "at")
        self._stages[buffer] = Stage(
            buffer, axes, indices(index), substitute(value, dict(zip(used, index, strict=True)))
        )
        return buffer[*used] if used else buffer[()]

    def _spelled_out(self, mean: Reduce, around: Sequence[Symbol]) -> Expr:
        keys, around = mean.axes, [*around, *mean.axes]
        logit = self._stored(mean.args[0], around)
        peak = self._stored(Reduce("max", keys, (logit,)), around)
        self._constant.add(peak.buffer)
        weight = self._stored(apply("exp", logit - select(apply("eq", peak, -math.inf), 0, peak)), around)
        total = self._stored(Reduce("sum", keys, (weight,)), around)
        share = self._stored(select(apply("eq", total, 0), 0, weight / total), around)
        return Reduce("sum", keys, (share * mean.args[1],))

    # Going back

    def _parts(self, stage: Stage, gradient: Value, varying: Collection[Storage]) -> Iterator[tuple[Storage, Value]]:
        given = Buffer(self._names.fresh("gradient"), stage.buffer.shape, dtype_of(gradient))
        self._values[given] = gradient
        term, axes = stage.value, stage.axes
        change = cast(Load(given, stage.indices), dtypes.widened(stage.buffer.dtype))
        if isinstance(term, Reduce):
            change = self._change_by_term(term, stage, change)
            axes, term = (*axes, *term.axes), term.args[0]
        for load in loads(term):
            if load.buffer in varying and (part := change_of(term, load, change)) is not None:
                out = Buffer(self._names.fresh("out"), load.buffer.shape, dtypes.widened(load.buffer.dtype))
                body = summed_by_element(out, axes, load, cast(part, out.dtype), is_evaluated(term, load))
                yield load.buffer, self._launch(body, out, self._value)

    def _change_by_term(self, node: Reduce, stage: Stage, change: Expr) -> Expr:
        (term,), wide = node.args, change.dtype

        def count(condition: Expr) -> Expr:
            return self._stored(Reduce("sum", node.axes, (cast(condition, wide),)), stage.axes)

        if node.op == "sum":
            return change
        if node.op == "prod":  # that of the other terms, which a zero must not spoil
            is_zero, own = apply("eq", term, 0), select(apply("eq", term, 0), const(1, wide), cast(term, wide))
            others = self._stored(Reduce("prod", node.axes, (own,)), stage.axes) / own
            return select(count(is_zero) > cast(is_zero, wide), 0, change * others)
        is_extreme = apply("eq", term, Load(stage.buffer, stage.indices))
        return select(is_extreme, change / count(is_extreme), 0)  # ties share it, as in `torch.amax`
