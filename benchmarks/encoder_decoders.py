"""T5 and Whisper beside CTranslate2, in float32 and in 8 bits. docs/llm.md explains the method."""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import ctranslate2
import numpy as np
import torch
import transformers
from llm import TEXT
from models import PAUSE

import supple

SOURCE, NEW = 128, 32
T5, WHISPER = "google/flan-t5-small", "openai/whisper-tiny"
PRECISIONS = {"float32": None, "int8": "w8a8"}
Run = Callable[[], list[int]]
Row = tuple[str, Run, Run, Run]  # a name, and Supple, CTranslate2 and transformers


def t5_rows(folder: str, precision: str, threads: int) -> Iterator[Row]:
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(T5),
        transformers.AutoModelForSeq2SeqLM.from_pretrained(T5),
    )
    tokens = tokenizer(
        f"summarize: {TEXT.read_text()}", truncation=True, max_length=SOURCE, return_tensors="pt"
    ).input_ids
    peer = ctranslate2.Translator(folder, compute_type=precision, intra_threads=threads)
    generator, words = supple.Generator(T5, quantize=PRECISIONS[precision]), tokenizer.convert_ids_to_tokens(tokens[0])

    def translate(beams: int) -> list[int]:
        (found,) = peer.translate_batch([words], beam_size=beams, min_decoding_length=NEW, max_decoding_length=NEW)
        return tokenizer.convert_tokens_to_ids(found.hypotheses[0])

    def generate(engine: supple.Generator, beams: int) -> list[int]:
        return engine.generate(tokens, max_new_tokens=NEW, min_new_tokens=NEW, num_beams=beams)[0, 1:].tolist()

    for label, beams in (("greedy", 1), ("4 beams", 4)):
        runs = partial(generate, generator, beams), partial(translate, beams), partial(generate, model, beams)
        yield f"flan-t5-small, {label}", *runs


def whisper_rows(folder: str, precision: str, threads: int) -> Iterator[Row]:
    """The sound is 30 s of gliding tones. Neither engine may end its text, so both write as many tokens."""
    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    seconds = np.arange(30 * 16000) / 16000
    sound = np.sin(2 * np.pi * 300 * seconds + 90 * np.sin(7 * seconds)) * np.sin(5 * seconds) ** 2
    features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
    opening = processor.tokenizer.convert_tokens_to_ids(
        ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    )
    config = model.generation_config
    suppressed = [*config.suppress_tokens, *range(config.eos_token_id, model.config.vocab_size)]
    peer = ctranslate2.models.Whisper(folder, compute_type=precision, intra_threads=threads)
    generator = supple.Generator(WHISPER, quantize=PRECISIONS[precision])

    def transcribe() -> list[int]:
        view = ctranslate2.StorageView.from_array(features.numpy())
        # It writes half of its `max_length`.
        return peer.generate(view, [opening], beam_size=1, max_length=2 * NEW, suppress_tokens=suppressed)[
            0
        ].sequences_ids[0]

    def generate(engine: supple.Generator) -> list[int]:
        return engine.generate(features, max_new_tokens=NEW, language="en", suppress_tokens=suppressed)[0].tolist()

    yield "whisper-tiny", partial(generate, generator), transcribe, partial(generate, model)


def milliseconds(run: Run) -> float:
    time.sleep(PAUSE)
    start = time.perf_counter()
    assert len(run()) == NEW
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    supple.set_num_threads(threads := torch.get_num_threads())
    ratios: dict[str, list[float]] = {precision: [] for precision in PRECISIONS}
    print(f"{f'ms on {threads} threads':<34}{'Supple':>8}{'CTranslate2':>13}{'ratio':>7}  tokens as in transformers")
    for name, rows in ((T5, t5_rows), (WHISPER, whisper_rows)):
        with tempfile.TemporaryDirectory() as folder:
            converted = ctranslate2.converters.TransformersConverter(name).convert(str(Path(folder, "model")))
            for precision in PRECISIONS:
                for label, *engines, reference in rows(converted, precision, threads):
                    expected = reference()
                    same = [np.cumprod(np.equal(run(), expected)).sum() for run in engines]
                    ours, theirs = np.median([list(map(milliseconds, engines)) for _ in range(rounds)], 0)
                    ratios[precision].append(theirs / ours)
                    figures = f"{ours:>8.0f}{theirs:>13.0f}{theirs / ours:>7.2f}  {same[0]} and {same[1]} of {NEW}"
                    print(f"{f'{label}, {precision}':<34}{figures}", flush=True)
    for precision, own in ratios.items():
        print(f"{precision}: lowest ratio {min(own):.2f}, geometric mean {statistics.geometric_mean(own):.2f}")


if __name__ == "__main__":
    main()
