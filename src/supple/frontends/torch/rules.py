"""Supple's own decompositions, for operators that PyTorch has none for, or one that changes the meaning."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from string import ascii_lowercase
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from supple.frontends.torch.convert import Declined
from supple.frontends.torch.decompose import decomposes
from supple.frontends.torch.tensors import inverse, memory_order, widened

aten, prims = torch.ops.aten, torch.ops.prims

_LARGEST_INVERTED = 128  # beyond this, PyTorch's substitution is far cheaper than an inverse


@decomposes(aten.native_dropout.default)
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """Draws its mask as eager does, so that a seed gives the same one."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    blank = torch.empty_like(x, dtype=torch.bool)
    order = _storage_order(blank)
    mask = aten.bernoulli.p(blank.permute(order), 1 - p).permute(inverse(order))
    return x * mask * (0 if p == 1 else 1 / (1 - p)), mask


def _storage_order(x: Tensor) -> tuple[int, ...]:
    order = memory_order(x)
    if order is None:
        raise Declined("a tensor whose elements overlap or leave gaps in memory")
    return order


def _positions(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> Tensor:
    """Where each element of a strided view lies in the memory of `x`."""
    start: Any = 0 if offset is None else offset - x.storage_offset()
    torch._check(start >= 0)  # type: ignore[no-untyped-call]
    positions = torch.full((), start, dtype=torch.int64)
    for extent, step in zip(size, stride, strict=True):
        positions = positions.unsqueeze(-1) + torch.arange(extent) * step
    return positions


@decomposes(aten.as_strided.default, aten.as_strided_copy.default)
def as_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    memory = x.permute(_storage_order(x)).reshape(-1)
    return memory.index_select(0, _positions(x, size, stride, storage_offset).reshape(-1)).reshape(size)


@decomposes(aten.as_strided_scatter.default)
def as_strided_scatter(
    x: Tensor, source: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    order = _storage_order(x)
    laid_out, positions = x.permute(order), _positions(x, size, stride, storage_offset)
    memory = laid_out.reshape(-1).scatter(0, positions.reshape(-1), source.reshape(-1))
    return memory.reshape(laid_out.shape).permute(inverse(order))


@decomposes(aten._native_multi_head_attention.default)
def multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, features: int, heads: int,
    weight: Tensor, bias: Tensor, out_weight: Tensor, out_bias: Tensor,
    mask: Tensor | None = None, need_weights: bool = True, average_weights: bool = True, mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """The inference path of `nn.MultiheadAttention`. Any non-zero entry of its mask hides a key."""
    query, key, value = (
        functional.linear(x, w, b).view(*x.shape[:-1], heads, features // heads).transpose(1, 2)
        for x, w, b in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    logits = query @ key.mT / math.sqrt(features // heads)
    if mask is not None:
        logits = logits.masked_fill((mask[:, None, None] if mask_type == 1 else mask).bool(), -math.inf)
    weights = logits.softmax(-1)
    result = functional.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, None if not need_weights else weights.mean(1) if average_weights else weights


@decomposes(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(
    x: Tensor, features: int, heads: int, weight: Tensor, bias: Tensor, out_weight: Tensor, out_bias: Tensor,
    gelu: bool, norm_first: bool, eps: float, scale1: Tensor, shift1: Tensor, scale2: Tensor, shift2: Tensor,
    weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor,
    mask: Tensor | None = None, mask_type: int | None = None,
) -> Tensor:  # fmt: skip
    """The inference path of `nn.TransformerEncoderLayer`."""

    def attend(x: Tensor) -> Tensor:
        projections = weight, bias, out_weight, out_bias
        return multi_head_attention(x, x, x, features, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, weight1, bias1)
        return functional.linear(functional.gelu(hidden) if gelu else hidden.relu(), weight2, bias2)

    for block, scale, shift in ((attend, scale1, shift1), (feed_forward, scale2, shift2)):
        if norm_first:
            x = x + block(functional.layer_norm(x, (features,), scale, shift, eps))
        else:
            x = functional.layer_norm(x + block(x), (features,), scale, shift, eps)
    return x


@decomposes(aten._trilinear.default)
def trilinear(
    a: Tensor, b: Tensor, c: Tensor, a_lacks: Sequence[int], b_lacks: Sequence[int], c_lacks: Sequence[int],
    summed: Sequence[int], unrolled: int = 1,
) -> Tensor:  # fmt: skip
    """What AOTAutograd makes of `nn.Bilinear` and its gradients."""
    rank = a.ndim + len(a_lacks)

    def letters(without: Sequence[int]) -> str:
        return "".join(ascii_lowercase[axis] for axis in range(rank) if not {axis, axis - rank} & set(without))

    return torch.einsum(f"{letters(a_lacks)},{letters(b_lacks)},{letters(c_lacks)}->{letters(summed)}", a, b, c)


@decomposes(aten.rrelu_with_noise_functional.default)
def randomized_relu(
    x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, generator: Any = None
) -> tuple[Tensor, Tensor]:
    if training:  # eager draws only for the negative elements
        raise Declined("training")
    return functional.leaky_relu(x, (lower + upper) / 2), noise.clone()


@decomposes(aten.fake_quantize_per_tensor_affine_cachemask.default)
def fake_quantize(x: Tensor, scale: Any, zero: Any, lowest: int, highest: int) -> tuple[Tensor, Tensor]:
    """Also gives where the level is not clamped, which is where a gradient passes."""
    scale = scale.float() if isinstance(scale, Tensor) else torch.full((), scale, dtype=torch.float32)
    levels = (widened(x) * scale.reciprocal()).round() + zero
    return ((levels.clamp(lowest, highest) - zero) * scale).to(x.dtype), (levels >= lowest) & (levels <= highest)


@decomposes(aten.fake_quantize_per_channel_affine_cachemask.default)
def fake_quantize_channels(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, lowest: int, highest: int
) -> tuple[Tensor, Tensor]:
    if zero.is_floating_point():
        raise Declined("zero points that are not integers")
    shape = (-1, *[1] * (x.ndim - 1 - axis))
    return fake_quantize(x, scale.reshape(shape), zero.reshape(shape), lowest, highest)


@decomposes(aten.linalg_solve_triangular.default)
def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """For the chunks of linear attention. Inverts blocks on the diagonal that double in size, all at once."""
    size = a.shape[-1]
    if not isinstance(size, int) or size > _LARGEST_INVERTED:
        raise Declined(f"a dynamic number of rows, or more than {_LARGEST_INVERTED}")
    a, rows, columns = a.double(), torch.arange(size)[:, None], torch.arange(size)
    inverted = torch.where(rows == columns, torch.ones_like(a) if unitriangular else a.reciprocal(), 0)
    for level in range((size - 1).bit_length()):
        joins_blocks = ((rows ^ columns) >> level == 1) & ((rows < columns) == upper)
        inverted = inverted - inverted @ torch.where(joins_blocks, a, 0) @ inverted
    return (inverted @ b.double() if left else b.double() @ inverted).to(b.dtype)


def _for_each(rule: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    count = max(len(x) for x in args if isinstance(x, list))
    return [rule(*(x[at] if isinstance(x, list) else x for x in args), **kwargs) for at in range(count)]


# Optimisers and gradient clipping work on lists of tensors.
_ON_LISTS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "pow", "lerp", "clamp_min", "clamp_max")},
    **{name: getattr(torch, name) for name in ("abs", "neg", "sign", "sqrt", "rsqrt", "reciprocal", "exp", "log")},
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
}
for _name, _each in _ON_LISTS.items():
    # The "Tensor" overloads of addcmul and addcdiv take one tensor that holds a number for each item.
    _overloads = (
        "",
        ".List",
        ".Scalar",
        ".ScalarList",
        ".ScalarAndTensor",
        *([] if _name.startswith("addc") else [".Tensor"]),
    )
    decomposes(*(f"aten::_foreach_{_name}{overload}" for overload in _overloads))(partial(_for_each, _each))


@decomposes("prims::fma")
def fused_multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return a * b + c


# PyTorch's reference decompositions end in its own primitives, which lead back to ATen here.


@decomposes(prims.broadcast_in_dim.default)
def broadcast_in_dim(x: Tensor, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
    sizes = dict(zip(axes, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]).expand(shape)


@decomposes(prims.iota.default)
def iota(length: int, *, start: int, step: int, dtype: torch.dtype, **placement: Any) -> Tensor:
    return (torch.arange(length) * step + start).to(dtype)


@decomposes(prims.sum.default)
def sum_(x: Tensor, axes: Sequence[int], *, output_dtype: torch.dtype | None = None) -> Tensor:
    return x.sum(list(axes), dtype=output_dtype or x.dtype) if axes else x.clone()


_PRIMITIVES: dict[str, Any] = {
    "convert_element_type": lambda x, dtype: x.to(dtype, copy=True),
    "transpose": torch.permute,
    "squeeze": torch.squeeze,
    "rev": torch.flip,
    "view_of": aten.alias.default,
    "split_dim": lambda x, axis, outer: x.unflatten(axis, (outer, x.shape[axis] // outer)),
    "collapse_view": torch.flatten,
    "collapse": torch.flatten,
    "where": torch.where,
    "cat": torch.cat,
    "fill": torch.full_like,
}
for _name, _rule in _PRIMITIVES.items():
    decomposes(getattr(prims, _name).default)(_rule)
