"""Element types. A dtype is its name, spelled as in NumPy."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from supple.errors import SuppleTypeError

if TYPE_CHECKING:
    import numpy as np

BITS = {
    "bool": 8,
    **{f"{sign}int{bits}": bits for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "float16": 16,
    "bfloat16": 16,
    "float32": 32,
    "float64": 64,
}


def canonical(dtype: object) -> str:
    """The name of a dtype given as a name, or as a NumPy or torch dtype."""
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    if name not in BITS:
        raise SuppleTypeError(f"unknown dtype {name!r}; the dtypes are {', '.join(BITS)}")
    return name


def itemsize(dtype: str) -> int:
    return BITS[dtype] // 8


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_half(dtype: str) -> bool:
    return dtype in ("float16", "bfloat16")


def is_integer(dtype: str) -> bool:
    return "int" in dtype


def is_signed(dtype: str) -> bool:
    return dtype.startswith("int")


def widened(dtype: str) -> str:
    """The dtype in which arithmetic on `dtype` is done."""
    return "float32" if is_half(dtype) else dtype


def limits(dtype: str) -> tuple[int | float, int | float]:
    """The lowest and the highest value: the infinities, for floats."""
    if is_float(dtype):
        return float("-inf"), float("inf")
    if dtype == "bool":
        return False, True
    span = 1 << BITS[dtype]
    return (-span // 2, span // 2 - 1) if is_signed(dtype) else (0, span - 1)


def as_stored(dtype: str) -> np.dtype[Any]:
    """For arrays that NumPy only holds. A record stands for bfloat16, since importing that type can take a second."""
    import numpy as np

    return np.dtype([(dtype, np.uint16)] if dtype == "bfloat16" else dtype)


def name_of(dtype: np.dtype[Any]) -> str:
    """The inverse of `as_stored` and of `to_numpy`."""
    return "bfloat16" if dtype == as_stored("bfloat16") else dtype.name


def to_numpy(dtype: str) -> np.dtype[Any]:
    import numpy as np

    if dtype == "bfloat16":
        import_module("ml_dtypes")  # teaches NumPy the name
    return np.dtype(dtype)


_HIGHEST = {
    "float16": "0x1.ffcp15",
    "bfloat16": "0x1.fep127",
    "float32": "0x1.fffffep127",
    "float64": "0x1.fffffffffffffp1023",
}


def finite_limits(dtype: str) -> tuple[int | float, int | float]:
    if not is_float(dtype):
        return limits(dtype)
    highest = float.fromhex(_HIGHEST[dtype])
    return -highest, highest
