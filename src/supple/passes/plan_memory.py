"""Gives every `R.builtin.alloc_tensor` a place: an offset in an arena, or storage of its own if it escapes.

A function has one arena for each device, allocated just before its first use. A tensor whose size cannot be known
there goes to a later arena: that of the `match_cast` which names its size, or of the branch that needs it, since a
symbolic size may be nonsense in a branch that is not taken. If all sizes have upper bounds, the plan uses those.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from supple import arith, dtypes
from supple.arith import Dim
from supple.errors import SuppleValueError
from supple.ir.device import VDevice
from supple.ir.expr import Binding, Block, Call, Function, If, MatchCast, PrimValue, ShapeValue, Var
from supple.ir.module import Module
from supple.ir.types import ObjectType, TensorType, Type, dims_of
from supple.ir.walk import all_bindings, map_function_bindings
from supple.ops import memory
from supple.passes.aliases import ESCAPES, Aliases, analyze
from supple.passes.allocate_outputs import DESTINATION_PASSING
from supple.passes.arena_layout import Request, lay_out
from supple.passes.arena_packing import Extent, peak
from supple.passes.base import public_pass
from supple.passes.size_bounds import Bounds

MAX_BOUNDED_BYTES = 4 << 30


@public_pass
def plan_memory(module: Module) -> Module:
    for name, function in module.graph_functions.items():
        for binding in all_bindings(function.body):
            if isinstance(binding.value, Call) and (binding.value.op in DESTINATION_PASSING or binding.value.op.define):
                raise SuppleValueError(
                    f"plan_memory needs explicit allocation, but {name} still calls {binding.value.op}: "
                    "run the legalize and dataflow lower stages first"
                ).at(binding.location)
    analyses = analyze(module)
    return module.with_functions({name: _plan(f, analyses[name]) for name, f in module.graph_functions.items()})


def _plan(function: Function, aliases: Aliases) -> Function:
    planner = _Planner(function, aliases, use_bounds=True)
    if planner.bounds_do_harm():
        planner = _Planner(function, aliases, use_bounds=False)
    return planner.plan()


@dataclass(frozen=True)
class _Device:
    vdevice: VDevice | None
    index: int
    scope: str


@dataclass(frozen=True)
class _Member:
    """A tensor of an arena. `path` holds the binding that contains it in each block around it, outermost first."""

    request: Request
    path: tuple[Var, ...]
    blocks: tuple[Block, ...]


@dataclass(frozen=True)
class _Scope:
    """Where a block lies. A new epoch starts with each branch, and wherever a symbol becomes known."""

    function: Function
    bounds: Bounds
    path: tuple[Var, ...]
    blocks: tuple[Block, ...]
    epoch: int
    known_from: Mapping[str, int]


class _Planner:
    def __init__(self, function: Function, aliases: Aliases, use_bounds: bool) -> None:
        self._function, self._aliases, self._use_bounds = function, aliases, use_bounds
        self._has_bounded = False
        self._epoch = 0
        self._arenas: dict[tuple[Function, _Device, int], list[_Member]] = {}
        self._before: dict[Var, list[Binding]] = {}
        self._places: dict[Var, tuple[Var, Dim]] = {}
        self._collect_function(function, Bounds(), ())

    def bounds_do_harm(self) -> bool:
        """Whether bounds have enlarged a tensor, yet the plan is not fixed, or is too large for every call to take."""
        if not self._has_bounded:
            return False
        requests = [member.request for members in self._arenas.values() for member in members]
        fixed = [Extent(x.nbytes, x.first, x.last) for x in requests if isinstance(x.nbytes, int)]
        return len(fixed) < len(requests) or peak(fixed) > MAX_BOUNDED_BYTES

    def plan(self) -> Function:
        for (_, device, _), members in self._arenas.items():
            offsets, size = lay_out([member.request for member in members])
            arena = self._allocate(members[0].path[self._shared_depth(members)], "arena", size, device, arena=True)
            self._places.update({m.path[-1]: (arena, offset) for m, offset in zip(members, offsets, strict=True)})
        return map_function_bindings(self._function, self._rewrite)

    def _collect_function(self, function: Function, bounds: Bounds, captured: Iterable[str]) -> None:
        known = [*captured, *(name for param in function.params for name in _symbol_names(param.type))]
        self._collect(function.body, _Scope(function, bounds.inside(function), (), (), 0, dict.fromkeys(known, 0)))

    def _collect(self, block: Block, outer: _Scope) -> None:
        known_from = dict(outer.known_from)
        scope = replace(outer, blocks=(*outer.blocks, block), known_from=known_from)
        for binding in block.bindings:
            match binding.value:
                case Call(memory.unplanned_tensor) as call:
                    self._request(binding.var, call, scope)
                case If(_, then, otherwise):
                    for branch in (then, otherwise):
                        self._epoch += 1
                        self._collect(branch, replace(scope, path=(*scope.path, binding.var), epoch=self._epoch))
                case Function() as closure:
                    self._collect_function(closure, scope.bounds, known_from)
            new = [name for name in _symbol_names(binding.var.type) if name not in known_from]
            if isinstance(binding.value, MatchCast):
                new += [name for name in _symbol_names(binding.value.type) if name not in known_from]
            if new:
                self._epoch += 1
                known_from.update(dict.fromkeys(new, self._epoch))

    def _request(self, var: Var, call: Call, scope: _Scope) -> None:
        type_ = call.type
        assert isinstance(type_, TensorType) and type_.shape is not None and type_.dtype is not None
        device = _Device(type_.vdevice, call.attrs["runtime_device_index"], call.attrs["storage_scope"])
        # A negative size is reported where the tensor is made, and must not spoil the storage before that.
        sizes = (*(arith.maximum(size, 0) for size in type_.shape), dtypes.itemsize(type_.dtype))
        nbytes = exact = arith.product(sizes)
        if self._use_bounds and not isinstance(exact, int):
            highest = [bound for bound in map(scope.bounds.highest, sizes) if bound is not None]
            if len(highest) == len(sizes):
                nbytes, self._has_bounded = arith.product(highest), True
        first, last = self._aliases.position[var], self._aliases.last_use[var]
        symbols = arith.symbols_of([nbytes])
        if self._aliases.fate[var] & ESCAPES or (symbols and not self._contains(scope.blocks[-1], last)):
            self._places[var] = self._allocate(var, "storage", exact, device, arena=False), 0
            return
        epoch = max([scope.epoch, *(scope.known_from.get(symbol.name, 0) for symbol in symbols)]) if symbols else 0
        member = _Member(Request(nbytes, first, last), (*scope.path, var), scope.blocks)
        self._arenas.setdefault((scope.function, device, epoch), []).append(member)

    def _contains(self, block: Block, step: int) -> bool:
        return step <= self._aliases.position[block.bindings[-1].var]

    def _shared_depth(self, members: list[_Member]) -> int:
        """How deep the innermost block lies that holds the whole life of all members."""
        last = max(member.request.last for member in members)
        return max(depth for depth, block in enumerate(members[0].blocks) if depth == 0 or self._contains(block, last))

    def _allocate(self, before: Var, name: str, size: Dim, device: _Device, arena: bool) -> Var:
        storage = Var(name, ObjectType())
        call = memory.alloc_storage(
            ShapeValue((size,)), device.index, device.scope, vdevice=device.vdevice, arena=arena
        )
        self._before.setdefault(before, []).append(Binding(storage, call))
        return storage

    def _rewrite(self, binding: Binding) -> Iterator[Binding]:
        for allocation in self._before.get(binding.var, ()):
            yield replace(allocation, dataflow=binding.dataflow, location=binding.location)
        if binding.var not in self._places:
            yield binding
            return
        (storage, offset), call = self._places[binding.var], binding.value
        assert isinstance(call, Call)
        placed = memory.alloc_tensor(storage, PrimValue(offset), *call.args, call.attrs["dtype"], call.attrs["vdevice"])
        yield replace(binding, value=placed)


def _symbol_names(type_: Type) -> list[str]:
    return [symbol.name for symbol in arith.symbols_of(dims_of(type_))]
