"""Describes how a model is called and what it returns, in the structures of `runtime.structure`."""

from __future__ import annotations

import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils import _pytree as pytree

from supple.errors import UnsupportedError
from supple.frontends.torch.objects import Packed
from supple.runtime.structure import Inputs, Node, Passing, baked

Rebuilders = dict[str, Callable[[list[Any]], object]]

_PASSING: dict[Any, Passing] = {
    inspect.Parameter.POSITIONAL_ONLY: "positional",
    inspect.Parameter.POSITIONAL_OR_KEYWORD: "either",
    inspect.Parameter.KEYWORD_ONLY: "keyword",
}


@dataclass(frozen=True)
class Argument:
    """A Python parameter. `given` is its place among the example's positional, then keyword arguments."""

    name: str
    passing: Passing
    given: int | None
    default: Node | None = None


def arguments_of(signature: inspect.Signature, positional: int, keywords: Sequence[str]) -> list[Argument]:
    """In the order of the signature. A parameter that the example leaves out is fixed to its default."""
    places = {name: positional + place for place, name in enumerate(keywords)}
    bound = signature.bind(*range(positional), **places).arguments
    arguments = []
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            arguments += [Argument(f"{name}_{n}", "positional", place) for n, place in enumerate(bound.get(name, ()))]
        elif parameter.kind is parameter.VAR_KEYWORD:
            arguments += [Argument(key, "keyword", place) for key, place in bound.get(name, {}).items()]
        else:
            default = None if parameter.default is parameter.empty else baked(parameter.default)
            arguments.append(Argument(name, _PASSING[parameter.kind], bound.get(name), default))
    return arguments


def describe_inputs(
    arguments: Sequence[Argument],
    specs: Sequence[pytree.TreeSpec],
    leaves: Sequence[Node | None],
    value: Callable[[int, str, Node], Node],
) -> tuple[Inputs, list[tuple[int, str]]]:
    """The inputs, and for each flat parameter its leaf and its name. A leaf is None unless it is baked in.

    Parameters are numbered in the order of the signature, so that a call by position needs no rearranging.
    `value` gives a parameter's node from its leaf, its name and its plain node.
    """
    starts = [sum(spec.num_leaves for spec in specs[:place]) for place in range(len(specs))]
    parameters: list[tuple[int, str]] = []

    def describe(argument: Argument) -> tuple[str, Passing, Node, bool]:
        if argument.given is None:
            assert argument.default is not None
            return argument.name, argument.passing, argument.default, True
        places = iter(range(starts[argument.given], len(leaves)))

        def leaf(path: str) -> Node:
            place = next(places)
            if (fixed := leaves[place]) is not None:
                return fixed
            parameters.append((place, path))
            return value(place, path, ("value", len(parameters) - 1))

        node = _describe(specs[argument.given], argument.name, leaf, {})
        return argument.name, argument.passing, node, repr(node) == repr(argument.default)

    return tuple(map(describe, arguments)), parameters


def describe_outputs(spec: pytree.TreeSpec, leaves: Iterator[Node]) -> tuple[Node, Rebuilders]:
    rebuilders: Rebuilders = {}
    return _describe(spec, "", lambda path: next(leaves), rebuilders), rebuilders


def _describe(spec: pytree.TreeSpec, path: str, leaf: Callable[[str], Node], rebuilders: Rebuilders) -> Node:
    if spec.is_leaf():
        return leaf(path)
    keys = _keys(spec)
    children = tuple(
        _describe(child, f"{path}_{key}" if f"_{key}".isidentifier() else f"{path}_{place}", leaf, rebuilders)
        for place, (key, child) in enumerate(zip(keys, spec.children(), strict=True))
    )
    if spec.type in (tuple, list):
        return (spec.type.__name__, children)
    if spec.type is dict:
        return ("dict", keys, children)
    named_tuple = _named_tuple(spec)
    kind = named_tuple or spec.type
    name = f"{kind.__module__}.{kind.__qualname__}"
    # Two instances of a class may hold different fields, and so need different rebuilders.
    rebuilder = _Rebuilder(pytree.TreeSpec(spec.type, spec.context, [pytree.treespec_leaf()] * len(keys)))
    while rebuilders.setdefault(name, rebuilder) != rebuilder:
        name += "_"
    return ("namedtuple" if named_tuple else "class", name, keys, children)


@dataclass(frozen=True)
class _Rebuilder:
    spec: pytree.TreeSpec

    def __call__(self, values: list[Any]) -> object:
        result = pytree.SUPPORTED_NODES[self.spec.type].unflatten_fn(values, self.spec.context)
        return result.unpack() if isinstance(result, Packed) else result


def _named_tuple(spec: pytree.TreeSpec) -> Any:
    return spec.context if pytree.is_namedtuple_class(spec.context) else None


def _keys(spec: pytree.TreeSpec) -> tuple[Any, ...]:
    """The keys or attribute names of a container's children, or else their positions."""
    count = spec.num_children
    if named_tuple := _named_tuple(spec):
        return tuple(named_tuple._fields)
    if pytree.is_structseq_class(spec.type):
        return tuple(spec.type.__match_args__)
    context = spec.context[1] if spec.type is defaultdict else spec.context
    # A dataclass lists the fields that it holds, and then those that are None.
    for keys in (context, context[0] if isinstance(context, list) and context else None):
        if isinstance(keys, list) and len(keys) == count and all(baked(key)[0] == "constant" for key in keys):
            return tuple(keys)
    if spec.type in (dict, OrderedDict, defaultdict):
        raise UnsupportedError(f"the keys of a dict must be strings or numbers, not {context!r}")
    return tuple(range(count))
