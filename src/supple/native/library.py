"""Builds the native run time for this interpreter, and keeps its object code on disk.

An entry is named after a hash of its IR and starts with a hash of its code. So a stale or damaged entry is never
loaded, and a cache that cannot be read or written costs only the time to compile.
"""

from __future__ import annotations

import contextlib
import hashlib

import llvmlite

from supple.native import context, dlpack, entry, jit
from supple.native.builder import Module
from supple.native.cache_folder import private_folder, reading, writing

_DIGEST_BYTES = hashlib.sha256().digest_size


def runtime_module(triple: str | None = None) -> Module:
    module = Module(triple)
    for root in (context.initialize, entry.enter, entry.enter_adapted, entry.launch_from_python, dlpack.make_capsule):
        root.address(module)
    return module


def runtime_object() -> bytes:
    """The run time's code, for the baseline CPU, so that machines can share a cache."""
    text = str(runtime_module())
    if (folder := private_folder("runtime")) is None:
        return jit.compile_object(text)
    key = hashlib.sha256(f"{llvmlite.__version__} {jit.host()[0]} {text}".encode()).hexdigest()
    path = folder / f"{key[:32]}.o"
    with contextlib.suppress(OSError), reading(path) as entry_file:
        stored = entry_file.read()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    code = jit.compile_object(text)
    with contextlib.suppress(OSError), writing(path) as file:
        file.write(hashlib.sha256(code).digest() + code)
    return code
