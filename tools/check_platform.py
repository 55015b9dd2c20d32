"""Runs Supple's tests with another platform's own Python, under an emulator on x86-64 Linux.

    python tools/check_platform.py aarch64|windows|native [arguments of pytest]

The Python comes from conda-forge, and the wheels from PyPI. Both stay in `build/`. The tests are those that need no
PyTorch. Then each platform opens the files that the other has saved.

With "native" they run in this Python, and so do the tests of schedules, operators and generation, which need PyTorch.
"""

from __future__ import annotations

import asyncio
import os
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

import rattler

ROOT = Path(__file__).resolve().parent.parent
PYTHON = "3.11"  # the lowest that Supple supports. Later ones ask Windows questions that Debian's wine cannot answer.
# pip reads markers as this machine's, so it misses the first two. A later typer needs a library that wine lacks.
TOOLS = ["colorama", "psutil", "hypothesis", "pytest", "typer<0.19"]
TESTS = [
    "tests/test_platform.py",
    *(f"tests/native/test_{name}.py" for name in ("builder", "library_lookups", "workers")),
    *(f"tests/lowering/test_{name}.py" for name in ("builtins", "kernels")),
    *(f"tests/runtime/test_{name}.py" for name in ("builtins", "program")),
    "tests/kernel/test_loop_kinds.py",
    "tests/released/test_released.py::test_stored_modules_keep_their_meaning",
]
WITH_PYTORCH = ["tests/ops", "tests/targets/cpu/test_schedules.py", "tests/llm/test_engine.py"]


@dataclass(frozen=True)
class Guest:
    subdir: str  # conda's name
    wheels: tuple[str, ...]  # pip's
    packages: str  # where its Python looks for them
    emulator: tuple[str, ...]
    python: str
    variables: dict[str, str]

    @property
    def prefix(self) -> Path:
        return ROOT / "build" / self.subdir


GUESTS = {
    "aarch64": Guest(
        "linux-aarch64",
        tuple(f"manylinux{level}_aarch64" for level in ("2014", "_2_17", "_2_26", "_2_27", "_2_28")),
        f"lib/python{PYTHON}/site-packages",
        ("qemu-aarch64",),
        "bin/python",
        {"QEMU_CPU": "neoverse-n1", "QEMU_LD_PREFIX": "/usr/aarch64-linux-gnu"},
    ),
    "windows": Guest(
        "win-64",
        ("win_amd64",),
        "Lib/site-packages",
        ("wine",),
        "python.exe",
        {"WINEDLLOVERRIDES": "ucrtbase=n", "WINEDEBUG": "-all", "WINEPREFIX": str(ROOT / "build" / "wine")},
    ),
}


async def install_python(guest: Guest) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        [f"python {PYTHON}.*"],
        platforms=[guest.subdir, "noarch"],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, guest.prefix, platform=rattler.Subdir(guest.subdir), show_progress=False)


def install(guest: Guest) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["onnx"], *TOOLS]
    record, packages = guest.prefix / "installed.txt", guest.prefix / guest.packages
    if record.exists() and record.read_text() == str(wanted):
        return
    asyncio.run(install_python(guest))
    options = [
        "--quiet",
        "--upgrade",
        "--no-warn-conflicts",
        "--no-compile",
        "--only-binary=:all:",
        f"--python-version={PYTHON}",
    ]
    options += [f"--target={packages}", *(f"--platform={name}" for name in guest.wheels)]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *wanted], check=True)
    (packages / "supple.pth").write_text(os.path.relpath(ROOT / "src", packages))
    if "WINEPREFIX" in guest.variables:  # made with wine's own C library
        variables = os.environ | guest.variables | {"WINEDLLOVERRIDES": "mscoree,mshtml="}
        subprocess.run(["wine", "wineboot", "--init"], env=variables, stdin=subprocess.DEVNULL, check=True)
        subprocess.run(["wineserver", "--wait"], env=variables, check=True)
    record.write_text(str(wanted))


def run(guest: Guest, *arguments: str) -> None:
    """A Windows Python under wine needs pipes for its standard streams."""
    command = [*guest.emulator, str(guest.prefix / guest.python), *arguments]
    variables = {name: x for name, x in os.environ.items() if not name.startswith("PYTHON")} | guest.variables
    # The kernel starts no AArch64 program by itself, so tests that start a Python are told how.
    variables["SUPPLE_TEST_EMULATOR"] = "" if guest.python.endswith(".exe") else guest.emulator[0]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=variables, **pipes) as process:
        while text := process.stdout.read1():
            sys.stdout.buffer.write(text)
            sys.stdout.flush()
    if process.returncode:
        sys.exit(process.returncode)


def main() -> None:
    if sys.argv[1:2] == ["native"]:
        sys.exit(
            subprocess.call([sys.executable, "-m", "pytest", "-q", *(sys.argv[2:] or TESTS + WITH_PYTORCH)], cwd=ROOT)
        )
    if len(sys.argv) < 2 or sys.argv[1] not in GUESTS:
        sys.exit(__doc__)
    guest = GUESTS[sys.argv[1]]
    install(guest)
    run(guest, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *(sys.argv[2:] or TESTS))
    if not sys.argv[2:]:
        with tempfile.TemporaryDirectory(dir=ROOT / "build") as whole:
            script, folder = "tools/exchange_files.py", os.path.relpath(whole, ROOT)
            subprocess.run([sys.executable, script, "write", folder], cwd=ROOT, check=True)
            run(guest, script, "read", folder)
            subprocess.run([sys.executable, script, "read", folder], cwd=ROOT, check=True)


if __name__ == "__main__":
    main()
