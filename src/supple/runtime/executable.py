"""A lowered program with its code and constants, ready to be called."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, Literal, NoReturn, get_args

import numpy as np
from numpy.typing import NDArray

from supple.errors import SuppleError, SuppleValueError, UnsupportedError
from supple.native import features
from supple.native.files import PathLike, as_path
from supple.runtime.callee import Callee, Variants, inputs_of
from supple.runtime.explanation import Explanation
from supple.runtime.layouts import layout_of
from supple.runtime.origin import Origin, settle
from supple.runtime.program import Parameter, Program
from supple.runtime.saved import manifest
from supple.runtime.state import restore, stored
from supple.runtime.structure import Rebuilders, flatten, parameter_names, state_names
from supple.runtime.tensor import Tensor
from supple.runtime.vm import Profiler

Mode = Literal["compiled", "bytecode"]


class UnknownFunctionError(SuppleValueError, KeyError):
    """A name that no public function of an executable has."""

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True, slots=True)
class Stats:
    """What compiling gave and what it cost."""

    kernels: int = 0
    workspace_bytes: int | None = 0
    """The planned arena, or None where it depends on the arguments."""
    seconds: dict[str, float] = field(default_factory=dict)
    """By compile stage."""
    explanation: Explanation = field(default_factory=Explanation, repr=False)


class Executable:
    """`executable(...)` calls the function "main", and `executable["name"]` gives any public one.

    `objects` define every kernel's symbol. In compiled mode they also include `emit.compile_program(program, ...)`.
    `constants` are NumPy arrays and strings, by the index that the program uses. The executable keeps the arrays
    themselves, so pass a list that has been through `constants.place_constants`, which takes the snapshot.
    `unrunnable` says why this machine cannot run the objects: they are then not loaded, and a call raises it.
    `variants` compile kernels on demand for arguments that overlap in different orders.
    `needs` is what the objects ask of a CPU (see `native.features`), and `origin` is what they were compiled from.
    """

    # `__call__` is a slot that holds the native entry of "main", so that a call runs no Python on its way there.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Callable[..., Any]

    def __init__(
        self,
        program: Program,
        objects: Sequence[bytes],
        constants: Sequence[object] = (),
        mode: Mode = "compiled",
        stats: Stats | None = None,
        rebuilders: Rebuilders | None = None,
        *,
        unrunnable: str | None = None,
        variants: Variants | None = None,
        needs: Sequence[str] = (),
        origin: Origin | None = None,
    ) -> None:
        if mode not in get_args(Mode):
            raise SuppleValueError(f"unknown exec_mode {mode!r}; the modes are {', '.join(get_args(Mode))}")
        self.program, self.objects, self.constants, self.mode = program, tuple(objects), tuple(constants), mode
        self.stats, self._rebuilders, self._unrunnable = stats or Stats(), dict(rebuilders or {}), unrunnable
        self._variants, self._needs, self._origin = dict(variants or {}), tuple(needs), origin
        self._indices = {function.name: index for index, function in enumerate(program.functions) if function.public}
        self._entries: dict[str, Callable[..., Any]]
        if unrunnable is None:
            self._callee = Callee(program, objects, constants, mode == "bytecode", self._rebuilders, self._variants)
            self._entries = {name: self._callee.entry(index) for name, index in self._indices.items()}
        else:
            self._entries = dict.fromkeys(self._indices, _raising(UnsupportedError, unrunnable))
        self.__call__ = self._entries.get("main") or _raising(UnknownFunctionError, self._unknown("main"))

    def __getitem__(self, name: str) -> Callable[..., Any]:
        try:
            return self._entries[name]
        except (KeyError, TypeError):
            raise UnknownFunctionError(self._unknown(name)) from None

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def bind(self, name: str, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        """A callable without arguments that calls the function `name` on these. It sees later writes into them.

        An input on the CPU that the function wants on a GPU is copied there now.
        """
        entry = self[name]
        if self._unrunnable is not None:
            return entry
        return self.bind_flat(name, flatten(name, inputs_of(self.program.functions[self._indices[name]]), args, kwargs))

    def parameters(self, name: str) -> dict[str, Parameter]:
        """The flat parameters of a function, by name."""
        if name not in self:
            raise UnknownFunctionError(self._unknown(name))
        function = self.program.functions[self._indices[name]]
        names = parameter_names(function.inputs, [parameter.name for parameter in function.parameters])
        given = len(names) - len(state_names(function.inputs))
        return dict(zip(names[:given], function.parameters, strict=False))

    def bind_flat(self, name: str, flat: Sequence[object]) -> Callable[[], Any]:
        """`bind`, with one argument for each flat parameter."""
        entry = self[name]
        if self._unrunnable is not None:
            return entry
        index = self._indices[name]
        placed = map(_placed, self.program.functions[index].parameters, flat)
        return functools.partial(self._callee.flat_entry(index), *placed)

    def explain(self) -> Explanation:
        """Each kernel's rule, and for one that missed a faster rule, the reason and the user's line."""
        return self.stats.explanation

    @property
    def state(self) -> Mapping[str, Tensor]:
        """The executable's own copies of the tensors that its model writes to, by name. They may be written to."""
        return MappingProxyType(self._callee.state if self._unrunnable is None else {})

    @property
    def origin(self) -> Origin:
        if self._origin is None:
            raise UnsupportedError(
                "this executable cannot be stored: its module has an attribute that JSON cannot hold"
            )
        return self._origin

    def save(self, path: PathLike) -> None:
        """Writes one file for `supple.load`, with code, weights and module. If that fails, an old file stays whole."""
        manifest.write(as_path(path), self.saved())

    def saved(self) -> manifest.Saved:
        code, stats = None, self.stats
        # Bytecode and GPU kernels have no stored form, so they are compiled again from the module.
        if self.mode == "compiled" and all(isinstance(x, np.ndarray | str) for x in self.constants):
            parts = (self.program.functions, self.objects, self.constants, tuple(self._variants))
            if not any(x.gpu for function in self.program.functions for x in function.parameters):
                code = manifest.Code(
                    self._needs, *parts, stats.kernels, stats.workspace_bytes, stats.explanation, self.program.natives
                )
        return manifest.Saved(self.origin, self.mode == "bytecode", code, stored(self.state))

    @contextmanager
    def profile(self, profiler: Profiler) -> Iterator[None]:
        """Within this block, tells `profiler` the symbol and the seconds of every kernel that runs."""
        interpreter = self._callee.interpreter if self._unrunnable is None else None
        if interpreter is None:
            raise SuppleValueError('profiling needs an executable for this machine with exec_mode="bytecode"')
        interpreter.profiler = profiler
        try:
            yield
        finally:
            interpreter.profiler = None

    def _unknown(self, name: object) -> str:
        return f"there is no public function {name!r}; the functions are {', '.join(self._indices) or 'none'}"

    def __reduce__(self) -> tuple[object, ...]:
        """For worker processes that run this release."""
        parts = (self.program, self.objects, list(self.constants), self.mode, self.stats, self._rebuilders)
        return _restore, (*parts, self._unrunnable, self._variants, self._needs, self._origin), stored(self.state)

    def __setstate__(self, values: Sequence[NDArray[Any]]) -> None:
        if values and self._unrunnable is None:
            restore(self.state, values)

    def __repr__(self) -> str:
        return f"<supple executable ({self.mode}) of {', '.join(self._indices)}>"


def _placed(parameter: Parameter, value: object) -> object:
    layout = layout_of(value) if parameter.gpu and not parameter.written else None
    return layout.dense().to(parameter.gpu) if layout and layout.device.is_cpu else value


def _raising(error: type[SuppleError], message: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise error(message)

    return refuse


def _restore(
    program: Program,
    objects: Sequence[bytes],
    constants: list[object],
    mode: Mode,
    stats: Stats,
    rebuilders: Rebuilders,
    unrunnable: str | None,
    variants: Variants,
    needs: Sequence[str],
    origin: Origin | None,
) -> Executable:
    if unrunnable is None and (lacking := features.lacking(needs)):
        unrunnable = f"this CPU lacks {', '.join(lacking)}: save the executable, and supple.load compiles it again"
    # `copy.copy` passes the original's own origin, which settling must not change.
    origin = origin and replace(origin, weights=list(origin.weights))
    settle(constants, origin)
    parts = (program, objects, constants, mode, stats, rebuilders)
    return Executable(*parts, unrunnable=unrunnable, variants=variants, needs=needs, origin=origin)
