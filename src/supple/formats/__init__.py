"""The storage formats that `quantize=` can name."""

from __future__ import annotations

from supple.errors import SuppleValueError
from supple.formats.base import Format
from supple.formats.halves import Halves
from supple.formats.int4 import Int4
from supple.formats.int8 import Int8
from supple.formats.w4a8 import W4A8
from supple.formats.w8a8 import W8A8

_FORMATS: dict[str, Format] = {x.name: x for x in (Int8(), Int4(), W8A8(), W4A8(), Halves("bfloat16", "bfloat16"))}


def register_format(format: Format) -> None:
    """A module holds the definition of each format that it uses, so neither the cache nor a saved file needs this."""
    _FORMATS[format.name] = format


def format_named(name: object) -> Format | None:
    """What the `quantize` option asks for."""
    if name is not None and (not isinstance(name, str) or name not in _FORMATS):
        known = ", ".join(f'"{name}"' for name in _FORMATS)
        raise SuppleValueError(f"quantize must be {known} or None, not {name!r}")
    return None if name is None else _FORMATS[name]
