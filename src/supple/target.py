"""Targets: what kind of processor code is generated for, with that kind's options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from supple.errors import SuppleTypeError, SuppleValueError

# DLPack's device type for each kind that a program may name. Not every kind has a back end, and one may add its own.
DEVICE_TYPES = {"llvm": 1, "cuda": 2, "opencl": 4, "vulkan": 7, "metal": 8, "rocm": 10, "webgpu": 15}
_ALIASES = {"cpu": "llvm"}


def _load_backend(kind: str) -> None:
    """Imports the module that an installed package names for `kind`, which registers its back end."""
    from importlib.metadata import entry_points  # which takes longer to import than all that loads a saved file

    for entry in entry_points(group="supple.backends", name=kind):
        entry.load()


@dataclass(frozen=True, init=False)
class Target:
    """Made from text (`"llvm -mcpu=haswell"`), a dict (`{"kind": "llvm", "mcpu": "haswell"}`) or another target."""

    kind: str
    options: tuple[tuple[str, str], ...]
    host: Target | None

    def __init__(self, target: TargetLike = "llvm", host: TargetLike | None = None) -> None:
        options: dict[str, Any] = {}
        if isinstance(target, Target):
            options = {"kind": target.kind, **dict(target.options), "host": target.host}
        elif isinstance(target, Mapping):
            options = dict(target)
        elif isinstance(target, str):
            options["kind"], *flags = target.split() or [""]
            for flag in flags:
                name, _, value = flag.lstrip("-").partition("=")
                if not (flag.startswith("-") and name and value):
                    raise SuppleValueError(f"target {target!r}: an option is written -name=value, not {flag!r}")
                options[name] = value
        else:
            raise SuppleTypeError(f"a target is a string or a dict, not {type(target).__name__}")
        kind, stated_host = str(options.pop("kind", "")), options.pop("host", None)
        if _ALIASES.get(kind, kind) not in DEVICE_TYPES:
            _load_backend(kind)
        if _ALIASES.get(kind, kind) not in DEVICE_TYPES:
            raise SuppleValueError(
                f"unknown target {kind!r}; the known ones are {', '.join([*DEVICE_TYPES, *_ALIASES])}"
            )
        texts = {str(k): ",".join(map(str, v)) if isinstance(v, list | tuple) else str(v) for k, v in options.items()}
        for name, value in texts.items():
            if len(f"{name}={value}".split()) != 1 or not value or not name[:1].isalpha() or "=" in name:
                raise SuppleValueError(f"target {kind!r}: the option {name!r} cannot be {value!r}")
        host = host or stated_host
        object.__setattr__(self, "kind", _ALIASES.get(kind, kind))
        object.__setattr__(self, "options", tuple(sorted(texts.items())))
        object.__setattr__(self, "host", None if host is None else Target(host))

    @property
    def is_host(self) -> bool:
        """Whether its tensors are in the CPU's memory."""
        return DEVICE_TYPES[self.kind] == DEVICE_TYPES["llvm"]

    def option(self, name: str) -> str | None:
        return dict(self.options).get(name)

    def __str__(self) -> str:
        """Its text, without the host."""
        return " ".join([self.kind, *(f"-{name}={value}" for name, value in self.options)])

    def __repr__(self) -> str:
        return f"Target({str(self)!r}{f', host={self.host!r}' if self.host else ''})"


TargetLike: TypeAlias = Target | str | Mapping[str, Any]
