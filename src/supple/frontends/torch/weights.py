"""The tensors of a model that `weights="arguments"` turns into parameters of its function."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any, Literal, get_args

import torch
from torch.export import ExportedProgram

from supple.errors import SuppleTypeError, SuppleValueError, UnsupportedError
from supple.frontends.torch.functional import identity
from supple.frontends.torch.tensors import obstacle
from supple.runtime.structure import Inputs

Weights = Literal["constants", "arguments"]


def passed_weights(source: Any, weights: Weights) -> dict[str, torch.Tensor]:
    """The parameters, and then the buffers that a `state_dict` has. A tied one comes once, under its first name."""
    if weights not in get_args(Weights):
        raise SuppleValueError(f"weights is {' or '.join(map(repr, get_args(Weights)))}, not {weights!r}")
    if weights == "constants":
        return {}
    source = getattr(source, "_orig_mod", source)
    if not isinstance(source, torch.nn.Module | ExportedProgram):
        raise SuppleTypeError('weights="arguments" takes an nn.Module, since a function has no names for its weights')
    stored = source.state_dict if isinstance(source, ExportedProgram) else source.state_dict()
    found: dict[object, tuple[str, torch.Tensor]] = {}
    for name, x in chain(source.named_parameters(), (item for item in source.named_buffers() if item[0] in stored)):
        if reason := obstacle(x):
            raise UnsupportedError(f"the weight {name} cannot be an argument: Supple does not support {reason}")
        found.setdefault(identity(x), (name, x))
    return dict(found.values())


def with_weights(inputs: Inputs, names: Sequence[str], first: int) -> Inputs:
    """The weights follow the arguments that a call must give, so the optional ones after those go by keyword."""
    if not names:
        return inputs
    if taken := [row[0] for row in inputs if row[0] in names]:
        raise SuppleValueError(f"{taken[0]} is the name of both an argument and a weight")
    last = max((at for at, (*_, optional) in enumerate(inputs) if not optional), default=-1)
    later: Inputs = tuple((name, "keyword", node, optional) for name, _, node, optional in inputs[last + 1 :])
    weights: Inputs = tuple((name, "either", ("value", at), False) for at, name in enumerate(names, first))
    return *inputs[: last + 1], *weights, *later
