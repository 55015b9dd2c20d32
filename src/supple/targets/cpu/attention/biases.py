"""What a logit reads for each query, such as a mask or a bias. The lanes of a panel want it with the queries last."""

from __future__ import annotations

from collections.abc import Sequence

from supple import arith
from supple.arith import Symbol
from supple.kernel.constants import Constants, Packing
from supple.kernel.evaluate import Array
from supple.kernel.expr import Apply, Buffer, Checked, Expr, Load, Reduce
from supple.kernel.loops import Loops
from supple.kernel.patterns import Attention
from supple.kernel.walk import loads, reductions, subexpressions, symbols_in
from supple.nodes import post_order

_MOST_PACKED = 1 << 19  # elements. More would come from memory no sooner than they are turned.
_SPARE_LANES = 64  # that a panel may read past the last query


def biases_of(form: Attention, query: Symbol) -> list[Expr]:
    outside = post_order([form.logit], lambda x: () if x == form.dot or _reads(x) else x.operands)
    return [x for x in outside if _reads(x) and query in symbols_in(x)]


def _reads(node: Expr) -> bool:
    """Whether it touches memory or may fail, and so must not be evaluated for a lane past the last query."""
    is_guard = isinstance(node, Apply) and node.op == "if_then_else"
    return (is_guard or isinstance(node, Load | Checked)) and not reductions(node)


def pack_biases(
    loops: Loops, form: Attention, outer: Sequence[Symbol], query: Symbol, constants: Constants
) -> dict[Expr, Expr]:
    """Turns the constant ones at compile time, and gives what to read in their place."""
    packed: dict[Expr, Expr] = {}

    def parts(node: Expr) -> tuple[Expr, ...]:
        """Packs the largest terms that it can. The terms of a sum often have fewer axes than the whole."""
        axes = tuple(axis for axis in (*outer, *form.mean.axes, query) if axis in symbols_in(node))
        if node == form.dot or query not in axes or not loads(node):
            return ()
        size, is_sum = arith.product(axis.extent for axis in axes), isinstance(node, Apply) and node.op == "add"
        is_plain = not is_sum and not any(isinstance(x, Checked | Reduce) for x in subexpressions(node))
        if not (is_plain and arith.prove_le(size, _MOST_PACKED) and constants.determine(node, axes)):
            return () if _reads(node) else node.operands
        if node not in packed:
            loops.note("packed bias")
            buffer = Buffer(loops.names.fresh("bias"), (size + _SPARE_LANES,), node.dtype)
            constants.pack(Packing(buffer, node, axes, _arrange))
            packed[node] = buffer[arith.ravel(axes, [axis.extent for axis in axes])]
        return ()

    list(post_order([form.logit], parts))
    return packed


def _arrange(values: Array, packed: Array) -> None:
    packed[: values.size] = values.ravel()
