"""The registry of converters.

A converter takes a `Node`, then the node's inputs by position, with None for one that is left out, and its attributes
by keyword. So an attribute that a converter does not name is refused rather than ignored, and where a later opset turns
an attribute into an input, one parameter serves both. It gives a value for each output, or a `Fork`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias, TypeVar

from supple.frontends.onnx.branches import Outcome
from supple.frontends.onnx.scope import Scope
from supple.ir.expr import Expr

NEWEST_OPSET = 29  # whose definitions the converters follow


@dataclass(frozen=True)
class Node:
    """`version` is the opset that introduced the definition in force, and `used` says which outputs have names.

    `expand` imports the standard's function body, for the cases that a converter leaves to it.
    """

    scope: Scope
    version: int
    used: tuple[bool, ...]
    expand: Callable[[], Outcome]

    def uses(self, output: int) -> bool:
        return output < len(self.used) and self.used[output]


class Subgraph(Protocol):
    """A graph attribute: imports the graph into `scope`, and gives its outputs."""

    def __call__(self, scope: Scope, inputs: Sequence[Expr] = (), /) -> Outcome: ...


Converter: TypeAlias = Callable[..., Expr | Outcome]
C = TypeVar("C", bound=Converter)

# By the name of the operator, which starts with its domain unless that is the default one.
CONVERTERS: dict[str, dict[int, Converter]] = {}  # and then by the first version that each follows
EXTENSIONS: dict[str, Converter] = {}


def converts(*operators: str, since: int = 1) -> Callable[[C], C]:
    """Registers a converter of operators that the standard defines."""

    def register(converter: C) -> C:
        for name in operators:
            versions = CONVERTERS.setdefault(name, {})
            assert since not in versions, f"{name} has two converters"
            versions[since] = converter
        return converter

    return register


def extends(*operators: str) -> Callable[[C], C]:
    """Registers a converter of operators that ONNX Runtime has where the standard has none."""

    def register(converter: C) -> C:
        EXTENSIONS.update(dict.fromkeys(operators, converter))
        return converter

    return register
