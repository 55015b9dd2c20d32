"""`supple doctor`. It finds the extras without importing them, but opens each device."""

from __future__ import annotations

import contextlib
import itertools
import os
import platform
from importlib import metadata
from typing import Any

import typer

import supple
from supple.cli.output import AsJSON, show_json, show_table, size_text
from supple.errors import SuppleError

_EXTRAS = {
    "torch": "torch",
    "onnx": "onnx",
    "llm": "transformers",
    "serve": "uvicorn",
    "cuda": "cuda-bindings",
    "opencl": "pyopencl",
}
_NOTABLE = ("avx", "fma", "f16c", "amx", "sse4", "neon", "sve", "dotprod", "fullfp16", "bf16", "i8mm")
_PROBE = """
@R.function
def main(x: R.Tensor((3,), "int32")):
    return x + x
"""


def doctor(as_json: AsJSON = False) -> None:
    """Show the CPU, threads, devices, extras and cache, and try the compiler.

    \b
    Examples:
      supple doctor
      supple doctor --json
    """
    import llvmlite.binding

    from supple.native import jit
    from supple.runtime.cpus import default_thread_count

    triple, name, features = jit.host()
    data: dict[str, Any] = {
        "supple": supple.__version__,
        "python": platform.python_version(),
        "llvm": ".".join(map(str, llvmlite.binding.llvm_version_info)),
        "cpu": {"triple": triple, "name": name, "features": sorted(x[1:] for x in features.split(",") if x[:1] == "+")},
        "threads": default_thread_count(),
        "devices": _devices(),
        "extras": {extra: _version(package) for extra, package in _EXTRAS.items()},
        "cache": _cache(),
        "problem": _problem(),
    }
    if as_json:
        show_json(data)
    else:
        show_table(_rows(data), "<<")
    if data["problem"]:
        raise typer.Exit(1)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _devices() -> dict[str, dict[str, Any]]:
    from supple.runtime.devices import KINDS, open_device

    found: dict[str, dict[str, Any]] = {}
    for device_type, kind in KINDS.items():
        names = []
        try:
            for number in itertools.count():
                names.append(open_device(device_type, number).driver.name)
        except SuppleError as error:
            found[kind] = {"names": names, "reason": None if names else str(error)}
    return found


def _cache() -> dict[str, Any]:
    from supple.native.cache_folder import cache_directory, private_folder

    folder, size = cache_directory(), 0
    if folder is None:
        return {"path": None, "bytes": 0, "writable": False}
    for path in folder.glob("*/*"):
        with contextlib.suppress(OSError):  # another process has removed it
            size += path.stat().st_size
    programs = private_folder("programs")
    return {"path": str(folder), "bytes": size, "writable": programs is not None and os.access(programs, os.W_OK)}


def _problem() -> str | None:
    import numpy as np

    try:
        result = supple.compile(supple.script.parse(_PROBE))(np.arange(3, dtype=np.int32)).tolist()
    except SuppleError as error:
        return str(error)
    return None if result == [0, 2, 4] else f"doubling [0, 1, 2] gives {result}"


def _rows(data: dict[str, Any]) -> list[tuple[str, str]]:
    cpu, cache = data["cpu"], data["cache"]
    state = size_text(cache["bytes"]) + ("" if cache["writable"] else ", not usable")
    return [
        ("supple", f"{data['supple']} on Python {data['python']} and LLVM {data['llvm']}"),
        ("cpu", f"{cpu['name']} ({cpu['triple']})"),
        ("features", " ".join(feature for feature in cpu["features"] if feature.startswith(_NOTABLE))),
        ("threads", str(data["threads"])),
        *((kind, ", ".join(x["names"]) or f"none: {x['reason']}") for kind, x in data["devices"].items()),
        *(
            (f"extra {extra}", f"{_EXTRAS[extra]} {version}" if version else f'missing: pip install "supple[{extra}]"')
            for extra, version in data["extras"].items()
        ),
        ("cache", f"{cache['path']} ({state})" if cache["path"] else "off"),
        ("compiler", f"fails: {data['problem']}" if data["problem"] else "works"),
    ]
