"""Values that Supple has no type for. Each is held as a tensor of codes, which only some operators may take.

A string is its 64-bit hash, which is all that comparing it or looking it up needs. A 4-bit integer is held in 8 bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from supple.errors import UnsupportedError
from supple.frontends.onnx.hashing import places
from supple.ir.expr import Constant, Expr
from supple.ir.types import ObjectType
from supple.runtime.structure import Node, text_codes


@dataclass(frozen=True, eq=False)
class Coded(Expr):
    """It exists only while a model is imported."""

    codes: Expr
    type = ObjectType()


@dataclass(frozen=True, eq=False)
class Nibbles(Coded):
    """Stored 4-bit integers."""


@dataclass(frozen=True, eq=False)
class Text(Coded):
    """Strings, each of which is one of `words`. That is None for strings that may come from an input."""

    words: tuple[str, ...] | None

    @staticmethod
    def of(words: Sequence[str], shape: Sequence[int] = (-1,)) -> Text:
        return Text(Constant.snapshot(text_codes(np.array(words, object).reshape(shape))), tuple(words))


@dataclass(frozen=True, eq=False)
class Maps(Coded):
    """A map for each row of a matrix, from `keys` to its elements."""

    keys: tuple[int | str, ...]


_MOVING = frozenset({
    "Concat", "Expand", "Flatten", "Gather", "GatherElements", "Identity", "Reshape", "Slice", "Split", "Squeeze",
    "Tile", "Transpose", "Unsqueeze", "Where", "ai.onnx.ml.ArrayFeatureExtractor",
})  # fmt: skip
_READING: dict[type[Coded], frozenset[str]] = {
    Nibbles: frozenset({"DequantizeLinear", "com.microsoft.DequantizeLinear"}),
    Text: _MOVING | {"Equal", "Shape", "Size"},
    Maps: frozenset(),
}
# The operators whose converters take such a value as it is.
_KNOWING: dict[type[Coded], frozenset[str]] = {
    Nibbles: frozenset({"com.microsoft.GatherBlockQuantized"}),
    Text: frozenset(
        {"Cast", "TfIdfVectorizer", *(f"ai.onnx.ml.{x}" for x in ("LabelEncoder", "OneHotEncoder", "CategoryMapper"))}
    ),
    Maps: frozenset({"Identity"}),
}
_NAMES = {Nibbles: "4-bit integers", Text: "strings", Maps: "maps"}


def decoded(name: str, inputs: Sequence[Expr | None]) -> tuple[list[Expr | None], Callable[[Expr], Expr]]:
    """The operands as the converter of `name` takes them, and what to make of each of its results."""
    coded = [x for x in inputs if isinstance(x, Coded) and name not in _KNOWING[type(x)]]
    if refused := [x for x in coded if name not in _READING[type(x)]]:
        raise UnsupportedError(f"Supple does not support {name} on {_NAMES[type(refused[0])]}")
    operands = [x.codes if isinstance(x, Coded) and any(x is other for other in coded) else x for x in inputs]
    sources = [x.words for x in coded if isinstance(x, Text)]
    if not sources or name not in _MOVING:
        return operands, lambda result: result
    words = None if None in sources else tuple(word for own in sources for word in own or ())
    return operands, lambda result: Text(result, words)


def exported(x: Expr, position: int) -> tuple[Expr, Node]:
    """The tensor that stands for an output of the model, and how Python makes the output from it."""
    value = ("value", position)
    match x:
        case Maps(codes, keys):
            return codes, ("rows", keys, value)
        case Text(codes, tuple(words)):
            distinct = tuple(dict.fromkeys(words))
            return places(text_codes(distinct), codes), ("words", distinct, value)
        case Coded():
            raise UnsupportedError(f"Supple cannot return these {_NAMES[type(x)]}")
    return x, value
