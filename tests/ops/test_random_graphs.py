"""A seeded share of the random graphs and programs. `make fuzz-programs` runs any number."""

import random
from collections import Counter

import pytest

from fuzz.graphs import check_graph
from fuzz.programs import check_program
from supple.target import Target
from supple.targets.cpu.machine import CPU


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("target", ["llvm", "llvm -mcpu=haswell"])
def test_a_graph_matches_pytorch(target, symbolic, seed):
    if not CPU.from_target(Target(target)).runs_here:
        pytest.skip(f"this CPU cannot run code for {target}")
    check_graph(random.Random(f"{target} {symbolic} {seed}"), target, symbolic)


@pytest.mark.parametrize(("entry", "count"), [("supple.compile", 10), ("static", 8), ("torch.compile", 2)])
@pytest.mark.long
def test_programs_match_eager_and_most_calls_are_answered(entry, count):
    outcomes = Counter(outcome for seed in range(count) for outcome in check_program(seed, entry))
    assert outcomes["right"] > outcomes.total() / 2
