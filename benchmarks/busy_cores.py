"""A short call beside other work on the same cores. docs/calls.md explains the figures.

    python benchmarks/busy_cores.py

Each figure is the call's time over that on one thread, alone. It fails if a median is over the limit.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import time

import torch

import supple
from supple.runtime.cpus import process_cpus

LIMIT = 1.5
SECONDS = 2
NEIGHBOUR = f"import time\nend = time.time() + {4 * SECONDS}\nwhile time.time() < end: pass"


def main() -> None:
    layer, x = torch.nn.TransformerEncoderLayer(384, 12, 1536, batch_first=True), torch.randn(1, 16, 384)
    exe, cores = supple.compile(torch.nn.TransformerEncoder(layer, 6).eval(), (x,)), len(process_cpus())

    def latencies(threads: int) -> list[float]:
        supple.set_num_threads(threads)
        torch.ones(1 << 20).exp()  # which leaves PyTorch's threads spinning
        times, end = [], time.perf_counter() + SECONDS
        while (start := time.perf_counter()) < end:
            exe(x)
            times.append(time.perf_counter() - start)
        return times

    alone = statistics.median(latencies(1))
    rows = {"a thread to a core": latencies(cores), "four threads to a core": latencies(4 * cores)}
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR]) as neighbour:
        rows["beside a busy process"] = latencies(cores)
        neighbour.kill()
    print(f"A 6-layer encoder on 16 tokens takes {alone * 1e3:.2f} ms on one thread of {cores}.\n")
    print(f"{'':24}{'median':>8}{'mean':>8}")
    for name, times in rows.items():
        print(f"{name:24}{statistics.median(times) / alone:8.2f}{statistics.mean(times) / alone:8.2f}")
    if max(map(statistics.median, rows.values())) > LIMIT * alone:
        sys.exit(f"a median is over the limit of {LIMIT}")


if __name__ == "__main__":
    main()
