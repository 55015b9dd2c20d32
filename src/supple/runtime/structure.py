"""How a Python call maps to a function's flat parameters, and its flat results back to Python's containers.

A structure is plain data (nested tuples, str, int, float, bool and None), so it can be a function's attribute and
survive printing. A node is one of:

    ("value", index)                      flat parameter or flat result number `index`
    ("constant", value)                   a str, int, float, bool or None that was baked into the program
    ("other", text)                       any other baked input, known by its `repr`
    ("tuple", children)  ("list", children)
    ("dict", keys, children)
    ("namedtuple", name, keys, children)
    ("class", name, keys, children)       read by key if it is a mapping, else by attribute
    ("text", value)                       an argument of strings, which the program takes as their `text_codes`
    ("dense", order, value)               an argument that must be dense, with its axes in memory in this order
    ("words", words, value)               a result of strings, which the program gives as positions in `words`
    ("rows", keys, value)                 a result that is a dict for each row of a matrix

A function's outputs are one node. Its flat results are the items of the tuple that it returns, or else its one result.
A class or namedtuple is rebuilt by `rebuilders[name](values)`, with a list in the order of `keys`. Without such an
entry, a class comes back as a dict, and a namedtuple as a new namedtuple.

A function's inputs are a tuple of `(name, passing, node, optional)`, in the order of the Python signature. `passing` is
"positional", "keyword" or "either". An `optional` argument holds no "value" node, and may be left out.
Last come those whose `passing` is "state". The caller does not give them: see `runtime.state`.
"""

from __future__ import annotations

import collections
import functools
import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from supple.errors import SuppleTypeError, SuppleValueError
from supple.runtime.layouts import layout_of

Node = tuple[Any, ...]
Passing = Literal["positional", "keyword", "either", "state"]
Inputs = tuple[tuple[str, Passing, Node, bool], ...]
Rebuilders = Mapping[str, Callable[[list[Any]], object]]


def baked(value: object) -> Node:
    """The node for an input that is fixed at compile time."""
    if value is None or type(value) in (str, int, float, bool):
        return ("constant", value)
    return ("other", repr(value))


def text_codes(strings: object) -> NDArray[np.int64]:
    """A 64-bit hash of each string in an array. Saved programs hold these, so it must not change."""
    array = np.asarray(strings, object)
    digests = (hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest() for text in array.flat)
    return np.frombuffer(b"".join(digests), "<i8").reshape(array.shape)


def flat_inputs(names: Sequence[str]) -> Inputs:
    """The inputs of a function whose Python parameters are its flat parameters."""
    return tuple((name, "either", ("value", index), False) for index, name in enumerate(names))


def state_names(inputs: Inputs | None) -> list[str]:
    return [name for name, passing, _, _ in inputs or () if passing == "state"]


def parameter_names(inputs: Inputs | None, names: Sequence[str]) -> list[str]:
    """Distinct names for flat parameters: a whole Python argument keeps its name, and a part of one has its own."""
    whole = {node[1]: name for name, _, node, _ in inputs or () if node[0] == "value"}
    chosen = [whole.get(index, name) for index, name in enumerate(names)]
    return [name if chosen.index(name) == index else f"{name}#{index}" for index, name in enumerate(chosen)]


def without_parameters(inputs: Inputs, removed: Collection[int]) -> Inputs:
    """The inputs of a function that has lost these flat parameters, each of which was a whole Python argument."""

    def renumbered(node: Node) -> Node:
        if node[0] == "value":
            return "value", node[1] - sum(index < node[1] for index in removed)
        if node[0] in ("text", "dense"):
            return *node[:-1], renumbered(node[-1])
        return node if node[0] in ("constant", "other") else (*node[:-1], tuple(map(renumbered, node[-1])))

    rows = []
    for name, passing, node, optional in inputs:
        if set(_indices(name, node)).isdisjoint(removed):
            rows.append((name, passing, renumbered(node), optional))
        elif node[0] not in ("value", "dense") or passing == "state":
            raise SuppleValueError(f"only a whole argument that the caller gives can be bound, not a part of {name}")
    return tuple(rows)


def check_structure(function: str, inputs: object, outputs: object, parameters: int) -> None:
    """For structures that come from a file: the rest of this module trusts their form."""
    if inputs is not None:
        indices: list[int] = []
        for row in inputs if isinstance(inputs, tuple) else [None]:
            match row:
                case (str(), "positional" | "keyword" | "either" | "state", node, bool(optional)):
                    found = _indices(function, node)
                    indices += [-1] if optional and found else found
                case _:
                    indices.append(-1)
        if sorted(indices) != list(range(parameters)):
            raise SuppleValueError(f"{function}: its inputs do not describe its {parameters} parameters")
    if outputs is not None:
        _indices(function, outputs)


def _indices(function: str, node: object) -> list[int]:
    """Those of the "value" nodes inside `node`."""
    match node:
        case ("value", int(index)) if index >= 0:
            return [index]
        case ("text", ("value", _) as value) | ("dense" | "words" | "rows", tuple(), ("value", _) as value):
            return _indices(function, value)
        case ("constant", _) | ("other", str()):
            return []
        case ("tuple" | "list", tuple(children)):
            return [index for child in children for index in _indices(function, child)]
        case ("dict", tuple(keys), tuple(children)) | ("namedtuple" | "class", str(), tuple(keys), tuple(children)):
            if len(keys) == len(children):
                return _indices(function, ("tuple", children))
    raise SuppleValueError(f"{function}: {node!r:.80} does not describe an input or a result")


def flatten(function: str, inputs: Inputs, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """The flat arguments of a call of `function`."""
    positional = [name for name, passing, _, _ in inputs if passing != "keyword"]
    if len(args) > len(positional):
        expected = f"{len(positional)} positional argument{'s' * (len(positional) != 1)} ({', '.join(positional)})"
        raise SuppleTypeError(f"{function}: expected {expected}, got {len(args)}")
    given = dict(zip(positional, args, strict=False))
    if kwargs:
        keywords = [name for name, passing, _, _ in inputs if passing != "positional"]
        for name in kwargs:
            if name not in keywords:
                raise SuppleTypeError(f"{function}: unexpected keyword {name!r}; the keywords are {keywords}")
            if name in given:
                raise SuppleTypeError(f"{function}: {name} is given both by position and by keyword")
        given.update(kwargs)
    flat: dict[int, object] = {}
    for name, _, node, optional in inputs:
        if name in given:
            _flatten(node, given[name], f"{function}: {name}", flat)
        elif not optional:
            required = [name for name, _, _, optional in inputs if not optional]
            expected = f"{len(required)} argument{'s' * (len(required) != 1)} ({', '.join(required)})"
            raise SuppleTypeError(f"{function}: {name} is missing: expected {expected}, got {len(given)}")
    return [flat[index] for index in range(len(flat))]


def _flatten(node: Node, value: Any, path: str, flat: dict[int, object]) -> None:
    match node:
        case ("value", index):
            flat[index] = value
        case ("text", child):
            if not all(isinstance(item, str) for item in np.asarray(value, object).flat):
                raise SuppleTypeError(f"{path}: expected an array of strings, got {_brief(value)}")
            _flatten(child, text_codes(value), path, flat)
        case ("dense", order, child):
            layout = layout_of(value)
            if layout and layout.bits.ndim == len(order) and not layout.bits.transpose(order).flags.c_contiguous:
                raise SuppleValueError(
                    f"{path} is not laid out as its example was, which decides whether the model's reshape() or "
                    "contiguous() copies it, and so what a write reaches: pass a tensor that is laid out like the "
                    'example, or use torch.compile(model, backend="supple")'
                )
            _flatten(child, value, path, flat)
        case ("constant" | "other", expected):
            if not _is_baked(node, value):
                shown = expected if node[0] == "other" else repr(expected)
                raise SuppleValueError(f"{path} was fixed to {shown} at compile time, got {_brief(value)}")
        case ("tuple" | "list" | "namedtuple" as kind, *_, children):
            if not isinstance(value, tuple | list):
                raise SuppleTypeError(f"{path}: expected a {kind} of {len(children)} items, got {_brief(value)}")
            if len(value) != len(children):
                raise SuppleTypeError(f"{path}: expected {len(children)} items, got {len(value)}")
            for position, child in enumerate(children):
                _flatten(child, value[position], f"{path}[{position}]", flat)
        case ("dict" | "class", *_, keys, children) if isinstance(value, Mapping):
            required = [key for key, child in zip(keys, children, strict=True) if child != ("constant", None)]
            if any(key not in value for key in required) or any(key not in keys for key in value):
                raise SuppleTypeError(f"{path}: expected the keys {list(keys)}, got {list(value)}")
            for key, child in zip(keys, children, strict=True):
                _flatten(child, value.get(key), f"{path}[{key!r}]", flat)
        case ("class", name, keys, children):
            if not all(hasattr(value, str(key)) for key in keys):
                raise SuppleTypeError(f"{path}: expected a {name}, got {_brief(value)}")
            for key, child in zip(keys, children, strict=True):
                _flatten(child, getattr(value, str(key)), f"{path}.{key}", flat)
        case ("dict", keys, _):
            raise SuppleTypeError(f"{path}: expected a dict with the keys {list(keys)}, got {_brief(value)}")
        case _:
            raise SuppleValueError(f"{path}: {node!r} does not describe an input")


def _is_baked(node: Node, value: object) -> bool:
    # By text, so that NaN equals itself, and 0.0, -0.0, 0 and False all differ.
    given = baked(value)
    return given[0] == node[0] and repr(given[1]) == repr(node[1])


def _brief(value: object) -> str:
    return repr(value) if baked(value)[0] == "constant" else f"a value of type {type(value).__name__}"


def _dicts(keys: Sequence[object], matrix: NDArray[Any]) -> list[dict[object, Any]]:
    """Many rows are filled by columns, which takes half the time."""
    if len(matrix) < len(keys):
        return [dict(zip(keys, row, strict=True)) for row in matrix.tolist()]
    rows: list[dict[object, Any]] = [{} for _ in range(len(matrix))]
    for key, column in zip(keys, matrix.T.tolist(), strict=True):
        for row, value in zip(rows, column, strict=True):
            row[key] = value
    return rows


def rebuild(node: Node, flat: Sequence[object], rebuilders: Rebuilders) -> object:
    """The Python result that `node` describes."""
    match node:
        case ("value", int(index)):
            if index >= len(flat):
                raise SuppleValueError(f"the outputs name result number {index}, but there are {len(flat)} results")
            return flat[index]
        case ("constant", value):
            return value
        case ("words", words, child):
            return np.array(words, object)[np.asarray(rebuild(child, flat, rebuilders))]
        case ("rows", keys, child):
            return _dicts(keys, np.asarray(rebuild(child, flat, rebuilders)))
    values = [rebuild(child, flat, rebuilders) for child in node[-1]]
    match node:
        case ("tuple", _):
            return tuple(values)
        case ("list", _):
            return values
        case ("namedtuple" | "class", name, _, _) if name in rebuilders:
            return rebuilders[name](values)
        case ("namedtuple", name, keys, _):
            return _namedtuple(name, keys)(*values)
        case ("dict" | "class", *_, keys, _):
            return dict(zip(keys, values, strict=True))
    raise SuppleValueError(f"{node!r} does not describe a result")


@functools.cache
def _namedtuple(name: str, keys: tuple[str, ...]) -> Callable[..., object]:
    short = name.rpartition(".")[2]
    return collections.namedtuple(short if short.isidentifier() else "Result", keys, rename=True)
