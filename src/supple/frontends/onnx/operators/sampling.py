"""Reads images between their pixels, at coordinates that other tensors give."""

from __future__ import annotations

from supple.frontends.onnx.convert import Node, converts
from supple.ir.expr import Expr
from supple.ops.composites.sampling import affine_points, sampled


@converts("AffineGrid")
def affine_grid(node: Node, theta: Expr, size: Expr, *, align_corners: int = 0) -> Expr:
    batch, _, *sizes = node.scope.sizes(size)
    return affine_points(theta, batch, sizes, bool(align_corners))


@converts("GridSample")
def grid_sample(
    node: Node, x: Expr, grid: Expr, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Expr:
    return sampled(node.scope, x, grid, mode, padding_mode, bool(align_corners))
