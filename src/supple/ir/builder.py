"""Builds modules from Python, in normal form.

An expression may nest. Each call inside it gets a binding first, and just one if it is used twice.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from supple.conditions import building
from supple.errors import Location, SuppleTypeError, SuppleValueError
from supple.ir.expr import (
    Binding,
    Block,
    Call,
    Expr,
    Function,
    GetItem,
    Global,
    If,
    Invoke,
    MatchCast,
    Var,
    as_expr,
)
from supple.ir.module import Module
from supple.ir.relations import block_type, require_compatible, symbols_in
from supple.ir.te_calls import te_call
from supple.ir.types import FuncType, Type
from supple.ir.verify import must_be_pure, require_purity
from supple.ir.walk import blocks, operands, used_vars, with_operands
from supple.kernel.stmt import Kernel
from supple.nodes import Attrs, Names, post_order


@dataclass
class Bindings:
    """The bindings of one block, as they are written. Passes use it directly."""

    dataflow: bool = False
    location: Location | None = None
    items: list[Binding] = field(default_factory=list)
    _bound: dict[Expr, Expr] = field(default_factory=dict)

    def unbound(self, root: Expr) -> list[Expr]:
        """The parts of an expression that have not been seen here, operands first."""
        parts = post_order([root], lambda node: () if node in self._bound else operands(node))
        return [node for node in parts if node not in self._bound]

    def atom(self, value: Any) -> Expr:
        """An atom for `value`. Whatever in it is no atom gets a binding, once."""
        root = as_expr(value)
        for node in self.unbound(root):
            flat = with_operands(node, tuple(self._bound[operand] for operand in operands(node)))
            is_atom = not isinstance(flat, Call | Invoke | GetItem | MatchCast | If | Function)
            self._bound[node] = flat if is_atom else self._append(Var(_hint(flat), flat.type), flat)
        return self._bound[root]

    def emit(self, value: Any, name: str | Var = "") -> Var:
        """Binds `value` to a new variable, or to the given one."""
        value = as_expr(value)
        flat = with_operands(value, tuple(map(self.atom, operands(value))))
        var = self._append(name if isinstance(name, Var) else Var(name or _hint(flat), flat.type), flat)
        if operands(value) and not isinstance(name, Var):
            self._bound[value] = var
        return var

    def is_constant(self, value: Expr) -> bool:
        """Whether the bindings so far compute `value` from constants alone."""
        needed = set(used_vars(value))
        for binding in reversed(self.items):
            if binding.var in needed:
                needed = needed - {binding.var} | set(used_vars(binding.value))
        return not needed

    def _append(self, var: Var, value: Expr) -> Var:
        self.items.append(Binding(var, value, self.dataflow, self.location))
        return var


def _hint(value: Expr) -> str:
    match value:
        case Call(_, (Global(name), *_)) | Invoke(Global(name) | Var(name)):
            return name
        case Call(op):
            return op.name.rpartition(".")[2]
    return "value"


def _require_own_variables(name: str, params: Sequence[Var], body: Block) -> None:
    own = {*params, *(binding.var for binding in body.bindings)}
    for value in (*(binding.value for binding in body.bindings), body.result):
        # Nested blocks have variables of their own, and are left to the verifier.
        for var in () if blocks(value) else used_vars(value):
            if var not in own:
                raise SuppleValueError(f"in {name}: the variable {var.name} is used where it is not defined")


@dataclass
class _OpenFunction:
    name: str
    params: Sequence[Var] | None
    attrs: Attrs
    pure: bool
    private: bool
    bindings: Bindings = field(default_factory=Bindings)
    finished: bool = False


class BlockBuilder:
    """Builds a module one function at a time, and infers types as it goes."""

    def __init__(self, module: Module | None = None) -> None:
        self._base = module or Module()
        self._functions = dict(self._base.functions)
        self._names = Names(self._functions)
        self._open: _OpenFunction | None = None

    @property
    def _current(self) -> _OpenFunction:
        if self._open is None or self._open.finished:
            raise SuppleValueError("no function is open: use `with builder.function(name, params):`")
        return self._open

    @contextmanager
    def function(
        self,
        name: str,
        params: Sequence[Var] | Var | None = None,
        attrs: Mapping[str, Any] | None = None,
        pure: bool = True,
        private: bool = False,
    ) -> Iterator[None]:
        """Opens a function, which `emit_func_output` ends."""
        if self._open is not None:
            raise SuppleValueError(f"cannot open {name!r} inside {self._open.name!r}")
        if name in self._functions:
            raise SuppleValueError(f"the module already has a function {name!r}")
        self._names.fresh(name)
        self._open = _OpenFunction(name, [params] if isinstance(params, Var) else params, Attrs(attrs), pure, private)
        try:
            with building():
                yield
            if not self._open.finished:
                raise SuppleValueError(f"{name!r} has no result: call emit_func_output inside its `with` block")
        finally:
            self._open = None

    @contextmanager
    def dataflow(self) -> Iterator[None]:
        """Opens a block of pure bindings."""
        bindings = self._current.bindings
        outer, bindings.dataflow = bindings.dataflow, True
        try:
            yield
        finally:
            bindings.dataflow = outer

    def emit(self, value: Any, name_hint: str = "") -> Var:
        """Binds a value, and any expressions nested in it."""
        return self._current.bindings.emit(self._checked(value), name_hint)

    def emit_output(self, value: Any, name_hint: str = "") -> Var:
        """Binds a value that is used after its dataflow block."""
        return self.emit(value, name_hint)

    def match_cast(self, value: Expr, type_: Type, /, name_hint: str = "") -> Var:
        """Binds `value` under a type that is checked at run time, and that may name new sizes."""
        require_compatible(value.type, type_, "the value of match_cast")
        return self.emit(MatchCast(value, type_), name_hint)

    def emit_te(self, definition: Callable[..., Any], *args: Any, **kwargs: Any) -> Var:
        """Makes a kernel of `definition`, a function over `supple.te` tensors, and binds a call of it."""
        return te_call(definition, args, kwargs, self.add_func, self.emit)

    def emit_func_output(self, output: Any, params: Sequence[Var] | None = None) -> Global:
        """Ends the open function with its result."""
        function = self._current
        if function.bindings.dataflow:
            raise SuppleValueError("emit_func_output belongs after the dataflow block, not inside it")
        params = function.params if params is None else params
        if params is None or not all(isinstance(param, Var) for param in params):
            raise SuppleTypeError(f"the parameters of {function.name!r} must be a list of supple.Var")
        result = function.bindings.atom(self._checked(output))
        body = Block(tuple(function.bindings.items), result)
        _require_own_variables(function.name, params, body)
        result_type = block_type(body, symbols_in(param.type for param in params))
        built = Function(tuple(params), body, result_type, function.pure, function.private, function.attrs)
        self._functions[function.name] = built
        function.finished = True
        assert isinstance(built.type, FuncType)
        return Global(function.name, built.type)

    def add_func(self, function: Function | Kernel, name_hint: str) -> Global:
        """Adds a finished function or kernel, under a name that is still free."""
        name = self._names.fresh(name_hint)
        self._functions[name] = function
        type_ = getattr(function, "type", FuncType())
        return Global(name, type_)

    def get(self) -> Module:
        """The module built so far."""
        return self._base.with_functions(self._functions)

    def _checked(self, value: Any) -> Expr:
        """`value` as an expression, once all that is new in it is known to be allowed here."""
        function, root = self._current, as_expr(value)
        for node in function.bindings.unbound(root):
            require_purity(node, function.bindings.dataflow, function.name, must_be_pure(function.pure, function.attrs))
        return root
