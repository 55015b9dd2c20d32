"""Judges CUDA kernels as far as one can with no GPU. docs/gpu.md explains the columns.

    python -m tools.cuda_report [--architecture 80] [bert|resnet|smollm ...]

It fails if a hot kernel spills or has a bank conflict, or if a hot product of many rows uses no tensor cores.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import transformers

import supple
from supple.runtime.devices import batch
from supple.runtime.devices.code import Code
from supple.runtime.devices.nvrtc import compile_cuda
from supple.runtime.executable import Executable
from tools import cuda_emulator
from tools.cuda_emulator.ptx import Kernel

HOT = 0.01  # of a model's accesses to memory


@dataclass(frozen=True)
class Multiprocessor:
    """From the table of compute capabilities in the CUDA C++ Programming Guide."""

    warps: int
    blocks: int
    shared_bytes: int
    reserved_bytes: int  # for each block

    def occupancy(self, threads: int, registers: int, shared_bytes: int) -> float:
        warps = -(-threads // 32)
        by_registers = (1 << 16) // (-(-registers // 8) * 8 * 32) // warps
        by_shared = self.shared_bytes // max(shared_bytes + self.reserved_bytes, 1)
        return min(self.warps // warps, self.blocks, by_registers, by_shared) * warps / self.warps


MULTIPROCESSORS = {
    75: Multiprocessor(32, 16, 64 << 10, 0),
    80: Multiprocessor(64, 32, 164 << 10, 1024),
    90: Multiprocessor(64, 32, 228 << 10, 1024),
}
Run = tuple[str, Executable, Callable[[], object]]


def compiled(name: str, model: torch.nn.Module, *inputs: torch.Tensor) -> Run:
    executable = supple.compile(model.half().eval(), inputs, target="cuda")
    return name, executable, lambda: executable(*(supple.from_dlpack(x).to("cuda") for x in inputs))


def bert() -> Iterator[Run]:
    model = transformers.BertModel(transformers.BertConfig())
    yield compiled("BERT-base, float16, 8x128", model, *[torch.ones(8, 128, dtype=torch.int64) for _ in range(2)])


def resnet() -> Iterator[Run]:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig())
    yield compiled("ResNet-50, float16, 8x3x224x224", model, torch.zeros(8, 3, 224, 224).half())


def smollm() -> Iterator[Run]:
    config = transformers.AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    generator = supple.Generator(model, 512, "bfloat16", "cuda")
    steps = generator.stream(torch.arange(256), 8, eos_token_id=[])
    for phase in ("a prompt of 256", "decoding"):
        yield f"SmolLM2-135M, bfloat16, {phase}", generator._compiled.executable, lambda: next(steps)


MODELS = {"bert": bert, "resnet": resnet, "smollm": smollm}
_COUNTS = ("launches", "shared_accesses", "bank_conflicts", "sectors", "needed_sectors", "products")


def traffic(run: Callable[[], object]) -> list[tuple[str, Kernel, int]]:
    """Each kernel that runs, with the counts of the first block of its launches, and its blocks in all."""
    blocks: dict[str, int] = {}
    submit = batch.LoadedCode.run

    def counting(self: batch.LoadedCode, code: Code, symbols: str, *arguments: object) -> object:
        status = submit(self, code, symbols, *arguments)
        for launch in self._batches[symbols].launches:
            blocks[launch.function.name] = blocks.get(launch.function.name, 0) + launch.blocks
        return status

    for _, kernel in cuda_emulator.kernels:
        for count in _COUNTS:
            setattr(kernel, count, 0)
    batch.LoadedCode.run = counting
    try:
        run()
    finally:
        batch.LoadedCode.run = submit
    supple.empty(1, device="cuda").numpy()  # which waits for the device
    return [(name, kernel, blocks[name]) for name, kernel in cuda_emulator.kernels if kernel.launches]


def report(run: Run, architecture: int) -> int:
    """Prints the table, and gives how many hot kernels fall short."""
    title, executable, call = run
    (code,) = (constant for constant in executable.constants if isinstance(constant, Code))
    log, faults = compile_cuda(code.source, f"sm_{architecture}").log, 0
    ran = traffic(call)
    weights = {name: (x.sectors + 4 * x.shared_accesses) * blocks / x.launches for name, x, blocks in ran}
    print(f"\n{title}, sm_{architecture}")
    print(" share registers spilled shared occupancy conflicts sectors  mma  kernel")
    for name, kernel, _ in sorted(ran, key=lambda row: -weights[row[0]]):
        usage = re.search(rf"properties for {name}\n.*?(\d+) bytes spill stores.*?\n.*?Used (\d+) registers", log)
        spilled, registers, share = int(usage[1]), int(usage[2]), weights[name] / sum(weights.values())
        occupancy = MULTIPROCESSORS[architecture].occupancy(kernel.most_threads, registers, kernel.shared_bytes)
        is_tiled = kernel.shared_accesses > kernel.sectors and re.search("linear|matmul|conv", name)
        is_short = share >= HOT and bool(spilled or kernel.bank_conflicts or (is_tiled and not kernel.products))
        faults += is_short
        if share >= HOT / 4:
            print(
                f"{share:>6.1%}{registers:>10}{spilled:>8}{kernel.shared_bytes:>7}{occupancy:>10.0%}"
                f"{kernel.bank_conflicts / max(kernel.shared_accesses, 1):>10.0%}"
                f"{kernel.sectors / max(kernel.needed_sectors, 1):>8.2f}  {'yes' if kernel.products else '':<3}  "
                f"{re.sub('^supple_kernel_', '', name)}{'  <- falls short' * is_short}"
            )
    return faults


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--architecture", type=int, default=80, choices=MULTIPROCESSORS)
    arguments = parser.parse_args()
    os.environ["EMULATED_ARCHITECTURE"] = str(arguments.architecture)
    settings = cuda_emulator.install()
    settings.most_blocks, settings.fill = 1, 0
    return int(sum(report(run, arguments.architecture) for name in arguments.models for run in MODELS[name]()) > 0)


if __name__ == "__main__":
    sys.exit(main())
