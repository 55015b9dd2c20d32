"""The way to write a pass over operators: a pattern sees each call, and may give an expression to put in its place.

A pattern looks back only as far as the last binding that may write to a tensor, so whatever it reads again still has
the value that it had. Equal calls inside the replacements are bound once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, TypeAlias

from supple.errors import SuppleError, SuppleTypeError
from supple.ir.builder import Bindings
from supple.ir.expr import Binding, Block, Call, Constant, Expr, GetItem, Global, MatchCast, PrimValue, Var, as_expr
from supple.ir.module import Module
from supple.ir.op import Op
from supple.ir.relations import conflict, is_subtype
from supple.ir.te_calls import te_call
from supple.ir.types import TensorType, Type
from supple.ir.walk import leaves, map_blocks
from supple.kernel.evaluate import Array
from supple.kernel.stmt import Kernel
from supple.nodes import Names
from supple.passes.base import Pass
from supple.passes.dead_code import remove_dead_code
from supple.passes.staged_calls import may_write

_COPIES = ("copy", "astype", "reshape", "broadcast_to")  # where the type stays the same


@dataclass(frozen=True, eq=False)
class CallSite:
    """A call of the operator `op`, which is one of `R`'s, with its operands and its other arguments by name."""

    op: Op
    args: tuple[Expr, ...]
    attrs: dict[str, Any]
    type: Type
    _rewriter: _Rewriter = field(repr=False)

    @property
    def arguments(self) -> dict[str, Any]:
        """Operands and attributes, by name."""
        return {**dict(zip(self.op.operands, self.args, strict=True)), **self.attrs}

    @property
    def is_sized(self) -> bool:
        """Whether all of its tensors have known shapes and dtypes."""
        types = (self.type, *(arg.type for arg in self.args))
        return all(type_.nbytes is not None for type_ in types if isinstance(type_, TensorType))

    def producer(self, position: int, *, only_reader: bool = False) -> CallSite | None:
        """The call that gave an operand, if one did. With `only_reader`, nothing else may read that operand."""
        operand = self.args[position]
        return None if only_reader and self._rewriter.readers[operand] != 1 else self._rewriter.sites.get(operand)

    def source(self, value: Expr, *ops: Op | Callable[..., Any], readers: int | None = 1) -> CallSite | None:
        """The sized call of one of `ops` that gives `value`, perhaps through copies, if `value` has that many readers.

        A value that something else reads has to be computed anyway, and its readers are better off sharing it.
        """
        site = self._rewriter.sites.get(value) if readers in (None, self._rewriter.readers[value]) else None
        if site is None or not site.is_sized:
            return None
        if site.op.name in _COPIES and site.args[0].type == site.type:
            return self.source(site.args[0], *ops, readers=readers and 1)
        return site if site.op in ops else None

    def constant(self, position: int) -> Array | None:
        """The values of an operand, if it is a constant."""
        operand = self.args[position]
        return operand.data if isinstance(operand, Constant) else None

    def emit_te(self, definition: Callable[..., Any], *args: Any, **kwargs: Any) -> Expr:
        """A call of the kernel that `definition`, a function over `supple.te` tensors, describes."""
        return te_call(definition, args, kwargs, self._rewriter.add_kernel, self._rewriter.emit)


Pattern: TypeAlias = Callable[[CallSite], Any]


class _Rewriter:
    def __init__(self, module: Module, pattern: Pattern) -> None:
        self._pattern, self._names = pattern, Names(module.functions)
        self.kernels: dict[Kernel, str] = {}
        self.has_changed = False
        self.readers: Counter[Expr] = Counter()
        self.sites: dict[Expr, CallSite] = {}
        self._made: dict[object, Expr] = {}
        self._out = Bindings()

    def add_kernel(self, kernel: Kernel, hint: str) -> Global:
        kernel = kernel.noting(operators=[hint])
        if kernel not in self.kernels:
            self.kernels[kernel] = self._names.fresh(hint)
        return Global(self.kernels[kernel])

    def emit(self, value: Expr) -> Var:
        return self._out.emit(value)

    def block(self, block: Block) -> Block:
        values = (*(binding.value for binding in block.bindings), block.result)
        self.readers, self._out = Counter(leaf for value in values for leaf in leaves(value)), Bindings()
        self._forget()
        for binding in block.bindings:
            start = len(self._out.items)
            self._out.dataflow, self._out.location = binding.dataflow, binding.location
            try:
                self._rewrite(binding)
            except SuppleError as error:
                raise error.at(binding.location) from None
            for new in self._out.items[start:]:
                if may_write(new.value):
                    self._forget()
                elif isinstance(new.value, Call):
                    self.sites[new.var] = self._site(new.value)
        return Block(tuple(self._out.items), block.result)

    def _forget(self) -> None:
        self.sites.clear()
        self._made.clear()

    def _site(self, call: Call) -> CallSite:
        return CallSite(call.op, call.args, dict(call.attrs), call.type, self)

    def _rewrite(self, binding: Binding) -> None:
        var, call = binding.var, binding.value
        if not isinstance(call, Call) or (result := self._pattern(self._site(call))) is None:
            self._out.items.append(binding)
            return
        value = self._sharing_operands(as_expr(result))
        if conflict(value.type, var.type):
            raise SuppleTypeError(f"the rule puts a {value.type} in place of a {var.type}")
        self._out.emit(value if is_subtype(value.type, var.type) else MatchCast(value, var.type), var)
        self.has_changed = True

    def _sharing_operands(self, value: Expr) -> Expr:
        """Only what an operator reads is shared: nothing else can see it, and so nothing can write to it."""
        if not isinstance(value, Call) or value.op.define is None:
            return value
        return replace(value, args=tuple(map(self._shared, value.args)))

    def _shared(self, value: Expr) -> Expr:
        if isinstance(value, GetItem):
            source = self._shared(value.source)
            return self._made.setdefault((source, value.index), GetItem(source, value.index))
        call = self._sharing_operands(value)
        if not isinstance(call, Call) or call.op.define is None:
            return value
        key = call.op, call.attrs, *(repr(x.value) if isinstance(x, PrimValue) else x for x in call.args)
        return self._made.setdefault(key, call)


def rewrite_calls(module: Module, rule: Pattern) -> Module:
    """Puts the expression that `rule` gives in place of each call, in order. `None` leaves a call as it is."""
    rewriter = _Rewriter(module, rule)
    rewritten = map_blocks(module, rewriter.block).with_functions({v: k for k, v in rewriter.kernels.items()})
    return remove_dead_code(rewritten) if rewriter.has_changed else module


def rewriting(pattern: Pattern) -> Pass:
    """The pass that applies `pattern`, under its name."""
    return wraps(pattern, assigned=("__name__",))(lambda module: rewrite_calls(module, pattern))
