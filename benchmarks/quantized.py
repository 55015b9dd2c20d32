"""Times Supple's formats beside the peers' calibrated 8-bit models, and measures each one's error on real inputs.

docs/quantization.md explains the method.
"""

from __future__ import annotations

import argparse
import logging
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from engines import Inputs, Runner, onnx_runtime_of, openvino_of, to_onnx
from models import MODELS, Entry, load, take_turns
from samples import crops, passages

import supple
from supple.targets.cpu.machine import CPU

ROWS = ["minilm:1x128", "bert:1x128", "resnet:1x3x224x224"]
CALIBRATION = 32  # batches


def quantize_for_peers(model: torch.nn.Module, samples: Sequence[Inputs], folder: Path) -> None:
    import nncf
    import onnx
    import openvino
    from onnxruntime import quantization

    source, is_text = to_onnx(model, samples[0], str(folder)), len(samples[0]) > 1
    onnx.save(whole := onnx.load(source), source)  # with its weights inside, where the quantiser looks for them
    names = [x.name for x in whole.graph.input]
    feeds = [{name: x.numpy() for name, x in zip(names, inputs, strict=True)} for inputs in samples]
    kind = nncf.ModelType.TRANSFORMER if is_text else None
    quantized = nncf.quantize(openvino.Core().read_model(source), nncf.Dataset(feeds), model_type=kind)
    openvino.save_model(quantized, folder / "openvino.xml", compress_to_fp16=False)

    # As its manual advises: dynamic for transformers, static for convolutions, and 7-bit weights without VNNI.
    prepared, pending = folder / "prepared.onnx", iter(feeds)
    quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
    options = {
        "per_channel": True,
        "reduce_range": not CPU.from_target(supple.Target()).enabled & {"avx512vnni", "avxvnni", "neon"},
    }
    if is_text:
        quantization.quantize_dynamic(prepared, folder / "onnxruntime.onnx", ["MatMul", "Gemm"], **options)
    else:
        reader = SimpleNamespace(get_next=lambda: next(pending, None))
        options["activation_type"] = quantization.QuantType.QUInt8
        quantization.quantize_static(prepared, folder / "onnxruntime.onnx", reader, **options)


def answers(results: np.ndarray) -> np.ndarray:
    """Each image's top class, or each input's nearest neighbour by the cosine of their mean embeddings."""
    if results.ndim == 2:
        return results.argmax(1)
    embeddings = results.mean(1 if results.ndim == 3 else (2, 3))
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    return (embeddings @ embeddings.T - 2 * np.eye(len(embeddings))).argmax(1)


def measure(row: str, formats: Sequence[str], count: int, rounds: int, folder: Path) -> float:
    """Prints one row's table, and gives the first format's speed over that of the fastest peer."""
    model, shape = load(row)
    key, total = row.partition(":")[0], CALIBRATION + count
    samples = crops(shape, total) if len(shape) > 2 else passages(MODELS.get(key, (key,))[0], shape, total)
    calibration, samples = samples[:CALIBRATION], samples[CALIBRATION:]
    if not (folder / "onnxruntime.onnx").exists():
        folder.mkdir(parents=True, exist_ok=True)
        quantize_for_peers(model, calibration, folder)

    runners: dict[str, Runner] = {}
    seconds = {}
    for name in ("float32", *formats):
        start = time.perf_counter()
        runners[name] = supple.compile(model, samples[0], quantize=None if name == "float32" else name)
        seconds[name] = time.perf_counter() - start
    peers = {
        "openvino": openvino_of(str(folder / "openvino.xml")),
        "onnxruntime": onnx_runtime_of(str(folder / "onnxruntime.onnx")),
    }
    entries = {name: Entry(run, seconds.get(name, 0), 0) for name, run in (runners | peers).items()}
    take_turns(entries, samples[0], rounds)

    medians = {name: statistics.median(entry.times) for name, entry in entries.items()}
    best, expected = min(medians[name] for name in peers), np.concatenate([model(*x).numpy() for x in samples])
    print(f"\n{row}, {torch.get_num_threads()} threads, {len(expected)} samples")
    print(f"{'engine':<14}{'median ms':>10}{'best peer / this':>18}{'error':>8}{'same answer':>13}{'compile s':>11}")
    for name, entry in entries.items():
        results = np.concatenate([np.array(entry.run(*x)) for x in samples])
        error, same = (
            np.linalg.norm(results - expected) / np.linalg.norm(expected),
            answers(results) == answers(expected),
        )
        times = f"{medians[name] * 1e3:>10.2f}{best / medians[name]:>18.2f}"
        compiling = f"{seconds[name]:.1f}" if name in seconds else ""
        print(f"{name:<14}{times}{error:>8.3f}{same.mean():>13.1%}{compiling:>11}", flush=True)
    return best / medians[formats[0]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, help="MODEL:SHAPE, as for models.py")
    parser.add_argument("--formats", nargs="+", default=["w8a8"])
    parser.add_argument("--samples", type=int, default=100, help="batches to measure the error on")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--keep", type=Path, help="a folder in which the peers' models stay for the next run")
    arguments = parser.parse_args()

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    speeds = []
    for row in arguments.rows:
        with tempfile.TemporaryDirectory() as cold, torch.no_grad():
            os.environ["SUPPLE_CACHE_DIR"] = f"{cold}/supple"
            folder = (arguments.keep or Path(cold)) / row.replace("/", "_")
            speeds.append(measure(row, arguments.formats, arguments.samples, arguments.rounds, folder))
    mean = statistics.geometric_mean(speeds)
    print(f"\ngeometric mean of the speed of {arguments.formats[0]} over the fastest peer's: {mean:.2f}")


if __name__ == "__main__":
    main()
