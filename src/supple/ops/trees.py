"""Decision trees."""

from __future__ import annotations

from collections.abc import Sequence

from supple.kernel.expr import Buffer
from supple.kernel.loops import Loops
from supple.kernel.scalar import as_expr, checked_index, select
from supple.kernel.tensor import Tensor, procedure
from supple.ops import validate
from supple.ops.arithmetic import is_nan
from supple.ops.define import operator
from supple.ops.validate import FLOAT, INTEGER


@operator()
def find_leaves(x: Tensor, roots: Tensor, nodes: Tensor, bounds: Tensor) -> Tensor:
    """The leaf that each row of `x` reaches in each tree, as `[trees, rows]`.

    A node is a feature and three children, of which a row goes to the first if that feature lies between the node's
    two `bounds` or at one, to the third if it is NaN, and else to the second. A child is a later node, or else
    `-1 - leaf`. So is a root.
    """
    validate.same_dtype((x, bounds), FLOAT)
    dtype = validate.same_dtype((roots, nodes), INTEGER)
    for tensor, name, rank in ((x, "x", 2), (roots, "roots", 1), (nodes, "nodes", 2)):
        validate.rank(tensor, name, rank)
    (rows, features), (trees,), count = x.shape, roots.shape, nodes.shape[0]
    checks = validate.same_shape(nodes.shape, (count, 4), "nodes") + validate.same_shape(
        bounds.shape, (count, 2), "bounds"
    )

    def write(loops: Loops, inputs: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        values, starts, table, limits = inputs
        with loops.grid("i", (trees, rows)) as (tree, row):  # a tree stays in the cache while all rows pass through it
            at = loops.allocate("at", (), dtype)
            loops.store(at, (), starts[tree])
            with loops.while_(at[()] >= 0):
                node = loops.let("node", checked_index(at[()], count, "find_leaves"))
                value = loops.let("value", values[row, checked_index(table[node, 0], features, "a tree's feature")])
                is_inside = (value >= limits[node, 0]) & (value <= limits[node, 1])
                child = loops.let(
                    "child", select(is_inside, table[node, 1], select(is_nan(value), table[node, 3], table[node, 2]))
                )
                # A child that would lead back is made one that is out of range, so that the walk ends.
                loops.store(at, (), select((child >= 0) & (child <= at[()]), as_expr(count, dtype), child))
            loops.store(results[0], (tree, row), -1 - at[()])

    return procedure([x, roots, nodes, bounds], [((trees, rows), dtype)], write, checks)[0]
