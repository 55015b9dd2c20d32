"""Recognises maps and reductions in loops, so that hand-written kernels are fused and scheduled like operators.

The loops are walked once, in order. Each store becomes a stage that fills a new buffer, a version, with an element for
every iteration. Each load is redirected to the latest version of its buffer, once it is proved that the element was
stored in the same iteration of the loops around both. Versions never change, so the stages may run one after another.
The only dependence between iterations that is understood is a reduction. Any doubt gives up on the whole kernel.

Two things differ from the loops as written, both as in the operators: half types accumulate in float32, and an empty
reduction gives the value of its `T.init`, where the loops would leave the element unspecified.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeAlias

from supple import arith, dtypes
from supple.arith import Dim, Symbol
from supple.kernel.bounds import is_safe
from supple.kernel.cost import is_cheap
from supple.kernel.expr import Buffer, Expr, Load, Reduce, Storage, Var
from supple.kernel.loop_idioms import accumulation, assignments, first_iteration_of, guarded, search
from supple.kernel.placement import Placement
from supple.kernel.scalar import apply, as_expr, cast, constant_value, if_then_else, indices
from supple.kernel.stmt import Allocate, Body, For, If, Kernel, Let, Stage, Stmt, Store
from supple.kernel.tensor import index_space
from supple.kernel.walk import (
    expressions,
    free_symbols,
    index_dims,
    loads,
    reductions,
    rewrite,
    statements,
    subexpressions,
    substitute,
    substitute_body,
    written_buffers,
)
from supple.nodes import Names, post_order

_Element: TypeAlias = tuple[Storage, tuple[Dim, ...]]
_MOST_LENGTHS = 1 << 12


class _NotStagesError(Exception):
    pass


def as_stages(kernel: Kernel) -> Kernel | None:
    """A kernel of only allocations and stages with identity indices, which is equal where no buffers overlap."""
    if not _has_plain_reductions(kernel):
        return None
    if _is_stages(kernel):
        return kernel
    try:
        return replace(kernel, body=_Recognizer(kernel).stages())
    except _NotStagesError:
        return None


def _reduction_axes(kernel: Kernel) -> list[Symbol]:
    values = (value for stmt in statements(kernel.body) for value in expressions(stmt))
    return [axis for node in reductions(*values) for axis in node.axes]


def _has_plain_reductions(kernel: Kernel) -> bool:
    """Whether those that are written out start at 0 and are the same length everywhere, as the schedules assume."""
    sizes = free_symbols(kernel.body, kernel.buffers)
    return all(axis.start == 0 and arith.symbols(axis.extent).issubset(sizes) for axis in _reduction_axes(kernel))


def _is_stages(kernel: Kernel) -> bool:
    written = written_buffers(kernel.body)
    ready: set[Storage] = {buffer for buffer in kernel.buffers if buffer not in written}
    for stmt in kernel.body:
        match stmt:
            case Allocate(Buffer(scope="global")):
                continue
            case Stage(buffer, axes, index, value) if buffer not in ready and all(axis.start == 0 for axis in axes):
                order = iter(axes)
                wanted = [0 if size == 1 else next(order, 0) for size in buffer.shape]
                extents = [axis.extent for axis in dict.fromkeys(axes)]
                is_identity = index == indices(tuple(wanted)) and extents == [n for n in buffer.shape if n != 1]
                if is_identity and all(load.buffer in ready for load in loads(value)):
                    ready.add(buffer)
                    continue
        return False
    return bool(written)


@dataclass(frozen=True)
class _Version:
    """What a store left in a buffer. `memory` has an axis for each `private` loop, then one for each span."""

    memory: Buffer
    placement: Placement
    loops: tuple[Symbol, ...]  # those around the store
    private: tuple[Symbol, ...]  # each iteration of these overwrites the last, so the version ends with them
    reduced: tuple[Symbol, ...]  # it is incomplete until these end
    value: Expr | None  # at the present iteration, if it is cheap to compute again

    @property
    def is_whole(self) -> bool:
        return not self.private and self.memory.shape == self.placement.shape and self.placement.starts_at_origin

    def load(self, index: Sequence[Dim], running: Sequence[Symbol]) -> Load:
        """The element at `index`, in the present iteration of the `running` loops."""
        distances = self.placement.locate(index, running)
        if distances is None or any(loop not in running for loop in self.private):
            raise _NotStagesError
        return self.memory[*self.private, *distances]


@dataclass(frozen=True)
class _Accumulator:
    """An element that each iteration of `loops` reads and stores again."""

    version: _Version
    loops: tuple[Symbol, ...]
    initial: Expr


class _Recognizer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.written = kernel, written_buffers(kernel.body)
        kept = (*kernel.params, *free_symbols(kernel.body, kernel.buffers), *_reduction_axes(kernel))
        self.taken = [named.name for named in kept]
        self.names = Names(self.taken)
        self.symbols: dict[Symbol, Dim] = {}
        self.variables: dict[Expr, Expr] = {}
        self.running: dict[Symbol, list[_Element]] = {}  # each open loop, and what it has read from earlier loops
        self.stores: dict[Symbol, Sequence[Storage]] = {}  # what each loop writes
        self.versions: dict[Storage, _Version] = {}
        self.accumulators: dict[Expr, _Accumulator] = {}
        self.defined: dict[Storage, Stage] = {}

    def stages(self) -> Body:
        self._body(self.kernel.body)
        outputs = [buffer for buffer in self.kernel.buffers if buffer in self.written]
        renamed: dict[Storage, Buffer] = {}
        for output in outputs:
            axes, index = index_space(output.shape, self._prefix("i"))
            source = self._read(output, index)
            if isinstance(source, Load) and (source.buffer.shape, source.indices) == (output.shape, indices(index)):
                renamed[source.buffer] = output
            else:
                self.defined[output] = Stage(output, axes, indices(index), source)

        def sources(buffer: Storage) -> list[Storage]:
            return [load.buffer for load in loads(self.defined[buffer].value) if load.buffer in self.defined]

        live = set(post_order([*renamed, *(output for output in outputs if output in self.defined)], sources))
        stages = substitute_body(tuple(stage for stage in self.defined.values() if stage.buffer in live), {}, renamed)
        if not stages:
            raise _NotStagesError
        return (*(Allocate(buffer) for buffer in written_buffers(stages) if buffer not in outputs), *stages)

    def _prefix(self, prefix: str) -> str:
        while any(name.startswith(prefix) and name[len(prefix) :].isdecimal() for name in self.taken):
            prefix += "_"
        return prefix

    # Statements

    def _body(self, body: Body) -> None:
        outer = dict(self.symbols), dict(self.variables)
        for stmt in body:
            self._statement(stmt)
        self.symbols, self.variables = outer

    def _statement(self, stmt: Stmt) -> None:
        match stmt:
            case For(index, body):
                is_plain = (
                    index.start == 0 and isinstance(index.extent, int | Symbol) and index.extent not in self.symbols
                )
                if is_plain and (stores := search(body, index)):
                    self._body(stores)
                else:
                    self._loop(index, body)
            case Stage(buffer, axes, index, value):
                nest: Stmt = Store(buffer, index, value)
                self._statement(reduce(lambda inner, axis: For(axis, (inner,)), reversed(axes), nest))
            case Let(Var() as name, value):
                self.variables[name] = self._named(name, self._value(value))
            case Let(Symbol() as name, value):
                (self.symbols[name],) = _dims((self._value(value),))
            case Allocate(buffer):
                self.versions.pop(buffer, None)
            case Store() | If():
                if not (isinstance(stmt, If) and self._initialize(stmt)):
                    for target, value in self._assignments((stmt,)).items():
                        self._store(target, value)
            case _:
                raise _NotStagesError

    def _loop(self, index: Symbol, body: Body) -> None:
        start, extent = (arith.substitute(x, self.symbols) for x in (index.start or 0, index.extent))
        if not arith.symbols(extent).isdisjoint(self.running):
            longest = Symbol(index.name, 0, _longest(extent))
            renamed = substitute_body(body, {index: (index.start or 0) + longest})
            return self._loop(longest, guarded(renamed, longest, index.extent))
        if arith.prove_le(extent, 0):
            raise _NotStagesError
        outer = self.symbols
        if extent == 1:
            self.symbols = {**outer, index: start}
            self._body(body)
        else:
            loop = Symbol(self.names.fresh(index.name), 0, arith.maximum(extent, 0))
            self.symbols = {**outer, index: start + loop}
            self.running[loop], self.stores[loop] = [], written_buffers(body)
            self._body(body)
            del self.running[loop]
        self.symbols = outer

    def _named(self, name: Var, value: Expr) -> Expr:
        """A costly value gets a stage, so that fusion can choose between storing it and computing it again."""
        if is_cheap(value) or self._accumulator_in(value) is not None:
            return value
        loops = tuple(self.running)
        return self._define((Buffer(name.name, (), name.dtype), ()), value, loops).load((), loops)

    def _accumulator_in(self, value: Expr) -> Expr | None:
        return next((node for node in subexpressions(value) if node in self.accumulators), None)

    def _assignments(self, body: Body) -> dict[_Element, Expr]:
        found = assignments(body)
        if found is None:
            raise _NotStagesError
        return {
            _element_of(buffer, tuple(map(self._value, index))): self._value(value)
            for buffer, (index, value) in found.items()
        }

    def _initialize(self, stmt: If) -> bool:
        """Treats `T.init` as a store before its outermost reduction loop. False if `stmt` is something else."""
        if stmt.otherwise or not (reduced := first_iteration_of(self._value(stmt.condition), self.running)):
            return False
        stored = self._assignments(stmt.then)
        if any(not arith.symbols(at).isdisjoint(reduced) for _, index in stored for at in index):
            return False
        loops = tuple(self.running)
        depth = min(map(loops.index, reduced))
        is_entered = reduce(Expr.__and__, (as_expr(loop.extent) > 0 for loop in reduced))
        for target, value in stored.items():
            before = self._overwritten(target)
            if before and (loops[depth] in before.loops or not _is_constant(is_entered)):
                raise _NotStagesError
            value = substitute(value, dict.fromkeys(reduced, 0))
            value = value if is_safe(value) else if_then_else(is_entered, value, 0)
            version = self._define(target, value, tuple(loop for loop in loops if loop not in reduced))
            if not set(version.private) <= set(loops[:depth]):
                raise _NotStagesError
            self.versions[target[0]] = replace(
                version, loops=loops[:depth], value=value if _is_constant(value) else None
            )
        return True

    def _overwritten(self, target: _Element) -> _Version | None:
        """The version that a store ends. No open loop may still be reducing into it, or reading it elsewhere."""
        before = self.versions.get(target[0])
        if before and any(loop in self.running for loop in before.reduced):
            raise _NotStagesError
        if any(read[0] == target[0] and read != target for reads in self.running.values() for read in reads):
            raise _NotStagesError
        return before

    def _store(self, target: _Element, value: Expr) -> None:
        buffer, loops, before = target[0], tuple(self.running), self._overwritten(target)
        held = self._accumulator_in(value)
        if held is None:
            self.versions[buffer] = self._define(target, value, loops)
            return
        accumulator, update = self.accumulators[held], accumulation(value, held)
        if update is None or accumulator.version is not before:
            raise _NotStagesError
        op, reduction, term = update
        wide = dtypes.widened(buffer.dtype)
        axes, index = index_space([loop.extent for loop in accumulator.loops], self._prefix("k"))
        term = substitute(cast(term, wide), dict(zip(accumulator.loops, index, strict=True)))
        total, kept = Reduce(reduction, axes, (term,)), tuple(loop for loop in loops if loop not in accumulator.loops)
        version = self._define(target, total, kept)
        result: Expr = version.load(target[1], kept)
        if cast(accumulator.initial, wide) != total.identity:
            result = apply(op, cast(accumulator.initial, wide), result)
        if not isinstance(result, Load) or wide != buffer.dtype:
            version = self._define(target, cast(result, buffer.dtype), kept)
        self.versions[buffer] = replace(version, loops=loops, reduced=accumulator.loops, value=None)

    def _define(self, target: _Element, value: Expr, loops: tuple[Symbol, ...]) -> _Version:
        """Adds the stage that computes `value` at every iteration of `loops`."""
        buffer = target[0]
        placement = Placement.of(target[1], buffer.shape, loops)
        if placement is None or self._accumulator_in(value) is not None:
            raise _NotStagesError
        private = tuple(loop for loop in loops if loop not in placement.loops)
        shape = (*(loop.extent for loop in private), *(span.size for span in placement.spans))
        axes, index = index_space(shape, self._prefix("i"))
        iteration = dict(zip(private, index, strict=False))
        for span, distance in zip(placement.spans, index[len(private) :], strict=True):
            iteration |= span.iteration(distance)
        memory = Buffer(self.names.fresh(buffer.name), shape, value.dtype)
        self.defined[memory] = Stage(memory, axes, indices(index), substitute(value, iteration))
        return _Version(memory, placement, loops, private, (), value if is_cheap(value) else None)

    # Expressions

    def _value(self, value: Expr) -> Expr:
        def rule(node: Expr) -> Expr:
            if isinstance(node, Load) and (node.buffer in self.written or node.buffer not in self.kernel.buffers):
                return self._load(node)
            return self.variables.get(node, node)

        return rewrite(substitute(value, self.symbols), rule)

    def _load(self, load: Load) -> Expr:
        buffer, version = load.buffer, self._latest(load.buffer)
        carrying = [loop for loop in self.running if loop not in version.loops and buffer in self.stores[loop]]
        if not carrying and not any(loop in self.running for loop in version.loops) and version.is_whole:
            return Load(version.memory, load.indices)  # at any index, even one that depends on data
        element = _element_of(buffer, load.indices)
        value = self._read(*element)
        if not carrying:
            return value
        # An earlier iteration may have stored here. All is well if the stores go to this same element, which
        # `_overwritten` sees to, and the element is another at each iteration. Where it is not, this is a reduction.
        placement = Placement.of(element[1], buffer.shape, carrying)
        if placement is None:
            raise _NotStagesError
        self.running[carrying[0]].append(element)
        reduced = tuple(loop for loop in carrying if loop not in placement.loops)
        if not reduced:
            return value
        held = Var(f"{version.memory.name} over {reduced}", buffer.dtype)
        self.accumulators[held] = _Accumulator(version, reduced, value)
        return held

    def _latest(self, buffer: Storage) -> _Version:
        version = self.versions.get(buffer)
        if version is None or any(loop in self.running for loop in version.reduced):
            raise _NotStagesError
        return version

    def _read(self, buffer: Storage, index: Sequence[Dim]) -> Expr:
        """An element of the latest version. Its value takes the place of a load where that is at hand."""
        version = self._latest(buffer)
        running = [loop for loop in version.loops if loop in self.running]
        load = version.load(index, running)
        is_present = bool(running) and len(running) == len(version.loops)
        return (
            version.value if isinstance(version.value, Expr) and (is_present or _is_constant(version.value)) else load
        )


def _longest(extent: Dim) -> int:
    """The most steps of a loop whose length follows from loops of fixed lengths around it, and is never 0."""
    around = arith.symbols_of([extent])
    sizes = [size for x in around if isinstance(size := x.stop, int) and x.start == 0]
    if len(sizes) < len(around) or math.prod(sizes) > _MOST_LENGTHS:
        raise _NotStagesError
    lengths = [
        arith.evaluate(extent, dict(zip(around, at, strict=True))) for at in itertools.product(*map(range, sizes))
    ]
    if min(lengths) < 1:
        raise _NotStagesError
    return int(max(lengths))


def _is_constant(value: Expr) -> bool:
    return constant_value(value) is not None


def _dims(index: tuple[Expr, ...]) -> tuple[Dim, ...]:
    dims = index_dims(index)
    if dims is None:
        raise _NotStagesError
    return dims


def _element_of(buffer: Storage, index: tuple[Expr, ...]) -> _Element:
    if len(index) != buffer.ndim:
        raise _NotStagesError
    return buffer, _dims(index)
