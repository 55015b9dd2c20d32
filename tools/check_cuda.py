"""Runs the GPU tests on an emulated CUDA device, for each architecture, and last with PyTorch's own `cuda` tensors.

    python tools/check_cuda.py [75|80|90|torch ...]

It needs g++, and for the last part a CUDA build of PyTorch in `build/cuda-torch`, which `make check-cuda` installs.
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from tools.cuda_emulator import driver_library
from tools.cuda_emulator.pytorch import environment

ROOT = Path(__file__).resolve().parent.parent
KERNELS = ["schedules", "operators", "models", "generation"]
TESTS = {"75": KERNELS, "80": [*KERNELS, "devices", "emulator", "streams"], "90": KERNELS, "torch": ["beside_pytorch"]}


def main() -> int:
    driver_library()
    failures = 0
    for part in sys.argv[1:] or TESTS:
        variables = environment(ROOT / "build" / "cuda-torch") if part == "torch" else {"EMULATED_ARCHITECTURE": part}
        command = [sys.executable, "-m", "pytest", "-q", "-p", "tools.cuda_emulator.plugin", "-n", "auto"]
        command += ["--maxprocesses=4", "--dist=loadfile", "-k", "not (test_case or test_family)"]
        print(f"\n{part}", flush=True)
        files = (f"tests/targets/gpu/test_{name}.py" for name in TESTS[part])
        failures += subprocess.call([*command, *files], cwd=ROOT, env=os.environ | variables) != 0
    return failures


if __name__ == "__main__":
    sys.exit(main())
