"""Times Supple on an NVIDIA GPU, beside eager and Inductor with CUDA graphs. docs/gpu.md explains the method."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from models import FirstOutput, make_inputs

import supple

TOLERANCE = 2e-2  # of the largest element, for float16
ROUNDS, ROUND_SECONDS = 7, 0.05
ENGINES = ("supple", "eager", "inductor")
TOKENS = 128
SMOLLM2 = {
    **{"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
}

Runs = list[Callable[[], Any]]  # one for each of ENGINES
with_graphs = partial(torch.compile, mode="reduce-overhead", dynamic=False)


def check(engine: str, found: torch.Tensor, expected: torch.Tensor) -> None:
    error = ((found.float().cpu() - expected.float().cpu()).abs().max() / expected.abs().max().item()).item()
    if not error < TOLERANCE:
        raise SystemExit(f"{engine} is off by {error:.1e} of the largest element")


def calls(model: Any, *inputs: torch.Tensor) -> Runs:
    runs: Runs = [partial(x, *inputs) for x in (supple.compile(model, inputs), model, with_graphs(model))]
    for engine, run in zip(ENGINES, runs, strict=True):
        check(engine, run(), model(*inputs))
    return runs


def operator(function: Callable[..., torch.Tensor], *shapes: tuple[int, ...]) -> Runs:
    return calls(lambda *x: function(*x), *(torch.randn(shape).to("cuda", torch.float16) for shape in shapes))


def bert(shape: tuple[int, int]) -> Runs:
    model = FirstOutput(transformers.BertModel(transformers.BertConfig())).eval()
    return calls(model.to("cuda", torch.float16), *(x.to("cuda") for x in make_inputs(shape, seed=1)))


def resnet(batch: int) -> Runs:
    model = FirstOutput(transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)))
    images = torch.randn(batch, 3, 224, 224)
    for _ in range(20):  # its norms learn their statistics, without which float16 overflows
        model.train()(images[:2])
    return calls(model.eval().to("cuda", torch.float16), images.to("cuda", torch.float16))


def decoding() -> Runs:
    """The peers run a bare loop over a static cache, which is faster than `generate`. All hand over each token."""
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOLLM2)).eval().half()
    generator, prompt = supple.Generator(model, 2 * TOKENS, target="cuda"), torch.arange(8)[None]
    check("supple", generator.logits(prompt), model.to("cuda")(prompt.to("cuda")).logits)
    cache = transformers.StaticCache(model.config, 2 * TOKENS)

    def step(token: torch.Tensor) -> torch.Tensor:
        return model(token, past_key_values=cache).logits.argmax(-1)

    def loop(step: Callable[[torch.Tensor], torch.Tensor]) -> None:
        token = first.clone()
        cache.reset()
        for _ in range(TOKENS):
            token = step(token).clone()
            token.item()

    step(first := prompt[:, :1].to("cuda"))  # which allocates the cache
    own = partial(generator.generate, prompt[:, :1], TOKENS, eos_token_id=[])
    return [own, partial(loop, step), partial(loop, with_graphs(step))]


CASES: dict[str, Callable[[], Runs]] = {
    "call": partial(operator, torch.add, (4,), (4,)),
    "matmul 4096": partial(operator, F.linear, *[(4096, 4096)] * 2),
    "attention 8x12x512x64": partial(operator, F.scaled_dot_product_attention, *[(8, 12, 512, 64)] * 3),
    "bert 8x128": partial(bert, (8, 128)),
    "resnet 8x3x224x224": partial(resnet, 8),
    f"smollm {TOKENS} tokens": decoding,
}


def seconds_per_call(run: Callable[[], Any], count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def measure(runs: Runs) -> list[float]:
    """The medians over rounds in which the engines take turns."""
    for run in runs:
        seconds_per_call(run, 3)  # makes the graphs
    counts = [max(int(ROUND_SECONDS / seconds_per_call(run, 1)), 1) for run in runs]
    rounds = [list(map(seconds_per_call, runs, counts)) for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", metavar="case", help=f"by default all of: {', '.join(CASES)}")
    prefixes = tuple(parser.parse_args().prefixes or [""])
    if not torch.cuda.is_available():
        print("This needs an NVIDIA GPU, its driver, and a CUDA build of PyTorch.")
        return 1
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, float16, microseconds per call\n")
    print(f"| Case | {' | '.join(ENGINES)} |\n|---|{'---:|' * len(ENGINES)}")
    for name in (name for name in CASES if name.startswith(prefixes)):
        torch.compiler.reset()
        torch.manual_seed(0)
        print(f"| {name} | {' | '.join(f'{seconds * 1e6:.1f}' for seconds in measure(CASES[name]()))} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
