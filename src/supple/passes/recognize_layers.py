"""Turns layer norms, GELUs and log-softmaxes that are spelled out, as ONNX exporters leave them, into their operators.

Fusion would make one kernel of each anyway. But the first two would divide for every element, which the operators do
without, and the third would round the log of a probability near 1 to 0. Exporters also put a guard against NaN
between attention's softmax and its second product. That moves behind the product, where it lets the two be fused.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from supple import ops
from supple.errors import SuppleError
from supple.ir.expr import Call, Expr, NoneValue
from supple.ir.module import Module
from supple.ir.types import TensorType
from supple.ir.values import dtype_of, number, rank_of, shape_of
from supple.ops import validate
from supple.passes.rewrite import CallSite, rewrite_calls


def _either_way(site: CallSite | None) -> Iterator[tuple[Expr, Expr]]:
    """The operands of a call that commutes, in both orders."""
    if site is not None:
        yield site.args[0], site.args[1]
        yield site.args[1], site.args[0]


def _beside(site: CallSite, x: Expr, op: Callable[..., Call], constant: float) -> Expr | None:
    """The other operand, if `x` is `op` of it and of `constant`, to the precision of float32."""
    for operand, other in list(_either_way(site.source(x, op)))[: 2 if op in (ops.add, ops.multiply) else 1]:
        if (value := number(other)) is not None and value in (constant, float(np.float32(constant))):
            return operand
    return None


def _kept_axes(site: CallSite) -> tuple[int, ...] | None:
    axes = validate.axes(site.attrs["axis"], rank_of(site.args[0]))
    return tuple(sorted(axes)) if site.attrs["keepdims"] else None


def _standardized(site: CallSite) -> Expr | None:
    """Matches `(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon)`."""
    deviations, spread = site.args
    difference, root = site.source(deviations, ops.subtract, readers=2), site.source(spread, ops.sqrt)
    center = difference and site.source(difference.args[1], ops.mean)
    if difference is None or center is None or root is None or center.args[0] is not difference.args[0]:
        return None
    for operand, floor in _either_way(site.source(root.args[0], ops.add)):
        variance, epsilon, axes = site.source(operand, ops.mean), number(floor), _kept_axes(center)
        squared = variance and _beside(site, variance.args[0], ops.power, 2)
        if variance and squared is deviations and epsilon is not None and axes and axes == _kept_axes(variance):
            return ops.nn.layer_norm(center.args[0], None, None, axes, epsilon)
    return None


def _affine(site: CallSite) -> Expr | None:
    """Moves a factor, and after it a term, into the layer norm that it follows."""
    parameter = "gamma" if site.op is ops.multiply else "beta"
    for operand, other in _either_way(site):
        norm = site.source(operand, ops.nn.layer_norm)
        if norm is None or not (norm.attrs["scale"] and norm.attrs["center"] and isinstance(other.type, TensorType)):
            continue
        is_open = all(isinstance(norm.arguments[name], NoneValue) for name in (parameter, "beta"))
        rank, own = rank_of(norm), shape_of(other)
        last_axes = tuple(range(rank - len(own), rank))
        if is_open and validate.axes(norm.attrs["axes"], rank) == last_axes and own == shape_of(norm)[-len(own) :]:
            return norm.op.make({**norm.arguments, parameter: other})
    return None


def _gelu_argument(site: CallSite, x: Expr) -> Expr | None:
    """Matches `1 + erf(argument / sqrt(2))`."""
    inner = _beside(site, x, ops.add, 1)
    erf = None if inner is None else site.source(inner, ops.erf)
    if erf is None:
        return None
    (scaled,) = erf.args
    return _beside(site, scaled, ops.divide, math.sqrt(2)) or _beside(site, scaled, ops.multiply, math.sqrt(0.5))


def _gelu(site: CallSite) -> Expr | None:
    """Matches the product of `x`, `0.5` and `1 + erf(x / sqrt(2))`, in any order."""
    for product, last in _either_way(site):
        inner = site.source(product, ops.multiply)
        for gate, x, half in itertools.permutations((*inner.args, last)) if inner else ():
            if number(half) == 0.5 and _gelu_argument(site, gate) is x:
                return ops.nn.gelu(x)
    return None


def _log_softmax(site: CallSite) -> Expr | None:
    """Matches `shifted - log(sum(exp(shifted)))`, where `shifted` is `x - max(x)`."""
    shifted, log = site.source(site.args[0], ops.subtract, readers=2), site.source(site.args[1], ops.log)
    peak, total = shifted and site.source(shifted.args[1], ops.max), log and site.source(log.args[0], ops.sum)
    weights = total and site.source(total.args[0], ops.exp)
    if not (shifted and peak and total and weights):
        return None
    axes = _kept_axes(peak) or ()
    is_same = peak.args[0] is shifted.args[0] and weights.args[0] is site.args[0] and axes == _kept_axes(total)
    return ops.nn.precise_log_softmax(peak.args[0], *axes) if is_same and len(axes) == 1 else None


def _guarded_product(site: CallSite) -> Expr | None:
    """Matches `where(isnan(weights), 0, weights) @ values` after a softmax, and guards the result in their place."""
    choice, values = site.source(site.args[0], ops.where), site.args[1]
    test = choice and site.source(choice.args[0], ops.isnan)
    if choice is None or test is None or number(choice.args[1]) != 0 or test.args[0] is not choice.args[2]:
        return None
    softmax = site.source(choice.args[2], ops.nn.softmax, readers=2)
    if softmax is None or softmax.attrs["axis"] not in (-1, rank_of(softmax) - 1) or min(map(rank_of, site.args)) < 2:
        return None
    # A softmax is NaN in whole rows. Zeros times the values are NaN only where a value is not finite.
    result = ops.matmul(choice.args[2], values)
    return ops.where(ops.isnan(result), ops.sum(values * 0.0, -2, True), result)


def _match(site: CallSite) -> Expr | None:
    if site.op is ops.matmul:
        return _guarded_product(site)
    if site.op is ops.subtract:
        return _log_softmax(site)
    if dtype_of(site) != "float32":  # the constants are float32's, and half types round each step
        return None
    if site.op is ops.divide:
        return _standardized(site)
    return (_gelu(site) if site.op is ops.multiply else None) or _affine(site)


def _layer(site: CallSite) -> Expr | None:
    if site.op.name not in ("subtract", "divide", "multiply", "add", "matmul") or not site.is_sized:
        return None
    try:
        layer = _match(site)
    except SuppleError:  # the operands do not fit the operator that the pattern stands for
        return None
    return layer if layer and layer.type == site.type else None


def recognize_layers(module: Module) -> Module:
    """Replaces the arithmetic of a layer norm, a GELU or a log-softmax by the operator."""
    return rewrite_calls(module, _layer)
