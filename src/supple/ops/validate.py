"""Checks of operands and attributes. They run with the type rule, so a mistake shows where the call is written."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from supple import arith, dtypes
from supple.arith import Dim, Sym
from supple.errors import SuppleTypeError, SuppleValueError
from supple.ir.types import show_shape
from supple.kernel.tensor import Requirement, Tensor, require

Axes: TypeAlias = int | Sequence[int]
Sizes: TypeAlias = Dim | Sequence[Dim]


@dataclass(frozen=True)
class Kind:
    """A family of dtypes that an operator takes."""

    name: str
    holds: Callable[[str], bool]

    def check(self, dtype: str, subject: str = "operands") -> str:
        if not self.holds(dtype):
            raise SuppleTypeError(f"takes {self.name} {subject}, not {dtype}")
        return dtype


ANY = Kind("any", lambda dtype: True)
BOOL = Kind("bool", lambda dtype: dtype == "bool")
NUMERIC = Kind("numeric", lambda dtype: dtype != "bool")
FLOAT = Kind("floating-point", dtypes.is_float)
INTEGER = Kind("integer", dtypes.is_integer)
BITS = Kind("integer or bool", lambda dtype: not dtypes.is_float(dtype))


def same_dtype(tensors: Iterable[Tensor | None], kind: Kind = ANY) -> str:
    """The one dtype of the operands that were given."""
    found = list(dict.fromkeys(x.dtype for x in tensors if x is not None))
    if not found:
        raise SuppleValueError("takes at least one tensor")
    if len(found) > 1:
        raise SuppleTypeError(f"dtypes differ: {' and '.join(found)}")
    return kind.check(found[0])


def number(value: object, name: str) -> float:
    if not isinstance(value, int | float):
        raise SuppleTypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def fits(value: object, dtype: str) -> None:
    """Refuses a number that would lose its fraction, or its magnitude as a bool, by taking `dtype`."""
    if not isinstance(value, int | float | Sym):
        raise SuppleTypeError(f"expected a number, not {value!r}")
    has_fraction = isinstance(value, float) and not value.is_integer()
    if (dtypes.is_integer(dtype) and has_fraction) or (dtype == "bool" and value not in (0, 1)):
        raise SuppleTypeError(f"{value} is not a value of {dtype}; cast the tensor with astype")


def integer(value: object, name: str, least: int | None = None) -> int:
    if not isinstance(value, int):
        raise SuppleTypeError(f"{name} must be a constant integer, not {value!r}")
    if least is not None and value < least:
        raise SuppleValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def dim(value: object, name: str) -> Dim:
    if not isinstance(value, int | Sym):
        raise SuppleTypeError(f"{name} must be an integer, not {value!r}")
    return int(value) if isinstance(value, int) else value


def dims(values: Sizes, name: str) -> tuple[Dim, ...]:
    return tuple(dim(value, name) for value in (values if isinstance(values, tuple | list) else (values,)))


def per_axis(values: Sizes, count: int, name: str) -> tuple[Dim, ...]:
    """One integer, perhaps symbolic, for each of `count` axes. A lone one stands for all."""
    listed = dims(values, name)
    if len(listed) not in (1, count):
        raise SuppleValueError(f"{name} needs {count} values, got {list(listed)}")
    return (listed * count)[:count]


def integers(values: Axes, count: int, name: str, least: int | None = None) -> tuple[int, ...]:
    return tuple(integer(value, name, least) for value in per_axis(values, count, name))


def shape(sizes: Sizes) -> tuple[tuple[Dim, ...], list[Requirement]]:
    """A shape that a user states, and the checks that none of its sizes is negative."""
    listed = dims(sizes, "a size")
    doubtful = [size for size in listed if not arith.prove_le(0, size)]
    return listed, [c for size in doubtful for c in require(0, "<=", size, f"a size is negative: {show_shape(listed)}")]


def same_shape(actual: Sequence[Dim], wanted: Sequence[Dim], name: str) -> list[Requirement]:
    if tuple(actual) == tuple(wanted):
        return []
    message = f"{name} must have the shape {show_shape(wanted)}, not {show_shape(actual)}"
    if len(actual) != len(wanted):
        raise SuppleValueError(message)
    return [check for left, right in zip(actual, wanted, strict=True) for check in require(left, "==", right, message)]


def rank(x: Tensor, name: str, ndim: int, or_more: bool = False) -> None:
    if x.ndim < ndim or (x.ndim > ndim and not or_more):
        wanted = f"{'at least ' if or_more else ''}{ndim} {'axis' if ndim == 1 else 'axes'}"
        raise SuppleValueError(f"{name} must have {wanted}, but its shape is {show_shape(x.shape)}")


def axis(value: object, ndim: int) -> int:
    """An axis counted from the front."""
    position = integer(value, "an axis")
    if not -ndim <= position < ndim:
        raise SuppleValueError(f"axis {position} is out of range for rank {ndim}")
    return position % ndim


def axes(values: Axes | None, ndim: int) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given. None means all."""
    if values is None:
        return tuple(range(ndim))
    listed = values if isinstance(values, tuple | list) else (values,)
    found = tuple(axis(value, ndim) for value in listed)
    if len(set(found)) < len(found):
        raise SuppleValueError(f"an axis is repeated: {list(listed)}")
    return found


def choice(value: object, options: Collection[str | None], name: str) -> None:
    if not isinstance(value, str | None) or value not in options:
        raise SuppleValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")


def require_count(values: Sequence[object], count: int, name: str) -> None:
    if len(values) != count:
        raise SuppleValueError(f"{name} needs {count} values, got {len(values)}")
