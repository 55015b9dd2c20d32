"""The Python state that a model may change when it is called: attributes, containers, and a function's variables."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import is_
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch

from supple.frontends.torch.locations import is_machinery

_ABSENT = object()
_LEAVES = (int, float, str, torch.Tensor, type(None))
_DATA = (*_LEAVES, list, dict, deque)
_MEMBERS = ("_modules", "_parameters", "_buffers")


@dataclass(frozen=True, eq=False)
class Slot:
    """A key of a dict, an attribute of a class, a cell, or a whole sequence, whose value is then a tuple."""

    name: str
    holder: Any
    key: Any = None

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key, _ABSENT)
        if isinstance(self.holder, type):
            return vars(self.holder).get(self.key, _ABSENT)
        if not isinstance(self.holder, CellType):
            return tuple(self.holder)
        with contextlib.suppress(ValueError):  # it is empty
            return self.holder.cell_contents
        return _ABSENT

    def set(self, value: Any) -> None:
        match self.holder:
            case dict() if value is _ABSENT:
                del self.holder[self.key]
            case dict():
                self.holder[self.key] = value
            case type():
                setattr(self.holder, self.key, value)
            case CellType() if value is _ABSENT:
                del self.holder.cell_contents
            case CellType():
                self.holder.cell_contents = value
            case _:
                self.holder.clear()
                (self.holder.update if isinstance(self.holder, set) else self.holder.extend)(value)


class Snapshot:
    """What can be reached from a model, a function or any other value, as it is now."""

    def __init__(self, root: Any) -> None:
        self._slots: dict[Slot, Any] = {}
        self._tables: list[tuple[dict[Any, Any], dict[Any, Any], Callable[[Any], str]]] = []
        while isinstance(root, functools.partial):
            root = root.func
        pending, seen = (
            deque([("", root), *self._note(() if isinstance(root, torch.nn.Module) else _variables(root))]),
            set[int](),
        )
        while pending:
            name, value = pending.popleft()
            if not isinstance(value, _LEAVES) and id(value) not in seen:
                seen.add(id(value))
                pending += self._enter(name, value)

    def _enter(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict):
            owner, _, table = name.rpartition(".")
            yield from self._table(value, _attribute(owner) if table in _MEMBERS else lambda key: f"{name}[{key!r}]")
        elif isinstance(value, tuple | list | set | deque):
            if not isinstance(value, tuple):
                self._slots[Slot(name, value)] = tuple(value)
            yield from ((f"{name}[{at}]", item) for at, item in enumerate(value))
        elif isinstance(value, MethodType):
            yield name, value.__self__
        elif has_attributes(value):
            yield from self._table(vars(value), _attribute(name))
            if isinstance(value, torch.nn.Module):
                yield type(value).__name__, type(value)
        elif (
            isinstance(value, type) and issubclass(value, torch.nn.Module) and not value.__module__.startswith("torch.")
        ):
            shared = (Slot(f"{name}.{key}", value, key) for key in vars(value) if not key.startswith("__"))
            yield from self._note(
                slot for slot in (*shared, *_variables(value.forward)) if isinstance(slot.get(), _DATA)
            )

    def _table(self, table: dict[Any, Any], name: Callable[[Any], str]) -> Iterator[tuple[str, Any]]:
        self._tables.append((table, copy := _entries(table), name))
        return ((name(key), value) for key, value in copy.items() if not isinstance(value, _LEAVES))

    def _note(self, slots: Iterable[Slot]) -> Iterator[tuple[str, Any]]:
        for slot in slots:
            self._slots[slot] = value = slot.get()
            yield slot.name, value

    def items(self) -> Iterator[tuple[Slot, Any]]:
        yield from self._slots.items()
        for table, copy, name in self._tables:
            yield from ((Slot(name(key), table, key), value) for key, value in copy.items())

    def changes(self) -> dict[Slot, Any]:
        """The slots that hold something else now, or are new, with what they held."""
        changed = {slot: value for slot, value in self._slots.items() if not _is_same(slot.get(), value)}
        for table, copy, name in self._tables:
            for key in copy | _entries(table):
                if (old := copy.get(key, _ABSENT)) is not dict.get(table, key, _ABSENT):
                    changed[Slot(name(key), table, key)] = old
        return changed

    def has_changed(self) -> bool:
        """Whether `changes` has any. This is several times as fast."""
        for table, copy, _ in self._tables:
            if len(table) != len(copy) or (copy and not all(map(is_, dict.values(table), copy.values()))):
                return True
        return not all(_is_same(slot.get(), value) for slot, value in self._slots.items())

    def reaches(self, holder: Any) -> bool:
        holders = (*(slot.holder for slot in self._slots), *(table for table, _, _ in self._tables))
        return any(x is holder for x in holders)

    def restore(self) -> None:
        for slot, value in self.changes().items():
            slot.set(value)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Within this block, each slot holds what it held then."""
        current = {}
        for slot, value in self.changes().items():
            current[slot] = slot.get()
            slot.set(value)
        try:
            yield
        finally:
            for slot, value in current.items():
                slot.set(value)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Each with the name of a place that holds it."""
        for slot, value in self.items():
            if isinstance(value, torch.Tensor):
                yield slot.name, value
            elif isinstance(value, tuple):
                yield from ((f"{slot.name}[{at}]", x) for at, x in enumerate(value) if isinstance(x, torch.Tensor))


def _entries(table: dict[Any, Any]) -> dict[Any, Any]:
    """As they are stored. A subclass may make a new value at each lookup."""
    return dict(dict.items(table))


def _variables(function: Any) -> Iterator[Slot]:
    """Those that it names itself. The functions that it calls lead into every library."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if isinstance(function, FunctionType) and not is_machinery(code := function.__code__):
        yield from map(Slot, code.co_freevars, function.__closure__ or ())
        yield from (Slot(name, function.__globals__, name) for name in code.co_names if name in function.__globals__)


def _attribute(owner: str) -> Callable[[Any], str]:
    return lambda key: f"{owner}.{key}" if owner else str(key)


def has_attributes(value: Any) -> bool:
    """Loggers, locks, modules, classes and the like hold nothing of the model's."""
    if isinstance(value, torch.nn.Module | SimpleNamespace):
        return True
    package = str(type(value).__module__).partition(".")[0]
    is_foreign = package in sys.stdlib_module_names or package in ("torch", "supple")
    return not is_foreign and not inspect.isclass(value) and not inspect.ismodule(value) and hasattr(value, "__dict__")


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) is tuple and len(a) == len(b) and all(map(_is_same, a, b)))
