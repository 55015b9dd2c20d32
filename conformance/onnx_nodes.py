"""Runs ONNX's own node tests through `supple.compile`. docs/onnx.md explains what counts.

A case passes, is refused with a SuppleError, is wrong, or crashes. The run fails unless enough pass and none is wrong
or crashes. Cases run in forked workers, so one that kills its process or hangs is recorded and the rest go on.
"""

from __future__ import annotations

import argparse
import json
import os
import pickle
import re
import signal
import sys
import textwrap
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

import supple

REQUIRED_SHARE = 0.995
SECONDS_PER_CASE = 120
CASES_PER_WORKER = 200  # LLVM keeps a little memory from each compile
RECORDS = Path(__file__).resolve().parent.parent / "build" / "conformance"

ELEMENT_TYPES = {
    *(getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)),
    *(TensorProto.BOOL, TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE),
}
RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    data_sets: list[tuple[list[np.ndarray], list[np.ndarray]]]
    rtol: float
    atol: float


def counts(model: onnx.ModelProto) -> bool:
    """Whether all inputs and outputs are plain tensors, and no operator is random or for training."""
    values = [*model.graph.input, *model.graph.output]
    if not all(x.type.HasField("tensor_type") and x.type.tensor_type.elem_type in ELEMENT_TYPES for x in values):
        return False
    return not any(
        node.op_type in RANDOM or "training" in node.domain or (node.op_type == "Dropout" and len(node.input) > 2)
        for node in model.graph.node
    )


def arrays(values: list[object]) -> list[np.ndarray]:
    return [numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x) for x in values]


def load_cases() -> list[Case]:
    """The onnx package computes the expected outputs as it collects its tests, so they are kept between runs."""
    stored = RECORDS / f"onnx-{onnx.__version__}-cases.pickle"
    if not stored.exists():
        from onnx.backend.test.case.node import collect_testcases

        with warnings.catch_warnings(action="ignore"):
            found = [case for case in collect_testcases() if counts(case.model)]
        rows = [(x.name, x.model, [tuple(map(arrays, pair)) for pair in x.data_sets], x.rtol, x.atol) for x in found]
        RECORDS.mkdir(parents=True, exist_ok=True)
        stored.write_bytes(pickle.dumps(rows))
    return [Case(*row) for row in pickle.loads(stored.read_bytes())]


def compare(case: Case, actual: np.ndarray, expected: np.ndarray) -> None:
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        f"{actual.dtype}{list(actual.shape)} in place of {expected.dtype}{list(expected.shape)}"
    )
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=case.atol)
    else:
        np.testing.assert_array_equal(actual, expected)


def judge(case: Case) -> tuple[str, str]:
    """The verdict on a case, and its reason."""
    try:
        executable = supple.compile(case.model)
        results = [executable(*inputs) for inputs, _ in case.data_sets]
    except supple.SuppleError as error:
        return "refused", str(error)
    except Exception as error:
        return "crashed", f"{error!r}\n{traceback.format_exc()}"
    try:
        for result, (_, outputs) in zip(results, case.data_sets, strict=True):
            for actual, expected in zip(result if isinstance(result, tuple) else [result], outputs, strict=True):
                compare(case, np.asarray(actual), expected)
    except (AssertionError, ValueError) as error:
        return "wrong", str(error)
    return "passed", ""


def verdicts(cases: list[Case]) -> Iterator[tuple[str, str]]:
    """The verdict on each case, in order."""
    done = 0
    while done < len(cases):
        batch, (reading, writing) = cases[done : done + CASES_PER_WORKER], os.pipe()
        if (worker := os.fork()) == 0:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            with os.fdopen(writing, "w") as pipe:
                for case in batch:
                    signal.alarm(SECONDS_PER_CASE)
                    print(json.dumps(judge(case)), file=pipe, flush=True)
            os._exit(0)
        os.close(writing)
        with os.fdopen(reading) as pipe:
            for line in pipe:
                done += 1
                yield tuple(json.loads(line))
        if status := os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]):
            done += 1
            yield "crashed", f"the process ended with {signal.Signals(-status).name if status < 0 else status}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the cases whose name this expression matches")
    parser.add_argument("--failed", action="store_true", help="run only the cases that have not passed before")
    parser.add_argument("--verbose", action="store_true", help="give each reason in full")
    arguments = parser.parse_args()

    supple.compile  # noqa: B018 (loads the compiler once, rather than in every worker)
    everything, record = load_cases(), RECORDS / "onnx-verdicts.json"
    known = json.loads(record.read_text()) if record.exists() else {}
    cases = [x for x in everything if re.search(arguments.pattern, x.name)]
    chosen = [x for x in cases if not (arguments.failed and known.get(x.name) == "passed")]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a run that is stopped keeps its verdicts
    try:
        for case, (verdict, reason) in zip(chosen, verdicts(chosen), strict=True):
            known[case.name] = verdict
            if verdict != "passed":
                shown = reason if arguments.verbose else textwrap.shorten(reason, 200)
                print(f"{verdict:<8}{case.name}: {shown}", flush=True)
    finally:
        record.write_text(json.dumps(known))

    tally = Counter(known[case.name] for case in cases)
    share = tally["passed"] / max(len(cases), 1)
    summary = ", ".join(f"{tally[verdict]} {verdict}" for verdict in ("passed", "refused", "wrong", "crashed"))
    print(f"onnx {onnx.__version__}, {len(cases)} node tests: {summary}; {share:.1%} pass")
    is_short = len(cases) == len(everything) and share < REQUIRED_SHARE
    return int(is_short or tally["wrong"] + tally["crashed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
