"""What a user's element rule holds in place of indices, sizes, scalars and tensors.

The nodes themselves compare and hash by structure, which the compiler relies on, so Python would settle `i == j` or
`i in {0, 2}` once for all elements. On a proxy every comparison builds an expression, and whatever needs a Python
value raises, unless that value is the same for all elements and sizes. Proxies never enter the IR: `wrap` and `unwrap`
stand wherever a user's code and the compiler call each other.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from supple.arith import Dim, Sym
from supple.errors import SuppleTypeError
from supple.kernel import scalar
from supple.kernel.expr import Expr, Index, Operand
from supple.kernel.promotion import promoted
from supple.kernel.tensor import Tensor

_CHOICE = (
    "write T.if_then_else(condition, a, b) for `if`, `&`, `|` and `~` for `and`, `or` and `not`, T.min and T.max for "
    "`min` and `max`, and one comparison at a time for `in` and `a < b < c`"
)


def _compare(op: str, left: Operand, right: Operand) -> Expr:
    return scalar.apply(op, *promoted([left, right]))


def _divide(op: str, left: Operand, right: Operand) -> Dim | Expr:
    if isinstance(left, Dim) and isinstance(right, Dim):
        return left // right if op == "floordiv" else left % right
    dtype = next((x.dtype for x in (left, right) if isinstance(x, Expr)), None)
    return scalar.apply(op, left, scalar.checked_divisor(scalar.as_expr(right, dtype), op))


def _sign(op: str, build: Callable[..., Dim | Expr] = scalar.apply, *, reflected: bool = False) -> Any:
    def method(self: ScalarProxy, *other: Any) -> Any:
        operands = [x.item() if isinstance(x, np.generic) else unwrap(x) for x in (self, *other)]
        if operands[-1] is None:
            return NotImplemented
        return ScalarProxy.of(build(op, *(reversed(operands) if reflected else operands)))

    return method


def _signs(op: str, build: Callable[..., Dim | Expr] = scalar.apply) -> tuple[Any, Any]:
    return _sign(op, build), _sign(op, build, reflected=True)


@dataclass(frozen=True, eq=False, repr=False)
class ScalarProxy:
    """An index, a symbolic size, or a value made of elements."""

    _node: Dim | Expr

    @staticmethod
    def of(node: Dim | Expr) -> ScalarProxy:
        """An index is kept as its symbolic integer, which can be a size, and takes the dtype beside it."""
        return ScalarProxy(node.value if isinstance(node, Index) else node)

    @property
    def dtype(self) -> str:
        return scalar.as_expr(self._node).dtype

    __array_ufunc__ = None  # so that a NumPy number on the left comes here too
    __add__, __radd__ = _signs("add")
    __sub__, __rsub__ = _signs("sub")
    __mul__, __rmul__ = _signs("mul")
    __truediv__, __rtruediv__ = _signs("div")
    __floordiv__, __rfloordiv__ = _signs("floordiv", _divide)
    __mod__, __rmod__ = _signs("floormod", _divide)
    __and__, __rand__ = _signs("and")
    __or__, __ror__ = _signs("or")
    __xor__, __rxor__ = _signs("xor")
    __lshift__, __rlshift__ = _signs("shift_left")
    __rshift__, __rrshift__ = _signs("shift_right")
    __lt__, __gt__ = _signs("lt", _compare)
    __le__, __ge__ = _signs("le", _compare)
    __eq__, __ne__ = _sign("eq", _compare), _sign("ne", _compare)
    __neg__, __invert__, __abs__ = _sign("neg"), _sign("not"), _sign("abs")

    def __bool__(self) -> bool:
        condition = scalar.as_expr(self._node)
        return bool(_known(condition if condition.dtype == "bool" else (self != 0)._node, _CHOICE))

    def __hash__(self) -> int:
        return hash(_known(self._node, _CHOICE))

    def __index__(self) -> int:
        return operator.index(_known(self._node, "index a tensor with it, or use te.sum, te.max or te.min for a loop"))

    def __float__(self) -> float:
        return float(_known(self._node, "use the functions of T, such as T.exp and T.float32"))

    def __repr__(self) -> str:
        return repr(self._node) if isinstance(self._node, Dim) else f"<a scalar of {self.dtype}>"


def _known(node: Dim | Expr, remedy: str) -> Any:
    if (value := scalar.constant_value(scalar.as_expr(node))) is None:
        raise SuppleTypeError(f"Python needs a value that is not known until the kernel runs: {remedy}")
    return value


@dataclass(frozen=True, eq=False, repr=False)
class TensorProxy:
    """A tensor, whose sizes and elements are proxies."""

    _node: Tensor

    @property
    def shape(self) -> tuple[int | ScalarProxy, ...]:
        return tuple(map(wrap, self._node.shape))

    @property
    def size(self) -> int | ScalarProxy:
        return ScalarProxy(size) if isinstance(size := self._node.size, Sym) else size

    @property
    def ndim(self) -> int:
        return self._node.ndim

    @property
    def dtype(self) -> str:
        return self._node.dtype

    def __getitem__(self, index: Any) -> ScalarProxy:
        return ScalarProxy(self._node[unwrap(index)])

    def _refuse(self, *other: object) -> NoReturn:
        raise SuppleTypeError("a whole tensor has no value in an element rule: index it, or call an operator of R")

    def __eq__(self, other: object) -> bool:
        return other is not None and self._refuse()

    __bool__ = __iter__ = __contains__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<a tensor of {self.dtype}{list(self.shape)}>"


def wrap(value: Any) -> Any:
    """`value` with a proxy for each node, in tuples and lists too."""
    if type(value) in (tuple, list):
        return type(value)(map(wrap, value))
    if isinstance(value, Tensor):
        return TensorProxy(value)
    return ScalarProxy.of(value) if isinstance(value, Expr | Sym) else value


def unwrap(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(unwrap, value))
    return value._node if isinstance(value, ScalarProxy | TensorProxy) else value


def call_on_nodes(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function of the compiler on the nodes behind a user's arguments."""
    return function(*unwrap(args), **{name: unwrap(value) for name, value in kwargs.items()})
