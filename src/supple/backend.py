"""What a back end is: rules that give stages their loops, and a code generator for the result.

Each lives in one folder of `targets/`, and nothing outside that folder knows what kind of processor it serves.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from supple.errors import UnsupportedError
from supple.ir.expr import Binding
from supple.ir.module import Module
from supple.kernel.constants import Constants
from supple.kernel.expr import Buffer
from supple.kernel.loops import Loops
from supple.kernel.patterns import Declined
from supple.kernel.stmt import Body, Kernel, Stage
from supple.passes.base import Pass
from supple.runtime.program import Program
from supple.target import Target

M = TypeVar("M")
"""What a back end knows of its machine: a frozen dataclass, whose `repr` is part of the cache's key."""

WriteLoops = Callable[[Loops, Sequence[Buffer], Sequence[Buffer]], None]


@dataclass(frozen=True)
class Rule(Generic[M]):
    """One way to run a stage. Its `name` is recorded on the kernel, for `explain` and for tests.

    `apply` writes the loops and gives True. Or it writes nothing, and gives False for a stage of another form, and
    `Declined` for one that a user would expect it to take.
    """

    name: str
    apply: Callable[[Loops, Stage, Constants, M], bool | Declined]


@dataclass
class Schedule(Generic[M]):
    """The loops of one kernel as they are being written, and the rules that wrote them."""

    loops: Loops
    constants: Constants
    machine: M
    rules: Sequence[Rule[M]]
    applied: list[str] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)

    def write_stage(self, stage: Stage) -> None:
        """The first rule that applies wins."""
        if any(axis.extent == 0 for axis in stage.axes):
            return
        for rule in self.rules:
            outcome = rule.apply(self.loops, stage, self.constants, self.machine)
            if isinstance(outcome, Declined):
                self.missed.append(f"{rule.name}: {outcome.reason}")
            elif outcome:
                self.applied.append(rule.name)
                return
        raise UnsupportedError(f"none of the rules {', '.join(rule.name for rule in self.rules)} takes a stage")


@dataclass(frozen=True)
class Compiled:
    """Object files that are linked with the program, or code that the program hands to a device's driver."""

    objects: Sequence[bytes] = ()
    device_code: object = None
    needs: frozenset[str] = frozenset()  # of the CPU, as in `native.features`
    unrunnable: str | None = None  # why this machine cannot run it


class Backend(ABC, Generic[M]):
    kind: str
    device_type: int  # DLPack's number for the memory that its kernels work on
    rules: Sequence[Rule[M]]  # the last one takes every stage
    schedules_procedures = False  # whether the loops that `tuned_procedure` gives are final

    @abstractmethod
    def machine(self, target: Target) -> M:
        """Raises an error for an option that it does not know."""

    @abstractmethod
    def compile(self, kernels: Mapping[str, Kernel], target: Target) -> Compiled:
        """Code that has each kernel under its key."""

    def compile_program(self, program: Program, target: Target) -> Compiled:
        """Code for the program that calls the kernels, which only a CPU can run."""
        raise UnsupportedError(f"a host must be a CPU, not {target}")

    def complete(self, target: Target) -> Target:
        """`target`, checked, and with whatever depends on this machine's device spelled out."""
        self.machine(target)
        return target

    def localize(self, target: Target) -> Target:
        """A target from another machine, less whatever of it names a processor that this one does not have."""
        return target

    def dots(self, target: Target) -> Collection[tuple[str, str]]:
        """The pairs of narrow dtypes that it has a dot instruction for."""
        return ()

    def library_passes(self, target: Target) -> list[Pass]:
        """The passes that hand operators to a vendor's library."""
        return []

    def tuned_procedure(self, plain: WriteLoops, machine: M) -> WriteLoops:
        """What writes the loops of a sort, a scan or a sampling, in place of those of its definition."""
        return plain

    def prepare(self, module: Module, is_own: Callable[[Binding], bool]) -> Module:
        """Changes that span several of its kernels, before any is scheduled."""
        return module

    def write_kernel(self, schedule: Schedule[M], body: Body) -> None:
        for stmt in body:
            if isinstance(stmt, Stage):
                schedule.write_stage(stmt)
            else:
                schedule.loops.emit(stmt)
