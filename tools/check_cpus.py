"""Runs exported C objects on emulated CPUs: each must give the right answer, or name the feature that the CPU lacks.

    python tools/check_cpus.py

It needs an x86-64 machine with `cc`, `qemu-user` and `aarch64-linux-gnu-gcc`.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

import supple

MODEL = '@R.function\ndef main(x: R.Tensor((1, 64), "float32")):\n    return R.matmul(x, R.permute_dims(x))'
PROGRAM = """
#include <stdio.h>
#include "model.h"
int main(void) {
    static float x[64] = {3, 4};
    int64_t shape[] = {1, 64}, strides[] = {64, 1};
    DLTensor input = {x, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, strides, 0};
    DLManagedTensor *output;
    model_set_threads(2);
    model_session *session = model_create();
    if (model_run(session, &input, 1, &output, 1)) printf("%s", model_last_error(session));
    else printf("%g,", *(float *)output->dl_tensor.data);
    model_destroy(session);
}
"""
RIGHT = "25"
COMPILERS = {"x86_64": "cc", "aarch64": "aarch64-linux-gnu-gcc"}
CASES = {
    ("x86_64", "x86-64"): {"qemu64": RIGHT},
    ("x86_64", "x86-64-v3"): {
        "qemu64": "this CPU lacks ssse3",
        "Nehalem": "this CPU lacks avx",
        "IvyBridge": "this CPU lacks fma",
        "Haswell,-xsave": "the operating system has not enabled avx",
        "Haswell,level=6": "this CPU lacks avx2",
        "Haswell": RIGHT,
    },
    ("x86_64", "znver5"): {"qemu64": "this CPU lacks ssse3", "EPYC": "this CPU lacks avx512f"},
    ("aarch64", "generic"): {"cortex-a53": RIGHT},
    ("aarch64", "neoverse-n1"): {"cortex-a72": "this CPU lacks lse", "neoverse-n1": RIGHT},
    ("aarch64", "neoverse-v2"): {"neoverse-n1": "this CPU lacks complxnum", "max,sve=off": "this CPU lacks sve"},
}


def main() -> int:
    executable, failures = supple.compile(supple.script.parse(MODEL)), 0
    for (architecture, target), machines in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "main.c").write_text(PROGRAM)
            text = f"llvm -mtriple={architecture}-linux-gnu -mcpu={target}"
            supple.export_c(executable, Path(folder, "model.o"), target=text)
            link = [COMPILERS[architecture], "-static", "main.c", "model.o", "-pthread", "-lm", "-o", "main"]
            subprocess.run(link, cwd=folder, check=True)
            for machine, expected in machines.items():
                command = [f"qemu-{architecture}", "-cpu", machine, "main"]
                done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
                outcome = f"exit status {done.returncode}" if done.returncode else done.stdout.partition(",")[0]
                failures += outcome != expected
                print(f"{target:12} on {machine:16} {outcome:42} {'ok' if outcome == expected else 'WRONG'}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
