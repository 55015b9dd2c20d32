"""Turns LLVM IR into object code for any target, and loads object code into this process.

The same object can be loaded here or linked into a C program.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from typing import Any

import llvmlite.binding as llvm

from supple.errors import UnsupportedError
from supple.native.builder import Module
from supple.native.systems import architecture_of, at_fork, host_system, system_of
from supple.native.workers import Workers

_library_numbers = itertools.count()

# llvmlite serialises every call into LLVM. A child that is forked in the middle of one could never take that lock.
_llvm_lock = llvm.ffi.lib._lock._lock
_running: set[Future[Any]] = set()  # code generation that goes on outside that lock, and starts inside it


def _before_fork() -> None:
    _llvm_lock.acquire()
    wait(_running.copy())


at_fork(before=_before_fork, after_in_parent=_llvm_lock.release, after_in_child=_llvm_lock.release)


@functools.cache
def host() -> tuple[str, str, str]:
    """The triple, CPU name and features ("+avx2,-avx512f,...") of this machine."""
    if architecture_of(None) == "aarch64":
        # A processor's name would bring extensions that the system may have switched off, such as SVE.
        found = {"neon": True, **host_system().arm_features()}
        return llvm.get_process_triple(), "generic", ",".join("-+"[has] + name for name, has in found.items())
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def compile_object(
    module: Module | str,
    triple: str | None = None,
    cpu: str = "",
    features: str = "",
    optimize: bool = True,
    *,
    quick: bool = False,
) -> bytes:
    """Object code for `triple`, by default this machine's, and `cpu`, by default the architecture's baseline.

    `optimize` runs the O2 pipeline, less the vectorisers and unrolling, which Supple does by itself. A module that
    `is_optimized` gets only a few quick passes.
    `quick` selects instructions and registers naively, in time that is linear in the size of a function.
    """
    with _prepared(module, triple, cpu, features, optimize, quick) as (machine, parsed):
        return bytes(machine.emit_object(parsed))


def compile_objects(modules: Iterable[Module], triple: str, cpu: str, features: str, threads: int) -> list[bytes]:
    """`compile_object` of each module. Other threads generate its code while this one makes the next module."""
    # Modules in contexts of their own share nothing, so this one call needs no lock. It does not hold the GIL either.
    library = llvm.ffi.lib
    generate = library.LLVMPY_TargetMachineEmitToMemory._cfn
    jobs = []
    with Workers(threads) as workers:
        for module in modules:
            # The job holds this too, so an interruption frees nothing that LLVM is still using.
            resources = ExitStack()
            machine, parsed = resources.enter_context(_prepared(module, triple, cpu, features, True, False))
            error = resources.enter_context(llvm.ffi.OutputString())
            with _llvm_lock:
                job = workers.submit(lambda _, *args: generate(*args), resources, machine, parsed, 1, error)
                _running.add(job)
            job.add_done_callback(_running.discard)
            jobs.append((job, resources, error))
        objects = []
        for job, resources, error in jobs:
            buffer = job.result()
            with resources:
                if not buffer:
                    raise RuntimeError(str(error))
            start, size = library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer)
            objects.append(ctypes.string_at(start, size))
            library.LLVMPY_DisposeMemoryBuffer(buffer)
    return objects


def compile_linked(modules: Sequence[Module], exported: Collection[str], triple: str, cpu: str, features: str) -> bytes:
    """One optimised object for all of `modules`, which defines no global symbol but those `exported`."""
    with _prepared(modules[0], triple, cpu, features, optimize=False, quick=False) as (machine, parsed):
        for module in modules[1:]:
            parsed.link_in(llvm.parse_assembly(_header(machine) + str(module), parsed._context))
        for value in (*parsed.functions, *parsed.global_variables):
            if not value.is_declaration and value.linkage == llvm.Linkage.external and value.name not in exported:
                value.linkage = llvm.Linkage.internal
        parsed.verify()
        _optimize(parsed, machine)
        return bytes(machine.emit_object(parsed))


def assembly(
    module: Module | str, triple: str | None = None, cpu: str = "", features: str = "", optimize: bool = True
) -> str:
    """What `compile_object` gives, as text to read."""
    with _prepared(module, triple, cpu, features, optimize, quick=False) as (machine, parsed):
        return str(machine.emit_assembly(parsed))


class Library:
    """Object code in this process. `library[name]` is a symbol's address, valid until the library is dropped."""

    def __init__(self, tracker: Any) -> None:
        self._tracker = tracker
        # The tracker unloads through the linker, so at exit too the linker has to outlive it.
        self._linker = _linker()
        self._lookups: dict[str, Any] = {}
        self._kept: list[Any] = []

    def __getitem__(self, name: str) -> int:
        if name not in self._lookups:
            # Dropping any lookup unloads the whole library, so one that loses a race with another thread is kept too.
            lookup = self._linker.lookup(self._tracker.name, name)
            self._kept.append(lookup)
            self._lookups[name] = lookup
        return int(self._lookups[name][name])


def load(objects: Sequence[bytes], imports: Mapping[str, int] | None = None) -> Library:
    """Links objects with each other, with the addresses in `imports`, and last with this process (memcpy, libm)."""
    builder = llvm.JITLibraryBuilder().add_current_process()
    for name, address in (imports or {}).items():
        builder.import_symbol(name, address)
    for code in objects:
        builder.add_object_img(code)
    return Library(builder.link(_linker(), f"supple{next(_library_numbers)}"))


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


@functools.cache
def _linker() -> Any:
    _initialize()
    return llvm.create_lljit_compiler(use_jit_link=host_system().uses_jit_link)


@contextmanager
def _prepared(
    module: Module | str, triple: str | None, cpu: str, features: str, optimize: bool, quick: bool
) -> Iterator[tuple[Any, Any]]:
    """A target machine and the module parsed for it, in a private context: the global one never frees anything."""
    _initialize()
    triple = triple or host()[0]
    system = system_of(triple)
    try:
        target = llvm.Target.from_triple(system.object_triple(triple))
    except RuntimeError:
        raise UnsupportedError(f"LLVM cannot generate code for the triple {triple!r}") from None
    machine = target.create_target_machine(cpu, features, opt=0 if quick else 2, **system.code_options)
    with machine, llvm.create_context() as context:
        with llvm.parse_assembly(_header(machine) + str(module), context) as parsed:
            parsed.verify()
            if optimize:
                (_clean_up if isinstance(module, Module) and module.is_optimized else _optimize)(parsed, machine)
            yield machine, parsed


def _header(machine: Any) -> str:
    return f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"\n'


def _clean_up(parsed: Any, machine: Any) -> None:
    with llvm.create_pipeline_tuning_options() as options, llvm.create_pass_builder(machine, options) as builder:
        with llvm.create_new_module_pass_manager() as manager:
            for name in ("sccp", "sroa", "sccp", "aggressive_dce", "simplify_cfg"):
                getattr(manager, f"add_{name}_pass")()
            manager.run(parsed, builder)


def _optimize(parsed: Any, machine: Any) -> None:
    with llvm.create_pipeline_tuning_options(speed_level=2) as options:
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        with llvm.create_pass_builder(machine, options) as builder, builder.getModulePassManager() as manager:
            manager.run(parsed, builder)
