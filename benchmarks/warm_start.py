"""Times MiniLM under `torch.compile`, from AOTAutograd's graph to the first result, with an empty cache and a warm one.

    python benchmarks/warm_start.py [rounds]

Each figure comes from a new process. Between the back end's return and its first call, Dynamo builds its guards, which
no back end can change. So the times are given with and without that.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any


def first_call(freeze: bool) -> tuple[float, float]:
    """The seconds in all, and those that were not Dynamo's."""
    import torch
    from models import load, make_inputs

    from supple.frontends.torch import backend

    marks, compile_graph = [], backend._compile_graph

    def timed(*arguments: Any) -> Callable[..., Any]:
        marks.append(time.perf_counter())
        entry = compile_graph(*arguments)
        marks.append(time.perf_counter())
        return lambda *inputs: (marks.append(time.perf_counter()), entry(*inputs))[1]

    backend._compile_graph = timed
    model, shape = load("minilm:1x128")
    with torch.no_grad():
        torch.compile(model, backend="supple", fullgraph=True, options={"freeze": freeze})(*make_inputs(shape, 0))
    (start, returned, called), end = marks, time.perf_counter()
    return end - start, end - start - (called - returned)


def in_new_process(weights: str, cache: str) -> list[float]:
    command, environment = [sys.executable, __file__, weights], {**os.environ, "SUPPLE_CACHE_DIR": cache}
    return json.loads(subprocess.run(command, env=environment, check=True, capture_output=True).stdout)


def main(rounds: int = 3) -> None:
    for weights in ("live", "frozen"):
        samples = []
        for _ in range(rounds):
            with tempfile.TemporaryDirectory() as cache:
                samples.append([*in_new_process(weights, cache), *in_new_process(weights, cache)])
        cold, own_cold, warm, own_warm = map(statistics.median, zip(*samples, strict=True))
        print(
            f"{weights} weights: cold {cold:.2f} s, warm {warm:.2f} s ({warm / cold:.2f}); "
            f"less Dynamo's guards, {own_cold:.2f} s and {own_warm:.2f} s ({own_warm / own_cold:.2f})"
        )


if __name__ == "__main__":
    if sys.argv[1:] in (["live"], ["frozen"]):
        print(json.dumps(first_call(sys.argv[1] == "frozen")))
    else:
        main(*map(int, sys.argv[1:]))
