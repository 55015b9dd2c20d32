"""Modules as JSON, in a format that every later release reads.

The writer and the reader spell each key out, so no Python name or field order is part of the format. To change it,
raise `VERSION`, add the step that rewrites a document of the version before to `UPGRADES`, and store a sample of the
new version beside the old ones in the tests. That includes renaming an operator or one of its parameters. A new
operator, or a new parameter with a default, needs no new version. `tests/released/stored.txt` lists the names in use.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from supple.errors import SuppleTypeError, SuppleValueError
from supple.ir import limits
from supple.ir.json.reader import read_module
from supple.ir.json.writer import write_module
from supple.ir.module import Module
from supple.ir.verify import verify

FORMAT = "supple.module"
VERSION = 1
UPGRADES: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {}  # from each older version to the next

_LEVELS = 5 * limits.NESTING  # a nested block takes four
# Each pattern matches strings as well, so that nothing inside one is touched. An unclosed match runs to the end.
_STRING = r'("(?:[^"\\]++|\\.)*+"?)'
_COMMENT = re.compile(_STRING + r"|(?://|#)[^\r\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*+[\]}])", re.DOTALL)


def save_json(module: Module) -> str:
    """The module as text, with its constants."""
    if not isinstance(module, Module):
        raise SuppleTypeError(f"save_json takes a supple.Module, not a {type(module).__name__}")
    return save_detached(module, None)


def save_detached(module: Module, arrays: list[Any] | None) -> str:
    """For saved files: the text refers to the constants' elements, which are appended to `arrays`."""
    return json.dumps({"format": FORMAT, "version": VERSION, **write_module(module, arrays)}, separators=(",", ":"))


def load_json(text: str | bytes) -> Module:
    """The module that `save_json` gave as `text`, in this release or an earlier one. It is verified."""
    return load_detached(text, ())


def load_detached(text: str | bytes, arrays: Sequence[Any]) -> Module:
    document = _document(limits.decoded(text, limits.JSON_LENGTH, "the JSON"))
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise SuppleValueError(f'this JSON is not a saved module: it lacks "format": "{FORMAT}"')
    version = document.get("version")
    if type(version) is not int or not (version == VERSION or version in UPGRADES):
        known = ", ".join(map(str, [*sorted(UPGRADES), VERSION]))
        remedy = "; a newer release of Supple wrote it" * (type(version) is int and version > VERSION)
        raise SuppleValueError(f"unknown format version {version!r:.40}: this release reads {known}{remedy}")
    with limits.user_errors("the saved module"):
        for step in range(version, VERSION):
            document = UPGRADES[step](document)
        module = read_module(document, arrays)
        verify(module)
    return module


def _document(text: str) -> Any:
    try:
        try:
            document = json.loads(text)
        except json.JSONDecodeError:  # people leave comments and last commas in a file that they edit
            text = _COMMENT.sub(lambda found: found[1] or " " + "\n" * found[0].count("\n"), text)
            document = json.loads(_LAST_COMMA.sub(lambda found: found[1] or " ", text))
    except RecursionError:
        raise SuppleValueError(f"the JSON is nested past the limit of {_LEVELS} levels") from None
    except ValueError as error:
        raise SuppleValueError(f"the JSON is malformed or cut short: {error}") from None
    level = [document]
    for _ in range(_LEVELS):
        children = (
            node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list)
        )
        if not (level := [child for group in children for child in group]):
            return document
    raise SuppleValueError(f"the JSON is nested past the limit of {_LEVELS} levels")
