"""`supple generate`."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import supple
from supple.cli.models import Quantize, TargetText
from supple.cli.output import printable, working
from supple.errors import SuppleValueError

LanguageModel = Annotated[
    str, typer.Argument(metavar="MODEL", help="A name on the Hugging Face Hub, a folder, a GGUF file or a saved file.")
]
MaxLength = Annotated[int | None, typer.Option(min=1, help="The most tokens of a prompt and its answer together.")]


def quieten_transformers() -> None:
    """Through the environment, since a model that is in the cache does not import it at all."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TQDM_DISABLE", "1")


def generate(
    name: LanguageModel,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT")],
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", min=1, help="The most to generate.")] = 256,
    max_length: MaxLength = None,
    quantize: Quantize = None,
    temperature: Annotated[float | None, typer.Option(help="Sample at this temperature.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample among the tokens that make up this share.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
    target: TargetText = None,
) -> None:
    """Continue a prompt with a language model. It is greedy unless --temperature, --top-k or --top-p is given.

    \b
    Examples:
      supple generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
      supple generate ./model.gguf "Once upon a time" --raw --temperature 0.8
    """
    from supple.llm.opening import is_saved
    from supple.llm.settings import Settings

    if not prompt:
        raise SuppleValueError("the prompt is empty")
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    options: dict[str, Any] = {option: value for option, value in given.items() if value is not None}
    options |= {"do_sample": bool(options), "seed": seed, "max_new_tokens": max_new_tokens}
    Settings.of({}, options)  # refuses a bad option before the wait
    quieten_transformers()
    with working(f"Loading {name}"):
        generator = supple.Generator(name, max_length, quantize, target)
        text = generator._compiled.text()
        tokens, is_chat = text.encode_prompt(prompt, raw)
        needed = generator._engine.traits.length_for(len(tokens), max_new_tokens)
        if max_length is None and needed > generator.max_length and not is_saved(name):
            del generator
            generator = supple.Generator(name, needed, quantize, target)

    call, times = generator._text_call(tokens, options), [time.perf_counter()]

    def timed() -> Iterator[list[int]]:
        for step in call.steps():
            times.append(time.perf_counter())
            yield step

    for piece in call.pieces(text, timed(), () if is_chat else tokens):
        print("\t".join(map(printable, piece.split("\t"))), end="", flush=True)
    print()
    rate = f" at {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s" if times[2:] else ""
    print(f"{len(tokens)} prompt tokens in {times[1] - times[0]:.2f} s, {len(times) - 1} new{rate}", file=sys.stderr)
