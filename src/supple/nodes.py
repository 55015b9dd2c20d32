"""What the nodes of every IR share: hash-consing, attribute tables, and traversal without recursion."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any, Generic, TypeVar
from weakref import ref

T = TypeVar("T", bound=Hashable)
R = TypeVar("R", covariant=True)

# A `WeakValueDictionary` runs Python code for each lookup, insertion and removal, and takes a tenth of a compilation.
_TABLE: dict[Hashable, ref[Any]] = {}


@cache
def _fields(cls: type) -> dict[str, Any]:
    """With their defaults."""
    return {field.name: field.default for field in dataclasses.fields(cls)}


class _Interning(type):
    def __call__(cls: Any, *args: Any, **kwargs: Any) -> Any:
        fields = _fields(cls)
        if len(args) < len(fields):
            args += tuple([kwargs.get(*field) for field in fields.items()][len(args) :])
        key = cls, cls._identity(args)
        if (known := _TABLE.get(key)) is not None and (node := known()) is not None:
            return node
        new = object.__new__(cls)
        new.__dict__.update(zip(fields, args, strict=True))
        new.__post_init__()
        entry = ref(new, partial(_TABLE.pop, key))
        while (node := _TABLE.setdefault(key, entry)()) is None:
            pass  # another thread is about to remove the entry of a node that has died
        return node


class Interned(metaclass=_Interning):
    """A base for frozen dataclasses of which equal instances are one object, so `==` and `hash` cost nothing."""

    @staticmethod
    def _identity(fields: tuple[Any, ...]) -> tuple[Any, ...]:
        return fields

    def __post_init__(self) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in _fields(type(self)))


class lazy(Generic[R]):
    """`functools.cached_property` without its lock, which before Python 3.12 a forked child may find taken for good."""

    def __init__(self, compute: Callable[[Any], R]) -> None:
        self._compute, self._name, self.__doc__ = compute, compute.__name__, compute.__doc__

    def __get__(self, node: Any, owner: type | None = None) -> R:
        if node is None:
            return self  # type: ignore[return-value]
        value: R = node.__dict__.setdefault(self._name, self._compute(node))
        return value


class Attrs(Mapping[str, Any]):
    """An immutable table of attributes. Values compare by `repr`, which tells 1 from 1.0 and 0.0 from -0.0."""

    def __init__(self, items: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        self._items = {**(items or {}), **more}

    def __getitem__(self, name: str) -> Any:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __or__(self, other: Mapping[str, Any]) -> Attrs:
        return Attrs({**self._items, **other})

    def __repr__(self) -> str:
        return self._text

    @lazy
    def _text(self) -> str:
        return repr(dict(sorted(self._items.items())))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and repr(self) == repr(Attrs(other))

    def __hash__(self) -> int:
        return hash(repr(self))


NO_ATTRS = Attrs()


def post_order(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Yields each node of a DAG once, after its children."""
    seen: set[T] = set()
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(children(root)))]
        while stack:
            node, pending = stack[-1]
            for child in pending:
                if child not in seen:
                    seen.add(child)
                    stack.append((child, iter(children(child))))
                    break
            else:
                stack.pop()
                yield node


class Names:
    """Hands out names that differ from each other: `x`, `x_1`, `x_2`."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._next = dict.fromkeys(taken, 1)

    def fresh(self, hint: str) -> str:
        name = hint
        while name in self._next:
            name = f"{hint}_{self._next[hint]}"
            self._next[hint] += 1
        self._next[name] = 1
        return name
