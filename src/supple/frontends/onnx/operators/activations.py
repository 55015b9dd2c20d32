"""The activations that recurrent layers and fused operators name in an attribute."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from supple import ops
from supple.ir.expr import Expr
from supple.ops import validate

# Each activation, with the defaults of the `alpha` and `beta` that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    "relu": (ops.nn.relu, ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "softplus": (ops.nn.softplus, ()),
    "softsign": (lambda x: x / (ops.abs(x) + 1), ()),
    "elu": (ops.nn.elu, (1.0,)),
    "leakyrelu": (ops.nn.leakyrelu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: ops.where(x > alpha, x, 0), (1.0,)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: ops.tanh(x * beta) * alpha, (1.0, 1.0)),
    "selu": (ops.nn.elu, (1.6732631921768188, 1.0507010221481323)),
    "clip": (ops.clip, (float("-inf"), float("inf"))),
    "hardswish": (lambda x: x * ops.clip(x / 6 + 0.5, 0, 1), ()),
    "parametricsoftplus": (lambda x, alpha, beta: ops.nn.softplus(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: ops.clip(x * alpha + beta, 0, 1), (0.2, 0.5)),
}


def activation(name: str, alphas: Iterator[float], betas: Iterator[float]) -> Callable[[Expr], Expr]:
    """Takes as many of the next `alphas` and `betas` as it has."""
    validate.choice(name.lower(), _ACTIVATIONS, "an activation")
    function, defaults = _ACTIVATIONS[name.lower()]
    parameters = [next(given, default) for given, default in zip((alphas, betas), defaults, strict=False)]
    return lambda x: function(x, *parameters)
