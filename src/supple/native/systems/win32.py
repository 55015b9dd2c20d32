"""The calls of Windows about files that Python does not wrap. Accounts are named by the text of their SIDs."""

from __future__ import annotations

import ctypes
import importlib
import os
from ctypes import byref, c_uint32, c_void_p, c_wchar_p
from functools import cache
from pathlib import Path
from typing import Any

_ctypes: Any = ctypes  # with the names that only Windows has

_GENERIC_READ, _SHARE_ALL, _OPEN_EXISTING = 0x80000000, 7, 3
_TOKEN_QUERY, _TOKEN_USER = 8, 1
_FILE_OBJECT, _OWNER_AND_ACCESS_LIST = 1, 5
_ALLOWS, _INHERIT_ONLY = 0, 8
# Write, append, delete a child, delete, change the list or the owner, and the generic "all" and "write".
_WRITING = 0x2 | 0x4 | 0x40 | 0x10000 | 0x40000 | 0x80000 | 0x10000000 | 0x40000000
_EVERYONE, _OWNER_RIGHTS, _SYSTEM, _ADMINISTRATORS = "S-1-1-0", "S-1-3-4", "S-1-5-18", "S-1-5-32-544"


class _Entry(ctypes.Structure):
    """ACCESS_ALLOWED_ACE, which the account follows."""

    _fields_ = (("kind", ctypes.c_uint8), ("flags", ctypes.c_uint8), ("size", ctypes.c_uint16), ("rights", c_uint32))


@cache
def library(name: str) -> Any:
    return _ctypes.WinDLL(name, use_last_error=True)


def _require(has_succeeded: object) -> None:
    if not has_succeeded:
        raise _ctypes.WinError(_ctypes.get_last_error())


def open_shared(name: str | Path) -> int:
    """A descriptor for reading, which keeps nobody from renaming or deleting the file."""
    create = library("kernel32").CreateFileW
    create.restype = ctypes.c_ssize_t
    handle = create(os.fspath(name), c_uint32(_GENERIC_READ), _SHARE_ALL, None, _OPEN_EXISTING, 0, None)
    _require(handle != -1)
    return int(importlib.import_module("msvcrt").open_osfhandle(handle, os.O_RDONLY))


def _account(sid: int | None) -> str:
    text = c_wchar_p()
    _require(library("advapi32").ConvertSidToStringSidW(c_void_p(sid), byref(text)))
    name = text.value or ""
    library("kernel32").LocalFree(text)
    return name


@cache
def trusted_accounts() -> frozenset[str]:
    token, user = c_void_p(), (c_void_p * 16)()
    _require(library("advapi32").OpenProcessToken(c_void_p(-1), _TOKEN_QUERY, byref(token)))
    try:
        _require(
            library("advapi32").GetTokenInformation(token, _TOKEN_USER, user, ctypes.sizeof(user), byref(c_uint32()))
        )
    finally:
        library("kernel32").CloseHandle(token)
    return frozenset({_account(user[0]), _OWNER_RIGHTS, _SYSTEM, _ADMINISTRATORS})


def writers_of(file: Path | int) -> set[str]:
    """The owner of a path or a descriptor, and the accounts that may change it."""
    api, (owner, entries, whole) = library("advapi32"), (c_void_p() for _ in range(3))
    wanted = _FILE_OBJECT, _OWNER_AND_ACCESS_LIST, byref(owner), None, byref(entries), None, byref(whole)
    if isinstance(file, Path):
        status = api.GetNamedSecurityInfoW(str(file), *wanted)
    else:
        status = api.GetSecurityInfo(c_void_p(importlib.import_module("msvcrt").get_osfhandle(file)), *wanted)
    if status:
        raise _ctypes.WinError(status)
    try:
        if not entries or not owner:  # a file system without permissions
            return {_EVERYONE}
        found, address, number = {_account(owner.value)}, c_void_p(), 0
        while api.GetAce(entries, number, byref(address)):
            entry, number = _Entry.from_address(address.value or 0), number + 1
            if entry.kind == _ALLOWS and entry.rights & _WRITING and not entry.flags & _INHERIT_ONLY:
                found.add(_account(ctypes.addressof(entry) + ctypes.sizeof(entry)))
        return found
    finally:
        library("kernel32").LocalFree(whole)
