"""Parses graph functions.

A name stands for a variable of the graph, or for a constant of the parser's own, such as a size or a dtype. Each
assignment of a graph value is a binding, and what is nested in it gets bindings too. An annotation refines the inferred
type; where it claims more than can be proved, the value goes through a `MatchCast`.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from supple.arith import Symbol
from supple.errors import SuppleTypeError, SuppleValueError
from supple.ir import limits
from supple.ir.builder import Bindings
from supple.ir.expr import (
    Block,
    Call,
    DTypeValue,
    Expr,
    Function,
    GetItem,
    Global,
    If,
    Invoke,
    MatchCast,
    NoneValue,
    PrimValue,
    StringValue,
    Tuple,
    Var,
    as_expr,
)
from supple.ir.relations import assumed, block_type, if_type, is_subtype, meet, require_compatible, symbols_in
from supple.ir.types import FuncType, ObjectType, PrimType, ShapeType, TensorType, TupleType, Type, forget_symbols
from supple.ir.verify import require_condition
from supple.ir.walk import used_vars
from supple.nodes import Attrs, Names, lazy
from supple.script.evaluate import Evaluator
from supple.script.forms import Declaration, SetAttributes, describe
from supple.script.graph_forms import Assumed, Dataflow, Outputs
from supple.script.lookahead import always_returns, last_assigned, last_uses, may_return, names_in_types
from supple.script.options import Options, options_of, plain_parameters
from supple.script.signs import is_constant
from supple.script.source import last_name, without_docstring
from supple.script.values import Unavailable

_LITERALS = (Global, PrimValue, StringValue, DTypeValue, NoneValue)  # a name for one is not a variable
_HIDDEN = Unavailable("belongs to its dataflow block; list it in R.output to use it afterwards")
_ONE_BRANCH = Unavailable("is assigned in only one branch of the `if`")


@dataclass(frozen=True)
class Signature:
    params: tuple[Var, ...]
    result: Type | Assumed | None
    options: Options

    @property
    def type(self) -> FuncType:
        """What its callers can count on before its body has been read."""
        result = self.result.type if isinstance(self.result, Assumed) else self.result or ObjectType()
        return FuncType(tuple(param.type for param in self.params), result, self.options.pure)


class GraphParser:
    """Parses one function of a module, with the closures inside it."""

    def __init__(self, evaluator: Evaluator, definition: ast.FunctionDef) -> None:
        self._evaluator = evaluator
        self._bindings = Bindings()
        self._visible: set[Symbol] = set()
        self._attrs: dict[str, Any] = {}
        self._announced: dict[str, Type | Assumed] = {}
        self._definition, self._last_use = definition, last_uses(definition)
        self._size_names = Names(self._last_use)

    def signature(self, definition: ast.FunctionDef, options: Options) -> Signature:
        evaluator = self._evaluator
        evaluator.declare_symbols(definition)
        params, annotations = [], plain_parameters(definition, evaluator)
        integers = {name for name, annotation in annotations if last_name(annotation) == "int64"}
        sizes = integers and integers & self._in_types
        evaluator.symbols |= {name: Symbol(name) for name in sizes}
        with evaluator.scope() as names:
            for name, annotation in annotations:
                with evaluator.source.at(annotation, evaluator.name):
                    type_ = self._with_sizes(name, evaluator.context.type(evaluator.evaluate(annotation)))
                    names[name] = Var(name, PrimType("int64", Symbol(name)) if name in sizes else type_)
                    params.append(names[name])
            result = self._annotation(definition.returns) if definition.returns else None
        if isinstance(result, Type):
            bound = {*self._visible, *symbols_in(param.type for param in params)}
            result = forget_symbols(result, bound.__contains__)
        return Signature(tuple(params), result, options)

    def function(
        self, definition: ast.FunctionDef, signature: Signature, is_recursive: Callable[[Block], bool]
    ) -> Function:
        """A function that was called before its end keeps the type that its callers saw."""
        outer_attrs, self._attrs = self._attrs, {}
        with self._block() as names:
            names.update({param.name: param for param in signature.params})
            self._visible |= set(symbols_in(param.type for param in signature.params))
            visible = set(self._visible)
            result = self._statements(definition.body)
            if result is None and signature.options.pure:
                raise SuppleValueError(f"{definition.name} must end in a `return`")
            with self._at(definition.body[-1]):
                limits.check_type((result := result or Tuple()).type)
                if isinstance(signature.result, Type):
                    result = self._bindings.atom(self._checked(result, signature.result, "the result"))
            body = Block(tuple(self._bindings.items), result)
        result_type = signature.type.result
        if not isinstance(signature.result, Assumed) and not is_recursive(body):
            result_type = meet(result_type, block_type(body, visible))
        attrs, self._attrs = Attrs(self._attrs), outer_attrs
        return Function(signature.params, body, result_type, signature.options.pure, signature.options.private, attrs)

    @contextmanager
    def _block(self) -> Iterator[dict[str, Any]]:
        outer = self._bindings, self._visible
        self._bindings, self._visible = Bindings(), set(self._visible)
        with self._evaluator.scope() as names:
            yield names
        self._bindings, self._visible = outer

    @contextmanager
    def _at(self, stmt: ast.stmt) -> Iterator[None]:
        """Gives a statement's place to its bindings and errors, and then takes in the symbols that it bound."""
        source, name = self._evaluator.source, self._evaluator.name
        bindings, start = self._bindings, len(self._bindings.items)
        outer, bindings.location = bindings.location, source.location(stmt.lineno, name)
        with source.at(stmt, name):
            yield
            for binding in bindings.items[start:]:
                limits.check_type(binding.var.type)
                if isinstance(binding.value, MatchCast):
                    self._visible.update(symbols_in([binding.value.type]))
        bindings.location = outer

    def _annotation(self, node: ast.expr) -> Type | Assumed:
        with self._evaluator.source.at(node, self._evaluator.name):
            value = self._evaluator.evaluate(node)
            if value is None:
                return TupleType()
            return value if isinstance(value, Assumed) else self._evaluator.context.type(value)

    def _statements(self, body: list[ast.stmt], ends_branch: bool = False) -> Expr | None:
        """Gives what they return, if they do."""
        body = without_docstring(body)
        for position, stmt in enumerate(body, 1):
            with self._at(stmt):
                if isinstance(stmt, ast.If) and may_return([stmt]):
                    return self._returning_if(stmt, body[position:])
                if isinstance(stmt, ast.Return):
                    if position < len(body):
                        raise SuppleValueError("the statements after this `return` can never run")
                    return self._bindings.atom(self._evaluator.evaluate(stmt.value) if stmt.value else ())
                self._statement(stmt, ends_branch and position == len(body))
        return None

    def _statement(self, stmt: ast.stmt, ends_branch: bool) -> None:
        evaluator = self._evaluator
        match stmt:
            case ast.Assign([target], node):
                value = evaluator.evaluate(node)
                if ends_branch and isinstance(target, ast.Name) and _is_atom(value):
                    evaluator.names[target.id] = value
                else:
                    self._assign(target, value)
            case ast.AnnAssign(ast.Name(name), annotation, None):
                self._announced[name] = self._annotation(annotation)
            case ast.AnnAssign(target, annotation, ast.expr() as node) if last_name(annotation) == "Any":
                self._assign(target, evaluator.evaluate(node))  # TVM gives even a literal this type
            case ast.AnnAssign(ast.Name(name), annotation, ast.expr() as node):
                value, stated = as_expr(evaluator.evaluate(node)), self._annotation(annotation)
                # A comparison of sizes is computed as a tensor.
                is_comparison = stated == PrimType("bool") and value.type == TensorType((), "bool")
                evaluator.names[name] = self._bind(name, value, None if is_comparison else stated)
            case ast.AugAssign(ast.Name() as target, sign, node):
                self._assign(target, evaluator.apply(sign, evaluator.evaluate(target), evaluator.evaluate(node)))
            case ast.Expr(node):
                self._effect(evaluator.evaluate(node))
            case ast.With([ast.withitem(node, None)], body) if isinstance(evaluator.evaluate(node), Dataflow):
                self._dataflow(body)
            case ast.If():
                self._assigning_if(stmt)
            case ast.FunctionDef():
                self._closure(stmt)
            case ast.For() | ast.While():
                raise SuppleValueError("a graph function has no loops; use recursion, or a kernel")
            case _:
                raise SuppleValueError(f"this statement ({type(stmt).__name__}) cannot occur in a graph function")

    def _effect(self, value: Any) -> None:
        match value:
            case SetAttributes("function", items):
                self._attrs |= items
            case Outputs():
                raise SuppleValueError("R.output must be the last statement of a dataflow block")
            case Expr():
                self._bind("_", value)
            case _:
                raise SuppleValueError(f"{describe(value)} does nothing as a statement")

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Tuple | ast.List) and isinstance(value, Expr):
            value = self._bindings.atom(value)
        for name, item in self._evaluator.unpack(target, value):
            if not isinstance(name, ast.Name):
                raise SuppleValueError("a graph function assigns only to names; tensors are written by kernels")
            if isinstance(item, Declaration):
                item = self._evaluator.declared(name.id, item)
            elif _holds_graph_value(item) and not isinstance(item, _LITERALS):
                item = self._bind(name.id, as_expr(item), self._announced.pop(name.id, None))
            self._evaluator.names[name.id] = item

    def _checked(self, value: Expr, stated: Type, subject: str) -> Expr:
        require_compatible(value.type, stated, subject)
        return value if is_subtype(value.type, stated) else MatchCast(value, meet(stated, value.type))

    def _bind(self, name: str, value: Expr, stated: Type | Assumed | None = None) -> Var:
        limits.check_items(type_ := value.type)
        if not isinstance(stated, Assumed) and (named := self._with_sizes(name, type_)) is not type_:
            value, type_ = MatchCast(value, named), named
        if isinstance(stated, Assumed):
            value, type_ = assumed(value, stated.type), stated.type
        elif stated is not None:
            value, type_ = self._checked(value, stated, name), meet(stated, type_)
        return self._bindings.emit(value, Var(name, type_))

    def _with_sizes(self, name: str, type_: Type) -> Type:
        """A shape that a type mentions, as in `R.Tensor(shape)`, gets names for its sizes."""
        if not isinstance(type_, ShapeType) or type_.shape is not None or type_.ndim is None:
            return type_
        if name not in self._in_types:
            return type_
        return ShapeType(tuple(Symbol(self._size_names.fresh(f"{name}_size")) for _ in range(type_.ndim)))

    @lazy
    def _in_types(self) -> set[str]:
        return names_in_types(self._definition)

    def _dataflow(self, body: list[ast.stmt]) -> None:
        if self._bindings.dataflow or may_return(body):
            raise SuppleValueError("a dataflow block cannot hold another, or a `return`")
        body, outputs = without_docstring(body), None
        self._bindings.dataflow = True
        with self._evaluator.scope() as names:
            self._statements(body[:-1])
            for last in body[-1:]:
                with self._at(last):
                    if not isinstance(last, ast.Expr):
                        self._statement(last, False)
                    elif not isinstance(outputs := self._evaluator.evaluate(last.value), Outputs):
                        self._effect(outputs)
        self._bindings.dataflow = False
        shown = {value for value in outputs.values if isinstance(value, Var)} if isinstance(outputs, Outputs) else ()
        for name, value in names.items():
            self._evaluator.names[name] = _HIDDEN if isinstance(value, Var) and value not in shown else value

    def _condition(self, node: ast.expr) -> Expr | bool:
        condition = self._evaluator.evaluate(node)
        if is_constant(condition):
            return bool(condition)
        atom = self._bindings.atom(condition)
        require_condition(atom.type)
        return atom

    def _returning_if(self, stmt: ast.If, rest: list[ast.stmt]) -> Expr | None:
        """The statements after the `if` belong to the branch that does not return."""
        branches = [body if always_returns(body) else [*body, *rest] for body in (stmt.body, stmt.orelse)]
        if isinstance(condition := self._condition(stmt.test), bool):
            with self._evaluator.scope():
                return self._statements(branches[not condition])
        if not any(map(always_returns, (stmt.body, stmt.orelse))):
            raise SuppleValueError("if a `return` is inside an `if`, one of the branches must return on every path")
        blocks = []
        for body in branches:
            with self._block():
                result = self._statements(body)
                blocks.append(Block(tuple(self._bindings.items), result or Tuple()))
        return self._bind("result", If(condition, blocks[0], blocks[1], if_type(blocks[0], blocks[1], self._visible)))

    def _assigning_if(self, stmt: ast.If) -> None:
        """Its value is that of the name that both branches assign last, and of the others that are used afterwards."""
        outer = self._evaluator.names
        if isinstance(condition := self._condition(stmt.test), bool):
            with self._evaluator.scope() as chosen:
                self._statements(stmt.body if condition else stmt.orelse)
            outer.update(chosen)
            return
        announced, self._announced = self._announced, {}
        branches: list[tuple[Bindings, dict[str, Any]]] = []
        for body in (stmt.body, stmt.orelse):
            with self._block() as assigned:
                self._statements(body, ends_branch=True)
                branches.append((self._bindings, assigned))
        last = last_assigned([stmt])
        results = []
        for name in {**branches[0][1], **branches[1][1]}:
            values = [assigned.get(name, outer.get(name, _ONE_BRANCH)) for _, assigned in branches]
            if unavailable := [value for value in values if isinstance(value, Unavailable)]:
                outer[name] = unavailable[0]
            elif name == last or (values[0] is not values[1] and self._last_use.get(name, 0) > (stmt.end_lineno or 0)):
                results.append(name)
            elif values[0] is values[1]:
                outer[name] = values[0]
        blocks = []
        for bindings, assigned in branches:
            values = [assigned.get(name, outer.get(name)) for name in results]
            result = bindings.atom(values[0] if len(values) == 1 else values)
            blocks.append(Block(tuple(bindings.items), result))
        value = If(condition, blocks[0], blocks[1], if_type(blocks[0], blocks[1], self._visible))
        self._announced = announced
        if len(results) == 1:
            outer[results[0]] = self._bind(results[0], value, announced.pop(results[0], None))
            return
        both = self._bind("branches" if results else "_", value)
        outer.update({name: self._bind(name, both[at], announced.pop(name, None)) for at, name in enumerate(results)})

    def _closure(self, definition: ast.FunctionDef) -> None:
        names, name = self._evaluator.names, definition.name
        options = options_of(definition, self._evaluator) if definition.decorator_list else Options("function")
        if options.kind != "function":
            raise SuppleTypeError("only a graph function can be nested in another")
        signature = self.signature(definition, options)
        stated = self._announced.pop(name, None)
        names[name] = itself = Var(name, stated.type if isinstance(stated, Assumed) else signature.type)

        def is_recursive(body: Block) -> bool:
            return itself in used_vars(Function((), body, ObjectType()))

        function = self.function(definition, signature, is_recursive)
        keeps_type = isinstance(stated, Assumed) or itself.type == function.type
        names[name] = self._bindings.emit(function, itself if keeps_type else replace(itself, type=function.type))


def _holds_graph_value(value: Any) -> bool:
    return any(map(_holds_graph_value, value)) if isinstance(value, tuple) else isinstance(value, Expr)


def _is_atom(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_atom, value))
    if isinstance(value, Tuple):
        return all(map(_is_atom, value.fields))
    return not isinstance(value, Call | Invoke | GetItem | MatchCast | Declaration | np.ndarray)
