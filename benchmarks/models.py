"""Times Supple beside other engines on published models. docs/performance.md explains the method."""

from __future__ import annotations

import argparse
import copy
import logging
import os
import statistics
import tempfile
import time
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import transformers
from chart import draw
from engines import ENGINES, PEERS, Inputs, Runner

import supple
from supple.profiling import measure_limits

MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "bert": ("google-bert/bert-base-uncased", "AutoModel"),
    "resnet": ("microsoft/resnet-50", "AutoModelForImageClassification"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
    "gpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
}
# The default configuration of each is the published one. Their weights are random, and normalise a random image.
CONFIGURED = {
    "mobilenet": ("mobilenet_v2", "AutoModelForImageClassification"),
    "swin": ("swin", "AutoModelForImageClassification"),
    "segformer": ("segformer", "AutoModel"),
    "convnext": ("convnext", "AutoModelForImageClassification"),
}
ALL_ROWS = [
    *("minilm:1x128", "minilm:1x16", "bert:1x128", "resnet:1x3x224x224", "vit:1x3x224x224", "gpt2:1x128"),
    *("mobilenet:1x3x224x224", "swin:1x3x224x224", "segformer:1x3x512x512"),
]
TOLERANCE = 1e-4
PAUSE = 0.25  # seconds in which one engine's workers stop spinning before the next engine's turn
TURN = 0.3  # seconds


class FirstOutput(torch.nn.Module):
    """A model of transformers, from positional tensors to its main result."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        if len(inputs) == 1:
            return self.model(inputs[0])[0]
        options = {"use_cache": False} if self.model.can_generate() else {}
        return self.model(input_ids=inputs[0], attention_mask=inputs[1], **options)[0]


@dataclass
class Entry:
    run: Runner
    first_result: float
    error: float
    times: list[float] = field(default_factory=list)


def make_inputs(shape: tuple[int, ...], seed: int) -> Inputs:
    """Images, or tokens with a mask. Any seed but 0 pads the end of the text."""
    generator = torch.Generator().manual_seed(seed)
    if len(shape) > 2:
        return (torch.randn(shape, generator=generator),)
    mask = torch.ones(shape, dtype=torch.int64)
    mask[:, shape[1] - seed * shape[1] // 8 :] = 0
    return torch.randint(1000, 20000, shape, generator=generator), mask


def prepare(engine: str, model: torch.nn.Module, example: Inputs, other: Inputs) -> Entry:
    own = copy.deepcopy(model)
    start = time.perf_counter()
    run = ENGINES[engine](own, example)
    run(*example)
    first_result = time.perf_counter() - start
    expected = model(*other).numpy()
    error = float(np.abs(np.asarray(run(*other)) - expected).max() / np.abs(expected).max())
    if not error < TOLERANCE:
        raise SystemExit(f"{engine} gives a wrong answer: relative error {error:.1e}")
    return Entry(run, first_result, error)


def take_turns(entries: dict[str, Entry], inputs: Inputs, rounds: int) -> None:
    for _ in range(rounds):
        for entry in entries.values():
            time.sleep(PAUSE)
            entry.run(*inputs)
            turn_ends, calls = time.perf_counter() + TURN, 0
            while (start := time.perf_counter()) < turn_ends or calls < 2:
                entry.run(*inputs)
                entry.times.append(time.perf_counter() - start)
                calls += 1


def load(row: str) -> tuple[torch.nn.Module, tuple[int, ...]]:
    """The model and the input shape that a row such as "bert:4x64" names. Any other key is a name on the hub."""
    key, _, sizes = row.partition(":")
    shape = tuple(map(int, sizes.split("x")))
    if key not in CONFIGURED:
        name, loader = MODELS.get(key, (key, "AutoModel"))
        return FirstOutput(getattr(transformers, loader).from_pretrained(name)).eval(), shape
    torch.manual_seed(0)
    kind, loader = CONFIGURED[key]
    model = FirstOutput(getattr(transformers, loader).from_config(transformers.AutoConfig.for_model(kind)))
    torch.optim.swa_utils.update_bn([torch.randn(2, *shape[1:])], model)
    return model.eval(), shape


def measure(row: str, engines: list[str], rounds: int) -> dict[str, float]:
    """Prints one row's table, and gives each engine's speed over that of the fastest peer, if a peer ran."""
    model, shape = load(row)
    example, other = make_inputs(shape, 0), make_inputs(shape, 1)
    torch.compiler.reset()
    entries = {engine: prepare(engine, model, example, other) for engine in engines}
    take_turns(entries, example, rounds)

    medians = {engine: statistics.median(entry.times) for engine, entry in entries.items()}
    best = min((median for engine, median in medians.items() if engine in PEERS), default=None)
    print(f"\n{row}, {torch.get_num_threads()} threads")
    print(f"{'engine':<16}{'median ms':>10}{'best peer / this':>18}{'first result s':>16}{'error':>10}")
    for engine, entry in entries.items():
        ratio = "" if best is None else f"{best / medians[engine]:.2f}"
        print(f"{engine:<16}{medians[engine] * 1e3:>10.2f}{ratio:>18}{entry.first_result:>16.1f}{entry.error:>10.0e}")
    if "supple" in entries and "inductor" in entries:
        compiling = entries["supple"].first_result - entries["supple"].run.stats.seconds["export"]
        share = compiling / entries["inductor"].first_result
        print(f"Supple's compile time, less export: {compiling:.1f} s, {share:.2f} of Inductor's cold first call")
    return {engine: best / median for engine, median in medians.items()} if best else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ALL_ROWS[:1], help="MODEL:SHAPE, such as bert:4x64; or 'all'")
    parser.add_argument("--engines", nargs="+", default=["supple", *PEERS], choices=ENGINES)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--chart", type=Path, help="where to write an SVG chart of several rows")
    arguments = parser.parse_args()

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    supple.set_num_threads(torch.get_num_threads())
    limits = measure_limits()
    print(f"this machine reaches {limits.flops / 1e9:.0f} GFLOP/s and {limits.bytes / 1e9:.0f} GB/s from memory")
    speeds = {}
    for row in ALL_ROWS if arguments.rows == ["all"] else arguments.rows:
        with tempfile.TemporaryDirectory() as cold, torch.no_grad():
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{cold}/inductor", SUPPLE_CACHE_DIR=f"{cold}/supple")
            speeds[row] = measure(row, arguments.engines, arguments.rounds)
    if len(speeds) > 1 and all("supple" in row for row in speeds.values()):
        mean = statistics.geometric_mean(row["supple"] for row in speeds.values())
        print(f"\ngeometric mean of Supple's speed over the fastest peer's: {mean:.2f}")
        if arguments.chart:
            shown = ["supple", *PEERS]
            arguments.chart.write_text(
                draw({name: {x: row[x] for x in shown if x in row} for name, row in speeds.items()})
            )


if __name__ == "__main__":
    main()
