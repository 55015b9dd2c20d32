"""Generation beside llama.cpp: speed, accuracy and start-up. docs/llm.md explains the method.

`public_domain.txt` holds the openings of Defoe's Robinson Crusoe, Stevenson's Treasure Island and Baum's The Wonderful
Wizard of Oz.
"""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import llama_peer
import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from models import PAUSE

import supple

PROMPT, NEW, ROWS, MAX_LENGTH = 256, 33, 8, 1024
PAIRS = {"BF16": None, "Q8_0": "w8a8", "Q4_0": "w4a8"}
FIGURES = (f"prefill of {PROMPT}", "decode", f"decode, {ROWS} rows")
TEXT = Path(__file__).with_name("public_domain.txt")
Stream = Callable[[np.ndarray, int], Iterator[object]]


def rates(stream: Stream, prompts: np.ndarray) -> tuple[float, float]:
    """Tokens/s to the first new token, and after it."""
    time.sleep(PAUSE)
    times = [time.perf_counter(), *(time.perf_counter() for _ in stream(prompts, NEW))]
    return prompts.size / (times[1] - times[0]), len(prompts) * (NEW - 1) / (times[-1] - times[1])


def speeds(engines: list[Stream], text: np.ndarray, rounds: int) -> np.ndarray:
    """The median of each figure for each engine. Each prompt starts at another place, so that no cache is reused."""
    starts, found = itertools.count(0, 3), []
    for _ in range(rounds + 1):
        prompts = np.array([np.resize(np.roll(text, -next(starts)), PROMPT) for _ in range(ROWS + 1)])
        alone = [rates(engine, prompts[:1]) for engine in engines]
        found.append([(*own, rates(engine, prompts[1:])[1]) for own, engine in zip(alone, engines, strict=True)])
    return np.median(found[1:], 0)


def divergence(expected: torch.Tensor, logits: np.ndarray) -> float:
    exact, found = (torch.as_tensor(x).double().log_softmax(-1) for x in (expected, logits))
    return (exact.exp() * (exact - found)).sum(-1).mean().item()


def start_seconds(generator: supple.Generator) -> float:
    with tempfile.TemporaryDirectory(dir=llama_peer.FOLDER) as folder:
        generator.save(file := Path(folder, "model.supple"))
        code = "import sys, supple; supple.load(sys.argv[1]).generate([5, 6, 7], 8, min_new_tokens=8)"
        # As after pip, Python's bytecode is there from the second start on.
        installed = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}

        def once() -> float:
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", code, file], check=True, env=installed)
            return time.perf_counter() - start

        return statistics.median(once() for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--types", nargs="+", choices=PAIRS, default=list(PAIRS))
    arguments = parser.parse_args()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    supple.set_num_threads(threads := torch.get_num_threads())
    name, wanted = arguments.model, ["*.json", "*.txt", "*.model", "*.jinja", "model*.safetensors"]
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=wanted))
    text = np.array(transformers.AutoTokenizer.from_pretrained(folder)(TEXT.read_text()).input_ids)
    with torch.no_grad():
        exact = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")(torch.tensor(text)[None])
    ratios = []
    print(f"{name} on {threads} threads, in tokens/s: Supple / llama.cpp")
    print(f"{'':<14}{''.join(f'{x:>24}' for x in FIGURES)}{'KL divergence':>28}{'start':>9}")
    for weight_type in arguments.types:
        file = llama_peer.gguf_file(folder, Path(name).name, weight_type)
        peers = [llama_peer.Llama(file, ROWS, MAX_LENGTH, threads, is_flash) for is_flash in (True, False)]
        generator = supple.Generator(folder, MAX_LENGTH, PAIRS[weight_type])
        endless = partial(generator.stream, eos_token_id=None)
        own, *others = speeds([endless, *(peer.stream for peer in peers)], text, arguments.rounds)
        pairs = list(zip(own, np.max(others, 0), strict=True))
        ratios += [a / b for a, b in pairs]
        ours, theirs = (divergence(exact.logits[0], engine.logits(text.tolist())) for engine in (generator, peers[0]))
        cells = "".join(f"{f'{a:.0f} / {b:.0f} = {a / b:.2f}':>24}" for a, b in pairs)
        label, errors = f"{PAIRS[weight_type]} / {weight_type}", f"{ours:.2g} / {theirs:.2g} = {ours / theirs:.2f}"
        print(f"{label:<14}{cells}{errors:>28}{start_seconds(generator):>7.2f} s", flush=True)
    print(f"lowest ratio {min(ratios):.2f}, geometric mean {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
