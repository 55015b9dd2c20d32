"""What a pass is, and how passes combine."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from typing import TypeAlias

from supple.errors import SuppleTypeError
from supple.ir.module import Module
from supple.target import Target

Pass: TypeAlias = Callable[[Module], Module]


def for_target(function: Callable[..., Module], target: Target, *more: object) -> Pass:
    """The pass that runs `function` for one target, under the same name."""

    @wraps(function, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
    def run(module: Module) -> Module:
        return function(module, target, *more)

    return run


def _require_module(module: object) -> None:
    if not isinstance(module, Module):
        raise SuppleTypeError(f"a pass takes a supple.Module, not a {type(module).__name__}")


def public_pass(function: Pass) -> Pass:
    """Marks a pass that users call by name, and so may hand something other than a module."""

    @wraps(function)
    def run(module: Module) -> Module:
        _require_module(module)
        return function(module)

    return run


def pass_name(step: Pass) -> str:
    return str(getattr(step, "__name__", type(step).__name__))


class Sequential:
    """A pass that runs other passes, in order. Lists among them are flattened."""

    def __init__(self, passes: Iterable[Pass | Iterable[Pass]], name: str = "sequential") -> None:
        if not isinstance(passes, Iterable) or isinstance(passes, str):
            raise SuppleTypeError(f"expected a list of passes, got {passes!r}")
        self.__name__ = name
        self.passes: tuple[Pass, ...] = tuple(
            x for step in passes for x in ([step] if callable(step) else Sequential(step))
        )

    def __call__(self, module: Module) -> Module:
        _require_module(module)
        for step in self.passes:
            module = step(module)
            if not isinstance(module, Module):
                raise SuppleTypeError(f"the pass {pass_name(step)} must return a module, not a {type(module).__name__}")
        return module

    def __iter__(self) -> Iterator[Pass]:
        return iter(self.passes)

    def __repr__(self) -> str:
        return f"Sequential([{', '.join(map(pass_name, self.passes))}])"
