"""Decompositions of special functions, which the losses and distributions of probabilistic models use.

They compute in float64 and round once, so a series needs no variant for each dtype.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import torch
from torch import Tensor

from supple.frontends.torch.convert import Declined
from supple.frontends.torch.decompose import decomposes

aten = torch.ops.aten

_SHIFT = 10  # from here on, the asymptotic series below are exact to float64
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}


def _in_float64(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x.double()).to(x.dtype if x.is_floating_point() else torch.get_default_dtype())


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term comes first."""
    return reduce(lambda total, term: total * x + term, coefficients[-2::-1], torch.full_like(x, coefficients[-1]))


def _angle(x: Tensor) -> Tensor:
    """`pi * x` less a multiple of pi, exactly 0 at the integers."""
    return math.pi * (x - x.round())


# The gamma functions reflect a negative argument, and raise it by their recurrence to where a series holds.


def _log_gamma(x: Tensor) -> Tensor:
    positive = torch.where(x < 0, 1 - x, x)
    is_small = positive < _SHIFT
    z = torch.where(is_small, positive + _SHIFT, positive)
    skipped = torch.where(is_small, reduce(torch.mul, (positive + k for k in range(_SHIFT))), 1)
    series = _polynomial(1 / (z * z), [b / (n * (n - 1)) for n, b in _BERNOULLI.items()]) / z
    value = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + series - skipped.log()
    value = torch.where(x < 0, (math.pi / _angle(x).sin().abs()).log() - value, value)
    return torch.where(x.isinf(), math.inf, torch.where((x == 1) | (x == 2), 0, value))


def _digamma(x: Tensor) -> Tensor:
    positive = torch.where(x < 0, 1 - x, x)
    z = positive + _SHIFT
    series = _polynomial(1 / (z * z), [0, *(b / n for n, b in _BERNOULLI.items())])
    value = z.log() - 0.5 / z - series - reduce(torch.add, (1 / (positive + k) for k in range(1, _SHIFT)))
    value = value - 1 / positive
    reflected = torch.where(x == x.round(), math.nan, value - math.pi / _angle(x).tan())
    return torch.where(x < 0, reflected, value)


def _trigamma(x: Tensor) -> Tensor:
    positive = torch.where(x < 0, 1 - x, x)
    z = positive + _SHIFT
    series = _polynomial(1 / (z * z), [1, *_BERNOULLI.values()]) / z
    value = series + 0.5 / (z * z) + reduce(torch.add, ((positive + k) ** -2 for k in range(_SHIFT)))
    return torch.where(x < 0, (math.pi / _angle(x).sin()) ** 2 - value, value)


def _inverse_erf(y: Tensor) -> Tensor:
    """Winitzki's approximation, which has three digits, and two of Halley's steps, each of which triples them."""
    size, shape = y.abs(), 0.147
    log = torch.log1p(-size * size)
    middle = 2 / (math.pi * shape) + log / 2
    x = ((middle * middle - log / shape).sqrt() - middle).clamp_min(0).sqrt()
    for _ in range(2):
        excess = torch.where(size < 0.5, x.erf() - size, (1 - size) - x.erfc())
        step = excess * (x * x).exp() * (math.sqrt(math.pi) / 2)
        x = x - step / (1 + x * step)
    return torch.where(size == 1, math.inf, x).copysign(y)


def _log_normal_cdf(x: Tensor) -> Tensor:
    tail = (x.abs() * math.sqrt(0.5)).erfc() / 2
    # Far to the left the tail underflows, but its expansion is exact.
    series = _polynomial(1 / (x * x), [1, -1, 3, -15, 105, -945, 10395])
    far = (series / (-x * math.sqrt(2 * math.pi))).log() - x * x / 2
    return torch.where(x < -30, far, torch.where(x < 0, tail.log(), torch.log1p(-tail)))


decomposes(aten.lgamma.default)(partial(_in_float64, _log_gamma))
decomposes(aten.digamma.default)(partial(_in_float64, _digamma))
decomposes(aten.erfinv.default)(partial(_in_float64, _inverse_erf))
decomposes(aten.special_log_ndtr.default)(partial(_in_float64, _log_normal_cdf))


@decomposes(aten.polygamma.default)
def polygamma(order: int, x: Tensor) -> Tensor:
    """The first order is the gradient of `digamma`."""
    if order > 1:
        raise Declined("an order above 1")
    return _in_float64(_trigamma if order else _digamma, x)


@decomposes(aten.logcumsumexp.default, aten._logcumsumexp.default)
def logcumsumexp(x: Tensor, axis: int) -> Tensor:
    """A scan by doubling. A cumulative sum of exponentials would underflow in the prefixes before a large element."""
    length = x.shape[axis] if x.ndim else 1
    if not isinstance(length, int):
        raise Declined("a dynamic length")
    total, span = x.double(), 1
    while span < length:
        joined = torch.logaddexp(total.narrow(axis, 0, length - span), total.narrow(axis, span, length - span))
        total, span = torch.cat([total.narrow(axis, 0, span), joined], axis), 2 * span
    return total.to(x.dtype, copy=True)


def _window(coefficients: Sequence[float], length: int, periodic: bool, dtype: torch.dtype | None) -> Tensor:
    """A sum of cosines with alternating signs."""
    phase = torch.arange(length, dtype=torch.float64) * (2 * math.pi / max(length - (not periodic), 1))
    window = reduce(torch.add, ((-1) ** k * c * (k * phase).cos() for k, c in enumerate(coefficients)))
    return (torch.ones_like(window) if length == 1 else window).to(dtype or torch.get_default_dtype())


@decomposes(*(f"aten::hamming_window{name}" for name in ("", ".periodic", ".periodic_alpha", ".periodic_alpha_beta")))
def hamming_window(
    length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46,
    *, dtype: torch.dtype | None = None, **placement: object,
) -> Tensor:  # fmt: skip
    return _window((alpha, beta), length, periodic, dtype)


@decomposes(aten.blackman_window.default, aten.blackman_window.periodic)
def blackman_window(
    length: int, periodic: bool = True, *, dtype: torch.dtype | None = None, **placement: object
) -> Tensor:
    return _window((0.42, 0.5, 0.08), length, periodic, dtype)
