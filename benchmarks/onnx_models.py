"""Compares Supple with ONNX Runtime on published ONNX files, in results and in time. docs/onnx.md has the method."""

from __future__ import annotations

import argparse
import fnmatch
import logging
import math
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx_files import FILES, Feed, fetch

import supple
from supple.runtime.cpus import usable_cpus

THREADS = usable_cpus()
PAUSE = 0.1  # seconds in which one engine's workers stop spinning before the other's turn
TURN = 0.1  # seconds


def onnx_runtime(path: Path, exact: bool = False) -> Callable[[Feed], list[Any]]:
    """Without VNNI its 8-bit products saturate, unless they are asked to be `exact`, which is slower."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    return partial(onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run, None)


def as_array(output: Any) -> np.ndarray:
    is_mapped = isinstance(output, list) and isinstance(output[0], dict)
    return np.asarray([list(row.values()) for row in output] if is_mapped else output, np.float64)


def expected_results(path: Path, sizes: Sequence[int], feed: Feed) -> list[np.ndarray]:
    kept = path.with_suffix(f".{'x'.join(map(str, sizes))}.{onnxruntime.__version__}.npz")
    if not kept.exists():
        np.savez(kept, *map(as_array, onnx_runtime(path, exact=True)(feed)))
    return list(np.load(kept).values())


def error_of(results: Any, expected: Sequence[np.ndarray]) -> float:
    """The root mean square of the difference over that of the expected values, for the worst output."""
    pairs = zip(map(as_array, results if isinstance(results, tuple) else [results]), expected, strict=True)
    errors = [np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) if a.shape == b.shape else math.inf for a, b in pairs]
    return float(np.max(errors))


def median_times(engines: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    times: list[list[float]] = [[] for _ in engines]
    for _ in range(rounds):
        for run, own in zip(engines, times, strict=True):
            time.sleep(PAUSE)
            run()
            turn_ends = time.perf_counter() + TURN
            while (start := time.perf_counter()) < turn_ends:
                run()
                own.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def with_pattern(path: Path, value: str) -> Path:
    """A copy of the file in which `value` has a fixed pattern."""
    model = onnx.load(path)
    at, node = next((at, node) for at, node in enumerate(model.graph.node) if value in node.output)
    node.output[0] = "computed"
    pattern = onnx.parser.parse_graph(f"""pattern () => () {{
        shape = Shape(computed) count = Size(computed)
        zero = Constant<value_int = 0>() one = Constant<value_int = 1>() places = Range(zero, count, one)
        angles = Cast<to = 1>(places) wave = Sin(angles) "{value}" = Reshape(wave, shape)
    }}""")
    for new in reversed(pattern.node):
        model.graph.node.insert(at + 1, new)
    onnx.save(model, copy := path.with_suffix(".steady.onnx"))
    return copy


def measure(name: str, folder: Path, rounds: int) -> tuple[bool, list[float]]:
    """Prints a row for each size. Gives whether the results agree, and Supple's speed over ONNX Runtime's."""
    file, path = FILES[name], fetch(name, folder)
    start = time.perf_counter()
    executable = supple.compile(path)
    compiling = f"{time.perf_counter() - start:.1f}"
    peer, agrees, speeds = onnx_runtime(path) if rounds else None, True, []
    steady = with_pattern(path, file.chaotic) if file.chaotic else path
    checked = executable if steady == path else supple.compile(steady)
    for sizes in file.sizes:
        feed = file.inputs(np.random.default_rng(0), *sizes)
        run = partial(executable, *(feed[x] for x in input_names(path)))
        error, timing = error_of(checked(*run.args), expected_results(steady, sizes, feed)), ""
        if peer is not None:
            theirs, ours = median_times([partial(peer, feed), run], rounds)
            speeds.append(theirs / ours)
            timing = f"{theirs * 1e3:>10.3f}{ours * 1e3:>11.3f}{speeds[-1]:>7.2f}"
        agrees &= error <= file.tolerance
        row = f"{name:<22}{'x'.join(map(str, sizes)):<13}{compiling:>10}{error:>8.0e}{timing}"
        print(row + "  WRONG" * (not error <= file.tolerance), flush=True)
        compiling = ""
    return agrees, speeds


def input_names(path: Path) -> list[str]:
    graph = onnx.load(path).graph
    return [x.name for x in graph.input if x.name not in {weight.name for weight in graph.initializer}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The files are {', '.join(FILES)}.")
    parser.add_argument("files", nargs="*", default=["*"], help="names, or patterns such as 'rapidocr*'")
    parser.add_argument("--rounds", type=int, default=8, help="turns of each engine; 0 only checks the results")
    parser.add_argument("--folder", type=Path, default=Path("build/onnx"), help="keeps files and expected results")
    parser.add_argument("--cached", action="store_true", help="use the compile cache")
    arguments = parser.parse_args()
    names = [name for name in FILES if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.files)]
    if not names:
        parser.error(f"no file matches; the files are {', '.join(FILES)}")

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    supple.set_num_threads(THREADS)
    timing = f"{'ORT ms':>10}{'Supple ms':>11}{'speed':>7}" * bool(arguments.rounds)
    print(f"{THREADS} threads\n{'file':<22}{'sizes':<13}{'compile s':>10}{'error':>8}{timing}")
    failed, speeds = [], []
    with tempfile.TemporaryDirectory() as cold:
        if not arguments.cached:
            os.environ["SUPPLE_CACHE_DIR"] = cold
        for name in names:
            try:
                agrees, own = measure(name, arguments.folder, arguments.rounds)
            except supple.SuppleError as error:
                agrees, own = False, []
                print(f"{name:<22}{error}")
            failed += [name] * (not agrees)
            speeds += own
    if speeds:
        print(f"\nspeed over ONNX Runtime's: geometric mean {statistics.geometric_mean(speeds):.2f}", end=", ")
        print(f"least {min(speeds):.2f}")
    if failed:
        raise SystemExit(f"refused or wrong: {', '.join(failed)}")


if __name__ == "__main__":
    main()
