"""The functions that programs call by name: the built-ins, and those that users register."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar, overload

from supple.errors import SuppleTypeError, SuppleValueError, UnsupportedError
from supple.runtime.arguments import adapt_result
from supple.runtime.builtins import BUILTINS
from supple.runtime.devices.builtins import DEVICE_BUILTINS

F = TypeVar("F", bound=Callable[..., Any])

_BUILTIN_PREFIX = "vm.builtin."

DRAW = "torch.draw"
"""The function through which a PyTorch model gets random numbers."""


def _first_draw(*arguments: object) -> object:
    """Stands in for the front end's function, so that PyTorch is imported only for a model that needs it."""
    if find_spec("torch") is None:
        raise UnsupportedError('this model draws random numbers with PyTorch: pip install "supple[torch]"')
    # The one place where the run time loads a higher layer, which registers the real function in place of this one.
    import_module("supple.frontends.torch.random")
    return call_back(DRAW, arguments, 0)


_registered: dict[str, Callable[..., Any]] = {DRAW: _first_draw}


@overload
def register_func(name: str, function: F, /, *, override: bool = True) -> F: ...
@overload
def register_func(name: str, /, *, override: bool = True) -> Callable[[F], F]: ...
def register_func(name: str, function: F | None = None, /, *, override: bool = True) -> F | Callable[[F], F]:
    """Lets programs call `function` as `name`. Without `function`, this is a decorator.

    Tensors reach the function as `supple.Tensor`s over the program's own memory, which it may keep or return. The name
    is looked up at each call. It replaces an earlier function of that name, unless `override` is false.
    """
    if not isinstance(name, str):
        raise SuppleTypeError(f"register_func: the name must be a str, got {name!r}")
    if name.startswith(_BUILTIN_PREFIX):
        raise SuppleValueError(
            f"register_func: cannot register {name!r}: names that start with {_BUILTIN_PREFIX!r} are reserved for "
            "Supple's built-ins"
        )

    def register(function: F) -> F:
        if not callable(function):
            raise SuppleTypeError(f"register_func: expected a callable for {name!r}, got {function!r}")
        if name in _registered and not override:
            raise SuppleValueError(f"register_func: {name!r} is already registered")
        _registered[name] = function
        return function

    return register if function is None else register(function)


def call_back(name: str, arguments: tuple[object, ...], destinations: int) -> object:
    """For native code: calls the function `name`, and gives its result in a form that native code knows."""
    if name in DEVICE_BUILTINS:  # their results are in that form already
        return DEVICE_BUILTINS[name](*arguments)
    function = BUILTINS.get(name) or _registered.get(name)
    if function is None:
        raise SuppleValueError(f"no function is registered as {name!r}; give one to supple.register_func")
    try:
        result = function(*arguments)
    except TypeError:
        if name in BUILTINS:
            _check_count(name, function, arguments)
        raise
    return None if destinations else adapt_result(name, result)


def _check_count(name: str, builtin: Callable[..., Any], arguments: tuple[object, ...]) -> None:
    signature = inspect.signature(builtin)
    try:
        signature.bind(*arguments)
    except TypeError:
        expected = ", ".join(signature.parameters)
        raise SuppleTypeError(f"{name}: expected the arguments ({expected}), got {len(arguments)}") from None
