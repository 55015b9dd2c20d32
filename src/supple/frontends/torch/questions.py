"""Hears what a model asks about its dynamic sizes while it is traced.

PyTorch traces as if no dynamic size were 0 or 1. It answers `if n == 1` from that, and records nothing. Here each such
answer is noted, with the model's line. A run at a `Point` gets the answers for other sizes instead.

PyTorch also asks questions of its own, to work out strides. Supple has no strides, so those are answered for the
example and leave no guard, which would refuse calls for no reason.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, TypeAlias
from unittest.mock import patch

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, uninteresting_files

from supple.errors import Location
from supple.frontends.torch.locations import is_machinery, line_of
from supple.frontends.torch.scalars import expression

Condition: TypeAlias = Any
"""A sympy condition. A comparison may be unevaluated, since sympy takes every size for positive."""
Point: TypeAlias = Mapping[Any, Any]
"""A sympy integer for each symbol."""
Answers: TypeAlias = dict[Condition, Location | None]
"""What held in one run, and where the model first asked about it."""

_COMPARISONS = {"__eq__": "==", "__ne__": "!=", "__lt__": "<", "__le__": "<=", "__gt__": ">", "__ge__": ">="}
# The files that only pass a question on.
_RELAYS = re.compile(r"torch/(__init__|fx/experimental/(sym_node|symbolic_shapes|recording))\.py$")
# Those of PyTorch's that speak for the model: its layers, and Dynamo, which traces the branches of `torch.cond`.
_SPEAKS_FOR_MODEL = re.compile(r"torch/(nn/modules/(?!module\.py)|_dynamo/variables/tensor\.py)")
_ORDERS_STRIDES = re.compile("stride(?!d)|contiguous|channels_last|overlapping|^(should_swap|ge|__lt__)$")

# PyTorch looks past these files for the line of a guard, and for whether that is an `assert`.
uninteresting_files().add(__file__)


def orders_strides(function: str) -> bool:
    """Whether PyTorch's function of this name only orders or compares strides."""
    return bool(_ORDERS_STRIDES.search(function))


def compare(left: Any, relation: str, right: Any) -> Condition:
    return sympy.Rel(expression(left), expression(right), relation, evaluate=False)


def holds(condition: Condition, point: Point) -> bool:
    try:
        # A comparison stays unevaluated unless it is built anew, and it may have no symbol left to replace.
        return bool(condition.xreplace(point) if condition.free_symbols else condition.doit())
    except ZeroDivisionError:
        return False


def as_at(condition: Condition, point: Point) -> Condition:
    """The condition or its opposite, whichever holds."""
    if holds(condition, point):
        return condition
    return condition.negated if condition.is_Relational else sympy.Not(condition)


def _asker() -> FrameType:
    frame = sys._getframe(2)
    while frame.f_back and _RELAYS.search(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _is_model(frame: FrameType) -> bool:
    return not is_machinery(frame.f_code) or bool(_SPEAKS_FOR_MODEL.search(frame.f_code.co_filename))


class Questions:
    """Takes over the questions that are put to one shape environment."""

    def __init__(self, environment: ShapeEnv) -> None:
        self.environment = environment
        self._answers: Answers | None = None
        self._point: Point | None = None
        self.is_about_strides = False
        """Set during a call whose questions come from C++, where there is no function's name to go by."""
        self._guard = environment.evaluate_sym_node
        environment.evaluate_sym_node = self._evaluate  # type: ignore[method-assign, assignment]

    @property
    def example(self) -> Point:
        return self.environment.backed_var_to_val

    @contextmanager
    def listening(self, point: Point | None = None) -> Iterator[Answers]:
        """Notes the answers that PyTorch gives without a guard. At a `point`, gives and notes all the answers."""
        answers: Answers = {}
        self._answers, self._point = answers, point
        try:
            with ExitStack() as patches:
                for name, relation in _COMPARISONS.items():
                    patches.enter_context(patch.object(torch.SymInt, name, self._comparison(name, relation)))
                yield answers
        finally:
            self._answers = self._point = None

    def ask(self, condition: Condition) -> bool:
        """Answers for the current run, and notes the answer."""
        assert self._answers is not None
        point = self._point or self.example
        if condition.free_symbols and (answer := as_at(condition, point)) not in self._answers:
            self._answers[answer] = line_of(sys._getframe())
        return holds(condition, point)

    def is_open(self, *sizes: Any) -> bool:
        """Whether these follow from the shapes of the inputs, and are not all constant."""
        symbols = set().union(*(expression(size).free_symbols for size in sizes))
        return bool(symbols) and symbols <= self.example.keys()

    def _comparison(self, name: str, relation: str) -> Callable[[torch.SymInt, Any], Any]:
        """sympy settles `n == 0` and `n > 0` as they are written, before anything can ask."""
        original = getattr(torch.SymInt, name)

        def comparison(left: torch.SymInt, right: Any) -> Any:
            result = original(left, right)
            is_own = left.node.shape_env is self.environment and isinstance(right, int | torch.SymInt)
            if is_own and _is_model(_asker()) and self.is_open(left, right) and expression(left) != expression(right):
                if self._point is not None:
                    return self.ask(compare(left, relation, right))
                if not expression(result).free_symbols:
                    self.ask(compare(left, relation, right))
            return result

        return comparison

    def _evaluate(self, node: SymNode, *options: Any, **named: Any) -> Any:
        expr = node.expr
        if node.hint is None or not self.is_open(expr):
            return self._guard(node, *options, **named)
        asker = _asker()
        if self._answers is None or not _is_model(asker):
            # Sizes of 1 are special to broadcasting and `squeeze` too, but the importer checks those itself.
            is_idle = self.is_about_strides or orders_strides(asker.f_code.co_name) or _excludes_one(expr, node.hint)
            if is_idle and isinstance(node.hint, bool) and is_machinery(asker.f_code):
                return sympy.sympify(node.hint)
            return self._guard(node, *options, **named)
        if self._point is None:
            count = len(self.environment.guards)
            value = self._guard(node, *options, **named)
            if len(self.environment.guards) > count:
                return value
        else:
            value = expr.xreplace(self._point)
        self.ask(expr if node.pytype is bool else compare(expr, "==", value))
        return value


def _excludes_one(condition: Condition, answer: object) -> bool:
    return isinstance(condition, sympy.Ne if answer else sympy.Eq) and condition.rhs == 1


def contiguity(x: torch.Tensor) -> Condition:
    """The condition under which `x` is contiguous."""
    span, terms = sympy.Integer(1), []
    for size, stride in zip(map(expression, x.shape[::-1]), map(expression, x.stride()[::-1]), strict=True):
        terms.append(sympy.Or(sympy.Eq(size, 1), sympy.Eq(stride.expand(), span.expand())))
        span *= size
    return sympy.And(*terms)
