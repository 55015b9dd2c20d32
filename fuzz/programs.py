"""Checks random programs against eager PyTorch: `python fuzz/programs.py [count] [first seed]`.

Most go through `supple.compile`, some through `torch.compile`, and some are graphs of operators. Each is called at
several sizes, or is compiled for one fixed set of them, and its arguments end at an unreadable page. A call is right,
or refused with a `SuppleError`. Anything else is printed with its seed, which `python fuzz/programs.py 1 SEED` runs
again, and makes the exit status 1.

Programs run in child processes, so that a crash or a hang is reported in the same way.
"""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import gc
import io
import logging
import multiprocessing
import os
import random
import re
import sys
import traceback
import warnings
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch

import supple
from fuzz.graphs import check_graph
from fuzz.guarded import guarded
from fuzz.torch_programs import Program
from supple.runtime.machine import poisoned_workspace

# A seed picks its entry by turns. Dynamo compiles again for sizes of 0 and 1, so its programs cost the most.
_ENTRIES = ["torch.compile", *["graph"] * 2, *["static"] * 8, *["supple.compile"] * 14]
_STEPS = 4
_PROGRESS = 100  # seeds between two signs of life
_SECONDS = 300  # for one program, after which it counts as hung


def check_program(seed: int, entry: str) -> list[str]:
    """For each call "right", or the reason for refusing it. Raises for any other outcome."""
    rng = random.Random(seed)
    program = Program(rng, _STEPS, calls={"static": 2, "torch.compile": 3}.get(entry, 5))
    function, calls = program.function(), [list(call.values()) for call in program.calls]
    shapes = "\n".join(str([list(x.shape) for x in call]) for call in calls)
    try:
        if entry == "torch.compile":
            torch.compiler.reset()
            candidate = torch.compile(function, backend="supple", dynamic=True)
        elif entry == "static":
            del calls[0]  # only the later calls have sizes of 0 and 1
            candidate = supple.compile(function, tuple(x.clone() for x in calls[0]))
        else:
            example = tuple(x.clone() for x in calls[0])
            candidate = supple.compile(function, example, dynamic_shapes=program.dynamic_shapes())
        return [_check_call(candidate, function, call, at_start=rng.random() < 0.2) for call in calls]
    except supple.SuppleError as error:
        return [_refusal(error)] * len(calls)
    except Exception as error:
        error.add_note(f"Seed {seed}, through {entry}:\n{program.source}\nThe shapes of the calls:\n{shapes}")
        raise


def _check_call(
    candidate: Callable[..., Any], function: Callable[..., Any], args: Sequence[torch.Tensor], at_start: bool
) -> str:
    ours, theirs = [guarded(x, at_start=at_start) for x in args], [x.clone() for x in args]
    try:
        with poisoned_workspace():
            found = {"results": candidate(*ours), "arguments": ours}
    except supple.SuppleError as error:
        return _refusal(error)
    wanted = {"results": function(*theirs), "arguments": theirs}
    where = f"At {[list(x.shape) for x in args]}: "
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-4, equal_nan=True, msg=lambda text: where + text)
    return "right"


def _refusal(error: Exception) -> str:
    """Without its names and numbers, so that equal reasons are counted together."""
    return "refused: " + re.sub(r"\w*\d\w*", "_", " ".join(str(error).split()))[:90]


def _start_child() -> None:
    os.environ["SUPPLE_NO_CACHE"] = "1"
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    faulthandler.enable()
    supple.compile(torch.neg, (torch.zeros(1),))
    gc.freeze()  # or each full collection would walk all that is imported


def _run(seed: int) -> list[str]:
    faulthandler.dump_traceback_later(_SECONDS, exit=True)
    try:
        if (entry := _ENTRIES[seed % len(_ENTRIES)]) != "graph":
            with contextlib.redirect_stderr(io.StringIO()):  # `torch.export` prints the graphs that it gives up on
                return check_program(seed, entry)
        with poisoned_workspace():
            check_graph(random.Random(seed), "llvm", symbolic=True, steps=_STEPS)
        return ["right"] * 4
    except Exception as error:
        print(f"seed {seed} FAILED\n{''.join(traceback.format_exception(error, limit=-3))}", flush=True)
        return ["wrong" if isinstance(error, AssertionError) else "crashed"]
    finally:
        faulthandler.cancel_dump_traceback_later()


def _work(seeds: Iterator[int]) -> dict[int, list[str]]:
    """Runs seeds in one child, and in another whenever that has died."""
    outcomes = {}
    while True:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_child) as child:
            for seed in seeds:
                try:
                    outcomes[seed] = child.submit(_run, seed).result()
                except BrokenProcessPool:
                    print(f"seed {seed} KILLED its process", flush=True)
                    outcomes[seed] = ["crashed"]
                    break
                if seed % _PROGRESS == _PROGRESS - 1:
                    print(f"at seed {seed}", flush=True)
            else:
                return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("count", type=int, nargs="?", default=200)
    parser.add_argument("first", type=int, nargs="?", default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1, help="how many programs run at once")
    options = parser.parse_args()
    seeds = iter(range(options.first, options.first + options.count))
    with ThreadPoolExecutor(options.jobs) as pool:
        programs = ChainMap(*pool.map(_work, [seeds] * options.jobs))
    calls = Counter(outcome for outcomes in programs.values() for outcome in outcomes)
    refusals = Counter({reason: count for reason, count in calls.items() if reason.startswith("refused")})
    for reason, count in refusals.most_common(12):
        print(f"{count:6} {reason} (as in seed {min(seed for seed in programs if reason in programs[seed])})")
    print(
        f"{len(programs)} programs: {calls['wrong']} wrong, {calls['crashed']} crashed. "
        f"Of the others' calls, {calls['right']} were right and {refusals.total()} refused."
    )
    return int(bool(calls["wrong"] or calls["crashed"]))


if __name__ == "__main__":
    sys.exit(main())
