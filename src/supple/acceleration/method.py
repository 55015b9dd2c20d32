"""A method of one module that compiled code stands in for, as long as the module stays as it was compiled."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from supple.acceleration.changes import Changes
from supple.errors import FallbackWarning
from supple.frontends.torch.exclusive import running_plain, wants_plain
from supple.target import Target

_PATIENCE = 3  # compilations in a row that served a single call, after which the model must stay as it is for a while

Tensors = Sequence[torch.Tensor]


class NotCompiled(Exception):
    """This call runs in PyTorch. The message says why, unless that is as the user expects."""


class Options(NamedTuple):
    quantize: str | None
    target: Target | None


class Method:
    """It lives in the module's own attributes. A copy or a pickle of the module gets one that has compiled nothing."""

    name: ClassVar[str]
    # Tracing marks the whole process and swaps a module's weights, so all calls wait for it.
    _lock: ClassVar = threading.RLock()
    __slots__ = ("_calls", "_changes", "_module", "_options", "_own", "_warned", "_wasted", "compiled")

    def __init__(self, module: Any, options: Options, own: Callable[..., Any] | None) -> None:
        self._module, self._options, self._own = module, options, own
        self._warned = set[str]()
        self._changes: Changes | None = None
        self._calls = self._wasted = 0
        self.compiled: dict[Any, Any] = {}

    @classmethod
    def install(cls, module: Any, options: Options) -> None:
        own = vars(module).get(cls.name)
        if not isinstance(own, cls) or own._options != options:
            setattr(module, cls.name, cls(module, options, own._own if isinstance(own, cls) else own))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._module, self._options, self._own)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._own or getattr(type(self._module), self.name).__get__(self._module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or wants_plain():
            return self.__wrapped__(*args, **kwargs)
        with self._lock:
            is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        if not (is_traced or self._module.training):
            try:
                return self._run(args, kwargs)
            except NotCompiled as reason:
                self._warn(str(reason))
        return self.plain(*args, **kwargs)

    def plain(self, *args: Any, **kwargs: Any) -> Any:
        with running_plain():
            return self.__wrapped__(*args, **kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _warn(self, reason: str) -> None:
        if reason and reason not in self._warned:
            self._warned.add(reason)
            subject = f"{type(self._module).__name__}.{self.name}"
            warnings.warn(f"{subject} runs in PyTorch: {reason}", FallbackWarning, stacklevel=3)

    def _current(self) -> dict[Any, Any]:
        """What has been compiled for the module as it is now."""
        if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            raise NotCompiled("autocast is on")
        with self._lock:
            if self._changes is None or self._changes.happened():
                self._wasted = self._wasted + 1 if self._calls == 1 else 0
                self.adopt({})
            self._calls += 1
            if self._wasted >= _PATIENCE and self._calls < _PATIENCE:
                raise NotCompiled("it changes after every call")
            return self.compiled

    def adopt(self, compiled: dict[Any, Any]) -> None:
        """Takes `compiled` for the code of the module as it is now."""
        self.compiled, self._changes, self._calls = compiled, Changes(self._module), 0

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        """Raises NotCompiled for a module that cannot be compiled as it is. Other calls wait meanwhile."""
        parts = list(self._module.modules())
        if any(part.training for part in parts):
            raise NotCompiled("a part of it is in training mode")
        if any(map(_has_users_hook, parts[1:])):
            raise NotCompiled("a part of it has a forward hook")
        if elsewhere := [x.device for x in self._module.parameters() if x.device.type not in ("cpu", "cuda")]:
            raise NotCompiled(f"it has weights on {elsewhere[0]}")
        subject, start = f"{type(self._module).__name__}.{self.name}", time.perf_counter()
        print(f"supple: compiling {subject} ...", end=" ", file=sys.stderr, flush=True)
        try:
            with self._lock, running_plain():
                yield
        finally:
            print(f"{time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
            assert self._changes is not None
            self._changes.accept_attributes()


def _has_users_hook(part: torch.nn.Module) -> bool:
    """A hook may do anything at each call. Those of PyTorch and transformers compute weights or collect results."""
    hooks = (*part._forward_hooks.values(), *part._forward_pre_hooks.values())
    return any(not str(getattr(hook, "__module__", "")).startswith(("torch.", "transformers.")) for hook in hooks)
