"""The rules that users give to operators of PyTorch and ONNX."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from supple.errors import SuppleTypeError
from supple.ir.expr import Expr, as_expr
from supple.ir.tracing import Tracer
from supple.ir.types import TupleType
from supple.ops.define import fields_of


@dataclass(frozen=True)
class UserRule:
    name: str
    function: Callable[..., Any]

    def results(self, emit: Callable[[Expr], Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Expr]:
        result = Tracer(emit, self.name).run(self.function, args, kwargs)
        if result is None:
            raise SuppleTypeError(f"the rule for {self.name} returns nothing")
        value = as_expr(result)
        return fields_of(value) if isinstance(value.type, TupleType) else [value]


_RULES: dict[str, UserRule] = {}


def _key(name: str) -> str:
    return name.replace("::", ".")


def register_op(operator: Any, rule: Callable[..., Any]) -> None:
    """Makes the importers put `rule(*inputs, **attributes)` in place of an operator, even one that Supple knows.

    `operator` is a `torch.library` operator or its name, "library::name"; or an ONNX operator's, "domain.Name".
    The rule is plain Python over `R` and `supple.te`, as for `supple.trace`.
    """
    overload = getattr(operator, "_opoverload", operator)  # which `torch.library.custom_op` wraps
    name = getattr(overload, "_qualified_op_name", None) or (
        overload.name() if hasattr(overload, "_schema") else overload
    )
    if not isinstance(name, str) or not name:
        raise SuppleTypeError(f"register_op takes a torch.library operator or an operator's name, not {operator!r}")
    if not callable(rule):
        raise SuppleTypeError(f"the rule for {name} must be a function, not {rule!r}")
    short = name.partition("::")[2].partition(".")[0] or name.rpartition(".")[2]
    _RULES[_key(name)] = UserRule(short, rule)


def user_rule(*names: str) -> UserRule | None:
    """The rule for the first of the names that has one."""
    return next((_RULES[key] for key in map(_key, names) if key in _RULES), None) if _RULES else None
