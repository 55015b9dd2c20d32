"""Softmax and the norms. Each value that a whole row shares is a tensor of its own, and so is computed once a row."""

from __future__ import annotations

from collections.abc import Sequence

from supple import dtypes, ops
from supple.arith import Dim
from supple.errors import SuppleValueError
from supple.ir.expr import Expr as Value
from supple.kernel.expr import Expr
from supple.kernel.scalar import apply, cast
from supple.kernel.tensor import Tensor, compute, require
from supple.ops import validate
from supple.ops.broadcasting import converted, elementwise
from supple.ops.define import gradient_of, operator
from supple.ops.reductions import averaged, moments, reduced, replaced
from supple.ops.reshaping import reshaped
from supple.ops.validate import FLOAT, Axes


def _widened(data: Tensor) -> Tensor:
    return converted(data, dtypes.widened(FLOAT.check(data.dtype)))


def _exponentials(data: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """The logits less their peak, the exponentials of those, and the sum of these."""
    axes = [validate.axis(axis, data.ndim)]
    shifted = elementwise(lambda x, peak: x - peak, _widened(data), reduced("max", data, axes))
    weights = elementwise(lambda x: apply("exp", x), shifted)
    return shifted, weights, reduced("sum", weights, axes)


@operator("nn")
def softmax(data: Tensor, axis: int = -1) -> Tensor:
    _, weights, total = _exponentials(data, axis)
    return elementwise(lambda x, inverse: x * inverse, weights, elementwise(lambda x: 1 / x, total), result=data.dtype)


@gradient_of(softmax)
def _softmax_gradient(gradient: Value, result: Value, data: Value, axis: int) -> list[Value]:
    return [result * (gradient - ops.sum(gradient * result, axis, True))]


@operator("nn")
def log_softmax(data: Tensor, axis: int = -1) -> Tensor:
    shifted, _, total = _exponentials(data, axis)
    return elementwise(
        lambda x, log: x - log, shifted, elementwise(lambda x: apply("log", x), total), result=data.dtype
    )


@gradient_of(log_softmax)
def _log_softmax_gradient(gradient: Value, result: Value, data: Value, axis: int) -> list[Value]:
    return [gradient - ops.exp(result) * ops.sum(gradient, axis, True)]


def _inverse_root(variance: Tensor, epsilon: float) -> Tensor:
    floor = validate.number(epsilon, "epsilon")
    return elementwise(lambda x: 1 / apply("sqrt", x + floor), variance)


def _scaled(deviations: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    return elementwise(lambda x, inverse: x * inverse, deviations, _inverse_root(variance, epsilon))


def _standardized(data: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    _, deviations, variance = moments(_widened(data), axes)
    return _scaled(deviations, variance, epsilon)


def _affine(x: Tensor, gamma: Tensor | None, beta: Tensor | None, axes: Sequence[int], dtype: str) -> Tensor:
    """`x * gamma + beta` as `dtype`, where the two parameters span `axes`."""
    checks = []
    for name, parameter in (("gamma", gamma), ("beta", beta)):
        if parameter is not None:
            FLOAT.check(parameter.dtype)
            checks += validate.same_shape(parameter.shape, [x.shape[axis] for axis in axes], name)

    def element(*index: Dim) -> Expr:
        at = tuple(index[axis] for axis in axes)
        value = x[index] if gamma is None else x[index] * cast(gamma[at], x.dtype)
        return cast(value if beta is None else value + cast(beta[at], x.dtype), dtype)

    return compute(x.shape, element, dtype, checks)


@operator("nn")
def layer_norm(
    data: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    axes: Axes,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Tensor:
    along = validate.axes(axes, data.ndim)
    normal = _standardized(data, along, epsilon)
    return _affine(normal, gamma if scale else None, beta if center else None, along, data.dtype)


@operator("nn")
def rms_norm(data: Tensor, weight: Tensor | None, axes: Axes = -1, epsilon: float = 1e-5) -> Tensor:
    along, wide = validate.axes(axes, data.ndim), _widened(data)
    normal = _scaled(wide, averaged(elementwise(lambda x: x * x, wide), along), epsilon)
    return _affine(normal, weight, None, along, data.dtype)


@operator("nn")
def group_norm(
    data: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    num_groups: int,
    channel_axis: int,
    axes: Axes,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Tensor:
    """Normalises over `axes` and over each group of consecutive channels."""
    channel, along = validate.axis(channel_axis, data.ndim), validate.axes(axes, data.ndim)
    groups, channels = validate.integer(num_groups, "num_groups", 1), data.shape[channel]
    if channel in along:
        raise SuppleValueError(f"the channel axis {channel} is also among the axes {list(along)}")
    checks = require(channels % groups, "==", 0, f"{channels} channels do not divide into {groups} groups")
    grouped = reshaped(data, [*data.shape[:channel], groups, channels // groups, *data.shape[channel + 1 :]], checks)
    normal = _standardized(grouped, [channel + 1, *(axis + (axis > channel) for axis in along)], epsilon)
    return _affine(
        reshaped(normal, data.shape), gamma if scale else None, beta if center else None, [channel], data.dtype
    )


@operator("nn")
def instance_norm(
    data: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    channel_axis: int,
    axes: Axes,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Tensor:
    channel, normal = (
        validate.axis(channel_axis, data.ndim),
        _standardized(data, validate.axes(axes, data.ndim), epsilon),
    )
    return _affine(normal, gamma if scale else None, beta if center else None, [channel], data.dtype)


def _per_channel(statistic: Tensor, name: str, data: Tensor, channel: int) -> Tensor:
    """A vector in the widened dtype of `data`, shaped to broadcast along its channel axis."""
    FLOAT.check(statistic.dtype)
    checks = validate.same_shape(statistic.shape, [data.shape[channel]], name)
    shape, wide = replaced([1] * data.ndim, [channel], [data.shape[channel]]), dtypes.widened(data.dtype)
    return compute(shape, lambda *index: cast(statistic[index[channel]], wide), wide, checks)


@operator("nn")
def normalize_channels(
    data: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    axis: int,
    epsilon: float = 1e-5,
) -> Tensor:
    """Batch normalisation with given statistics."""
    channel = validate.axis(axis, data.ndim)
    # One scale and one shift for each channel, as PyTorch has it. Those of constant statistics fold.
    scale = _inverse_root(_per_channel(variance, "variance", data, channel), epsilon)
    if gamma is not None:
        scale = elementwise(lambda x, weight: x * weight, scale, _per_channel(gamma, "gamma", data, channel))
    bias = 0.0 if beta is None else _per_channel(beta, "beta", data, channel)
    shift = elementwise(lambda middle, s, b: b - middle * s, _per_channel(mean, "mean", data, channel), scale, bias)
    return elementwise(lambda x, s, b: x * s + b, _widened(data), scale, shift, result=data.dtype)


@operator("nn")
def batch_norm(
    data: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    moving_mean: Tensor,
    moving_var: Tensor,
    axis: int,
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
    momentum: float = 0.1,
    training: bool = True,
) -> tuple[Tensor, ...]:
    """The normalised data and the two moving statistics. In training it uses the batch's own, and updates those."""
    channel, rate = validate.axis(axis, data.ndim), validate.number(momentum, "momentum")
    gamma, beta = gamma if scale else None, beta if center else None
    if not training:
        return normalize_channels(data, gamma, beta, moving_mean, moving_var, channel, epsilon), moving_mean, moving_var

    def updated(moving: Tensor, name: str, new: Tensor) -> Tensor:
        old = _per_channel(moving, name, data, channel)
        return reshaped(
            elementwise(lambda a, b: a * (1 - rate) + b * rate, old, new, result=moving.dtype), moving.shape
        )

    mean, deviations, variance = moments(_widened(data), [at for at in range(data.ndim) if at != channel])
    result = _affine(_scaled(deviations, variance, epsilon), gamma, beta, [channel], data.dtype)
    return result, updated(moving_mean, "moving_mean", mean), updated(moving_var, "moving_var", variance)
