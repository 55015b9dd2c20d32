"""The geometry that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from supple import arith
from supple.arith import Dim
from supple.errors import UnsupportedError
from supple.ir.expr import OPERATORS, Expr
from supple.ops import validate
from supple.ops.layouts import SPATIAL_AXES
from supple.ops.validate import require_count


@dataclass(frozen=True)
class Windows:
    """`padding` has the widths before each spatial axis, and then those after."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    spans: tuple[Dim, ...]
    padding: tuple[Dim, ...]

    @staticmethod
    def of(
        sizes: Sequence[Dim],
        kernel: Sequence[Dim],
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        auto_pad: str = "NOTSET",
    ) -> Windows:
        rank = len(sizes)
        validate.choice(auto_pad or "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), "auto_pad")
        require_count(kernel, rank, "the kernel's shape")
        steps = validate.integers(strides or 1, rank, "strides", 1)
        gaps = validate.integers(dilations or 1, rank, "dilations", 1)
        spans = tuple((taps - 1) * gap + 1 for taps, gap in zip(kernel, gaps, strict=True))
        if auto_pad.startswith("SAME"):
            axes = zip(sizes, steps, spans, strict=True)
            totals = [arith.maximum((arith.ceildiv(n, step) - 1) * step + span - n, 0) for n, step, span in axes]
            return Windows(steps, gaps, spans, shared_out(totals, auto_pad))
        padding = tuple(pads) if pads and auto_pad != "VALID" else (0,) * (2 * rank)
        require_count(padding, 2 * rank, "pads")
        return Windows(steps, gaps, spans, padding)

    def operator(self, name: str) -> Callable[..., Expr]:
        """The operator whose name has the number of spatial axes in place of `{}`."""
        if len(self.strides) not in SPATIAL_AXES:
            raise UnsupportedError(f"windows span 1 to {max(SPATIAL_AXES)} axes, not {len(self.strides)}")
        return OPERATORS[name.format(len(self.strides))]


def shared_out(totals: Sequence[Dim], auto_pad: str) -> tuple[Dim, ...]:
    """The padding before and after, from that of both sides together. A negative total goes to the end."""
    before = [(arith.maximum(total, 0) + (auto_pad != "SAME_UPPER")) // 2 for total in totals]
    return (*before, *(total - first for total, first in zip(totals, before, strict=True)))
