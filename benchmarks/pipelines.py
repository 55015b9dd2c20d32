"""`supple.accelerate` on pipelines and a `SentenceTransformer`, beside eager. See docs/accelerate.md."""

from __future__ import annotations

import argparse
import re
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from models import PAUSE
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch.utils._pytree import tree_leaves

import supple

EMBEDDER, BATCH = "sentence-transformers/all-MiniLM-L6-v2", 8
_WORDS = re.findall(r"\S+", Path(__file__).with_name("public_domain.txt").read_text())
TEXTS = [" ".join(_WORDS[7 * at :][: 4 + at * 37 % 70]) for at in range(32)]
_SECONDS = np.arange(8 * 16000) / 16000
SOUND = (np.sin(2 * np.pi * 300 * _SECONDS + 90 * np.sin(7 * _SECONDS)) * np.sin(5 * _SECONDS) ** 2).astype(np.float32)


def pipeline(task: str, name: str) -> Callable[[], Any]:
    return lambda: transformers.pipeline(task, name, dtype="float32")


# For each row: how to make the object, and how to call it.
ROWS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "text-classification": (
        pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
        lambda x: x(TEXTS, batch_size=BATCH),
    ),
    "token-classification": (
        pipeline("token-classification", "dslim/bert-base-NER"),
        lambda x: x(TEXTS, batch_size=BATCH),
    ),
    "fill-mask": (
        pipeline("fill-mask", "distilbert/distilbert-base-uncased"),
        lambda x: x([f"{text} [MASK]." for text in TEXTS], batch_size=BATCH),
    ),
    "text-generation": (
        pipeline("text-generation", "distilbert/distilgpt2"),
        lambda x: x(TEXTS[:3], max_new_tokens=24, do_sample=False),
    ),
    "speech": (
        pipeline("automatic-speech-recognition", "openai/whisper-tiny"),
        lambda x: x(SOUND, generate_kwargs={"max_new_tokens": 24}),
    ),
    "encode": (lambda: SentenceTransformer(EMBEDDER), lambda x: x.encode(TEXTS * 2).tolist()),
    "rerank": (
        lambda: CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2"),
        lambda x: x.predict([(TEXTS[1], text) for text in TEXTS]).tolist(),
    ),
}


def back_ends(folder: str) -> dict[str, SentenceTransformer]:
    """As sentence-transformers' own back ends do, these put an engine in the place of the model alone.

    Those need optimum, which does not install beside transformers 5.
    """
    import onnxruntime
    import openvino

    names, file = ["input_ids", "attention_mask", "token_type_ids"], Path(folder, "model.onnx")
    model, sizes = SentenceTransformer(EMBEDDER)[0].model, {0: "batch", 1: "length"}
    examples = {name: torch.ones(2, 9, dtype=torch.int64) for name in names}
    shapes = dict.fromkeys(names, sizes)
    torch.onnx.export(model, (), file, kwargs=examples, input_names=names, dynamic_shapes=shapes, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options)
    network = openvino.compile_model(file, "CPU", {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"})

    def with_engine(run: Callable[[dict[str, np.ndarray]], Any]) -> SentenceTransformer:
        def forward(**inputs: Any) -> dict[str, torch.Tensor]:
            return {"last_hidden_state": torch.from_numpy(run({name: inputs[name].numpy() for name in names})[0])}

        (embedder := SentenceTransformer(EMBEDDER))[0].model.forward = forward
        return embedder

    return {"ONNX Runtime": with_engine(lambda x: session.run(None, x)), "OpenVINO": with_engine(network)}


def is_same(found: Any, expected: Any) -> bool:
    pairs = list(zip(tree_leaves(found), tree_leaves(expected), strict=False))
    close = (abs(a - b) < 1e-3 if isinstance(a, float | np.floating) else a == b for a, b in pairs)
    return len(tree_leaves(found)) == len(tree_leaves(expected)) and all(close)


def seconds(call: Callable[[Any], Any], engine: Any) -> float:
    time.sleep(PAUSE)
    start = time.perf_counter()
    call(engine)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("error", supple.FallbackWarning)
    for row in arguments.rows:
        make, call = ROWS[row]
        with tempfile.TemporaryDirectory() as folder:
            peers, fast = {"eager": make(), **(back_ends(folder) if row == "encode" else {})}, supple.accelerate(make())
        same = all(is_same(call(engine), call(peers["eager"])) for engine in (fast, *list(peers.values())[1:]))
        engines = (fast, *peers.values())
        own, *others = np.median([[seconds(call, x) for x in engines] for _ in range(arguments.rounds)], 0)
        ratios = ", ".join(f"{other / own:.2f}x {name}" for name, other in zip(peers, others, strict=True))
        print(f"{row:<22}{own * 1e3:7.0f} ms  {ratios}; {'the same' if same else 'OTHER'} results", flush=True)


if __name__ == "__main__":
    main()
