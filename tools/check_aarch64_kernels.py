"""Compiles models for AArch64, runs them under qemu, and compares the results with PyTorch's.

    python tools/check_aarch64_kernels.py

It needs `qemu-aarch64` and `aarch64-linux-gnu-gcc` (Debian: qemu-user, gcc-aarch64-linux-gnu, libc6-dev-arm64-cross).
The C compiler only builds the small host in the file beside this one, and links it with Supple's objects.
"""

from __future__ import annotations

import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import supple
from supple import dtypes
from supple.build import Build
from supple.lowering.functions import Lowered, lower_module
from supple.native import abi
from supple.runtime.emit import compile_program, function_symbol
from supple.targets.cpu.codegen import compile_kernels
from supple.targets.cpu.machine import CPU

TARGET = "llvm -mtriple=aarch64-linux-gnu"
COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
LENGTHS = (37, 1, 4, 131)  # the first is the example
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 1e-5, torch.float64: 1e-13}


class Function(nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


@dataclass(frozen=True)
class Case:
    """A model of one `[2, length, features]` tensor, where the length is symbolic."""

    name: str
    model: nn.Module
    features: int
    dtype: torch.dtype = torch.float32
    quantize: str | None = None
    extensions: str = ""  # as for -mattr


def attention(x: torch.Tensor, causal: bool) -> torch.Tensor:
    query, key, value = x.unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(query, key, value, is_causal=causal)


def mathematics(x: torch.Tensor) -> torch.Tensor:
    return x.exp() + x.erf() + x.tanh() + (x * 1000).sin() + x.abs().log1p() + x.abs() ** x.cos() + x % 0.3


def cases() -> list[Case]:
    dots = [(name, extensions) for name in ("w8a8", "w4a8") for extensions in ("+neon", "+dotprod", "+dotprod,+i8mm")]
    return [
        *(
            Case(f"{name} {extensions}", nn.Linear(160, 77), 160, quantize=name, extensions=extensions)
            for name, extensions in (*dots, ("int8", "+neon"), ("int4", "+neon"), ("bfloat16", "+bf16"))
        ),
        Case("linear, bfloat16 +bf16", nn.Linear(34, 50), 34, torch.bfloat16, extensions="+bf16"),
        Case("linear, packed weights", nn.Sequential(nn.Linear(67, 531), nn.GELU(), nn.Linear(531, 13)), 67),
        Case("linear, float64", nn.Linear(33, 50), 33, torch.float64),
        Case("linear, float16", nn.Linear(33, 50), 33, torch.float16),
        Case("linear, bfloat16", nn.Linear(33, 50), 33, torch.bfloat16),
        Case("matmul of activations", Function(lambda x: x @ x.mT), 45),
        Case("attention", Function(lambda x: attention(x, causal=False)), 6 * 32),
        Case("causal attention", Function(lambda x: attention(x, causal=True)), 6 * 13),
        Case("softmax", Function(lambda x: x.softmax(-1) + x.softmax(1)), 101),
        Case("layer norm", nn.LayerNorm(99), 99),
        Case("reductions", Function(lambda x: x.sum(1) + x.amax(1) + x.mean() + x.argmax(1)), 19),
        Case("mathematics", Function(mathematics), 23),
        Case("mathematics, float64", Function(mathematics), 23, torch.float64),
        Case("sort and scan", Function(lambda x: x.sort(1).values.cumsum(1).topk(3).values), 301),
        Case("encoder layer", nn.TransformerEncoderLayer(48, 4, 100, batch_first=True), 48),
    ]


def header() -> str:
    """The layouts of `native.abi`, for C."""
    structures = (abi.Context, abi.Team, abi.Tensor, abi.Tag, abi.Storage, abi.StorageKind, abi.DeviceType)
    values = {
        f"{structure.__name__.upper()}_{field.name}": field.value for structure in structures for field in structure
    }
    values |= {name: getattr(abi, name) for name in ("VERSION", "ALIGNMENT", "MAX_ERROR_VALUES")}
    values |= {"STORAGE_WORDS": len(abi.Storage), "ENTRY": function_symbol(0)}
    itemsizes = ", ".join(str(dtypes.itemsize(dtype)) for dtype in abi.DTYPES)
    defines = "".join(f"#define {name} {value}\n" for name, value in values.items())
    return f"{defines}static const int ITEMSIZES[] = {{{itemsizes}}};\n"


def serialized(arrays: Sequence[np.ndarray]) -> bytes:
    parts = [struct.pack("<q", len(arrays))]
    for array in arrays:
        words = (abi.DTYPE_CODES[array.dtype.name], array.ndim, *array.shape, array.nbytes)
        parts += [struct.pack(f"<{len(words)}q", *words), array.tobytes()]
    return b"".join(parts)


def link(lowered: Lowered, target: supple.Target, folder: Path) -> Path:
    cpu = CPU.from_target(target)
    (folder / "abi.h").write_text(header())
    program = compile_program(lowered.program, cpu.triple, cpu.name, cpu.features)
    sources = [Path(__file__).with_suffix(".c")]
    for number, code in enumerate([*compile_kernels(lowered.kernels[target], cpu), program]):
        sources.append(folder / f"{number}.o")
        sources[-1].write_bytes(code)
    subprocess.run([COMPILER, "-static", "-I.", "-o", "model", *sources], cwd=folder, check=True)
    return folder / "model"


def largest_error(case: Case, folder: Path) -> float:
    """Relative to the largest value of each result. A quantised model is compared with itself on this machine."""
    target = supple.Target(TARGET + (case.extensions and f" -mattr={case.extensions}"))
    model = case.model.to(case.dtype).eval()
    inputs = [torch.randn(2, length, case.features).to(case.dtype) for length in LENGTHS]
    module = supple.from_torch(model, (inputs[0],), dynamic_shapes=({1: torch.export.Dim("length")},))
    module = Build.of(target, quantize=case.quantize).quantized(module)
    reference = supple.compile(module) if case.quantize else model
    lowered = lower_module(supple.pipeline.get_default_pipeline(target)(module), target)
    program, constants = link(lowered, target, folder), serialized([np.asarray(x) for x in lowered.constants])
    errors = []
    for x in inputs:
        argument = x.double().numpy().astype(dtypes.to_numpy(dtypes.canonical(case.dtype)))
        run = subprocess.run(
            [EMULATOR, program], input=constants + serialized([argument]), stdout=subprocess.PIPE, check=True
        )
        with torch.no_grad():
            expected = reference(x).double().numpy()
        result = np.frombuffer(run.stdout, argument.dtype).astype(np.float64).reshape(expected.shape)
        errors.append(abs(result - expected).max() / abs(expected).max())
    return float(np.max(errors))


def main() -> int:
    if missing := [tool for tool in (COMPILER, EMULATOR) if not shutil.which(tool)]:
        sys.exit(f"not on PATH: {', '.join(missing)}")
    torch.manual_seed(0)
    failures = 0
    for case in cases():
        with tempfile.TemporaryDirectory() as folder:
            error = largest_error(case, Path(folder))
        is_right = error <= TOLERANCES[case.dtype]
        failures += not is_right
        print(f"{case.name:26}{error:10.1e}  {'ok' if is_right else 'WRONG'}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
