"""The write of new keys or values into a cache, as a pure operator.

Folding and fusion stop at every write, which would cut a model apart at each layer and store what the layers share,
such as the mask. So it stays an opaque pure call until those have run, and `passes.write_caches` then makes it a write.
"""

from __future__ import annotations

from supple.errors import SuppleTypeError
from supple.ir.expr import Expr
from supple.ir.types import TensorType, Type
from supple.ir.values import dtype_of, shape_of
from supple.ops.define import builtin


@builtin("with_rows", internal=True)
def with_rows(cache: Expr, rows: Expr, slots: Expr) -> Type:
    """`cache`, of `[heads, slots, features]`, with `rows[b, :, i]` at `slots[b, i]`.

    The result is the very memory of `cache`, so nothing else may read that.
    """
    operands = (cache, 3), (rows, 4), (slots, 2)
    if all(
        isinstance(x.type, TensorType) and x.type.nbytes is not None and x.type.ndim == rank for x, rank in operands
    ):
        (heads, _, features), (batch, count) = shape_of(cache), shape_of(slots)
        if shape_of(rows) == (batch, heads, count, features) and dtype_of(slots) == "int64":
            return cache.type
    raise SuppleTypeError(f"the rows {rows.type} at {slots.type} do not fit the cache {cache.type}")
