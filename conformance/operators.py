"""Compiles PyTorch's OpInfo samples for each Core ATen operator, and compares the results with eager.

Calls are compiled many to a module, and a module that fails is halved until the culprit is alone. Each operator runs
in a process of its own, so that a crash is one row of the table. The exit status is 1 after any wrong value or crash.
"""

from __future__ import annotations

import argparse
import gc
import logging
import multiprocessing
import os
import platform
import random
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
from opinfo_samples import Call, calls_of, core_operators
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

import supple
from supple.errors import UnsupportedError

DTYPES = ("float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")
TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 1e-2}
PASS_MARK = 0.95
BATCH = 40
PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
MARKS = "<!-- coverage: written by conformance/operators.py -->", "<!-- end of coverage -->"


@dataclass
class Tally:
    """What became of one operator's calls. The lists hold a line for each call that did not match."""

    available: int = 0
    matched: int = 0
    refused: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    crashed: list[str] = field(default_factory=list)

    @property
    def tried(self) -> int:
        return self.matched + len(self.refused) + len(self.wrong) + len(self.crashed)

    @property
    def counts(self) -> bool:
        return self.tried > 0 and self.matched >= PASS_MARK * self.tried and not self.wrong and not self.crashed


def observed(call: Call, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Makes the call, and gives what PyTorch specifies of its results."""
    name = call.op.overloadpacket.__name__
    if call.op._schema.is_mutable:
        args = tree_map(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, args)
    result = call.op(*args, **kwargs)
    if name.startswith("empty") or (name == "resize_" and result.numel() > call.args[0].numel()):
        return result.new_zeros(result.shape)
    if name == "topk" or (name == "sort" and not kwargs.get("stable")):  # the order of equal values is left open
        axis = [*args[1 + (name == "topk") :], kwargs.get("dim", -1)][0]
        values = result[0], args[0].gather(axis, result[1]), result[1].sort(axis).values
        return values if name == "sort" else [x.sort(axis).values for x in values[:2]]
    if name.startswith("_embedding_bag"):  # the other results are scratch space for the backward pass
        return result[0]
    return result


def eager(call: Call, precise: bool = False) -> list[Any]:
    """PyTorch's results. With `precise`, those of the same call in float64."""

    def widen(x: Any) -> Any:
        return x.double() if precise and isinstance(x, torch.Tensor) and x.is_floating_point() else x

    return tree_leaves(observed(call, *tree_map(widen, (call.args, call.kwargs))))


def compiled(calls: Sequence[Call], options: argparse.Namespace) -> list[list[Any]]:
    leaves, structure = tree_flatten([(call.args, call.kwargs) for call in calls])
    inputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def all_calls(anchor: torch.Tensor, *tensors: torch.Tensor) -> list[Any]:
        pending = iter(tensors)
        arguments = tree_unflatten([next(pending) if isinstance(x, torch.Tensor) else x for x in leaves], structure)
        return [observed(call, *given) for call, given in zip(calls, arguments, strict=True)]

    anchor = torch.zeros(())  # results come back as torch tensors only if one goes in
    free = tuple([torch.export.Dim.AUTO] * x.ndim for x in inputs)
    shapes = (None, free) if options.symbolic and inputs else None
    executable = supple.compile(all_calls, (anchor, *inputs), dynamic_shapes=shapes, target=options.target)
    torch.manual_seed(0)
    return [tree_leaves(results) for results in executable(anchor, *inputs)]


def agrees(actual: Any, expected: Any, dtype: torch.dtype) -> torch.Tensor:
    if dtype not in TOLERANCES:
        return actual == expected
    tolerance = TOLERANCES[dtype]
    return torch.isclose(actual.double(), expected.double(), tolerance, tolerance, equal_nan=True)


def difference(call: Call, actual: list[Any], expected: list[Any]) -> str | None:
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if wanted is None:
            continue
        if not isinstance(wanted, torch.Tensor):
            got, wanted = (torch.tensor(float(x), dtype=torch.float64) for x in (got, wanted))
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return f"result {position} is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
        close = agrees(got, wanted, got.dtype)
        if not close.all() and got.dtype in (torch.float16, torch.bfloat16):
            # Some of PyTorch's kernels round every step to the half type, and so are further from the truth.
            close |= agrees(got, eager(call, precise=True)[position], got.dtype)
        if not close.all():
            return f"result {position} has {got[~close][:3].tolist()} for {wanted[~close][:3].tolist()}"
    return None


def check(calls: Sequence[Call], options: argparse.Namespace, tally: Tally) -> None:
    try:
        results = compiled(calls, options)
    except Exception as error:
        if len(calls) > 1:
            for half in (calls[: len(calls) // 2], calls[len(calls) // 2 :]):
                check(half, options, tally)
            return
        untraceable = isinstance(error, supple.SuppleError) and str(error).startswith("torch.export")
        outcome = tally.refused if untraceable or isinstance(error, UnsupportedError) else tally.crashed
        outcome.append(f"{calls[0]}: {type(error).__name__}: {' '.join(str(error).split())[:400]}")
        return
    torch.manual_seed(0)
    for call, actual, expected in zip(calls, results, [eager(call) for call in calls], strict=True):
        if problem := difference(call, actual, expected):
            tally.wrong.append(f"{call}: {problem}")
        else:
            tally.matched += 1


def check_operator(name: str, options: argparse.Namespace, connection: Connection) -> None:
    tally = Tally()
    chosen: list[Call] = []
    for dtype in options.dtypes:
        calls = list(calls_of(name, getattr(torch, dtype)))
        tally.available += len(calls)
        chosen += random.Random(f"{name} {dtype}").sample(calls, min(len(calls), options.samples or len(calls)))
    for start in range(0, len(chosen), BATCH):
        check(chosen[start : start + BATCH], options, tally)
    connection.send(tally)


def in_own_processes(names: Sequence[str], options: argparse.Namespace) -> Iterator[tuple[str, Tally]]:
    """The tally of each operator, as it becomes ready."""
    context = multiprocessing.get_context("fork")
    waiting = list(reversed(names))
    running: dict[Any, tuple[str, Any]] = {}
    while waiting or running:
        while waiting and len(running) < options.jobs:
            receiver, sender = context.Pipe(duplex=False)
            name = waiting.pop()
            running[receiver] = name, context.Process(target=check_operator, args=(name, options, sender))
            running[receiver][1].start()
            sender.close()
        for receiver in wait(running):
            name, worker = running.pop(receiver)
            try:
                tally = receiver.recv()
            except EOFError:
                worker.join()
                tally = Tally(crashed=[f"{name}: the process ended with status {worker.exitcode}"])
            worker.join()
            yield name, tally


def reason(name: str, tally: Tally) -> str:
    """Why calls of an operator did not match."""
    if not tally.tried:
        return "no OpInfo samples" + ("; compiled as size arithmetic" if name.startswith("sym_") else "")
    if tally.wrong or tally.crashed:
        return f"{len(tally.wrong)} wrong, {len(tally.crashed)} crashed"
    found = (
        re.search(r"torch\.export cannot trace|(?<= with )[^(.]+", line.partition("Error: ")[2])
        for line in tally.refused
    )
    return "; ".join(dict.fromkeys(f"refused: {match[0].strip()}" if match else "refused" for match in found))


def coverage(tallies: dict[str, Tally], options: argparse.Namespace) -> str:
    def total(attribute: str) -> int:
        values = [getattr(tally, attribute) for tally in tallies.values()]
        return sum(len(value) if isinstance(value, list) else value for value in values)

    limit = f"a seeded choice of at most {options.samples} calls" if options.samples else "every call"
    command = " ".join(["python conformance/operators.py", *sys.argv[1:]])
    lines = [
        f"**{total('counts')} of {len(tallies)} operators ({total('counts') / len(tallies):.1%}) count.** "
        f"Of {total('tried')} calls, {total('matched')} matched, {total('refused')} were refused with an error, "
        f"{total('wrong')} gave a wrong value and {total('crashed')} crashed.",
        "",
        f"Made by `{command}`, with PyTorch {torch.__version__}, for the target `{options.target}` on "
        f"{platform.machine()}. It ran {limit} for each operator and each of the dtypes {', '.join(options.dtypes)}. "
        f"The samples hold {total('available')} calls in all.",
        "",
        "| Operator | Matched | Tried | Counts | Notes |",
        "|---|--:|--:|---|---|",
    ]
    for name, tally in tallies.items():
        cells = f"`{name}`", tally.matched, tally.tried, "yes" if tally.counts else "no", reason(name, tally)
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", metavar="PATTERN", help="the operators whose name matches; no table is written"
    )
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=DTYPES)
    parser.add_argument("--samples", type=int, default=0, help="at most this many calls for each operator and dtype")
    parser.add_argument("--symbolic", action="store_true", help="leave every size symbolic that PyTorch allows to be")
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1, help="how many operators run at once")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    supple.compile(torch.neg, (torch.zeros(1),))  # loads the compiler once, for all workers
    gc.freeze()  # or each worker's collector would touch, and so copy, all of that
    tallies = {}
    for name, tally in in_own_processes(list(filter(re.compile(options.only).search, core_operators())), options):
        tallies[name] = tally
        print(f"{name}: {tally.matched} of {tally.tried} match", flush=True)
        for kind, lines in (("refused", tally.refused), ("WRONG", tally.wrong), ("CRASHED", tally.crashed)):
            for line in lines[:3]:
                print(f"    {kind} {line}", flush=True)
    table = coverage(dict(sorted(tallies.items())), options)
    print(table.partition("\n")[0])
    if not options.only:
        page = PAGE.read_text()
        PAGE.write_text(f"{page.partition(MARKS[0])[0]}{MARKS[0]}\n{table}\n{MARKS[1]}{page.partition(MARKS[1])[2]}")
    return int(any(tally.wrong or tally.crashed for tally in tallies.values()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SUPPLE_CACHE_DIR"] = cache
        sys.exit(main())
