"""`supple generate`."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

import supple
from supple.cli.models import Quantize
from supple.cli.output import printable, working
from supple.errors import SuppleValueError


def generate(
    name: Annotated[str, typer.Argument(metavar="MODEL", help="A name on the Hugging Face Hub, or a folder.")],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT")],
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", min=1, help="The most to generate.")] = 256,
    quantize: Quantize = None,
    temperature: Annotated[float | None, typer.Option(help="Sample at this temperature.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample among the tokens that make up this share.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
) -> None:
    """Continue a prompt with a language model. It is greedy unless --temperature, --top-k or --top-p is given.

    \b
    Examples:
      supple generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
      supple generate ./model "Once upon a time" --raw --temperature 0.8 --quantize int8
    """
    if not prompt:
        raise SuppleValueError("the prompt is empty")
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    options: dict[str, Any] = {option: value for option, value in given.items() if value is not None}
    with working(f"Loading {name}"):
        from supple.llm.sampling import Sampling

        Sampling.of(**options, seed=seed)  # refuses a bad option before the wait
        tokenizer, model = _load(name)
    tokens = _encode(tokenizer, prompt, raw)
    with working(f"Compiling {name}"):
        generator = supple.Generator(model, len(tokens) + max_new_tokens, quantize=quantize)
    del model

    times = [time.perf_counter()]

    def timed() -> Iterator[int]:
        for token in generator.stream(tokens, max_new_tokens, do_sample=bool(options), seed=seed, **options):
            times.append(time.perf_counter())
            yield token

    for text in decode_stream(tokenizer, timed()):
        print("\t".join(map(printable, text.split("\t"))), end="", flush=True)
    print()
    rate = f" at {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s" if times[2:] else ""
    print(f"{len(tokens)} prompt tokens in {times[1] - times[0]:.2f} s, {len(times) - 1} new{rate}", file=sys.stderr)


def _load(name: str) -> tuple[Any, Any]:
    import transformers

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto", trust_remote_code=False)
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False), model
    except Exception as error:  # the hub's client, the readers of weights and the tokenizers each have their own
        cause = str(error).strip().partition("\n")[0]
        raise SuppleValueError(f"cannot load a language model from {name}: {cause}") from error


def _encode(tokenizer: Any, prompt: str, raw: bool) -> list[int]:
    if raw or not tokenizer.chat_template:
        return list(tokenizer(prompt)["input_ids"])
    chat = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"])


def decode_stream(tokenizer: Any, tokens: Iterable[int]) -> Iterator[str]:
    """The text of `tokens`, in pieces. A character whose bytes span several tokens waits for the last of them."""
    seen: list[int] = []
    text, shown = "", 0
    for token in tokens:
        seen.append(token)
        text = tokenizer.decode(seen, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        complete = max(len(text.rstrip("\N{REPLACEMENT CHARACTER}")), shown)
        yield text[shown:complete]
        shown = complete
    yield text[shown:]
