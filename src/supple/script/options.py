"""The head of a definition: what its decorator says, and its parameters."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Any, Literal

from supple.errors import SuppleTypeError, SuppleValueError
from supple.script.evaluate import Evaluator
from supple.script.forms import Form, describe

Kind = Literal["module", "function", "kernel"]


@dataclass(frozen=True)
class Options:
    """`name` is for a function whose name in the module is no identifier."""

    kind: Kind
    pure: bool = True
    private: bool = False
    name: str | None = None

    @staticmethod
    def stated(
        kind: Kind,
        /,
        *,
        pure: Any = True,
        private: Any = False,
        name: Any = None,
        check_well_formed: Any = True,
        s_tir: Any = True,
    ) -> Options:
        """A program is checked whatever `check_well_formed` says, since every pass relies on that.

        `s_tir` chooses between TVM's two dialects of kernels, which are one here.
        """
        if not isinstance(pure, bool) or not isinstance(private, bool):
            raise SuppleTypeError("`pure` and `private` are True or False")
        if name is not None and not isinstance(name, str):
            raise SuppleTypeError(f"a name is a string, not {describe(name)}")
        return Options(kind, pure, private, name)


def options_of(definition: ast.FunctionDef | ast.ClassDef, evaluator: Evaluator) -> Options:
    wanted = "@I.ir_module" if isinstance(definition, ast.ClassDef) else "@R.function or @T.prim_func"
    with evaluator.source.at(definition, definition.name):
        if len(definition.decorator_list) == 1:
            options = evaluator.evaluate(definition.decorator_list[0])
            options = evaluator.context.instance(options) if isinstance(options, Form) else options
            if isinstance(options, Options) and (options.kind == "module") == isinstance(definition, ast.ClassDef):
                return options
        raise SuppleValueError(f"{definition.name} needs the one decorator {wanted}")


def plain_parameters(definition: ast.FunctionDef, evaluator: Evaluator) -> list[tuple[str, ast.expr]]:
    """The name and the annotation of each."""
    args = definition.args
    with evaluator.source.at(definition, evaluator.name):
        if args.posonlyargs or args.vararg or args.kwonlyargs or args.kwarg or args.defaults:
            raise SuppleValueError("parameters are plain names with types: no defaults, `*` or `/`")
        params = {}
        for param in args.args:
            if param.annotation is None:
                raise SuppleTypeError(f"the parameter {param.arg} needs a type")
            if param.arg in params:
                raise SuppleValueError(f"two parameters are called {param.arg}")
            params[param.arg] = param.annotation
        return list(params.items())
