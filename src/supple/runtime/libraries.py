"""The C libraries that programs may call. Only `register_library` opens one: a program names symbols, never files."""

from __future__ import annotations

import ctypes

from supple.errors import SuppleValueError
from supple.native.files import PathLike, as_path

_opened: list[ctypes.CDLL] = []


def register_library(path: PathLike) -> None:
    """Lets `R.call_native` call the functions of a shared library. Of two with one symbol, the later is used."""
    file = as_path(path).resolve()  # the loader would search its own folders for a bare name
    try:
        _opened.append(ctypes.CDLL(str(file)))
    except OSError as error:
        raise SuppleValueError(f"cannot load the library {path}: {error}") from None


def address_of(symbol: str) -> int:
    for library in reversed(_opened):
        try:
            return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0
        except AttributeError:
            continue
    searched = f"it is not in {', '.join(x._name for x in _opened)}" if _opened else "no library is registered"
    raise SuppleValueError(
        f"the program calls the C function {symbol}, but {searched}: give its library to supple.register_library first"
    )
