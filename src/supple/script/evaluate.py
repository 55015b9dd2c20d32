"""Gives a meaning to the expressions of a script, by walking their syntax trees.

Python never evaluates a program's text. Only forms, operators, functions of the module and a few constructors of
constants can be called, and only plain attributes can be read.
"""

from __future__ import annotations

import ast
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from supple.arith import Dim, Sym, Symbol
from supple.errors import SuppleError, SuppleIndexError, SuppleTypeError, SuppleValueError
from supple.ir import limits
from supple.ir.device import DEVICE_PARAMETERS, VDevice
from supple.ir.expr import OPERATORS, Expr, Function, Global, StringValue
from supple.ir.module import Module
from supple.ir.op import Op
from supple.ir.relations import invoke
from supple.ir.types import ObjectType, ShapeType, TensorType, TupleType
from supple.kernel import expr as kernel
from supple.kernel.proxies import ScalarProxy, unwrap
from supple.kernel.stmt import Kernel
from supple.script import signs
from supple.script.forms import Context, Declaration, Form, Namespace, describe
from supple.script.kernel_forms import T_MEMBERS
from supple.script.source import Source, last_name
from supple.script.values import (
    BUILT_INS,
    CONSTRUCTORS,
    Flat,
    Mutable,
    ThisModule,
    Unavailable,
    element,
    extracted,
    items_of,
)

_EXPRESSION_DEPTH = 2 * limits.NESTING
# The functions of its run time that TVM's passes call in place of operators.
_TVM_FUNCTIONS = {
    "relax.run.nonzero": "nonzero",
    "relax.run.unique": "unique",
    "vm.builtin.tensor_to_shape": "tensor_to_shape",
}


class Globals(Protocol):
    """The module that a graph function belongs to."""

    def __contains__(self, identifier: object) -> bool: ...

    def member(self, identifier: str) -> Global: ...

    def adopt(self, name: str, function: Function | Kernel) -> Global: ...


class Evaluator:
    """The names of one definition, and the values of its expressions. Without `module`, it is that of a kernel."""

    def __init__(
        self, source: Source, name: str, outer: Mapping[str, Any], devices: Sequence[VDevice], module: Globals | None
    ) -> None:
        self.source, self.name = source, name
        self.names: ChainMap[str, Any] = ChainMap()
        self.symbols: dict[str, Dim] = {}
        self.context = Context(devices, self._symbol)
        self._outer = outer
        self._module = module
        self._in_kernel = module is None
        self._depth = 0

    @contextmanager
    def scope(self) -> Iterator[dict[str, Any]]:
        limits.check_nesting(len(self.names.maps), "blocks")
        names: dict[str, Any] = {}
        self.names.maps.insert(0, names)
        yield names
        del self.names.maps[0]

    def declare_symbols(self, definition: ast.FunctionDef) -> None:
        """Looks ahead for the symbols that the strings of a signature may mention."""
        self.symbols |= {size.name: Symbol(size.name) for size in getattr(definition, "type_params", ())}
        for stmt in definition.body:
            if isinstance(stmt, ast.Assign) and _declares(stmt.value):
                with self.source.at(stmt, self.name):
                    for target, value in self.unpack(stmt.targets[0], self.evaluate(stmt.value)):
                        if isinstance(target, ast.Name):
                            self.symbols[target.id] = (
                                value if isinstance(value, Symbol) else self.declared(target.id, value)
                            )
        for param in definition.args.args:
            for node in ast.walk(param):
                for item in node.elts if isinstance(node, ast.Tuple | ast.List) else ():
                    if isinstance(item, ast.Constant) and isinstance(item.value, str) and item.value.isidentifier():
                        self.symbols.setdefault(item.value, Symbol(item.value))

    def declared(self, name: str, declaration: Any) -> Dim:
        if not isinstance(declaration, Declaration) or declaration.dtype not in ("int32", "int64"):
            raise SuppleTypeError(f"only a size can be declared without a value, as in `{name} = T.int64()`")
        return Symbol(name, *declaration.bounds) if declaration.bounds else self.symbols.get(name, Symbol(name))

    def _symbol(self, name: str, alone: bool) -> Dim:
        """A name inside a string is a symbol. In an expression, it may be an integer of the enclosing scope too."""
        if name not in self.symbols:
            known = self.names.get(name, None if alone else self._outer.get(name))
            if isinstance(known, int | np.integer | Sym | TypeVar):
                return self.context.dim(known)
            self.symbols[name] = Symbol(name)
        return self.symbols[name]

    def unpack(self, target: ast.expr, value: Any) -> Iterator[tuple[ast.expr, Any]]:
        """Pairs each plain target of an assignment with its part of `value`."""
        if not isinstance(target, ast.Tuple | ast.List):
            yield target, value
            return
        items = items_of(value)
        if len(items) != len(target.elts):
            raise SuppleValueError(f"cannot assign {len(items)} values to {len(target.elts)} names")
        for inner, item in zip(target.elts, items, strict=True):
            yield from self.unpack(inner, item)

    def evaluate(self, node: ast.expr) -> Any:
        self._depth += 1
        try:
            if self._depth > _EXPRESSION_DEPTH:
                raise SuppleValueError(f"expressions are nested past the limit of {_EXPRESSION_DEPTH} levels")
            return self._evaluate(node)
        except SuppleError as error:
            error.at(self.source.location(node.lineno, self.name))
            raise
        finally:
            self._depth -= 1

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name):
                return self._read(name, self._look_up(name))
            case ast.Constant(None | int() | float() | str() as value):
                return limits.check_number(value)
            case ast.Attribute(base, name):
                return self._read(name, self._attribute(self.evaluate(base), name))
            case ast.Call(function, args, keywords):
                return self._call(function, args, keywords)
            case ast.Tuple(items) | ast.List(items):
                limits.check_items(values := tuple(self._spread(items)))
                return values
            case ast.Dict(keys, items) if None not in keys:
                table = {self.evaluate(k): self.evaluate(v) for k, v in zip(keys, items, strict=True) if k is not None}
                limits.check_items(table)
                return table
            case ast.Subscript(base, index):
                return self._subscript(self.evaluate(base), self.evaluate(index))
            case ast.Slice(lower, upper, step):
                return slice(*(bound and self.evaluate(bound) for bound in (lower, upper, step)))
            case ast.BinOp():
                return self._chain(node)
            case ast.UnaryOp(sign, operand):
                return self._unary(sign, self.evaluate(operand))
            case ast.Compare(left, relations, rights):
                values = tuple(map(self.evaluate, (left, *rights)))
                tests = (self.apply(sign, *values[at : at + 2]) for at, sign in enumerate(relations))
                return self._connect(ast.And(), tests)
            case ast.BoolOp(sign, operands):
                return self._connect(sign, map(self.evaluate, operands))
            case ast.IfExp(test, then, otherwise):
                if signs.is_constant(condition := self.evaluate(test)):
                    return self.evaluate(then if condition else otherwise)
                if not self._in_kernel:
                    raise SuppleValueError("in a graph function, a choice at run time is an `if` statement")
                return signs.operation("if_then_else", condition, self.evaluate(then), self.evaluate(otherwise))
        raise SuppleValueError(f"this kind of expression ({type(node).__name__}) is not part of the language")

    def _look_up(self, name: str) -> Any:
        for table in (self.names, self.symbols, self._outer):
            if name in table:
                return table[name]
        if self._module is not None and name in self._module:
            return self._module.member(name)
        if name not in BUILT_INS:
            raise SuppleValueError(f"the name {name!r} is not defined")
        return BUILT_INS[name]

    def _read(self, name: str, value: Any) -> Any:
        match value:
            case Unavailable(reason):
                raise SuppleValueError(f"{name} {reason}")
            case Mutable(buffer):
                return buffer[()]
            case np.generic():
                return value.item()
            case TypeVar():
                return self.context.dim(value)
            case ScalarProxy():
                return unwrap(value)
            case Function() | Kernel() if self._module is not None:
                return self._module.adopt(name, value)
        return value

    def apply(self, sign: ast.AST, *operands: Any) -> Any:
        return signs.apply_sign(sign, operands, self._in_kernel)

    def _chain(self, node: ast.expr) -> Any:
        """A long sum is a deep tree, so its left side is walked by a loop."""
        steps = []
        while isinstance(node, ast.BinOp):
            steps.append((node.op, node.right))
            node = node.left
        value = self.evaluate(node)
        for sign, right in reversed(steps):
            value = self.apply(sign, value, self.evaluate(right))
        return value

    def _unary(self, sign: ast.unaryop, value: Any) -> Any:
        if isinstance(sign, ast.UAdd):
            return value
        if not isinstance(sign, ast.Not):
            return self.apply(sign, value)
        if signs.is_constant(value):
            return not value
        return ~signs.truth(value) if self._in_kernel else OPERATORS["logical_not"](value)

    def _connect(self, sign: ast.boolop, values: Iterator[Any]) -> Any:
        result = next(values)
        while not (signs.is_constant(result) and bool(result) == isinstance(sign, ast.Or)):
            if (right := next(values, values)) is values:
                break
            result = right if signs.is_constant(result) else signs.connect(sign, result, right, self._in_kernel)
        return result

    def _spread(self, nodes: Sequence[ast.expr]) -> Iterator[Any]:
        for node in nodes:
            if isinstance(node, ast.Starred):
                yield from items_of(self.evaluate(node.value))
            else:
                yield self.evaluate(node)

    def _attribute(self, value: Any, name: str) -> Any:
        match value, name:
            case Namespace(), _:
                return getattr(value, name)
            case ThisModule(), _ if self._module is not None:
                return self._module.member(name)
            case Module(), _:
                return extracted(value, name)
            case kernel.Buffer(), "flat":
                return Flat(value)
            case kernel.Expr() | Sym(), "astype" if self._in_kernel:
                return Form(name, partial(T_MEMBERS["cast"].function, value))
            case Expr(), "astype":
                return Form(name, partial(OPERATORS[name], value))
            case Expr(), "struct_info" | "type":
                return value.type
            case Expr(type=TensorType()), "shape" | "dtype" | "ndim":
                return self._attribute(value.type, name)
            case (
                TensorType() | ShapeType() | kernel.Buffer() | kernel.Expr() | np.ndarray(),
                "shape" | "dtype" | "ndim",
            ):
                if getattr(value, name, None) is None:
                    raise SuppleValueError(f"the {name} of this value is not known; R.match_cast can state it")
                return getattr(value, name)
            case np.ndarray(), "astype" | "reshape":
                return Form(name, getattr(value, name))
        # Only the objects of the enclosing scope are open, such as a module or a configuration.
        is_open = not isinstance(value, np.ndarray | np.dtype) and type(value).__module__.split(".")[0] != "supple"
        if not is_open or name.startswith("_") or not hasattr(value, name):
            raise SuppleValueError(f"{describe(value)} has no attribute {name!r} that a script can read")
        return getattr(value, name)

    def _subscript(self, value: Any, index: Any) -> Any:
        match value:
            case kernel.Buffer() | Flat():
                return kernel.Load(*element(value, index))
            case ThisModule() | Module() if isinstance(index, str):
                return self._read(index, self._attribute(value, index))
            case Form():
                return value.apply(self.context, index if isinstance(index, tuple) else (index,), {})
            case Expr(type=TupleType()) if not isinstance(index, slice):
                return value[index]
            case dict() if index in value:
                return self._read(str(index), value[index])
            case dict():
                raise SuppleValueError(f"there is no key {describe(index)}")
            case np.ndarray() if signs.is_constant(index):
                return self._read("", value[index])
        items = items_of(value)
        if isinstance(index, int) and not -len(items) <= index < len(items):
            raise SuppleIndexError(f"index {index} is out of range for a tuple of {len(items)}")
        if not isinstance(index, int | slice):
            raise SuppleTypeError(f"a tuple is indexed by a constant integer, not by {describe(index)}")
        return self._read("function", items[index])

    def _call(self, function: ast.expr, arg_nodes: list[ast.expr], keywords: list[ast.keyword]) -> Any:
        callee = self.evaluate(function)
        if isinstance(callee, Form) and callee.is_hint:
            return None
        if not self._in_kernel and isinstance(callee, Form) and callee.name in ("T.if_then_else", "T.Select"):
            return self._chosen_size(ast.Call(function, arg_nodes, keywords))
        args = list(self._spread(arg_nodes))
        kwargs: dict[str, Any] = {}
        for keyword in keywords:
            value = self.evaluate(keyword.value)
            kwargs.update(value if keyword.arg is None else {keyword.arg: value})
        with limits.user_errors(last_name(function)):
            match callee:
                case Form():
                    result = callee.apply(self.context, args, kwargs)
                    return result.value if isinstance(result, kernel.Const) and not self._in_kernel else result
                case ObjectType():
                    return callee(*args, **kwargs)
                case Op() | Expr() if self._in_kernel:
                    raise SuppleTypeError("a kernel cannot call operators or functions; its own are under T")
                case Op() if "ty_args" in kwargs and args and isinstance(args[0], str) and args[0] in _TVM_FUNCTIONS:
                    return self._operator(OPERATORS[_TVM_FUNCTIONS[args[0]]], args[1:], {})
                case Op():
                    return self._operator(callee, args, kwargs)
                case StringValue():
                    return self._operator(OPERATORS["call_packed"], [callee, *args], kwargs)
                case Expr() if not kwargs:
                    return invoke(callee, args)
                case Expr():
                    raise SuppleTypeError("a graph function takes its arguments by position")
            if any(callee is constructor for constructor in CONSTRUCTORS):
                return self._read("", callee(*args, **kwargs))
        raise SuppleTypeError(
            f"{last_name(function) or 'this value'} cannot be called: a script runs no Python, "
            "so compute the value outside it and use its name"
        )

    def _chosen_size(self, choice: ast.Call) -> Dim:
        """A choice between sizes. Its condition compares integers, as in a kernel, and not tensors."""
        self._in_kernel = True
        try:
            return self.context.dim(self._call(choice.func, choice.args, choice.keywords))
        finally:
            self._in_kernel = False

    def _operator(self, op: Op, args: list[Any], kwargs: dict[str, Any]) -> Any:
        def convert(name: str, value: Any) -> Any:
            if isinstance(value, tuple | list):
                return tuple(convert(name, item) for item in value)
            if name in DEVICE_PARAMETERS and not isinstance(value, StringValue):  # `R.str` is left to a pass
                return self.context.device(value)
            return value if name in op.operands or isinstance(value, Expr) else self.context.attribute(value)

        names = [name for name, p in op.signature.parameters.items() if p.kind is not p.KEYWORD_ONLY] or [""]
        positional = (convert(names[min(at, len(names) - 1)], value) for at, value in enumerate(args))
        return op(*positional, **{name: convert(name, value) for name, value in kwargs.items()})


def _declares(node: ast.expr) -> bool:
    if isinstance(node, ast.Tuple):
        return bool(node.elts) and all(map(_declares, node.elts))
    name = last_name(node)
    return isinstance(node, ast.Call) and (name == "symbol" or (name in ("int32", "int64") and not node.args))
