"""Decision trees."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from supple import arith
from supple.arith import Dim
from supple.kernel.expr import Buffer, Expr
from supple.kernel.loops import Loops
from supple.kernel.scalar import apply, as_expr, cast, checked_index, select
from supple.kernel.tensor import Tensor, procedure
from supple.ops import validate
from supple.ops.arithmetic import is_nan
from supple.ops.define import operator
from supple.ops.validate import FLOAT, INTEGER

_SIDE_BY_SIDE = 8  # walks, which take their steps without branches, so that their loads overlap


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
        walks = trees * rows  # a tree stays in the cache while all rows pass through it
        with loops.loop("group", arith.ceildiv(walks, _SIDE_BY_SIDE), "parallel") as group:
            at, own = loops.allocate("at", (_SIDE_BY_SIDE,), dtype), list[tuple[Dim, Dim]]()
            for lane in range(_SIDE_BY_SIDE):
                walk = arith.minimum(group * _SIDE_BY_SIDE + lane, walks - 1)
                tree = loops.let_index("tree", walk // arith.maximum(rows, 1), 0, trees)
                own.append((tree, loops.let_index("row", walk - tree * rows, 0, rows)))
                loops.store(at, lane, starts[tree])
            places: list[Expr] = [at[lane] for lane in range(_SIDE_BY_SIDE)]
            with loops.while_(reduce(Expr.__and__, places) >= 0):  # while any is not negative
                for lane, (_, row) in enumerate(own):
                    node = loops.let("node", checked_index(apply("max", at[lane], 0), count, "find_leaves"))
                    value = loops.let("value", values[row, checked_index(table[node, 0], features, "a tree's feature")])
                    is_inside = (value >= limits[node, 0]) & (value <= limits[node, 1])
                    child = loops.let("child", table[node, 2 - cast(is_inside, "int64") + cast(is_nan(value), "int64")])
                    # A child that would lead back is made one that is out of range, so that the walk ends.
                    onward = select((child >= 0) & (child <= at[lane]), as_expr(count, dtype), child)
                    loops.store(at, lane, select(at[lane] >= 0, onward, at[lane]))
            for lane, place in enumerate(own):
                loops.store(results[0], place, -1 - at[lane])

    return procedure([x, roots, nodes, bounds], [((trees, rows), dtype)], write, checks)[0]
