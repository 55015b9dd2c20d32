"""Complex tensors, as far as rotary position embeddings need them: arithmetic, views and joins.

A complex tensor is held as its `view_as_real`, with the two parts along one more axis. So the importer passes a value
through `view_as_real` and `view_as_complex` as it is, and these rules spell out the other calls between the two.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from supple.frontends.torch.convert import Declined
from supple.frontends.torch.decompose import Rule

aten = torch.ops.aten

SAME_VALUE = frozenset({aten.view_as_real.default, aten.view_as_complex.default})

Parts = tuple[Any, Any]


def _parts(x: Any) -> Parts:
    """The real and the imaginary part of a tensor or a number."""
    if isinstance(x, complex):
        return x.real, x.imag
    if not isinstance(x, Tensor):
        return x, 0
    if not x.is_complex():
        return x, torch.zeros_like(x)
    real, imaginary = torch.view_as_real(x).unbind(-1)
    return real, imaginary


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(aten.broadcast_tensors([real, imaginary]), -1))


def _product(x: Any, y: Any) -> Tensor:
    (a, b), (c, d) = _parts(x), _parts(y)
    return _joined(a * c - b * d, a * d + b * c)


def _sum(sign: int, x: Any, y: Any, alpha: Any = 1) -> Tensor:
    (a, b), (c, d) = _parts(x), _parts(y if alpha == 1 else y * alpha)
    return _joined(a + sign * c, b + sign * d)


def _polar(size: Tensor, angle: Tensor) -> Tensor:
    return _joined(size * angle.cos(), size * angle.sin())


def _conjugate(x: Any) -> Tensor:
    """The gradient of a product with a number conjugates that number."""
    real, imaginary = (y if isinstance(y, Tensor) else torch.full((), y, dtype=torch.float64) for y in _parts(x))
    return _joined(real, -imaginary)


def _converted(op: OpOverload[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    dtype = op(x, *args, **kwargs).dtype
    if not dtype.is_complex:
        raise Declined("a cast of complex numbers to real ones")
    return _joined(*(part.to(dtype.to_real()) for part in _parts(x)))


def _on_each_part(op: OpOverload[..., Any], x: Tensor | Sequence[Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """For an operator that is linear in its first operand, and whose other ones are positions and sizes."""
    parts = _parts(x) if isinstance(x, Tensor) else map(list, zip(*map(_parts, x), strict=True))
    return _joined(*(op(part, *args, **kwargs) for part in parts))


def _reshaped(op: OpOverload[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    shape = op(x, *args, **kwargs).shape
    return torch.view_as_complex(torch.view_as_real(x).reshape(*shape, 2))


_ON_PARTS: dict[str, Rule] = {
    "complex": _joined,
    "polar": _polar,
    "mul": _product,
    "add": partial(_sum, 1),
    "sub": partial(_sum, -1),
    "rsub": lambda x, y, alpha=1: _sum(-1, y, x, alpha),
    "real": lambda x: _parts(x)[0],
    "imag": lambda x: _parts(x)[1],
    "abs": lambda x: torch.hypot(*_parts(x)),
    "angle": lambda x: torch.atan2(*_parts(x)[::-1]),
    "exp": lambda x: _polar(_parts(x)[0].exp(), _parts(x)[1]),
    **dict.fromkeys(("conj", "_conj", "_conj_physical"), _conjugate),
}
_OF_OPERATORS: dict[Callable[..., Tensor], str] = {
    _converted: "to _to_copy type_as clone contiguous alias detach lift_fresh_copy resolve_conj",
    _reshaped: "view _unsafe_view reshape flatten unflatten squeeze unsqueeze",
    _on_each_part: "neg permute transpose t expand slice select narrow index index_select flip repeat cat stack",
}
_BY_NAME = {name: rule for rule, names in _OF_OPERATORS.items() for name in names.split()}


def complex_rule(op: OpOverload[..., Any]) -> Rule | None:
    """The rule for a call of `op` that takes or gives complex tensors."""
    name = op.overloadpacket.__name__
    if op is torch.ops.prims.convert_element_type.default:  # how Dynamo brings in a float that may change
        return partial(_converted, op)
    if op.namespace != "aten" or op._schema.is_mutable or op is aten.view.dtype:
        return None
    return partial(_BY_NAME[name], op) if name in _BY_NAME else _ON_PARTS.get(name)
