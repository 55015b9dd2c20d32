"""Times a forward and a backward pass under `torch.compile`, beside eager and Inductor. See docs/performance.md."""

from __future__ import annotations

import argparse
import ctypes
import logging
import math
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from memory import resident
from models import Entry, take_turns

import supple
from supple.runtime.machine import machine

TOLERANCES = {False: 1e-4, True: 5e-2}  # without and with autocast, relative to the largest gradient in the model
Batch = dict[str, torch.Tensor]


def minilm() -> tuple[torch.nn.Module, Batch]:
    model = transformers.AutoModelForSequenceClassification.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    mask = torch.arange(64) < torch.randint(48, 65, (16, 1))
    tokens = torch.randint(1000, 20000, (16, 64))
    return model, {"input_ids": tokens, "attention_mask": mask.long(), "labels": torch.randint(2, (16,))}


def resnet() -> tuple[torch.nn.Module, Batch]:
    sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "num_labels": 10}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(layer_type="basic", **sizes))
    return model, {"pixel_values": torch.randn(16, 3, 96, 96), "labels": torch.randint(10, (16,))}


def decoder() -> tuple[torch.nn.Module, Batch]:
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "vocab_size": 4096}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, use_cache=False, **sizes)
    tokens = torch.randint(4096, (4, 256))
    return transformers.LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens}


MODELS = {"minilm": minilm, "resnet": resnet, "decoder": decoder}
ENGINES: dict[str, Callable[[torch.nn.Module], Callable[..., object]]] = {
    "supple": partial(torch.compile, backend="supple", options={"fallback": False}),
    "eager": lambda model: model,
    "inductor": torch.compile,
}


def gradients(
    model: torch.nn.Module, forward: Callable[..., object], batch: Batch, autocast: bool
) -> list[torch.Tensor]:
    model.zero_grad()
    with torch.autocast("cpu", enabled=autocast):
        loss = forward(**batch).loss
    loss.backward()
    return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


def prepare(name: str, engine: str, autocast: bool) -> Entry:
    """Only Supple's gradients must be eager's: Inductor draws other masks for dropout."""
    torch.manual_seed(0)
    model, batch = MODELS[name]()
    model.train()
    torch.manual_seed(1)
    expected = gradients(model, model, batch, autocast)
    step = partial(gradients, model, ENGINES[engine](model), batch, autocast)
    torch.manual_seed(1)
    start = time.perf_counter()
    found = step()
    first_result = time.perf_counter() - start
    error = max((x - y).abs().max() for x, y in zip(found, expected, strict=True)) / max(
        y.abs().max() for y in expected
    )
    if engine == "supple" and not error < TOLERANCES[autocast]:
        raise SystemExit(f"Supple gives wrong gradients: relative error {error:.1e}")
    return Entry(step, first_result, float(error))


def peak_memory(step: partial) -> float:
    """The MiB that three steps add to a process that holds no gradients and no idle memory. For Linux with glibc."""
    step.args[0].zero_grad()
    machine().age_arenas(1 << 24)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident()
    for _ in range(3):
        step()
    return resident("VmHWM") - before


def measure(name: str, engines: list[str], rounds: int, autocast: bool) -> None:
    torch.compiler.reset()
    entries = {engine: prepare(name, engine, autocast) for engine in engines}
    take_turns(entries, (), rounds)
    medians = {engine: statistics.median(entry.times) for engine, entry in entries.items()}
    best = min((median for engine, median in medians.items() if engine != "supple"), default=math.nan)
    print(f"\n{name}, {torch.get_num_threads()} threads")
    print(f"{'engine':<10}{'median ms':>10}{'best peer / this':>18}{'peak MiB':>10}{'first step s':>14}{'error':>8}")
    for engine, entry in entries.items():
        median, peak = medians[engine], peak_memory(entry.run)
        print(
            f"{engine:<10}{median * 1e3:>10.1f}{best / median:>18.2f}{peak:>10.0f}"
            f"{entry.first_result:>14.1f}{entry.error:>8.0e}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--engines", nargs="+", default=list(ENGINES), choices=ENGINES)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--autocast", action="store_true", help="compute in bfloat16")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    supple.set_num_threads(torch.get_num_threads())
    for name in arguments.models:
        measure(name, arguments.engines, arguments.rounds, arguments.autocast)


if __name__ == "__main__":
    main()
