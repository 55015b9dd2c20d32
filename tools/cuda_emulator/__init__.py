"""A CUDA device on the CPU, for tests. It runs NVRTC's real PTX under the real `cuda-bindings`. See docs/gpu.md.

`install()` must come before anything looks for the driver. `pytest -p tools.cuda_emulator.plugin` calls it.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import subprocess
import tempfile
import traceback
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from tools.cuda_emulator.ptx import Kernel, read_kernel

FOLDER = Path(__file__).parent
_Loader = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)

kernels: list[tuple[str, Kernel]] = []
"""Those that have been loaded, by name. Each counts its traffic."""


class Settings(ctypes.Structure):
    """Only `most_blocks` of each launch run, and new memory holds the byte `fill`."""

    _fields_ = (
        ("load_kernel", _Loader),
        *((name, ctypes.c_uint64) for name in ("architecture", "capacity", "most_blocks", "fill")),
    )


def build(name: str, sources: Sequence[str], *options: str) -> Path:
    """A shared library of files of this folder, which is kept in `build/`."""
    texts = (path.read_bytes() for path in sorted(FOLDER.iterdir()) if path.suffix in (".cpp", ".h"))
    library = FOLDER.parent.parent / "build" / "cuda-emulator" / hashlib.sha256(b"".join(texts)).hexdigest()[:16] / name
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        flags = [
            "-std=c++20",
            "-O2",
            "-ffp-contract=off",
            "-Wall",
            "-shared",
            "-fPIC",
            f"-Wl,-Bsymbolic,-soname,{name}",
        ]
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            subprocess.run(["g++", *flags, *sources, *options, "-o", Path(folder, name)], cwd=FOLDER, check=True)
            Path(folder, name).replace(library)
    return library


def driver_library() -> Path:
    return build("libcuda.so.1", ["driver.cpp", "blocks.cpp", "scalars.cpp"])


@cache
def install() -> Settings:
    """The device is an `sm_80` with 1 GiB, unless EMULATED_ARCHITECTURE has another number."""
    library = ctypes.CDLL(str(driver_library()))
    library.emulator_settings.restype = library.emulator_scalar.restype = ctypes.c_void_p

    def load_kernel(text: bytes, name: bytes) -> int | None:
        try:
            kernels.append((name.decode(), read_kernel(text.decode(), name.decode(), library.emulator_scalar)))
        except Exception:  # the driver reports that the PTX is invalid
            traceback.print_exc()
            return None
        return ctypes.addressof(kernels[-1][1])

    settings = Settings.from_address(library.emulator_settings())
    settings.load_kernel, settings.architecture = _Loader(load_kernel), int(os.environ.get("EMULATED_ARCHITECTURE", 80))
    settings.capacity, settings.most_blocks, settings.fill = 1 << 30, 2**31, 0xFF

    from cuda.bindings import nvrtc

    # A driver takes PTX too. Such programs are kept out of the user's cache, and that cache's machine code out of here.
    nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN = nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX
    os.environ["SUPPLE_NO_CACHE"] = "1"
    return settings
