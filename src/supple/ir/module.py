"""Modules: graph functions and kernels, side by side."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from supple.errors import SuppleTypeError, SuppleValueError
from supple.ir.device import VDevice
from supple.ir.expr import Function
from supple.kernel.stmt import Kernel
from supple.nodes import NO_ATTRS, Attrs

if TYPE_CHECKING:
    from supple.script.printer import Script


@dataclass(frozen=True, eq=False, repr=False)
class Module:
    """An immutable program. `global_infos["vdevice"]` is the tuple of its devices."""

    functions: Mapping[str, Function | Kernel] = field(default_factory=dict)
    attrs: Attrs = NO_ATTRS
    global_infos: Attrs = NO_ATTRS

    def __post_init__(self) -> None:
        if not isinstance(self.functions, Mapping):
            raise SuppleTypeError(f"a module takes a dict of functions by name, not a {type(self.functions).__name__}")
        functions = dict(self.functions)
        for name, function in self.functions.items():
            if not isinstance(name, str) or not isinstance(function, Function | Kernel):
                raise SuppleTypeError(f"a module holds functions and kernels by name, not {name!r}: {function!r}")
            if isinstance(function, Function) and function.callees:
                functions[name] = replace(function, callees=())
                for callee, definition in function.callees:
                    if functions.setdefault(callee, definition).body != definition.body:
                        raise SuppleValueError(f"{name} calls a function {callee!r}, but the module has another")
        devices = self.global_infos.get("vdevice", ())
        if not isinstance(devices, tuple | list) or not all(isinstance(device, VDevice) for device in devices):
            raise SuppleTypeError('the global info "vdevice" must be a list of VDevice')
        object.__setattr__(self, "attrs", Attrs(self.attrs))
        object.__setattr__(self, "global_infos", Attrs(self.global_infos))
        object.__setattr__(self, "functions", MappingProxyType(functions))

    def __getitem__(self, name: str) -> Function | Kernel:
        if name not in self.functions:
            raise SuppleValueError(f"the module has no function {name!r}; it has {', '.join(self.functions) or 'none'}")
        return self.functions[name]

    def __contains__(self, name: object) -> bool:
        return name in self.functions

    def __iter__(self) -> Iterator[str]:
        return iter(self.functions)

    def __repr__(self) -> str:
        return str(self.script())

    def __deepcopy__(self, memo: object) -> Module:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        from supple.ir.json import load_json, save_json  # they are built on modules

        return load_json, (save_json(self),)

    def script(self) -> Script:
        """Its text, which `supple.script.parse` reads back."""
        from supple.script.printer import to_script  # the printer is built on the IR

        return to_script(self)

    @property
    def vdevices(self) -> tuple[VDevice, ...]:
        return tuple(self.global_infos.get("vdevice", ()))

    @property
    def graph_functions(self) -> dict[str, Function]:
        return {name: function for name, function in self.functions.items() if isinstance(function, Function)}

    @property
    def kernels(self) -> dict[str, Kernel]:
        return {name: kernel for name, kernel in self.functions.items() if isinstance(kernel, Kernel)}

    def with_functions(self, functions: Mapping[str, Function | Kernel]) -> Module:
        """A module with these functions added, or put in place of those of the same name."""
        return replace(self, functions={**self.functions, **functions})

    def with_attr(self, name: str, value: Any) -> Module:
        return replace(self, attrs=self.attrs | {name: value})

    def with_global_info(self, name: str, values: Any) -> Module:
        if not isinstance(values, Iterable):
            raise SuppleTypeError(f"the global info {name!r} must be a list, not a {type(values).__name__}")
        return replace(self, global_infos=self.global_infos | {name: tuple(values)})
