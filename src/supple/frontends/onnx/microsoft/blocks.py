"""Weights of 2 to 8 bits with a scale for each block. They are unpacked once, to a byte each, and never to floats."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from supple import arith, ops
from supple.errors import UnsupportedError
from supple.frontends.onnx.coded import Nibbles
from supple.frontends.onnx.convert import Node, extends
from supple.frontends.onnx.microsoft.fused import total
from supple.frontends.onnx.tensors import stored, unpacked
from supple.ir.expr import Constant, Expr
from supple.ir.values import cast, dtype_of, rank_of, shape_of
from supple.ops import validate

_WIDTHS = (2, 4, 8)


def _fields(x: Expr, name: str, bits: int, shape: tuple[int, ...]) -> NDArray[Any]:
    """The packed numbers of a tensor of `shape`, each of whose rows starts at a whole byte."""
    if bits not in _WIDTHS:
        raise UnsupportedError(f"Supple does not support weights of {bits} bits")
    return unpacked(stored(x, name).reshape(*shape[:-1], -1), bits)[..., : shape[-1]]


@extends("com.microsoft.MatMulNBits")
def narrow_matmul(
    node: Node,
    x: Expr,
    weight: Expr,
    scales: Expr,
    zeros: Expr | None = None,
    groups: Expr | None = None,
    bias: Expr | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Expr:
    """`accuracy_level` allows `x` to be rounded, and does not ask for it."""
    if groups is not None or weight_prepacked:
        raise UnsupportedError("Supple does not support MatMulNBits with g_idx, or with weights packed for CUDA")
    node.scope.check(shape_of(x)[-1], "==", K, f"MatMulNBits: the rows must have {K} elements")
    blocks, middle = -(-K // validate.integer(block_size, "block_size", 1)), 1 << bits - 1
    codes = (_fields(weight, "the weight", bits, (N, blocks, block_size)) - np.uint8(middle)).view(np.int8)
    steps, offsets = ops.reshape(scales, (N, blocks)), None
    if zeros is not None and dtype_of(zeros) != "uint8":
        offsets = ops.reshape(zeros, (N, blocks)) - middle
    elif zeros is not None:
        whole = (_fields(zeros, "the zero points", bits, (N, blocks)) - np.uint8(middle)).view(np.int8)
        codes, offsets = (codes - whole[..., None], None) if bits < 8 else (codes, cast(Constant(whole), "float32"))
    x = x if blocks * block_size == K else ops.nn.pad(x, [*[0, 0] * (rank_of(x) - 1), 0, blocks * block_size - K])
    result: Expr = ops.nn.quantized_linear(x, Constant(codes), steps)
    if offsets is not None:  # what the codes cannot hold acts on the sum of each block
        sums = ops.sum(ops.reshape(x, (*shape_of(x)[:-1], blocks, block_size)), -1)
        result = result - ops.linear(sums, offsets * steps)
    return total(node.scope, result, bias)


@extends("com.microsoft.GatherBlockQuantized")
def narrow_gather(
    node: Node,
    table: Expr,
    indices: Expr,
    scales: Expr,
    zeros: Expr | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Expr:
    """An index that is out of range gives zeros."""
    rank = rank_of(scales)
    if (validate.axis(gather_axis, rank), validate.axis(quantize_axis, rank)) != (0, rank - 1) or rank == 1:
        raise UnsupportedError("Supple gathers along the first axis, from blocks along the last")
    if isinstance(table, Nibbles):
        codes, middle = table.codes, zeros.codes if isinstance(zeros, Nibbles) else None
    else:
        # A table that is tied to the output layer is a reshape of that layer's weight.
        packed, table = [arith.evaluate(size, {}) for size in shape_of(table)], node.scope.unreshaped(table)
        codes = Constant(_fields(table, "the table", bits, (*packed[:-1], packed[-1] * 8 // bits)))
        points = (*packed[:-1], -(-packed[-1] * 8 // bits // block_size))
        middle = (
            ops.full(points, 1 << bits - 1, "uint8")
            if zeros is None
            else Constant.snapshot(_fields(zeros, "the zero points", bits, points))
        )
    rows, width = shape_of(codes)[0], shape_of(codes)[-1]
    at = ops.where(indices < 0, ops.add(indices, rows), indices)

    def picked(x: Expr) -> Expr:
        return cast(ops.take(x, at, 0, "clip"), dtype_of(scales))

    def of_blocks(x: Expr) -> Expr:
        return ops.narrow(ops.repeat(picked(x), block_size, -1), -1, 0, width)

    values = (picked(codes) if middle is None else picked(codes) - of_blocks(middle)) * of_blocks(scales)
    return ops.where(ops.reshape(ops.logical_and(at >= 0, at < rows), (*shape_of(at), *[1] * (rank - 1))), values, 0)
