"""The native run time of this process: loaded on first use, never unloaded, and reset in a forked child."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_int32, c_int64, c_void_p, py_object
from typing import Any

from supple.native import context, dlpack, entry, jit, launch, library, memory, python, state
from supple.native.python import Known
from supple.native.routines import Global, Routine
from supple.native.state import CPU_SET_WORDS, MAX_THREADS, Setting
from supple.native.systems import at_fork
from supple.runtime import cpus

_METH_FASTCALL_WITH_KEYWORDS = 0x80 | 0x02


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int32), ("doc", c_char_p))


def python_api(name: str, returns: Any, *parameters: Any) -> Callable[..., Any]:
    """A function of Python's C API, with a signature that other users of `ctypes.pythonapi` cannot change."""
    return ctypes.PYFUNCTYPE(returns, *parameters)((name, ctypes.pythonapi))


_new_function = python_api("PyCFunction_NewEx", py_object, c_void_p, py_object, c_void_p)
_keep_for_ever = python_api("Py_IncRef", None, py_object)
capsule_pointer = python_api("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)


class Machine:
    """The run time's tables and, for the VM, its services. All of them are called with the GIL held."""

    def __init__(self) -> None:
        self._library = jit.load([library.runtime_object()])
        self.settings = self._words(state.settings)
        self._known = self._words(python.table)
        self.allocate = self._function(memory.allocate, c_int64)
        self.release = self._function(memory.release, None)
        self.record = self._function(memory.record, c_int64)
        self.coerce = self._function(context.coerce, c_int64)
        self.callback = self._function(entry.callback, c_int64)
        self.launch = self._function(entry.launch_from_python, c_int32)
        self.thread_budget = self._function(launch.thread_budget, c_int64)
        self.age_arenas = self._function(memory.age_arenas, None)
        self._reset = self._function(context.reset, None)
        capsule_signature = ctypes.PYFUNCTYPE(py_object, c_char_p, py_object, c_int64, c_int64)
        self.make_capsule = capsule_signature(self._library[dlpack.make_capsule.name])
        self._definitions = {
            routine: _MethodDefinition(b"call", self._library[routine.name], _METH_FASTCALL_WITH_KEYWORDS, None)
            for routine in (entry.enter, entry.enter_adapted)
        }
        self._function(context.initialize, None)()
        self._configure_threads()
        self.teach_word(Known.MAIN_THREAD, threading.main_thread().ident or 0)
        at_fork(after_in_child=self._after_fork)
        # Workers and the destructors of results run this code for as long as the process lives.
        _keep_for_ever(self)

    def teach(self, field: int, value: object) -> None:
        """Puts an object into the table that native code reads."""
        _keep_for_ever(value)
        self._known[field] = id(value)

    def teach_word(self, field: Known, value: int) -> None:
        self._known[field] = value

    def entry(self, routine: Routine, self_items: tuple[object, ...]) -> Callable[..., Any]:
        """`routine` as a built-in function whose `self` is `self_items`."""
        function: Callable[..., Any] = _new_function(ctypes.addressof(self._definitions[routine]), self_items, None)
        return function

    def _configure_threads(self) -> None:
        threads = self.settings[Setting.THREADS] = min(cpus.default_thread_count(), MAX_THREADS)
        if not cpus.chosen_thread_count():  # torch's own default ignores a container's quota, so it needs a ceiling
            self.settings[Setting.CEILING] = min(max(threads, cpus.usable_cpus()), MAX_THREADS)
        if cpus.openmp_binds_threads():
            mask = sum(1 << cpu for cpu in cpus.process_cpus())
            self.settings[Setting.CPUS :] = [mask >> 64 * word for word in range(CPU_SET_WORDS)]
            self.settings[Setting.HAS_CPUS] = True

    def _after_fork(self) -> None:
        self._reset()
        self.teach_word(Known.MAIN_THREAD, threading.get_ident())

    def _function(self, routine: Routine, returns: Any) -> Callable[..., Any]:
        return ctypes.PYFUNCTYPE(returns, *[c_int64] * len(routine.parameters))(self._library[routine.name])

    def _words(self, words: Global) -> ctypes.Array[ctypes.c_uint64]:
        return (ctypes.c_uint64 * words.words).from_address(self._library[words.name])


_machines: list[Machine] = []
_loading = threading.RLock()
at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


def machine() -> Machine:
    if not _machines:
        with _loading:
            if not _machines:
                _machines.append(Machine())
    return _machines[0]


@contextmanager
def poisoned_workspace() -> Iterator[None]:
    """For testing the compiler: fills all workspace with ones (NaN, or -1) when it is allocated."""
    settings = machine().settings
    previous, settings[Setting.POISON] = settings[Setting.POISON], True
    try:
        yield
    finally:
        settings[Setting.POISON] = previous
