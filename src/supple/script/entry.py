"""The ways into the parser: the three decorators, for definitions in a Python file, and `parse`, for text."""

from __future__ import annotations

import ast
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import supple.ops  # noqa: F401 (it fills the table of operators)
from supple.errors import SuppleTypeError, SuppleValueError
from supple.ir import limits
from supple.ir.expr import Function
from supple.ir.module import Module
from supple.kernel.stmt import Kernel
from supple.script.evaluate import Evaluator
from supple.script.forms import Context, Form, Namespace
from supple.script.graph_forms import I_MEMBERS, R_MEMBERS
from supple.script.kernel_forms import T_MEMBERS
from supple.script.options import Kind, Options, options_of
from supple.script.parse_module import parse_function, parse_module
from supple.script.source import enclosing_scope, find_definition, last_name, read_text, without_docstring
from supple.script.tvm_text import split_printed


@dataclass(frozen=True, eq=False, repr=False)
class _Decorator(Form):
    """In a syntax tree it gives its options. Called by Python, it parses what it decorates."""

    def __call__(self, target: Any = None, /, **stated: Any) -> Any:
        options = self.apply(Context(), (), stated)
        if target is None:
            return lambda target: _decorate(target, options, sys._getframe(1))
        return _decorate(target, options, sys._getframe(1))


def _decorate(target: Any, options: Options, caller: FrameType) -> Any:
    found = find_definition(target, caller)
    if isinstance(found.node, ast.ClassDef) != (options.kind == "module"):
        error = SuppleTypeError("@I.ir_module decorates a class; @R.function and @T.prim_func decorate functions")
        raise error.at(found.source.location(found.node.lineno))
    if isinstance(found.node, ast.ClassDef):
        return parse_module(found.source, found.node, enclosing_scope(found, target, caller))
    if found.parents and "ir_module" in map(last_name, found.parents[-1].decorator_list):
        return target  # it is read with the rest of its module
    return parse_function(found.source, found.node, options, enclosing_scope(found, target, caller))


def _decorator(name: str, kind: Kind) -> Form:
    return _Decorator(name, partial(Options.stated, kind), is_type=True)


ir_module = _decorator("I.ir_module", "module")
I: Any = Namespace("I", {**I_MEMBERS, "ir_module": ir_module})  # noqa: E741 (Relax's name)
R: Any = Namespace("R", {**R_MEMBERS, "function": _decorator("R.function", "function")})
T: Any = Namespace("T", {**T_MEMBERS, "prim_func": _decorator("T.prim_func", "kernel")})

_IMPORTS = {"I": I, "R": R, "T": T, "ir": I, "relax": R, "tir": T, "tirx": T, "ir_module": ir_module}


def parse(text: str | bytes, constants: Mapping[str, Any] | None = None, *, file: str = "<script>") -> Any:
    """The module, function or kernel that `text` defines last. The text is read, and never run.

    `constants` gives values for the names that the text does not define, such as the large arrays of `module.script()`.
    The result of that call carries them by itself. `file` is what errors call the text.
    """
    if constants is not None and not isinstance(constants, Mapping):
        raise SuppleTypeError(f"constants must be a dict by name, not a {type(constants).__name__}")
    program, printed = split_printed(limits.decoded(text, limits.JSON_LENGTH, "a script"))
    source, statements = read_text(program, file)
    scope = {"I": I, "R": R, "T": T, **printed, **getattr(text, "constants", {}), **(constants or {})}
    result: Module | Function | Kernel | None = None
    for stmt in without_docstring(statements):
        evaluator = Evaluator(source, "", scope, (), None)
        with source.at(stmt):
            match stmt:
                case ast.ClassDef(name):
                    options_of(stmt, evaluator)
                    result = scope[name] = parse_module(source, stmt, scope)
                case ast.FunctionDef(name):
                    result = scope[name] = parse_function(source, stmt, options_of(stmt, evaluator), scope)
                case ast.Assign([target], value):
                    for name_node, item in evaluator.unpack(target, evaluator.evaluate(value)):
                        if not isinstance(name_node, ast.Name):
                            raise SuppleValueError("outside its functions, a script assigns only to names")
                        scope[name_node.id] = item
                case ast.ImportFrom("supple.script" | "tvm.script", names):
                    scope |= {x.asname or x.name: _IMPORTS[x.name] for x in names if x.name in _IMPORTS}
                case ast.ImportFrom("__future__" | "typing" | "tvm.tirx.layout") | ast.Import([ast.alias("tvm")]):
                    pass
                case _:
                    raise SuppleValueError(
                        "a script is never run: it holds definitions, constants, and imports from supple.script"
                    )
    if result is None:
        raise SuppleValueError("the script defines no module, function or kernel").at(source.location(1))
    return result
