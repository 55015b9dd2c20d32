"""Installs conda-forge's PoCL, an OpenCL for CPUs, into this virtual environment. It needs neither root nor conda.

    python tools/install_pocl.py

The PoCL on PyPI is too old to compile for recent CPUs. This one is built for levels of the instruction set, and picks
one by the CPU's features. It is made known to PyOpenCL's own loader, which reads the `.icd` files in `pyopencl/.libs`.
"""

from __future__ import annotations

import asyncio
import shutil
import sys
from importlib import metadata
from pathlib import Path

import rattler

PACKAGES = ["pocl-cpu 7.1.*", f"ld_impl_{rattler.Subdir.current()}"]  # PoCL runs a linker on each kernel


async def install(prefix: Path) -> None:
    records = await rattler.solve(["conda-forge"], PACKAGES, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    prefix = Path(sys.prefix, "pocl")
    asyncio.run(install(prefix))
    drivers = Path(str(metadata.distribution("pyopencl").locate_file("pyopencl/.libs")))
    drivers.mkdir(exist_ok=True)
    shutil.copyfile(prefix / "etc/OpenCL/vendors/pocl.icd", drivers / "pocl.icd")
