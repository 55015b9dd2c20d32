"""`supple bench`. Engines take turns, so that a noisy machine slows them alike."""

from __future__ import annotations

import importlib.util
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import supple
from supple.cli.arrays import Inputs, describe, named_results
from supple.cli.models import Model, ModelPath, Quantize, ShapeTexts, TargetText
from supple.cli.output import AsJSON, show, show_json, show_table, working

Sizes = Annotated[
    list[str] | None,
    typer.Option("--size", "-s", metavar="NAME=N", help="A symbolic size. By default 1 for a batch, and else 128."),
]
Threads = Annotated[int | None, typer.Option(min=1, help="By default, every core that the process may use.")]

_TURNS = 5
_PEER = "onnxruntime"
_PEER_SPIN_SECONDS = 0.05  # its idle threads spin, and would slow the next engine's first calls


def bench(
    path: ModelPath,
    inputs: Inputs = None,
    sizes: Sizes = None,
    seconds: Annotated[float, typer.Option(min=0, max=86400, help="How long to time each engine.")] = 2.0,
    threads: Threads = None,
    profile: Annotated[bool, typer.Option(help="Time each kernel, on a CPU.")] = True,
    shapes: ShapeTexts = None,
    target: TargetText = None,
    quantize: Quantize = None,
    as_json: AsJSON = False,
) -> None:
    """Measure a model's latency and kernels, beside ONNX Runtime.

    Without input files it makes up inputs. ONNX Runtime runs if it is installed and the model is an ONNX file.

    \b
    Examples:
      supple bench model.onnx --size batch_size=8 --size sequence_length=64
      supple bench model.supple inputs.npz --threads 1 --json
    """
    from supple.cli.examples import examples_for, with_flat_inputs
    from supple.runtime.threads import get_num_threads

    if threads:
        supple.set_num_threads(threads)
    model = Model(path, target, shapes, quantize)
    arrays = examples_for(model.module, inputs or [], sizes or []).arrays
    call = model.executable().bind_flat("main", list(arrays.values()))
    # A GPU's work is done only once its results have been fetched.
    engines = {"supple": call if model.target.is_host else lambda: list(named_results(call()))}
    results = [array for _, array in named_results(call())]
    data: dict[str, Any] = {"inputs": {name: describe(x) for name, x in arrays.items()}, "threads": get_num_threads()}
    if not model.is_saved and path.suffix.lower() == ".onnx" and importlib.util.find_spec(_PEER):
        try:
            peer = _onnx_runtime(path, arrays, get_num_threads())
            data["largest_difference"] = _largest_difference(results, peer())
            engines[_PEER] = peer
        except Exception as error:  # it has no common base class
            data["note"] = f"ONNX Runtime cannot run this model: {str(error).splitlines()[0]}"
    with working("Timing"):
        data["latency"] = _take_turns(engines, seconds)
    kernels = None
    if profile and model.target.is_host:
        with working("Profiling the kernels"):
            kernels = supple.profile(with_flat_inputs(model.module), list(arrays.values()), target=model.target)
    if as_json:
        show_json(data | ({"profile": asdict(kernels)} if kernels else {}))
        return
    _show(data)
    if kernels:
        show(f"\n{kernels}")


def _onnx_runtime(path: Path, arrays: Mapping[str, Any], threads: int) -> Callable[[], Any]:
    onnxruntime = importlib.import_module(_PEER)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, dict(arrays))


def _largest_difference(ours: list[Any], theirs: list[Any]) -> float | None:
    """None if the shapes differ, or the places of the values that are not finite."""
    import numpy as np

    largest = 0.0
    for a, b in zip(ours, theirs, strict=True):
        if a.shape != b.shape:
            return None
        a, b = a.astype(np.float64), b.astype(np.float64)
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        if not np.isfinite(gap := np.abs(a[differs] - b[differs]).max(initial=0)):
            return None
        largest = max(largest, float(gap))
    return largest


def _take_turns(engines: Mapping[str, Callable[[], Any]], seconds: float) -> dict[str, dict[str, float]]:
    samples: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(_TURNS):
        for name, call in engines.items():
            call()
            deadline, now = time.perf_counter() + seconds / _TURNS, 0.0
            while now < deadline:
                start = time.perf_counter()
                call()
                now = time.perf_counter()
                samples[name].append(1e3 * (now - start))
            time.sleep(_PEER_SPIN_SECONDS * (name == _PEER))
    return {
        name: {
            "median_ms": statistics.median(x),
            "min_ms": min(x),
            "p90_ms": sorted(x)[len(x) * 9 // 10],
            "calls": len(x),
        }
        for name, x in samples.items()
    }


def _show(data: Mapping[str, Any]) -> None:
    show(", ".join([*(f"{name}: {type_}" for name, type_ in data["inputs"].items()), f"threads: {data['threads']}"]))
    show()
    rows = [
        (name, *(f"{x[key]:.4g}" for key in ("median_ms", "min_ms", "p90_ms")), x["calls"])
        for name, x in data["latency"].items()
    ]
    show_table([("", "median ms", "min ms", "p90 ms", "calls"), *rows], "<>>>>")
    if _PEER in data["latency"]:
        ratio = data["latency"][_PEER]["median_ms"] / data["latency"]["supple"]["median_ms"]
        gap = data["largest_difference"]
        agreement = "differ in shape, NaN or infinity" if gap is None else f"differ by at most {gap:.2g}"
        show(f"\nSupple is {ratio:.2f}x as fast as ONNX Runtime. The results {agreement}.")
    if "note" in data:
        show(f"\n{data['note']}")
