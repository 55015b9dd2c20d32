"""Alias analysis: how long the memory behind each value is needed, and what happens to it.

Bindings are numbered in program order, an `if` after both of its branches. A forward walk links each value to the
values whose memory it may share; literal tuples are seen through, field by field. A backward walk then hands each
value's last use and fate down those links. Both are linear, since no alias set is ever built.

Calls go through a summary of the callee. Summaries start empty and grow until they are stable, which covers recursion.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntFlag
from typing import TypeAlias

from supple.ir.expr import (
    Block,
    Call,
    Constant,
    Expr,
    Function,
    GetItem,
    Global,
    If,
    Invoke,
    MatchCast,
    StringValue,
    Tuple,
    Var,
)
from supple.ir.module import Module
from supple.ir.walk import used_vars
from supple.kernel.stmt import Kernel
from supple.kernel.walk import written_buffers
from supple.ops import calls, memory


class Fate(IntFlag):
    """What may happen to a value's memory, through the value or any alias of it."""

    NONE = 0
    RETURNED = 1
    KEPT = 2  # given to a registered function, which may hold on to it
    CAPTURED = 4  # by a closure, and so needed for an unknown time
    WRITTEN = 8  # by a kernel or as a destination


ESCAPES = Fate.RETURNED | Fate.KEPT | Fate.CAPTURED

# Equal constants may be one node, so each binding that mentions one counts as having its own.
Source: TypeAlias = Var | tuple[Var | None, Constant]
_Tree: TypeAlias = "Source | list[_Tree]"

# Built-ins, by the name of the operator or of the run time's function that it lowers to.
_VIEWS = ("memory.view", "view", "memory.alloc_tensor")
_MAYBE_VIEWS = ("memory.ensure_zero_offset", "ensure_zero_offset", "hint_on_device")
_ALLOCATORS = ("shape_to_tensor", "copy")
_READERS = ("assert_op", "assert", "print", "shape_of", "tensor_to_shape", "to_vdevice", "to_device")
_PACKED = (calls.call_packed, calls.call_pure_packed)


@dataclass(frozen=True)
class Summary:
    """What a function does to its arguments. A `fresh` result is a tensor with storage that nothing else refers to."""

    params: tuple[Fate, ...]
    fresh: bool


class Aliases:
    """The analysis of one function of a module, closures included."""

    def __init__(self, summaries: _Summaries, name: str, function: Function) -> None:
        self.position: dict[Var, int] = {}
        self.last_use: dict[Source, int] = defaultdict(int)
        self.fate: dict[Source, Fate] = defaultdict(lambda: Fate.NONE)
        self.sources: dict[Var, list[Source]] = {}
        """What each bound value may share memory with, in program order."""
        self.owners: set[Var] = set()
        """The values through which storage can be freed."""
        self._summaries = summaries
        self._trees: dict[Var, _Tree] = {}
        self._sole_owner: dict[Source, Var] = {}
        self._functions: dict[str | Var, Function] = {}
        self._count = 0
        self._captures = False
        self._visit_function(name, function)
        for var, sources in reversed(self.sources.items()):
            self._use(sources, self.fate[var], self.last_use[var])

    def roots(self, atom: Expr, user: Var | None = None) -> list[Source]:
        """The values that an atom stands for, once tuples and rebindings are seen through."""
        return list(_flatten(self._tree(atom, user)))

    def summaries(self) -> Iterator[tuple[str | Var, Summary]]:
        for key, function in self._functions.items():
            fresh = self._result_owner(function.body) is not None
            yield key, Summary(tuple(self.fate[param] for param in function.params), fresh)

    def _tree(self, value: Expr, user: Var | None) -> _Tree:
        match value:
            case Var():
                return self._trees.get(value, value)
            case Constant():
                return user, value
            case Tuple(fields):
                return [self._tree(field, user) for field in fields]
            case GetItem(source, index):
                whole = self._tree(source, user)
                return whole[index] if isinstance(whole, list) and index < len(whole) else whole
            case MatchCast(source):
                return self._tree(source, user)
        return []

    def _use(self, sources: Sequence[Source], fate: Fate, position: int) -> None:
        for source in sources:
            self.last_use[source] = max(self.last_use[source], position)
            if fate:
                self.fate[source] |= fate
                self._captures |= Fate.CAPTURED in fate

    def _result_owner(self, block: Block) -> Var | None:
        """The owner of the storage of a block's result, if the block makes it and no closure can have it."""
        tree = self._tree(block.result, None)
        owner = self._sole_owner.get(tree) if isinstance(tree, Var) else None
        made_here = any(binding.var is owner for binding in block.bindings)
        return owner if made_here and not self._captures else None

    def _visit_function(self, key: str | Var, function: Function) -> None:
        self._functions[key] = function
        self._visit_block(function.body)
        self._use(self.roots(function.body.result), Fate.RETURNED, self._count)

    def _visit_block(self, block: Block) -> None:
        for binding in block.bindings:
            var, value = binding.var, binding.value
            match value:
                case If(_, then, otherwise):
                    self._use(self.roots(value.condition, var), Fate.NONE, self._count)
                    self._visit_block(then)
                    self._visit_block(otherwise)
                    self.sources[var] = self.roots(then.result, var) + self.roots(otherwise.result, var)
                    if self._result_owner(then) is not None and self._result_owner(otherwise) is not None:
                        self._own(var)
                case Function():
                    outer = [used for used in used_vars(value) if used in self.position or self._is_parameter(used)]
                    self._use([root for used in outer for root in self.roots(used)], Fate.CAPTURED, self._count)
                    self._visit_function(var, value)
                case Call():
                    self._visit_call(var, value)
                case Invoke(callee, args):
                    self._pass(var, args, self._summaries.get(callee, len(args), self._functions))
                case _:
                    self._trees[var] = self._tree(value, var)
                    self._use(self.roots(var), Fate.NONE, self._count)
            self.position[var] = self.last_use[var] = self._count
            self._count += 1

    def _is_parameter(self, var: Var) -> bool:
        return any(var in function.params for function in self._functions.values())

    def _own(self, var: Var) -> None:
        self.owners.add(var)
        self._sole_owner[var] = var

    def _pass(self, var: Var, args: Sequence[Expr], summary: Summary) -> None:
        shared = []
        # Arguments beyond the parameters are an error that lowering reports.
        for arg, fate in zip(args, summary.params, strict=False):
            roots = self.roots(arg, var)
            self._use(roots, fate & ~Fate.RETURNED, self._count)
            shared += roots if fate & Fate.RETURNED else []
        if shared:
            self.sources[var] = shared
        if summary.fresh:
            self._own(var)

    def _visit_call(self, var: Var, call: Call) -> None:
        op = call.op
        if op in (memory.kill_storage, memory.kill_tensor):
            return
        name, args = _name_and_arguments(call)
        fates = [Fate.NONE] * len(args)
        if op in (calls.call_tir, calls.call_tir_inplace, calls.run_kernel):
            fates = [*self._summaries.get(call.args[0], len(args), {}).params, *fates]
            for index in calls.reused_arguments(call.attrs.get("inplace_indices", ())):
                if index >= 0:
                    fates[index] |= Fate.RETURNED
        elif op in (calls.call_dps_packed, calls.run_packed):
            written = call.attrs.get("destinations", 0)
            fates = [Fate.KEPT] * (len(args) - written) + [Fate.KEPT | Fate.WRITTEN] * written
        elif op is calls.run_native:
            fates[len(args) - call.attrs["destinations"] :] = [Fate.WRITTEN] * call.attrs["destinations"]
        elif op is memory.alloc_storage and call.attrs["arena"]:
            self.owners.add(var)
        elif op is memory.alloc_storage or name in _ALLOCATORS:
            self._own(var)
        elif args and name in (*_VIEWS, *_MAYBE_VIEWS):
            fates[0] = Fate.RETURNED
            base = self._tree(args[0], var)
            if name in _VIEWS and isinstance(base, Var) and base in self._sole_owner:
                self._sole_owner[var] = self._sole_owner[base]
        elif (op in _PACKED or (op.lower and not op.define)) and name not in _READERS:
            fates = [Fate.KEPT | Fate.RETURNED] * len(args)
        self._pass(var, args, Summary(tuple(fates), fresh=False))


def _name_and_arguments(call: Call) -> tuple[str | None, Sequence[Expr]]:
    """The operator or built-in that is called, or None for anything else, and the values that it gets."""
    match call.args:
        case (StringValue(name), Tuple(args)) if call.op in _PACKED and name.startswith(calls.BUILTIN_PREFIX):
            return name.removeprefix(calls.BUILTIN_PREFIX), args
        case (StringValue() | Global(), Tuple(args)):
            return None, args
    return None if call.op.define else call.op.name, call.args


def _flatten(tree: _Tree) -> Iterator[Source]:
    if isinstance(tree, list):
        for field in tree:
            yield from _flatten(field)
    else:
        yield tree


class _Summaries:
    """The summaries so far, and which of them the current round has relied on."""

    def __init__(self, module: Module) -> None:
        self.known: dict[str | Var, Summary] = {name: _kernel_summary(k) for name, k in module.kernels.items()}
        self.relied_on: list[tuple[str | Var, Summary]] = []

    def get(self, callee: Expr, count: int, closures: dict[str | Var, Function]) -> Summary:
        key = callee.name if isinstance(callee, Global) else callee
        if not (isinstance(key, str) or (isinstance(key, Var) and key in closures)):
            return Summary((ESCAPES,) * count, fresh=False)
        summary = self.known.setdefault(key, Summary((Fate.NONE,) * count, fresh=True))
        self.relied_on.append((key, summary))
        return summary


def _kernel_summary(kernel: Kernel) -> Summary:
    written = written_buffers(kernel.body)
    return Summary(tuple(Fate.WRITTEN if param in written else Fate.NONE for param in kernel.params), fresh=False)


def analyze(module: Module) -> dict[str, Aliases]:
    """The analysis of each graph function."""
    summaries, functions = _Summaries(module), module.graph_functions
    results: dict[str, Aliases] = {}
    relied_on: dict[str, list[tuple[str | Var, Summary]]] = {}
    stale = list(functions)
    while stale:
        for name in stale:
            summaries.relied_on = relied_on[name] = []
            results[name] = Aliases(summaries, name, functions[name])
            summaries.known.update(results[name].summaries())
        stale = [name for name in functions if any(summaries.known[key] != seen for key, seen in relied_on[name])]
    return results
